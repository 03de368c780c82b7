//! Adam's state: its moments, master weights, step and groups' settings.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::dcp::Dcp;
use super::names::has_weights_extension;
use super::state::StateFile;
use super::{Checkpoint, Request, Tensors, agreed_step, folder, one_step, ranks, sidecar};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::format::Stored;
use crate::format::pickle::{Py, Ref};
use crate::format::torch::TorchFile;
use crate::io::Location;
use crate::mesh::{Grid, Rank, Slot};
use crate::text;

pub const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
/// Those without which no step can be taken.
pub const SETTINGS: [&str; 4] = ["lr", "betas", "eps", "weight_decay"];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Group {
    /// The learning rate and its kin.
    pub settings: Map<String, Value>,
    /// Names, or positions as text.
    pub members: Vec<String>,
    /// The name of each position, where torch was given named parameters.
    #[serde(skip)]
    pub names: Vec<String>,
    /// Members on one rank each. Ranks number their own layers and experts, so a name alone may not tell.
    #[serde(skip)]
    pub slots: Vec<Slot>,
}

impl Group {
    pub fn read(group: Ref) -> Self {
        let mut settings = group.plain_fields();
        settings.retain(|key, _| !["params", "param_names"].contains(&key.as_str()));
        let [members, names] =
            ["params", "param_names"].map(|key| group.get(key).items().filter_map(Ref::key).collect());
        Self { settings, members, names, slots: vec![] }
    }

    /// Settings as the dict of a torch optimizer's group has them.
    pub(super) fn pickled(settings: &Map<String, Value>) -> Vec<(String, Py)> {
        let pickled = |(key, value): (&String, &Value)| match value {
            Value::Array(pair) if key == "betas" => (key.clone(), Py::Tuple(pair.iter().map(Py::from).collect())),
            other => (key.clone(), other.into()),
        };
        settings.iter().map(pickled).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty() && self.slots.is_empty()
    }

    /// The settings in which all of `groups` agree.
    pub fn common_settings<'a>(groups: impl IntoIterator<Item = &'a Self>) -> Map<String, Value> {
        let mut groups = groups.into_iter();
        let mut common = groups.next().map(|first| first.settings.clone()).unwrap_or_default();
        for group in groups {
            common.retain(|key, value| group.settings.get(key) == Some(value));
        }
        common
    }

    /// Joins the lists of several ranks. Groups are one if they have the same position and settings.
    pub fn merge(lists: impl IntoIterator<Item = Vec<Self>>) -> Vec<Self> {
        let mut merged = IndexMap::<(usize, String), Self>::new();
        for (position, group) in lists.into_iter().flat_map(|list| list.into_iter().enumerate()) {
            let key = (position, Value::Object(group.settings.clone()).to_string());
            match merged.get_mut(&key) {
                Some(known) => known.slots.extend(group.slots),
                None => drop(merged.insert(key, group)),
            }
        }
        merged.sort_by(|a, _, b, _| a.0.cmp(&b.0));
        merged.into_values().collect()
    }
}

#[derive(Clone, Default)]
pub struct Optimizer {
    /// The name that maps know it by.
    pub kind: &'static str,
    /// Each is `<weight>.exp_avg` or `<weight>.exp_avg_sq`, where the weight may be given by its position.
    pub moments: Tensors,
    /// The more precise copies that it updates, under the weights' names. Weights that are precise themselves have none.
    pub masters: Tensors,
    /// A lone one without members is for all weights.
    pub groups: Vec<Group>,
    pub step: Option<u64>,
}

/// From a path such as `optimizer.state.<weight>.exp_avg`, the part after `state`.
pub fn moment_name(path: &str) -> Option<String> {
    let (weight, moment) = path.rsplit_once('.').filter(|(_, moment)| MOMENTS.contains(moment))?;
    let named = weight.strip_prefix("state.").or_else(|| Some(weight.split_once(".state.")?.1));
    named.or(text::is_number(weight).then_some(weight)).map(|weight| format!("{weight}.{moment}"))
}

pub fn unusable(why: impl std::fmt::Display) -> Error {
    err!(Checkpoint, "cannot carry the optimizer's state: {why}")
        .help("take the weights alone, without --optimizer or `optimizer=`")
}

impl Optimizer {
    /// For a format that has no place for it.
    pub fn note_on_decay(&self) -> Option<&'static str> {
        let is_plain_adam = |group: &Group| {
            group.settings.get("decoupled_weight_decay") == Some(&false.into())
                && group.settings.get("weight_decay").and_then(Value::as_f64) != Some(0.0)
        };
        let note = "the run added its weight decay to the gradient, as Adam does and AdamW does not; choose that again";
        self.groups.iter().any(is_plain_adam).then_some(note)
    }
}

