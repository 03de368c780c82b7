//! What the name of a file or folder tells about it.

use crate::text::{is_number, numbers_in};

pub const POINTERS: [&str; 3] = ["latest", "latest_checkpointed_iteration.txt", "latest_universal"];
/// Holds `args` beside a store that has no place of its own for them.
pub const ARGS_FILE: &str = "framework_args.json";

/// The library that is to load a folder, which looks for weights under its own names.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Library {
    #[default]
    Transformers,
    Diffusers,
    Peft,
    OpenClip,
}

impl Library {
    pub const ALL: [Self; 4] = [Self::Transformers, Self::Diffusers, Self::OpenClip, Self::Peft];

    /// Its weights in safetensors, and in a torch file.
    pub fn file_names(self) -> [&'static str; 2] {
        match self {
            Self::Transformers => ["model.safetensors", "pytorch_model.bin"],
            Self::Diffusers => ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"],
            Self::Peft => ["adapter_model.safetensors", "adapter_model.bin"],
            Self::OpenClip => ["open_clip_model.safetensors", "open_clip_pytorch_model.bin"],
        }
    }

    /// Those and their indexes, the preferred first.
    pub fn loadable_names(self) -> impl Iterator<Item = String> {
        self.file_names().into_iter().flat_map(|name| [name.into(), format!("{name}.index.json")])
    }

    pub fn loads_shards(self) -> bool {
        matches!(self, Self::Transformers | Self::Diffusers)
    }

    /// The one whose weights, shard or index this is, in any variant such as `fp16`.
    pub fn of_file(name: &str) -> Option<Self> {
        let whole = whole_of(name);
        let plain = format!("{}.{}", whole.split_once('.')?.0, whole.rsplit_once('.')?.1);
        Self::ALL.into_iter().find(|library| library.file_names().contains(&plain.as_str()))
    }
}

/// Whether it is in a format that mapc reads.
pub fn has_weights_extension(name: &str) -> bool {
    [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar"].iter().any(|extension| name.ends_with(extension))
}

/// Whether it holds or lists weights, in any format.
pub fn is_weights(name: &str) -> bool {
    const OTHERS: [&str; 14] = [
        ".h5",
        ".msgpack",
        ".ot",
        ".onnx",
        ".onnx_data",
        ".gguf",
        ".tflite",
        ".pb",
        ".pdparams",
        ".mlmodel",
        ".keras",
        ".nemo",
        ".engine",
        ".distcp",
    ];
    has_weights_extension(name) || is_index(name) || OTHERS.iter().any(|extension| name.ends_with(extension))
}

pub fn is_index(name: &str) -> bool {
    let of_variant = name.ends_with(".json") && (name.contains(".safetensors.index.") || name.contains(".bin.index."));
    name.ends_with(".index.json") || of_variant
}

/// From `model-00001-of-00003.bin`: the whole's name, `model.bin`, and the number of shards.
pub fn shard_of(name: &str) -> Option<(String, usize)> {
    let (start, end) = name.rsplit_once("-of-")?;
    let (stem, (count, extension)) = (start.trim_end_matches(|c: char| c.is_ascii_digit()), end.split_once('.')?);
    let whole = format!("{}.{extension}", stem.strip_suffix('-').unwrap_or(stem));
    Some((whole, count.parse().ok().filter(|_| stem != start)?))
}

/// The name that the weights would have in one file, given that of a shard or an index.
pub fn whole_of(name: &str) -> String {
    if let Some(whole) = name.strip_suffix(".index.json") {
        return whole.into();
    }
    if is_index(name)
        && let Some((file, variant)) = name.trim_end_matches(".json").split_once(".index.")
        && let Some((stem, extension)) = file.rsplit_once('.')
    {
        return format!("{stem}.{variant}.{extension}");
    }
    shard_of(name).map_or(name.into(), |(whole, _)| whole)
}

/// Whether it is a file of weights, or their index, under the name that transformers gives it.
pub fn is_hugging_face_weights(name: &str) -> bool {
    Library::Transformers.file_names().contains(&whole_of(name).as_str())
}

pub fn is_step(name: &str) -> bool {
    let is_numbered = |start: &&str| name.strip_prefix(start).is_some_and(is_number);
    name == "release" || ["global_step", "global_step_", "iter_"].iter().any(is_numbered)
}

/// Whether a file in a format of weights has a name that a trainer gives to the rest of its state.
fn is_training_state(name: &str) -> bool {
    const STARTS: [&str; 12] = [
        "optim",
        "training-state.",
        "pytorch_optim",
        "distrib_optim",
        "rng_state",
        "random_states",
        "scheduler",
        "training_args",
        "scaler",
        "extra_state",
        "sampler",
        "dl_state_dict",
    ];
    name == "data.pt" || name.ends_with("_optim_states.pt") || STARTS.iter().any(|start| name.starts_with(start))
}

/// The same for any name that suggests it, such as `best_optimizer.pt`.
pub fn may_be_training_state(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_ascii_alphabetic());
    is_training_state(name)
        || words.any(|word| word == "scaler")
        || ["optim", "rng_state", "random_states", "scheduler", "training_args", "extra_state"]
            .iter()
            .any(|part| name.contains(part))
}

