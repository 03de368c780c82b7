//! Which tensors `--dtype` spares, and what the config then says of dtypes.

use std::collections::HashSet;

use globset::GlobSet;
use serde_json::{Map, Value};

use super::encoded;
use super::options::{Options, glob_set, idle_globs};
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::mesh::Slot;
use crate::plan::{Casting, OwnDtypes, usual_dtype};

const FIELDS: [&str; 2] = ["dtype", "torch_dtype"];

/// The dtype in which to compute a weight, so that it is rounded only once.
#[derive(Default)]
pub struct Wanted {
    dtype: Option<DType>,
    spared: GlobSet,
}

impl Wanted {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self { dtype: options.dtype, spared: glob_set(&options.keep_dtype)? })
    }

    pub fn all(dtype: Option<DType>) -> Self {
        Self { dtype, spared: GlobSet::empty() }
    }

    /// Nothing, if it is to keep its own.
    pub fn of(&self, name: &str) -> Option<DType> {
        self.dtype.filter(|_| !self.spared.is_match(name))
    }
}

/// Spares the scales among `inputs`, and what `keep_dtype` names on either side. It warns of globs that name nothing.
pub fn plan<'a>(
    inputs: impl Iterator<Item = (&'a str, DType)> + Clone,
    outputs: impl Iterator<Item = &'a str>,
    own: &OwnDtypes,
    config: &Value,
    options: &Options,
) -> Result<(Casting, Vec<Diagnostic>)> {
    if options.dtype.is_none() {
        return Ok(Default::default());
    }
    let mut spared: HashSet<String> = encoded::scales(inputs.clone(), config).into_iter().map(String::from).collect();
    let globs = glob_set(&options.keep_dtype)?;
    let named: Vec<&str> = inputs.map(|(name, _)| name).chain(outputs).filter(|name| globs.is_match(name)).collect();
    spared.extend(named.iter().map(|name| name.to_string()));
    let idle = idle_globs(&options.keep_dtype, &globs, named).into_iter();
    let warnings = idle.map(|glob| Diagnostic::warning(format!("--keep-dtype '{glob}' matches no tensor")));
    Ok((Casting { dtype: options.dtype, spared, own: own.clone() }, warnings.collect()))
}

/// Makes every dtype in `config` that of the weights. With `must_state`, a config that has none gets one.
pub fn describe(config: &mut Value, outputs: &[(Slot, Stored)], must_state: bool) {
    let scales = encoded::scales(outputs.iter().map(|(slot, tensor)| (slot.name.as_str(), tensor.dtype)), config);
    let Some(fields) = config.as_object_mut() else { return };
    let weights: Vec<_> = outputs.iter().filter(|(slot, _)| !scales.contains(slot.name.as_str())).collect();
    let Some(usual) = usual_dtype(weights.iter().map(|(_, tensor)| tensor)) else { return };
    // diffusers has no such field.
    if must_state && !fields.contains_key("_diffusers_version") {
        let key = FIELDS.into_iter().find(|key| fields.contains_key(*key)).unwrap_or("torch_dtype");
        fields.insert(key.into(), usual.to_string().into());
    }
    restate(fields, usual, &weights, must_state);
}

fn restate(fields: &mut Map<String, Value>, dtype: DType, weights: &[&(Slot, Stored)], was_cast: bool) {
    for (key, value) in fields {
        match value {
            Value::String(stated) if FIELDS.contains(&key.as_str()) && stated.parse().is_ok_and(DType::is_castable) => {
                *stated = dtype.to_string();
            }
            Value::Object(inner) if inner.contains_key("model_type") || is_sub_config(key) => {
                let own = weights.iter().filter(|(slot, _)| is_described_by(&slot.name, key)).map(|(_, tensor)| tensor);
                // Where its tensors cannot be told, and nothing was cast, what it states holds if any weight has it.
                let stated = FIELDS.iter().find_map(|field| inner.get(*field)?.as_str()?.parse().ok());
                let stated =
                    stated.filter(|stated| !was_cast && weights.iter().any(|(_, tensor)| tensor.dtype == *stated));
                restate(inner, usual_dtype(own).or(stated).unwrap_or(dtype), weights, was_cast);
            }
            _ => {}
        }
    }
}

/// Whether a tensor is in the part of a model that a sub-config is for, as `vision_tower` is for `vision_config`.
fn is_described_by(name: &str, sub_config: &str) -> bool {
    let starts: &[&str] = match sub_config.trim_end_matches("_config") {
        "text" | "llm" | "language" => &["language_model", "text_model", "llm"],
        "vision" => &["vision_tower", "vision_model", "visual"],
        other => &[other],
    };
    name.split('.').take(2).any(|part| starts.iter().any(|start| part.starts_with(start)))
}

/// Refuses a dtype that the user sets in the config, unless the weights have it.
pub fn check_stated(config: &Value, options: &Options) -> Result<()> {
    for field in FIELDS {
        let parsed = |value: &Value| value.as_str()?.parse::<DType>().ok();
        if let Some(stated) =
            options.set.get(field).and_then(parsed).filter(|stated| Some(*stated) != parsed(&config[field]))
        {
            return Err(err!(
                Usage,
                "--set {field}={stated} would not describe the weights, which are {}",
                config[field]
            )
            .help(format!("cast them with --dtype {stated}")));
        }
    }
    Ok(())
}

fn is_sub_config(key: &str) -> bool {
    key.ends_with("_config") && !key.contains("quant")
}
