//! Drafts the layout of the whole checkpoint, with its sizes in terms of the config.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::model::{Model, Part};
use super::names::{CAPTURES, after_capture, tuple};
use super::outline::Outline;
use super::sizes::Fields;

/// One stencil, for the layers in which it has one shape.
struct Declared {
    pattern: String,
    shape: String,
    /// The values of its first number, unless it is named in full.
    layers: BTreeSet<u64>,
}

/// `ties` has further names, each with that of the tensor that it is a copy of.
pub fn lines(model: &Model, fields: &Fields, ties: &[(String, String)]) -> Outline {
    let mut lists = IndexMap::<&str, BTreeSet<u64>>::new();
    for part in &model.parts {
        lists.entry(part.stencil.front()).or_default().extend(part.numbers.first());
    }
    // By the prefix and the condition that they stand under, and then by their shape.
    let mut groups = IndexMap::<Vec<String>, IndexMap<String, Vec<String>>>::new();
    for stencil in model.stencils() {
        let list = &lists[stencil.front()];
        let parts: Vec<&Part> = model.family(stencil, &[]).map(|part| &model.parts[part]).collect();
        for Declared { pattern, shape, layers } in declarations(&parts, list, fields) {
            let (mut path, mut rest) = (Vec::new(), pattern.as_str());
            if let Some((prefix, inside)) = after_capture(&pattern) {
                path.push(prefix.to_owned());
                path.extend((layers != *list).then(|| format!("if {}", fields.condition(CAPTURES[0], &layers, list))));
                rest = inside;
            }
            groups.entry(path).or_default().entry(shape).or_default().push(rest.to_owned());
        }
    }
    groups.sort_by_key(|path, _| path.len());
    let mut outline = Outline::default();
    for (path, by_shape) in groups {
        let mut lines = Vec::new();
        for (shape, names) in by_shape {
            lines.extend(folded(names).into_iter().map(|name| format!("{name}: {shape}")));
        }
        lines.sort();
        for line in lines {
            outline.add(&path, line);
        }
    }
    for (copy, owner) in ties {
        outline.add(&[], format!("{copy}: tied to {owner}"));
    }
    outline
}

/// One for each shape that the layers have, if their inner numbers are all there. Otherwise each tensor has its own.
fn declarations(parts: &[&Part], list: &BTreeSet<u64>, fields: &Fields) -> Vec<Declared> {
    let shape = |part: &Part| {
        let sizes: Vec<String> =
            (0..part.shape().len()).map(|axis| fields.size(&part.name, part.shape(), axis)).collect();
        format!("[{}]", sizes.join(", "))
    };
    let in_full = |part: &&Part| Declared { pattern: part.name.clone(), shape: shape(part), layers: list.clone() };
    let (Some(first), Some(last)) = (list.first(), list.last()) else { return parts.iter().map(in_full).collect() };
    // By shape and inner numbers.
    let mut kinds = IndexMap::<(&[u64], Vec<&[u64]>), Vec<&Part>>::new();
    for layer in parts.chunk_by(|a, b| a.numbers.first() == b.numbers.first()) {
        for alike in layer.chunk_by(|a, b| a.shape() == b.shape()) {
            let inner = alike.iter().map(|part| part.numbers.get(1..).unwrap_or_default()).collect();
            kinds.entry((alike[0].shape(), inner)).or_default().push(alike[0]);
        }
    }
    let mut all = Vec::new();
    for ((_, inner), examples) in kinds {
        let (example, layers) = (examples[0], examples.iter().flat_map(|part| part.numbers.first().copied()).collect());
        let outer = format!("{{{} in {first}..{}}}", CAPTURES[0], fields.layers(last + 1));
        let counts: Vec<u64> = inner[inner.len() - 1].iter().map(|last| last + 1).collect();
        let is_full = counts.iter().map(|count| u128::from(*count)).product::<u128>() == inner.len() as u128;
        for numbers in inner.iter().take(if is_full { 1 } else { usize::MAX }) {
            let pattern = example.stencil.fill(|at| match at {
                0 => outer.clone(),
                _ if is_full && counts[at - 1] > 1 => {
                    format!("{{{} in 0..{}}}", CAPTURES[at], fields.experts(counts[at - 1]))
                }
                _ => numbers[at - 1].to_string(),
            });
            all.push(Declared { pattern, shape: shape(example), layers: BTreeSet::clone(&layers) });
        }
    }
    // A list with gaps needs a condition, and that needs a prefix to stand under.
    let has_gaps = list.len() as u64 != last - first + 1;
    if has_gaps || all.iter().any(|one| after_capture(&one.pattern).is_none() && one.layers != *list) {
        return parts.iter().map(in_full).collect();
    }
    all
}

/// Names that differ in one word become a tuple.
fn folded(names: Vec<String>) -> Vec<String> {
    let mut groups: Vec<Vec<String>> = Vec::new();
    for name in names {
        let takes_it = |group: &&mut Vec<String>| {
            let with_it = tuple(&[&group[..], std::slice::from_ref(&name)].concat());
            with_it.is_some_and(|(_, members)| members.iter().all(|member| !member.contains('.')))
        };
        match groups.iter_mut().rev().take(16).find(takes_it) {
            Some(group) => group.push(name),
            None => groups.push(vec![name]),
        }
    }
    groups.iter().filter_map(|group| Some(tuple(group)?.0)).collect()
}
