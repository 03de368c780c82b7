//! Shows what a plan will do: rule by rule, for one element, or as a page of pictures.

mod html;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use serde::Serialize;

use super::table;
use crate::convert::{Input, Map, Options, Plan, Report, Way, pipeline};
use crate::dtype::DType;
use crate::error::{Result, printable};
use crate::io::Inputs;
use crate::plan::{Circuit, Gate, Op, Symbol, Wire};
use crate::tensor::Step;
use crate::text;
use crate::view::unravel;

pub enum Subject {
    Map(Map),
    Plan(Box<Plan>),
}

#[derive(Serialize)]
pub struct Explanation {
    title: String,
    /// The dtype that sizes are counted in.
    dtype: DType,
    rules: Vec<Section>,
    /// Of a plan: its layout's tensors, in the model's order.
    layout: Vec<LayoutTensor>,
    #[serde(skip)]
    circuit: Circuit,
}

#[derive(Serialize)]
struct LayoutTensor {
    name: String,
    shape: Vec<u64>,
    /// The dtype that it has under this name whatever the rest of the model has.
    own_dtype: Option<DType>,
}

/// One rule, shown on the first tensor that it is used for.
#[derive(Serialize)]
pub struct Section {
    rule: String,
    pub location: String,
    /// Why it cannot be undone exactly, if so.
    lossy: Option<&'static str>,
    pub tensors: usize,
    bytes: u64,
    steps: Vec<Line>,
}

#[derive(PartialEq, Serialize)]
struct Line {
    operation: String,
    shapes: Vec<Vec<u64>>,
}

impl Subject {
    pub fn open(path: &Path, folders: &[PathBuf]) -> Result<Self> {
        if Plan::is_at(path) {
            return Ok(Self::Plan(Box::new(Plan::read(path)?)));
        }
        Map::open_among(path, folders).map(Self::Map)
    }

    pub fn apply(&self, checkpoint: &Path, options: &Options) -> Result<Report> {
        match self {
            Self::Map(map) => map.apply(checkpoint, options),
            Self::Plan(plan) => plan.apply(checkpoint, options),
        }
    }
}

/// With a checkpoint, of the plan as it is bound to that one.
pub fn explain(subject: &Subject, checkpoint: Option<&Path>, options: &Options) -> Result<Explanation> {
    let map = match subject {
        Subject::Map(map) => map,
        Subject::Plan(plan) => &plan.map,
    };
    let (circuit, dtype) = match (checkpoint, subject) {
        (Some(path), _) => {
            let mut input = Input::open(path, options, Inputs::default())?;
            let way = if let Subject::Plan(plan) = subject { Way::Plan(plan) } else { Way::Map(map) };
            let options = &pipeline::prepare(&mut input, way, options)?;
            let dtype = input
                .checkpoint
                .weights
                .tensors
                .values()
                .max_by_key(|tensor| tensor.bytes())
                .map(|tensor| tensor.dtype);
            (pipeline::route(&input, way, options)?.circuit, dtype)
        }
        (None, Subject::Plan(plan)) => of_plan(plan, options)?,
        (None, Subject::Map(map)) => of_plan(
            &Plan::compile_on(
                map,
                options.config.as_ref().unwrap_or_default(),
                options.mesh,
                &options.axes,
                &options.set,
            )?,
            options,
        )?,
    };
    let dtype = options.dtype.or(dtype).unwrap_or(DType::F32);
    let title = format!("{}, from {} to {}", map.name, circuit.inputs.mesh, circuit.outputs.mesh);
    let layout = if let Subject::Plan(plan) = subject { layout_of(plan)? } else { vec![] };
    Ok(Explanation { title, dtype, rules: sections(&circuit, dtype), layout, circuit })
}

fn layout_of(plan: &Plan) -> Result<Vec<LayoutTensor>> {
    let Some(whole) = plan.whole()? else { return Ok(vec![]) };
    let describe = |(slot, wire): &(crate::Slot, Wire)| LayoutTensor {
        name: slot.name.clone(),
        shape: whole.shapes[*wire].clone(),
        own_dtype: whole.own_dtypes.get(&slot.name).copied(),
    };
    Ok(whole.inputs.tensors.iter().map(describe).collect())
}

fn of_plan(plan: &Plan, options: &Options) -> Result<(Circuit, Option<DType>)> {
    let outward = plan.whole()?.map(|whole| Circuit::clone(whole));
    let outward = outward.ok_or_else(|| {
        err!(Usage, "this map has no layout, so only a checkpoint tells its shapes").help("name one after the map")
    })?;
    let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| plan.config[key].as_str()?.parse().ok());
    Ok((if plan.gathers(options) { outward.inverse() } else { outward }, dtype))
}

