//! Builds the lines of a record.

use super::ast::{Entry, Expr, ExprKind};
use super::expression::expr;
use super::lines::Line;
use super::{Children, Node, Rule};
use crate::error::Result;

pub(super) fn entry(node: &Node, line: &Line) -> Result<Entry> {
    let mut parts = node.children();
    Ok(match node.rule() {
        Rule::two_way => {
            let [config, args] = sides(parts, line)?;
            Entry::TwoWay { config, args }
        }
        Rule::one_way => Entry::OneWay { target: expr(parts.take_one()?)?, value: expr(parts.take_one()?)? },
        Rule::fallback => Entry::Fallback { field: parts.take_one()?.name(), value: expr(parts.take_one()?)? },
        Rule::fixed => {
            let record = expr(parts.take_one()?)?;
            Entry::Fixed(parts.map(|field| fixed(&record, &field)).collect::<Result<_>>()?)
        }
        _ => Entry::Ignore { within: expr(parts.take_one()?)?, globs: parts.map(|glob| glob.text().into()).collect() },
    })
}

fn fixed(record: &Expr, node: &Node) -> Result<(Expr, Option<Expr>)> {
    let (mut field, mut parts) = (record.clone(), node.children());
    while let Some(key) = parts.take_if(Rule::ident) {
        field = Expr::new(ExprKind::Field(field, key.text().into()), &node.span());
    }
    Ok((field, parts.next().map(expr).transpose()?))
}

/// The config's side of `<->`, and the one that reads `args`. They may be written in either order.
pub(super) fn sides(mut parts: Children, line: &Line) -> Result<[Expr; 2]> {
    let (first, second) = (expr(parts.take_one()?)?, expr(parts.take_one()?)?);
    let reads_args = |side: &Expr| !side.fields_of("args").is_empty();
    match (reads_args(&first), reads_args(&second)) {
        (false, true) => Ok([first, second]),
        (true, false) => Ok([second, first]),
        _ => Err(err!(Map: Syntax, "`<->` joins a field of `config` and one of `args`").at(&line.span, "")),
    }
}
