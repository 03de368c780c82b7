//! What a checkpoint is, from its headers alone.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::table;
use crate::convert::reading::{self, Reading};
use crate::convert::{Input, Options, identify};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::io::Inputs;
use crate::mesh::{Axes, Grid, Mesh};
use crate::text;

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
    /// The built-in maps that fit.
    maps: Vec<String>,
    pub warnings: Vec<Diagnostic>,
}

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
    let built_in = crate::convert::known::all(crate::compile::Library::built_in()?)?;
    let programs = identify::candidates(&built_in, checkpoint, &listing, options, None)?;
    let facts = reading::facts(checkpoint, &listing, &checkpoint.config, &options.from_set);
    let likely = programs.iter().filter(|program| program.has_evidence(facts, true).unwrap_or(false));
    let fits: Vec<Reading> = likely
        .filter_map(|program| {
            Reading::attempt(program, checkpoint, &listing, options, false).ok().filter(Reading::fits)
        })
        .collect();
    let faults = checkpoint.faults(|_| true).into_iter().map(Error::into_warning);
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
        warnings: checkpoint.warnings.iter().cloned().chain(faults).collect(),
    })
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
            ("maps", Some(if self.maps.is_empty() { "no built-in map fits".into() } else { self.maps.join(", ") })),
        ];
        let facts: Vec<_> = facts.into_iter().filter_map(|(key, value)| Some(vec![key.into(), value?])).collect();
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
