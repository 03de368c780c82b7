//! The lines of a map's records that are in force, and the fields that they are about.

use std::collections::HashSet;
use std::fmt;

use serde_json::Value;

use crate::compile::scope::{Namespace, Scope};
use crate::limits;
use crate::syntax::ast::{Entry, Expr, ExprKind, Kind, Statement};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Side {
    Config,
    Args,
}

impl Side {
    pub fn name(self) -> &'static str {
        if self == Self::Config { "config" } else { "args" }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Config { "the config" } else { "the checkpoint's args" })
    }
}

pub enum Line<'a> {
    TwoWay {
        config: &'a Expr,
        args: &'a Expr,
    },
    OneWay {
        field: &'a Expr,
        value: &'a Expr,
    },
    Fixed {
        field: &'a Expr,
        value: Option<&'a Expr>,
    },
    Ignore {
        within: &'a Expr,
        glob: &'a str,
    },
    /// A link or an assignment outside any record.
    Plain(&'a Kind),
}

impl Line<'_> {
    /// The field that it speaks of, as in `args.num_layers`.
    fn subject(&self, scope: &Scope) -> Option<String> {
        let spelled = |field: &Expr| {
            let spell = |root| Some([vec![root], field.path_from(root)?].concat().join("."));
            spell("args").or_else(|| spell("config"))
        };
        match *self {
            Self::TwoWay { args, .. } => Some(format!("args.{}", Target::of(args, Side::Args, scope)?.path.join("."))),
            Self::OneWay { field, .. } | Self::Fixed { field, .. } => spelled(field),
            Self::Ignore { within, glob } => Some(format!("{}.{glob}", spelled(within)?)),
            Self::Plain(_) => None,
        }
    }
}

/// In order. A `<->` or `fixed` gives way to any later line about its field, which is how a family differs from its parent.
pub fn lines<'a>(statements: &[&'a Statement], scope: &Scope) -> Vec<Line<'a>> {
    let mut lines = Vec::new();
    for statement in statements {
        match &statement.kind {
            Kind::Entry(Entry::TwoWay { config, args }) => lines.push(Line::TwoWay { config, args }),
            Kind::Entry(Entry::OneWay { target, value }) => lines.push(Line::OneWay { field: target, value }),
            Kind::Entry(Entry::Fixed(fields)) => {
                lines.extend(fields.iter().map(|(field, value)| Line::Fixed { field, value: value.as_ref() }));
            }
            Kind::Entry(Entry::Ignore { within, globs }) => {
                lines.extend(globs.iter().map(|glob| Line::Ignore { within, glob }));
            }
            Kind::Link { .. } | Kind::Assign { .. } => lines.push(Line::Plain(&statement.kind)),
            _ => {}
        }
    }
    let mut later = HashSet::new();
    lines.reverse();
    lines.retain(|line| {
        let is_last = line.subject(scope).is_none_or(|subject| later.insert(subject));
        is_last || !matches!(line, Line::TwoWay { .. } | Line::Fixed { .. })
    });
    lines.reverse();
    lines
}

/// The field to write, so that one side of a link has a given value.
pub struct Target {
    pub path: Vec<String>,
    pub is_negated: bool,
}

impl Target {
    /// Maps from before records replace a built-in `let`, and still count on its usual field being written.
    pub fn all<'e>(expr: &'e Expr, side: Side, scope: &Scope<'e>) -> Vec<Self> {
        let usual = expr.as_variable().and_then(|name| scope.displaced.get(name));
        usual.into_iter().chain([&expr]).filter_map(|expr| Self::of(expr, side, scope)).collect()
    }

    pub fn of<'e>(mut expr: &'e Expr, side: Side, scope: &Scope<'e>) -> Option<Self> {
        let mut is_negated = false;
        for _ in 0..4 * limits::NESTING {
            if let Some(path) = expr.path_from(side.name()).filter(|path| !path.is_empty()) {
                return Some(Self { path: path.into_iter().map(String::from).collect(), is_negated });
            }
            expr = match &*expr.kind {
                ExprKind::Binary(first, operator, _) if operator == "or" => first,
                ExprKind::Not(inner) => {
                    is_negated = !is_negated;
                    inner
                }
                ExprKind::Variable(name) => match scope.definition(Namespace::Value, name)? {
                    Kind::Let { value, .. } => value,
                    _ => return None,
                },
                _ => return None,
            };
        }
        None
    }
}

/// Whether a field says anything: it is not null, false or empty.
pub fn has_value(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}
