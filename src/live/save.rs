//! Writes one rank's part of a save. It waits for nobody, and gathers nothing.

use std::collections::HashSet;
use std::path::Path;

use serde::Deserialize;

use super::history::{self, Begun, STARTED};
use super::part::{Item, Snapshot, digest_of};
use super::repeat::Outcome;
use super::tensor::Description;
use super::training::{Adam, Training, kind_and_weight};
use super::{Live, matching};
use crate::compile::IDENTITY;
use crate::convert::{Lora, Options, Plan, casting, encoded, lora};
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::io::{Location, now};
use crate::mesh::{Grid, Rank, Slot};
use crate::plan::Circuit;
use crate::plan::file::digest;
use crate::runtime::Source;
use crate::store::Group;
use crate::store::receipt::{Kind, Receipt, SavedOptimizer};
use crate::store::save::{self, Extent, SavedAdapter};
use crate::tensor::{Data, Tensor};
use crate::threads::lock;
use crate::{limits, text};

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

impl Process {
    /// As a shard among those of all `copies`, each of which has a part of its own.
    pub(super) fn among(self, copies: u32) -> Result<Self> {
        match copies.checked_mul(self.shards) {
            Some(shards) if self.replica < copies && self.shard < self.shards => {
                Ok(Self { rank: self.rank, replica: 0, shard: self.replica * self.shards + self.shard, shards })
            }
            _ => Err(err!(Usage, "there is no data-parallel copy {} among {copies}", self.replica)
                .help("state their number in the rank, as `copies`")),
        }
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
        self.save_training(path, tensors, &Training::default(), process, id, options)
    }

