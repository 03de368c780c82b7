//! A quantised weight: the tensors that it is stored as, and the dense one that they stand for.

use std::sync::{Arc, LazyLock};

use serde_json::Value;

use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::runtime::Source;
use crate::runtime::node::{Cell, Codes, Formula, Node, Operand, Role, WHOLE};
use crate::tensor::{Data, Tensor};

pub const LOW_FIRST: Codes = Codes::Nibbles { order: [0, 1, 2, 3, 4, 5, 6, 7] };

/// How a stored tensor's name comes from that of its weight.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Naming {
    /// `proj.weight` and this.
    Suffix(&'static str),
    /// `proj.` and this.
    Beside(&'static str),
}

impl Naming {
    pub fn of(self, weight: &str) -> String {
        match self {
            Self::Suffix(suffix) => format!("{weight}{suffix}"),
            Self::Beside(leaf) => format!("{}.{leaf}", weight.strip_suffix(".weight").unwrap_or(weight)),
        }
    }

    /// The weight that a tensor of this naming is for.
    pub fn weight_of(self, name: &str) -> Option<String> {
        match self {
            Self::Suffix(suffix) => name.strip_suffix(suffix).map(String::from),
            Self::Beside(leaf) => {
                let module = name.strip_suffix(leaf)?.strip_suffix('.')?;
                // Grouped experts have numbered weights in one module.
                let number = module.rsplit_once(".weight").map(|(_, number)| number);
                Some(if number.is_some_and(crate::text::is_number) {
                    module.into()
                } else {
                    format!("{module}.weight")
                })
            }
        }
    }
}

/// How the matrices of a member are shaped in a file, after the weight's leading axes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Form {
    Matrix,
    Transposed,
    /// Transposed, and with its rows in groups of this many on an axis of their own.
    Grouped(u64),
    /// The matrix has one row, and no axis for it.
    Row,
    /// It has one element, on this many axes.
    Scalar(usize),
    /// All elements on the first of this many axes, without the leading ones.
    Flat(usize),
}

impl Form {
    fn is_transposed(self) -> bool {
        matches!(self, Self::Transposed | Self::Grouped(_))
    }

    pub fn stored_shape(self, leading: &[u64], [rows, columns]: [u64; 2]) -> Vec<u64> {
        let own = match self {
            Self::Matrix => vec![rows, columns],
            Self::Transposed => vec![columns, rows],
            Self::Grouped(size) => vec![columns, rows / size, size],
            Self::Row => vec![columns],
            Self::Scalar(axes) => vec![1; axes],
            Self::Flat(axes) => {
                return [vec![leading.iter().product::<u64>() * rows * columns], vec![1; axes - 1]].concat();
            }
        };
        [leading, &own].concat()
    }

    /// From a stack of matrices to what a file has.
    pub fn store(self, stack: Stored, leading: &[u64]) -> Result<Stored> {
        let shape = self.stored_shape(leading, [stack.shape()[1], stack.shape()[2]]);
        if self.is_transposed() { stack.transposed() } else { stack }.reshape(&shape)
    }

    /// The way back, for a tensor with as many elements as `count` matrices of `size`.
    pub fn stack(self, stored: Stored, count: u64, [rows, columns]: [u64; 2]) -> Result<Stored> {
        if self.is_transposed() {
            return Ok(stored.reshape(&[count, columns, rows])?.transposed());
        }
        stored.reshape(&[count, rows, columns])
    }
}

/// A stored tensor that has a part for each part of its weight.
#[derive(Clone)]
pub struct Member {
    pub naming: Naming,
    pub form: Form,
    pub cell: Cell,
    /// An element holds the codes of its cell, in order. Otherwise it is one value for all of them.
    pub is_packed: bool,
    /// A matrix for each of the weight's, or one for all.
    pub stack: Stored,
}

impl Member {
    pub fn matrix(&self, index: u64) -> Result<Stored> {
        self.stack.matrix(index % self.stack.shape()[0])
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let kind = |member: &Self| (member.naming, member.form, member.cell, member.is_packed, member.stack.dtype);
        kind(self) == kind(other)
    }
}

