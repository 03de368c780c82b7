//! Makes files part by part in memory, and sends the parts to object storage.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::error::Result;
use crate::format::{self, Part, Stored};
use crate::io::objects::Upload;
use crate::runtime::{self, Progress, Resources, Target, Task};
use crate::threads::{self, lock};

/// S3's own limit.
const SMALLEST_PART: u64 = 5 << 20;
/// S3 allows one more, which is kept for asking whether an upload is still open.
pub const MOST_PARTS: u64 = 9_999;
const MOST_SIBLINGS: u64 = 32;
/// Under way at one time. Each makes one part of each of some siblings.
const MOST_ROUNDS: usize = 16;
/// A tensor is cut at multiples of this many elements. Siblings' cuts are then alike even if their headers are not.
const GRAIN: u64 = 1 << 13;

pub struct Outgoing<'a> {
    parts: &'a [Part],
    /// Where each of those ends.
    ends: Vec<u64>,
    pub upload: Upload,
    sent: AtomicU64,
}

impl<'a> Outgoing<'a> {
    pub fn new(parts: &'a [Part], upload: Upload) -> Self {
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.size();
            Some(*end)
        });
        Self { parts, ends: ends.collect(), upload, sent: AtomicU64::new(0) }
    }

    fn size(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The stretches that reach into `range`, each with its start.
    fn within(&self, range: &Range<u64>) -> impl Iterator<Item = (u64, &'a Part)> {
        let (first, end) = (self.ends.partition_point(|end| *end <= range.start), range.end);
        let placed = self.parts[first..].iter().zip(&self.ends[first..]).map(|(part, end)| (end - part.size(), part));
        placed.take_while(move |(start, _)| *start < end)
    }
}

/// The size of the parts for files of these contents, if the memory allows any.
pub fn part_size<'p>(files: impl Iterator<Item = &'p [Part]>, resources: &Resources) -> Result<u64> {
    let largest = files.map(format::size_of).max().unwrap_or(0);
    let size = SMALLEST_PART.max(largest.div_ceil(MOST_PARTS));
    let held = size.min(largest);
    if resources.memory < held + held / 8 {
        return Err(
            err!(Usage, "an upload holds a part of {} in memory", crate::text::size(held)).help("raise --memory")
        );
    }
    Ok(size)
}

/// Sends every part of `files`, and tells `finished` the position of each file that is all there.
pub fn send(
    files: &[Outgoing],
    part_size: u64,
    resources: &Resources,
    finished: impl Fn(usize) -> Result<()> + Sync,
) -> Result<()> {
    let sizes = || files.iter().map(Outgoing::size);
    resources.progress.expect(sizes().sum());
    let count = |file: &Outgoing| file.size().div_ceil(part_size).max(1);
    let held = part_size.min(sizes().max().unwrap_or(0)).max(1);

    // Files that take columns of the same matrices are made side by side, so that those are read once.
    let families = siblings(files, 1 << (resources.memory / 3 / held).clamp(1, MOST_SIBLINGS).ilog2());
    let mut rounds = Vec::new();
    for family in &families {
        let longest = files[family.clone()].iter().map(count).max().unwrap_or(0);
        rounds.extend((0..longest).map(|part| (family.clone(), part)));
    }
    let widest = families.iter().map(|family| family.len() as u64).max().unwrap_or(1);
    // As much again as the parts is for reading, and for the client's own copies.
    let lanes = (resources.memory / (widest * held * 2)).clamp(1, resources.threads.unwrap_or(MOST_ROUNDS) as u64);
    let memory = (resources.memory / lanes).saturating_sub(widest * held).max(4096);
    let each = Resources { threads: Some((widest as usize / 2).max(1)), memory, ..resources.clone() };

    let failed = AtomicBool::new(false);
    let run_round = |(family, part): &(Range<usize>, u64)| {
        let members: Vec<usize> = family.clone().filter(|&file| *part < count(&files[file])).collect();
        let range = |file: &Outgoing| part * part_size..file.size().min((part + 1) * part_size);
        let drafts: Vec<_> = members.iter().map(|&file| Draft::new(&files[file], range(&files[file]))).collect();
        let tasks = drafts.iter().map(Draft::tasks).collect::<Result<Vec<_>>>()?;
        runtime::run(&tasks.into_iter().flatten().collect::<Vec<_>>(), &each)?;
        threads::call_each(members.into_iter().zip(drafts), true, |(index, draft)| {
            let file = &files[index];
            file.upload.put_part(*part as usize, draft.finish(&failed, &resources.progress)?)?;
            if file.sent.fetch_add(1, Ordering::AcqRel) + 1 == count(file) { finished(index) } else { Ok(()) }
        })
    };
    let work =
        |(): &mut (), round: usize| run_round(&rounds[round]).inspect_err(|_| failed.store(true, Ordering::Relaxed));
    threads::for_each(rounds.len(), lanes as usize, || Ok(()), work)
}

