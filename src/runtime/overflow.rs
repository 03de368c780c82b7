//! Refuses to turn a finite weight into infinity. Results are scanned, and sources read again only behind an infinity.

use std::sync::Arc;

use super::{Source, Target, Task, cpu};
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::{Cause, Tensor, Term};

/// How many elements are read again at a time.
const CHUNK: usize = 1 << 12;

/// Why `tensor` has to be watched, if it has.
pub fn cause(tensor: &Tensor<Source>) -> Option<&Cause> {
    let mut terms = tensor.view.pieces.iter().map(|piece| &piece.source);
    terms.find(|term| term.cause.is_some() && term.can_overflow())?.cause.as_ref()
}

/// Results that go straight to memory are not scanned. Only float16's range is worth this second pass.
pub fn second_pass<'a>(tensor: &Tensor<Source>) -> Option<Task<'a>> {
    let is_needed = tensor.dtype == DType::F16 && cause(tensor).is_some();
    is_needed.then(|| Task::Write { tensor: tensor.clone(), target: Target::Nowhere })
}

/// `bytes` are the results for `tensor` from `offset` on.
pub fn check(tensor: &Tensor<Source>, cause: &Cause, bytes: &[u8], offset: u64) -> Result<()> {
    if !has_infinity(bytes, tensor.dtype) {
        return Ok(());
    }
    let size = tensor.dtype.size() as usize;
    let flat = tensor.view.clone().reshape(&[tensor.view.elements()])?;
    for (index, chunk) in bytes.chunks(CHUNK * size).enumerate() {
        if !has_infinity(chunk, tensor.dtype) {
            continue;
        }
        let first = offset / size as u64 + (index * CHUNK) as u64;
        let stored = flat.slice(0, first..first + (chunk.len() / size) as u64).map_sources(|term| as_stored(&term));
        let before = super::read_numbers(&Tensor { dtype: DType::F64, view: stored })?;
        let mut pairs = before.into_iter().zip(cpu::numbers(chunk, tensor.dtype));
        if let Some((value, _)) = pairs.find(|(before, after)| before.is_finite() && after.is_infinite()) {
            let help = match cause.rule {
                Some(_) => "the map's cast or arithmetic needs a dtype with a wider range".into(),
                None => format!("choose a wider dtype, or spare this tensor with --keep-dtype '{}'", cause.name),
            };
            let error = err!(Usage, "{} would overflow: its value {value:e} would become infinity", cause.name);
            return Err(error.help(help));
        }
    }
    Ok(())
}

/// The term's stored values, in float64.
fn as_stored(term: &Term<Source>) -> Arc<Term<Source>> {
    let steps = vec![crate::tensor::Step::Cast { from: None, to: Some(DType::F64) }];
    Arc::new(Term { data: term.data.clone(), dtype: term.dtype, steps, cause: None })
}

/// It does not stop early, so that the loop is vectorised.
fn has_infinity(bytes: &[u8], dtype: DType) -> bool {
    macro_rules! any {
        ($bits:ty, $infinity:expr) => {{
            let magnitudes = bytes.as_chunks().0.iter().map(|value| <$bits>::from_le_bytes(*value) << 1);
            magnitudes.fold(0, |found: $bits, magnitude| found | <$bits>::from(magnitude == $infinity << 1)) != 0
        }};
    }
    match dtype {
        DType::F16 => any!(u16, 0x7c00),
        DType::BF16 => any!(u16, 0x7f80),
        DType::F32 => any!(u32, 0x7f80_0000),
        _ => any!(u64, 0x7ff0 << 48),
    }
}
