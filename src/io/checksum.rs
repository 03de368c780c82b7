//! The CRC-32 of bytes that pass by in any order, on any thread, some more than once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;

use crate::threads::lock;

/// The start, end and CRC of some consecutive bytes.
pub type Run = (u64, u64, u32);

#[derive(Debug, Default)]
pub struct Checksum {
    /// By start. No two overlap or touch.
    runs: Mutex<BTreeMap<u64, (u64, u32)>>,
}

impl Checksum {
    /// Takes in the bytes at `offset`, unless that would make more than `most_runs` separate runs.
    pub fn record(&self, bytes: &[u8], offset: u64, most_runs: usize) {
        let range = offset..offset + bytes.len() as u64;
        let unseen = {
            let runs = lock(&self.runs);
            let touches = runs.range(..=range.end).next_back().is_some_and(|(_, (end, _))| *end >= offset);
            if touches || runs.len() < most_runs { gaps(&runs, range) } else { vec![] }
        };
        for Range { start, end } in unseen {
            self.add((start, end, crc32fast::hash(&bytes[(start - offset) as usize..(end - offset) as usize])));
        }
    }

    /// Ignores a run that overlaps a known one, because a CRC cannot be cut.
    pub fn add(&self, mut run: Run) {
        let mut runs = lock(&self.runs);
        match runs.range(..run.1).next_back().map(|(&start, &(end, crc))| (start, end, crc)) {
            Some(before) if before.1 > run.0 => return,
            Some(before) if before.1 == run.0 => run = join(before, run),
            _ => {}
        }
        if let Some((end, crc)) = runs.remove(&run.1) {
            run = join(run, (run.1, end, crc));
        }
        runs.insert(run.0, (run.1, run.2));
    }

    /// Adds a run that was seen elsewhere, in place of those that it overlaps, if that covers more.
    pub fn merge(&self, run: Run) {
        let mut runs = lock(&self.runs);
        let overlapping = runs.range(..run.1).rev().take_while(|(_, (end, _))| *end > run.0);
        let overlapping: Vec<(u64, u64)> = overlapping.map(|(start, (end, _))| (*start, end - start)).collect();
        if overlapping.iter().map(|(_, length)| length).sum::<u64>() < run.1 - run.0 {
            overlapping.iter().for_each(|(start, _)| _ = runs.remove(start));
            drop(runs);
            self.add(run);
        }
    }

    /// The CRC of the first `size` bytes, once all have been seen.
    pub fn whole(&self, size: u64) -> Option<u32> {
        if size == 0 { Some(0) } else { lock(&self.runs).get(&0).filter(|(end, _)| *end == size).map(|(_, crc)| *crc) }
    }

    pub fn gaps(&self, size: u64) -> Vec<Range<u64>> {
        gaps(&lock(&self.runs), 0..size)
    }

    pub fn runs(&self) -> Vec<Run> {
        lock(&self.runs).iter().map(|(&start, &(end, crc))| (start, end, crc)).collect()
    }
}

fn join(first: Run, second: Run) -> Run {
    let mut hasher = Hasher::new_with_initial(first.2);
    hasher.combine(&Hasher::new_with_initial_len(second.2, second.1 - second.0));
    (first.0, second.1, hasher.finalize())
}

fn gaps(runs: &BTreeMap<u64, (u64, u32)>, range: Range<u64>) -> Vec<Range<u64>> {
    let covered = runs.range(..range.start).next_back().map_or(0, |(_, (end, _))| *end);
    let (mut gaps, mut next) = (Vec::new(), range.start.max(covered));
    for (&start, &(end, _)) in runs.range(range.clone()) {
        gaps.push(next..start);
        next = end;
    }
    gaps.push(next..range.end);
    gaps.retain(|gap| !gap.is_empty());
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_reads_in_any_order_give_the_plain_crc() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..500).map(|_| random.u8(..)).collect();
        let checksum = Checksum::default();
        while !checksum.gaps(500).is_empty() {
            assert_eq!(checksum.whole(500), None);
            let start = random.usize(..500);
            checksum.record(&bytes[start..(start + random.usize(..40)).min(500)], start as u64, usize::MAX);
        }
        assert_eq!(checksum.whole(500), Some(crc32fast::hash(&bytes)));
    }
}
