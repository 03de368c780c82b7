//! Judges tensors by a few of their values, where reading all would cost too much.

use super::{Source, read_numbers};
use crate::error::Result;
use crate::tensor::Tensor;

type Stored = Tensor<Source>;

/// The least [`similarity`] of two tensors that are versions of each other.
pub const RELATED: f64 = 0.7;

/// Both in the narrower of their dtypes, in which a cast leaves them equal. Nothing if they have none in common.
pub fn in_one_dtype(a: &Stored, b: &Stored) -> Option<[Stored; 2]> {
    let dtype = if a.dtype.size() < b.dtype.size() { a.dtype } else { b.dtype };
    (a.dtype == b.dtype || a.dtype.is_castable() && b.dtype.is_castable())
        .then(|| [a, b].map(|tensor| tensor.clone().cast(dtype)))
}

/// The values in a few lines along the last axis, spread over the tensor. They are cheap to read.
pub fn sample(tensor: &Stored) -> Result<Vec<f64>> {
    const LINES: u64 = 24;
    let Some((&width, outer)) = tensor.shape().split_last() else { return read_numbers(tensor) };
    let lines: u64 = outer.iter().product();
    if tensor.view.elements() <= 1 << 14 {
        return read_numbers(tensor);
    }
    let mut values = Vec::new();
    for index in 0..LINES.min(lines) {
        // An odd offset keeps the lines from all being first in their heads.
        let line = (lines / LINES * index + 7 * index + 1) % lines;
        let start = [crate::view::unravel(line, outer), vec![0]].concat();
        let shape = [vec![1; outer.len()], vec![width.min(1 << 16)]].concat();
        values.extend(read_numbers(&tensor.with_view(tensor.view.window(&start, &shape)))?);
    }
    Ok(values)
}

/// 1 for equal values, near 0 for unrelated ones. It is their correlation, less any difference in mean or scale.
pub fn similarity(pairs: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let (mut n, mut sums, mut squares, mut error) = (0.0, (0.0, 0.0), 0.0, 0.0);
    for (a, b) in pairs.into_iter().filter(|(a, b)| a.is_finite() && b.is_finite()) {
        (n, sums, squares, error) =
            (n + 1.0, (sums.0 + a, sums.1 + b), squares + a * a + b * b, error + (a - b) * (a - b));
    }
    let spread: f64 = squares - (sums.0 * sums.0 + sums.1 * sums.1) / n;
    if error == 0.0 && n > 0.0 {
        1.0
    } else if spread > 0.0 {
        (1.0 - error / spread).max(-1.0)
    } else {
        0.0
    }
}

/// The similarity of two tensors' samples.
pub fn sampled_similarity(a: &Stored, b: &Stored) -> Result<f64> {
    let Some([a, b]) = in_one_dtype(a, b).filter(|_| a.shape() == b.shape()) else { return Ok(0.0) };
    Ok(similarity(sample(&a)?.into_iter().zip(sample(&b)?)))
}

/// Up to `most` elements from the middle of the middle line.
pub fn middle(tensor: &Stored, most: u64) -> Stored {
    let Some((&width, outer)) = tensor.shape().split_last().filter(|_| tensor.bytes() > 0) else {
        return tensor.clone();
    };
    let mut start: Vec<u64> = outer.iter().map(|size| size / 2).collect();
    let mut shape = vec![1; outer.len()];
    start.push(width.saturating_sub(most) / 2);
    shape.push(width.min(most));
    tensor.with_view(tensor.view.window(&start, &shape))
}