pub fn amsgrad_refusal() -> Error {
    unusable("AMSGrad has a third moment")
}

/// Adam counts steps for each weight, and mapc carries one count.
pub fn common_step<'a>(steps: impl IntoIterator<Item = (&'a str, Option<u64>)>) -> Result<Option<u64>> {
    agreed_step(steps, |(first, step), (weight, other)| {
        unusable(format!("{first} has taken {step} steps, and {weight} {other}"))
    })
}

impl Optimizer {
    pub(super) fn from_files(kind: &'static str, files: &mut [StateFile], mesh: Grid) -> Result<Self> {
        if mesh != Grid::WHOLE {
            return Err(unusable("each rank's file lists its state by position, without names"));
        }
        let step = one_step(files.iter().map(|file| (file.name.as_str(), file.optimizer_step)), "Adam's step")?;
        let mut optimizer = Self {
            kind,
            step,
            groups: files.first().map(|file| file.groups.clone()).unwrap_or_default(),
            ..Self::default()
        };
        let entries = files.iter_mut().map(|file| (file.name.clone(), std::mem::take(&mut file.moments)));
        optimizer.moments.add_files(Rank::default(), entries.collect())?;
        Ok(optimizer)
    }

    fn weights(&self) -> impl Iterator<Item = &str> {
        self.moments.names().filter_map(|name| name.strip_suffix(".exp_avg"))
    }

    /// Whether each moment has the name of one of `weights`, or only a position.
    pub fn is_named_like(&self, weights: &Tensors) -> bool {
        let known: HashSet<&str> = weights.names().collect();
        self.weights().all(|name| known.contains(name) || text::is_number(name))
    }

    pub fn get(&self, weight: &Slot, moment: &str) -> Option<&Stored> {
        self.moments.tensors.get(&Slot::new(format!("{}.{moment}", weight.name), weight.rank))
    }

    /// The master weight and the two moments in float32, for a weight that is trained.
    pub(super) fn in_float32(&self, name: &str, weight: &Stored) -> Option<[Stored; 3]> {
        let slot = Slot::from(name);
        let master = self.masters.tensors.get(&slot).unwrap_or(weight);
        let all = [master, self.get(&slot, MOMENTS[0])?, self.get(&slot, MOMENTS[1])?];
        Some(all.map(|tensor| tensor.clone().cast(DType::F32)))
    }

    /// The settings that all of its groups agree on.
    pub fn common_settings(&self) -> Map<String, Value> {
        Group::common_settings(&self.groups)
    }

    pub(super) fn rename(&mut self, rename: &dyn Fn(&str) -> String) -> Result<()> {
        for Group { members, names, slots, .. } in &mut self.groups {
            for name in members.iter_mut().chain(names).chain(slots.iter_mut().map(|slot| &mut slot.name)) {
                *name = rename(name);
            }
        }
        self.masters.rename(rename)?;
        self.moments.rename(rename)
    }

    /// The weight at each position. `order` is the model's parameters, or empty if their order is lost.
    fn names_by_position(&self, weights: &Tensors, order: &[&str]) -> Result<HashMap<String, String>> {
        let count = self.weights().count();
        let names: Vec<&str> = match &self.groups[..] {
            groups @ [_, ..] if groups.iter().all(|group| group.names.len() == group.members.len()) => {
                groups.iter().flat_map(|group| &group.names).map(String::as_str).collect()
            }
            [group] if (group.members.len(), count) == (order.len(), order.len()) => order.to_vec(),
            [_] if order.is_empty() => {
                return Err(unusable(
                    "it is stored by position, and neither a layout nor the weights' files keep their order",
                ));
            }
            [_] => {
                return Err(unusable(format!(
                    "it has {count} unnamed entries, and the model {} parameters",
                    order.len()
                )));
            }
            groups => {
                return Err(unusable(format!(
                    "it is stored by position in {} groups, whose members are not named",
                    groups.len()
                )));
            }
        };
        // An optimizer is often given a wrapper's parameters, and the weights saved from inside it.
        let known: HashSet<&str> = weights.names().collect();
        let bare = |name: &str| match super::unwrapped(name) {
            name if known.contains(name.as_str()) => name,
            name => name.trim_start_matches("module.").into(),
        };
        Ok(self.groups.iter().flat_map(|group| group.members.clone()).zip(names.into_iter().map(bare)).collect())
    }

    /// Names the settings that a resumed run has to bring itself.
    pub fn warning(&self) -> Option<Diagnostic> {
        let is_lost =
            |key: &&str| self.groups.is_empty() || self.groups.iter().any(|group| !group.settings.contains_key(*key));
        let lost = text::list(SETTINGS.into_iter().filter(is_lost), 4);
        let warning = err!(Checkpoint, "Adam's moments are carried without these settings: {lost}")
            .help("give them to the optimizer yourself; dcp.load then needs allow_partial_load");
        (!lost.is_empty()).then(|| warning.into_warning())
    }