fn describe(op: &Op) -> (String, Option<&'static str>) {
    match op {
        Op::Concat(dim) => (format!("join on axis {dim}"), None),
        Op::Split(dim) => (format!("split on axis {dim}"), None),
        Op::Reshape => ("reshape".into(), None),
        Op::Permute(order) => (format!("permute axes to {order:?}"), None),
        Op::Same => ("compare the copies, keep one".into(), None),
        Op::Repeat => ("copy".into(), None),
        Op::Trim(dim) => (format!("trim axis {dim}"), Some("padding is discarded")),
        Op::Pad(dim) => (format!("pad axis {dim} with zeros"), None),
        Op::Apply(step) => {
            (step.to_string(), (!matches!(step, Step::Cast { to: None, .. })).then_some("values are rounded"))
        }
        Op::Drop(_) => ("drop".into(), Some("the tensor is discarded")),
        Op::Restore(_) => ("compute".into(), None),
    }
}

pub fn sections(circuit: &Circuit, dtype: DType) -> Vec<Section> {
    let mut by_rule = IndexMap::<_, Vec<&Gate>>::new();
    let source = |gate: &Gate| (&circuit.rules[gate.rule].location, &circuit.rules[gate.rule].text);
    circuit.gates.iter().for_each(|gate| by_rule.entry(source(gate)).or_default().push(gate));
    by_rule.sort_by_cached_key(|_, gates| gates.iter().map(|gate| gate.rule).min());
    let bytes = |wires: &[Wire]| {
        wires
            .iter()
            .fold(0u64, |sum, &wire| sum.saturating_add(circuit.shapes[wire].iter().product::<u64>() * dtype.size()))
    };
    let shapes = |wires: &[Wire]| wires.iter().map(|&wire| circuit.shapes[wire].clone()).collect::<Vec<_>>();

    let mut sections: Vec<Section> = Vec::new();
    for ((location, rule), gates) in by_rule {
        let (example, mut steps) = (first_use(&gates), Vec::<Line>::new());
        steps.extend(
            Some(ends(&example).0)
                .filter(|inputs| !inputs.is_empty())
                .map(|inputs| Line { operation: "take".into(), shapes: shapes(&inputs) }),
        );
        for alike in example.chunk_by(|a, b| a.op == b.op && !a.to.iter().any(|wire| b.from.contains(wire))) {
            steps.push(Line {
                operation: describe(&alike[0].op).0,
                shapes: alike.iter().flat_map(|gate| shapes(&gate.to)).collect(),
            });
        }
        let ((inputs, outputs), lossy) = (ends(&gates), gates.iter().find_map(|gate| describe(&gate.op).1));
        let tensors = if outputs.is_empty() { inputs.len() } else { outputs.len() };
        sections.push(Section {
            rule: rule.clone(),
            location: location.clone(),
            lossy,
            tensors,
            bytes: bytes(&outputs),
            steps,
        });
    }
    // Tensors that pass through no gate.
    let inputs: HashMap<Wire, &str> =
        circuit.inputs.tensors.iter().map(|(slot, wire)| (*wire, slot.name.as_str())).collect();
    let mut renamed = IndexMap::<String, Vec<Wire>>::new();
    for (from, to, wire) in
        circuit.outputs.tensors.iter().filter_map(|(slot, wire)| Some((*inputs.get(wire)?, &slot.name, *wire)))
    {
        let rule =
            if from == to { text::folded(from) } else { format!("{} -> {}", text::folded(from), text::folded(to)) };
        renamed.entry(rule).or_default().push(wire);
    }
    sections.extend(renamed.into_iter().map(|(rule, wires)| {
        let steps = vec![Line { operation: "copy as it is".into(), shapes: shapes(&wires[..1]) }];
        Section { rule, location: String::new(), lossy: None, tensors: wires.len(), bytes: bytes(&wires), steps }
    }));
    sections
}

/// The wires that enter and leave a set of gates.
fn ends(gates: &[&Gate]) -> (Vec<Wire>, Vec<Wire>) {
    let (from, to): (Vec<Wire>, Vec<Wire>) = (
        gates.iter().flat_map(|gate| gate.from.clone()).collect(),
        gates.iter().flat_map(|gate| gate.to.clone()).collect(),
    );
    let only =
        |these: &[Wire], those: HashSet<&Wire>| these.iter().filter(|wire| !those.contains(wire)).copied().collect();
    (only(&from, to.iter().collect()), only(&to, from.iter().collect()))
}

