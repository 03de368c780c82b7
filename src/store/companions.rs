//! The config, the tokenizer and the other small files that belong with a model's weights.

use super::folder::has_weights_extension;
use super::{dcp, megatron, save};
use crate::error::Result;
use crate::io::Location;

const CONFIGS: [&str; 3] = ["config.json", "config.yaml", "config.yml"];

fn is_companion(name: &str) -> bool {
    const STARTS: [&str; 13] = [
        "tokenizer",
        "vocab.",
        "merges.",
        "special_tokens_map.",
        "added_tokens.",
        "generation_config.",
        "chat_template.",
        "adapter_config.",
        "modeling_",
        "configuration_",
        "tokenization_",
        "LICENSE",
        "quantization.",
    ];
    let has_known_end = [".model", ".tiktoken", ".spm", "processor_config.json"].iter().any(|end| name.ends_with(end));
    !name.starts_with('.')
        && !has_weights_extension(name)
        && (has_known_end || STARTS.iter().any(|start| name.starts_with(start)))
}

pub fn is_step(name: &str) -> bool {
    ["global_step#", "iter_#"].iter().any(|pattern| crate::text::numbers_in::<1>(name, pattern).is_some())
}

/// Whether a file or folder of this name is one that a conversion writes, and so may replace.
pub fn is_part_of_checkpoint(name: &str) -> bool {
    const WEIGHTS: [&str; 7] = ["model", "pytorch_model", "rank_", "consolidated.", "optimizer", "mp_rank_", "layer_"];
    const NAMES: [&str; 10] = [
        "common.pt",
        super::ARGS_FILE,
        "params.json",
        "metadata.json",
        "latest",
        "latest_checkpointed_iteration.txt",
        "release",
        ".DS_Store",
        save::FOLDER,
        save::FINISHED,
    ];
    is_step(name)
        || is_companion(name)
        || (has_weights_extension(name) || name.ends_with(".index.json"))
            && WEIGHTS.iter().any(|start| name.starts_with(start))
        || dcp::is_member(name)
        || megatron::is_rank_folder(name)
        || NAMES.iter().chain(&CONFIGS).any(|known| *known == name)
}

/// The config, in `folder` or else in the one around it, and the companions of both that and the weights.
pub fn find(folder: &Location) -> Result<(Option<Location>, Vec<Location>)> {
    let mut companions: Vec<Location> = Vec::new();
    for (is_outer, place) in [(false, folder.clone()), (true, folder.parent())] {
        let entries = place.list().unwrap_or_default();
        let names = || entries.iter().filter(|entry| !entry.is_folder).map(|entry| entry.name.as_str());
        // A YAML file around the checkpoint is the trainer's, and so is one that does not describe a model.
        let describes_model = |name: &str| {
            name == CONFIGS[0]
                || !is_outer && place.join(name).read_text(1 << 20).is_ok_and(|text| text.contains("model_type"))
        };
        let config = CONFIGS.into_iter().find(|config| names().any(|name| name == *config) && describes_model(config));
        let is_new = |name: &&str| {
            (config.is_some() || !is_outer)
                && is_companion(name)
                && companions.iter().all(|known| known.name() != *name)
        };
        let new: Vec<Location> = names().filter(is_new).map(|name| place.join(name)).collect();
        companions.extend(new);
        if let Some(config) = config {
            return Ok((Some(place.join(config)), companions));
        }
    }
    Ok((None, companions))
}
