//! Matrices that are computed from others. A view can have pieces of one, just as it has pieces of a file.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::Source;
use crate::dtype::DType;
use crate::error::Error;
use crate::tensor::Tensor;
use crate::threads::lock;

type Stored = Tensor<Source>;

/// How many rows and columns of a node one element of another matrix stands for.
pub type Cell = [u64; 2];
/// In a cell: any part of the node needs all of the other matrix along this axis.
pub const WHOLE: u64 = u64::MAX;

/// Rows and columns.
pub type Window = [Range<u64>; 2];

/// All arithmetic is in float32, and results are rounded once, to nearest even.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Formula {
    /// Its operand as it is, so that a view can be taken of a view.
    Copy,
    /// `(value of code - zero) * scale`, or the same divided by the scale.
    Decode { codes: Codes, block: Cell, divides: bool },
    /// Codes, and as a second result a scale for each block.
    Encode { recipe: Recipe, block: Cell },
    /// GGUF's blocks, in which a scale and its codes lie together.
    Pack(Blocks),
    /// `weight + factor * (left @ right)`. The products are fused with their sums, in the order of the rank.
    AddProduct { factor: f32 },
    /// `(weights[0] * left + weights[1] * right) / divisor`.
    Blend { weights: [f32; 2], divisor: f32 },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Codes {
    E4m3,
    /// They are float32 values already.
    Floats,
    /// Indexes into a table of 256 values.
    Bytes,
    /// Indexes into a table of 16. Of every eight, code `k` is in nibble `order[k]`, counted from the lowest.
    Nibbles {
        order: [u8; 8],
    },
    /// The same with two rows in each row of bytes, the first in the low nibbles.
    NibbleRows,
}

/// How many neighbours in a row make one of [`Blocks`].
pub const BLOCK: usize = 32;

/// Each begins with its scale, as a float16.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Blocks {
    /// Then a signed byte for each value.
    Q8_0,
    /// Then 8 more than each value's code: the first 16 in the low nibbles, and the others in the high ones.
    Q4_0,
}

impl Blocks {
    pub fn bytes(self) -> usize {
        if self == Self::Q8_0 { 2 + BLOCK } else { 2 + BLOCK / 2 }
    }
}

/// Each library rounds in its own order, and so gives other bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Recipe {
    /// transformers: e4m3 of the weight times `448 / largest`.
    Multiplied,
    /// The same, with the scale raised to a power of two.
    PowerOfTwo,
    /// llm-compressor: e4m3 of the weight divided by `largest / 448`, with both rounded to the weight's dtype.
    Divided,
    /// The same with `largest / 7.5`, to integers from -8 to 7. Eight make a word, the first in its lowest bits.
    DividedInt4,
}

impl Recipe {
    pub(super) fn divides(self) -> bool {
        matches!(self, Self::Divided | Self::DividedInt4)
    }
}

/// What an operand is to its formula. The order is that of `formulas.cu`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// The codes or the weight.
    Main,
    Scales,
    Zeros,
    Table,
    /// For each column, an int32 that says which column of the scales and zeros is its own.
    Groups,
    Left,
    Right,
}

pub const ROLES: usize = 7;

#[derive(Clone)]
pub struct Operand {
    pub role: Role,
    /// A matrix. Only the main one and a blend's keep their dtype; groups are int32, and the others float32.
    pub tensor: Stored,
    pub cell: Cell,
}

impl Operand {
    pub fn new(role: Role, tensor: Stored, cell: Cell) -> Self {
        Self { role, tensor, cell }
    }

    /// What it has for `window` of the node.
    pub(super) fn window(&self, window: &Window) -> Window {
        [0, 1].map(|axis| match self.cell[axis] {
            WHOLE => 0..self.tensor.shape()[axis],
            cell => window[axis].start / cell..window[axis].end.div_ceil(cell),
        })
    }
}

/// What computing a part of a node has shown.
#[derive(Debug, Clone, Copy, Default)]
pub struct Outcome {
    pub has_non_finite: bool,
    pub has_stray_group: bool,
    /// For an encoding: the sums of the squares of its errors, and of the weights.
    pub squares: [f64; 2],
}

pub struct Node {
    /// The tensor's name, for messages.
    pub name: Arc<str>,
    pub shape: [u64; 2],
    pub formula: Formula,
    pub operands: Vec<Operand>,
    /// The dtype and cell of each.
    pub results: Vec<(DType, Cell)>,
    /// The sums of all outcomes' squares, and how many elements those are of.
    tally: Mutex<([f64; 2], u64)>,
}

impl Node {
    /// A node with one result, which has an element for each of the node's.
    pub fn new(name: &Arc<str>, shape: [u64; 2], formula: Formula, operands: Vec<Operand>, dtype: DType) -> Arc<Self> {
        let results = vec![(dtype, [1, 1])];
        Arc::new(Self { name: name.clone(), shape, formula, operands, results, tally: Mutex::default() })
    }

