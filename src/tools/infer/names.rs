//! Names without their numbers, and patterns that stand for several names.

use std::collections::HashSet;

use crate::error::is_unprintable;
use crate::text;

pub const CAPTURES: [&str; 4] = ["i", "e", "j", "k"];

/// The texts before, between and after the numbers of a name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Stencil(Vec<String>);

impl Stencil {
    /// What comes before the first number.
    pub fn front(&self) -> &str {
        &self.0[0]
    }

    /// What tensors have in common whose last numbers count the same things.
    pub fn innermost_list(&self) -> String {
        let before = self.0[..self.0.len() - 1].join("#");
        before.trim_end_matches(|c| c != '.').to_owned()
    }

    /// With what `spell` gives for the position of each number.
    pub fn fill(&self, mut spell: impl FnMut(usize) -> String) -> String {
        let mut name = self.0[0].clone();
        for (position, text) in self.0[1..].iter().enumerate() {
            name += &spell(position);
            name += text;
        }
        name
    }

    /// That of the bias, if this is a weight's.
    pub fn bias(&self) -> Option<Self> {
        let mut texts = self.0.clone();
        let text = texts.iter_mut().rfind(|text| !text.is_empty())?;
        *text = format!("{}bias", text.strip_suffix("weight")?);
        Some(Self(texts))
    }
}

/// A number is a whole segment, or ends the last one as in `weight3`, provided that `names` has a `weight0`.
pub fn cut(name: &str, names: &HashSet<&str>) -> (Stencil, Vec<u64>) {
    let (mut texts, mut numbers) = (vec![String::new()], Vec::new());
    let last = name.matches('.').count();
    for (position, segment) in name.split('.').enumerate() {
        let word = segment.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &segment[word.len()..];
        let is_counted = || position == last && names.contains(&*format!("{}0", &name[..name.len() - digits.len()]));
        // A map reads no number with a leading zero, as that would not come back as it was.
        let number = digits.parse::<u32>().ok().filter(|number| number.to_string() == digits);
        let text = texts.len() - 1;
        if position > 0 {
            texts[text].push('.');
        }
        match number {
            Some(number) if numbers.len() < CAPTURES.len() && (text::is_number(segment) || is_counted()) => {
                texts[text] += word;
                texts.push(String::new());
                numbers.push(number.into());
            }
            _ => texts[text] += segment,
        }
    }
    (Stencil(texts), numbers)
}

/// Whether a pattern can have it as it is.
pub fn is_spellable(name: &str) -> bool {
    let is_special = |c: char| c.is_whitespace() || is_unprintable(c) || "{}$*:#,=\"()[]".contains(c);
    !name.is_empty() && !name.contains(is_special) && !name.contains("->")
}

/// One pattern for several, with what differs as a tuple, and that tuple's members.
pub fn tuple(patterns: &[String]) -> Option<(String, Vec<String>)> {
    let [first, _, ..] = patterns else { return Some((patterns.first()?.clone(), vec![])) };
    let is_boundary = |at: usize| {
        let is_in_braces = first.as_bytes()[..at].iter().rfind(|byte| b"{}".contains(byte)) == Some(&b'{');
        matches!(first.as_bytes()[at], b'.' | b'_' | b'/') && !is_in_braces
    };
    let is_shared_front =
        |at: &usize| is_boundary(*at) && patterns.iter().all(|other| other.starts_with(&first[..=*at]));
    let start = (0..first.len()).rev().find(is_shared_front).map_or(0, |at| at + 1);
    let is_shared_end = |at: &usize| {
        let has_end = |other: &String| other.len() > start + first.len() - at && other.ends_with(&first[*at..]);
        is_boundary(*at) && patterns.iter().all(has_end)
    };
    let end = &first[(start + 1..first.len()).find(is_shared_end).unwrap_or(first.len())..];
    let members: Vec<String> = patterns.iter().map(|other| other[start..other.len() - end.len()].to_owned()).collect();
    let is_member =
        |member: &String| !member.is_empty() && member.chars().all(|c| text::is_word_character(c) || ".-".contains(c));
    if !members.iter().all(is_member) {
        return None;
    }
    Some((format!("{}{{{}}}{end}", &first[..start], members.join(",")), members))
}

/// A pattern up to its first capture and after that, if the capture ends a segment and no tuple comes before it.
pub fn after_capture(pattern: &str) -> Option<(&str, &str)> {
    let (open, close) = (pattern.find('{')?, pattern.find('}')?);
    let rest = pattern[close + 1..].strip_prefix('.')?;
    (!pattern[open..close].contains(',')).then_some((&pattern[..=close], rest))
}
