//! Sorts the tensors of PEFT's file, or of a model that PEFT has wrapped, by what each does to the base.

use indexmap::{IndexMap, IndexSet};

use super::settings::Settings;
use crate::error::{Error, Result};
use crate::format::Stored;
use crate::store::Tensors;
use crate::text;

/// PEFT's wrapper puts it before every name.
pub const PREFIX: &str = "base_model.model.";

const TOKENS: &str = "trainable_tokens_delta";
const FACTORS: [&str; 6] =
    ["lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector", TOKENS];
const COPIES: [&str; 2] = ["modules_to_save", "original_module"];
const WRAPPERS: [&str; 2] = ["base_layer", "token_adapter"];

/// What is added to one weight.
#[derive(Clone, Default)]
pub struct Update {
    pub module: String,
    /// The module's name in the trained model, if the base's files have another.
    pub trained_as: Option<String>,
    /// Each further parameter of a module that is adapted has its factors within one more `base_layer`.
    pub depth: usize,
    pub is_embedding: bool,
    pub a: Option<Stored>,
    pub b: Option<Stored>,
    pub magnitude: Option<Stored>,
    pub bias: Option<Stored>,
}

#[derive(Clone, Default)]
pub struct Adapter {
    pub updates: Vec<Update>,
    /// By module: the rows that replace those of some tokens.
    pub tokens: IndexMap<String, Stored>,
    /// Trained copies, each of which replaces the base's tensor under that one name.
    pub saved: IndexMap<String, Stored>,
    /// The base's own tensors, as far as they are there. They replace it under all the names that it is tied to.
    pub shared: IndexMap<String, Stored>,
}

/// One tensor's name, taken apart.
struct Name<'a> {
    /// Without the wrappers.
    module: String,
    depth: usize,
    /// One of [`FACTORS`] or [`COPIES`], and what follows it.
    marker: Option<&'a str>,
    rest: Vec<&'a str>,
}

impl<'a> Name<'a> {
    fn new(name: &'a str) -> Self {
        let parts: Vec<&str> = name.split_once(PREFIX).map_or(name, |(_, within)| within).split('.').collect();
        let at = parts.iter().position(|part| FACTORS.contains(part) || COPIES.contains(part)).unwrap_or(parts.len());
        let (before, marked) = parts.split_at(at);
        let module: Vec<&str> = before.iter().copied().filter(|part| !WRAPPERS.contains(part)).collect();
        Self {
            module: module.join("."),
            depth: before.iter().filter(|part| **part == WRAPPERS[0]).count(),
            marker: marked.first().copied(),
            rest: marked.iter().skip(1).copied().collect(),
        }
    }

    /// In a model, the adapter's own name follows a factor's. PEFT's file leaves it out.
    fn adapter(&self) -> Option<&'a str> {
        let is_factor = self.marker.is_some_and(|marker| FACTORS.contains(&marker));
        self.rest.first().copied().filter(|first| is_factor && !["weight", "bias"].contains(first))
    }
}

/// Whether it is a tensor that only an adapter has.
pub fn is_adapters(name: &str) -> bool {
    Name::new(name).marker.is_some_and(|marker| marker != COPIES[1])
}

/// The names of the adapters among these tensors. There are none in PEFT's file.
pub fn names_in(tensors: &Tensors) -> IndexSet<&str> {
    tensors.names().filter_map(|name| Name::new(name).adapter()).collect()
}

fn choose<'a>(present: &IndexSet<&'a str>, wanted: Option<&str>) -> Result<Option<&'a str>> {
    match (wanted, present.first()) {
        (_, None) => Ok(None),
        (None, Some(only)) if present.len() == 1 => Ok(Some(only)),
        (None, _) => Err(err!(Usage, "the checkpoint has several adapters: {}", text::list(present, 8))
            .help("choose one with --adapter-name")),
        (Some(wanted), _) => match present.get(wanted) {
            Some(name) => Ok(Some(name)),
            None => Err(err!(Usage, "the checkpoint has no adapter `{wanted}`")
                .help(format!("--adapter-name can be {}", text::list(present, 8)))),
        },
    }
}

/// A trainer's module may hold PEFT's model under a prefix, and other tensors beside it.
fn check_one_model(tensors: &Tensors) -> Result<()> {
    let first = tensors.names().filter(|name| is_adapters(name)).find_map(|name| name.split_once(PREFIX));
    let Some((wrapper, _)) = first.filter(|(wrapper, _)| !wrapper.is_empty()) else { return Ok(()) };
    let start = format!("{wrapper}{PREFIX}");
    let others = text::list_folded(tensors.names().filter(|name| !name.starts_with(&start)), 4);
    let error = err!(Usage, "PEFT's model is under `{wrapper}`, and the checkpoint also has {others}")
        .help("leave out with --drop what is no part of the model that you want");
    Error::all((!others.is_empty()).then_some(error))
}

