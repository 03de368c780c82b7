//! The values that a template's captures have in one name.

use compact_str::CompactString;
use serde_json::Value;
use smallvec::SmallVec;

use super::scope::{Locals, Scope};

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Captured {
    Index(u64),
    Text(Box<str>),
}

/// In order of name. A model has one for each tensor, so the usual one or two take no allocation.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Captures(SmallVec<[(CompactString, Captured); 2]>);

impl Captures {
    pub fn new() -> Self {
        Self::default()
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|(own, _)| own == name)
    }

    pub fn get(&self, name: &str) -> Option<&Captured> {
        self.position(name).map(|at| &self.0[at].1)
    }

    /// Its value, if it is there and is an index.
    pub fn index(&self, name: &str) -> Option<u64> {
        if let Some(Captured::Index(value)) = self.get(name) { Some(*value) } else { None }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    pub fn insert(&mut self, name: &str, value: Captured) {
        if let Some(at) = self.position(name) {
            self.0[at].1 = value;
        } else {
            let at = self.0.partition_point(|(own, _)| own.as_str() < name);
            self.0.insert(at, (name.into(), value));
        }
    }

    pub fn remove(&mut self, name: &str) -> Option<Captured> {
        self.position(name).map(|at| self.0.remove(at).1)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Captured)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// Whether it has all of `others`, with the same values.
    pub fn include(&self, others: &Self) -> bool {
        others.iter().all(|(name, value)| self.get(name) == Some(value))
    }

    /// With the result of `work` come the captures that it evaluated. It holds wherever those have the same values.
    pub fn track<T>(&self, scope: &Scope, work: impl FnOnce() -> T) -> (T, Self) {
        let counts: SmallVec<[usize; 2]> = self.iter().map(|(name, _)| scope.count_of_reads(name)).collect();
        let result = work();
        let read = self.0.iter().zip(counts).filter(|((name, _), count)| scope.count_of_reads(name) > *count);
        (result, Self(read.map(|(capture, _)| capture.clone()).collect()))
    }

    /// `words`, followed by these as values.
    pub fn locals(&self, words: &Locals) -> Vec<(String, Value)> {
        let values = self.iter().map(|(name, captured)| match captured {
            Captured::Index(index) => (name.to_owned(), Value::from(*index)),
            Captured::Text(text) => (name.to_owned(), Value::from(&**text)),
        });
        words.iter().cloned().chain(values).collect()
    }
}
