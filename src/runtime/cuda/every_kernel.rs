//! Each kernel, at each size of element and alignment, against the CPU. The inputs are random bits, so NaNs and
//! subnormal numbers are among them.

use super::TestBuffer;
use super::entry::Kernel;
use super::table::Tables;
use crate::dtype::DType::{self, BF16, F16, F32, F64, U8};
use crate::runtime::batch::{Place, moves};
use crate::runtime::{self, Device, Region, Resources, Source, Target, Task};
use crate::tensor::{Step, Tensor};

/// More than a block's tiles each way, and no multiple of them.
const ROWS: u64 = 264;
const COLUMNS: u64 = 272;
const AREA: u64 = ROWS * COLUMNS;
const BUFFER_BYTES: usize = 8 * 3 * AREA as usize;

/// Where a tensor lies in its buffer: an offset and strides, in elements.
type Layout = (u64, &'static [u64]);

struct Case {
    shape: &'static [u64],
    /// The source and the target of each tensor.
    tensors: &'static [(Layout, Layout)],
    /// For bytes that stay as they are, and for values that are converted.
    kernels: [Kernel; 2],
}

const PLAIN: Layout = (0, &[COLUMNS, 1]);
const TURNED: Layout = (0, &[1, ROWS]);
const EVEN: Layout = (0, &[2 * COLUMNS, 2]);
const ODD: Layout = (1, &[2 * COLUMNS, 2]);
const SECOND: Layout = (AREA, &[COLUMNS, 1]);

const WIDE: [Kernel; 2] = [Kernel::Copy, Kernel::ConvertWide];
const NARROW: [Kernel; 2] = [Kernel::Copy, Kernel::Convert];
const PATCHES: [Kernel; 2] = [Kernel::TransposeWide; 2];
const TILES: [Kernel; 2] = [Kernel::Transpose; 2];

const fn matrices(tensors: &'static [(Layout, Layout)], kernels: [Kernel; 2]) -> Case {
    Case { shape: &[ROWS, COLUMNS], tensors, kernels }
}

const CASES: &[Case] = &[
    matrices(&[(PLAIN, PLAIN)], WIDE),
    matrices(&[((4, &[COLUMNS + 4, 1]), (8, &[COLUMNS + 8, 1]))], WIDE),
    matrices(&[((1, &[COLUMNS + 1, 1]), PLAIN)], NARROW),
    matrices(&[(PLAIN, (2, &[COLUMNS + 2, 1]))], NARROW),
    matrices(&[(TURNED, PLAIN)], PATCHES),
    matrices(&[((8, &[1, ROWS + 8]), (16, &[COLUMNS + 16, 1]))], PATCHES),
    matrices(&[((0, &[1, ROWS + 2]), PLAIN)], TILES),
    matrices(&[((2, &[1, ROWS]), PLAIN)], TILES),
    matrices(&[(TURNED, (2, &[COLUMNS, 1]))], TILES),
    matrices(&[(TURNED, (0, &[COLUMNS + 2, 1]))], TILES),
    matrices(&[((1, &[2, 2 * ROWS]), EVEN)], TILES),
    // Pairs that interleave, with their other sides in either order.
    matrices(&[(PLAIN, EVEN), (SECOND, ODD)], NARROW),
    matrices(&[(SECOND, EVEN), (PLAIN, ODD)], NARROW),
    matrices(&[(ODD, PLAIN), (EVEN, SECOND)], NARROW),
    Case { shape: &[ROWS - 1, COLUMNS - 1], tensors: &[(TURNED, PLAIN)], kernels: TILES },
    Case {
        shape: &[2, ROWS, COLUMNS],
        tensors: &[((0, &[AREA, 1, ROWS]), (0, &[AREA, COLUMNS, 1]))],
        kernels: PATCHES,
    },
    Case {
        shape: &[2, ROWS, COLUMNS],
        tensors: &[((0, &[AREA + 1, 1, ROWS]), (0, &[AREA, COLUMNS, 1]))],
        kernels: TILES,
    },
    Case { shape: &[67, 5, 2], tensors: &[((0, &[10, 1, 5]), (0, &[10, 2, 1]))], kernels: NARROW },
    Case { shape: &[1], tensors: &[((3, &[1]), (5, &[1]))], kernels: NARROW },
];

type Change = fn(Tensor<Source>) -> Tensor<Source>;

const CHANGES: &[(DType, Change)] = &[
    (U8, |tensor| tensor),
    (BF16, |tensor| tensor),
    (F32, |tensor| tensor),
    (F32, |tensor| tensor.cast(BF16)),
    (F32, |tensor| tensor.cast(F16)),
    (F16, |tensor| tensor.cast(F32)),
    (BF16, |tensor| tensor.cast(F16)),
    (BF16, |tensor| tensor.then(Step::Add(1.0))),
    (F32, |tensor| tensor.then(Step::Divide(3.0))),
    (F32, |tensor| tensor.cast(F16).cast(F32)),
    (F16, |tensor| tensor.then(Step::Multiply(0.3)).cast(F32).then(Step::Add(-0.1))),
    (F64, |tensor| tensor.then(Step::Multiply(0.3)).cast(BF16)),
    (F16, |tensor| tensor.cast(F64).then(Step::Divide(7.0))),
];

fn tasks(case: &Case, (dtype, change): (DType, Change), addresses: [usize; 2], device: Device) -> Vec<Task<'static>> {
    // SAFETY: the callers run the tasks only while their buffers live.
    let [source, target] = addresses.map(|address| unsafe { Region::new(address, BUFFER_BYTES as u64, device) });
    let mut tasks = Vec::new();
    for (from, to) in case.tensors {
        let tensor = change(Tensor::strided(Source::Memory(source), dtype, from.0, case.shape, from.1));
        tasks.push(Task::Write { target: Target::memory(target, to.0, to.1, &tensor).unwrap(), tensor });
    }
    tasks
}

