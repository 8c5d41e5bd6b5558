//! Parallel work within cargo's limit on jobs.

use std::sync::{Mutex, mpsc};
use std::thread;

use super::Result;

/// Applies `work` to each item, starting them in order. The results come in any order.
pub fn map<T: Sync, R: Send>(
    items: Vec<T>,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (queue, results) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().expect("no job panics").next();
    let drain = || {
        while let Some(item) = next() {
            let result = work(item);
            if result.is_err() {
                while next().is_some() {}
            }
            results.lock().expect("no job panics").push(result);
        }
    };

    let (sender, tokens) = mpsc::channel();
    // SAFETY: cargo passed the jobserver's descriptors, and nothing here has closed them.
    #[allow(unsafe_code)]
    let client = unsafe { jobserver::Client::from_env() };
    let ask = |client: jobserver::Client| {
        client.into_helper_thread(move |token| drop(sender.send(token)))
    };
    let helper = client.map(ask).transpose()?;
    for _ in 1..items.len() {
        helper.iter().for_each(jobserver::HelperThread::request_token);
    }
    thread::scope(|scope| {
        // The build script's own token pays for one worker. Dropping the helper ends `tokens`.
        scope.spawn(move || {
            drain();
            drop(helper);
        });
        for token in tokens.into_iter().flatten() {
            scope.spawn(move || {
                drain();
                drop(token);
            });
        }
    });
    results.into_inner().expect("no job panics").into_iter().collect()
}
