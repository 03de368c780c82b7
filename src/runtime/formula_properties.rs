//! Random nodes under random views and tiles, against the formulas done naively, one element at a time.
//!
//! Each runs on the portable path, with each set of vector instructions that is there, and on the device under test.

use fastrand::Rng;

use super::cpu::vectors::Loops;
use super::node::{Blocks, Cell, Codes, Formula, Node, Operand, Recipe, Role, WHOLE};
use super::properties::{device, encode, round};
use super::*;
use crate::dtype::DType::{self, BF16, F8E4M3, F8E8M0, F16, F32, I32, U8};
use crate::tensor::Data;

type Stored = Tensor<Source>;

const CASES: u64 = 60;
const ORDERS: [[u8; 8]; 3] = [[0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 3, 2, 5, 4, 7, 6], [0, 4, 1, 5, 2, 6, 3, 7]];

#[derive(Clone, Copy)]
enum Path {
    Cpu(Option<Loops>),
    Device,
}

fn paths() -> Vec<Path> {
    let vectors = cpu::formulas::available().map(Some);
    [None].into_iter().chain(vectors).map(Path::Cpu).chain([Path::Device]).collect()
}

struct LaneWith(cpu::CpuLane, Option<Loops>);

impl Lane for LaneWith {
    fn buffers(&mut self, input: usize, output: usize) -> Result<(&mut [u8], &mut [u8])> {
        self.0.buffers(input, output)
    }

    unsafe fn execute(&mut self, moves: &[Move], input: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.execute(moves, input) }
    }

    fn compute(&mut self, computation: &Computation) -> Result<Outcome> {
        Ok(cpu::formulas::compute(computation, self.0.buffers(0, 0)?.1, self.1))
    }

    fn differ(&mut self, starts: [usize; 2], length: usize) -> Result<bool> {
        self.0.differ(starts, length)
    }

    fn fetch(&mut self, start: usize, length: usize) -> Result<&[u8]> {
        self.0.fetch(start, length)
    }
}

/// The tensors' bytes, from one run for all of them.
fn computed(tensors: &[Stored], memory: u64, path: Path) -> Result<Vec<Vec<u8>>> {
    let mut results: Vec<Vec<u8>> = tensors.iter().map(|tensor| vec![0xee; tensor.bytes() as usize]).collect();
    let mut tasks = Vec::new();
    for (tensor, result) in tensors.iter().zip(&mut results) {
        tasks.push(Task::Write { tensor: tensor.clone(), target: Target::slice(result, tensor)? });
    }
    let resources = Resources { memory, threads: Some(1), device: device(), ..Resources::default() };
    if let Path::Cpu(loops) = path {
        let (lanes, limits) = resources.share(Device::Cpu, &[], 1);
        run_tiles(&tasks.iter().collect::<Vec<_>>(), lanes, limits, &resources.progress, || {
            Ok(LaneWith(cpu::CpuLane::default(), loops))
        })?;
    } else {
        run(&tasks, &resources)?;
    }
    drop(tasks);
    Ok(results)
}

/// Cuts, turns, flattens or interleaves a matrix, as maps and uploads do.
fn viewed(matrix: &Stored, seed: u64) -> Stored {
    let mut random = Rng::with_seed(seed);
    let (mut view, elements) = (matrix.view.clone(), matrix.view.elements());
    match random.u8(..6) {
        0 => view = view.permute(&[1, 0]),
        1 => view = view.reshape(&[elements]).unwrap(),
        2 if view.shape[0].is_multiple_of(2) => {
            let (rows, columns) = (view.shape[0], view.shape[1]);
            view = view.reshape(&[rows / 2, 2, columns]).unwrap().permute(&[1, 0, 2]);
        }
        3 | 4 => return matrix.clone(),
        _ => {}
    }
    for axis in 0..view.shape.len() {
        let start = random.u64(..view.shape[axis]);
        view = view.slice(axis, start..random.u64(start + 1..=view.shape[axis]));
    }
    matrix.with_view(view)
}

