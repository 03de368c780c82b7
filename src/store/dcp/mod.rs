//! PyTorch's distributed checkpoints: `.metadata` lists boxes of tensors, each a `torch.save` inside a `.distcp`.

mod entries;
mod optimizer;
mod trainers;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;

pub use trainers::{OLMO_WEIGHTS, Olmo, Torchtitan};
pub use write::{Entry, write};

use super::optimizer::moment_name;
use super::{Checkpoint, Content, OutputFile, Request, Store, Tensors, Traits, state, unused};
use crate::error::Result;
use crate::format::pickle::{Pickle, Ref};
use crate::format::torch::{self, TorchFile};
use crate::format::{Shard, Stored, safetensors};
use crate::io::{Blob, Inputs, Listed, Location, Slice};
use crate::mesh::{Grid, Slot};
use crate::{limits, runtime, text, threads};

pub struct DcpStore;

impl Store for DcpStore {
    fn traits(&self) -> Traits {
        Traits { is_nested: true, ..Traits::new("dcp", "a distributed checkpoint") }
    }

    fn has_file(&self, name: &str) -> bool {
        is_member(name)
    }

    fn open(&self, folder: &Location, entries: &[Listed], request: Request) -> Result<Option<Checkpoint>> {
        if !entries.iter().any(|entry| is_member(&entry.name)) {
            return Ok(None);
        }
        open(folder, request).map(Some)
    }

    fn lay_out(&self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let nesting = write::Nesting { folder: "", model: Some("model"), optimizer: "optimizer", is_flattened: false };
        Ok(write::write_model(content, nesting, largest))
    }

    fn checkpoint_of(&self, path: &[&str]) -> Option<String> {
        match path {
            [name] if has_written_name(name) => Some(".metadata".into()),
            _ => None,
        }
    }
}

/// Whether torch's own writer names a file so.
pub fn has_written_name(name: &str) -> bool {
    name == ".metadata" || name.starts_with("__") && name.ends_with(".distcp")
}

pub fn is_member(name: &str) -> bool {
    name == ".metadata" || name.ends_with(".distcp") && !name.starts_with("._")
}

/// The bytes of one chunk or object.
struct Range {
    file: Arc<dyn Blob>,
    offset: u64,
    length: u64,
}

struct Described {
    dtype: crate::DType,
    shape: Vec<u64>,
    /// The start and size of each.
    chunks: Vec<(Vec<u64>, Vec<u64>)>,
}

pub struct Dcp<'i> {
    inputs: &'i Inputs,
    name: String,
    tensors: IndexMap<String, Described>,
    /// By key and start. An object has no start.
    ranges: IndexMap<(String, Option<Vec<u64>>), Range>,
    /// The nested keys that each key was joined from.
    paths: HashMap<String, Vec<String>>,
    /// For the few keys that lead through a list, which of those are positions in one.
    positions: HashMap<String, Vec<bool>>,
    pub files: usize,
}

