//! Real bytes over each link in each direction, and then through each collective.

use gradwire::Result;
use gradwire::comm::{Algorithm, Communicator, Route};
use gradwire::tensor::{Float, bf16, f16};

use super::calls::{Call, Place};
use crate::trial::{ALGORITHMS, Pattern, has_algorithms};

/// The elements of all ranks' messages together, and the calls that are made back to back. A few
/// ranks' messages are cut into pieces, and with `--full` they go round every slot many times.
const USUAL: (usize, usize) = (160_000, 12);
const FULL: (usize, usize) = (40_000_000, 2000);
/// The length of those calls. It is odd, so they start at every alignment.
const SHORT: usize = 257;

/// What was found on one kind of device. Every rank has the same.
pub struct Findings {
    pub route: Route,
    /// From, to and why, for each link on which the GPUs' peer memory does not work.
    pub peer_faults: Vec<(usize, usize, String)>,
    pub links: usize,
    /// From and to, for each link that the transport got wrong.
    pub bad_links: Vec<(usize, usize)>,
    pub cases: usize,
    pub failures: Vec<String>,
}

pub fn check(comm: &mut Communicator, place: &mut impl Place, full: bool) -> Result<Findings> {
    let (ranks, (elements, calls)) = (comm.size(), if full { FULL } else { USUAL });
    let links = ranks * (ranks - 1);
    let findings = Findings {
        route: comm.route(),
        peer_faults: Vec::new(),
        links,
        bad_links: Vec::new(),
        cases: links,
        failures: Vec::new(),
    };
    let mut round = Round { comm, place, len: (elements / ranks) | 1, calls, findings };
    round.links()?;
    round.collectives::<f32>()?;
    round.collectives::<f16>()?;
    round.collectives::<bf16>()?;
    Ok(round.findings)
}

struct Round<'a, P> {
    comm: &'a mut Communicator,
    place: &'a mut P,
    len: usize,
    calls: usize,
    findings: Findings,
}

impl<P: Place> Round<'_, P> {
    /// In an all-to-all, each message has a link to itself.
    fn links(&mut self) -> Result<()> {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        let len = (self.len / ranks).max(SHORT);
        let input: Vec<f32> = (0..ranks).flat_map(|to| take(&Pattern::of(rank, to), len)).collect();
        let mut output = vec![0.0; input.len()];
        self.place.run(self.comm, Call::AllToAll(&vec![len; ranks]), &input, &mut output)?;
        let messages = output.chunks(len).enumerate();
        let own: Vec<_> = messages.map(|(from, it)| Pattern::of(from, rank).wrong(0, it)).collect();
        for (at, wrong) in self.gather(&own)?.into_iter().enumerate().filter(|&(_, it)| it > 0) {
            let (from, to) = (at % ranks, at / ranks);
            self.findings.bad_links.push((from, to));
            self.findings.cases += usize::from(from == to);
            self.findings.failures.push(format!(
                "from rank {from} to rank {to}: {wrong} of {len} elements arrived wrong"
            ));
        }
        Ok(())
    }

    fn collectives<T: Float>(&mut self) -> Result<()> {
        let (rank, ranks, len) = (self.comm.rank(), self.comm.size(), self.len);
        let algorithms =
            if has_algorithms(self.comm) { &ALGORITHMS[..] } else { &[Algorithm::Auto] };
        for &algorithm in algorithms {
            self.comm.set_algorithm(algorithm);
            self.all_reduce::<T>(&format!("all-reduce ({algorithm})"), len, 1)?;
            if size_of::<T>() == size_of::<f32>() {
                let name = format!("all-reduce ({algorithm}), back to back");
                self.all_reduce::<T>(&name, SHORT, self.calls)?;
            }
        }
        self.comm.set_algorithm(Algorithm::Auto);

        let counts: Vec<_> = (0..ranks).map(|owner| len / ranks + owner % 3).collect();
        let start = |owner: usize| counts[..owner].iter().sum::<usize>();
        let seed = self.findings.cases;
        let whole: Vec<T> = take(&Pattern::of(rank, seed), start(ranks));
        let mut share = vec![T::zeroed(); counts[rank]];
        self.place.run(self.comm, Call::ReduceScatter(&counts), &whole, &mut share)?;
        self.judge::<T>("reduce-scatter", Pattern::sum(ranks, seed).wrong(start(rank), &share))?;

        let mut all = vec![T::zeroed(); whole.len()];
        self.place.run(self.comm, Call::AllGather(&counts), &whole[..counts[rank]], &mut all)?;
        let wrong = |owner| Pattern::of(owner, seed).wrong(0, &all[start(owner)..start(owner + 1)]);
        self.judge::<T>("all-gather", (0..ranks).map(wrong).sum())?;

        let (mut data, root) = (whole, ranks - 1);
        self.place.run(self.comm, Call::Broadcast(root), &[], &mut data)?;
        self.judge::<T>("broadcast", Pattern::of(root, seed).wrong(0, &data))
    }

    fn all_reduce<T: Float>(&mut self, name: &str, len: usize, calls: usize) -> Result<()> {
        // Each case has values of its own, so that what an earlier one left in a slot is wrong.
        let seed = self.findings.cases;
        let mut data: Vec<T> = take(&Pattern::of(self.comm.rank(), seed), len * calls);
        self.place.run(self.comm, Call::AllReduce(len), &[], &mut data)?;
        self.judge::<T>(name, Pattern::sum(self.comm.size(), seed).wrong(0, &data))
    }

    fn judge<T: Float>(&mut self, name: &str, wrong: u64) -> Result<()> {
        self.findings.cases += 1;
        let first = self.gather(&[wrong])?.into_iter().enumerate().find(|&(_, wrong)| wrong > 0);
        self.findings.failures.extend(first.map(|(rank, wrong)| {
            format!("{} {name}: {wrong} elements are wrong on rank {rank}", T::DTYPE)
        }));
        Ok(())
    }

    fn gather(&mut self, own: &[u64]) -> Result<Vec<u64>> {
        let ranks = self.comm.size();
        let mut all = vec![0; ranks * own.len()];
        self.comm.all_gather(own, &mut all, &vec![own.len(); ranks]).map(|()| all)
    }
}

fn take<T: Float>(pattern: &Pattern, len: usize) -> Vec<T> {
    pattern.values(0).take(len).collect()
}

#[cfg(test)]
mod tests {
    use gradwire::comm::Config;

    use super::super::calls::Host;
    use super::*;

    /// Spoils the first element of every result on rank 2.
    struct Faulty;

    impl Place for Faulty {
        fn run<T: Float>(
            &mut self,
            comm: &mut Communicator,
            call: Call,
            input: &[T],
            output: &mut [T],
        ) -> Result<()> {
            Host.run(comm, call, input, output)?;
            if comm.rank() == 2 {
                output[0] = T::zeroed();
            }
            Ok(())
        }
    }

    #[test]
    fn one_wrong_element_fails_each_collective_and_names_its_link() {
        std::thread::scope(|scope| {
            for mut comm in Communicator::local_group(3, &Config::default()).unwrap() {
                scope.spawn(move || {
                    let found = check(&mut comm, &mut Faulty, false).unwrap();
                    assert_eq!(found.bad_links, [(0, 2)]);
                    assert!(found.failures[0].starts_with("from rank 0 to rank 2: 1 of"));
                    assert_eq!(found.failures.len(), 1 + found.cases - found.links);
                    assert!(found.failures[1..].iter().all(|it| it.ends_with("on rank 2")));
                });
            }
        });
    }
}
