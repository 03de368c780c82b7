//! Accounts for every file around a model's weights: it is read, carried, a trainer's clutter, or left and named.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde_json::Value;

use super::names::{self, ARGS_FILE, Library, POINTERS};
use super::{Checkpoint, dcp, deepspeed, is_stores_file, is_stores_folder, save};
use crate::error::{Diagnostic, ErrorKind, Result};
use crate::io::{Inputs, Listed, Location};

const CONFIGS: [&str; 3] = ["config.json", "config.yaml", "config.yml"];
/// Where verl and Megatron-Bridge keep what belongs beside the weights.
const SIDE_FOLDERS: [&str; 2] = ["huggingface", "tokenizer"];
/// The most that is carried of a file or folder whose name says nothing.
const SMALL_BYTES: u64 = 64 << 20;
const FEW_FILES: usize = 256;

/// A folder in which a model's files are looked for.
#[derive(Clone)]
struct Place {
    folder: Location,
    entries: Vec<Listed>,
    /// Its path within the input, ending in `/` unless it is empty. Nothing, if it lies outside the input.
    within: Option<String>,
}

impl Place {
    fn list(folder: Location, within: Option<String>) -> Result<Self> {
        Ok(Self { entries: folder.list()?, folder, within })
    }

    fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    /// A YAML file is the trainer's, unless it lies with the weights and describes a model.
    fn config(&self, has_weights: bool) -> Option<Location> {
        let describes_model =
            |name: &str| self.folder.join(name).read_text(1 << 20).is_ok_and(|text| text.contains("model_type"));
        let mut present = CONFIGS.into_iter().filter(|name| self.has(name));
        let name = present.find(|name| *name == CONFIGS[0] || has_weights && describes_model(name));
        name.map(|name| self.folder.join(name))
    }

    /// Whether it is a part of the store in this folder, though a conversion need not read it.
    fn is_the_stores(&self, name: &str) -> bool {
        match name {
            "metadata.json" => self.has(".metadata"),
            "zero" => self.entries.iter().any(|entry| deepspeed::is_member(&entry.name)),
            _ => is_stores_file(name) || is_stores_folder(name),
        }
    }

    /// Whether it is a model's own folder, all of whose small files are the model's.
    fn is_models(&self) -> bool {
        let has_config = [CONFIGS[0], "adapter_config.json", "open_clip_config.json"].iter().any(|name| self.has(name));
        self.within.is_some() && has_config
    }
}

/// The folders around a model's weights, the nearest first.
#[derive(Clone, Default)]
pub struct Surroundings {
    places: Vec<Place>,
    pub config: Option<Location>,
    pub warnings: Vec<Diagnostic>,
}

impl Surroundings {
    /// From the weights' `folder` out to the folder `input`, or to the one around them if that is the model's.
    pub fn find(folder: &Location, input: Option<&Location>) -> Result<Self> {
        let mut found = Self::default();
        let (mut folder, mut within) = (folder.clone(), input.and_then(|input| path_within(folder, input)));
        loop {
            found.add(Place::list(folder.clone(), within.clone())?)?;
            let Some(path) = within.filter(|path| !path.is_empty()) else { break };
            let end = path.trim_end_matches('/').rfind('/').map_or(0, |slash| slash + 1);
            (folder, within) = (folder.parent(), Some(path[..end].into()));
        }
        let is_innermost = found.places[0].folder.to_string() == folder.to_string();
        if found.config.is_none() && is_innermost {
            found.add_outer(folder.parent())?;
        }
        Ok(found)
    }

    fn add(&mut self, place: Place) -> Result<()> {
        let mut sides = Vec::new();
        for entry in place.entries.iter().filter(|entry| entry.is_folder && SIDE_FOLDERS.contains(&&*entry.name)) {
            let folder = place.folder.join(&entry.name);
            if self.places.iter().all(|known| known.folder.to_string() != folder.to_string()) {
                sides.push(Place::list(folder, place.within.as_ref().map(|path| format!("{path}{}/", entry.name)))?);
            }
        }
        for place in [place].into_iter().chain(sides) {
            self.config = self.config.take().or_else(|| place.config(self.places.is_empty()));
            self.places.push(place);
        }
        Ok(())
    }

    fn add_outer(&mut self, folder: Location) -> Result<()> {
        match Place::list(folder, None) {
            Ok(place) => {
                let mut marks = [CONFIGS[0], SIDE_FOLDERS[0], "trainer_state.json"].into_iter().chain(POINTERS);
                if marks.any(|name| place.has(name)) {
                    self.add(place)?;
                }
            }
            Err(error) => self.warnings.push(error.help("a config or tokenizer there is not found").into_warning()),
        }
        Ok(())
    }

