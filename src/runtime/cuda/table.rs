//! Encodes moves as the entries of the kernel's table. The structs and constants mirror `kernel.cu`.

use bytemuck::{Pod, Zeroable};

use crate::dtype::DType;
use crate::error::Result;
use crate::runtime::batch::{Axis, Move};
use crate::tensor::Step;

pub const THREADS: u32 = 256;
const UNITS_PER_BLOCK: usize = 256 * 4 * 4;
const TILE: usize = 64;
const TILES_PER_BLOCK: usize = 8;
const AXES: usize = 5;
const STEPS: usize = 6;
const LANES: usize = 8;
/// The kernel counts an entry's units in 31 bits. Addresses have 64.
const MOST_ELEMENTS: usize = 1 << 30;

#[derive(Clone, Copy)]
enum Kind {
    Copy,
    Compare,
    Cast,
    Convert,
    Transpose,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EntryAxis {
    from: u64,
    to: u64,
    extent: u32,
    magic: u32,
    shift: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EntryStep {
    operand: f64,
    op: u32,
    result: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    from: u64,
    to: u64,
    first_block: u32,
    units: u32,
    kind: u32,
    size: u32,
    result_size: u32,
    dtype: u32,
    result: u32,
    axes: u32,
    steps: u32,
    flag: u32,
    rows: u32,
    columns: u32,
    wide: u32,
    unused: u32,
    axis: [EntryAxis; AXES],
    step: [EntryStep; STEPS],
}

#[derive(Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    pub blocks: u32,
}

fn code(dtype: DType) -> u32 {
    [DType::F64, DType::F32, DType::F16, DType::BF16]
        .iter()
        .position(|known| *known == dtype)
        .map_or(0, |at| at as u32 + 1)
}

impl Table {
    /// `buffers` are the addresses of the input and output buffers. With `flag`, it compares and does not copy.
    pub fn add(&mut self, movement: &Move, buffers: (usize, usize), flag: Option<u32>) -> Result<()> {
        // One axis is kept free for the bytes of an element.
        if movement.axes.len() >= AXES || movement.elements() > MOST_ELEMENTS {
            let inner = movement.elements() / movement.axes[0].extent;
            let extent = if movement.axes.len() >= AXES { 1 } else { (MOST_ELEMENTS / inner).max(1) };
            return movement.chunks(0, extent).try_for_each(|part| self.add(&part, buffers, flag));
        }
        if movement.steps.len() > STEPS {
            return Err(err!(Device, "the GPU runtime does at most {STEPS} casts and arithmetic steps on a tensor")
                .help("use --device cpu"));
        }
        let (from, to) = (movement.from.address(buffers.0, buffers.1), movement.to.address(buffers.0, buffers.1));
        let mut entry = Entry {
            from: from as u64,
            to: to as u64,
            first_block: self.blocks,
            flag: flag.unwrap_or(0),
            ..Entry::zeroed()
        };
        let mut axes: Vec<Axis> = movement.axes.iter().rev().copied().collect();
        let kind = describe(movement, flag.is_some(), &mut entry, &mut axes)?;
        let units: usize = axes.iter().map(|axis| axis.extent).product();
        if units > MOST_ELEMENTS {
            return movement
                .chunks(0, movement.axes[0].extent.div_ceil(16))
                .try_for_each(|part| self.add(&part, buffers, flag));
        }
        for (encoded, axis) in entry.axis.iter_mut().zip(&axes) {
            let (extent, shift) = (axis.extent as u64, axis.extent.next_power_of_two().ilog2());
            let magic = ((((1 << shift) - extent) << 32) / extent + 1) as u32;
            *encoded = EntryAxis {
                from: axis.from as u64,
                to: axis.to as u64,
                extent: extent as u32,
                magic,
                shift,
                unused: 0,
            };
        }
        (entry.kind, entry.units, entry.axes) = (kind as u32, units as u32, axes.len() as u32);
        self.blocks +=
            units.div_ceil(if let Kind::Transpose = kind { TILES_PER_BLOCK } else { UNITS_PER_BLOCK }) as u32;
        self.entries.push(entry);
        Ok(())
    }
}

/// Picks the kernel's path and the widest access, and rewrites `axes` to count such accesses.
fn describe(movement: &Move, compares: bool, entry: &mut Entry, axes: &mut Vec<Axis>) -> Result<Kind> {
    let (size, result_size) = movement.sizes();
    let is_raw = movement.steps.is_empty()
        || matches!(movement.steps, [Step::Cast { .. }]) && movement.dtype == movement.result();
    let is_cast = matches!(movement.steps, [Step::Cast { .. }]) && size <= 4 && result_size <= 4;
    let is_run = axes.first().is_some_and(|inner| (inner.from, inner.to) == (size, result_size));
    // The largest power of two, up to 16, that divides both addresses and all of `numbers`.
    let addresses = (entry.from | entry.to) as usize;
    let alignment =
        |numbers: &mut dyn Iterator<Item = usize>| 1 << numbers.fold(addresses | 16, |all, n| all | n).trailing_zeros();
    let strides = |axes: &[Axis]| axes.iter().flat_map(|axis| [axis.from, axis.to]).collect::<Vec<_>>();
    let is_aligned = entry.from.is_multiple_of(size as u64) && entry.to.is_multiple_of(result_size as u64);
    (entry.size, entry.result_size) = (size as u32, result_size as u32);
    if !is_raw {
        (entry.dtype, entry.result) = (code(movement.dtype), code(movement.result()));
        if !is_aligned {
            bail!(Device, "a tensor on the GPU is not aligned to its {size}-byte elements");
        }
    }

    let across = axes.iter().position(|axis| axis.from == size && axis.extent >= 8).filter(|&across| across > 0);
    let suits_tiles = !compares && is_aligned && size <= 4 && (is_raw || is_cast);
    if let Some(across) = across.filter(|_| suits_tiles && axes[0].to == result_size && axes[0].extent >= 8) {
        let (rows, columns) = (axes.remove(across), axes.remove(0));
        let lengths = [rows.extent * size, rows.to, columns.extent * size, columns.from];
        entry.wide = u32::from(is_raw && size > 1 && alignment(&mut strides(axes).into_iter().chain(lengths)) == 16);
        (entry.rows, entry.columns) = (rows.extent as u32, columns.extent as u32);
        let tiled =
            |axis: Axis| Axis { extent: axis.extent.div_ceil(TILE), from: axis.from * TILE, to: axis.to * TILE };
        axes.splice(0..0, [tiled(columns), tiled(rows)]);
        return Ok(Kind::Transpose);
    }
    if is_raw {
        let run = if is_run { axes.remove(0).extent * size } else { size };
        let width: usize = alignment(&mut strides(axes).into_iter().chain([run]));
        axes.splice(0..0, (run > width).then_some(Axis { extent: run / width, from: width, to: width }));
        (entry.size, entry.result_size) = (width as u32, width as u32);
        return Ok(if compares { Kind::Compare } else { Kind::Copy });
    }
    if is_cast {
        if is_run && axes[0].extent.is_multiple_of(LANES) && alignment(&mut strides(&axes[1..]).into_iter()) == 16 {
            axes[0] = Axis { extent: axes[0].extent / LANES, from: size * LANES, to: result_size * LANES };
            entry.size *= LANES as u32;
        }
        return Ok(Kind::Cast);
    }
    let mut dtype = movement.dtype;
    for (encoded, step) in entry.step.iter_mut().zip(movement.steps) {
        dtype = step.result(dtype);
        let (op, operand) = match *step {
            Step::Cast { .. } => (0, 0.0),
            Step::Add(term) => (1, term),
            Step::Multiply(factor) => (2, factor),
            Step::Divide(divisor) => (3, divisor),
        };
        *encoded = EntryStep { operand, op, result: code(dtype) };
    }
    entry.steps = movement.steps.len() as u32;
    Ok(Kind::Convert)
}
