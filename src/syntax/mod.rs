//! Text to syntax tree, and back. Nothing here knows what a name or an operation means.

pub mod ast;
mod expression;
mod format;
mod lines;
mod record;
mod statement;
mod walk;

use std::sync::Arc;

use pest::Parser;
use pest::error::{ErrorVariant, InputLocation};
use pest::iterators::Pair;

pub use format::format;
pub use lines::code;
pub use walk::descendants;

use crate::error::{Error, Result, SourceFile, Span};

#[derive(pest_derive::Parser)]
#[grammar = "../grammar/map.pest"]
struct Grammar;

/// The newest version of the language. A file without a `mapc N` line is of version 1.
pub const LANGUAGE_VERSION: u64 = 1;

/// Parses a file, reporting every faulty line.
pub fn parse(file: &Arc<SourceFile>) -> Result<ast::File> {
    statement::file(&lines::tree(file)?)
}

/// A parsed rule of the grammar, with its place in the file.
struct Node<'a> {
    pair: Pair<'a, Rule>,
    line: &'a Span,
}

impl<'a> Node<'a> {
    fn parse(rule: Rule, line: &'a Span) -> Result<Self> {
        let mut pairs = Grammar::parse(rule, line.text()).map_err(|error| syntax_error(&error, rule, line))?;
        let pair = pairs.next().ok_or_else(|| err!(Map: Syntax, "this line is empty").at(line, ""))?;
        Ok(Self { pair, line })
    }

    fn rule(&self) -> Rule {
        self.pair.as_rule()
    }

    fn text(&self) -> &'a str {
        self.pair.as_str()
    }

    fn span(&self) -> Span {
        let start = self.line.start + self.pair.as_span().start();
        Span { file: self.line.file.clone(), start, end: start + self.text().trim_end().len() }
    }

    fn name(&self) -> ast::Name {
        ast::Name { text: self.text().to_owned(), span: self.span() }
    }

    fn children(&self) -> Children<'a> {
        let pairs = self.pair.clone().into_inner().filter(|pair| pair.as_rule() != Rule::keyword);
        Children { nodes: pairs.map(|pair| Node { pair, line: self.line }).collect(), span: self.span() }
    }
}

struct Children<'a> {
    nodes: std::collections::VecDeque<Node<'a>>,
    span: Span,
}

impl<'a> Children<'a> {
    /// The next child, which the grammar guarantees.
    fn take_one(&mut self) -> Result<Node<'a>> {
        self.next().ok_or_else(|| err!(Map: Syntax, "this is incomplete").at(&self.span, ""))
    }

    fn take_if(&mut self, rule: Rule) -> Option<Node<'a>> {
        self.nodes.pop_front_if(|node| node.rule() == rule)
    }
}

impl<'a> Iterator for Children<'a> {
    type Item = Node<'a>;

    fn next(&mut self) -> Option<Node<'a>> {
        self.nodes.pop_front()
    }
}

fn syntax_error(error: &pest::error::Error<Rule>, context: Rule, line: &Span) -> Error {
    let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
    let found = line.text()[at..].split_whitespace().next();
    let span = Span { start: line.start + at, end: line.start + at + found.map_or(0, str::len), ..line.clone() };
    let span = if line.file.text.is_char_boundary(span.end) { span } else { line.clone() };
    let expected: indexmap::IndexSet<&str> = match &error.variant {
        ErrorVariant::ParsingError { positives, .. } => positives.iter().filter_map(|rule| describe(*rule)).collect(),
        ErrorVariant::CustomError { .. } => Default::default(),
    };
    let (what, example) = match context {
        Rule::file_line => ("a definition", "a map begins `source -> target:`, and a layout `layout hf.family:`"),
        Rule::layout_line => ("a line of a layout", "a tensor is declared as `name: [rows, columns]`"),
        Rule::record_line => (
            "a line of a record",
            "one is `config.x <-> args.y`, `args.y <- value`, `fixed args: y = 1` or `ignore args: y`",
        ),
        Rule::variant_line => ("a variant", "a variant is `name:` or `name if condition:`"),
        _ => ("a rule", "a rule is `source -> target: operations`, such as `a.weight: concat(dim=0) over tp`"),
    };
    let label = match (expected.is_empty() || at == 0, found) {
        (false, _) => format!("expected {}", expected.into_iter().collect::<Vec<_>>().join(" or ")),
        (true, Some(_)) if at == 0 && !line.text().contains(':') => "a `:` is missing from this line".into(),
        (true, _) => "not understood".into(),
    };
    err!(Map: Syntax, "cannot read this line as {what}").at(&span, label).help(example)
}

fn describe(rule: Rule) -> Option<&'static str> {
    Some(match rule {
        Rule::EOI => "the end of the line",
        Rule::ident | Rule::side | Rule::word | Rule::member => "a name",
        Rule::pattern | Rule::literal => "a tensor's name, `->` or `:`",
        Rule::op | Rule::ops => "an operation",
        Rule::expr | Rule::negation | Rule::signed | Rule::postfix | Rule::argument => "a value",
        Rule::additive => "an operator, a comma or a closing bracket",
        Rule::shape => "a shape",
        Rule::message | Rule::string => "a quoted string",
        Rule::over => "`over`",
        _ => return None,
    })
}
