//! Random chains of operations, run in tiles of every awkward size, against `ndarray` doing the same naively.
//!
//! With `MAPC_TEST_DEVICE=cuda` they run on the GPU runtime, with tensors on the device too.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{ArrayD, Axis, IxDyn, Slice};

use super::*;
use crate::dtype::DType;
use crate::tensor::{Data, Step};
use crate::view::{View, dense_strides};

const FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

pub fn device() -> Device {
    std::env::var("MAPC_TEST_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap())
}

pub fn round(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F32 => (value as f32).into(),
        DType::F16 => f16::from_f32(value as f32).into(),
        DType::BF16 => bf16::from_f32(value as f32).into(),
        _ => value,
    }
}

pub fn encode(values: impl IntoIterator<Item = f64>, dtype: DType) -> Vec<u8> {
    let one = |value: f64| match dtype {
        DType::F64 => value.to_le_bytes().to_vec(),
        DType::F32 => (value as f32).to_le_bytes().to_vec(),
        DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        DType::C128 => [value.to_le_bytes(), (0.0 - value).to_le_bytes()].concat(),
        _ => vec![value as u8],
    };
    values.into_iter().flat_map(one).collect()
}

/// Memory on the device under test, or on the host, that lives as long as a case.
enum Buffer {
    Host(Vec<u8>),
    Gpu(cuda::TestBuffer),
}

impl Buffer {
    fn new(bytes: Vec<u8>, random: &mut Rng) -> Self {
        match device() {
            Device::Cuda(ordinal) if random.u8(..4) > 0 => Self::Gpu(cuda::TestBuffer::new(ordinal, &bytes)),
            _ => Self::Host(bytes),
        }
    }

    fn region(&mut self) -> Region {
        // SAFETY: each case keeps its buffers until its tasks are gone.
        unsafe {
            match self {
                Self::Host(bytes) => Region::new(bytes.as_mut_ptr() as usize, bytes.len() as u64, Device::Cpu),
                Self::Gpu(buffer) => Region::new(buffer.address(), buffer.size(), device()),
            }
        }
    }

    fn bytes(&mut self) -> Vec<u8> {
        match self {
            Self::Host(bytes) => bytes.clone(),
            Self::Gpu(buffer) => buffer.bytes(),
        }
    }
}

/// One tensor, as a view and as the reference has it.
#[derive(Clone)]
struct Pair(Tensor<Source>, ArrayD<f64>);

struct Case {
    random: Rng,
    buffers: Vec<Buffer>,
}

impl Case {
    /// Strides in any order of axes, with gaps, and the elements that they span.
    fn strides(&mut self, shape: &[u64]) -> (Vec<u64>, u64) {
        let (mut order, mut strides, mut span): (Vec<usize>, _, _) =
            ((0..shape.len()).rev().collect(), vec![0; shape.len()], 1);
        if self.random.u8(..3) == 0 {
            self.random.shuffle(&mut order);
        }
        for axis in order {
            strides[axis] = span + [0, 0, 0, 0, 1, 8][self.random.usize(..6)];
            span = strides[axis] * shape[axis].max(1);
        }
        (strides, span)
    }

    fn stored(&mut self, shape: &[u64], dtype: DType) -> Pair {
        let ((mut strides, span), offset) = (self.strides(shape), [0, 0, 3, 16][self.random.usize(..4)]);
        if let Some(stride) = strides.first_mut().filter(|_| self.random.u8(..12) == 0) {
            *stride = 0;
        }
        let value = |random: &mut Rng| {
            if dtype == DType::U8 { random.u8(..).into() } else { round(random.f64() * 8.0 - 4.0, dtype) }
        };
        let values: Vec<f64> = (0..offset + span).map(|_| value(&mut self.random)).collect();
        let bytes = encode(values.iter().copied(), dtype);
        let source = if self.random.bool() {
            Source::Stored(Arc::new([&[0; 3], &bytes[..]].concat()), 3)
        } else {
            self.buffers.push(Buffer::new(bytes, &mut self.random));
            Source::Memory(self.buffers.last_mut().unwrap().region())
        };
        let at = |index: IxDyn| {
            values[offset as usize + (0..shape.len()).map(|axis| index[axis] * strides[axis] as usize).sum::<usize>()]
        };
        Pair(Tensor::strided(source, dtype, offset, shape, &strides), ArrayD::from_shape_fn(sizes(shape), at))
    }

