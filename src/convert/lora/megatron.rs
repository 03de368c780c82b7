//! Megatron-Bridge's adapters, which are for fused weights. Each follows its weight back through the model's map.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::adapter::{Adapter, Update, unexplained_error};
use super::settings::{self, Settings};
use crate::compile::{self, Facts};
use crate::convert::identify::{maps_for, no_map};
use crate::convert::patches::{Line, Patch, node_of, patches, piece_of};
use crate::convert::reading::framework;
use crate::convert::{Options, SearchPath};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::{Stored, config};
use crate::io::Inputs;
use crate::mesh::Grid;
use crate::plan::{Casting, Circuit, Role};
use crate::runtime::node::{Formula, Node};
use crate::store::Checkpoint;
use crate::tensor::{Step, Tensor};
use crate::view::View;

const FRAMEWORK: &str = "megatron";
/// What `CanonicalLoRA` calls the parts of a fused weight, each with its place among them.
const PARTS: [(&str, usize); 5] =
    [("adapter_q", 0), ("adapter_k", 1), ("adapter_v", 2), ("adapter_gate", 0), ("adapter_up", 1)];

/// The module, the part of it if it has several adapters, and whether the tensor is B.
fn parse(name: &str) -> Option<(&str, Option<&str>, bool)> {
    let (module, rest) = name.strip_suffix(".weight")?.split_once(".adapter.")?;
    let (part, factor) = rest.split_once('.').map_or((None, rest), |(part, factor)| (Some(part), factor));
    let is_known = part.is_none_or(|part| PARTS.iter().any(|(known, _)| *known == part));
    (is_known && ["linear_in", "linear_out"].contains(&factor)).then_some((module, part, factor == "linear_out"))
}

pub fn is_factor(name: &str) -> bool {
    parse(name).is_some()
}

/// The A and B of each matrix of one fused weight, by part.
type Stacks<'a> = IndexMap<Option<&'a str>, Update>;

/// The adapter under the layout's names, and its settings.
pub fn translate(checkpoint: &Checkpoint, inputs: &Inputs, options: &Options) -> Result<(Adapter, Settings)> {
    let others: Vec<&str> = checkpoint.weights.names().filter(|name| !is_factor(name)).collect();
    if !others.is_empty() {
        return Err(unexplained_error(others));
    }
    if checkpoint.mesh != Grid::WHOLE || !checkpoint.config.is_object() {
        return Err(err!(Usage, "Megatron's adapters are read from torch_dist, with the config of their model")
            .help("name the Hugging Face model that training started from with --base"));
    }
    let run = checkpoint.surroundings.file("run_config.yaml").map(|file| config::read(&file, inputs)).transpose()?;
    let run = run.unwrap_or_default();
    let mut stated = match &options.adapter_config {
        Some(stated) => stated.clone(),
        None => stated_by(&run["peft"])?,
    };
    let rank = Settings::new(stated.clone())?.stated["r"].as_f64().unwrap_or_default() as u64;

    let mut modules = IndexMap::<String, Stacks>::new();
    for (slot, tensor) in &checkpoint.weights.tensors {
        let Some((module, part, is_b)) = parse(&slot.name) else { continue };
        let update = modules.entry(format!("{module}.weight")).or_default().entry(part).or_default();
        update.module = module.into();
        *if is_b { &mut update.b } else { &mut update.a } = Some(tensor.clone());
    }
    check_experts(modules.keys(), checkpoint, &run)?;
    let circuit = inward_circuit(checkpoint, &modules.keys().map(String::as_str).collect(), options)?;
    let mut follower = Follower { marks: HashMap::new(), rank, tp: checkpoint.degrees.tp.into() };
    let updates = follower.run(&circuit, &modules)?;

    let parameters: IndexSet<&String> = updates.iter().filter_map(|(_, parameter)| parameter.as_ref()).collect();
    // Only by these short names does PEFT know separate experts for the fused ones of a loaded model. Any further
    // module that they fit gets a B of zeros.
    let modules = updates.iter().filter(|(_, parameter)| parameter.is_none()).map(|(update, _)| &update.module);
    stated["target_modules"] = json!(modules.filter_map(|module| module.rsplit('.').next()).collect::<IndexSet<_>>());
    stated["target_parameters"] = json!((!parameters.is_empty()).then_some(parameters));
    let adapter = Adapter { updates: updates.into_iter().map(|(update, _)| update).collect(), ..Adapter::default() };
    Ok((adapter, Settings::new(stated)?))
}

