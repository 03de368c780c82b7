//! The formulas' inner loops, for any set of vector instructions. Each does in registers what `lines` does in passes.
//!
//! They take 16 elements at a time, so their lines are multiples of that. Dtypes and recipes are constants of each
//! loop, since the compiler leaves a branch inside a loop of this size. A closure would be compiled without the
//! instructions, so there are none.

use bytemuck::{bytes_of, cast, pod_read_unaligned};

use super::lines::{HEIGHT, LINE, Strip, least_to_overflow};
use crate::dtype::DType;
use crate::runtime::node::{Blocks, Codes, Outcome, Recipe};

/// Sixteen words, which each operation takes for integers or for floats.
pub trait Vector: Copy {
    fn new(words: [u32; 16]) -> Self;
    fn words(self) -> [u32; 16];
    /// Bytes come as a slice of 16, since the compiler would load an array of them one by one.
    fn from_u8(bytes: &[u8]) -> Self;
    fn from_u16(halves: [u16; 16]) -> Self;
    fn from_f16(halves: [u16; 16]) -> Self;
    /// 2^-8 of each code's value. NaN is taken for a number.
    fn from_e4m3(codes: &[u8]) -> Self;
    /// These three are for integers that fit.
    fn to_u4(self) -> [u8; 8];
    fn to_u8(self) -> [u8; 16];
    fn to_u16(self) -> [u16; 16];
    fn to_f16(self) -> [u16; 16];
    fn nearest_integers(self) -> Self;
    fn to_floats(self) -> Self;
    fn largest_word(self) -> u32;
    /// Its words at the lowest four bits of each index.
    fn look_up(self, indexes: Self) -> Self;

    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn shift_left(self, counts: Self) -> Self;
    fn shift_right(self, counts: Self) -> Self;
    fn add_u32(self, other: Self) -> Self;
    fn sub_u32(self, other: Self) -> Self;
    fn min_u32(self, other: Self) -> Self;
    fn max_u32(self, other: Self) -> Self;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn mul_sub(self, factor: Self, term: Self) -> Self;

    #[inline(always)]
    fn all(word: u32) -> Self {
        Self::new([word; 16])
    }

    #[inline(always)]
    fn all_floats(value: f32) -> Self {
        Self::all(value.to_bits())
    }

    #[inline(always)]
    fn floats(values: &[f32]) -> Self {
        Self::new(pod_read_unaligned(bytemuck::cast_slice(values)))
    }

    #[inline(always)]
    fn magnitude(self) -> Self {
        self.and(Self::all(0x7fff_ffff))
    }

    /// The nearest bfloat16 is in each word's upper half.
    #[inline(always)]
    fn nearest_bf16(self) -> Self {
        self.add_u32(Self::all(0x7fff)).add_u32(self.shift_right(Self::all(16)).and(Self::all(1)))
    }
}

pub const BF16: u8 = 0;
pub const F16: u8 = 1;
pub const F32: u8 = 2;

/// Calls a function with the constant for a dtype as its second generic argument.
macro_rules! for_dtype {
    ($dtype:expr, $function:ident::<$vector:ident $(, $constant:tt)*>($($argument:expr),*)) => {
        match $dtype {
            DType::BF16 => $function::<$vector, { $crate::runtime::cpu::vectors::BF16 } $(, $constant)*>($($argument),*),
            DType::F16 => $function::<$vector, { $crate::runtime::cpu::vectors::F16 } $(, $constant)*>($($argument),*),
            _ => $function::<$vector, { $crate::runtime::cpu::vectors::F32 } $(, $constant)*>($($argument),*),
        }
    };
}

pub(super) use for_dtype;

pub const fn bytes_of_vector(dtype: u8) -> usize {
    if dtype == F32 { 64 } else { 32 }
}

#[inline(always)]
pub fn load<V: Vector, const DTYPE: u8>(bytes: &[u8]) -> V {
    match DTYPE {
        BF16 => V::from_u16(pod_read_unaligned(bytes)).shift_left(V::all(16)),
        F16 => V::from_f16(pod_read_unaligned(bytes)),
        _ => V::new(pod_read_unaligned(bytes)),
    }
}

/// `largest` keeps the largest magnitudes that have been stored.
#[inline(always)]
fn store<V: Vector, const DTYPE: u8>(place: &mut [u8], values: V, largest: &mut V) {
    *largest = largest.max_u32(values.magnitude());
    match DTYPE {
        BF16 => place.copy_from_slice(bytes_of(&values.nearest_bf16().shift_right(V::all(16)).to_u16())),
        F16 => place.copy_from_slice(bytes_of(&values.to_f16())),
        _ => place.copy_from_slice(bytes_of(&values.words())),
    }
}

#[inline(always)]
fn is_finite<V: Vector>(largest: V, dtype: DType) -> bool {
    largest.largest_word() < least_to_overflow(dtype)
}

/// How to decode one line.
pub struct Line<'a> {
    pub codes: Codes,
    pub row: usize,
    pub table: &'a [f32; 256],
    pub scales: &'a [f32],
    pub zeros: Option<&'a [f32]>,
}