fn check(node: &Arc<Node>, expected: Vec<Vec<u8>>, seed: u64) {
    let memory = [24 << 10, 200 << 10, 64 << 20][seed as usize % 3];
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for (index, bytes) in expected.into_iter().enumerate() {
        let result = node.result(index);
        theirs
            .push(read(&viewed(&Tensor::dense(Source::constant(bytes), result.dtype, result.shape()), seed)).unwrap());
        ours.push(viewed(&result, seed));
    }
    for (index, path) in paths().into_iter().enumerate() {
        let context = format!("seed {seed}, {:?} of {:?}, path {index}", node.formula, node.shape);
        assert!(computed(&ours, memory, path).expect(&context) == theirs, "{context}");
    }
}

/// Some are wider than a line or a sweep of the CPU's, and some have just whole vectors.
fn random_shape(random: &mut Rng) -> [u64; 2] {
    match random.u8(..5) {
        0 => [random.u64(1..6), [1000, 8100][random.usize(..2)] + random.u64(..1200)],
        1 | 2 => [random.u64(1..40), 16 * random.u64(1..10)],
        _ => [random.u64(1..40), random.u64(1..150)],
    }
}

fn random_floats(random: &mut Rng, dtype: DType, shape: [u64; 2]) -> (Stored, Vec<f32>) {
    let size = 2f64.powi(random.i32(-12..4));
    let mut value = |_| round((random.f64() - 0.5) * size * 2f64.powi(-random.i32(0..14) / 4 * 4), dtype);
    let values: Vec<f64> = (0..shape[0] * shape[1]).map(&mut value).collect();
    let tensor = Tensor::dense(Source::constant(encode(values.clone(), dtype)), dtype, &shape);
    (tensor, values.into_iter().map(|value| value as f32).collect())
}

fn random_dtype(random: &mut Rng) -> DType {
    [BF16, F16, F32][random.usize(..3)]
}

fn each_element(shape: [u64; 2], dtype: DType, value: impl Fn(u64, u64) -> f32) -> Vec<u8> {
    encode((0..shape[0] * shape[1]).map(|at| round(value(at / shape[1], at % shape[1]).into(), dtype)), dtype)
}

fn e4m3_value(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
    if code >= 128 { -magnitude } else { magnitude }
}

/// By a search among all codes, in which the even one wins a tie.
fn nearest_e4m3(value: f32) -> u8 {
    let distance = |code: &u8| ((f64::from(e4m3_value(*code)) - f64::from(value.abs())).abs(), code % 2);
    let nearest = (0..127).min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap();
    nearest | u8::from(value.is_sign_negative()) << 7
}

