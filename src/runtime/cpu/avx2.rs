//! The formulas' inner loops in AVX2, FMA and F16C. Each does in registers what `lines` does in several passes.
//!
//! They take 16 elements at a time, so their lines are multiples of that.

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use super::lines::{HEIGHT, LINE, STRIP, least_to_overflow};
use crate::dtype::DType;
use crate::runtime::node::{Codes, Recipe};

/// Sixteen values.
type Pair = [__m256; 2];

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// The `index`th `T` in `bytes`.
#[inline(always)]
fn nth<T: Pod>(bytes: &[u8], index: usize) -> T {
    bytemuck::pod_read_unaligned(&bytes[index.wrapping_mul(size_of::<T>())..][..size_of::<T>()])
}

#[inline(always)]
fn set_nth<T: Pod>(bytes: &mut [u8], index: usize, value: T) {
    bytes[index.wrapping_mul(size_of::<T>())..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn load(bytes: &[u8], dtype: DType, index: usize) -> Pair {
    if dtype == DType::F32 {
        return nth(bytes, index);
    }
    let [low, high]: [__m128i; 2] = nth(bytes, index);
    if dtype == DType::F16 {
        return [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)];
    }
    cast([_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low)), _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high))])
}

/// The nearest bfloat16 is in each lane's upper half.
#[target_feature(enable = "avx2")]
#[inline]
fn nearest_bf16(values: __m256) -> __m256i {
    let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(cast(values)), _mm256_set1_epi32(1));
    _mm256_add_epi32(_mm256_add_epi32(cast(values), _mm256_set1_epi32(0x7fff)), is_odd)
}

/// Sixteen integers of at most 16 bits, in order.
#[target_feature(enable = "avx2")]
#[inline]
fn pack(low: __m256i, high: __m256i) -> __m256i {
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high))
}

#[target_feature(enable = "avx2")]
#[inline]
fn magnitude(values: __m256) -> __m256i {
    _mm256_and_si256(cast(values), _mm256_set1_epi32(0x7fff_ffff))
}

/// Stores `count` values, which `values` gives by sixteens. It returns whether all are finite.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn fill(bytes: &mut [u8], dtype: DType, count: usize, values: impl FnMut(usize) -> Pair) -> bool {
    const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
    // Each dtype gets a loop of its own.
    let largest = match dtype {
        DType::BF16 => fill_as(bytes, count, values, |[low, high]| {
            pack(_mm256_srli_epi32::<16>(nearest_bf16(low)), _mm256_srli_epi32::<16>(nearest_bf16(high)))
        }),
        DType::F16 => fill_as(bytes, count, values, |[low, high]| {
            [_mm256_cvtps_ph::<NEAREST>(low), _mm256_cvtps_ph::<NEAREST>(high)]
        }),
        _ => fill_as(bytes, count, values, |pair| pair),
    };
    cast::<_, [u32; 8]>(largest).iter().all(|bits| *bits < least_to_overflow(dtype))
}

/// It returns the largest magnitude in each lane.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn fill_as<T: Pod>(
    bytes: &mut [u8],
    count: usize,
    mut values: impl FnMut(usize) -> Pair,
    narrow: impl Fn(Pair) -> T,
) -> __m256i {
    let mut largest = _mm256_setzero_si256();
    for (index, place) in bytes[..count / 16 * size_of::<T>()].chunks_exact_mut(size_of::<T>()).enumerate() {
        let [low, high] = values(index);
        largest = _mm256_max_epu32(largest, _mm256_max_epu32(magnitude(low), magnitude(high)));
        place.copy_from_slice(bytemuck::bytes_of(&narrow([low, high])));
    }
    largest
}

/// The table's values for the lowest four bits of each lane.
#[target_feature(enable = "avx2")]
#[inline]
fn look_up(table: Pair, indexes: __m256i) -> __m256 {
    let (low, high) = (_mm256_permutevar8x32_ps(table[0], indexes), _mm256_permutevar8x32_ps(table[1], indexes));
    _mm256_blendv_ps(low, high, cast(_mm256_slli_epi32::<28>(indexes)))
}

/// One line of a decoding.
pub struct Line<'a> {
    pub stored: &'a [u8],
    pub codes: Codes,
    pub row: usize,
    pub table: &'a [f32; 256],
    pub scales: &'a [f32],
    pub zeros: Option<&'a [f32]>,
}