/// It returns whether all results are finite, or nothing for codes that it has no loop for.
#[inline(always)]
pub fn decode<V: Vector>(stored: &[u8], line: &Line, result: &mut [u8], dtype: DType) -> Option<bool> {
    let largest = match line.codes {
        Codes::E4m3 if line.zeros.is_none() => for_dtype!(dtype, decode_e4m3::<V>(stored, line, result)),
        Codes::NibbleRows if line.zeros.is_none() => for_dtype!(dtype, decode_nibble_rows::<V>(stored, line, result)),
        Codes::Nibbles { order } => for_dtype!(dtype, decode_nibbles::<V>(stored, line, order, result)),
        _ => return None,
    };
    Some(is_finite(largest, dtype))
}

/// These three return the largest magnitudes.
#[inline(always)]
fn decode_e4m3<V: Vector, const DTYPE: u8>(stored: &[u8], line: &Line, result: &mut [u8]) -> V {
    let (mut largest, mut largest_code) = (V::all(0), V::all(0));
    let inputs = stored.chunks_exact(16).zip(line.scales.chunks_exact(16));
    for (place, (codes, scales)) in result.chunks_exact_mut(bytes_of_vector(DTYPE)).zip(inputs) {
        let values = V::from_e4m3(codes).mul(V::all_floats(256.0));
        largest_code = largest_code.max_u32(values.magnitude());
        store::<V, DTYPE>(place, values.mul(V::floats(scales)), &mut largest);
    }
    let has_nan = largest_code.largest_word() > 448f32.to_bits();
    if has_nan { V::all_floats(f32::NAN) } else { largest }
}

#[inline(always)]
fn decode_nibble_rows<V: Vector, const DTYPE: u8>(stored: &[u8], line: &Line, result: &mut [u8]) -> V {
    let (table, shift, mut largest) = (V::floats(&line.table[..16]), V::all(line.row as u32 % 2 * 4), V::all(0));
    let inputs = stored.chunks_exact(16).zip(line.scales.chunks_exact(16));
    for (place, (codes, scales)) in result.chunks_exact_mut(bytes_of_vector(DTYPE)).zip(inputs) {
        let values = table.look_up(V::from_u8(codes).shift_right(shift));
        store::<V, DTYPE>(place, values.mul(V::floats(scales)), &mut largest);
    }
    largest
}

#[inline(always)]
fn decode_nibbles<V: Vector, const DTYPE: u8>(stored: &[u8], line: &Line, order: [u8; 8], result: &mut [u8]) -> V {
    let (table, shifts) = (V::floats(&line.table[..16]), V::from_u8([order; 2].as_flattened()).shift_left(V::all(2)));
    let factors = line.scales.chunks_exact(16).zip(line.zeros.unwrap_or(&[0.0; LINE]).chunks_exact(16));
    let (mut largest, inputs) = (V::all(0), stored.chunks_exact(8).zip(factors));
    for (place, (codes, (scales, zeros))) in result.chunks_exact_mut(bytes_of_vector(DTYPE)).zip(inputs) {
        let [low, high]: [u32; 2] = pod_read_unaligned(codes);
        let values = table.look_up(V::new(cast([[low; 8], [high; 8]])).shift_right(shifts));
        store::<V, DTYPE>(place, values.sub(V::floats(zeros)).mul(V::floats(scales)), &mut largest);
    }
    largest
}

/// The codes of finite values, and the values of those codes.
#[inline(always)]
fn e4m3<V: Vector>(values: V) -> (V, V) {
    let (sign, clamped) = (values.and(V::all(1 << 31)), values.magnitude().min_u32(V::all_floats(448.0)));
    // Adding a number that is 2^20 times as large rounds to three bits, and leaves them at the end of the sum.
    let power = clamped.and(V::all(0x7f80_0000)).max_u32(V::all(121 << 23));
    let large = power.add_u32(V::all(20 << 23));
    let sum = clamped.add(large);
    let exponent = power.shift_right(V::all(20)).sub_u32(V::all(121 << 3));
    (exponent.add_u32(sum.sub_u32(large)).or(sign.shift_right(V::all(24))), sum.sub(large).or(sign))
}

#[inline(always)]
fn int4<V: Vector>(values: V) -> (V, V) {
    let integers = values.max(V::all_floats(-8.0)).min(V::all_floats(7.0)).nearest_integers();
    (integers.add_u32(V::all(8)), integers.to_floats())
}

/// `factors` are the scales and the multipliers. It returns the sums of the squares of the errors and of the weights.
#[inline(always)]
pub fn encode<V: Vector>(
    weights: &[u8],
    dtype: DType,
    recipe: Recipe,
    factors: [&[f32]; 2],
    codes: &mut [u8],
) -> [f64; 2] {
    let [of_errors, of_weights] = match recipe {
        Recipe::DividedInt4 => for_dtype!(dtype, encode_as::<V, true, true>(weights, factors, codes)),
        Recipe::Divided => for_dtype!(dtype, encode_as::<V, true, false>(weights, factors, codes)),
        _ => for_dtype!(dtype, encode_as::<V, false, false>(weights, factors, codes)),
    };
    [sum(of_errors), sum(of_weights)]
}