/// PEFT's settings for the `peft` section of `run_config.yaml`.
fn stated_by(section: &Value) -> Result<Value> {
    let Some(class) = section["_target_"].as_str() else { return Err(settings::missing()) };
    if !class.ends_with("LoRA") || section["experts_shared_outer_loras"] == true {
        return Err(err!(Usage, "mapc does not handle an adapter of {class}, or with experts_shared_outer_loras")
            .help("merge it with Megatron-Bridge"));
    }
    Ok(json!({"r": section["dim"], "lora_alpha": section["alpha"], "task_type": "CAUSAL_LM"}))
}

/// Where experts are split, each rank multiplies only its own shares of their second factors.
fn check_experts<'a>(mut names: impl Iterator<Item = &'a String>, checkpoint: &Checkpoint, run: &Value) -> Result<()> {
    let stated = run["model"]["expert_tensor_parallel_size"].as_u64();
    let degree = stated.or(checkpoint.degrees.degree("etp").map(u64::from)).unwrap_or(checkpoint.degrees.tp.into());
    let error = |name| {
        err!(
            Usage,
            "the adapter of {name} was trained with the experts split {degree} ways, and is not its factors' product"
        )
        .help("use it in Megatron at those degrees, or train with expert_tensor_parallel_size 1")
    };
    Error::all(names.find(|name| degree > 1 && name.contains(".experts.linear_fc2")).map(error))
}

/// The way to the layout from the form of Megatron's model that has all of `weights`.
fn inward_circuit(checkpoint: &Checkpoint, weights: &IndexSet<&str>, options: &Options) -> Result<Circuit> {
    let search = SearchPath::open(&options.maps)?;
    let programs = maps_for(&checkpoint.config, &search, options)?;
    let program = programs.iter().find(|program| framework(program.name()) == FRAMEWORK);
    let program = program.ok_or_else(|| no_map(FRAMEWORK, &checkpoint.config, &programs))?;
    let format = Some(checkpoint.store.traits().name);
    let facts = Facts { config: &checkpoint.config, settings: &options.from_set, format, ..Facts::default() };
    let found = compile::find_form(program, facts, |circuit| {
        let present = circuit.outputs.tensors.iter().filter(|(slot, _)| weights.contains(slot.name.as_str()));
        (present.count() == weights.len()).then(|| circuit.clone().inverse())
    })?;
    found.ok_or_else(|| {
        err!(Map: MissingTensor, "{} does not have all of {}", program.name(), crate::text::list_folded(weights.iter().copied(), 6))
            .help("check that --base is the model that the adapter was trained on")
    })
}

/// One matrix of a fused weight, which a node that is never computed stands for.
struct Mark {
    /// By the part's place, or one for the whole.
    factors: Vec<Option<[Stored; 2]>>,
    has_parts: bool,
    /// The first row of each matrix that it is split into.
    first_rows: Vec<u64>,
}

struct Follower {
    marks: HashMap<usize, Mark>,
    rank: u64,
    tp: u64,
}

