//! Configs and indexes, in JSON or YAML, as people save them.

use std::borrow::Cow;

use serde_json::Value;

use crate::error::Result;
use crate::io::{Inputs, Location};
use crate::limits;
use crate::marked::{self, NON_FINITE};
use crate::text::flag;

/// The mapping in a file.
pub fn read(location: &Location, inputs: &Inputs) -> Result<Value> {
    let text = inputs.read_text(location, limits::CONFIG_BYTES)?;
    if text.trim().is_empty() || text.starts_with("version https://git-lfs") {
        return Err(super::not_a_checkpoint(&location.to_string(), text.trim().as_bytes()));
    }
    let is_json = location.name().to_lowercase().ends_with(".json");
    match parse(&text, is_json) {
        Ok(value) if value.is_object() => Ok(value),
        Ok(_) => {
            Err(err!(Map, "{location} does not hold keys and values")
                .help("a config is a JSON object or a YAML mapping"))
        }
        Err(cause) => {
            Err(err!(Map, "cannot read {location}: {cause}")
                .help("correct the file at that place, and save it as UTF-8"))
        }
    }
}

#[cfg(feature = "python")]
pub fn from_json(text: &str) -> Result<Value> {
    parse(text, true).map_err(|cause| err!(Usage, "cannot read the config: {cause}"))
}

fn parse(text: &str, is_json: bool) -> Result<Value, String> {
    let openers: &[u8] = if is_json { b",[" } else { b",[\n" };
    let items = if is_json { 0 } else { text.matches("- ").count() };
    if items + text.bytes().filter(|byte| openers.contains(byte)).count() > limits::CONFIG_VALUES {
        return Err(format!("it is past mapc's limit of {} values", limits::CONFIG_VALUES));
    }
    match serde_json::from_str(&without_non_finite(text)) {
        Ok(value) => Ok(value),
        Err(error) if is_json => Err(error.to_string()),
        // The YAML scanner takes time quadratic in the depth of brackets.
        Err(_) if depth(text) > 4 * limits::NESTING => Err("it is nested too deeply".into()),
        Err(_) => {
            // The parser does not say which words were quoted, so a second parse has those changed.
            let mut marked = text.to_owned();
            for word in YAML_FLAGS {
                marked = marked.replace(&format!("'{word}'"), &format!("'{word}_'"));
                marked = marked.replace(&format!("\"{word}\""), &format!("\"{word}_\""));
            }
            let mut value = parse_yaml(text)?;
            take_flags(&mut value, &parse_yaml(&marked)?);
            Ok(value)
        }
    }
}

fn parse_yaml(text: &str) -> Result<Value, String> {
    let mut value: serde_yaml::Value = serde_yaml::from_str(text).map_err(|error| error.to_string())?;
    value.apply_merge().map_err(|error| error.to_string())?;
    mark_non_finite(&mut value);
    serde_json::to_value(value).map_err(|error| error.to_string())
}

/// As JSON, YAML's `.inf` would become null.
fn mark_non_finite(value: &mut serde_yaml::Value) {
    match value {
        serde_yaml::Value::Sequence(items) => items.iter_mut().for_each(mark_non_finite),
        serde_yaml::Value::Mapping(fields) => fields.values_mut().for_each(mark_non_finite),
        _ => {
            if let Some(Value::String(word)) = value.as_f64().map(marked::number) {
                *value = word.into();
            }
        }
    }
}

/// Unquoted, these are booleans in YAML 1.1, which Python's trainers read and write. The parser follows 1.2.
const YAML_FLAGS: [&str; 12] = ["yes", "Yes", "YES", "on", "On", "ON", "no", "No", "NO", "off", "Off", "OFF"];

fn take_flags(value: &mut Value, marked: &Value) {
    match value {
        Value::String(word) if YAML_FLAGS.contains(&word.as_str()) && marked == word.as_str() => {
            *value = flag(word).into();
        }
        Value::Array(items) => items.iter_mut().enumerate().for_each(|(at, item)| take_flags(item, &marked[at])),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| take_flags(field, &marked[key])),
        _ => {}
    }
}

