//! Packs rows of weights into GGUF's blocks. `pack_blocks` in `formulas.cu` must give the same bytes.

use half::f16;

use super::lines;
use super::vectors::{self, Vector};
use crate::dtype::DType;
use crate::runtime::node::{BLOCK, Blocks, Outcome};

/// How many blocks have their scales computed together, so that the divisions overlap.
const BATCH: usize = 32;

/// A block's scale before it is rounded. `extreme` is its first value of the largest magnitude.
#[inline(always)]
fn scale_of(blocks: Blocks, extreme: f32) -> f32 {
    match blocks {
        Blocks::Q8_0 => extreme.abs() / 127.0,
        Blocks::Q4_0 => extreme / -8.0,
    }
}

#[inline(always)]
fn multiplier_of(scale: f32) -> f32 {
    let multiplier = 1.0 / scale;
    if multiplier.is_finite() { multiplier } else { 0.0 }
}

#[inline(always)]
fn first_extreme(values: &[f32; BLOCK]) -> f32 {
    let largest = lines::largest_magnitude(bytemuck::cast_slice(values), DType::F32);
    values.iter().copied().find(|value| value.abs().to_bits() == largest).unwrap_or_default()
}

/// The portable path. `weights` and `packed` are the same whole blocks.
#[inline(always)]
pub fn pack(weights: &[u8], dtype: DType, blocks: Blocks, packed: &mut [u8]) -> Outcome {
    let (mut outcome, mut values) = (Outcome::default(), [0f32; BLOCK]);
    for (bytes, place) in weights.chunks(BLOCK * dtype.size() as usize).zip(packed.chunks_mut(blocks.bytes())) {
        lines::widen(bytes, dtype, &mut values);
        let scale = scale_of(blocks, first_extreme(&values));
        let (multiplier, stored) = (multiplier_of(scale), f16::from_f32(scale));
        outcome.has_non_finite |= !stored.is_finite();
        let (head, codes) = place.split_at_mut(2);
        head.copy_from_slice(&stored.to_le_bytes());
        codes.fill(0);
        for (at, value) in values.into_iter().enumerate() {
            let kept = if blocks == Blocks::Q8_0 {
                let kept = (value * multiplier).round();
                codes[at] = kept as i8 as u8;
                kept
            } else {
                let code = ((value * multiplier + 8.5) as u8).min(15);
                codes[at % 16] |= code << (at / 16 * 4);
                f32::from(code) - 8.0
            };
            outcome.squares[0] += f64::from(value - kept * stored.to_f32()).powi(2);
            outcome.squares[1] += f64::from(value).powi(2);
        }
    }
    outcome
}

/// The same with vector instructions.
#[inline(always)]
pub fn pack_with<V: Vector>(weights: &[u8], dtype: DType, blocks: Blocks, packed: &mut [u8]) -> Outcome {
    let (mut outcome, size) = (Outcome::default(), dtype.size() as usize);
    for (bytes, place) in weights.chunks(BATCH * BLOCK * size).zip(packed.chunks_mut(BATCH * blocks.bytes())) {
        match blocks {
            Blocks::Q8_0 => vectors::for_dtype!(dtype, pack_batch::<V, false>(bytes, place, &mut outcome)),
            Blocks::Q4_0 => vectors::for_dtype!(dtype, pack_batch::<V, true>(bytes, place, &mut outcome)),
        }
    }
    outcome
}

/// Rounds halves away from zero. Setting the last bit lifts a half, and carries nothing else past one.
#[inline(always)]
fn rounded_away<V: Vector>(values: V) -> V {
    values.or(V::all(1)).nearest_integers()
}

#[inline(always)]
fn pack_batch<V: Vector, const DTYPE: u8, const IS_Q4: bool>(weights: &[u8], packed: &mut [u8], outcome: &mut Outcome) {
    let (blocks, half) = (if IS_Q4 { Blocks::Q4_0 } else { Blocks::Q8_0 }, vectors::bytes_of_vector(DTYPE));
    let mut scales = [0f32; BATCH];
    for (extreme, bytes) in scales.iter_mut().zip(weights.chunks_exact(2 * half)) {
        let (low, high) = (vectors::load::<V, DTYPE>(&bytes[..half]), vectors::load::<V, DTYPE>(&bytes[half..]));
        *extreme = if IS_Q4 {
            first_extreme(&bytemuck::cast([low.words(), high.words()]))
        } else {
            f32::from_bits(low.magnitude().max_u32(high.magnitude()).largest_word())
        };
    }
    let mut multipliers = [0f32; BATCH];
    for (scale, multiplier) in scales.iter_mut().zip(&mut multipliers) {
        *scale = scale_of(blocks, *scale);
        *multiplier = multiplier_of(*scale);
    }
    let halves = [V::floats(&scales[..16]).to_f16(), V::floats(&scales[16..]).to_f16()];
    let stored: [f32; BATCH] = bytemuck::cast([V::from_f16(halves[0]).words(), V::from_f16(halves[1]).words()]);
    outcome.has_non_finite |=
        lines::largest_magnitude(bytemuck::cast_slice(&stored), DType::F32) >= f32::INFINITY.to_bits();

    let (mut of_errors, mut of_weights) = (V::all(0), V::all(0));
    for (at, (bytes, place)) in weights.chunks_exact(2 * half).zip(packed.chunks_exact_mut(blocks.bytes())).enumerate()
    {
        let (multiplier, scale, mut codes) =
            (V::all_floats(multipliers[at]), V::all_floats(stored[at]), [V::all(0); 2]);
        for (side, codes) in codes.iter_mut().enumerate() {
            let values = vectors::load::<V, DTYPE>(&bytes[side * half..][..half]);
            let kept = if IS_Q4 {
                let lifted = values.mul(multiplier).add(V::all_floats(8.5));
                *codes = rounded_away(lifted.sub(V::all_floats(0.5))).min_u32(V::all(15));
                codes.sub_u32(V::all(8))
            } else {
                let kept = rounded_away(values.mul(multiplier));
                *codes = kept.and(V::all(255));
                kept
            };
            let error = kept.to_floats().mul_sub(scale, values);
            (of_errors, of_weights) = (error.mul_add(error, of_errors), values.mul_add(values, of_weights));
        }
        place[..2].copy_from_slice(&halves.as_flattened()[at].to_le_bytes());
        if IS_Q4 {
            place[2..].copy_from_slice(&codes[0].or(codes[1].shift_left(V::all(4))).to_u8());
        } else {
            place[2..18].copy_from_slice(&codes[0].to_u8());
            place[18..].copy_from_slice(&codes[1].to_u8());
        }
    }
    outcome.squares[0] += vectors::sum(of_errors);
    outcome.squares[1] += vectors::sum(of_weights);
}
