//! What sets of files mean: ranks, partitions, chunks and wrappers. All that a checkpoint records about itself.

mod assembly;
mod companions;
mod dcp;
mod deepspeed;
mod detect;
mod folder;
pub mod gguf;
mod interface;
mod megatron;
mod meta;
pub mod names;
mod one_file;
mod optimizer;
mod ranks;
pub mod receipt;
mod rivals;
pub mod save;
pub mod sidecar;
mod state;
pub mod training_state;
mod unused;
mod vllm;
mod write;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

pub use assembly::Tensors;
pub use companions::{Companions, Surroundings};
pub use dcp::OLMO_WEIGHTS;
pub use detect::{WEIGHTS_FIELD, weight_files};
pub use interface::{ALL, Store, Traits, choose, is_stores_file, is_stores_folder, named, writable_names};
pub use optimizer::{Group, MOMENTS, Optimizer};
pub use write::{Content, OutputFile, files};

use crate::error::{Diagnostic, Error, Result};
use crate::io::{Inputs, Location};
use crate::mesh::{Axes, Grid, Listing, Rank, Slot};
use crate::{format, text};

/// How to open a checkpoint.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub inputs: &'a Inputs,
    pub optimizer: bool,
    /// Whether to read the further state that a trainer has saved through mapc.
    pub state: bool,
    /// The key under which the weights are.
    pub select: Option<&'a str>,
    /// Degrees that the user states: tp, pp and ep.
    pub stated: [Option<u32>; 3],
    pub stated_axes: &'a Axes,
}

#[derive(Clone, Default)]
pub struct Checkpoint {
    pub store: &'static dyn Store,
    pub description: String,
    /// How its tensors are spread, and how the model was when it was saved.
    pub mesh: Grid,
    pub degrees: Grid,
    /// The files do not tell tensor-parallel ranks from data-parallel ones, so `mesh.tp` counts both.
    pub tp_is_open: bool,
    /// Only a map's grid tells which rank each file is, so `mesh.tp` counts the files of a stage.
    pub awaits_grid: bool,
    pub weights: Tensors,
    /// Whether they are in the order of the model's state dict. safetensors sorts them.
    pub keeps_order: bool,
    pub optimizer: Option<Optimizer>,
    pub state: Option<training_state::TrainingState>,
    /// What a distributed checkpoint has besides, and another can take over.
    pub entries: Vec<dcp::Entry>,
    pub step: Option<u64>,
    pub config: Value,
    pub args: Value,
    /// They are from the file of a library around the framework.
    pub args_are_borrowed: bool,
    /// Where its config, tokenizer and other files are.
    pub surroundings: Surroundings,
    /// The keys of a tokenizer that is inside its file.
    pub tokenizer: Option<std::sync::Arc<format::gguf::Keys>>,
    /// The tensors that its store has decoded, each with the name of its type and its bytes in the file.
    pub packings: std::collections::HashMap<String, (String, u64)>,
    /// The `quantization_config` of the weights that its dense ones stand for, if their codes are to be moved.
    pub moved_codes: Value,
    pub library: names::Library,
    /// The keys of what its files of weights hold besides those.
    pub unused: IndexSet<String>,
    /// Every name begins with an attribute of a LightningModule.
    pub is_lightning: bool,
    /// How DeepSpeed's AutoTP has split it, if it has.
    pub placements: Option<deepspeed::Placements>,
    /// The model that it was trained from. Its weights may be absent.
    pub base: Option<std::sync::Arc<Checkpoint>>,
    /// Why none of the built-in maps is for it, if its files show that.
    pub without_map: Option<Error>,
    /// The plan that a trainer saved it with.
    pub plan: Option<Vec<u8>>,
    /// What that trainer said of its LoRA adapter.
    pub adapter: Option<save::SavedAdapter>,
    pub warnings: Vec<Diagnostic>,
}

impl Checkpoint {
    fn new(store: &'static dyn Store, description: impl Into<String>, mesh: Grid, weights: Tensors) -> Self {
        Self { store, description: description.into(), mesh, degrees: mesh, weights, ..Self::default() }
    }

    pub fn in_memory(mesh: Grid, tensors: IndexMap<Slot, format::Stored>) -> Self {
        Self::new(
            &interface::Memory,
            interface::Memory.traits().description,
            mesh,
            Tensors { tensors, ..Tensors::default() },
        )
    }

