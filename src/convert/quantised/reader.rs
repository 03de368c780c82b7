//! Collects the stored tensors of one quantised weight, and checks their shapes against each other.

use std::sync::Arc;

use indexmap::IndexMap;

use super::weight::{Form, Member, Naming, Record, Weight, is_scale_dtype};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::Stored;
use crate::mesh::Slot;
use crate::runtime::node::{Cell, Node, WHOLE};
use crate::tensor::Tensor;

/// The scales of a module's inputs and outputs, which only a quantised model has a use for.
pub const ACTIVATION_SCALES: [&str; 12] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "k_zero_point",
    "v_zero_point",
    "prob_scale",
];

const DAMAGED: &str = "the files are incomplete or from another model than the config; download them again";

pub struct Reader<'a> {
    tensors: &'a IndexMap<Slot, Stored>,
    slot: &'a Slot,
    pub name: Arc<str>,
    /// That of the dense tensor.
    pub dtype: DType,
    pub leading: Vec<u64>,
    /// Of each matrix.
    pub size: [u64; 2],
    members: Vec<Member>,
    pub records: Vec<(Naming, Record)>,
    stored: Vec<(Naming, Stored)>,
}

impl<'a> Reader<'a> {
    pub fn new(tensors: &'a IndexMap<Slot, Stored>, slot: &'a Slot, dtype: DType) -> Self {
        let (name, members, records, stored) = (slot.name.as_str().into(), vec![], vec![], vec![]);
        Self { tensors, slot, name, dtype, leading: vec![], size: [0, 0], members, records, stored }
    }

    pub fn find(&self, naming: Naming) -> Option<&'a Stored> {
        self.tensors.get(&Slot::new(naming.of(&self.name), self.slot.rank))
    }

    /// A tensor that the weight cannot do without.
    pub fn take(&mut self, naming: Naming) -> Result<&'a Stored> {
        let Some(tensor) = self.find(naming) else {
            let missing = naming.of(&self.name);
            let error = err!(Checkpoint: MissingTensor, "{} is quantised, and its {missing} is missing", self.name);
            return Err(error.fact("tensor", missing).help(DAMAGED));
        };
        if !self.stored.iter().any(|(taken, _)| *taken == naming) {
            self.stored.push((naming, tensor.clone()));
        }
        Ok(tensor)
    }

    pub fn damaged(&self, naming: Naming, what: impl std::fmt::Display) -> Error {
        err!(Checkpoint: Damaged, "{} {what}", naming.of(&self.name)).help(DAMAGED)
    }

    /// The leading axes and the last two of a tensor.
    pub fn axes_of(&mut self, naming: Naming) -> Result<(Vec<u64>, [u64; 2])> {
        let shape = self.take(naming)?.shape();
        match shape.split_last_chunk() {
            Some((leading, last)) if !shape.contains(&0) => Ok((leading.to_vec(), *last)),
            _ => Err(self.damaged(naming, format!("has the shape {shape:?}, where a matrix belongs"))),
        }
    }

    pub fn count(&self) -> u64 {
        self.leading.iter().product()
    }

    /// How many of `cell` a matrix has on each axis.
    pub fn cells(&self, cell: Cell) -> [u64; 2] {
        [0, 1].map(|axis| self.size[axis].div_ceil(cell[axis]))
    }

    /// Codes or zero points, in elements of `dtype`.
    pub fn packed(&mut self, naming: Naming, form: Form, cell: Cell, dtype: DType) -> Result<Member> {
        self.member(naming, form, cell, self.cells(cell), Some(dtype))
    }

    pub fn scales(&mut self, naming: Naming, form: Form, cell: Cell) -> Result<Member> {
        let found = self.take(naming)?;
        // Scales for whole tensors or rows are shaped in several ways, none of which can be misread.
        let form = match (cell, found.shape().len().saturating_sub(self.leading.len())) {
            ([WHOLE, WHOLE], axes) => Form::Scalar(axes),
            ([1, WHOLE], 1) => Form::Flat(1),
            _ => form,
        };
        self.member(naming, form, cell, self.cells(cell), None)
    }

    /// Without `packed_as`, it holds scales.
    pub fn member(
        &mut self,
        naming: Naming,
        form: Form,
        cell: Cell,
        size: [u64; 2],
        packed_as: Option<DType>,
    ) -> Result<Member> {
        let (found, expected) = (self.take(naming)?, form.stored_shape(&self.leading, size));
        let is_for_all = cell == [WHOLE, WHOLE] && found.view.elements() == size[0] * size[1];
        if found.shape() != expected && !is_for_all {
            let (name, found) = (naming.of(&self.name), found.shape());
            let error = err!(Checkpoint: WrongShape, "{name} is {found:?}, where {expected:?} belongs")
                .note(format!("by the quantization_config, for a weight of {} by {}", self.size[0], self.size[1]));
            return Err(error.fact("tensor", name).fact("expected", expected).fact("found", found).help(DAMAGED));
        }
        if !packed_as.map_or(is_scale_dtype(found.dtype), |dtype| dtype == found.dtype) {
            return Err(self.damaged(naming, format!("is {}, which its quantisation does not have there", found.dtype)));
        }
        let stack = form.stack(found.clone(), if is_for_all { 1 } else { self.count() }, size)?;
        let member = Member { naming, form, cell, is_packed: packed_as.is_some(), stack };
        self.members.push(member.clone());
        Ok(member)
    }

    /// A member that is not stored as such, but takes the place of what is when the weight is cut.
    pub fn add(&mut self, member: Member) {
        self.members.push(member);
    }

    /// The member that was added last is not to follow the weight.
    pub fn remove_last_member(&mut self) {
        self.members.pop();
    }

    /// `node` makes that of each matrix.
    pub fn finish(mut self, is_transposed: bool, node: impl Fn(&Self, u64) -> Result<Arc<Node>>) -> Result<Weight> {
        for naming in ACTIVATION_SCALES.map(Naming::Beside) {
            let Some(tensor) = self.find(naming) else { continue };
            if tensor.view.elements() == 1 || tensor.view.elements() == self.count() {
                let form = Form::Scalar(tensor.shape().len().saturating_sub(self.leading.len()));
                let stack = self.take(naming)?.clone().reshape(&[tensor.view.elements(), 1, 1])?;
                self.add(Member { naming, form, cell: [WHOLE, WHOLE], is_packed: false, stack });
            }
        }
        if self.count() > crate::limits::TENSORS as u64 {
            bail!(Checkpoint, "{} has more than {} matrices", self.name, crate::limits::TENSORS);
        }
        let nodes = (0..self.count()).map(|index| node(&self, index)).collect::<Result<Vec<_>>>()?;
        let shape = [&self.leading[..], &self.size].concat();
        let dense = Tensor::stack(nodes.iter().map(|node| node.result(0)).collect(), &shape)?;
        let dense = if is_transposed { dense.transposed() } else { dense };
        Ok(Weight {
            shape,
            is_transposed,
            members: self.members,
            records: self.records,
            stored: self.stored,
            nodes,
            dense,
        })
    }
}
