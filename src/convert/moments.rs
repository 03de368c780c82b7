//! The way for an optimizer's moments, where a framework stores them under other names than the weights.

use super::reading::{Reading, facts};
use super::settings::apply_settings;
use super::{Options, writing};
use crate::compile::{Compiled, Facts, Program, Settings};
use crate::error::Result;
use crate::plan::Circuit;

/// Nothing, if the moments take the weights' way. `written` is what `writer` gave for the weights under `output`.
pub fn circuit(
    reading: &Reading,
    writer: &Program,
    written: &Compiled,
    output: Facts,
    options: &Options,
) -> Result<Option<Circuit>> {
    let own_inward = inward(reading, options)?;
    let is_written_apart = reading.checkpoint.optimizer.is_some() && writer.has_rules_for_moments();
    if own_inward.is_none() && !is_written_apart {
        return Ok(None);
    }
    let inward = own_inward.unwrap_or_else(|| reading.compiled.circuit.clone());
    let outward = if is_written_apart {
        let settings: Settings = output.settings.clone().into_iter().chain(written.choices.clone()).collect();
        outward(writer, Facts { settings: &settings, ..output })?
    } else {
        written.circuit.clone()
    };
    inward.then(outward).map(Some)
}

/// The moments' way to the layout, unless it is that of the weights.
pub fn inward(reading: &Reading, options: &Options) -> Result<Option<Circuit>> {
    let checkpoint = &reading.checkpoint;
    let Some(optimizer) = &checkpoint.optimizer else { return Ok(None) };
    if !reading.program.has_rules_for_moments() || optimizer.is_named_like(&checkpoint.weights) {
        return Ok(None);
    }
    let mut settings = apply_settings(&reading.program, &options.from_set, &mut reading.config.clone())?;
    settings.extend(reading.compiled.choices.clone());
    let listing = checkpoint.listing();
    Ok(Some(outward(&reading.program, facts(checkpoint, &listing, &reading.config, &settings))?.inverse()))
}

fn outward(program: &Program, facts: Facts) -> Result<Circuit> {
    writing::write(program, Facts { for_moments: true, ..facts }).map(|(compiled, _)| compiled.circuit)
}
