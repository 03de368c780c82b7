//! Writes the map as a person would: shared prefixes as blocks, repeated lines as a part, sizes as the config's fields.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::leftovers::{self, Leftovers};
use super::names::{CAPTURES, after_capture};
use super::operations::Pair;
use super::outline::Outline;
use super::regrouping::Style;
use super::rule::Rule;
use super::sizes::Fields;
use super::{facts, layout};
use crate::compile::Library;
use crate::error::{Result, SourceFile};
use crate::store::Checkpoint;
use crate::syntax;

/// Fewer lines than this are not worth a part.
const LEAST_SHARED: usize = 4;

pub struct Draft<'a> {
    pub pair: Pair<'a>,
    pub source: &'a Checkpoint,
    pub rules: &'a [Rule],
    pub leftovers: &'a Leftovers,
    /// What the source's side is called, if there is a layout.
    pub framework: &'a str,
}

#[derive(Clone, Copy)]
pub struct Form {
    pub has_layout: bool,
    /// Otherwise the tensors that found no match get no rule, so that the map refuses them.
    pub drops_others: bool,
}

/// A rule under a prefix.
#[derive(Clone, PartialEq)]
struct Line {
    condition: Option<String>,
    left: String,
    rest: String,
}

/// The rules that have the same headers and prefixes.
struct Block {
    headers: Vec<String>,
    prefixes: [String; 2],
    condition: Option<String>,
    lines: Vec<Line>,
}

impl Draft<'_> {
    pub fn text(&self, Form { has_layout, drops_others }: Form) -> Result<String> {
        let fields = Fields::of(&self.source.config);
        let name = |word: &str, number| fields.only(word, number);
        let style = Style { name: &name, has_layout };
        let (mut file, mut body) = (Outline::default(), Outline::default());
        for line in facts::lines(self, &fields, has_layout) {
            body.add(&[], line);
        }
        if let Some((condition, line)) = facts::uneven_stages(self) {
            body.add(&[condition], line);
        }
        let mut blocks = self.blocks(style, &fields, &mut body);
        let ties = self.add_copies(style, &mut body);
        share_lines(&mut blocks, &mut file);
        for Block { mut headers, prefixes: [left, right], condition, lines } in blocks {
            headers.push(arrow(&left, &right));
            headers.extend(condition);
            for line in lines {
                body.add(&[&headers[..], line.condition.as_slice()].concat(), line.left + &line.rest);
            }
        }
        let others = if drops_others { &self.leftovers.others[..] } else { &[] };
        for pattern in leftovers::patterns(self.pair, &[&self.leftovers.empty, others].concat()) {
            body.add(&[], format!("{pattern}: drop"));
        }

        let mut text = "# Inferred from one model in two layouts, and run against them.\n".to_owned();
        let mut header = "source -> target".to_owned();
        if has_layout {
            let family = self.family()?;
            text += "# Sizes were matched to the config's fields by value, so check them before you use it on another model.\n";
            text += &format!("layout hf.{family}:\n");
            if let Some(model_type) = self.model_type() {
                text += &format!("  recognise config.model_type == \"{model_type}\"\n");
            }
            layout::lines(self.pair.target, &fields, &ties).print(1, &mut text);
            text += "\n";
            header = format!("{}.{family} -> hf.{family}", self.framework);
        }
        let before_parts = text.len();
        file.print(0, &mut text);
        text += &format!("{}{header}:\n", if text.len() > before_parts { "\n" } else { "" });
        body.print(1, &mut text);
        syntax::format(&Arc::new(SourceFile::new("the inferred map", text)))
    }

    fn model_type(&self) -> Option<&str> {
        let is_plain =
            |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        self.source.config["model_type"].as_str().filter(is_plain)
    }

    /// A name that no built-in layout has, since the draft would replace that one on a search path.
    fn family(&self) -> Result<String> {
        let family = self.model_type().unwrap_or("model").replace('-', "_");
        let is_taken = !Library::built_in()?.layout_chain(&format!("hf.{family}"))?.is_empty();
        Ok(if is_taken { format!("my_{family}") } else { family })
    }

    fn stage_header(&self, stages: Option<&[u32]>) -> Vec<String> {
        let last = self.source.mesh.stages() - 1;
        match stages {
            None => vec![],
            Some(_) if last == 0 => vec![],
            Some([0]) => vec!["on first stage".into()],
            Some([stage]) if *stage == last => vec!["on last stage".into()],
            Some(stages) => {
                let numbers: Vec<i64> =
                    stages.iter().map(|stage| if *stage == last { -1 } else { i64::from(*stage) }).collect();
                vec![format!("on stage {numbers:?}")]
            }
        }
    }

    /// The rules that have a prefix. The others go straight into `body`.
    fn blocks(&self, style: Style, fields: &Fields, body: &mut Outline) -> Vec<Block> {
        let mut groups = IndexMap::<(Vec<String>, [String; 2]), Vec<(&Rule, [String; 2], String)>>::new();
        for rule in self.rules {
            let ([left, right], mut operations) = rule.spell(self.pair, style, &|number| fields.layers(number));
            if rule.is_a_guess {
                operations += "  # matched by name, as its values are all alike";
            }
            let headers = self.stage_header(rule.stages(self.pair));
            let prefixes = if rule.values.is_empty() { None } else { after_capture(&left).zip(after_capture(&right)) };
            match prefixes {
                Some(((left, left_rest), (right, right_rest))) => {
                    let group = groups.entry((headers, [left.into(), right.into()])).or_default();
                    group.push((rule, [left_rest.into(), right_rest.into()], operations));
                }
                None => {
                    let condition = condition(fields, &rule.values, &rule.matched);
                    body.add(
                        &[&headers[..], condition.as_slice()].concat(),
                        format!("{}: {operations}", arrow(&left, &right)),
                    );
                }
            }
        }
        let mut blocks = Vec::new();
        for ((headers, prefixes), rules) in groups {
            let values: BTreeSet<u64> = rules.iter().flat_map(|(rule, ..)| &rule.values).copied().collect();
            let matched: BTreeSet<u64> = rules.iter().flat_map(|(rule, ..)| &rule.matched).copied().collect();
            let mut lines = Vec::new();
            for (rule, [left, right], operations) in rules {
                let rest =
                    format!("{}: {operations}", if left == right { String::new() } else { format!(" -> {right}") });
                lines.push(Line { condition: condition(fields, &rule.values, &(&rule.matched & &values)), left, rest });
            }
            lines.sort_by(|a, b| a.left.cmp(&b.left));
            blocks.push(Block { headers, prefixes, condition: condition(fields, &values, &matched), lines });
        }
        blocks
    }

    /// With a layout, a copy is tied to its original. This gives those ties.
    fn add_copies(&self, style: Style, body: &mut Outline) -> Vec<(String, String)> {
        let (mut ties, mut is_between_stages) = (Vec::new(), true);
        for &(part, rule) in &self.leftovers.copies {
            let (copy, rule) = (&self.pair.source.parts[part], &self.rules[rule]);
            let (original, headers) = (self.pair.first_source(&rule.example), self.stage_header(Some(&copy.stages)));
            let is_name_free = !self.pair.target.parts.iter().any(|other| other.name == copy.name);
            if style.has_layout && is_name_free {
                let ([_, owner], operations) = rule.spell(self.pair, style, &|number| number.to_string());
                body.add(&headers, format!("{}: {operations}", copy.name));
                ties.push((copy.name.clone(), owner));
                is_between_stages &= copy.stages != original.stages;
            } else {
                body.add(&headers, format!("{}: drop  # a copy of {}", copy.name, original.name));
            }
        }
        if !ties.is_empty() {
            if is_between_stages {
                body.add(
                    &["if pp > 1".into()],
                    "copy ties  # a guess: some trainers have both on one stage too".into(),
                );
            } else {
                body.add(&[], "copy ties".into());
            }
        }
        ties
    }
}

