//! A hidden folder beside a local output, in which files are finished one by one and from which all appear at once.
//!
//! It holds `lock-<rank>`, and in `<job>/` the folders `writing`, `files` and `receipts`. A file whose
//! receipt still matches is kept by the next run of the same job.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::receipt::{self, Receipt};
use super::write::{Pending, write_all};
use super::{Destination, Earlier, Job, PARTIAL, Replace, folder, guard};
use crate::error::{Error, Result};
use crate::io::local::{self, create_folder, parent, remove, rename, sync_folder};
use crate::io::{Blob, Location};
use crate::runtime::Task;
use crate::{text, threads};

pub struct Staging<'a> {
    job: Job<'a>,
    output: PathBuf,
    root: PathBuf,
    /// The output folder cannot be renamed or has to stay, so staging is inside it and files move one by one.
    is_inside: bool,
    /// The folders that were made on the way to `root`, innermost first.
    created: Vec<PathBuf>,
    sources: String,
    /// What was put back at the output, where a killed run had moved it aside.
    restored: Option<Earlier>,
    /// The destination changed, so the finished files are worth keeping for when that is cleared up.
    is_blocked: bool,
    _lock: File,
}

impl<'a> Staging<'a> {
    pub fn begin(job: Job<'a>, output: &Path) -> Result<Self> {
        let output = output
            .canonicalize()
            .or_else(|_| std::path::absolute(output))
            .map_err(|error| Error::io("use", output, error))?;
        let is_inside = job.replace == Replace::Weights || output.is_dir() && !folder::can_be_swapped(&output);
        let name = output.file_name().unwrap_or_default().to_string_lossy();
        let root = if is_inside { output.join(PARTIAL) } else { parent(&output).join(format!(".{name}{PARTIAL}")) };
        let created: Vec<PathBuf> =
            root.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned).collect();
        let lock = create_folder(&root).and_then(|()| lock(&root.join(format!("lock-{}", job.worker.rank)), &output));
        let _lock = lock.inspect_err(|_| created.iter().for_each(|folder| drop(fs::remove_dir(folder))))?;
        let sources = receipt::sources(job);
        Ok(Self { job, output, root, is_inside, created, sources, restored: None, is_blocked: false, _lock })
    }

    fn earlier(&self) -> &Earlier {
        self.restored.as_ref().unwrap_or(self.job.earlier)
    }

    fn folder(&self, name: &str) -> PathBuf {
        self.root.join(self.job.id).join(name)
    }

    /// Deals with what a run that was killed left behind.
    fn recover(&mut self) -> Result<()> {
        let replaced = self.root.join("replaced");
        if replaced.exists() && !self.output.exists() {
            rename(&replaced, &self.output)?;
            if self.job.replace == Replace::Nothing {
                return Err(err!(
                    Usage,
                    "{} was being replaced when a run was killed, and is back",
                    self.output.display()
                )
                .help("add --force to replace it"));
            }
            self.restored = Some(Earlier::survey(&Location::Local(self.output.clone()), self.job.files)?);
        }
        let is_stale = |name: &str| name != self.job.id && name != "board" && !name.starts_with("lock-");
        let entries = Location::Local(self.root.clone()).list()?;
        entries.iter().filter(|entry| is_stale(&entry.name)).try_for_each(|entry| remove(&self.root.join(&entry.name)))
    }

    fn receipt(&self, index: usize) -> PathBuf {
        self.folder("receipts").join(format!("{index}.json"))
    }

    /// The receipt, with its CRC, of a file that is there and intact.
    fn verified(&self, index: usize) -> Option<Receipt<u32>> {
        let receipt: Receipt<u32> = serde_json::from_slice(&fs::read(self.receipt(index)).ok()?).ok()?;
        if receipt.sources != self.sources {
            return None;
        }
        let (wanted, mut hasher) = (&self.job.files[index], crc32fast::Hasher::new());
        let file = local::Reader::open(&self.folder("files").join(&wanted.name))
            .ok()
            .filter(|file| file.size() == wanted.size())?;
        let mut buffer = vec![0; file.size().min(1 << 20) as usize];
        for offset in (0..file.size()).step_by(1 << 20) {
            let chunk = &mut buffer[..(file.size() - offset).min(1 << 20) as usize];
            self.job.resources.progress.check().and_then(|()| file.read_at(chunk, offset)).ok()?;
            hasher.update(chunk);
        }
        let is_durable = !self.job.sync
            || File::open(self.folder("files").join(&wanted.name)).and_then(|file| file.sync_all()).is_ok();
        (hasher.finalize() == receipt.proof && is_durable).then_some(receipt)
    }

    fn sync(&self, folder: &Path) -> Result<()> {
        if self.job.sync { sync_folder(folder) } else { Ok(()) }
    }

    /// The folders under `base` that the job's files are in, deepest first.
    fn folders_of_files(&self, base: &Path) -> Vec<PathBuf> {
        let folders = self
            .job
            .files
            .iter()
            .flat_map(|file| Path::new(&file.name).ancestors().skip(1))
            .map(|folder| base.join(folder));
        folders.collect::<std::collections::BTreeSet<_>>().into_iter().rev().collect()
    }

    fn move_files_in(&self) -> Result<()> {
        let (destination, folders) = (Location::Local(self.output.clone()), self.folders_of_files(&self.output));
        guard::unpublish(&destination, self.job)?;
        folders.iter().try_for_each(|folder| create_folder(folder))?;
        let (others, last) = self.job.files.split_at(self.job.files.len() - 1);
        for files in [others, last] {
            files
                .iter()
                .try_for_each(|file| rename(&self.folder("files").join(&file.name), &self.output.join(&file.name)))?;
            folders.iter().try_for_each(|folder| self.sync(folder))?;
        }
        guard::remove_stale(&destination, self.job)
    }

    /// Empties the folder that was replaced. What is not the old checkpoint's, as it came at the last moment, goes back.
    fn rescue(&self, old: &Path) -> Result<()> {
        let old = Location::Local(old.into());
        // What cannot be removed now goes with the rest of the staging folder.
        if self.earlier().remove(&old, |_| false).is_ok() {
            old.as_path().map_or(Ok(()), |old| folder::merge(old, &self.output))?;
        }
        Ok(())
    }

    fn rename_file(&self) -> Result<()> {
        let new = self.folder("files").join(&self.job.files[0].name);
        if self.output.exists() {
            folder::copy_access(&self.output, &new)?;
        }
        rename(&new, &self.output)?;
        self.sync_outer()
    }

    fn sync_outer(&self) -> Result<()> {
        self.sync(parent(&self.output))
            .map_err(|error| error.note("the output is whole, but may not survive a power failure"))
    }

    fn rename_folder(&self) -> Result<()> {
        // It leaves the job's folder first, so that what it replaces is never taken for finished files.
        let (new, replaced) = (self.root.join("new"), self.root.join("replaced"));
        self.folders_of_files(&self.folder("files")).iter().try_for_each(|folder| self.sync(folder))?;
        rename(&self.folder("files"), &new)?;
        let is_empty = || fs::read_dir(&self.output).map_or(true, |mut entries| entries.next().is_none());
        if is_empty() {
            rename(&new, &self.output)?;
        } else if folder::exchange(&new, &self.output) {
            self.rescue(&new)?;
        } else {
            rename(&self.output, &replaced)?;
            rename(&new, &self.output).inspect_err(|_| drop(rename(&replaced, &self.output)))?;
            self.rescue(&replaced)?;
        }
        self.sync_outer()
    }
}

