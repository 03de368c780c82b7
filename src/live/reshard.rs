//! Moves live weights from one layout to another between processes. The caller carries the messages.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;

use super::Live;
use super::holding::{self, Holding};
use super::schedule::{Message, Origin, Place, Schedule, Transfer};
use crate::convert::{Form, Options, Plan};
use crate::error::Result;
use crate::mesh::Slot;
use crate::plan::{Casting, Circuit, Role};
use crate::runtime::{self, Resources, overflow};
use crate::tensor::Tensor;

/// One process's part in a reshard, planned once and replayed for each step.
pub struct Reshard {
    sources: Arc<Holding>,
    /// Nothing, if the one target is a bucket's buffer.
    targets: Option<Holding>,
    local: Vec<Transfer>,
    /// For each round, what is sent and what is received.
    rounds: Vec<[Vec<Message>; 2]>,
}

impl Reshard {
    /// `holdings` has, for each process, its tensors under `from` and under `to`. In no round does a process
    /// send and receive more than `options.resources.memory` together.
    pub fn new(from: &Plan, to: &Plan, holdings: &[[Holding; 2]], me: usize, options: &Options) -> Result<Self> {
        options.check()?;
        let [sources, targets] =
            holdings.get(me).ok_or_else(|| err!(Usage, "there is no process {me} among {}", holdings.len()))?.clone();
        let [held, wanting] = [0, 1].map(|side| holdings.iter().map(|both| &both[side]).collect::<Vec<_>>());
        let (from_form, to_form) = (holding::form(from, &held, options)?, holding::form(to, &wanting, options)?);
        let shards = holding::assemble(to_held(from, from_form.as_deref())?, &held, options, Origin::Held)?;
        let [from_plan, to_plan] =
            [(from, &from_form), (to, &to_form)].map(|(plan, form)| form.as_ref().map_or(plan, |form| &form.plan));
        let outputs = outputs(from_plan, to_plan, shards)?;

        let mut wanted = Vec::new();
        for (receiver, holding) in wanting.iter().enumerate() {
            let mut seen = HashSet::new();
            for (index, slot) in holding.paired(to_held(to, to_form.as_deref())?, options)? {
                if seen.insert((holding.tensors[index].identity, &holding.tensors[index].shape)) {
                    wanted.push((index, receiver, slot));
                }
            }
        }
        // Tensor by tensor, so that all processes are busy in every round.
        wanted.sort_unstable();
        let mut schedule = Schedule::new(me, options.resources.memory);
        for (target, receiver, slot) in wanted {
            let description = &wanting[receiver].tensors[target];
            let output = outputs.get(&slot).filter(|output| output.shape() == description.whole_shape);
            let output = output.ok_or_else(|| {
                err!(Map, "no process holds what {} {:?} is made of", slot.name, description.whole_shape)
                    .help("check each process's rank")
            })?;
            let place =
                Place { name: slot.name.as_str().into(), target, offset: 0, strides: description.strides[..].into() };
            schedule.add(receiver, description.share_of(output)?, place);
        }
        Ok(Self::scheduled(sources.into(), Some(targets), schedule))
    }

    pub(super) fn scheduled(sources: Arc<Holding>, targets: Option<Holding>, schedule: Schedule) -> Self {
        let (local, rounds) = schedule.finish();
        Self { sources, targets, local, rounds }
    }

    /// For each round, the messages to send and those to receive. A round is finished before the next begins.
    pub fn rounds(&self) -> impl ExactSizeIterator<Item = (&[Message], &[Message])> {
        self.rounds.iter().map(|[sent, received]| (&sent[..], &received[..]))
    }

    /// Copies what this process needs from itself. It refuses if any value that it gives would overflow float16.
    pub fn copy_own(&self, sources: &[Live], targets: &mut [Live], resources: &Resources) -> Result<()> {
        self.check_sources(sources, resources)?;
        self.copy_checked(sources, targets, resources)
    }

