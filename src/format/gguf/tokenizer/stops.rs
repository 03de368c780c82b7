//! The tokens that end generation. transformers has a list of them, and llama.cpp three keys and some spellings.

use indexmap::IndexSet;
use serde_json::Value as Json;

use super::EOS;
use crate::error::Diagnostic;
use crate::format::gguf::{Keys, Texts, Value};
use crate::text;

/// For the end of a turn and of a message.
const FURTHER_KEYS: [&str; 2] = ["tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
const SPELLINGS: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"];

/// The ids at which llama.cpp stops.
pub fn of_keys(keys: &Keys, tokens: &Texts) -> IndexSet<usize> {
    let mut ids = IndexSet::new();
    for key in [EOS.key].into_iter().chain(FURTHER_KEYS) {
        if let Some(&Value::Integer(id)) = keys.get(key) {
            ids.extend(usize::try_from(id).ok());
        }
    }
    for (id, token) in tokens.iter().enumerate() {
        if SPELLINGS.contains(&token) {
            ids.insert(id);
        }
    }
    ids
}

/// Makes llama.cpp stop at the id or the list of ids in `stated`, and warns of those that no key is left for.
pub fn add_to(keys: &mut Keys, tokens: &Texts, stated: &Json) -> Option<Diagnostic> {
    let stated = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
    let (mut known, mut free_keys, mut lost) = (of_keys(keys, tokens), FURTHER_KEYS.into_iter(), Vec::new());
    for id in stated.iter().filter_map(Json::as_u64) {
        let Some(token) = tokens.get(id as usize) else { continue };
        if !known.insert(id as usize) {
            continue;
        }
        if let Some(key) = free_keys.next() {
            keys.insert(key.into(), Value::Integer(id as i64));
        } else {
            lost.push(token);
        }
    }
    let warning =
        err!(Usage, "a GGUF file names only three tokens that end generation, and not {}", text::list(&lost, 6));
    (!lost.is_empty()).then(|| warning.help("give those to the engine as stop words").into_warning())
}
