//! Recognises weights that are not plain dense ones: quantised weights with their scales, and LoRA's factors.

use std::collections::HashSet;

use serde_json::Value;

use super::Options;
use crate::dtype::DType;
use crate::error::{Code, Diagnostic, Error, ErrorKind, Result};
use crate::store::names::Library;
use crate::store::{self, Checkpoint};
use crate::text;

/// How quantisers end the names of scales.
const SCALES: [&str; 9] = [
    "scale_inv",
    "weight_scale",
    "weight_scale_2",
    "global_scale",
    "zero_point",
    "absmax",
    "quant_map",
    "_amax",
    ".SCB",
];

/// Parts of names that adapters add, in PEFT, torchtune, Megatron-Bridge and diffusers.
const LORA: [&str; 12] = [
    "lora_A",
    "lora_B",
    "lora_a",
    "lora_b",
    "lora_up",
    "lora_down",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
    "trainable_tokens_delta",
    "base_layer",
    "to_wrap",
];

fn module_and_leaf(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// Whether it holds a weight's codes, which mean nothing without scales.
pub fn is_codes(name: &str, dtype: DType) -> bool {
    use DType::{F4x2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, I8, I16, I32, U8, U32};
    let leaf = module_and_leaf(name).1;
    match dtype {
        F8E4M3 | F8E5M2 | F8E4M3Fnuz | F8E5M2Fnuz | F4x2 => true,
        I8 | U8 | I16 | I32 | U32 => leaf.contains("weight") || leaf.ends_with("_blocks") || leaf == "W_q",
        _ => false,
    }
}

pub fn has_scales_name(name: &str) -> bool {
    SCALES.iter().any(|end| name.ends_with(end))
}

pub fn has_codes(checkpoint: &Checkpoint) -> bool {
    checkpoint.weights.dtypes().any(|(name, dtype)| is_codes(name, dtype))
}

/// The scales among these tensors: those with a scale's name, and whatever else lies beside codes but is no bias.
///
/// A dense model may have parameters that are called `scale`, so that word counts only in a quantised one.
pub fn scales<'a>(tensors: impl Iterator<Item = (&'a str, DType)> + Clone, config: &Value) -> HashSet<&'a str> {
    let codes = tensors.clone().filter(|(name, dtype)| is_codes(name, *dtype));
    let modules: HashSet<&str> = codes.map(|(name, _)| module_and_leaf(name).0).collect();
    let is_quantised = !modules.is_empty() || config["quantization_config"].is_object();
    let is_scale = |(name, dtype): &(&str, DType)| {
        let (module, leaf) = module_and_leaf(name);
        let is_beside_codes = modules.contains(module) && !is_codes(name, *dtype);
        has_scales_name(name)
            || is_quantised && (leaf.ends_with("scale") || leaf.ends_with("scales"))
            || is_beside_codes && leaf != "weight" && !leaf.ends_with("bias")
    };
    tensors.filter(is_scale).map(|(name, _)| name).collect()
}

/// What a checkpoint is quantised by, in words. Float8 weights without scales are just narrow.
pub fn quantisation(checkpoint: &Checkpoint) -> Option<String> {
    if let Some(stated) = super::quantised::stated_in(&checkpoint.config) {
        return Some(stated["quant_method"].as_str().unwrap_or("its config has a quantization_config").into());
    }
    let (name, dtype) = checkpoint.weights.dtypes().find(|(name, dtype)| is_codes(name, *dtype))?;
    (!scales(checkpoint.weights.dtypes(), &checkpoint.config).is_empty())
        .then(|| format!("{name} is {dtype}, and there are scales"))
}

fn quantised_refusal(how: &str) -> Error {
    err!(Usage, "the checkpoint is quantised ({how}), and no map is for its codes and scales")
        .help("add --dequantize; --to hf keeps it as it is")
}

/// Takes `quantization_config` out of another model's config, if these weights are dense.
pub fn forget_quantisation(config: &mut Value, checkpoint: &Checkpoint) {
    if !has_codes(checkpoint) {
        super::quantised::remove_from(config);
    }
}

pub fn is_lora(name: &str) -> bool {
    name.split('.').any(|part| LORA.contains(&part)) || super::lora::is_megatrons(name)
}

/// The cause, if any of `names` are LoRA's.
fn lora<'a>(names: impl Iterator<Item = &'a str>) -> Option<Error> {
    let found = text::list_folded(names.filter(|name| is_lora(name)), 2);
    let error =
        err!(Usage, "the checkpoint has a LoRA adapter that is not merged, which no model loads as its weights")
            .note(format!("it has {found}"))
            .help("add --lora merge for the merged model, or --lora adapter for a folder that PEFT loads");
    (!found.is_empty()).then_some(error)
}

/// Refuses to write an unmerged adapter as a model. Where the user's options ask for just that, it warns.
pub fn check_lora(checkpoint: &Checkpoint, options: &Options) -> Result<Option<Diagnostic>> {
    let leftovers = options.leftovers()?;
    let names = || checkpoint.weights.names().filter(|name| !leftovers.drop.is_match(name));
    let Some(error) = lora(names()) else { return Ok(None) };
    // Some architectures have adapters of their own, and PEFT's own file is no model.
    let mut fields = checkpoint.config.as_object().into_iter().flatten();
    let is_architectures = checkpoint.config["auto_map"].is_object() && fields.any(|(key, _)| key.ends_with("_lora"));
    let is_lone_file =
        checkpoint.store.traits().is_plain && checkpoint.config.is_null() && !has_frozen_layers(checkpoint);
    let has_base =
        checkpoint.base.as_ref().is_some_and(|base| base.config.is_object() || !base.weights.tensors.is_empty());
    if !has_base && (checkpoint.library == Library::Peft || is_lone_file) || is_architectures {
        return Ok(None);
    }
    let is_kept = names().filter(|name| is_lora(name)).all(|name| leftovers.keep.is_match(name));
    let is_for_a_trainer =
        options.format.as_deref().and_then(store::named).is_some_and(|store| store.traits().is_nested);
    if is_kept || is_for_a_trainer || checkpoint.plan.is_some() {
        return Ok(Some(error.into_warning()));
    }
    Err(error)
}

fn has_frozen_layers(checkpoint: &Checkpoint) -> bool {
    checkpoint.weights.names().any(|name| name.contains(".base_layer.") || name.contains(".to_wrap."))
}

/// Puts LoRA or quantisation before the misfits that it causes.
pub fn explain(error: Error, checkpoint: &Checkpoint) -> Error {
    if error.kind() != ErrorKind::Map && error.code() != Code::NoMap {
        return error;
    }
    let cause = lora(checkpoint.weights.names()).or_else(|| Some(quantised_refusal(&quantisation(checkpoint)?)));
    match cause {
        // A user's map may well be meant for such tensors, and then its faults are what matters.
        Some(cause) if error.kind() == ErrorKind::Map => error.with([cause.into_warning()]),
        Some(cause) => cause,
        None => error,
    }
}
