//! Runs a circuit on views. Whatever the gates were, each output comes out as a list of copies.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{Circuit, Gate, Op, Wire};
use crate::dtype::DType;
use crate::error::Result;
use crate::mesh::Slot;
use crate::tensor::{Cause, Data, Step, Tensor};
use crate::view::View;

/// What the tensors are, which decides the operations that apply to them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Weights,
    /// Optimizer moments follow their weights' data movement and nothing else.
    Moments,
    /// Master weights follow their weights in all but casts.
    Masters,
}

/// The tensors that a layout gives a dtype of their own, by name.
pub type OwnDtypes = BTreeMap<String, DType>;

/// The dtype that outputs are to have.
#[derive(Debug, Default)]
pub struct Casting {
    pub dtype: Option<DType>,
    /// The names of inputs and outputs that keep theirs.
    pub spared: HashSet<String>,
    /// The outputs that take another in its place.
    pub own: OwnDtypes,
}

impl Casting {
    /// What the output of that name is cast to.
    pub fn of(&self, name: &str) -> Option<DType> {
        let dtype = self.dtype?;
        if self.spared.contains(name) { None } else { Some(self.own.get(name).copied().unwrap_or(dtype)) }
    }
}

/// A tensor as it was before its padding was cut off.
#[derive(Debug)]
pub struct Trimmed<D> {
    pub tensor: Tensor<D>,
    pub input: usize,
    pub axis: usize,
    /// The length that was kept.
    pub kept: u64,
}

/// Two tensors that must be equal, and the inputs that they came from.
#[derive(Debug)]
pub struct Comparison<D> {
    pub tensors: [Tensor<D>; 2],
    pub inputs: [usize; 2],
}

#[derive(Debug)]
pub struct Lowering<D> {
    /// One for each output. It is absent if an input that it needs is.
    pub outputs: Vec<Option<Tensor<D>>>,
    pub comparisons: Vec<Comparison<D>>,
    pub trimmed: Vec<Trimmed<D>>,
    /// How many outputs `dtype` changed.
    pub cast: usize,
}

/// What is on a wire.
#[derive(Clone)]
struct Signal<D> {
    tensor: Tensor<D>,
    /// The first input in it, by which messages name it.
    input: usize,
    /// Whether any input in it keeps its dtype.
    is_spared: bool,
}

impl Circuit {
    /// `inputs` are in the order, and have the shapes, of this circuit's.
    pub fn lower<D: Data>(&self, inputs: Vec<Option<Tensor<D>>>, role: Role, casting: &Casting) -> Result<Lowering<D>> {
        let (dtype, usual) = (casting.dtype, usual_dtype(inputs.iter().flatten()).unwrap_or(DType::F32));
        let restored_as = self.restored_dtypes();
        let mut run = Run { circuit: self, role, dtype, usual, restored_as, comparisons: vec![], trimmed: vec![] };
        // Few wires carry anything at one time.
        let mut wires: Vec<Option<Box<Signal<D>>>> = vec![None; self.shapes.len()];
        for (input, (tensor, (slot, wire))) in inputs.into_iter().zip(&self.inputs.tensors).enumerate() {
            let is_spared = casting.spared.contains(&slot.name);
            wires[*wire] = tensor.map(|tensor| Signal { tensor, input, is_spared }.into());
        }
        for gate in &self.gates {
            let from: Vec<_> = gate.from.iter().filter_map(|&wire| Some(*wires[wire].take()?)).collect();
            if from.len() == gate.from.len() || gate.op == Op::Same && !from.is_empty() {
                let input = from.first().map_or(0, |signal| signal.input);
                let is_spared = from.iter().any(|signal| signal.is_spared);
                for (tensor, &wire) in run.gate(gate, from)?.into_iter().zip(&gate.to) {
                    wires[wire] = Some(Signal { tensor, input, is_spared }.into());
                }
            } else if let (Role::Moments | Role::Masters, Some(signal)) = (role, from.first()) {
                let name = run.name(signal.input);
                return Err(err!(Checkpoint, "{name} has optimizer state, but a tensor joined to it has none")
                    .help("convert without --optimizer"));
            }
        }
        let (mut outputs, mut cast) = (Vec::with_capacity(self.outputs.tensors.len()), 0);
        for (slot, wire) in &self.outputs.tensors {
            let Some(Signal { mut tensor, is_spared, .. }) = wires[*wire].take().map(|signal| *signal) else {
                outputs.push(None);
                continue;
            };
            if let Some(dtype) = casting.of(&slot.name)
                && !is_spared
            {
                let before = tensor.dtype;
                tensor = tensor.cast_weight(dtype, &slot.name);
                cast += usize::from(tensor.dtype != before);
            }
            outputs.push(Some(tensor));
        }
        Ok(Lowering { outputs, comparisons: run.comparisons, trimmed: run.trimmed, cast })
    }

