//! Holds a route's outputs against the base's headers: a wrapper's prefix, and missing, extra and misshapen tensors.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::Value;

use super::names::{Prefixes, by_name};
use crate::compile::Leftovers;
use crate::convert::{Lowered, Options, Route};
use crate::error::{Diagnostic, Error, Result};
use crate::format::Stored;
use crate::mesh::Slot;
use crate::plan::Circuit;
use crate::runtime::sample;
use crate::store::Checkpoint;
use crate::text;

/// Buffers that some versions of transformers save, and others compute.
const BUFFERS: [&str; 6] = ["inv_freq", "position_ids", "token_type_ids", "attn.bias", "masked_bias", "causal_mask"];

fn is_buffer(name: &str) -> bool {
    BUFFERS.iter().any(|end| name == *end || name.ends_with(&format!(".{end}")))
}

fn first_part(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

struct Fit<'a> {
    config: &'a Value,
    base: &'a Checkpoint,
    theirs: IndexMap<String, (&'a str, &'a Stored)>,
    /// The outputs that the base has too, by its names for them.
    shared: IndexMap<String, (&'a str, &'a Stored)>,
    extra: Vec<(&'a str, &'a Stored)>,
    prefixes: Prefixes<'a>,
    leftovers: Leftovers,
    /// Outputs that are written under another tied name, which is the one that the base stores.
    renamed: HashMap<&'a str, &'a str>,
    /// The config names another class than the base's, so what lies outside their common trunk may differ.
    is_other_class: bool,
}

/// FSDP2 puts its name before that of the class.
fn class_of(config: &Value) -> Option<&str> {
    Some(config["architectures"][0].as_str()?.trim_start_matches("FSDP"))
}

fn is_without_head(config: &Value) -> bool {
    class_of(config).is_some_and(|class| class.ends_with("Model") && !class.contains("Head"))
}

/// Refuses what does not fit, and makes the route give the names that the base has.
pub fn fit(route: &mut Route, base: &Checkpoint, options: &Options) -> Result<()> {
    let outputs = Lowered::weights(&route.circuit, &route.checkpoint, options)?.outputs;
    let prefixes = Prefixes::between(outputs.iter().map(|(slot, _)| slot.name.as_str()), base.weights.names())?;
    let config = &route.config.clone();
    let mut fit = Fit {
        config,
        base,
        theirs: by_name(base),
        shared: IndexMap::new(),
        extra: vec![],
        prefixes,
        leftovers: options.leftovers()?,
        renamed: HashMap::new(),
        is_other_class: class_of(config).zip(class_of(&base.config)).is_some_and(|(ours, theirs)| ours != theirs),
    };
    for (slot, tensor) in &outputs {
        match prefixes
            .translate(&slot.name)
            .filter(|name| fit.theirs.contains_key(name) && !fit.shared.contains_key(name))
        {
            Some(name) => drop(fit.shared.insert(name, (&slot.name, tensor))),
            None => fit.extra.push((&slot.name, tensor)),
        }
    }
    if fit.shared.is_empty() {
        return Err(err!(Map, "the checkpoint and the base have no tensor's name in common")
            .note(format!("the checkpoint has {}", text::list_folded(fit.extra.iter().map(|(name, _)| *name), 3)))
            .note(format!("the base has {}", text::list_folded(base.weights.names(), 3)))
            .help("check that --base is the model that training started from; other names need a map"));
    }
    fit.pair_tied_names();
    let extras = fit.sort_extras()?;
    let absent = fit.sort_missing(is_without_head(config) || extras.has_head)?;
    let misfits = match renamed_refusal(&extras, &absent) {
        Some(error) => vec![error],
        None => absent.refusal().into_iter().chain(fit.refusal(&extras)).collect(),
    };
    Error::all(fit.misshapen().into_iter().chain(misfits))?;

    if !extras.kept.is_empty() {
        let kept = text::list_folded(extras.kept.iter().map(|(name, _)| *name), 4);
        route.warnings.push(Diagnostic::warning(format!("the base lacks {kept}, so those shapes were not checked")));
    }
    if !absent.other_head.is_empty() {
        let head = text::list_folded(absent.other_head.iter().copied(), 4);
        route.warnings.push(Diagnostic::warning(format!(
            "the config names another class, so the base's {head} is not asked for"
        )));
    }
    route.circuit = std::mem::take(&mut route.circuit).then(fit.renaming(&extras))?;
    let to_fill: Vec<_> =
        absent.to_fill.iter().map(|(name, tensor)| (name.to_string(), tensor.shape().to_vec())).collect();
    super::fill(&mut route.checkpoint, &mut route.circuit, &to_fill)?;
    route.filled = to_fill.into_iter().map(|(name, _)| name).collect();
    Ok(())
}