fn depth(text: &str) -> usize {
    let step = |depth: &mut usize, byte: u8| {
        *depth = (*depth + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        Some(*depth)
    };
    text.bytes().scan(0, step).max().unwrap_or(0)
}

/// Python writes `NaN` and `Infinity`, which JSON lacks.
pub fn without_non_finite(text: &str) -> Cow<'_, str> {
    if !NON_FINITE.iter().any(|word| text.contains(word)) {
        return text.into();
    }
    let (mut result, mut rest, mut quoted) = (String::with_capacity(text.len()), text, false);
    while let Some(c) = rest.chars().next() {
        let mut length = c.len_utf8();
        if let Some(word) = NON_FINITE.iter().find(|word| !quoted && rest.starts_with(**word)) {
            result += &format!("\"{}\"", marked::mark(word));
            rest = &rest[word.len()..];
            continue;
        }
        quoted ^= c == '"';
        if quoted && c == '\\' {
            length += rest[1..].chars().next().map_or(0, char::len_utf8);
        }
        result += &rest[..length];
        rest = &rest[length..];
    }
    result.into()
}

pub fn to_bytes(value: &Value) -> Vec<u8> {
    let restore = |text: String, word: &&str| text.replace(&format!("\"{}\"", marked::mark(word)), word);
    NON_FINITE.iter().fold(format!("{value:#}\n"), restore).into_bytes()
}

/// A line for each field of a mapping. PyYAML takes `1e-5` for text, so numbers have a point and no exponent.
pub fn to_yaml(value: &Value) -> Vec<u8> {
    fn flow(value: &Value) -> String {
        match value {
            Value::Number(number) if number.is_f64() => {
                let digits = number.as_f64().unwrap_or_default().to_string();
                if digits.contains('.') { digits } else { format!("{digits}.0") }
            }
            Value::Array(items) => format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", ")),
            Value::Object(_) => format!("{{{}}}", fields(value).join(", ")),
            other => other.to_string(),
        }
    }
    fn fields(value: &Value) -> Vec<String> {
        let all = value.as_object().into_iter().flatten();
        all.map(|(key, field)| format!("{}: {}", Value::from(key.as_str()), flow(field))).collect()
    }
    (fields(value).join("\n") + "\n").into_bytes()
}

/// The value of `--set key=value`: JSON, Python's spelling of a constant, or else a string.
pub fn scalar(text: &str) -> Value {
    match text.trim() {
        "True" => true.into(),
        "False" => false.into(),
        "None" | "none" => Value::Null,
        "inf" => marked::number(f64::INFINITY),
        other => serde_json::from_str(&without_non_finite(other)).unwrap_or_else(|_| other.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_mean_the_same_in_json_and_yaml() {
        let json = parse(r#"{"eps": 1e-05, "theta": 5.0E+5, "n": 32}"#, true);
        assert_eq!(json, parse("eps: 1e-5\ntheta: 500000.0  # comment\nn: 32\n", false));
        assert_eq!(json.unwrap()["eps"], 0.00001);
    }

    #[test]
    fn yamls_words_are_flags_unless_quoted() {
        let yaml = parse("a: no\nb: [On, 'off', {c: OFF}]\nd: \"no\"\n'no': nobody\n", false);
        assert_eq!(yaml, parse(r#"{"a": false, "b": [true, "off", {"c": false}], "d": "no", "no": "nobody"}"#, true));
    }

    #[test]
    fn pythons_infinity_survives() {
        let text = "{\n  \"limit\": Infinity,\n  \"name\": \"a \\\" NaN\"\n}\n";
        assert_eq!(to_bytes(&parse(text, true).unwrap()), text.as_bytes());
        assert_eq!(parse("limit: [0, .inf]", false), parse(r#"{"limit": [0, Infinity]}"#, true));
        assert_eq!(scalar("[0, Infinity]")[1], scalar("inf"));
    }
}
