//! A plan's operations as a circuit: wires are tensors of known shape, and every gate has an inverse.
//!
//! Each wire is produced once and consumed once, and each gate accounts for every element on both of
//! its sides. So [`Circuit::validate`] proves, from shapes alone, that every output element is written
//! once and every input element is read or dropped.

use std::hash::{DefaultHasher, Hash, Hasher};

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{OwnDtypes, Shapes};
use crate::error::Result;
use crate::limits;
use crate::mesh::{Grid, Rank, Slot};
use crate::tensor::Step;
use crate::view::inverse_order;

pub type Wire = usize;
pub type Wires = SmallVec<[Wire; 2]>;

/// Sizes come from the shapes of the gate's wires.
#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    Concat(usize),
    Split(usize),
    Reshape,
    Permute(Vec<usize>),
    /// Replicas in, which must be equal, and one tensor out.
    Same,
    Repeat,
    Trim(usize),
    Pad(usize),
    Apply(Step),
    /// With the values that its inverse computes, if the map gives them.
    Drop(Option<Vec<f64>>),
    Restore(Option<Vec<f64>>),
}

impl Op {
    pub fn inverse(self) -> Self {
        match self {
            Self::Concat(dim) => Self::Split(dim),
            Self::Split(dim) => Self::Concat(dim),
            Self::Reshape => Self::Reshape,
            Self::Permute(order) => Self::Permute(inverse_order(&order)),
            Self::Same => Self::Repeat,
            Self::Repeat => Self::Same,
            Self::Trim(dim) => Self::Pad(dim),
            Self::Pad(dim) => Self::Trim(dim),
            Self::Apply(step) => Self::Apply(step.inverse()),
            Self::Drop(values) => Self::Restore(values),
            Self::Restore(values) => Self::Drop(values),
        }
    }