/// A stored tensor that follows from the weight's shape.
#[derive(Clone)]
pub enum Record {
    /// compressed-tensors' `weight_shape`.
    Shape,
    /// GPTQ's `g_idx` for groups of this many neighbours, with what the input has for it.
    Groups(u64, Stored),
    /// bitsandbytes' JSON.
    State(Value),
}

pub struct Weight {
    /// The leading axes, and then the rows and columns that the members' cells count.
    pub shape: Vec<u64>,
    /// The dense tensor has those two the other way round.
    pub is_transposed: bool,
    pub members: Vec<Member>,
    pub records: Vec<(Naming, Record)>,
    /// Everything that it is stored as, for a map that does no more than rename it.
    pub stored: Vec<(Naming, Stored)>,
    /// One for each matrix.
    pub nodes: Vec<Arc<Node>>,
    pub dense: Stored,
}

/// The operands of a decoding. Each is one matrix.
#[derive(Default)]
pub struct Decoding {
    pub operands: Vec<Operand>,
    pub divides: bool,
}

impl Decoding {
    pub fn of(codes: Stored, packed: u64) -> Self {
        Self::default().with(Role::Main, codes, [1, packed])
    }

    pub fn with(mut self, role: Role, tensor: Stored, cell: Cell) -> Self {
        self.operands.push(Operand::new(role, tensor, cell));
        self
    }

    pub fn table(self, table: &Stored) -> Self {
        self.with(Role::Table, table.clone(), [WHOLE, WHOLE])
    }

    pub fn node(self, name: &Arc<str>, shape: [u64; 2], codes: Codes, dtype: DType) -> Arc<Node> {
        let scales = self.operands.iter().find(|operand| operand.role == Role::Scales);
        let block = scales.map_or([WHOLE, WHOLE], |scales| scales.cell);
        Node::new(name, shape, Formula::Decode { codes, block, divides: self.divides }, self.operands, dtype)
    }
}

fn table(size: u32, value: impl Fn(u32) -> f32) -> Stored {
    let bytes = (0..size).flat_map(|code| value(code).to_le_bytes()).collect();
    Tensor::dense(Source::constant(bytes), DType::F32, &[1, size.into()])
}

pub static E2M1: LazyLock<Stored> = LazyLock::new(|| {
    let magnitudes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0f32];
    table(16, |code| if code < 8 { magnitudes[code as usize] } else { -magnitudes[code as usize - 8] })
});

pub static E5M2: LazyLock<Stored> =
    LazyLock::new(|| table(256, |code| half::f16::from_bits((code as u16) << 8).into()));

pub static INT8: LazyLock<Stored> = LazyLock::new(|| table(256, |code| (code as u8 as i8).into()));

static E8M0: LazyLock<Stored> =
    LazyLock::new(|| table(256, |code| if code == 255 { f32::NAN } else { 2f64.powi(code as i32 - 127) as f32 }));

/// The codes and the table for unsigned integers of 4 or 8 bits, to which `offset` is added.
pub fn integers(bits: u64, offset: i16) -> (Codes, Stored) {
    // Every table is a window of this one.
    static ALL: LazyLock<Stored> = LazyLock::new(|| table(512, |index| index as f32 - 128.0));
    let first = (128 + offset) as u64;
    (if bits == 4 { LOW_FIRST } else { Codes::Bytes }, ALL.with_view(ALL.view.slice(1, first..first + (1 << bits))))
}

/// Whether [`as_floats`] knows scales of this type.
pub fn is_scale_dtype(dtype: DType) -> bool {
    dtype.is_castable() || matches!(dtype, DType::F8E4M3 | DType::F8E8M0 | DType::U8)
}

/// A matrix of scales in float32. Plain bytes are exponents.
pub fn as_floats(name: &Arc<str>, scales: Stored) -> Stored {
    let shape = [scales.shape()[0], scales.shape()[1]];
    match scales.dtype {
        DType::F8E4M3 => Decoding::of(scales, 1).node(name, shape, Codes::E4m3, DType::F32).result(0),
        DType::F8E8M0 | DType::U8 => {
            Decoding::of(scales, 1).table(&E8M0).node(name, shape, Codes::Bytes, DType::F32).result(0)
        }
        _ => scales.cast(DType::F32),
    }
}