impl Destination for Staging<'_> {
    fn board(&self) -> Location {
        Location::Local(self.root.join("board"))
    }

    fn write(&mut self, files: &[usize], checks: Vec<Task>) -> Result<usize> {
        let (job, rank) = (self.job, self.job.worker.rank);
        if rank == 0 {
            self.recover()?;
            // Files take their group from their folder, and none may show to others what a private one hides.
            if !self.is_inside && self.output.is_dir() {
                create_folder(&self.folder("files"))?;
                folder::copy_access(&self.output, &self.root)?;
                folder::copy_access(&self.output, &self.folder("files"))?;
            }
        }
        let writing = self.folder("writing").join(rank.to_string());
        remove(&if job.worker.count == 1 { self.folder("writing") } else { writing.clone() })?;
        [writing.clone(), self.folder("receipts")]
            .iter()
            .chain(&self.folders_of_files(&self.folder("files")))
            .try_for_each(|folder| create_folder(folder))?;

        let receipts = threads::map(files, |&index| Ok(self.verified(index)))?;
        receipts.iter().flatten().for_each(|receipt| receipt.take_over(job));
        let unfinished: Vec<usize> =
            files.iter().zip(&receipts).filter(|(_, receipt)| receipt.is_none()).map(|(index, _)| *index).collect();
        local::check_space(&self.root, unfinished.iter().map(|&index| job.files[index].size()).sum())?;

        let is_resumable = job.is_resumable();
        let pending = unfinished.iter().map(|&index| {
            let (file, receipt, sources) = (&job.files[index], self.receipt(index), &self.sources);
            let finished = move |crc: Option<u32>| {
                let Some(crc32) = crc.filter(|_| is_resumable) else { return Ok(()) };
                fs::write(&receipt, Receipt::to_bytes(job, sources, crc32))
                    .map_err(|error| Error::io("write", &receipt, error))
            };
            let paths = [writing.join(index.to_string()), self.folder("files").join(&file.name)];
            Pending::new(&file.parts, paths, job.sync, is_resumable, Box::new(finished))
        });
        write_all(&pending.collect::<Vec<_>>(), checks, job.resources)?;
        Ok(files.len() - unfinished.len())
    }

    fn make_way(&mut self) -> Result<()> {
        let job = Job { earlier: self.earlier(), ..self.job };
        guard::check_again(&Location::Local(self.output.clone()), job).inspect_err(|_| self.is_blocked = true)
    }

    fn publish(&mut self) -> Result<()> {
        // Opening a file makes a network file system look afresh at what other machines wrote.
        let size = |name: &str| {
            File::open(self.folder("files").join(name)).and_then(|file| file.metadata()).map(|metadata| metadata.len())
        };
        if let Some(file) = self.job.files.iter().find(|file| size(&file.name).ok() != Some(file.size())) {
            return Err(err!(Io, "{} is missing from {}, or cut short", file.name, self.root.display())
                .help("all workers must see the same storage"));
        }
        if self.job.is_one_file {
            return self.rename_file();
        }
        if self.is_inside { self.move_files_in() } else { self.rename_folder() }
    }

    fn clean_up(&mut self, keep_finished: bool) -> Option<String> {
        let finished = fs::read_dir(self.folder("receipts")).map_or(0, Iterator::count);
        let holds_the_old = self.root.join("replaced").exists() && !self.output.exists();
        if holds_the_old || (keep_finished || self.is_blocked) && (finished > 0 || self.job.worker.count > 1) {
            drop(remove(&self.folder("writing").join(self.job.worker.rank.to_string())));
            return Some(format!(
                "{} keeps {} for the next run",
                self.root.display(),
                text::count(finished, "finished file")
            ));
        }
        // The lock goes last, so that no other run starts in a folder that is being emptied.
        let entries = Location::Local(self.root.clone()).list().unwrap_or_default();
        entries
            .iter()
            .filter(|entry| entry.name != "lock-0")
            .for_each(|entry| drop(remove(&self.root.join(&entry.name))));
        drop((remove(&self.root.join("lock-0")), fs::remove_dir(&self.root)));
        self.created.iter().for_each(|folder| drop(fs::remove_dir(folder)));
        None
    }
}

/// The lock ends with its process. File systems without locks go without.
fn lock(path: &Path, output: &Path) -> Result<File> {
    let busy = || {
        err!(Usage, "another mapc is writing {}", output.display())
            .help("wait for it to end, or choose another place with -o")
    };
    let file = File::options().create(true).append(true).open(path);
    let file = file.map_err(|error| {
        if error.kind() == std::io::ErrorKind::NotFound { busy() } else { Error::io("create", path, error) }
    })?;
    let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let was_removed = path.metadata().map(|named| named.ino()).ok() != file.metadata().map(|open| open.ino()).ok();
    if is_held || was_removed { Err(busy()) } else { Ok(file) }
}
