//! Writes the map between two layouts of one model, from their values. It consults no built-in map.
//!
//! `model` undoes the numbering of stages and expert ranks, and `links` finds which tensors share values. `search`
//! has `operations` tried on those, and `rule` widens each success to all layers. The map that `writing` makes of the
//! rules is then run in full against B.

mod facts;
mod layout;
mod leftovers;
mod links;
mod model;
mod names;
mod operations;
mod outline;
mod regrouping;
mod rule;
mod search;
mod sizes;
mod writing;

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::compare::{Tolerance, distance};
use crate::compile::IDENTITY;
use crate::convert::{Input, Lowered, Map, Options, Route, encoded};
use crate::error::{Code, Diagnostic, Result, printable};
use crate::io::{Inputs, Location};
use crate::mesh::Grid;
use crate::store::Checkpoint;
use crate::{runtime, text};
use leftovers::Leftovers;
use model::Model;
use operations::Pair;
use writing::{Draft, Form};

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
    /// A's tensors that it drops: empty ones, copies, and others only if B lacks nothing.
    dropped: Vec<String>,
    /// How many of those, at the front, are empty.
    #[serde(skip)]
    empty: usize,
    /// A's tensors that found no match. It has no rule for them.
    unmatched: Vec<String>,
    has_layout: bool,
    /// Whether the checkpoint that it starts from has a config, without which no layout can be applied.
    #[serde(skip)]
    has_config: bool,
    /// What `--to` and `--from` know it by, if it has a layout.
    framework: String,
    pub warnings: Vec<Diagnostic>,
    #[serde(skip)]
    pub files_read: Vec<Location>,
}

/// `file` is where the map is going, which gives the framework its name.
pub fn infer(paths: [&Path; 2], file: Option<&Path>, options: &Options) -> Result<Inference> {
    let mut a = Input::open(paths[0], options, Inputs::default())?;
    let mut b = Input::open(paths[1], &options.for_another(), Inputs::default())?;
    let reversed = b.checkpoint.mesh != Grid::WHOLE;
    if reversed {
        std::mem::swap(&mut a, &mut b);
        if let Some(config) = &options.config {
            a.checkpoint.config = config.clone();
        }
    }
    if b.checkpoint.mesh != Grid::WHOLE {
        return Err(err!(Usage, "both checkpoints are sharded")
            .help("one has to be whole; infer a map from each to a whole one"));
    }
    if a.checkpoint.awaits_grid {
        a.checkpoint = a.checkpoint.on_grid(a.checkpoint.degrees)?;
    }
    let (source, target) = (&a.checkpoint, &b.checkpoint);
    if let Some(name) = source.weights.names().chain(target.weights.names()).find(|name| !names::is_spellable(name)) {
        return Err(err!(Usage, "a map cannot hold the name `{name}`")
            .note("a name there has no space or control character, and none of { } $ * : # , = \" ( ) [ ]")
            .help("rename that tensor where the checkpoint is made"));
    }
    let stem = file.and_then(Path::file_stem).and_then(|stem| stem.to_str());
    let is_a_name = |stem: &&str| *stem != IDENTITY && stem.chars().all(|c| text::is_word_character(c) || c == '-');
    let inference = between(source, target, stem.filter(is_a_name).unwrap_or("source"), options)?;
    for input in [&a, &b] {
        input.files.verify_checksums()?;
        input.files.check_unchanged()?;
    }
    Ok(Inference { reversed, files_read: [a.files.locations(), b.files.locations()].concat(), ..inference })
}