    /// As [`Plan::save`], with the optimizer and further state.
    pub fn save_training(
        &self,
        path: impl AsRef<Path>,
        tensors: &[Live],
        training: &Training,
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Vec<Diagnostic>> {
        self.prepare(path.as_ref(), tensors, training, process, id, options)?.write()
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
        self.snapshot_training(path, tensors, &Training::default(), process, id, options)
    }

    /// As [`Plan::snapshot`], with the optimizer and further state.
    pub fn snapshot_training(
        &self,
        path: impl AsRef<Path>,
        tensors: &[Live],
        training: &Training,
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Snapshot> {
        let mut snapshot = self.prepare(path.as_ref(), tensors, training, process, id, options)?;
        snapshot.copy_to_host().inspect_err(|_| snapshot.note_failure())?;
        Ok(snapshot)
    }

    /// The result borrows from the tensors without saying so, and must be written or copied before they go.
    fn prepare(
        &self,
        path: &Path,
        tensors: &[Live],
        training: &Training,
        process: Process,
        id: &SaveId,
        options: &Options,
    ) -> Result<Snapshot> {
        let (location, Process { rank, shard, shards, .. }) = (Location::of_output(path)?, process);
        let (rank, started) = (Rank { vp: 0, ..rank }, *STARTED);
        options.check()?;
        if shard >= shards || !self.mesh.contains(rank) {
            return Err(err!(Usage, "a plan for {} has no {rank:?}, or no shard {shard} of {shards}", self.mesh)
                .help("compile it with the trainer's degrees"));
        }
        if options.lora.is_some() && training.optimizer.is_some() {
            return Err(err!(Usage, "an adapter's optimizer cannot be saved with `lora`")
                .help("leave out `optimizer`, and save that with its own framework"));
        }
        let descriptions: Vec<&Description> = tensors.iter().map(|live| &live.description).collect();
        let adapter = options.lora.map(|wanted| self.adapter_to_save(wanted, &descriptions, options)).transpose()?;
        if adapter.is_none()
            && let Some((plan, warning)) = self.without_unasked_layout(&descriptions, rank, options)
        {
            let mut snapshot = plan.prepare(path, tensors, training, process, id, options)?;
            snapshot.warnings.push(warning);
            return Ok(snapshot);
        }
        let form = if adapter.is_none() { self.form_of(&descriptions, rank, options)? } else { None };
        // PEFT's names are in no layout. What they come to is held against it when the save is finished.
        let share = if adapter.is_none() && form.is_none() { self.share(rank)? } else { None };
        let (saved_with, held) = match &form {
            Some(form) => (&form.plan, Some(&*form.held)),
            None => (self, share.as_ref().map(|share| &*share.circuit)),
        };
        let mut pairs = matching::pair(held, rank, &descriptions, options)?;
        pairs.retain(|(_, slot)| options.lora != Some(Lora::Adapter) || lora::may_be_exported(&slot.name));

        let mut items = self.weights(tensors, &pairs, held, training.optimizer.is_some(), options)?;
        items.retain(|item| process.replica == 0 && (shard == 0 || item.extent != Extent::Whole));
        let optimizer = training.optimizer.as_ref().map(|adam| self.add_adam(&mut items, adam, &pairs)).transpose()?;
        add_state(&mut items, training)?;
        let mut seen = HashSet::new();
        if let Some(item) = items.iter().find(|item| !seen.insert(item.key())) {
            bail!(Usage, "{} is given twice", item.slot.name);
        }

        let writer = training.copies.map_or(Ok(process), |copies| process.among(copies))?;
        let digest_now = || digest_of(&items, options);
        let Begun { name, outcome, is_written, warnings } =
            history::begin(&location, self.mesh, writer, id, &digest_now)?;
        let writes = writer.replica == 0 && !is_written;
        if !writes {
            items.clear();
        }
        if writer.replica > 0 {
            *lock(&outcome) = Outcome::Written(0);
        }
        let plan = ((rank, writer.replica, writer.shard) == (Rank::default(), 0, 0))
            .then(|| saved_with.to_bytes().map(<[u8]>::to_vec))
            .transpose()?;
        let receipt = writes.then(|| Receipt {
            save_id: name.clone(),
            plan: self.digest(),
            mesh: self.mesh,
            rank,
            shard: [writer.shard, writer.shards],
            started,
            written: now(),
            tensors: vec![],
            optimizer,
            state: training.state.iter().map(|(name, bytes)| (name.clone(), digest(bytes))).collect(),
        });
        Ok(Snapshot {
            folder: location.join(save::FOLDER).join(&name),
            adapter: adapter.filter(|_| plan.is_some()),
            plan,
            receipt,
            items,
            options: options.clone(),
            warnings,
            outcome,
        })
    }

    /// With `keeps_precision`, one that a cast narrows is also saved as it is, as its own master.
    fn weights(
        &self,
        tensors: &[Live],
        pairs: &[(usize, Slot)],
        held: Option<&Circuit>,
        keeps_precision: bool,
        options: &Options,
    ) -> Result<Vec<Item>> {
        let dtypes = pairs.iter().map(|(index, slot)| (slot.name.as_str(), tensors[*index].description.dtype));
        // A glob may be for another stage's tensors, so one that names nothing here is no mistake.
        let own_dtypes = held.map(|circuit| circuit.own_dtypes.clone()).unwrap_or_default();
        let (casting, _) = casting::plan(dtypes, std::iter::empty(), &own_dtypes, &self.config, options)?;
        let mut items = Vec::new();
        for (index, slot) in pairs {
            let precise = item_of(&tensors[*index], Kind::Master, slot.clone());
            let dtype = casting.of(&slot.name).unwrap_or(precise.tensor.dtype);
            let tensor = precise.tensor.clone().cast_weight(dtype, &slot.name);
            let is_narrowed = tensor.dtype.size() < precise.tensor.dtype.size();
            items.push(Item { kind: Kind::Weight, tensor, ..precise.clone() });
            items.extend((keeps_precision && is_narrowed).then_some(precise));
        }
        Ok(items)
    }

    /// Adds its tensors for the weights that are saved, and returns the rest of it.
    fn add_adam(&self, items: &mut Vec<Item>, adam: &Adam, pairs: &[(usize, Slot)]) -> Result<SavedOptimizer> {
        let saved: HashSet<(&str, u32)> = pairs.iter().map(|(_, slot)| (slot.name.as_str(), slot.rank.vp)).collect();
        for live in adam.tensors {
            let ((kind, weight), slot) = (kind_and_weight(live)?, &live.description.slot);
            if !self.mesh.contains(slot.rank) {
                bail!(Usage, "{} is on a rank that {} does not have", slot.name, self.mesh);
            }
            if saved.contains(&(weight, slot.rank.vp)) {
                let slot = if kind == Kind::Master { Slot::new(weight, slot.rank) } else { slot.clone() };
                items.push(item_of(live, kind, slot));
            }
        }
        let groups = adam.groups.iter().map(|group| Group {
            settings: group.settings.clone(),
            slots: group.members.clone(),
            ..Group::default()
        });
        Ok(SavedOptimizer { step: adam.step, groups: groups.collect() })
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

fn item_of(live: &Live, kind: Kind, slot: Slot) -> Item {
    let Description { whole_shape, extent, .. } = live.description.clone();
    Item { kind, slot, whole_shape, extent, tensor: live.source() }
}

fn add_state(items: &mut Vec<Item>, training: &Training) -> Result<()> {
    for (name, bytes) in &training.state {
        let size = bytes.len() as u64;
        if size > limits::STATE_BYTES || name.len() > limits::NAME_BYTES / 2 {
            let most = text::size(limits::STATE_BYTES);
            return Err(err!(Usage: TooLarge, "the state `{name}` takes more than {most}, or its name is too long")
                .help("save a further model with a call of its own"));
        }
        let tensor = Tensor::dense(Source::constant(bytes.clone()), DType::U8, &[size]);
        let slot = name.as_str().into();
        items.push(Item { kind: Kind::State, slot, whole_shape: vec![size], extent: Extent::Whole, tensor });
    }
    Ok(())
}