/// The outputs that the base lacks.
#[derive(Default)]
struct Extras<'a> {
    /// By the output that each is another name for.
    ties: HashMap<&'a str, Vec<&'a str>>,
    kept: Vec<(&'a str, &'a Stored)>,
    buffers: Vec<(&'a str, &'a Stored)>,
    unexplained: Vec<(&'a str, &'a Stored)>,
    /// Whether the head of another class is among those kept.
    has_head: bool,
    /// The part of the prefix that is a wrapper's. The rest is the name of the trunk within that class.
    wrapper: &'a str,
}

/// The base's tensors that the outputs lack.
#[derive(Default)]
struct Absent<'a> {
    to_fill: Vec<(&'a str, &'a Stored)>,
    other_head: Vec<&'a str>,
    missing: Vec<(&'a str, &'a Stored)>,
}

impl Absent<'_> {
    fn refusal(&self) -> Option<Error> {
        let glob = text::folded(self.missing.first()?.0);
        let names = text::list_folded(self.missing.iter().map(|(name, _)| *name), 8);
        Some(err!(Map, "the checkpoint lacks {names}, which the base has").help(format!(
            "the save may be incomplete; only if they were frozen, or the model's class does not use them, \
             take them from the base, as with --fill '{glob}'"
        )))
    }
}

/// Where what is extra could be what is missing, to fill the one and drop the other would undo the training.
fn renamed_refusal(extras: &Extras, absent: &Absent) -> Option<Error> {
    let lacking = || absent.missing.iter().chain(&absent.to_fill);
    let shapes: HashSet<&[u64]> = lacking().map(|(_, tensor)| tensor.shape()).collect();
    let elements = |tensors: &mut dyn Iterator<Item = &(&str, &Stored)>| {
        tensors.fold(0u64, |sum, (_, tensor)| sum.saturating_add(tensor.view.elements()))
    };
    let is_alike = extras.unexplained.iter().any(|(_, tensor)| shapes.contains(tensor.shape()))
        || !shapes.is_empty() && elements(&mut lacking()) == elements(&mut extras.unexplained.iter());
    let ours = text::list_folded(extras.unexplained.iter().map(|(name, _)| *name), 4);
    let theirs = text::list_folded(lacking().map(|(name, _)| *name), 4);
    let error = err!(Map, "the checkpoint lacks {theirs}, and has {ours}, which the base lacks")
        .note("these may be the same tensors: transformers 5 names some differently in memory and in its files")
        .help(
            "if they are a transformers model's own names, use --config FOLDER in place of --base, with --select for \
             a wrapper's prefix; otherwise they need a map",
        );
    is_alike.then_some(error)
}

impl<'a> Fit<'a> {
    fn may_tie(config: &Value) -> bool {
        ![&config["tie_word_embeddings"], &config["text_config"]["tie_word_embeddings"]].contains(&&Value::Bool(false))
    }

    fn has_a_row_for_each_token(config: &Value, tensor: &Stored) -> bool {
        vocabulary(config).is_some() && tensor.shape().first().copied() == vocabulary(config)
    }

    /// Whether two tensors of one model are one, as far as a sample tells.
    fn are_tied(config: &Value, a: &Stored, b: &Stored) -> Result<bool> {
        if a.is_alias_of(b) || (a.dtype, a.shape()) != (b.dtype, b.shape()) {
            return Ok(a.is_alias_of(b));
        }
        let is_candidate = Self::may_tie(config) && Self::has_a_row_for_each_token(config, a);
        Ok(is_candidate && sample::sample(a)? == sample::sample(b)?)
    }