impl<'i> Dcp<'i> {
    pub fn read(folder: &Location, inputs: &'i Inputs) -> Result<Self> {
        let location = folder.join(".metadata");
        if !location.is_file()? {
            if folder.join("__0.metadata").is_file()? {
                return Err(err!(Checkpoint, "{folder} has metadata for each rank, which mapc does not read")
                    .help("save without use_collectives=False"));
            }
            return Err(err!(Checkpoint, "{folder} has .distcp files but no .metadata, which says what is in them")
                .help("it is a hidden file, which `cp *` leaves behind, and the last that a save writes; copy it too, or use another save"));
        }
        let damaged = |cause: &dyn std::fmt::Display| {
            err!(Checkpoint: Damaged, "{location} is damaged: {cause}").help("copy it again, or use another save")
        };
        let bytes = inputs.open(&location)?.read_all(limits::PICKLE_BYTES)?;
        if bytes.first() != Some(&0x80) {
            return Err(crate::format::not_a_checkpoint(&location.to_string(), &bytes[..bytes.len().min(64)]));
        }
        let pickle = Pickle::parse(&mut &bytes[..]).map_err(|stop| damaged(&stop))?;
        let (tensors, ranges, paths, positions) = Default::default();
        let mut dcp = Self { inputs, name: location.to_string(), tensors, ranges, paths, positions, files: 0 };
        let mut budget = 16 * limits::TENSORS;
        let mut spend = |items: usize| {
            budget = budget.checked_sub(items + 1).ok_or_else(|| damaged(&"it lists too many chunks"))?;
            Ok::<_, crate::Error>(())
        };
        let name = |key: Ref| {
            key.text()
                .filter(|key| key.len() <= limits::NAME_BYTES)
                .map(String::from)
                .ok_or_else(|| damaged(&"a key is not a name"))
        };

        for (key, item) in pickle
            .root()
            .get("state_dict_metadata")
            .pairs()
            .filter(|(_, item)| item.class_name() == "TensorStorageMetadata")
        {
            spend(item.get("chunks").items().len())?;
            let key = name(key)?;
            dcp.tensors.insert(
                key.clone(),
                describe(item).ok_or_else(|| damaged(&format!("{key} has no readable dtype, shape or chunks")))?,
            );
        }
        let mut files = HashMap::<&str, Arc<dyn Blob>>::new();
        for (index, place) in pickle.root().get("storage_data").pairs() {
            spend(1)?;
            let (Some(path), Some(offset), Some(length)) =
                (place.get("relative_path").text(), place.get("offset").count(), place.get("length").count())
            else {
                return Err(damaged(&"a chunk has no file or position"));
            };
            if place.get("transform_descriptors").items().len() > 0 {
                return Err(err!(Checkpoint, "the chunks in {folder} are compressed or encrypted")
                    .help("save without stream transforms"));
            }
            if !files.contains_key(path) {
                let file = folder.join_untrusted(path, &location)?;
                super::missing_files(folder, (!file.is_file()?).then(|| path.into()))?;
                files.insert(path, inputs.open(&file)?);
            }
            crate::io::check_range(&*files[path], offset, length)?;
            dcp.ranges.insert(
                (name(index.get("fqn"))?, index.get("offset").counts()),
                Range { file: files[path].clone(), offset, length },
            );
        }
        for (key, path) in
            pickle.root().get("planner_data").pairs().filter(|(_, path)| path.items().len() <= limits::NESTING)
        {
            let (key, words): (_, Vec<String>) = (name(key)?, path.items().filter_map(Ref::key).collect());
            if words.join(".") != key {
                continue;
            }
            if path.items().any(|word| word.text().is_none()) {
                dcp.positions.insert(key.clone(), path.items().map(|word| word.text().is_none()).collect());
            }
            dcp.paths.insert(key, words);
        }
        dcp.files = files.len();
        Ok(dcp)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    fn open_range(&self, key: &str, range: &Range) -> Result<TorchFile<'i>> {
        let name = format!("{} at {} ({key})", range.file.name(), range.offset);
        let chunk: Arc<dyn Blob> = Arc::new(Slice::new(name, range.file.clone(), range.offset, range.length)?);
        TorchFile::open(chunk, self.inputs).map_err(|error| {
            let is_safetensors = range.file.read_range(0, 16).is_ok_and(|start| safetensors::has_magic(&start));
            let other = || err!(Checkpoint, "{} has its chunks in safetensors", range.file.name());
            if is_safetensors { other().help("save with the default serialization_format") } else { error }
        })
    }

