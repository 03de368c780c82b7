//! Plans the computed pieces of a tile: which windows of which nodes, and where their operands and results lie.

use std::ops::Range;

use indexmap::IndexMap;

use super::Source;
use super::batch::{ALIGNMENT, Batch, Move, Place};
use super::node::{Formula, Node, ROLES, Role, Window};
use crate::dtype::DType;

/// A move is not split to save computing fewer elements than this.
const NEGLIGIBLE: u64 = 1 << 14;

/// A dense matrix in a lane's output buffer.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub at: usize,
    pub rows: usize,
    pub columns: usize,
    pub dtype: DType,
}

impl Matrix {
    fn new(at: usize, window: &Window, dtype: DType) -> Self {
        Self { at, rows: length(&window[0]) as usize, columns: length(&window[1]) as usize, dtype }
    }

    /// The bytes of a row.
    pub fn pitch(&self) -> usize {
        self.columns * self.dtype.size() as usize
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.pitch()
    }
}

/// One window of a node. No two of its matrices overlap.
pub struct Computation<'a> {
    pub node: &'a Node,
    pub window: Window,
    /// By role.
    pub operands: [Option<Matrix>; ROLES],
    pub results: Vec<Matrix>,
    /// They take the results to where they are wanted.
    pub moves: Vec<Move<'a>>,
}

impl Computation<'_> {
    pub fn operand(&self, role: Role) -> Option<Matrix> {
        self.operands[role as usize]
    }

    pub fn shape(&self) -> [usize; 2] {
        self.window.each_ref().map(|range| length(range) as usize)
    }

    /// The size of `block`, and how far into one the window begins, on each axis.
    pub fn blocks(&self, block: [u64; 2]) -> [(usize, usize); 2] {
        [0, 1].map(|axis| {
            let size = block[axis].min(self.node.shape[axis]);
            (size as usize, (self.window[axis].start % size) as usize)
        })
    }
}

/// A window of a node, and the moves that draw on it, each with the index of its result.
struct Demand<'a> {
    window: Window,
    moves: Vec<(usize, Move<'a>)>,
}

impl<'a> Batch<'a> {
    /// Turns the moves from nodes into computations, until only stored sources are wanted.
    pub(super) fn plan_computations(&mut self) {
        loop {
            let mut nodes = IndexMap::<*const Node, (&Node, Vec<Demand>)>::new();
            let is_computed = |(source, _): &mut (&Source, Move)| matches!(source, Source::Computed(..));
            for (source, movement) in self.wanted.extract_if(.., is_computed) {
                if let Source::Computed(node, result) = source {
                    let (_, demands) = nodes.entry(&**node).or_insert((node, vec![]));
                    demand(demands, node, *result, movement);
                }
            }
            if nodes.is_empty() {
                return;
            }
            for (node, demands) in nodes.into_values() {
                for demand in demands {
                    self.compute(node, demand);
                }
            }
        }
    }

    fn compute(&mut self, node: &'a Node, Demand { window, mut moves }: Demand<'a>) {
        let mut results = Vec::new();
        for (index, &(dtype, _)) in node.results.iter().enumerate() {
            let own = node.result_window(index, &window);
            let mut matrix = Matrix::new(0, &own, dtype);
            let width = node.result_shape(index)[1] as usize;
            let mut readers = Vec::new();
            for (position, (_, movement)) in moves.iter_mut().enumerate().filter(|(_, (of, _))| *of == index) {
                rebase(movement, width, &own);
                readers.push(position);
            }
            // A result that is wanted just as it is can be computed in its place.
            if let [only] = readers[..]
                && let Some(at) = place_of_all(&moves[only].1, &matrix)
            {
                matrix.at = at;
                moves.remove(only);
            } else {
                matrix.at = self.reserve(matrix.bytes());
                for position in readers {
                    let movement = &mut moves[position].1;
                    movement.from = Place::Output(matrix.at + movement.from.address(0, 0));
                }
            }
            results.push(matrix);
        }

        let mut operands = [None; ROLES];
        for operand in &node.operands {
            let own = operand.window(&window);
            let mut matrix = Matrix::new(0, &own, operand.tensor.dtype);
            matrix.at = if node.formula == Formula::Copy { results[0].at } else { self.reserve(matrix.bytes()) };
            let (start, shape) = (own.each_ref().map(|range| range.start), own.each_ref().map(length));
            let strides = [matrix.pitch(), matrix.dtype.size() as usize];
            self.gather(&operand.tensor, &start, &shape, Place::Output(matrix.at), &strides);
            operands[operand.role as usize] = Some(matrix);
        }
        let moves = moves.into_iter().map(|(_, movement)| movement).collect();
        self.computations.push(Computation { node, window, operands, results, moves });
    }

