//! Name templates, which both match names and produce them.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::ops::Range;

use serde_json::Value;

use super::captures::{Captured, Captures};
use super::scope::{Locals, Namespace, Scope};
use super::value;
use crate::error::{Result, Span};
use crate::mesh::{AxisName, Grid};
use crate::syntax::ast::{Expr, ExprKind, Kind, Part, Pattern, Placement};
use crate::{limits, text};

/// The name under which `*` captures.
pub const REST: &str = "*";

/// An axis over which the values of an index are spread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Spread {
    Stages,
    Axis(AxisName),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Index {
    pub name: String,
    /// The name shows the index plus this.
    pub offset: i64,
    /// Or else it shows the number at the index in this list.
    pub numbers: Option<Vec<u64>>,
    pub range: Option<Range<u64>>,
    pub spread: Option<Spread>,
    /// Whether numbers restart on each rank of `spread`.
    pub local: bool,
}

/// When linting, the range of an index whose range or offset is unknown.
const ANY: Range<u64> = 0..u64::MAX;

impl Index {
    /// How its values are spread, if several ranks of `mesh` share them.
    pub fn spread_over(&self, mesh: Grid) -> Option<Spread> {
        self.spread.filter(|spread| spread.holders(mesh) > 1)
    }

    fn placed(self, placement: Option<&Placement>, scope: &Scope) -> Result<Self> {
        let Some(Placement { axis, local }) = placement else { return Ok(self) };
        let spread = match scope.axis(&axis.text) {
            Some(axis) => Spread::Axis(axis),
            None if axis.text == "pp" => Spread::Stages,
            None => {
                let help = text::suggest(&axis.text, ["pp", "ep", "tp"].into_iter().chain(scope.axes.keys().copied()));
                let error = err!(Map: UndefinedName, "there is no axis `{}` to spread an index over", axis.text);
                return Err(error.fact("name", &axis.text).at(&axis.span, "").help(help));
            }
        };
        Ok(Self { spread: Some(spread), local: *local, ..self })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Segment {
    Text(String),
    Index(Index),
    /// Any text without a dot.
    Word(String),
    Rest,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Template(pub Vec<Segment>);

impl Template {
    pub fn indices(&self) -> impl Iterator<Item = &Index> {
        self.0.iter().filter_map(|segment| if let Segment::Index(index) = segment { Some(index) } else { None })
    }

    pub fn captures(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Text(_) => None,
            Segment::Index(Index { name, .. }) | Segment::Word(name) => Some(name.as_str()),
            Segment::Rest => Some(REST),
        })
    }

    /// Where templates compete for a name, the highest gets it: `*` takes only what is left.
    pub fn precedence(&self) -> usize {
        let fixed = |segment: &Segment| if let Segment::Text(text) = segment { text.len() } else { 1 };
        if self.0.contains(&Segment::Rest) { self.0.iter().map(fixed).sum() } else { usize::MAX }
    }

    pub fn matches(&self, name: &str) -> Option<Captures> {
        if matches!(self.0.last(), Some(Segment::Text(end)) if !name.ends_with(end.as_str())) {
            return None;
        }
        let (mut captures, mut tries) = (Captures::new(), 16 * limits::NAME_BYTES);
        match_from(&self.0, name, &mut captures, &mut tries).then_some(captures)
    }

    /// Captures without a value stay in braces.
    pub fn render(&self, captures: &Captures) -> String {
        let mut name = String::with_capacity(64);
        for segment in &self.0 {
            let (capture, offset, numbers) = match segment {
                Segment::Text(text) => {
                    name += text;
                    continue;
                }
                Segment::Index(index) => (index.name.as_str(), index.offset, index.numbers.as_deref()),
                Segment::Word(word) => (word.as_str(), 0, None),
                Segment::Rest => (REST, 0, None),
            };
            match captures.get(capture) {
                Some(Captured::Index(index)) => {
                    let number = numbers.and_then(|numbers| numbers.get(*index as usize)).unwrap_or(index);
                    _ = write!(name, "{}", (*number as i64).saturating_add(offset));
                }
                Some(Captured::Text(text)) => name += text,
                None if capture == REST => name += REST,
                None => name += &format!("{{{capture}}}"),
            }
        }
        name
    }

    fn push(&mut self, segment: Segment) {
        match (self.0.last_mut(), segment) {
            (Some(Segment::Text(last)), Segment::Text(text)) => *last += &text,
            // An empty alias at the front leaves no dot behind.
            (None, Segment::Text(text)) if text.trim_start_matches('.').is_empty() => {}
            (None, Segment::Text(text)) => self.0.push(Segment::Text(text.trim_start_matches('.').into())),
            (_, segment) => self.0.push(segment),
        }
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Captures::new()))
    }
}

