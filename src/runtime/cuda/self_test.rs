//! A little work for each kernel, which must give the CPU's bytes before a GPU is trusted.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::Gpu;
use crate::dtype::DType;
use crate::error::Result;
use crate::runtime::batch::Limits;
use crate::runtime::node::{Blocks, Codes, Formula, Node, Operand, Recipe, Role, WHOLE};
use crate::runtime::{self, Device, Progress, Source, Target, Task};
use crate::tensor::{Data, Step, Tensor};

/// A weight is merged, quantised and dequantised, and then blended with itself.
fn formulas(random: &mut fastrand::Rng) -> [Tensor<Source>; 5] {
    let (name, shape, block) = ("self-test".into(), [24, 32], [16, 16]);
    let mut floats = |shape: [u64; 2]| {
        let bytes = (0..shape[0] * shape[1]).flat_map(|_| (random.f32() - 0.5).to_le_bytes()).collect();
        Tensor::dense(Source::constant(bytes), DType::F32, &shape)
    };
    let weight = floats(shape).cast(DType::BF16);
    let operands = vec![
        Operand::new(Role::Main, weight.clone(), [1, 1]),
        Operand::new(Role::Left, floats([24, 3]), [1, WHOLE]),
        Operand::new(Role::Right, floats([3, 32]), [WHOLE, 1]),
    ];
    let merged = Node::new(&name, shape, Formula::AddProduct { factor: 0.7 }, operands, DType::BF16);
    let fp8 = Node::encoding(&name, merged.result(0), Recipe::Multiplied, block, DType::F32);
    let operands =
        vec![Operand::new(Role::Main, fp8.result(0), [1, 1]), Operand::new(Role::Scales, fp8.result(1), block)];
    let decode = Formula::Decode { codes: Codes::E4m3, block, divides: false };
    let in_patches = Node::new(&name, shape, decode, operands.clone(), DType::BF16);
    let decoded = Node::new(&name, shape, decode, operands, DType::F16);
    let operands =
        vec![Operand::new(Role::Left, decoded.result(0), [1, 1]), Operand::new(Role::Right, weight.clone(), [1, 1])];
    let blended = Node::new(&name, shape, Formula::Blend { weights: [1.0, 2.0], divisor: 3.0 }, operands, DType::F32);
    let packed = Node::packing(&name, weight.clone(), Blocks::Q8_0);
    let wide = Node::encoding(&name, weight.clone(), Recipe::Multiplied, [128, 128], DType::F32);
    let int4 = Node::encoding(&name, weight, Recipe::DividedInt4, [1, 16], DType::BF16);
    [blended.result(0), int4.result(0), packed.result(0), in_patches.result(0), wide.result(0)]
}

pub fn run(gpu: &Gpu) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    let source = Source::constant((0..72 * 40 * 4).map(|_| random.u8(..)).collect());
    let matrix = |dtype, offset, strides: [u64; 2]| Tensor::strided(source.clone(), dtype, offset, &[72, 32], &strides);
    let mut tensors = vec![
        matrix(DType::BF16, 0, [40, 1]),
        matrix(DType::U8, 3, [37, 1]),
        matrix(DType::BF16, 0, [1, 72]),
        matrix(DType::F32, 0, [1, 73]).cast(DType::F16),
        matrix(DType::F32, 0, [40, 1]).cast(DType::BF16),
        matrix(DType::F16, 0, [40, 1]).then(Step::Add(1.0)),
        matrix(DType::F32, 0, [1, 72]).cast(DType::BF16),
        matrix(DType::BF16, 0, [37, 1]).cast(DType::F32),
        matrix(DType::F32, 0, [40, 1]).cast(DType::F64),
    ];
    tensors.extend(formulas(&mut random));
    let mut results: Vec<Vec<u8>> = tensors.iter().map(|tensor| vec![0; tensor.bytes() as usize]).collect();
    let differences = AtomicUsize::new(0);
    let mut tasks = Vec::new();
    for (tensor, result) in tensors.iter().zip(&mut results) {
        tasks.push(Task::Write { tensor: tensor.clone(), target: Target::slice(result, tensor)? });
    }
    for other in [0, 2] {
        let differs = |_: &[u8], _: &[u8]| {
            differences.fetch_add(1, Ordering::Relaxed);
            Ok(())
        };
        tasks.push(Task::Compare { tensors: [tensors[0].clone(), tensors[other].clone()], differs: Box::new(differs) });
    }
    let limits = Limits {
        input: 128 << 10,
        output: 128 << 10,
        preferred: 128 << 10,
        remote_gap: 0,
        device: Device::Cuda(gpu.ordinal),
    };
    runtime::run_tiles(&tasks.iter().collect::<Vec<_>>(), 1.into(), limits, &Progress::default(), || gpu.lane(limits))?;
    drop(tasks);
    if differences.into_inner() != 1 || tensors.iter().map(runtime::read).collect::<Result<Vec<_>>>()? != results {
        return Err(err!(Device, "cuda:{} failed its self-test: its results differ from the CPU's", gpu.ordinal)
            .help("use --device cpu, and report this with the GPU's model and driver"));
    }
    Ok(())
}
