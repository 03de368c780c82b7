//! Sees that the rows which a route trims as padding belong to no token.

use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Lowered, Options, Route};
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::io::Location;
use crate::runtime::{self, sample};
use crate::store::Companions;
use crate::{limits, text};

/// Refuses to cut off rows that hold values and that the tokenizer or `args` uses, unless the user states the size.
pub fn check(route: &Route, lowered: &Lowered, files: &Companions, options: &Options) -> Result<Option<Diagnostic>> {
    let Some(kept) = route.vocabulary else { return Ok(None) };
    let mut cut = Vec::new();
    for (name, trimmed) in lowered.trimmed.iter().filter(|(_, trimmed)| trimmed.kept == kept) {
        let length = trimmed.tensor.shape()[trimmed.axis];
        let first_rows = trimmed.tensor.view.slice(trimmed.axis, kept..length.min(kept + 8));
        if has_values(&trimmed.tensor.with_view(first_rows))? {
            cut.push((name, length));
        }
    }
    let Some(&(name, length)) = cut.first() else { return Ok(None) };
    let recorded = route.checkpoint.args["vocab_size"].as_u64().map(|size| (size, "args".to_owned()));
    let user = tokens(files)?.into_iter().chain(recorded).filter(|(size, _)| *size > kept).max();
    let is_stated = options.from_set.contains_key("vocab_size");
    let Some((used, by)) = user else {
        // No framework pads to a size that neither 8 nor its ranks divide.
        let tp = u64::from(route.checkpoint.degrees.tp);
        let is_odd = !(is_stated || length.is_multiple_of(8) || tp > 1 && length.is_multiple_of(tp));
        let warning = err!(Map, "{name} is cut from {length} rows to the config's vocab_size of {kept}")
            .help(format!("if those are added tokens and no padding, add --from-set vocab_size={length}"));
        return Ok(is_odd.then(|| warning.into_warning()));
    };
    let error = err!(Map, "{by} has a vocabulary of {used}, and {name} would be cut to a vocab_size of {kept}")
        .note("the rows of added tokens would be trimmed as padding");
    if is_stated {
        return Ok(Some(error.into_warning()));
    }
    Err(error.help(format!("correct the config, or add --from-set vocab_size={}", used.min(length))))
}

fn has_values(rows: &Stored) -> Result<bool> {
    if rows.bytes() > 4 << 20 {
        return Ok(sample::sample(rows)?.iter().any(|value| *value != 0.0));
    }
    Ok(runtime::read(rows)?.iter().any(|byte| *byte != 0))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tokenizer {
    added_tokens: Vec<Added>,
    added_tokens_decoder: HashMap<String, IgnoredAny>,
    model: Model,
}

#[derive(Deserialize)]
struct Added {
    id: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: Size,
}

/// One more than the highest id in a map of tokens, or the length of a list. The tokens themselves are not held.
#[derive(Default)]
struct Size(u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl<'de> Visitor<'de> for Size {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, id)) = tokens.next_entry::<IgnoredAny, u64>()? {
            self.0 = self.0.max(id.saturating_add(1));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while tokens.next_element::<IgnoredAny>()?.is_some() {
            self.0 += 1;
        }
        Ok(self)
    }
}

/// How many ids each of the tokenizer's files uses, and its name.
fn tokens(files: &Companions) -> Result<Vec<(u64, String)>> {
    let mut sizes = Vec::new();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        let Some(location) = files.carried.get(name) else { continue };
        let Tokenizer { added_tokens, added_tokens_decoder, model } = parse(location)?;
        let ids = added_tokens.iter().map(|token| token.id);
        let ids = ids.chain(added_tokens_decoder.keys().filter_map(|id| id.parse().ok()));
        sizes.push((ids.map(|id| id.saturating_add(1)).fold(model.vocab.0, u64::max), name.into()));
    }
    for name in ["added_tokens.json", "vocab.json"] {
        if let Some(location) = files.carried.get(name) {
            sizes.push((parse::<Size>(location)?.0, name.into()));
        }
    }
    Ok(sizes)
}

/// A file of another form says nothing about the vocabulary.
fn parse<T: serde::de::DeserializeOwned + Default>(location: &Location) -> Result<T> {
    let (text, _) = text::decode(&location.read(4 * limits::CONFIG_BYTES)?);
    Ok(serde_json::from_str(&text).unwrap_or_default())
}
