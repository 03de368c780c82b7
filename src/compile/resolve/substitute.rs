//! Replaces a block's parameters and definitions, in one line, by what they stand for.

use crate::compile::scope::wrong_count;
use crate::error::{Error, Result};
use crate::syntax::ast::{Argument, Expr, ExprKind, Kind, Name, Op, Part, Statement};
use crate::{limits, text};

/// Arguments are copied to wherever they are named, so each level of blocks could double them.
const LARGEST_ARGUMENT: usize = 1024;
const MOST_NODES: usize = 4 * limits::EVALUATION_STEPS;
const DEEPEST: usize = 8 * limits::NESTING;

/// What names stand for at one place. Inner frames hide outer ones.
#[derive(Default)]
pub struct Frame<'f> {
    outer: Option<&'f Frame<'f>>,
    /// These need no further substitution. Later ones hide earlier ones.
    values: Vec<Bound>,
    /// `let` and `op` lines, whose own names are looked up from this frame.
    definitions: &'f [Statement],
}

struct Bound {
    name: String,
    value: Expr,
    nodes: usize,
    /// Only the name changes, so messages still point at the place where it is used.
    keeps_span: bool,
}

enum Meaning<'f> {
    Bound(&'f Bound),
    Let { parameters: &'f [String], value: &'f Expr, frame: &'f Frame<'f> },
}

impl<'f> Frame<'f> {
    pub fn with_config(config: Option<Expr>) -> Self {
        let mut frame = Self::default();
        if let Some(config) = config {
            frame.rename("config", config);
        }
        frame
    }

    pub fn with_definitions(outer: &'f Self, definitions: &'f [Statement]) -> Self {
        Self { outer: Some(outer), values: vec![], definitions }
    }

    pub fn rename(&mut self, name: &str, value: Expr) {
        self.values.push(Bound { name: name.into(), nodes: count_nodes(&value), value, keeps_span: true });
    }

    pub fn bind(&mut self, name: &str, value: Expr) -> Result<()> {
        self.values.push(Bound { name: name.into(), nodes: checked_size(&value)?, value, keeps_span: false });
        Ok(())
    }

    fn chain(&self) -> impl Iterator<Item = &Frame<'f>> {
        std::iter::successors(Some(self), |frame| frame.outer)
    }

    fn is_empty(&self) -> bool {
        self.chain().all(|frame| frame.values.is_empty() && frame.definitions.is_empty())
    }

    fn meaning(&self, wanted: &str) -> Option<Meaning<'_>> {
        for frame in self.chain() {
            if let Some(bound) = frame.values.iter().rfind(|bound| bound.name == wanted) {
                return Some(Meaning::Bound(bound));
            }
            for definition in frame.definitions {
                if let Kind::Let { name, parameters, value } = &definition.kind
                    && name.text == wanted
                {
                    return Some(Meaning::Let { parameters, value, frame });
                }
            }
        }
        None
    }

    fn operation(&self, wanted: &str) -> Option<(&[String], &[Op], &Frame<'_>)> {
        for frame in self.chain() {
            for definition in frame.definitions {
                if let Kind::Op { name, parameters, ops } = &definition.kind
                    && name.text == wanted
                {
                    return Some((parameters, ops, frame));
                }
            }
        }
        None
    }

    /// For a place that takes a name and no expression: a capture or an axis.
    fn respell(&self, name: &mut String) {
        if let Some(Meaning::Bound(bound)) = self.meaning(name)
            && let Some(other) = bound.value.as_variable()
        {
            *name = other.into();
        }
    }

    /// A frame in which `names` mean themselves.
    fn hiding(&'f self, names: &[String], at: &crate::error::Span) -> Self {
        let mut inner = Self::with_definitions(self, &[]);
        for name in names {
            inner.rename(name, Expr::new(ExprKind::Variable(name.clone()), at));
        }
        inner
    }
}

fn count_nodes(expr: &Expr) -> usize {
    let mut nodes = 0;
    expr.any(&mut |_| {
        nodes += 1;
        nodes > LARGEST_ARGUMENT
    });
    nodes
}

fn checked_size(argument: &Expr) -> Result<usize> {
    let nodes = count_nodes(argument);
    if nodes > LARGEST_ARGUMENT {
        return Err(too_large().at(&argument.span, ""));
    }
    Ok(nodes)
}

fn too_large() -> Error {
    err!(Map, "this depends on itself, or is too large")
}

/// The argument for each of `parameters`, by position or by name.
pub fn match_arguments<'g>(callee: &Name, parameters: &[&str], given: &'g [Argument]) -> Result<Vec<Option<&'g Expr>>> {
    let mut matched = vec![None; parameters.len()];
    for (position, Argument { name, value }) in given.iter().enumerate() {
        let index = match name {
            Some(name) => parameters.iter().position(|parameter| *parameter == name.text).ok_or_else(|| {
                let error = err!(Map, "`{}` has no parameter `{}`", callee.text, name.text).at(&name.span, "");
                error.help(text::suggest(&name.text, parameters.iter().copied()))
            })?,
            None if position < parameters.len() => position,
            None => {
                let error = err!(Map, "`{}` takes {}", callee.text, text::count(parameters.len(), "argument"));
                return Err(error.at(&value.span, "one too many"));
            }
        };
        if matched[index].replace(value).is_some() {
            return Err(err!(Map, "`{}` is given twice", parameters[index]).at(&value.span, ""));
        }
    }
    Ok(matched)
}

pub fn missing_argument(callee: &Name, parameter: &str) -> Error {
    err!(Map, "`{}` needs `{parameter}`", callee.text).at(&callee.span, "").help(format!("add {parameter}=..."))
}

#[derive(Default)]
pub struct Substituter {
    nodes: usize,
}

