//! The spans of a run's first and last steps, and their file in the Trace Event format.

use std::collections::VecDeque;
use std::io::{self, Write};

use bytemuck::{Pod, Zeroable};
use serde_json::{Value, json};

use super::labels::{Subjects, row};
use super::{Label, Phase, RankStep, Span};

/// Whole steps are kept up to these counts. Together they make a file of about 12 MB, which takes a
/// fraction of a second to write or to open.
const FIRST_SLICES: usize = 20_000;
const LAST_SLICES: usize = 80_000;

/// The threads that each rank is shown with.
const TRACKS: [&str; 3] = ["steps", "foreground", "background"];

/// A step or a span, in a form that ranks can send each other.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Slice {
    /// Its step's place in the recording, and the number that the step is shown with.
    index: u64,
    number: u64,
    start: u64,
    end: u64,
    bytes: u64,
    row: u32,
    rank: u16,
    track: u8,
    phase: u8,
}

/// A step's index and number, and a rank.
type Place = (u64, u64, usize);

impl Slice {
    pub fn of_step((index, number, rank): Place, step: &RankStep<'_>) -> Self {
        let (start, end) = (step.during.start, step.during.end);
        Self { index, number, start, end, rank: rank as u16, ..Self::zeroed() }
    }

    pub fn of_span((index, number, rank): Place, span: Span) -> Self {
        let Span { phase, start, end, label, bytes, is_background, .. } = span;
        let (row, track) = (row(label) as u32, 1 + u8::from(is_background));
        Self { index, number, start, end, bytes, row, rank: rank as u16, track, phase: phase as u8 }
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Trace {
    first: Vec<Slice>,
    last: VecDeque<Slice>,
    steps_left_out: u64,
}

impl Trace {
    pub fn add(&mut self, slices: &mut [Slice]) {
        slices.sort_by_key(|slice| slice.index);
        for step in slices.chunk_by(|a, b| a.index == b.index) {
            if self.first.len() < FIRST_SLICES {
                self.first.extend(step);
                continue;
            }
            while let Some(&Slice { index, .. }) = self.last.front()
                && self.last.len() + step.len() > LAST_SLICES
            {
                self.last.drain(..self.last.partition_point(|slice| slice.index == index));
                self.steps_left_out += 1;
            }
            self.last.extend(step);
        }
    }

    pub fn write(&self, mut to: impl Write, subjects: &Subjects, ranks: usize) -> io::Result<()> {
        let about = json!({ "steps_left_out": self.steps_left_out });
        write!(to, r#"{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":["#)?;
        let name = |kind, rank, track, name: &str| json!({ "ph": "M", "name": kind, "pid": rank, "tid": track, "args": { "name": name } });
        // Unique and not 0, as a system's own ids are.
        let thread = |rank: usize, track: usize| 1 + rank * TRACKS.len() + track;
        for rank in 0..ranks {
            let title = name("process_name", rank, thread(rank, 0), &format!("rank {rank}"));
            write!(to, "{}\n{title}", if rank == 0 { "" } else { "," })?;
            for (track, title) in TRACKS.into_iter().enumerate() {
                write!(to, ",\n{}", name("thread_name", rank, thread(rank, track), title))?;
            }
        }

        let quoted = |at| Value::from(subjects.name(Label(at as u32))).to_string();
        let names: Vec<_> = (0..subjects.rows() - 1).map(quoted).collect();
        for slice in self.first.iter().chain(&self.last) {
            let Slice { number, start, end, bytes, row, rank, track, phase, .. } = *slice;
            let thread = thread(rank.into(), track.into());
            let [at, len] = [start, end - start].map(Microseconds);
            write!(
                to,
                ",\n{{\"ph\":\"X\",\"pid\":{rank},\"tid\":{thread},\"ts\":{at},\"dur\":{len},"
            )?;
            if track == 0 {
                write!(to, r#""cat":"step","name":"step {number}","args":{{"step":{number}}}}}"#)?;
                continue;
            }
            // Viewers colour slices by name, so a layer's name is given only to its own work.
            let (phase, layer) = (Phase::ALL[usize::from(phase)], row.checked_sub(1));
            let layer = layer.map(|at| &names[at as usize]);
            match layer.filter(|_| phase == Phase::Compute) {
                Some(layer) => write!(to, r#""cat":"{phase}","name":{layer},"#)?,
                None => write!(to, r#""cat":"{phase}","name":"{phase}","#)?,
            }
            write!(to, r#""args":{{"step":{number}"#)?;
            layer.iter().try_for_each(|layer| write!(to, r#","layer":{layer}"#))?;
            if bytes > 0 {
                write!(to, r#","bytes":{bytes}"#)?;
            }
            write!(to, "}}}}")?;
        }
        writeln!(to, "\n]}}")
    }
}

/// Of nanoseconds, exactly.
struct Microseconds(u64);

impl std::fmt::Display for Microseconds {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}
