//! Computes a window of a node on the CPU, one line at a time. `formulas.cu` must give the same bytes.

use std::ops::Range;

use super::lines::{self, HEIGHT, LINE, STRIP, Strip};
use super::vectors::{Added, Line, Loops};
use crate::dtype::DType;
use crate::runtime::computation::{Computation, Matrix};
use crate::runtime::node::{Blocks, Cell, Codes, Formula, Outcome, Recipe, Role};

/// How much of a product's right factor is used at a time, so that it stays in the cache.
const PANEL_ELEMENTS: usize = 1 << 14;
/// How many columns are decoded before the next row. Whole rows let the processor fetch a large tile ahead.
const SWEEP: usize = 8 * LINE;

/// The vector loops that this processor can run, the fastest first.
pub fn available() -> impl Iterator<Item = Loops> {
    #[cfg(target_arch = "x86_64")]
    return super::x86::available();
    #[cfg(not(target_arch = "x86_64"))]
    std::iter::empty()
}

/// `buffer` is the lane's output buffer. Without `loops`, it takes the portable path.
pub fn compute(computation: &Computation, buffer: &mut [u8], loops: Option<Loops>) -> Outcome {
    let work = Work { computation, buffer, loops, outcome: Outcome::default() };
    #[cfg(target_arch = "x86_64")]
    if loops.is_some() && super::x86::has_avx2() {
        // SAFETY: the processor has the features.
        return unsafe { run_with_avx2(work) };
    }
    work.run()
}

/// Lets the compiler vectorise what `loops` leave to the portable code.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn run_with_avx2(work: Work) -> Outcome {
    work.run()
}

fn runs(length: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(most).map(move |start| start..length.min(start + most))
}

/// Gives each of `values` that of its block. The first is `skipped` elements into block 0.
#[inline(always)]
fn spread(values: &mut [f32], skipped: usize, block: usize, of_block: impl Fn(usize) -> f32) {
    let (head, rest) = values.split_at_mut((block - skipped % block).min(values.len()));
    head.fill(of_block(skipped / block));
    for (index, span) in (skipped / block + 1..).zip(rest.chunks_mut(block)) {
        let value = of_block(index);
        // Blocks are short, and a loop that is vectorised for long ones would leave them to its scalar end.
        let (eights, others) = span.as_chunks_mut::<8>();
        eights.iter_mut().for_each(|eight| *eight = [value; 8]);
        others.fill(value);
    }
}

struct Work<'a> {
    computation: &'a Computation<'a>,
    buffer: &'a mut [u8],
    loops: Option<Loops>,
    outcome: Outcome,
}