    fn conserves(&self, from: &[&[u64]], to: &[&[u64]]) -> bool {
        let agree_off = |dim: usize, a: &[u64], b: &[u64]| {
            a.len() == b.len() && dim < a.len() && (0..a.len()).all(|axis| axis == dim || a[axis] == b[axis])
        };
        match (self, from, to) {
            (Self::Concat(dim), parts @ [_, ..], [whole]) | (Self::Split(dim), [whole], parts @ [_, ..]) => {
                parts.iter().all(|part| agree_off(*dim, part, whole))
                    && parts.iter().try_fold(0u64, |sum, part| sum.checked_add(part[*dim])) == Some(whole[*dim])
            }
            (Self::Reshape, [a], [b]) => a.iter().product::<u64>() == b.iter().product::<u64>(),
            (Self::Permute(order), [a], [b]) => {
                (order.len(), b.len()) == (a.len(), a.len())
                    && (0..a.len()).all(|axis| order.contains(&axis))
                    && order.iter().zip(*b).all(|(&axis, size)| a[axis] == *size)
            }
            (Self::Same, copies @ [_, ..], [one]) | (Self::Repeat, [one], copies @ [_, ..]) => {
                copies.iter().all(|copy| copy == one)
            }
            (Self::Trim(dim), [long], [short]) | (Self::Pad(dim), [short], [long]) => {
                agree_off(*dim, short, long) && short[*dim] <= long[*dim]
            }
            (Self::Apply(step), [a], [b]) => a == b && step.result(crate::DType::F32).is_castable(),
            (Self::Drop(_), [_], []) => true,
            (Self::Restore(Some(values)), [], [shape]) => values.len() as u64 == shape.iter().product::<u64>(),
            _ => false,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Gate {
    pub op: Op,
    pub from: Wires,
    pub to: Wires,
    /// An index into [`Circuit::rules`].
    pub rule: usize,
}

impl Gate {
    pub fn new(op: Op, from: &[Wire], to: &[Wire], rule: usize) -> Self {
        Self { op, from: from.into(), to: to.into(), rule }
    }
}

/// An entry of a state dict that is not a tensor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Object {
    None,
    /// A pipeline layer without tensors, which still has a file.
    EmptyLayer,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Side {
    pub mesh: Grid,
    pub tensors: Vec<(Slot, Wire)>,
    pub objects: Vec<(Slot, Object)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RuleText {
    pub location: String,
    pub text: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Circuit {
    pub inputs: Side,
    pub outputs: Side,
    pub shapes: Shapes,
    /// In an order in which they can run.
    pub gates: Vec<Gate>,
    pub rules: Vec<RuleText>,
    /// Of its outputs.
    pub own_dtypes: OwnDtypes,
}

impl Circuit {
    pub fn wire(&mut self, shape: &[u64]) -> Wire {
        self.shapes.push(shape)
    }

    /// Drops all other outputs.
    pub fn keep_outputs(&mut self, is_wanted: impl Fn(&Slot) -> bool) {
        let rule = self.rule("another rank's");
        for (_, wire) in self.outputs.tensors.extract_if(.., |(slot, _)| !is_wanted(slot)) {
            self.gates.push(Gate::new(Op::Drop(None), &[wire], &[], rule));
        }
        self.outputs.objects.retain(|(slot, _)| is_wanted(slot));
    }

    /// Carries a tensor from `from` to each of `to`, unchanged. All of `from` must be equal.
    pub fn pass_through(&mut self, from: Vec<Slot>, to: Vec<Slot>, shape: &[u64], why: &str) {
        let rule = self.rule(why);
        let mut wires = |n: usize| (0..n).map(|_| self.wire(shape)).collect::<Vec<_>>();
        let (inputs, middle, outputs) = (wires(from.len()), wires(1), wires(to.len()));
        self.inputs.tensors.extend(from.into_iter().zip(inputs.iter().copied()));
        self.outputs.tensors.extend(to.into_iter().zip(outputs.iter().copied()));
        self.gates.push(Gate::new(Op::Same, &inputs, &middle, rule));
        self.gates.push(Gate::new(Op::Repeat, &middle, &outputs, rule));
    }

    /// Takes in a tensor, and leaves it out.
    pub fn discard(&mut self, slot: Slot, shape: &[u64], why: &str) {
        let (rule, wire) = (self.rule(why), self.wire(shape));
        self.inputs.tensors.push((slot, wire));
        self.gates.push(Gate::new(Op::Drop(None), &[wire], &[], rule));
    }

    /// The index of a rule that comes from an option and not from a map.
    fn rule(&mut self, why: &str) -> usize {
        self.rules.iter().position(|rule| rule.text == why).unwrap_or_else(|| {
            self.rules.push(RuleText { location: "options".into(), text: why.into() });
            self.rules.len() - 1
        })
    }

    pub fn inverse(self) -> Self {
        let flip = |gate: Gate| Gate { op: gate.op.inverse(), from: gate.to, to: gate.from, rule: gate.rule };
        Self {
            inputs: self.outputs,
            outputs: self.inputs,
            gates: self.gates.into_iter().rev().map(flip).collect(),
            own_dtypes: OwnDtypes::new(),
            ..self
        }
    }

    /// This circuit, feeding `next`.
    pub fn then(mut self, mut next: Self) -> Result<Self> {
        let made: HashMap<Slot, Wire> = std::mem::take(&mut self.outputs.tensors).into_iter().collect();
        let mut renamed: Vec<Wire> = (self.shapes.len()..self.shapes.len() + next.shapes.len()).collect();
        for (slot, wire) in &next.inputs.tensors {
            match made.get(slot) {
                Some(&from) if self.shapes[from] == next.shapes[*wire] => renamed[*wire] = from,
                other => {
                    let found = other.map_or("nothing".into(), |&from| format!("{:?}", self.shapes[from]));
                    let needed = &next.shapes[*wire];
                    return Err(err!(Map, "the output needs {} as {needed:?}, but the input gives {found}", slot.name)
                        .help("--set changes only the output; to correct the input's config, use --from-set"));
                }
            }
        }
        if made.len() != next.inputs.tensors.len() {
            let wanted: HashSet<&Slot> = next.inputs.tensors.iter().map(|(slot, _)| slot).collect();
            let lost = made.keys().filter(|slot| !wanted.contains(slot)).map(|slot| slot.name.as_str());
            return Err(err!(Map, "the output has no place for {}", crate::text::list_folded(lost, 4))
                .help("--set changes only the output; to correct the input's config, use --from-set"));
        }
        for gate in &mut next.gates {
            gate.from.iter_mut().chain(&mut gate.to).for_each(|wire| *wire = renamed[*wire]);
            gate.rule += self.rules.len();
        }
        // The later gates are usually far more, and stay where they are.
        next.gates.splice(0..0, self.gates);
        self.gates = next.gates;
        next.shapes.iter().for_each(|shape| _ = self.shapes.push(shape));
        self.rules.extend(next.rules);
        self.own_dtypes = next.own_dtypes;
        self.outputs = next.outputs;
        self.outputs.tensors.iter_mut().for_each(|(_, wire)| *wire = renamed[*wire]);
        Ok(self)
    }

    pub fn validate(&self) -> Result<()> {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            Unused,
            Live,
            Consumed,
        }
        let broken = |what: &str| err!(Map, "the plan is inconsistent: {what}").help("compile it again");
        self.shapes.distinct().try_for_each(|shape| limits::elements(shape).map(drop))?;
        for side in [&self.inputs, &self.outputs] {
            let mesh = side.mesh.checked()?;
            let processes: HashSet<Rank> = mesh.processes().collect();
            let exists = |rank: Rank| rank.vp < mesh.vp && processes.contains(&Rank { vp: 0, ..rank });
            let mut slots = side.tensors.iter().map(|(slot, _)| slot).chain(side.objects.iter().map(|(slot, _)| slot));
            let mut seen =
                HashSet::with_capacity_and_hasher(side.tensors.len() + side.objects.len(), Default::default());
            if let Some(slot) = slots.find(|slot| !exists(slot.rank) || !seen.insert(*slot)) {
                return Err(broken(&format!("{} is listed twice, or on a rank that does not exist", slot.name)));
            }
        }
        if !self.own_dtypes.values().all(|dtype| dtype.is_castable()) {
            return Err(broken("a tensor has a dtype that cannot be cast to"));
        }
        let mut states = vec![State::Unused; self.shapes.len()];
        let mut advance = |wire: Wire, from: State, to: State| match states.get_mut(wire) {
            Some(state) if *state == from => {
                *state = to;
                Ok(self.shapes[wire].as_slice())
            }
            _ => Err(broken("a tensor is not made once and used once")),
        };
        self.inputs.tensors.iter().try_for_each(|(_, wire)| advance(*wire, State::Unused, State::Live).map(drop))?;
        for gate in &self.gates {
            let from = gate
                .from
                .iter()
                .map(|&wire| advance(wire, State::Live, State::Consumed))
                .collect::<Result<SmallVec<[_; 8]>>>()?;
            let to = gate
                .to
                .iter()
                .map(|&wire| advance(wire, State::Unused, State::Live))
                .collect::<Result<SmallVec<[_; 8]>>>()?;
            if !gate.op.conserves(&from, &to) || gate.rule >= self.rules.len() {
                return Err(broken(&format!("{:?} does not lead from {from:?} to {to:?}", gate.op)));
            }
        }
        self.outputs.tensors.iter().try_for_each(|(_, wire)| advance(*wire, State::Live, State::Consumed).map(drop))?;
        if states.contains(&State::Live) { Err(broken("a tensor is neither written nor dropped")) } else { Ok(()) }
    }

    /// Equal for circuits with the same wires and gates, wherever their rules were written.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.inputs.tensors, &self.outputs.tensors, &self.shapes).hash(&mut hasher);
        for Gate { op, from, to, .. } in &self.gates {
            (std::mem::discriminant(op), from, to).hash(&mut hasher);
            match op {
                Op::Concat(dim) | Op::Split(dim) | Op::Trim(dim) | Op::Pad(dim) => dim.hash(&mut hasher),
                Op::Permute(order) => order.hash(&mut hasher),
                Op::Apply(_) | Op::Restore(_) => format!("{op:?}").hash(&mut hasher),
                Op::Reshape | Op::Same | Op::Repeat | Op::Drop(_) => {}
            }
        }
        hasher.finish()
    }

    /// The inputs that are dropped, in order.
    pub fn dropped(&self) -> impl Iterator<Item = &Slot> {
        let drops = self.gates.iter().filter(|gate| matches!(gate.op, Op::Drop(_)));
        let wires: HashSet<Wire> = drops.map(|gate| gate.from[0]).collect();
        self.inputs.tensors.iter().filter(move |(_, wire)| wires.contains(wire)).map(|(slot, _)| slot)
    }
}
