//! What `--set` and `--from-set` do to a config.

use serde_json::{Value, json};

use crate::compile::{Program, Settings};
use crate::error::Result;
use crate::text;

/// What transformers 5 keeps in `rope_parameters` besides the scaling, and version 4 beside `rope_scaling`.
const ROTARY_BASE: [&str; 2] = ["rope_theta", "partial_rotary_factor"];

/// Puts the values that are no options or choices of `program` into `config`, and returns the others.
pub fn apply_settings(program: &Program, given: &Settings, config: &mut Value) -> Result<Settings> {
    if given.is_empty() {
        return Ok(Settings::new());
    }
    let (own, named) = (program.options(), program.config_fields());
    let (settings, mut fields): (Vec<_>, Vec<_>) =
        given.clone().into_iter().partition(|(key, _)| own.contains(&key.as_str()));
    // A scaling keeps the old base, which a new one then replaces.
    fields.sort_by_key(|(key, _)| ROTARY_BASE.contains(&key.as_str()));
    if config.is_object() || config.is_null() {
        for (key, value) in fields {
            // Where the config leaves a field to its default, only the map tells that it belongs to the text model.
            let nested = format!("text_config.{key}");
            let is_nested = config.get(&key).is_none() && !named.contains(&key) && named.contains(&nested);
            set_field(config, if is_nested { &nested } else { &key }, value)?;
        }
    }
    Ok(settings.into_iter().collect())
}

fn set_field(config: &mut Value, key: &str, value: Value) -> Result<()> {
    if let Some((outer, inner)) = key.split_once('.').filter(|_| config.get(key).is_none()) {
        if !config[outer].is_object() && !config[outer].is_null() {
            return Err(err!(Usage, "cannot set {key}: `{outer}` is {}, which has no fields", config[outer]));
        }
        return set_field(&mut config[outer], inner, value);
    }
    let is_rotary = |key: &str| ["rope_scaling", "rope_parameters", "rope_theta"].contains(&key);
    let has = |config: &Value| {
        config.as_object().is_some_and(|all| all.keys().any(|own| own == key || is_rotary(own) && is_rotary(key)))
    };
    if !has(config) && has(&config["text_config"]) {
        return set_field(&mut config["text_config"], key, value);
    }
    if key == "rope_scaling" || key == "rope_parameters" {
        return set_scaling(config, key, value);
    }
    let value = as_flag_if_meant(key, value, &config[key])?;
    for place in ["rope_parameters", "rope_scaling"] {
        if let Some(nested) = config.get_mut(place).and_then(|nested| nested.get_mut(key)) {
            *nested = value.clone();
        }
    }
    config[key] = value;
    Ok(())
}

/// Python would take the text "no" for true.
fn as_flag_if_meant(key: &str, value: Value, old: &Value) -> Result<Value> {
    if let Some(flag) = value.as_str().and_then(text::flag).filter(|_| !old.is_string()) {
        return Ok(flag.into());
    }
    match value.as_u64() {
        Some(number @ 0..=1) if old.is_boolean() => Ok((number == 1).into()),
        None if old.is_boolean() && value.is_string() => {
            Err(err!(Usage, "`{key}` cannot be {value}").help("it takes true or false"))
        }
        _ => Ok(value),
    }
}

/// transformers 5 lets `rope_scaling` replace all of `rope_parameters`, the base too. So only one of them is kept.
fn set_scaling(config: &mut Value, key: &str, value: Value) -> Result<()> {
    let Value::Object(mut scaling) = (if value.is_null() { json!({}) } else { value.clone() }) else {
        return Err(err!(Usage, "`{key}` cannot be {value}").help("it takes a JSON object, or none"));
    };
    let old = config["rope_parameters"].clone();
    let is_by_layer = |fields: &Settings| fields.values().any(Value::is_object);
    if is_by_layer(&scaling) {
        config[key] = value;
        return Ok(());
    }
    if old.as_object().is_some_and(is_by_layer) {
        return Err(err!(
            Usage,
            "this config has rope_parameters for each kind of layer, so one {key} does not fit it"
        )
        .help("set rope_parameters as a whole, with an entry for each kind"));
    }
    let is_version_4 = old.is_null() || !config["rope_theta"].is_null();
    let mut bases = Settings::new();
    for name in ROTARY_BASE {
        let places = [scaling.shift_remove(name), config.get(name).cloned(), old.get(name).cloned()];
        let earlier = config["rope_scaling"].get(name).cloned();
        bases.extend(
            places.into_iter().flatten().chain(earlier).find(|base| !base.is_null()).map(|base| (name.into(), base)),
        );
    }
    let stale = if is_version_4 { "rope_parameters" } else { "rope_scaling" };
    if let Some(fields) = config.as_object_mut() {
        fields.shift_remove(stale);
    }
    if is_version_4 {
        config["rope_scaling"] = if scaling.is_empty() { Value::Null } else { scaling.into() };
        bases.into_iter().for_each(|(name, base)| config[name] = base);
    } else {
        let kind = scaling.get("type").cloned().unwrap_or("default".into());
        scaling.entry("rope_type").or_insert(kind);
        scaling.extend(bases);
        config["rope_parameters"] = scaling.into();
    }
    Ok(())
}

/// A key that nothing reads is most likely misspelt.
pub fn check_settings(program: &Program, given: &Settings, config: &Value, flag: &str) -> Result<()> {
    if given.is_empty() {
        return Ok(());
    }
    let (own, mut paths) = (program.options(), program.config_fields());
    add_paths(config, "", &mut paths);
    let mut fields = Vec::new();
    for path in paths.iter().flat_map(|path| [path, path.trim_start_matches("text_config.")]) {
        fields.extend(path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path]));
    }
    let known = || own.iter().chain(&fields).copied();
    let Some(key) = given.keys().find(|key| !known().any(|known| known == *key)) else { return Ok(()) };
    let help = match text::nearest(key, known()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if own.is_empty() => "to add a field, pass a config that has it with --config".into(),
        None => format!("its options are {}", text::list(own.iter().collect::<indexmap::IndexSet<_>>(), 12)),
    };
    Err(err!(Usage, "{flag} {key}: neither {} nor the config has that", program.name()).help(help))
}

/// Those of all fields in `config`, with dots between the keys.
fn add_paths(config: &Value, prefix: &str, paths: &mut Vec<String>) {
    for (key, inner) in config.as_object().into_iter().flatten() {
        paths.push(format!("{prefix}{key}"));
        add_paths(inner, &format!("{prefix}{key}."), paths);
    }
}
