//! Spells rules as a person would: numbers as captures, shared prefixes as blocks, sizes as the config's fields.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use crate::dtype::DType;
use crate::error::{Result, SourceFile};
use crate::tools::arrangement::{Namer, Repair};
use crate::{syntax, text};

const CAPTURES: [&str; 4] = ["i", "e", "j", "k"];

#[derive(Clone, Default)]
pub struct Rule {
    sides: [String; 2],
    /// The members of the right side's tuple.
    members: Vec<String>,
    pub stacking: Vec<String>,
    pub regrouping: Vec<String>,
    /// One for each target.
    pub repairs: Vec<Repair>,
    pub cast: Option<(DType, DType)>,
    /// The source's tensors that it takes.
    pub claims: Vec<String>,
    /// Whether so many values cannot be equal by accident.
    pub is_telling: bool,
}

/// Each number in `name` as a capture. `offsets` say how far each is from the capture's value.
fn pattern(name: &str, offsets: &[i64]) -> String {
    let mut seen = 0;
    let spell = |part: &str| {
        let Some(capture) = CAPTURES.get(seen).filter(|_| text::is_number(part)) else { return part.to_owned() };
        seen += 1;
        match offsets.get(seen - 1).copied().unwrap_or(0) {
            0 => format!("{{{capture}}}"),
            offset => format!("{{{capture} {} {}}}", if offset > 0 { "+" } else { "-" }, offset.abs()),
        }
    };
    name.split('.').map(spell).collect::<Vec<_>>().join(".")
}

/// One pattern for several, with what differs as a tuple, and that tuple's members.
fn tuple(patterns: &[String]) -> Option<(String, Vec<String>)> {
    let [first, _, ..] = patterns else { return Some((patterns[0].clone(), vec![])) };
    let is_boundary = |at: usize| matches!(first.as_bytes()[at], b'.' | b'_');
    let start = (0..first.len())
        .rev()
        .find(|&at| is_boundary(at) && patterns.iter().all(|other| other.starts_with(&first[..=at])))
        .map_or(0, |at| at + 1);
    let end = (start + 1..first.len()).find(|&at| {
        is_boundary(at)
            && patterns.iter().all(|other| other.len() > start + first.len() - at && other.ends_with(&first[at..]))
    });
    let suffix = &first[end.unwrap_or(first.len())..];
    let members: Vec<String> =
        patterns.iter().map(|other| other[start..other.len() - suffix.len()].to_owned()).collect();
    (!members.iter().any(|member| member.contains('{')))
        .then(|| (format!("{}{{{}}}{suffix}", &first[..start], members.join(",")), members))
}

/// The names of a rule between families, whose first members belong together.
pub fn rule(from: &[&[String]], to: &[&[String]]) -> Option<Rule> {
    let numbers =
        |name: &str| name.split('.').filter_map(|part| part.parse::<i32>().ok().map(i64::from)).collect::<Vec<_>>();
    let is_single = from.iter().chain(to).all(|family| family.len() == 1);
    let [ours, theirs] = [from, to].map(|side| if is_single { vec![] } else { numbers(&side[0][0]) });
    let offsets: Vec<i64> = ours.iter().zip(&theirs).map(|(a, b)| a - b).collect();
    let spell = |side: &[&[String]], offsets: &[i64]| {
        tuple(
            &side
                .iter()
                .map(|family| if is_single { family[0].clone() } else { pattern(&family[0], offsets) })
                .collect::<Vec<_>>(),
        )
    };
    let ((left, _), (right, members)) = (spell(from, &offsets)?, spell(to, &[])?);
    let unstack = CAPTURES.iter().take(theirs.len()).skip(ours.len()).map(|capture| format!("unstack({capture})"));
    let stack = CAPTURES.iter().take(ours.len()).skip(theirs.len()).rev().map(|capture| format!("stack({capture})"));
    let claims = from.iter().flat_map(|family| family.iter().cloned()).collect();
    Some(Rule { sides: [left, right], members, stacking: unstack.chain(stack).collect(), claims, ..Rule::default() })
}