    fn step(&mut self, Pair(tensor, array): Pair) -> Pair {
        let (shape, dtype, random) = (tensor.shape().to_vec(), tensor.dtype, &mut self.random);
        let axis = random.usize(..shape.len().max(1));
        match random.u8(..8) {
            0 | 1 => {
                let mut order: Vec<usize> = (0..shape.len()).collect();
                random.shuffle(&mut order);
                Pair(tensor.with_view(tensor.view.clone().permute(&order)), array.permuted_axes(order))
            }
            2 | 3 => {
                let (mut rest, mut new) = (tensor.view.elements(), vec![]);
                for _ in 0..random.usize(..4) {
                    new.push(
                        random.choice((1..=rest).filter(|d| rest.is_multiple_of(*d)).collect::<Vec<_>>()).unwrap(),
                    );
                    rest /= new[new.len() - 1];
                }
                new.push(rest);
                random.shuffle(&mut new);
                Pair(
                    tensor.reshape(&new).unwrap(),
                    ArrayD::from_shape_vec(sizes(&new), array.iter().copied().collect()).unwrap(),
                )
            }
            4 if !shape.is_empty() => {
                let start = random.u64(..shape[axis].div_ceil(2));
                let end = shape[axis] - random.u64(..(shape[axis] - start).div_ceil(2));
                Pair(
                    tensor.with_view(tensor.view.slice(axis, start..end)),
                    array.slice_axis(Axis(axis), Slice::from(start as usize..end as usize)).to_owned(),
                )
            }
            5 if !shape.is_empty() && tensor.view.elements() < 5000 => {
                let mut other = shape.clone();
                other[axis] = random.u64(1..=shape[axis]);
                let other = if random.bool() {
                    self.stored(&other, dtype)
                } else {
                    Pair(Tensor::zeros(dtype, &other), ArrayD::zeros(sizes(&other)))
                };
                let joined = ndarray::concatenate(Axis(axis), &[array.view(), other.1.view()]).unwrap();
                Pair(tensor.with_view(View::concat(vec![tensor.view.clone(), other.0.view], axis)), joined)
            }
            6 if dtype.is_castable() => {
                let to = FLOATS[random.usize(..4)];
                Pair(tensor.cast(to), array.mapv(|value| round(value, to)))
            }
            7 if dtype.is_castable() && random.bool() => {
                let (step, single): (_, fn(f32) -> f32) =
                    if random.bool() { (Step::Add(0.3), |x| x + 0.3) } else { (Step::Divide(3.0), |x| x / 3.0) };
                let double = |x: f64| if step == Step::Add(0.3) { x + 0.3 } else { x / 3.0 };
                Pair(
                    tensor.then(step),
                    array.mapv(|x| if dtype == DType::F64 { double(x) } else { round(single(x as f32).into(), dtype) }),
                )
            }
            _ => Pair(tensor, array),
        }
    }

    fn tensor(&mut self) -> Pair {
        let lengths: &[u64] =
            if self.random.u8(..3) == 0 { &[8, 16, 40, 64, 72, 130] } else { &[1, 2, 3, 4, 6, 7, 12] };
        let axes = if lengths[0] == 8 { 2 } else { self.random.usize(..5) };
        let shape: Vec<u64> = (0..axes).map(|_| lengths[self.random.usize(..lengths.len())]).collect();
        let dtype = [DType::BF16, DType::BF16, DType::F32, DType::F16, DType::F64, DType::U8, DType::C128]
            [self.random.usize(..7)];
        (0..self.random.usize(..7)).fold(self.stored(&shape, dtype), |pair, _| self.step(pair))
    }

