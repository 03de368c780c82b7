//! What the processes of a trainer hold, and the tensors that their shards make up.

use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::tensor::Description;
use super::{Live, matching};
use crate::convert::{Form, Options, Plan};
use crate::error::Result;
use crate::mesh::{Rank, Slot};
use crate::plan::Circuit;
use crate::store::save::Extent;
use crate::tensor::{Data, Tensor};
use crate::view::View;

/// The copies of one shard, each as a process and an index among its tensors.
pub type Replicas = Arc<Vec<(usize, usize)>>;

/// What one process holds, without the values. Processes exchange these once, as with serde.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Holding {
    rank: Rank,
    pub(super) tensors: Vec<Description>,
}

impl Holding {
    /// A process that takes no part on one side has the default there.
    pub fn of(rank: Rank, tensors: &[Live]) -> Self {
        Self { rank, tensors: tensors.iter().map(|live| live.description.clone()).collect() }
    }

    /// The tensors that are outputs of `circuit`, or without one all, each with its slot.
    pub(super) fn paired(&self, circuit: Option<&Circuit>, options: &Options) -> Result<Vec<(usize, Slot)>> {
        self.tensors.iter().try_for_each(|tensor| tensor.span().map(drop))?;
        if self.tensors.is_empty() {
            return Ok(vec![]);
        }
        matching::pair(circuit, self.rank, &self.tensors.iter().collect::<Vec<_>>(), options)
    }

    /// Refuses tensors that are not those of this rank under `plan`, without asking any other process.
    #[cfg(feature = "python")]
    pub(crate) fn check_against(&self, plan: &Plan) -> Result<()> {
        let options = Options::default();
        let form = form(plan, &[self], &options)?;
        self.paired(super::reshard::to_held(plan, form.as_deref())?, &options).map(drop)
    }

    pub(super) fn check(&self, tensors: &[Live]) -> Result<()> {
        let is_same = |(planned, live): (&Description, &Live)| planned.is_laid_out_like(&live.description);
        if self.tensors.len() != tensors.len() || !self.tensors.iter().zip(tensors).all(is_same) {
            return Err(err!(Usage, "the tensors are not those that the reshard was planned for").help("plan it again"));
        }
        Ok(())
    }
}

/// The form in which the processes hold the model, unless it is that of `plan`.
pub fn form(plan: &Plan, holdings: &[&Holding], options: &Options) -> Result<Option<Arc<Form>>> {
    match holdings.iter().find(|holding| !holding.tensors.is_empty()) {
        Some(first) => plan.form_of(&first.tensors.iter().collect::<Vec<_>>(), first.rank, options),
        None => Ok(None),
    }
}

/// Each rank's tensors, put together from the processes' shards. `data` gives what is to stand for a shard.
pub fn assemble<D: Data>(
    circuit: Option<&Circuit>,
    holdings: &[&Holding],
    options: &Options,
    mut data: impl FnMut(Replicas) -> D,
) -> Result<IndexMap<Slot, Tensor<D>>> {
    let mut held = IndexMap::<Slot, IndexMap<Vec<u64>, (&Description, Vec<(usize, usize)>)>>::new();
    for (process, holding) in holdings.iter().enumerate() {
        for (index, slot) in holding.paired(circuit, options)? {
            let tensor = &holding.tensors[index];
            if tensor.shape.contains(&0) {
                continue;
            }
            let start = match &tensor.extent {
                Extent::Whole => vec![0; tensor.shape.len()],
                Extent::Box(start) => start.clone(),
                Extent::Flat(start) => vec![*start],
            };
            let (first, replicas) = held.entry(slot).or_default().entry(start).or_insert((tensor, vec![]));
            if first.whole_shape != tensor.whole_shape {
                let (name, ours, theirs) = (&tensor.slot.name, &tensor.whole_shape, &first.whole_shape);
                return Err(err!(Map, "two processes of one rank hold {name}, as {theirs:?} and as {ours:?}")
                    .help("check each process's rank, and use a map that says how the tensor is split"));
            }
            if (&first.shape, &first.strides, first.dtype) == (&tensor.shape, &tensor.strides, tensor.dtype) {
                replicas.push((process, index));
            }
        }
    }
    let mut tensors = IndexMap::new();
    for (slot, shards) in held {
        let first = shards[0].0;
        let shape = match first.extent {
            Extent::Flat(_) => vec![first.whole_shape.iter().product()],
            _ => first.whole_shape.clone(),
        };
        let are_alike = shards.values().all(|(shard, _)| {
            (shard.dtype, &shard.whole_shape, shard.shape.len()) == (first.dtype, &first.whole_shape, shape.len())
        });
        let boxes =
            shards.into_iter().map(|(start, (shard, replicas))| (start, shard.tensor(data(replicas.into())).view));
        let view = View::assemble(&shape, boxes);
        if !are_alike || !view.covers_each_element_once() {
            bail!(Map, "the processes' shards of {} do not make up the tensor", slot.name);
        }
        tensors.insert(slot, Tensor { dtype: first.dtype, view }.reshape(&first.whole_shape)?);
    }
    Ok(tensors)
}
