//! Copying single elements, and transposing blocks of them.

use crate::runtime::batch::Axis;

/// # Safety
/// Each step of `axis` must reach `size` valid bytes on both sides.
pub unsafe fn copy_elements(size: usize, axis: Axis, from: *const u8, to: *mut u8) {
    unsafe fn sized<const SIZE: usize>(axis: Axis, mut from: *const u8, mut to: *mut u8) {
        for _ in 0..axis.extent {
            // SAFETY: the caller vouches for each element, and byte arrays need no alignment.
            unsafe { *to.cast::<[u8; SIZE]>() = *from.cast() };
            (from, to) = (from.wrapping_add(axis.from), to.wrapping_add(axis.to));
        }
    }
    let copy = match size {
        1 => sized::<1>,
        2 => sized::<2>,
        4 => sized::<4>,
        8 => sized::<8>,
        _ => sized::<16>,
    };
    // SAFETY: passed on from the caller; every dtype has one of these sizes.
    unsafe { copy(axis, from, to) }
}

/// With `past_cache`, whole cache lines are written without being fetched first. [`finish_rows`] has to follow.
///
/// # Safety
/// `BYTES` must be valid on both sides, and not overlap.
#[inline]
pub unsafe fn copy_row<const BYTES: usize>(from: *const u8, to: *mut u8, past_cache: bool) {
    if past_cache && to.addr().is_multiple_of(64) {
        #[cfg(target_arch = "x86_64")]
        return (0..BYTES).step_by(16).for_each(|at| {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            // SAFETY: the caller vouches for the bytes, and the destination is aligned.
            unsafe { _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast())) }
        });
    }
    // SAFETY: passed on from the caller.
    unsafe { to.copy_from_nonoverlapping(from, BYTES) }
}

/// Makes the rows that went past the cache visible to all.
pub fn finish_rows() {
    // SAFETY: every x86-64 has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_sfence()
    }
}

/// Makes `height` rows of `width` elements from `width` rows of `height`. Pitches are the bytes between rows.
///
/// # Safety
/// All those rows must be valid, and the two blocks must not overlap.
pub unsafe fn block(
    size: usize,
    height: usize,
    width: usize,
    from: *const u8,
    from_pitch: usize,
    to: *mut u8,
    to_pitch: usize,
) {
    // SAFETY: `vectors` and the rows below cover disjoint parts of the blocks that the caller vouches for.
    unsafe {
        let (done_rows, done_columns) = match size {
            1 => vectors::<16>(height, width, from, from_pitch, to, to_pitch),
            2 => vectors::<8>(height, width, from, from_pitch, to, to_pitch),
            4 => vectors::<4>(height, width, from, from_pitch, to, to_pitch),
            _ => (0, 0),
        };
        for row in if done_columns == width { done_rows } else { 0 }..height {
            let first = if row < done_rows { done_columns } else { 0 };
            let rest = Axis { extent: width - first, from: from_pitch, to: size };
            copy_elements(size, rest, from.add(row * size + first * from_pitch), to.add(row * to_pitch + first * size));
        }
    }
}

/// Transposes squares of `N` elements in 16-byte registers, and returns the height and width that it covered.
#[cfg(target_arch = "x86_64")]
unsafe fn vectors<const N: usize>(
    height: usize,
    width: usize,
    from: *const u8,
    from_pitch: usize,
    to: *mut u8,
    to_pitch: usize,
) -> (usize, usize) {
    use std::arch::x86_64::*;
    for column in 0..width / N {
        for row in 0..height / N {
            // SAFETY: every x86-64 has SSE2, the square is inside both blocks, and the accesses are unaligned ones.
            unsafe {
                let (from, to) =
                    (from.add(row * 16 + column * N * from_pitch), to.add(row * N * to_pitch + column * 16));
                let mut lines: [__m128i; N] =
                    std::array::from_fn(|line| _mm_loadu_si128(from.add(line * from_pitch).cast()));
                // A perfect shuffle, repeated once for each bit of an index, swaps row and column.
                for _ in 0..N.ilog2() {
                    lines = std::array::from_fn(|line| match (N, line % 2, lines[line / 2], lines[line / 2 + N / 2]) {
                        (16, 0, a, b) => _mm_unpacklo_epi8(a, b),
                        (16, _, a, b) => _mm_unpackhi_epi8(a, b),
                        (8, 0, a, b) => _mm_unpacklo_epi16(a, b),
                        (8, _, a, b) => _mm_unpackhi_epi16(a, b),
                        (_, 0, a, b) => _mm_unpacklo_epi32(a, b),
                        (_, _, a, b) => _mm_unpackhi_epi32(a, b),
                    });
                }
                (0..N).for_each(|line| _mm_storeu_si128(to.add(line * to_pitch).cast(), lines[line]));
            }
        }
    }
    (height - height % N, width - width % N)
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn vectors<const N: usize>(_: usize, _: usize, _: *const u8, _: usize, _: *mut u8, _: usize) -> (usize, usize) {
    (0, 0)
}
