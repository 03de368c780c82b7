//! Holds a route's outputs against the base's headers: a wrapper's prefix, and missing, extra and misshapen tensors.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::Value;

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
/// transformers reads the first spelling as the second.
const OLD_SPELLINGS: [[&str; 2]; 4] = [
    [".gamma", ".weight"],
    [".beta", ".bias"],
    [".weight_g", ".parametrizations.weight.original0"],
    [".weight_v", ".parametrizations.weight.original1"],
];

fn is_buffer(name: &str) -> bool {
    BUFFERS.iter().any(|end| name == *end || name.ends_with(&format!(".{end}")))
}

fn respelled(name: &str) -> String {
    let found = OLD_SPELLINGS.iter().find_map(|[old, new]| Some(format!("{}{new}", name.strip_suffix(old)?)));
    found.unwrap_or(name.into())
}

fn first_part(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// What leads from a checkpoint's names to the base's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Prefixes<'a> {
    pub removed: &'a str,
    added: &'a str,
}

impl<'a> Prefixes<'a> {
    /// Those under which most names are the base's. It is an error if two sets of tensors fit equally well.
    pub fn between(ours: impl Iterator<Item = &'a str>, theirs: impl Iterator<Item = &'a str>) -> Result<Self> {
        let cuts = |name: &'a str| {
            let ends = name.match_indices('.').map(|(dot, _)| dot + 1).take(4);
            [0].into_iter().chain(ends).map(move |end| name.split_at(end))
        };
        let mut starts_of = HashMap::<String, Vec<&str>>::new();
        for name in theirs {
            for (start, rest) in cuts(name).take(2) {
                starts_of.entry(respelled(rest)).or_default().push(start);
            }
        }
        let mut votes = HashMap::<Self, usize>::new();
        for (removed, rest) in ours.flat_map(cuts) {
            let starts = starts_of.get(&respelled(rest)).into_iter().flatten().take(16);
            for added in starts.filter(|added| added.is_empty() || removed.is_empty()) {
                *votes.entry(Self { removed, added }).or_default() += 1;
            }
        }
        let most = votes.values().max().copied().unwrap_or(0);
        let mut best: Vec<Self> = votes.into_iter().filter(|(_, count)| *count == most).map(|(way, _)| way).collect();
        best.sort();
        match best[..] {
            [first, _, ..] if !first.removed.is_empty() => {
                let flags = best.iter().map(|way| format!("--drop '{}*'", way.removed));
                Err(err!(
                    Usage,
                    "several sets of tensors fit the base, under {}",
                    text::list(best.iter().map(|way| way.removed), 4)
                )
                .help(format!("leave out all but the model: {}", text::list(flags, 4))))
            }
            _ => Ok(best.first().copied().unwrap_or_default()),
        }
    }

    /// The base's spelling of a name, if it is under the prefix.
    pub fn translate(self, name: &str) -> Option<String> {
        Some(respelled(&format!("{}{}", self.added, name.strip_prefix(self.removed)?)))
    }
}

/// The tensors of the base, by their names as [`Prefixes::translate`] spells them.
pub fn by_name(base: &Checkpoint) -> IndexMap<String, (&str, &Stored)> {
    base.weights.tensors.iter().map(|(slot, tensor)| (respelled(&slot.name), (slot.name.as_str(), tensor))).collect()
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
    /// The config names another class than the base's, so what lies outside their common trunk may differ.
    has_own_head: bool,
}

