//! An adapter's `adapter_config.json`: where it is found, what scale it gives, and the variants that are refused.

use fancy_regex::Regex;
use serde_json::{Value, json};

use crate::convert::Options;
use crate::error::{Error, Result};
use crate::format::config;
use crate::io::Inputs;
use crate::store::Checkpoint;

pub const FILE: &str = "adapter_config.json";

/// Settings that matter only when an adapter is made, and leave the base as it was.
const HARMLESS_CONFIGS: [&str; 3] = ["eva_config", "megatron_config", "runtime_config"];
const HARMLESS_FLAGS: [&str; 2] = ["use_dora", "use_rslora"];
const FLAGS: [&str; 4] = ["use_dora", "use_rslora", "fan_in_fan_out", "ensure_weight_tying"];
const HARMLESS_INITIALISATIONS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Settings {
    pub stated: Value,
    /// The file is PEFT's own, so what it leaves out has PEFT's default.
    pub is_complete: bool,
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
}

/// What `options` give, or else what a trainer has put beside the checkpoint.
pub fn find(checkpoint: &Checkpoint, inputs: &Inputs, options: &Options) -> Result<Option<Value>> {
    if let Some(stated) = options.adapter_config.as_ref().or(checkpoint.adapter.as_ref().map(|saved| &saved.config)) {
        return Ok(Some(stated.clone()));
    }
    let near = |name: &str| checkpoint.surroundings.file(name);
    let inside = |folder: &str| near(folder).map(|folder| folder.join(FILE));
    // PEFT keeps any adapter but the default one in a folder of its name. The last two are verl's.
    let named = options.adapter_name.as_deref().and_then(inside);
    for location in [named, near(FILE), inside("lora_adapter"), near("lora_train_meta.json")].into_iter().flatten() {
        if location.is_file()? {
            return config::read(&location, inputs).map(Some);
        }
    }
    Ok(None)
}

pub fn missing() -> Error {
    err!(Usage, "nothing beside the checkpoint gives the adapter's alpha, and no tensor records it")
        .help(format!("pass the run's {FILE} with --adapter-config; a file with its r and lora_alpha will do"))
}

fn refusal(what: impl std::fmt::Display, why: &str) -> Error {
    err!(Usage, "mapc does not handle an adapter with {what}: {why}")
        .help("load it in PEFT, and save or merge it there")
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

impl Settings {
    pub fn new(stated: Value) -> Result<Self> {
        if !stated["peft_type"].is_null() && stated["peft_type"] != "LORA" {
            return Err(refusal(format!("the peft_type {}", stated["peft_type"]), "it knows LoRA alone"));
        }
        for field in ["r", "lora_alpha"] {
            if !stated[field].as_f64().is_some_and(|value| value > 0.0) {
                return Err(err!(
                    Usage,
                    "the adapter's config has {} for {field}, where a positive number belongs",
                    stated[field]
                )
                .help("alpha is never guessed: give the run's own r and lora_alpha with --adapter-config"));
            }
        }
        if let Some(field) = FLAGS.iter().find(|field| !stated[field].is_null() && !stated[field].is_boolean()) {
            return Err(err!(Usage, "the adapter's config has {} for {field}", stated[field])
                .help("write true or false, without quotes"));
        }
        let (ranks, alphas) = (patterns(&stated, "rank_pattern")?, patterns(&stated, "alpha_pattern")?);
        Ok(Self { is_complete: stated["peft_type"].is_string(), stated, ranks, alphas })
    }

    /// Refuses the variants whose model is not the base plus the factors' product.
    pub fn check_mergeable(&self) -> Result<()> {
        for (field, value) in self.stated.as_object().into_iter().flatten().filter(|(_, value)| is_set(value)) {
            let why = match field.as_str() {
                "layer_replication" => "its model has other layers than the base",
                "alora_invocation_tokens" => "it acts only on some tokens",
                "init_lora_weights" if value.as_str().is_some_and(|way| !HARMLESS_INITIALISATIONS.contains(&way)) => {
                    return Err(refusal(format!("{field} {value}"), "that changes the base's weights too"));
                }
                _ if field.ends_with("_config") && !HARMLESS_CONFIGS.contains(&field.as_str())
                    || field.starts_with("use_") && !HARMLESS_FLAGS.contains(&field.as_str()) =>
                {
                    "that variant may compute something else than LoRA"
                }
                _ => continue,
            };
            return Err(refusal(field, why));
        }
        Ok(())
    }

    pub fn flag(&self, field: &str) -> bool {
        self.stated[field] == true
    }

    /// What the product of a module's factors is multiplied by. `rank` is that of its tensors.
    pub fn scale(&self, module: &str, rank: u64) -> Result<f32> {
        let value = |patterns: &[(Regex, f64)], field: &str| {
            let own = patterns.iter().find(|(pattern, _)| pattern.is_match(module).unwrap_or(false));
            own.map(|(_, value)| *value).or(self.stated[field].as_f64()).unwrap_or_default()
        };
        let (stated_rank, alpha) = (value(&self.ranks, "r"), value(&self.alphas, "lora_alpha"));
        if stated_rank != rank as f64 {
            return Err(err!(Usage, "the lora_A of {module} has rank {rank}, and its config says {stated_rank}")
                .help("the config may be another run's; give the right one with --adapter-config"));
        }
        Ok((alpha / if self.flag("use_rslora") { stated_rank.sqrt() } else { stated_rank }) as f32)
    }

    /// Whether a tensor is in one of the `modules_to_save`, which have a trained copy of their own.
    pub fn is_saved(&self, name: &str) -> bool {
        let listed = || self.stated["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut modules = name.match_indices('.').map(|(dot, _)| &name[..dot]);
        modules.any(|module| listed().any(|saved| module.ends_with(saved)))
    }

    /// The rows that a module's trainable tokens replace.
    pub fn token_indices(&self, module: &str) -> Option<Vec<u64>> {
        let listed = match &self.stated["trainable_token_indices"] {
            Value::Object(by_module) => by_module.iter().find(|(key, _)| module.ends_with(key.as_str()))?.1,
            listed => listed,
        };
        serde_json::from_value(listed.clone()).ok()
    }

    /// The file for PEFT. `shown` has what the tensors show, for a config that is not PEFT's own.
    pub fn for_peft(&self, shown: Value) -> Value {
        if self.is_complete {
            return self.stated.clone();
        }
        let mut stated = json!({"peft_type": "LORA", "inference_mode": true});
        for (key, value) in [&shown, &self.stated].into_iter().filter_map(Value::as_object).flatten() {
            stated[key] = value.clone();
        }
        stated
    }
}

/// A key fits all of a module's name, or all that follows one of its dots.
fn patterns(stated: &Value, field: &str) -> Result<Vec<(Regex, f64)>> {
    let mut patterns = Vec::new();
    for (key, value) in stated[field].as_object().into_iter().flatten() {
        match (Regex::new(&format!(r"^(.*\.)?({key})$")), value.as_f64()) {
            (Ok(pattern), Some(value)) if value > 0.0 => patterns.push((pattern, value)),
            _ => {
                return Err(err!(Usage, "the adapter's {field} has `{key}`: {value}")
                    .help("its keys are regular expressions, and its values positive numbers"));
            }
        }
    }
    Ok(patterns)
}