fn match_from(segments: &[Segment], name: &str, captures: &mut Captures, tries: &mut usize) -> bool {
    let Some((segment, later)) = segments.split_first() else { return name.is_empty() };
    let (capture, longest) = match segment {
        Segment::Text(text) => {
            return name.strip_prefix(text.as_str()).is_some_and(|rest| match_from(later, rest, captures, tries));
        }
        Segment::Index(index) => (index.name.as_str(), name.bytes().take_while(u8::is_ascii_digit).count()),
        Segment::Word(word) => (word.as_str(), name.find('.').unwrap_or(name.len())),
        Segment::Rest => (REST, name.len()),
    };
    let shortest = if later.is_empty() { name.len().max(1) } else { 1 };
    for length in (shortest..=longest).rev().filter(|&length| name.is_char_boundary(length)) {
        let (text, rest) = name.split_at(length);
        *tries = tries.saturating_sub(1);
        if *tries == 0 || !match_from(later, rest, captures, tries) {
            continue;
        }
        let captured = match segment {
            Segment::Index(index) => read_index(index, text).map(Captured::Index),
            _ => Some(Captured::Text(text.into())),
        };
        if let Some(captured) = captured.filter(|new| captures.get(capture).is_none_or(|known| known == new)) {
            captures.insert(capture, captured);
            return true;
        }
        captures.clear();
    }
    false
}

/// `07` is not an index, because it would not come back as it was.
fn read_index(index: &Index, digits: &str) -> Option<u64> {
    let shown: u32 = digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with('0'))?;
    if let Some(numbers) = &index.numbers {
        return numbers.binary_search(&shown.into()).ok().map(|position| position as u64);
    }
    let value = u64::try_from(i64::from(shown).checked_sub(index.offset)?).ok()?;
    // A number that restarts is held against its range once it counts through the whole list.
    (index.local || index.range.as_ref().is_none_or(|range| range.contains(&value))).then_some(value)
}

/// The patterns of a rule or declaration and of the blocks around it, with aliases replaced.
pub struct Path<'a> {
    parts: Vec<Option<&'a Part>>,
    span: &'a Span,
}