    fn resources(&mut self, elements: u64) -> Resources {
        let least = if device() == Device::Cpu { 200 } else { 600 + elements };
        let memory = [least, 3 * least + 77, 20_000 + elements, 1 << 20][self.random.usize(..4)];
        Resources { memory, threads: Some(self.random.usize(1..4)), device: device(), ..Resources::default() }
    }
}

fn sizes(shape: &[u64]) -> Vec<usize> {
    shape.iter().map(|&size| size as usize).collect()
}

fn cases() -> impl Iterator<Item = (u64, Case)> {
    (0..if device() == Device::Cpu { 1500 } else { 400 })
        .map(|seed| (seed, Case { random: Rng::with_seed(seed), buffers: vec![] }))
}

#[test]
fn sinks_get_every_byte_once() {
    for (seed, mut case) in cases() {
        let Pair(tensor, array) = case.tensor();
        // Halves of one tensor are tiled together where they have one shape.
        let halves = tensor
            .shape()
            .last()
            .filter(|size| **size > 1)
            .into_iter()
            .flat_map(|size| [0..size / 2, size - size / 2..*size]);
        let last = tensor.shape().len().saturating_sub(1);
        let cut = |range: std::ops::Range<u64>| {
            Pair(
                tensor.with_view(tensor.view.slice(last, range.clone())),
                array.slice_axis(Axis(last), Slice::from(range.start as usize..range.end as usize)).to_owned(),
            )
        };
        let pairs: Vec<Pair> = halves.map(cut).chain([Pair(tensor.clone(), array.clone())]).collect();
        let results: Vec<_> = pairs.iter().map(|pair| Mutex::new(vec![None; pair.0.bytes() as usize])).collect();
        let tasks = pairs.iter().zip(&results).map(|(pair, result)| {
            let sink = move |bytes: &[u8], offset: u64| {
                result.lock().unwrap()[offset as usize..]
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(place, byte)| assert!(place.replace(*byte).is_none()));
                Ok(())
            };
            Task::Write { tensor: pair.0.clone(), target: Target::Sink(Box::new(sink)) }
        });
        run(&tasks.collect::<Vec<_>>(), &case.resources(tensor.view.elements())).unwrap();
        for (pair, result) in pairs.iter().zip(results) {
            let written: Option<Vec<u8>> = result.into_inner().unwrap().into_iter().collect();
            assert!(written == Some(encode(pair.1.iter().copied(), tensor.dtype)), "seed {seed}");
        }
    }
}

#[test]
fn strided_memory_is_filled_and_its_gaps_are_left() {
    for (seed, mut case) in cases() {
        let Pair(tensor, array) = case.tensor();
        let ((strides, span), size) = (case.strides(tensor.shape()), tensor.dtype.size() as usize);
        let mut expected = vec![0xee; (span as usize + 1) * size];
        let mut buffer = Buffer::new(expected.clone(), &mut case.random);
        for (index, value) in array.indexed_iter() {
            let at: usize = 1 + (0..strides.len()).map(|axis| index[axis] * strides[axis] as usize).sum::<usize>();
            expected[at * size..][..size].copy_from_slice(&encode([*value], tensor.dtype));
        }
        let (target, resources) =
            (Target::memory(buffer.region(), 1, &strides, &tensor).unwrap(), case.resources(tensor.view.elements()));
        run(&[Task::Write { tensor, target }], &resources).unwrap();
        assert!(buffer.bytes() == expected, "seed {seed}");
    }
}

