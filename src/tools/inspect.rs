//! What a checkpoint is, from its headers alone.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::table;
use crate::compile::{self, Facts, Program};
use crate::convert::known::Known;
use crate::convert::reading::{self, Reading};
use crate::convert::{Input, Options, identify};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::io::Inputs;
use crate::mesh::{Axes, Grid, Mesh};
use crate::store::Checkpoint;
use crate::{text, threads};

#[derive(Serialize)]
pub struct Inspection {
    store: &'static str,
    description: String,
    mesh: Mesh,
    axes: Axes,
    step: Option<u64>,
    model_type: Option<String>,
    /// Of what the ranks hold, replicas included.
    elements: u64,
    bytes: u64,
    /// Bytes of each.
    dtypes: IndexMap<String, u64>,
    tensors: Vec<Kind>,
    /// The maps that fit.
    maps: Vec<String>,
    /// The files on the search path that those are written in.
    map_files: Vec<String>,
    /// For each map that can split the model, the degrees that each axis can have while the others are 1.
    splits: Splits,
    pub warnings: Vec<Diagnostic>,
}

type Splits = IndexMap<String, IndexMap<&'static str, Vec<u32>>>;

/// Tensors that differ only in the numbers in their names, or in their rank.
#[derive(Serialize)]
struct Kind {
    name: String,
    /// For GGUF's blocks, the name of their type.
    dtype: String,
    shape: Vec<u64>,
    names: usize,
    copies: usize,
}

pub fn inspect(path: &Path, options: &Options) -> Result<Inspection> {
    let mut input = Input::open_as_it_is(path, options, Inputs::default())?;
    input.read_plan()?;
    let (checkpoint, listing) = (&input.checkpoint, input.checkpoint.listing());
    let (mut kinds, mut dtypes) =
        (IndexMap::<_, (IndexSet<&str>, usize)>::new(), BTreeMap::<(DType, String), u64>::new());
    let mut elements = 0u64;
    for (slot, tensor) in &checkpoint.weights.tensors {
        let (dtype, stored) =
            checkpoint.packings.get(&slot.name).cloned().unwrap_or((tensor.dtype.to_string(), tensor.bytes()));
        let (names, copies) = kinds.entry((text::folded(&slot.name), dtype.clone(), tensor.shape())).or_default();
        names.insert(&slot.name);
        *copies += 1;
        let bytes = dtypes.entry((tensor.dtype, dtype)).or_default();
        *bytes = bytes.saturating_add(stored);
        elements = elements.saturating_add(tensor.view.elements());
    }
    let tensors = kinds.into_iter().map(|((folded, dtype, shape), (names, copies))| Kind {
        name: if names.len() == 1 { names[0].into() } else { folded },
        dtype,
        shape: shape.to_vec(),
        names: names.len(),
        copies,
    });
    let known = input.known()?;
    let programs = identify::candidates(&known, checkpoint, &listing, options, None)?;
    let facts = reading::facts(checkpoint, &listing, &checkpoint.config, &options.from_set);
    let likely = programs.iter().filter(|program| program.has_evidence(facts, true).unwrap_or(false));
    let fits: Vec<Reading> = likely
        .filter_map(|program| {
            Reading::attempt(program, checkpoint, &listing, options, false).ok().filter(Reading::fits)
        })
        .collect();
    let faults = checkpoint.faults(|_| true).into_iter().map(Error::into_warning);
    let hint = if fits.is_empty() { checkpoint.hint_of_expert_ranks() } else { None };
    let degrees = fits.first().map_or(checkpoint.degrees, |reading| reading.checkpoint.degrees);
    Ok(Inspection {
        store: checkpoint.store.traits().name,
        description: checkpoint.description.clone(),
        mesh: degrees.mesh(),
        axes: degrees.further_axes(),
        step: checkpoint.step,
        model_type: fits.first().map_or(&checkpoint.config, |reading| &reading.config)["model_type"]
            .as_str()
            .map(String::from),
        elements,
        bytes: dtypes.values().fold(0, |sum, bytes| sum.saturating_add(*bytes)),
        tensors: tensors.collect(),
        dtypes: dtypes.into_iter().map(|((_, name), bytes)| (name, bytes)).collect(),
        maps: input.saved_with.as_ref().map_or_else(
            || fits.iter().map(|reading| reading.program.name().into()).collect(),
            |plan| vec![plan.map.name.clone()],
        ),
        map_files: input.search.among(fits.iter().flat_map(|reading| reading.program.files())),
        splits: splits(&programs, &known, &fits, checkpoint)?,
        warnings: checkpoint.warnings.iter().cloned().chain(faults).chain(hint).collect(),
    })
}

