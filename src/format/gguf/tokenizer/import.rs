//! Makes the keys of a tokenizer from its files.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde_json::{Value as Json, json};

use super::files::{Added, Files, SentencePiece, TokenizerJson};
use super::pre::{self, Rules};
use super::spaces::Spaces;
use super::{BY_MERGES, BY_SCORES, MERGES, MODEL, NFC, PRE, SCORES, SPACE, SPACE_PREFIX, TOKENS, TYPES};
use super::{BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, special, unlike_llama_cpp};
use crate::error::{Diagnostic, Error, Result};
use crate::format::gguf::{Keys, Texts, Value};
use crate::{limits, text};

const ADDED_SCORE: f32 = -1000.0;
const UNUSED_SCORE: f32 = -10000.0;

#[derive(Clone)]
struct Token<'t> {
    text: Cow<'t, str>,
    kind: i64,
    score: f32,
}

/// A place for each row of the embedding.
struct Table<'t>(Vec<Option<Token<'t>>>);

/// `rows` are the embedding's, and `pre` is the name that the user gives the rules for splitting.
pub fn to_keys(files: &Files, config: &Json, rows: u64, pre: Option<&str>) -> Result<(Keys, Vec<Diagnostic>)> {
    if rows > limits::GGUF_TOKENS {
        bail!(Usage: TooLarge, "a vocabulary of {rows} is over the limit of {} for GGUF", limits::GGUF_TOKENS);
    }
    let settings = files.config("tokenizer_config.json")?;
    let mut fast = files.tokenizer_json()?;
    let is_byte_level = fast.as_ref().is_some_and(|fast| !fast.model.byte_fallback);
    let pieces = if is_byte_level { None } else { files.sentence_piece()? };
    let has_fast = fast.is_some();
    if !has_fast && pieces.is_none() {
        fast = Some(files.vocab_and_merges()?.ok_or_else(no_tokenizer)?);
    }
    let mut fast = fast.unwrap_or_default();
    let merges = std::mem::take(&mut fast.model.merges.0);

    let (mut table, mut keys) = (Table(vec![None; rows as usize]), Keys::new());
    let mut spaces = None;
    if let Some(pieces) = pieces.as_ref().filter(|pieces| agree(pieces, &fast)) {
        table.put_pieces(pieces)?;
        spaces = Some(if has_fast { Spaces::of_steps(&fast)? } else { Spaces::of_pieces(pieces, &settings) });
    } else if fast.model.byte_fallback {
        table.put_vocab(&fast)?;
        let whole = &spaces.insert(Spaces::of_steps(&fast)?).kept_whole;
        table.score_by(&merges, fast.model.unk_token.as_deref(), whole);
    } else {
        table.put_vocab(&fast)?;
        keys = splitting(&fast, pre)?;
        keys.insert(MERGES.into(), Value::Texts(merges));
    }
    let is_by_scores = spaces.is_some();
    keys.extend(spaces.as_ref().map(|spaces| (SPACE_PREFIX.into(), Value::Flag(spaces.has_prefix))));
    let mut warnings = Vec::from_iter(spaces.and_then(|spaces| spaces.warning()));
    warnings.extend(table.put_added(&fast.added_tokens, added_elsewhere(files, &settings)?));
    warnings.extend(table.emptiness());

    keys.insert_before(0, MODEL.into(), Value::Text(if is_by_scores { BY_SCORES } else { BY_MERGES }.into()));
    keys.entry(PRE.into()).or_insert(Value::Text("default".into()));
    let tokens = table.finish(is_by_scores, &mut keys)?;
    let post_processor = has_fast.then_some(&fast.post_processor);
    let sources =
        special::Sources { files, settings: &settings, config, post_processor, tokens: &tokens, is_by_scores };
    warnings.extend(sources.add_to(&mut keys)?);
    keys.insert(TOKENS.into(), Value::Texts(tokens));
    Ok((keys, warnings))
}

fn no_tokenizer() -> Error {
    err!(Usage, "a GGUF file has its tokenizer inside, and none was found")
        .help("put tokenizer.json beside the checkpoint, or name the model that training started from with --base")
}

