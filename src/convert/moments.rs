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
    let checkpoint = &reading.checkpoint;
    let Some(optimizer) = &checkpoint.optimizer else { return Ok(None) };
    let is_read_apart = reading.program.has_rules_for_moments() && !optimizer.is_named_like(&checkpoint.weights);
    let is_written_apart = writer.has_rules_for_moments();
    if !is_read_apart && !is_written_apart {
        return Ok(None);
    }
    let inward = if is_read_apart {
        let mut settings = apply_settings(&reading.program, &options.from_set, &mut reading.config.clone())?;
        settings.extend(reading.compiled.choices.clone());
        let listing = checkpoint.listing();
        outward(&reading.program, facts(checkpoint, &listing, &reading.config, &settings))?.inverse()
    } else {
        reading.compiled.circuit.clone()
    };
    let outward = if is_written_apart {
        let settings: Settings = output.settings.clone().into_iter().chain(written.choices.clone()).collect();
        outward(writer, Facts { settings: &settings, ..output })?
    } else {
        written.circuit.clone()
    };
    inward.then(outward).map(Some)
}

fn outward(program: &Program, facts: Facts) -> Result<Circuit> {
    writing::write(program, Facts { for_moments: true, ..facts }).map(|(compiled, _)| compiled.circuit)
}
