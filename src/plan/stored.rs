//! A plan as its file has it. Released files have these shapes, so only optional fields may be added.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::file::PlanFile;
use super::{Shapes, circuit};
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
    /// Before version 3, a plan had this exactly if it had a layout.
    #[serde(default, skip_serializing)]
    circuit: Option<Circuit>,
    #[serde(default)]
    has_layout: bool,
}

#[derive(Serialize, Deserialize)]
struct Source {
    name: String,
    text: String,
}

#[derive(Deserialize)]
struct Circuit {
    inputs: Side,
    outputs: Side,
    shapes: Vec<Vec<u64>>,
    gates: Vec<Gate>,
    rules: Vec<Rule>,
    /// Since version 2. Here and in `Step`, a dtype is torch's name for it.
    #[serde(default)]
    own_dtypes: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Side {
    mesh: Grid,
    tensors: Vec<(Slot, usize)>,
    objects: Vec<(Slot, Object)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Object {
    None,
    EmptyLayer,
}

#[derive(Deserialize)]
struct Rule {
    location: String,
    text: String,
}

#[derive(Deserialize)]
struct Gate {
    op: Op,
    from: Vec<usize>,
    to: Vec<usize>,
    rule: usize,
}

#[derive(Deserialize)]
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

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Cast { from: Option<String>, to: Option<String> },
    Add(f64),
    Multiply(f64),
    Divide(f64),
}

impl Plan {
    pub fn new(plan: PlanFile) -> Self {
        let PlanFile { map, file, sources, config, mesh, settings, choices, reverse, has_layout, .. } = plan;
        let sources = sources.into_iter().map(|SourceFile { name, text, .. }| Source { name, text }).collect();
        Self { map, file, sources, config, mesh: mesh.into(), settings, choices, reverse, circuit: None, has_layout }
    }

    pub fn load(self) -> Result<PlanFile> {
        let Self { map, file, sources, config, mesh, settings, choices, reverse, circuit, has_layout } = self;
        let sources = sources.into_iter().map(|Source { name, text }| SourceFile::new(name, text)).collect();
        let (has_layout, mesh) = (has_layout || circuit.is_some(), mesh.load()?);
        let circuit = circuit.map(Circuit::load).transpose()?.map(Arc::new);
        Ok(PlanFile { map, file, sources, config, mesh, settings, choices, reverse, has_layout, circuit })
    }
}

impl Circuit {
    fn load(self) -> Result<circuit::Circuit> {
        let gate = |Gate { op, from, to, rule }| Ok(circuit::Gate::new(op.load()?, &from, &to, rule));
        let mut shapes = Shapes::default();
        self.shapes.iter().for_each(|shape| _ = shapes.push(shape));
        let own_dtypes = self.own_dtypes.into_iter().map(|(name, dtype)| Ok((name, dtype.parse()?)));
        Ok(circuit::Circuit {
            inputs: self.inputs.load()?,
            outputs: self.outputs.load()?,
            shapes,
            gates: self.gates.into_iter().map(gate).collect::<Result<_>>()?,
            rules: self.rules.into_iter().map(|Rule { location, text }| circuit::RuleText { location, text }).collect(),
            own_dtypes: own_dtypes.collect::<Result<_>>()?,
        })
    }
}

impl Side {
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
