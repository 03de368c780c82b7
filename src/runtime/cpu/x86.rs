//! Vectors in AVX2 and in AVX-512.
//!
//! The two types are private, and only `loops!` uses them, behind a test for their instructions. That is what makes
//! each `unsafe` block here sound.

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

use super::lines::{HEIGHT, Strip};
use super::vectors::{self, Added, Line, Loops, Vector};
use crate::dtype::DType;
use crate::runtime::node::{Blocks, Outcome, Recipe};

#[derive(Clone, Copy)]
struct Avx2([__m256i; 2]);

#[derive(Clone, Copy)]
struct Avx512(__m512i);

macro_rules! loops {
    ($vector:ty, $features:literal) => {{
        #[target_feature(enable = $features)]
        fn decode(stored: &[u8], line: &Line, result: &mut [u8], dtype: DType) -> Option<bool> {
            vectors::decode::<$vector>(stored, line, result, dtype)
        }
        #[target_feature(enable = $features)]
        fn encode(weights: &[u8], dtype: DType, recipe: Recipe, factors: [&[f32]; 2], codes: &mut [u8]) -> [f64; 2] {
            vectors::encode::<$vector>(weights, dtype, recipe, factors, codes)
        }
        #[target_feature(enable = $features)]
        fn pack(weights: &[u8], dtype: DType, blocks: Blocks, packed: &mut [u8]) -> Outcome {
            super::blocks::pack_with::<$vector>(weights, dtype, blocks, packed)
        }
        #[target_feature(enable = $features)]
        fn multiply(lefts: &[[f32; HEIGHT]], rights: &[Strip], products: &mut [[Strip; HEIGHT]]) {
            vectors::multiply::<$vector>(lefts, rights, products)
        }
        #[target_feature(enable = $features)]
        fn add(weights: &[u8], added: &Added, result: &mut [u8], dtypes: [DType; 2]) -> bool {
            vectors::add::<$vector>(weights, added, result, dtypes)
        }
        // SAFETY: the processor has the features.
        unsafe {
            Loops {
                decode: |stored, line, result, dtype| decode(stored, line, result, dtype),
                encode: |weights, dtype, recipe, factors, codes| encode(weights, dtype, recipe, factors, codes),
                pack: |weights, dtype, blocks, packed| pack(weights, dtype, blocks, packed),
                multiply: |lefts, rights, products| multiply(lefts, rights, products),
                add: |weights, added, result, dtypes| add(weights, added, result, dtypes),
            }
        }
    }};
}

pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// Those that this processor can run, the fastest first.
pub fn available() -> impl Iterator<Item = Loops> {
    let avx512 = (has_avx2() && is_x86_feature_detected!("avx512f")).then(|| loops!(Avx512, "avx512f"));
    avx512.into_iter().chain(has_avx2().then(|| loops!(Avx2, "avx2,fma,f16c")))
}

/// Defines the methods that are one instruction for each register.
macro_rules! instructions {
    ($($method:ident($($operand:ident),*): $narrow:ident, $wide:ident;)*) => {
        macro_rules! in_avx2 {
            () => {$(
                #[inline(always)]
                fn $method(self, $($operand: Self),*) -> Self {
                    // SAFETY: see the top of this file.
                    unsafe {
                        let low = $narrow(cast(self.0[0]), $(cast($operand.0[0])),*);
                        Self(cast([low, $narrow(cast(self.0[1]), $(cast($operand.0[1])),*)]))
                    }
                }
            )*};
        }
        macro_rules! in_avx512 {
            () => {$(
                #[inline(always)]
                fn $method(self, $($operand: Self),*) -> Self {
                    // SAFETY: see the top of this file.
                    unsafe { Self(cast($wide(cast(self.0), $(cast($operand.0)),*))) }
                }
            )*};
        }
    };
}

instructions! {
    nearest_integers(): _mm256_cvtps_epi32, _mm512_cvtps_epi32;
    to_floats(): _mm256_cvtepi32_ps, _mm512_cvtepi32_ps;
    and(other): _mm256_and_si256, _mm512_and_si512;
    or(other): _mm256_or_si256, _mm512_or_si512;
    shift_left(counts): _mm256_sllv_epi32, _mm512_sllv_epi32;
    shift_right(counts): _mm256_srlv_epi32, _mm512_srlv_epi32;
    add_u32(other): _mm256_add_epi32, _mm512_add_epi32;
    sub_u32(other): _mm256_sub_epi32, _mm512_sub_epi32;
    min_u32(other): _mm256_min_epu32, _mm512_min_epu32;
    max_u32(other): _mm256_max_epu32, _mm512_max_epu32;
    add(other): _mm256_add_ps, _mm512_add_ps;
    sub(other): _mm256_sub_ps, _mm512_sub_ps;
    mul(other): _mm256_mul_ps, _mm512_mul_ps;
    div(other): _mm256_div_ps, _mm512_div_ps;
    min(other): _mm256_min_ps, _mm512_min_ps;
    max(other): _mm256_max_ps, _mm512_max_ps;
    mul_add(factor, term): _mm256_fmadd_ps, _mm512_fmadd_ps;
    mul_sub(factor, term): _mm256_fmsub_ps, _mm512_fmsub_ps;
}

