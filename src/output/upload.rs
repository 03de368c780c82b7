//! Output to object storage. Files are made part by part in memory, and no upload is completed until all are verified.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{Destination, Job, PARTIAL, guard};
use crate::error::Result;
use crate::format::{self, Part};
use crate::io::Location;
use crate::io::objects::{Key, Upload};
use crate::runtime::{self, Resources, Target, Task};
use crate::threads::{self, lock};

/// S3's own limits.
const SMALLEST_PART: u64 = 5 << 20;
const MOST_PARTS: u64 = 10_000;

pub struct Uploads<'a> {
    job: Job<'a>,
    /// The output's folder, or its one file.
    destination: Key,
    /// By index of file. Dropping one aborts it.
    open: Vec<(usize, Upload)>,
    completed: Vec<usize>,
}

impl<'a> Uploads<'a> {
    pub fn new(job: Job<'a>, destination: Key) -> Self {
        Self { job, destination, open: vec![], completed: vec![] }
    }

    fn key_of(&self, file: usize) -> Key {
        if self.job.is_one_file { self.destination.clone() } else { self.destination.join(&self.job.files[file].name) }
    }

    fn complete(&mut self, count: usize) -> Result<()> {
        self.open.drain(..count).try_for_each(|(index, upload)| upload.complete().map(|()| self.completed.push(index)))
    }
}

impl Destination for Uploads<'_> {
    fn board(&self) -> Location {
        if self.job.is_one_file {
            return Location::Object(self.destination.parent().join(&format!(".{}{PARTIAL}", self.destination.name())));
        }
        Location::Object(self.destination.join(PARTIAL))
    }

    fn write(&mut self, files: &[usize], checks: Vec<Task>) -> Result<usize> {
        self.job.resources.progress.expect(checks.iter().map(Task::bytes).sum());
        runtime::run(&checks, self.job.resources)?;
        let named = files.iter().map(|&index| (self.key_of(index), self.job.files[index].parts.as_slice()));
        self.open = files.iter().copied().zip(send(&named.collect::<Vec<_>>(), self.job.resources)?).collect();
        Ok(0)
    }

    fn make_way(&mut self) -> Result<()> {
        let folder = Location::Object(self.destination.clone());
        guard::check_again(&folder, self.job)?;
        guard::unpublish(&folder, self.job)
    }

    fn hand_over(&mut self) -> Result<()> {
        self.complete(self.open.len() - usize::from(self.job.worker.rank == 0))
    }

    fn publish(&mut self) -> Result<()> {
        self.complete(self.open.len())?;
        self.completed.clear();
        guard::remove_stale(&Location::Object(self.destination.clone()), self.job)
    }

    fn clean_up(&mut self, _: bool) -> Option<String> {
        self.open.clear();
        // A worker that lost touch with the leader cannot know that its files were not published.
        if self.job.worker.rank == 0 && self.job.replace == super::Replace::Nothing {
            self.completed.iter().for_each(|&index| drop(self.key_of(index).remove()));
        }
        None
    }
}

/// Uploads every part of `files`, and leaves completing them to the caller.
pub fn send(files: &[(Key, &[Part])], resources: &Resources) -> Result<Vec<Upload>> {
    let sizes: Vec<u64> = files.iter().map(|(_, parts)| format::size_of(parts)).collect();
    let part_size = (resources.memory / 16)
        .clamp(SMALLEST_PART, 16 << 20)
        .max(sizes.iter().max().unwrap_or(&0).div_ceil(MOST_PARTS));
    let held = part_size.min(*sizes.iter().max().unwrap_or(&0));
    if resources.memory < held + held / 8 {
        return Err(
            err!(Usage, "an upload holds a part of {} in memory", crate::text::size(held)).help("raise --memory")
        );
    }
    let lanes = (resources.memory / (2 * part_size)).clamp(1, resources.threads.unwrap_or(8) as u64);
    let each = Resources { threads: Some(1), memory: (resources.memory / lanes - held).max(4096), ..resources.clone() };
    resources.progress.expect(sizes.iter().sum());

    let uploads = threads::map(files, |(key, _)| key.start_upload())?;
    let pieces: Vec<(usize, u64)> = sizes
        .iter()
        .enumerate()
        .flat_map(|(file, size)| (0..size.div_ceil(part_size).max(1)).map(move |part| (file, part)))
        .collect();
    let failed = AtomicBool::new(false);
    threads::for_each(
        pieces.len(),
        lanes as usize,
        || Ok(()),
        |(), index| {
            let (file, part) = pieces[index];
            let bytes = make(files[file].1, part * part_size..sizes[file].min((part + 1) * part_size), &each, &failed);
            bytes
                .and_then(|bytes| uploads[file].put_part(part as usize, bytes))
                .inspect_err(|_| failed.store(true, Ordering::Relaxed))
        },
    )?;
    Ok(uploads)
}

/// The bytes in `range` of a file.
fn make(parts: &[Part], range: Range<u64>, resources: &Resources, failed: &AtomicBool) -> Result<Vec<u8>> {
    let buffer = Mutex::new(vec![0; (range.end - range.start) as usize]);
    let put = |bytes: &[u8], offset: u64| {
        let (start, end) = (offset.max(range.start), range.end.min(offset + bytes.len() as u64));
        if start < end {
            lock(&buffer)[(start - range.start) as usize..(end - range.start) as usize]
                .copy_from_slice(&bytes[(start - offset) as usize..(end - offset) as usize]);
        }
    };
    let placed = parts.iter().scan(0, |offset, part| Some((std::mem::replace(offset, *offset + part.size()), part)));
    let touched: Vec<(u64, &Part)> =
        placed.filter(|(start, part)| *start < range.end && start + part.size() > range.start).collect();
    let mut tasks = Vec::new();
    for &(start, part) in &touched {
        let Part::Tensor(tensor, checksum) = part else { continue };
        let (size, elements) = (tensor.dtype.size(), tensor.view.elements());
        let (first, last) =
            (range.start.saturating_sub(start) / size, (range.end - start).div_ceil(size).min(elements));
        let sink = move |bytes: &[u8], offset: u64| {
            checksum.iter().for_each(|checksum| checksum.record(bytes, first * size + offset, usize::MAX));
            put(bytes, start + first * size + offset);
            Ok(())
        };
        let run = tensor.with_view(tensor.view.clone().reshape(&[elements])?.slice(0, first..last));
        tasks.push(Task::Write { tensor: run, target: Target::Sink(Box::new(sink)) });
    }
    runtime::run(&tasks, resources)?;
    drop(tasks);
    for (start, part) in touched {
        // Earlier parts were begun before this one, so whoever has the rest of a tensor is at work on it.
        while part.framing().is_err() && !failed.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(2));
        }
        part.framing()?.inspect(|bytes| put(bytes, start));
    }
    Ok(std::mem::take(&mut lock(&buffer)))
}
