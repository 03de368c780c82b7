//! The piece algebra: where each element of a tensor comes from, without a record per row or element.

mod fingerprint;
mod index;
mod piece;

use std::ops::Range;

pub use fingerprint::Fingerprint;
pub use index::PieceIndex;
pub use piece::{Loop, Piece};

use crate::error::Result;
use crate::limits;

/// A tensor as a list of disjoint pieces of sources of type `S`.
#[derive(Debug, Clone, PartialEq)]
pub struct View<S> {
    pub shape: Vec<u64>,
    pub pieces: Vec<Piece<S>>,
}

/// The strides of a row-major tensor.
pub fn dense_strides(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}

impl<S: Clone> View<S> {
    pub fn strided(source: S, offset: u64, shape: &[u64], strides: &[u64]) -> Self {
        let loops = shape.iter().zip(strides).enumerate();
        let loops = loops.map(|(axis, (&extent, &stride))| Loop { axis, extent, step: 1, stride }).collect();
        let piece = Piece { start: shape.iter().map(|_| 0).collect(), source, offset, loops };
        Self { shape: shape.to_vec(), pieces: if shape.contains(&0) { vec![] } else { vec![piece.tidy()] } }
    }

    #[cfg(test)]
    pub fn dense(source: S, offset: u64, shape: &[u64]) -> Self {
        Self::strided(source, offset, shape, &dense_strides(shape))
    }

    /// Places each view at its start coordinates. The caller knows, or checks, that they tile `shape`.
    pub fn assemble(shape: &[u64], parts: impl IntoIterator<Item = (Vec<u64>, Self)>) -> Self {
        let parts = parts.into_iter();
        let mut pieces = Vec::with_capacity(parts.size_hint().0);
        for (start, part) in parts {
            pieces.extend(part.pieces.into_iter().map(|mut piece| {
                piece.start.iter_mut().zip(&start).for_each(|(at, shift)| *at += shift);
                piece
            }));
        }
        Self { shape: shape.to_vec(), pieces }
    }

