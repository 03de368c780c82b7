//! The keys about whole texts: the tokens that have a role in one, and whether they are added to it.

use serde_json::Value as Json;

use super::files::Files;
use super::{ADD_BOS, ADD_EOS, BOS, EOS, ROLES, Role, pre, stops};
use crate::error::{Diagnostic, Result};
use crate::format::gguf::{Keys, Texts, Value};

pub struct Sources<'a> {
    pub files: &'a Files<'a>,
    /// `tokenizer_config.json`, and the model's config.
    pub settings: &'a Json,
    pub config: &'a Json,
    /// Nothing, if there is no `tokenizer.json`.
    pub post_processor: Option<&'a Json>,
    pub tokens: &'a Texts,
    pub is_by_scores: bool,
}

impl Sources<'_> {
    pub fn add_to(&self, keys: &mut Keys) -> Result<Vec<Diagnostic>> {
        let (older, mut warnings) = (self.files.config("special_tokens_map.json")?, Vec::new());
        for role in ROLES {
            let mut id = self.id_of(role, &older);
            if role == BOS || role == EOS {
                let (is_added, warning) = self.is_added(role, &mut id);
                keys.insert(if role == BOS { ADD_BOS } else { ADD_EOS }.into(), Value::Flag(is_added));
                warnings.extend(warning);
            }
            keys.extend(id.map(|id| (role.key.into(), Value::Integer(id as i64))));
        }
        keys.insert("tokenizer.ggml.add_sep_token".into(), Value::Flag(false));
        if !keys.contains_key(EOS.key) {
            let warning = err!(Usage, "no file names the token that ends a text, so llama.cpp will guess it");
            warnings.push(warning.help("set eos_token in tokenizer_config.json").into_warning());
        }
        let generation = self.files.generation_config()?;
        let stated = [&generation, self.config, &self.config["text_config"]].map(|config| &config["eos_token_id"]);
        if let Some(ids) = stated.into_iter().find(|ids| !ids.is_null()) {
            warnings.extend(stops::add_to(keys, self.tokens, ids));
        }
        if let Some(flag) = self.settings["clean_up_tokenization_spaces"].as_bool() {
            keys.insert("tokenizer.ggml.clean_spaces".into(), Value::Flag(flag));
        }
        Ok(warnings)
    }

    fn find(&self, token: &str) -> Option<usize> {
        self.tokens.iter().position(|own| own == token)
    }

    /// The tokenizer's own files come before the model's config.
    fn id_of(&self, role: Role, older: &Json) -> Option<usize> {
        let field = format!("{}_token", role.name);
        for named in [&self.settings[&field], &older[&field]] {
            if let Some(id) = named.as_str().or(named["content"].as_str()).and_then(|token| self.find(token)) {
                return Some(id);
            }
        }
        let stated = [self.config, &self.config["text_config"]].map(|config| &config[format!("{field}_id")]);
        let id = stated.into_iter().find_map(|id| id.as_u64().or(id[0].as_u64()))? as usize;
        (id < self.tokens.count()).then_some(id)
    }

    /// Whether every text begins or ends with the token `id` of that role. The post-processor may tell a missing `id`.
    fn is_added(&self, role: Role, id: &mut Option<usize>) -> (bool, Option<Diagnostic>) {
        let field = format!("add_{}_token", role.name);
        let stated = self.settings[&field].as_bool();
        let Some(processor) = self.post_processor.filter(|processor| !processor.is_null()) else {
            let is_usual = role == BOS && self.is_by_scores && self.post_processor.is_none();
            return (stated.unwrap_or(is_usual) && id.is_some(), None);
        };
        let (before, after) = added_by(processor);
        let added = if role == BOS { before } else { after };
        let only = if let [token] = added[..] { self.find(token) } else { None };
        *id = id.or(only);
        let is_added = only.is_some() && only == *id;
        if !is_added && !added.is_empty() {
            let message = format!("tokenizer.json adds {} to every text, and llama.cpp will not", added.join(" "));
            return (false, Some(Diagnostic::warning(message)));
        }
        if let Some(stated) = stated
            && stated != is_added
        {
            let message = format!(
                "tokenizer_config.json has {field} = {stated}, and tokenizer.json, which counts, does the opposite"
            );
            return (is_added, Some(Diagnostic::warning(message)));
        }
        (is_added, None)
    }
}

/// The tokens that a post-processor puts before a text, and those after it.
fn added_by(processor: &Json) -> (Vec<&str>, Vec<&str>) {
    let (mut before, mut after) = (Vec::new(), Vec::new());
    for step in pre::steps(processor, "processors") {
        before.extend(step["cls"][0].as_str());
        after.extend(step["sep"][0].as_str());
        let mut is_past_text = false;
        for item in step["single"].as_array().into_iter().flatten() {
            match item["SpecialToken"]["id"].as_str() {
                Some(token) if is_past_text => after.push(token),
                Some(token) => before.push(token),
                None => is_past_text = true,
            }
        }
    }
    (before, after)
}
