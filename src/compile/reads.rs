//! What some work looked up in a scope. Under other choices or degrees that agree on all of it, the work need not be repeated.

use foldhash::HashMap;
use serde_json::Value;

use super::scope::Namespace;
use crate::mesh::Grid;
use crate::syntax::ast::Statement;

/// The line that defines a name, and its value if it is a choice.
pub type Meaning = (Option<*const Statement>, Option<Value>);

#[derive(Clone, Default)]
pub struct Reads {
    names: HashMap<Namespace, HashMap<String, Meaning>>,
    pub degrees: Option<Grid>,
}

impl Reads {
    pub fn note(&mut self, namespace: Namespace, name: &str, meaning: impl FnOnce() -> Meaning) {
        let names = self.names.entry(namespace).or_default();
        if !names.contains_key(name) {
            names.insert(name.into(), meaning());
        }
    }

    /// Whether every name still means what it did, and the degrees are the same or were never looked at.
    pub fn hold(&self, degrees: Grid, meaning: impl Fn(Namespace, &str) -> Meaning) -> bool {
        let mut all = self.names.iter().flat_map(|(namespace, names)| names.iter().map(move |one| (*namespace, one)));
        self.degrees.is_none_or(|read| read == degrees)
            && all.all(|(namespace, (name, read))| meaning(namespace, name) == *read)
    }
}
