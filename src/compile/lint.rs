//! What can be checked in a map without a config or a checkpoint.

use std::collections::HashSet;

use super::arrangement::{Arrangement, in_lines};
use super::captures::{Captured, Captures};
use super::claims::one_sided;
use super::faults::Faults;
use super::finder::Finder;
use super::flatten::Flat;
use super::layout::{self, Layout};
use super::misspellings::misspellings;
use super::program::{Hand, Program};
use super::rule::{Purpose, Rule};
use super::scope::{Namespace, Scope};
use super::template::Template;
use super::variants::Combinations;
use super::{Facts, names, operation, records};
use crate::error::{Diagnostic, Error, Result, Span};
use crate::syntax::ast::{Kind, Op};
use crate::text;

/// Returns warnings, or fails with every fault found under any combination of choices.
pub fn lint(program: &Program) -> Result<Vec<Diagnostic>> {
    let facts = Facts { linting: true, ..Facts::default() };
    let (mut faults, mut errors, mut warnings) = (Faults::default(), Vec::<Error>::new(), Vec::new());
    let mut combinations = Combinations::new(program, facts);
    while let Some(mut flat) = combinations.take_next()? {
        errors.append(&mut flat.faults);
        errors.extend(records::unsolvable_links(&flat));
        errors.extend(names::circular(&flat.scope));
        check_rules(&flat, &mut faults);
        let mut clashing = HashSet::new();
        for hand in [Hand::Left, Hand::Right] {
            check_overlaps(&flat, hand, &mut clashing, &mut faults)?;
        }
        errors.extend(Arrangement::whole(&flat).and_then(|whole| in_lines(whole.full, &flat)).err());
        if program.layout_name().is_some() && program.map().is_some() && !flat.lost_rules {
            warnings.extend(check_layout(program, &flat, &layout::expand(program, &flat.scope)?, &mut faults)?);
        }
    }
    errors.extend(names::undefined(program));
    errors.extend(faults.finish().0);
    warnings.extend(misspellings(program, facts.config));
    // Each combination of choices meets the same faults again.
    let mut seen = HashSet::new();
    let mut is_new = |found: &Diagnostic| {
        let places: Vec<String> = found.labels.iter().map(|(span, _)| span.location()).collect();
        seen.insert((found.message.clone(), places))
    };
    errors.retain(|error| is_new(&error.diagnostics()[0]));
    warnings.retain(is_new);
    Error::all(errors).map_err(|error| error.with(warnings.clone()))?;
    Ok(warnings)
}

/// A name that `template` matches.
fn example(template: &Template) -> String {
    let mut captures = Captures::new();
    template.indices().for_each(|index| captures.insert(&index.name, Captured::Index(0)));
    template.render(&captures)
}

fn check_rules(flat: &Flat, faults: &mut Faults) {
    let moves = flat.rules.iter().filter(|rule| rule.purpose == Purpose::Move);
    for rule in moves {
        let mentions = |name: &str| rule.ops.iter().any(|op| op_mentions(op, name, &flat.scope));
        let mut lonely = one_sided(&rule.left, &rule.right).into_iter().chain(one_sided(&rule.right, &rule.left));
        if let Some(name) = lonely.find(|name| !mentions(name)) {
            let help = format!("put it on both, or use stack({name}) or unstack({name})");
            faults
                .add(rule.span, "capture", name, || err!(Map, "`{name}` is on only one side of this rule").help(help));
        }
        for op in &rule.ops {
            if let Err(error) = operation::check_constant(op, &flat.scope) {
                faults.add(&op.span, "arguments", &op.name.text, || error);
            }
        }
        for (op, _) in rule.ops.iter().zip(&rule.only).filter(|(op, only)| only.is_some() && joins(op, &flat.scope)) {
            faults.add(rule.span, "on", &op.name.text, || operation::join_with_on().at(&op.span, ""));
        }
    }
}

