//! Puts a whole save's parts together: the weights, and if they are asked for the optimizer and the further state.

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{ADAPTER, COUNTED, Extent, PLAN, Save, TrainersSave, begun};
use crate::error::{Diagnostic, Result};
use crate::format::{Shard, safetensors};
use crate::io::Slice;
use crate::mesh::Slot;
use crate::runtime::Source;
use crate::store::optimizer::{common_step, unusable};
use crate::store::receipt::{Kind, Receipt};
use crate::store::training_state::{Run, TrainingState};
use crate::store::{Checkpoint, Group, Optimizer, Request, Tensors};
use crate::tensor::Tensor;
use crate::{limits, text, threads};

/// What one process wrote. It has a shard for each tensor in its receipt.
struct Part<'a> {
    stem: &'a str,
    receipt: &'a Receipt,
    shards: Vec<Shard>,
}

impl Save {
    pub fn open(&self, request: Request) -> Result<Checkpoint> {
        let all = self.all_receipts()?;
        let receipts: Vec<(&String, &Receipt)> = self.stems.iter().zip(&all).collect();
        let first = receipts.first().ok_or_else(|| err!(Checkpoint, "{} has no parts", self.folder))?.1;
        let identity =
            |receipt: &Receipt| (receipt.save_id.clone(), receipt.plan.clone(), receipt.mesh, receipt.shard[1]);
        if let Some((stem, _)) = receipts.iter().find(|(_, receipt)| identity(receipt) != identity(first)) {
            return Err(err!(
                Checkpoint,
                "the parts {} and {stem} in {} are from different saves or plans",
                receipts[0].0,
                self.folder
            )
            .help("one is stale: save again on every rank, with one plan and a new save_id"));
        }
        if let Some((stem, _)) =
            receipts.iter().find(|(_, other)| other.optimizer.is_some() != first.optimizer.is_some())
        {
            return Err(err!(
                Checkpoint,
                "only one of the parts {} and {stem} in {} has an optimizer",
                receipts[0].0,
                self.folder
            )
            .help("save again, with `optimizer=` on every rank"));
        }
        let shards = threads::map(&receipts, |(stem, receipt)| self.read_part(stem, receipt, request))?;
        let parts: Vec<Part> =
            receipts.iter().zip(shards).map(|((stem, receipt), shards)| Part { stem, receipt, shards }).collect();
        let description = format!("a trainer's save ({})", text::count(parts.len(), "part"));
        let mut checkpoint = Checkpoint::new(&TrainersSave, description, first.mesh, tensors_of(Kind::Weight, &parts)?);
        if request.optimizer {
            checkpoint.optimizer = Some(optimizer_of(&parts)?);
        }
        if request.state {
            checkpoint.state = state_of(&parts, Run { mesh: first.mesh, width: first.shard[1] });
        }
        let last_start = receipts.iter().map(|(_, receipt)| receipt.started).fold(0.0, f64::max);
        if first.save_id.starts_with(COUNTED) && begun(&all) + 60.0 < last_start {
            let message = "some parts were written well before another rank's process started, and may be from an earlier run; pass a save_id to rule that out";
            checkpoint.warnings.push(Diagnostic::warning(message));
        }
        checkpoint.plan = Some(self.folder.join(PLAN).read(limits::PLAN_BYTES)?);
        let adapter = self.folder.join(ADAPTER);
        if adapter.is_file()? {
            let saved = serde_json::from_value(crate::format::config::read(&adapter, request.inputs)?);
            checkpoint.adapter = Some(
                saved.map_err(|error| err!(Checkpoint: Damaged, "{adapter} is damaged: {error}").help("save again"))?,
            );
        }
        Ok(checkpoint)
    }

    fn read_part(&self, stem: &str, receipt: &Receipt, request: Request) -> Result<Vec<Shard>> {
        let blob = request.inputs.open(&self.folder.join(&format!("{stem}.safetensors")))?;
        let tensors: HashMap<_, _> = safetensors::read(&blob)?.tensors.into_iter().collect();
        let shards = receipt.tensors.iter().map(|saved| {
            let held = tensors
                .get(&saved.key)
                .ok_or_else(|| err!(Checkpoint, "{} lacks {}, which its receipt lists", blob.name(), saved.key))?;
            let start = held.main_span().map_or(0, |(_, bytes)| bytes.start);
            let bytes = Slice::new(format!("{} ({})", blob.name(), saved.key), blob.clone(), start, held.bytes())?;
            let held = Tensor::dense(
                Source::Stored(request.inputs.checked(Arc::new(bytes), saved.crc32), 0),
                held.dtype,
                held.shape(),
            );
            let (shape, start) = match &saved.extent {
                Extent::Whole => (saved.shape.clone(), vec![0; saved.shape.len()]),
                Extent::Box(start) => (saved.shape.clone(), start.clone()),
                Extent::Flat(start) => (vec![limits::elements(&saved.shape)?], vec![*start]),
            };
            limits::elements(&shape).map(|_| Shard {
                dtype: held.dtype,
                shape,
                boxes: vec![(start, held)],
                position: None,
            })
        });
        shards.collect()
    }
}

fn tensors_of(kind: Kind, parts: &[Part]) -> Result<Tensors> {
    let mut shards = IndexMap::<(&Slot, &[u64]), Vec<(&str, Shard)>>::new();
    for part in parts {
        for (saved, shard) in part.receipt.tensors.iter().zip(&part.shards).filter(|(saved, _)| saved.kind == kind) {
            shards.entry((&saved.slot, &saved.shape)).or_default().push((part.stem, shard.clone()));
        }
    }
    let mut tensors = Tensors::default();
    for ((slot, shape), shards) in shards {
        tensors.join(slot.clone(), shards)?;
        let joined = &mut tensors.tensors[slot];
        if joined.view.elements() == limits::elements(shape)? {
            *joined = joined.clone().reshape(shape)?;
        }
    }
    Ok(tensors)
}

fn optimizer_of(parts: &[Part]) -> Result<Optimizer> {
    let saved: Option<Vec<_>> = parts.iter().map(|part| Some((part.stem, part.receipt.optimizer.as_ref()?))).collect();
    let saved = saved.ok_or_else(|| unusable("the save was made without `optimizer=`"))?;
    Ok(Optimizer {
        kind: "named",
        moments: tensors_of(Kind::Moment, parts)?,
        masters: tensors_of(Kind::Master, parts)?,
        step: common_step(saved.iter().map(|(stem, optimizer)| (*stem, optimizer.step)))?,
        groups: Group::merge(saved.iter().map(|(_, optimizer)| optimizer.groups.clone())),
    })
}

fn state_of(parts: &[Part], run: Run) -> Option<TrainingState> {
    let mut state = TrainingState::new(run);
    for Part { receipt, shards, .. } in parts.iter().filter(|part| !part.receipt.state.is_empty()) {
        let process = run.number(receipt.rank, receipt.shard[0]);
        for (saved, shard) in receipt.tensors.iter().zip(shards).filter(|(saved, _)| saved.kind == Kind::State) {
            if let (Some(digest), [(_, value)]) = (receipt.state.get(&saved.slot.name), &shard.boxes[..]) {
                state.add(&saved.slot.name, process, digest, value.clone());
            }
        }
    }
    let has_entries = state.names().next().is_some();
    has_entries.then_some(state)
}
