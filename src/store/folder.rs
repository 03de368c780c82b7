//! Hugging Face folders: one file of weights, or several with an index.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::names::{self, Library};
use super::one_file::LITGPT;
use super::state::{self, StateFile};
use super::write::{Container, OutputFile, in_shards};
use super::{Checkpoint, Content, Request, Store, Traits, meta};
use crate::error::Result;
use crate::format::{Stored, config};
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Rank};
use crate::text;

pub struct Folder(pub Container);

impl Store for Folder {
    fn traits(&self) -> Traits {
        let description = match self.0 {
            Container::Safetensors => "safetensors",
            Container::Torch => "torch files",
        };
        Traits { is_plain: true, ..Traits::new("hf", description) }
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        write(content.tensors_of(Rank::default()), self.0, content.library, largest)
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        let [name] = path else { return None };
        let whole = names::whole_of(name);
        if !Library::ALL.iter().any(|library| library.file_names().contains(&whole.as_str())) {
            return None;
        }
        Some(if whole == *name { whole } else { format!("{whole}.index.json") })
    }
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
        let mut index = config::read(&location, inputs)?;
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
            let help = if folder.is_only_cached() {
                "only the local cache is used; fill it with `hf download`"
            } else {
                "the download or the save is incomplete; fetch what is missing"
            };
            return Err(
                err!(Checkpoint, "{location} lists {}, which the folder lacks", text::list(missing, 6)).help(help)
            );
        }
        let keys =
            index["weight_map"].as_object_mut().map(std::mem::take).into_iter().flatten().map(|(key, _)| key).collect();
        Ok(Self { files, metadata: index["metadata"].take(), keys, location })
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
    let states = StateFile::read_all(files, request, true)?;
    let store = &Folder(Container::Safetensors);
    let mut checkpoint = state::combine(store, description, Grid::WHOLE, states, |_| Rank::default())?;
    checkpoint.library = Library::of_file(&files[0].name()).unwrap_or_default();
    (checkpoint.args, checkpoint.args_are_borrowed) = match LITGPT.args_beside(&files[0])? {
        Some(args) => (args, true),
        None => (meta::params_beside(&files[0], request)?, false),
    };
    Ok(checkpoint)
}

/// Shards split between tensors. The file that makes the folder loadable is last.
fn write(
    tensors: Vec<(String, Stored)>,
    container: Container,
    library: Library,
    largest: u64,
) -> Result<Vec<OutputFile>> {
    let whole = library.file_names()[usize::from(container == Container::Torch)];
    let (stem, extension) = whole.split_once('.').unwrap_or_default();
    let largest = if library.loads_shards() { largest } else { u64::MAX };
    let total: u64 = tensors.iter().map(|(_, tensor)| tensor.bytes()).sum();
    let shards = in_shards(tensors, largest);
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
