//! The types of GGUF's tensors, and the way between its blocks and dense values.

use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::runtime::Source;
use crate::runtime::node::{BLOCK, Blocks, Codes, Formula, Node, Operand, Role, WHOLE};
use crate::tensor::{Data, Tensor};

/// A type that mapc reads and writes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type {
    pub name: &'static str,
    pub number: u32,
    /// `general.file_type`, where most weights have it.
    pub file_type: u32,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Dense(DType),
    Packed(Blocks),
}

const TYPES: [Type; 5] = [
    Type { name: "f32", number: 0, file_type: 0, form: Form::Dense(DType::F32) },
    Type { name: "f16", number: 1, file_type: 1, form: Form::Dense(DType::F16) },
    Type { name: "bf16", number: 30, file_type: 32, form: Form::Dense(DType::BF16) },
    Type { name: "q8_0", number: 8, file_type: 7, form: Form::Packed(Blocks::Q8_0) },
    Type { name: "q4_0", number: 2, file_type: 2, form: Form::Packed(Blocks::Q4_0) },
];

/// The names of the other types, by their numbers.
const OTHERS: &str = "- - - q4_1 - - q5_0 q5_1 - q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs iq2_xs iq3_xxs iq1_s \
                      iq4_nl iq3_s iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m - - - - tq1_0 tq2_0 - - - mxfp4";

pub fn other_name(number: u32) -> String {
    let name = OTHERS.split(' ').nth(number as usize).filter(|name| *name != "-");
    name.map_or(format!("type {number}"), String::from)
}

pub fn blocks_named(name: &str) -> Option<Blocks> {
    match TYPES.iter().find(|known| known.name.eq_ignore_ascii_case(name))?.form {
        Form::Packed(blocks) => Some(blocks),
        Form::Dense(_) => None,
    }
}

impl Type {
    pub fn numbered(number: u32) -> Option<Self> {
        TYPES.into_iter().find(|known| known.number == number)
    }

    /// That of a dense tensor or of what [`packed`] gives, with the shape of its values.
    pub fn of(tensor: &Stored) -> Option<(Self, Vec<u64>)> {
        let (mut form, mut shape) = (Form::Dense(tensor.dtype), tensor.shape().to_vec());
        if let Some((piece, last)) = tensor.view.pieces.first().zip(shape.last_mut())
            && let Source::Computed(node, _) = &piece.source.data
            && let Formula::Pack(blocks) = node.formula
        {
            (form, *last) = (Form::Packed(blocks), node.shape[1]);
        }
        Some((TYPES.into_iter().find(|known| known.form == form)?, shape))
    }

    /// Nothing, if the rows are not whole blocks.
    pub fn bytes(self, shape: &[u64]) -> Option<u64> {
        let elements: u64 = shape.iter().product();
        match self.form {
            Form::Dense(dtype) => Some(elements * dtype.size()),
            Form::Packed(blocks) => has_whole_blocks(shape).then(|| elements / BLOCK as u64 * blocks.bytes() as u64),
        }
    }

    /// The values of a tensor whose bytes begin at `source`. Those of blocks are exact in float32.
    pub fn values(self, name: &str, source: Source, shape: &[u64]) -> Result<Stored> {
        let blocks = match self.form {
            Form::Dense(dtype) => return Ok(Tensor::dense(source, dtype, shape)),
            Form::Packed(blocks) => blocks,
        };
        let (count, pitch) = (shape.iter().product::<u64>() / BLOCK as u64, blocks.bytes() as u64);
        // Each block is one row of the node, or two for the two nibbles of its bytes.
        let (codes, height, table): (_, _, Vec<f32>) = match blocks {
            Blocks::Q8_0 => (Codes::Bytes, 1, (0..=u8::MAX).map(|code| f32::from(code as i8)).collect()),
            Blocks::Q4_0 => (Codes::NibbleRows, 2, (-8..8i8).map(f32::from).collect()),
        };
        let (width, block) = (pitch - 2, [height, WHOLE]);
        let main = Tensor::strided(source.clone(), DType::U8, 2, &[count, width], &[pitch, 1]);
        let scales = Tensor::strided(source, DType::F16, 0, &[count, 1], &[pitch / 2, 1]).cast(DType::F32);
        let table =
            Tensor::dense(Source::constant(bytemuck::cast_slice(&table).into()), DType::F32, &[1, table.len() as u64]);
        let operands = vec![
            Operand::new(Role::Main, main, [height, 1]),
            Operand::new(Role::Scales, scales, block),
            Operand::new(Role::Table, table, [WHOLE; 2]),
        ];
        let formula = Formula::Decode { codes, block, divides: false };
        let node = Node::new(&name.into(), [count * height, width], formula, operands, DType::F32);
        Ok(Tensor::dense(Source::Computed(node, 0), DType::F32, shape))
    }
}

fn has_whole_blocks(shape: &[u64]) -> bool {
    shape.last().is_some_and(|width| width.is_multiple_of(BLOCK as u64)) && !shape.contains(&0)
}

/// The bytes of a weight's blocks, and the node that computes them. Nothing, if its rows are not whole blocks.
pub fn packed(name: &str, weight: &Stored, blocks: Blocks) -> Result<Option<(Stored, Arc<Node>)>> {
    let Some((&width, leading)) = weight.shape().split_last().filter(|_| has_whole_blocks(weight.shape())) else {
        return Ok(None);
    };
    let weight = if weight.dtype == DType::F64 { weight.clone().cast_weight(DType::F32, name) } else { weight.clone() };
    let node = Node::packing(&name.into(), weight.reshape(&[leading.iter().product(), width])?, blocks);
    let bytes = node.result(0);
    let shape = [leading, &bytes.shape()[1..]].concat();
    Ok(Some((bytes.reshape(&shape)?, node)))
}