/// Runs of at most `most` files, each of which takes a slice from among the bytes that the one before it does.
fn siblings(files: &[Outgoing], most: usize) -> Vec<Range<usize>> {
    let mut families: Vec<Range<usize>> = Vec::new();
    let mut before = BTreeMap::<(usize, u64), u64>::new();
    for (index, file) in files.iter().enumerate() {
        let tensors =
            file.parts.iter().filter_map(|part| if let Part::Tensor(tensor, _) = part { Some(tensor) } else { None });
        let spans: BTreeMap<_, _> =
            tensors.filter_map(Stored::main_span).map(|(source, bytes)| ((source, bytes.start), bytes.end)).collect();
        let is_shared = |(&(source, start), &end): (&(usize, u64), &u64)| {
            before.range((source, 0)..(source, end)).next_back().is_some_and(|(_, other_end)| *other_end > start)
        };
        match families.last_mut() {
            Some(family) if family.len() < most && spans.iter().any(is_shared) => family.end += 1,
            _ => families.push(index..index + 1),
        }
        before = spans;
    }
    families
}

/// The bytes in `range` of a file, while they are made.
struct Draft<'a> {
    file: &'a Outgoing<'a>,
    range: Range<u64>,
    bytes: Mutex<Vec<u8>>,
}

impl<'a> Draft<'a> {
    fn new(file: &'a Outgoing<'a>, range: Range<u64>) -> Self {
        Self { file, bytes: Mutex::new(vec![0; (range.end - range.start) as usize]), range }
    }

    /// Takes those of the file's bytes at `offset` that are in its range, and returns them with their offset.
    fn put<'b>(&self, bytes: &'b [u8], offset: u64) -> (&'b [u8], u64) {
        let (start, end) = (offset.max(self.range.start), self.range.end.min(offset + bytes.len() as u64));
        if start >= end {
            return (&[], start);
        }
        let own = &bytes[(start - offset) as usize..(end - offset) as usize];
        lock(&self.bytes)[(start - self.range.start) as usize..][..own.len()].copy_from_slice(own);
        (own, start)
    }

    fn tasks(&self) -> Result<Vec<Task<'_>>> {
        let mut tasks = Vec::new();
        for (start, part) in self.file.within(&self.range) {
            let Part::Tensor(tensor, checksum) = part else { continue };
            let size = tensor.dtype.size();
            let first = self.range.start.saturating_sub(start) / size / GRAIN * GRAIN;
            let last = (self.range.end - start).div_ceil(size).next_multiple_of(GRAIN).min(tensor.view.elements());
            let sink = move |bytes: &[u8], offset: u64| {
                // The neighbouring parts compute some of the same bytes, and each must count only its own.
                let (own, at) = self.put(bytes, start + first * size + offset);
                checksum.iter().for_each(|checksum| _ = checksum.record(own, at - start, usize::MAX));
                Ok(())
            };
            let run = tensor.with_view(tensor.view.run(first..last)?);
            tasks.push(Task::Write { tensor: run, target: Target::Sink(Box::new(sink)) });
        }
        Ok(tasks)
    }

    /// Adds all that lies between the tensors.
    fn finish(self, failed: &AtomicBool, progress: &Progress) -> Result<Vec<u8>> {
        for (start, part) in self.file.within(&self.range) {
            // Earlier parts were begun before this one, so whoever has the rest of a tensor is at work on it.
            while part.framing().is_err() && !failed.load(Ordering::Relaxed) {
                progress.check()?;
                std::thread::sleep(Duration::from_millis(2));
            }
            part.framing()?.inspect(|bytes| _ = self.put(bytes, start));
        }
        Ok(std::mem::take(&mut lock(&self.bytes)))
    }
}
