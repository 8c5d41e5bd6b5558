//! A kernel's loops, and an order of its instructions in which divergent lanes meet again.
//!
//! A warp always runs the lanes that are earliest in that order. It follows the control flow and
//! keeps each loop together, so lanes wait at the first instruction that the others will reach,
//! however the compiler laid the code out.

use crate::program::{Instruction, Operation};

pub(crate) struct Flow {
    /// For each instruction.
    pub positions: Vec<Position>,
    /// A loop comes before those inside it.
    pub loops: Vec<Loop>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    /// Its place in the order.
    pub rank: u32,
    /// The innermost loop around it.
    pub inside: Option<u32>,
    /// Whether each trip of that loop starts here.
    pub starts_trip: bool,
}

pub(crate) struct Loop {
    pub header: usize,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
}

impl Flow {
    pub fn of(instructions: &[Instruction]) -> Self {
        let successors: Vec<_> = instructions.iter().enumerate().map(successors).collect();
        let search = Search::of(&successors);
        let mut predecessors = vec![Vec::new(); instructions.len()];
        for &from in &search.order {
            successors[from].iter().for_each(|&to| predecessors[to].push(from));
        }
        let positions = vec![Position::default(); instructions.len()];
        let mut flow = Self { positions, loops: Vec::new() };
        for &header in &search.order {
            if predecessors[header].iter().any(|&from| search.descends(from, header)) {
                flow.add_loop(header, &predecessors, &search);
            }
        }
        let mut order = search.order.clone();
        order.sort_by_cached_key(|&at| {
            let headers = flow.loops_around(at).into_iter().map(|index| flow.loops[index].header);
            headers.chain([at]).map(|at| usize::MAX - search.finished[at]).collect::<Vec<_>>()
        });
        for (rank, at) in (0..).zip(order) {
            flow.positions[at].rank = rank;
        }
        flow
    }

    /// The loops around an instruction, outermost first.
    pub fn loops_around(&self, at: usize) -> Vec<usize> {
        let innermost = self.positions[at].inside.map(|index| index as usize);
        let mut loops: Vec<_> =
            std::iter::successors(innermost, |&index| self.loops[index].parent).collect();
        loops.reverse();
        loops
    }

    /// Adds the loop of all that can get back to `header`. Loops around it were added before.
    fn add_loop(&mut self, header: usize, predecessors: &[Vec<usize>], search: &Search) {
        let index = self.loops.len();
        let parent = self.positions[header].inside.map(|parent| parent as usize);
        if let Some(parent) = parent {
            self.loops[parent].children.push(index);
        }
        self.loops.push(Loop { header, parent, children: Vec::new() });
        self.positions[header].starts_trip = true;
        let (inside, mut pending) = (Some(index as u32), vec![header]);
        while let Some(at) = pending.pop() {
            if search.descends(at, header) && self.positions[at].inside != inside {
                self.positions[at].inside = inside;
                pending.extend(&predecessors[at]);
            }
        }
    }
}

fn successors((at, instruction): (usize, &Instruction)) -> Vec<usize> {
    let mut next = match &instruction.operation {
        Operation::Branch(target) => vec![*target],
        Operation::Switch(_, targets) => targets.clone(),
        Operation::Exit | Operation::Trap => Vec::new(),
        _ => return vec![at + 1],
    };
    next.extend(instruction.guard.map(|_| at + 1));
    next
}

/// A depth-first search from the first instruction.
struct Search {
    entered: Vec<usize>,
    finished: Vec<usize>,
    /// The reachable instructions, in reverse order of finishing.
    order: Vec<usize>,
}

impl Search {
    fn of(successors: &[Vec<usize>]) -> Self {
        let (mut entered, mut finished) = (vec![0; successors.len()], vec![0; successors.len()]);
        let (mut order, mut stack, mut clock) = (Vec::new(), vec![(0, successors[0].iter())], 1);
        entered[0] = clock;
        while let Some((at, remaining)) = stack.last_mut() {
            clock += 1;
            if let Some(&next) = remaining.find(|&&next| entered[next] == 0) {
                entered[next] = clock;
                stack.push((next, successors[next].iter()));
            } else {
                finished[*at] = clock;
                order.push(*at);
                stack.pop();
            }
        }
        order.reverse();
        Self { entered, finished, order }
    }

    /// Whether the search got to `at` by way of `ancestor`, or they are the same.
    fn descends(&self, at: usize, ancestor: usize) -> bool {
        (self.entered[ancestor]..self.finished[ancestor]).contains(&self.entered[at])
    }
}