impl Adapter {
    pub fn new(tensors: &Tensors, settings: &Settings, wanted: Option<&str>) -> Result<Self> {
        let chosen = choose(&names_in(tensors), wanted)?;
        check_one_model(tensors)?;
        let (mut adapter, mut updates, mut unexplained) = (Self::default(), IndexMap::new(), Vec::new());
        for (slot, tensor) in &tensors.tensors {
            let (name, tensor) = (Name::new(&slot.name), tensor.clone());
            let has_adapters_name = name.adapter().is_some() || name.marker == Some(COPIES[0]) && chosen.is_some();
            if has_adapters_name && name.rest.first().copied() != chosen {
                continue;
            }
            let (module, rest) = (name.module, &name.rest[usize::from(has_adapters_name)..]);
            let whole = || [&[module.as_str()], rest].concat().join(".");
            match name.marker {
                None if crate::convert::encoded::is_lora(&module) || module.contains(".lora_") => {
                    unexplained.push(slot.name.as_str())
                }
                None if chosen.is_none() && settings.is_saved(&module) => drop(adapter.saved.insert(module, tensor)),
                None => drop(adapter.shared.insert(module, tensor)),
                Some("modules_to_save") => drop(adapter.saved.entry(whole()).or_insert(tensor)),
                Some("original_module") => drop(adapter.shared.entry(whole()).or_insert(tensor)),
                Some(TOKENS) => drop(adapter.tokens.insert(module, tensor)),
                Some(marker) => {
                    let new = Update { module: module.clone(), depth: name.depth, ..Update::default() };
                    let update = updates.entry((module, name.depth)).or_insert(new);
                    update.is_embedding |= marker.starts_with("lora_embedding");
                    match (marker, rest) {
                        ("lora_A", ["weight"]) | ("lora_embedding_A", []) => update.a = Some(tensor),
                        ("lora_B", ["weight"]) | ("lora_embedding_B", []) => update.b = Some(tensor),
                        ("lora_B", ["bias"]) => update.bias = Some(tensor),
                        ("lora_magnitude_vector", [] | ["weight"]) => update.magnitude = Some(tensor),
                        _ => unexplained.push(slot.name.as_str()),
                    }
                }
            }
        }
        if !unexplained.is_empty() {
            return Err(unexplained_error(unexplained));
        }
        adapter.updates = updates.into_values().collect();
        adapter.updates.iter().try_for_each(|update| update.check(settings))?;
        Ok(adapter)
    }

    /// The same under other names for its modules.
    pub fn renamed(&self, rename: impl Fn(&str) -> String) -> Self {
        let all = |tensors: &IndexMap<String, Stored>| {
            tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
        };
        let updates = self.updates.iter().map(|update| Update {
            module: rename(&update.module),
            trained_as: update.trained_as.clone().or(Some(update.module.clone())),
            ..update.clone()
        });
        Self {
            updates: updates.collect(),
            tokens: all(&self.tokens),
            saved: all(&self.saved),
            shared: all(&self.shared),
        }
    }
}

pub fn unexplained_error<'a>(names: impl IntoIterator<Item = &'a str>) -> Error {
    err!(Usage, "mapc does not know what {} would do to the base", text::list_folded(names, 4))
        .help("merge this adapter with the library that trained it")
}

impl Update {
    /// What the config's patterns know the module as, or one of its tensors.
    pub fn name_in_training(&self, name: &str) -> String {
        name.replacen(&self.module, self.trained_as.as_ref().unwrap_or(&self.module), 1)
    }

    /// A and B.
    pub fn factors(&self) -> Result<[&Stored; 2]> {
        let is_matrix = |factor: &&Stored| factor.dtype.is_castable() && factor.shape().len() > 1 && factor.bytes() > 0;
        match (self.a.as_ref().filter(is_matrix), self.b.as_ref().filter(is_matrix)) {
            (Some(a), Some(b)) if a.shape()[0] == b.shape()[1] => Ok([a, b]),
            _ => {
                let [a, b] = [&self.a, &self.b].map(|factor| match factor {
                    Some(factor) => format!("{} {:?}", factor.dtype, factor.shape()),
                    None => "missing".into(),
                });
                Err(err!(
                    Checkpoint,
                    "the adapter of {} is not a pair of factors: lora_A is {a}, and lora_B is {b}",
                    self.module
                )
                .help(
                    "the save is incomplete; under ZeRO-3 or FSDP, convert the checkpoint that has every rank's files",
                ))
            }
        }
    }

    fn check(&self, settings: &Settings) -> Result<()> {
        self.factors()?;
        if settings.is_complete && settings.flag("use_dora") != self.magnitude.is_some() {
            let has = if self.magnitude.is_some() { "has a" } else { "lacks its" };
            return Err(err!(
                Checkpoint,
                "{} {has} lora_magnitude_vector, against use_dora in the config",
                self.module
            )
            .help("the config may be another run's; give the right one with --adapter-config"));
        }
        Ok(())
    }
}