    /// A saver that keeps one name of a tie may have kept another than the base's.
    fn pair_tied_names(&mut self) {
        let mut unpaired = Vec::new();
        for (name, tensor) in std::mem::take(&mut self.extra) {
            let is_tie = Self::may_tie(self.config)
                && Self::has_a_row_for_each_token(self.config, tensor)
                && name.starts_with(self.prefixes.removed)
                && self.shared.values().all(|(_, other)| other.shape() != tensor.shape());
            let is_owner = |(key, (_, theirs)): &(&String, &(&str, &Stored))| {
                !self.shared.contains_key(*key)
                    && Self::has_a_row_for_each_token(&self.base.config, theirs)
                    && theirs.shape()[1..] == tensor.shape()[1..]
            };
            match is_tie.then(|| self.theirs.iter().find(is_owner)).flatten() {
                Some((key, &(owner, _))) => {
                    self.renamed.insert(name, owner);
                    self.shared.insert(key.clone(), (name, tensor));
                }
                None => unpaired.push((name, tensor)),
            }
        }
        self.extra = unpaired;
    }

    fn sort_extras(&self) -> Result<Extras<'a>> {
        let mut by_shape = HashMap::<&[u64], Vec<(&str, &Stored)>>::new();
        for &(name, tensor) in self.shared.values() {
            by_shape.entry(tensor.shape()).or_default().push((name, tensor));
        }
        // The base has no tensor for a head that it ties.
        let was_untied = !Self::may_tie(self.config) && Self::may_tie(&self.base.config);
        let mut extras = Extras { wrapper: self.wrapper(), ..Extras::default() };
        'next: for &(name, tensor) in &self.extra {
            let is_head = self.is_head(name, extras.wrapper);
            extras.has_head |= is_head;
            let is_vocabulary = Self::has_a_row_for_each_token(self.config, tensor);
            if self.leftovers.keep.is_match(name) || was_untied && is_vocabulary {
                extras.kept.push((name, tensor));
                continue;
            }
            if is_buffer(name) {
                extras.buffers.push((name, tensor));
                continue;
            }
            for &(owner, other) in by_shape.get(tensor.shape()).into_iter().flatten().take(64) {
                if Self::are_tied(self.config, tensor, other)? {
                    extras.ties.entry(owner).or_default().push(name);
                    continue 'next;
                }
            }
            if is_head { &mut extras.kept } else { &mut extras.unexplained }.push((name, tensor));
        }
        Ok(extras)
    }

    fn is_head(&self, name: &str, wrapper: &str) -> bool {
        let is_outside_layers = name.strip_prefix(wrapper).is_some_and(|rest| !rest.split('.').any(text::is_number));
        self.is_other_class && !is_without_head(self.config) && is_outside_layers && !is_buffer(name)
    }

    /// If the base is stored as a bare trunk, the last part of the prefix is the trunk's name, and the head is beside it.
    fn wrapper(&self) -> &'a str {
        let Prefixes { removed, added } = self.prefixes;
        let outer = &removed[..removed.trim_end_matches('.').rfind('.').map_or(0, |dot| dot + 1)];
        let has_head_under = |prefix: &str| self.extra.iter().any(|(name, _)| self.is_head(name, prefix));
        if added.is_empty() && !has_head_under(removed) && has_head_under(outer) { outer } else { removed }
    }

    /// With `has_other_head`, the base's own head is not asked for.
    fn sort_missing(&self, has_other_head: bool) -> Result<Absent<'a>> {
        let trunk: HashSet<&str> = self.shared.keys().map(|name| first_part(name)).collect();
        let mut present = HashMap::<&[u64], Vec<&Stored>>::new();
        for name in self.shared.keys() {
            present.entry(self.theirs[name].1.shape()).or_default().push(self.theirs[name].1);
        }
        let mut absent = Absent::default();
        'next: for (_, &(name, tensor)) in self.theirs.iter().filter(|(name, _)| !self.shared.contains_key(*name)) {
            for other in present.get(tensor.shape()).into_iter().flatten().take(64) {
                if Self::may_tie(self.config) && Self::are_tied(&self.base.config, tensor, other)? {
                    continue 'next;
                }
            }
            if self.leftovers.fill.is_match(name) {
                absent.to_fill.push((name, tensor));
            } else if self.is_other_class && has_other_head && !trunk.contains(first_part(name)) {
                absent.other_head.push(name);
            } else if !is_buffer(name) && !self.leftovers.drop.is_match(name) {
                absent.missing.push((name, tensor));
            }
        }
        Ok(absent)
    }

    fn misshapen(&self) -> Option<Error> {
        let (old, new) = (vocabulary(&self.base.config), vocabulary(self.config));
        let mut changes = HashSet::new();
        changed_sizes(&self.base.config, self.config, &mut changes);
        let fits = |(&theirs, &ours): (&u64, &u64)| ours == theirs || changes.contains(&(theirs, ours));
        let mut wrong = Vec::new();
        for (key, &(name, tensor)) in &self.shared {
            let (theirs, ours) = (self.theirs[key].1.shape(), tensor.shape());
            let has_old_vocabulary = old != new && new.is_some() && old.is_some() && ours.first().copied() == old;
            let is_fitting = theirs.len() == ours.len() && theirs.iter().zip(ours).all(fits) && !has_old_vocabulary;
            if !is_fitting && !is_buffer(name) {
                wrong.push((name, theirs, ours));
            }
        }
        let &(name, theirs, ours) = wrong.first()?;
        let elements = |shape: &[u64]| shape.iter().product::<u64>().max(1);
        let help = if theirs == ours {
            format!("the config has a vocab_size of {}; correct it", new.unwrap_or(0))
        } else if theirs.first().copied() == old && ours.len() == theirs.len() && ours[0] > theirs[0] {
            format!("if tokens were added, state the new size with --from-set vocab_size={}", ours[0])
        } else if elements(theirs) > elements(ours) && elements(theirs).is_multiple_of(elements(ours)) {
            let parts = elements(theirs) / elements(ours);
            format!("this is 1/{parts} of the whole: it may be one rank's share, and the other ranks' files missing")
        } else {
            "check that --base is the model that training started from, and the config this model's".into()
        };
        let error = err!(Map, "{name} has the wrong shape: it is {ours:?}, and {theirs:?} in the base").help(help);
        Some(error.note(format!("shapes differ for {}", text::list_folded(wrong.iter().map(|(name, ..)| *name), 8))))
    }

    fn refusal(&self, extras: &Extras) -> Option<Error> {
        let &(first, tensor) = extras.unexplained.first()?;
        let names = text::list_folded(extras.unexplained.iter().map(|(name, _)| *name), 8);
        let help = if Self::has_a_row_for_each_token(self.config, tensor) && Self::may_tie(self.config) {
            "if the head was trained apart from the embedding, add --from-set tie_word_embeddings=false".into()
        } else {
            let glob = text::folded(first);
            format!("check --base; only if the model can do without it, add --keep '{glob}' or --drop '{glob}'")
        };
        Some(err!(Map, "the checkpoint has {names}, which the base lacks").help(help))
    }

    /// From the outputs to what is written.
    fn renaming(&self, extras: &Extras) -> Circuit {
        let new_name = |name: &str| match (self.renamed.get(name), name.strip_prefix(extras.wrapper)) {
            (Some(owner), _) => format!("{}{owner}", &self.prefixes.removed[extras.wrapper.len()..]),
            (None, Some(rest)) => format!("{}{rest}", self.prefixes.added),
            (None, None) => name.into(),
        };
        let mut circuit = Circuit::default();
        for (name, tensor) in self.shared.values().chain(&extras.kept) {
            let copies = [name].into_iter().chain(extras.ties.get(name).into_iter().flatten());
            let from = copies.map(|name| Slot::from(*name)).collect();
            circuit.pass_through(from, vec![new_name(name).as_str().into()], tensor.shape(), "--base");
        }
        for (name, tensor) in &extras.buffers {
            circuit.discard((*name).into(), tensor.shape(), "--base");
        }
        circuit
    }
}

fn vocabulary(config: &Value) -> Option<u64> {
    config["vocab_size"].as_u64().or(config["text_config"]["vocab_size"].as_u64())
}

/// The old and new value of each size that the two configs give differently.
fn changed_sizes(old: &Value, new: &Value, changes: &mut HashSet<(u64, u64)>) {
    for (key, value) in new.as_object().into_iter().flatten() {
        match (&old[key], value) {
            (before, Value::Object(labels)) if key == "id2label" => {
                changes.insert((before.as_object().map_or(2, serde_json::Map::len) as u64, labels.len() as u64));
            }
            (before, Value::Object(_)) => changed_sizes(before, value, changes),
            (before, _) => changes.extend(before.as_u64().zip(value.as_u64())),
        }
    }
}
