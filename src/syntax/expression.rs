//! Builds expressions, operations and patterns from the parser's nodes.

use serde_json::Value;

use super::ast::{Argument, Expr, ExprKind, Name, Op, Part, Pattern, Placement};
use super::{Children, Node, Rule};
use crate::error::{Result, Span};

pub(super) fn expr(node: Node) -> Result<Expr> {
    let span = node.span();
    let made = |kind| Expr::new(kind, &span);
    let mut parts = node.children();
    Ok(match node.rule() {
        Rule::expr => match (expr(parts.take_one()?)?, parts.next()) {
            (then, Some(condition)) => {
                made(ExprKind::Conditional { then, condition: expr(condition)?, otherwise: expr(parts.take_one()?)? })
            }
            (alone, None) => alone,
        },
        Rule::disjunction | Rule::conjunction | Rule::comparison | Rule::sum | Rule::product => {
            let mut left = expr(parts.take_one()?)?;
            while let Some(operator) = parts.next() {
                let right = expr(parts.take_one()?)?;
                let span = Span { end: right.span.end, ..span.clone() };
                left = Expr::new(ExprKind::Binary(left, operator.text().into(), right), &span);
            }
            left
        }
        Rule::negation => {
            let nots = std::iter::from_fn(|| parts.take_if(Rule::not)).count();
            (0..nots).fold(expr(parts.take_one()?)?, |inner, _| made(ExprKind::Not(inner)))
        }
        Rule::signed => {
            let negative = parts.take_if(Rule::minus).is_some();
            let mut value = expr(parts.take_one()?)?;
            if let Some(exponent) = parts.next() {
                value = made(ExprKind::Binary(value, "**".into(), expr(exponent)?));
            }
            if negative { made(ExprKind::Negate(value)) } else { value }
        }
        Rule::postfix | Rule::field => {
            let first = expr(parts.take_one()?)?;
            parts.try_fold(first, |of, next| -> Result<Expr> {
                let is_field = next.rule() == Rule::ident;
                Ok(made(if is_field {
                    ExprKind::Field(of, next.text().into())
                } else {
                    ExprKind::Index(of, expr(next)?)
                }))
            })?
        }
        Rule::integer | Rule::float => made(ExprKind::Literal(number(&node)?)),
        Rule::text => made(ExprKind::Literal(node.text().into())),
        Rule::inserted => expr(parts.take_one()?)?,
        Rule::message => made(ExprKind::Text(parts.map(expr).collect::<Result<_>>()?)),
        Rule::list => match parts.nodes.pop_back_if(|last| last.rule() == Rule::comprehension) {
            Some(clause) => {
                let (item, mut clause) = (expr(parts.take_one()?)?, clause.children());
                let variable = clause.take_one()?.text().into();
                let (start, end) = (expr(clause.take_one()?)?, expr(clause.take_one()?)?);
                made(ExprKind::Comprehension { item, variable, start, end })
            }
            None => made(ExprKind::List(parts.map(expr).collect::<Result<_>>()?)),
        },
        Rule::table => {
            let mut fields = Vec::new();
            while let Some(key) = parts.next() {
                fields.push((key.text().into(), expr(parts.take_one()?)?));
            }
            made(ExprKind::Table(fields))
        }
        Rule::call => made(ExprKind::Call(parts.take_one()?.text().into(), parts.map(expr).collect::<Result<_>>()?)),
        _ => made(match node.text() {
            "true" => ExprKind::Literal(true.into()),
            "false" => ExprKind::Literal(false.into()),
            "none" => ExprKind::Literal(Value::Null),
            name => ExprKind::Variable(name.into()),
        }),
    })
}

fn number(node: &Node) -> Result<Value> {
    let value = match node.rule() {
        Rule::integer => node.text().parse::<i64>().ok().map(Value::from),
        _ => node.text().parse::<f64>().ok().filter(|value| value.is_finite()).map(Value::from),
    };
    value.ok_or_else(|| err!(Map: Syntax, "this number is too large").at(&node.span(), ""))
}

pub(super) fn arguments(node: Node) -> Result<Vec<Argument>> {
    let argument = |node: Node| {
        let mut parts = node.children();
        Ok(Argument { name: parts.take_if(Rule::ident).map(|name| name.name()), value: expr(parts.take_one()?)? })
    };
    node.children().map(argument).collect()
}

pub(super) fn ops(node: Node) -> Result<Vec<Op>> {
    let op = |node: Node| {
        let mut parts = node.children();
        Ok(Op {
            name: parts.take_one()?.name(),
            arguments: parts.take_if(Rule::arguments).map_or(Ok(vec![]), arguments)?,
            over: parts.take_if(Rule::over).and_then(|over| over.children().next()).map(|axis| axis.name()),
            only: parts.take_if(Rule::only).iter().flat_map(Node::children).map(|member| member.name()).collect(),
            condition: parts.next().and_then(|condition| condition.children().next()).map(expr).transpose()?,
            span: node.span(),
        })
    };
    node.children().map(op).collect()
}

pub(super) fn pattern(node: Node) -> Result<Pattern> {
    Ok(Pattern { parts: node.children().map(part).collect::<Result<_>>()?, span: node.span() })
}

pub(super) fn alias_name(node: &Node) -> Name {
    Name { text: node.text()[1..].into(), span: node.span() }
}

fn part(node: Node) -> Result<Part> {
    let mut parts = node.children();
    let mut capture = || parts.take_one().map(|name| name.text().to_owned());
    Ok(match node.rule() {
        Rule::literal => Part::Literal(node.text().into()),
        Rule::alias => Part::Alias(alias_name(&node)),
        Rule::rest => Part::Rest,
        Rule::braces => part(parts.take_one()?)?,
        Rule::tuple => Part::Tuple(parts.map(|member| member.text().into()).collect()),
        Rule::range => {
            let (capture, start, end) = (capture()?, expr(parts.take_one()?)?, expr(parts.take_one()?)?);
            let placement = parts.next().map(|word| placement(&word, &mut parts)).transpose()?;
            Part::Range { capture, start, end, placement }
        }
        Rule::words => Part::Words { capture: capture()?, words: parts.map(|word| word.text().into()).collect() },
        Rule::any_word => Part::AnyWord(capture()?),
        Rule::placed => Part::Placed {
            capture: capture()?,
            offset: parts.take_if(Rule::sum).map(expr).transpose()?,
            placement: placement(&parts.take_one()?, &mut parts)?,
        },
        _ => Part::Braces(expr(node)?),
    })
}

fn placement(word: &Node, rest: &mut Children) -> Result<Placement> {
    Ok(Placement { local: word.text() == "within", axis: rest.take_one()?.name() })
}
