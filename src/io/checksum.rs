//! The CRC-32 of bytes that pass by in any order, on any thread, some more than once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;

use serde::{Deserialize, Serialize};

use crate::threads::lock;

/// The start, end and CRC of some consecutive bytes.
pub type Run = (u64, u64, u32);

/// Any number of runs of one blob, in constant room. It gives the blob's CRC only if they cover each byte exactly once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Scraps {
    /// A CRC is linear, so each run adds its own, shifted by the bytes that follow it.
    crc: u32,
    /// A digest of each run's end, less one of its start. Where runs meet, the two cancel.
    edges: u64,
    pub bytes: u64,
}

impl Scraps {
    /// `size` is the blob's.
    pub fn add(&mut self, (start, end, crc): Run, size: u64) {
        let crc = join((start, end, crc), (end, size, 0)).2;
        self.merge(Self { crc, edges: edge(end).wrapping_sub(edge(start)), bytes: end - start });
    }

    pub fn merge(&mut self, other: Self) {
        self.crc ^= other.crc;
        self.edges = self.edges.wrapping_add(other.edges);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }

    pub fn whole(&self, size: u64) -> Option<u32> {
        (self.bytes == size && self.edges == edge(size).wrapping_sub(edge(0))).then_some(self.crc)
    }
}

/// The same on every machine.
fn edge(offset: u64) -> u64 {
    let mixed = (offset ^ 0x9e37_79b9_7f4a_7c15).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    mixed ^ mixed >> 32
}

#[derive(Debug, Default)]
pub struct Checksum {
    /// By start. No two overlap or touch.
    runs: Mutex<BTreeMap<u64, (u64, u32)>>,
}

impl Checksum {
    /// Takes in the bytes at `offset`, unless that would make more than `most_runs` separate runs, and says whether it did.
    pub fn record(&self, bytes: &[u8], offset: u64, most_runs: usize) -> bool {
        let range = offset..offset + bytes.len() as u64;
        let unseen = {
            let runs = lock(&self.runs);
            let touches = runs.range(..=range.end).next_back().is_some_and(|(_, (end, _))| *end >= offset);
            if !touches && runs.len() >= most_runs {
                return false;
            }
            gaps(&runs, range)
        };
        for Range { start, end } in unseen {
            self.add((start, end, crc32fast::hash(&bytes[(start - offset) as usize..(end - offset) as usize])));
        }
        true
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

    #[test]
    fn scraps_give_the_plain_crc_only_if_they_cover_each_byte_once() {
        let bytes: Vec<u8> = (0..90).collect();
        let whole = |ranges: &[Range<u64>]| {
            let mut scraps = Scraps::default();
            for Range { start, end } in ranges.iter().cloned() {
                scraps.add((start, end, crc32fast::hash(&bytes[start as usize..end as usize])), 90);
            }
            scraps.whole(90)
        };
        assert_eq!(whole(&[60..90, 0..7, 30..60, 7..30]), Some(crc32fast::hash(&bytes)));
        assert_eq!(whole(&[0..30, 0..30, 60..90]), None);
        assert_eq!(whole(&[0..30, 60..90]), None);
    }
}
