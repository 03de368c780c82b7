//! The chat templates, from whichever file transformers' tokenizer takes them.

use serde_json::Value as Json;

use super::TEMPLATE;
use super::files::Files;
use crate::error::Result;
use crate::format::gguf::{Keys, Texts, Value};

const USUAL: &str = "default";

/// `settings` is `tokenizer_config.json`.
pub fn to_keys(files: &Files, settings: &Json) -> Result<Keys> {
    let mut templates = in_own_files(files)?;
    if templates.is_empty() {
        templates = stated_in(settings);
    }
    // Only a processor reads this one, and a tokenizer that is saved later does not update it.
    if templates.is_empty() {
        templates = stated_in(&files.config("chat_template.json")?);
    }
    let (mut keys, mut names) = (Keys::new(), Texts::default());
    for (name, template) in templates {
        if name == USUAL {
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
    Ok(keys)
}

/// Each template's name and text.
fn in_own_files(files: &Files) -> Result<Vec<(String, String)>> {
    let Some(usual) = files.text("chat_template.jinja")? else { return Ok(vec![]) };
    let mut templates = vec![(USUAL.into(), usual)];
    for path in files.names() {
        let file = path.strip_prefix("additional_chat_templates/");
        if let Some(name) = file.and_then(|file| file.strip_suffix(".jinja")) {
            templates.extend(files.text(path)?.map(|template| (name.into(), template)));
        }
    }
    Ok(templates)
}

fn stated_in(config: &Json) -> Vec<(String, String)> {
    let named = |name: Option<&str>, template: &Json| Some((name?.to_owned(), template.as_str()?.to_owned()));
    match &config["chat_template"] {
        Json::Array(all) => all.iter().filter_map(|one| named(one["name"].as_str(), &one["template"])).collect(),
        Json::Object(all) => all.iter().filter_map(|(name, template)| named(Some(name), template)).collect(),
        only => named(Some(USUAL), only).into_iter().collect(),
    }
}
