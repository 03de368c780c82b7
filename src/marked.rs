//! Values that Python has and JSON lacks. In a config they are held as strings that begin with an invisible mark.

use serde_json::Value;

const MARK: char = '\u{2060}';
/// As Python's `json` module spells them.
pub const NON_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

pub fn mark(word: &str) -> String {
    format!("{MARK}{word}")
}

/// Without the mark, if it has one.
pub fn bare(text: &str) -> &str {
    text.strip_prefix(MARK).unwrap_or(text)
}

pub fn number(value: f64) -> Value {
    match value {
        f64::NEG_INFINITY => mark(NON_FINITE[0]).into(),
        f64::INFINITY => mark(NON_FINITE[1]).into(),
        _ if value.is_nan() => mark(NON_FINITE[2]).into(),
        _ => value.into(),
    }
}

pub fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.strip_prefix(MARK)?.parse().ok())
}

/// Stands for a value that is there and cannot be read, such as an instance of some class.
pub fn unreadable(what: &str) -> Value {
    mark(&format!("<{what}>")).into()
}

pub fn as_unreadable(value: &Value) -> Option<&str> {
    value.as_str()?.strip_prefix(MARK)?.strip_prefix('<')?.strip_suffix('>')
}

/// Whether it only describes a Python object, and so cannot be written out again.
pub fn is_description(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.starts_with(MARK)) && as_number(value).is_none()
}