/// Whether trainers, hubs or file systems leave it beside a model, which does not need it.
pub fn is_clutter(name: &str) -> bool {
    const NAMES: [&str; 18] = [
        ".metadata.json",
        "trainer_state.json",
        "logs",
        "fsdp_config.json",
        "zero_to_fp32.py",
        "runs",
        "wandb",
        "tensorboard",
        "optimizer",
        "lost+found",
        "__pycache__",
        "__MACOSX",
        "Thumbs.db",
        ".DS_Store",
        ".git",
        ".gitattributes",
        ".gitignore",
        ".cache",
    ];
    let is_state = has_weights_extension(name) || is_index(name) || name.ends_with(".pkl");
    NAMES.contains(&name)
        || is_state && is_training_state(name)
        || numbers_in::<1>(name, "optimizer_#").is_some()
        || ["._", ".mapc-", "events.out.tfevents."].iter().any(|start| name.starts_with(start))
        || [".mapc-partial", ".log", ".out", ".err"].iter().any(|end| name.ends_with(end))
}

/// The names under which transformers saves a tokenizer.
pub const TOKENIZER: [&str; 11] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "chat_template.jinja",
];

/// Whether it is a part of a tokenizer, which must all come from one place.
pub fn is_tokenizer(name: &str) -> bool {
    const STARTS: [&str; 5] = ["tokenizer", "vocab.", "merges.", "special_tokens_map.", "added_tokens."];
    const NAMES: [&str; 7] = [
        "tekken.json",
        "normalizer.json",
        "bpe.codes",
        "dict.txt",
        "entity_vocab.json",
        "target_vocab.json",
        "emoji.json",
    ];
    NAMES.contains(&name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || [".model", ".tiktoken", ".spm"].iter().any(|end| name.ends_with(end))
}

/// Whether it is such a part, and holds more than settings.
pub fn is_vocabulary(name: &str) -> bool {
    is_tokenizer(name) && !name.ends_with("_config.json")
}

pub fn is_chat_template(name: &str) -> bool {
    name.starts_with("chat_template.") || name.starts_with("additional_chat_templates")
}

/// Whether it belongs with a model wherever it lies, even among other things.
pub fn is_companion(name: &str) -> bool {
    const STARTS: [&str; 15] = [
        "generation_config.",
        "adapter_config.",
        "modeling_",
        "configuration_",
        "tokenization_",
        "LICENSE",
        "NOTICE",
        "quantization.",
        "quantize_config.",
        "hf_quant_config.",
        "modules.json",
        "sentence_bert_config.",
        "config_sentence_transformers.",
        "open_clip_config.",
        "audio_tokenizer_config.",
    ];
    let is_known = is_tokenizer(name)
        || is_chat_template(name)
        || name.ends_with("processor_config.json")
        || STARTS.iter().any(|start| name.starts_with(start));
    is_known && !name.starts_with('.') && !is_weights(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_and_indexes_of_a_variant_have_one_whole() {
        for name in [
            "model.fp16.safetensors",
            "model.fp16-00001-of-00002.safetensors",
            "model-00001-of-00002.fp16.safetensors",
            "model.safetensors.index.fp16.json",
        ] {
            assert_eq!(whole_of(name), "model.fp16.safetensors");
            assert_eq!(Library::of_file(name), Some(Library::Transformers));
        }
        assert_eq!(Library::of_file("model_epoch1.safetensors"), None);
    }
}