    /// Joins at least one view along `axis`; their other axes must agree.
    pub fn concat(parts: Vec<Self>, axis: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[axis] = 0;
        let mut placed = Vec::with_capacity(parts.len());
        for part in parts {
            let mut start = vec![0; shape.len()];
            start[axis] = shape[axis];
            shape[axis] += part.shape[axis];
            placed.push((start, part));
        }
        Self::assemble(&shape, placed)
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn slice(&self, axis: usize, range: Range<u64>) -> Self {
        let mut pieces = Vec::new();
        self.pieces.iter().for_each(|piece| piece.clip(axis, &range, &mut pieces));
        pieces.iter_mut().for_each(|piece| piece.start[axis] -= range.start);
        let mut shape = self.shape.clone();
        shape[axis] = range.end - range.start;
        Self { shape, pieces }
    }

    /// Consecutive slices of these lengths. Each piece is looked at only for the slices that it reaches.
    pub fn split(&self, axis: usize, lengths: impl IntoIterator<Item = u64>) -> Vec<Self> {
        let (mut ranges, mut parts) = (Vec::<Range<u64>>::new(), Vec::new());
        for length in lengths {
            let (start, mut shape) = (ranges.last().map_or(0, |before| before.end), self.shape.clone());
            shape[axis] = length;
            ranges.push(start..start + length);
            parts.push(Self { shape, pieces: Vec::with_capacity(1) });
        }
        for piece in &self.pieces {
            let (first, end) = (ranges.partition_point(|range| range.end <= piece.start[axis]), piece.end(axis));
            for (range, part) in
                ranges[first..].iter().zip(&mut parts[first..]).take_while(|(range, _)| range.start < end)
            {
                piece.clip(axis, range, &mut part.pieces);
            }
        }
        for (range, part) in ranges.iter().zip(&mut parts) {
            part.pieces.iter_mut().for_each(|piece| piece.start[axis] -= range.start);
        }
        parts
    }

    /// The vector of the elements at these row-major positions.
    #[cfg(feature = "s3")]
    pub fn run(&self, range: Range<u64>) -> Result<Self> {
        // Only the rows that it reaches are flattened.
        let row = dense_strides(&self.shape).first().copied().unwrap_or(1);
        let rows = range.start / row..range.end.div_ceil(row);
        let near = if self.shape.is_empty() { self.clone() } else { self.slice(0, rows.clone()) };
        let (elements, skipped) = (near.elements(), rows.start * row);
        Ok(near.reshape(&[elements])?.slice(0, range.start - skipped..range.end - skipped))
    }

    /// The box of size `shape` at `start`.
    pub fn window(&self, start: &[u64], shape: &[u64]) -> Self {
        let mut window = None::<Self>;
        for axis in (0..shape.len()).filter(|&axis| shape[axis] != self.shape[axis]) {
            window = Some(window.as_ref().unwrap_or(self).slice(axis, start[axis]..start[axis] + shape[axis]));
        }
        window.unwrap_or_else(|| self.clone())
    }

    /// The pieces of that box, with their sources borrowed. With an `index`, only those near it are looked at.
    pub fn borrowed_window(&self, start: &[u64], shape: &[u64], index: Option<&PieceIndex>) -> Vec<Piece<&S>> {
        let may_reach =
            |piece: &&Piece<S>| piece.start.iter().zip(start).zip(shape).all(|((at, start), size)| *at < start + size);
        let pieces: Vec<&Piece<S>> = match index {
            Some(index) => index.near(self, start, shape).filter(may_reach).collect(),
            None => self.pieces.iter().filter(may_reach).collect(),
        };
        let pieces = pieces.into_iter();
        let pieces = pieces.map(|p| Piece {
            source: &p.source,
            start: p.start.clone(),
            offset: p.offset,
            loops: p.loops.clone(),
        });
        View { shape: self.shape.clone(), pieces: pieces.collect() }.window(start, shape).pieces
    }

    /// Axis `k` of the result is axis `order[k]` of this view.
    pub fn permute(self, order: &[usize]) -> Self {
        let renamed = inverse_order(order);
        let pieces = self.pieces.into_iter().map(|mut piece| {
            piece.start = order.iter().map(|&axis| piece.start[axis]).collect();
            piece.loops.iter_mut().for_each(|l| l.axis = renamed[l.axis]);
            piece.tidy()
        });
        Self { shape: order.iter().map(|&axis| self.shape[axis]).collect(), pieces: pieces.collect() }
    }

    /// The same elements in row-major order under `shape`, which must have as many.
    pub fn reshape(self, shape: &[u64]) -> Result<Self> {
        if self.shape == shape {
            return Ok(self);
        }
        let strides = dense_strides(&self.shape);
        let mut pieces: Vec<_> = self.pieces.into_iter().map(|piece| piece.flatten(&strides)).collect();
        if shape.is_empty() {
            pieces.iter_mut().for_each(|piece| piece.start.clear());
        }
        for (axis, &inner) in dense_strides(shape).iter().enumerate().take(shape.len().saturating_sub(1)) {
            let mut pending = std::mem::take(&mut pieces);
            pending.reverse();
            while let Some(piece) = pending.pop() {
                pieces.extend(piece.split_last_axis(axis, inner, &mut pending));
                if pieces.len() > limits::PIECES {
                    bail!(Map, "reshaping {:?} to {shape:?} takes over {} pieces", self.shape, limits::PIECES);
                }
            }
        }
        Ok(Self { shape: shape.to_vec(), pieces })
    }

    pub fn map_sources<T>(self, mut f: impl FnMut(S) -> T) -> View<T> {
        let pieces = self.pieces.into_iter();
        let pieces = pieces.map(|p| Piece { source: f(p.source), start: p.start, offset: p.offset, loops: p.loops });
        View { shape: self.shape, pieces: pieces.collect() }
    }

    /// The source and offset of one element.
    pub fn locate(&self, index: &[u64]) -> Option<(&S, u64)> {
        self.pieces.iter().find_map(|piece| Some((&piece.source, piece.locate(index)?)))
    }

    /// The source, offset and strides, if the view is an ordinary strided tensor.
    pub fn as_strided(&self) -> Option<(&S, u64, Vec<u64>)> {
        let [piece] = self.pieces.as_slice() else { return None };
        let mut strides = vec![0; self.shape.len()];
        piece.loops.iter().for_each(|l| strides[l.axis] = l.stride);
        piece.loops.iter().all(|l| l.step == 1).then_some((&piece.source, piece.offset, strides))
    }
}

/// The permutation that undoes `order`.
pub fn inverse_order(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

/// The coordinates of the element at row-major position `flat`.
pub fn unravel(mut flat: u64, shape: &[u64]) -> Vec<u64> {
    let mut index = vec![0; shape.len()];
    for (at, &size) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % size.max(1), flat / size.max(1));
    }
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotary(view: View<u32>, heads: u64) -> View<u32> {
        let shape = view.shape.clone();
        let cut = view.reshape(&[heads, shape[0] / heads / 2, 2, shape[1]]).unwrap();
        cut.permute(&[0, 2, 1, 3]).reshape(&shape).unwrap()
    }

    #[test]
    fn a_permuted_70b_matrix_stays_a_few_pieces() {
        let shards = (0..8).map(|rank| View::dense(rank, 0, &[1024, 8192])).collect();
        assert_eq!(rotary(View::concat(shards, 0), 64).pieces.len(), 8);

        let partitions = (0..96).map(|rank| View::dense(rank, 0, &[(8192 * 8192u64).div_ceil(96)])).collect();
        let whole = View::concat(partitions, 0).slice(0, 0..8192 * 8192).reshape(&[8192, 8192]).unwrap();
        assert!(rotary(whole, 64).pieces.len() < 800);
    }

    #[test]
    fn rotary_rows_follow_the_formula() {
        let view = rotary(View::dense(0, 0, &[24, 5]), 3);
        for (h, i, s) in [(0, 0, 1), (1, 3, 0), (2, 2, 1)] {
            assert_eq!(view.locate(&[h * 8 + s * 4 + i, 2]), Some((&0, (h * 8 + 2 * i + s) * 5 + 2)));
        }
    }

    #[test]
    fn fingerprints_see_elements_and_not_pieces() {
        let whole = View::dense(0, 0, &[6, 8]);
        let rejoined = View::concat(vec![whole.slice(1, 0..3), whole.slice(1, 3..8)], 1);
        let swapped = View::concat(vec![whole.slice(1, 3..8), whole.slice(1, 0..3)], 1);
        let print = |view: &View<u32>| Fingerprint::of(view, |source| u64::from(*source));
        assert_eq!(print(&whole), print(&rejoined));
        assert_ne!(print(&whole), print(&swapped));
        assert!(swapped.covers_each_element_once());

        let overlapping = [(vec![0, 0], whole.slice(1, 0..4)), (vec![0, 3], whole.slice(1, 4..8))];
        assert!(!View::assemble(&[6, 8], overlapping).covers_each_element_once());
    }
}
