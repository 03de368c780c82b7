//! DeepSpeed's checkpoints: model files, a pipeline's layer files, ZeRO's partitions, and the universal form.

mod autotp;
mod universal;
mod universal_output;
mod write;
mod zero;

use std::collections::BTreeMap;

pub use autotp::{Placements, join};
pub use universal_output::Universal;

use super::optimizer::unusable;
use super::{
    Checkpoint, Content, OutputFile, Request, Store, Tensors, Traits, missing_files, names, one_step, state, unused,
};
use crate::error::{Diagnostic, Result};
use crate::format::torch::TorchFile;
use crate::io::{Listed, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::text::numbers_in;
use crate::{limits, threads};

pub struct DeepSpeed;

impl Store for DeepSpeed {
    fn traits(&self) -> Traits {
        Traits { has_step_folders: true, ..Traits::new("deepspeed", "DeepSpeed's files, for load_module_only=True") }
    }

    fn has_file(&self, name: &str) -> bool {
        is_member(name)
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        if !entries.iter().any(|entry| is_member(&entry.name)) {
            return Ok(None);
        }
        open(folder, entries, request).map(Some)
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        (mesh.ep, mesh.vp) == (1, 1) && mesh.is_plain()
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        write::write(content)
    }

    fn on_resuming(&self, _content: &Content) -> Option<Diagnostic> {
        let warning = err!(Usage, "the optimizer is in mapc's own files, which DeepSpeed does not read");
        Some(warning.help("DeepSpeed resumes from --to hf --format universal").into_warning())
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        match path {
            [step, name] if names::is_step(step) && name.ends_with("model_states.pt") => Some(step.to_string()),
            _ => None,
        }
    }
}

pub fn is_member(name: &str) -> bool {
    (name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt")) && !name.starts_with('.')
}

/// A step's folder with ZeRO's partitions in or just below `folder`.
pub fn partitions_near(folder: &Location) -> Option<Location> {
    let below =
        folder.list().ok()?.into_iter().filter(|entry| entry.is_folder).take(64).map(|entry| folder.join(&entry.name));
    below
        .filter(|place| {
            place.list().is_ok_and(|entries| entries.iter().any(|entry| entry.name.ends_with("_optim_states.pt")))
        })
        .last()
}

/// File names by their two numbers.
type Names<'a> = BTreeMap<[u32; 2], &'a str>;

struct Step<'a> {
    folder: &'a Location,
    request: Request<'a>,
    /// By data-parallel and model-parallel rank. Below stage 3 there are model files for the first replica only.
    models: Names<'a>,
    optimizers: Names<'a>,
    /// By layer and tensor-parallel rank.
    layers: Names<'a>,
}

impl<'a> Step<'a> {
    fn open(&self, name: &str, like: Option<&TorchFile>) -> Result<TorchFile<'a>> {
        TorchFile::open_like(self.request.inputs.open(&self.folder.join(name))?, self.request.inputs, like)
    }

    /// Refuses unless `names` has exactly the first `replicas` data-parallel and `slices` model-parallel ranks.
    fn expect(&self, names: &Names, replicas: u32, slices: u32, spell: impl Fn(u32, u32) -> String) -> Result<()> {
        if u64::from(replicas) * u64::from(slices) > limits::RANKS || replicas == 0 || slices == 0 {
            bail!(
                Checkpoint,
                "{} claims {replicas} by {slices} ranks, and the limit is {}",
                self.folder,
                limits::RANKS
            );
        }
        let all = (0..slices).flat_map(|slice| (0..replicas).map(move |replica| [replica, slice]));
        missing_files(
            self.folder,
            all.filter(|rank| !names.contains_key(rank)).map(|[replica, slice]| spell(replica, slice)),
        )?;
        match names.iter().find(|([replica, slice], _)| *replica >= replicas || *slice >= slices) {
            Some((_, name)) => {
                Err(err!(Checkpoint, "{name} is beyond the {replicas} by {slices} ranks that the other files record")
                    .help("saves at different degrees were mixed; keep the files of one"))
            }
            None => Ok(()),
        }
    }
}