    /// What is under `key`, if that is an object and no tensor.
    pub fn object(&self, key: &str) -> Result<Option<TorchFile<'i>>> {
        self.ranges.get(&(key.into(), None)).map(|range| self.open_range(key, range)).transpose()
    }

    /// The tensors under `keys`, each with the name that it is paired with.
    pub fn load(&self, keys: &[(&str, String)]) -> Result<Tensors> {
        let shards = threads::map(keys, |(key, _)| {
            let Described { dtype, shape, chunks } = &self.tensors[*key];
            // A chunk that is listed but not stored shows as a gap.
            let stored = chunks.iter().filter(|(_, size)| !size.contains(&0));
            let stored = stored.filter_map(|(start, size)| {
                Some((start, size, self.ranges.get(&(key.to_string(), Some(start.clone())))?))
            });
            let boxes = stored.map(|(start, size, range)| {
                let file = self.open_range(key, range)?;
                let chunk: Stored = file.tensor(file.root(), "the chunk")?;
                if chunk.view.elements() != size.iter().product::<u64>() {
                    return Err(file.damaged(format!("it holds {:?}, where the metadata has {size:?}", chunk.shape())));
                }
                Ok((start.clone(), chunk.reshape(size)?))
            });
            Ok(Shard { dtype: *dtype, shape: shape.clone(), boxes: boxes.collect::<Result<_>>()?, position: None })
        })?;
        let mut tensors = Tensors::default();
        keys.iter()
            .zip(shards)
            .try_for_each(|((_, name), shard)| tensors.join(Slot::from(name.as_str()), vec![(&self.name, shard)]))?;
        Ok(tensors)
    }

    /// A step count, whether it was saved as a tensor or as an object.
    fn counter(&self, key: &str) -> Result<Option<u64>> {
        if self.tensors.get(key).is_some_and(|tensor| tensor.shape.iter().all(|size| *size == 1)) {
            return Ok(runtime::read_numbers(&self.load(&[(key, key.into())])?.tensors[0])?
                .first()
                .map(|&count| count as u64));
        }
        Ok(self.object(key)?.and_then(|file| file.root().count()))
    }
}

fn describe(item: Ref) -> Option<Described> {
    let properties = item.get("properties");
    let dtype = torch::dtype(properties.state().at(0)).or_else(|| torch::dtype(properties.get("dtype")))?;
    let sizes = |value: Ref| value.counts().filter(|sizes| limits::elements(sizes).is_ok());
    let chunks =
        item.get("chunks").items().map(|chunk| Some((chunk.get("offsets").counts()?, sizes(chunk.get("sizes"))?)));
    Some(Described { dtype, shape: sizes(item.get("size"))?, chunks: chunks.collect::<Option<_>>()? })
}

fn open(folder: &Location, request: Request) -> Result<Checkpoint> {
    let dcp = Dcp::read(folder, request.inputs)?;
    // Without the planner's record, only the presence of an optimizer shows that the first key is a trainer's.
    let is_nested = dcp.keys().any(|key| moment_name(key).is_some());
    let guess = |key: &str| key.splitn(1 + usize::from(is_nested), '.').map(String::from).collect();
    let keys: Vec<&str> = dcp.keys().collect();
    let paths: Vec<Vec<String>> =
        keys.iter().map(|key| dcp.paths.get(*key).cloned().unwrap_or_else(|| guess(key))).collect();
    let selection = state::select(&paths.iter().map(Vec::as_slice).collect::<Vec<_>>(), request.select, |_| true)
        .map_err(|error| error.context(folder))?;
    let taken = selection.weights.iter().map(|(at, _)| keys[*at]).collect();
    let entries = dcp.further_entries(&taken, request.optimizer)?;
    let weights = dcp.load(&selection.weights.into_iter().map(|(at, name)| (keys[at], name)).collect::<Vec<_>>())?;

    let description = format!("a distributed checkpoint ({})", text::count(dcp.files, "file"));
    let mut checkpoint = Checkpoint::new(&DcpStore, description, Grid::WHOLE, weights);
    checkpoint.warnings.extend(selection.warning);
    checkpoint.entries = entries;
    for (key, _) in dcp.ranges.keys().filter(|(key, start)| start.is_none() && !key.split('.').any(unused::is_clutter))
    {
        checkpoint.unused.insert(key.clone());
    }
    checkpoint.step = dcp.counter("step")?.or(dcp.counter("global_step")?);
    let has_megatrons_names = dcp.keys().any(|key| key.contains("embedding.word_embeddings."));
    if has_megatrons_names && dcp.ranges.contains_key(&("checkpoint_version".into(), None)) {
        let error = err!(Checkpoint: NoMap, "{folder} is in Megatron's fsdp_dtensor or torch_dcp format, which no built-in map reads");
        let help = "use a save in torch_dist, export this one with Megatron-Bridge, or write a map for `mapc apply`";
        checkpoint.without_map = Some(error.help(help));
    }
    checkpoint.optimizer = if request.optimizer { dcp.optimizer()? } else { None };
    Ok(checkpoint)
}
