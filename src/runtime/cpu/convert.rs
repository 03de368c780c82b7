//! Casts and arithmetic that round as torch does: to nearest even, and from float64 by way of float32.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::CHUNK;
use crate::dtype::DType;
use crate::tensor::Step;

/// Puts elements of `dtype` through `steps`.
pub fn convert(from: &[u8], dtype: DType, steps: &[Step], to: &mut [u8]) {
    let result = steps.iter().fold(dtype, |dtype, step| step.result(dtype));
    if matches!(steps, [Step::Cast { .. }]) && dtype == result {
        to.copy_from_slice(from);
    } else if matches!(steps, [Step::Cast { .. }]) && dtype != DType::F64 && result != DType::F64 {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { cast_with_avx2(from, dtype, to, result) };
        }
        cast(from, dtype, to, result);
    } else {
        for (value, place) in numbers(from, dtype).zip(to.chunks_exact_mut(result.size() as usize)) {
            let (value, _) = steps
                .iter()
                .fold((value, dtype), |(value, dtype), step| (apply(*step, value, dtype), step.result(dtype)));
            store(value, result, place);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn cast_with_avx2(from: &[u8], dtype: DType, to: &mut [u8], result: DType) {
    cast(from, dtype, to, result);
}

/// Between float32, float16 and bfloat16, in loops that the compiler vectorises.
#[inline(always)]
fn cast(from: &[u8], dtype: DType, to: &mut [u8], result: DType) {
    if (dtype, result) == (DType::F32, DType::BF16) {
        let pairs = to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0);
        return pairs.for_each(|(to, from)| *to = to_bf16(f32::from_le_bytes(*from)).to_le_bytes());
    }
    let (mut singles, mut halves) = ([0f32; CHUNK], [f16::ZERO; CHUNK]);
    for (from, to) in from.chunks(CHUNK * dtype.size() as usize).zip(to.chunks_mut(CHUNK * result.size() as usize)) {
        let count = from.len() / dtype.size() as usize;
        let (singles, halves) = (&mut singles[..count], &mut halves[..count]);
        match dtype {
            DType::F32 => bytemuck::cast_slice_mut(singles).copy_from_slice(from),
            DType::BF16 => singles
                .iter_mut()
                .zip(from.as_chunks().0)
                .for_each(|(to, from)| *to = from_bf16(u16::from_le_bytes(*from))),
            _ => {
                bytemuck::cast_slice_mut(halves).copy_from_slice(from);
                halves.convert_to_f32_slice(singles);
            }
        }
        match result {
            DType::F32 => to.copy_from_slice(bytemuck::cast_slice(singles)),
            DType::BF16 => {
                to.as_chunks_mut().0.iter_mut().zip(&*singles).for_each(|(to, from)| *to = to_bf16(*from).to_le_bytes())
            }
            _ => {
                halves.convert_from_f32_slice(singles);
                to.copy_from_slice(bytemuck::cast_slice(halves));
            }
        }
    }
}

#[inline(always)]
pub fn to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { (bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1) >> 16) as u16 }
}

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// The values of `bytes`, if `dtype` is a real number type of 16 bits or more, or an 8-bit integer.
pub fn numbers(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f64> {
    bytes.chunks_exact(dtype.size() as usize).map_while(move |bytes| {
        Some(match dtype {
            DType::F64 => f64::from_le_bytes(*bytes.first_chunk()?),
            DType::F32 => f32::from_le_bytes(*bytes.first_chunk()?).into(),
            DType::F16 => f16::from_le_bytes(*bytes.first_chunk()?).into(),
            DType::BF16 => from_bf16(u16::from_le_bytes(*bytes.first_chunk()?)).into(),
            DType::I64 => i64::from_le_bytes(*bytes.first_chunk()?) as f64,
            DType::I32 => i32::from_le_bytes(*bytes.first_chunk()?).into(),
            DType::I16 => i16::from_le_bytes(*bytes.first_chunk()?).into(),
            DType::I8 => (bytes[0] as i8).into(),
            DType::U8 | DType::Bool => bytes[0].into(),
            _ => return None,
        })
    })
}

/// Below float64, torch computes in float32. Doing so in float64 and rounding gives the same result.
fn apply(step: Step, value: f64, dtype: DType) -> f64 {
    let operand = |operand: f64| if dtype == DType::F64 { operand } else { f64::from(operand as f32) };
    let exact = match step {
        Step::Cast { .. } => value,
        Step::Add(term) => value + operand(term),
        Step::Multiply(factor) => value * operand(factor),
        Step::Divide(divisor) => value / operand(divisor),
    };
    match step.result(dtype) {
        DType::F64 => exact,
        DType::F16 => f16::from_f32(exact as f32).into(),
        DType::BF16 => from_bf16(to_bf16(exact as f32)).into(),
        _ => f64::from(exact as f32),
    }
}

fn store(value: f64, dtype: DType, place: &mut [u8]) {
    // Processors disagree on which NaN arithmetic gives.
    let (double, single) =
        if value.is_nan() { (0x7ff8 << 48, f32::from_bits(0x7fc0 << 16)) } else { (value.to_bits(), value as f32) };
    match dtype {
        DType::F64 => place.copy_from_slice(&double.to_le_bytes()),
        DType::F16 => place.copy_from_slice(&f16::from_f32(single).to_le_bytes()),
        DType::BF16 => place.copy_from_slice(&to_bf16(single).to_le_bytes()),
        _ => place.copy_from_slice(&single.to_le_bytes()),
    }
}
