//! What a checkpoint's headers say, which is all that the compiler sees of it.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::{Grid, Rank, Slot};

/// The names and shapes of a set of tensors, on each rank that has them.
#[derive(Debug, Clone, Default)]
pub struct Listing {
    pub mesh: Grid,
    pub tensors: IndexMap<String, BTreeMap<Rank, Vec<u64>>>,
}

impl Listing {
    pub fn new<'a>(mesh: Grid, tensors: impl IntoIterator<Item = (&'a Slot, &'a [u64])>) -> Self {
        let mut listing = Self { mesh, tensors: IndexMap::new() };
        for (slot, shape) in tensors {
            listing.tensors.entry(slot.name.clone()).or_default().insert(slot.rank, shape.to_vec());
        }
        listing
    }

    pub fn elements(&self) -> u128 {
        let shapes = self.tensors.values().flat_map(BTreeMap::values);
        shapes.map(|shape| u128::from(shape.iter().product::<u64>())).sum()
    }

    pub fn shape(&self, slot: &Slot) -> Option<&[u64]> {
        self.tensors.get(&slot.name)?.get(&slot.rank).map(Vec::as_slice)
    }
}