/// transformers reads `tokenizer.json`, so a `tokenizer.model` that has fallen behind it does not count.
fn agree(pieces: &SentencePiece, fast: &TokenizerJson) -> bool {
    let added: HashSet<u32> = fast.added_tokens.iter().map(|token| token.id).collect();
    let is_piece = |id: u32, text: &str| pieces.pieces.get(id as usize).is_some_and(|piece| piece.text == text);
    fast.model.vocab.iter().all(|(id, text)| is_piece(id, text) || added.contains(&id))
}

/// The keys that say how a tokenizer of bytes splits its text.
fn splitting(fast: &TokenizerJson, stated: Option<&str>) -> Result<Keys> {
    let normalizers = pre::steps(&fast.normalizer, "normalizers");
    let is_nfc = |step: &&Json| step["type"] == "NFC";
    let rules =
        Rules::recognise(&fast.pre_tokenizer, fast.model.ignore_merges).filter(|_| normalizers.iter().all(is_nfc));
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
    let mut keys = Keys::from([(PRE.into(), Value::Text(name.into()))]);
    if normalizers.iter().any(is_nfc) {
        keys.insert(NFC.into(), Value::Flag(true));
    }
    Ok(keys)
}

/// The added tokens that older releases of transformers keep outside `tokenizer.json`. Later ones count.
fn added_elsewhere(files: &Files, settings: &Json) -> Result<Vec<Added>> {
    let mut added = Vec::new();
    for (content, id) in files.config("added_tokens.json")?.as_object().into_iter().flatten() {
        let id = id.as_u64().and_then(|id| u32::try_from(id).ok());
        added.extend(id.map(|id| Added { id, content: content.clone(), special: false }));
    }
    for (id, token) in settings["added_tokens_decoder"].as_object().into_iter().flatten() {
        if let Some((id, content)) = id.parse().ok().zip(token["content"].as_str()) {
            added.push(Added { id, content: content.into(), special: token["special"] == true });
        }
    }
    Ok(added)
}

/// llama.cpp hides control tokens in its output, and some tokenizers do not mark all of theirs.
fn looks_special(text: &str) -> bool {
    let is_between = |(start, end): (&str, &str)| text.starts_with(start) && text.ends_with(end);
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || [("<|", "|>"), ("<\u{ff5c}", "\u{ff5c}>"), ("<unused", ">")].into_iter().any(is_between)
}

impl<'t> Table<'t> {
    fn put(&mut self, id: usize, token: Token<'t>) -> Result<()> {
        let rows = self.0.len();
        let place = self.0.get_mut(id).ok_or_else(|| {
            err!(Usage, "the tokenizer has the id {id}, and the embedding has only {rows} rows")
                .help("it may be another model's; put this model's own beside the checkpoint")
        })?;
        *place = Some(token);
        Ok(())
    }

    fn put_pieces(&mut self, model: &'t SentencePiece) -> Result<()> {
        if model.trainer.algorithm != 2 {
            return Err(unlike_llama_cpp("tokenizer.model is not of SentencePiece's type BPE"));
        }
        if !model.normalizer.replacements.is_empty() {
            return Err(unlike_llama_cpp("tokenizer.model normalises its text"));
        }
        for (id, piece) in model.pieces.iter().enumerate() {
            self.put(id, Token { text: (&piece.text).into(), kind: piece.kind().into(), score: piece.score })?;
        }
        Ok(())
    }

    fn put_vocab(&mut self, fast: &'t TokenizerJson) -> Result<()> {
        let model = &fast.model;
        let has_marks = [&model.continuing_subword_prefix, &model.end_of_word_suffix]
            .into_iter()
            .flatten()
            .any(|mark| !mark.is_empty());
        if has_marks || model.kind.as_ref().is_some_and(|kind| kind != "BPE") || model.vocab.iter().next().is_none() {
            return Err(unlike_llama_cpp("the model in tokenizer.json is not plain BPE"));
        }
        // Those are placed later, and may be left out.
        let added: HashSet<u32> = fast.added_tokens.iter().map(|token| token.id).collect();
        for (id, text) in model.vocab.iter().filter(|(id, _)| !added.contains(id)) {
            self.put(id as usize, Token { text: text.into(), kind: NORMAL, score: 0.0 })?;
        }
        Ok(())
    }

