//! A tensor as a recipe: pieces of stored data, each with the arithmetic still to be done on it.

use std::fmt;
use std::sync::Arc;

use crate::dtype::DType;
use crate::error::Result;
use crate::view::View;

/// One operation on every element. Each result is rounded to the tensor's dtype, as torch does.
#[derive(Debug, Clone, Copy, PartialEq)]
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
    /// Who asked for the last step. Steps that have a cause are not allowed to overflow.
    pub cause: Option<Cause>,
}

#[derive(Debug, Clone)]
pub struct Cause {
    /// The tensor's name, for messages.
    pub name: Arc<str>,
    /// The rule of a circuit, or nothing for an option.
    pub rule: Option<usize>,
}

impl<D> Term<D> {
    /// The same steps on other data.
    pub fn on<E>(&self, data: E) -> Term<E> {
        Term { data, dtype: self.dtype, steps: self.steps.clone(), cause: self.cause.clone() }
    }

    /// The dtype after the first `count` steps.
    fn dtype_after(&self, count: usize) -> DType {
        self.steps[..count].iter().fold(self.dtype, |dtype, step| step.result(dtype))
    }

    /// The dtype that taking the last step back would leave, if that is as good as doing `step`.
    ///
    /// It is if that step only widened. It is also if another rule did it: a tensor passes one rule in each map, so
    /// a second map is restoring what the first one read, and resharding must not round.
    fn dtype_if_undone(&self, step: Step, cause: Option<&Cause>) -> Option<DType> {
        let (last, earlier) = self.steps.split_last()?;
        let (before, after) = (self.dtype_after(earlier.len()), self.dtype_after(self.steps.len()));
        let only_widened = matches!(last, Step::Cast { .. }) && after.holds_all_of(before);
        if only_widened && matches!(step, Step::Cast { to: Some(to), .. } if to == before) {
            return Some(before);
        }
        let rule = cause.and_then(|cause| cause.rule);
        let is_another_rule = rule.is_some() && self.cause.as_ref().and_then(|cause| cause.rule) != rule;
        (is_another_rule && *last == step.inverse()).then_some(before)
    }

    pub fn can_overflow(&self) -> bool {
        let overflows = |(index, step): (usize, &Step)| match step {
            Step::Cast { .. } => self.dtype_after(index + 1).can_overflow_from(self.dtype_after(index)),
            _ => true,
        };
        self.steps.iter().enumerate().any(overflows)
    }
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
        let term = Term { data, dtype, steps: vec![], cause: None };
        Self { dtype, view: View::strided(Arc::new(term), offset, shape, strides) }
    }

    pub fn dense(data: D, dtype: DType, shape: &[u64]) -> Self {
        Self::strided(data, dtype, 0, shape, &crate::view::dense_strides(shape))
    }

    /// Another tensor in the source of this one, which must not be empty.
    pub fn dense_at(&self, offset: u64, shape: &[u64]) -> Self {
        let source = self.view.pieces[0].source.clone();
        self.with_view(View::strided(source, offset, shape, &crate::view::dense_strides(shape)))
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

    /// With its last two axes swapped.
    pub fn transposed(self) -> Self {
        let mut order: Vec<usize> = (0..self.shape().len()).collect();
        order[self.shape().len() - 2..].reverse();
        Self { dtype: self.dtype, view: self.view.permute(&order) }
    }

    /// The matrix of that index, counting through all axes but the last two.
    pub fn matrix(&self, index: u64) -> Result<Self> {
        let (leading, size) = self.shape().split_at(self.shape().len() - 2);
        let start = [crate::view::unravel(index, leading), vec![0, 0]].concat();
        self.with_view(self.view.window(&start, &[&vec![1; leading.len()], size].concat())).reshape(size)
    }

    /// At least one tensor, all of one dtype, laid end to end as `shape`. They differ at most in their first axis.
    pub fn stack(parts: Vec<Self>, shape: &[u64]) -> Result<Self> {
        let dtype = parts[0].dtype;
        Self { dtype, view: View::concat(parts.into_iter().map(|part| part.view).collect(), 0) }.reshape(shape)
    }

    pub fn then(self, step: Step) -> Self {
        self.then_for(step, None)
    }

    /// Applies `step`, or takes back the last one where [that is as good](Term::dtype_if_undone).
    pub fn then_for(self, step: Step, cause: Option<Cause>) -> Self {
        let undone = |term: &Term<D>| term.dtype_if_undone(step, cause.as_ref());
        let mut dtype = step.result(self.dtype);
        // A cast that names no dtype goes back to the one that the tensor had, if all its pieces had the same.
        if let Step::Cast { to: None, .. } = step
            && let Some(before) = self.view.pieces.first().and_then(|piece| undone(&piece.source))
            && self.view.pieces.iter().all(|piece| undone(&piece.source) == Some(before))
        {
            dtype = before;
        }
        let view = self.view.map_sources(|term| {
            let (mut steps, mut cause) = (term.steps.clone(), cause.clone().or(term.cause.clone()));
            if undone(&term) == Some(dtype) {
                steps.pop();
                cause = cause.map(|cause| Cause { rule: None, ..cause });
            } else {
                steps.push(step);
            }
            Arc::new(Term { data: term.data.clone(), dtype: term.dtype, steps, cause })
        });
        Self { dtype, view }
    }

    /// Casts floating-point tensors of 16 bits or more, and leaves others as they are.
    pub fn cast(self, to: DType) -> Self {
        self.cast_for(to, None)
    }

    /// The same for the weight `name`, which must not overflow.
    pub fn cast_weight(self, to: DType, name: &str) -> Self {
        self.cast_for(to, Some(Cause { name: name.into(), rule: None }))
    }

    fn cast_for(self, to: DType, cause: Option<Cause>) -> Self {
        if self.dtype == to || !self.dtype.is_castable() {
            return self;
        }
        self.then_for(Step::Cast { from: None, to: Some(to) }, cause)
    }
}
