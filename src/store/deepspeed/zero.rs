//! Undoes ZeRO. Stages 1 and 2 lay a group's parameters end to end and cut that; stage 3 cuts each parameter.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Step;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::pickle::Ref;
use crate::format::torch::TorchFile;
use crate::format::{Entry, Stored};
use crate::io::{Blob, Striped};
use crate::mesh::{Rank, Slot};
use crate::runtime::Source;
use crate::store::optimizer::unusable;
use crate::store::{Group, MOMENTS, Optimizer, one_step, state};
use crate::tensor::Tensor;
use crate::{limits, text, threads};

pub struct Partitions<'a> {
    /// Stage 0 in bfloat16 is partitioned like stage 1, but its model file has the weights.
    stage: u64,
    replicas: usize,
    /// In order of model-parallel rank, and within it of data-parallel rank.
    files: Vec<TorchFile<'a>>,
    step: Option<u64>,
}

fn saved<'f>(file: &'f TorchFile) -> Ref<'f> {
    file.root().get("optimizer_state_dict")
}

pub fn configured_stage(model: &TorchFile) -> u64 {
    model.root().get("ds_config").get("zero_optimization").get("stage").count().unwrap_or(0)
}

/// The wrapped optimizer's own state dict.
fn inner<'f>(file: &'f TorchFile) -> Ref<'f> {
    let base = saved(file).get("base_optimizer_state");
    if base.is_none() { saved(file).get("optimizer_state_dict") } else { base }
}

fn adam_state<'f>(file: &'f TorchFile, buffer: usize) -> Ref<'f> {
    state::child(inner(file).get("state"), &buffer.to_string())
}

/// Each rank's share of one flat buffer.
struct Flat {
    parts: Arc<[(Arc<dyn Blob>, u64)]>,
    lengths: Vec<u64>,
    dtype: DType,
}

impl Flat {
    fn read<'f>(files: &'f [TorchFile], what: &str, find: impl Fn(usize) -> Ref<'f>) -> Result<Self> {
        let tensors: Vec<Stored> =
            files.iter().enumerate().map(|(rank, file)| file.tensor(find(rank), what)).collect::<Result<_>>()?;
        let part = |(tensor, file): (&Stored, &TorchFile)| match tensor.view.as_strided() {
            None if tensor.bytes() == 0 => Ok((Arc::new(Vec::new()) as Arc<dyn Blob>, 0)),
            Some((term, offset, strides))
                if strides.iter().all(|stride| *stride <= 1)
                    && strides.len() == 1
                    && term.dtype == tensors[0].dtype =>
            {
                match &term.data {
                    Source::Stored(blob, start) => Ok((blob.clone(), start + offset * term.dtype.size())),
                    _ => Err(file.damaged(format!("{what} is not stored in it"))),
                }
            }
            _ => Err(file.damaged(format!("{what} is not a flat {} buffer", tensors[0].dtype))),
        };
        let parts = tensors.iter().zip(files).map(part).collect::<Result<_>>()?;
        Ok(Self {
            parts,
            lengths: tensors.iter().map(|tensor| tensor.view.elements()).collect(),
            dtype: tensors[0].dtype,
        })
    }

    /// `run` elements from `shift` on in every rank's share, joined and cut to `elements`, if they are all there.
    fn join(&self, shift: u64, run: u64, elements: u64) -> Option<Arc<dyn Blob>> {
        let needed = |rank: usize| run.min(elements.saturating_sub((rank as u64).saturating_mul(run)));
        let suffices =
            self.lengths.iter().enumerate().all(|(rank, length)| needed(rank) == 0 || shift + needed(rank) <= *length);
        let size = self.dtype.size();
        let striped =
            Striped { parts: self.parts.clone(), shift: shift * size, run: run * size, size: elements * size };
        (suffices && elements.div_ceil(run.max(1)) <= self.lengths.len() as u64 && (run > 0 || elements == 0))
            .then(|| Arc::new(striped) as _)
    }
}