    /// For each output, the labels of all the inputs that it may have elements of.
    pub fn spread<T: Ord + Clone>(&self, label: impl Fn(&Slot) -> Option<T>) -> Vec<BTreeSet<T>> {
        let mut wires = vec![BTreeSet::new(); self.shapes.len()];
        for (slot, wire) in &self.inputs.tensors {
            wires[*wire].extend(label(slot));
        }
        for gate in &self.gates {
            let labels: BTreeSet<T> = gate.from.iter().flat_map(|wire| std::mem::take(&mut wires[*wire])).collect();
            for wire in &gate.to {
                wires[*wire] = labels.clone();
            }
        }
        self.outputs.tensors.iter().map(|(_, wire)| std::mem::take(&mut wires[*wire])).collect()
    }

    /// A buffer that is cast as soon as it is restored is computed in that dtype, so that it is rounded once.
    fn restored_dtypes(&self) -> HashMap<Wire, DType> {
        let mut dtypes = HashMap::new();
        for [first, next] in self.gates.array_windows() {
            if let (Op::Restore(_), Op::Apply(Step::Cast { to: Some(dtype), .. })) = (&first.op, &next.op)
                && first.to == next.from
            {
                dtypes.insert(first.to[0], *dtype);
            }
        }
        dtypes
    }
}

/// The floating-point type of most of the bytes.
pub fn usual_dtype<'t, D: Data + 't>(tensors: impl IntoIterator<Item = &'t Tensor<D>>) -> Option<DType> {
    let mut bytes = HashMap::new();
    for tensor in tensors.into_iter().filter(|tensor| tensor.dtype.is_castable()) {
        *bytes.entry(tensor.dtype).or_insert(0u128) += u128::from(tensor.bytes());
    }
    bytes.into_iter().max_by_key(|&(dtype, bytes)| (bytes, dtype)).map(|(dtype, _)| dtype)
}

struct Run<'a, D> {
    circuit: &'a Circuit,
    role: Role,
    dtype: Option<DType>,
    /// Computed buffers take it.
    usual: DType,
    /// Those that have a dtype of their own.
    restored_as: HashMap<Wire, DType>,
    comparisons: Vec<Comparison<D>>,
    trimmed: Vec<Trimmed<D>>,
}