impl Follower {
    /// Each with the name of its tensor, if that is not a module's weight.
    fn run(&mut self, circuit: &Circuit, modules: &IndexMap<String, Stacks>) -> Result<Vec<(Update, Option<String>)>> {
        let mut inputs = Vec::new();
        for (slot, wire) in &circuit.inputs.tensors {
            let shape = &circuit.shapes[*wire];
            inputs.push(Some(match modules.get(&slot.name) {
                Some(stacks) => self.mark(&slot.name, shape, stacks)?,
                None => Tensor::zeros(DType::F32, shape),
            }));
        }
        let casting = Casting { dtype: Some(DType::F32), ..Casting::default() };
        let outputs = circuit.lower(inputs, Role::Weights, &casting)?.outputs;
        let mut adapted = Vec::new();
        for ((slot, _), tensor) in circuit.outputs.tensors.iter().zip(&outputs) {
            let is_marked = |tensor: &&Stored| tensor.view.pieces.iter().any(|piece| node_of(&piece.source).is_some());
            let Some(tensor) = tensor.as_ref().filter(is_marked) else { continue };
            let mut matrices = BTreeMap::<u64, Vec<Patch>>::new();
            for patch in patches(tensor).map_err(|why| cannot_follow(&slot.name, why))? {
                matrices.entry(patch.matrix).or_default().push(patch);
            }
            for patches in matrices.values() {
                let mark = self.marks.get_mut(&Arc::as_ptr(patches[0].node).addr());
                mark.into_iter().for_each(|mark| mark.first_rows.push(first_row(patches)));
            }
            adapted.push((&slot.name, tensor.shape(), matrices));
        }

        let mut updates = Vec::new();
        for (name, shape, matrices) in adapted {
            let pairs = matrices.values().map(|patches| self.factors(name, shape, patches));
            let Some(pairs) = pairs.collect::<Result<Option<Vec<_>>>>()? else { continue };
            updates.push(match (name.strip_suffix(".weight"), &pairs[..]) {
                (Some(module), [[a, b]]) if shape.len() == 2 => (
                    Update { module: module.into(), a: Some(a.clone()), b: Some(b.clone()), ..Update::default() },
                    None,
                ),
                _ => (for_experts(name, pairs)?, Some(name.clone())),
            });
        }
        // PEFT wraps a module once for each of its parameters, the first innermost.
        for index in (1..updates.len()).rev() {
            if updates[index - 1].0.module == updates[index].0.module {
                updates[index - 1].0.depth = updates[index].0.depth + 1;
            }
        }
        Ok(updates)
    }

    fn mark(&mut self, name: &str, shape: &[u64], stacks: &Stacks) -> Result<Stored> {
        let (leading, size) = shape.split_at(shape.len().saturating_sub(2));
        let mut matrices = Vec::new();
        for index in 0..leading.iter().product() {
            let mut mark = Mark { factors: vec![None; 3], has_parts: !stacks.contains_key(&None), first_rows: vec![] };
            for (part, update) in stacks {
                let fits = |stack: &&Stored| {
                    stack.dtype.is_castable()
                        && stack.bytes() > 0
                        && stack.shape().len() == shape.len()
                        && stack.shape().starts_with(leading)
                };
                let (Some(a), Some(b), &[_, _]) =
                    (update.a.as_ref().filter(fits), update.b.as_ref().filter(fits), size)
                else {
                    return Err(misfit(name, shape));
                };
                let place = PARTS.iter().find(|(known, _)| Some(*known) == *part).map_or(0, |(_, place)| *place);
                let (a, mut b) = (a.matrix(index)?, b.matrix(index)?);
                if matches!(*part, Some("adapter_gate" | "adapter_up")) {
                    b = without_gated_split(b, self.tp).map_err(|_| misfit(name, shape))?;
                }
                if a.shape() != [b.shape()[1], size[1]] || part.is_none() && b.shape()[0] != size[0] {
                    return Err(misfit(name, shape));
                }
                mark.factors[place] = Some(at_rank(name, [a, b], self.rank)?);
            }
            let node = Node::new(&name.into(), [size[0], size[1]], Formula::Copy, vec![], DType::F32);
            self.marks.insert(Arc::as_ptr(&node).addr(), mark);
            matrices.push(node.result(0));
        }
        Tensor::stack(matrices, shape)
    }

