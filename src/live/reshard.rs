//! Moves live weights from one layout to another between processes. The caller carries the messages.
//!
//! Every process computes the same schedule from everyone's descriptions, and keeps its own share of it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::tensor::Description;
use super::{Live, matching};
use crate::convert::{Options, Plan};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::mesh::{Rank, Slot};
use crate::plan::{Casting, Role};
use crate::runtime::{self, Resources, Source, Task};
use crate::store::save::Extent;
use crate::tensor::{Data, Tensor, Term};
use crate::view::{Piece, View, dense_strides};

/// Each piece starts on such a boundary in its message.
const ALIGNMENT: u64 = 16;

/// What one process holds, without the values. Processes exchange these once, as with serde.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Holding {
    rank: Rank,
    tensors: Vec<Description>,
}

impl Holding {
    /// A process that takes no part on one side has the default there.
    pub fn of(rank: Rank, tensors: &[Live]) -> Self {
        Self { rank, tensors: tensors.iter().map(|live| live.description.clone()).collect() }
    }

    /// The tensors that `plan` uses, each with its slot.
    fn paired(&self, plan: &Plan, options: &Options) -> Result<Vec<(usize, Slot)>> {
        self.tensors.iter().try_for_each(|tensor| tensor.span().map(drop))?;
        if self.tensors.is_empty() {
            Ok(vec![])
        } else {
            matching::pair(plan.outward.as_deref(), self.rank, &self.tensors.iter().collect::<Vec<_>>(), options)
        }
    }

    fn check(&self, tensors: &[Live]) -> Result<()> {
        let is_same = |(planned, live): (&Description, &Live)| {
            Description { identity: planned.identity, ..live.description.clone() } == *planned
        };
        if self.tensors.len() != tensors.len() || !self.tensors.iter().zip(tensors).all(is_same) {
            return Err(err!(Usage, "the tensors are not those that the reshard was planned for").help("plan it again"));
        }
        Ok(())
    }
}

#[derive(Clone)]
enum Origin {
    /// Replicas, each as a process and an index among its tensors.
    Held(Arc<Vec<(usize, usize)>>),
    Constant(Source),
}

impl Data for Origin {
    fn constant(bytes: Vec<u8>) -> Self {
        Self::Constant(Source::constant(bytes))
    }
}

/// A strided run of one source tensor that goes to one of a target.
#[derive(Clone)]
struct Transfer {
    piece: Piece<Arc<Term<Origin>>>,
    source: usize,
    target: usize,
    dtype: DType,
    /// Where it is in its message.
    offset: u64,
}

/// All that goes between this process and one other, one way, in one round.
#[derive(Clone, Default)]
pub struct Message {
    /// The other process.
    pub peer: usize,
    /// The size of its buffer.
    pub bytes: u64,
    transfers: Vec<Transfer>,
}

/// One process's part in a reshard, planned once and replayed for each step.
pub struct Reshard {
    own: [Holding; 2],
    local: Vec<Transfer>,
    /// For each round, what is sent and what is received.
    rounds: Vec<[Vec<Message>; 2]>,
}

impl Reshard {
    /// `holdings` has, for each process, its tensors under `from` and under `to`. In no round does a process
    /// send and receive more than `options.resources.memory` together.
    pub fn new(from: &Plan, to: &Plan, holdings: &[[Holding; 2]], me: usize, options: &Options) -> Result<Self> {
        options.check()?;
        let own =
            holdings.get(me).ok_or_else(|| err!(Usage, "there is no process {me} among {}", holdings.len()))?.clone();
        let outputs = outputs(from, to, sources(from, holdings, options)?)?;
        let mut schedule = Schedule {
            me,
            most: options.resources.memory / 2,
            loads: HashMap::new(),
            cursors: HashMap::new(),
            rounds: vec![],
            local: vec![],
        };
        let mut wanted = Vec::new();
        for (receiver, [_, holding]) in holdings.iter().enumerate() {
            let mut seen = std::collections::HashSet::new();
            let pairs = holding.paired(to, options)?.into_iter().filter(|(index, _)| {
                seen.insert((holding.tensors[*index].identity, holding.tensors[*index].shape.clone()))
            });
            wanted.extend(pairs.map(|(index, slot)| (index, receiver, slot)));
        }
        // Tensor by tensor, so that all processes are busy in every round.
        wanted.sort_unstable();
        for (target, receiver, slot) in wanted {
            let description = &holdings[receiver][1].tensors[target];
            let output = outputs.get(&slot).filter(|output| output.shape() == description.whole_shape);
            let output = output.ok_or_else(|| {
                err!(Map, "no process holds what {} {:?} is made of", slot.name, description.whole_shape)
                    .help("check each process's rank")
            })?;
            for piece in description.share_of(output)?.view.pieces {
                schedule.add(receiver, Transfer { piece, source: 0, target, dtype: description.dtype, offset: 0 });
            }
        }
        let rounds =
            schedule.rounds.into_iter().map(|round| round.map(|messages| messages.into_values().collect())).collect();
        Ok(Self { own, local: schedule.local, rounds })
    }

