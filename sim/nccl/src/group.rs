//! Each thread's open group. A call outside any is a group of one.

use std::cell::RefCell;
use std::sync::Arc;

use crate::call::Call;
use crate::communicator::{self, Communicator};
use crate::error::{Result, misuse};
use crate::{end, launch};

#[derive(Default)]
struct Group {
    depth: usize,
    calls: Vec<(Arc<Communicator>, Vec<Call>)>,
    aborts: Vec<Arc<Communicator>>,
    /// The first error, after which nothing of the group runs.
    failure: Option<u32>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

pub fn end() -> Result<()> {
    let closed = GROUP.with_borrow_mut(|group| {
        let depth = group.depth.checked_sub(1);
        group.depth = depth.ok_or_else(|| misuse("ncclGroupEnd came with no group open"))?;
        Result::Ok((group.depth == 0).then(|| std::mem::take(group)))
    });
    let Some(Group { calls, aborts, failure, .. }) = closed? else { return Ok(()) };
    failure.map_or(Ok(()), Err)?;
    if !aborts.is_empty() {
        end::abort(&aborts)?;
    }
    let mut answer = Ok(());
    for (comm, calls) in calls {
        comm.begin(|comm| launch::queue(comm, calls));
        answer = answer.and(comm.answer());
    }
    answer
}

fn within(add: impl FnOnce(&mut Group) -> Result<()>) -> Result<()> {
    start();
    let added = GROUP.with_borrow_mut(|group| {
        add(group).inspect_err(|&code| group.failure = group.failure.or(Some(code)))
    });
    added.and(end())
}

pub fn call(handle: usize, call: Call) -> Result<()> {
    within(|group| {
        let comm = communicator::find(handle)?;
        comm.check_ready(&format!("{:?}", call.kind))?;
        call.check(comm.rank, comm.size)?;
        match group.calls.iter_mut().find(|(known, _)| known.handle == handle) {
            Some((_, calls)) => calls.push(call),
            None => group.calls.push((comm, vec![call])),
        }
        Ok(())
    })
}

pub fn abort(handle: usize) -> Result<()> {
    within(|group| communicator::find(handle).map(|comm| group.aborts.push(comm)))
}
