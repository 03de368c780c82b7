//! Finds the way from a checkpoint's names to those of its base model.

use std::collections::HashMap;

use indexmap::IndexMap;

use crate::error::Result;
use crate::format::Stored;
use crate::store::Checkpoint;
use crate::text;

/// transformers reads the first spelling as the second.
const OLD_SPELLINGS: [[&str; 2]; 4] = [
    [".gamma", ".weight"],
    [".beta", ".bias"],
    [".weight_g", ".parametrizations.weight.original0"],
    [".weight_v", ".parametrizations.weight.original1"],
];

fn respelled(name: &str) -> String {
    let found = OLD_SPELLINGS.iter().find_map(|[old, new]| Some(format!("{}{new}", name.strip_suffix(old)?)));
    found.unwrap_or(name.into())
}

/// What leads from a checkpoint's names to the base's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Prefixes<'a> {
    pub removed: &'a str,
    pub added: &'a str,
}

impl<'a> Prefixes<'a> {
    /// Those under which most names are the base's. It is an error if two sets of tensors fit about as well.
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
            for added in starts_of.get(&respelled(rest)).into_iter().flatten().take(16) {
                *votes.entry(Self { removed, added }).or_default() += 1;
            }
        }
        let mut ways: Vec<(Self, usize)> = votes.into_iter().collect();
        ways.sort_by_key(|(way, count)| (std::cmp::Reverse(*count), way.removed.len(), *way));
        let Some(&(best, most)) = ways.first() else { return Ok(Self::default()) };
        let mut sets = vec![best.removed];
        for (way, _) in ways.iter().take_while(|(_, count)| 2 * count > most).take(64) {
            if !sets.iter().any(|known| known.starts_with(way.removed) || way.removed.starts_with(known)) {
                sets.push(way.removed);
            }
        }
        if sets.len() > 1 {
            let flags = sets.iter().map(|prefix| format!("--drop '{prefix}*'"));
            return Err(err!(Usage, "several sets of tensors fit the base, under {}", text::list(&sets, 4))
                .help(format!("leave out all but the model: {}", text::list(flags, 4))));
        }
        Ok(best)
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