/// Defines the other methods, each with its body in an `unsafe` block.
macro_rules! methods {
    ($(fn $method:ident $arguments:tt -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $method $arguments -> $result {
            // SAFETY: see the top of this file.
            unsafe { $body }
        }
    )*};
}

/// What both sets do alike.
macro_rules! in_both {
    () => {
        #[inline(always)]
        fn new(words: [u32; 16]) -> Self {
            Self(cast(words))
        }

        #[inline(always)]
        fn words(self) -> [u32; 16] {
            cast(self.0)
        }

        methods! {
            fn from_e4m3(codes: &[u8]) -> Self {
                let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(pod_read_unaligned(codes)));
                Self::from_f16(cast(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000))))
            }
            fn to_u4(self) -> [u8; 8] {
                let pairs = _mm_maddubs_epi16(cast(self.to_u8()), _mm_set1_epi16(16 << 8 | 1));
                _mm_cvtsi128_si64(_mm_packus_epi16(pairs, pairs)).to_le_bytes()
            }
        }
    };
}

impl Vector for Avx2 {
    in_both!();
    in_avx2!();
    methods! {
        fn from_u8(bytes: &[u8]) -> Self {
            let [low, high]: [i64; 2] = pod_read_unaligned(bytes);
            Self([_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(low)), _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(high))])
        }
        fn from_u16(halves: [u16; 16]) -> Self {
            let [low, high]: [__m128i; 2] = cast(halves);
            Self([_mm256_cvtepu16_epi32(low), _mm256_cvtepu16_epi32(high)])
        }
        fn from_f16(halves: [u16; 16]) -> Self {
            let [low, high]: [__m128i; 2] = cast(halves);
            Self(cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]))
        }
        fn to_u8(self) -> [u8; 16] {
            let [low, high]: [__m128i; 2] = cast(self.to_u16());
            cast(_mm_packus_epi16(low, high))
        }
        fn to_u16(self) -> [u16; 16] {
            cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(self.0[0], self.0[1])))
        }
        fn to_f16(self) -> [u16; 16] {
            let [low, high]: [__m256; 2] = cast(self.0);
            cast([_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high)])
        }
        fn largest_word(self) -> u32 {
            let [low, high]: [__m128i; 2] = cast(_mm256_max_epu32(self.0[0], self.0[1]));
            let four = _mm_max_epu32(low, high);
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<1>(two))) as u32
        }
        fn look_up(self, indexes: Self) -> Self {
            let ([first, second], mut found): ([__m256; 2], _) = (cast(self.0), indexes);
            for half in &mut found.0 {
                let (low, high) = (_mm256_permutevar8x32_ps(first, *half), _mm256_permutevar8x32_ps(second, *half));
                *half = cast(_mm256_blendv_ps(low, high, cast(_mm256_slli_epi32::<28>(*half))));
            }
            found
        }
    }
}

impl Vector for Avx512 {
    in_both!();
    in_avx512!();
    methods! {
        fn from_u8(bytes: &[u8]) -> Self { Self(_mm512_cvtepu8_epi32(pod_read_unaligned(bytes))) }
        fn from_u16(halves: [u16; 16]) -> Self { Self(_mm512_cvtepu16_epi32(cast(halves))) }
        fn from_f16(halves: [u16; 16]) -> Self { Self(cast(_mm512_cvtph_ps(cast(halves)))) }
        fn to_u8(self) -> [u8; 16] { cast(_mm512_cvtepi32_epi8(self.0)) }
        fn to_u16(self) -> [u16; 16] { cast(_mm512_cvtepi32_epi16(self.0)) }
        fn to_f16(self) -> [u16; 16] { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0))) }
        fn largest_word(self) -> u32 { _mm512_reduce_max_epu32(self.0) }
        fn look_up(self, indexes: Self) -> Self { Self(_mm512_permutexvar_epi32(indexes.0, self.0)) }
    }
}