/// Refuses what does not fit, and makes the route give the names that the base has.
pub fn fit(route: &mut Route, base: &Checkpoint, options: &Options) -> Result<()> {
    let outputs = Lowered::weights(&route.circuit, &route.checkpoint, options)?.outputs;
    let prefixes = Prefixes::between(outputs.iter().map(|(slot, _)| slot.name.as_str()), base.weights.names())?;
    let (config, classes) = (&route.config.clone(), &base.config["architectures"]);
    let has_own_head = config["architectures"].is_array() && classes.is_array() && config["architectures"] != *classes;
    let (theirs, leftovers) = (by_name(base), options.leftovers()?);
    let mut fit =
        Fit { config, base, theirs, shared: IndexMap::new(), extra: vec![], prefixes, leftovers, has_own_head };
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
    let (extras, (to_fill, missing)) = (fit.sort_extras()?, fit.sort_missing()?);
    Error::all(fit.misshapen().into_iter().chain(missing).chain(fit.refusal(&extras)))?;

    let renaming = fit.renaming(&extras, &mut route.warnings);
    route.circuit = std::mem::take(&mut route.circuit).then(renaming)?;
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

    fn sort_extras(&self) -> Result<Extras<'a>> {
        let mut by_shape = HashMap::<&[u64], Vec<(&str, &Stored)>>::new();
        for &(name, tensor) in self.shared.values() {
            by_shape.entry(tensor.shape()).or_default().push((name, tensor));
        }
        // The base has no tensor for a head that it ties.
        let was_untied = !Self::may_tie(self.config) && Self::may_tie(&self.base.config);
        let mut extras = Extras::default();
        'next: for &(name, tensor) in &self.extra {
            let is_head = self.has_own_head && !name.split('.').any(text::is_number);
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

    /// The base's tensors that are to be filled, and the error for others that are missing.
    #[expect(clippy::type_complexity)]
    fn sort_missing(&self) -> Result<(Vec<(String, Vec<u64>)>, Option<Error>)> {
        let trunk: HashSet<&str> = self.shared.keys().map(|name| first_part(name)).collect();
        let mut present = HashMap::<&[u64], Vec<&Stored>>::new();
        for name in self.shared.keys() {
            present.entry(self.theirs[name].1.shape()).or_default().push(self.theirs[name].1);
        }
        let (mut to_fill, mut missing) = (Vec::new(), Vec::new());
        'next: for (_, &(name, tensor)) in self.theirs.iter().filter(|(name, _)| !self.shared.contains_key(*name)) {
            for other in present.get(tensor.shape()).into_iter().flatten().take(64) {
                if Self::may_tie(self.config) && Self::are_tied(&self.base.config, tensor, other)? {
                    continue 'next;
                }
            }
            let is_others_head = self.has_own_head && !trunk.contains(first_part(name));
            if self.leftovers.fill.is_match(name) {
                to_fill.push((name.to_owned(), tensor.shape().to_vec()));
            } else if !is_buffer(name) && !is_others_head && !self.leftovers.drop.is_match(name) {
                missing.push(name);
            }
        }
        let error = missing.first().map(|first| {
            err!(Map, "the checkpoint lacks {}, which the base has", text::list_folded(missing.iter().copied(), 8))
                .help(format!(
                    "the save may be incomplete; only if they were frozen, or the model's class does not use them, \
                     take them from the base, as with --fill '{}'",
                    text::folded(first)
                ))
        });
        Ok((to_fill, error))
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
    fn renaming(&self, extras: &Extras, warnings: &mut Vec<Diagnostic>) -> Circuit {
        // A part of the prefix that a kept head is outside of belongs to the model, and stays.
        let mut removed = self.prefixes.removed;
        while extras.kept.iter().any(|(name, _)| !name.starts_with(removed)) {
            removed = &removed[..removed.trim_end_matches('.').rfind('.').map_or(0, |dot| dot + 1)];
        }
        if !extras.kept.is_empty() {
            let kept = text::list_folded(extras.kept.iter().map(|(name, _)| *name), 4);
            let stays = &self.prefixes.removed[removed.len()..];
            let prefix =
                if stays.is_empty() { String::new() } else { format!(", and the others stay under `{stays}`") };
            warnings
                .push(Diagnostic::warning(format!("the base lacks {kept}, so those shapes were not checked{prefix}")));
        }
        let mut circuit = Circuit::default();
        for (name, tensor) in self.shared.values() {
            let copies = [name].into_iter().chain(extras.ties.get(name).into_iter().flatten());
            let new = format!("{}{}", self.prefixes.added, &name[removed.len()..]);
            let from = copies.map(|name| Slot::from(*name)).collect();
            circuit.pass_through(from, vec![new.as_str().into()], tensor.shape(), "--base");
        }
        for (name, tensor) in &extras.kept {
            circuit.pass_through(vec![(*name).into()], vec![name[removed.len()..].into()], tensor.shape(), "--base");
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
