//! Computes a node where its operands lie, straight into its targets, with no tile and no buffer in between.

use indexmap::IndexMap;

use super::call::Prepared;
use super::lane::GpuLane;
use crate::error::Result;
use crate::runtime::computation::{Computation, Matrix};
use crate::runtime::node::{Formula, Node, ROLES};
use crate::runtime::{Device, Progress, Source, Target, Task};
use crate::tensor::Tensor;
use crate::view::dense_strides;

/// The kernels count a node's elements in 32 bits, with some to spare.
const MOST_ELEMENTS: u64 = 1 << 31;
/// Each launch reports a little, so not all of a model's are made at once.
const NODES_AT_ONCE: usize = 256;

/// A task that wants all of a node's result as it is, and the address at which it wants that.
type Wanted<'a> = (&'a Task<'a>, usize, usize);

/// Does those tasks whose nodes can be computed so, and returns the others.
pub fn run<'a>(
    tasks: Vec<&'a Task<'a>>,
    device: Device,
    lane: &mut GpuLane,
    progress: &Progress,
) -> Result<Vec<&'a Task<'a>>> {
    let (mut nodes, mut rest) = (IndexMap::<*const Node, (&Node, Vec<Wanted>)>::new(), Vec::new());
    for task in tasks {
        match whole_result(task, device) {
            Some((node, result, address)) => {
                nodes.entry(node).or_insert((node, vec![])).1.push((task, result, address))
            }
            None => rest.push(task),
        }
    }
    let mut ready = Vec::new();
    for (node, wanted) in nodes.into_values() {
        match computation(node, &wanted, device) {
            Some(computation) => ready.push((computation, wanted.iter().map(|(task, ..)| task.bytes()).sum::<u64>())),
            None => rest.extend(wanted.into_iter().map(|(task, ..)| task)),
        }
    }
    for some in ready.chunks(NODES_AT_ONCE) {
        progress.check()?;
        let calls: Vec<Prepared> = some.iter().filter_map(|(computation, _)| Prepared::new(computation, 0)).collect();
        // SAFETY: the operands are in the regions of the tasks' sources, and the results in their checked targets.
        for ((computation, bytes), outcome) in some.iter().zip(unsafe { lane.compute_all(&calls)? }) {
            computation.node.take_in(outcome, computation.shape().iter().product())?;
            progress.advance(*bytes);
        }
    }
    Ok(rest)
}

fn is_row_major(shape: &[u64], strides: impl Iterator<Item = u64>) -> bool {
    shape.iter().zip(strides).zip(dense_strides(shape)).all(|((size, stride), dense)| *size == 1 || stride == dense)
}

/// Its source and its first element, if it is a run of that source as it is.
fn as_run(tensor: &Tensor<Source>) -> Option<(&Source, u64)> {
    let (term, offset, strides) = tensor.view.as_strided()?;
    (term.steps.is_empty() && is_row_major(tensor.shape(), strides.into_iter())).then_some((&term.data, offset))
}

fn whole_result<'a>(task: &'a Task, device: Device) -> Option<(&'a Node, usize, usize)> {
    let Task::Write { tensor, target: Target::Memory { address, strides, device: there, .. } } = task else {
        return None;
    };
    let (Source::Computed(node, result), 0) = as_run(tensor)? else { return None };
    let is_whole = tensor.view.elements() == node.result_shape(*result).iter().product::<u64>();
    let strides = strides.iter().map(|bytes| *bytes as u64 / tensor.dtype.size());
    (*there == device && is_whole && is_row_major(tensor.shape(), strides)).then_some((node, *result, *address))
}

/// Nothing, unless each result is wanted once and each operand lies on the device in row-major order.
fn computation<'a>(node: &'a Node, wanted: &[Wanted], device: Device) -> Option<Computation<'a>> {
    let is_small = node.shape[0] * node.shape[1] < MOST_ELEMENTS;
    if node.formula == Formula::Copy || !is_small || wanted.len() != node.results.len() {
        return None;
    }
    let matrix =
        |at: usize, shape: &[u64], dtype| Matrix { at, rows: shape[0] as usize, columns: shape[1] as usize, dtype };
    let mut results = Vec::new();
    for (index, (dtype, _)) in node.results.iter().enumerate() {
        let (.., address) = wanted.iter().find(|(_, result, _)| *result == index)?;
        results.push(matrix(*address, &node.result_shape(index), *dtype));
    }
    let mut operands = [None; ROLES];
    for operand in &node.operands {
        let (source, first) = as_run(&operand.tensor)?;
        let (dtype, shape) = (operand.tensor.dtype, operand.tensor.shape());
        let address = source.address_on(device)? + (first * dtype.size()) as usize;
        operands[operand.role as usize] = Some(matrix(address, shape, dtype));
    }
    // In a lane's buffer every matrix is aligned, and the kernels count on that.
    let is_aligned = operands.iter().flatten().chain(&results).all(|matrix| matrix.at.is_multiple_of(16));
    is_aligned.then(|| Computation { node, window: node.shape.map(|size| 0..size), operands, results, moves: vec![] })
}
