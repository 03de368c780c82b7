//! How much of a circuit to build. A rank needs only its share, and a check needs only one of each kind.

use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::quality::FixedState;

use super::layout::Layout;
use crate::mesh::Rank;
use crate::plan::Circuit;

#[derive(Debug, Clone, Copy, Default)]
pub enum Focus<'a> {
    #[default]
    All,
    /// When writing, to find faults and not for the circuit. After the `first` uses of rules, one is only placed,
    /// unless its operations or shapes are new.
    Survey { first: usize },
    /// When writing: the outputs are those of one process, in all its virtual stages.
    Rank(Rank),
    /// When reading: every tensor is checked, and the outputs are those that a share needs.
    Needs(&'a Needs),
}

/// The inputs of one rank's circuit.
#[derive(Debug)]
pub struct Needs {
    names: HashSet<String>,
    /// Of the layout that they are from. A checkpoint of another model is read whole, to say how it differs.
    layout_digest: u64,
}

impl Needs {
    pub fn of(share: &Circuit, layout_digest: u64) -> Self {
        Self { names: share.inputs.tensors.iter().map(|(slot, _)| slot.name.clone()).collect(), layout_digest }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn are_of(&self, layout_digest: u64) -> bool {
        self.layout_digest == layout_digest
    }
}

/// Equal for layouts with the same tensors, in any order. Further names of a tensor do not count.
pub fn digest(layout: &Layout) -> u64 {
    let owners = layout.iter().filter(|(_, declared)| declared.tied_to.is_none());
    let hashes = owners.map(|(name, declared)| FixedState::default().hash_one((name, &declared.shape)));
    hashes.fold(0, u64::wrapping_add)
}