    /// Quantises a matrix in blocks that have at least one element. Under int4, their width is a multiple of eight.
    pub fn encoding(name: &Arc<str>, weight: Stored, recipe: Recipe, block: Cell, scales: DType) -> Arc<Self> {
        let shape = [weight.shape()[0], weight.shape()[1]];
        let block = [0, 1].map(|axis| if block[axis] == WHOLE { shape[axis] } else { block[axis] });
        let codes = if recipe == Recipe::DividedInt4 { (DType::I32, [1, 8]) } else { (DType::F8E4M3, [1, 1]) };
        Arc::new(Self {
            name: name.clone(),
            shape,
            formula: Formula::Encode { recipe, block },
            operands: vec![Operand::new(Role::Main, weight, [1, 1])],
            results: vec![codes, (scales, block)],
            tally: Mutex::default(),
        })
    }

    /// Packs a matrix whose rows are whole blocks. The result has the bytes of each row.
    pub fn packing(name: &Arc<str>, weight: Stored, blocks: Blocks) -> Arc<Self> {
        Arc::new(Self {
            name: name.clone(),
            shape: [weight.shape()[0], weight.shape()[1]],
            formula: Formula::Pack(blocks),
            operands: vec![Operand::new(Role::Main, weight, [1, 1])],
            results: vec![(DType::U8, [1, BLOCK as u64])],
            tally: Mutex::default(),
        })
    }

    /// The same formula on other tensors, each of which has the shape and dtype of the operand that it replaces.
    pub fn with_operands(&self, mut replace: impl FnMut(&Stored) -> Stored) -> Arc<Self> {
        let operands = self.operands.iter().map(|operand| Operand { tensor: replace(&operand.tensor), ..*operand });
        let (name, results) = (self.name.clone(), self.results.clone());
        Arc::new(Self { name, operands: operands.collect(), results, tally: Mutex::default(), ..*self })
    }

    pub fn result(self: &Arc<Self>, index: usize) -> Stored {
        Tensor::dense(Source::Computed(self.clone(), index), self.results[index].0, &self.result_shape(index))
    }

    pub(super) fn result_shape(&self, index: usize) -> [u64; 2] {
        self.result_window(index, &self.shape.map(|size| 0..size)).map(|range| range.end)
    }

    /// What a result has for `window` of the node.
    pub(super) fn result_window(&self, index: usize, window: &Window) -> Window {
        let (cell, span) = (self.results[index].1, self.span());
        [0, 1].map(|axis| {
            window[axis].start / cell[axis] * span[axis]..window[axis].end.div_ceil(cell[axis]) * span[axis]
        })
    }

    /// How many rows and columns of a result stand for one of its cells.
    pub(super) fn span(&self) -> Cell {
        if let Formula::Pack(blocks) = self.formula { [1, blocks.bytes() as u64] } else { [1, 1] }
    }

    pub fn operand(&self, role: Role) -> Option<&Operand> {
        self.operands.iter().find(|operand| operand.role == role)
    }

    /// The smallest part that can be computed on its own.
    pub(super) fn grain(&self) -> Cell {
        match self.formula {
            Formula::Encode { block, .. } => block,
            Formula::Pack(_) => self.results[0].1,
            Formula::Decode { .. } => self.operands[0].cell,
            _ => [1, 1],
        }
    }

    /// The norm of an encoding's error over that of the weight, in what has been computed so far.
    pub fn relative_error(&self) -> Option<f64> {
        let ([error, weight], _) = *lock(&self.tally);
        Some((error / weight).sqrt()).filter(|ratio| ratio.is_finite())
    }

    pub fn is_wholly_computed(&self) -> bool {
        lock(&self.tally).1 >= self.shape[0] * self.shape[1]
    }

    pub(super) fn take_in(&self, outcome: Outcome, elements: usize) -> Result<(), Error> {
        if outcome.has_stray_group {
            return Err(err!(Checkpoint: Damaged, "the g_idx of {} names a group that has no scale", self.name)
                .help("the file is damaged, or its config is another model's; download it again"));
        }
        if outcome.has_non_finite {
            return Err(self.non_finite());
        }
        let (squares, computed) = &mut *lock(&self.tally);
        *computed += elements as u64;
        squares[0] += outcome.squares[0];
        squares[1] += outcome.squares[1];
        Ok(())
    }

    fn non_finite(&self) -> Error {
        let what = match self.formula {
            Formula::Decode { .. } => "is not finite when its scales are applied",
            Formula::Encode { .. } => "has a value that is not finite, and cannot be quantised",
            Formula::Pack(_) => "has a value that is not finite, or too large for a scale in float16",
            Formula::AddProduct { .. } => "is not finite when its adapter is merged",
            Formula::Blend { .. } | Formula::Copy => "has a sum that is not finite",
        };
        let help = "`mapc check` finds NaN and infinity in an input; go back to a checkpoint that has none";
        let error = err!(Checkpoint, "{} {what}", self.name).help(help);
        if self.results[0].0 == DType::F16 {
            return error.note("float16 ends at 65504, so a wider --dtype may hold it");
        }
        error
    }
}
