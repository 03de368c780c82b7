//! Picks the kernel and the widest accesses for a move, and encodes it. The structs and constants mirror `kernel.cu`.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::dtype::DType;
use crate::error::Result;
use crate::runtime::batch::{Axis, Move};
use crate::tensor::Step;

pub const THREADS: u32 = 256;
pub const AXES: usize = 5;
const STEPS: usize = 6;
/// The side of a tile, in elements and in patches.
const TILE: usize = 64;
const PATCHES: usize = 16;
/// How many tiles of elements one block takes, each below the last.
const TILES_DOWN: usize = 4;
/// The elements in one access of a wide conversion.
const QUAD: usize = 4;
/// A thinner matrix would leave most of a tile's threads idle.
const THINNEST_TRANSPOSE: usize = 16;

const BYTES_PER_THREAD: usize = 256;
const MOST_REPEATS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kernel {
    Copy,
    Compare,
    Convert,
    ConvertWide,
    ConvertDouble,
    Transpose,
    TransposeWide,
    Decode,
    DecodeWide,
    Encode,
    EncodeWide,
    AddProduct,
    Blend,
    PackBlocks,
}

impl Kernel {
    /// In the order of the variants.
    pub const NAMES: [&CStr; 14] = [
        c"copy",
        c"compare",
        c"convert",
        c"convert_wide",
        c"convert_double",
        c"transpose",
        c"transpose_wide",
        c"decode",
        c"decode_wide",
        c"encode",
        c"encode_wide",
        c"add_product",
        c"blend",
        c"pack_blocks",
    ];

