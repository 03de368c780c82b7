//! A circuit's outputs in terms of its inputs alone, to compare plans and to trace elements.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Casting, Circuit, Role};
use crate::dtype::DType;
use crate::error::Result;
use crate::mesh::Slot;
use crate::tensor::{Data, Tensor};
use crate::view::Fingerprint;

#[derive(Debug, Clone, PartialEq)]
pub enum Symbol {
    /// An index into the circuit's inputs.
    Input(usize),
    Computed(Vec<u8>),
}

impl Data for Symbol {
    fn constant(bytes: Vec<u8>) -> Self {
        Self::Computed(bytes)
    }
}

/// Each output, and what it is made of.
pub type Symbolic<'a> = Vec<(&'a Slot, Tensor<Symbol>)>;

impl Circuit {
    pub fn symbolic(&self) -> Result<Symbolic<'_>> {
        let inputs = self.inputs.tensors.iter().enumerate();
        let inputs =
            inputs.map(|(index, (_, wire))| Some(Tensor::dense(Symbol::Input(index), DType::F32, &self.shapes[*wire])));
        let casting = Casting { dtype: Some(DType::F32), ..Casting::default() };
        let outputs = self.lower(inputs.collect(), Role::Weights, &casting)?.outputs;
        Ok(self.outputs.tensors.iter().zip(outputs).filter_map(|((slot, _), tensor)| Some((slot, tensor?))).collect())
    }

    /// Two circuits give the same bytes for an output if these are equal.
    pub fn fingerprints(&self) -> Result<HashMap<Slot, (Vec<u64>, Fingerprint)>> {
        let print = |tensor: &Tensor<Symbol>| {
            Fingerprint::of(&tensor.view, |term| {
                let mut hasher = DefaultHasher::new();
                match &term.data {
                    Symbol::Input(index) => self.inputs.tensors[*index].0.hash(&mut hasher),
                    Symbol::Computed(bytes) => bytes.hash(&mut hasher),
                }
                term.steps.iter().for_each(|step| step.to_string().hash(&mut hasher));
                hasher.finish()
            })
        };
        Ok(self
            .symbolic()?
            .iter()
            .map(|(slot, tensor)| ((*slot).clone(), (tensor.shape().to_vec(), print(tensor))))
            .collect())
    }
}