/// It returns whether all results are finite, or nothing for codes that it has no loop for.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn decode(line: &Line, result: &mut [u8], dtype: DType) -> Option<bool> {
    let table: Pair = cast(line.table.as_chunks::<16>().0[0]);
    match line.codes {
        Codes::E4m3 => {
            let mut highest = _mm_setzero_si128();
            let is_finite = scale_and_store(line, result, dtype, |index| {
                let codes: __m128i = nth(line.stored, index);
                highest = _mm_max_epu8(highest, _mm_or_si128(codes, _mm_set1_epi8(i8::MIN)));
                // In these places of a float16, a code's bits mean 2^-8 of its value.
                let halves =
                    _mm256_and_si256(_mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes)), _mm256_set1_epi16(!0x4000));
                let [low, high]: [__m128i; 2] = cast(halves);
                let factor = _mm256_set1_ps(256.0);
                [_mm256_mul_ps(_mm256_cvtph_ps(low), factor), _mm256_mul_ps(_mm256_cvtph_ps(high), factor)]
            });
            Some(is_finite && !cast::<_, [u8; 16]>(highest).contains(&0xff))
        }
        Codes::Nibbles { order } => {
            let shifts: __m256i = cast(order.map(|nibble| 4 * i32::from(nibble)));
            Some(scale_and_store(line, result, dtype, |index| {
                let [low, high]: [i32; 2] = nth(line.stored, index);
                let values = |word| look_up(table, _mm256_srlv_epi32(_mm256_set1_epi32(word), shifts));
                [values(low), values(high)]
            }))
        }
        Codes::NibbleRows => {
            let shifts = _mm256_set1_epi32(line.row as i32 % 2 * 4);
            Some(scale_and_store(line, result, dtype, |index| {
                let [low, high]: [i64; 2] = nth(line.stored, index);
                let values =
                    |bytes| look_up(table, _mm256_srlv_epi32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes)), shifts));
                [values(low), values(high)]
            }))
        }
        Codes::Floats | Codes::Bytes => None,
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn scale_and_store(line: &Line, result: &mut [u8], dtype: DType, mut values: impl FnMut(usize) -> Pair) -> bool {
    fill(result, dtype, line.scales.len(), |index| {
        let ([mut low, mut high], scales): (Pair, Pair) =
            (values(index), nth(bytemuck::cast_slice(line.scales), index));
        if let Some(zeros) = line.zeros {
            let zeros: Pair = nth(bytemuck::cast_slice(zeros), index);
            (low, high) = (_mm256_sub_ps(low, zeros[0]), _mm256_sub_ps(high, zeros[1]));
        }
        [_mm256_mul_ps(low, scales[0]), _mm256_mul_ps(high, scales[1])]
    })
}

/// The codes of finite values, and the values of those codes.
#[target_feature(enable = "avx2")]
#[inline]
fn e4m3(values: __m256) -> (__m256i, __m256) {
    let sign = _mm256_and_si256(cast(values), _mm256_set1_epi32(i32::MIN));
    let clamped = _mm256_min_epu32(magnitude(values), cast(_mm256_set1_ps(448.0)));
    let power =
        _mm256_max_epu32(_mm256_and_si256(clamped, _mm256_set1_epi32(0x7f80_0000)), _mm256_set1_epi32(121 << 23));
    let large = _mm256_add_epi32(power, _mm256_set1_epi32(20 << 23));
    let sum = _mm256_add_ps(cast(clamped), cast(large));
    let exponent = _mm256_sub_epi32(_mm256_srli_epi32::<20>(power), _mm256_set1_epi32(121 << 3));
    let code = _mm256_add_epi32(exponent, _mm256_sub_epi32(cast(sum), large));
    (_mm256_or_si256(code, _mm256_srli_epi32::<24>(sign)), _mm256_or_ps(_mm256_sub_ps(sum, cast(large)), cast(sign)))
}

#[target_feature(enable = "avx2")]
#[inline]
fn int4(values: __m256) -> (__m256i, __m256) {
    let integers = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_max_ps(values, _mm256_set1_ps(-8.0)), _mm256_set1_ps(7.0)));
    (_mm256_add_epi32(integers, _mm256_set1_epi32(8)), _mm256_cvtepi32_ps(integers))
}

