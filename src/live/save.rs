//! Writes one rank's part of a save. It waits for nobody, and gathers nothing.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::history::{self, Begun, STARTED, now};
use super::repeat::{self, Outcome, SharedOutcome};
use super::tensor::Description;
use super::{Live, matching};
use crate::compile::IDENTITY;
use crate::convert::{Lora, Options, Plan, casting, encoded, lora};
use crate::error::{Diagnostic, Result};
use crate::format::{Part, Stored, safetensors};
use crate::io::{Checksum, Location, local};
use crate::mesh::{Grid, Rank, Slot};
use crate::output;
use crate::runtime::{self, Source, Target, Task, overflow};
use crate::store::receipt::{self, Receipt, Saved};
use crate::store::save::{self, Extent, SavedAdapter};
use crate::tensor::{Data, Tensor};
use crate::threads::lock;

/// A process's place in a trainer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// Its place in the plan's mesh.
    pub rank: Rank,
    /// Which data-parallel copy it is. Only the first writes.
    pub replica: u32,
    /// Under ZeRO-3 or FSDP, which shard of its rank's tensors it has.
    pub shard: u32,
    /// How many such shards there are.
    pub shards: u32,
}

impl From<Rank> for Process {
    fn from(rank: Rank) -> Self {
        Self { rank, replica: 0, shard: 0, shards: 1 }
    }
}

/// What tells one save's parts from stale ones at the same path. All ranks must give the same.
#[derive(Debug, Clone, Default, Deserialize)]
#[non_exhaustive]
pub struct SaveId {
    /// Such as the step.
    pub name: Option<String>,
    /// Differs for each launch of the job.
    pub run: Option<String>,
}

impl SaveId {
    /// An id with that name.
    pub fn named(name: impl ToString) -> Self {
        Self { name: Some(name.to_string()), run: None }
    }

    /// How the names of its folders begin. Each ends in a count.
    pub(super) fn prefix(&self) -> String {
        let safe = |text: &str| {
            text.bytes()
                .map(|byte| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("_{byte:02x}") })
                .collect::<String>()
        };
        format!(
            "{}-{}-",
            self.name.as_deref().map_or("unnamed".into(), safe),
            self.run.as_deref().map(safe).unwrap_or_default()
        )
    }
}

/// A part that is ready to be written.
pub struct Snapshot {
    folder: Location,
    /// Only the first rank writes these.
    plan: Option<Vec<u8>>,
    adapter: Option<SavedAdapter>,
    /// Nothing for a replica, or if an earlier call has written the part.
    receipt: Option<Receipt>,
    tensors: Vec<(Slot, Description, Stored)>,
    options: Options,
    warnings: Vec<Diagnostic>,
    outcome: SharedOutcome,
}