    /// For each round, the messages to send and those to receive. A round is finished before the next begins.
    pub fn rounds(&self) -> impl ExactSizeIterator<Item = (&[Message], &[Message])> {
        self.rounds.iter().map(|[sent, received]| (&sent[..], &received[..]))
    }

    /// Copies what this process needs from itself.
    pub fn copy_own(&self, sources: &[Live], targets: &mut [Live], resources: &Resources) -> Result<()> {
        self.own[0].check(sources).and(self.own[1].check(targets))?;
        let tasks = self.local.iter().map(|transfer| transfer.write(transfer.read(sources), targets));
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, resources)
    }

    /// Fills `buffer`, a contiguous tensor of at least `message.bytes`.
    pub fn pack(&self, message: &Message, sources: &[Live], buffer: &mut Live, resources: &Resources) -> Result<()> {
        self.own[0].check(sources).and(check_buffer(message, buffer))?;
        let tasks = message.transfers.iter().map(|transfer| {
            let tensor = transfer.read(sources);
            Ok(Task::Write {
                target: buffer.target_at(
                    transfer.offset / tensor.dtype.size(),
                    &dense_strides(tensor.shape()),
                    &tensor,
                )?,
                tensor,
            })
        });
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, resources)
    }

    /// Puts what was received in `buffer` in its places.
    pub fn unpack(&self, message: &Message, buffer: &Live, targets: &mut [Live], resources: &Resources) -> Result<()> {
        self.own[1].check(targets).and(check_buffer(message, buffer))?;
        let tasks = message.transfers.iter().map(|transfer| {
            let (shape, dtype) = (transfer.shape(), transfer.dtype);
            transfer.write(
                Tensor::strided(
                    Source::Memory(buffer.region),
                    dtype,
                    transfer.offset / dtype.size(),
                    &shape,
                    &dense_strides(&shape),
                ),
                targets,
            )
        });
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, resources)
    }
}

fn check_buffer(message: &Message, buffer: &Live) -> Result<()> {
    let bytes = buffer.source().bytes();
    if bytes < message.bytes || buffer.description.span()? != bytes {
        bail!(Usage, "a message of {} bytes needs a contiguous buffer of that size", message.bytes);
    }
    Ok(())
}

impl Transfer {
    fn shape(&self) -> Vec<u64> {
        self.piece.loops.iter().map(|l| l.extent).collect()
    }

    fn bytes(&self) -> u64 {
        (self.piece.elements() * self.dtype.size()).next_multiple_of(ALIGNMENT)
    }

    /// The piece as a tensor with one axis for each loop.
    fn read(&self, sources: &[Live]) -> Stored {
        let (term, strides) = (&self.piece.source, self.piece.loops.iter().map(|l| l.stride).collect::<Vec<_>>());
        let data = if let Origin::Constant(constant) = &term.data {
            constant.clone()
        } else {
            Source::Memory(sources[self.source].region)
        };
        let term = Arc::new(Term { data, dtype: term.dtype, steps: term.steps.clone(), cause: None });
        Tensor { dtype: self.dtype, view: View::strided(term, self.piece.offset, &self.shape(), &strides) }
    }

    fn write<'t>(&self, tensor: Stored, targets: &'t [Live]) -> Result<Task<'t>> {
        let (live, strides) = (&targets[self.target], &targets[self.target].description.strides);
        let offset = self.piece.start.iter().zip(strides).map(|(at, stride)| at * stride).sum();
        let strides: Vec<u64> = self.piece.loops.iter().map(|l| l.step * strides[l.axis]).collect();
        Ok(Task::Write { target: live.target_at(offset, &strides, &tensor)?, tensor })
    }
}

