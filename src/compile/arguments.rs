//! The arguments of one call, matched to parameters and read as the types that those need.

use std::collections::HashMap;

use serde_json::Value;

use super::scope::{Locals, Scope};
use super::value;
use crate::dtype::DType;
use crate::error::{Result, Span};
use crate::syntax::ast::{Argument, Expr, Op};
use crate::{limits, text};

pub struct Arguments<'s, 'a> {
    given: Vec<(&'s str, &'a Expr)>,
    /// Named arguments beyond the parameters, where those end in `*`.
    others: Vec<(&'s str, &'a Expr)>,
    span: &'a Span,
    scope: &'s Scope<'a>,
    locals: &'s Locals,
}

impl<'s, 'a> Arguments<'s, 'a> {
    pub fn bind(op: &'a Op, parameters: &[&'s str], scope: &'s Scope<'a>, locals: &'s Locals) -> Result<Self> {
        Self::bind_list(&op.name.text, &op.arguments, &op.span, parameters, scope, locals)
    }

    pub fn bind_list(
        callee: &str,
        arguments: &'a [Argument],
        span: &'a Span,
        parameters: &[&'s str],
        scope: &'s Scope<'a>,
        locals: &'s Locals,
    ) -> Result<Self> {
        let mut bound = Self { given: vec![], others: vec![], span, scope, locals };
        let named = || parameters.iter().copied().filter(|name| *name != "*");
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            let span = name.as_ref().map_or(&value.span, |name| &name.span);
            let Some(name) = name.as_ref().map(|name| name.text.as_str()).or(named().nth(position)) else {
                return Err(
                    err!(Map, "`{callee}` takes {}", text::count(named().count(), "argument")).at(span, "one too many")
                );
            };
            if bound.given.iter().chain(&bound.others).any(|(earlier, _)| *earlier == name) {
                return Err(err!(Map, "`{name}` is given twice").at(span, ""));
            } else if parameters.contains(&name) {
                bound.given.push((name, value));
            } else if parameters.contains(&"*") {
                bound.others.push((name, value));
            } else {
                return Err(err!(Map, "`{callee}` has no parameter `{name}`")
                    .at(span, "")
                    .help(text::suggest(name, named())));
            }
        }
        Ok(bound)
    }

    fn expr(&self, name: &str) -> Option<&'a Expr> {
        self.given.iter().find(|(given, _)| *given == name).map(|(_, expr)| *expr)
    }

    pub fn required<T>(&self, name: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, name)?
            .ok_or_else(|| err!(Map, "`{name}` is missing").at(self.span, "").help(format!("add {name}=...")))
    }

    pub fn value(&self, name: &str) -> Result<Option<Value>> {
        self.expr(name).map(|expr| self.scope.evaluate(expr, self.locals)).transpose()
    }

    fn typed<T>(&self, expr: Option<&Expr>, expected: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(expr) = expr else { return Ok(None) };
        let found = self.scope.evaluate(expr, self.locals)?;
        if found.is_null() {
            // This names the field of the config that is missing.
            self.scope.integer(expr, self.locals)?;
        }
        read(&found).map(Some).ok_or_else(|| err!(Map, "expected {expected}, found {found}").at(&expr.span, ""))
    }

    pub fn integer(&self, name: &str) -> Result<Option<i64>> {
        self.typed(self.expr(name), "a whole number", value::as_integer)
    }

    pub fn integers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.typed(self.expr(name), "a list of whole numbers", |list| {
            list.as_array()?.iter().map(value::as_integer).collect()
        })
    }

    pub fn count(&self, name: &str) -> Result<Option<u64>> {
        self.typed(self.expr(name), "a positive whole number", positive)
    }

    pub fn counts(&self, name: &str) -> Result<Option<Vec<u64>>> {
        let read = |list: &Value| list.as_array().filter(|list| !list.is_empty())?.iter().map(positive).collect();
        self.typed(self.expr(name), "a list of positive whole numbers", read)
    }

    /// As [`Self::count`], but it may be 0.
    pub fn length(&self, name: &str) -> Result<Option<u64>> {
        self.typed(self.expr(name), "a whole number from 0", natural)
    }

    pub fn lengths(&self, name: &str) -> Result<Option<Vec<u64>>> {
        self.typed(self.expr(name), "a list of whole numbers from 0", |list| {
            list.as_array()?.iter().map(natural).collect()
        })
    }

    pub fn other_counts(&self) -> Result<HashMap<String, u64>> {
        let read = |expr| self.typed(Some(expr), "a positive whole number", positive);
        self.others.iter().map(|(name, expr)| Ok((name.to_string(), read(expr)?.unwrap_or(1)))).collect()
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>> {
        self.typed(self.expr(name), "a number", Value::as_f64)
    }

    /// A bare name, taken as it is written.
    pub fn word(&self, name: &str) -> Result<Option<&'a str>> {
        let word = |expr: &'a Expr| {
            let help = "give the capture's name, as in stack(i), or the axis as dim=0";
            expr.as_variable().ok_or_else(|| err!(Map, "expected a name").at(&expr.span, "").help(help))
        };
        self.expr(name).map(word).transpose()
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        let Some(expr) = self.expr(name) else { return Ok(None) };
        let is_known = |word: &&str| self.scope.is_defined(word) || self.locals.iter().any(|(local, _)| local == word);
        let spelling = match expr.as_variable().filter(|word| !is_known(word)) {
            Some(word) => word.to_owned(),
            None => value::show(&self.scope.evaluate(expr, self.locals)?),
        };
        match spelling.parse::<DType>().map_err(|error| error.at(&expr.span, ""))? {
            dtype if dtype.is_castable() => Ok(Some(dtype)),
            dtype => Err(err!(Map, "mapc does not cast to or from {dtype}")
                .at(&expr.span, "")
                .help("the choices are float64, float32, float16 and bfloat16")),
        }
    }
}

fn positive(value: &Value) -> Option<u64> {
    natural(value).filter(|n| *n > 0)
}

fn natural(value: &Value) -> Option<u64> {
    u64::try_from(value::as_integer(value)?).ok().filter(|n| *n <= limits::ELEMENTS)
}
