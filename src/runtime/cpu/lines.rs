//! Arithmetic on short runs of float32 that stay in the cache.
//!
//! This is the portable path. Its loops have no branches, so that the compiler can turn them into the vector
//! instructions of whichever function they are inlined in.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::convert::{from_bf16, to_bf16};
use crate::dtype::DType;

/// The most elements in a run.
pub const LINE: usize = 1024;
/// How many lines of a product are summed together, so that they share the loads of its right factor.
pub const HEIGHT: usize = 6;
/// The columns of that factor that are multiplied at a time.
pub const STRIP: usize = 16;

/// It fills a line of the cache.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Strip(pub [f32; STRIP]);

#[inline(always)]
pub fn widen(bytes: &[u8], dtype: DType, values: &mut [f32]) {
    match dtype {
        DType::BF16 => {
            for (value, bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = from_bf16(u16::from_le_bytes(*bytes));
            }
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; LINE][..values.len()];
            bytemuck::cast_slice_mut(halves).copy_from_slice(&bytes[..2 * values.len()]);
            halves.convert_to_f32_slice(values);
        }
        _ => {
            let length = size_of_val(values);
            bytemuck::cast_slice_mut(values).copy_from_slice(&bytes[..length]);
        }
    }
}

/// It returns whether all results are finite.
#[inline(always)]
pub fn narrow(values: &[f32], dtype: DType, bytes: &mut [u8]) -> bool {
    match dtype {
        DType::BF16 => {
            // NaN needs no care, since it is refused.
            for (bytes, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
                *bytes = ((nearest_bf16(value.to_bits()) >> 16) as u16).to_le_bytes();
            }
        }
        DType::F16 => {
            let halves = &mut [f16::ZERO; LINE][..values.len()];
            halves.convert_from_f32_slice(values);
            bytes[..2 * values.len()].copy_from_slice(bytemuck::cast_slice(halves));
        }
        _ => bytes[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values)),
    }
    largest_magnitude(bytemuck::cast_slice(values), DType::F32) < least_to_overflow(dtype)
}

/// The bits of the least float32 that rounds to infinity in `dtype`.
#[inline(always)]
pub fn least_to_overflow(dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => 0x7f7f_8000,
        DType::F16 => 65520f32.to_bits(),
        _ => f32::INFINITY.to_bits(),
    }
}

/// The result is in the upper half.
#[inline(always)]
fn nearest_bf16(bits: u32) -> u32 {
    bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1)
}

#[inline(always)]
pub fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => from_bf16(to_bf16(value)),
        DType::F16 => f16::from_f32(value).into(),
        _ => value,
    }
}

/// Rounds finite values to those that `dtype` has.
#[inline(always)]
pub fn round(values: &mut [f32], dtype: DType) {
    if dtype == DType::BF16 {
        for value in values {
            *value = f32::from_bits(nearest_bf16(value.to_bits()) & 0xffff_0000);
        }
    } else if dtype == DType::F16 {
        let halves = &mut [f16::ZERO; LINE][..values.len()];
        halves.convert_from_f32_slice(values);
        halves.convert_to_f32_slice(values);
    }
}

/// As the bits of a float32, by which NaN is larger than infinity.
#[inline(always)]
pub fn largest_magnitude(bytes: &[u8], dtype: DType) -> u32 {
    if dtype == DType::F32 {
        return bytes
            .as_chunks()
            .0
            .iter()
            .fold(0, |largest, value| largest.max(u32::from_le_bytes(*value) & 0x7fff_ffff));
    }
    let largest = bytes.as_chunks().0.iter().fold(0, |largest, value| largest.max(u16::from_le_bytes(*value) & 0x7fff));
    if dtype == DType::BF16 { from_bf16(largest) } else { f16::from_bits(largest).into() }.to_bits()
}

