//! Running independent pieces of work on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::Result;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `work` for each of `0..count`, in order, with one `state` for each thread. The earliest failure ends it.
pub fn for_each<S>(
    count: usize,
    threads: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    for_each_and_finish(count, threads, state, work, |_| Ok(()))
}

/// The same, and each thread calls `finish` when no work is left.
pub fn for_each_and_finish<S>(
    count: usize,
    threads: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
    finish: impl Fn(&mut S) -> Result<()> + Sync,
) -> Result<()> {
    let (next, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count);
    let worker = || {
        let outcome = state().map_err(|error| (0, error)).and_then(|mut state| {
            std::iter::from_fn(claim).try_for_each(|index| work(&mut state, index).map_err(|error| (index, error)))?;
            finish(&mut state).map_err(|error| (count, error))
        });
        if let Err(failure) = outcome {
            next.store(count, Ordering::Relaxed);
            lock(&failures).push(failure);
        }
    };
    std::thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        (1..threads.min(count)).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, worker)));
        if count > 0 {
            worker();
        }
    });
    lock(&failures).drain(..).min_by_key(|(index, _)| *index).map_or(Ok(()), |(_, error)| Err(error))
}

/// Maps `items` on a few threads for each core, since the work is mostly waiting for storage.
pub fn map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let results: Vec<Mutex<Option<U>>> = items.iter().map(|_| Mutex::new(None)).collect();
    let each = |_: &mut (), index: usize| work(&items[index]).map(|result| *lock(&results[index]) = Some(result));
    for_each(items.len(), (2 * cores()).min(16), || Ok(()), each)?;
    Ok(results.iter().filter_map(|result| lock(result).take()).collect())
}
