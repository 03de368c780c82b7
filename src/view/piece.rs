//! One strided piece of a view, and how it is cut.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

/// `extent` iterations, each `step` further along `axis` and `stride` further into the source.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Loop {
    pub axis: usize,
    pub extent: u64,
    pub step: u64,
    pub stride: u64,
}

impl Loop {
    fn reach(&self) -> u64 {
        (self.extent - 1) * self.step
    }
}

/// The elements that nested loops visit from `start`, and from `offset` in `source`.
///
/// Loops are sorted by axis, outermost first. On one axis, each step exceeds the reach of all the
/// loops inside it, and no loop has a single iteration.
#[derive(Debug, Clone, PartialEq)]
pub struct Piece<S> {
    pub start: SmallVec<[u64; 3]>,
    pub source: S,
    pub offset: u64,
    pub loops: SmallVec<[Loop; 2]>,
}

impl<S: Clone> Piece<S> {
    pub fn elements(&self) -> u64 {
        self.loops.iter().map(|l| l.extent).product()
    }

    /// One past its last coordinate on `axis`.
    pub(super) fn end(&self, axis: usize) -> u64 {
        self.start[axis] + 1 + self.loops.iter().filter(|l| l.axis == axis).map(Loop::reach).sum::<u64>()
    }

    /// One past the last offset that it reads.
    pub fn source_end(&self) -> u64 {
        self.offset + 1 + self.loops.iter().map(|l| (l.extent - 1) * l.stride).sum::<u64>()
    }

    /// Restores the order of loops, and fuses neighbours that run on without a break.
    pub(super) fn tidy(mut self) -> Self {
        self.loops.retain(|l| l.extent > 1);
        self.loops.sort_unstable_by_key(|l| (l.axis, Reverse(l.step)));
        self.loops.dedup_by(|inner, outer| {
            let fuses = inner.axis == outer.axis
                && outer.step == inner.step * inner.extent
                && Some(outer.stride) == inner.stride.checked_mul(inner.extent);
            if fuses {
                *outer = Loop { extent: outer.extent * inner.extent, ..*inner };
            }
            fuses
        });
        self
    }

    /// The part of this piece that iterations `range` of loop `which` visit.
    pub fn iterations(&self, which: usize, range: Range<u64>) -> Self {
        let mut part = self.clone();
        let Loop { axis, step, stride, .. } = self.loops[which];
        part.start[axis] += range.start * step;
        part.offset += range.start * stride;
        part.loops[which].extent = range.end - range.start;
        part.loops.retain(|l| l.extent > 1);
        part
    }

    /// Appends the parts of this piece whose coordinate on `axis` is in `range`.
    pub(super) fn clip(&self, axis: usize, range: &Range<u64>, parts: &mut Vec<Self>) {
        let (first, last) = (self.start[axis], self.end(axis) - 1);
        if last < range.start || first >= range.end || range.is_empty() {
            return;
        }
        let partly_inside = first < range.start || last >= range.end;
        let Some(which) = self.loops.iter().position(|l| l.axis == axis).filter(|_| partly_inside) else {
            return parts.push(self.clone());
        };
        let outer = self.loops[which];
        let inner_reach = last - first - outer.reach();
        // The number of iterations that begin, or end, before a coordinate.
        let before = |limit: u64, from: u64| limit.saturating_sub(from).div_ceil(outer.step).min(outer.extent);
        let touched = before(range.start, first + inner_reach)..before(range.end, first);
        let whole = before(range.start, first)..before(range.end, first + inner_reach);
        let mut next = touched.start;
        while next < touched.end {
            if next == whole.start && !whole.is_empty() {
                parts.push(self.iterations(which, whole.clone()));
                next = whole.end;
            } else {
                self.iterations(which, next..next + 1).clip(axis, range, parts);
                next += 1;
            }
        }
    }

    /// Merges all axes, whose row-major strides are given, into one.
    pub(super) fn flatten(mut self, strides: &[u64]) -> Self {
        self.start = [self.start.iter().zip(strides).map(|(at, stride)| at * stride).sum()].into_iter().collect();
        for l in &mut self.loops {
            (l.axis, l.step) = (0, l.step * strides[l.axis]);
        }
        self.tidy()
    }

    /// Turns the last axis into rows of `width`. If the loops do not follow the rows, it returns
    /// nothing and leaves simpler pieces in `pending`, to be tried last to first.
    pub(super) fn split_last_axis(mut self, axis: usize, width: u64, pending: &mut Vec<Self>) -> Option<Self> {
        let within_row = |l: &Loop| l.axis == axis && !l.step.is_multiple_of(width);
        let column = self.start[axis] % width;
        let reach: u64 = self.loops.iter().filter(|l| within_row(l)).map(Loop::reach).sum();
        let Some(which) = self.loops.iter().position(within_row).filter(|_| column + reach >= width) else {
            for l in self.loops.iter_mut().filter(|l| l.axis == axis) {
                if within_row(l) { l.axis += 1 } else { l.step /= width }
            }
            self.start[axis] /= width;
            self.start.push(column);
            return Some(self.tidy());
        };

        let outer = self.loops[which];
        let period = width / gcd(width, outer.step);
        let fitting = width.saturating_sub(column + reach - outer.reach()).div_ceil(outer.step);
        let starts_mid_row = column >= outer.step && width.is_multiple_of(outer.step);
        let repeats = outer.extent / period;
        let cut = if repeats >= 2 && !starts_mid_row { repeats * period } else { fitting.max(1) };
        if cut < outer.extent {
            pending.push(self.iterations(which, cut..outer.extent));
            pending.push(self.iterations(which, 0..cut));
        } else {
            self.loops[which].extent = period;
            let rows = Loop { axis, extent: repeats, step: outer.step * period, stride: outer.stride * period };
            self.loops.insert(which, rows);
            pending.push(self);
        }
        None
    }

    /// The source offset of the element at `index`, if this piece has it.
    pub(super) fn locate(&self, index: &[u64]) -> Option<u64> {
        let rest = index.iter().zip(&self.start).map(|(at, start)| at.checked_sub(*start));
        let mut rest: SmallVec<[u64; 4]> = rest.collect::<Option<_>>()?;
        let mut offset = self.offset;
        for l in &self.loops {
            let iteration = (rest[l.axis] / l.step).min(l.extent - 1);
            rest[l.axis] -= iteration * l.step;
            offset += iteration * l.stride;
        }
        rest.iter().all(|&left| left == 0).then_some(offset)
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