#[inline(always)]
pub fn sum_of_squares(values: &[f32]) -> f64 {
    let (groups, rest) = values.as_chunks::<32>();
    let mut sums = [0f32; 32];
    for group in groups {
        for (sum, value) in sums.iter_mut().zip(group) {
            *sum += value * value;
        }
    }
    for (sum, value) in sums.iter_mut().zip(rest) {
        *sum += value * value;
    }
    let eighths: [f32; 8] = std::array::from_fn(|k| sums[k] + sums[k + 8] + sums[k + 16] + sums[k + 24]);
    eighths.iter().sum::<f32>().into()
}

#[inline(always)]
pub fn decode_e4m3(codes: &[u8], values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        let (sign, magnitude) = (u32::from(code & 0x80) << 24, i32::from(code & 0x7f));
        let normal = ((magnitude as u32) << 20).wrapping_add(120 << 23);
        let subnormal = (magnitude as f32 * (1.0 / 512.0)).to_bits();
        let bits = if magnitude < 8 { subnormal } else { normal };
        *value = f32::from_bits(sign | if magnitude == 0x7f { f32::NAN.to_bits() } else { bits });
    }
}

/// Clamps and rounds finite values, and leaves each as the value of its code.
#[inline(always)]
pub fn encode_e4m3(values: &mut [f32], codes: &mut [u8]) {
    for (value, code) in values.iter_mut().zip(codes) {
        let sign = value.to_bits() & 0x8000_0000;
        let magnitude = (value.to_bits() & 0x7fff_ffff).min(448f32.to_bits());
        // A sum with 2^20 times its power of two keeps three bits of a value's fraction. Subnormal codes share 2^-6.
        let power = (magnitude & 0x7f80_0000).max(121 << 23);
        let large = f32::from_bits(power.wrapping_add(20 << 23));
        let sum = f32::from_bits(magnitude) + large;
        let eighths = sum.to_bits().wrapping_sub(large.to_bits());
        *code = (sign >> 24 | (power >> 20).wrapping_sub(121 << 3).wrapping_add(eighths)) as u8;
        *value = f32::from_bits(sign | (sum - large).to_bits());
    }
}

/// The same for integers from -8 to 7, which are stored with 8 added. A last word is filled up with zeros.
#[inline(always)]
pub fn encode_int4(values: &mut [f32], words: &mut [u8], nibbles: &mut [u8; LINE]) {
    // A sum with this has no fraction, and the stored nibble as its lowest bits.
    const LARGE: f32 = 12_582_920.0;
    for (value, nibble) in values.iter_mut().zip(&mut *nibbles) {
        let raised = if *value > -8.0 { *value } else { -8.0 };
        let sum = if raised < 7.0 { raised } else { 7.0 } + LARGE;
        *nibble = sum.to_bits() as u8;
        *value = sum - LARGE;
    }
    let padded = values.len().next_multiple_of(8);
    nibbles[values.len()..padded].fill(0);
    for (byte, pair) in words.iter_mut().zip(nibbles[..padded].as_chunks().0) {
        let pair = u16::from_le_bytes(*pair);
        *byte = (pair | pair >> 4) as u8;
    }
}

#[inline(always)]
pub fn decode_nibbles(codes: &[u8], order: [u8; 8], table: &[f32; 256], values: &mut [f32]) {
    for (index, value) in values.iter_mut().enumerate() {
        let nibble = index - index % 8 + usize::from(order[index % 8]);
        *value = table[usize::from(codes[nibble / 2] >> (nibble % 2 * 4) & 15)];
    }
}

/// The product of `lefts`, by columns, and the strips in `rights`, each by rows.
#[inline(always)]
pub fn multiply(lefts: &[[f32; HEIGHT]], rights: &[Strip], products: &mut [[Strip; HEIGHT]]) {
    for (rights, products) in rights.chunks_exact(lefts.len()).zip(products) {
        for (line, products) in products.iter_mut().enumerate() {
            let mut sums = [0f32; STRIP];
            for (lefts, rights) in lefts.iter().zip(rights) {
                for (sum, right) in sums.iter_mut().zip(rights.0) {
                    *sum = lefts[line].mul_add(right, *sum);
                }
            }
            *products = Strip(sums);
        }
    }
}
