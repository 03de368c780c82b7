//! What each node of the syntax tree contains.

// `into_iter` is the one spelling that suits both twins of `both_ways!`.
#![allow(clippy::into_iter_on_ref)]

use std::sync::Arc;

use super::ast::{Argument, Entry, Expr, ExprKind, Kind, Op, Part, Pattern, Statement, Variant};
use crate::error::Span;

/// Defines a function and its twin for mutable references, which must not drift apart.
macro_rules! both_ways {
    ($(#[$doc:meta])* fn $shared:ident, $mutable:ident($node:ident = $($field:ident)?) -> $item:ty $body:block) => {
        $(#[$doc])*
        pub fn $shared(&self) -> Vec<&$item> {
            let $node = &(*self)$(.$field)?;
            $body
        }

        pub fn $mutable(&mut self) -> Vec<&mut $item> {
            let $node = &mut (*self)$(.$field)?;
            $body
        }
    };
}

impl Statement {
    both_ways! {
        /// The lists of statements nested in this one.
        fn bodies, bodies_mut(kind = kind) -> Vec<Statement> {
            match kind {
                Kind::Part { body, .. } | Kind::OnStage { body, .. } | Kind::Prefix { body, .. } => vec![body],
                Kind::Inlined(body) | Kind::Record { body, .. } => vec![body],
                Kind::If { then, otherwise, .. } => vec![then, otherwise],
                Kind::Choose { variants, .. } => {
                    variants.into_iter().map(|Variant { body, .. }| body).collect()
                }
                _ => vec![],
            }
        }
    }

    both_ways! {
        fn patterns, patterns_mut(kind = kind) -> Pattern {
            match kind {
                Kind::Prefix { left, right, .. } | Kind::Rule { left, right, .. } => {
                    [left].into_iter().chain(right).collect()
                }
                Kind::Alias { pattern, .. } | Kind::Tensor { pattern, .. } | Kind::Empty(pattern) => vec![pattern],
                Kind::Tie { pattern, owner } => vec![pattern, owner],
                _ => vec![],
            }
        }
    }

    both_ways! {
        /// Its own expressions, apart from those in its patterns and operations.
        fn values, values_mut(kind = kind) -> Expr {
            match kind {
                Kind::Let { value, .. } | Kind::Option { default: value, .. } => vec![value],
                Kind::If { condition, .. } | Kind::Recognise(condition) | Kind::Evidence(condition) => vec![condition],
                Kind::Require { condition, message } => vec![condition, message],
                Kind::Warn(value) | Kind::OnStage { stages: value, .. } | Kind::Axis { default: value, .. } => vec![value],
                Kind::Assign { target, value } | Kind::Entry(Entry::OneWay { target, value }) => vec![target, value],
                Kind::Correct { target, value, message } => vec![target, value, message],
                Kind::Record { condition, .. } => condition.into_iter().collect(),
                Kind::Entry(Entry::Fallback { value, .. } | Entry::Ignore { within: value, .. }) => vec![value],
                Kind::Entry(Entry::Fixed(fields)) => {
                    fields.into_iter().flat_map(|(field, value)| [field].into_iter().chain(value)).collect()
                }
                Kind::Link { config, args } | Kind::Entry(Entry::TwoWay { config, args }) => vec![config, args],
                Kind::Tensor { shape, rotary, .. } => shape.into_iter().chain(rotary).collect(),
                Kind::Use { arguments, .. } | Kind::Stages(arguments) => {
                    arguments.into_iter().map(|Argument { value, .. }| value).collect()
                }
                Kind::Choose { variants, .. } => {
                    variants.into_iter().flat_map(|Variant { preferred_if, .. }| preferred_if).collect()
                }
                _ => vec![],
            }
        }
    }

    pub fn ops(&self) -> &[Op] {
        match &self.kind {
            Kind::Op { ops, .. } | Kind::Prefix { ops, .. } | Kind::Rule { ops, .. } => ops,
            _ => &[],
        }
    }

    /// Every expression on its own line.
    pub fn expressions(&self) -> Vec<&Expr> {
        let mut all = self.values();
        all.extend(self.patterns().into_iter().flat_map(|pattern| &pattern.parts).flat_map(Part::values));
        all.extend(self.ops().iter().flat_map(Op::values));
        all
    }
}

/// The statements of `body` and all that are nested in them, in the order of their lines.
pub fn descendants(body: &[Statement]) -> Vec<&Statement> {
    let (mut all, mut pending) = (Vec::new(), body.iter().rev().collect::<Vec<_>>());
    while let Some(statement) = pending.pop() {
        all.push(statement);
        pending.extend(statement.bodies().into_iter().flatten().rev());
    }
    all
}

impl Part {
    both_ways! {
        fn values, values_mut(part = ) -> Expr {
            match part {
                Part::Range { start, end, .. } => vec![start, end],
                Part::Placed { offset, .. } => offset.into_iter().collect(),
                Part::Braces(value) => vec![value],
                _ => vec![],
            }
        }
    }

    /// The name that it captures under. A name alone in braces does so only if nothing defines it.
    pub fn capture(&self) -> Option<&str> {
        match self {
            Self::Range { capture, .. } | Self::Words { capture, .. } => Some(capture),
            Self::AnyWord(capture) | Self::Placed { capture, .. } => Some(capture),
            Self::Braces(expr) => match &*expr.kind {
                ExprKind::Binary(name, ..) | ExprKind::Index(_, name) => name.as_variable(),
                _ => expr.as_variable(),
            },
            _ => None,
        }
    }
}

impl Op {
    both_ways! {
        fn values, values_mut(op = ) -> Expr {
            let Op { arguments, condition, .. } = op;
            arguments.into_iter().map(|Argument { value, .. }| value).chain(condition).collect()
        }
    }
}

impl ExprKind {
    both_ways! {
        fn operands, operands_mut(kind = ) -> Expr {
            match kind {
                Self::Literal(_) | Self::Variable(_) => vec![],
                Self::Text(items) | Self::List(items) | Self::Call(_, items) => items.into_iter().collect(),
                Self::Comprehension { item, start, end, .. } => vec![item, start, end],
                Self::Table(fields) => fields.into_iter().map(|(_, value)| value).collect(),
                Self::Field(of, _) | Self::Not(of) | Self::Negate(of) => vec![of],
                Self::Index(a, b) | Self::Binary(a, _, b) => vec![a, b],
                Self::Conditional { then, condition, otherwise } => vec![then, condition, otherwise],
            }
        }
    }
}

impl Expr {
    pub fn new(kind: ExprKind, span: &Span) -> Self {
        Self { kind: Arc::new(kind), span: span.clone() }
    }

    pub fn operands(&self) -> Vec<&Expr> {
        self.kind.operands()
    }

    pub fn as_variable(&self) -> Option<&str> {
        if let ExprKind::Variable(name) = &*self.kind { Some(name) } else { None }
    }

    /// The keys that lead to it from the name `root`: `a` and `b` for `config.a.b`.
    pub fn path_from(&self, root: &str) -> Option<Vec<&str>> {
        match &*self.kind {
            ExprKind::Variable(name) => (name == root).then(Vec::new),
            ExprKind::Field(of, field) => {
                let mut path = of.path_from(root)?;
                path.push(field);
                Some(path)
            }
            _ => None,
        }
    }

    /// The longest paths from `root` that it has, each with its expression.
    pub fn fields_of(&self, root: &str) -> Vec<(Vec<&str>, &Expr)> {
        match self.path_from(root) {
            Some(path) if path.is_empty() => vec![],
            Some(path) => vec![(path, self)],
            None => self.operands().into_iter().flat_map(|operand| operand.fields_of(root)).collect(),
        }
    }

    /// Whether `test` holds for this expression or any inside it.
    pub fn any<'e>(&'e self, test: &mut impl FnMut(&'e Expr) -> bool) -> bool {
        test(self) || self.operands().into_iter().any(|operand| operand.any(test))
    }
}
