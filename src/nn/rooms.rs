//! Which buffer holds each activation and each gradient. A buffer is used again as soon as nothing
//! will read what it holds. Lengths are for one sample.

use super::stage::Stage;

/// The buffers of a network's activations.
#[derive(Debug)]
pub(crate) struct Rooms {
    pub lens: Vec<usize>,
    /// The buffer of each activation, as [`Stage::input`] counts them.
    pub of: Vec<usize>,
}

/// The buffers of the gradients that pass between stages. The loss writes the first.
#[derive(Debug)]
pub(crate) struct Flows {
    pub lens: Vec<usize>,
    /// By stage. One that neither has parameters nor follows any does not run backward.
    pub routes: Vec<Option<Route>>,
}

/// Where a stage's backward pass reads and writes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub dy: usize,
    /// For its input and for its addend, if they need gradients.
    pub targets: [Option<Target>; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub room: usize,
    pub len: usize,
    /// Where another reader of the same activation has left its term, to which this one is added.
    pub joins: Option<usize>,
}

impl Rooms {
    /// `lens` are the activations'. Those that the backward pass of `flows` reads keep their buffers.
    pub fn new(stages: &[Stage], lens: &[usize], flows: Option<&Flows>) -> Self {
        let (mut last_reader, mut is_kept) = (vec![None; lens.len()], vec![false; lens.len()]);
        for (index, stage) in stages.iter().enumerate() {
            stage.inputs().into_iter().flatten().for_each(|it| last_reader[it] = Some(index));
            if flows.is_some_and(|flows| flows.routes[index].is_some()) {
                let [reads_x, reads_y] = stage.op.saves();
                is_kept[stage.input] |= reads_x;
                is_kept[index + 1] |= reads_y;
            }
        }
        let (mut pool, mut of) = (Pool::default(), Vec::new());
        for (number, &len) in lens.iter().enumerate() {
            of.push(if is_kept[number] { pool.add(len) } else { pool.take(len) });
            let Some(index) = number.checked_sub(1) else { continue };
            for input in stages[index].inputs().into_iter().flatten() {
                if last_reader[input].take_if(|last| *last == index).is_some() && !is_kept[input] {
                    pool.free.push(of[input]);
                }
            }
        }
        Self { lens: pool.lens, of }
    }
}

impl Flows {
    /// `lens` are the activations'.
    pub fn new(stages: &[Stage], lens: &[usize]) -> Self {
        let mut is_trained = vec![false];
        for stage in stages {
            let follows = stage.inputs().into_iter().flatten().any(|input| is_trained[input]);
            is_trained.push(follows || stage.op.held().is_some());
        }
        let (mut pool, mut routes) = (Pool::default(), vec![None; stages.len()]);
        let mut gradients = vec![None; lens.len()];
        gradients[stages.len()] = Some(pool.add(lens[stages.len()]));
        for (index, stage) in stages.iter().enumerate().rev() {
            let Some(dy) = gradients[index + 1].filter(|_| is_trained[index + 1]) else { continue };
            let targets = stage.inputs().map(|input| {
                let input = input.filter(|&input| is_trained[input])?;
                let (room, joins) = (pool.take(lens[input]), gradients[input]);
                gradients[input].get_or_insert(room);
                Some(Target { room, len: lens[input], joins })
            });
            let added = targets.iter().flatten().filter(|it| it.joins.is_some());
            pool.free.extend(added.map(|it| it.room).chain([dy]));
            routes[index] = Some(Route { dy, targets });
        }
        Self { lens: pool.lens, routes }
    }
}

#[derive(Default)]
struct Pool {
    lens: Vec<usize>,
    free: Vec<usize>,
}

impl Pool {
    fn add(&mut self, len: usize) -> usize {
        self.lens.push(len);
        self.lens.len() - 1
    }

    /// The free buffer that must grow least, and of those the shortest.
    fn take(&mut self, len: usize) -> usize {
        let fit = |&at: &usize| {
            let held = self.lens[self.free[at]];
            (len.saturating_sub(held), held)
        };
        let Some(best) = (0..self.free.len()).min_by_key(fit) else { return self.add(len) };
        let room = self.free.swap_remove(best);
        self.lens[room] = self.lens[room].max(len);
        room
    }
}

/// One buffer to write, and any of the others to read.
pub(super) fn apart<'a, T>(
    buffers: &'a mut [T],
    written: usize,
) -> (&'a mut T, impl Fn(usize) -> &'a T) {
    let (before, rest) = buffers.split_at_mut(written);
    let (buffer, after) = rest.split_at_mut(1);
    let (before, after) = (&*before, &*after);
    let read = move |room: usize| before.get(room).unwrap_or_else(|| &after[room - written - 1]);
    (&mut buffer[0], read)
}

impl Route {
    /// The buffer of dY, and those of the targets.
    pub(super) fn borrow<T>(self, buffers: &mut [T]) -> (&T, [Option<&mut T>; 2]) {
        let (mut dy, mut targets) = (None, [None, None]);
        for (room, buffer) in buffers.iter_mut().enumerate() {
            match self.targets.iter().position(|it| it.is_some_and(|it| it.room == room)) {
                Some(target) => targets[target] = Some(buffer),
                None if room == self.dy => dy = Some(&*buffer),
                None => {}
            }
        }
        (dy.expect("a stage never writes to the buffer of its dY"), targets)
    }
}