fn between(source: &Checkpoint, target: &Checkpoint, framework: &str, options: &Options) -> Result<Inference> {
    let (whole, resources) = (Model::of(target, None)?, &options.resources);
    let pair = Pair { source: &Model::of(source, Some(&whole))?, target: &whole };
    let mut rules = search::rules(pair, &links::find(pair, resources)?, &resources.progress)?;
    // Norms of ones, and biases of zeros, are equal in unrelated models too.
    if !rules.iter().any(|rule| rule.is_telling) {
        return Ok(Inference {
            unexplained: target.weights.names().map(String::from).collect(),
            ..Inference::default()
        });
    }
    facts::settle_groups(&mut rules, source);
    let leftovers = Leftovers::of(pair, &rules, resources)?;
    let draft = Draft { pair, source, rules: &rules, leftovers: &leftovers, framework };
    let given: usize = rules.iter().flat_map(|rule| &rule.instances).map(|instance| instance.to.concat().len()).sum();

    let options = &Options { resources: resources.clone(), ..Options::default() };
    let has_config = source.config.is_object();
    let mut has_layout = has_config && [source, target].iter().all(|side| encoded::quantisation(side).is_none());
    let mut lowered = None;
    // A layout refuses a map that leaves some of its tensors out, so a partial map is run without it.
    if has_layout && given == whole.parts.len() {
        lowered = lower(&draft, Form { has_layout, drops_others: true }, options).ok();
        has_layout = lowered.is_some();
    }
    let lowered = lowered.map_or_else(|| lower(&draft, Form { has_layout: false, drops_others: true }, options), Ok)?;
    let unexplained = disagreements(lowered, target, options)?;

    let exact = unexplained.is_empty();
    let names = |parts: &[usize]| -> Vec<String> {
        parts.iter().map(|part| pair.source.parts[*part].name.clone()).collect::<IndexSet<_>>().into_iter().collect()
    };
    let (mut dropped, mut unmatched) = (names(&leftovers.empty), names(&leftovers.others));
    let empty = dropped.len();
    if !has_layout {
        dropped.extend(names(&leftovers.copies.iter().map(|(part, _)| *part).collect::<Vec<_>>()));
    }
    if exact {
        dropped.append(&mut unmatched);
    }
    let mut map = draft.text(Form { has_layout, drops_others: exact })?;
    if !exact {
        map += &format!("\n# Incomplete. Not explained: {}\n", folded(&unexplained));
    }
    if !unmatched.is_empty() {
        map += &format!("# These need rules too: {}\n", folded(&unmatched));
    }
    let wrong: HashSet<&String> = unexplained.iter().collect();
    let proven = target.weights.tensors.keys().filter(|slot| !wrong.contains(&slot.name)).count();
    // Expert ranks that are taken for tensor ranks look like one tensor that is split into several experts.
    let is_suspect = !exact || rules.iter().any(|rule| rule.gives_several_numbers(pair));
    let mut warnings = Vec::from_iter(if is_suspect { source.hint_of_expert_ranks() } else { None });
    if facts::holds_only_at_this_tp(&rules, source) {
        let warning =
            err!(Map, "a fused tensor has as many groups as ranks, so the map is tied to tp {}", source.mesh.tp)
                .note("each rank may fuse its own share instead, which only other degrees would show")
                .help("infer it with a config, from a model that has more key and value heads than ranks");
        warnings.push(warning.into_warning());
    }
    let map = Some(map);
    Ok(Inference {
        map,
        exact,
        proven,
        unexplained,
        dropped,
        empty,
        unmatched,
        has_layout,
        has_config,
        framework: framework.into(),
        warnings,
        ..Inference::default()
    })
}

fn lower(draft: &Draft, form: Form, options: &Options) -> Result<Lowered> {
    Lowered::new(&Route::apply(draft.source, &Map::parse(&draft.text(form)?)?, options)?, options)
}

/// Runs the map, and returns the names on which its output and `target` disagree.
fn disagreements(lowered: Lowered, target: &Checkpoint, options: &Options) -> Result<Vec<String>> {
    let help =
        "if these ranks have different layers or experts, state the degrees with --from-tp, --from-pp and --from-ep";
    runtime::run(&lowered.checks(false), &options.resources)
        .map_err(|error| if error.code() == Code::CopiesDiffer { error.help(help) } else { error })?;
    let mut outputs: IndexMap<_, _> = lowered.outputs.into_iter().collect();
    let mut wrong = Vec::new();
    for (slot, wanted) in &target.weights.tensors {
        let is_right = match outputs.swap_remove(slot) {
            Some(ours) if (ours.dtype, ours.shape()) == (wanted.dtype, wanted.shape()) => {
                distance(&ours, wanted, Tolerance::default(), &options.resources)?.unequal == 0
            }
            _ => false,
        };
        if !is_right {
            wrong.push(slot.name.clone());
        }
    }
    Ok(wrong.into_iter().chain(outputs.into_keys().map(|slot| slot.name)).collect())
}

fn folded(names: &[String]) -> String {
    printable(&text::list_folded(names.iter().map(String::as_str), 12))
}

impl fmt::Display for Inference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(map) = &self.map else {
            return f.write_str("no match: the checkpoints have no values in common. If one was trained from the other, `mapc diff` compares close values");
        };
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
        match (self.has_layout, self.has_config) {
            (true, _) => write!(f, "\nin a folder for --maps, it is the framework `{}`", self.framework)?,
            (false, true) => f.write_str("\nit has no layout, since none could be drafted that fits")?,
            (false, false) => f.write_str("\nit has no layout; with --config, one is drafted")?,
        }
        if self.empty > 0 {
            write!(f, "\ndropped {}", text::count(self.empty, "empty tensor"))?;
        }
        if let needless @ [_, ..] = &self.dropped[self.empty..] {
            write!(f, "\ndropped, as the other checkpoint needs none of their values: {}", folded(needless))?;
        }
        if !self.exact {
            write!(f, "\nnot explained: {}", folded(&self.unexplained))?;
        }
        if !self.unmatched.is_empty() {
            write!(f, "\nnot matched, and so without a rule: {}", folded(&self.unmatched))?;
        }
        Ok(())
    }
}
