//! Writes a distributed checkpoint with one chunk for each tensor. The loader reshards it.

use std::collections::HashSet;

use indexmap::IndexSet;
use serde_json::json;

use crate::dtype::DType;
use crate::format::pickle::Py;
use crate::format::{Part, Stored, size_of, torch};
use crate::mesh::Rank;
use crate::store::{Content, Group, Optimizer, OutputFile};
use crate::tensor::Tensor;

macro_rules! class {
    ($name:literal) => {
        concat!("torch.distributed.checkpoint.", $name)
    };
}

/// A tensor or another object, under the nested keys that lead to it.
#[derive(Clone)]
pub struct Entry {
    path: Vec<Py>,
    value: Held,
}

#[derive(Clone)]
enum Held {
    Value(Py),
    /// What `torch.save` made of an object. It is copied, and never looked into.
    Saved(Stored),
}

impl Entry {
    pub fn new(path: Vec<Py>, value: Py) -> Self {
        Self { path, value: Held::Value(value) }
    }

    pub(super) fn saved(path: Vec<Py>, bytes: Stored) -> Self {
        Self { path, value: Held::Saved(bytes) }
    }

    pub fn key(&self) -> String {
        let words = self.path.iter().map(|key| match key {
            Py::Int(index) => index.to_string(),
            Py::Text(text) => text.clone(),
            _ => String::new(),
        });
        words.collect::<Vec<_>>().join(".")
    }
}

/// Where a trainer expects the parts of its state.
#[derive(Clone, Copy)]
pub struct Nesting<'a> {
    /// Empty, or ending in `/`.
    pub folder: &'a str,
    /// The keys above the weights and above the optimizer's state.
    pub model: Option<&'a str>,
    pub optimizer: &'a str,
    /// The optimizer's settings are repeated for each weight, as torch's `flatten_optimizer_state_dict` has them.
    pub is_flattened: bool,
}

/// The weights and the optimizer's state, as `get_state_dict` makes them.
pub fn write_model(content: &Content, nesting: Nesting, largest: u64) -> Vec<OutputFile> {
    let mut items = Vec::<Entry>::new();
    for (name, tensor) in content.tensors_of(Rank::default()) {
        let path = nesting.model.map(Py::from).into_iter().chain([Py::Text(name)]);
        items.push(Entry::new(path.collect(), Py::Tensor(tensor)));
    }
    items.extend(content.optimizer.iter().flat_map(|optimizer| optimizer_items(optimizer, nesting)));
    items.extend(content.entries.iter().cloned());
    items.extend(content.step.map(|step| Entry::new(vec!["step".into()], step.into())));
    let mut keys = HashSet::new();
    items.retain(|entry| keys.insert(entry.key()));
    write(nesting.folder, items, largest)
}

fn optimizer_items(optimizer: &Optimizer, nesting: Nesting) -> Vec<Entry> {
    let (mut items, mut stateful) = (Vec::<Entry>::new(), IndexSet::new());
    let step = Tensor::computed(&[optimizer.step.unwrap_or(0) as f64], DType::F32, &[]);
    for (slot, moment) in &optimizer.moments.tensors {
        let Some((weight, which)) = slot.name.rsplit_once('.') else { continue };
        let path = |last: &str| [nesting.optimizer, "state", weight, last].map(Py::from).to_vec();
        items.push(Entry::new(path(which), Py::Tensor(moment.clone())));
        items.extend(stateful.insert(weight.to_owned()).then(|| Entry::new(path("step"), Py::Tensor(step.clone()))));
    }
    let all = Group { members: stateful.into_iter().collect(), ..Group::default() };
    let groups = if optimizer.groups.is_empty() { std::slice::from_ref(&all) } else { &optimizer.groups };
    for (index, group) in groups.iter().enumerate() {
        // The loader wants every switch that torch's Adam has, which other optimizers' groups lack. AdamW sets the last.
        let mut settings = json!({
            "amsgrad": false, "maximize": false, "foreach": null, "capturable": false, "differentiable": false,
            "fused": null, "decoupled_weight_decay": false,
        });
        group.settings.get("lr").into_iter().for_each(|rate| settings["initial_lr"] = rate.clone());
        group.settings.iter().for_each(|(key, value)| settings[key] = value.clone());
        let members = if group.members.is_empty() { &all.members } else { &group.members };
        let owners: Vec<Py> = if nesting.is_flattened {
            members.iter().map(|weight| weight.as_str().into()).collect()
        } else {
            settings["params"] = json!(members);
            vec![(index as u64).into()]
        };
        for owner in owners {
            for (key, value) in settings.as_object().map(Group::pickled).unwrap_or_default() {
                let path = vec![nesting.optimizer.into(), "param_groups".into(), owner.clone(), Py::Text(key)];
                items.push(Entry::new(path, value));
            }
        }
    }
    items
}

