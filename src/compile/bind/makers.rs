//! Remembers which rule made each derived tensor, without a copy of its name for every rank.

use foldhash::HashMap;

use crate::mesh::{Listing, Rank};

#[derive(Default)]
pub struct Makers<'b> {
    /// A name that it has goes by its position there.
    observed: Option<&'b Listing>,
    other_names: HashMap<String, u32>,
    /// For each observed name, on the first rank. That is all of a checkpoint that is not split.
    on_first_rank: Vec<Option<u32>>,
    elsewhere: HashMap<(u32, Rank), u32>,
}

impl<'b> Makers<'b> {
    pub fn new(observed: Option<&'b Listing>) -> Self {
        let on_first_rank = vec![None; observed.map_or(0, |observed| observed.tensors.len())];
        Self { observed, on_first_rank, ..Self::default() }
    }

    fn number(&self, name: &str) -> Option<u32> {
        let position = self.observed.and_then(|observed| observed.tensors.get_index_of(name));
        position.map(|position| position as u32).or_else(|| self.other_names.get(name).copied())
    }

    pub fn get(&self, name: &str, rank: Rank) -> Option<usize> {
        let number = self.number(name)?;
        let rule = match self.on_first_rank.get(number as usize) {
            Some(rule) if rank == Rank::default() => *rule,
            _ => self.elsewhere.get(&(number, rank)).copied(),
        };
        rule.map(|rule| rule as usize)
    }

    /// Returns the rule that had made it before.
    pub fn insert(&mut self, name: &str, rank: Rank, rule: usize) -> Option<usize> {
        let number = self.number(name).unwrap_or_else(|| {
            let number = (self.on_first_rank.len() + self.other_names.len()) as u32;
            self.other_names.insert(name.into(), number);
            number
        });
        let earlier = match self.on_first_rank.get_mut(number as usize) {
            Some(place) if rank == Rank::default() => place.replace(rule as u32),
            _ => self.elsewhere.insert((number, rank), rule as u32),
        };
        earlier.map(|rule| rule as usize)
    }
}