/// Of every map to a layout that is for the model. Its tensors need not fit, since they may be quantised.
fn splits(candidates: &[Program], known: &[Known], fits: &[Reading], checkpoint: &Checkpoint) -> Result<Splits> {
    let config = fits.first().map_or(&checkpoint.config, |reading| &reading.config);
    let layouts: HashSet<&str> = if fits.is_empty() {
        candidates.iter().filter_map(Program::layout_name).collect()
    } else {
        fits.iter().filter_map(|reading| reading.program.layout_name()).collect()
    };
    let writers: Vec<&Known> =
        known.iter().filter(|one| one.name != one.layout && layouts.contains(one.layout)).collect();
    let found = threads::map(&writers, |one| {
        let possible = compile::possible_degrees(&one.program()?, Facts { config, ..Facts::default() });
        Ok((one.name.to_owned(), possible))
    })?;
    Ok(found.into_iter().filter(|(_, possible)| !possible.is_empty()).collect())
}

/// "1, 2, 4", with a long run as "1 to 61".
fn list_degrees(degrees: &[u32]) -> String {
    let mut items = Vec::new();
    for run in degrees.chunk_by(|a, b| a + 1 == *b) {
        match run {
            [first, _, _, _, .., last] => items.push(format!("{first} to {last}")),
            _ => items.extend(run.iter().map(u32::to_string)),
        }
    }
    items.join(", ")
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dtypes =
            text::list(self.dtypes.iter().map(|(dtype, bytes)| format!("{dtype} ({})", text::size(*bytes))), 8);
        let facts = [
            ("store", Some(self.description.clone())),
            ("degrees", Grid::stated(self.mesh, &self.axes).ok().map(|degrees| degrees.to_string())),
            ("step", self.step.map(|step| step.to_string())),
            ("model", Some(self.model_type.clone().unwrap_or("unknown".into()))),
            ("size", Some(format!("{}, {} elements", text::size(self.bytes), indicatif::HumanCount(self.elements)))),
            ("dtypes", Some(dtypes)),
            ("maps", Some(if self.maps.is_empty() { "no map fits".into() } else { self.maps.join(", ") })),
            (
                "",
                (!self.map_files.is_empty())
                    .then(|| format!("in {} (on the search path)", text::list(&self.map_files, 8))),
            ),
        ];
        let mut facts: Vec<_> = facts.into_iter().filter_map(|(key, value)| Some(vec![key.into(), value?])).collect();
        for (position, (map, possible)) in self.splits.iter().enumerate() {
            let axes: Vec<String> =
                possible.iter().map(|(axis, degrees)| format!("{axis} {}", list_degrees(degrees))).collect();
            let key = if position == 0 { "splits" } else { "" };
            facts.push(vec![key.into(), format!("{map}: {}", axes.join("; "))]);
        }
        let row = |kind: &Kind| {
            let names = (kind.names > 1).then(|| format!("x {}", kind.names));
            let ranks = (kind.copies > kind.names).then(|| format!("on {} ranks", kind.copies.div_ceil(kind.names)));
            vec![
                kind.name.clone(),
                kind.dtype.clone(),
                format!("{:?}", kind.shape),
                names.into_iter().chain(ranks).collect::<Vec<_>>().join(" "),
            ]
        };
        write!(f, "{}\n\n{}", table(&facts), table(&self.tensors.iter().map(row).collect::<Vec<_>>()))
    }
}
