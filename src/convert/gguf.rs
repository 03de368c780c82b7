//! What a conversion to or from GGUF needs besides its map: the blocks, and the tokenizer inside the file.

use std::sync::Arc;

use serde_json::Value;

use super::options::{glob_set, idle_globs};
use super::quantised::Encoded;
use super::{Input, Lowered, Options, Route};
use crate::dtype::DType;
use crate::error::{Diagnostic, Error, ErrorKind, Result};
use crate::format::gguf::tokenizer::{self, Files};
use crate::format::gguf::{self, Keys};
use crate::runtime::node::{BLOCK, Blocks};
use crate::store::{Companions, OutputFile, names};
use crate::text;

const EMBEDDING: &str = "token_embd.weight";

/// The blocks that `--quantize` asks for, if its scheme is one of GGUF's.
pub fn blocks(options: &Options) -> Option<Blocks> {
    options.quantize.as_deref().and_then(gguf::blocks_named)
}

/// Packs every matrix but those that the map gives a dtype and those that `--keep-dtype` names.
pub fn pack(lowered: &mut Lowered, route: &Route, blocks: Blocks, options: &Options) -> Result<Encoded> {
    let (spared, mut nodes, mut uneven) = (glob_set(&options.keep_dtype)?, Vec::new(), Vec::new());
    for (slot, tensor) in &mut lowered.outputs {
        let name = slot.name.as_str();
        let is_weight = tensor.shape().len() > 1 && tensor.dtype.is_castable();
        if !is_weight || route.circuit.own_dtypes.contains_key(name) || spared.is_match(name) {
            continue;
        }
        if let Some((bytes, node)) = gguf::packed(name, tensor, blocks)? {
            *tensor = bytes;
            nodes.push(node);
        } else {
            *tensor = tensor.clone().cast_weight(DType::F16, name);
            uneven.push(name.to_owned());
        }
    }
    let mut warnings = Vec::new();
    if !uneven.is_empty() {
        let names = text::list_folded(uneven.iter().map(String::as_str), 4);
        warnings
            .push(Diagnostic::warning(format!("{names} is float16, since its rows are no multiple of {BLOCK} long")));
    }
    for glob in idle_globs(&options.keep_dtype, &spared, lowered.outputs.iter().map(|(slot, _)| &slot.name)) {
        warnings.push(Diagnostic::warning(format!(
            "--keep-dtype '{glob}' matches none of GGUF's names, so it spares nothing from quantising"
        )));
    }
    Ok(Encoded { stated: Value::Null, weights: nodes.len(), nodes, warnings })
}

/// The keys of the output's tokenizer. It takes the files that went into them out of `companions`.
pub fn tokenizer_keys(
    input: &Input,
    route: &Route,
    lowered: &mut Lowered,
    companions: &mut Companions,
) -> Result<Arc<Keys>> {
    if let Some(keys) = &input.checkpoint.tokenizer {
        return Ok(keys.clone());
    }
    let embedding = lowered.outputs.iter().find(|(slot, _)| slot.name == EMBEDDING);
    let Some(&rows) = embedding.and_then(|(_, tensor)| tensor.shape().first()) else {
        return Err(err!(Map, "a GGUF file needs {EMBEDDING}").help("give the map a rule for it"));
    };
    let stated = &route.args["tokenizer"]["ggml"]["pre"];
    if !stated.is_null() && stated.as_str().is_none_or(str::is_empty) {
        return Err(
            err!(Usage, "{stated} is not the name of a pre-tokenizer").help("write it like --set pre_tokenizer=gpt-2")
        );
    }
    let files = Files::new(&companions.carried, &input.files);
    let Some((keys, warnings)) = tokenizer::to_keys(&files, &route.config, rows, stated.as_str())? else {
        return Err(no_tokenizer(companions));
    };
    lowered.warnings.extend(warnings);
    lowered.warnings.extend(input.files.warnings().into_iter().filter(|warning| !route.warnings.contains(warning)));
    let used = files.used();
    companions.carried.retain(|name, _| !used.contains(name) && !names::is_tokenizer(name));
    Ok(Arc::new(keys))
}

fn no_tokenizer(companions: &Companions) -> Error {
    let error = err!(Usage, "a GGUF file has its tokenizer inside, and none was found");
    let parts = text::list(companions.carried.keys().filter(|name| names::is_vocabulary(name)), 4);
    if parts.is_empty() {
        return error.help(
            "put tokenizer.json beside the checkpoint, or name the model that training started from with --base",
        );
    }
    error.help(format!("put tokenizer.json beside {parts}; that of --base is used only if there is no such file"))
}

/// transformers' files for the tokenizer inside the input. They take the place of any among `companions`, unless
/// those hold the same tokenizer: the original has settings that GGUF has lost.
pub fn tokenizer_files(input: &Input, lowered: &mut Lowered, companions: &mut Companions) -> Result<Vec<OutputFile>> {
    let Some(keys) = &input.checkpoint.tokenizer else { return Ok(vec![]) };
    let has_lent = companions.carried.keys().any(|name| names::is_vocabulary(name));
    if has_lent {
        let Some(difference) = difference_from_lent(input, keys, companions)? else { return Ok(vec![]) };
        let message =
            format!("the tokenizer of --base or --config differs from the one inside the file in its {difference}");
        lowered.warnings.push(Diagnostic::warning(message));
    }
    let mut files = match tokenizer::to_files(keys) {
        Ok(files) => files,
        Err(error) => {
            let error = error.context("the tokenizer inside the file is left out");
            let help = if has_lent {
                "see that the other one suits the model"
            } else {
                "--base takes that of the original model"
            };
            lowered.warnings.push(error.help(help).into_warning());
            return Ok(vec![]);
        }
    };
    companions.carried.retain(|name, _| !names::is_tokenizer(name) && !names::is_chat_template(name));
    files.retain(|(name, _)| !companions.carried.contains_key(*name));
    Ok(files.into_iter().map(|(name, bytes)| OutputFile::bytes(name, bytes)).collect())
}

fn difference_from_lent(input: &Input, own: &Keys, companions: &Companions) -> Result<Option<&'static str>> {
    let rows = if let Some(gguf::Value::Texts(tokens)) = own.get(tokenizer::TOKENS) { tokens.count() } else { 0 };
    let files = Files::new(&companions.carried, &input.files);
    // The rules for splitting are not compared, so any name will do.
    match tokenizer::to_keys(&files, &input.checkpoint.config, rows as u64, Some("any")) {
        Ok(Some((lent, _))) => Ok(tokenizer::difference(own, &lent)),
        Err(error) if error.kind() == ErrorKind::Io => Err(error),
        Ok(None) | Err(_) => Ok(Some("kind or its size")),
    }
}
