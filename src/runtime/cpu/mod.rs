//! Moves and computations on the CPU.

mod blocks;
mod convert;
pub(super) mod formulas;
mod lines;
mod transpose;
pub(super) mod vectors;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use convert::numbers;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::Lane;
use super::batch::{Axis, Move};
use super::computation::Computation;
use super::node::Outcome;
use crate::error::Result;
use convert::convert;

/// Elements that go through the stack at a time, when a move both reorders and converts.
const CHUNK: usize = 1024;

/// Its buffers grow to what tiles need, which is usually far below their limits.
#[derive(Default)]
pub(super) struct CpuLane {
    input: Vec<CacheLine>,
    output: Vec<CacheLine>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Keeps the contents.
fn grow(buffer: &mut Vec<CacheLine>, size: usize) {
    let lines = size.div_ceil(size_of::<CacheLine>());
    if lines <= buffer.len() {
        return;
    }
    // Room that is not touched costs nothing, unlike the old block that a second growth would leave behind.
    let room = if size > 4 << 20 { lines.max((24 << 20) / size_of::<CacheLine>()) } else { lines };
    buffer.reserve_exact(room - buffer.len());
    // A transpose touches a page for each row of its tile, which is more than the TLB holds of small ones.
    #[cfg(target_os = "linux")]
    if size >= 4 << 20 {
        let start = buffer.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(1 << 16);
        // SAFETY: the range is inside the allocation, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), (size - skipped) & !0xffff, libc::MADV_HUGEPAGE) };
    }
    buffer.resize(lines, CacheLine::zeroed());
}

impl Lane for CpuLane {
    fn buffers(&mut self, input: usize, output: usize) -> Result<(&mut [u8], &mut [u8])> {
        grow(&mut self.input, input);
        grow(&mut self.output, output);
        Ok((cast_slice_mut(&mut self.input), cast_slice_mut(&mut self.output)))
    }

    unsafe fn execute(&mut self, moves: &[Move], _: usize) -> Result<()> {
        let (input, output) = (self.input.as_ptr() as usize, self.output.as_mut_ptr() as usize);
        for movement in moves {
            let (from, to) = (movement.from.address(input, output), movement.to.address(input, output));
            // SAFETY: the caller vouches for every address of the move.
            unsafe { perform(movement, from as *const u8, to as *mut u8) };
        }
        Ok(())
    }

    fn compute(&mut self, computation: &Computation) -> Result<Outcome> {
        Ok(formulas::compute(computation, cast_slice_mut(&mut self.output), formulas::available().next()))
    }

    fn differ(&mut self, [a, b]: [usize; 2], length: usize) -> Result<bool> {
        let output: &[u8] = cast_slice(&self.output);
        Ok(output[a..][..length] != output[b..][..length])
    }

    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]> {
        Ok(&cast_slice(&self.output)[start..][..length])
    }
}

/// # Safety
/// Every element that the move's axes reach from `from` must be readable, and from `to` writable and not among them.
pub(super) unsafe fn perform(movement: &Move, from: *const u8, to: *mut u8) {
    let (size, result_size) = movement.sizes();
    let single = Axis { extent: 1, from: size, to: result_size };
    let (&inner, outer) = movement.axes.split_last().unwrap_or((&single, &[]));
    let across =
        outer.iter().position(|axis| axis.from == size).filter(|_| inner.from != size && inner.to == result_size);
    if let Some(across) = across {
        let others: Vec<Axis> = [&outer[..across], &outer[across + 1..]].concat();
        // SAFETY: the two axes, at each point of the others, are the move's own elements.
        each(&others, from, to, &|from, to| unsafe { transposed(movement, outer[across], inner, from, to) });
    } else if (inner.from, inner.to) == (size, result_size) {
        // SAFETY: the inner axis is a run on both sides.
        each(outer, from, to, &|from, to| unsafe { run(movement, inner.extent, from, to) });
    } else {
        // SAFETY: the inner axis, at each point of the others, is the move's own elements.
        each(outer, from, to, &|from, to| unsafe { strided(movement, inner, from, to) });
    }
}

