//! What one process says of its part of a trainer's save, and the JSON file that holds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Group;
use super::save::Extent;
use crate::error::Result;
use crate::io::Location;
use crate::limits;
use crate::mesh::{Grid, Rank, Slot};

/// Version 2 has further axes, and version 3 an optimizer or further state. A save is written in the lowest that fits.
const VERSION: u32 = 3;

/// What a tensor in a part is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Weight,
    Moment,
    Master,
    /// The bytes of an entry of the further state.
    State,
}

/// What a process knows of Adam besides its tensors.
#[derive(Debug, Clone)]
pub struct SavedOptimizer {
    /// Nothing, if it has no weight that has taken one.
    pub step: Option<u64>,
    pub groups: Vec<Group>,
}

#[derive(Debug, Clone)]
pub struct Saved {
    pub kind: Kind,
    pub slot: Slot,
    /// Its key in the part.
    pub key: String,
    /// Of the rank's whole tensor.
    pub shape: Vec<u64>,
    pub extent: Extent,
    pub crc32: u32,
}

#[derive(Debug, Clone)]
pub struct Receipt {
    pub save_id: String,
    /// The digest of the plan.
    pub plan: String,
    pub mesh: Grid,
    pub rank: Rank,
    /// Which of how many data-parallel shards of the rank this is.
    pub shard: [u32; 2],
    /// Seconds since 1970: when the process first used mapc, and when it began this part.
    pub started: f64,
    pub written: f64,
    pub tensors: Vec<Saved>,
    pub optimizer: Option<SavedOptimizer>,
    /// The digest of each entry of the further state.
    pub state: BTreeMap<String, String>,
}

/// The name of a part and of its receipt, without the extension.
pub fn stem(rank: Rank, shard: u32) -> String {
    format!("tp{}-pp{}-ep{}-shard{shard}", rank.tp, rank.pp, rank.ep)
}

impl Receipt {
    pub fn to_bytes(&self) -> Vec<u8> {
        let saved = |saved: &Saved| stored::Saved {
            kind: (saved.kind != Kind::Weight).then_some(saved.kind),
            slot: (&saved.slot).into(),
            key: saved.key.clone(),
            shape: saved.shape.clone(),
            extent: match &saved.extent {
                Extent::Whole => stored::Extent::Whole,
                Extent::Box(start) => stored::Extent::Box(start.clone()),
                Extent::Flat(start) => stored::Extent::Flat(*start),
            },
            crc32: saved.crc32,
        };
        let group = |group: &Group| stored::Group {
            settings: group.settings.clone(),
            members: group.slots.iter().map(Into::into).collect(),
        };
        let optimizer = self.optimizer.as_ref().map(|optimizer| stored::Optimizer {
            step: optimizer.step,
            groups: optimizer.groups.iter().map(group).collect(),
        });
        let receipt = stored::Receipt {
            version: self.version(),
            save_id: self.save_id.clone(),
            plan: self.plan.clone(),
            mesh: self.mesh.into(),
            rank: self.rank.into(),
            shard: self.shard,
            started: self.started,
            written: self.written,
            tensors: self.tensors.iter().map(saved).collect(),
            optimizer,
            state: self.state.clone(),
        };
        serde_json::json!(receipt).to_string().into_bytes()
    }

    fn version(&self) -> u32 {
        if self.optimizer.is_some() || !self.state.is_empty() {
            return 3;
        }
        if self.mesh.is_plain() { 1 } else { 2 }
    }

    pub fn read(folder: &Location, expected_stem: &str) -> Result<Self> {
        let location = folder.join(&format!("{expected_stem}.json"));
        let damaged = |cause: &dyn std::fmt::Display| {
            err!(Checkpoint: Damaged, "{location} is damaged: {cause}").help("save again")
        };
        let fields: serde_json::Value =
            serde_json::from_slice(&location.read(limits::CONFIG_BYTES)?).map_err(|error| damaged(&error))?;
        if let Some(version) = fields["version"].as_u64().filter(|version| *version > VERSION.into()) {
            let error = err!(
                Checkpoint: NewerVersion,
                "{location} is in version {version} of the save format, and this mapc reads up to {VERSION}"
            );
            return Err(error.fact("version", version).help("install a newer mapc"));
        }
        let stored = serde_json::from_value(fields).map_err(|error| damaged(&error))?;
        let receipt = Self::load(stored).map_err(|error| damaged(&error.message()))?;
        if !receipt.is_possible() || stem(receipt.rank, receipt.shard[0]) != expected_stem {
            return Err(damaged(&"it is another rank's, or of an impossible one"));
        }
        Ok(receipt)
    }

    fn load(receipt: stored::Receipt) -> Result<Self> {
        let saved = |stored::Saved { kind, slot, key, shape, extent, crc32 }| {
            let extent = match extent {
                stored::Extent::Whole => Extent::Whole,
                stored::Extent::Box(start) => Extent::Box(start),
                stored::Extent::Flat(start) => Extent::Flat(start),
            };
            Saved { kind: kind.unwrap_or_default(), slot: slot.into(), key, shape, extent, crc32 }
        };
        let stored::Receipt { save_id, plan, mesh, rank, shard, started, written, tensors, optimizer, state, .. } =
            receipt;
        let tensors = tensors.into_iter().map(saved).collect();
        let group = |stored::Group { settings, members }| Group {
            settings,
            slots: members.into_iter().map(Into::into).collect(),
            ..Group::default()
        };
        let optimizer = optimizer
            .map(|stored| SavedOptimizer { step: stored.step, groups: stored.groups.into_iter().map(group).collect() });
        let (mesh, rank) = (mesh.load()?, rank.into());
        Ok(Self { save_id, plan, mesh, rank, shard, started, written, tensors, optimizer, state })
    }

    fn is_possible(&self) -> bool {
        let [shard, shards] = self.shard;
        shard < shards
            && u64::from(shards) * self.mesh.processes().count() as u64 <= 16 * limits::RANKS
            && self.mesh.contains(self.rank)
            && self.tensors.iter().all(|saved| self.mesh.contains(saved.slot.rank))
    }
}

/// Released files have these shapes, so only optional fields may be added.
mod stored {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Serialize};

    use crate::stored::{Grid, Rank, Slot};

    #[derive(Serialize, Deserialize)]
    pub struct Receipt {
        pub version: u32,
        pub save_id: String,
        pub plan: String,
        pub mesh: Grid,
        pub rank: Rank,
        pub shard: [u32; 2],
        pub started: f64,
        pub written: f64,
        pub tensors: Vec<Saved>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub optimizer: Option<Optimizer>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub state: BTreeMap<String, String>,
    }

    #[derive(Serialize, Deserialize)]
    pub struct Optimizer {
        pub step: Option<u64>,
        pub groups: Vec<Group>,
    }

    #[derive(Serialize, Deserialize)]
    pub struct Group {
        pub settings: serde_json::Map<String, serde_json::Value>,
        pub members: Vec<Slot>,
    }

    #[derive(Serialize, Deserialize)]
    pub struct Saved {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub kind: Option<super::Kind>,
        pub slot: Slot,
        pub key: String,
        pub shape: Vec<u64>,
        pub extent: Extent,
        pub crc32: u32,
    }

    #[derive(Serialize, Deserialize)]
    #[serde(rename_all = "snake_case")]
    pub enum Extent {
        Whole,
        Box(Vec<u64>),
        Flat(u64),
    }
}
