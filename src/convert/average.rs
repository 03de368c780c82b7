//! The weighted mean of several checkpoints of one model, each in any store.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::casting::Wanted;
use super::lora::at_most_float32;
use super::pipeline::{self, Way};
use super::{Equality, Input, Options, Report, encoded};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, Result};
use crate::format::Stored;
use crate::io::Inputs;
use crate::runtime::node::{Formula, Node, Operand, Role};
use crate::store::Checkpoint;
use crate::text;

/// Each adds a level to the recipe of every tensor.
const MOST_INPUTS: usize = 256;
/// Fields of a config that say how a model was saved, and not what it computes.
const INCIDENTAL: [&str; 5] = ["transformers_version", "dtype", "torch_dtype", "use_cache", "gradient_checkpointing"];
const ADVICE: &str = "only checkpoints of one model can be averaged";

/// Writes the mean of `inputs` for the framework `to`. Without `weights`, all count alike.
///
/// The sum is taken in float32, in their order, and rounded once. The config and other files are the first's.
pub fn average(inputs: &[impl AsRef<Path>], weights: &[f64], to: &str, options: &Options) -> Result<Report> {
    let weights = checked_weights(inputs.len(), weights, options)?;
    let (mut first, values) = open(inputs[0].as_ref(), options, Inputs::default())?;
    let mut tensors: Vec<Vec<Stored>> =
        first.checkpoint.weights.tensors.values().map(|own| vec![own.clone()]).collect();
    for path in &inputs[1..] {
        let (other, its_values) = open(path.as_ref(), options, std::mem::take(&mut first.files))?;
        let context = format!("{} is not like {}", other.location, first.location);
        compare_tensors(&first.checkpoint, &other.checkpoint).map_err(|error| error.context(&context))?;
        let configs = [&first.checkpoint.config, &other.checkpoint.config];
        let warning = compare_configs(configs, [&values, &its_values]).map_err(|error| error.context(&context))?;
        for (all, slot) in tensors.iter_mut().zip(first.checkpoint.weights.tensors.keys()) {
            all.push(other.checkpoint.weights.tensors[slot].clone());
        }
        for warning in other.checkpoint.warnings.into_iter().chain(warning) {
            if !first.checkpoint.warnings.contains(&warning) {
                first.checkpoint.warnings.push(warning);
            }
        }
        first.files = other.files;
        first.derivation.equalities.extend(other.derivation.equalities);
        first.derivation.note((other.location.to_string(), other.derivation.recipe));
        first.protected.push(other.location);
    }

    let wanted = Wanted::new(options)?;
    for ((slot, tensor), all) in first.checkpoint.weights.tensors.iter_mut().zip(tensors) {
        if tensor.dtype.is_castable() && tensor.bytes() > 0 {
            *tensor = mean(&slot.name, all, &weights, wanted.of(&slot.name).unwrap_or(tensor.dtype))?;
            continue;
        }
        for (other, path) in all.into_iter().zip(inputs).skip(1) {
            let complaint = format!(
                "{} is {}, which has no mean, and differs in {}",
                slot.name,
                tensor.dtype,
                path.as_ref().display()
            );
            let equality = Equality::required(
                &slot.name,
                [tensor.clone(), other],
                complaint,
                "--replicas first takes the first's",
            );
            first.derivation.equalities.push(equality.excusable());
        }
    }
    first.derivation.note(&weights);
    first.checkpoint.description = format!("the mean of {}", text::count(inputs.len(), "checkpoint"));
    let output = options.output.clone().or_else(|| {
        let extension = if to == "gguf" { crate::store::gguf::EXTENSION } else { "" };
        Some(first.location.beside(&format!("{}-average{extension}", first.location.name())).to_string().into())
    });
    pipeline::convert(first, Way::To(to), &Options { output, ..options.after_reading() })
}

fn checked_weights(count: usize, weights: &[f64], options: &Options) -> Result<Vec<f32>> {
    if !(2..=MOST_INPUTS).contains(&count) {
        return Err(err!(Usage, "an average takes from 2 to {MOST_INPUTS} checkpoints, and not {count}")
            .help("`mapc convert` converts one; average more than that in groups"));
    }
    if options.optimizer {
        return Err(err!(Usage, "an average has no optimizer state").help("leave out --optimizer"));
    }
    let weights: Vec<f32> =
        if weights.is_empty() { vec![1.0; count] } else { weights.iter().map(|w| *w as f32).collect() };
    if weights.len() != count || !weights.iter().sum::<f32>().is_normal() {
        return Err(err!(Usage, "--weights has {weights:?} for {count} checkpoints")
            .help("give a number for each, in their order; their sum must not be 0"));
    }
    Ok(weights)
}