impl<D: Data> Run<'_, D> {
    fn name(&self, input: usize) -> String {
        let side = &self.circuit.inputs;
        side.tensors.get(input).map_or("a computed tensor".into(), |(slot, _)| side.mesh.label(slot))
    }

    fn gate(&mut self, gate: &Gate, from: Vec<Signal<D>>) -> Result<Vec<Tensor<D>>> {
        let shape = |output: usize| self.circuit.shapes[gate.to[output]].as_slice();
        let mut from = self.unify(from)?.into_iter();
        let Some(Signal { tensor: first, input: origin, .. }) = from.next() else {
            return Ok(match (&gate.op, self.role) {
                (Op::Restore(Some(values)), Role::Weights) => {
                    let dtype = self.restored_as.get(&gate.to[0]).copied().or(self.dtype).unwrap_or(self.usual);
                    vec![Tensor::computed(values, dtype, shape(0))]
                }
                _ => vec![],
            });
        };
        let dtype = first.dtype;
        if dtype == DType::F4x2 && gate.to.len() == 1 && moves_last_axis(&gate.op, first.shape(), shape(0)) {
            let name = self.name(origin);
            return Err(err!(Map, "cannot move the last axis of {name}: it is {dtype}, with two values in each byte")
                .note(format!("the rule is `{}`", self.circuit.rules[gate.rule].text))
                .help("convert the weights from before they were quantised"));
        }
        let one = |view| vec![Tensor { dtype, view }];
        Ok(match &gate.op {
            Op::Concat(dim) => {
                one(View::concat([first.view].into_iter().chain(from.map(|s| s.tensor.view)).collect(), *dim))
            }
            Op::Split(dim) => {
                let parts = first.view.split(*dim, (0..gate.to.len()).map(|part| shape(part)[*dim]));
                parts.into_iter().map(|view| Tensor { dtype, view }).collect()
            }
            Op::Reshape => one(first.view.reshape(shape(0)).map_err(|error| error.context(self.name(origin)))?),
            Op::Permute(order) => one(first.view.permute(order)),
            Op::Same => {
                let compare = |copy: Signal<D>| Comparison {
                    tensors: [first.clone(), copy.tensor],
                    inputs: [origin, copy.input],
                };
                self.comparisons.extend(from.map(compare));
                vec![first]
            }
            Op::Repeat => vec![first; gate.to.len()],
            Op::Trim(dim) => {
                let kept = shape(0)[*dim];
                let view = first.view.slice(*dim, 0..kept);
                self.trimmed.push(Trimmed { tensor: first, input: origin, axis: *dim, kept });
                one(view)
            }
            Op::Pad(dim) => {
                let mut padding = shape(0).to_vec();
                padding[*dim] -= first.shape()[*dim];
                one(View::concat(vec![first.view, Tensor::<D>::zeros(dtype, &padding).view], *dim))
            }
            Op::Apply(step) => vec![self.apply(*step, first, origin, gate.rule)?],
            Op::Drop(_) | Op::Restore(_) => vec![],
        })
    }

    fn apply(&self, step: Step, tensor: Tensor<D>, origin: usize, rule: usize) -> Result<Tensor<D>> {
        match (self.role, step) {
            (Role::Moments, Step::Cast { .. } | Step::Add(_)) | (Role::Masters, Step::Cast { .. }) => Ok(tensor),
            (Role::Moments, _) => {
                Err(err!(Map, "the map scales {}, so its optimizer state no longer fits", self.name(origin))
                    .help("convert without --optimizer"))
            }
            _ if !tensor.dtype.is_castable() => {
                Err(err!(Map, "cannot {step}: {} is {}", self.name(origin), tensor.dtype)
                    .help("casts and arithmetic work on float64, float32, float16 and bfloat16"))
            }
            _ => Ok(tensor.then_for(step, Some(Cause { name: self.name(origin).into(), rule: Some(rule) }))),
        }
    }

    /// Gives tensors that meet in one gate one dtype, or refuses.
    fn unify(&self, signals: Vec<Signal<D>>) -> Result<Vec<Signal<D>>> {
        let Some([a, b]) = signals.array_windows().find(|[a, b]| a.tensor.dtype != b.tensor.dtype) else {
            return Ok(signals);
        };
        let can_cast = signals.iter().all(|signal| signal.tensor.dtype.is_castable() && !signal.is_spared);
        let Some(to) = self.dtype.filter(|_| can_cast) else {
            let [a, b] = [a, b].map(|signal| format!("{} is {}", self.name(signal.input), signal.tensor.dtype));
            let help =
                if can_cast { "choose one with --dtype" } else { "one of them is not to be cast; check the map" };
            return Err(err!(Map, "tensors of different dtypes would become one")
                .note(format!("{a}, and {b}"))
                .help(help));
        };
        let cast =
            |signal: Signal<D>| Signal { tensor: signal.tensor.cast_weight(to, &self.name(signal.input)), ..signal };
        Ok(signals.into_iter().map(cast).collect())
    }
}

/// Whether another axis takes the place of the last, along which values are packed.
fn moves_last_axis(op: &Op, from: &[u64], to: &[u64]) -> bool {
    let is_single = |shape: &[u64]| shape.last().is_none_or(|size| *size == 1);
    match op {
        Op::Permute(order) => order.last() != Some(&(order.len() - 1)),
        // This is how `stack` and `unstack` begin and end on the last axis.
        Op::Reshape => from.len() != to.len() && is_single(from) != is_single(to),
        _ => false,
    }
}
