//! Names the trained values that a map drops because the other side has no place for them.

use indexmap::IndexMap;

use crate::compile::Unplaced;
use crate::error::{Diagnostic, Result};
use crate::store::Checkpoint;
use crate::{runtime, text, threads};

/// One for each of the map's messages. A tensor is read only if it is as short as the map's list for it.
pub fn warnings(checkpoint: &Checkpoint, unplaced: &[Unplaced]) -> Result<Vec<Diagnostic>> {
    let are_lost = threads::map(unplaced, |one| match checkpoint.weights.tensors.get(&one.slot) {
        Some(tensor) if tensor.view.elements() == one.harmless.len() as u64 => {
            Ok(runtime::read_numbers(tensor)? != one.harmless)
        }
        other => Ok(other.is_some()),
    })?;
    let mut by_message = IndexMap::<&str, Vec<&str>>::new();
    for (one, is_lost) in unplaced.iter().zip(are_lost) {
        if is_lost {
            by_message.entry(&one.message).or_default().push(&one.slot.name);
        }
    }
    let mut warnings = Vec::new();
    for (message, names) in by_message {
        let listed = text::list_folded(names.iter().copied(), 4);
        let warning = err!(Map: LostValues, "the output has no place for the values of {listed}: {message}");
        warnings.push(warning.fact("tensors", &names).into_warning());
    }
    Ok(warnings)
}
