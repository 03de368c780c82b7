//! Tells from the weights alone whether rotary pairs are where the layout says. It warns, and never decides.
//!
//! In a trained model the two rows of a pair have similar norms. So within heads, the log norms of rows
//! half a head apart correlate if the order is right, and those of neighbouring rows if it is interleaved.

use std::sync::Mutex;

use super::reading::{Reading, framework};
use super::{Lowered, Options};
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::runtime::{self, Resources, Target, Task, cpu};
use crate::threads::lock;

/// `docs/tools.md` has the measurements behind these.
const LEAST_CORRELATION: f64 = 0.3;
const MOST_AS_STATED: f64 = 0.1;
const LEAST_PAIRS: usize = 1024;
/// Enough for a median, and quick for any model.
const MOST_MATRICES: usize = 24;
const MOST_ROWS: u64 = 2048;

pub fn warning(reading: &Reading, resources: &Resources) -> Result<Option<Diagnostic>> {
    let lowered = Lowered::weights(&reading.compiled.circuit, &reading.checkpoint, &Options::default())?;
    let sizes: std::collections::HashMap<&str, u64> = reading
        .compiled
        .parameters
        .iter()
        .filter_map(|parameter| Some((&*parameter.name, parameter.rotary?)))
        .collect();
    let matrices = lowered.outputs.iter().filter_map(|(slot, tensor)| Some((tensor, *sizes.get(&*slot.name)?)));
    let matrices: Vec<_> = matrices
        .filter(|(tensor, head)| {
            matches!(tensor.shape(), [rows, _] if *head >= 8 && rows >= head) && tensor.dtype.is_castable()
        })
        .collect();
    let (mut scores, mut pairs) = ([const { Vec::new() }; 2], 0);
    // An odd step takes q and k alike.
    for (tensor, head) in matrices.iter().step_by(matrices.len().div_ceil(MOST_MATRICES) | 1) {
        let rows = (tensor.shape()[0].min(MOST_ROWS) / head).max(1) * head;
        let (norms, half) =
            (log_norms(&tensor.with_view(tensor.view.slice(0, 0..rows)), resources)?, *head as usize / 2);
        // As the layout has it, and interleaved.
        let orders: [&dyn Fn(usize) -> (usize, usize); 2] = [&|i| (i, i + half), &|i| (2 * i, 2 * i + 1)];
        scores.iter_mut().zip(orders).for_each(|(scores, pair)| scores.extend(correlation(&norms, 2 * half, pair)));
        pairs += norms.len() / 2;
    }
    let [stated, interleaved] = scores.map(median);
    // Neighbouring rows correlate in the right order too, so the stated pairs must also fail.
    if pairs < LEAST_PAIRS || interleaved < LEAST_CORRELATION || stated > MOST_AS_STATED {
        return Ok(None);
    }
    let name = reading.program.name();
    let warning = err!(Checkpoint, "read as {name}, the rotary rows of q and k look still interleaved")
        .note(format!("the norms of paired rows correlate at {stated:.2} in that reading, and at {interleaved:.2} in the other order"))
        .help(format!("the weights are probably not in the order of --from {}; this is a hint from statistics, so compare logits to be sure", framework(name)));
    Ok(Some(warning.into_warning()))
}

fn log_norms(matrix: &Stored, resources: &Resources) -> Result<Vec<f64>> {
    let (squares, row_bytes) =
        (Mutex::new(vec![0.0; matrix.shape()[0] as usize]), matrix.shape()[1] * matrix.dtype.size());
    let sink = |mut bytes: &[u8], mut offset: u64| {
        while !bytes.is_empty() {
            let (row, rest) = bytes.split_at(bytes.len().min((row_bytes - offset % row_bytes) as usize));
            let sum: f64 = cpu::numbers(row, matrix.dtype).map(|value| value * value).sum();
            lock(&squares)[(offset / row_bytes) as usize] += sum;
            (bytes, offset) = (rest, offset + row.len() as u64);
        }
        Ok(())
    };
    runtime::run(&[Task::Write { tensor: matrix.clone(), target: Target::Sink(Box::new(sink)) }], resources)?;
    Ok(lock(&squares).iter().map(|square| square.ln() / 2.0).collect())
}

/// Over all heads, with each head's mean removed.
fn correlation(norms: &[f64], head: usize, pair: &dyn Fn(usize) -> (usize, usize)) -> Option<f64> {
    let (mut both, mut first, mut second) = (0.0, 0.0, 0.0);
    for rows in norms.chunks_exact(head) {
        let mean = rows.iter().sum::<f64>() / head as f64;
        for (a, b) in (0..head / 2).map(pair).map(|(a, b)| (rows[a] - mean, rows[b] - mean)) {
            (both, first, second) = (both + a * b, first + a * a, second + b * b);
        }
    }
    Some(both / (first * second).sqrt()).filter(|correlation| correlation.is_finite())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}
