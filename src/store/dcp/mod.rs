//! PyTorch's distributed checkpoints: `.metadata` lists boxes of tensors, each a `torch.save` inside a `.distcp`.

mod chunks;
mod entries;
mod metadata;
mod optimizer;
mod trainers;
mod write;

pub use trainers::{OLMO_WEIGHTS, Olmo, Torchtitan};
pub use write::{Entry, write};

use super::optimizer::moment_name;
use super::{Checkpoint, Content, OutputFile, Request, Store, Tensors, Traits, state, unused};
use crate::error::Result;
use crate::format::torch::TorchFile;
use crate::io::{Inputs, Listed, Location};
use crate::mesh::{Grid, Slot};
use crate::{runtime, text};
use metadata::{Metadata, Range};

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

/// An object of up to this size is fetched in one read.
const SMALL_OBJECT_BYTES: u64 = 1 << 20;

pub struct Dcp<'i> {
    inputs: &'i Inputs,
    name: String,
    metadata: Metadata,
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
        let dcp = Self { inputs, name: location.to_string(), metadata: Metadata::read(folder, &location, inputs)? };
        // Chunks are opened as they are read. One tells now whether they are of a kind that can be.
        let mut tensors = dcp.metadata.tensors.iter();
        if let Some((key, (_, range))) = tensors.find_map(|(key, tensor)| Some((key, tensor.ranges.first()?))) {
            dcp.open_range(key, *range)?;
        }
        Ok(dcp)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.metadata.tensors.keys().map(String::as_str)
    }

    fn open_range(&self, key: &str, range: Range) -> Result<TorchFile<'i>> {
        let in_memory = range.length <= SMALL_OBJECT_BYTES;
        chunks::open_range(&self.metadata.files[range.file as usize], key, range, in_memory, self.inputs)
    }

    /// What is under `key`, if that is an object and no tensor.
    pub fn object(&self, key: &str) -> Result<Option<TorchFile<'i>>> {
        self.metadata.objects.get(key).map(|range| self.open_range(key, *range)).transpose()
    }

    /// The tensors under `keys`, each with the name that it is paired with.
    pub fn load(&self, keys: &[(&str, String)]) -> Result<Tensors> {
        let files = chunks::files_for(&self.metadata, keys.iter().map(|(key, _)| *key), self.inputs);
        let mut tensors = Tensors::default();
        for (key, name) in keys {
            let shard = chunks::shard(&self.metadata, key, files.clone(), self.inputs);
            tensors.join(Slot::from(name.as_str()), vec![(&self.name, shard)])?;
        }
        Ok(tensors)
    }

    /// A step count, whether it was saved as a tensor or as an object.
    fn counter(&self, key: &str) -> Result<Option<u64>> {
        if self.metadata.tensors.get(key).is_some_and(|tensor| tensor.shape.iter().all(|size| *size == 1)) {
            return Ok(runtime::read_numbers(&self.load(&[(key, key.into())])?.tensors[0])?
                .first()
                .map(|&count| count as u64));
        }
        Ok(self.object(key)?.and_then(|file| file.root().count()))
    }
}

fn open(folder: &Location, request: Request) -> Result<Checkpoint> {
    let dcp = Dcp::read(folder, request.inputs)?;
    // Without the planner's record, only the presence of an optimizer shows that the first key is a trainer's.
    let is_nested = dcp.keys().any(|key| moment_name(key).is_some());
    let guess = |key: &str| key.splitn(1 + usize::from(is_nested), '.').map(String::from).collect();
    let keys: Vec<&str> = dcp.keys().collect();
    let recorded = |key: &str| Some(dcp.metadata.paths.get(key)?.iter().map(|(word, _)| word.clone()).collect());
    let paths: Vec<Vec<String>> = keys.iter().map(|key| recorded(key).unwrap_or_else(|| guess(key))).collect();
    let selection = state::select(&paths.iter().map(Vec::as_slice).collect::<Vec<_>>(), request.select, |_| true)
        .map_err(|error| error.context(folder))?;
    let taken = selection.weights.iter().map(|(at, _)| keys[*at]).collect();
    let entries = dcp.further_entries(&taken, request.optimizer)?;
    let weights = dcp.load(&selection.weights.into_iter().map(|(at, name)| (keys[at], name)).collect::<Vec<_>>())?;

    let description = format!("a distributed checkpoint ({})", text::count(dcp.metadata.files.len(), "file"));
    let mut checkpoint = Checkpoint::new(&DcpStore, description, Grid::WHOLE, weights);
    checkpoint.warnings.extend(selection.warning);
    checkpoint.entries = entries;
    for key in dcp.metadata.objects.keys().filter(|key| !key.split('.').any(unused::is_clutter)) {
        checkpoint.unused.insert(key.clone());
    }
    checkpoint.step = dcp.counter("step")?.or(dcp.counter("global_step")?);
    let has_megatrons_names = dcp.keys().any(|key| key.contains("embedding.word_embeddings."));
    if has_megatrons_names && dcp.metadata.objects.contains_key("checkpoint_version") {
        let error = err!(Checkpoint: NoMap, "{folder} is in Megatron's fsdp_dtensor or torch_dcp format, which no built-in map reads");
        let help = "use a save in torch_dist, export this one with Megatron-Bridge, or write a map for `mapc apply`";
        checkpoint.without_map = Some(error.help(help));
    }
    checkpoint.optimizer = if request.optimizer { dcp.optimizer()? } else { None };
    Ok(checkpoint)
}