    fn works_in_tiles(self) -> bool {
        matches!(self, Self::Transpose | Self::TransposeWide)
    }
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct EntryAxis {
    from: u64,
    to: u64,
    extent: u32,
    magic: u32,
    shift: u32,
    unused: u32,
}

impl EntryAxis {
    fn new(extent: u64, from: u64, to: u64) -> Self {
        // The kernel divides by the extent with a multiplication and a shift.
        let shift = extent.next_power_of_two().ilog2();
        let magic = ((((1 << shift) - extent) << 32) / extent + 1) as u32;
        Self { from, to, extent: extent as u32, magic, shift, unused: 0 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
struct EntryStep {
    operand: f64,
    op: u32,
    result: u32,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Entry {
    from: u64,
    to: u64,
    from_step: u64,
    to_step: u64,
    pub first_block: u32,
    units: u32,
    size: u32,
    result_size: u32,
    dtype: u32,
    axes: u32,
    steps: u32,
    flag: u32,
    repeats: u32,
    folded: u32,
    longer: u32,
    rows: u32,
    columns: u32,
    is_check: u32,
    axis: [EntryAxis; AXES],
    step: [EntryStep; STEPS],
}

impl Entry {
    /// `movement` must have fewer than `AXES` axes, since one is kept for the bytes of an element, and fewer than
    /// 2^31 bytes. With `flag`, it is a [check](super::check).
    pub fn new(movement: &Move, from: usize, to: usize, flag: Option<u32>) -> Result<(Kernel, Self)> {
        let (size, result_size) = movement.sizes();
        let mut entry = Self {
            from: from as u64,
            to: to as u64,
            size: size as u32,
            result_size: result_size as u32,
            flag: flag.unwrap_or(0),
            is_check: flag.is_some().into(),
            ..Self::zeroed()
        };
        let has_doubles = entry.set_steps(movement)?;
        let is_aligned = from.is_multiple_of(size) && to.is_multiple_of(result_size);
        if entry.steps > 0 && !is_aligned {
            bail!(Device, "a tensor on the GPU is not aligned to its {size}-byte elements");
        }

        let mut axes: Vec<Axis> = movement.axes.iter().rev().copied().collect();
        let suits_tiles = flag.is_none() && is_aligned && size <= 4 && !has_doubles;
        let kernel = match source_axis(&axes, size) {
            Some(across) if suits_tiles => entry.transpose(&mut axes, across),
            _ if entry.steps == 0 => {
                entry.widen_elements(&mut axes);
                if flag.is_some() { Kernel::Compare } else { Kernel::Copy }
            }
            _ if has_doubles => Kernel::ConvertDouble,
            _ => entry.convert(&mut axes),
        };
        if !kernel.works_in_tiles() {
            let elements = if kernel == Kernel::ConvertWide { QUAD } else { 1 };
            entry.fold(&mut axes, elements * entry.size as usize);
        }
        for (encoded, axis) in entry.axis.iter_mut().zip(&axes) {
            *encoded = EntryAxis::new(axis.extent as u64, axis.from as u64, axis.to as u64);
        }
        entry.axes = axes.len() as u32;
        entry.units = axes.iter().map(|axis| axis.extent as u32).product();
        Ok((kernel, entry))
    }

    pub fn blocks(&self, kernel: Kernel) -> u32 {
        if kernel.works_in_tiles() { self.units } else { self.units.div_ceil(THREADS) }
    }

    /// Takes in `other` if the two are alike and use alternate elements on one side, as interleaved columns do.
    /// Apart, each would move all of that side's memory.
    pub fn interleave(&mut self, other: &Self, kernel: Kernel) -> bool {
        let inner = self.axis[0];
        let alternate = |ours: u64, theirs: u64, stride: u64| stride <= 32 && 2 * ours.abs_diff(theirs) == stride;
        let alternates = alternate(self.from, other.from, inner.from) || alternate(self.to, other.to, inner.to);
        let has_room = (1..AXES as u32).contains(&self.axes) && self.units < 1 << 30;
        let is_alike = *self == Self { from: self.from, to: self.to, ..*other };
        if kernel.works_in_tiles() || !alternates || !has_room || !is_alike {
            return false;
        }
        // The kernel's addresses wrap, so a stride may point backwards.
        self.axis.rotate_right(1);
        self.axis[0] = EntryAxis::new(2, other.from.wrapping_sub(self.from), other.to.wrapping_sub(self.to));
        self.axes += 1;
        self.folded += 1;
        self.units *= 2;
        true
    }

    /// It returns whether any step involves float64.
    fn set_steps(&mut self, movement: &Move) -> Result<bool> {
        if !movement.changes_values() {
            return Ok(false);
        }
        if movement.steps.len() > STEPS {
            return Err(err!(Device, "the GPU runtime does at most {STEPS} casts and arithmetic steps on a tensor")
                .help("work on the CPU"));
        }
        let mut dtype = movement.dtype;
        let mut has_doubles = dtype == DType::F64;
        self.dtype = code(dtype);
        self.steps = movement.steps.len() as u32;
        for (encoded, step) in self.step.iter_mut().zip(movement.steps) {
            dtype = step.result(dtype);
            has_doubles |= dtype == DType::F64;
            let (op, operand) = match *step {
                Step::Cast { .. } => (0, 0.0),
                Step::Add(term) => (1, term),
                Step::Multiply(factor) => (2, factor),
                Step::Divide(divisor) => (3, divisor),
            };
            *encoded = EntryStep { operand, op, result: code(dtype) };
        }
        Ok(has_doubles)
    }

    /// The largest powers of two, up to 16, that divide every address that `axes` reach on each side.
    fn alignments(&self, axes: &[Axis]) -> (usize, usize) {
        let (mut from, mut to) = (self.from as usize | 16, self.to as usize | 16);
        for axis in axes {
            from |= axis.from;
            to |= axis.to;
        }
        (1 << from.trailing_zeros(), 1 << to.trailing_zeros())
    }

    fn is_run(&self, axis: &Axis) -> bool {
        (axis.from, axis.to) == (self.size as usize, self.result_size as usize)
    }

    /// Bytes that do not change are moved in the widest pieces that are aligned, whatever their dtype.
    fn widen_elements(&mut self, axes: &mut Vec<Axis>) {
        let mut run = self.size as usize;
        if axes.first().is_some_and(|inner| self.is_run(inner)) {
            run *= axes.remove(0).extent;
        }
        let (from, to) = self.alignments(axes);
        let width = from.min(to).min(1 << run.trailing_zeros());
        if run > width {
            axes.insert(0, Axis { extent: run / width, from: width, to: width });
        }
        self.size = width as u32;
        self.result_size = width as u32;
    }

    fn convert(&self, axes: &mut [Axis]) -> Kernel {
        let Some((inner, outer)) = axes.split_first_mut() else { return Kernel::Convert };
        let (from, to) = self.alignments(outer);
        if self.is_run(inner) && inner.extent.is_multiple_of(QUAD) && from >= QUAD * inner.from && to >= QUAD * inner.to
        {
            *inner = in_groups(*inner, QUAD);
            return Kernel::ConvertWide;
        }
        Kernel::Convert
    }

    /// Puts two axes that count blocks in place of the innermost and of `across`.
    fn transpose(&mut self, axes: &mut Vec<Axis>, across: usize) -> Kernel {
        let mut rows = axes.remove(across);
        let mut columns = axes.remove(0);
        self.from_step = columns.from as u64;
        self.to_step = rows.to as u64;

        let size = self.size as usize;
        let (patch_rows, patch_columns) = if self.steps > 0 { (QUAD, 8) } else { ((16 / size).min(8), 16 / size) };
        let (from, to) = self.alignments(axes);
        let reads_fit =
            rows.from == size && from >= patch_rows * size && columns.from.is_multiple_of(patch_rows * size);
        let writes_fit = columns.to == self.result_size as usize && to == 16 && rows.to.is_multiple_of(16);
        let has_whole_patches = rows.extent.is_multiple_of(patch_rows) && columns.extent.is_multiple_of(patch_columns);
        let (kernel, height, width) = if reads_fit && writes_fit && has_whole_patches {
            rows = in_groups(rows, patch_rows);
            columns = in_groups(columns, patch_columns);
            (Kernel::TransposeWide, PATCHES, PATCHES)
        } else {
            (Kernel::Transpose, TILES_DOWN * TILE, TILE)
        };
        self.rows = rows.extent as u32;
        self.columns = columns.extent as u32;
        axes.splice(0..0, [in_groups(columns, width), in_groups(rows, height)]);
        kernel
    }

    /// Folds one axis, so that each thread makes several accesses a fixed step apart and locates only the first.
    fn fold(&mut self, axes: &mut [Axis], access_bytes: usize) {
        let repeats = (BYTES_PER_THREAD / access_bytes).min(MOST_REPEATS);
        // An outer axis leaves the longest runs to neighbouring threads.
        let outermost_that_suffices = axes.iter().rposition(|axis| axis.extent >= repeats);
        let longest = (0..axes.len()).max_by_key(|&index| axes[index].extent);
        let Some(index) = outermost_that_suffices.or(longest) else {
            self.repeats = 1;
            return;
        };
        let Axis { extent, from, to } = axes[index];
        let left = extent.div_ceil(repeats);
        axes[index].extent = left;
        self.folded = index as u32;
        self.repeats = (extent / left) as u32;
        self.longer = (extent % left) as u32;
        self.from_step = (left * from) as u64;
        self.to_step = (left * to) as u64;
    }
}

/// The axis along which the source runs, with at most one element's gap, if that is not the destination's.
fn source_axis(axes: &[Axis], size: usize) -> Option<usize> {
    let runs_along = |axis: &Axis| (size..=2 * size).contains(&axis.from);
    let inner = axes.first()?;
    if inner.extent < THINNEST_TRANSPOSE || runs_along(inner) {
        return None;
    }
    axes.iter().position(|axis| runs_along(axis) && axis.extent >= THINNEST_TRANSPOSE)
}

fn in_groups(axis: Axis, group: usize) -> Axis {
    Axis { extent: axis.extent.div_ceil(group), from: axis.from * group, to: axis.to * group }
}

pub fn code(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => 1,
        DType::F32 => 2,
        DType::F16 => 3,
        DType::BF16 => 4,
        _ => 0,
    }
}