#[inline(always)]
pub fn sum<V: Vector>(values: V) -> f64 {
    let [a, b, c, d]: [[f32; 4]; 4] = cast(values.words());
    (0..4).map(|k| (a[k] + b[k]) + (c[k] + d[k])).sum::<f32>().into()
}

#[inline(always)]
fn encode_as<V: Vector, const DTYPE: u8, const DIVIDES: bool, const IS_INT4: bool>(
    weights: &[u8],
    [scales, multipliers]: [&[f32]; 2],
    codes: &mut [u8],
) -> [V; 2] {
    let (mut of_errors, mut of_weights) = (V::all(0), V::all(0));
    let factors = scales.chunks_exact(16).zip(multipliers.chunks_exact(16));
    let inputs = weights.chunks_exact(bytes_of_vector(DTYPE)).zip(factors);
    for (place, (bytes, (scales, multipliers))) in codes.chunks_exact_mut(if IS_INT4 { 8 } else { 16 }).zip(inputs) {
        let (values, scales) = (load::<V, DTYPE>(bytes), V::floats(scales));
        let scaled = if DIVIDES { rounded::<V, DTYPE>(values.div(scales)) } else { values.mul(V::floats(multipliers)) };
        let (integers, kept) = if IS_INT4 { int4(scaled) } else { e4m3(scaled) };
        if IS_INT4 {
            place.copy_from_slice(&integers.to_u4());
        } else {
            place.copy_from_slice(&integers.to_u8());
        }
        let error = kept.mul_sub(scales, values);
        (of_errors, of_weights) = (error.mul_add(error, of_errors), values.mul_add(values, of_weights));
    }
    [of_errors, of_weights]
}

#[inline(always)]
fn rounded<V: Vector, const DTYPE: u8>(values: V) -> V {
    match DTYPE {
        BF16 => values.nearest_bf16().and(V::all(0xffff_0000)),
        F16 => V::from_f16(values.to_f16()),
        _ => values,
    }
}

/// The product of `lefts`, by columns, and the strips in `rights`, each by rows.
#[inline(always)]
pub fn multiply<V: Vector>(lefts: &[[f32; HEIGHT]], rights: &[Strip], products: &mut [[Strip; HEIGHT]]) {
    for (rights, products) in rights.chunks_exact(lefts.len()).zip(products) {
        let mut sums = [V::all(0); HEIGHT];
        for (lefts, rights) in lefts.iter().zip(rights) {
            for (sum, left) in sums.iter_mut().zip(lefts) {
                *sum = V::all_floats(*left).mul_add(V::floats(&rights.0), *sum);
            }
        }
        for (product, sum) in products.iter_mut().zip(sums) {
            *product = Strip(cast(sum.words()));
        }
    }
}

/// One line of what `multiply` gives, times a factor.
pub struct Added<'a> {
    pub products: &'a [[Strip; HEIGHT]],
    pub line: usize,
    pub factor: f32,
}

/// `dtypes` are those of the weights and of the result. It returns whether all results are finite.
#[inline(always)]
pub fn add<V: Vector>(weights: &[u8], added: &Added, result: &mut [u8], [from, to]: [DType; 2]) -> bool {
    let largest = match from {
        DType::BF16 => for_dtype!(to, add_as::<V, BF16>(weights, added, result)),
        DType::F16 => for_dtype!(to, add_as::<V, F16>(weights, added, result)),
        _ => for_dtype!(to, add_as::<V, F32>(weights, added, result)),
    };
    is_finite(largest, to)
}

#[inline(always)]
fn add_as<V: Vector, const TO: u8, const FROM: u8>(weights: &[u8], added: &Added, result: &mut [u8]) -> V {
    let (mut largest, inputs) = (V::all(0), weights.chunks_exact(bytes_of_vector(FROM)).zip(added.products));
    for (place, (bytes, products)) in result.chunks_exact_mut(bytes_of_vector(TO)).zip(inputs) {
        let update = V::floats(&products[added.line].0).mul(V::all_floats(added.factor));
        store::<V, TO>(place, load::<V, FROM>(bytes).add(update), &mut largest);
    }
    largest
}

/// The loops, compiled for one set of instructions that this processor has.
#[derive(Clone, Copy)]
pub struct Loops {
    pub decode: fn(&[u8], &Line, &mut [u8], DType) -> Option<bool>,
    pub encode: Encode,
    pub pack: fn(&[u8], DType, Blocks, &mut [u8]) -> Outcome,
    pub multiply: Multiply,
    pub add: fn(&[u8], &Added, &mut [u8], [DType; 2]) -> bool,
}

type Multiply = fn(&[[f32; HEIGHT]], &[Strip], &mut [[Strip; HEIGHT]]);
type Encode = fn(&[u8], DType, Recipe, [&[f32]; 2], &mut [u8]) -> [f64; 2];