#[test]
fn decoding_equals_the_formula() {
    for seed in 0..2 * CASES {
        let random = &mut Rng::with_seed(seed);
        let (shape, dtype, order) = (random_shape(random), random_dtype(random), ORDERS[random.usize(..3)]);
        let (codes, stored, packed) = match random.u8(..5) {
            4 => (Codes::NibbleRows, U8, 1),
            0 => (Codes::E4m3, F8E4M3, 1),
            1 => (Codes::Bytes, U8, 1),
            2 if order != ORDERS[2] => (Codes::Nibbles { order }, U8, 2),
            _ => (Codes::Nibbles { order }, I32, 8),
        };
        let height = if codes == Codes::NibbleRows { 2 } else { 1 };
        let pitch = shape[1].div_ceil(packed) * stored.size();
        let mut code = |_| if codes == Codes::E4m3 { random.u8(..127) | random.u8(..2) << 7 } else { random.u8(..) };
        let bytes: Vec<u8> = (0..shape[0] * pitch).map(&mut code).collect();
        let main = Tensor::dense(
            Source::constant(bytes.clone()),
            stored,
            &[shape[0].div_ceil(height), shape[1].div_ceil(packed)],
        );

        let has_groups = random.u8(..4) == 0;
        let mut block: Cell = [0; 2].map(|_| [1, 3, 8, 20, 32, WHOLE][random.usize(..6)]);
        let grid = [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
        let groups: Vec<u64> =
            (0..shape[1]).map(|at| if has_groups { random.u64(..grid[1]) } else { at / block[1] }).collect();
        let (table, table_values) = random_floats(random, F32, [1, if packed == 1 { 256 } else { 16 }]);
        let (zeros, zero_values) = random_floats(random, F32, grid);
        let scale_values: Vec<f32> = (0..grid[0] * grid[1]).map(|_| 0.1 + random.f32()).collect();
        let scales = Tensor::dense(Source::constant(bytemuck::cast_slice(&scale_values).to_vec()), F32, &grid);
        let (has_zeros, divides) = (random.bool(), random.bool());

        let mut operands =
            vec![Operand::new(Role::Main, main, [height, packed]), Operand::new(Role::Table, table, [WHOLE; 2])];
        if has_groups {
            let bytes = groups.iter().flat_map(|group| (*group as u32).to_le_bytes()).collect();
            operands.push(Operand::new(
                Role::Groups,
                Tensor::dense(Source::constant(bytes), I32, &[1, shape[1]]),
                [WHOLE, 1],
            ));
            block[1] = WHOLE;
        }
        operands.push(Operand::new(Role::Scales, scales, block));
        operands.extend(has_zeros.then(|| Operand::new(Role::Zeros, zeros, block)));
        let expected = each_element(shape, dtype, |row, column| {
            let nibble = column / 8 * 8 + u64::from(order[column as usize % 8]);
            let value = match codes {
                Codes::E4m3 => e4m3_value(bytes[(row * pitch + column) as usize]),
                Codes::NibbleRows => {
                    table_values[usize::from(bytes[(row / 2 * pitch + column) as usize] >> (row % 2 * 4) & 15)]
                }
                Codes::Bytes => table_values[usize::from(bytes[(row * pitch + column) as usize])],
                _ => table_values[usize::from(bytes[(row * pitch + nibble / 2) as usize] >> (nibble % 2 * 4) & 15)],
            };
            let own = (row / block[0] * grid[1] + groups[column as usize]) as usize;
            let value = if has_zeros { value - zero_values[own] } else { value };
            if divides { value / scale_values[own] } else { value * scale_values[own] }
        });
        check(
            &Node::new(&"w".into(), shape, Formula::Decode { codes, block, divides }, operands, dtype),
            vec![expected],
            seed,
        );
    }
}

/// The stored scale, and the value that a weight's code is the nearest to.
fn scaled(recipe: Recipe, largest: f32, weight: f32, dtype: DType) -> (f32, f32) {
    let narrow = |value: f32| round(value.into(), dtype) as f32;
    let multiplier = if largest == 0.0 { 1.0 } else { 1.0 / largest * 448.0 };
    let scale = match recipe {
        Recipe::Multiplied => return (1.0 / multiplier, weight * multiplier),
        Recipe::PowerOfTwo => {
            let scale = (f64::from(1.0 / multiplier).log2() as f32).ceil().exp2();
            return (scale, weight / scale);
        }
        Recipe::Divided => narrow(largest / 448.0),
        Recipe::DividedInt4 => narrow(largest / 7.5),
    };
    let epsilon = 2f32.powi(if dtype == BF16 {
        -7
    } else if dtype == F16 {
        -10
    } else {
        -23
    });
    let scale = if scale == 0.0 { epsilon } else { scale };
    (scale, narrow(weight / scale))
}

#[test]
fn encoding_equals_the_formula_and_measures_its_error() {
    for seed in 0..2 * CASES {
        let random = &mut Rng::with_seed(seed);
        // A GPU has a kernel of its own for these, and `check` gives these seeds the memory for such blocks.
        let is_wide = seed % 12 == 2;
        let (shape, dtype) = if is_wide {
            ([random.u64(1..300), 8 * random.u64(1..40)], BF16)
        } else {
            (random_shape(random), random_dtype(random))
        };
        let recipes = [
            (Recipe::Multiplied, F32),
            (Recipe::PowerOfTwo, F8E8M0),
            (Recipe::Divided, dtype),
            (Recipe::DividedInt4, dtype),
        ];
        let (recipe, scales_dtype) = recipes[random.usize(..if is_wide { 2 } else { 4 })];
        let block = match recipe {
            _ if is_wide => [128, 128],
            Recipe::DividedInt4 => [1, 8 * random.u64(1..6)],
            _ if shape[1] < 150 && random.bool() => [1, shape[1]],
            _ => [[1, 5, 16][random.usize(..3)], [1, 7, 32, 48][random.usize(..4)]],
        };
        let (weight, values) = random_floats(random, dtype, shape);
        let grid = [0, 1].map(|axis| shape[axis].div_ceil(block[axis]));
        let block_of =
            |at: usize| (at as u64 / shape[1] / block[0] * grid[1] + at as u64 % shape[1] / block[1]) as usize;
        let mut largest = vec![0f32; (grid[0] * grid[1]) as usize];
        for (at, value) in values.iter().enumerate() {
            largest[block_of(at)] = largest[block_of(at)].max(value.abs());
        }

        let pitch = if recipe == Recipe::DividedInt4 { shape[1].div_ceil(8) * 4 } else { shape[1] } as usize;
        let (mut codes, mut squares) = (vec![0; shape[0] as usize * pitch], [0f64; 2]);
        for (at, value) in values.iter().enumerate() {
            let (row, column) = (at / shape[1] as usize, at % shape[1] as usize);
            let (scale, scaled) = scaled(recipe, largest[block_of(at)], *value, dtype);
            let kept = if recipe == Recipe::DividedInt4 {
                let kept = scaled.clamp(-8.0, 7.0).round_ties_even();
                codes[row * pitch + column / 2] |= ((kept + 8.0) as u8) << (column % 2 * 4);
                kept
            } else {
                codes[at] = nearest_e4m3(scaled);
                e4m3_value(codes[at])
            };
            squares[0] += f64::from(value - kept * scale).powi(2);
            squares[1] += f64::from(*value).powi(2);
        }
        let scales = largest.iter().map(|largest| scaled(recipe, *largest, 0.0, dtype).0);
        let scales = match scales_dtype {
            F8E8M0 => scales.map(|scale| (scale.log2() + 127.0) as u8).collect(),
            _ => encode(scales.map(f64::from), scales_dtype),
        };
        let node = || Node::encoding(&"w".into(), weight.clone(), recipe, block, scales_dtype);
        check(&node(), vec![codes, scales], seed);

        for path in paths() {
            let (node, expected) = (node(), (squares[0] / squares[1]).sqrt());
            computed(&[node.result(0), node.result(1)], 64 << 20, path).unwrap();
            // Where each weight has a scale of its own, the whole error is float32's rounding.
            let (found, tolerance) = (node.relative_error().unwrap(), 1e-3 * expected + f64::from(f32::EPSILON));
            assert!((found - expected).abs() <= tolerance, "seed {seed}, {block:?}: {found} against {expected}");
        }
    }
}

/// One block's bytes, and the values that they stand for.
fn packed(values: &[f32], blocks: Blocks) -> (Vec<u8>, Vec<f32>) {
    let extreme = values.iter().copied().reduce(|a, b| if b.abs() > a.abs() { b } else { a }).unwrap();
    let scale = if blocks == Blocks::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
    let scaled = values.iter().map(|value| if scale == 0.0 { 0.0 } else { value * (1.0 / scale) });
    let integers: Vec<i8> = match blocks {
        Blocks::Q8_0 => scaled.map(|value| value.round() as i8).collect(),
        Blocks::Q4_0 => scaled.map(|value| (value + 8.5).floor().min(15.0) as i8 - 8).collect(),
    };
    let stored = half::f16::from_f32(scale);
    let mut bytes = stored.to_le_bytes().to_vec();
    match blocks {
        Blocks::Q8_0 => bytes.extend(integers.iter().map(|integer| *integer as u8)),
        Blocks::Q4_0 => bytes.extend((0..16).map(|at| (integers[at] + 8) as u8 | ((integers[at + 16] + 8) as u8) << 4)),
    }
    (bytes, integers.iter().map(|integer| f32::from(*integer) * stored.to_f32()).collect())
}

#[test]
fn packing_equals_the_formula_and_measures_its_error() {
    for seed in 0..CASES {
        let random = &mut Rng::with_seed(seed);
        let (shape, dtype) = (random_shape(random), random_dtype(random));
        let (shape, blocks) =
            ([shape[0], shape[1].next_multiple_of(32)], [Blocks::Q8_0, Blocks::Q4_0][random.usize(..2)]);
        let (_, mut values) = random_floats(random, dtype, shape);
        // Zeros; and exact halves, with the largest magnitude under both signs.
        for block in values.chunks_mut(32) {
            let (kind, largest) = (random.u8(..8), if blocks == Blocks::Q8_0 { 254 } else { 16 });
            for (at, value) in block.iter_mut().enumerate().filter(|_| kind < 2) {
                let halves = if at % 9 == 4 { largest } else { random.i16(0..largest) };
                *value = if kind == 0 { 0.0 } else { f32::from(halves) * if random.bool() { 0.5 } else { -0.5 } };
            }
        }
        let (mut expected, mut squares) = (Vec::new(), [0f64; 2]);
        for block in values.chunks(32) {
            let (bytes, kept) = packed(block, blocks);
            expected.extend(bytes);
            for (value, kept) in block.iter().zip(kept) {
                squares[0] += f64::from(value - kept).powi(2);
                squares[1] += f64::from(*value).powi(2);
            }
        }
        let weight =
            Tensor::dense(Source::constant(encode(values.iter().map(|value| f64::from(*value)), dtype)), dtype, &shape);
        check(&Node::packing(&"w".into(), weight.clone(), blocks), vec![expected], seed);
        for path in paths() {
            let (node, expected) =
                (Node::packing(&"w".into(), weight.clone(), blocks), (squares[0] / squares[1]).sqrt());
            computed(&[node.result(0)], 64 << 20, path).unwrap();
            let found = node.relative_error().unwrap();
            assert!((found - expected).abs() <= 1e-3 * expected, "seed {seed}: {found} against {expected}");
        }
    }
}

#[test]
fn sums_of_sums_equal_the_formulas() {
    for seed in 0..CASES {
        let random = &mut Rng::with_seed(seed);
        let (shape, rank, factor) = (random_shape(random), random.u64(1..20), random.f32());
        let [dtype, merged_dtype, other_dtype, result] = [0; 4].map(|_| random_dtype(random));
        let ((weight, weights), (other, others)) =
            (random_floats(random, dtype, shape), random_floats(random, other_dtype, shape));
        let ((left, lefts), (right, rights)) =
            (random_floats(random, F32, [shape[0], rank]), random_floats(random, F32, [rank, shape[1]]));
        let operands = vec![
            Operand::new(Role::Main, weight, [1, 1]),
            Operand::new(Role::Left, left, [1, WHOLE]),
            Operand::new(Role::Right, right, [WHOLE, 1]),
        ];
        let merged = Node::new(&"w".into(), shape, Formula::AddProduct { factor }, operands, merged_dtype);
        let merged_value = |row: u64, column: u64| {
            let term = |sum, k| lefts[(row * rank + k) as usize].mul_add(rights[(k * shape[1] + column) as usize], sum);
            weights[(row * shape[1] + column) as usize] + (0..rank).fold(0.0, term) * factor
        };
        check(&merged, vec![each_element(shape, merged_dtype, merged_value)], seed);

        let operands =
            vec![Operand::new(Role::Left, merged.result(0), [1, 1]), Operand::new(Role::Right, other, [1, 1])];
        let blend =
            Node::new(&"w".into(), shape, Formula::Blend { weights: [0.3, 2.0], divisor: 2.3 }, operands, result);
        let expected = each_element(shape, result, |row, column| {
            let first = round(merged_value(row, column).into(), merged_dtype) as f32;
            (first * 0.3 + others[(row * shape[1] + column) as usize] * 2.0) / 2.3
        });
        check(&blend, vec![expected], seed);
    }
}

#[test]
fn what_is_not_finite_is_refused_wherever_it_lies() {
    let floats = |values: Vec<f64>, dtype| Tensor::dense(Source::constant(encode(values, dtype)), dtype, &[4, 16]);
    for (at, bad) in [(0, f64::NAN), (17, f64::INFINITY), (63, f64::NEG_INFINITY)] {
        let (mut values, mut codes) = (vec![1.0; 64], vec![1; 64]);
        (values[at], codes[at]) = (bad, 0xff);
        let blend = |first: Stored, weight, dtype| {
            let operands = vec![
                Operand::new(Role::Left, first, [1, 1]),
                Operand::new(Role::Right, floats(vec![0.0; 64], F32), [1, 1]),
            ];
            Node::new(&"w".into(), [4, 16], Formula::Blend { weights: [weight, 1.0], divisor: 1.0 }, operands, dtype)
        };
        let main = Operand::new(Role::Main, Tensor::dense(Source::constant(codes), F8E4M3, &[4, 16]), [1, 1]);
        let decode = Formula::Decode { codes: Codes::E4m3, block: [WHOLE; 2], divides: false };
        let factors = vec![
            Operand::new(Role::Main, floats(values.clone(), F32), [1, 1]),
            Operand::new(Role::Left, Tensor::zeros(F32, &[4, 2]), [1, WHOLE]),
            Operand::new(Role::Right, Tensor::zeros(F32, &[2, 16]), [WHOLE, 1]),
        ];
        for node in [
            Node::encoding(&"w".into(), floats(values.clone(), BF16), Recipe::Multiplied, [2, 4], F32),
            Node::encoding(&"w".into(), floats(values.clone(), BF16), Recipe::Multiplied, [128, 128], F32),
            Node::new(&"w".into(), [4, 16], Formula::AddProduct { factor: 1.0 }, factors, BF16),
            Node::packing(&"w".into(), floats(values.clone(), BF16).reshape(&[2, 32]).unwrap(), Blocks::Q8_0),
            Node::packing(&"w".into(), floats(values.clone(), F32).reshape(&[2, 32]).unwrap(), Blocks::Q4_0),
            Node::packing(&"w".into(), floats(vec![1e7; 64], F32).reshape(&[2, 32]).unwrap(), Blocks::Q8_0),
            Node::new(&"w".into(), [4, 16], decode, vec![main], BF16),
            blend(floats(values.clone(), F16), 1.0, F32),
            blend(floats(vec![1.0; 64], F32), 65520.0, F16),
            blend(floats(vec![1.0; 64], F32), f32::MAX, BF16),
        ] {
            for path in paths() {
                let error = computed(&[node.result(0)], 1 << 20, path).unwrap_err();
                assert!(error.to_string().contains("not finite"), "{error}");
            }
        }
    }
}

#[test]
fn however_many_cores_feed_a_gpu_a_lane_has_room_to_merge_and_quantise_a_row() {
    let (shape, rank) = ([4096, 14336], 128);
    let operands = vec![
        Operand::new(Role::Main, Tensor::zeros(BF16, &shape), [1, 1]),
        Operand::new(Role::Left, Tensor::zeros(F32, &[shape[0], rank]), [1, WHOLE]),
        Operand::new(Role::Right, Tensor::zeros(F32, &[rank, shape[1]]), [WHOLE, 1]),
    ];
    let merged = Node::new(&"w".into(), shape, Formula::AddProduct { factor: 1.0 }, operands, BF16);
    let codes = Node::encoding(&"w".into(), merged.result(0), Recipe::Divided, [1, WHOLE], BF16).result(0);
    let task = Task::Write { tensor: codes, target: Target::Nowhere };
    let (_, limits) = Resources::default().share(Device::Cuda(0), &[&task], 64);
    assert!(tiling::group(&[&task], limits)[0].plan(&[0, 0], &[1, shape[1]], limits).fits());
}

#[test]
fn a_block_that_no_lane_has_room_for_is_refused() {
    let node = Node::encoding(&"w".into(), Tensor::zeros(BF16, &[128, 128]), Recipe::Multiplied, [128, 128], F32);
    let error = computed(&[node.result(0)], 16 << 10, Path::Device).unwrap_err();
    assert!(error.to_string().contains("raise --memory"), "{error}");
}
