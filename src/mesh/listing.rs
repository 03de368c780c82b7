//! What a checkpoint's headers say, which is all that the compiler sees of it.

use std::cell::RefCell;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::{Grid, Rank, Slot};

/// A matrix's takes no allocation.
pub type Shape = SmallVec<[u64; 2]>;

/// The names and shapes of a set of tensors, on each rank that has them.
#[derive(Debug, Clone, Default)]
pub struct Listing {
    pub mesh: Grid,
    /// Each name's copies are in order of rank.
    pub tensors: IndexMap<String, SmallVec<[(Rank, Shape); 1]>, RandomState>,
    /// A map asks the same of it under each combination of choices.
    endings: RefCell<HashMap<String, bool>>,
}

impl Listing {
    pub fn new<'a>(mesh: Grid, tensors: impl IntoIterator<Item = (&'a Slot, &'a [u64])>) -> Self {
        let (mut listing, tensors) = (Self { mesh, ..Self::default() }, tensors.into_iter());
        if mesh == Grid::WHOLE {
            listing.tensors.reserve_exact(tensors.size_hint().0);
        }
        for (slot, shape) in tensors {
            listing.tensors.entry(slot.name.clone()).or_default().push((slot.rank, shape.into()));
        }
        for copies in listing.tensors.values_mut() {
            copies.sort_by_key(|(rank, _)| *rank);
            copies.dedup_by_key(|(rank, _)| *rank);
        }
        listing
    }

    pub fn has_name_ending_in(&self, end: &str) -> bool {
        let search = || self.tensors.keys().any(|name| name.ends_with(end));
        *self.endings.borrow_mut().entry(end.into()).or_insert_with(search)
    }

    pub fn elements(&self) -> u128 {
        self.tensors.values().flatten().map(|(_, shape)| u128::from(shape.iter().product::<u64>())).sum()
    }

    pub fn shape(&self, slot: &Slot) -> Option<&[u64]> {
        let copies = self.tensors.get(&slot.name)?;
        let position = copies.binary_search_by_key(&slot.rank, |(rank, _)| *rank).ok()?;
        Some(&copies[position].1)
    }
}