    /// A and B for one matrix of an output: whatever was done to its columns is done to A, and to its rows, to B.
    fn factors(&self, name: &str, shape: &[u64], patches: &[Patch]) -> Result<Option<[Stored; 2]>> {
        let first = &patches[0];
        let (rows, columns) = if first.is_transposed { (1, 0) } else { (0, 1) };
        let is_like_first = |patch: &Patch| {
            Arc::ptr_eq(patch.node, first.node)
                && patch.is_transposed == first.is_transposed
                && patch.lines[columns] == first.lines[columns]
        };
        let mark = self.marks.get(&Arc::as_ptr(first.node).addr()).filter(|_| patches.iter().all(is_like_first));
        let mark = mark.ok_or_else(|| cannot_follow(name, "joins it of several adapted weights"))?;
        let size = &shape[shape.len() - 2..];
        if mark.has_parts {
            let place = mark.first_rows.iter().filter(|row| **row < first_row(patches)).count();
            let factors = mark.factors.get(place).cloned().flatten();
            let fits = |[_, b]: &[Stored; 2]| b.shape()[0] == size[rows] && mark.first_rows.len() > 1;
            return if factors.iter().all(fits) { Ok(factors) } else { Err(misfit(name, shape)) };
        }
        let Some([a, b]) = &mark.factors[0] else { return Ok(None) };
        let all = Line::run(0, 0, self.rank);
        let taken = |factor: &Stored, pieces, size: [u64; 2]| {
            factor.with_view(View { shape: vec![1, size[0], size[1]], pieces }).reshape(&size)
        };
        let of_rows = patches.iter().map(|patch| piece_of(b, [&patch.lines[rows], &all], 0)).collect();
        let of_columns = vec![piece_of(a, [&all, &first.lines[columns]], 0)];
        Ok(Some([taken(a, of_columns, [self.rank, size[columns]])?, taken(b, of_rows, [size[rows], self.rank])?]))
    }
}

fn first_row(patches: &[Patch]) -> u64 {
    patches.iter().map(|patch| patch.lines[usize::from(patch.is_transposed)].source).min().unwrap_or(0)
}

fn cannot_follow(name: &str, why: &str) -> Error {
    err!(Usage, "the adapter of {name} cannot follow it, since the map {why}").help("merge it with Megatron-Bridge")
}

fn misfit(name: &str, shape: &[u64]) -> Error {
    err!(Map: WrongShape, "the adapter of {name} does not fit its shape, {shape:?}")
        .help("check that --base is the model that the adapter was trained on")
}

/// Bridge saves the B of a lone gate or up projection as if each rank's share had both.
fn without_gated_split(b: Stored, tp: u64) -> Result<Stored> {
    let shape = b.shape().to_vec();
    if !shape[0].is_multiple_of(2 * tp) {
        return if tp == 1 { Ok(b) } else { Err(err!(Map, "its rows are not in halves")) };
    }
    let halves = b.reshape(&[2, tp, shape[0] / (2 * tp), shape[1]])?;
    halves.with_view(halves.view.clone().permute(&[1, 0, 2, 3])).reshape(&shape)
}

/// Experts may have a lower rank, and so a larger scale. Filled up with zeros and scaled, they need no settings of their own.
fn at_rank(name: &str, [a, b]: [Stored; 2], rank: u64) -> Result<[Stored; 2]> {
    let own = a.shape()[0];
    if own == rank {
        return Ok([a, b]);
    }
    if own > rank || !name.contains(".experts.") {
        return Err(err!(Usage, "the adapter of {name} has rank {own}, and its config says {rank}")
            .help("the config may be another run's; give the right one with --adapter-config"));
    }
    let padded = |factor: Stored| {
        let zeros = Tensor::zeros(factor.dtype, &[rank - own, factor.shape()[1]]);
        let shape = [rank, factor.shape()[1]];
        Tensor::stack(vec![factor, zeros], &shape)
    };
    let b = b.cast(DType::F32).then(Step::Multiply(rank as f64 / own as f64));
    Ok([padded(a)?, padded(b.transposed())?.transposed()])
}

/// PEFT's form for a tensor that has all experts: their A's follow each other, and the columns of their B's alternate.
fn for_experts(name: &str, pairs: Vec<[Stored; 2]>) -> Result<Update> {
    let ([rank, inputs], outputs, experts) =
        ([pairs[0][0].shape()[0], pairs[0][0].shape()[1]], pairs[0][1].shape()[0], pairs.len() as u64);
    let (a, b) = pairs.into_iter().map(|[a, b]| (a, b)).unzip();
    let b = Tensor::stack(b, &[experts, outputs, rank])?;
    Ok(Update {
        module: name.rsplit_once('.').map_or(name, |(module, _)| module).into(),
        a: Some(Tensor::stack(a, &[experts * rank, inputs])?),
        b: Some(b.with_view(b.view.clone().permute(&[1, 2, 0])).reshape(&[outputs, rank * experts])?),
        ..Update::default()
    })
}
