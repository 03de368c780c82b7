//! Lays a conversion's results out as the files of a store.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde_json::Value;

use super::names::Library;
use super::training_state::TrainingState;
use super::{Optimizer, Store, sidecar};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::pickle::Py;
use crate::format::{self, Part, Stored, safetensors, torch};
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::plan::{Object, usual_dtype};
use crate::runtime::Source;
use crate::tensor::Tensor;

pub struct OutputFile {
    /// Relative to the output's folder.
    pub name: String,
    pub parts: Vec<Part>,
}

impl OutputFile {
    pub fn bytes(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), parts: vec![Part::Bytes(bytes.into().into())] }
    }

    pub fn json(name: impl Into<String>, value: &Value) -> Self {
        Self::bytes(name, format::config::to_bytes(value))
    }

    pub fn torch(name: impl Into<String>, object: &Py) -> Self {
        Self { name: name.into(), parts: torch::save(object) }
    }

    pub fn copy(name: &str, location: &Location, inputs: &Inputs) -> Result<Self> {
        let blob = inputs.open(location)?;
        let bytes = Tensor::dense(Source::Stored(blob.clone(), 0), DType::U8, &[blob.size()]);
        Ok(Self { name: name.into(), parts: vec![Part::Tensor(bytes, None)] })
    }

    pub fn size(&self) -> u64 {
        format::size_of(&self.parts)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Container {
    Safetensors,
    Torch,
}

impl Container {
    pub fn file(self, name: String, tensors: Vec<(String, Stored)>) -> Result<OutputFile> {
        Ok(match self {
            Self::Safetensors => OutputFile { name, parts: safetensors::write(tensors, &[])? },
            Self::Torch => {
                OutputFile::torch(name, &Py::dict(tensors.into_iter().map(|(key, tensor)| (key, Py::Tensor(tensor)))))
            }
        })
    }
}

/// All of a checkpoint's files. The one that makes it loadable is last.
pub fn files(store: &dyn Store, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
    let traits = store.traits();
    if !store.can_hold(content.mesh) {
        return Err(err!(Usage, "{} cannot hold {}", traits.description, content.mesh)
            .help("leave out those degrees, or --format"));
    }
    if traits.is_one_file {
        if content.optimizer.is_some() {
            return Err(
                err!(Usage, "{} has no place for an optimizer", traits.description).help("leave out --optimizer")
            );
        }
        return store.lay_out(content, largest);
    }
    let mut files = Vec::new();
    if content.config.is_object() {
        files.push(OutputFile::json(traits.config_file, &content.config));
    }
    if let Some(name) = traits.args_file
        && content.args.is_object()
    {
        let spell = if name.ends_with(".yaml") { format::config::to_yaml } else { format::config::to_bytes };
        files.push(OutputFile::bytes(name, spell(&content.args)));
    }
    let own = store.lay_out(content, largest)?;
    let step_folder =
        own.iter().find_map(|file| Some(file.name.split_once('/')?.0)).filter(|_| traits.has_step_folders);
    if let Some(optimizer) = &content.optimizer
        && !traits.is_nested
        && !traits.is_for_resuming
    {
        files.extend(sidecar::write_optimizer(optimizer, content.mesh, step_folder)?);
    }
    files.extend(content.state.as_ref().map(|state| sidecar::write_state(state, step_folder)).transpose()?);
    files.extend(own);
    Ok(files)
}

/// Cuts a list of tensors into runs of at most `largest` bytes. A larger tensor has a run of its own.
pub fn in_shards(tensors: Vec<(String, Stored)>, largest: u64) -> Vec<Vec<(String, Stored)>> {
    let (mut shards, mut size) = (vec![Vec::new()], 0u64);
    for (name, tensor) in tensors {
        if size > 0 && size + tensor.bytes() > largest {
            shards.push(Vec::new());
            size = 0;
        }
        size += tensor.bytes();
        let last = shards.len() - 1;
        shards[last].push((name, tensor));
    }
    shards
}

/// All that a checkpoint is to hold.
#[derive(Default)]
pub struct Content<'a> {
    pub mesh: Grid,
    tensors: RefCell<BTreeMap<Rank, Vec<(String, Stored)>>>,
    objects: BTreeMap<Rank, Vec<&'a (Slot, Object)>>,
    /// That of most of the weights.
    pub dtype: Option<DType>,
    pub config: Value,
    pub args: Value,
    pub step: Option<u64>,
    pub optimizer: Option<Optimizer>,
    pub state: Option<TrainingState>,
    /// What a distributed checkpoint has passed on besides its weights and its optimizer.
    pub entries: Vec<super::dcp::Entry>,
    /// The values of the store's own settings.
    pub settings: serde_json::Map<String, Value>,
    pub library: Library,
    /// For a store that has it inside.
    pub tokenizer: Option<std::sync::Arc<format::gguf::Keys>>,
}

impl<'a> Content<'a> {
    pub fn new(mesh: Grid, tensors: Vec<(Slot, Stored)>, objects: &'a [(Slot, Object)]) -> Self {
        let mut content =
            Self { mesh, dtype: usual_dtype(tensors.iter().map(|(_, tensor)| tensor)), ..Self::default() };
        for (slot, tensor) in tensors {
            content.tensors.get_mut().entry(slot.rank).or_default().push((slot.name, tensor));
        }
        for object in objects {
            content.objects.entry(object.0.rank).or_default().push(object);
        }
        content
    }

    /// For a store that a run resumes from: the optimizer, and the steps that it has taken.
    pub fn resumed(&self, store: &dyn Store) -> Result<(&Optimizer, u64)> {
        let description = store.traits().description;
        let Some(optimizer) = &self.optimizer else {
            return Err(
                err!(Usage, "{description} is for resuming a run").help("add --optimizer, or choose another --format")
            );
        };
        match optimizer.step.filter(|step| *step > 0 && !optimizer.moments.tensors.is_empty()) {
            Some(step) => Ok((optimizer, step)),
            None => Err(err!(Checkpoint, "{description} needs Adam's step, and the input records none")
                .help("convert the weights alone, without --optimizer and this --format")),
        }
    }

    pub fn tensors_of(&self, rank: Rank) -> Vec<(String, Stored)> {
        self.tensors.borrow().get(&rank).cloned().unwrap_or_default()
    }

    pub fn objects_of(&self, rank: Rank, kind: Object) -> impl Iterator<Item = &str> {
        self.objects
            .get(&rank)
            .into_iter()
            .flatten()
            .filter(move |(_, object)| *object == kind)
            .map(|(slot, _)| slot.name.as_str())
    }

    /// It takes the rank's tensors out, so that a large model's are never held twice.
    pub fn take_state_dict(&self, rank: Rank) -> Vec<(String, Py)> {
        let tensors = self
            .tensors
            .borrow_mut()
            .remove(&rank)
            .unwrap_or_default()
            .into_iter()
            .map(|(name, tensor)| (name, Py::Tensor(tensor)));
        tensors.chain(self.objects_of(rank, Object::None).map(|name| (name.into(), Py::None))).collect()
    }
}
