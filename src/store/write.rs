//! Lays a conversion's results out as the files of a store.

use std::collections::BTreeMap;

use serde_json::Value;

use super::names::{ARGS_FILE, Library};
use super::{Optimizer, dcp, deepspeed, folder, megatron, ranks};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::pickle::Py;
use crate::format::{self, Part, Stored, safetensors, torch};
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Rank, Slot};
use crate::plan::{Object, usual_dtype};
use crate::runtime::Source;
use crate::tensor::Tensor;
use crate::text;

pub struct OutputFile {
    /// Relative to the output's folder.
    pub name: String,
    pub parts: Vec<Part>,
}

impl OutputFile {
    pub fn bytes(name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { name: name.into(), parts: vec![Part::Bytes(bytes.into())] }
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

/// A store that mapc writes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Folder(Container),
    Ranks(Container),
    Dcp,
    DeepSpeed,
    Megatron,
    TorchDist,
    Meta,
}

impl Kind {
    const NAMES: [&str; 9] =
        ["safetensors", "torch", "dcp", "hf", "ranks", "deepspeed", "megatron", "torch_dist", "meta"];

    /// From the store that the map names, and the one that `--format` asks for instead.
    pub fn choose(usual: Option<&str>, format: Option<&str>, mesh: Grid) -> Result<Self> {
        let plain = |container| if mesh == Grid::WHOLE { Self::Folder(container) } else { Self::Ranks(container) };
        Ok(match (usual, format.or(usual).unwrap_or("safetensors")) {
            (_, "megatron") | (Some("megatron"), "torch") => Self::Megatron,
            (_, "torch_dist") | (Some("torch_dist"), "dcp") => Self::TorchDist,
            (_, "safetensors" | "hf") => plain(Container::Safetensors),
            (_, "ranks") | (Some("ranks"), "torch") => Self::Ranks(Container::Torch),
            (_, "torch") => plain(Container::Torch),
            (_, "dcp") => Self::Dcp,
            (_, "deepspeed") => Self::DeepSpeed,
            (_, "meta") => Self::Meta,
            (_, other) => {
                return Err(err!(Usage, "there is no format `{other}`").help(text::suggest(other, Self::NAMES)));
            }
        })
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Folder(Container::Safetensors) => "safetensors",
            Self::Folder(Container::Torch) => "torch files",
            Self::Ranks(Container::Safetensors) => "safetensors for each rank",
            Self::Ranks(Container::Torch) => "a torch file for each rank",
            Self::Dcp => "a distributed checkpoint",
            Self::DeepSpeed => "DeepSpeed's files, for load_module_only=True",
            Self::Megatron => "Megatron's rank files",
            Self::TorchDist => "Megatron's distributed format",
            Self::Meta => "Meta's files",
        }
    }

    /// The file that makes the checkpoint loadable is last.
    pub fn files(self, content: &Content, largest: u64) -> Result<Vec<OutputFile>> {
        let Grid { pp, ep, vp, .. } = content.mesh;
        let can_hold = match self {
            Self::Megatron => megatron::names_differ(content.mesh),
            Self::Ranks(_) => vp == 1,
            Self::DeepSpeed => (ep, vp) == (1, 1) && content.mesh.is_plain(),
            Self::Meta => (pp, ep, vp) == (1, 1, 1) && content.mesh.is_plain(),
            _ => content.mesh == Grid::WHOLE,
        };
        if !can_hold {
            return Err(err!(Usage, "{} cannot hold {}", self.describe(), content.mesh)
                .help("leave out those degrees, or --format"));
        }
        let mut files = Vec::new();
        files.extend(content.config.is_object().then(|| OutputFile::json("config.json", &content.config)));
        let args_file = match self {
            Self::Megatron | Self::TorchDist => None,
            Self::Meta => Some("params.json"),
            _ => Some(ARGS_FILE),
        };
        files.extend(args_file.filter(|_| content.args.is_object()).map(|name| OutputFile::json(name, &content.args)));
        if let Some(optimizer) = content.optimizer.as_ref().filter(|_| self != Self::Dcp) {
            files.extend(optimizer_files(optimizer, content.mesh)?);
        }
        files.extend(match self {
            Self::Folder(container) => {
                folder::write(content.tensors_of(Rank::default()), container, content.library, largest)?
            }
            Self::Ranks(Container::Torch) => ranks::write(content, Container::Torch, |rank| format!("rank_{rank}.pt"))?,
            Self::Ranks(container) => ranks::write(content, container, |rank| format!("rank_{rank}.safetensors"))?,
            Self::Meta => ranks::write(content, Container::Torch, |rank| format!("consolidated.{rank:02}.pth"))?,
            Self::Dcp => dcp::write_model(content, largest),
            Self::DeepSpeed => deepspeed::write(content)?,
            Self::Megatron => megatron::write_ranks(content),
            Self::TorchDist => megatron::write_distributed(content, largest),
        });
        Ok(files)
    }
}

fn optimizer_files(optimizer: &Optimizer, mesh: Grid) -> Result<Vec<OutputFile>> {
    let mut metadata = vec![("groups", serde_json::json!(optimizer.groups).to_string())];
    metadata.extend(optimizer.step.map(|step| ("step", step.to_string())));
    let ranks =
        by_rank(optimizer.moments.tensors.iter().map(|(slot, moment)| (slot.clone(), moment.clone()))).into_iter();
    ranks
        .map(|(rank, moments)| {
            Ok(OutputFile { name: Optimizer::file_name(rank, mesh), parts: safetensors::write(moments, &metadata)? })
        })
        .collect()
}

fn by_rank<T>(items: impl IntoIterator<Item = (Slot, T)>) -> BTreeMap<Rank, Vec<(String, T)>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|(slot, item)| ranks.entry(slot.rank).or_default().push((slot.name, item)));
    ranks
}

/// All that a checkpoint is to hold.
#[derive(Default)]
pub struct Content {
    pub mesh: Grid,
    tensors: BTreeMap<Rank, Vec<(String, Stored)>>,
    objects: BTreeMap<Rank, Vec<(String, Object)>>,
    /// That of most of the weights.
    pub dtype: Option<DType>,
    pub config: Value,
    pub args: Value,
    pub step: Option<u64>,
    pub optimizer: Option<Optimizer>,
    pub library: Library,
}

impl Content {
    pub fn new(mesh: Grid, tensors: Vec<(Slot, Stored)>, objects: Vec<(Slot, Object)>) -> Self {
        let dtype = usual_dtype(tensors.iter().map(|(_, tensor)| tensor));
        Self { mesh, dtype, tensors: by_rank(tensors), objects: by_rank(objects), ..Self::default() }
    }

    pub fn tensors_of(&self, rank: Rank) -> Vec<(String, Stored)> {
        self.tensors.get(&rank).cloned().unwrap_or_default()
    }

    pub fn objects_of(&self, rank: Rank, kind: Object) -> impl Iterator<Item = &str> {
        self.objects
            .get(&rank)
            .into_iter()
            .flatten()
            .filter(move |(_, object)| *object == kind)
            .map(|(name, _)| name.as_str())
    }

    pub fn state_dict(&self, rank: Rank) -> Vec<(String, Py)> {
        let tensors = self.tensors_of(rank).into_iter().map(|(name, tensor)| (name, Py::Tensor(tensor)));
        tensors.chain(self.objects_of(rank, Object::None).map(|name| (name.into(), Py::None))).collect()
    }
}