    /// llama.cpp first joins the pair whose token scores highest, so a token's score falls with its first merge.
    fn score_by(&mut self, merges: &Texts, unknown: Option<&str>, kept_whole: &[String]) {
        let kept_whole: HashSet<&str> = kept_whole.iter().map(String::as_str).collect();
        let mut ranks = HashMap::new();
        for (rank, merge) in merges.iter().enumerate() {
            ranks.entry(merge.replacen(' ', "", 1)).or_insert(rank);
        }
        for token in self.0.iter_mut().flatten() {
            let is_byte = token.text.len() == 6 && token.text.starts_with("<0x") && token.text.ends_with('>');
            token.kind = if is_byte {
                BYTE
            } else if unknown == Some(&token.text) {
                UNKNOWN
            } else if kept_whole.contains(&*token.text) {
                USER_DEFINED
            } else {
                NORMAL
            };
            token.score = -(*ranks.get(&*token.text).unwrap_or(&merges.count()) as f32);
        }
    }

    /// It warns of those that the embedding has no rows for.
    fn put_added(&mut self, of_fast: &'t [Added], others: Vec<Added>) -> Option<Diagnostic> {
        let mut beyond = indexmap::IndexSet::new();
        let is_known = |added: &&Added| {
            let known = self.0.get(added.id as usize).and_then(Option::as_ref);
            known.is_some_and(|known| known.text == added.content && [UNKNOWN, CONTROL].contains(&known.kind))
        };
        let new: Vec<&Added> = of_fast.iter().filter(|added| !is_known(added)).collect();
        let special: HashSet<u32> = of_fast.iter().filter(|added| added.special).map(|added| added.id).collect();
        for added in others.iter().chain(new) {
            let Some(place) = self.0.get_mut(added.id as usize) else {
                beyond.insert(added.content.clone());
                continue;
            };
            let is_control = added.special || special.contains(&added.id) || looks_special(&added.content);
            let kind = if is_control { CONTROL } else { USER_DEFINED };
            *place = Some(Token { text: added.content.clone().into(), kind, score: ADDED_SCORE });
        }
        let message =
            format!("the embedding has no rows for the added tokens {}, so they are left out", text::list(&beyond, 6));
        (!beyond.is_empty()).then(|| Diagnostic::warning(message))
    }

    /// Embeddings are padded by some hundred rows at most.
    fn emptiness(&self) -> Option<Diagnostic> {
        let (rows, empty) = (self.0.len(), self.0.iter().filter(|place| place.is_none()).count());
        let warning = err!(Usage, "the tokenizer has no token for {empty} of the embedding's {rows} rows");
        (empty > 1024 && empty > rows / 10).then(|| warning.help("see that it is this model's").into_warning())
    }

    /// Adds the types and scores to `keys`, and gives the tokens.
    fn finish(self, has_scores: bool, keys: &mut Keys) -> Result<Texts> {
        let (mut tokens, mut types, mut scores) = (Texts::default(), Vec::new(), Vec::new());
        for (id, place) in self.0.into_iter().enumerate() {
            let unused = || Token { text: format!("[PAD{id}]").into(), kind: UNUSED, score: UNUSED_SCORE };
            let Token { text, kind, score } = place.unwrap_or_else(unused);
            // llama.cpp looks for these in the text before it marks the spaces.
            let text = if kind == USER_DEFINED && has_scores { text.replace(SPACE, " ").into() } else { text };
            tokens.push(&[&text]);
            types.push(kind);
            scores.push(score);
        }
        let mut seen = HashSet::with_capacity(tokens.count());
        if let Some(twice) = tokens.iter().find(|token| !seen.insert(*token)) {
            return Err(err!(Checkpoint, "the token {twice:?} has two ids, which llama.cpp does not load")
                .help("the tokenizer's files may be from different saves"));
        }
        keys.insert(TYPES.into(), Value::Integers(types));
        if has_scores {
            keys.insert(SCORES.into(), Value::Floats(scores));
        }
        Ok(tokens)
    }
}
