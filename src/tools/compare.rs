//! Measures how far apart two tensors of one shape are, without holding either.

use std::sync::Mutex;

use serde::Serialize;

use crate::error::Result;
use crate::format::Stored;
use crate::runtime::sample::in_one_dtype;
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
