//! Running independent pieces of work on several threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::Scope;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::error::{Error, Result};

/// For work that waits on storage, whatever the number of cores.
const MOST_WAITING: usize = 64;
/// The threads that [`call_each`] may add, in the whole process.
static SPARE: AtomicUsize = AtomicUsize::new(MOST_WAITING);

pub fn cores() -> usize {
    // Asking reads several files of the control group, which would be most of a small read's time.
    static CORES: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// glibc keeps what a thread has freed for that thread's own use, so headers that were parsed on other threads would
/// count against the process for good.
pub fn release_freed_memory() {
    // SAFETY: it touches only memory that has been freed.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// How many threads to run. More than the `first` are started only when the work turns out to be mostly waiting,
/// as it is on a network file system.
#[derive(Clone, Copy)]
pub struct Crew {
    pub first: usize,
    pub most: usize,
}

impl From<usize> for Crew {
    fn from(threads: usize) -> Self {
        Self { first: threads, most: threads }
    }
}

/// Calls `work` for each of `0..count`, in order, with one `state` for each thread. The earliest failure ends it.
pub fn for_each<S>(
    count: usize,
    crew: impl Into<Crew>,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    for_each_and_finish(count, crew.into(), state, work, |_| Ok(()))
}

/// The same, and each thread calls `finish` when no work is left.
pub fn for_each_and_finish<S>(
    count: usize,
    crew: Crew,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
    finish: impl Fn(&mut S) -> Result<()> + Sync,
) -> Result<()> {
    let worker = |claim: &mut dyn FnMut() -> Option<usize>| {
        let mut state = state().map_err(|error| (0, error))?;
        while let Some(index) = claim() {
            work(&mut state, index).map_err(|error| (index, error))?;
        }
        finish(&mut state).map_err(|error| (count, error))
    };
    run(count, crew, &worker)
}

/// Does the pieces that it can claim, and fails with the number of the piece.
type Worker<'w> = &'w (dyn Fn(&mut dyn FnMut() -> Option<usize>) -> Result<(), (usize, Error)> + Sync);

struct Pool<'w> {
    worker: Worker<'w>,
    count: usize,
    most: usize,
    next: AtomicUsize,
    started: AtomicUsize,
    failures: Mutex<Vec<(usize, Error)>>,
}

fn run(count: usize, crew: Crew, worker: Worker) -> Result<()> {
    let (next, started, failures) = (0.into(), 1.into(), Mutex::default());
    let pool = Pool { worker, count, most: crew.most.min(count), next, started, failures };
    if count > 0 {
        std::thread::scope(|scope| {
            pool.hire(scope, crew.first.saturating_sub(1));
            pool.work(scope);
        });
    }
    let earliest = lock(&pool.failures).drain(..).min_by_key(|(index, _)| *index);
    earliest.map_or(Ok(()), |(_, error)| Err(error))
}

impl Pool<'_> {
    fn has_room(&self) -> bool {
        self.started.load(Ordering::Relaxed) < self.most
    }

    fn hire<'s>(&'s self, scope: &'s Scope<'s, '_>, more: usize) {
        for _ in 0..more {
            if self.next.load(Ordering::Relaxed) < self.count
                && self.started.fetch_add(1, Ordering::Relaxed) < self.most
            {
                // If the system refuses a thread, the others do its share.
                drop(std::thread::Builder::new().spawn_scoped(scope, || self.work(scope)));
            }
        }
    }

    fn work<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        let mut watch = self.has_room().then(Watch::start);
        let mut claim = || {
            if self.has_room() && watch.as_mut().is_some_and(Watch::has_mostly_waited) {
                self.hire(scope, 4);
            }
            Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < self.count)
        };
        if let Err(failure) = (self.worker)(&mut claim) {
            self.next.store(self.count, Ordering::Relaxed);
            lock(&self.failures).push(failure);
        }
    }
}

/// The time, and the processor time of this thread, when it was last looked at.
struct Watch(Instant, Duration);

impl Watch {
    fn start() -> Self {
        Self(Instant::now(), clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default())
    }

    fn has_mostly_waited(&mut self) -> bool {
        let elapsed = self.0.elapsed();
        if elapsed < Duration::from_millis(15) {
            return false;
        }
        let before = std::mem::replace(self, Self::start());
        self.1.saturating_sub(before.1) < elapsed / 10
    }
}

/// Maps `items`, where the work may be mostly waiting for storage.
pub fn map<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let results: Vec<Mutex<Option<U>>> = items.iter().map(|_| Mutex::new(None)).collect();
    let each = |_: &mut (), index: usize| work(&items[index]).map(|result| *lock(&results[index]) = Some(result));
    for_each(items.len(), Crew { first: (2 * cores()).min(16), most: MOST_WAITING }, || Ok(()), each)?;
    Ok(results.iter().filter_map(|result| lock(result).take()).collect())
}

/// Makes each call in turn or, if they are requests over the network, as many at once as there are spare threads.
pub fn call_each<T: Send>(
    calls: impl IntoIterator<Item = T>,
    are_requests: bool,
    call: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    if !are_requests {
        return calls.into_iter().try_for_each(call);
    }
    let calls: Vec<Mutex<Option<T>>> = calls.into_iter().map(|one| Mutex::new(Some(one))).collect();
    let wanted = calls.len().min(MOST_WAITING).saturating_sub(1);
    let spare = SPARE.update(Ordering::Relaxed, Ordering::Relaxed, |spare| spare.saturating_sub(wanted));
    let each = |(): &mut (), index: usize| lock(&calls[index]).take().map_or(Ok(()), &call);
    let outcome = for_each(calls.len(), 1 + spare.min(wanted), || Ok(()), each);
    SPARE.fetch_add(spare.min(wanted), Ordering::Relaxed);
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_waits_gets_more_threads() {
        let threads = Mutex::new(std::collections::HashSet::new());
        let wait = |(): &mut (), _| {
            lock(&threads).insert(std::thread::current().id());
            std::thread::sleep(Duration::from_millis(20));
            Ok(())
        };
        for_each(100, Crew { first: 1, most: 6 }, || Ok(()), wait).unwrap();
        assert_eq!(lock(&threads).len(), 6);
    }
}