/// It returns the sums of the squares of the errors and of the weights.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn encode(
    weights: &[u8],
    dtype: DType,
    recipe: Recipe,
    [scales, multipliers]: [&[f32]; 2],
    codes: &mut [u8],
) -> [f64; 2] {
    let mut squares = [[_mm256_setzero_ps(); 2]; 2];
    for (index, (scales, multipliers)) in
        scales.as_chunks::<16>().0.iter().zip(multipliers.as_chunks::<16>().0).enumerate()
    {
        let (values, scales, multipliers): (Pair, Pair, Pair) =
            (load(weights, dtype, index), cast(*scales), cast(*multipliers));
        let mut integers = [_mm256_setzero_si256(); 2];
        for half in 0..2 {
            let scaled = if recipe.divides() {
                let exact = _mm256_div_ps(values[half], scales[half]);
                match dtype {
                    DType::BF16 => cast(_mm256_and_si256(nearest_bf16(exact), _mm256_set1_epi32(!0xffff))),
                    DType::F16 => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(exact)),
                    _ => exact,
                }
            } else {
                _mm256_mul_ps(values[half], multipliers[half])
            };
            let kept;
            (integers[half], kept) = if recipe == Recipe::DividedInt4 { int4(scaled) } else { e4m3(scaled) };
            let error = _mm256_fnmadd_ps(kept, scales[half], values[half]);
            squares[0][half] = _mm256_fmadd_ps(error, error, squares[0][half]);
            squares[1][half] = _mm256_fmadd_ps(values[half], values[half], squares[1][half]);
        }
        let [low, high]: [__m128i; 2] = cast(pack(integers[0], integers[1]));
        let bytes = _mm_packus_epi16(low, high);
        if recipe == Recipe::DividedInt4 {
            let pairs = _mm_maddubs_epi16(bytes, _mm_set1_epi16(16 << 8 | 1));
            set_nth(codes, index, _mm_cvtsi128_si64(_mm_packus_epi16(pairs, pairs)));
        } else {
            set_nth(codes, index, bytes);
        }
    }
    squares.map(|[low, high]| cast::<_, [f32; 8]>(_mm256_add_ps(low, high)).iter().sum::<f32>().into())
}

/// The product of `lefts`, by columns, and the strips in `rights`, each by rows.
#[target_feature(enable = "avx2,fma")]
pub fn multiply(lefts: &[[f32; HEIGHT]], rights: &[[f32; STRIP]], products: &mut [[f32; LINE]; HEIGHT]) {
    for (strip, rights) in rights.chunks_exact(lefts.len()).take(LINE / STRIP).enumerate() {
        let mut sums = [[_mm256_setzero_ps(); 2]; HEIGHT];
        for (lefts, rights) in lefts.iter().zip(rights) {
            let rights: Pair = cast(*rights);
            for (sums, left) in sums.iter_mut().zip(lefts) {
                let left = _mm256_set1_ps(*left);
                *sums = [_mm256_fmadd_ps(left, rights[0], sums[0]), _mm256_fmadd_ps(left, rights[1], sums[1])];
            }
        }
        for (products, sums) in products.iter_mut().zip(sums) {
            products.as_chunks_mut::<STRIP>().0[strip] = cast(sums);
        }
    }
}

/// `weights + factor * products`. It returns whether all results are finite.
#[target_feature(enable = "avx2,fma,f16c")]
pub fn add(weights: &[u8], products: &[f32], factor: f32, result: &mut [u8], [from, to]: [DType; 2]) -> bool {
    let factor = _mm256_set1_ps(factor);
    let sum = |weights: Pair, index| {
        let products: Pair = nth(bytemuck::cast_slice(products), index);
        [
            _mm256_add_ps(weights[0], _mm256_mul_ps(products[0], factor)),
            _mm256_add_ps(weights[1], _mm256_mul_ps(products[1], factor)),
        ]
    };
    if from == DType::BF16 {
        return fill(result, to, products.len(), |index| sum(load(weights, DType::BF16, index), index));
    }
    fill(result, to, products.len(), |index| sum(load(weights, from, index), index))
}
