//! Rank 0's figures: a sweep's rows in the columns of nccl-tests, and the summary.

use gradwire::comm::{Algorithm, Communicator, Route};
use gradwire::tensor::DType;
use gradwire::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::output::{Output, note, printable};

pub struct Row {
    pub bytes: usize,
    pub algorithm: Algorithm,
    /// For the communicator's buffers and then ordinary memory. A GPU has only the latter.
    pub figures: Vec<Figures>,
}

pub struct Figures {
    pub ms: f64,
    /// The wrong elements of all ranks.
    pub wrong: u64,
}

pub struct Table {
    /// None on the ranks that print nothing.
    output: Option<Output>,
    ranks: usize,
    route: Route,
    gpu: Option<String>,
    dtype: DType,
    is_sweep: bool,
    rows: Vec<Row>,
}

impl Table {
    pub fn new(
        comm: &Communicator,
        gpu: Option<&str>,
        dtype: DType,
        is_sweep: bool,
        output: Output,
    ) -> Self {
        let (output, gpu) = ((comm.rank() == 0).then_some(output), gpu.map(printable));
        let (ranks, route) = (comm.size(), comm.route());
        Self { output, ranks, route, gpu, dtype, is_sweep, rows: Vec::new() }
    }

    pub fn start(&self, is_cut_short: bool) -> Result<()> {
        let Some(output) = self.output else { return Ok(()) };
        if is_cut_short {
            note(
                "warning: the sweep stops before --max-bytes, to stay within half the free memory",
            );
        }
        if output.json || !self.is_sweep {
            return Ok(());
        }
        let kinds = match self.gpu {
            Some(_) => &["the GPU's memory"][..],
            None => &["the communicator's buffers", "ordinary memory"],
        };
        let titles: String = kinds.iter().map(|kind| format!("{kind:>35}")).collect();
        let names = cells(["time", "algbw", "busbw", "#wrong"]).repeat(kinds.len());
        let units = cells(["(us)", "(GB/s)", "(GB/s)", ""]).repeat(kinds.len());
        output.line(&format!("# {}\n#{:37}{titles}", self.about(), ""))?;
        output.line(&format!("#{}{names}", labels(["size", "count", "type", "algorithm"])))?;
        output.line(format!("#{}{units}", labels(["(B)", "(elements)", "", ""])).trim_end())
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if let Some(output) = self.output.filter(|_| self.is_sweep) {
            let count = row.bytes / self.dtype.size();
            let left: [&dyn ToString; 4] = [&row.bytes, &count, &self.dtype, &row.algorithm];
            let mut text = format!(" {}", labels(left.map(ToString::to_string)));
            for figures in &row.figures {
                let (rate, bus) = self.rates(&row, figures);
                let numbers = [figures.ms * 1e3, rate, bus].map(|number| format!("{number:.2}"));
                let [us, rate, bus] = numbers;
                text += &cells([us, rate, bus, figures.wrong.to_string()]);
            }
            output.either(&self.event("all_reduce", &row), &text)?;
        }
        self.rows.push(row);
        Ok(())
    }

    /// Sums up with the fastest row of the largest size, or fails if any was wrong.
    pub fn finish(self) -> Result<()> {
        if let Some(row) = self.rows.iter().find(|row| row.wrong() > 0) {
            let message = format!(
                "an all-reduce of {} bytes ({}, over {}) left {} elements wrong; `gradwire doctor \
                 --ranks {}` checks each link",
                row.bytes,
                row.algorithm,
                self.route.transport,
                row.wrong(),
                self.ranks
            );
            return Err(Error::new(ErrorKind::Runtime, message));
        }
        let best = self
            .rows
            .iter()
            .min_by(|a, b| b.bytes.cmp(&a.bytes).then(a.figures[0].ms.total_cmp(&b.figures[0].ms)));
        let (Some(output), Some(best)) = (self.output, best) else { return Ok(()) };
        let mut line = self.event("summary", best);
        line["device"] = json!(if self.gpu.is_some() { "cuda" } else { "cpu" });
        if let Some(gpu) = &self.gpu {
            line["gpu"] = json!(gpu);
        }
        line["dtype"] = json!(self.dtype.to_string());
        line["ranks"] = json!(self.ranks);
        line["transport"] = json!(self.route.transport.to_string());
        line["transport_reason"] = json!(self.route.reason);

        let figure = |at: usize| {
            let figures = &best.figures[at];
            format!("{:.4} ms, {:.1} GB/s on the bus", figures.ms, self.rates(best, figures).1)
        };
        let text = match (self.is_sweep, &self.gpu) {
            (true, _) => {
                format!("# The best at {} B: {}, {}", best.bytes, best.algorithm, figure(0))
            }
            (false, Some(_)) => format!("{} ({})", figure(0), self.about()),
            (false, None) => {
                format!("the communicator's buffers: {}\nordinary memory: {}", figure(0), figure(1))
            }
        };
        output.either(&line, &text)
    }

    fn about(&self) -> String {
        let (ranks, Route { transport, reason, .. }) = (self.ranks, &self.route);
        let place = self.gpu.as_deref().unwrap_or("the CPU");
        format!("{ranks} ranks on {place}, over {transport}: {}", printable(reason))
    }

    /// GB/s of the message, and on the bus.
    fn rates(&self, row: &Row, figures: &Figures) -> (f64, f64) {
        let (rate, ranks) = (row.bytes as f64 / figures.ms / 1e6, self.ranks as f64);
        (rate, rate * 2.0 * (ranks - 1.0) / ranks)
    }

    fn event(&self, kind: &str, row: &Row) -> Value {
        let (own, ordinary) = (&row.figures[0], &row.figures[row.figures.len() - 1]);
        json!({
            "event": kind, "median_ms": own.ms, "bus_gb_per_s": self.rates(row, own).1,
            "ordinary_median_ms": ordinary.ms, "ordinary_bus_gb_per_s": self.rates(row, ordinary).1,
            "bytes": row.bytes, "algorithm": row.algorithm.to_string(), "wrong": row.wrong(),
        })
    }
}

impl Row {
    fn wrong(&self) -> u64 {
        self.figures.iter().map(|figures| figures.wrong).sum()
    }
}

fn labels([size, count, dtype, algorithm]: [impl std::fmt::Display; 4]) -> String {
    format!("{size:>10} {count:>11} {dtype:>4} {algorithm:>9}")
}

fn cells([time, rate, bus, wrong]: [impl std::fmt::Display; 4]) -> String {
    format!(" {time:>11} {rate:>7} {bus:>7} {wrong:>6}")
}