#[test]
fn each_case_is_one_entry_for_the_kernel_meant_for_it() {
    for (case_index, case) in CASES.iter().enumerate() {
        for (change_index, &change) in CHANGES.iter().enumerate() {
            let (mut tables, mut expected) = (Tables::default(), case.kernels[0]);
            for task in &tasks(case, change, [0, 1 << 30], Device::Cuda(0)) {
                let Task::Write { tensor, target: Target::Memory { address, strides, .. } } = task else { panic!() };
                let origin = vec![0; strides.len()];
                for (_, movement) in moves(tensor, &origin, case.shape, Place::Address(*address), strides) {
                    tables.add(&movement, (0, 0), None).unwrap();
                    if movement.dtype == F64 || movement.result() == F64 {
                        expected = Kernel::ConvertDouble;
                    } else if !movement.steps.is_empty() {
                        expected = case.kernels[1];
                    }
                }
            }
            let chosen: Vec<_> = tables.finish().iter().map(|(kernel, table)| (*kernel, table.entries.len())).collect();
            assert_eq!(chosen, [(expected, 1)], "case {case_index}, change {change_index}");
        }
    }
}

#[test]
#[ignore = "it needs a GPU, or the stand-in driver"]
fn results_equal_the_cpus_bit_for_bit() {
    let mut random = fastrand::Rng::with_seed(1);
    let input: Vec<u8> = (0..BUFFER_BYTES).map(|_| random.u8(..)).collect();
    let source = TestBuffer::new(0, &input);
    for (case_index, case) in CASES.iter().enumerate() {
        for (change_index, &change) in CHANGES.iter().enumerate() {
            let mut expected = vec![0xee; BUFFER_BYTES];
            let mut target = TestBuffer::new(0, &expected);
            let on_host = tasks(case, change, [input.as_ptr() as usize, expected.as_mut_ptr() as usize], Device::Cpu);
            let on_gpu = tasks(case, change, [source.address(), target.address()], Device::Cuda(0));
            runtime::run(&on_host, &Resources::default()).unwrap();
            runtime::run(&on_gpu, &Resources::default()).unwrap();
            assert!(target.bytes() == expected, "case {case_index}, change {change_index}");
        }
    }
}