impl<'a> Path<'a> {
    pub fn new(patterns: &[&'a Pattern], span: &'a Span, scope: &Scope<'a>) -> Result<Self> {
        let mut path = Self { parts: Vec::new(), span };
        for pattern in patterns.iter().filter(|pattern| !pattern.parts.is_empty()) {
            // `None` is the dot between a block's prefix and what it holds.
            path.parts.push(None);
            path.extend(pattern, scope, 0)?;
        }
        Ok(path)
    }

    fn extend(&mut self, pattern: &'a Pattern, scope: &Scope<'a>, depth: usize) -> Result<()> {
        for part in &pattern.parts {
            if depth > 8 || self.parts.len() > 256 {
                return Err(err!(Map, "this name refers to itself, or is too long").at(&pattern.span, ""));
            }
            match part {
                Part::Alias(name) => match scope.definition(Namespace::Alias, &name.text) {
                    Some(Kind::Alias { pattern, .. }) => {
                        self.parts.extend(pattern.parts.is_empty().then_some(Some(part)));
                        self.extend(pattern, scope, depth + 1)?;
                    }
                    _ => {
                        let help = text::suggest(&name.text, scope.names(Namespace::Alias));
                        return Err(err!(Map: UndefinedName, "`${}` is not defined", name.text)
                            .fact("name", &name.text)
                            .at(&name.span, "")
                            .help(help));
                    }
                },
                _ => self.parts.push(Some(part)),
            }
        }
        Ok(())
    }

    /// Each capture that is declared with a list of words.
    pub fn word_lists(&self) -> impl Iterator<Item = (&'a str, &'a [String])> {
        self.parts.iter().flatten().filter_map(|part| match part {
            Part::Words { capture, words } => Some((capture.as_str(), words.as_slice())),
            _ => None,
        })
    }

    /// The captures that are declared as any word.
    pub fn any_words(&self) -> impl Iterator<Item = &'a str> {
        self.parts
            .iter()
            .flatten()
            .filter_map(|part| if let Part::AnyWord(name) = part { Some(name.as_str()) } else { None })
    }

    /// The members of its tuple, if it has one.
    pub fn members(&self) -> &'a [String] {
        self.parts
            .iter()
            .flatten()
            .find_map(|part| if let Part::Tuple(all) = part { Some(&all[..]) } else { None })
            .unwrap_or(&[])
    }

    /// One template for each member of the tuple, or just one.
    pub fn templates(&self, scope: &Scope, bound: &Locals, any_words: &[&str]) -> Result<Vec<Template>> {
        let mut tuples =
            self.parts.iter().flatten().filter_map(|part| if let Part::Tuple(all) = part { Some(all) } else { None });
        let members = tuples.next().map_or(1, Vec::len);
        if tuples.next().is_some() || self.parts.iter().filter(|part| matches!(part, Some(Part::Rest))).count() > 1 {
            return Err(err!(Map, "a name can have one tuple and one `*` at most")
                .at(self.span, "")
                .help("to repeat a rule, use a capture such as {p in weight,bias}"));
        }
        let template = |member: usize| {
            let mut template = Template::default();
            for part in &self.parts {
                template.push(
                    part.map_or(Ok(Segment::Text(".".into())), |part| segment(part, member, scope, bound, any_words))?,
                );
            }
            if template.to_string().len() > limits::NAME_BYTES {
                return Err(err!(Map, "this name is longer than {} bytes", limits::NAME_BYTES).at(self.span, ""));
            }
            Ok(template)
        };
        (0..members).map(template).collect()
    }
}

