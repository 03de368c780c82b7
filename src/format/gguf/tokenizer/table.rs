//! The token of each row of the embedding, with its type and its score.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::files::{Added, SentencePiece, TokenizerJson};
use super::spaces::Spaces;
use super::{BYTE, CONTROL, NORMAL, SCORES, SPACE, TYPES, UNKNOWN, UNUSED, USER_DEFINED, halves, unlike_llama_cpp};
use crate::error::{Diagnostic, Result};
use crate::format::gguf::{Keys, Texts, Value};
use crate::text;

const ADDED_SCORE: f32 = -1000.0;
const UNUSED_SCORE: f32 = -10000.0;

#[derive(Clone)]
struct Token<'t> {
    text: Cow<'t, str>,
    kind: i64,
    score: f32,
}

pub struct Table<'t>(Vec<Option<Token<'t>>>);

/// llama.cpp hides control tokens in its output, and some tokenizers do not mark all of theirs.
fn looks_special(text: &str) -> bool {
    let is_between = |(start, end): (&str, &str)| text.starts_with(start) && text.ends_with(end);
    ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&text)
        || [("<|", "|>"), ("<\u{ff5c}", "\u{ff5c}>"), ("<unused", ">")].into_iter().any(is_between)
}

impl<'t> Table<'t> {
    pub fn new(rows: usize) -> Self {
        Self(vec![None; rows])
    }

    fn put(&mut self, id: usize, token: Token<'t>) -> Result<()> {
        let rows = self.0.len();
        let place = self.0.get_mut(id).ok_or_else(|| {
            err!(Usage, "the tokenizer has the id {id}, and the embedding has only {rows} rows")
                .help("it may be another model's; put this model's own beside the checkpoint")
        })?;
        *place = Some(token);
        Ok(())
    }

    pub fn put_pieces(&mut self, model: &'t SentencePiece) -> Result<()> {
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

    pub fn put_vocab(&mut self, fast: &'t TokenizerJson) -> Result<()> {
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

    fn ids(&self) -> HashMap<&str, usize> {
        let mut ids = HashMap::with_capacity(self.0.len());
        for (id, place) in self.0.iter().enumerate() {
            ids.extend(place.as_ref().map(|token| (&*token.text, id)));
        }
        ids
    }

    /// For each id, the rank of the first merge that makes its token.
    fn first_merges(&self, ids: &HashMap<&str, usize>, merges: &Texts) -> Vec<Option<u32>> {
        let mut ranks = vec![None; self.0.len()];
        for (rank, merge) in (0..).zip(merges.iter()) {
            if let Some(&id) = ids.get(&*merge.replacen(' ', "", 1)) {
                ranks[id].get_or_insert(rank);
            }
        }
        ranks
    }

    /// llama.cpp first joins the pair whose token scores highest, so a token's score falls with its first merge.
    pub fn score_by(&mut self, merges: &Texts, unknown: Option<&str>, kept_whole: &[String]) {
        let kept_whole: HashSet<&str> = kept_whole.iter().map(String::as_str).collect();
        let ranks = self.first_merges(&self.ids(), merges);
        for (place, rank) in self.0.iter_mut().zip(ranks) {
            let Some(token) = place else { continue };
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
            token.score = -(rank.unwrap_or(merges.count() as u32) as f32);
        }
    }

    /// By scores, llama.cpp joins any two tokens that spell a third. This warns of those that `merges` never give.
    pub fn unmerged(&self, merges: &Texts, spaces: &Spaces) -> Option<Diagnostic> {
        let ids = self.ids();
        let (ranks, mut found) = (self.first_merges(&ids, merges), Vec::new());
        for (place, rank) in self.0.iter().zip(ranks) {
            let Some(Token { text, kind: NORMAL, .. }) = place else { continue };
            let is_made = rank.is_some() && !spaces.splits(text);
            if !is_made && halves(text).any(|(left, right)| ids.contains_key(left) && ids.contains_key(right)) {
                found.push(text);
            }
        }
        let message =
            format!("llama.cpp will merge text into tokens that tokenizer.json never gives: {}", text::list(&found, 6));
        (!found.is_empty()).then(|| Diagnostic::warning(message))
    }

    /// It warns of those that the embedding has no rows for.
    pub fn put_added(&mut self, of_fast: &'t [Added], others: &[Added]) -> Option<Diagnostic> {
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
    pub fn emptiness(&self) -> Option<Diagnostic> {
        let (rows, empty) = (self.0.len(), self.0.iter().filter(|place| place.is_none()).count());
        let warning = err!(Usage, "the tokenizer has no token for {empty} of the embedding's {rows} rows");
        (empty > 1024 && empty > rows / 10).then(|| warning.help("see that it is this model's").into_warning())
    }

    /// Adds the types and scores to `keys`, and gives the tokens.
    pub fn finish(self, has_scores: bool, keys: &mut Keys) -> Result<Texts> {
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
