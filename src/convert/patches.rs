//! Reads off a lowered tensor which rows and columns of which nodes it is made of.
//!
//! What belongs to a weight, such as its scales or an adapter's factors, follows it through a map in this way. Only
//! the result counts, so rows may take any way inside a block that stays whole.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::format::Stored;
use crate::runtime::Source;
use crate::runtime::node::{Formula, Node, Operand, Role};
use crate::tensor::{Step, Term};
use crate::view::{Loop, Piece, dense_strides};

/// `extent` indexes that are `step` apart in the result and `stride` apart in the source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stride {
    pub extent: u64,
    pub step: u64,
    pub stride: u64,
}

/// Which indexes on an axis of the result come from which on an axis of the source.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Line {
    pub start: u64,
    pub source: u64,
    /// The outermost first.
    pub loops: SmallVec<[Stride; 2]>,
}

impl Line {
    pub fn run(start: u64, source: u64, extent: u64) -> Self {
        let loops = [Stride { extent, step: 1, stride: 1 }].into_iter().filter(|_| extent > 1).collect();
        Self { start, source, loops }
    }

    /// Its runs of neighbours on both sides: the start in the result, that in the source, and the length.
    pub fn runs(&self) -> Vec<(u64, u64, u64)> {
        let (length, outer) = match self.loops.split_last() {
            Some((inner, outer)) if (inner.step, inner.stride) == (1, 1) => (inner.extent, outer),
            _ => (1, &self.loops[..]),
        };
        let mut runs = vec![(self.start, self.source, length)];
        for Stride { extent, step, stride } in outer {
            let shifted =
                |(start, source, length)| (0..*extent).map(move |k| (start + k * step, source + k * stride, length));
            runs = runs.into_iter().flat_map(shifted).collect();
        }
        runs
    }
}

/// Some rows and columns of one matrix of the result, all from one node.
pub struct Patch<'a> {
    /// Which matrix, counting through the leading axes.
    pub matrix: u64,
    pub node: &'a Arc<Node>,
    /// For the result's rows and its columns.
    pub lines: [Line; 2],
    /// The result's rows are the node's columns.
    pub is_transposed: bool,
}

/// The node that a piece is of, if it is of one.
pub fn node_of(term: &Term<Source>) -> Option<&Arc<Node>> {
    if let Source::Computed(node, _) = &term.data { Some(node) } else { None }
}

/// The error completes "the map ...".
pub fn patches(tensor: &Stored) -> Result<Vec<Patch<'_>>, &'static str> {
    let Some(rows_axis) = tensor.shape().len().checked_sub(2) else { return Err("flattens it") };
    let leading = dense_strides(&tensor.shape()[..rows_axis]);
    let mut patches = Vec::new();
    for piece in &tensor.view.pieces {
        let node = node_of(&piece.source).ok_or("joins it with padding or with a tensor of another kind")?;
        if piece.source.steps.iter().any(|step| !matches!(step, Step::Cast { .. })) {
            return Err("does arithmetic on it");
        }
        let mut corners = vec![(piece.start.iter().zip(&leading).map(|(at, stride)| at * stride).sum(), piece.offset)];
        for l in piece.loops.iter().filter(|l| l.axis < rows_axis) {
            let shifted = |(matrix, offset): (u64, u64)| {
                let step = l.step * leading[l.axis];
                (0..l.extent).map(move |k| (matrix + k * step, offset + k * l.stride))
            };
            corners = corners.into_iter().flat_map(shifted).collect();
        }
        for (matrix, offset) in corners {
            let (lines, is_transposed) = [false, true]
                .into_iter()
                .find_map(|turned| Some((lines_of(piece, offset, node.shape[1], turned)?, turned)))
                .ok_or("mixes its rows with its columns")?;
            patches.push(Patch { matrix, node, lines, is_transposed });
        }
    }
    Ok(patches)
}

/// The lines of a piece's last two axes, if one of them stays in a column of the source and the other in a row.
fn lines_of<S>(piece: &Piece<S>, offset: u64, width: u64, is_transposed: bool) -> Option<[Line; 2]> {
    let line = |axis: usize, is_along_a_row: bool| {
        let (source, unit) = if is_along_a_row { (offset % width, 1) } else { (offset / width, width) };
        let (mut loops, mut last) = (SmallVec::new(), source);
        for l in piece.loops.iter().filter(|l| l.axis == axis) {
            if !l.stride.is_multiple_of(unit) {
                return None;
            }
            loops.push(Stride { extent: l.extent, step: l.step, stride: l.stride / unit });
            last += (l.extent - 1) * (l.stride / unit);
        }
        (!is_along_a_row || last < width).then_some(Line { start: piece.start[axis], source, loops })
    };
    let axes = piece.start.len();
    Some([line(axes - 2, is_transposed)?, line(axes - 1, !is_transposed)?])
}

/// The piece that takes those rows and columns of a matrix, as matrix `index` of a stack.
pub fn piece_of(matrix: &Stored, lines: [&Line; 2], index: u64) -> Piece<Arc<Term<Source>>> {
    let Some((term, mut offset, strides)) = matrix.view.as_strided() else {
        let operands = vec![Operand::new(Role::Main, matrix.clone(), [1, 1])];
        let shape = [matrix.shape()[0], matrix.shape()[1]];
        let copy = Node::new(&"a tensor".into(), shape, Formula::Copy, operands, matrix.dtype);
        return piece_of(&copy.result(0), lines, index);
    };
    let mut loops = SmallVec::new();
    for (axis, line) in lines.into_iter().enumerate() {
        offset += line.source * strides[axis];
        for &Stride { extent, step, stride } in &line.loops {
            loops.push(Loop { axis: axis + 1, extent, step, stride: stride * strides[axis] });
        }
    }
    Piece { start: [index, lines[0].start, lines[1].start].into_iter().collect(), source: term.clone(), offset, loops }
}
