//! Writes the map between two layouts of one model, from their values. It consults no built-in map.
//!
//! `links` finds which tensors share values, `search` tries rules on one layer of each kind, and the map
//! that `writing` makes of them is then run in full against B.

mod links;
mod search;
mod writing;

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use indexmap::IndexMap;
use serde::Serialize;

use super::compare::{Tolerance, distance};
use crate::convert::{Input, Lowered, Map, Options, Route};
use crate::error::{Result, is_unprintable, printable};
use crate::io::{Inputs, Location};
use crate::mesh::Grid;
use crate::store::Checkpoint;
use crate::{runtime, text};

#[derive(Default, Serialize)]
pub struct Inference {
    /// Nothing, if the checkpoints have no tensor in common.
    pub map: Option<String>,
    /// Whether running it gives every tensor of B, bit for bit.
    pub exact: bool,
    /// It leads from B to A, because only B is sharded.
    reversed: bool,
    proven: usize,
    /// B's tensors that it does not give, or gives wrongly.
    unexplained: Vec<String>,
    /// A's tensors that it drops.
    dropped: Vec<String>,
    #[serde(skip)]
    pub files_read: Vec<Location>,
}

pub fn infer(paths: [&Path; 2], options: &Options) -> Result<Inference> {
    let mut a = Input::open(paths[0], options, Inputs::default())?;
    let mut b = Input::open(
        paths[1],
        &Options { resources: options.resources.clone(), ..Options::default() },
        Inputs::default(),
    )?;
    let reversed = b.checkpoint.mesh != Grid::WHOLE;
    if reversed {
        std::mem::swap(&mut a, &mut b);
    }
    if b.checkpoint.mesh != Grid::WHOLE {
        return Err(err!(Usage, "both checkpoints are sharded")
            .help("one has to be whole; infer a map from each to a whole one"));
    }
    let (source, target) = (&a.checkpoint, &b.checkpoint);
    if let Some(name) = source.weights.names().chain(target.weights.names()).find(|name| name.contains(is_unprintable))
    {
        return Err(err!(Usage, "the name `{name}` has a control character, which a map cannot hold")
            .help("rename that tensor where the checkpoint is made"));
    }
    let rules = search::rules(source, target, &links::find(source, target, &options.resources)?)?;
    // Norms of ones, and biases of zeros, are equal in unrelated models too.
    if !rules.iter().any(|rule| rule.is_telling) {
        return Ok(Inference {
            unexplained: target.weights.names().map(String::from).collect(),
            ..Inference::default()
        });
    }
    let claimed: HashSet<&str> = rules.iter().flat_map(|rule| &rule.claims).map(String::as_str).collect();
    let dropped: Vec<String> =
        source.listing().tensors.into_keys().filter(|name| !claimed.contains(name.as_str())).collect();
    let mut map = writing::map(&rules, &dropped, &claimed, &source.config)?;
    let unexplained = prove(&map, source, target, options)?;
    [&a, &b]
        .iter()
        .try_for_each(|input| input.files.verify_checksums().and_then(|()| input.files.check_unchanged()))?;
    if !unexplained.is_empty() {
        map += &format!(
            "\n# Incomplete. Not explained: {}\n",
            printable(&text::list_folded(unexplained.iter().map(String::as_str), 12))
        );
    }
    let proven = target.weights.tensors.keys().filter(|slot| !unexplained.contains(&slot.name)).count();
    let files_read = [a.files.locations(), b.files.locations()].concat();
    Ok(Inference { files_read, map: Some(map), exact: unexplained.is_empty(), reversed, proven, unexplained, dropped })
}

/// Runs the map, and returns the names on which its output and `target` disagree.
fn prove(map: &str, source: &Checkpoint, target: &Checkpoint, options: &Options) -> Result<Vec<String>> {
    let (map, options) = (Map::parse(map)?, &Options { resources: options.resources.clone(), ..Options::default() });
    let lowered = Lowered::new(&Route::apply(source, &map, options)?, options)?;
    runtime::run(&lowered.checks(false), &options.resources)?;
    let mut outputs: IndexMap<_, _> = lowered.outputs.into_iter().collect();
    let mut wrong = Vec::new();
    for (slot, wanted) in &target.weights.tensors {
        let ours =
            outputs.swap_remove(slot).filter(|ours| (ours.dtype, ours.shape()) == (wanted.dtype, wanted.shape()));
        if ours
            .map(|ours| distance(&ours, wanted, Tolerance::default(), &options.resources))
            .transpose()?
            .is_none_or(|apart| apart.unequal > 0)
        {
            wrong.push(slot.name.clone());
        }
    }
    Ok(wrong.into_iter().chain(outputs.into_keys().map(|slot| slot.name)).collect())
}

impl fmt::Display for Inference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(map) = &self.map else {
            return f.write_str("no match: the checkpoints have no values in common. If one was trained from the other, `mapc diff` compares close values");
        };
        let folded = |names: &[String]| printable(&text::list_folded(names.iter().map(String::as_str), 12));
        let verdict = if self.exact { "an exact map" } else { "a partial map" };
        write!(
            f,
            "{verdict} of {}: run in full, it gives {} bit for bit",
            text::count(map.lines().count(), "line"),
            text::count(self.proven, "tensor")
        )?;
        if self.reversed {
            f.write_str("\nit leads from B, which is sharded, to A; apply it with --reverse to go from A to B")?;
        }
        if !self.dropped.is_empty() {
            write!(f, "\ndropped, as nothing else needs their values: {}", folded(&self.dropped))?;
        }
        if !self.exact {
            write!(f, "\nnot explained: {}", folded(&self.unexplained))?;
        }
        Ok(())
    }
}