impl Rule {
    fn operations(&self, name: Namer) -> Vec<String> {
        let (unstack, stack): (Vec<_>, Vec<_>) =
            self.stacking.iter().cloned().partition(|operation| operation.starts_with("unstack"));
        let named = self.regrouping.iter().map(|operation| {
            match operation.strip_suffix(')').and_then(|rest| rest.rsplit_once("groups=")) {
                Some((head, groups)) => format!("{head}groups={})", name("head", groups.parse().unwrap_or(0))),
                None => operation.clone(),
            }
        });
        let mut all: Vec<String> = unstack.into_iter().chain(named).chain(stack).collect();
        if self.repairs.iter().all(|repair| *repair == self.repairs[0]) {
            all.extend(self.repairs.iter().take(1).flat_map(|repair| repair.operations(name)));
        } else {
            let each = self.repairs.iter().zip(&self.members);
            all.extend(each.flat_map(|(repair, member)| {
                repair.operations(name).into_iter().map(move |operation| format!("{operation} on {{{member}}}"))
            }));
        }
        all.extend(self.cast.map(|(from, to)| format!("cast(\"{to}\", from=\"{from}\")")));
        all
    }

    pub fn line(&self) -> String {
        line(self.sides.each_ref().map(String::as_str), &self.operations(&|_, number| number.to_string()))
    }
}

fn line([left, right]: [&str; 2], operations: &[String]) -> String {
    let head = if left == right { left.to_owned() } else { format!("{left} -> {right}") };
    format!("{head}: {}", if operations.is_empty() { "rename".into() } else { operations.join(", ") })
}

/// The config's field that has `word` in its name and that value, if there is just one.
fn field(config: &Value, word: &str, number: u64) -> String {
    let fields = config.as_object().into_iter().flatten();
    let found: Vec<&String> = fields
        .filter(|(key, value)| key.contains(word) && !key.ends_with("_dim") && value.as_u64() == Some(number))
        .map(|(key, _)| key)
        .collect();
    match found[..] {
        [key] if key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => format!("config.{key}"),
        _ => number.to_string(),
    }
}

pub fn map(rules: &[Rule], dropped: &[String], claimed: &HashSet<&str>, config: &Value) -> Result<String> {
    let name = |word: &str, number| field(config, word, number);
    // A block for each pair of prefixes that end in the first capture.
    let mut blocks = IndexMap::<_, Vec<_>>::new();
    for rule in rules {
        let [left, right] = rule
            .sides
            .each_ref()
            .map(|side| side.find("{i").and_then(|at| Some(side.split_at(at + side[at..].find("}.")? + 1))));
        let prefixes = left.zip(right).filter(|(left, right)| !left.0.contains(',') && !right.0.contains(','));
        let rest = prefixes.map_or([&*rule.sides[0], &*rule.sides[1]], |(left, right)| [&left.1[1..], &right.1[1..]]);
        blocks
            .entry(prefixes.map(|(left, right)| (left.0, right.0)))
            .or_default()
            .push(line(rest, &rule.operations(&name)));
    }
    blocks.sort_by_key(|prefixes, _| prefixes.is_some());
    let mut text = "# Inferred from one model in two layouts, and run against them.\nsource -> target:\n".to_owned();
    for (prefixes, lines) in blocks {
        let indent = prefixes.map_or("  ", |(left, right)| {
            text += &if left == right { format!("  {left}:\n") } else { format!("  {left} -> {right}:\n") };
            "    "
        });
        text.extend(lines.iter().map(|line| format!("{indent}{line}\n")));
    }
    let in_use: HashSet<String> = claimed.iter().map(|name| text::folded(name)).collect();
    let drops: IndexSet<String> = dropped
        .iter()
        .map(|name| if in_use.contains(&text::folded(name)) { name.clone() } else { pattern(name, &[]) })
        .collect();
    text.extend(drops.iter().map(|pattern| format!("  {pattern}: drop\n")));
    syntax::format(&Arc::new(SourceFile::new("the inferred map", text)))
}