fn each(axes: &[Axis], from: *const u8, to: *mut u8, body: &impl Fn(*const u8, *mut u8)) {
    let Some((axis, inner)) = axes.split_first() else { return body(from, to) };
    for index in 0..axis.extent {
        each(inner, from.wrapping_add(index * axis.from), to.wrapping_add(index * axis.to), body);
    }
}

/// Moves `count` neighbouring elements.
unsafe fn run(movement: &Move, count: usize, from: *const u8, to: *mut u8) {
    let (size, result_size) = movement.sizes();
    // SAFETY: the caller vouches for both runs, which do not overlap.
    let (from, to) = unsafe {
        (std::slice::from_raw_parts(from, count * size), std::slice::from_raw_parts_mut(to, count * result_size))
    };
    if movement.steps.is_empty() { to.copy_from_slice(from) } else { convert(from, movement.dtype, movement.steps, to) }
}

unsafe fn strided(movement: &Move, axis: Axis, from: *const u8, to: *mut u8) {
    let (size, result_size) = movement.sizes();
    if movement.steps.is_empty() {
        // SAFETY: the caller vouches for the axis.
        return unsafe { transpose::copy_elements(size, axis, from, to) };
    }
    let (mut gathered, mut converted) = ([0u8; CHUNK * 8], [0u8; CHUNK * 8]);
    for first in (0..axis.extent).step_by(CHUNK) {
        let extent = CHUNK.min(axis.extent - first);
        // SAFETY: converted elements have at most 8 bytes, so a chunk fits the buffers; the caller vouches for the axis.
        unsafe {
            transpose::copy_elements(
                size,
                Axis { extent, to: size, ..axis },
                from.add(first * axis.from),
                gathered.as_mut_ptr(),
            );
            run(movement, extent, gathered.as_ptr(), converted.as_mut_ptr());
            transpose::copy_elements(
                result_size,
                Axis { extent, from: result_size, ..axis },
                converted.as_ptr(),
                to.add(first * axis.to),
            );
        }
    }
}

/// `rows` is contiguous in the source, and `columns` in the destination.
///
/// Blocks are turned on the stack and then moved row by row, so that each cache line of either side is touched once.
/// Their own rows, often a power of two apart, would evict each other.
unsafe fn transposed(movement: &Move, rows: Axis, columns: Axis, from: *const u8, to: *mut u8) {
    const HEIGHT: usize = 64;
    const ROW_BYTES: usize = 256;
    const PITCH: usize = ROW_BYTES + 16;
    let (size, mut block) = (movement.sizes().0, [0u8; HEIGHT * PITCH]);
    // Such rows are pieces of a tile that no cache holds.
    let is_far_apart = rows.extent * rows.to > 2 << 20;
    for row in (0..rows.extent).step_by(HEIGHT) {
        for column in (0..columns.extent).step_by(ROW_BYTES / size) {
            let (height, width) = (HEIGHT.min(rows.extent - row), (ROW_BYTES / size).min(columns.extent - column));
            // SAFETY: the block lies inside both axes, for which the caller vouches, and fits `block`.
            unsafe {
                let (from, to) =
                    (from.add(row * rows.from + column * columns.from), to.add(row * rows.to + column * columns.to));
                transpose::block(size, height, width, from, columns.from, block.as_mut_ptr(), PITCH);
                for (from, to) in (0..height).map(|line| (block.as_ptr().add(line * PITCH), to.add(line * rows.to))) {
                    if movement.steps.is_empty() && width * size == ROW_BYTES {
                        transpose::copy_row::<ROW_BYTES>(from, to, is_far_apart);
                    } else {
                        run(movement, width, from, to);
                    }
                }
            }
        }
    }
    transpose::finish_rows();
}