impl<'a> Partitions<'a> {
    /// Nothing, if the model files have all that is wanted.
    pub fn open(step: &Step<'a>, model: &TorchFile, slices: u32) -> Result<Option<Self>> {
        let is_stage3 = step.models.values().any(|name| name.starts_with("zero_pp_rank"));
        let Some(first_name) = step.optimizers.values().next() else {
            let missing =
                err!(Checkpoint, "{} lacks the optim_states.pt files, where ZeRO-3 keeps the weights", step.folder);
            return if is_stage3 { Err(missing.help("copy the whole folder of the step")) } else { Ok(None) };
        };
        let first = step.open(first_name, None)?;
        // The bfloat16 optimizer records no stage, and also serves stage 1 if gradients accumulate in float32.
        let stage = saved(&first).get("zero_stage").count().unwrap_or(u64::from(configured_stage(model) == 1));
        if stage == 0 && !step.request.optimizer {
            return Ok(None);
        }
        let count = saved(&first).get("partition_count");
        let counts = count.counts().or(count.count().map(|count| vec![count])).unwrap_or_default();
        let replicas = counts
            .iter()
            .max()
            .copied()
            .or(model.root().get("dp_world_size").count())
            .unwrap_or(0)
            .min(u32::MAX.into()) as u32;
        let prefix = if first_name.starts_with("bf16_") { "bf16_" } else { "" };
        step.expect(&step.optimizers, replicas, slices, |replica, slice| {
            format!("{prefix}zero_pp_rank_{replica}_mp_rank_{slice:02}_optim_states.pt")
        })?;
        if (stage == 3) != is_stage3 || is_stage3 && step.models.len() != step.optimizers.len() {
            return Err(err!(Checkpoint, "the model files in {} are not those of its ZeRO stage {stage}", step.folder)
                .help("keep the files of one save"));
        }
        let names: Vec<&str> = (0..slices)
            .flat_map(|slice| (0..replicas).map(move |replica| step.optimizers[&[replica, slice]]))
            .collect();
        let files = threads::map(&names, |name| step.open(name, Some(&first)))?;
        let steps = threads::map(&files, |file| {
            let own = file.counter(adam_state(file, 0).get("step"))?;
            Ok(own.or_else(|| inner(file).get("param_groups").at(0).get("step").count()))
        })?;
        let step = one_step(files.iter().map(TorchFile::name).zip(steps), "Adam's step")?;
        Ok(Some(Self { stage, replicas: replicas as usize, files, step }))
    }

    pub fn describe(&self) -> String {
        format!("DeepSpeed ZeRO-{} ({})", self.stage, text::count(self.replicas, "partition"))
    }

    pub fn empty_optimizer(&self) -> Optimizer {
        Optimizer { kind: "deepspeed", step: self.step, ..Optimizer::default() }
    }

    /// One model-parallel rank's `module`, with the master weights in place of what the model file has.
    pub fn restore(
        &self,
        rank: Rank,
        models: &[TorchFile],
        first_model: &TorchFile,
        module: Vec<(String, Entry)>,
        optimizer: Option<&mut Optimizer>,
    ) -> Result<Vec<(String, Entry)>> {
        let files = &self.files[rank.tp as usize * self.replicas..][..self.replicas];
        let buffers = parameter_shapes(&models[0])?;
        if let Some(optimizer) = optimizer {
            self.add_moments(optimizer, rank, files, &buffers)?;
        }
        if self.stage == 0 {
            return Ok(module);
        }
        let key = if self.stage == 3 { "fp32_flat_groups" } else { "single_partition_of_fp32_groups" };
        let mut masters = IndexMap::new();
        for (index, shapes) in buffers.iter().enumerate() {
            masters.extend(self.cut(
                files,
                index,
                shapes,
                &Flat::read(files, key, |rank| saved(&files[rank]).get(key).at(index))?,
            )?);
        }
        masters.extend(self.frozen(models)?);

        // Only the very first rank records ties. Below stage 3 they also show as one storage under two names.
        let ties = first_model
            .root()
            .get("shared_params")
            .pairs()
            .filter_map(|(alias, owner)| Some((alias.text()?, owner.text()?)));
        let ties: HashMap<&str, &str> = ties.collect();
        let same_storage = |entry: &Entry| {
            let Entry::Whole(tensor) = entry else { return None };
            let is_owner = |(name, other): &&(String, Entry)| {
                masters.contains_key(name) && matches!(other, Entry::Whole(other) if other.is_alias_of(tensor))
            };
            module.iter().filter(|_| tensor.bytes() > 0 && self.stage < 3).find(is_owner).map(|(name, _)| name.as_str())
        };
        let mut restored = IndexMap::new();
        for (name, entry) in &module {
            let master = masters
                .get(name)
                .or_else(|| masters.get(ties.get(name.as_str()).copied().or_else(|| same_storage(entry))?));
            restored.insert(name.clone(), master.map_or(entry.clone(), |master| Entry::Whole(master.clone())));
        }
        restored.extend(masters.into_iter().map(|(name, master)| (name, Entry::Whole(master))));
        Ok(restored.into_iter().collect())
    }