impl Plan {
    /// Returns once this process's part is safe, with any warnings. [`Plan::finish`] makes a model of the parts.
    pub fn save(
        &self,
        path: impl AsRef<Path>,
        tensors: &[Live],
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Vec<Diagnostic>> {
        self.prepare(path.as_ref(), tensors, process, id, options)?.write()
    }

    /// As [`Plan::save`], but it only copies the tensors into host memory, for another thread to write.
    pub fn snapshot(
        &self,
        path: impl AsRef<Path>,
        tensors: &[Live],
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Snapshot> {
        let mut snapshot = self.prepare(path.as_ref(), tensors, process, id, options)?;
        snapshot.copy_to_host().inspect_err(|_| snapshot.note_failure())?;
        Ok(snapshot)
    }

    /// The result borrows from `tensors` without saying so, and must be written or copied before they go.
    fn prepare(
        &self,
        path: &Path,
        tensors: &[Live],
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Snapshot> {
        let (location, Process { rank, replica, shard, shards }) = (Location::of_output(path)?, process);
        let (rank, started) = (Rank { vp: 0, ..rank }, *STARTED);
        options.check()?;
        if shard >= shards || !self.mesh.contains(rank) {
            return Err(err!(Usage, "a plan for {} has no {rank:?}, or no shard {shard} of {shards}", self.mesh)
                .help("compile it with the trainer's degrees"));
        }
        let descriptions: Vec<&Description> = tensors.iter().map(|live| &live.description).collect();
        let adapter = options.lora.map(|wanted| self.adapter_to_save(wanted, &descriptions, options)).transpose()?;
        if adapter.is_none()
            && let Some((plan, warning)) = self.without_unasked_layout(&descriptions, rank, options)
        {
            let mut snapshot = plan.prepare(path, tensors, process, id, options)?;
            snapshot.warnings.push(warning);
            return Ok(snapshot);
        }
        let form = if adapter.is_none() { self.form_of(&descriptions, rank, options)? } else { None };
        let (saved_with, held) = match &form {
            Some(form) => (&form.plan, Some(&*form.held)),
            // PEFT's names are in no layout. What they come to is held against it when the save is finished.
            None => (self, self.outward.as_deref().filter(|_| adapter.is_none())),
        };
        let mut pairs = matching::pair(held, rank, &descriptions, options)?;
        pairs.retain(|(_, slot)| options.lora != Some(Lora::Adapter) || lora::may_be_exported(&slot.name));
        let mut seen = std::collections::HashSet::new();
        if let Some((_, slot)) = pairs.iter().find(|(_, slot)| !seen.insert(slot)) {
            bail!(Usage, "{} is given twice", slot.name);
        }
        let is_ours = |index: usize| replica == 0 && (shard == 0 || descriptions[index].extent != Extent::Whole);
        let dtypes = pairs.iter().map(|(index, slot)| (slot.name.as_str(), descriptions[*index].dtype));
        // A glob may be for another stage's tensors, so one that names nothing here is no mistake.
        let own_dtypes = held.map(|circuit| circuit.own_dtypes.clone()).unwrap_or_default();
        let (casting, _) = casting::plan(dtypes, std::iter::empty(), &own_dtypes, &self.config, options)?;
        let own = pairs.iter().filter(|(index, _)| is_ours(*index)).map(|(index, slot)| {
            let mut tensor = tensors[*index].source();
            if let Some(dtype) = casting.of(&slot.name) {
                tensor = tensor.cast_weight(dtype, &slot.name);
            }
            (slot.clone(), descriptions[*index].clone(), tensor)
        });

        let mut own: Vec<_> = own.collect();

        let digest = || digest_of(&own, options);
        let Begun { name, outcome, is_written, warnings } = history::begin(&location, self.mesh, process, id, &digest)?;
        if is_written {
            own.clear();
        }
        if replica > 0 {
            *lock(&outcome) = Outcome::Written(0);
        }
        let plan = ((rank, replica, shard) == (Rank::default(), 0, 0))
            .then(|| saved_with.to_bytes().map(<[u8]>::to_vec))
            .transpose()?;
        let receipt = (replica == 0 && !is_written).then(|| Receipt {
            save_id: name.clone(),
            plan: self.digest(),
            mesh: self.mesh,
            rank,
            shard: [shard, shards],
            started,
            written: now(),
            tensors: vec![],
        });
        Ok(Snapshot {
            folder: location.join(save::FOLDER).join(&name),
            adapter: adapter.filter(|_| plan.is_some()),
            plan,
            receipt,
            tensors: own,
            options: options.clone(),
            warnings,
            outcome,
        })
    }

    fn adapter_to_save(&self, wanted: Lora, tensors: &[&Description], options: &Options) -> Result<SavedAdapter> {
        let program = self.map.program()?;
        if self.mesh != Grid::WHOLE || !(program.is_a_layouts_own() || self.map.name == IDENTITY) {
            return Err(err!(Usage, "`lora` is for PEFT's models, whose plan is a layout such as hf.llama, or hf")
                .help("for Megatron-Bridge's adapters, convert its own checkpoint with --lora"));
        }
        if !tensors.iter().any(|tensor| encoded::is_lora(&tensor.slot.name)) {
            return Err(
                err!(Usage, "`lora` is for a model with an adapter, and this one has none").help("leave it out")
            );
        }
        lora::to_save(wanted, options)
    }
}

fn digest_of(tensors: &[(Slot, Description, Stored)], options: &Options) -> Result<u64> {
    let named: Vec<_> = tensors.iter().map(|(slot, _, tensor)| (slot, tensor)).collect();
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
    fn note_failure(&self) {
        *lock(&self.outcome) = digest_of(&self.tensors, &self.options).map_or(Outcome::Unknown, Outcome::Failed);
    }

    fn copy_to_host(&mut self) -> Result<()> {
        let mut copies = Vec::new();
        for (.., tensor) in &self.tensors {
            let copy = bytemuck::try_zeroed_vec::<u8>(tensor.bytes() as usize);
            copies.push(copy.map_err(|()| {
                err!(Io, "there is not enough memory for a snapshot").help("save synchronously, which needs none")
            })?);
        }
        let tasks = self.tensors.iter().zip(&mut copies).map(|((.., tensor), copy)| {
            Ok(Task::Write { target: Target::slice(copy, tensor)?, tensor: tensor.clone() })
        });
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, &self.options.resources)?;
        for ((.., tensor), copy) in self.tensors.iter_mut().zip(copies) {
            if let Some(cause) = overflow::cause(tensor) {
                overflow::check(tensor, cause, &copy, 0)?;
            }
            *tensor = Tensor::dense(Source::constant(copy), tensor.dtype, tensor.shape());
        }
        Ok(())
    }

    /// Returns the digest of what was written.
    fn write_part(&self, mut receipt: Receipt) -> Result<u64> {
        let key =
            |slot: &Slot| if slot.rank.vp == 0 { slot.name.clone() } else { format!("{}:{}", slot.rank.vp, slot.name) };
        let mut tensors = self.tensors.clone();
        // The order in which they will lie in the file.
        tensors.sort_by_key(|(.., tensor)| std::cmp::Reverse(tensor.dtype.size()));
        let mut parts =
            safetensors::write(tensors.iter().map(|(slot, _, tensor)| (key(slot), tensor.clone())).collect(), &[])?;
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
        for ((slot, description, tensor), checksum) in tensors.into_iter().zip(checksums) {
            let crc32 =
                checksum.whole(tensor.bytes()).ok_or_else(|| err!(Io, "{} was not written in full", slot.name))?;
            receipt.tensors.push(Saved {
                key: key(&slot),
                slot,
                shape: description.whole_shape,
                extent: description.extent,
                crc32,
            });
        }
        // The part's own name, and the folders made for it, have to be durable before its receipt is.
        self.folder
            .as_path()
            .filter(|_| sync)
            .into_iter()
            .flat_map(|folder| folder.ancestors().take(3))
            .try_for_each(local::sync_folder)?;
        self.folder.join(&format!("{stem}.json")).write(&receipt.to_bytes(), sync)?;
        Ok(repeat::digest(receipt.tensors.iter().map(|saved| (&saved.slot, saved.crc32))))
    }
}