fn segment(part: &Part, member: usize, scope: &Scope, bound: &Locals, any_words: &[&str]) -> Result<Segment> {
    let is_bound = |name: &str| bound.iter().any(|(local, _)| local == name);
    let is_capture = |name: &&str| !is_bound(name) && !scope.is_defined(name);
    let index = |name: &str, offset| Index { name: name.into(), offset, ..Index::default() };
    let shifted = |name: &str, sign: i64, offset: &Expr| -> Result<Index> {
        if scope.facts.linting {
            return Ok(Index { range: Some(ANY), ..index(name, 0) });
        }
        Ok(index(name, scope.integer(offset, bound)?.saturating_mul(sign)))
    };
    Ok(match part {
        Part::Literal(text) => Segment::Text(text.clone()),
        Part::Alias(_) => Segment::Text(String::new()),
        Part::Rest => Segment::Rest,
        Part::Tuple(members) => Segment::Text(members[member].clone()),
        Part::AnyWord(name) => Segment::Word(name.clone()),
        Part::Words { capture, .. } | Part::Range { capture, .. } if is_bound(capture) => {
            Segment::Text(value::show(&scope.variable(capture, bound)?))
        }
        Part::Words { capture, .. } => Segment::Word(capture.clone()),
        Part::Range { capture, start, end, placement } => {
            let range = if scope.facts.linting { ANY } else { scope.size(start, bound)?..scope.size(end, bound)? };
            Segment::Index(Index { range: Some(range), ..index(capture, 0) }.placed(placement.as_ref(), scope)?)
        }
        Part::Placed { capture, offset, placement } => {
            let index = offset.as_ref().map_or(Ok(index(capture, 0)), |offset| shifted(capture, 1, offset))?;
            Segment::Index(index.placed(Some(placement), scope)?)
        }
        Part::Braces(expr) => match &*expr.kind {
            ExprKind::Variable(name) if any_words.contains(&name.as_str()) => Segment::Word(name.clone()),
            ExprKind::Variable(name) if is_capture(&name.as_str()) => Segment::Index(index(name, 0)),
            ExprKind::Binary(name, sign, offset) if name.as_variable().filter(is_capture).is_some() => {
                let sign = match sign.as_str() {
                    "+" => 1,
                    "-" => -1,
                    _ => {
                        return Err(err!(Map, "a capture can only have a number added or taken off").at(&expr.span, ""));
                    }
                };
                Segment::Index(shifted(name.as_variable().unwrap_or_default(), sign, offset)?)
            }
            ExprKind::Index(list, at) if at.as_variable().filter(is_capture).is_some() => {
                let index = index(at.as_variable().unwrap_or_default(), 0);
                if scope.facts.linting {
                    return Ok(Segment::Index(Index { range: Some(ANY), ..index }));
                }
                let numbers = rising_numbers(list, scope, bound)?;
                Segment::Index(Index { range: Some(0..numbers.len() as u64), numbers: Some(numbers), ..index })
            }
            ExprKind::Variable(name) if is_bound(name) => Segment::Text(value::show(&scope.variable(name, bound)?)),
            _ if scope.facts.linting && expr.any(&mut |part| part.as_variable().is_some()) => {
                Segment::Text(format!("<{}>", expr.span.text().replace('.', " ")))
            }
            _ => match scope.evaluate(expr, bound)? {
                Value::String(text) => Segment::Text(text),
                _ => Segment::Text(scope.integer(expr, bound)?.to_string()),
            },
        },
    })
}

fn rising_numbers(list: &Expr, scope: &Scope, bound: &Locals) -> Result<Vec<u64>> {
    let found = scope.evaluate(list, bound)?;
    let numbers: Option<Vec<u64>> = found.as_array().and_then(|items| items.iter().map(Value::as_u64).collect());
    numbers
        .filter(|numbers| numbers.is_sorted_by(|a, b| a < b))
        .ok_or_else(|| err!(Map, "a name needs a list of rising whole numbers here, not {found}").at(&list.span, ""))
}

/// Every way to pick one word from each list.
pub fn word_combinations<'a>(
    lists: impl Iterator<Item = (&'a str, &'a [String])>,
    span: &Span,
) -> Result<Vec<Vec<(String, Value)>>> {
    let mut combinations: Vec<Vec<(String, Value)>> = vec![vec![]];
    let mut seen = BTreeMap::new();
    for (name, words) in lists {
        match seen.insert(name, words) {
            Some(earlier) if earlier == words => continue,
            Some(_) => {
                let help = "to rename words, pair two tuples: {w1,w3} -> {gate,up}";
                return Err(err!(Map, "`{name}` has two different lists of words").at(span, "").help(help));
            }
            None if combinations.len() * words.len() > limits::RULES => {
                return Err(err!(Map, "this stands for more than {} names", limits::RULES).at(span, ""));
            }
            None => {}
        }
        let extend = |so_far: Vec<_>| {
            words.iter().map(move |word| [&so_far[..], &[(name.to_owned(), word.as_str().into())]].concat())
        };
        combinations = combinations.into_iter().flat_map(extend).collect();
    }
    Ok(combinations)
}
