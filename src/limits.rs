//! Bounds on untrusted input, each far above real use. `docs/guarantees.md` lists them.

use std::fmt::Display;

use crate::error::{Error, Result};

pub const MAP_BYTES: u64 = 4 << 20;
/// On the search path.
pub const MAP_FILES: usize = 1024;
pub const CONFIG_BYTES: u64 = 64 << 20;
/// Each takes far more memory than its text.
pub const CONFIG_VALUES: usize = 1_000_000;
pub const PLAN_BYTES: u64 = 1 << 30;
/// One entry of a trainer's further state.
pub const STATE_BYTES: u64 = 1 << 30;
pub const PICKLE_BYTES: u64 = 1 << 30;
pub const PICKLE_OBJECTS: usize = 40_000_000;
pub const PICKLE_STACK: usize = 4_000_000;
/// In a distributed checkpoint, of all tensors and objects together.
pub const CHUNKS: usize = 8_000_000;
pub const SAFETENSORS_HEADER_BYTES: u64 = 100_000_000;
pub const GGUF_HEADER_BYTES: u64 = 100_000_000;
pub const GGUF_KEYS: u64 = 1 << 16;
/// In all arrays of a header together.
pub const GGUF_VALUES: u64 = 8_000_000;
pub const GGUF_TOKENS: u64 = 1 << 20;
pub const NAME_BYTES: usize = 4096;
/// Brackets, indentation, imports, definitions that use others, and containers in a pickle.
pub const NESTING: usize = 48;
pub const AXES: usize = 16;
pub const ELEMENTS: u64 = 1 << 48;
/// The product of all parallel degrees.
pub const RANKS: u64 = 1 << 16;
/// In a layout, a file, or the range of one capture.
pub const TENSORS: usize = 500_000;
/// Tensors in a plan, on all ranks, intermediate ones included.
pub const WIRES: usize = 4_000_000;
/// Rules in a map, once its parts, word lists and tuples are written out.
pub const RULES: usize = 100_000;
pub const PIECES: usize = 1_000_000;
/// Combinations of `choose` variants in one map.
pub const VARIANTS: usize = 256;
/// Operations in one expression's evaluation.
pub const EVALUATION_STEPS: usize = 1_000_000;
/// In fitting a map to a model, under all its choices. A step of an expression, a name that is tried on a rule,
/// and a few bytes of a name that is made count one each.
pub const FITTING_STEPS: usize = 150_000_000;

/// The refusal of a file that may well be intact.
pub fn exceeded(file: impl Display, limit: impl Display) -> Error {
    err!(Checkpoint: TooLarge, "{file} is past mapc's limit of {limit}")
        .help("check that it is the file that you mean; a true checkpoint can be saved in several smaller ones")
}

/// The number of elements in `shape`, if it is within the limits.
pub fn elements(shape: &[u64]) -> Result<u64> {
    if shape.len() > AXES {
        bail!(Checkpoint, "a tensor has {} axes, and the limit is {AXES}", shape.len());
    }
    match shape.iter().try_fold(1u64, |n, &size| n.checked_mul(size.max(1))) {
        Some(bound) if bound <= ELEMENTS => Ok(shape.iter().product()),
        _ => bail!(Checkpoint, "the shape {shape:?} exceeds the limit of 2^48 elements"),
    }
}