fn open(folder: &Location, entries: &[Listed], request: Request) -> Result<Checkpoint> {
    let mut step = Step { folder, request, models: Names::new(), optimizers: Names::new(), layers: Names::new() };
    for name in entries.iter().map(|entry| entry.name.as_str()).filter(|name| is_member(name)) {
        let model = numbers_in(name, "mp_rank_#_model_states.pt").map(|[slice]| [0, slice]);
        let layer = numbers_in(name, "layer_#-model_states.pt").map(|[layer]| [layer, 0]);
        step.models
            .extend(model.or(numbers_in(name, "zero_pp_rank_#_mp_rank_#_model_states.pt")).map(|rank| (rank, name)));
        step.layers.extend(layer.or(numbers_in(name, "layer_#-model_#-model_states.pt")).map(|rank| (rank, name)));
        step.optimizers.extend(
            numbers_in(name.trim_start_matches("bf16_"), "zero_pp_rank_#_mp_rank_#_optim_states.pt")
                .map(|rank| (rank, name)),
        );
        if name.contains("expert_") || name.starts_with("expp_") {
            return Err(err!(Checkpoint, "{name} is one of DeepSpeed-MoE's expert files, which mapc does not read")
                .help("save the model's whole state dict"));
        }
    }
    let Some(first_name) = step.models.values().next() else {
        return Err(err!(Checkpoint, "{folder} lacks the model_states.pt files, which name the weights")
            .help("copy the whole folder of the step"));
    };
    let first = step.open(first_name, None)?;
    if entries.iter().any(|entry| entry.is_folder && entry.name == "zero") {
        return universal::open(folder, &first, request);
    }
    let is_partitioned = first_name.starts_with("zero_pp_rank");
    let size = |key: &str| first.root().get(key).count().map(|size| size.min(u32::MAX.into()) as u32);
    let seen = |axis: usize| step.models.keys().map(|rank| rank[axis] + 1).max().unwrap_or(1);
    // Under MiCS, each group of this many ranks holds the whole model, and only the first group saves.
    let group = first.root().get("ds_config").get("zero_optimization").get("mics_shard_size").count();
    let savers = group.and_then(|group| group.try_into().ok()).filter(|group| *group > 0).or(size("dp_world_size"));
    let (replicas, slices) =
        (if is_partitioned { savers.unwrap_or(seen(0)) } else { 1 }, size("mp_world_size").unwrap_or(seen(1)));
    step.expect(&step.models, replicas, slices, |replica, slice| {
        format!(
            "{}mp_rank_{slice:02}_model_states.pt",
            if is_partitioned { format!("zero_pp_rank_{replica}_") } else { String::new() }
        )
    })?;

    // In order of model-parallel rank, and within it of data-parallel rank.
    let names: Vec<&str> = (0..slices)
        .flat_map(|slice| (0..replicas).map(move |replica| [replica, slice]))
        .map(|rank| step.models[&rank])
        .collect();
    let typical = step.open(names[names.len().min(2) - 1], None)?;
    let models = threads::map(&names, |name| step.open(name, Some(&typical)))?;
    let mut checkpoint =
        if step.layers.is_empty() { modules(&step, &models, replicas)? } else { pipeline(&step, &first, slices)? };
    checkpoint.unused = unused::entries(first.root(), &["module".into()]).into_iter().collect();
    checkpoint.placements = autotp::read(&first).filter(|_| checkpoint.mesh.tp > 1);
    if checkpoint.placements.is_some() {
        checkpoint.description += ", split by AutoTP";
    }
    checkpoint.step =
        one_step(models.iter().map(|file| (file.name(), file.root().get("global_steps").count())), "global_steps")?;
    Ok(checkpoint)
}

fn modules(step: &Step, models: &[TorchFile], replicas: u32) -> Result<Checkpoint> {
    let mesh = Grid { tp: models.len() as u32 / replicas, ..Grid::WHOLE };
    let mut checkpoint = Checkpoint::new(&DeepSpeed, "DeepSpeed's model files", mesh, Tensors::default());
    let partitions = zero::Partitions::open(step, &models[0], mesh.tp)?;
    if let Some(partitions) = &partitions {
        checkpoint.description = partitions.describe();
        checkpoint.optimizer = step.request.optimizer.then(|| partitions.empty_optimizer());
    } else if zero::configured_stage(&models[0]) > 0 {
        checkpoint.warnings.push(Diagnostic::warning(
            "ZeRO's optimizer files are missing, so these are not the float32 master weights",
        ));
    }
    for (tp, files) in (0..).zip(models.chunks(replicas as usize)) {
        let rank = Rank { tp, ..Rank::default() };
        let mut entries = state::entries(&files[0], files[0].root().get("module"))?;
        if entries.is_empty() && partitions.is_none() {
            return Err(err!(Checkpoint, "{} has no `module`, and there are no layer files", files[0].name())
                .help("copy the whole folder of the step"));
        }
        if let Some(partitions) = &partitions {
            entries = partitions.restore(rank, files, &models[0], entries, checkpoint.optimizer.as_mut())?;
        }
        entries
            .into_iter()
            .try_for_each(|(name, entry)| checkpoint.weights.add(Slot::new(name, rank), entry, files[0].name()))?;
    }
    Ok(checkpoint)
}

/// A layer's tensors get its number in front of their names. Nothing records its stage, and nothing needs it.
fn pipeline(step: &Step, first: &TorchFile, slices: u32) -> Result<Checkpoint> {
    if step.request.optimizer && !step.optimizers.is_empty() {
        return Err(unusable("mapc does not read it from a DeepSpeed pipeline"));
    }
    let recorded = first.root().get("checkpoint_parallel_dimensions").get("tp_degree").count().map(|tp| tp as u32);
    let tp = recorded
        .or(step.request.stated[0])
        .unwrap_or(1)
        .max(step.layers.keys().map(|[_, tp]| tp + 1).max().unwrap_or(1));
    let mesh = Grid { tp, ..Grid::WHOLE }.checked()?;
    let layers: std::collections::BTreeSet<u32> = step.layers.keys().map(|[layer, _]| *layer).collect();
    let missing = layers
        .iter()
        .flat_map(|&layer| (0..tp).map(move |tp| [layer, tp]))
        .filter(|file| !step.layers.contains_key(file));
    missing_files(step.folder, missing.map(|[layer, tp]| format!("layer_{layer:02}-model_{tp:02}-model_states.pt")))?;

    let files: Vec<_> = step.layers.iter().collect();
    let contents =
        threads::map(&files, |(_, name)| step.open(name, None).and_then(|file| state::entries(&file, file.root())))?;
    let mut checkpoint = Checkpoint::new(&DeepSpeed, "DeepSpeed's layer files", mesh, Tensors::default());
    checkpoint.degrees.pp = (slices / tp).max(1);
    for ((&[layer, tp], file), entries) in files.into_iter().zip(contents) {
        let slot = |name: String| Slot::new(format!("{layer}.{name}"), Rank { tp, ..Rank::default() });
        entries.into_iter().try_for_each(|(name, entry)| checkpoint.weights.add(slot(name), entry, file))?;
    }
    Ok(checkpoint)
}
