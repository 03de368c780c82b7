//! Sorts the pieces that processes need from each other into messages and rounds.
//!
//! Every process computes the same schedule from everyone's descriptions, and keeps its own share of it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Live;
use super::holding::Replicas;
use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::runtime::{Source, Task};
use crate::tensor::{Cause, Data, Tensor, Term};
use crate::view::{Piece, View, dense_strides};

/// Each piece starts on such a boundary in its message.
const ALIGNMENT: u64 = 16;

#[derive(Clone)]
pub enum Origin {
    Held(Replicas),
    Constant(Source),
}

impl Data for Origin {
    fn constant(bytes: Vec<u8>) -> Self {
        Self::Constant(Source::constant(bytes))
    }
}

/// Where a receiver wants a tensor: in which of its targets, and with what offset and strides in elements.
#[derive(Clone)]
pub struct Place {
    /// For messages.
    pub name: Arc<str>,
    pub target: usize,
    pub offset: u64,
    pub strides: Arc<[u64]>,
}

/// A strided run of one source tensor that goes to one of a target.
#[derive(Clone)]
pub struct Transfer {
    piece: Piece<Arc<Term<Origin>>>,
    source: usize,
    place: Place,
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
    pub(super) transfers: Vec<Transfer>,
}

impl Message {
    /// Its copies from `sources` into `buffer`, from the byte `start` on.
    pub(super) fn packing<'b>(&self, sources: &[Live], buffer: &'b Live, start: u64) -> Result<Vec<Task<'b>>> {
        let task = |transfer: &Transfer| {
            let tensor = transfer.read(sources);
            let offset = (start + transfer.offset) / tensor.dtype.size();
            Ok(Task::Write { target: buffer.target_at(offset, &dense_strides(tensor.shape()), &tensor)?, tensor })
        };
        self.transfers.iter().map(task).collect()
    }

    /// Its copies from there into `targets`.
    pub(super) fn unpacking<'t>(&self, buffer: &Live, start: u64, targets: &'t [Live]) -> Result<Vec<Task<'t>>> {
        let task = |transfer: &Transfer| {
            let (shape, dtype) = (transfer.shape(), transfer.dtype);
            let offset = (start + transfer.offset) / dtype.size();
            let tensor = Tensor::strided(Source::Memory(buffer.region), dtype, offset, &shape, &dense_strides(&shape));
            transfer.write(tensor, targets)
        };
        self.transfers.iter().map(task).collect()
    }
}

impl Transfer {
    fn shape(&self) -> Vec<u64> {
        self.piece.loops.iter().map(|l| l.extent).collect()
    }

    fn bytes(&self) -> u64 {
        (self.piece.elements() * self.dtype.size()).next_multiple_of(ALIGNMENT)
    }

    /// The piece as a tensor with one axis for each loop.
    pub fn read(&self, sources: &[Live]) -> Stored {
        let (term, strides) = (&self.piece.source, self.piece.loops.iter().map(|l| l.stride).collect::<Vec<_>>());
        let data = match &term.data {
            Origin::Constant(constant) => constant.clone(),
            Origin::Held(_) => Source::Memory(sources[self.source].region),
        };
        let cause = Some(Cause { name: self.place.name.clone(), rule: None });
        let term = Arc::new(Term { cause, ..term.on(data) });
        Tensor { dtype: self.dtype, view: View::strided(term, self.piece.offset, &self.shape(), &strides) }
    }

    pub fn write<'t>(&self, tensor: Stored, targets: &'t [Live]) -> Result<Task<'t>> {
        let Place { target, offset, strides, .. } = &self.place;
        let start: u64 = self.piece.start.iter().zip(&**strides).map(|(at, stride)| at * stride).sum();
        let strides: Vec<u64> = self.piece.loops.iter().map(|l| l.step * strides[l.axis]).collect();
        Ok(Task::Write { target: targets[*target].target_at(offset + start, &strides, &tensor)?, tensor })
    }
}

/// Gives each transfer the first round in which both its ends have room.
pub struct Schedule {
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
    /// In no round does a process send and receive more than `memory` together.
    pub fn new(me: usize, memory: u64) -> Self {
        Self { me, most: memory / 2, loads: HashMap::new(), cursors: HashMap::new(), rounds: vec![], local: vec![] }
    }

    pub fn add(&mut self, receiver: usize, tensor: Tensor<Origin>, place: Place) {
        for piece in tensor.view.pieces {
            self.add_piece(
                receiver,
                Transfer { piece, source: 0, place: place.clone(), dtype: tensor.dtype, offset: 0 },
            );
        }
    }

    /// What this process takes from itself, and for each round what it sends and what it receives.
    pub fn finish(self) -> (Vec<Transfer>, Vec<[Vec<Message>; 2]>) {
        let rounds = self.rounds.into_iter().map(|round| round.map(|messages| messages.into_values().collect()));
        (self.local, rounds.collect())
    }

    fn add_piece(&mut self, receiver: usize, mut transfer: Transfer) {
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
            return parts.for_each(|piece| self.add_piece(receiver, Transfer { piece, ..transfer.clone() }));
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