/// `clashing` has the pairs of rules that have been reported.
fn check_overlaps(flat: &Flat, hand: Hand, clashing: &mut HashSet<[usize; 2]>, faults: &mut Faults) -> Result<()> {
    let (mut owners, mut templates) = (Vec::new(), Vec::new());
    for (position, rule) in flat.rules.iter().enumerate().filter(|(_, rule)| !rule.conditional) {
        owners.extend(rule.side(hand).iter().map(|_| position));
        templates.extend(rule.side(hand));
    }
    let finder = Finder::new(&templates);
    for (template, &owner) in templates.iter().zip(&owners) {
        let name = example(template);
        // Rules that differ only in their numbers are all each other's candidates, and a few of those show a clash.
        let candidates = finder.candidates(&name);
        flat.scope.spend(16 + candidates.len() / 4)?;
        for candidate in candidates.into_iter().take(2000).filter(|candidate| owners[*candidate] != owner) {
            let (other, rival) = (templates[candidate], owners[candidate]);
            let pair = [owner.min(rival), owner.max(rival)];
            let [first, second] = pair.map(|position| &flat.rules[position]);
            let are_on_other_stages =
                !first.pinned.is_empty() && !second.pinned.is_empty() && first.stages != second.stages;
            // Offsets and ranges are not evaluated here, so numbered names cannot be told apart.
            let is_plain =
                |template: &Template| template.indices().next().is_none() || !has_range(first) && !has_range(second);
            if !are_on_other_stages
                && is_plain(template)
                && is_plain(other)
                && template.precedence() == other.precedence()
                && other.matches(&name).is_some()
                && clashing.insert(pair)
            {
                faults.overlap(first, second, &template.to_string());
                break;
            }
        }
    }
    Ok(())
}

fn has_range(rule: &Rule) -> bool {
    rule.left.iter().chain(&rule.right).flat_map(Template::indices).any(|index| index.range.is_some())
}

fn joins(op: &Op, scope: &Scope) -> bool {
    match scope.definition(Namespace::Op, &op.name.text) {
        Some(Kind::Op { ops, .. }) => ops.iter().any(|inner| joins(inner, scope)),
        _ => operation::JOINS.contains(&op.name.text.as_str()),
    }
}

/// Whether `template` matches `name` under some config. Values in braces are unknown here, and stand in `<>`.
fn may_match(template: &Template, name: &str) -> bool {
    if template.matches(name).is_some() {
        return true;
    }
    may_be_equal(&example(template), name)
}

/// Numbers are unknown too, since ranges are not written out.
fn may_be_equal(one: &str, other: &str) -> bool {
    let is_open = |word: &str| word.contains('<');
    let is_number = |word: &str| word.parse::<u64>().is_ok();
    let is_alike = |(a, b): (&str, &str)| a == b || is_open(a) || is_open(b) || is_number(a) && is_number(b);
    let (ours, theirs): (Vec<&str>, Vec<&str>) = (one.split('.').collect(), other.split('.').collect());
    if ours.len() == theirs.len() {
        return ours.into_iter().zip(theirs).all(is_alike);
    }
    // A value may have dots in it, so only the words before the first and after the last can be compared.
    let (short, long) = if ours.len() < theirs.len() { (ours, theirs) } else { (theirs, ours) };
    let pairs = || short.iter().copied().zip(long.iter().copied());
    let pairs_from_end = || short.iter().rev().copied().zip(long.iter().rev().copied());
    short.iter().any(|word| is_open(word))
        && pairs().take_while(|(word, _)| !is_open(word)).all(is_alike)
        && pairs_from_end().take_while(|(word, _)| !is_open(word)).all(is_alike)
}

fn op_mentions(op: &Op, name: &str, scope: &Scope) -> bool {
    let inner = if let Some(Kind::Op { ops, .. }) = scope.definition(Namespace::Op, &op.name.text) {
        ops.as_slice()
    } else {
        &[]
    };
    op.over.as_ref().is_some_and(|axis| axis.text == name)
        || op.arguments.iter().any(|argument| argument.value.as_variable() == Some(name))
        || inner.iter().any(|op| op_mentions(op, name, scope))
}

