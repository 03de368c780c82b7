//! Fetches small neighbouring ranges of remote files together, and keeps them until each has been asked for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::Blob;
use crate::error::Result;
use crate::threads::lock;

const LARGEST: u64 = 2 << 20;
/// For all files together. The oldest bundle goes first, and what was left in it is then fetched on its own.
const MOST_HELD: u64 = 96 << 20;

/// A bundle that is being fetched, or has been.
struct Fetched {
    /// Its file, and where it is there.
    place: (usize, Range<u64>),
    bytes: OnceLock<Result<Vec<u8>>>,
    served: AtomicU64,
}

struct Bundled {
    file: Arc<dyn Blob>,
    number: usize,
    /// In order, each with whether it has been fetched.
    bundles: Vec<(Range<u64>, AtomicBool)>,
    held: Arc<Mutex<VecDeque<Arc<Fetched>>>>,
}

/// The same files, for a reader that will ask for the `wanted` ranges of each, in roughly their order.
pub fn bundled(files: &[Arc<dyn Blob>], wanted: Vec<Vec<Range<u64>>>) -> Vec<Arc<dyn Blob>> {
    // A bundle of every file is open at one time, and some are ahead of the others.
    let (largest, held) = ((MOST_HELD / 3 / files.len().max(1) as u64).min(LARGEST), Arc::default());
    let mut all: Vec<Arc<dyn Blob>> = Vec::new();
    for (number, (file, mut ranges)) in files.iter().zip(wanted).enumerate() {
        ranges.sort_unstable_by_key(|range| range.start);
        let mut runs: Vec<(Range<u64>, usize)> = Vec::new();
        for range in ranges {
            match runs.last_mut() {
                Some((run, count)) if run.end == range.start && range.end - run.start <= largest => {
                    (run.end, *count) = (range.end, *count + 1);
                }
                _ => runs.push((range, 1)),
            }
        }
        let bundles = runs.into_iter().filter(|(_, count)| *count > 1).map(|(run, _)| (run, false.into())).collect();
        all.push(Arc::new(Bundled { file: file.clone(), number, bundles, held: Arc::clone(&held) }));
    }
    all
}

impl Bundled {
    /// The bundle that has all of `wanted`, unless there is none or it has gone.
    fn bundle_with(&self, wanted: Range<u64>) -> Option<Arc<Fetched>> {
        let (range, is_fetched) =
            self.bundles.get(self.bundles.partition_point(|(range, _)| range.end <= wanted.start))?;
        if wanted.start < range.start || wanted.end > range.end {
            return None;
        }
        let (place, mut held) = ((self.number, range.clone()), lock(&self.held));
        if is_fetched.swap(true, Ordering::Relaxed) {
            return held.iter().find(|fetched| fetched.place == place).cloned();
        }
        held.push_back(Arc::new(Fetched { place, bytes: OnceLock::new(), served: 0.into() }));
        while held.iter().map(|fetched| fetched.size()).sum::<u64>() > MOST_HELD {
            held.pop_front();
        }
        held.back().cloned()
    }

    /// Whether a bundle had the bytes.
    fn serve(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        let length = buffer.len() as u64;
        let Some(fetched) = self.bundle_with(offset..offset.saturating_add(length)) else { return Ok(false) };
        let start = fetched.place.1.start;
        let bytes = fetched.bytes.get_or_init(|| self.file.read_range(start, fetched.size()));
        bytes.as_ref().map_err(Clone::clone)?.read_at(buffer, offset - start)?;
        if fetched.served.fetch_add(length, Ordering::Relaxed) + length >= fetched.size() {
            lock(&self.held).retain(|other| !Arc::ptr_eq(other, &fetched));
        }
        Ok(true)
    }
}

impl Fetched {
    fn size(&self) -> u64 {
        self.place.1.end - self.place.1.start
    }
}

impl Blob for Bundled {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        if self.serve(buffer, offset)? { Ok(()) } else { self.file.read_at(buffer, offset) }
    }

    fn peek_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        if self.serve(buffer, offset)? { Ok(()) } else { self.file.peek_at(buffer, offset) }
    }

    fn is_remote(&self) -> bool {
        self.file.is_remote()
    }
}
