//! One process's part of a save, from its tensors to its file and receipt.

use std::sync::Arc;

use super::repeat::{self, Outcome, SharedOutcome};
use crate::convert::Options;
use crate::error::{Diagnostic, Result};
use crate::format::{Part, Stored, safetensors};
use crate::io::{Checksum, Location, local};
use crate::mesh::Slot;
use crate::output;
use crate::runtime::{self, Source, Target, Task, overflow};
use crate::store::receipt::{self, Kind, Receipt, Saved};
use crate::store::save::{self, Extent, SavedAdapter};
use crate::tensor::{Data, Tensor};
use crate::threads::lock;

/// A tensor, or this process's share of one.
#[derive(Clone)]
pub struct Item {
    pub kind: Kind,
    pub slot: Slot,
    pub whole_shape: Vec<u64>,
    pub extent: Extent,
    pub tensor: Stored,
}

impl Item {
    /// Its name in the part's file.
    pub fn key(&self) -> String {
        let kind = match self.kind {
            Kind::Weight => "",
            Kind::Moment => "moment:",
            Kind::Master => "master:",
            Kind::State => "state:",
        };
        match self.slot.rank.vp {
            0 => format!("{kind}{}", self.slot.name),
            stage => format!("{kind}{stage}:{}", self.slot.name),
        }
    }
}

/// A part that is ready to be written.
pub struct Snapshot {
    pub(super) folder: Location,
    /// Only the first rank writes these.
    pub(super) plan: Option<Vec<u8>>,
    pub(super) adapter: Option<SavedAdapter>,
    /// Nothing for a replica, or if an earlier call has written the part.
    pub(super) receipt: Option<Receipt>,
    pub(super) items: Vec<Item>,
    pub(super) options: Options,
    pub(super) warnings: Vec<Diagnostic>,
    pub(super) outcome: SharedOutcome,
}

pub fn digest_of(items: &[Item], options: &Options) -> Result<u64> {
    let named: Vec<_> = items.iter().map(|item| (item.key(), &item.tensor)).collect();
    repeat::read_digest(&named, &options.resources)
}

impl Snapshot {
    /// Writes the part, and then its receipt. It returns any warnings.
    pub fn write(mut self) -> Result<Vec<Diagnostic>> {
        if let Some(receipt) = self.receipt.take() {
            let digest = self.write_part(receipt).inspect_err(|_| self.note_failure())?;
            *lock(&self.outcome) = Outcome::Written(digest);
        }
        Ok(self.warnings)
    }

    /// Records what the tensors were, by which the next call knows whether it is a retry.
    pub(super) fn note_failure(&self) {
        *lock(&self.outcome) = digest_of(&self.items, &self.options).map_or(Outcome::Unknown, Outcome::Failed);
    }

    pub(super) fn copy_to_host(&mut self) -> Result<()> {
        let mut copies = Vec::new();
        for Item { tensor, .. } in &self.items {
            let copy = bytemuck::try_zeroed_vec::<u8>(tensor.bytes() as usize);
            copies.push(copy.map_err(|()| {
                err!(Io, "there is not enough memory for a snapshot").help("save synchronously, which needs none")
            })?);
        }
        let tasks = self.items.iter().zip(&mut copies).map(|(Item { tensor, .. }, copy)| {
            Ok(Task::Write { target: Target::slice(copy, tensor)?, tensor: tensor.clone() })
        });
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, &self.options.resources)?;
        for (Item { tensor, .. }, copy) in self.items.iter_mut().zip(copies) {
            if let Some(cause) = overflow::cause(tensor) {
                overflow::check(tensor, cause, &copy, 0)?;
            }
            *tensor = Tensor::dense(Source::constant(copy), tensor.dtype, tensor.shape());
        }
        Ok(())
    }

    /// Returns the digest of what was written.
    fn write_part(&self, mut receipt: Receipt) -> Result<u64> {
        let mut items = self.items.clone();
        // The order in which they will lie in the file.
        items.sort_by_key(|item| std::cmp::Reverse(item.tensor.dtype.size()));
        let mut parts = safetensors::write(items.iter().map(|item| (item.key(), item.tensor.clone())).collect(), &[])?;
        let checksums = parts
            .iter_mut()
            .filter_map(|part| if let Part::Tensor(_, checksum) = part { Some(checksum) } else { None });
        let checksums: Vec<Arc<Checksum>> = checksums.map(|checksum| checksum.insert(Arc::default()).clone()).collect();

        let (stem, sync) = (receipt::stem(receipt.rank, receipt.shard[0]), self.options.sync);
        self.folder.create_folder()?;
        output::write_file(&self.folder.join(&format!("{stem}.safetensors")), &parts, sync, &self.options.resources)?;
        self.plan.iter().try_for_each(|plan| self.folder.join(save::PLAN).write(plan, sync))?;
        if let Some(adapter) = &self.adapter {
            self.folder.join(save::ADAPTER).write(serde_json::json!(adapter).to_string().as_bytes(), sync)?;
        }
        for (item, checksum) in items.into_iter().zip(checksums) {
            let key = item.key();
            let crc32 = checksum.whole(item.tensor.bytes()).ok_or_else(|| err!(Io, "{key} was not written in full"))?;
            let Item { kind, slot, whole_shape: shape, extent, .. } = item;
            receipt.tensors.push(Saved { kind, slot, key, shape, extent, crc32 });
        }
        // The part's own name, and the folders made for it, have to be durable before its receipt is.
        self.folder
            .as_path()
            .filter(|_| sync)
            .into_iter()
            .flat_map(|folder| folder.ancestors().take(3))
            .try_for_each(local::sync_folder)?;
        self.folder.join(&format!("{stem}.json")).write(&receipt.to_bytes(), sync)?;
        Ok(repeat::digest(receipt.tensors.iter().map(|saved| (saved.key.as_str(), saved.crc32))))
    }
}