impl Substituter {
    /// Everything on the statement's own line.
    pub fn line(&mut self, statement: &mut Statement, outer: &Frame) -> Result<()> {
        if outer.is_empty() {
            return Ok(());
        }
        let frame = &match &statement.kind {
            Kind::Let { parameters, .. } | Kind::Op { parameters, .. } => outer.hiding(parameters, &statement.span),
            _ => Frame::with_definitions(outer, &[]),
        };
        for value in statement.values_mut() {
            *value = self.expr(value, frame, 0)?;
        }
        for part in statement.patterns_mut().into_iter().flat_map(|pattern| &mut pattern.parts) {
            for value in part.values_mut() {
                *value = self.expr(value, frame, 0)?;
            }
            match part {
                Part::Range { capture, placement: Some(placement), .. } | Part::Placed { capture, placement, .. } => {
                    frame.respell(capture);
                    frame.respell(&mut placement.axis.text);
                }
                Part::Range { capture, .. } | Part::Words { capture, .. } | Part::AnyWord(capture) => {
                    frame.respell(capture);
                }
                _ => {}
            }
        }
        if let Kind::Op { ops, .. } | Kind::Prefix { ops, .. } | Kind::Rule { ops, .. } = &mut statement.kind {
            *ops = self.ops(ops, frame, 0)?;
        }
        Ok(())
    }

    pub fn argument(&mut self, expr: &Expr, frame: &Frame) -> Result<Expr> {
        let value = self.expr(expr, frame, 0)?;
        checked_size(&value)?;
        Ok(value)
    }

    fn spend(&mut self, nodes: usize, depth: usize) -> Result<()> {
        self.nodes += nodes;
        if self.nodes > MOST_NODES || depth > DEEPEST { Err(too_large()) } else { Ok(()) }
    }

    fn expr(&mut self, expr: &Expr, frame: &Frame, depth: usize) -> Result<Expr> {
        self.spend(1, depth)?;
        let mut kind = (*expr.kind).clone();
        if let ExprKind::Comprehension { item, variable, start, end } = &mut kind {
            // An argument may use the same name for something else.
            let fresh = format!("{variable}'{}", self.nodes);
            let mut inner = Frame::with_definitions(frame, &[]);
            inner.rename(variable, Expr::new(ExprKind::Variable(fresh.clone()), &expr.span));
            *item = self.expr(item, &inner, depth + 1)?;
            *start = self.expr(start, frame, depth + 1)?;
            *end = self.expr(end, frame, depth + 1)?;
            *variable = fresh;
            return Ok(Expr::new(kind, &expr.span));
        }
        for operand in kind.operands_mut() {
            *operand = self.expr(operand, frame, depth + 1)?;
        }
        let (name, arguments) = match &kind {
            ExprKind::Variable(name) => (name, &[][..]),
            ExprKind::Call(name, arguments) => (name, &arguments[..]),
            _ => return Ok(Expr::new(kind, &expr.span)),
        };
        match frame.meaning(name) {
            Some(Meaning::Bound(bound)) if matches!(kind, ExprKind::Variable(_)) => {
                self.spend(bound.nodes, depth)?;
                let span = if bound.keeps_span { &expr.span } else { &bound.value.span };
                Ok(Expr { kind: bound.value.kind.clone(), span: span.clone() })
            }
            Some(Meaning::Let { parameters, value, frame }) => {
                if parameters.len() != arguments.len() {
                    return Err(wrong_count(name, parameters.len(), arguments.len()).at(&expr.span, ""));
                }
                let mut inner = Frame::with_definitions(frame, &[]);
                for (parameter, argument) in parameters.iter().zip(arguments) {
                    inner.bind(parameter, argument.clone())?;
                }
                self.expr(value, &inner, depth + 1)
            }
            _ => Ok(Expr::new(kind, &expr.span)),
        }
    }

    fn ops(&mut self, ops: &[Op], frame: &Frame, depth: usize) -> Result<Vec<Op>> {
        let mut all = Vec::new();
        for op in ops {
            self.spend(16, 4 * depth)?;
            let mut op = op.clone();
            for value in op.values_mut() {
                *value = self.expr(value, frame, 0)?;
            }
            if let Some(axis) = &mut op.over {
                frame.respell(&mut axis.text);
            }
            match frame.operation(&op.name.text) {
                Some(definition) => all.extend(self.spell_out(&op, definition, depth)?),
                None => all.push(op),
            }
        }
        Ok(all)
    }

    /// The operations that a call of a block's own `op` stands for.
    fn spell_out(&mut self, call: &Op, definition: (&[String], &[Op], &Frame), depth: usize) -> Result<Vec<Op>> {
        let (parameters, ops, frame) = definition;
        if let Some(axis) = &call.over {
            return Err(err!(Map, "`{}` takes no `over`", call.name.text).at(&axis.span, ""));
        }
        let names: Vec<&str> = parameters.iter().map(String::as_str).collect();
        let mut inner = Frame::with_definitions(frame, &[]);
        for (name, argument) in names.iter().zip(match_arguments(&call.name, &names, &call.arguments)?) {
            inner.bind(name, argument.ok_or_else(|| missing_argument(&call.name, name))?.clone())?;
        }
        let mut ops = self.ops(ops, &inner, depth + 1)?;
        for op in &mut ops {
            if !op.only.is_empty() {
                let error = err!(Map, "`on` belongs in a rule, not in the definition of `{}`", call.name.text);
                return Err(error.at(&op.span, ""));
            }
            op.only = call.only.clone();
            op.condition = match (call.condition.clone(), op.condition.take()) {
                (Some(outer), Some(own)) => Some(Expr::new(ExprKind::Binary(outer, "and".into(), own), &call.span)),
                (outer, own) => outer.or(own),
            };
        }
        Ok(ops)
    }
}