    /// The parameters in one flat buffer.
    fn cut(
        &self,
        files: &[TorchFile],
        index: usize,
        shapes: &[(String, Vec<u64>)],
        flat: &Flat,
    ) -> Result<Vec<(String, Stored)>> {
        let ranks = self.replicas as u64;
        let counts: Vec<u64> = shapes.iter().map(|(_, shape)| shape.iter().product()).collect();
        let gaps = saved(&files[0])
            .get("param_alignment_paddings")
            .at(index)
            .counts()
            .filter(|_| self.stage < 3)
            .unwrap_or_default();
        let room = |at: usize| {
            if self.stage == 3 {
                counts[at].div_ceil(ranks)
            } else {
                counts[at].saturating_add(*gaps.get(at).unwrap_or(&0))
            }
        };
        let total = (0..counts.len()).fold(0u64, |sum, at| sum.saturating_add(room(at)));
        let held = flat.lengths.iter().fold(0u64, |sum, length| sum.saturating_add(*length));
        let misfit = || {
            err!(
                Checkpoint,
                "buffer {index} of {} and its peers does not fit the parameters that the model file lists",
                files[0].name()
            )
            .note(format!("the ranks hold {} elements", text::list(&flat.lengths, 8)))
            .help("the files may be from different saves")
        };
        // A flat buffer is padded to a multiple of twice the ranks, or by some releases a little more.
        let fits = if self.stage == 3 {
            flat.lengths.iter().all(|length| *length == total)
        } else {
            held <= total.saturating_add(16 * ranks)
        };
        if !fits || total > limits::ELEMENTS {
            return Err(misfit());
        }
        let last_gap = counts.len().checked_sub(1).map_or(0, |last| room(last).saturating_sub(counts[last]));
        let group = if self.stage == 3 {
            None
        } else {
            Some(flat.join(0, flat.lengths[0], total - last_gap).ok_or_else(misfit)?)
        };
        let mut offset = 0;
        let tensors = shapes.iter().enumerate().map(|(at, (name, shape))| {
            let source = match &group {
                Some(group) => Source::Stored(group.clone(), offset * flat.dtype.size()),
                None => Source::Stored(flat.join(offset, room(at), counts[at]).ok_or_else(misfit)?, 0),
            };
            offset += room(at);
            Ok((name.clone(), Tensor::dense(source, flat.dtype, shape)))
        });
        tensors.collect()
    }

    /// Frozen parameters have no master copy, and lie in the model files.
    fn frozen(&self, models: &[TorchFile]) -> Result<Vec<(String, Stored)>> {
        let by_name = models.iter().map(|file| {
            file.root().get("frozen_param_fragments").pairs().filter_map(|(name, part)| Some((name.text()?, part)))
        });
        let fragments: Vec<HashMap<&str, Ref>> = by_name.map(Iterator::collect).collect();
        let tensors =
            shapes_in(&models[0], models[0].root().get("frozen_param_shapes"))?.into_iter().map(|(name, shape)| {
                let fragment = |rank: usize| fragments[rank].get(name.as_str()).copied().unwrap_or(models[rank].root());
                if self.stage < 3 {
                    return Ok((name.clone(), models[0].tensor(fragment(0), &name)?));
                }
                let (flat, elements) = (Flat::read(models, &name, fragment)?, shape.iter().product::<u64>());
                let joined = flat.join(0, elements.div_ceil(self.replicas as u64), elements);
                let joined = joined
                    .ok_or_else(|| models[0].damaged(format!("the fragments of {name} do not make up {shape:?}")))?;
                Ok((name, Tensor::dense(Source::Stored(joined, 0), flat.dtype, &shape)))
            });
        tensors.collect()
    }

    fn add_moments(
        &self,
        optimizer: &mut Optimizer,
        rank: Rank,
        files: &[TorchFile],
        buffers: &[Shapes],
    ) -> Result<()> {
        if adam_state(&files[0], 0).get(MOMENTS[0]).is_none() {
            return Err(unusable("it has no Adam moments, as before the first step or with another optimizer"));
        }
        for (index, shapes) in buffers.iter().enumerate() {
            for moment in MOMENTS {
                let flat = Flat::read(files, moment, |rank| adam_state(&files[rank], index).get(moment))?;
                let named = self
                    .cut(files, index, shapes, &flat)?
                    .into_iter()
                    .map(|(name, tensor)| (Slot::new(format!("{name}.{moment}"), rank), tensor));
                optimizer.moments.tensors.extend(named);
            }
        }
        optimizer.groups = named_groups(inner(&files[0]).get("param_groups"), buffers);
        Ok(())
    }
}

type Shapes = Vec<(String, Vec<u64>)>;

/// Each group lists its flat buffers, of which stage 3 may have several.
pub fn named_groups(groups: Ref, buffers: &[Shapes]) -> Vec<Group> {
    let with_names = |group: Ref| {
        let names = group.get("params").items().filter_map(|index| buffers.get(index.count()? as usize)).flatten();
        Group { members: names.map(|(name, _)| name.clone()).collect(), ..Group::read(group) }
    };
    groups.items().map(with_names).collect()
}

fn shapes_in(file: &TorchFile, dict: Ref) -> Result<Shapes> {
    let shape = |(name, shape): (Ref, Ref)| {
        Some((name.text()?.to_owned(), shape.counts().filter(|shape| limits::elements(shape).is_ok())?))
    };
    dict.pairs().map(shape).collect::<Option<_>>().ok_or_else(|| file.damaged("its parameter shapes are unreadable"))
}

/// The parameters of each flat buffer, in the order in which they lie.
pub fn parameter_shapes(model: &TorchFile) -> Result<Vec<Shapes>> {
    let buffers = model.root().get("param_shapes");
    if buffers.items().len() == 0 || buffers.items().map(|dict| dict.pairs().len() + 1).sum::<usize>() > limits::TENSORS
    {
        return Err(err!(Checkpoint, "{} has no usable param_shapes, so the partitions cannot be cut", model.name())
            .help("save it with DeepSpeed 0.5 or later"));
    }
    buffers.items().map(|dict| shapes_in(model, dict)).collect()
}
