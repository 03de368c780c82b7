//! Comparing views element by element, in time proportional to their pieces.
//!
//! A view's fingerprint is the sum, over its elements, of `P^position * Q^offset * weight(source)`
//! modulo a 61-bit prime. Over a piece that is a product of geometric series, so it is cheap, and it
//! does not depend on how the view was cut into pieces.

use super::{View, dense_strides};

const PRIME: u64 = (1 << 61) - 1;
const POSITION_BASE: u64 = 0x0b7e_1516_28ae_d2a7;
const OFFSET_BASE: u64 = 0x043f_6a88_85a3_08d3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// Equal for views of one shape that take each element from the same offset of the same source.
    pub fn of<S>(view: &View<S>, identity: impl Fn(&S) -> u64) -> Self {
        Self(sum(view, OFFSET_BASE, |source| identity(source) % (PRIME - 1) + 1))
    }
}

impl<S: Clone> View<S> {
    /// Whether the pieces, which must lie inside the shape, leave no gap and do not overlap.
    pub fn covers_each_element_once(&self) -> bool {
        sum(self, 1, |_| 1) == series(POSITION_BASE, self.elements())
    }
}

fn sum<S>(view: &View<S>, offset_base: u64, weight: impl Fn(&S) -> u64) -> u64 {
    let strides = dense_strides(&view.shape);
    let term = |position: u64, offset: u64| multiply(power(POSITION_BASE, position), power(offset_base, offset));
    view.pieces.iter().fold(0, |total, piece| {
        let position = piece.start.iter().zip(&strides).map(|(at, stride)| at * stride).sum();
        let first = multiply(weight(&piece.source), term(position, piece.offset));
        let loops = piece.loops.iter().map(|l| series(term(l.step * strides[l.axis], l.stride), l.extent));
        (total + loops.fold(first, multiply)) % PRIME
    })
}

fn multiply(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    let folded = (product as u64 & PRIME) + (product >> 61) as u64;
    if folded >= PRIME { folded - PRIME } else { folded }
}

fn power(mut base: u64, mut exponent: u64) -> u64 {
    let mut result = 1;
    while exponent > 0 && base != 1 {
        if exponent & 1 == 1 {
            result = multiply(result, base);
        }
        (base, exponent) = (multiply(base, base), exponent >> 1);
    }
    result
}

/// `1 + ratio + ... + ratio^(terms - 1)`.
fn series(ratio: u64, terms: u64) -> u64 {
    match terms {
        0 => 0,
        _ if terms % 2 == 1 => (1 + multiply(ratio, series(ratio, terms - 1))) % PRIME,
        _ => multiply((1 + ratio) % PRIME, series(multiply(ratio, ratio), terms / 2)),
    }
}
