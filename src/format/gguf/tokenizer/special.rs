//! The keys about whole texts: the tokens that begin and end one, and the chat templates.

use serde_json::Value as Json;

use super::files::Files;
use super::{ADD_BOS, ADD_EOS, ROLES, TEMPLATE, pre};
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
        let mut ids = ROLES.map(|(role, _)| self.id_of(role, &older));
        for (end, key) in [ADD_BOS, ADD_EOS].into_iter().enumerate() {
            let (is_added, warning) = self.is_added(end, &mut ids[end]);
            keys.insert(key.into(), Value::Flag(is_added));
            warnings.extend(warning);
        }
        keys.insert("tokenizer.ggml.add_sep_token".into(), Value::Flag(false));
        for ((_, key), id) in ROLES.into_iter().zip(ids) {
            keys.extend(id.map(|id| (key.into(), Value::Integer(id as i64))));
        }
        if ids[1].is_none() {
            let warning = err!(Usage, "no file names the token that ends a text, so llama.cpp will guess it");
            warnings.push(warning.help("set eos_token in tokenizer_config.json").into_warning());
        }
        if let Some(flag) = self.settings["clean_up_tokenization_spaces"].as_bool() {
            keys.insert("tokenizer.ggml.clean_spaces".into(), Value::Flag(flag));
        }
        self.add_templates(keys)?;
        Ok(warnings)
    }

    fn find(&self, token: &str) -> Option<usize> {
        self.tokens.iter().position(|own| own == token)
    }

    /// The tokenizer's own files come before the model's config.
    fn id_of(&self, role: &str, older: &Json) -> Option<usize> {
        for named in [self.settings, older].map(|file| &file[format!("{role}_token")]) {
            if let Some(id) = named.as_str().or(named["content"].as_str()).and_then(|token| self.find(token)) {
                return Some(id);
            }
        }
        let stated = [self.config, &self.config["text_config"]].map(|config| &config[format!("{role}_token_id")]);
        let id = stated.into_iter().find_map(|id| id.as_u64().or(id[0].as_u64()))?;
        Some(id as usize).filter(|id| *id < self.tokens.count())
    }

    /// Whether a token is put at an `end` of every text: 0 is its beginning. `id` is the token that has that role.
    fn is_added(&self, end: usize, id: &mut Option<usize>) -> (bool, Option<Diagnostic>) {
        let field = format!("add_{}_token", ROLES[end].0);
        let stated = self.settings[&field].as_bool();
        let Some(processor) = self.post_processor.filter(|processor| !processor.is_null()) else {
            let is_usual = end == 0 && self.is_by_scores && self.post_processor.is_none();
            return (stated.unwrap_or(is_usual) && id.is_some(), None);
        };
        let added = &added_by(processor)[end];
        let only = if let [token] = added[..] { self.find(token) } else { None };
        *id = id.or(only);
        let is_added = only.is_some() && only == *id;
        let warning = if !is_added && !added.is_empty() {
            Some(format!("tokenizer.json adds {} to every text, and llama.cpp will not", added.join(" ")))
        } else {
            let message = format!(
                "tokenizer_config.json has {field} = {}, and tokenizer.json, which counts, does the opposite",
                !is_added
            );
            (stated == Some(!is_added)).then_some(message)
        };
        (is_added, warning.map(Diagnostic::warning))
    }

    fn add_templates(&self, keys: &mut Keys) -> Result<()> {
        let mut templates = Vec::new();
        if let Some(usual) = self.files.text("chat_template.jinja")? {
            templates.push(("default".to_owned(), usual));
            for path in self.files.names() {
                if let Some(name) =
                    path.strip_prefix("additional_chat_templates/").and_then(|file| file.strip_suffix(".jinja"))
                {
                    templates.extend(self.files.text(path)?.map(|template| (name.into(), template)));
                }
            }
        } else {
            let of_processor = self.files.config("chat_template.json")?;
            let stated = &if of_processor.is_null() { self.settings } else { &of_processor }["chat_template"];
            templates.extend(stated.as_str().map(|template| ("default".into(), template.into())));
            for named in stated.as_array().into_iter().flatten() {
                let both = named["name"].as_str().zip(named["template"].as_str());
                templates.extend(both.map(|(name, template)| (name.into(), template.into())));
            }
        }
        let mut names = Texts::default();
        for (name, template) in templates {
            if name == "default" {
                keys.insert(TEMPLATE.into(), Value::Text(template));
            } else {
                let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                keys.insert(format!("{TEMPLATE}.{name}"), Value::Text(template));
                names.push(&[&name]);
            }
        }
        if names.count() > 0 {
            keys.insert(format!("{TEMPLATE}s"), Value::Texts(names));
        }
        Ok(())
    }
}

/// The tokens that a post-processor puts before a text, and those after it.
fn added_by(processor: &Json) -> [Vec<&str>; 2] {
    let mut added = [vec![], vec![]];
    for step in pre::steps(processor, "processors") {
        added[0].extend(step["cls"][0].as_str());
        added[1].extend(step["sep"][0].as_str());
        let mut end = 0;
        for item in step["single"].as_array().into_iter().flatten() {
            match item["SpecialToken"]["id"].as_str() {
                Some(token) => added[end].push(token),
                None => end = 1,
            }
        }
    }
    added
}
