//! Measures how far apart two tensors of one shape are, without holding either.

use std::sync::Mutex;

use serde::Serialize;

use crate::error::Result;
use crate::format::Stored;
use crate::runtime::{self, Resources, Task, cpu};
use crate::threads::lock;

/// `a` is close enough to `b` within `absolute + relative * |b|`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tolerance {
    pub absolute: f64,
    pub relative: f64,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Distance {
    /// Elements whose bits differ, and those that are beyond the tolerance.
    pub unequal: u64,
    pub beyond: u64,
    pub largest: f64,
}

impl Distance {
    pub fn add(&mut self, other: Self) {
        *self = Self {
            unequal: self.unequal + other.unequal,
            beyond: self.beyond + other.beyond,
            largest: self.largest.max(other.largest),
        };
    }
}

/// Both in the narrower of their dtypes, in which a cast leaves them equal. Nothing if they have none in common.
pub fn in_one_dtype(a: &Stored, b: &Stored) -> Option<[Stored; 2]> {
    let dtype = if a.dtype.size() < b.dtype.size() { a.dtype } else { b.dtype };
    (a.dtype == b.dtype || a.dtype.is_castable() && b.dtype.is_castable())
        .then(|| [a, b].map(|tensor| tensor.clone().cast(dtype)))
}

pub fn distance(a: &Stored, b: &Stored, tolerance: Tolerance, resources: &Resources) -> Result<Distance> {
    let Some(tensors) = in_one_dtype(a, b).filter(|_| a.shape() == b.shape()) else {
        return Ok(Distance { unequal: b.view.elements(), beyond: b.view.elements(), largest: f64::NAN });
    };
    let (dtype, total) = (tensors[0].dtype, Mutex::new(Distance::default()));
    let (size, is_strict) = (dtype.size() as usize, tolerance.absolute == 0.0 && tolerance.relative == 0.0);
    let differs = |a: &[u8], b: &[u8]| {
        let mut values = cpu::numbers(a, dtype).zip(cpu::numbers(b, dtype));
        let mut tile = Distance::default();
        for (x, y) in a.chunks_exact(size).zip(b.chunks_exact(size)) {
            let (gap, scale) = values.next().map_or((f64::NAN, 0.0), |(a, b)| ((a - b).abs(), b.abs()));
            if x.iter().ne(y) {
                let is_close = !is_strict && gap <= tolerance.absolute + tolerance.relative * scale;
                tile.add(Distance { unequal: 1, beyond: u64::from(!is_close), largest: gap });
            }
        }
        lock(&total).add(tile);
        Ok(())
    };
    runtime::run(&[Task::Compare { tensors, differs: Box::new(differs) }], resources)?;
    Ok(*lock(&total))
}

/// The values in a few lines along the last axis, spread over the tensor. They are cheap to read.
pub fn sample(tensor: &Stored) -> Result<Vec<f64>> {
    const LINES: u64 = 24;
    let Some((&width, outer)) = tensor.shape().split_last() else { return runtime::read_numbers(tensor) };
    let lines: u64 = outer.iter().product();
    if tensor.view.elements() <= 1 << 14 {
        return runtime::read_numbers(tensor);
    }
    let mut values = Vec::new();
    for index in 0..LINES.min(lines) {
        // An odd offset keeps the lines from all being first in their heads.
        let line = (lines / LINES * index + 7 * index + 1) % lines;
        let start = [crate::view::unravel(line, outer), vec![0]].concat();
        let shape = [vec![1; outer.len()], vec![width.min(1 << 16)]].concat();
        values.extend(runtime::read_numbers(&tensor.with_view(tensor.view.window(&start, &shape)))?);
    }
    Ok(values)
}

/// 1 for equal values, near 0 for unrelated ones. It is their correlation, less any difference in mean or scale.
pub fn similarity(pairs: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let (mut n, mut sums, mut squares, mut error) = (0.0, (0.0, 0.0), 0.0, 0.0);
    for (a, b) in pairs.into_iter().filter(|(a, b)| a.is_finite() && b.is_finite()) {
        (n, sums, squares, error) =
            (n + 1.0, (sums.0 + a, sums.1 + b), squares + a * a + b * b, error + (a - b) * (a - b));
    }
    let spread: f64 = squares - (sums.0 * sums.0 + sums.1 * sums.1) / n;
    if error == 0.0 && n > 0.0 {
        1.0
    } else if spread > 0.0 {
        (1.0 - error / spread).max(-1.0)
    } else {
        0.0
    }
}

/// The similarity of two tensors' samples.
pub fn sampled_similarity(a: &Stored, b: &Stored) -> Result<f64> {
    let Some([a, b]) = in_one_dtype(a, b).filter(|_| a.shape() == b.shape()) else { return Ok(0.0) };
    Ok(similarity(sample(&a)?.into_iter().zip(sample(&b)?)))
}