#[test]
fn a_comparison_sees_one_flipped_bit_and_nothing_else() {
    for (seed, mut case) in cases() {
        let Pair(tensor, array) = case.tensor();
        let (mut bytes, is_flipped) = (encode(array.iter().copied(), tensor.dtype), seed % 2 == 0);
        let at = case.random.usize(..bytes.len());
        bytes[at] ^= u8::from(is_flipped);
        let mut buffer = Buffer::new(bytes, &mut case.random);
        let copy = Tensor::strided(
            Source::Memory(buffer.region()),
            tensor.dtype,
            0,
            tensor.shape(),
            &dense_strides(tensor.shape()),
        );
        let (found, resources) = (AtomicUsize::new(0), case.resources(tensor.view.elements()));
        let differs = |a: &[u8], b: &[u8]| {
            found.fetch_add(a.iter().zip(b).filter(|(a, b)| a != b).count(), Ordering::Relaxed);
            Ok(())
        };
        run(&[Task::Compare { tensors: [tensor, copy], differs: Box::new(differs) }], &resources).unwrap();
        assert_eq!(found.into_inner(), usize::from(is_flipped), "seed {seed}");
    }
}

#[test]
fn one_overflow_is_found_wherever_it_lies_and_an_infinity_is_none() {
    for (seed, mut case) in cases() {
        let dtype = [DType::BF16, DType::F32, DType::F64][case.random.usize(..3)];
        let shape = [0; 2].map(|_| [1, 7, 40, 130][case.random.usize(..4)]);
        let (planted, factor) =
            ([65280.0, 65536.0, -65536.0, f64::INFINITY][seed as usize % 4], [1.0, 4.0][case.random.usize(..2)]);
        // Three tensors of two parts each, and one of those parts has the value.
        let (chosen, mut parts) = (case.random.usize(..6), Vec::new());
        for index in 0..6 {
            let (strides, span) = case.strides(&shape);
            let mut values = vec![1.0; span as usize];
            if index == chosen {
                let at = case.random.u64(..shape[0]) * strides[0] + case.random.u64(..shape[1]) * strides[1];
                values[at as usize] = planted / factor;
            }
            let mut buffer = Buffer::new(encode(values, dtype), &mut case.random);
            parts.push(Tensor::strided(Source::Memory(buffer.region()), dtype, 0, &shape, &strides));
            case.buffers.push(buffer);
        }
        let mut passes = Vec::new();
        for pair in parts.chunks(2) {
            let joined = pair[0].with_view(View::concat(vec![pair[0].view.clone(), pair[1].view.clone()], 1));
            let scaled = if factor == 1.0 { joined } else { joined.then(Step::Multiply(factor)) };
            passes.push(overflow::second_pass(&scaled.cast_weight(DType::F16, "w")).unwrap());
        }
        let refusal = run(&passes, &case.resources(2 * shape[0] * shape[1])).err().map(|error| error.to_string());
        assert_eq!(refusal.is_some(), planted.abs() == 65536.0, "seed {seed}: {refusal:?}");
        assert!(refusal.is_none_or(|text| text.contains("w would overflow")), "seed {seed}");
    }
}

#[test]
fn casts_of_every_16_bit_pattern_and_of_ties_round_to_even() {
    let cast = |bytes: Vec<u8>, from: DType, to: DType| {
        let tensor = Tensor::dense(Source::constant(bytes.clone()), from, &[bytes.len() as u64 / from.size()]).cast(to);
        let mut result = vec![0; tensor.bytes() as usize];
        let task = Task::Write { target: Target::slice(&mut result, &tensor).unwrap(), tensor };
        run(&[task], &Resources { device: device(), memory: 8 << 20, ..Resources::default() }).unwrap();
        result
    };
    let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let singles: Vec<u8> = (0..=u32::from(u16::MAX))
        .flat_map(|high| [0x1000, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low))
        .flat_map(u32::to_le_bytes)
        .collect();
    for (bytes, from) in [(&halves, DType::F16), (&halves, DType::BF16), (&singles, DType::F32)] {
        for to in FLOATS {
            for (ours, value) in cpu::numbers(&cast(bytes.clone(), from, to), to).zip(cpu::numbers(bytes, from)) {
                assert!(
                    ours.to_bits() == round(value, to).to_bits() || ours.is_nan() && value.is_nan(),
                    "{value:e} from {from} to {to}"
                );
            }
        }
    }
}
