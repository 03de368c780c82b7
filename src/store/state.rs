//! Finds the weights, and Adam's moments, among all that a trainer put into one file.

use indexmap::IndexSet;

use super::optimizer::{Group, common_step, moment_name};
use super::unused::{self, is_training_state};
use super::{Checkpoint, Optimizer, Request, Store, Tensors, one_step};
use crate::error::{Diagnostic, Result};
use crate::format::pickle::Ref;
use crate::format::torch::{self, TorchFile};
use crate::format::{Entry, safetensors};
use crate::io::Location;
use crate::mesh::{Grid, Rank};
use crate::{text, threads};

const USUAL_KEYS: [&str; 9] =
    ["state_dict", "model", "module", "model_state_dict", "model_state", "model_weights", "weights", "net", "app"];

pub struct Selection {
    /// An index into the paths, and the weight's name.
    pub weights: Vec<(usize, String)>,
    /// The keys that lead to them all.
    pub keys: Vec<String>,
    pub warning: Option<Diagnostic>,
}

/// Picks the weights from the `paths` of keys that lead to each tensor. Only those that `has_a_say` tell where they are.
pub fn select(paths: &[&[String]], wanted: Option<&str>, has_a_say: impl Fn(usize) -> bool) -> Result<Selection> {
    let mut kept: Vec<usize> = (0..paths.len()).collect();
    if let Some(wanted) = wanted {
        let prefix = if wanted == "." { String::new() } else { format!("{wanted}.") };
        let weights: Vec<_> = kept
            .into_iter()
            .filter_map(|at| Some((at, paths[at].join(".").strip_prefix(&prefix)?.to_owned())))
            .collect();
        if weights.is_empty() {
            let keys: IndexSet<&str> = paths.iter().filter_map(|path| path.first()?.split('.').next()).collect();
            return Err(err!(Usage, "no tensor is under `{wanted}`").help(text::suggest(wanted, keys)));
        }
        let first = paths[weights[0].0];
        let depth = (0..first.len()).take_while(|&end| first[..end].join(".").len() < prefix.len()).last();
        return Ok(Selection { weights, keys: first[..depth.unwrap_or(0)].to_vec(), warning: None });
    }
    let (mut depth, mut warning) = (0, None);
    loop {
        kept.retain(|&at| {
            paths[at].len() > depth && (paths[at].len() == depth + 1 || !is_training_state(&paths[at][depth]))
        });
        let telling = || kept.iter().filter(|&&at| has_a_say(at)).map(|&at| paths[at]);
        let nested: IndexSet<&str> =
            telling().filter(|path| path.len() > depth + 1).map(|path| path[depth].as_str()).collect();
        let usual: Vec<&str> = nested.iter().copied().filter(|key| USUAL_KEYS.contains(key)).collect();
        let mut here = telling().filter(|path| path.len() == depth + 1).map(|path| path[depth].as_str());
        let is_state_dict = here.any(|name| name.contains('.') || ["weight", "bias"].contains(&name));
        let key = match usual[..] {
            _ if is_state_dict || nested.is_empty() => break,
            [key] => key,
            [] if nested.len() == 1 && telling().all(|path| path.len() > depth + 1) => nested[0],
            _ => {
                let flags = text::list(nested.iter().map(|key| format!("--select {key}")), 4);
                return Err(err!(Usage, "there are several sets of tensors, under {}", text::list(&nested, 8))
                    .help(format!("say which holds the model: {flags}; `--select .` takes all, with those prefixes")));
            }
        };
        let beside = kept.iter().map(|&at| paths[at][depth].as_str());
        let others: IndexSet<&str> =
            beside.filter(|other| *other != key && *other != "step" && !is_training_state(other)).collect();
        if !others.is_empty() {
            let message = err!(Usage, "the weights are taken from `{key}`, and not from {}", text::list(others, 6));
            warning = Some(message.help("--select takes another key").into_warning());
        }
        kept.retain(|&at| paths[at][depth] == key);
        depth += 1;
    }
    let keys = kept.first().map_or(vec![], |&at| paths[at][..depth].to_vec());
    Ok(Selection { weights: kept.into_iter().map(|at| (at, paths[at][depth..].join("."))).collect(), keys, warning })
}

/// All the tensors in `value`, under their keys joined by dots.
pub fn entries(file: &TorchFile, value: Ref) -> Result<Vec<(String, Entry)>> {
    file.find_tensors(value)?.into_iter().map(|(path, tensor)| Ok((path.join("."), file.entry(tensor)?))).collect()
}

#[derive(Default)]
pub struct StateFile {
    pub name: String,
    pub weights: Vec<(String, Entry)>,
    keeps_order: bool,
    is_lightning: bool,
    /// The keys of what else it holds.
    unused: Vec<String>,
    /// Under the names that [`moment_name`] gives.
    pub moments: Vec<(String, Entry)>,
    pub groups: Vec<Group>,
    pub step: Option<u64>,
    pub optimizer_step: Option<u64>,
    pub warning: Option<Diagnostic>,
}

