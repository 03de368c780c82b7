//! An adapter as PEFT saves it.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::adapter::{Adapter, PREFIX, is_adapters};
use super::ends::{is_embedding, is_head};
use super::merge::{Model, weight_of};
use super::settings::Settings;
use crate::error::Result;
use crate::store::Checkpoint;

/// Whether a wrapped model's tensor can be one that [`tensors`] takes.
pub fn may_be_exported(name: &str) -> bool {
    let is_end = |module: &str| is_embedding(module) || is_head(module);
    is_adapters(name) || name.ends_with("bias") || name.strip_suffix(".base_layer.weight").is_some_and(is_end)
}

/// The tensors of `adapter_model.safetensors`.
pub fn tensors(adapter: &Adapter, settings: &Settings, base: Option<&Checkpoint>) -> Model {
    let mut tensors = Model::new();
    for update in &adapter.updates {
        let start = format!("{}{}", update.module, ".base_layer".repeat(update.depth));
        let [a, b] = if update.is_embedding {
            ["lora_embedding_A", "lora_embedding_B"]
        } else {
            ["lora_A.weight", "lora_B.weight"]
        };
        let parts = [
            (a, &update.a),
            (b, &update.b),
            ("lora_B.bias", &update.bias),
            ("lora_magnitude_vector", &update.magnitude),
        ];
        tensors.extend(parts.into_iter().filter_map(|(end, part)| Some((format!("{start}.{end}"), part.clone()?))));
    }
    for (module, rows) in &adapter.tokens {
        // A tied head has the embedding's, which PEFT saves once.
        if !is_head(module)
            || settings.stated["trainable_token_indices"].is_object() && settings.token_indices(module).is_some()
        {
            tensors.insert(format!("{module}.token_adapter.trainable_tokens_delta"), rows.clone());
        }
    }
    tensors.extend(adapter.saved.clone());

    let adapted: IndexSet<&str> = adapter.updates.iter().map(|update| update.module.as_str()).collect();
    for (name, tensor) in adapter.shared.iter().filter(|(name, _)| !adapter.saved.contains_key(*name)) {
        let (module, leaf) = name.rsplit_once('.').unwrap_or(("", name));
        let is_trained_bias = match settings.stated["bias"].as_str() {
            Some("all") => leaf.contains("bias"),
            Some("lora_only") => leaf == "bias" && adapted.contains(module),
            _ => false,
        };
        // Tokens may have been added to an embedding or head, and the base has no rows for those.
        let original = base.and_then(|base| base.weights.tensors.get(&crate::Slot::from(name.as_str())));
        let is_resized = original.is_some_and(|original| original.shape() != tensor.shape());
        let is_end = *name == weight_of(module) && (is_embedding(module) || is_head(module));
        if is_trained_bias || is_end && (is_resized || adapted.contains(module)) {
            let wrapper = if adapted.contains(module) { ".base_layer" } else { "" };
            tensors.insert(format!("{module}{wrapper}.{leaf}"), tensor.clone());
        }
    }
    tensors.into_iter().map(|(name, tensor)| (format!("{PREFIX}{name}"), tensor)).collect()
}

/// The contents of `adapter_config.json`.
pub fn config(adapter: &Adapter, settings: &Settings) -> Result<Value> {
    // A config that is made up has to describe the tensors, and one rank cannot describe fused experts or patterns.
    for update in
        adapter.updates.iter().filter(|_| !settings.is_complete && settings.stated["target_modules"].is_null())
    {
        settings.scale(&update.module, update.factors()?[0].shape()[0])?;
    }
    let modules: IndexSet<&str> = adapter.updates.iter().map(|update| update.module.as_str()).collect();
    let saved: IndexSet<&str> = adapter.saved.keys().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
    Ok(settings.for_peft(json!({
        "target_modules": modules,
        "modules_to_save": (!saved.is_empty()).then_some(saved),
        "use_dora": adapter.updates.iter().any(|update| update.magnitude.is_some()),
        "lora_bias": adapter.updates.iter().any(|update| update.bias.is_some()),
    })))
}