/// The gates that are connected to the first.
fn first_use<'a>(gates: &[&'a Gate]) -> Vec<&'a Gate> {
    let mut wires: HashSet<Wire> = gates[0].from.iter().chain(&gates[0].to).copied().collect();
    let touches =
        |gate: &Gate, wires: &HashSet<Wire>| gate.from.iter().chain(&gate.to).any(|wire| wires.contains(wire));
    loop {
        let known = wires.len();
        for gate in gates.iter().chain(gates.iter().rev()) {
            if touches(gate, &wires) {
                wires.extend(gate.from.iter().chain(&gate.to));
            }
        }
        if wires.len() == known {
            return gates.iter().copied().filter(|gate| touches(gate, &wires)).collect();
        }
    }
}

impl Line {
    /// "4 x [8, 32]".
    fn shown(&self) -> String {
        let runs = self
            .shapes
            .chunk_by(|a, b| a == b)
            .map(|run| if run.len() > 1 { format!("{} x {:?}", run.len(), run[0]) } else { format!("{:?}", run[0]) });
        text::list(runs, 6)
    }
}

impl Section {
    pub fn table_of_steps(&self) -> String {
        table(&self.steps.iter().map(|line| vec![format!("    {}", line.operation), line.shown()]).collect::<Vec<_>>())
    }

    fn verdict(&self) -> String {
        let exactness = self.lossy.map_or("exact".into(), |why| format!("lossy: {why}"));
        format!("{}, {} written; {exactness}", text::count(self.tensors, "tensor"), text::size(self.bytes))
    }
}

#[derive(Serialize)]
pub struct Origins {
    /// One for each rank that has the tensor.
    origins: Vec<Origin>,
}

#[derive(Serialize)]
struct Origin {
    output: String,
    index: Vec<u64>,
    /// Nothing for padding and computed values.
    input: Option<(String, Vec<u64>)>,
    steps: Vec<String>,
}

impl Explanation {
    /// Where an element such as `lm_head.weight[3,5]` comes from.
    pub fn trace(&self, element: &str) -> Result<Origins> {
        let parsed = element.trim().strip_suffix(']').and_then(|rest| rest.rsplit_once('['));
        let index = |list: &str| {
            list.split(',')
                .filter(|at| !at.trim().is_empty())
                .map(|at| at.trim().parse().ok())
                .collect::<Option<Vec<u64>>>()
        };
        let parsed = parsed.and_then(|(name, list)| Some((name, index(list)?)));
        let (name, index) = parsed.ok_or_else(|| {
            err!(Usage, "cannot read `{element}` as an element").help("write it as in 'lm_head.weight[3,5]'")
        })?;
        let (circuit, mut origins) = (&self.circuit, Vec::new());
        for (slot, tensor) in circuit.symbolic()?.into_iter().filter(|(slot, _)| slot.name == name) {
            let is_inside =
                index.len() == tensor.shape().len() && index.iter().zip(tensor.shape()).all(|(at, size)| at < size);
            let found = is_inside.then(|| tensor.view.locate(&index)).flatten();
            let (term, offset) = found
                .ok_or_else(|| err!(Usage, "{name} has the shape {:?}, and so no element {index:?}", tensor.shape()))?;
            let input = if let Symbol::Input(input) = term.data { Some(&circuit.inputs.tensors[input]) } else { None };
            let input =
                input.map(|(slot, wire)| (circuit.inputs.mesh.label(slot), unravel(offset, &circuit.shapes[*wire])));
            let steps = term
                .steps
                .iter()
                .filter(|step| **step != Step::Cast { from: None, to: Some(DType::F32) })
                .map(Step::to_string)
                .collect();
            origins.push(Origin { output: circuit.outputs.mesh.label(slot), index: index.clone(), input, steps });
        }
        if origins.is_empty() {
            return Err(err!(Usage, "the plan writes no {name}")
                .help(text::suggest(name, circuit.outputs.tensors.iter().map(|(slot, _)| slot.name.as_str()))));
        }
        Ok(Origins { origins })
    }
}

impl fmt::Display for Origins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |origin: &Origin| {
            let input =
                origin.input.as_ref().map_or("padding, or a value that the map computes".into(), |(name, index)| {
                    format!("{name} {index:?}")
                });
            printable(&format!(
                "{} {:?} is {input}{}",
                origin.output,
                origin.index,
                origin.steps.iter().map(|step| format!(", then {step}")).collect::<String>()
            ))
        };
        f.write_str(&self.origins.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.rules.iter().fold(0u64, |sum, section| sum.saturating_add(section.bytes));
        write!(f, "{}: {} as {}", printable(&self.title), text::size(total), self.dtype)?;
        for section in &self.rules {
            let place = if section.location.is_empty() {
                String::new()
            } else {
                format!(" ({})", printable(&section.location))
            };
            write!(
                f,
                "\n\n{}\n  {}{place}\n{}",
                printable(&section.rule),
                section.verdict(),
                section.table_of_steps()
            )?;
        }
        Ok(())
    }
}
