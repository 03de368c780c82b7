//! Runs a circuit on views. Whatever the gates were, each output comes out as a list of copies.

use std::collections::HashMap;

use super::{Circuit, Gate, Op};
use crate::dtype::DType;
use crate::error::Result;
use crate::tensor::{Data, Step, Tensor};
use crate::view::View;

/// What the tensors are, which decides the operations that apply to them.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Weights,
    /// Optimizer moments follow their weights' data movement and nothing else.
    Moments,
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
    /// How many outputs `dtype` changed.
    pub cast: usize,
}

/// A wire's tensor, and the first input in it, by which messages name it.
type Signal<D> = (Tensor<D>, usize);

impl Circuit {
    /// `inputs` are in the order, and have the shapes, of this circuit's. With `dtype`, outputs are cast.
    pub fn lower<D: Data>(
        &self,
        inputs: Vec<Option<Tensor<D>>>,
        role: Role,
        dtype: Option<DType>,
    ) -> Result<Lowering<D>> {
        let mut run = Run { circuit: self, role, dtype, usual: usual_dtype(&inputs), comparisons: Vec::new() };
        let mut wires: Vec<Option<Signal<D>>> = vec![None; self.shapes.len()];
        for (index, (tensor, (_, wire))) in inputs.into_iter().zip(&self.inputs.tensors).enumerate() {
            wires[*wire] = tensor.map(|tensor| (tensor, index));
        }
        for gate in &self.gates {
            let from: Vec<_> = gate.from.iter().filter_map(|&wire| wires[wire].take()).collect();
            if from.len() == gate.from.len() || gate.op == Op::Same && !from.is_empty() {
                let origin = from.first().map_or(0, |signal| signal.1);
                for (tensor, &wire) in run.gate(gate, from)?.into_iter().zip(&gate.to) {
                    wires[wire] = Some((tensor, origin));
                }
            } else if let (Role::Moments, Some((_, input))) = (role, from.first()) {
                return Err(err!(
                    Checkpoint,
                    "{} has optimizer state, but a tensor joined to it has none",
                    run.name(*input)
                )
                .help("convert without --optimizer"));
            }
        }
        let mut cast = 0;
        let mut finish = |tensor: Tensor<D>| {
            let before = tensor.dtype;
            let tensor = tensor.cast(dtype.unwrap_or(before));
            cast += usize::from(tensor.dtype != before);
            tensor
        };
        let outputs =
            self.outputs.tensors.iter().map(|(_, wire)| wires[*wire].take().map(|(tensor, _)| finish(tensor)));
        Ok(Lowering { outputs: outputs.collect(), comparisons: run.comparisons, cast })
    }
}

/// The floating-point type of most of the bytes, which computed buffers take.
fn usual_dtype<D: Data>(inputs: &[Option<Tensor<D>>]) -> DType {
    let mut bytes = HashMap::new();
    for tensor in inputs.iter().flatten().filter(|tensor| tensor.dtype.is_castable()) {
        *bytes.entry(tensor.dtype).or_insert(0u128) += u128::from(tensor.bytes());
    }
    bytes.into_iter().max_by_key(|&(dtype, bytes)| (bytes, dtype)).map_or(DType::F32, |(dtype, _)| dtype)
}

struct Run<'a, D> {
    circuit: &'a Circuit,
    role: Role,
    dtype: Option<DType>,
    usual: DType,
    comparisons: Vec<Comparison<D>>,
}

impl<D: Data> Run<'_, D> {
    fn name(&self, input: usize) -> String {
        let side = &self.circuit.inputs;
        side.tensors.get(input).map_or("a computed tensor".into(), |(slot, _)| side.mesh.label(slot))
    }

    fn gate(&mut self, gate: &Gate, from: Vec<Signal<D>>) -> Result<Vec<Tensor<D>>> {
        let shape = |output: usize| self.circuit.shapes[gate.to[output]].as_slice();
        let mut from = self.unify(from)?.into_iter();
        let Some((first, origin)) = from.next() else {
            return Ok(match (&gate.op, self.role) {
                (Op::Restore(Some(values)), Role::Weights) => {
                    vec![Tensor::computed(values, self.dtype.unwrap_or(self.usual), shape(0))]
                }
                _ => vec![],
            });
        };
        let dtype = first.dtype;
        let one = |view| vec![Tensor { dtype, view }];
        Ok(match &gate.op {
            Op::Concat(dim) => {
                one(View::concat([first.view].into_iter().chain(from.map(|s| s.0.view)).collect(), *dim))
            }
            Op::Split(dim) => {
                let ends = (0..gate.to.len())
                    .scan(0, |end, part| Some(std::mem::replace(end, *end + shape(part)[*dim])..*end));
                ends.map(|range| first.with_view(first.view.slice(*dim, range))).collect()
            }
            Op::Reshape => one(first.view.reshape(shape(0)).map_err(|error| error.context(self.name(origin)))?),
            Op::Permute(order) => one(first.view.permute(order)),
            Op::Same => {
                let compare = |(copy, input)| Comparison { tensors: [first.clone(), copy], inputs: [origin, input] };
                self.comparisons.extend(from.map(compare));
                vec![first]
            }
            Op::Repeat => vec![first; gate.to.len()],
            Op::Trim(dim) => one(first.view.slice(*dim, 0..shape(0)[*dim])),
            Op::Pad(dim) => {
                let mut padding = shape(0).to_vec();
                padding[*dim] -= first.shape()[*dim];
                one(View::concat(vec![first.view, Tensor::<D>::zeros(dtype, &padding).view], *dim))
            }
            Op::Apply(step) => vec![self.apply(*step, first, origin)?],
            Op::Drop(_) | Op::Restore(_) => vec![],
        })
    }

    fn apply(&self, step: Step, tensor: Tensor<D>, origin: usize) -> Result<Tensor<D>> {
        match (self.role, step) {
            (Role::Moments, Step::Cast { .. } | Step::Add(_)) => Ok(tensor),
            (Role::Moments, _) => {
                Err(err!(Map, "the map scales {}, so its optimizer state no longer fits", self.name(origin))
                    .help("convert without --optimizer"))
            }
            _ if !tensor.dtype.is_castable() => {
                Err(err!(Map, "cannot {step}: {} is {}", self.name(origin), tensor.dtype)
                    .help("casts and arithmetic work on float64, float32, float16 and bfloat16"))
            }
            _ => Ok(tensor.then(step)),
        }
    }

    /// Gives tensors that meet in one gate one dtype, or refuses.
    fn unify(&self, signals: Vec<Signal<D>>) -> Result<Vec<Signal<D>>> {
        let Some([(a, first), (b, second)]) = signals.array_windows().find(|[a, b]| a.0.dtype != b.0.dtype) else {
            return Ok(signals);
        };
        match self.dtype {
            Some(to) if signals.iter().all(|signal| signal.0.dtype.is_castable()) => {
                Ok(signals.into_iter().map(|(tensor, origin)| (tensor.cast(to), origin)).collect())
            }
            _ => Err(err!(Map, "tensors of different dtypes would become one")
                .note(format!("{} is {}, and {} is {}", self.name(*first), a.dtype, self.name(*second), b.dtype))
                .help("choose one with --dtype")),
        }
    }
}
