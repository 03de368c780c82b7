//! Output to object storage. No upload is completed until all are verified.
//!
//! A file whose parts are all there gets a receipt, by which the next run of the same job completes that upload.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::parts::{self, MOST_PARTS, Outgoing};
use super::receipt::{self, Receipt};
use super::{Destination, Job, PARTIAL, guard};
use crate::error::Result;
use crate::format::Part;
use crate::io::objects::{Key, Sent, Upload};
use crate::io::{self, Location};
use crate::runtime::{self, Resources, Task};
use crate::threads::{self, lock};
use crate::{limits, text};

/// Azure discards blocks after a week, and does not say that it has.
const LONGEST_KEPT_SECONDS: u64 = 6 * 24 * 3600;

#[derive(Serialize, Deserialize)]
struct Kept {
    /// The file's name in the output.
    name: String,
    sent: Sent,
    /// Seconds since 1970.
    started: u64,
}

pub struct Uploads<'a> {
    job: Job<'a>,
    /// The output's folder, or its one file.
    destination: Key,
    /// By index of file. Dropping one aborts it.
    open: Vec<(usize, Upload)>,
    /// The files that have receipts.
    finished: Mutex<Vec<usize>>,
    completed: Vec<usize>,
}

impl<'a> Uploads<'a> {
    pub fn new(job: Job<'a>, destination: Key) -> Self {
        Self { job, destination, open: vec![], finished: Mutex::default(), completed: vec![] }
    }

    fn key_of(&self, name: &str) -> Key {
        if self.job.is_one_file { self.destination.clone() } else { self.destination.join(name) }
    }

    fn receipts(&self) -> Location {
        self.board().join("receipts")
    }

    fn receipt_name(&self, file: usize) -> String {
        format!("{}-{file}.json", self.job.id)
    }

    fn read_receipt(&self, name: &str) -> Option<Receipt<Kept>> {
        serde_json::from_slice(&self.receipts().join(name).read(limits::STATE_BYTES).ok()?).ok()
    }

    /// Takes over the uploads that an earlier run of this job finished. The leader aborts those of other jobs.
    fn resume(&mut self, files: &[usize], sources: &str) -> Result<()> {
        let mut names: Vec<String> = self.receipts().list()?.into_iter().map(|entry| entry.name).collect();
        let stale: Vec<String> = names.extract_if(.., |name| !name.starts_with(self.job.id)).collect();
        if self.job.worker.rank == 0 {
            threads::map(&stale, |name| {
                drop(
                    self.read_receipt(name)
                        .map(|Receipt { proof, .. }| self.key_of(&proof.name).resume_upload(proof.sent)),
                );
                self.receipts().join(name).remove()
            })?;
        }
        let kept = threads::map(files, |&file| {
            let name = self.receipt_name(file);
            let Some(receipt) = names.binary_search(&name).ok().and_then(|_| self.read_receipt(&name)) else {
                return Ok(None);
            };
            let upload = self.key_of(&self.job.files[file].name).resume_upload(receipt.proof.sent.clone());
            let is_usable = receipt.sources == sources
                && (io::now() as u64).saturating_sub(receipt.proof.started) < LONGEST_KEPT_SECONDS
                && upload.is_open(MOST_PARTS as usize);
            if is_usable {
                receipt.take_over(self.job);
            }
            Ok(is_usable.then_some((file, upload)))
        })?;
        self.open = kept.into_iter().flatten().collect();
        *lock(&self.finished) = self.open.iter().map(|(file, _)| *file).collect();
        Ok(())
    }

    fn complete(&mut self, count: usize) -> Result<()> {
        let (uploads, completed): (Vec<_>, _) = (self.open.drain(..count).collect(), Mutex::new(Vec::new()));
        let outcome = threads::call_each(uploads, true, |(file, upload)| {
            // Azure would take a later run's question for the start of a new upload, and say that it is open.
            if lock(&self.finished).contains(&file) {
                self.receipts().join(&self.receipt_name(file)).remove()?;
            }
            upload.complete().map(|()| lock(&completed).push(file))
        });
        self.completed.append(&mut lock(&completed));
        outcome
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
        let (job, sources, started) = (self.job, receipt::sources(self.job), (io::now() as u64));
        let part_size = parts::part_size(files.iter().map(|&file| &job.files[file].parts[..]), job.resources)?;
        self.resume(files, &sources)?;
        job.resources.progress.expect(checks.iter().map(Task::bytes).sum());
        runtime::run(&checks, job.resources)?;

        let kept = lock(&self.finished).clone();
        let unfinished: Vec<usize> = files.iter().copied().filter(|file| kept.binary_search(file).is_err()).collect();
        let outgoing = threads::map(&unfinished, |&file| {
            Ok(Outgoing::new(&job.files[file].parts, self.key_of(&job.files[file].name).start_upload()?))
        })?;
        let is_resumable = job.is_resumable();
        let finished = |position: usize| {
            let (index, file) = (unfinished[position], &job.files[unfinished[position]]);
            if is_resumable && file.parts.iter().any(|part| matches!(part, Part::Tensor(..))) {
                let kept = Kept { name: file.name.clone(), sent: outgoing[position].upload.sent(), started };
                self.receipts()
                    .join(&self.receipt_name(index))
                    .write(&Receipt::to_bytes(job, &sources, kept), false)?;
                lock(&self.finished).push(index);
            }
            Ok(())
        };
        let outcome = parts::send(&outgoing, part_size, job.resources, finished);
        self.open.extend(unfinished.into_iter().zip(outgoing.into_iter().map(|file| file.upload)));
        self.open.sort_by_key(|(file, _)| *file);
        outcome.map(|()| kept.len())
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

    fn clean_up(&mut self, keep_finished: bool) -> Option<String> {
        let (finished, mut kept) = (std::mem::take(&mut *lock(&self.finished)), 0);
        for (file, upload) in self.open.drain(..) {
            if keep_finished && finished.contains(&file) {
                upload.leave_open();
                kept += 1;
            }
        }
        // A worker that lost touch with the leader cannot know that its files were not published.
        if self.job.worker.rank == 0 && self.job.replace == super::Replace::Nothing {
            self.completed.iter().for_each(|&index| drop(self.key_of(&self.job.files[index].name).remove()));
        }
        if !keep_finished {
            drop(self.receipts().remove());
        }
        (kept > 0).then(|| format!("{} keeps {} for the next run", self.board(), text::count(kept, "finished file")))
    }
}

/// One file on its own.
pub fn write_file(key: &Key, parts: &[Part], resources: &Resources) -> Result<()> {
    let part_size = parts::part_size([parts].into_iter(), resources)?;
    let file = Outgoing::new(parts, key.start_upload()?);
    parts::send(std::slice::from_ref(&file), part_size, resources, |_| Ok(()))?;
    file.upload.complete()
}
