//! A tensor as a recipe: pieces of stored data, each with the arithmetic still to be done on it.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::error::Result;
use crate::view::View;

/// One operation on every element. Each result is rounded to the tensor's dtype, as torch does.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Without `to` it keeps the dtype: it is the inverse of a cast that did not say where from.
    Cast {
        from: Option<DType>,
        to: Option<DType>,
    },
    Add(f64),
    Multiply(f64),
    Divide(f64),
}

impl Step {
    pub fn inverse(self) -> Self {
        match self {
            Self::Cast { from, to } => Self::Cast { from: to, to: from },
            Self::Add(value) => Self::Add(-value),
            Self::Multiply(factor) => Self::Divide(factor),
            Self::Divide(factor) => Self::Multiply(factor),
        }
    }

    pub fn result(self, dtype: DType) -> DType {
        if let Self::Cast { to: Some(to), .. } = self { to } else { dtype }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cast { to: Some(to), .. } => write!(f, "cast to {to}"),
            Self::Cast { to: None, .. } => write!(f, "keep the dtype"),
            Self::Add(value) => write!(f, "add {value}"),
            Self::Multiply(factor) => write!(f, "multiply by {factor}"),
            Self::Divide(factor) => write!(f, "divide by {factor}"),
        }
    }
}

/// Elements of type `dtype` in `data`, to be put through `steps`.
#[derive(Debug)]
pub struct Term<D> {
    pub data: D,
    pub dtype: DType,
    pub steps: Vec<Step>,
}

/// A place where elements are, which can also stand for computed ones.
pub trait Data: Clone {
    fn constant(bytes: Vec<u8>) -> Self;
}

#[derive(Debug, Clone)]
pub struct Tensor<D> {
    pub dtype: DType,
    /// Offsets and strides count elements of each term's own dtype.
    pub view: View<Arc<Term<D>>>,
}

impl<D: Data> Tensor<D> {
    pub fn strided(data: D, dtype: DType, offset: u64, shape: &[u64], strides: &[u64]) -> Self {
        Self { dtype, view: View::strided(Arc::new(Term { data, dtype, steps: vec![] }), offset, shape, strides) }
    }

    pub fn dense(data: D, dtype: DType, shape: &[u64]) -> Self {
        Self::strided(data, dtype, 0, shape, &crate::view::dense_strides(shape))
    }

    pub fn zeros(dtype: DType, shape: &[u64]) -> Self {
        Self::strided(D::constant(vec![0; dtype.size() as usize]), dtype, 0, shape, &vec![0; shape.len()])
    }

    /// `values`, rounded to float32 and then to `dtype`, as a module's buffer is.
    pub fn computed(values: &[f64], dtype: DType, shape: &[u64]) -> Self {
        let bytes = values.iter().flat_map(|&value| (value as f32).to_le_bytes()).collect();
        Self::dense(D::constant(bytes), DType::F32, shape).cast(dtype)
    }

    pub fn shape(&self) -> &[u64] {
        &self.view.shape
    }

    pub fn bytes(&self) -> u64 {
        self.view.elements() * self.dtype.size()
    }

    pub fn with_view(&self, view: View<Arc<Term<D>>>) -> Self {
        Self { dtype: self.dtype, view }
    }

    pub fn reshape(self, shape: &[u64]) -> Result<Self> {
        Ok(Self { dtype: self.dtype, view: self.view.reshape(shape)? })
    }

    /// Applies `step`, or undoes the last one if it is its inverse, so that a round trip never rounds.
    pub fn then(self, step: Step) -> Self {
        let mut dtype = step.result(self.dtype);
        let view = self.view.map_sources(|term| {
            let mut steps = term.steps.clone();
            if steps.pop_if(|last| *last == step.inverse()).is_none() {
                steps.push(step);
            }
            dtype = steps.iter().fold(term.dtype, |dtype, step| step.result(dtype));
            Arc::new(Term { data: term.data.clone(), dtype: term.dtype, steps })
        });
        Self { dtype, view }
    }

    /// Casts floating-point tensors of 16 bits or more, and leaves others as they are.
    pub fn cast(self, to: DType) -> Self {
        if self.dtype == to || !self.dtype.is_castable() {
            self
        } else {
            self.then(Step::Cast { from: None, to: Some(to) })
        }
    }
}