/// The files in the folder `prefix`, with `.metadata` last.
pub fn write(prefix: &str, items: Vec<Entry>, largest: u64) -> Vec<OutputFile> {
    let (mut files, mut size) = (Vec::<OutputFile>::new(), 0);
    let (mut described, mut places, mut paths) = (Vec::new(), Vec::new(), Vec::new());
    for entry in items {
        let (key, Entry { path, value }) = (Py::Text(entry.key()), entry);
        let (parts, (description, start)) = match value {
            Held::Value(value) => (torch::save(&value), describe(&value)),
            Held::Saved(bytes) => (vec![Part::Tensor(bytes, None)], describe(&Py::None)),
        };
        let length = size_of(&parts);
        if files.is_empty() || size + length > largest {
            files.push(OutputFile { name: format!("{prefix}__{}_0.distcp", files.len()), parts: vec![] });
            size = 0;
        }
        let last = files.len() - 1;
        files[last].parts.extend(parts);
        let index = Py::object(
            class!("metadata.MetadataIndex"),
            [("fqn", key.clone()), ("index", Py::None), ("offset", start)],
        );
        let place = [
            ("relative_path", files[last].name[prefix.len()..].into()),
            ("offset", size.into()),
            ("length", length.into()),
        ];
        places.push((index, Py::object(class!("filesystem._StorageInfo"), place)));
        described.push((key.clone(), description));
        paths.push((key, Py::Tuple(path)));
        size += length;
    }
    let metadata = Py::object(
        class!("metadata.Metadata"),
        [
            ("state_dict_metadata", Py::Dict(described)),
            ("planner_data", Py::Dict(paths)),
            ("storage_data", Py::Dict(places)),
            ("storage_meta", Py::None),
            ("version", Py::None),
        ],
    );
    files.push(OutputFile::bytes(format!("{prefix}.metadata"), metadata.dumps(&mut |_| Py::None)));
    files
}

/// An item's metadata, and the start of its chunk.
fn describe(value: &Py) -> (Py, Py) {
    let Py::Tensor(tensor) = value else { return (Py::object(class!("metadata.BytesStorageMetadata"), []), Py::None) };
    let (start, size) = (Py::size(&vec![0; tensor.shape().len()]), Py::size(tensor.shape()));
    let properties = Py::Tuple(vec![
        Py::Global(format!("torch.{}", tensor.dtype)),
        Py::Call("torch.serialization._get_layout", vec!["torch.strided".into()]),
        Py::Bool(false),
        Py::Call(class!("metadata._MEM_FORMAT_ENCODING"), vec![Py::Int(0)]),
        Py::Bool(false),
    ]);
    let chunk =
        Py::object(class!("metadata.ChunkStorageMetadata"), [("offsets", start.clone()), ("sizes", size.clone())]);
    let properties = Py::Object(class!("metadata.TensorProperties"), Box::new(properties));
    (
        Py::object(
            class!("metadata.TensorStorageMetadata"),
            [("properties", properties), ("size", size), ("chunks", Py::List(vec![chunk]))],
        ),
        start,
    )
}
