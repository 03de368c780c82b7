//! What one process says of its part of a trainer's save, and the JSON file that holds it.

use super::save::Extent;
use crate::error::Result;
use crate::io::Location;
use crate::limits;
use crate::mesh::{Grid, Rank, Slot};

/// Version 2 has further axes. A save without any is written as version 1, which every release reads.
const VERSION: u32 = 2;

#[derive(Debug, Clone)]
pub struct Saved {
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
}

/// The name of a part and of its receipt, without the extension.
pub fn stem(rank: Rank, shard: u32) -> String {
    format!("tp{}-pp{}-ep{}-shard{shard}", rank.tp, rank.pp, rank.ep)
}

impl Receipt {
    pub fn to_bytes(&self) -> Vec<u8> {
        let saved = |saved: &Saved| stored::Saved {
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
        let receipt = stored::Receipt {
            version: if self.mesh.is_plain() { 1 } else { VERSION },
            save_id: self.save_id.clone(),
            plan: self.plan.clone(),
            mesh: self.mesh.into(),
            rank: self.rank.into(),
            shard: self.shard,
            started: self.started,
            written: self.written,
            tensors: self.tensors.iter().map(saved).collect(),
        };
        serde_json::json!(receipt).to_string().into_bytes()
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
        let saved = |stored::Saved { slot, key, shape, extent, crc32 }| {
            let extent = match extent {
                stored::Extent::Whole => Extent::Whole,
                stored::Extent::Box(start) => Extent::Box(start),
                stored::Extent::Flat(start) => Extent::Flat(start),
            };
            Saved { slot: slot.into(), key, shape, extent, crc32 }
        };
        let stored::Receipt { save_id, plan, mesh, rank, shard, started, written, tensors, .. } = receipt;
        let tensors = tensors.into_iter().map(saved).collect();
        Ok(Self { save_id, plan, mesh: mesh.load()?, rank: rank.into(), shard, started, written, tensors })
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
    }

    #[derive(Serialize, Deserialize)]
    pub struct Saved {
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
