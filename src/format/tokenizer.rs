//! How many ids a tokenizer's file uses.

use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::error::Result;
use crate::io::Location;
use crate::{limits, text};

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

/// 0 for a file that says nothing about that, or is not in the form that its `name` suggests.
pub fn ids_used(name: &str, location: &Location) -> Result<u64> {
    let bytes = || location.read(4 * limits::CONFIG_BYTES);
    let lines = |bytes: &[u8]| text::decode(bytes).0.lines().count() as u64;
    Ok(match name {
        "tokenizer.json" | "tokenizer_config.json" => {
            let Tokenizer { added_tokens, added_tokens_decoder, model } = parse(&bytes()?);
            let ids = added_tokens.iter().map(|token| token.id);
            let ids = ids.chain(added_tokens_decoder.keys().filter_map(|id| id.parse().ok()));
            ids.map(|id| id.saturating_add(1)).fold(model.vocab.0, u64::max)
        }
        "added_tokens.json" | "vocab.json" => parse::<Size>(&bytes()?).0,
        _ if name == "vocab.txt" || name.ends_with(".tiktoken") => lines(&bytes()?),
        "tokenizer.model" | "spiece.model" => sentence_pieces(&bytes()?),
        _ => 0,
    })
}

fn parse<T: serde::de::DeserializeOwned + Default>(bytes: &[u8]) -> T {
    serde_json::from_str(&text::decode(bytes).0).unwrap_or_default()
}

/// SentencePiece's protobuf begins with its pieces, each the byte 0x0a, a length of seven bits to a byte, and contents.
fn sentence_pieces(mut bytes: &[u8]) -> u64 {
    let mut count = 0;
    loop {
        let (length, rest) = match *bytes {
            [0x0a, low @ ..0x80, ref rest @ ..] => (usize::from(low), rest),
            [0x0a, low, high @ ..0x80, ref rest @ ..] => (usize::from(low & 0x7f) | usize::from(high) << 7, rest),
            _ => return count,
        };
        let Some(next) = rest.get(length..) else { return count };
        (bytes, count) = (next, count + 1);
    }
}