    /// Reads headers alone. With `own_config`, a config beside the checkpoint is not looked at.
    pub fn open(location: &Location, request: Request, own_config: bool) -> Result<Self> {
        let (mut checkpoint, folder) = detect::open(location, request)?;
        if checkpoint.weights.tensors.is_empty() {
            return Err(err!(Checkpoint, "{location} holds no tensors")
                .help("check the path, or name the weights' key with --select"));
        }
        // What lies beside such a file is another model's as often as not.
        if checkpoint.store.traits().is_one_file {
            return checkpoint.check_stated(request).map(|()| checkpoint);
        }
        if request.optimizer && checkpoint.optimizer.is_none() {
            checkpoint.optimizer = Some(optimizer::beside(&folder, &mut checkpoint, request)?);
        }
        // What lies beside a save's parts is from an earlier save.
        if request.state && checkpoint.plan.is_none() {
            for place in sidecar::places(&folder, &checkpoint) {
                if checkpoint.state.is_none() {
                    checkpoint.state = sidecar::read_state(&place, &folder, request.inputs)?;
                }
            }
        }
        checkpoint.remove_wrappers()?;
        checkpoint.weights.mark_placeholders(Some(&folder));
        // A library's own file of weights stands for its folder.
        let is_file = location.is_file()?;
        let is_models = names::Library::of_file(&location.name()).is_some();
        let input = if is_file { is_models.then_some(&folder) } else { Some(location) };
        checkpoint.surroundings = Surroundings::find(&folder, input)?;
        checkpoint.warnings.append(&mut checkpoint.surroundings.warnings);
        checkpoint.store.look_around(&mut checkpoint, &folder, request)?;
        checkpoint.check_stated(request)?;
        // A config near an adapter is that of its base model.
        let needs_config = !own_config && checkpoint.plan.is_none() && checkpoint.library != names::Library::Peft;
        if let Some(config) = checkpoint.surroundings.config.as_ref().filter(|_| needs_config) {
            checkpoint.config = format::config::read(config, request.inputs)?;
        }
        Ok(checkpoint)
    }

    fn check_stated(&mut self, request: Request) -> Result<()> {
        // Where tensors are whole, only the padding depends on the degrees, so any may be stated.
        let is_open = self.store.traits().joins_ranks;
        for (axis, stated) in request.stated_axes {
            if !is_open && self.degrees.degree(axis) != Some(*stated) {
                let error =
                    err!(Usage, "the input's {axis} is given as {stated}, but the checkpoint has {}", self.degrees);
                return Err(error.help("leave the option out"));
            }
        }
        let degrees = [("tp", &mut self.degrees.tp), ("pp", &mut self.degrees.pp), ("ep", &mut self.degrees.ep)];
        for ((axis, found), stated) in degrees.into_iter().zip(request.stated) {
            match stated {
                Some(stated) if is_open => *found = stated,
                Some(stated) if stated != *found => {
                    return Err(err!(Usage, "--from-{axis} is {stated}, but the checkpoint has {axis} {found}")
                        .help("leave the option out"));
                }
                _ => {}
            }
        }
        Grid::from(self.degrees.mesh()).checked().map(drop)
    }

    pub fn listing(&self) -> Listing {
        Listing::new(self.mesh, self.weights.tensors.iter().map(|(slot, tensor)| (slot, tensor.shape())))
    }

    /// Takes `tp` ranks as tensor-parallel, and the others as copies of them.
    pub fn with_tp(&self, tp: u32) -> Result<Self> {
        let weights = self.relabelled(|rank| (Rank { tp: rank.tp % tp, ..rank }, rank.tp / tp))?;
        let mesh = Grid { tp, ..self.mesh };
        Ok(Self { mesh, degrees: mesh, tp_is_open: false, weights, ..self.clone() })
    }

    /// For a misfit. Numbered files do not show that their ranks have different experts.
    pub fn hint_of_expert_ranks(&self) -> Option<Diagnostic> {
        let has_experts = self.config.as_object().is_some_and(|config| config.keys().any(|key| key.contains("expert")))
            || self.weights.names().any(|name| name.contains("expert"));
        if !self.tp_is_open || self.mesh.tp == 1 || self.mesh.ep > 1 || !has_experts {
            return None;
        }
        let hint = err!(Usage, "the files do not record their degrees, and were taken as {}", self.mesh);
        Some(
            hint.help("if the ranks have different experts, state the degrees with --from-tp and --from-ep")
                .into_warning(),
        )
    }

    /// Takes each stage's files as the processes of `grid`, and any further ones as copies of them.
    pub fn on_grid(&self, grid: Grid) -> Result<Self> {
        let ranks = grid.first_stage();
        let (files, width) = (self.mesh.tp, ranks.len() as u32);
        if !files.is_multiple_of(width) {
            let error =
                err!(Checkpoint: MissingFiles, "a stage has {files} rank files, and at {grid} it has {width} ranks");
            return Err(
                error.help("a rank's file may be missing; --from-tp, --from-pp and --from-ep state the degrees")
            );
        }
        let weights =
            self.relabelled(|file| (Rank { pp: file.pp, ..ranks[(file.tp % width) as usize] }, file.tp / width))?;
        Ok(Self { mesh: grid, degrees: grid, awaits_grid: false, weights, ..self.clone() })
    }

    /// `place` gives a rank's new name, and which data-parallel copy of that it is.
    fn relabelled(&self, place: impl Fn(Rank) -> (Rank, u32)) -> Result<Tensors> {
        let mut weights = Tensors { tensors: IndexMap::new(), ..self.weights.clone() };
        for (slot, tensor) in &self.weights.tensors {
            let (rank, copy) = place(slot.rank);
            weights.insert(Slot::new(&slot.name, rank), tensor.clone(), &format!("data-parallel copy {copy}"))?;
        }
        Ok(weights)
    }

