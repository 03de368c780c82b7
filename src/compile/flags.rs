//! Truth in expressions. A map's own zero is true, but a config or `args` may spell false as 0, as Python does.

use serde_json::Value;

use super::scope::{Locals, Namespace, Scope};
use super::value;
use crate::error::Result;
use crate::limits;
use crate::syntax::ast::{Expr, ExprKind, Kind};
use crate::text::flag;

impl Scope<'_> {
    /// Whether `found`, the value of `expr`, counts as true.
    pub(super) fn is_true(&self, found: &Value, expr: &Expr, locals: &Locals) -> Result<bool> {
        if found.as_f64() == Some(0.0) {
            // `0 or 3` keeps the zero as a number, and holds as a condition.
            if let Some((fallback, locals)) = self.fallback(expr, locals, 0)
                && self.holds(fallback, locals)?
            {
                return Ok(true);
            }
        }
        Ok(self.as_flag(found, expr, locals)?.unwrap_or(value::is_true(found)))
    }

    /// `a or b`, where `found` is the value of `a`.
    pub(super) fn either(&self, found: Value, [a, b]: [&Expr; 2], locals: &Locals) -> Result<Value> {
        if !value::is_true(&found) {
            return self.evaluate(b, locals);
        }
        // Only a boolean in reserve shows that a field is a flag, and no number or name.
        if spelled_flag(&found).is_some()
            && let Ok(reserve @ Value::Bool(_)) = self.evaluate(b, locals)
            && let Some(is_set) = self.as_flag(&found, a, locals)?
        {
            return Ok(if is_set { true.into() } else { reserve });
        }
        Ok(found)
    }

    /// The boolean that a field's 0 or 1 stands for. Text such as "no" is true to Python, so it is refused.
    pub(super) fn as_flag(&self, found: &Value, expr: &Expr, locals: &Locals) -> Result<Option<bool>> {
        let Some(is_set) = spelled_flag(found) else { return Ok(None) };
        let Some(field) = self.field_behind(found, expr, locals, 0) else { return Ok(None) };
        if found.is_string() && !is_set {
            return Err(err!(Map, "{} is the text {found}, where true or false belongs", field.span.text())
                .at(&field.span, "")
                .help("write false, without quotes"));
        }
        Ok(Some(is_set))
    }

    /// The field of the config or of `args` that `expr` passes on as it is.
    fn field_behind<'e>(&'e self, found: &Value, expr: &'e Expr, locals: &Locals, depth: usize) -> Option<&'e Expr> {
        let behind = |inner: &'e Expr, locals: &Locals| self.field_behind(found, inner, locals, depth + 1);
        match &*expr.kind {
            _ if depth > limits::NESTING => None,
            ExprKind::Field(of, _) | ExprKind::Index(of, _) if is_in_record(of) => Some(expr),
            ExprKind::Variable(name) => behind(self.defined_as(name, locals)?, &[]),
            ExprKind::Binary(a, operator, b) if operator == "or" || operator == "and" => {
                let is_first = operator == "or" && self.evaluate(a, locals).is_ok_and(|first| first == *found);
                behind(if is_first { a } else { b }, locals)
            }
            ExprKind::Conditional { then, condition, otherwise } => {
                behind(if self.holds(condition, locals).ok()? { then } else { otherwise }, locals)
            }
            _ => None,
        }
    }

    /// The `b` of an expression that is, or is defined as, `a or b`.
    fn fallback<'e>(&'e self, expr: &'e Expr, locals: &'e Locals, depth: usize) -> Option<(&'e Expr, &'e Locals)> {
        match &*expr.kind {
            ExprKind::Binary(_, operator, b) if operator == "or" => Some((b, locals)),
            ExprKind::Variable(name) if depth < limits::NESTING => {
                self.fallback(self.defined_as(name, locals)?, &[], depth + 1)
            }
            _ => None,
        }
    }

    fn defined_as(&self, name: &str, locals: &Locals) -> Option<&Expr> {
        if locals.iter().any(|(local, _)| local == name) || self.chosen.contains_key(name) {
            return None;
        }
        match self.definition(Namespace::Value, name)? {
            Kind::Let { value, .. } => Some(value),
            Kind::Option { default, .. } if !self.facts.settings.contains_key(name) => Some(default),
            _ => None,
        }
    }
}

fn spelled_flag(found: &Value) -> Option<bool> {
    match found {
        Value::String(word) if word == "0" => Some(false),
        Value::String(word) => flag(word),
        _ => value::as_integer(found).filter(|number| (0..=1).contains(number)).map(|number| number == 1),
    }
}

fn is_in_record(expr: &Expr) -> bool {
    match &*expr.kind {
        ExprKind::Field(of, _) | ExprKind::Index(of, _) => is_in_record(of),
        _ => matches!(expr.as_variable(), Some("config" | "args")),
    }
}
