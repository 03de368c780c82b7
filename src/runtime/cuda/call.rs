//! Encodes a computation for its kernel, and reads what that reports. The structs mirror `formulas.cu`.

use bytemuck::{Pod, Zeroable};

use super::entry::{Kernel, THREADS, code};
use crate::dtype::DType;
use crate::runtime::computation::Computation;
use crate::runtime::node::{BLOCK, Codes, Formula, Outcome, ROLES, Role};

/// The words of a report before its sums of squares.
const FLAGS: usize = 2;
/// The side of what one thread of the wide kernel decodes.
const PATCH: usize = 8;
/// The rows to which one thread adds a product.
const PRODUCT_LINES: usize = 4;
/// What one block of threads of the wide kernel encodes.
const WIDE_BLOCK: [u64; 2] = [128, 128];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CallMatrix {
    at: u64,
    pitch: u64,
    columns: u32,
    dtype: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Call {
    /// The operands by role, and then the results.
    matrices: [CallMatrix; ROLES + 2],
    shape: [u32; 2],
    block: [u32; 2],
    skipped: [u32; 2],
    kind: u32,
    order: u32,
    divides: u32,
    team: u32,
    factors: [f32; 2],
    divisor: f32,
    unused: u32,
}

pub struct Prepared {
    pub kernel: Kernel,
    pub blocks: u32,
    /// How many words the kernel reports.
    pub words: usize,
    call: Call,
}

impl Prepared {
    /// `buffer` is the address from which the matrices' places count. All counts must fit in 32 bits. A copy needs
    /// no launch.
    pub fn new(computation: &Computation, buffer: usize) -> Option<Self> {
        let [rows, columns] = computation.shape();
        let mut call = Call { shape: [rows as u32, columns as u32], ..Call::zeroed() };
        let matrices = computation.operands.into_iter().chain(computation.results.iter().copied().map(Some));
        for (encoded, matrix) in call.matrices.iter_mut().zip(matrices) {
            if let Some(matrix) = matrix {
                let (at, pitch) = ((buffer + matrix.at) as u64, matrix.pitch() as u64);
                *encoded = CallMatrix { at, pitch, columns: matrix.columns as u32, dtype: code(matrix.dtype) };
            }
        }
        let (mut blocks, mut words) = ((rows * columns.div_ceil(8)).div_ceil(THREADS as usize), FLAGS);
        let kernel = match computation.node.formula {
            Formula::Copy => return None,
            Formula::Decode { codes, block, divides } => {
                for (axis, (size, skipped)) in computation.blocks(block).into_iter().enumerate() {
                    // The window holds at most one edge of a block that is longer than it, so only that edge matters.
                    let surplus = skipped.min(size.saturating_sub(call.shape[axis] as usize));
                    let size = (size - surplus).min(skipped - surplus + call.shape[axis] as usize);
                    (call.block[axis], call.skipped[axis]) = (size as u32, (skipped - surplus) as u32);
                }
                (call.kind, call.order) = match codes {
                    Codes::E4m3 => (0, 0),
                    Codes::Floats => (1, 0),
                    Codes::Bytes => (2, 0),
                    Codes::NibbleRows => (4, 0),
                    Codes::Nibbles { order } => (3, order.iter().rev().fold(0, |word, at| word << 4 | u32::from(*at))),
                };
                call.divides = divides.into();
                if codes == Codes::E4m3 && !divides && is_in_patches(computation, &call) {
                    blocks = (rows * columns / (PATCH * PATCH)).div_ceil(THREADS as usize);
                    Kernel::DecodeWide
                } else {
                    Kernel::Decode
                }
            }
            Formula::Encode { recipe, block } => {
                call.block = [0, 1].map(|axis| block[axis].min(call.shape[axis].into()) as u32);
                call.kind = recipe as u32;
                let is_wide = block == WIDE_BLOCK && !recipe.divides() && is_in_eights(computation, &call);
                let eights = call.block[0] * call.block[1].div_ceil(8);
                call.team = if is_wide { THREADS } else { eights.next_power_of_two().min(THREADS) };
                let scales = computation.results[1];
                blocks = (scales.rows * scales.columns).div_ceil((THREADS / call.team) as usize);
                words += 2 * blocks;
                if is_wide { Kernel::EncodeWide } else { Kernel::Encode }
            }
            Formula::Pack(kind) => {
                call.kind = kind as u32;
                blocks = (rows * columns / BLOCK).div_ceil(THREADS as usize);
                words += 2 * blocks;
                Kernel::PackBlocks
            }
            Formula::AddProduct { factor } => {
                call.factors[0] = factor;
                blocks = (rows.div_ceil(PRODUCT_LINES) * columns.div_ceil(8)).div_ceil(THREADS as usize);
                Kernel::AddProduct
            }
            Formula::Blend { weights, divisor } => {
                (call.factors, call.divisor) = (weights, divisor);
                Kernel::Blend
            }
        };
        Some(Self { kernel, blocks: blocks as u32, words, call })
    }

    pub fn arguments(&self) -> &[u8] {
        bytemuck::bytes_of(&self.call)
    }
}

/// Whether each patch of the codes has one scale and nothing else, and gives aligned rows of bfloat16.
fn is_in_patches(computation: &Computation, call: &Call) -> bool {
    let has_only_scales =
        computation.operands.iter().flatten().count() == 2 && computation.operand(Role::Scales).is_some();
    let [main, result] = [Role::Main as usize, ROLES].map(|role| call.matrices[role].at);
    has_only_scales
        && computation.results[0].dtype == DType::BF16
        && [call.shape, call.block, call.skipped].as_flattened().iter().all(|size| size.is_multiple_of(PATCH as u32))
        && main.is_multiple_of(PATCH as u64)
        && result.is_multiple_of(2 * PATCH as u64)
}

/// Whether the weight is bfloat16, and each row of it and of its codes is aligned groups of eight.
fn is_in_eights(computation: &Computation, call: &Call) -> bool {
    let [main, result] = [Role::Main as usize, ROLES].map(|role| call.matrices[role].at);
    computation.operand(Role::Main).is_some_and(|weight| weight.dtype == DType::BF16)
        && call.shape[1].is_multiple_of(8)
        && main.is_multiple_of(16)
        && result.is_multiple_of(8)
}

pub fn outcome(words: &[u32]) -> Outcome {
    let mut outcome = Outcome { has_non_finite: words[0] != 0, has_stray_group: words[1] != 0, squares: [0.0; 2] };
    for (index, word) in words[FLAGS..].iter().enumerate() {
        outcome.squares[index % 2] += f64::from(f32::from_bits(*word));
    }
    outcome
}
