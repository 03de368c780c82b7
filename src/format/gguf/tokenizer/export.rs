//! Makes transformers' files from the keys of a tokenizer, so that they tokenize as llama.cpp does.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::pre::Rules;
use super::{ADD_BOS, ADD_EOS, BY_MERGES, BY_SCORES, MERGES, MODEL, NFC, PRE, ROLES, SCORES, SPACE, SPACE_PREFIX};
use super::{BOS, EOS, GENERATION_CONFIG, PAD, UNK, halves, stops};
use super::{CONTROL, NORMAL, TEMPLATE, TOKENS, TYPES, UNKNOWN, UNUSED, USER_DEFINED};
use crate::error::Result;
use crate::format::config;
use crate::format::gguf::{Keys, Texts, Value};

#[derive(Serialize)]
struct TokenizerJson<'k> {
    version: &'static str,
    added_tokens: Vec<Json>,
    #[serde(flatten)]
    steps: Json,
    post_processor: Json,
    model: Model<'k>,
}

#[derive(Serialize)]
struct Model<'k> {
    #[serde(flatten)]
    settings: Json,
    vocab: IndexMap<&'k str, usize>,
    merges: Vec<(&'k str, &'k str)>,
}

struct Tokenizer<'k> {
    keys: &'k Keys,
    tokens: &'k Texts,
    types: &'k [i64],
}

/// Their names and bytes.
pub fn to_files(keys: &Keys) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let (tokens, types) = match (keys.get(TOKENS), keys.get(TYPES)) {
        (Some(Value::Texts(tokens)), Some(Value::Integers(types))) if types.len() == tokens.count() => (tokens, types),
        _ => bail!(Checkpoint, "its tokens have no types"),
    };
    let tokenizer = Tokenizer { keys, tokens, types };
    let (steps, model) = match tokenizer.text(MODEL) {
        BY_MERGES => tokenizer.by_merges()?,
        BY_SCORES => tokenizer.by_scores()?,
        other => bail!(Checkpoint, "mapc does not know its kind, `{other}`"),
    };
    let (added_tokens, post_processor) = (tokenizer.added(), tokenizer.post_processor());
    let fast = serde_json::to_vec(&TokenizerJson { version: "1.0", added_tokens, steps, post_processor, model });
    let fast = fast.map_err(|error| err!(Checkpoint, "{error}"))?;
    let mut files = vec![("tokenizer.json", fast), ("tokenizer_config.json", config::to_bytes(&tokenizer.settings()))];
    // The model's config has only the first of them.
    let stops = Vec::from_iter(stops::of_keys(keys, tokens));
    if stops.len() > 1 {
        let [first, pad] = [BOS, PAD].map(|role| tokenizer.token(role.key).map(|(_, id)| id));
        let generation = json!({"bos_token_id": first, "eos_token_id": stops, "pad_token_id": pad});
        files.push((GENERATION_CONFIG, config::to_bytes(&generation)));
    }
    Ok(files)
}

