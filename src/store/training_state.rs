//! What a trainer's processes save besides their tensors, such as a scheduler's state. Each entry is bytes to mapc.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::format::Stored;
use crate::io::Location;
use crate::mesh::{Grid, Rank};
use crate::plan::file::digest;
use crate::{limits, runtime, stored};

const VERSION: u32 = 1;

/// For the digest of each of an entry's values, the numbers of the processes that had it.
type Holders = BTreeMap<String, Vec<u64>>;

/// All the processes of a run. Each rank of the mesh has `width` data-parallel ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Run {
    pub mesh: Grid,
    pub width: u32,
}

impl Run {
    /// The data-parallel index changes fastest.
    pub fn number(self, rank: Rank, index: u32) -> u64 {
        let position = self.mesh.processes().position(|other| other == rank).unwrap_or_default();
        position as u64 * u64::from(self.width) + u64::from(index)
    }

    /// Expert ranks read different data too, so with them the index does not tell a process's share of the data.
    fn is_indexed_by_data(self) -> bool {
        self.mesh.ep == 1 && self.mesh.is_plain()
    }
}

#[derive(Clone)]
pub struct TrainingState {
    run: Run,
    entries: BTreeMap<String, Holders>,
    /// By digest, so that what all processes agree on is stored once.
    pub(super) values: BTreeMap<String, Stored>,
}

/// Released files have this shape, so only optional fields may be added.
#[derive(Serialize, Deserialize)]
struct Index {
    version: u32,
    mesh: stored::Grid,
    width: u32,
    entries: BTreeMap<String, Holders>,
}

impl TrainingState {
    pub fn new(run: Run) -> Self {
        Self { run, entries: BTreeMap::new(), values: BTreeMap::new() }
    }

    pub fn add(&mut self, name: &str, process: u64, digest: &str, value: Stored) {
        self.entries.entry(name.into()).or_default().entry(digest.into()).or_default().push(process);
        self.values.entry(digest.into()).or_insert(value);
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub fn differs_between_processes(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|holders| holders.len() > 1)
    }

    /// The value for a process of `run`. Nothing, if the saved processes differed in it and none is this one's match.
    pub fn read(&self, name: &str, run: Run, rank: Rank, index: u32) -> Result<Option<Vec<u8>>> {
        let Some(wanted) = self.entries.get(name).and_then(|holders| self.choose(holders, run, rank, index)) else {
            return Ok(None);
        };
        let value = self.values.get(wanted).filter(|value| value.bytes() <= limits::STATE_BYTES);
        match value.map(runtime::read).transpose()? {
            Some(bytes) if digest(&bytes) == *wanted => Ok(Some(bytes)),
            _ => Err(err!(Checkpoint: Damaged, "the saved state `{name}` is damaged").help("use another save")),
        }
    }

    fn choose<'h>(&self, holders: &'h Holders, run: Run, rank: Rank, index: u32) -> Option<&'h String> {
        if holders.len() == 1 {
            return holders.keys().next();
        }
        if run == self.run {
            let own = run.number(rank, index);
            return holders.iter().find(|(_, processes)| processes.contains(&own)).map(|(digest, _)| digest);
        }
        if run.width != self.run.width || !run.is_indexed_by_data() || !self.run.is_indexed_by_data() {
            return None;
        }
        // A data loader's state follows the data-parallel index, whatever the other degrees are.
        let mut by_index = HashMap::new();
        for (digest, processes) in holders {
            for process in processes {
                if *by_index.entry(process % u64::from(run.width)).or_insert(digest) != digest {
                    return None;
                }
            }
        }
        by_index.remove(&u64::from(index))
    }

    pub(super) fn index(&self) -> String {
        let (mesh, entries) = (self.run.mesh.into(), self.entries.clone());
        serde_json::json!(Index { version: VERSION, mesh, width: self.run.width, entries }).to_string()
    }

    pub(super) fn from_index(text: &str, values: BTreeMap<String, Stored>, file: &Location) -> Result<Self> {
        let damaged = |cause: &dyn std::fmt::Display| {
            err!(Checkpoint: Damaged, "{file} is damaged: {cause}").help("copy it again, or use another save")
        };
        let fields: serde_json::Value = serde_json::from_str(text).map_err(|error| damaged(&error))?;
        if let Some(version) = fields["version"].as_u64().filter(|version| *version > VERSION.into()) {
            let error =
                err!(Checkpoint: NewerVersion, "{file} is in version {version}, and this mapc reads up to {VERSION}");
            return Err(error.fact("version", version).help("install a newer mapc"));
        }
        let Index { mesh, width, entries, .. } = serde_json::from_value(fields).map_err(|error| damaged(&error))?;
        let mesh = mesh.load().map_err(|error| damaged(&error.message()))?;
        Ok(Self { run: Run { mesh, width }, entries, values })
    }
}
