//! The shapes of a circuit's wires. Millions of wires have a few dozen among them, so each is kept once.

use std::hash::{Hash, Hasher};
use std::ops::Index;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::Wire;

#[derive(Debug, Clone, Default)]
pub struct Shapes {
    distinct: IndexSet<Vec<u64>, RandomState>,
    of_wires: Vec<u32>,
}

impl Shapes {
    pub fn push(&mut self, shape: &[u64]) -> Wire {
        let position = self.distinct.get_index_of(shape).unwrap_or_else(|| self.distinct.insert_full(shape.into()).0);
        self.of_wires.push(position as u32);
        self.of_wires.len() - 1
    }

    pub fn len(&self) -> usize {
        self.of_wires.len()
    }

    pub fn truncate(&mut self, wires: usize) {
        self.of_wires.truncate(wires);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Vec<u64>> {
        self.of_wires.iter().map(|position| &self.distinct[*position as usize])
    }

    pub fn distinct(&self) -> impl Iterator<Item = &Vec<u64>> {
        self.distinct.iter()
    }
}

impl Index<Wire> for Shapes {
    type Output = Vec<u64>;

    fn index(&self, wire: Wire) -> &Vec<u64> {
        &self.distinct[self.of_wires[wire] as usize]
    }
}

impl PartialEq for Shapes {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Hash for Shapes {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.iter().for_each(|shape| shape.hash(hasher));
    }
}