fn arrow(left: &str, right: &str) -> String {
    if left == right { left.into() } else { format!("{left} -> {right}") }
}

/// Nothing, if the names occur for no other values.
fn condition(fields: &Fields, values: &BTreeSet<u64>, matched: &BTreeSet<u64>) -> Option<String> {
    (values != matched).then(|| format!("if {}", fields.condition(CAPTURES[0], values, matched)))
}

/// Moves to a part the lines that the first block has in common with another, as with a prediction layer inside that.
fn share_lines(blocks: &mut [Block], file: &mut Outline) {
    const PART: &str = "layer";
    let Some(main) = (0..blocks.len()).max_by_key(|at| (blocks[*at].headers.is_empty(), blocks[*at].lines.len()))
    else {
        return;
    };
    let mut best: Option<(usize, String, Vec<Line>)> = None;
    for (position, block) in blocks.iter().enumerate().filter(|(position, _)| *position != main) {
        let modules = block.lines.iter().filter_map(|line| Some(format!("{}.", line.left.split_once('.')?.0)));
        for module in modules.chain([String::new()]).collect::<BTreeSet<_>>() {
            let is_in_both = |line: &&Line| {
                let is_named_twice = line.rest.starts_with(" ->") || module.is_empty();
                let inside = Line { left: format!("{module}{}", line.left), ..(*line).clone() };
                line.condition.is_none() && is_named_twice && block.lines.contains(&inside)
            };
            let shared: Vec<Line> = blocks[main].lines.iter().filter(is_in_both).cloned().collect();
            if shared.len() >= LEAST_SHARED && best.as_ref().is_none_or(|(.., most)| shared.len() > most.len()) {
                best = Some((position, module, shared));
            }
        }
    }
    let Some((other, module, shared)) = best else { return };
    for line in &shared {
        file.add(&[format!("part {PART}")], format!("{}{}", line.left, line.rest));
        let inside = Line { left: format!("{module}{}", line.left), ..line.clone() };
        blocks[main].lines.retain(|own| own != line);
        blocks[other].lines.retain(|own| *own != inside);
    }
    let using = |left: String| Line { condition: None, left, rest: format!("use {PART}") };
    blocks[main].lines.insert(0, using(String::new()));
    let front = module.strip_suffix('.').map_or(String::new(), |module| format!("{module} -> \"\": "));
    blocks[other].lines.insert(0, using(front));
}
