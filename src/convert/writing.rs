//! The way from a layout to a framework's tensors, and the store for them.

use super::namesake::{divergence, namesake};
use crate::compile::{self, Compiled, Facts, Program};
use crate::error::Result;
use crate::mesh::Grid;
use crate::store::{self, Store};
use crate::text;

/// The circuit from the layout to `program`'s framework, and the store for it.
pub fn write(program: &Program, facts: Facts) -> Result<(Compiled, &'static dyn Store)> {
    let format = facts.format;
    let facts =
        Facts { format: format.and_then(store::named).and_then(|store| store.traits().extends).or(format), ..facts };
    let choose = |usual: Option<&str>| store::choose(usual, format, facts.degrees);
    let is_whole = |usual: Option<&str>| choose(usual).is_ok_and(|store| store.traits().joins_ranks);
    let mut compiled = compile::write(program, facts, &is_whole)?;
    if let Some(built_in) = namesake(program)?
        && let Ok(theirs) = compile::write(&built_in, facts, &is_whole).and_then(Compiled::checked)
    {
        let inverse = |compiled: &Compiled| Compiled {
            circuit: compiled.circuit.clone().inverse(),
            faulty: compiled.faulty.clone(),
            ..Compiled::default()
        };
        compiled.warnings.extend(divergence(program, &inverse(&compiled), &inverse(&theirs)));
    }
    let compiled = compiled.checked().map_err(|error| error.help_or_keep(working_degrees(program, facts)))?;
    // An axis may split the output by its default, with no degree given.
    let store = store::choose(compiled.store_name(), format, compiled.circuit.outputs.mesh)?;
    Ok((compiled, store))
}

/// If one degree is at fault, the values that it could have.
fn working_degrees(program: &Program, facts: Facts) -> Option<String> {
    type Field = fn(&mut Grid) -> &mut u32;
    let axes: [(&str, Field); 4] = [
        ("tp", |mesh| &mut mesh.tp),
        ("pp", |mesh| &mut mesh.pp),
        ("ep", |mesh| &mut mesh.ep),
        ("vp", |mesh| &mut mesh.vp),
    ];
    let mut advice = Vec::new();
    for (name, field) in axes {
        let asked = *field(&mut { facts.degrees });
        if asked == 1 {
            continue;
        }
        let works = |mut degrees: Grid, degree: u32| {
            *field(&mut degrees) = degree;
            compile::can_write(program, Facts { degrees, ..facts })
        };
        // The other degrees stay as they were asked for, unless one of them is at fault too.
        let is_at_fault = |others: &Grid| works(*others, 1) && !works(*others, asked);
        if let Some(others) = [facts.degrees, Grid::WHOLE].into_iter().find(is_at_fault) {
            let degrees = (1..=128).filter(|degree| works(others, *degree));
            advice.push(format!("--{name} can be {}", text::list(degrees.take(17), 16)));
        }
    }
    (!advice.is_empty()).then(|| advice.join("; "))
}