/// Each source rank's tensors, put together from the shards that processes hold.
fn sources(plan: &Plan, holdings: &[[Holding; 2]], options: &Options) -> Result<HashMap<Slot, Tensor<Origin>>> {
    let mut held = IndexMap::<Slot, IndexMap<Vec<u64>, (&Description, Vec<(usize, usize)>)>>::new();
    for (process, [holding, _]) in holdings.iter().enumerate() {
        for (index, slot) in
            holding.paired(plan, options)?.into_iter().filter(|(index, _)| !holding.tensors[*index].shape.contains(&0))
        {
            let tensor = &holding.tensors[index];
            let start = match &tensor.extent {
                Extent::Whole => vec![0; tensor.shape.len()],
                Extent::Box(start) => start.clone(),
                Extent::Flat(start) => vec![*start],
            };
            let (first, replicas) = held.entry(slot).or_default().entry(start).or_insert((tensor, vec![]));
            replicas.extend(
                ((&first.shape, &first.strides, first.dtype) == (&tensor.shape, &tensor.strides, tensor.dtype))
                    .then_some((process, index)),
            );
        }
    }
    let tensors = held.into_iter().map(|(slot, shards)| {
        let first = shards[0].0;
        let shape = if let Extent::Flat(_) = first.extent {
            vec![first.whole_shape.iter().product()]
        } else {
            first.whole_shape.clone()
        };
        let are_alike = shards.values().all(|(shard, _)| {
            (shard.dtype, &shard.whole_shape, shard.shape.len()) == (first.dtype, &first.whole_shape, shape.len())
        });
        let view = View::assemble(
            &shape,
            shards
                .into_iter()
                .map(|(start, (shard, replicas))| (start, shard.tensor(Origin::Held(Arc::new(replicas))).view)),
        );
        if !are_alike || !view.covers_each_element_once() {
            bail!(Map, "the processes' shards of {} do not make up the tensor", slot.name);
        }
        Ok((slot, Tensor { dtype: first.dtype, view }.reshape(&first.whole_shape)?))
    });
    tensors.collect()
}

fn outputs(
    from: &Plan,
    to: &Plan,
    mut sources: HashMap<Slot, Tensor<Origin>>,
) -> Result<HashMap<Slot, Tensor<Origin>>> {
    let (Some(inward), Some(outward)) = (&from.outward, &to.outward) else {
        let are_identities =
            [from, to].iter().all(|plan| plan.map.name == crate::compile::IDENTITY && plan.map.file.is_none());
        return if are_identities {
            Ok(sources)
        } else {
            Err(err!(Usage, "a reshard needs two maps to one layout, or `hf` on both sides"))
        };
    };
    let circuit = (**inward).clone().inverse().then((**outward).clone())?;
    let lowering = circuit.lower(
        circuit.inputs.tensors.iter().map(|(slot, _)| sources.remove(slot)).collect(),
        Role::Weights,
        &Casting::default(),
    )?;
    Ok(circuit
        .outputs
        .tensors
        .into_iter()
        .zip(lowering.outputs)
        .filter_map(|((slot, _), tensor)| Some((slot, tensor?)))
        .collect())
}

/// Gives each transfer the first round in which both its ends have room.
struct Schedule {
    me: usize,
    /// The bytes that a process may send in a round, and receive.
    most: u64,
    /// By round, process, and whether it receives.
    loads: HashMap<(usize, usize, bool), u64>,
    /// The round that each pair of processes has come to.
    cursors: HashMap<(usize, usize), usize>,
    rounds: Vec<[BTreeMap<usize, Message>; 2]>,
    local: Vec<Transfer>,
}

impl Schedule {
    fn add(&mut self, receiver: usize, mut transfer: Transfer) {
        let mut sender = receiver;
        if let Origin::Held(replicas) = &transfer.piece.source.data {
            (sender, transfer.source) = *replicas
                .iter()
                .find(|(process, _)| *process == receiver)
                .unwrap_or(&replicas[receiver % replicas.len()]);
        }
        let bytes = transfer.bytes();
        if sender == receiver {
            return self.local.extend((receiver == self.me).then_some(transfer));
        }
        if let Some(outer) = transfer.piece.loops.first().filter(|_| bytes > self.most) {
            let step = (outer.extent / bytes.div_ceil(self.most)).max(1);
            let parts = (0..outer.extent)
                .step_by(step as usize)
                .map(|first| transfer.piece.iterations(0, first..outer.extent.min(first + step)));
            return parts.for_each(|piece| self.add(receiver, Transfer { piece, ..transfer.clone() }));
        }
        let (round, ends) = (self.cursors.entry((sender, receiver)).or_default(), [(sender, false), (receiver, true)]);
        while ends.iter().any(|&(process, receives)| {
            self.loads.get(&(*round, process, receives)).is_some_and(|load| load + bytes > self.most)
        }) {
            *round += 1;
        }
        self.rounds.resize(self.rounds.len().max(*round + 1), Default::default());
        for (process, receives) in ends {
            *self.loads.entry((*round, process, receives)).or_default() += bytes;
            if process == self.me {
                let peer = if receives { sender } else { receiver };
                let message = self.rounds[*round][usize::from(receives)]
                    .entry(peer)
                    .or_insert(Message { peer, ..Message::default() });
                message.transfers.push(Transfer { offset: message.bytes, ..transfer.clone() });
                message.bytes += bytes;
            }
        }
    }
}
