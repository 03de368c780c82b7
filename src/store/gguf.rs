//! A GGUF file, which has its model's settings and tokenizer inside.
//!
//! Its keys are a map's `args`, nested at their dots and without the architecture's name in front. So
//! `NAME.attention.head_count` is `args.attention.head_count`.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{Checkpoint, Content, OutputFile, Request, Store, Tensors, Traits, missing_files, names};
use crate::error::Result;
use crate::format::gguf::{self, Contents, Described, Keys, Value};
use crate::io::{Blob, Location};
use crate::mesh::{Grid, Slot};
use crate::{limits, runtime, text, threads};

pub const EXTENSION: &str = ".gguf";
const ARCHITECTURE: &str = "general.architecture";
/// The keys that describe the file and not the model.
const OF_THE_FILE: [&str; 5] =
    ["general.type", "general.file_type", "general.quantization_version", "general.alignment", "general.size_label"];
/// The one setting that GGUF keeps as a tensor. Its values are `args.rope_freqs`.
const ROPE_FREQS: &str = "rope_freqs.weight";
/// Longer lists are no settings.
const LONGEST_SETTING: usize = 4096;

pub struct Gguf;

impl Store for Gguf {
    fn traits(&self) -> Traits {
        Traits { framework: Some("gguf"), args_file: None, is_one_file: true, ..Traits::new("gguf", "GGUF") }
    }

    fn lay_out(&self, content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        let Some(architecture) = content.args["general"]["architecture"].as_str() else {
            return Err(err!(Map, "a GGUF file needs the key {ARCHITECTURE}")
                .help("give the map a `record` with args.general.architecture <- \"NAME\""));
        };
        let mut own = Keys::from([("general.type".into(), Value::Text("model".into()))]);
        for (key, value) in content.args.as_object().into_iter().flatten() {
            let is_general = key == "general" || key == "tokenizer";
            flatten(if is_general { key.clone() } else { format!("{architecture}.{key}") }, value, &mut own)?;
        }
        let tokenizer =
            content.tokenizer.iter().flat_map(|keys| keys.iter()).filter(|(key, _)| !own.contains_key(*key));
        let keys = own.iter().chain(tokenizer).map(|(key, value)| (key.as_str(), value)).collect();
        let parts = gguf::write(keys, content.tensors_of(Default::default()))?;
        Ok(vec![OutputFile { name: format!("model{EXTENSION}"), parts }])
    }
}

/// Ollama's files have no extension, so the first bytes tell too.
pub fn is_gguf(file: &Location) -> Result<bool> {
    if file.name().ends_with(EXTENSION) {
        return Ok(true);
    }
    Ok(!names::is_index(&file.name()) && has_magic(file)?)
}

pub fn has_magic(file: &Location) -> Result<bool> {
    let file: Arc<dyn Blob> = file.open()?;
    Ok(file.read_range(0, file.size().min(4))? == gguf::MAGIC)
}

/// A file of a split set stands for the set.
pub fn open(location: &Location, request: Request) -> Result<Checkpoint> {
    if request.select.is_some() || request.optimizer {
        return Err(err!(Usage, "a GGUF file has nothing but the model").help("leave out --select and --optimizer"));
    }
    let locations = members(location)?;
    let files = threads::map(&locations, |file| gguf::read(&request.inputs.open(file)?))?;
    if let Some(&Value::Integer(count @ 2..)) = files[0].keys.get("split.count")
        && count != files.len() as i64
    {
        return Err(err!(Checkpoint: MissingFiles, "{location} is one of {count} files of a model")
            .help(format!("keep them together, under names that end like -00001-of-{count:05}{EXTENSION}")));
    }
    let more = if files.len() > 1 { format!(" and {} more", text::count(files.len() - 1, "file")) } else { "".into() };
    let mut checkpoint =
        Checkpoint::new(&Gguf, format!("{}{more}", locations[0].name()), Grid::WHOLE, Tensors::default());
    let mut all_keys = None;
    for (Contents { keys, tensors }, location) in files.into_iter().zip(&locations) {
        all_keys.get_or_insert(keys);
        for Described { name, entry, packing } in tensors {
            checkpoint.packings.extend(packing.map(|packing| (name.clone(), packing)));
            checkpoint.weights.add(Slot::from(name.as_str()), entry, &location.to_string())?;
        }
    }
    take_keys(all_keys.unwrap_or_default(), &mut checkpoint)?;
    Ok(checkpoint)
}

