//! The model that a checkpoint was trained from. It supplies files and frozen tensors, and where no layout is known,
//! its headers are the layout.

mod fit;
mod names;
mod shares;

use std::borrow::Cow;
use std::path::Path;

use serde_json::Value;

pub use fit::fit;
pub use shares::join_shares;

use self::names::Prefixes;
use super::{Options, encoded};
use crate::compile::Leftovers;
use crate::error::{Diagnostic, Result};
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Slot};
use crate::plan::Circuit;
use crate::store::names::Library;
use crate::store::{Checkpoint, Surroundings, weight_files};
use crate::{format, text};

/// Reads headers alone. A folder without weights still gives its config and tokenizer.
pub fn open(path: &Path, inputs: &Inputs) -> Result<Checkpoint> {
    let location = Location::of_input(path)?;
    if !location.is_file()? {
        let help = "--base takes the model that training started from, as a folder or as hf://org/name";
        let entries = location.list().map_err(|error| error.help(help))?;
        if weight_files(&entries).is_empty() && entries.iter().any(|entry| entry.name == "config.json") {
            let config = format::config::read(&location.join("config.json"), inputs)?;
            let surroundings = Surroundings::find(&location, Some(&location))?;
            return Ok(Checkpoint { config, surroundings, ..Checkpoint::default() });
        }
    }
    let base = Checkpoint::open(&location, Options::default().request(inputs), false)?;
    if base.mesh != Grid::WHOLE || base.library == Library::Peft || base.args.is_object() || base.plan.is_some() {
        return Err(err!(Usage, "the base {location} is not a whole model under its library's names")
            .help("give the Hugging Face folder that training started from"));
    }
    crate::Error::all(base.faults(|_| true))?;
    Ok(base)
}

/// The base of `checkpoint`, if its headers can stand for a layout.
pub fn as_layout(checkpoint: &Checkpoint) -> Option<&Checkpoint> {
    let base = checkpoint.base.as_deref().filter(|base| !base.weights.tensors.is_empty())?;
    (encoded::has_codes(base) == encoded::has_codes(checkpoint)).then_some(base)
}

/// Gives `checkpoint` the base's config, unless it has a model's config of its own.
pub fn lend_config(base: &Checkpoint, checkpoint: &mut Checkpoint) {
    let describes_model = |config: &Value| ["model_type", "_class_name"].iter().any(|key| config[key].is_string());
    if checkpoint.config.is_object() {
        let Some(own) = checkpoint.surroundings.config.as_ref() else { return };
        if describes_model(&checkpoint.config) || !describes_model(&base.config) {
            return;
        }
        checkpoint
            .warnings
            .push(Diagnostic::warning(format!("{own} names no model_type, so the base's config is used")));
    }
    let mut config = base.config.clone();
    encoded::forget_quantisation(&mut config, checkpoint);
    checkpoint.config = config;
}

/// Removes a prefix that every name has and the base's names lack, so that a built-in layout can be tried.
pub fn remove_wrapper(checkpoint: &mut Checkpoint, options: &Options) -> Result<()> {
    let Leftovers { keep, drop: dropped, .. } = options.leftovers()?;
    let Some(base) = as_layout(checkpoint).filter(|_| checkpoint.args.is_null() && checkpoint.plan.is_none()) else {
        return Ok(());
    };
    let names = || checkpoint.weights.names().filter(|name| !dropped.is_match(name));
    let prefix = Prefixes::between(names(), base.weights.names())?.removed.to_owned();
    // A glob for `--keep` that has the prefix must go on matching.
    let is_named = checkpoint.weights.names().any(|name| keep.is_match(name));
    if prefix.is_empty() || is_named || !names().all(|name| name.starts_with(&prefix)) {
        return Ok(());
    }
    checkpoint.remove_prefix(&prefix, |name| dropped.is_match(name))
}

/// Makes `circuit` give each of the `wanted` names and shapes from the base's tensor of that name.
pub fn fill(checkpoint: &mut Cow<Checkpoint>, circuit: &mut Circuit, wanted: &[(String, Vec<u64>)]) -> Result<()> {
    let Some(base) = checkpoint.base.clone().filter(|_| !wanted.is_empty()) else { return Ok(()) };
    let names = || text::list_folded(wanted.iter().map(|(name, _)| name.as_str()), 4);
    if as_layout(checkpoint).is_none() {
        return Err(err!(
            Usage,
            "cannot fill {}: the base has no weights, or only one of the two is quantised",
            names()
        )
        .help("give a base whose weights are stored as the checkpoint's are"));
    }
    for (name, shape) in wanted {
        // A model with a tied head may be saved as its base model, whose names lack the first part.
        let bare = name.split_once('.').map_or(name.as_str(), |(_, rest)| rest);
        let found = [name, bare].into_iter().find_map(|name| base.weights.tensors.get(&Slot::from(name)));
        let Some(tensor) = found.filter(|tensor| tensor.shape() == shape) else {
            let found = found.map_or("lacks it too".into(), |tensor| format!("has it as {:?}", tensor.shape()));
            return Err(err!(Usage, "cannot fill {name} {shape:?}: the base {found}")
                .help("check that --base is the model that training started from"));
        };
        let source = Slot::from(format!("{name} of the base").as_str());
        checkpoint.to_mut().weights.tensors.insert(source.clone(), tensor.clone());
        circuit.pass_through(vec![source], vec![name.as_str().into()], shape, "--fill");
    }
    Ok(())
}
