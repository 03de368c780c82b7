//! Names what a file of weights holds besides them, unless that is a trainer's usual state.

use crate::format::pickle::Ref;
use crate::format::torch;

/// Whether a key holds a trainer's state, and so no weights.
pub fn is_training_state(key: &str) -> bool {
    const STARTS: [&str; 7] = ["optim", "rng", "scheduler", "scaler", "dataloader", "callbacks", "loops"];
    let is_telling = |word: &str| STARTS.iter().any(|start| word.starts_with(start));
    !key.contains('.') && key.to_lowercase().split(|c: char| !c.is_alphabetic()).any(is_telling)
}

/// Counters, and the records that torch, Lightning, DeepSpeed and Megatron keep for themselves.
const BOOKKEEPING: [&str; 37] = [
    "epoch",
    "step",
    "global_step",
    "global_steps",
    "iteration",
    "_metadata",
    "pytorch-lightning_version",
    "hparams_name",
    "MixedPrecision",
    "buffer_names",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "sparse_tensor_module_names",
    "data_sampler",
    "random_ltd",
    "skipped_steps",
    "global_samples",
    "dp_world_size",
    "mp_world_size",
    "ds_config",
    "ds_version",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
    "checkpoint_version",
    "num_floating_point_operations_so_far",
    "rerun_state_machine",
    "rerun_state_machine_state",
    "content_metadata",
    "common_state",
    "lr",
    "loss",
    "param_groups",
    "train_state",
    "random_states",
    "tokens",
];

pub fn is_clutter(key: &str) -> bool {
    is_training_state(key) || BOOKKEEPING.contains(&key)
}

/// The entries that lie beside the `keys` that lead to the weights, and those among the weights that hold no tensor.
pub fn entries(root: Ref, keys: &[String]) -> Vec<String> {
    let (mut found, mut value, mut prefix) = (Vec::new(), root, String::new());
    for wanted in keys.iter().map(Some).chain([None]) {
        for (key, entry) in value.pairs() {
            let Some(key) = key.key().filter(|key| Some(key) != wanted) else { continue };
            let is_taken = wanted.is_none() && holds_tensor(entry);
            if !is_taken && !entry.is_none() && !is_clutter(&key) {
                found.push(format!("{prefix}{key}"));
            }
        }
        let Some(key) = wanted else { break };
        value = super::state::child(value, key);
        prefix += &format!("{key}.");
    }
    found
}

fn holds_tensor(value: Ref) -> bool {
    let mut inside = value.pairs().map(|(_, entry)| entry).chain(value.items());
    torch::is_tensor(value) || inside.any(torch::is_tensor)
}
