//! Spells numbers as the config's fields. Only their values and names are known, so a small model can mislead it.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::text;

/// Words of fields that give the size of an axis.
const OF_SIZES: [&str; 11] =
    ["size", "dim", "head", "expert", "rank", "width", "channel", "embd", "inner", "position", "d_"];
/// Those that have one of these words too mean something else.
const NOT_OF_SIZES: [&str; 6] = ["_id", "per_tok", "top", "window", "ep_size", "batch"];
/// A word in a tensor's name, and one in the fields that its sizes are likely to come from.
const AFFINITIES: [(&str, &str); 14] = [
    ("att", "head"),
    ("att", "lora"),
    ("q_proj", "attention_heads"),
    ("o_proj", "attention_heads"),
    ("k_proj", "key_value"),
    ("v_proj", "key_value"),
    ("mlp", "intermediate"),
    ("ffn", "intermediate"),
    ("expert", "moe"),
    ("expert", "intermediate"),
    ("gate.", "expert"),
    ("router", "expert"),
    ("embed", "vocab"),
    ("head.", "vocab"),
];

/// The whole numbers in a config and in its sub-configs, by their paths.
pub struct Fields(Vec<(String, u64)>);

impl Fields {
    pub fn of(config: &Value) -> Self {
        let is_name =
            |key: &str| key.starts_with(|c: char| c.is_ascii_alphabetic()) && key.chars().all(text::is_word_character);
        let entries =
            |table: &Value| table.as_object().cloned().unwrap_or_default().into_iter().filter(|(key, _)| is_name(key));
        let mut fields = Vec::new();
        for (key, value) in entries(config) {
            fields.extend(value.as_u64().map(|number| (format!("config.{key}"), number)));
            for (inner, value) in entries(&value).filter(|_| key.ends_with("_config")) {
                fields.extend(value.as_u64().map(|number| (format!("config.{key}.{inner}"), number)));
            }
        }
        fields.retain(|(_, number)| (1..1 << 20).contains(number));
        Self(fields)
    }

    fn with(&self, word: &str, number: u64) -> Vec<&str> {
        let found =
            self.0.iter().filter(|(path, value)| *value == number && path.contains(word) && !path.ends_with("_dim"));
        found.map(|(path, _)| path.as_str()).collect()
    }

    /// For an operation's argument, where a wrong field would go unseen: the one that has `word`, or else the number.
    pub fn only(&self, word: &str, number: u64) -> String {
        match self.with(word, number)[..] {
            [path] => path.into(),
            _ => number.to_string(),
        }
    }

    /// The counts of attention heads of each kind, the smallest first.
    pub fn heads(&self) -> Vec<(&str, u64)> {
        let is_count =
            |path: &str| path.ends_with("heads") || path.ends_with("n_head") || path.ends_with("query_groups");
        let counts = self.0.iter().filter(|(path, _)| is_count(path));
        let mut counts: Vec<(&str, u64)> = counts.map(|(path, count)| (path.as_str(), *count)).collect();
        counts.sort_by_key(|(_, count)| *count);
        counts
    }

    /// A count of layers, or the sum of two, as when prediction layers follow the others.
    pub fn layers(&self, number: u64) -> String {
        let is_count = |path: &str| path.ends_with("layers") || path.ends_with("n_layer") || path.ends_with("depth");
        let mut counts: Vec<&(String, u64)> = self.0.iter().filter(|(path, _)| is_count(path)).collect();
        counts.sort_by_key(|(path, _)| !path.contains("hidden_layers"));
        if let Some((path, _)) = counts.iter().find(|(_, value)| *value == number) {
            return path.clone();
        }
        let further = counts.iter().skip(1).find(|(_, value)| counts[0].1 + value == number);
        further.map_or(number.to_string(), |(path, _)| format!("{} + {path}", counts[0].0))
    }

    pub fn experts(&self, number: u64) -> String {
        let is_count = |path: &&str| path.ends_with("experts") && !path.contains("shared");
        self.with("expert", number).into_iter().find(is_count).map_or(number.to_string(), String::from)
    }

