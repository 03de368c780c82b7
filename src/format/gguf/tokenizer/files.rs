//! Reads the files in which transformers and SentencePiece save a tokenizer.

use std::borrow::Cow;
use std::cell::RefCell;
use std::fmt;

use indexmap::{IndexMap, IndexSet};
use prost::Message;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

use super::GENERATION_CONFIG;
use crate::error::Result;
use crate::format::gguf::Texts;
use crate::format::{config, not_a_checkpoint};
use crate::io::{Inputs, Location};
use crate::limits;

const LARGEST: u64 = 4 * limits::CONFIG_BYTES;

/// The files around a model, by their names.
pub struct Files<'a> {
    all: &'a IndexMap<String, Location>,
    inputs: &'a Inputs,
    used: RefCell<IndexSet<String>>,
}

impl<'a> Files<'a> {
    pub fn new(all: &'a IndexMap<String, Location>, inputs: &'a Inputs) -> Self {
        Self { all, inputs, used: RefCell::default() }
    }

    /// The names of those that have been read.
    pub fn used(self) -> IndexSet<String> {
        self.used.into_inner()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.all.keys().map(String::as_str)
    }

    fn take(&self, name: &str) -> Option<&Location> {
        let file = self.all.get(name)?;
        self.used.borrow_mut().insert(name.into());
        Some(file)
    }

    /// Null, if it is not there.
    pub(super) fn config(&self, name: &str) -> Result<Json> {
        self.take(name).map_or(Ok(Json::Null), |file| config::read(file, self.inputs))
    }

    /// It does not count as used, since most of it has no place in the file.
    pub(super) fn generation_config(&self) -> Result<Json> {
        self.all.get(GENERATION_CONFIG).map_or(Ok(Json::Null), |file| config::read(file, self.inputs))
    }

    /// With line ends as Python reads them.
    pub(super) fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(file) = self.take(name) else { return Ok(None) };
        let text = self.inputs.read_text(file, LARGEST)?;
        check_content(file, text.as_bytes())?;
        Ok(Some(text.replace("\r\n", "\n")))
    }

    fn parse<T>(&self, name: &str, parse: impl Fn(&[u8]) -> Result<T, String>) -> Result<Option<T>> {
        let Some(file) = self.take(name) else { return Ok(None) };
        let bytes = self.inputs.open(file)?.read_all(LARGEST)?;
        check_content(file, &bytes)?;
        let help = "GGUF needs a BPE tokenizer, as transformers' save_pretrained writes it";
        parse(&bytes).map(Some).map_err(|cause| err!(Checkpoint, "cannot read {file}: {cause}").help(help))
    }

    fn json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, |bytes| {
            serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0).map_err(|error| error.to_string())
        })
    }

    pub(super) fn tokenizer_json(&self) -> Result<Option<TokenizerJson>> {
        self.json("tokenizer.json")
    }

    /// The older pair of files, which does not say how text is split.
    pub(super) fn vocab_and_merges(&self) -> Result<Option<TokenizerJson>> {
        let Some((vocab, merges)) = self.json("vocab.json")?.zip(self.text("merges.txt")?) else { return Ok(None) };
        let merges = Merges(merges.lines().filter(|line| !line.starts_with("#version") && !line.is_empty()).collect());
        Ok(Some(TokenizerJson { model: Model { vocab, merges, ..Model::default() }, ..TokenizerJson::default() }))
    }

    pub(super) fn sentence_piece(&self) -> Result<Option<SentencePiece>> {
        self.parse("tokenizer.model", |bytes| {
            let model = SentencePiece::decode(bytes).ok().filter(|model| !model.pieces.is_empty());
            model.ok_or("it is not SentencePiece's, and no tokenizer.json is beside it".into())
        })
    }
}

fn check_content(file: &Location, bytes: &[u8]) -> Result<()> {
    if bytes.is_empty() || bytes.starts_with(b"version https://git-lfs") {
        return Err(not_a_checkpoint(&file.to_string(), bytes));
    }
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TokenizerJson {
    pub added_tokens: Vec<Added>,
    pub normalizer: Json,
    pub pre_tokenizer: Json,
    pub post_processor: Json,
    pub model: Model,
}

#[derive(Default, Deserialize)]
pub struct Added {
    pub id: u32,
    pub content: String,
    #[serde(default)]
    pub special: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    #[serde(default)]
    pub single_word: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Model {
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub vocab: Vocab,
    pub merges: Merges,
    pub byte_fallback: bool,
    pub ignore_merges: bool,
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
}

#[derive(Default)]
pub struct Vocab {
    texts: Texts,
    ids: Vec<u32>,
}

impl Vocab {
    pub fn iter(&self) -> impl Iterator<Item = (u32, &str)> {
        self.ids.iter().copied().zip(self.texts.iter())
    }
}

/// Each as its two parts with a space between.
#[derive(Default)]
pub struct Merges(pub Texts);

#[derive(Deserialize)]
struct Token<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Vocab {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Vocab {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tokens and their ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut tokens: A) -> Result<Self, A::Error> {
        while let Some((Token(text), id)) = tokens.next_entry()? {
            self.texts.push(&[&text]);
            self.ids.push(id);
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Merges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while merges.next_element_seed(NextMerge(&mut self.0))?.is_some() {}
        Ok(self)
    }
}

/// Adds one merge, which is a pair or, in older files, one string.
struct NextMerge<'t>(&'t mut Texts);

impl<'de> serde::de::DeserializeSeed<'de> for NextMerge<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NextMerge<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a merge")
    }

    fn visit_str<E>(self, merge: &str) -> Result<(), E> {
        self.0.push(&[merge]);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<(), A::Error> {
        let (Token(left), Token(right)) = Deserialize::deserialize(serde::de::value::SeqAccessDeserializer::new(pair))?;
        self.0.push(&[&left, " ", &right]);
        Ok(())
    }
}

/// The fields of SentencePiece's `ModelProto` that matter here.
#[derive(Message)]
pub struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    pub trainer: Trainer,
    #[prost(message, required, tag = "3")]
    pub normalizer: Normalizer,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    pub kind: Option<i32>,
}

#[derive(Message)]
pub struct Trainer {
    /// 2 is BPE.
    #[prost(int32, tag = "3")]
    pub algorithm: i32,
}

#[derive(Message)]
pub struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    pub replacements: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    pub adds_space_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    pub collapses_spaces: Option<bool>,
}