fn members(location: &Location) -> Result<Vec<Location>> {
    let Some((whole, count)) = names::shard_of(&location.name()) else { return Ok(vec![location.clone()]) };
    let (folder, stem) = (location.parent(), whole.trim_end_matches(EXTENSION));
    let numbers = 1..=count.clamp(1, limits::RANKS as usize);
    let wanted: Vec<String> = numbers.map(|number| format!("{stem}-{number:05}-of-{count:05}{EXTENSION}")).collect();
    if !wanted.contains(&location.name()) {
        return Ok(vec![location.clone()]);
    }
    let present: std::collections::HashSet<String> = folder.list()?.into_iter().map(|entry| entry.name).collect();
    missing_files(&folder, wanted.iter().filter(|name| !present.contains(*name)).cloned())
        .map_err(|error| error.help("download all files of the set"))?;
    Ok(wanted.iter().map(|name| folder.join(name)).collect())
}

fn take_keys(keys: Keys, checkpoint: &mut Checkpoint) -> Result<()> {
    let prefix = if let Some(Value::Text(name)) = keys.get(ARCHITECTURE) { format!("{name}.") } else { String::new() };
    let (mut args, mut tokenizer) = (serde_json::Map::new(), Keys::new());
    for (key, value) in keys {
        if key.starts_with("tokenizer.") {
            if key.ends_with("_token_id") {
                nest(&mut args, &key, to_json(&value));
            }
            tokenizer.insert(key, value);
        } else if key == ARCHITECTURE || key.starts_with(&prefix) {
            nest(&mut args, key.strip_prefix(&prefix).unwrap_or(&key), to_json(&value));
        } else if !OF_THE_FILE.contains(&key.as_str()) && !key.starts_with("split.") {
            checkpoint.unused.insert(key);
        }
    }
    if let Some(factors) = checkpoint.weights.tensors.get(&Slot::from(ROPE_FREQS))
        && factors.view.elements() <= LONGEST_SETTING as u64
    {
        args.insert("rope_freqs".into(), runtime::read_numbers(factors)?.into());
    }
    // JSON does not keep the keys' types, so a map writes anew those that it knows.
    (checkpoint.args, checkpoint.args_are_borrowed) = (args.into(), true);
    checkpoint.tokenizer = tokenizer.contains_key(gguf::tokenizer::TOKENS).then(|| Arc::new(tokenizer));
    Ok(())
}

/// A key that another is in the way of keeps its dots.
fn nest(args: &mut serde_json::Map<String, Json>, key: &str, value: Json) {
    let mut parts = key.splitn(limits::NESTING, '.').peekable();
    let mut table = &mut *args;
    while let Some(part) = parts.next() {
        if parts.peek().is_none() && !table.contains_key(part) {
            table.insert(part.into(), value);
            return;
        }
        match table.entry(part).or_insert(Json::Object(Default::default())) {
            Json::Object(inner) => table = inner,
            _ => break,
        }
    }
    args.insert(format!(".{key}"), value);
}

fn to_json(value: &Value) -> Json {
    // The shortest decimal that gives the float32 is the one that the config had.
    let float = |number: &f32| Json::from(number.to_string().parse::<f64>().unwrap_or_default());
    match value {
        Value::Flag(flag) => (*flag).into(),
        Value::Integer(number) => (*number).into(),
        Value::Float(number) => float(number),
        Value::Text(text) => text.as_str().into(),
        Value::Integers(numbers) => numbers.iter().take(LONGEST_SETTING).copied().collect(),
        Value::Floats(numbers) => numbers.iter().take(LONGEST_SETTING).map(float).collect(),
        Value::Texts(texts) => texts.iter().take(LONGEST_SETTING).collect(),
    }
}

/// Adds `value` under `key`, or its fields under longer keys. Null is left out.
fn flatten(key: String, value: &Json, keys: &mut Keys) -> Result<()> {
    let float = |number: &Json| number.as_f64().map(|number| number as f32).filter(|number| number.is_finite());
    let typed = match value {
        Json::Null => return Ok(()),
        Json::Object(fields) => {
            return fields.iter().try_for_each(|(field, inner)| flatten(format!("{key}.{field}"), inner, keys));
        }
        Json::Bool(flag) => Some(Value::Flag(*flag)),
        Json::String(text) => Some(Value::Text(text.clone())),
        Json::Number(number) => number.as_i64().map(Value::Integer).or(float(value).map(Value::Float)),
        Json::Array(items) => {
            let integers = items.iter().map(Json::as_i64).collect::<Option<_>>().map(Value::Integers);
            let floats = items.iter().map(float).collect::<Option<_>>().map(Value::Floats);
            integers.or(floats).or(items.iter().map(Json::as_str).collect::<Option<_>>().map(Value::Texts))
        }
    };
    let typed = typed.ok_or_else(|| err!(Map, "GGUF has no type for the key {key}, which is {value}"))?;
    keys.insert(key, typed);
    Ok(())
}