impl Work<'_> {
    #[inline(always)]
    fn run(mut self) -> Outcome {
        let operand = |role| self.computation.operand(role);
        match (self.computation.node.formula, operand(Role::Main), operand(Role::Left).zip(operand(Role::Right))) {
            (Formula::Decode { codes, block, divides }, Some(main), _) => self.decode(main, codes, block, divides),
            (Formula::Encode { recipe, block }, Some(weight), _) => self.encode(weight, recipe, block),
            (Formula::Pack(blocks), Some(weight), _) => self.pack(weight, blocks),
            (Formula::AddProduct { factor }, Some(weight), Some((left, right))) => {
                self.add_product(weight, [left, right], factor)
            }
            (Formula::Blend { weights, divisor }, _, Some((left, right))) => {
                self.blend([left, right], weights, divisor)
            }
            _ => {}
        }
        self.outcome
    }

    #[inline(always)]
    fn row(&self, matrix: Matrix, row: usize) -> &[u8] {
        &self.buffer[matrix.at + row * matrix.pitch()..][..matrix.pitch()]
    }

    #[inline(always)]
    fn row_mut(&mut self, matrix: Matrix, row: usize) -> &mut [u8] {
        &mut self.buffer[matrix.at + row * matrix.pitch()..][..matrix.pitch()]
    }

    /// What two matrices have from a row and a byte in it on, the first to read and the second to write.
    #[inline(always)]
    fn both(&mut self, places: [(Matrix, usize, usize); 2]) -> (&[u8], &mut [u8]) {
        let [from, to] =
            places.map(|(matrix, row, byte)| matrix.at + row * matrix.pitch() + byte..matrix.at + matrix.bytes());
        if from.start < to.start {
            let (first, second) = self.buffer.split_at_mut(to.start);
            (&first[from], &mut second[..to.len()])
        } else {
            let (first, second) = self.buffer.split_at_mut(from.start);
            (&second[..from.len()], &mut first[to])
        }
    }

    /// A row of elements of four bytes.
    #[inline(always)]
    fn words(&self, matrix: Matrix, row: usize) -> &[[u8; 4]] {
        self.row(matrix, row).as_chunks().0
    }

    #[inline(always)]
    fn load(&self, matrix: Matrix, row: usize, column: usize, values: &mut [f32]) {
        lines::widen(&self.row(matrix, row)[column * matrix.dtype.size() as usize..], matrix.dtype, values);
    }

    #[inline(always)]
    fn store(&mut self, matrix: Matrix, row: usize, column: usize, values: &[f32]) {
        let bytes = &mut self.row_mut(matrix, row)[column * matrix.dtype.size() as usize..];
        self.outcome.has_non_finite |= !lines::narrow(values, matrix.dtype, bytes);
    }

    #[inline(always)]
    fn decode(&mut self, main: Matrix, codes: Codes, block: Cell, divides: bool) {
        let (computation, [rows, columns]) = (self.computation, self.computation.shape());
        let [(height, rows_skipped), across] = computation.blocks(block);
        let (mut table, mut values) = ([0f32; 256], [0f32; LINE]);
        if let Some(given) = computation.operand(Role::Table) {
            self.load(given, 0, 0, &mut table[..given.columns]);
        }
        let (mut scales, mut zeros) = ([1f32; SWEEP], [0f32; SWEEP]);
        for sweep in runs(columns, SWEEP) {
            for row in 0..rows {
                if row == 0 || (rows_skipped + row).is_multiple_of(height) {
                    let band = (rows_skipped + row) / height;
                    self.spread_operand(Role::Scales, band, across, sweep.start, &mut scales[..sweep.len()]);
                    self.spread_operand(Role::Zeros, band, across, sweep.start, &mut zeros[..sweep.len()]);
                }
                for run in runs(sweep.len(), LINE) {
                    let zeros = computation.operand(Role::Zeros).map(|_| &zeros[run.clone()]);
                    let line = Line { codes, row, table: &table, scales: &scales[run.clone()], zeros };
                    self.decode_line(main, &line, sweep.start + run.start, divides, &mut values[..run.len()]);
                }
            }
        }
    }

    /// Decodes a line that begins at `column`. The portable path works in `values`.
    #[inline(always)]
    fn decode_line(&mut self, main: Matrix, line: &Line, column: usize, divides: bool, values: &mut [f32]) {
        let (row, table, result) = (line.row, line.table, self.computation.results[0]);
        let (stored_row, first) = match line.codes {
            Codes::NibbleRows => (row / 2, column),
            Codes::Nibbles { .. } => (row, column / 2),
            _ => (row, column),
        };
        if let Some(loops) = self.loops
            && values.len().is_multiple_of(16)
            && !divides
        {
            let (stored, bytes) =
                self.both([(main, stored_row, first), (result, row, column * result.dtype.size() as usize)]);
            if let Some(is_finite) = (loops.decode)(stored, line, bytes, result.dtype) {
                self.outcome.has_non_finite |= !is_finite;
                return;
            }
        }
        let stored = &self.row(main, stored_row)[first..];
        match line.codes {
            Codes::E4m3 => lines::decode_e4m3(stored, values),
            Codes::Floats => self.load(main, row, column, values),
            Codes::Nibbles { order } => lines::decode_nibbles(stored, order, table, values),
            Codes::NibbleRows => {
                for (value, byte) in values.iter_mut().zip(stored) {
                    *value = table[usize::from(byte >> (row % 2 * 4) & 15)];
                }
            }
            Codes::Bytes => {
                for (value, code) in values.iter_mut().zip(stored) {
                    *value = table[usize::from(*code)];
                }
            }
        }
        for ((value, scale), zero) in values.iter_mut().zip(line.scales).zip(line.zeros.unwrap_or(&[0.0; LINE])) {
            *value = if divides { (*value - zero) / scale } else { (*value - zero) * scale };
        }
        self.store(result, row, column, values);
    }

    /// The scale or zero of each column from `first` on, if the node has such an operand.
    #[inline(always)]
    fn spread_operand(&mut self, role: Role, band: usize, across: (usize, usize), first: usize, values: &mut [f32]) {
        let Some(matrix) = self.computation.operand(role) else { return };
        let (of_blocks, (width, skipped)) = (self.words(matrix, band), across);
        if let Some(groups) = self.computation.operand(Role::Groups) {
            let mut is_stray = false;
            for (value, group) in values.iter_mut().zip(&self.words(groups, 0)[first..]) {
                match of_blocks.get(u32::from_le_bytes(*group) as usize) {
                    Some(bytes) => *value = f32::from_le_bytes(*bytes),
                    None => is_stray = true,
                }
            }
            self.outcome.has_stray_group |= is_stray;
        } else if width == 1 {
            self.load(matrix, band, first, values);
        } else {
            spread(values, skipped + first, width, |index| f32::from_le_bytes(of_blocks[index]));
        }
    }

    #[inline(always)]
    fn encode(&mut self, weight: Matrix, recipe: Recipe, block: Cell) {
        let (computation, [rows, columns]) = (self.computation, self.computation.shape());
        let ([height, width], codes) = (block.map(|size| size as usize), computation.results[0]);
        let divides = recipe.divides();
        let (mut values, mut scaled, mut nibbles) = ([0f32; LINE], [0f32; LINE], [0u8; LINE]);
        let (mut scales, mut multipliers) = ([0f32; LINE], [0f32; LINE]);
        let mut largest = vec![0; columns.div_ceil(width)];
        let mut of_blocks = Vec::with_capacity(largest.len());
        for (band, band_rows) in runs(rows, height).enumerate() {
            self.find_largest(weight, band_rows.clone(), width, &mut largest);
            if largest.iter().any(|bits| *bits >= f32::INFINITY.to_bits()) {
                self.outcome.has_non_finite = true;
                return;
            }
            of_blocks.clear();
            for bits in &largest {
                of_blocks.push(scale_and_multiplier(recipe, f32::from_bits(*bits), weight.dtype));
            }
            self.store_scales(band, &of_blocks, &mut values);

            for run in runs(columns, LINE) {
                let (values, scaled) = (&mut values[..run.len()], &mut scaled[..run.len()]);
                spread(&mut scales[..run.len()], run.start, width, |index| of_blocks[index].0);
                if !divides {
                    spread(&mut multipliers[..run.len()], run.start, width, |index| of_blocks[index].1);
                }
                let first = if recipe == Recipe::DividedInt4 { run.start / 2 } else { run.start };
                for row in band_rows.clone() {
                    if let Some(loops) = self.loops
                        && run.len().is_multiple_of(16)
                    {
                        let (from, to) =
                            self.both([(weight, row, run.start * weight.dtype.size() as usize), (codes, row, first)]);
                        let factors = [&scales[..run.len()], &multipliers];
                        let squares = (loops.encode)(from, weight.dtype, recipe, factors, to);
                        self.outcome.squares[0] += squares[0];
                        self.outcome.squares[1] += squares[1];
                        continue;
                    }
                    self.load(weight, row, run.start, values);
                    if divides {
                        for ((scaled, value), scale) in scaled.iter_mut().zip(&*values).zip(&scales) {
                            *scaled = value / scale;
                        }
                        lines::round(scaled, weight.dtype);
                    } else {
                        for ((scaled, value), multiplier) in scaled.iter_mut().zip(&*values).zip(&multipliers) {
                            *scaled = value * multiplier;
                        }
                    }
                    if recipe == Recipe::DividedInt4 {
                        lines::encode_int4(scaled, &mut self.row_mut(codes, row)[first..], &mut nibbles);
                    } else {
                        lines::encode_e4m3(scaled, &mut self.row_mut(codes, row)[first..]);
                    }
                    for ((error, value), scale) in scaled.iter_mut().zip(&*values).zip(&scales) {
                        *error = value - *error * scale;
                    }
                    self.outcome.squares[0] += lines::sum_of_squares(scaled);
                    self.outcome.squares[1] += lines::sum_of_squares(values);
                }
            }
        }
    }

    #[inline(always)]
    fn pack(&mut self, weight: Matrix, blocks: Blocks) {
        let loops = self.loops;
        let (weights, packed) = self.both([(weight, 0, 0), (self.computation.results[0], 0, 0)]);
        self.outcome = match loops {
            Some(loops) => (loops.pack)(weights, weight.dtype, blocks, packed),
            None => super::blocks::pack(weights, weight.dtype, blocks, packed),
        };
    }

    /// The bits of the largest magnitude in each block of these rows.
    #[inline(always)]
    fn find_largest(&self, weight: Matrix, rows: Range<usize>, width: usize, largest: &mut [u32]) {
        largest.fill(0);
        for row in rows {
            for (largest, span) in
                largest.iter_mut().zip(self.row(weight, row).chunks(width * weight.dtype.size() as usize))
            {
                *largest = lines::largest_magnitude(span, weight.dtype).max(*largest);
            }
        }
    }

    #[inline(always)]
    fn store_scales(&mut self, band: usize, of_blocks: &[(f32, f32)], line: &mut [f32]) {
        let matrix = self.computation.results[1];
        if matrix.dtype == DType::F8E8M0 {
            for (byte, (scale, _)) in self.row_mut(matrix, band).iter_mut().zip(of_blocks) {
                *byte = (scale.to_bits() >> 23) as u8;
            }
            return;
        }
        for run in runs(of_blocks.len(), LINE) {
            for (value, (scale, _)) in line.iter_mut().zip(&of_blocks[run.clone()]) {
                *value = *scale;
            }
            self.store(matrix, band, run.start, &line[..run.len()]);
        }
    }

    #[inline(always)]
    fn add_product(&mut self, weight: Matrix, [left, right]: [Matrix; 2], factor: f32) {
        let ([rows, columns], rank, result) = (self.computation.shape(), right.rows, self.computation.results[0]);
        // Both factors are laid out in the order in which they are multiplied. What pads them is never stored.
        let panel = (PANEL_ELEMENTS / rank).clamp(1, LINE).next_multiple_of(STRIP);
        let (mut lefts, mut rights) = (vec![[0f32; HEIGHT]; rank], vec![Strip::default(); panel / STRIP * rank]);
        let (mut products, mut values) = (vec![[Strip::default(); HEIGHT]; panel / STRIP], [0f32; LINE]);
        for run in runs(columns, panel) {
            let strips = run.len().div_ceil(STRIP);
            let (rights, products) = (&mut rights[..strips * rank], &mut products[..strips]);
            for k in 0..rank {
                self.load(right, k, run.start, &mut values[..run.len()]);
                for (rights, values) in rights.chunks_mut(rank).zip(values.as_chunks().0) {
                    rights[k] = Strip(*values);
                }
            }
            for group in runs(rows, HEIGHT) {
                for (line, row) in group.clone().enumerate() {
                    for (lefts, bytes) in lefts.iter_mut().zip(self.words(left, row)) {
                        lefts[line] = f32::from_le_bytes(*bytes);
                    }
                }
                if let Some(loops) = self.loops
                    && run.len().is_multiple_of(STRIP)
                {
                    (loops.multiply)(&lefts, rights, products);
                    for (line, row) in group.enumerate() {
                        let (from, to) =
                            self.both([weight, result].map(|of| (of, row, run.start * of.dtype.size() as usize)));
                        let is_finite =
                            (loops.add)(from, &Added { products, line, factor }, to, [weight.dtype, result.dtype]);
                        self.outcome.has_non_finite |= !is_finite;
                    }
                    continue;
                }
                lines::multiply(&lefts, rights, products);
                for (line, row) in group.enumerate() {
                    let values = &mut values[..run.len()];
                    self.load(weight, row, run.start, values);
                    for (values, products) in values.chunks_mut(STRIP).zip(&*products) {
                        for (value, product) in values.iter_mut().zip(products[line].0) {
                            *value += product * factor;
                        }
                    }
                    self.store(result, row, run.start, values);
                }
            }
        }
    }

    #[inline(always)]
    fn blend(&mut self, [left, right]: [Matrix; 2], weights: [f32; 2], divisor: f32) {
        let [rows, columns] = self.computation.shape();
        let (mut values, mut others) = ([0f32; LINE], [0f32; LINE]);
        for row in 0..rows {
            for run in runs(columns, LINE) {
                let (values, others) = (&mut values[..run.len()], &mut others[..run.len()]);
                self.load(left, row, run.start, values);
                self.load(right, row, run.start, others);
                for (value, other) in values.iter_mut().zip(&*others) {
                    *value = (*value * weights[0] + other * weights[1]) / divisor;
                }
                self.store(self.computation.results[0], row, run.start, values);
            }
        }
    }
}

