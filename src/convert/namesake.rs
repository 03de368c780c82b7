//! Compares a user's map with the built-in one whose header it has.

use crate::compile::{Compiled, Library, Program};
use crate::error::{Diagnostic, Result};
use crate::text;

/// The built-in map that a user's has the header of.
pub fn namesake(program: &Program) -> Result<Option<Program<'static>>> {
    let Some(own) = program.maps.last().filter(|map| map.module.is_users()) else {
        return Ok(None);
    };
    let library = Library::built_in()?;
    let built_in = library.map(&own.ast.left.text).filter(|map| map.ast.right.text == own.ast.right.text);
    built_in.map(|map| Program::new(library, map)).transpose()
}

/// Names the layout's tensors that two readings of one checkpoint give differently.
pub fn divergence(program: &Program, ours: &Compiled, theirs: &Compiled) -> Option<Diagnostic> {
    let (own, built_in) = (ours.circuit.fingerprints().ok()?, theirs.circuit.fingerprints().ok()?);
    let slots = theirs.circuit.outputs.tensors.iter().map(|(slot, _)| slot);
    let differing = slots.filter(|slot| {
        !ours.faulty.contains(&slot.name) && own.get(slot).is_some_and(|own| Some(own) != built_in.get(slot))
    });
    let names =
        Some(text::list_folded(differing.map(|slot| slot.name.as_str()), 8)).filter(|names| !names.is_empty())?;
    let warning = err!(Map, "this map gives other bytes than the built-in {} for {names}", program.name())
        .at(program.header()?, "");
    Some(
        warning
            .help(format!(
                "a model with such weights loads and is wrong; `mapc explain {}` shows what the built-in map does",
                program.name()
            ))
            .into_warning(),
    )
}
