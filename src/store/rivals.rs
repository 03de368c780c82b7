//! A folder can hold a model twice: as Hugging Face files, and as a trainer's shards. The two must agree.

use super::Checkpoint;
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::io::Location;
use crate::runtime::{read_numbers, sample};
use crate::threads;

/// How many tensors are compared, each by one line.
const SAMPLES: usize = 256;

/// Refuses if `ours`, from `file`, are not the weights in `shards`, and warns if that cannot be told.
pub fn compare(
    ours: &Checkpoint,
    theirs: Option<Checkpoint>,
    [file, shards]: [&Location; 2],
) -> Result<Option<Diagnostic>> {
    let theirs = theirs.and_then(|mut theirs| {
        theirs.remove_wrappers().ok()?;
        let whole = theirs.joined().ok()?.unwrap_or(theirs).weights;
        whole.faults.is_empty().then_some(whole)
    });
    let mut pairs = Vec::new();
    for (slot, tensor) in &ours.weights.tensors {
        let other = theirs.as_ref().and_then(|theirs| theirs.tensors.get(slot));
        if let Some(other) = other.filter(|other| other.shape() == tensor.shape() && tensor.dtype.is_castable()) {
            pairs.push((&slot.name, tensor, other));
        }
    }
    if pairs.is_empty() {
        let warning = err!(Checkpoint, "{file} is read, and the shards in {shards} could not be compared with it");
        return Ok(Some(
            warning.help(format!("if those are the trained weights, give {shards} instead")).into_warning(),
        ));
    }
    let spread: Vec<_> = pairs.iter().step_by(pairs.len().div_ceil(SAMPLES)).collect();
    let verdicts = threads::map(&spread, |(_, ours, theirs)| are_equal_but_for_rounding(ours, theirs))?;
    match spread.iter().zip(verdicts).find(|(_, is_equal)| !is_equal) {
        None => Ok(None),
        Some(((name, ..), _)) => Err(err!(Usage, "{file} and the shards in {shards} hold different weights")
            .note(format!("they differ in {name}; the file may be the model that training started from"))
            .help(format!("name the one that you mean: {shards} or {file}"))),
    }
}

/// A trainer keeps float32 masters, and writes the model in the dtype that it computes in, or in a wider one.
fn are_equal_but_for_rounding(a: &Stored, b: &Stored) -> Result<bool> {
    let [a, b] = [a, b].map(|tensor| sample::middle(tensor, 1024));
    let bits = |tensor: Stored| read_numbers(&tensor).map(|all| all.into_iter().map(f64::to_bits).collect::<Vec<_>>());
    if !b.dtype.is_castable() {
        return Ok(true);
    }
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        if bits(a.clone().cast(dtype))? == bits(b.clone().cast(dtype))? {
            return Ok(true);
        }
    }
    Ok(false)
}
