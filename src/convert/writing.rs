//! The way from a layout to a framework's tensors, and the store for them.

use super::namesake::{divergence, namesake};
use crate::compile::{self, Compiled, Facts, Focus, Program};
use crate::error::Result;
use crate::store::{self, Store};

/// The circuit from the layout to `program`'s framework, and the store for it.
pub fn write(program: &Program, facts: Facts) -> Result<(Compiled, &'static dyn Store)> {
    write_beside(program, None, facts)
}

/// The same, with a warning if a user's map has the header of a built-in one and gives other bytes.
pub fn write_and_compare(program: &Program, facts: Facts) -> Result<(Compiled, &'static dyn Store)> {
    match namesake(program)? {
        // Any one tensor may differ from the built-in map's, so a survey would not do.
        Some(built_in) => write_beside(program, Some(&built_in), Facts { focus: Focus::All, ..facts }),
        None => write(program, facts),
    }
}

fn write_beside(program: &Program, built_in: Option<&Program>, facts: Facts) -> Result<(Compiled, &'static dyn Store)> {
    let format = facts.format;
    let facts =
        Facts { format: format.and_then(store::named).and_then(|store| store.traits().extends).or(format), ..facts };
    let choose = |usual: Option<&str>| store::choose(usual, format, facts.degrees);
    let is_whole = |usual: Option<&str>| choose(usual).is_ok_and(|store| store.traits().joins_ranks);
    let mut compiled = compile::write(program, facts, &is_whole)?;
    if let Some(built_in) = built_in
        && let Ok(theirs) = compile::write(built_in, facts, &is_whole).and_then(Compiled::checked)
    {
        let inverse = |compiled: &Compiled| Compiled {
            circuit: compiled.circuit.clone().inverse(),
            faulty: compiled.faulty.clone(),
            ..Compiled::default()
        };
        compiled.warnings.extend(divergence(program, &inverse(&compiled), &inverse(&theirs)));
    }
    let compiled = compiled.checked().map_err(|error| error.help_or_keep(compile::working_degrees(program, facts)))?;
    // An axis may split the output by its default, with no degree given.
    let store = store::choose(compiled.store_name(), format, compiled.circuit.outputs.mesh)?;
    Ok((compiled, store))
}
