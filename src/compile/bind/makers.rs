//! Remembers which rule made each derived tensor, without a copy of its name for every rank.

use foldhash::HashMap;

use crate::mesh::{Listing, Rank};

#[derive(Default)]
pub struct Makers<'b> {
    /// A name that it has goes by its position there.
    observed: Option<&'b Listing>,
    other_names: HashMap<String, u32>,
    rules: HashMap<(u32, Rank), u32>,
}

impl<'b> Makers<'b> {
    pub fn new(observed: Option<&'b Listing>) -> Self {
        Self { observed, ..Self::default() }
    }

    fn number(&self, name: &str) -> Option<u32> {
        let position = self.observed.and_then(|observed| observed.tensors.get_index_of(name));
        position.map(|position| position as u32).or_else(|| self.other_names.get(name).copied())
    }

    pub fn get(&self, name: &str, rank: Rank) -> Option<usize> {
        self.rules.get(&(self.number(name)?, rank)).map(|rule| *rule as usize)
    }

    /// Returns the rule that had made it before.
    pub fn insert(&mut self, name: &str, rank: Rank, rule: usize) -> Option<usize> {
        let number = self.number(name).unwrap_or_else(|| {
            let number = u32::MAX - self.other_names.len() as u32;
            self.other_names.insert(name.into(), number);
            number
        });
        self.rules.insert((number, rank), rule as u32).map(|rule| rule as usize)
    }
}
