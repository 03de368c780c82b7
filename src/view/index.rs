//! Finds the pieces of a view that may reach into a box, without looking at them all.

use super::{Piece, View};

/// The pieces in order of where they start on one axis.
pub struct PieceIndex {
    axis: usize,
    /// Each piece's start, its position in the view, and the furthest end of it and those before it.
    entries: Vec<(u64, usize, u64)>,
}

impl PieceIndex {
    /// Nothing, if the view has too few pieces to gain by it.
    pub fn new<S: Clone>(view: &View<S>) -> Option<Self> {
        if view.pieces.len() < 32 {
            return None;
        }
        // On the best axis, the fewest pieces lie side by side.
        let crowding = |axis: &usize| {
            let spans = view.pieces.iter().map(|piece| u128::from(piece.end(*axis) - piece.start[*axis]));
            spans.sum::<u128>() / u128::from(view.shape[*axis])
        };
        let axis = (0..view.shape.len()).min_by_key(crowding)?;
        let pieces = view.pieces.iter().enumerate();
        let mut entries: Vec<_> = pieces.map(|(at, piece)| (piece.start[axis], at, piece.end(axis))).collect();
        entries.sort_unstable();
        for at in 1..entries.len() {
            entries[at].2 = entries[at].2.max(entries[at - 1].2);
        }
        Some(Self { axis, entries })
    }

    /// Of the view that it was made for.
    pub fn near<'v, S>(&self, view: &'v View<S>, start: &[u64], shape: &[u64]) -> impl Iterator<Item = &'v Piece<S>> {
        let (low, high) = (start[self.axis], start[self.axis] + shape[self.axis]);
        let first = self.entries.partition_point(|(.., furthest)| *furthest <= low);
        self.entries[first..].iter().take_while(move |(start, ..)| *start < high).map(|(_, at, _)| &view.pieces[*at])
    }
}
