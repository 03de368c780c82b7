//! What the name under the cursor is, and what its line does to the sample's tensors.

use gen_lsp_types as lsp;
use serde_json::Value;

use super::document::Document;
use super::sample::Sample;
use super::symbols::{self, Symbol};
use super::{places, reference};
use crate::compile::{Namespace, value};
use crate::error::printable;
use crate::syntax::ast::{Kind, Statement};
use crate::text;

/// A rule in a block may be used with many sizes.
const MOST_USES: usize = 3;
const LONGEST_VALUE: usize = 400;

pub fn at(document: &Document, at: usize) -> Option<lsp::Hover> {
    let sample = document.sample.as_ref().and_then(|sample| sample.as_ref().ok());
    let mut paragraphs = about_name(document, sample, at);
    let line = symbols::surroundings(document, at).statements.pop().filter(|line| at <= line.span.end);
    if let Some(line) = line {
        paragraphs.extend(about_line(document, sample, line));
    }
    if paragraphs.is_empty() {
        return None;
    }
    let range = places::range(&document.text, document.word_at(at, ""));
    Some(lsp::Hover {
        contents: lsp::Contents::MarkupContent(markdown(paragraphs.join("\n\n---\n\n"))),
        range: Some(range),
    })
}

pub fn markdown(value: String) -> lsp::MarkupContent {
    lsp::MarkupContent { kind: lsp::MarkupKind::Markdown, value }
}

/// Whatever comes from a map or a config goes in such a block, where it cannot become a link or a picture.
pub fn fenced(language: &str, text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", text.lines().map(printable).collect::<Vec<_>>().join("\n"))
}

fn about_name(document: &Document, sample: Option<&Sample>, at: usize) -> Vec<String> {
    let word = document.word_at(at, "");
    let path = &document.text[document.word_at(at, ".").start..word.end];
    if let (Some(field), Some(sample)) =
        (path.rsplit("..").next().and_then(|last| last.strip_prefix("config.")), sample)
    {
        let value = field.split('.').fold(&sample.config, |outer, key| &outer[key]);
        return vec![value_in(sample, &format!("config.{field}"), value)];
    }
    let Some((word, namespace)) = symbols::mention(document, at) else { return vec![] };
    let name = &document.text[word];
    let visible = symbols::visible(document, at);
    let Some(symbol) = visible.iter().find(|symbol| symbol.namespace == namespace && symbol.name == name) else {
        return reference::describe(namespace, name).into_iter().collect();
    };
    let mut paragraphs: Vec<String> = definition(symbol).into_iter().collect();
    if let (Some(sample), Namespace::Value, Some(_)) = (sample, namespace, symbol.definition) {
        for program in document.programs().iter().take(1) {
            let value = sample.with_facts(program, |facts| program.value_of(name, facts));
            paragraphs.extend(value.ok().flatten().map(|value| value_in(sample, name, &value)));
        }
    }
    paragraphs
}

fn value_in(sample: &Sample, name: &str, value: &Value) -> String {
    let mut shown = value::show(value);
    if shown.len() > LONGEST_VALUE {
        shown = format!("{}...", &shown[..shown.floor_char_boundary(LONGEST_VALUE)]);
    }
    fenced("text", &format!("With {}:\n{name} is {shown}", sample.title))
}

/// Its line, under the comment that stands above that.
pub fn definition(symbol: &Symbol) -> Option<String> {
    let span = &symbol.definition?.span;
    let above = &span.file.text[..places::line_start(&span.file.text, span.start)];
    let mut lines: Vec<&str> = above.lines().rev().map(str::trim).take_while(|line| line.starts_with('#')).collect();
    lines.reverse();
    lines.push(span.text());
    Some(fenced("mapc", &lines.join("\n")))
}

fn about_line(document: &Document, sample: Option<&Sample>, line: &Statement) -> Vec<String> {
    match (&line.kind, sample) {
        (Kind::Rule { .. }, None) if document.sample.is_none() => {
            vec!["For the shapes after each step, add a line such as `# sample: config.json tp=2`.".into()]
        }
        (Kind::Rule { .. }, Some(sample)) => {
            let mut paragraphs = Vec::new();
            for trial in document.trials() {
                for rule in trial.rules.iter().filter(|rule| rule.location == line.span.location()) {
                    let title =
                        format!("{} with {}, for {}:", trial.map, sample.title, text::count(rule.tensors, "tensor"));
                    paragraphs.push(fenced("text", &format!("{title}\n{}", rule.table_of_steps())));
                }
            }
            paragraphs.truncate(MOST_USES);
            paragraphs
        }
        (Kind::Tensor { shape, .. }, Some(sample)) => {
            let programs = document.programs();
            let sizes = programs
                .iter()
                .find_map(|program| sample.with_facts(program, |facts| program.evaluate(shape, facts)).ok());
            sizes.map(|sizes| value_in(sample, "its shape", &sizes.into())).into_iter().collect()
        }
        _ => vec![],
    }
}