    /// Takes the config of a side folder in place of the nearest, which has turned out to be a trainer's.
    pub fn pass_over_config(&mut self) {
        let mut sides = self.places.iter().filter(|place| SIDE_FOLDERS.contains(&&*place.folder.name()));
        self.config = sides.find_map(|place| place.config(false));
    }

    /// The nearest file of this name.
    pub fn file(&self, name: &str) -> Option<Location> {
        self.places.iter().find(|place| place.has(name)).map(|place| place.folder.join(name))
    }
}

fn path_within(folder: &Location, input: &Location) -> Option<String> {
    let (folder, input) = (folder.to_string(), input.to_string());
    let path = std::path::Path::new(&folder).strip_prefix(input).ok()?;
    Some(path.iter().map(|part| format!("{}/", part.to_string_lossy())).collect())
}

/// What becomes of the files that are not converted.
#[derive(Default)]
pub struct Companions {
    /// By their paths in the output.
    pub carried: IndexMap<String, Location>,
    /// Their paths in the input.
    pub left: Vec<String>,
    pub warnings: Vec<Diagnostic>,
}

impl Companions {
    /// `inputs` has the files that were read for the weights.
    pub fn of(checkpoint: &Checkpoint, inputs: &Inputs) -> Result<Self> {
        let tensors = checkpoint.weights.tensors.values();
        let weights = tensors.fold(0u64, |sum, tensor| sum.saturating_add(tensor.bytes()));
        Self::around(&checkpoint.surroundings, &checkpoint.config, weights, inputs)
    }

    /// Those in `surroundings`, for a model with `config` whose weights take `weights` bytes.
    pub fn around(surroundings: &Surroundings, config: &Value, weights: u64, inputs: &Inputs) -> Result<Self> {
        let mut accounted: HashSet<String> = inputs.locations().iter().map(Location::to_string).collect();
        accounted.extend(surroundings.places.iter().map(|place| place.folder.to_string()));
        accounted.extend(surroundings.config.iter().map(Location::to_string));
        let mut all = Self::default();
        for place in &surroundings.places {
            let sorter = Sorter { place, weights, has_code: config["auto_map"].is_object(), modules: modules(place)? };
            let is_read = |name: &str| accounted.contains(&place.folder.join(name).to_string());
            // Where a library's own weights were read, any store's files beside them are another checkpoint.
            let has_store =
                !place.entries.iter().any(|entry| Library::of_file(&entry.name).is_some() && is_read(&entry.name));
            let mut own = Self::default();
            for entry in &place.entries {
                let name = entry.name.as_str();
                if !(is_read(name) || is_structure(name) || has_store && place.is_the_stores(name)) {
                    sorter.sort(entry, place.folder.join(name), &mut own)?;
                }
            }
            let unused = all.add(own.carried);
            if let Some(path) = &place.within {
                all.left.extend(own.left.iter().chain(&unused).map(|name| format!("{path}{name}")));
            }
        }
        Ok(all)
    }

    /// Takes those of `files` that are new, and returns the names of the others. Two tokenizers are never mixed.
    pub fn add(&mut self, files: IndexMap<String, Location>) -> Vec<String> {
        let has_tokenizer = self.carried.keys().any(|name| names::is_vocabulary(name));
        // A template in a file of its own would override the one in the tokenizer's config.
        let has_template = has_tokenizer || self.carried.contains_key("tokenizer_config.json");
        let mut unused = Vec::new();
        for (name, location) in files {
            let would_mix =
                has_tokenizer && names::is_tokenizer(&name) || has_template && names::is_chat_template(&name);
            if self.carried.contains_key(&name) || would_mix {
                unused.push(name);
            } else {
                self.carried.insert(name, location);
            }
        }
        unused
    }
}

/// Whether it only leads to the weights, or is written anew.
fn is_structure(name: &str) -> bool {
    [save::FOLDER, save::PLAN, CONFIGS[0]].contains(&name) || POINTERS.contains(&name)
}

/// The folders of a sentence model's modules.
fn modules(place: &Place) -> Result<Vec<String>> {
    if !place.has("modules.json") {
        return Ok(vec![]);
    }
    // A file of another form is another program's, and the folders are then treated like any others.
    let text = place.folder.join("modules.json").read_text(crate::limits::CONFIG_BYTES)?;
    let listed: Vec<Value> = serde_json::from_str(&text).unwrap_or_default();
    Ok(listed.iter().filter_map(|module| Some(module["path"].as_str()?.split('/').next()?.to_owned())).collect())
}

