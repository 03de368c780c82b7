//! Makes the keys of a tokenizer from its files.

use std::collections::HashSet;

use indexmap::IndexSet;
use serde_json::{Value as Json, json};

use super::files::{Added, Files, SentencePiece, TokenizerJson};
use super::pre::{self, Rules};
use super::spaces::Spaces;
use super::table::Table;
use super::{BY_MERGES, BY_SCORES, MERGES, MODEL, NFC, PRE, SPACE_PREFIX, TOKENS, special, templates};
use crate::error::{Diagnostic, Result};
use crate::format::gguf::{Keys, Texts, Value};
use crate::{limits, text};

/// `rows` are the embedding's, and `pre` is the name that the user gives the rules for splitting.
/// Nothing, if no file has a vocabulary.
pub fn to_keys(files: &Files, config: &Json, rows: u64, pre: Option<&str>) -> Result<Option<(Keys, Vec<Diagnostic>)>> {
    if rows > limits::GGUF_TOKENS {
        bail!(Usage: TooLarge, "a vocabulary of {rows} is over the limit of {} for GGUF", limits::GGUF_TOKENS);
    }
    let settings = files.config("tokenizer_config.json")?;
    let mut fast = files.tokenizer_json()?;
    let is_byte_level = fast.as_ref().is_some_and(|fast| !fast.model.byte_fallback);
    let pieces = if is_byte_level { None } else { files.sentence_piece()? };
    let has_fast = fast.is_some();
    if !has_fast && pieces.is_none() {
        let Some(older) = files.vocab_and_merges()? else { return Ok(None) };
        fast = Some(older);
    }
    let mut fast = fast.unwrap_or_default();
    let merges = std::mem::take(&mut fast.model.merges.0);
    let is_by_scores = pieces.is_some() || fast.model.byte_fallback;

    let (mut table, mut warnings) = (Table::new(rows as usize), Vec::new());
    let pieces = pieces.as_ref().filter(|pieces| agree(pieces, &fast));
    match pieces {
        Some(pieces) => table.put_pieces(pieces)?,
        None => table.put_vocab(&fast)?,
    }
    let spaces = match pieces {
        Some(pieces) if !has_fast => Spaces::of_pieces(pieces, &settings),
        _ if is_by_scores => Spaces::of_steps(&fast, &settings)?,
        _ => Spaces::default(),
    };
    if is_by_scores && pieces.is_none() {
        table.score_by(&merges, fast.model.unk_token.as_deref(), &spaces.kept_whole);
    }
    let others = added_elsewhere(files, &settings)?;
    warnings.extend(spaces.warning());
    warnings.extend(table.put_added(&fast.added_tokens, &others));
    warnings.extend(matched_otherwise(fast.added_tokens.iter().chain(&others)));
    warnings.extend(table.emptiness());
    if is_by_scores && has_fast {
        warnings.extend(table.unmerged(&merges, &spaces));
    }

    let mut keys = if is_by_scores { keys_by_scores(&spaces) } else { keys_by_merges(&fast, merges, pre)? };
    let tokens = table.finish(is_by_scores, &mut keys)?;
    let post_processor = has_fast.then_some(&fast.post_processor);
    let sources =
        special::Sources { files, settings: &settings, config, post_processor, tokens: &tokens, is_by_scores };
    warnings.extend(sources.add_to(&mut keys)?);
    keys.extend(templates::to_keys(files, &settings)?);
    keys.insert(TOKENS.into(), Value::Texts(tokens));
    Ok(Some((keys, warnings)))
}

/// transformers reads `tokenizer.json`, so a `tokenizer.model` that has fallen behind it does not count.
fn agree(pieces: &SentencePiece, fast: &TokenizerJson) -> bool {
    let added: HashSet<u32> = fast.added_tokens.iter().map(|token| token.id).collect();
    let is_piece = |id: u32, text: &str| pieces.pieces.get(id as usize).is_some_and(|piece| piece.text == text);
    fast.model.vocab.iter().all(|(id, text)| is_piece(id, text) || added.contains(&id))
}

fn keys_by_scores(spaces: &Spaces) -> Keys {
    Keys::from([
        (MODEL.into(), Value::Text(BY_SCORES.into())),
        (SPACE_PREFIX.into(), Value::Flag(spaces.has_prefix)),
        (PRE.into(), Value::Text("default".into())),
    ])
}

/// The keys that say how a tokenizer of bytes splits and merges its text.
fn keys_by_merges(fast: &TokenizerJson, merges: Texts, stated: Option<&str>) -> Result<Keys> {
    let normalizers = pre::steps(&fast.normalizer, "normalizers");
    let is_nfc = |step: &&Json| step["type"] == "NFC";
    let mut rules = None;
    if normalizers.iter().all(is_nfc) {
        rules = Rules::recognise(&fast.pre_tokenizer, fast.model.ignore_merges);
    }
    let Some(name) = stated.or(rules.map(Rules::name)) else {
        let found = json!({"normalizer": fast.normalizer, "pre_tokenizer": fast.pre_tokenizer, "ignore_merges": fast.model.ignore_merges});
        let note = if fast.pre_tokenizer.is_null() {
            "no tokenizer.json states one".into()
        } else {
            format!("tokenizer.json has {found}")
        };
        return Err(err!(Usage, "the pre-tokenizer is not one that mapc knows llama.cpp's name for")
            .note(note)
            .note(format!(
                "it knows {}; under a wrong name, text silently becomes other tokens",
                text::list(pre::names(), 12)
            ))
            .help("if llama.cpp has the same rules, name them with --set pre_tokenizer=NAME"));
    };
    let mut keys = Keys::from([(MODEL.into(), Value::Text(BY_MERGES.into())), (PRE.into(), Value::Text(name.into()))]);
    if normalizers.iter().any(is_nfc) {
        keys.insert(NFC.into(), Value::Flag(true));
    }
    keys.insert(MERGES.into(), Value::Texts(merges));
    Ok(keys)
}

/// The added tokens that older releases of transformers keep outside `tokenizer.json`. Later ones count.
fn added_elsewhere(files: &Files, settings: &Json) -> Result<Vec<Added>> {
    let mut added = Vec::new();
    for (content, id) in files.config("added_tokens.json")?.as_object().into_iter().flatten() {
        let id = id.as_u64().and_then(|id| u32::try_from(id).ok());
        added.extend(id.map(|id| Added { id, content: content.clone(), ..Added::default() }));
    }
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Some((id, content)) = id.parse().ok().zip(token["content"].as_str()) {
            let [special, lstrip, rstrip, single_word] =
                ["special", "lstrip", "rstrip", "single_word"].map(|flag| token[flag] == true);
            added.push(Added { id, content: content.into(), special, lstrip, rstrip, single_word });
        }
    }
    Ok(added)
}

/// A file cannot say that an added token takes the spaces beside it, or that it counts only as a whole word.
fn matched_otherwise<'a>(added: impl Iterator<Item = &'a Added>) -> Option<Diagnostic> {
    let special = added.filter(|token| token.lstrip || token.rstrip || token.single_word);
    let tokens: IndexSet<&str> = special.map(|token| token.content.as_str()).collect();
    let message = format!(
        "llama.cpp will not follow lstrip, rstrip or single_word, so text around {} becomes other tokens",
        text::list(&tokens, 6)
    );
    (!tokens.is_empty()).then(|| Diagnostic::warning(message))
}