    pub(super) fn reserve(&mut self, bytes: usize) -> usize {
        let at = self.output;
        self.output = (at + bytes).next_multiple_of(ALIGNMENT);
        at
    }
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

fn area(window: &Window) -> u64 {
    length(&window[0]) * length(&window[1])
}

/// Adds a move to the demand that it is next to or within, or else to one of its own.
fn demand<'a>(demands: &mut Vec<Demand<'a>>, node: &Node, result: usize, movement: Move<'a>) {
    let reached = reach(&movement, node.result_shape(result)[1]);
    let useful = movement.elements() as u64;
    // The keys of a fused matrix, for one, are a few rows in every so many.
    if let Some(outermost) = (0..movement.axes.len()).max_by_key(|&axis| movement.axes[axis].from)
        && area(&reached) > 2 * useful + NEGLIGIBLE * movement.axes[outermost].extent as u64
    {
        for part in movement.chunks(outermost, 1) {
            demand(demands, node, result, part);
        }
        return;
    }

    let (cell, span, grain) = (node.results[result].1, node.span(), node.grain());
    let window = [0, 1].map(|axis| {
        let start = reached[axis].start / span[axis] * cell[axis];
        let end = reached[axis].end.div_ceil(span[axis]) * cell[axis];
        start - start % grain[axis]..end.next_multiple_of(grain[axis]).min(node.shape[axis])
    });
    for other in demands.iter_mut().rev().take(8) {
        let theirs = &other.window;
        let both =
            [0, 1].map(|axis| window[axis].start.min(theirs[axis].start)..window[axis].end.max(theirs[axis].end));
        if area(&both) <= area(&window) + area(theirs) {
            other.window = both;
            other.moves.push((result, movement));
            return;
        }
    }
    demands.push(Demand { window, moves: vec![(result, movement)] });
}

/// The smallest window that has all that a move reads, in a matrix of `width` columns.
fn reach(movement: &Move, width: u64) -> Window {
    let size = movement.dtype.size();
    let first = movement.from.address(0, 0) as u64 / size;
    let (mut row, mut column) = (first / width, first % width);
    for axis in &movement.axes {
        let (steps, stride) = (axis.extent as u64 - 1, axis.from as u64 / size);
        row += steps * (stride / width);
        column += steps * (stride % width);
    }
    if column < width {
        [first / width..row + 1, first % width..column + 1]
    } else {
        [first / width..row + column / width + 1, 0..width]
    }
}

/// Makes a move read from a dense copy of `window`, and not from the whole matrix.
fn rebase(movement: &mut Move, width: usize, window: &Window) {
    let (size, columns) = (movement.dtype.size() as usize, length(&window[1]) as usize);
    let narrowed = |bytes: usize| (bytes / size / width * columns + bytes / size % width) * size;
    let corner = (window[0].start as usize * width + window[1].start as usize) * size;
    movement.from = Place::Input(narrowed(movement.from.address(0, 0) - corner));
    for axis in &mut movement.axes {
        axis.from = narrowed(axis.from);
    }
}

/// Where in the output buffer a move puts `matrix`, if it takes all of it and changes nothing.
fn place_of_all(movement: &Move, matrix: &Matrix) -> Option<usize> {
    let Place::Output(at) = movement.to else { return None };
    let takes_all = movement.elements() == matrix.rows * matrix.columns;
    (takes_all && movement.clone().tidy().is_one_run()).then_some(at)
}
