//! Tells what kind of checkpoint a path is, from the names of the files around it.

use super::ranks::Series;
use super::{ARGS_FILE, Checkpoint, Request, dcp, deepspeed, folder, megatron, save};
use crate::error::Result;
use crate::format::config;
use crate::io::{Listed, Location};
use crate::text;

/// In the order in which transformers prefers them.
pub const HUGGING_FACE: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
/// In a config, it names the file that transformers loads before any of those.
pub const WEIGHTS_FIELD: &str = "transformers_weights";
pub const POINTERS: [&str; 3] = ["latest", "latest_checkpointed_iteration.txt", "latest_universal"];

/// Whether it is a file of weights, or their index, under the name that transformers gives it.
pub fn is_hugging_face_weights(name: &str) -> bool {
    HUGGING_FACE.contains(&folder::shard_of(name).map_or(name.into(), |(whole, _)| whole).as_str())
}

/// The checkpoint, and the folder that its files are in.
pub fn open(location: &Location, request: Request) -> Result<(Checkpoint, Location)> {
    let (mut checkpoint, folder) =
        if location.is_file()? { open_file(location, request)? } else { open_folder(location, request, 0)? };
    let params = folder.join("params.json");
    if (checkpoint.store == "meta" || checkpoint.description.starts_with("consolidated.")) && params.is_file()? {
        checkpoint.args = config::read(&params, request.inputs)?;
    }
    if checkpoint.args.is_null() && folder.join(ARGS_FILE).is_file()? {
        checkpoint.args = config::read(&folder.join(ARGS_FILE), request.inputs)?;
    }
    Ok((checkpoint, folder))
}

/// Files that may hold weights, as opposed to a trainer's other state.
fn weight_files(entries: &[Listed]) -> Vec<&str> {
    let is_clutter = |name: &str| {
        name.starts_with('.')
            || ["optim", "rng_state", "random_states", "scheduler", "training_args", "scaler", "extra_state"]
                .iter()
                .any(|word| name.contains(word))
    };
    let names = entries.iter().filter(|entry| !entry.is_folder).map(|entry| entry.name.as_str());
    names
        .filter(|name| !is_clutter(name) && (folder::has_weights_extension(name) || name.ends_with(".index.json")))
        .collect()
}

/// A file that is one of a set stands for the set.
fn open_file(location: &Location, request: Request) -> Result<(Checkpoint, Location)> {
    let (folder, name) = (location.parent(), location.name());
    if deepspeed::is_member(&name) || dcp::is_member(&name) {
        return open_step(&folder, &folder.list()?, request)?
            .ok_or_else(|| err!(Checkpoint, "{location} is only one file of a checkpoint"));
    }
    if megatron::is_rank_folder(&folder.name()) {
        return open_folder(&folder.parent(), request, 0);
    }
    let entries = folder.list().unwrap_or_default();
    let names = weight_files(&entries);
    let indexes = |index: &&&str| {
        index.strip_suffix(".index.json").and_then(|file| file.rsplit_once('.')).is_some_and(|(stem, extension)| {
            name.starts_with(&format!("{stem}-"))
                && name.ends_with(extension)
                && name.contains(|c: char| c.is_ascii_digit())
        })
    };
    let set = folder::shard_of(&name);
    let shards: Vec<&str> =
        names.iter().copied().filter(|other| set.is_some() && folder::shard_of(other) == set).collect();
    let checkpoint =
        match (names.iter().find(indexes), Series::find(&names).iter().find(|series| series.contains(&name))) {
            _ if name.ends_with(".index.json") => folder::open_index(&folder, &name, request)?,
            (Some(index), _) => folder::open_index(&folder, index, request)?,
            (None, Some(series)) => series.open(&folder, request)?,
            (None, None) if !shards.is_empty() => unindexed(&folder, &shards, request)?,
            (None, None) => folder::open_files(std::slice::from_ref(location), request)?,
        };
    Ok((checkpoint, folder))
}

/// The stores whose files have unmistakable names.
fn open_step(folder: &Location, entries: &[Listed], request: Request) -> Result<Option<(Checkpoint, Location)>> {
    let has = |test: &dyn Fn(&str) -> bool| entries.iter().any(|entry| test(&entry.name));
    let checkpoint = if has(&|name| name == "common.pt" || name == "metadata.json") && has(&dcp::is_member) {
        megatron::open_distributed(folder, request)?
    } else if has(&dcp::is_member) {
        dcp::open(folder, request)?
    } else if has(&deepspeed::is_member) {
        deepspeed::open(folder, entries, request)?
    } else if entries.iter().any(|entry| entry.is_folder && megatron::is_rank_folder(&entry.name)) {
        megatron::open_ranks(folder, entries, request)?
    } else {
        return Ok(None);
    };
    if let Some(key) = request.select.filter(|_| checkpoint.store != "dcp") {
        return Err(err!(Usage, "--select {key} does not apply to {}", checkpoint.description)
            .help("leave it out: mapc reads only the model's own weights from this store"));
    }
    Ok(Some((checkpoint, folder.clone())))
}