    /// With its tensor-parallel ranks joined, if its files record how.
    pub fn joined(&self) -> Result<Option<Self>> {
        let Some(placements) = self.placements.as_ref().filter(|placements| !placements.is_empty()) else {
            return Ok(None);
        };
        let mut whole = Self { mesh: Grid::WHOLE, placements: None, ..self.clone() };
        whole.weights = deepspeed::join(&self.weights, placements)?;
        if let Some(optimizer) = &mut whole.optimizer {
            optimizer.moments = deepspeed::join(&optimizer.moments, placements)?;
        }
        whole.degrees = Grid::WHOLE;
        Ok(Some(whole))
    }

    /// Without the first part of every name, as a trainer's own module adds it.
    pub fn without_common_prefix(&self) -> Option<Self> {
        let prefix = format!("{}.", self.weights.tensors.first()?.0.name.split_once('.')?.0);
        let mut bare = self.weights.names().all(|name| name.starts_with(&prefix)).then(|| self.clone())?;
        bare.remove_prefix(&prefix, |_| false).ok().map(|()| bare)
    }

    /// Takes a wrapper's `prefix` off every name that has it, but for those that `stays`.
    pub fn remove_prefix(&mut self, prefix: &str, stays: impl Fn(&str) -> bool) -> Result<()> {
        self.description += &format!(", under `{prefix}`");
        self.rename(&|name| name.strip_prefix(prefix).filter(|_| !stays(name)).unwrap_or(name).into())
    }

    fn remove_wrappers(&mut self) -> Result<()> {
        if self.weights.names().any(|name| WRAPPERS.iter().any(|mark| name.contains(mark))) {
            self.rename(&unwrapped)?;
        }
        while self.plan.is_none() && self.weights.names().all(|name| name.starts_with("module.")) {
            self.rename(&|name| name.strip_prefix("module.").unwrap_or(name).into())?;
        }
        if let Some(flat) = self.weights.names().find(|name| name.ends_with("_flat_param")) {
            return Err(err!(Checkpoint, "{flat} is one of FSDP's flat parameters, which record no names or shapes")
                .help("save with StateDictType.SHARDED_STATE_DICT or FULL_STATE_DICT"));
        }
        Ok(())
    }

    fn rename(&mut self, rename: &dyn Fn(&str) -> String) -> Result<()> {
        self.weights.rename(rename)?;
        if let Some(placements) = &mut self.placements {
            *placements = placements.drain().map(|(name, placement)| (rename(&name), placement)).collect();
        }
        self.optimizer.as_mut().map_or(Ok(()), |optimizer| optimizer.rename(rename))
    }

    /// One error for each kind of fault among the tensors that `matters`.
    pub fn faults(&self, matters: impl Fn(&str) -> bool) -> Vec<Error> {
        let mut kinds = IndexMap::<&str, (&Error, indexmap::IndexSet<&str>)>::new();
        for (slot, fault) in self.weights.faults.iter().filter(|(slot, _)| matters(&slot.name)) {
            kinds.entry(fault.message()).or_insert((fault, Default::default())).1.insert(&slot.name);
        }
        let worded = kinds.into_values().map(|(fault, names)| match names.len() {
            1 => fault.clone().about(names[0]),
            n => fault
                .clone()
                .about(names[0])
                .note(format!("so it is with {n} tensors: {}", text::list_folded(names, 4))),
        });
        worded.collect()
    }
}

/// What wrappers add anywhere in a name.
const WRAPPERS: [&str; 4] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"];

fn unwrapped(name: &str) -> String {
    name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".")
}

/// The step that all agree on, among those that have one. `differ` is given the first two that do not.
fn agreed_step<'a>(
    steps: impl IntoIterator<Item = (&'a str, Option<u64>)>,
    differ: impl FnOnce((&str, u64), (&str, u64)) -> crate::Error,
) -> Result<Option<u64>> {
    let mut steps = steps.into_iter().filter_map(|(name, step)| Some((name, step?)));
    let Some((first, step)) = steps.next() else { return Ok(None) };
    match steps.find(|(_, other)| *other != step) {
        None => Ok(Some(step)),
        Some(other) => Err(differ((first, step), other)),
    }
}

/// Refuses files that were saved at different steps.
fn one_step<'a>(steps: impl IntoIterator<Item = (&'a str, Option<u64>)>, field: &str) -> Result<Option<u64>> {
    agreed_step(steps, |(first, step), (file, other)| {
        err!(Checkpoint, "the files are from different steps: {field} is {step} in one and {other} in another")
            .note(format!("step {step}: {first}"))
            .note(format!("step {other}: {file}"))
            .help("a save was interrupted or overwritten; use a checkpoint whose files are all from one step")
    })
}

fn missing_files(folder: &Location, names: impl IntoIterator<Item = String>) -> Result<()> {
    let names: Vec<String> = names.into_iter().collect();
    if names.is_empty() {
        return Ok(());
    }
    Err(err!(Checkpoint: MissingFiles, "{folder} lacks {}", text::list(&names, 6)).fact("files", &names).help(
        "every rank must save, not only rank 0; if each machine has its own disk, copy all their files into one folder",
    ))
}