/// The scale that is stored for a block, and what its weights are multiplied by where they are not divided by that.
#[inline(always)]
fn scale_and_multiplier(recipe: Recipe, largest: f32, dtype: DType) -> (f32, f32) {
    if recipe.divides() {
        let scale = lines::rounded(largest / if recipe == Recipe::Divided { 448.0 } else { 7.5 }, dtype);
        let epsilon = match dtype {
            DType::BF16 => 1.0 / 128.0,
            DType::F16 => 1.0 / 1024.0,
            _ => f32::EPSILON,
        };
        return (if scale == 0.0 { epsilon } else { scale }, 0.0);
    }
    let multiplier = 1.0 / largest * 448.0;
    let multiplier = if multiplier.is_finite() { multiplier } else { 1.0 };
    if recipe == Recipe::Multiplied {
        return (1.0 / multiplier, multiplier);
    }
    // torch takes the ceiling of a rounded logarithm, so a scale that is just above a power of two is not raised.
    let bits = (1.0 / multiplier).to_bits().max(f32::MIN_POSITIVE.to_bits());
    let exponent = (bits >> 23) as f32 - 127.0;
    let fraction = f32::from_bits(bits & 0x7f_ffff | 127 << 23) - 1.0;
    let is_raised = exponent + fraction * std::f32::consts::LOG2_E > exponent;
    let scale = f32::from_bits(((bits >> 23) + u32::from(is_raised)) << 23);
    (scale, 1.0 / scale)
}
