//! What a distributed checkpoint holds besides its weights and its optimizer, for another to take over.

use std::collections::HashSet;

use super::{Dcp, Entry};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::pickle::Py;
use crate::runtime::Source;
use crate::store::optimizer::moment_name;
use crate::store::unused::is_clutter;
use crate::tensor::Tensor;

impl Dcp<'_> {
    /// All objects, and `with_tensors` those tensors that are a trainer's usual state, such as a random generator's.
    pub fn further_entries(&self, weights: &HashSet<&str>, with_tensors: bool) -> Result<Vec<Entry>> {
        let stateful: HashSet<&str> = self
            .keys()
            .filter(|key| moment_name(key).is_some())
            .filter_map(|key| Some(key.rsplit_once('.')?.0))
            .collect();
        let is_optimizers = |key: &str| {
            key.split('.').any(|word| word == "param_groups")
                || key.rsplit_once('.').is_some_and(|(weight, _)| stateful.contains(weight))
        };
        let mut entries = Vec::new();
        for (key, range) in self.metadata.objects.iter().filter(|(key, _)| !is_optimizers(key)) {
            let source = Source::Stored(self.metadata.files[range.file as usize].clone(), range.offset);
            let bytes = Tensor::dense(source, DType::U8, &[range.length]);
            entries.push(Entry::saved(self.path_of(key), bytes));
        }
        if with_tensors {
            let is_state = |key: &&str| !weights.contains(key) && !is_optimizers(key) && key.split('.').any(is_clutter);
            let tensors =
                self.load(&self.keys().filter(is_state).map(|key| (key, key.to_owned())).collect::<Vec<_>>())?;
            Error::all(tensors.faults.iter().map(|(slot, fault)| fault.clone().about(&slot.name)))?;
            for (slot, tensor) in tensors.tensors {
                entries.push(Entry::new(self.path_of(&slot.name), Py::Tensor(tensor)));
            }
        }
        Ok(entries)
    }

    fn path_of(&self, key: &str) -> Vec<Py> {
        let Some(words) = self.metadata.paths.get(key) else { return vec![key.into()] };
        let spelled = |(word, is_position): &(String, bool)| match word.parse() {
            Ok(position) if *is_position => Py::Int(position),
            _ => word.as_str().into(),
        };
        words.iter().map(spelled).collect()
    }
}
