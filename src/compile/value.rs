//! Operators and functions on values, which are those of JSON.

use serde_json::Value;

use crate::error::{Code, Error, Result};
use crate::{marked, text};

const LONGEST: usize = 1 << 16;
pub const FUNCTIONS: [&str; 15] = [
    "min",
    "max",
    "round_up",
    "gcd",
    "int",
    "len",
    "sum",
    "nonzero",
    "letters",
    "join",
    "stage_counts",
    "has",
    "shape",
    "given",
    "degree",
];

/// Only `none` and `false` are false, so that `config.x or default` keeps a zero.
pub fn is_true(value: &Value) -> bool {
    !matches!(value, Value::Null | Value::Bool(false))
}

/// Configs spell whole numbers as `32`, `32.0` and `3.2e1`.
pub fn as_integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 9e15).map(|x| x as i64))
}

/// The field that `path` leads to, or null.
pub fn at<'v>(record: &'v Value, path: &[impl AsRef<str>]) -> &'v Value {
    path.iter().fold(record, |inner, key| &inner[key.as_ref()])
}

/// The field beside the end of `path` that its last key is most likely a misspelling of.
pub fn near_field<'v>(record: &'v Value, path: &[&str]) -> Option<&'v str> {
    let (last, outer) = path.split_last()?;
    text::nearest(last, at(record, outer).as_object()?.keys().map(String::as_str))
}

/// Sets the field that `path` leads to, unless something that is no table is in the way.
pub fn set(record: &mut Value, path: &[impl AsRef<str>], value: Value) {
    match path.split_first() {
        None => *record = value,
        Some((key, rest)) if record.is_object() || record.is_null() => set(&mut record[key.as_ref()], rest, value),
        Some(_) => {}
    }
}

pub fn equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(x), Value::Number(y)) => x == y || x.as_f64() == y.as_f64(),
        (Value::Array(x), Value::Array(y)) => x.len() == y.len() && x.iter().zip(y).all(|(a, b)| equal(a, b)),
        (Value::Object(x), Value::Object(y)) => {
            x.len() == y.len() && x.iter().all(|(key, a)| y.get(key).is_some_and(|b| equal(a, b)))
        }
        _ => a == b,
    }
}

/// As a map would spell it, with strings bare.
pub fn show(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::String(text) => marked::bare(text).into(),
        other => other.to_string(),
    }
}

/// Refuses values that definitions have doubled beyond reason.
pub fn bounded(value: Value) -> Result<Value> {
    fn size(value: &Value) -> usize {
        match value {
            Value::String(text) => text.len().max(1),
            Value::Array(items) => 1 + items.iter().map(size).sum::<usize>(),
            Value::Object(fields) => 1 + fields.values().map(size).sum::<usize>(),
            _ => 1,
        }
    }
    if size(&value) > LONGEST {
        bail!(Map, "this value has more than {LONGEST} parts");
    }
    Ok(value)
}

/// Marks `error` if one of the `operands` that it complains of is absent, so that the missing field can be named.
pub fn unfit<'v>(error: Error, operands: impl IntoIterator<Item = &'v Value>) -> Error {
    let is_absent =
        |operand: &Value| operand.is_null() || operand.as_array().is_some_and(|all| all.contains(&Value::Null));
    if operands.into_iter().any(is_absent) { error.coded(Code::NoValue) } else { error }
}

pub fn binary(a: &Value, operator: &str, b: &Value) -> Result<Value> {
    match (operator, a, b) {
        ("==", ..) => return Ok(equal(a, b).into()),
        ("!=", ..) => return Ok((!equal(a, b)).into()),
        ("in", _, Value::Array(items)) => return Ok(items.iter().any(|item| equal(a, item)).into()),
        ("in", Value::String(part), Value::String(whole)) => return Ok(whole.contains(part).into()),
        ("in", Value::String(key), Value::Object(fields)) => return Ok(fields.contains_key(key).into()),
        ("+", Value::Array(first), Value::Array(second)) => return bounded([&first[..], second].concat().into()),
        ("in", _, Value::Null) => return Ok(false.into()),
        _ => {}
    }
    let (Some(x), Some(y), false) = (marked::as_number(a), marked::as_number(b), operator == "in") else {
        return Err(unfit(err!(Map, "cannot compute {a} {operator} {b}"), [a, b]));
    };
    let result = match (operator, a.as_i64().zip(b.as_i64())) {
        ("<", _) => Some((x < y).into()),
        ("<=", _) => Some((x <= y).into()),
        (">", _) => Some((x > y).into()),
        (">=", _) => Some((x >= y).into()),
        ("/", Some((m, n))) if m.checked_rem(n).is_some_and(|rest| rest != 0) => {
            return Err(err!(Map, "{n} does not divide {m}").help("check the config; `//` rounds down"));
        }
        (_, Some((m, n))) => match operator {
            "+" => m.checked_add(n),
            "-" => m.checked_sub(n),
            "*" => m.checked_mul(n),
            "%" => m.checked_rem_euclid(n),
            "**" => u32::try_from(n).ok().and_then(|n| m.checked_pow(n)),
            _ => m.checked_div_euclid(n),
        }
        .map(Value::from),
        (_, None) => Some(match operator {
            "+" => x + y,
            "-" => x - y,
            "*" => x * y,
            "%" => x.rem_euclid(y),
            "**" => x.powf(y),
            "//" => (x / y).floor(),
            _ => x / y,
        })
        .filter(|result| result.is_finite() || result.is_infinite() && (x.is_infinite() || y.is_infinite()))
        .map(marked::number),
    };
    result.ok_or_else(|| err!(Map, "{a} {operator} {b} is out of range"))
}

/// The functions that need nothing but their arguments.
pub fn call(function: &str, arguments: &[Value]) -> Option<Value> {
    let integers: Option<Vec<i64>> = arguments.iter().map(as_integer).collect();
    Some(match (function, arguments, integers.as_deref()) {
        ("min", _, Some(all)) => (*all.iter().min()?).into(),
        ("max", _, Some(all)) => (*all.iter().max()?).into(),
        ("round_up", _, Some(&[n @ (0..), step @ (1..)])) => (n as u64).checked_next_multiple_of(step as u64)?.into(),
        ("gcd", _, Some(&[mut a @ (0..), mut b @ (0..)])) => {
            while b != 0 {
                (a, b) = (b, a % b);
            }
            a.into()
        }
        ("int", [number], _) => as_integer(&number.as_f64()?.floor().into())?.into(),
        ("len", [Value::Array(items)], _) => items.len().into(),
        ("nonzero", [Value::Array(items)], _) => {
            (0..items.len()).filter(|&at| is_true(&items[at]) && as_integer(&items[at]) != Some(0)).collect()
        }
        ("len", [Value::Null], _) => 0.into(),
        ("sum", [Value::Array(items)], _) => {
            items.iter().try_fold(0i64, |sum, item| sum.checked_add(as_integer(item)?))?.into()
        }
        ("letters", [Value::String(text)], _) => marked::bare(text).chars().map(String::from).collect(),
        ("join", [Value::Array(items)], _) => {
            bounded(items.iter().map(Value::as_str).collect::<Option<String>>()?.into()).ok()?
        }
        _ => return None,
    })
}
