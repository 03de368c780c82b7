//! A plan as its file has it. Released files have these shapes, so only optional fields may be added.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::circuit;
use super::file::PlanFile;
use crate::dtype::DType;
use crate::error::{Result, SourceFile};
use crate::stored::{Grid, Slot};
use crate::tensor;

#[derive(Serialize, Deserialize)]
pub struct Plan {
    map: String,
    file: Option<String>,
    sources: Vec<Source>,
    config: Value,
    mesh: Grid,
    settings: Map<String, Value>,
    choices: Map<String, Value>,
    reverse: bool,
    circuit: Option<Circuit>,
}

#[derive(Serialize, Deserialize)]
struct Source {
    name: String,
    text: String,
}

#[derive(Serialize, Deserialize)]
struct Circuit {
    inputs: Side,
    outputs: Side,
    shapes: Vec<Vec<u64>>,
    gates: Vec<Gate>,
    rules: Vec<Rule>,
    /// Since version 2. Here and in `Step`, a dtype is torch's name for it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    own_dtypes: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Side {
    mesh: Grid,
    tensors: Vec<(Slot, usize)>,
    objects: Vec<(Slot, Object)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Object {
    None,
    EmptyLayer,
}

#[derive(Serialize, Deserialize)]
struct Rule {
    location: String,
    text: String,
}

#[derive(Serialize, Deserialize)]
struct Gate {
    op: Op,
    from: Vec<usize>,
    to: Vec<usize>,
    rule: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Op {
    Concat(usize),
    Split(usize),
    Reshape,
    Permute(Vec<usize>),
    Same,
    Repeat,
    Trim(usize),
    Pad(usize),
    Apply(Step),
    Drop(Option<Vec<f64>>),
    Restore(Option<Vec<f64>>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Cast { from: Option<String>, to: Option<String> },
    Add(f64),
    Multiply(f64),
    Divide(f64),
}

impl Plan {
    pub fn new(plan: PlanFile) -> Self {
        let PlanFile { map, file, sources, config, mesh, settings, choices, reverse, circuit } = plan;
        let sources = sources.into_iter().map(|SourceFile { name, text }| Source { name, text }).collect();
        let circuit = circuit.as_deref().map(Circuit::new);
        Self { map, file, sources, config, mesh: mesh.into(), settings, choices, reverse, circuit }
    }

    pub fn load(self) -> Result<PlanFile> {
        let Self { map, file, sources, config, mesh, settings, choices, reverse, circuit } = self;
        let sources = sources.into_iter().map(|Source { name, text }| SourceFile { name, text }).collect();
        let circuit = circuit.map(Circuit::load).transpose()?.map(Arc::new);
        Ok(PlanFile { map, file, sources, config, mesh: mesh.load()?, settings, choices, reverse, circuit })
    }
}

impl Circuit {
    fn new(circuit: &circuit::Circuit) -> Self {
        let gate = |circuit::Gate { op, from, to, rule }| Gate { op: Op::new(op), from, to, rule };
        let rule = |circuit::RuleText { location, text }| Rule { location, text };
        Self {
            inputs: Side::new(&circuit.inputs),
            outputs: Side::new(&circuit.outputs),
            shapes: circuit.shapes.clone(),
            gates: circuit.gates.iter().cloned().map(gate).collect(),
            rules: circuit.rules.iter().cloned().map(rule).collect(),
            own_dtypes: circuit.own_dtypes.iter().map(|(name, dtype)| (name.clone(), dtype.to_string())).collect(),
        }
    }

    fn load(self) -> Result<circuit::Circuit> {
        let gate = |Gate { op, from, to, rule }| Ok(circuit::Gate { op: op.load()?, from, to, rule });
        let own_dtypes = self.own_dtypes.into_iter().map(|(name, dtype)| Ok((name, dtype.parse()?)));
        Ok(circuit::Circuit {
            inputs: self.inputs.load()?,
            outputs: self.outputs.load()?,
            shapes: self.shapes,
            gates: self.gates.into_iter().map(gate).collect::<Result<_>>()?,
            rules: self.rules.into_iter().map(|Rule { location, text }| circuit::RuleText { location, text }).collect(),
            own_dtypes: own_dtypes.collect::<Result<_>>()?,
        })
    }
}

impl Side {
    fn new(side: &circuit::Side) -> Self {
        let object = |object: &circuit::Object| match object {
            circuit::Object::None => Object::None,
            circuit::Object::EmptyLayer => Object::EmptyLayer,
        };
        Self {
            mesh: side.mesh.into(),
            tensors: side.tensors.iter().map(|(slot, wire)| (slot.into(), *wire)).collect(),
            objects: side.objects.iter().map(|(slot, kind)| (slot.into(), object(kind))).collect(),
        }
    }

    fn load(self) -> Result<circuit::Side> {
        let object = |object| match object {
            Object::None => circuit::Object::None,
            Object::EmptyLayer => circuit::Object::EmptyLayer,
        };
        Ok(circuit::Side {
            mesh: self.mesh.load()?,
            tensors: self.tensors.into_iter().map(|(slot, wire)| (slot.into(), wire)).collect(),
            objects: self.objects.into_iter().map(|(slot, kind)| (slot.into(), object(kind))).collect(),
        })
    }
}

impl Op {
    fn new(op: circuit::Op) -> Self {
        match op {
            circuit::Op::Concat(dim) => Self::Concat(dim),
            circuit::Op::Split(dim) => Self::Split(dim),
            circuit::Op::Reshape => Self::Reshape,
            circuit::Op::Permute(order) => Self::Permute(order),
            circuit::Op::Same => Self::Same,
            circuit::Op::Repeat => Self::Repeat,
            circuit::Op::Trim(dim) => Self::Trim(dim),
            circuit::Op::Pad(dim) => Self::Pad(dim),
            circuit::Op::Apply(step) => Self::Apply(Step::new(step)),
            circuit::Op::Drop(values) => Self::Drop(values),
            circuit::Op::Restore(values) => Self::Restore(values),
        }
    }

    fn load(self) -> Result<circuit::Op> {
        Ok(match self {
            Self::Concat(dim) => circuit::Op::Concat(dim),
            Self::Split(dim) => circuit::Op::Split(dim),
            Self::Reshape => circuit::Op::Reshape,
            Self::Permute(order) => circuit::Op::Permute(order),
            Self::Same => circuit::Op::Same,
            Self::Repeat => circuit::Op::Repeat,
            Self::Trim(dim) => circuit::Op::Trim(dim),
            Self::Pad(dim) => circuit::Op::Pad(dim),
            Self::Apply(step) => circuit::Op::Apply(step.load()?),
            Self::Drop(values) => circuit::Op::Drop(values),
            Self::Restore(values) => circuit::Op::Restore(values),
        })
    }
}

impl Step {
    fn new(step: tensor::Step) -> Self {
        let name = |dtype: Option<DType>| dtype.map(|dtype| dtype.to_string());
        match step {
            tensor::Step::Cast { from, to } => Self::Cast { from: name(from), to: name(to) },
            tensor::Step::Add(value) => Self::Add(value),
            tensor::Step::Multiply(factor) => Self::Multiply(factor),
            tensor::Step::Divide(factor) => Self::Divide(factor),
        }
    }

    fn load(self) -> Result<tensor::Step> {
        let dtype = |name: Option<String>| name.map(|name| name.parse::<DType>()).transpose();
        Ok(match self {
            Self::Cast { from, to } => tensor::Step::Cast { from: dtype(from)?, to: dtype(to)? },
            Self::Add(value) => tensor::Step::Add(value),
            Self::Multiply(factor) => tensor::Step::Multiply(factor),
            Self::Divide(factor) => tensor::Step::Divide(factor),
        })
    }
}