/// The input under its layout's names, and what the layout makes of its config.
fn open(path: &Path, options: &Options, files: Inputs) -> Result<(Input, Option<Value>)> {
    let mut input = Input::open(path, options, files)?;
    if let Some(how) = encoded::quantisation(&input.checkpoint) {
        return Err(
            err!(Usage, "{} is quantised ({how}), and codes have no mean", input.location).help("add --dequantize")
        );
    }
    if input.checkpoint.weights.names().any(encoded::is_lora) {
        return Err(err!(
            Usage,
            "{} has an adapter, and the mean of factors is not that of their products",
            input.location
        )
        .help("add --lora merge"));
    }
    let values =
        pipeline::bring_to_layout(&mut input, &Options { quantize: None, quantize_like: None, ..options.clone() })?;
    Ok((input, values))
}

fn compare_tensors(first: &Checkpoint, other: &Checkpoint) -> Result<()> {
    let (ours, theirs) = (&first.weights.tensors, &other.weights.tensors);
    for (from, within, verb) in [(ours, theirs, "lacks"), (theirs, ours, "also has")] {
        let names =
            text::list_folded(from.keys().filter(|slot| !within.contains_key(*slot)).map(|slot| slot.name.as_str()), 4);
        if !names.is_empty() {
            return Err(err!(Map, "it {verb} {names}").help(ADVICE));
        }
    }
    let differ = |a: &Stored, b: &Stored| {
        a.shape() != b.shape() || a.dtype != b.dtype && !(a.dtype.is_castable() && b.dtype.is_castable())
    };
    Error::all(ours.iter().find(|(slot, tensor)| differ(tensor, &theirs[*slot])).map(|(slot, tensor)| {
        let [first, other] = [tensor, &theirs[slot]].map(|tensor| format!("{} {:?}", tensor.dtype, tensor.shape()));
        err!(Map: WrongShape, "{} has another shape or kind: {other}, against {first}", slot.name).help(ADVICE)
    }))
}

/// Each value that is not null, by its path.
fn flatten<'a>(value: &'a Value, path: &str, into: &mut BTreeMap<String, &'a Value>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in
                fields.iter().filter(|(key, _)| !key.starts_with('_') && !INCIDENTAL.contains(&key.as_str()))
            {
                flatten(value, &format!("{path}{}{key}", if path.is_empty() { "" } else { "." }), into);
            }
        }
        Value::Null => {}
        _ => drop(into.insert(path.into(), value)),
    }
}

/// Configs of different origins state different fields. Where the layout's `values` agree, that draws only a warning.
fn compare_configs(configs: [&Value; 2], values: [&Option<Value>; 2]) -> Result<Option<Diagnostic>> {
    let one_sided = compare_fields(configs, values.iter().any(|own| own.is_none()))?;
    if let [Some(ours), Some(theirs)] = values {
        compare_fields([ours, theirs], true)?;
    }
    let message = format!("only some of the configs have {}; the output has the first's", text::list(&one_sided, 8));
    Ok((!one_sided.is_empty()).then(|| Diagnostic::warning(message)))
}

/// It returns the fields that only one has, unless it is strict and refuses them.
fn compare_fields(configs: [&Value; 2], is_strict: bool) -> Result<Vec<String>> {
    let [ours, theirs] = configs.map(|config| {
        let mut fields = BTreeMap::new();
        flatten(config, "", &mut fields);
        fields
    });
    let mut one_sided = Vec::new();
    for field in ours.keys().chain(theirs.keys()) {
        let pair = [&ours, &theirs].map(|fields| fields.get(field).copied());
        match pair {
            [Some(a), Some(b)] if a == b || a.is_number() && a.as_f64() == b.as_f64() => {}
            [None, _] | [_, None] if !is_strict => one_sided.push(field.clone()),
            _ => {
                let [first, other] = pair.map(|value| value.map_or("nothing".into(), Value::to_string));
                return Err(err!(Map: Disagreement, "its config has {other} for {field}, against {first}").help(
                    format!("{ADVICE}; if the difference does not matter, give one config for all with --config"),
                ));
            }
        }
    }
    Ok(one_sided)
}

fn mean(name: &str, tensors: Vec<Stored>, weights: &[f32], dtype: DType) -> Result<Stored> {
    let (shape, name) = (tensors[0].shape().to_vec(), name.into());
    let columns = shape.last().copied().unwrap_or(1);
    let size = [tensors[0].view.elements() / columns, columns];
    let matrix = |index: usize| at_most_float32(tensors[index].clone()).reshape(&size);
    let mut sum = matrix(0)?;
    for index in 1..tensors.len() {
        let is_last = index + 1 == tensors.len();
        let formula = Formula::Blend {
            weights: [if index == 1 { weights[0] } else { 1.0 }, weights[index]],
            divisor: if is_last { weights.iter().sum() } else { 1.0 },
        };
        let operands = vec![Operand::new(Role::Left, sum, [1, 1]), Operand::new(Role::Right, matrix(index)?, [1, 1])];
        sum =
            Node::new(&name, size, formula, operands, if is_last && dtype != DType::F64 { dtype } else { DType::F32 })
                .result(0);
    }
    sum.cast(dtype).reshape(&shape)
}
