//! Tells what kind of checkpoint a path is, from the names of the files around it.

use super::names::{self, ARGS_FILE, Library, POINTERS};
use super::ranks::Series;
use super::vllm::Vllm;
use super::{
    ALL, Checkpoint, OLMO_WEIGHTS, Request, Store, folder, gguf, is_stores_file, is_stores_folder, rivals, save,
};
use crate::error::{ErrorKind, Result};
use crate::format::config;
use crate::io::{Inputs, Listed, Location};
use crate::text;

/// In a config, it names the file that transformers loads before any other.
pub const WEIGHTS_FIELD: &str = "transformers_weights";
/// How far below the given folder a checkpoint is looked for: verl has `global_step_N/actor/model/dist_ckpt`.
const DEPTH: usize = 4;

/// The checkpoint, and the folder that its files are in.
pub fn open(location: &Location, request: Request) -> Result<(Checkpoint, Location)> {
    let (mut checkpoint, folder) = open_at(location, request, 0)?;
    if checkpoint.args.is_null() && folder.join(ARGS_FILE).is_file()? {
        checkpoint.args = config::read(&folder.join(ARGS_FILE), request.inputs)?;
    }
    Ok((checkpoint, folder))
}

fn open_at(location: &Location, request: Request, depth: usize) -> Result<(Checkpoint, Location)> {
    if !location.is_file()? {
        return open_folder(location, request, depth);
    }
    if gguf::is_gguf(location)? {
        return Ok((gguf::open(location, request)?, location.parent()));
    }
    open_file(location, request, depth)
}

/// Files that may hold weights, as opposed to a trainer's other state.
pub fn weight_files(entries: &[Listed]) -> Vec<&str> {
    let files = entries.iter().filter(|entry| !entry.is_folder).map(|entry| entry.name.as_str());
    let is_weights = |name: &&str| names::has_weights_extension(name) || names::is_index(name);
    files.filter(is_weights).filter(|name| !name.starts_with('.') && !names::may_be_training_state(name)).collect()
}

/// A file that is one of a set stands for the set.
fn open_file(location: &Location, request: Request, depth: usize) -> Result<(Checkpoint, Location)> {
    let (folder, name) = (location.parent(), location.name());
    if is_stores_file(&name) {
        return open_step(&folder, &folder.list()?, request)?
            .ok_or_else(|| err!(Checkpoint, "{location} is only one file of a checkpoint"));
    }
    // OLMo-core's own files were taken above, so any other in a folder of that name stands for itself.
    if is_stores_folder(&folder.name()) && folder.name() != OLMO_WEIGHTS && depth < DEPTH {
        return open_folder(&folder.parent(), request, depth + 1);
    }
    let entries = folder.list().map_err(|error| error.note("other files there may belong to the same checkpoint"))?;
    let names = weight_files(&entries);
    let indexes = |index: &&&str| {
        let whole = names::whole_of(index);
        let is_its_shard = names::shard_of(&name).is_some_and(|(own, _)| own == whole);
        names::is_index(index)
            && whole.rsplit_once('.').is_some_and(|(stem, extension)| {
                is_its_shard
                    || name.starts_with(&format!("{stem}-"))
                        && name.ends_with(extension)
                        && name.contains(|c: char| c.is_ascii_digit())
            })
    };
    let set = names::shard_of(&name);
    let shards: Vec<&str> =
        names.iter().copied().filter(|other| set.is_some() && names::shard_of(other) == set).collect();
    let checkpoint =
        match (names.iter().find(indexes), Series::find(&names).iter().find(|series| series.contains(&name))) {
            _ if names::is_index(&name) => folder::open_index(&folder, &name, request)?,
            (Some(index), _) => folder::open_index(&folder, index, request)?,
            (None, Some(series)) => series.open(&folder, request)?,
            (None, None) if !shards.is_empty() => unindexed(&folder, &shards, request)?,
            (None, None) => folder::open_files(std::slice::from_ref(location), request)?,
        };
    Ok((checkpoint, folder))
}

/// The stores whose files have unmistakable names.
fn open_step(folder: &Location, entries: &[Listed], request: Request) -> Result<Option<(Checkpoint, Location)>> {
    for store in ALL {
        let Some(checkpoint) = store.open(folder, entries, request)? else { continue };
        if let Some(key) = request.select
            && !store.traits().is_nested
        {
            return Err(err!(Usage, "--select {key} does not apply to {}", checkpoint.description)
                .help("leave it out: mapc reads only the model's own weights from this store"));
        }
        return Ok(Some((checkpoint, folder.clone())));
    }
    Ok(None)
}