    /// That `capture` is one of `values`, among `all`.
    pub fn condition(&self, capture: &str, values: &BTreeSet<u64>, all: &BTreeSet<u64>) -> String {
        let (first, end) = (values.first().copied().unwrap_or(0), values.last().map_or(0, |last| last + 1));
        if !all.range(first..end).eq(values) {
            return format!("{capture} in {:?}", Vec::from_iter(values));
        }
        let bound = |number: u64| match self.with("dense", number)[..] {
            [path] => path.into(),
            _ if all.last().is_some_and(|last| number > last / 2) => self.layers(number),
            _ => number.to_string(),
        };
        match (all.first() == values.first(), all.last() == values.last()) {
            (true, _) => format!("{capture} < {}", bound(end)),
            (false, true) => format!("{capture} >= {}", bound(first)),
            (false, false) => format!("{capture} >= {} and {capture} < {}", bound(first), bound(end)),
        }
    }

    /// The simplest expression for one axis of `tensor`, of the fields that its name suggests.
    pub fn size(&self, tensor: &str, shape: &[u64], axis: usize) -> String {
        let is_output = ["o_proj", "out", "down", "fc2", "w2"].iter().any(|word| tensor.contains(word));
        let is_likely_the_width = axis == if is_output { shape.len().saturating_sub(2) } else { shape.len() - 1 };
        let number = shape[axis];
        let is_size = |path: &str| {
            OF_SIZES.iter().any(|word| path.contains(word)) && !NOT_OF_SIZES.iter().any(|word| path.contains(word))
        };
        let mut terms: Vec<Term> = Vec::new();
        for (path, value) in self.0.iter().filter(|(path, value)| is_size(path) && *value > 1) {
            let likely =
                AFFINITIES.iter().filter(|(own, theirs)| tensor.contains(own) && path.contains(theirs)).count();
            let is_width = ["hidden_size", "n_embd", "d_model"].iter().any(|end| path.ends_with(end));
            let cost = match (is_width, is_likely_the_width) {
                (true, true) => 2,
                (true, false) => 9,
                _ => [10, 6, 4, 3][likely.min(3)],
            };
            terms.push(Term { text: path.clone(), value: *value, cost });
        }
        terms.sort_by_key(|term| term.cost);
        terms.truncate(MOST_TERMS);
        let best = expressions(&terms).into_iter().filter(|term| term.value == number).min_by_key(|term| term.cost);
        best.filter(|term| term.cost <= MOST_COST).map_or(number.to_string(), |term| term.text)
    }
}

const MOST_TERMS: usize = 24;
/// Past this, a fit is more likely chance than cause.
const MOST_COST: u32 = 20;

#[derive(Clone)]
struct Term {
    text: String,
    value: u64,
    cost: u32,
}

/// Fields, small multiples, sums, and a count of heads times the size of one.
fn expressions(terms: &[Term]) -> Vec<Term> {
    let mut all = terms.to_vec();
    let mut head_sizes: Vec<Term> = terms.iter().filter(|term| term.text.ends_with("_dim")).cloned().collect();
    let heads = terms.iter().filter(|term| term.text.ends_with("heads") || term.text.ends_with("n_head"));
    for (position, one) in terms.iter().enumerate() {
        for factor in 2..=4 {
            all.push(Term {
                text: format!("{factor} * {}", one.text),
                value: factor * one.value,
                cost: one.cost + 6 + 2 * factor as u32,
            });
        }
        for other in terms[position + 1..].iter() {
            let sum = Term {
                text: format!("{} + {}", one.text, other.text),
                value: one.value + other.value,
                cost: one.cost + other.cost + 2,
            };
            if one.text.ends_with("_dim") && other.text.ends_with("_dim") {
                head_sizes.push(Term { text: format!("({})", sum.text), cost: sum.cost - 2, ..sum.clone() });
            }
            all.push(sum);
        }
    }
    let width = terms.iter().find(|term| term.text.ends_with("hidden_size"));
    let queries = terms.iter().find(|term| term.text.ends_with("attention_heads"));
    if let (true, Some(width), Some(queries)) = (head_sizes.is_empty(), width, queries)
        && width.value.is_multiple_of(queries.value)
    {
        head_sizes.push(Term {
            text: format!("{} / {}", width.text, queries.text),
            value: width.value / queries.value,
            cost: 4,
        });
    }
    for count in heads {
        for size in head_sizes.iter().filter(|size| !size.text.ends_with(&format!("/ {}", count.text))) {
            // Where heads times their size is the model's width as well, a config may yet set them apart.
            let cost = (count.cost + size.cost).saturating_sub(if size.text.contains('/') { 0 } else { 4 });
            all.push(Term { text: format!("{} * {}", count.text, size.text), value: count.value * size.value, cost });
        }
    }
    all
}
