//! Every file that a job has opened, and every checksum recorded in them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::{Blob, Checksum, File, Location, Run};
use crate::error::{Diagnostic, Result};
use crate::text;
use crate::threads::{self, lock};

const BUFFER_BYTES: u64 = 1 << 20;

/// What has been read of the entries that are not yet verified, by name.
pub type Coverage = BTreeMap<String, Vec<Run>>;

#[derive(Default)]
pub struct Inputs {
    files: Mutex<Vec<(Location, Arc<dyn File>)>>,
    entries: Mutex<Vec<Arc<Checked>>>,
    warnings: Mutex<Vec<Diagnostic>>,
    /// The job reads one rank's share, so most entries will never be read whole.
    is_partial: bool,
}

impl Inputs {
    pub fn partial() -> Self {
        Self { is_partial: true, ..Self::default() }
    }

    pub fn open(&self, location: &Location) -> Result<Arc<dyn Blob>> {
        let file = location.open()?;
        self.warn(location.warning());
        lock(&self.files).push((location.clone(), file.clone()));
        Ok(file)
    }

    pub fn read_text(&self, location: &Location, limit: u64) -> Result<String> {
        let (text, is_faulty) = text::decode(&self.open(location)?.read_all(limit)?);
        self.warn(is_faulty.then(|| text::invalid_bytes(location)));
        Ok(text)
    }

    fn warn(&self, warning: Option<Diagnostic>) {
        let mut warnings = lock(&self.warnings);
        if let Some(new) = warning.filter(|warning| !warnings.contains(warning)) {
            warnings.push(new);
        }
    }

    /// What reaching the files and reading their text has warned of.
    pub fn warnings(&self) -> Vec<Diagnostic> {
        lock(&self.warnings).clone()
    }

    /// `blob`, which fails the read that completes it unless it has the CRC `expected`.
    pub fn checked(&self, blob: Arc<dyn Blob>, expected: u32) -> Arc<dyn Blob> {
        let most_runs = if self.is_partial { 64 } else { 1 << 16 };
        let entry =
            Arc::new(Checked { blob, expected, seen: Checksum::default(), most_runs, was_absorbed: false.into() });
        lock(&self.entries).push(entry.clone());
        entry
    }

    pub fn locations(&self) -> Vec<Location> {
        lock(&self.files).iter().map(|(location, _)| location.clone()).collect()
    }

    /// The path and stamp of each file.
    pub fn stamps(&self) -> Vec<String> {
        self.describe(|file| file.stamp().into())
    }

    /// The path and [identity](File::identity) of each file.
    pub fn identities(&self) -> Vec<String> {
        self.describe(|file| file.identity())
    }

    /// The order does not depend on threads.
    fn describe(&self, fact: impl Fn(&dyn File) -> String) -> Vec<String> {
        let mut lines: Vec<_> = lock(&self.files).iter().map(|(at, file)| format!("{at} {}", fact(&**file))).collect();
        lines.sort_unstable();
        lines.dedup();
        lines
    }

    pub fn coverage(&self) -> Coverage {
        let entries = lock(&self.entries);
        let begun = entries.iter().filter(|entry| entry.seen.whole(entry.size()) != Some(entry.expected));
        begun.map(|entry| (entry.name().to_owned(), entry.seen.runs())).filter(|(_, runs)| !runs.is_empty()).collect()
    }

    /// Counts what another process has read of the same files.
    pub fn absorb(&self, coverage: &Coverage) {
        for entry in lock(&self.entries).iter() {
            let runs = coverage.get(entry.name()).into_iter().flatten();
            for run in runs.filter(|run| run.0 < run.1 && run.1 <= entry.size()) {
                entry.seen.merge(*run);
                entry.was_absorbed.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Reads the rest of each entry that was mostly read, so that padding does not keep it from being verified.
    pub fn verify_checksums(&self) -> Result<()> {
        let entries = if self.is_partial { vec![] } else { lock(&self.entries).clone() };
        let complete = |buffer: &mut Vec<u8>, index: usize| {
            let entry = &entries[index];
            let gaps = entry.seen.gaps(entry.size());
            if entry.was_absorbed.load(Ordering::Relaxed)
                || gaps.iter().map(|gap| gap.end - gap.start).sum::<u64>() <= entry.size() / 2
            {
                for (start, end) in gaps
                    .into_iter()
                    .flat_map(|gap| gap.clone().step_by(BUFFER_BYTES as usize).map(move |at| (at, gap.end)))
                {
                    entry.read_at(&mut buffer[..(end - start).min(BUFFER_BYTES) as usize], start)?;
                }
            }
            entry.compare()
        };
        threads::for_each(entries.len(), threads::cores().min(4), || Ok(vec![0; BUFFER_BYTES as usize]), complete)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        lock(&self.files).iter().try_for_each(|(_, file)| file.check_unchanged())
    }
}

struct Checked {
    blob: Arc<dyn Blob>,
    expected: u32,
    seen: Checksum,
    most_runs: usize,
    /// Runs from elsewhere may have displaced each other, so `seen` understates how much was used.
    was_absorbed: AtomicBool,
}

impl Checked {
    fn compare(&self) -> Result<()> {
        match self.seen.whole(self.size()) {
            Some(found) if found != self.expected => {
                Err(err!(Checkpoint: Damaged, "{} is damaged: its checksum is wrong", self.name())
                    .note(format!("the file records the CRC {:08x}, and the bytes give {found:08x}", self.expected))
                    .help("copy or download it again, or use another save"))
            }
            _ => Ok(()),
        }
    }
}

impl Blob for Checked {
    fn name(&self) -> &str {
        self.blob.name()
    }

    fn size(&self) -> u64 {
        self.blob.size()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.blob.read_at(buffer, offset)?;
        self.seen.record(buffer, offset, self.most_runs);
        self.compare()
    }

    fn is_remote(&self) -> bool {
        self.blob.is_remote()
    }
}