fn open_folder(folder: &Location, request: Request, depth: usize) -> Result<(Checkpoint, Location)> {
    let entries = folder.list()?;
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    let passed_over = match save::look(folder, &entries)? {
        save::Found::Whole(save, warning) => {
            let mut checkpoint = save.open(request)?;
            checkpoint.warnings.extend(warning);
            return Ok((checkpoint, folder.clone()));
        }
        save::Found::Unfinished(warning) => Some(warning),
        save::Found::Nothing => None,
    };
    if has("config.json")
        && let Some(file) = stated_weights(folder, request)?
    {
        return open_file(&file, request, depth);
    }
    let pointer = POINTERS.into_iter().find(|name| has(name) && depth < DEPTH);
    let libraries = Library::ALL.into_iter().filter(|library| *library != Library::Peft);
    // vLLM's script for saving copies the original model's index, though not the files that it lists.
    let has_foreign_index = entries.iter().any(|entry| Vllm.has_file(&entry.name))
        && entries.iter().all(|entry| names::shard_of(&entry.name).is_none());
    let is_loadable = |name: &String| has(name) && !(has_foreign_index && names::is_index(name));
    if let Some(name) = libraries.flat_map(Library::loadable_names).find(is_loadable) {
        let (file, shards) = (folder.join(&name), shards_among(folder, &entries).filter(|_| depth < DEPTH));
        // Beside the shards, the Hugging Face Trainer saves the weights but not the moments.
        let has_moments = pointer.is_some() || has("optimizer_0");
        if let Some(shards) = shards.as_ref().filter(|_| request.optimizer && has_moments) {
            return open_at(shards, request, depth + 1);
        }
        let (mut checkpoint, folder) = open_file(&file, request, depth)?;
        checkpoint.warnings.extend(passed_over);
        if let Some(shards) = shards {
            let plain = Request {
                inputs: &Inputs::partial(),
                optimizer: false,
                state: false,
                select: None,
                stated: [None; 3],
                stated_axes: &Default::default(),
            };
            let theirs = open_at(&shards, plain, depth + 1).ok().map(|(theirs, _)| theirs);
            checkpoint.warnings.extend(rivals::compare(&checkpoint, theirs, [&file, &shards])?);
        }
        return Ok((checkpoint, folder));
    }
    if let Some(found) = open_step(folder, &entries, request)? {
        return Ok(found);
    }
    if let Some(pointer) = pointer.map(|name| folder.join(name)) {
        return open_folder(&follow(&pointer)?, request, depth + 1);
    }
    let names = weight_files(&entries);
    let (series, indexes): (_, Vec<&str>) =
        (Series::find(&names), names.iter().copied().filter(|name| names::is_index(name)).collect());
    let checkpoint = match (&indexes[..], &series[..], &names[..]) {
        ([index], ..) => folder::open_index(folder, index, request)?,
        ([], [series], _) if !series.before.contains("-stage-") => series.open(folder, request)?,
        ([], _, [_, ..]) if names.iter().all(|name| name.contains("model-0") || name.contains("model-stage-")) => {
            unindexed(folder, &names, request)?
        }
        ([], [], [name]) => folder::open_files(&[folder.join(name)], request)?,
        (_, _, [_, ..]) if names.iter().all(|name| Library::Peft.file_names().contains(name)) => {
            folder::open_files(&[folder.join(Library::Peft.file_names()[0])], request)?
        }
        (_, _, [_, ..]) => return Err(several(folder, if indexes.is_empty() { &names } else { &indexes })),
        _ => match only_gguf(folder, &entries)? {
            Some(file) => gguf::open(&file, request)?,
            None => return open_only_subfolder(folder, &entries, request, depth),
        },
    };
    Ok((checkpoint, folder.clone()))
}

/// The file that the folder's config names as its weights.
fn stated_weights(folder: &Location, request: Request) -> Result<Option<Location>> {
    let config = folder.join("config.json");
    let fields = match config::read(&config, request.inputs) {
        Ok(fields) => fields,
        // A later request may succeed, and other weights would then have been taken in silence.
        Err(error) if error.kind() == ErrorKind::Io && folder.as_path().is_none() => return Err(error),
        // A faulty file is reported where it is needed, and `--config` may replace it.
        Err(_) => return Ok(None),
    };
    fields[WEIGHTS_FIELD].as_str().map(|name| folder.join_untrusted(name, &config)).transpose()
}

/// The file of the one GGUF model in `folder`, unless a subfolder has weights that it may have been made from.
fn only_gguf(folder: &Location, entries: &[Listed]) -> Result<Option<Location>> {
    let files = entries.iter().filter(|entry| !entry.is_folder).map(|entry| entry.name.as_str());
    let mut models: Vec<&str> =
        files.filter(|name| name.ends_with(gguf::EXTENSION) && !name.starts_with('.')).collect();
    models.dedup_by_key(|name| names::whole_of(name));
    if models.is_empty() {
        return Ok(None);
    }
    for name in subfolders(entries) {
        if leads_to_weights(&folder.join(name), 1, &mut 64)? {
            return Ok(None);
        }
    }
    if let [only] = models[..] { Ok(Some(folder.join(only))) } else { Err(several(folder, &models)) }
}

/// No example is given, because whichever came first would be taken for advice.
fn several(folder: &Location, names: &[&str]) -> crate::Error {
    err!(Usage, "{folder} holds several checkpoints: {}", text::list(names, 8))
        .help(format!("give the one that you mean, as {}", folder.join("NAME")))
}

