//! Every file that a job has opened, and every checksum recorded in them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::{Blob, Checksum, File, Location, Run, Scraps};
use crate::error::{Diagnostic, Result};
use crate::text;
use crate::threads::{self, lock};

const BUFFER_BYTES: u64 = 1 << 20;

/// Of one entry. Further runs, such as the rows of a column slice, become scraps.
const MOST_RUNS: usize = 256;
const MOST_REPORTED_RUNS: usize = 8;

/// What has been read of the entries that are not yet verified, by name.
pub type Coverage = BTreeMap<String, (Vec<Run>, Scraps)>;

type Entries = Mutex<Vec<Arc<Checked>>>;

/// Archives that are opened only when they are read. Their entries' names begin with their own.
pub trait Unopened: Send + Sync {
    fn open_those(&self, is_wanted: &dyn Fn(&str) -> bool) -> Result<()>;
}

/// Lets such an archive add its entries to the job's.
pub struct Registry {
    entries: Arc<Entries>,
    is_partial: bool,
}

impl Registry {
    pub fn inputs(&self) -> Inputs {
        Inputs { entries: self.entries.clone(), is_partial: self.is_partial, ..Inputs::default() }
    }
}

#[derive(Default)]
pub struct Inputs {
    files: Mutex<Vec<(Location, Arc<dyn File>)>>,
    entries: Arc<Entries>,
    unopened: Mutex<Vec<Weak<dyn Unopened>>>,
    /// What other processes and earlier runs have read.
    absorbed: Mutex<Coverage>,
    warnings: Mutex<Vec<Diagnostic>>,
    /// The job reads one rank's share, so most entries will never be read whole.
    is_partial: bool,
}

impl Inputs {
    pub fn partial() -> Self {
        Self { is_partial: true, ..Self::default() }
    }

    pub fn is_partial(&self) -> bool {
        self.is_partial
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
        if self.is_partial {
            return Arc::new(Checked::new(blob, expected, None));
        }
        let entry = Arc::new(Checked::new(blob, expected, Some(Scraps::default())));
        lock(&self.entries).push(entry.clone());
        entry
    }

    pub fn registry(&self) -> Registry {
        Registry { entries: self.entries.clone(), is_partial: self.is_partial }
    }

    /// If others have read parts of these archives, they are opened to verify the sum.
    pub fn open_on_demand(&self, archives: Weak<dyn Unopened>) {
        lock(&self.unopened).push(archives);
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
        let mut entries = lock(&self.entries);
        entries.retain(|entry| entry.seen.whole(entry.size()) != Some(entry.expected));
        let mut coverage = lock(&self.absorbed).clone();
        for entry in entries.iter() {
            let (mut runs, mut scraps) = (entry.seen.runs(), entry.scraps());
            runs.sort_unstable_by_key(|(start, end, _)| std::cmp::Reverse(end - start));
            runs.drain(runs.len().min(MOST_REPORTED_RUNS)..).for_each(|run| scraps.add(run, entry.size()));
            if !runs.is_empty() {
                add_to(&mut coverage, entry.name(), &runs, scraps);
            }
        }
        coverage
    }

    /// Counts what another process has read of the same files.
    pub fn absorb(&self, coverage: &Coverage) {
        let mut absorbed = lock(&self.absorbed);
        for (name, (runs, scraps)) in coverage {
            add_to(&mut absorbed, name, runs, *scraps);
        }
    }

    /// Reads the rest of each entry that was mostly read, so that padding does not keep it from being verified.
    pub fn verify_checksums(&self) -> Result<()> {
        let absorbed = std::mem::take(&mut *lock(&self.absorbed));
        if !absorbed.is_empty() {
            let is_begun = |archive: &str| {
                absorbed.range(archive.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(archive))
            };
            let unopened: Vec<_> = lock(&self.unopened).iter().filter_map(Weak::upgrade).collect();
            threads::map(&unopened, |archives| archives.open_those(&is_begun))?;
        }
        let mut entries = lock(&self.entries).clone();
        entries.retain(|entry| entry.seen.whole(entry.size()) != Some(entry.expected));
        threads::map(&entries, |entry| entry.verify(absorbed.get(entry.name()))).map(drop)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        lock(&self.files).iter().try_for_each(|(_, file)| file.check_unchanged())
    }
}

fn add_to(coverage: &mut Coverage, name: &str, runs: &[Run], scraps: Scraps) {
    let known = coverage.entry(name.into()).or_default();
    known.0.extend(runs);
    known.0.sort_unstable();
    known.0.dedup();
    known.1.merge(scraps);
}

struct Checked {
    blob: Arc<dyn Blob>,
    expected: u32,
    seen: Checksum,
    /// Nothing, if the job will never verify an entry that it reads in many runs.
    scraps: Option<Mutex<Scraps>>,
}

impl Checked {
    fn new(blob: Arc<dyn Blob>, expected: u32, scraps: Option<Scraps>) -> Self {
        Self { blob, expected, seen: Checksum::default(), scraps: scraps.map(Mutex::new) }
    }

    fn scraps(&self) -> Scraps {
        self.scraps.as_ref().map_or_else(Scraps::default, |scraps| *lock(scraps))
    }

    fn verify(&self, elsewhere: Option<&(Vec<Run>, Scraps)>) -> Result<()> {
        let (size, mut all) = (self.size(), self.scraps());
        if let Some((runs, scraps)) = elsewhere {
            runs.iter().filter(|run| run.0 < run.1 && run.1 <= size).for_each(|run| self.seen.merge(*run));
            all.merge(*scraps);
        }
        self.seen.runs().into_iter().for_each(|run| all.add(run, size));
        if let Some(found) = all.whole(size) {
            return self.compare(Some(found));
        }
        // Runs from elsewhere may have displaced each other, so they understate how much was used.
        if elsewhere.is_some() || all.bytes >= size.div_ceil(2) {
            let mut buffer = vec![0; size.min(BUFFER_BYTES) as usize];
            // One pass costs less than a read for each of many gaps.
            let gaps = self.seen.gaps(size);
            let is_scattered = gaps.len() > MOST_REPORTED_RUNS;
            for gap in if is_scattered { std::iter::once(0..size).collect() } else { gaps } {
                for start in gap.clone().step_by(BUFFER_BYTES as usize) {
                    let bytes = &mut buffer[..(gap.end - start).min(BUFFER_BYTES) as usize];
                    self.blob.read_at(bytes, start)?;
                    self.seen.record(bytes, start, usize::MAX);
                }
            }
        }
        self.compare(self.seen.whole(size))
    }

    fn compare(&self, found: Option<u32>) -> Result<()> {
        match found {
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
        if !self.seen.record(buffer, offset, MOST_RUNS)
            && let Some(scraps) = &self.scraps
        {
            let run = (offset, offset + buffer.len() as u64, crc32fast::hash(buffer));
            lock(scraps).add(run, self.size());
        }
        self.compare(self.seen.whole(self.size()))
    }

    fn is_remote(&self) -> bool {
        self.blob.is_remote()
    }
}