fn check_layout(program: &Program, flat: &Flat, layout: &Layout, faults: &mut Faults) -> Result<Vec<Diagnostic>> {
    for declared in layout.values() {
        if let Kind::Tensor { dtype: Some(dtype), .. } = &declared.statement.kind
            && let Err(error) = layout::own_dtype(dtype)
        {
            faults.add(&dtype.span, "dtype", &dtype.text, || error);
        }
    }
    let names = || layout.keys().map(String::as_str);
    for declared in layout.values() {
        if let Some(owner) = &declared.tied_to
            && !layout.contains_key(owner)
            && flat.scope.spend(8 * layout.len()).map(|()| !names().any(|name| may_be_equal(owner, name)))?
        {
            faults.add(&declared.statement.span, "tie", owner, || layout::no_owner(owner, declared, layout));
        }
    }
    let own = program.map().map(|map| &map.span);
    let is_own =
        |span: &Span| own.is_some_and(|own| std::sync::Arc::ptr_eq(&own.file, &span.file) && span.start > own.start);
    // A rule for a tensor that the layout lacks is skipped, which is meant for families that extend this one.
    let idle = flat.rules.iter().filter(|rule| rule.purpose == Purpose::Move && is_own(rule.span));
    let mut warnings = Vec::new();
    let (uncovered, giving) = cover(flat, program.anchor, layout)?;
    for rule in idle.filter(|rule| !giving.contains(&rule.span.identity())) {
        let name = example(&rule.side(program.anchor)[0]);
        flat.scope.spend(32 * uncovered.len())?;
        match text::nearest(&name, uncovered.iter().copied()) {
            Some(near) => faults.add(rule.span, "target", &name, || {
                err!(Map, "the layout has no {name}").help(format!("did you mean {near}?"))
            }),
            None => {
                warnings.push(err!(Map, "the layout has no {name}, under any config").at(rule.span, "").into_warning())
            }
        }
    }
    // A tensor that only some configs have may be meant for another family, or refused by a `require`.
    let needed: Vec<&str> = uncovered.into_iter().filter(|name| !layout[*name].conditional).collect();
    if let Some(first) = needed.first() {
        let error =
            || err!(Map, "no rule of {} gives {}", program.name(), text::list_folded(needed.iter().copied(), 8));
        faults.add(&layout[*first].statement.span, "unwritten", first, error);
    }
    Ok(warnings)
}

type Lines = HashSet<(usize, usize, usize)>;

/// The layout's names that no rule gives under any config, and the lines of the rules that may give one.
fn cover<'l>(flat: &Flat, hand: Hand, layout: &'l Layout) -> Result<(Vec<&'l str>, Lines)> {
    let all =
        flat.rules.iter().flat_map(|rule| rule.side(hand).iter().map(|template| (template, rule.span.identity())));
    let (templates, lines): (Vec<&Template>, Vec<_>) = all.unzip();
    let (finder, mut giving, mut uncovered) = (Finder::new(&templates), Lines::new(), Vec::new());
    for name in layout.keys() {
        let mut exact = finder.candidates(name);
        flat.scope.spend(4 * exact.len())?;
        exact.retain(|at| templates[*at].matches(name).is_some());
        giving.extend(exact.iter().map(|at| lines[*at]));
        if exact.is_empty() {
            flat.scope.spend(8 * templates.len())?;
            uncovered.extend((!templates.iter().any(|template| may_match(template, name))).then_some(name.as_str()));
        }
    }
    for (template, line) in templates.iter().zip(lines) {
        if !giving.contains(&line) {
            flat.scope.spend(8 * layout.len())?;
            giving.extend(layout.keys().any(|name| may_match(template, name)).then_some(line));
        }
    }
    Ok((uncovered, giving))
}