    /// Gives every moment its weight's name, and checks that it has the shape that `shapes` gives for that.
    pub fn resolve(mut self, weights: &Tensors, order: &[&str], shapes: &HashMap<&Slot, &[u64]>) -> Result<Self> {
        if self.groups.iter().any(|group| group.settings.get("amsgrad") == Some(&true.into())) {
            return Err(amsgrad_refusal());
        }
        if !self.moments.tensors.is_empty() && self.weights().all(text::is_number) {
            let names = self.names_by_position(weights, order)?;
            self.rename(&|name| {
                let (position, rest) = name.split_at(name.find('.').unwrap_or(name.len()));
                format!("{}{rest}", names.get(position).map_or(position, String::as_str))
            })?;
        }
        if let Some((slot, fault)) = self.moments.faults.iter().chain(&self.masters.faults).next() {
            return Err(fault.clone().about(&slot.name));
        }
        for (slot, master) in &self.masters.tensors {
            if weights.tensors.get(slot).map(Stored::shape) != Some(master.shape()) {
                return Err(unusable(format!("the master copy {} {:?} fits no weight", slot.name, master.shape())));
            }
        }
        for (slot, moment) in &self.moments.tensors {
            let weight = Slot::new(slot.name.rsplit_once('.').map_or("", |(weight, _)| weight), slot.rank);
            if shapes.get(&weight) != Some(&moment.shape()) {
                return Err(unusable(format!("{} {:?} fits no weight of that name", slot.name, moment.shape())));
            }
            if MOMENTS.iter().any(|moment| self.get(&weight, moment).is_none()) {
                return Err(unusable(format!("{} has only one of Adam's two moments", weight.name)));
            }
        }
        Ok(self)
    }
}

/// The optimizer's state in files of its own, in `folder` or in one below it.
pub fn beside(folder: &Location, checkpoint: &mut Checkpoint, request: Request) -> Result<Optimizer> {
    let about_optimizer = |place: &Location| {
        Ok::<_, Error>(
            place.list()?.into_iter().filter(|entry| entry.name.contains("optim") && !entry.name.starts_with('.')),
        )
    };
    for place in sidecar::places(folder, checkpoint) {
        if let Some(optimizer) = sidecar::read_optimizer(&place, folder, checkpoint, request.inputs)? {
            return Ok(optimizer);
        }
    }
    // accelerate keeps it beside the weights' folder, as a distributed checkpoint of its own.
    if let Some(number) = folder.name().strip_prefix("pytorch_model_fsdp_")
        && let sibling = folder.parent().join(&format!("optimizer_{number}"))
        && !sibling.list_if_present()?.is_empty()
        && let Some(optimizer) = Dcp::read(&sibling, request.inputs)?.optimizer()?
    {
        return Ok(optimizer);
    }
    let below = about_optimizer(folder)?.filter(|entry| entry.is_folder).map(|entry| folder.join(&entry.name));
    for place in [folder.clone()].into_iter().chain(below) {
        let names: Vec<String> =
            about_optimizer(&place)?.filter(|entry| !entry.is_folder).map(|entry| entry.name).collect();
        let (mut groups, mut kind) = (None, "torch");
        let files = if let Some(index) = names.iter().find(|name| name.ends_with(".index.json")) {
            let index = folder::Index::read(&place, index, request.inputs)?;
            let name = index.metadata["param_groups"].as_str().unwrap_or("pytorch_optim_group.bin");
            let file =
                TorchFile::open(request.inputs.open(&place.join_untrusted(name, &index.location)?)?, request.inputs)?;
            (groups, kind) = (Some(file.root().items().map(Group::read).collect()), "booster");
            index.files
        } else {
            let names: Vec<&str> =
                names.iter().map(String::as_str).filter(|name| has_weights_extension(name)).collect();
            match (ranks::Series::find(&names).first(), &names[..]) {
                (Some(series), _) => series.files(&place)?,
                (None, [name]) => vec![place.join(name)],
                _ => continue,
            }
        };
        let mut optimizer =
            Optimizer::from_files(kind, &mut StateFile::read_all(&files, request, false)?, checkpoint.mesh)?;
        if !optimizer.moments.tensors.is_empty() {
            optimizer.groups = groups.unwrap_or(optimizer.groups);
            return Ok(optimizer);
        }
    }
    Err(unusable(format!("{folder} has no Adam moments that can be tied to the weights ({})", checkpoint.description)))
}