/// A trainer's own form of the model, where that lies beside a library's.
fn shards_among(folder: &Location, entries: &[Listed]) -> Option<Location> {
    let find = |test: &dyn Fn(&str) -> bool| Some(folder.join(&entries.iter().find(|entry| test(&entry.name))?.name));
    let is_shard = |name: &str| {
        is_stores_file(name) || name.starts_with("pytorch_model_fsdp") || name.starts_with("model_world_size_")
    };
    let steps: Vec<_> = entries.iter().filter(|entry| entry.is_folder && names::is_step(&entry.name)).collect();
    let pointed_to = find(&|name| POINTERS.contains(&name)).and_then(|pointer| follow(&pointer).ok());
    pointed_to.or_else(|| find(&is_shard)).or(if let [step] = steps[..] { Some(folder.join(&step.name)) } else { None })
}

fn follow(pointer: &Location) -> Result<Location> {
    if !pointer.is_file()? {
        return Ok(pointer.clone());
    }
    let text = pointer.read_text(4096)?;
    let iteration = text.trim().parse::<u64>().ok().filter(|_| pointer.name().ends_with(".txt"));
    // verl uses Megatron's pointer, with folders of its own.
    let names = iteration
        .map_or(vec![text.trim().into()], |step| vec![format!("iter_{step:07}"), format!("global_step_{step}")]);
    for name in &names {
        let folder = pointer.parent().join_untrusted(name, pointer)?;
        if !folder.list_if_present()?.is_empty() {
            return Ok(folder);
        }
    }
    Err(err!(Checkpoint, "{pointer} points to {}, which is missing or empty", names.join(" or "))
        .help("give the folder of a step that is there"))
}

/// Numbered shards without their index. They are whole only if their names say how many there are.
fn unindexed(folder: &Location, names: &[&str], request: Request) -> Result<Checkpoint> {
    let checkpoint = folder::open_files(&names.iter().map(|name| folder.join(name)).collect::<Vec<_>>(), request)?;
    if names.iter().all(|name| names::shard_of(name).is_some_and(|(_, count)| count == names.len())) {
        return Ok(checkpoint);
    }
    Err(err!(Checkpoint, "{folder} has {} but no index, so other shards may be missing", text::list(names, 3))
        .help("the save or the download did not finish; repeat it"))
}

fn subfolders(entries: &[Listed]) -> impl Iterator<Item = &str> {
    let folders = entries.iter().filter(|entry| entry.is_folder).map(|entry| entry.name.as_str());
    folders.filter(|name| !name.starts_with('.') && !name.contains("optim") && !names::is_clutter(name)).take(256)
}

/// Whether there are weights in or below `folder`. It looks into at most `budget` folders.
fn leads_to_weights(folder: &Location, depth: usize, budget: &mut usize) -> Result<bool> {
    if depth > DEPTH || *budget == 0 {
        return Ok(false);
    }
    *budget -= 1;
    let entries = folder.list()?;
    let is_marker =
        |name: &str| is_stores_file(name) || is_stores_folder(name) || POINTERS.contains(&name) || name == save::FOLDER;
    if !weight_files(&entries).is_empty() || entries.iter().any(|entry| is_marker(&entry.name)) {
        return Ok(true);
    }
    for name in subfolders(&entries) {
        if leads_to_weights(&folder.join(name), depth + 1, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn open_only_subfolder(
    folder: &Location,
    entries: &[Listed],
    request: Request,
    depth: usize,
) -> Result<(Checkpoint, Location)> {
    let mut candidates = Vec::new();
    for name in subfolders(entries) {
        if leads_to_weights(&folder.join(name), depth + 1, &mut 64)? {
            candidates.push(name);
        }
    }
    candidates.sort_by_key(|name| (name.len(), *name));
    // verl keeps the critic and the random state beside the model, and a copy in Hugging Face's form beside Megatron's shards.
    let preferred = match candidates[..] {
        ["actor", "critic"] => Some("actor"),
        ["extra", "model"] => Some("model"),
        ["dist_ckpt", "huggingface"] => Some("huggingface"),
        [only] => Some(only),
        _ => None,
    };
    match (preferred, &candidates[..]) {
        (Some(name), _) => open_folder(&folder.join(name), request, depth + 1),
        (None, [_, ..]) => Err(several(folder, &candidates)),
        (None, []) if folder.is_only_cached() => Err(err!(Io, "the local cache has no weights of {folder}")
            .help("fetch them with `hf download`, or run again when the hub can be used")
            .with(folder.warning())),
        (None, []) => Err(err!(Checkpoint, "there is no checkpoint in {folder}")
            .note(if entries.is_empty() {
                "it is empty".into()
            } else {
                format!("it has {}", text::list(entries.iter().map(|entry| &entry.name), 6))
            })
            .help("give a folder that a trainer saved, or one safetensors, torch.save or GGUF file")),
    }
}
