//! The files in which mapc keeps a run's optimizer and further state, beside a model whose store has no place for them.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::training_state::TrainingState;
use super::{Checkpoint, Group, Optimizer, OutputFile, Tensors};
use crate::error::Result;
use crate::format::{Stored, safetensors};
use crate::io::{Blob, Inputs, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::{runtime, text};

const MOMENTS_STEM: &str = "optimizer";
const MASTERS_STEM: &str = "optimizer-masters";
const STATE_FILE: &str = "training-state.safetensors";
/// Keys of the files' metadata. Each file has one of the two.
const GROUPS: &str = "groups";
const PROCESSES: &str = "processes";
/// The step's folder that they belong to, where they lie beside it. A trainer may add other steps later.
const FOLDER: &str = "folder";
/// Whether the rank has a file of master weights too.
const HAS_MASTERS: &str = "has_masters";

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

fn is_for_another_step(contents: &safetensors::Contents, weights: &Location) -> bool {
    contents.metadata.get(FOLDER).is_some_and(|folder| folder.as_str() != Some(&weights.name()))
}

fn metadata(key: &'static str, value: String, folder: Option<&str>) -> Vec<(&'static str, String)> {
    [(key, value)].into_iter().chain(folder.map(|folder| (FOLDER, folder.into()))).collect()
}

fn by_rank(tensors: &Tensors) -> BTreeMap<Rank, Vec<(String, Stored)>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (slot, tensor) in &tensors.tensors {
        ranks.entry(slot.rank).or_default().push((slot.name.clone(), tensor.clone()));
    }
    ranks
}

pub fn write_optimizer(optimizer: &Optimizer, mesh: Grid, folder: Option<&str>) -> Result<Vec<OutputFile>> {
    let (mut moments, masters) = (by_rank(&optimizer.moments), by_rank(&optimizer.masters));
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
        let mut metadata = metadata(GROUPS, json!(listed.get(&rank).unwrap_or(&unplaced)).to_string(), folder);
        metadata.extend(masters.contains_key(&rank).then(|| (HAS_MASTERS, "true".into())));
        metadata.extend(optimizer.step.map(|step| ("step", step.to_string())));
        let parts = safetensors::write(tensors, &metadata)?;
        files.push(OutputFile { name: file_name(MOMENTS_STEM, rank, mesh), parts });
    }
    for (rank, tensors) in masters {
        let parts = safetensors::write(tensors, &metadata(GROUPS, "[]".into(), folder))?;
        files.push(OutputFile { name: file_name(MASTERS_STEM, rank, mesh), parts });
    }
    Ok(files)
}

/// From `folder`, for the `checkpoint` whose weights are in `weights`.
pub fn read_optimizer(
    folder: &Location,
    weights: &Location,
    checkpoint: &mut Checkpoint,
    inputs: &Inputs,
) -> Result<Option<Optimizer>> {
    let (mesh, mut had_masters) = (checkpoint.mesh, BTreeSet::new());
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
        if is_for_another_step(&contents, weights) {
            continue;
        }
        let tensors = if are_masters { &mut optimizer.masters } else { &mut optimizer.moments };
        for (key, tensor) in contents.tensors {
            tensors.insert(Slot::new(key, rank), tensor, name)?;
        }
        if are_masters {
            continue;
        }
        let field = |key: &str| contents.metadata.get(key).and_then(Value::as_str).unwrap_or_default();
        optimizer.step = field("step").parse().ok();
        had_masters.extend((field(HAS_MASTERS) == "true").then_some(rank));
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
    let have_masters = optimizer.masters.tensors.keys().map(|slot| slot.rank).collect();
    if !had_masters.is_subset(&have_masters) {
        let warning = err!(Checkpoint: LostValues, "{folder} lacks master weights that were saved with its optimizer")
            .help(format!("copy {MASTERS_STEM}*.safetensors too; without them the run goes on from rounded weights"));
        checkpoint.warnings.push(warning.into_warning());
    }
    check_masters(&optimizer.masters, &checkpoint.weights, folder)?;
    Ok(is_there.then_some(optimizer))
}

/// Masters take the place of their weights, so those of a model that was since overwritten would bring it back.
fn check_masters(masters: &Tensors, weights: &Tensors, folder: &Location) -> Result<()> {
    const SAMPLES: usize = 8;
    let matrices: Vec<_> = masters.tensors.iter().filter(|(_, master)| master.shape().len() > 1).collect();
    for (slot, master) in matrices.iter().step_by(matrices.len().div_ceil(SAMPLES).max(1)) {
        let Some(weight) = weights.tensors.get(*slot).filter(|weight| weight.shape() == master.shape()) else {
            continue;
        };
        // One unit of bfloat16, or float16's smallest, allows for any way of rounding.
        let differ = |(master, weight): (f64, f64)| (master - weight).abs() > master.abs() / 128.0 + 1e-7;
        if first_values(master)?.into_iter().zip(first_values(weight)?).any(differ) {
            let error = err!(Checkpoint, "{} differs from its master copy in {folder}", slot.name)
                .note("the weights may have been overwritten since the optimizer was saved");
            return Err(error.help("use another save, or take the weights without the optimizer"));
        }
    }
    Ok(())
}

fn first_values(tensor: &Stored) -> Result<Vec<f64>> {
    let (rank, mut size) = (tensor.shape().len(), tensor.shape().to_vec());
    for (axis, extent) in size.iter_mut().enumerate() {
        *extent = (*extent).min(if axis + 1 == rank { 4096 } else { 1 });
    }
    runtime::read_numbers(&tensor.with_view(tensor.view.window(&vec![0; rank], &size)))
}

pub fn write_state(state: &TrainingState, folder: Option<&str>) -> Result<OutputFile> {
    let values = state.values.iter().map(|(digest, bytes)| (digest.clone(), bytes.clone())).collect();
    Ok(OutputFile {
        name: STATE_FILE.into(),
        parts: safetensors::write(values, &metadata(PROCESSES, state.index(), folder))?,
    })
}

pub fn read_state(folder: &Location, weights: &Location, inputs: &Inputs) -> Result<Option<TrainingState>> {
    let file = folder.join(STATE_FILE);
    if !file.is_file()? {
        return Ok(None);
    }
    let contents = safetensors::read(&inputs.open(&file)?)?;
    if is_for_another_step(&contents, weights) {
        return Ok(None);
    }
    let index = contents.metadata.get(PROCESSES).and_then(Value::as_str).unwrap_or_default();
    TrainingState::from_index(index, contents.tensors.into_iter().collect(), &file).map(Some)
}
