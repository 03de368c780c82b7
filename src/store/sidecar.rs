//! The files in which mapc keeps a run's optimizer and further state, beside a model whose store has no place for them.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::training_state::TrainingState;
use super::{Checkpoint, Group, Optimizer, OutputFile, Tensors};
use crate::error::Result;
use crate::format::{Stored, safetensors};
use crate::io::{Blob, Inputs, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::text;

const MOMENTS_STEM: &str = "optimizer";
const MASTERS_STEM: &str = "optimizer-masters";
const STATE_FILE: &str = "training-state.safetensors";
/// Keys of the files' metadata. Each file has one of the two.
const GROUPS: &str = "groups";
const PROCESSES: &str = "processes";

fn file_name(stem: &str, rank: Rank, mesh: Grid) -> String {
    let Rank { tp, pp, ep, vp } = rank;
    if mesh == Grid::WHOLE {
        format!("{stem}.safetensors")
    } else {
        format!("{stem}-tp{tp}-pp{pp}-ep{ep}-vp{vp}.safetensors")
    }
}

fn rank_of(name: &str, stem: &str) -> Option<Rank> {
    let rest = name.strip_prefix(stem)?;
    if rest == ".safetensors" {
        return Some(Rank::default());
    }
    text::numbers_in(rest, "-tp#-pp#-ep#-vp#.safetensors").map(|[tp, pp, ep, vp]| Rank { tp, pp, ep, vp })
}

pub fn has_name(name: &str) -> bool {
    name == STATE_FILE || [MOMENTS_STEM, MASTERS_STEM].iter().any(|stem| rank_of(name, stem).is_some())
}

/// Whether mapc wrote this file, and no trainer that happens to use its name.
pub fn is_own(file: &Location) -> Result<bool> {
    if !has_name(&file.name()) {
        return Ok(false);
    }
    let blob: std::sync::Arc<dyn Blob> = file.open()?;
    let metadata = safetensors::read(&blob).map(|contents| contents.metadata).unwrap_or_default();
    Ok(metadata.contains_key(GROUPS) || metadata.contains_key(PROCESSES))
}

/// Where they may be: with the weights in `folder`, or beside the file that points to that step.
pub fn places(folder: &Location, checkpoint: &Checkpoint) -> Vec<Location> {
    [folder.clone()].into_iter().chain(checkpoint.store.traits().has_step_folders.then(|| folder.parent())).collect()
}

fn by_rank(tensors: &Tensors) -> BTreeMap<Rank, Vec<(String, Stored)>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (slot, tensor) in &tensors.tensors {
        ranks.entry(slot.rank).or_default().push((slot.name.clone(), tensor.clone()));
    }
    ranks
}

pub fn write_optimizer(optimizer: &Optimizer, mesh: Grid) -> Result<Vec<OutputFile>> {
    let mut moments = by_rank(&optimizer.moments);
    // Before the first step there are only settings.
    if moments.is_empty() {
        moments.insert(Rank::default(), vec![]);
    }
    let (mut listed, mut files) = (BTreeMap::<Rank, Vec<Group>>::new(), Vec::new());
    let unplaced: Vec<Group> = optimizer.groups.iter().map(|group| Group { slots: vec![], ..group.clone() }).collect();
    for (index, group) in optimizer.groups.iter().enumerate() {
        for slot in &group.slots {
            listed.entry(slot.rank).or_insert_with(|| unplaced.clone())[index].members.push(slot.name.clone());
        }
    }
    for (rank, tensors) in moments {
        let mut metadata = vec![(GROUPS, json!(listed.get(&rank).unwrap_or(&unplaced)).to_string())];
        metadata.extend(optimizer.step.map(|step| ("step", step.to_string())));
        let parts = safetensors::write(tensors, &metadata)?;
        files.push(OutputFile { name: file_name(MOMENTS_STEM, rank, mesh), parts });
    }
    for (rank, tensors) in by_rank(&optimizer.masters) {
        let parts = safetensors::write(tensors, &[(GROUPS, "[]".into())])?;
        files.push(OutputFile { name: file_name(MASTERS_STEM, rank, mesh), parts });
    }
    Ok(files)
}

pub fn read_optimizer(folder: &Location, mesh: Grid, inputs: &Inputs) -> Result<Option<Optimizer>> {
    let (mut optimizer, mut lists) = (Optimizer { kind: "named", ..Optimizer::default() }, Vec::new());
    for name in folder.list()?.iter().map(|entry| &entry.name) {
        let (rank, are_masters) = match (rank_of(name, MOMENTS_STEM), rank_of(name, MASTERS_STEM)) {
            (Some(rank), _) => (rank, false),
            (None, Some(rank)) => (rank, true),
            (None, None) => continue,
        };
        // DeepSpeed's layer files do not say which stage has them.
        let rank = Rank { pp: if mesh.pp == 1 { 0 } else { rank.pp }, ..rank };
        let contents = safetensors::read(&inputs.open(&folder.join(name))?)?;
        let tensors = if are_masters { &mut optimizer.masters } else { &mut optimizer.moments };
        for (key, tensor) in contents.tensors {
            tensors.insert(Slot::new(key, rank), tensor, name)?;
        }
        if are_masters {
            continue;
        }
        let field = |key: &str| contents.metadata.get(key).and_then(Value::as_str).unwrap_or_default();
        optimizer.step = field("step").parse().ok();
        let Ok(mut groups) = serde_json::from_str::<Vec<Group>>(field(GROUPS)) else { continue };
        if name != &file_name(MOMENTS_STEM, rank, Grid::WHOLE) {
            for group in &mut groups {
                group.slots = group.members.drain(..).map(|member| Slot::new(member, rank)).collect();
            }
        }
        lists.push(groups);
    }
    let is_there = !optimizer.moments.tensors.is_empty() || !lists.is_empty();
    optimizer.groups = Group::merge(lists);
    Ok(is_there.then_some(optimizer))
}

pub fn write_state(state: &TrainingState) -> Result<OutputFile> {
    let values = state.values.iter().map(|(digest, bytes)| (digest.clone(), bytes.clone())).collect();
    Ok(OutputFile { name: STATE_FILE.into(), parts: safetensors::write(values, &[(PROCESSES, state.index())])? })
}

pub fn read_state(folder: &Location, inputs: &Inputs) -> Result<Option<TrainingState>> {
    let file = folder.join(STATE_FILE);
    if !file.is_file()? {
        return Ok(None);
    }
    let contents = safetensors::read(&inputs.open(&file)?)?;
    let index = contents.metadata.get(PROCESSES).and_then(Value::as_str).unwrap_or_default();
    TrainingState::from_index(index, contents.tensors.into_iter().collect(), &file).map(Some)
}