fn open_folder(folder: &Location, request: Request, depth: usize) -> Result<(Checkpoint, Location)> {
    let entries = folder.list()?;
    let has = |name: &str| entries.iter().any(|entry| entry.name == name);
    if let Some(checkpoint) = save::open_if_present(folder, &entries, request)? {
        return Ok((checkpoint, folder.clone()));
    }
    let config = folder.join("config.json");
    if let Some(Ok(fields)) = has("config.json").then(|| config::read(&config, request.inputs))
        && let Some(name) = fields[WEIGHTS_FIELD].as_str()
    {
        return open_file(&folder.join_untrusted(name, &config)?, request);
    }
    let pointer = POINTERS.into_iter().find(|name| has(name) && depth < 3);
    // Beside DeepSpeed's partitions, the Hugging Face Trainer saves the weights but not the moments.
    if let Some(name) = HUGGING_FACE.into_iter().find(|name| has(name) && !(request.optimizer && pointer.is_some())) {
        return open_file(&folder.join(name), request);
    }
    if let Some(found) = open_step(folder, &entries, request)? {
        return Ok(found);
    }
    if let Some(pointer) = pointer.map(|name| folder.join(name)) {
        return open_folder(&follow(&pointer)?, request, depth + 1);
    }
    let names = weight_files(&entries);
    let (series, indexes): (_, Vec<&str>) =
        (Series::find(&names), names.iter().copied().filter(|name| name.ends_with(".index.json")).collect());
    let checkpoint = match (&indexes[..], &series[..], &names[..]) {
        ([index], ..) => folder::open_index(folder, index, request)?,
        ([], [series], _) if !series.before.contains("-stage-") => series.open(folder, request)?,
        ([], _, [_, ..]) if names.iter().all(|name| name.contains("model-0") || name.contains("model-stage-")) => {
            unindexed(folder, &names, request)?
        }
        ([], [], [name]) => folder::open_files(&[folder.join(name)], request)?,
        (_, _, [first, ..]) => {
            return Err(err!(Usage, "{folder} holds several checkpoints: {}", text::list(&names, 6))
                .help(format!("name one of them, as in {}", folder.join(first))));
        }
        _ => return open_only_subfolder(folder, &entries, request, depth),
    };
    Ok((checkpoint, folder.clone()))
}

fn follow(pointer: &Location) -> Result<Location> {
    if !pointer.is_file()? {
        return Ok(pointer.clone());
    }
    let text = pointer.read_text(4096)?;
    let iteration = text.trim().parse::<u64>().ok().filter(|_| pointer.name().ends_with(".txt"));
    let name = iteration.map_or(text.trim().into(), |iteration| format!("iter_{iteration:07}"));
    let folder = pointer.parent().join_untrusted(&name, pointer)?;
    if folder.list_if_present()?.is_empty() {
        return Err(err!(Checkpoint, "{pointer} points to {name}, which is missing or empty")
            .help("give the folder of a step that is there"));
    }
    Ok(folder)
}

/// Numbered shards without their index. They are whole only if their names say how many there are.
fn unindexed(folder: &Location, names: &[&str], request: Request) -> Result<Checkpoint> {
    let checkpoint = folder::open_files(&names.iter().map(|name| folder.join(name)).collect::<Vec<_>>(), request)?;
    if names.iter().all(|name| folder::shard_of(name).is_some_and(|(_, count)| count == names.len())) {
        return Ok(checkpoint);
    }
    Err(err!(Checkpoint, "{folder} has {} but no index, so other shards may be missing", text::list(names, 3))
        .help("the save or the download did not finish; repeat it"))
}

fn open_only_subfolder(
    folder: &Location,
    entries: &[Listed],
    request: Request,
    depth: usize,
) -> Result<(Checkpoint, Location)> {
    let mut candidates = Vec::new();
    for entry in entries
        .iter()
        .filter(|entry| entry.is_folder && !entry.name.starts_with('.') && !entry.name.contains("optim") && depth < 2)
        .take(256)
    {
        let inside = folder.join(&entry.name).list().unwrap_or_default();
        let is_marker = |name: &str| {
            dcp::is_member(name) || megatron::is_rank_folder(name) || POINTERS.contains(&name) || name == save::FOLDER
        };
        if !weight_files(&inside).is_empty()
            || inside.iter().any(|entry| is_marker(&entry.name))
            || entry.name == "snapshots"
        {
            candidates.push(entry.name.as_str());
        }
    }
    candidates.sort_by_key(|name| (name.len(), *name));
    match candidates[..] {
        [only] => open_folder(&folder.join(only), request, depth + 1),
        [.., last] => Err(err!(Usage, "{folder} holds several checkpoints: {}", text::list(&candidates, 8))
            .help(format!("name one of them, as in {}", folder.join(last)))),
        [] => Err(err!(Checkpoint, "there is no checkpoint in {folder}")
            .note(if entries.is_empty() {
                "it is empty".into()
            } else {
                format!("it has {}", text::list(entries.iter().map(|entry| &entry.name), 6))
            })
            .help("give a folder that a trainer saved, or one safetensors or torch.save file")),
    }
}
