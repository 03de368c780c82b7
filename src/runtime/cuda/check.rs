//! Checks tensors where they lie on a GPU, with moves that write nothing and only set a flag.
//!
//! Such a move compares its two sides if it has no steps. If it has, it looks for infinity among their results.

use crate::dtype::DType;
use crate::runtime::batch::{Move, Place, moves};
use crate::runtime::{Device, Source, Target, Task};
use crate::tensor::Tensor;
use crate::view::dense_strides;

/// Nothing, unless the task is a check and can be done so.
pub fn moves_of<'a>(task: &'a Task, device: Device) -> Option<Vec<Move<'a>>> {
    match task {
        Task::Compare { tensors: [a, b], .. } => comparison(a, b, device),
        Task::Write { tensor, target: Target::Nowhere } if tensor.dtype == DType::F16 => scan(tensor, device),
        Task::Write { .. } => None,
    }
}

fn from_its_address<'a>(source: &Source, movement: Move<'a>, device: Device) -> Option<Move<'a>> {
    let from = Place::Address(movement.from.address(source.address_on(device)?, 0));
    Some(Move { from, ..movement })
}

/// `b` has to be an ordinary strided tensor.
fn comparison<'a>(a: &'a Tensor<Source>, b: &Tensor<Source>, device: Device) -> Option<Vec<Move<'a>>> {
    let (term, offset, strides) = b.view.as_strided().filter(|(term, ..)| term.steps.is_empty())?;
    let bytes = |elements: u64| (elements * b.dtype.size()) as usize;
    let to = Place::Address(term.data.address_on(device)? + bytes(offset));
    let strides: Vec<usize> = strides.into_iter().map(bytes).collect();
    let mut placed = Vec::new();
    for (source, movement) in moves(a, &vec![0; strides.len()], a.shape(), to, &strides) {
        if !movement.steps.is_empty() {
            return None;
        }
        placed.push(from_its_address(source, movement, device)?);
    }
    Some(placed)
}

fn scan(tensor: &Tensor<Source>, device: Device) -> Option<Vec<Move<'_>>> {
    let strides: Vec<usize> = dense_strides(tensor.shape()).into_iter().map(|stride| stride as usize).collect();
    let mut placed = Vec::new();
    for (source, mut movement) in moves(tensor, &vec![0; strides.len()], tensor.shape(), Place::Address(0), &strides) {
        if !movement.changes_values() {
            continue;
        }
        // The order of the results does not matter, so they follow the source's, which is the quickest to read.
        let (size, result_size) = movement.sizes();
        for axis in &mut movement.axes {
            axis.to = axis.from / size * result_size;
        }
        movement.to = Place::Address(0);
        placed.push(from_its_address(source, movement.tidy(), device)?);
    }
    Some(placed)
}