/// Decides for the entries of one folder.
struct Sorter<'a> {
    place: &'a Place,
    weights: u64,
    /// The model brings its own Python code, which may import any module beside it.
    has_code: bool,
    modules: Vec<String>,
}

impl Sorter<'_> {
    fn sort(&self, entry: &Listed, location: Location, into: &mut Companions) -> Result<()> {
        let name = entry.name.as_str();
        let is_needed = self.modules.contains(&entry.name)
            || names::is_companion(name) && (!entry.is_folder || name == "additional_chat_templates")
            || self.has_code && name.ends_with(".py") && !names::is_clutter(name);
        if is_needed {
            into.carried.extend(files_in(entry, location, usize::MAX)?);
        } else if !names::is_clutter(name) {
            match self.harmless(entry, location) {
                Ok(Some(files)) => into.carried.extend(files),
                // The hub serves all files of a model alike, so this would have been read on another day.
                Err(error) if self.place.folder.is_on_hub() && error.kind() == ErrorKind::Io => return Err(error),
                // What cannot be read is named like the rest, since nothing shows that the model needs it.
                Ok(None) | Err(_) => into.left.push(format!("{name}{}", if entry.is_folder { "/" } else { "" })),
            }
        }
        Ok(())
    }

    /// Its files, if they are small and cannot be taken for the model's weights or for a record of them.
    fn harmless(&self, entry: &Listed, location: Location) -> Result<Option<Vec<(String, Location)>>> {
        let name = entry.name.as_str();
        let is_record = [ARGS_FILE, "params.json", "run_config.yaml", "checklist.chk", "metadata.json", "common.pt"].contains(&name)
            || name.starts_with("custom_checkpoint_")
            // Such files grow while a run goes on.
            || name.ends_with(".jsonl")
            || name.ends_with(".csv") && name.contains("metrics")
            || CONFIGS.contains(&name)
            || dcp::is_member(name)
            || names::is_step(name);
        if !self.place.is_models() || name.starts_with('.') || is_record {
            return Ok(None);
        }
        if names::is_weights(name) {
            return Ok(self.is_side_weights(name, &location)?.then(|| vec![(name.into(), location)]));
        }
        let files = files_in(entry, location, FEW_FILES)?;
        if files.len() > FEW_FILES || files.iter().any(|(path, _)| names::is_weights(path)) {
            return Ok(None);
        }
        let mut bytes = 0u64;
        for (_, file) in &files {
            bytes = bytes.saturating_add(file.open()?.size());
        }
        Ok((bytes <= SMALL_BYTES).then_some(files))
    }

    /// Whether it adds to the model, as an adapter or a value head does, and is no other copy of it.
    fn is_side_weights(&self, name: &str, location: &Location) -> Result<bool> {
        let is_numbered = names::is_index(name) || names::shard_of(name).is_some() || name.contains("rank");
        Ok(match Library::of_file(name) {
            Some(library) => library == Library::Peft && self.place.has("adapter_config.json"),
            None => {
                let is_model = name.starts_with("consolidated") || name.contains("model");
                names::has_weights_extension(name)
                    && !is_numbered
                    && !is_model
                    && !names::may_be_training_state(name)
                    && location.open()?.size() < self.weights / 2
            }
        })
    }
}

/// The files at or under `location`, by their paths from `entry` on. It gives up once it has seen more than `most`.
fn files_in(entry: &Listed, location: Location, most: usize) -> Result<Vec<(String, Location)>> {
    let (mut files, mut pending) = (Vec::new(), vec![(entry.clone(), location)]);
    // Folders count too, since links can make them endless.
    for _ in 0..most.min(crate::limits::TENSORS / 16).saturating_mul(2) {
        let Some((entry, location)) = pending.pop() else {
            files.reverse();
            return Ok(files);
        };
        if !entry.is_folder {
            files.push((entry.name, location));
            continue;
        }
        for inner in location.list()?.into_iter().filter(|inner| !inner.name.starts_with('.')) {
            if inner.name != "__pycache__" {
                let place = location.join(&inner.name);
                pending.push((Listed { name: format!("{}/{}", entry.name, inner.name), ..inner }, place));
            }
        }
    }
    Err(err!(Checkpoint, "{} has too many files to carry", entry.name).help("move what the model does not need"))
}
