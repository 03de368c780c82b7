//! Finds the base's tensors under the names that an adapter uses. Those are a loaded model's, and not always its files'.

use std::collections::HashMap;

use super::adapter::Adapter;
use super::ends::is_head;
use super::merge::{Model, stacks_of, weight_of};
use crate::compile::{self, Facts};
use crate::convert::derivation::Derivation;
use crate::convert::identify::identify;
use crate::convert::{Lowered, Options, SearchPath};
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::Slot;
use crate::plan::{Casting, Role};
use crate::store::Checkpoint;
use crate::text;

pub fn model_of<'a>(tensors: impl IntoIterator<Item = (&'a Slot, &'a Stored)>) -> Model {
    tensors.into_iter().map(|(slot, tensor)| (slot.name.clone(), tensor.clone())).collect()
}

/// What the adapter changes and `model` lacks. A head may be tied, and a saved module may be new.
pub fn unplaced<'a>(adapter: &'a Adapter, model: &Model) -> Vec<&'a str> {
    let stacks = stacks_of(model);
    let modules = adapter.updates.iter().map(|update| &update.module).chain(adapter.tokens.keys());
    let absent = modules.filter(|module| !model.contains_key(&weight_of(module)) && !stacks.contains_key(*module));
    let mut unplaced: Vec<&str> = absent.map(String::as_str).filter(|module| !is_head(module)).collect();
    let is_in_head = |name: &str| name.rsplit_once('.').is_some_and(|(module, _)| is_head(module));
    let whole = adapter.shared.keys().chain(adapter.saved.keys().filter(|name| name.matches('.').count() > 1));
    unplaced.extend(whole.map(String::as_str).filter(|name| !model.contains_key(*name) && !is_in_head(name)));
    unplaced
}

/// The base's tensors, in the form that has all that `adapter` changes. That may be renamed to suit them.
pub fn fitted(
    base: &Checkpoint,
    adapter: &mut Adapter,
    search: &SearchPath,
    derivation: &mut Derivation,
) -> Result<Model> {
    let stored = model_of(&base.weights.tensors);
    let missing = text::list_folded(unplaced(adapter, &stored), 4);
    if missing.is_empty() {
        return Ok(stored);
    }
    if let Some(model) = in_another_form(base, adapter, search, derivation)? {
        return Ok(model);
    }
    let by_path = by_path(&stored);
    let by_its_path = |name: &str| by_path.get(&path_of(name)).copied().flatten().unwrap_or(name).to_owned();
    // One of the two may be of the bare trunk, whose names lack their first part.
    let trunk = stored.keys().filter_map(|name| name.split_once('.')).find(|(first, _)| !is_head(first));
    let trunk = trunk.map_or("", |(first, _)| first);
    let is_outside = |name: &str| is_head(name.trim_end_matches(".weight"));
    let without_trunk =
        |name: &str| name.split_once('.').filter(|_| !is_outside(name)).map_or(name, |(_, rest)| rest).into();
    let with_trunk = |name: &str| if is_outside(name) { name.into() } else { format!("{trunk}.{name}") };
    let renamings: [&dyn Fn(&str) -> String; 3] = [&without_trunk, &with_trunk, &by_its_path];
    let mut renamed = renamings.into_iter().map(|rename| adapter.renamed(rename));
    if let Some(renamed) = renamed.find(|renamed| unplaced(renamed, &stored).is_empty()) {
        *adapter = renamed;
        return Ok(model_of(&base.weights.tensors));
    }
    Err(err!(Map: MissingTensor, "the adapter is for {missing}, which the base lacks")
        .note(format!("the base has {}", text::list_folded(base.weights.names(), 4)))
        .help(
            "check that --base is the model that the adapter was trained on; if it is, transformers renames or fuses \
             these as it loads them, so save the base with save_pretrained(save_original_format=False)",
        ))
}

/// A name without the modules that only hold others. transformers nests those differently in memory and in files.
fn path_of(name: &str) -> Vec<&str> {
    name.split('.').filter(|part| !["model", "language_model", "vision_model"].contains(part)).collect()
}

/// The names of tensors and of their modules. There is none for a path that several have.
fn by_path(model: &Model) -> HashMap<Vec<&str>, Option<&str>> {
    let mut names = HashMap::new();
    for tensor in model.keys().map(String::as_str) {
        for name in [tensor, tensor.rsplit_once('.').map_or(tensor, |(module, _)| module)] {
            let known = names.entry(path_of(name)).or_insert(Some(name));
            *known = known.filter(|known| *known == name);
        }
    }
    names
}

/// A layout's own map has the forms in which its library holds a model, such as with its experts fused.
fn in_another_form(
    base: &Checkpoint,
    adapter: &Adapter,
    search: &SearchPath,
    derivation: &mut Derivation,
) -> Result<Option<Model>> {
    let options = Options { from: Some(compile::IDENTITY.into()), ..Options::default() };
    let Some(reading) = identify(&search.known(None)?, base, None, None, &options)? else {
        return Ok(None);
    };
    let lowered = Lowered::weights(&reading.compiled.circuit, &reading.checkpoint, &options)?;
    let tensors: HashMap<Slot, Stored> = lowered.outputs.into_iter().collect();
    let facts = Facts { config: &reading.config, ..Facts::default() };
    let found = compile::find_form(&reading.program, facts, |circuit| {
        let inputs = circuit.inputs.tensors.iter().map(|(slot, _)| tensors.get(slot).cloned()).collect();
        let outputs = circuit.lower(inputs, Role::Weights, &Casting::default()).ok()?.outputs;
        let named = circuit.outputs.tensors.iter().zip(outputs);
        let model: Model = named.filter_map(|((slot, _), tensor)| Some((slot.name.clone(), tensor?))).collect();
        unplaced(adapter, &model).is_empty().then_some(model)
    })?;
    derivation.equalities.extend(lowered.equalities);
    derivation.stored_form = reading.compiled.lasting_choices;
    Ok(found)
}