    pub(crate) fn check_sources(&self, sources: &[Live], resources: &Resources) -> Result<()> {
        self.sources.check(sources)?;
        let sent = self.rounds().flat_map(|(sent, _)| sent).flat_map(|message| &message.transfers);
        let passes = sent.chain(&self.local).filter_map(|transfer| overflow::second_pass(&transfer.read(sources)));
        runtime::run(&passes.collect::<Vec<_>>(), resources)
    }

    pub(crate) fn copy_checked(&self, sources: &[Live], targets: &mut [Live], resources: &Resources) -> Result<()> {
        self.sources.check(sources).and(self.check_targets(targets))?;
        let tasks = self.local.iter().map(|transfer| transfer.write(transfer.read(sources), targets));
        runtime::run(&tasks.collect::<Result<Vec<_>>>()?, resources)
    }

    /// Fills `buffer`, a contiguous tensor of at least `message.bytes`.
    pub fn pack(&self, message: &Message, sources: &[Live], buffer: &mut Live, resources: &Resources) -> Result<()> {
        self.pack_all(std::slice::from_ref(message), sources, buffer, resources)
    }

    /// The same for several messages, which then lie end to end.
    pub fn pack_all(
        &self,
        messages: &[Message],
        sources: &[Live],
        buffer: &mut Live,
        resources: &Resources,
    ) -> Result<()> {
        self.sources.check(sources)?;
        let mut tasks = Vec::new();
        for (message, start) in messages.iter().zip(starts(messages, buffer)?) {
            tasks.extend(message.packing(sources, buffer, start)?);
        }
        runtime::run(&tasks, resources)
    }

    /// Puts what was received in `buffer` in its places.
    pub fn unpack(&self, message: &Message, buffer: &Live, targets: &mut [Live], resources: &Resources) -> Result<()> {
        self.unpack_all(std::slice::from_ref(message), buffer, targets, resources)
    }

    /// The same for several messages that lie end to end.
    pub fn unpack_all(
        &self,
        messages: &[Message],
        buffer: &Live,
        targets: &mut [Live],
        resources: &Resources,
    ) -> Result<()> {
        self.check_targets(targets)?;
        let mut tasks = Vec::new();
        for (message, start) in messages.iter().zip(starts(messages, buffer)?) {
            tasks.extend(message.unpacking(buffer, start, targets)?);
        }
        runtime::run(&tasks, resources)
    }

    fn check_targets(&self, targets: &[Live]) -> Result<()> {
        match (&self.targets, targets) {
            (Some(planned), _) => planned.check(targets),
            (None, [buffer]) => buffer.check_buffer(0),
            (None, _) => Err(err!(Usage, "a bucket is filled into one buffer, and not into {}", targets.len())),
        }
    }
}

/// Where each message begins in `buffer`, if that has room for all.
fn starts(messages: &[Message], buffer: &Live) -> Result<Vec<u64>> {
    let (mut starts, mut end) = (Vec::new(), 0);
    for message in messages {
        starts.push(end);
        end += message.bytes;
    }
    buffer.check_buffer(end).map(|()| starts)
}

/// The circuit whose outputs are the tensors that a live model has.
pub(super) fn to_held<'p>(plan: &'p Plan, form: Option<&'p Form>) -> Result<Option<&'p Circuit>> {
    match form {
        Some(form) => Ok(Some(&form.held)),
        None => Ok(plan.whole()?.map(|circuit| &**circuit)),
    }
}

fn outputs(
    from: &Plan,
    to: &Plan,
    mut sources: IndexMap<Slot, Tensor<Origin>>,
) -> Result<HashMap<Slot, Tensor<Origin>>> {
    let (Some(inward), Some(outward)) = (from.whole()?, to.whole()?) else {
        let are_identities =
            [from, to].iter().all(|plan| plan.map.name == crate::compile::IDENTITY && plan.map.file.is_none());
        return if are_identities {
            Ok(sources.into_iter().collect())
        } else {
            Err(err!(Usage, "a reshard needs two maps to one layout, or `hf` on both sides"))
        };
    };
    let circuit = (**inward).clone().inverse().then((**outward).clone())?;
    let lowering = circuit.lower(
        circuit.inputs.tensors.iter().map(|(slot, _)| sources.swap_remove(slot)).collect(),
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