impl<'k> Tokenizer<'k> {
    fn text(&self, key: &str) -> &'k str {
        if let Some(Value::Text(text)) = self.keys.get(key) { text } else { "" }
    }

    fn flag(&self, key: &str) -> Option<bool> {
        if let Some(Value::Flag(flag)) = self.keys.get(key) { Some(*flag) } else { None }
    }

    /// The token whose id is under `key`.
    fn token(&self, key: &str) -> Option<(&'k str, i64)> {
        let Some(&Value::Integer(id)) = self.keys.get(key) else { return None };
        Some((self.tokens.get(id.try_into().ok()?)?, id))
    }

    /// Without the rows that only pad the embedding.
    fn vocab(&self) -> IndexMap<&'k str, usize> {
        let count = self.types.iter().rposition(|kind| *kind != UNUSED).map_or(0, |last| last + 1);
        self.tokens.iter().zip(0..count).collect()
    }

    fn by_merges(&self) -> Result<(Json, Model<'k>)> {
        let name = self.text(PRE);
        let rules =
            Rules::named(name).ok_or_else(|| err!(Checkpoint, "mapc does not know the pre-tokenizer `{name}`"))?;
        let Some(Value::Texts(merges)) = self.keys.get(MERGES) else { bail!(Checkpoint, "it has no merges") };
        let steps = json!({
            "normalizer": (self.flag(NFC) == Some(true)).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": rules.steps()},
            "decoder": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true, "use_regex": true},
        });
        let settings = json!({"type": "BPE", "ignore_merges": rules.ignore_merges});
        let merges = merges.iter().filter_map(|merge| merge.split_once(' ')).collect();
        Ok((steps, Model { settings, vocab: self.vocab(), merges }))
    }

    fn by_scores(&self) -> Result<(Json, Model<'k>)> {
        let scores = match self.keys.get(SCORES) {
            Some(Value::Floats(scores)) if scores.len() == self.tokens.count() => scores,
            _ => bail!(Checkpoint, "its tokens have no scores"),
        };
        let vocab = self.vocab();
        let mut pieces: Vec<(&str, usize)> = vocab.iter().map(|(piece, id)| (*piece, *id)).collect();
        pieces.retain(|(_, id)| self.types[*id] == NORMAL);
        pieces.sort_by(|a, b| scores[b.1].total_cmp(&scores[a.1]));
        let mut merges = Vec::new();
        for (piece, _) in pieces {
            merges.extend(halves(piece).filter(|(left, right)| vocab.contains_key(left) && vocab.contains_key(right)));
        }

        let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
        let unmark = json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "});
        let mut decoders = vec![unmark, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
        if self.flag(SPACE_PREFIX) != Some(false) {
            normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let steps = json!({
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        });
        let unknown = self.types.iter().position(|kind| *kind == UNKNOWN).and_then(|id| self.tokens.get(id));
        let unknown = self.token(UNK.key).map(|(token, _)| token).or(unknown);
        let settings = json!({"type": "BPE", "byte_fallback": true, "fuse_unk": true, "unk_token": unknown});
        Ok((steps, Model { settings, vocab, merges }))
    }

    fn added(&self) -> Vec<Json> {
        let mut added = Vec::new();
        for (id, (content, kind)) in self.tokens.iter().zip(self.types).enumerate() {
            if [UNKNOWN, CONTROL, USER_DEFINED].contains(kind) {
                added.push(json!({
                    "id": id, "content": content, "special": *kind != USER_DEFINED,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
            }
        }
        added
    }

    /// The tokens that are put before and after every text. Where the file is silent, llama.cpp has its defaults.
    fn ends(&self) -> [Option<(&'k str, i64)>; 2] {
        let is_usual =
            self.text(MODEL) == BY_SCORES || Rules::named(self.text(PRE)).is_some_and(|rules| rules.adds_bos);
        let first = if self.flag(ADD_BOS).unwrap_or(is_usual) { self.token(BOS.key) } else { None };
        let last = if self.flag(ADD_EOS).unwrap_or(false) { self.token(EOS.key) } else { None };
        [first, last]
    }

    fn post_processor(&self) -> Json {
        let ends = self.ends();
        let template = |sequence: &str, kind: u32| {
            let [first, last] =
                ends.map(|end| end.map(|(token, _)| json!({"SpecialToken": {"id": token, "type_id": kind}})));
            let text = json!({"Sequence": {"id": sequence, "type_id": kind}});
            first.into_iter().chain([text]).chain(last).collect::<Vec<_>>()
        };
        let described =
            ends.into_iter().flatten().map(|(token, id)| (token, json!({"id": token, "ids": [id], "tokens": [token]})));
        json!({
            "type": "TemplateProcessing",
            "single": template("A", 0),
            "pair": ([template("A", 0), template("B", 1)].concat()),
            "special_tokens": Json::from_iter(described),
        })
    }

    fn settings(&self) -> Json {
        let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
        for role in ROLES {
            if let Some((token, _)) = self.token(role.key) {
                settings[format!("{}_token", role.name)] = token.into();
            }
        }
        let mut templates = Vec::new();
        for key in self.keys.keys() {
            let name = if key == TEMPLATE { Some("default") } else { key.strip_prefix(&format!("{TEMPLATE}.")) };
            templates.extend(name.map(|name| json!({"name": name, "template": self.text(key)})));
        }
        match &templates[..] {
            [] => {}
            [only] if only["name"] == "default" => settings["chat_template"] = only["template"].clone(),
            _ => settings["chat_template"] = templates.into(),
        }
        settings
    }
}