impl StateFile {
    pub fn read_all(files: &[Location], request: Request, with_weights: bool) -> Result<Vec<Self>> {
        threads::map(files, |location| Self::read(location, request, with_weights))
    }

    fn read(location: &Location, request: Request, with_weights: bool) -> Result<Self> {
        let blob = request.inputs.open(location)?;
        let mut state = Self { name: location.to_string(), ..Self::default() };
        if safetensors::has_magic(&blob.read_range(0, blob.size().min(16))?) {
            let contents = safetensors::read(&blob)?;
            if contents.metadata.contains_key("DCP_SHARDING_INFO") && location.name().starts_with("shard-") {
                return Err(err!(
                    Checkpoint,
                    "{location} has one rank's pieces of tensors, and not their whole shapes"
                )
                .help(
                    "join the files with torch's consolidate_safetensors_files, or save with enable_consolidation=True",
                ));
            }
            let paths: Vec<&[String]> = contents.tensors.iter().map(|(name, _)| std::slice::from_ref(name)).collect();
            let selected = select(&paths, request.select, |_| true)?.weights.into_iter();
            let mut tensors: Vec<_> = contents.tensors.into_iter().map(|(_, tensor)| Some(tensor)).collect();
            state.weights = selected.filter_map(|(at, name)| Some((name, Entry::Whole(tensors[at].take()?)))).collect();
            let notes = contents.metadata.keys().filter(|key| *key != "format");
            state.unused = notes.map(|key| format!("__metadata__.{key}")).collect();
            return Ok(state);
        }
        let file = TorchFile::open(blob, request.inputs)?;
        let (root, found) = (file.root(), file.find_tensors(file.root())?);
        state.step = ["global_step", "global_steps", "step", "iteration"].iter().find_map(|key| root.get(key).count());
        state.keeps_order = true;
        if with_weights {
            let paths: Vec<&[String]> = found.iter().map(|(path, _)| path.as_slice()).collect();
            let is_module = !root.state().get("_modules").is_none();
            let selection =
                select(&paths, request.select.or(is_module.then_some(".")), |at| !torch::is_array(found[at].1))
                    .map_err(|error| error.context(location))?;
            state.unused = unused::entries(root, &selection.keys);
            state.is_lightning = request.select.is_none() && !root.get("pytorch-lightning_version").is_none();
            state.weights = selection
                .weights
                .into_iter()
                .map(|(at, name)| Ok((name, file.entry(found[at].1)?)))
                .collect::<Result<_>>()?;
            state.warning = selection.warning;
        }
        let (follow, mut steps) =
            (|keys: &[String]| keys.iter().fold(root, |value, key| child(value, key)), Vec::new());
        for (path, tensor) in found.iter().filter(|_| request.optimizer) {
            let Some(name) = moment_name(&path.join(".")) else { continue };
            steps.push(file.counter(follow(&path[..path.len() - 1]).get("step"))?);
            if state.moments.is_empty() {
                state.groups = follow(&path[..path.len().saturating_sub(3)])
                    .get("param_groups")
                    .items()
                    .map(Group::read)
                    .collect();
            }
            state.moments.push((name, file.entry(*tensor)?));
        }
        let weights = state.moments.iter().map(|(name, _)| name.rsplit_once('.').map_or("", |(weight, _)| weight));
        state.optimizer_step = common_step(weights.zip(steps))?;
        Ok(state)
    }
}

pub fn child<'a>(value: Ref<'a>, key: &str) -> Ref<'a> {
    let number = key.parse().ok();
    let found = value
        .pairs()
        .find(|(name, _)| name.text().map_or(number.is_some() && name.count() == number, |text| text == key));
    found.map_or_else(|| value.at(key.parse().unwrap_or(usize::MAX)), |(_, child)| child)
}

/// A checkpoint from `files`, each of which belongs to the rank that `rank_of` its position gives.
pub fn combine(
    store: &'static dyn Store,
    description: String,
    mesh: Grid,
    mut files: Vec<StateFile>,
    rank_of: impl Fn(usize) -> Rank,
) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(store, description, mesh.checked()?, Tensors::default());
    checkpoint.step = one_step(files.iter().map(|file| (file.name.as_str(), file.step)), "the step")?;
    checkpoint.keeps_order = files.iter().all(|file| file.keeps_order);
    checkpoint.is_lightning = files.iter().all(|file| file.is_lightning);
    checkpoint.unused = files.iter().flat_map(|file| file.unused.clone()).collect();
    checkpoint.warnings.extend(files.iter_mut().find_map(|file| file.warning.take()));
    if files.iter().any(|file| !file.moments.is_empty()) {
        checkpoint.optimizer = Some(Optimizer::from_files("torch", &mut files, mesh)?);
    }
    let mut by_rank = std::collections::BTreeMap::<Rank, Vec<_>>::new();
    files
        .into_iter()
        .enumerate()
        .for_each(|(at, file)| by_rank.entry(rank_of(at)).or_default().push((file.name, file.weights)));
    by_rank.into_iter().try_for_each(|(rank, files)| checkpoint.weights.add_files(rank, files))?;
    Ok(checkpoint)
}
