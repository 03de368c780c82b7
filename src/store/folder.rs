//! Hugging Face folders: one file of weights, or several with an index.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::state::{self, StateFile};
use super::write::{Container, OutputFile};
use super::{Checkpoint, Request};
use crate::error::Result;
use crate::format::{Stored, config};
use crate::io::{Inputs, Location};
use crate::mesh::{Mesh, Rank};
use crate::text;

pub fn has_weights_extension(name: &str) -> bool {
    [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar"].iter().any(|extension| name.ends_with(extension))
}

/// From `model-00001-of-00003.bin`: the whole's name, `model.bin`, and the number of shards.
pub fn shard_of(name: &str) -> Option<(String, usize)> {
    let (start, end) = name.rsplit_once("-of-")?;
    let (stem, (count, extension)) = (start.trim_end_matches(|c: char| c.is_ascii_digit()), end.split_once('.')?);
    let whole = format!("{}.{extension}", stem.strip_suffix('-').unwrap_or(stem));
    Some((whole, count.parse().ok().filter(|_| stem != start)?))
}

pub struct Index {
    pub location: Location,
    pub files: Vec<Location>,
    pub metadata: Value,
    keys: Vec<String>,
}

impl Index {
    pub fn read(folder: &Location, name: &str, inputs: &Inputs) -> Result<Self> {
        let location = folder.join(name);
        let index = config::read(&location, inputs)?;
        let map = index["weight_map"].as_object().filter(|map| !map.is_empty() && map.values().all(Value::is_string));
        let map = map.ok_or_else(|| {
            err!(Checkpoint, "{location} has no weight_map from names to files").help("copy or download it again")
        })?;
        let mut names: IndexSet<&str> = map.values().filter_map(Value::as_str).collect();
        names.sort_unstable();
        let files = names.iter().map(|name| folder.join_untrusted(name, &location)).collect::<Result<Vec<_>>>()?;
        let present = crate::threads::map(&files, Location::is_file)?;
        let missing: Vec<&str> =
            names.iter().zip(present).filter(|(_, present)| !present).map(|(name, _)| *name).collect();
        if !missing.is_empty() {
            return Err(err!(Checkpoint, "{location} lists {}, which the folder lacks", text::list(missing, 6))
                .help("the download or the save is incomplete; fetch what is missing"));
        }
        Ok(Self { files, metadata: index["metadata"].clone(), keys: map.keys().cloned().collect(), location })
    }
}

pub fn open_index(folder: &Location, name: &str, request: Request) -> Result<Checkpoint> {
    let index = Index::read(folder, name, request.inputs)?;
    let mut checkpoint = open_files(&index.files, Request { select: None, ..request })?;
    let present: IndexSet<&str> = checkpoint.weights.names().collect();
    let absent: Vec<&str> = index.keys.iter().map(String::as_str).filter(|key| !present.contains(key)).collect();
    if !absent.is_empty() {
        return Err(err!(Checkpoint, "{} lists {}, which no file has", index.location, text::list_folded(absent, 4))
            .help("the index and the files may be from different saves"));
    }
    if let Some(prefix) = request.select.filter(|prefix| *prefix != ".").map(|prefix| format!("{prefix}.")) {
        checkpoint.weights.tensors.retain(|slot, _| slot.name.starts_with(&prefix));
        checkpoint.weights.faults.retain(|(slot, _)| slot.name.starts_with(&prefix));
        checkpoint.rename(&|name| name.strip_prefix(&prefix).unwrap_or(name).into())?;
    }
    Ok(checkpoint)
}

/// Files that each hold some of the tensors, whole.
pub fn open_files(files: &[Location], request: Request) -> Result<Checkpoint> {
    let description = if let [file] = files {
        file.name()
    } else {
        format!("{} and {} more", files[0].name(), text::count(files.len() - 1, "file"))
    };
    state::combine("hf", description, Mesh::WHOLE, StateFile::read_all(files, request, true)?, |_| Rank::default())
}

/// Shards split between tensors. The file that makes the folder loadable is last.
pub fn write(tensors: Vec<(String, Stored)>, container: Container, largest: u64) -> Result<Vec<OutputFile>> {
    let (stem, extension) =
        if container == Container::Torch { ("pytorch_model", "bin") } else { ("model", "safetensors") };
    let (mut shards, mut size, mut total) = (vec![Vec::new()], 0u64, 0);
    for (name, tensor) in tensors {
        if size > 0 && size + tensor.bytes() > largest {
            shards.push(Vec::new());
            size = 0;
        }
        (size, total) = (size + tensor.bytes(), total + tensor.bytes());
        let last = shards.len() - 1;
        shards[last].push((name, tensor));
    }
    let (count, mut files, mut map) = (shards.len(), Vec::new(), serde_json::Map::new());
    for (index, shard) in shards.into_iter().enumerate() {
        let name = if count == 1 {
            format!("{stem}.{extension}")
        } else {
            format!("{stem}-{:05}-of-{count:05}.{extension}", index + 1)
        };
        map.extend(shard.iter().map(|(key, _)| (key.clone(), name.as_str().into())));
        files.push(container.file(name, shard)?);
    }
    if count > 1 {
        files.push(OutputFile::json(
            format!("{stem}.{extension}.index.json"),
            &json!({"metadata": {"total_size": total}, "weight_map": map}),
        ));
    }
    Ok(files)
}
