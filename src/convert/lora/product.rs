//! Adds one update to its weight, whichever way round that is stored.

use std::sync::{Arc, OnceLock};

use crate::convert::quantised::Decoding;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::io::Blob;
use crate::runtime::node::{Codes, Formula, Node, Operand, Role, WHOLE};
use crate::runtime::{self, Source, cpu};
use crate::tensor::Tensor;

/// How many elements of a weight are held at a time for its norms.
const BAND: u64 = 1 << 18;

pub struct Product {
    /// Matrices: B has a row for each output, and A a column for each input.
    pub a: Stored,
    pub b: Stored,
    pub scale: f32,
    /// The weight's rows are the inputs.
    pub is_transposed: bool,
    /// DoRA's, with one value for each output.
    pub magnitude: Option<Stored>,
}

/// The kernels work in float32 and narrower types.
pub fn at_most_float32(tensor: Stored) -> Stored {
    if tensor.dtype == DType::F64 { tensor.cast(DType::F32) } else { tensor }
}

impl Product {
    /// `weight` is a matrix of the product's shape.
    pub fn added_to(&self, name: &Arc<str>, weight: Stored, dtype: DType) -> Arc<Node> {
        let (a, b) = (self.a.clone().cast(DType::F32), self.b.clone().cast(DType::F32));
        let (left, right) = if self.is_transposed { (a.transposed(), b.transposed()) } else { (b, a) };
        let shape = [weight.shape()[0], weight.shape()[1]];
        let operands = vec![
            Operand::new(Role::Main, at_most_float32(weight), [1, 1]),
            Operand::new(Role::Left, left, [1, WHOLE]),
            Operand::new(Role::Right, right, [WHOLE, 1]),
        ];
        let formula = Formula::AddProduct { factor: self.scale };
        let Some(magnitude) = self.magnitude.clone() else { return Node::new(name, shape, formula, operands, dtype) };

        let sum = Node::new(name, shape, formula, operands, DType::F32).result(0);
        let (size, cell) = if self.is_transposed { ([1, shape[1]], [WHOLE, 1]) } else { ([shape[0], 1], [1, WHOLE]) };
        let ratios = Ratios { sum: sum.clone(), magnitude, is_transposed: self.is_transposed, bytes: OnceLock::new() };
        let ratios = Tensor::dense(Source::Stored(Arc::new(ratios), 0), DType::F32, &size);
        Decoding::of(sum, 1).with(Role::Scales, ratios, cell).node(name, shape, Codes::Floats, dtype)
    }
}

/// Each output's magnitude over its norm, in float32.
///
/// A norm needs a whole row or column, which no tile has. So they take a pass of their own when they are first read,
/// in an order that depends on neither the tiles nor the device.
struct Ratios {
    sum: Stored,
    magnitude: Stored,
    is_transposed: bool,
    bytes: OnceLock<Result<Vec<u8>>>,
}

impl Ratios {
    fn compute(&self) -> Result<Vec<u8>> {
        let (rows, columns) = (self.sum.shape()[0], self.sum.shape()[1]);
        let mut squares = vec![0f64; self.magnitude.view.elements() as usize];
        let height = (BAND / columns).max(1);
        for first in (0..rows).step_by(height as usize) {
            let band = runtime::read(&self.sum.with_view(self.sum.view.slice(0, first..rows.min(first + height))))?;
            for (row, bytes) in (first as usize..).zip(band.chunks(4 * columns as usize)) {
                let own = bytes.as_chunks().0.iter().map(|value| f64::from(f32::from_le_bytes(*value)).powi(2));
                if self.is_transposed {
                    squares.iter_mut().zip(own).for_each(|(sum, square)| *sum += square);
                } else {
                    squares[row] = own.sum();
                }
            }
        }
        let magnitudes = runtime::read(&self.magnitude)?;
        let pairs = cpu::numbers(&magnitudes, self.magnitude.dtype).zip(squares);
        Ok(pairs.flat_map(|(magnitude, square)| (magnitude as f32 / square.sqrt() as f32).to_le_bytes()).collect())
    }
}

impl Blob for Ratios {
    fn name(&self) -> &str {
        "DoRA's norms"
    }

    fn size(&self) -> u64 {
        4 * self.magnitude.view.elements()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.bytes.get_or_init(|| self.compute()).as_ref().map_err(Clone::clone)?.read_at(buffer, offset)
    }

    fn is_remote(&self) -> bool {
        false
    }
}
