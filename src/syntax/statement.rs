//! Builds files and statements from a tree of lines.

use super::ast::{self, Kind, Parameter, Parent, Part, Pattern, Statement, Variant};
use super::expression::{alias_name, arguments, expr, ops, pattern};
use super::lines::Line;
use super::{Children, LANGUAGE_VERSION, Node, Rule, record};
use crate::error::{Error, Result};

const MOST_ERRORS: usize = 20;

pub fn file(lines: &[Line]) -> Result<ast::File> {
    let mut builder = Builder { errors: Vec::new() };
    let mut file = ast::File::default();
    for line in lines {
        let node = Node::parse(Rule::file_line, &line.span);
        if let Some(version) = node.as_ref().ok().filter(|node| node.rule() == Rule::version) {
            check_version(version)?;
        } else if let Err(error) = node.and_then(|node| builder.item(node, line, &mut file)) {
            builder.errors.push(error);
        }
    }
    Error::all(builder.errors.into_iter().take(MOST_ERRORS)).map(|()| file)
}

fn check_version(node: &Node) -> Result<()> {
    let version = node.children().take_one()?.text();
    if version.parse::<u64>().is_ok_and(|version| (1..=LANGUAGE_VERSION).contains(&version)) {
        return Ok(());
    }
    Err(err!(Map: NewerVersion, "this map is in version {version} of the language, and this mapc reads up to {LANGUAGE_VERSION}")
        .fact("version", version.parse::<u64>().ok()).at(&node.span(), "")
        .help("install a newer mapc"))
}

struct Builder {
    errors: Vec<Error>,
}

impl Builder {
    fn item(&mut self, node: Node, line: &Line, file: &mut ast::File) -> Result<()> {
        let mut parts = node.children();
        match node.rule() {
            Rule::import => {
                let path = parts.take_one()?;
                file.imports.push(ast::Name { text: path.text().trim_matches('"').into(), span: path.span() });
                no_body(line)?;
            }
            Rule::layout_head => file.layouts.push(ast::Layout {
                name: parts.take_one()?.name(),
                extends: parent(&mut parts)?,
                body: self.body(&line.children, Rule::layout_line),
            }),
            Rule::map_head => {
                let (left, right) = (parts.take_one()?.name(), parts.take_one()?.name());
                let extends = parent(&mut parts)?;
                let mut body = self.body(&line.children, Rule::map_line);
                if let Some(node) = parts.next() {
                    let (span, ops) = (node.span(), ops(node)?);
                    let left = Pattern { parts: vec![Part::Rest], span: span.clone() };
                    body.push(Statement::new(Kind::Rule { left, right: None, ops }, span));
                }
                file.maps.push(ast::Map { left, right, extends, body, span: line.span.clone() });
            }
            _ => file.definitions.push(self.statement(node, line, Rule::map_line)?),
        }
        Ok(())
    }

    fn body(&mut self, lines: &[Line], context: Rule) -> Vec<Statement> {
        let mut body: Vec<Statement> = Vec::new();
        for line in lines {
            let added = Node::parse(context, &line.span).and_then(|node| {
                match (node.rule(), body.last_mut().map(|last| &mut last.kind)) {
                    (Rule::else_head, Some(Kind::If { otherwise, .. })) if otherwise.is_empty() => {
                        *otherwise = self.block(line, context)?;
                    }
                    (Rule::else_head, _) => {
                        return Err(err!(Map: Syntax, "this `else` follows no `if`").at(&line.span, ""));
                    }
                    _ => body.push(self.statement(node, line, context)?),
                }
                Ok(())
            });
            self.errors.extend(added.err());
        }
        body
    }

    fn block(&mut self, line: &Line, context: Rule) -> Result<Vec<Statement>> {
        if line.children.is_empty() {
            let help = "indent lines under it; a rule that moves no data says `rename`";
            return Err(err!(Map: Syntax, "nothing follows this colon").at(&line.span, "").help(help));
        }
        Ok(self.body(&line.children, context))
    }

    fn statement(&mut self, node: Node, line: &Line, context: Rule) -> Result<Statement> {
        let mut parts = node.children();
        let mut next = || parts.take_one();
        let names = |list: Node| list.children().map(|name| name.text().to_owned()).collect();
        let kind = match node.rule() {
            Rule::file_override | Rule::shared_override | Rule::map_override => {
                return Ok(Statement { overrides: true, ..self.statement(next()?, line, context)? });
            }
            Rule::let_def => Kind::Let { name: next()?.name(), parameters: names(next()?), value: expr(next()?)? },
            Rule::op_def => Kind::Op { name: next()?.name(), parameters: names(next()?), ops: ops(next()?)? },
            Rule::option_def => Kind::Option { name: next()?.name(), default: expr(next()?)? },
            Rule::name_def => Kind::Alias { name: alias_name(&next()?), pattern: pattern(next()?)? },
            Rule::part_def => {
                let context = parts.take_if(Rule::of_layout).map_or(context, |_| Rule::layout_line);
                let name = parts.take_one()?.name();
                Kind::Part {
                    name,
                    parameters: parts.next().map(signature).transpose()?,
                    body: self.block(line, context)?,
                }
            }
            Rule::use_part => use_of(&node)?.kind,
            Rule::if_head => {
                Kind::If { condition: expr(next()?)?, then: self.block(line, context)?, otherwise: vec![] }
            }
            Rule::choose => Kind::Choose { name: next()?.name(), variants: self.variants(parts, line)? },
            Rule::stage_head => Kind::OnStage { stages: stages(next()?)?, body: self.block(line, context)? },
            Rule::require => Kind::Require { condition: expr(next()?)?, message: expr(next()?)? },
            Rule::warn => Kind::Warn(expr(next()?)?),
            Rule::recognise => Kind::Recognise(expr(next()?)?),
            Rule::evidence => Kind::Evidence(expr(next()?)?),
            Rule::store => Kind::Store(next()?.name()),
            Rule::stages => Kind::Stages(arguments(next()?)?),
            Rule::axis_def => Kind::Axis { name: next()?.name(), default: expr(next()?)? },
            Rule::grid => Kind::Grid(parts.map(|axis| axis.name()).collect()),
            Rule::copy_ties => Kind::CopyTies,
            Rule::empty => Kind::Empty(pattern(next()?)?),
            Rule::link => {
                let [config, args] = record::sides(parts, line)?;
                Kind::Link { config, args }
            }
            Rule::record_head => Kind::Record {
                condition: parts.next().map(expr).transpose()?,
                body: self.block(line, Rule::record_line)?,
            },
            Rule::two_way | Rule::one_way | Rule::fallback | Rule::fixed | Rule::ignore => {
                Kind::Entry(record::entry(&node, line)?)
            }
            Rule::correct => Kind::Correct { target: expr(next()?)?, value: expr(next()?)?, message: expr(next()?)? },
            Rule::assign => Kind::Assign { target: expr(next()?)?, value: expr(next()?)? },
            Rule::declaration => self.declaration(parts, line)?,
            _ => return Ok(Statement::new(self.rule(parts, line)?, line.span.clone())),
        };
        let statement = Statement::new(kind, line.span.clone());
        if statement.bodies().is_empty() {
            no_body(line)?;
        }
        Ok(statement)
    }

    fn variants(&mut self, inline: Children, line: &Line) -> Result<Vec<Variant>> {
        let variant = |node: Node, body| {
            let mut parts = node.children();
            Ok(Variant { name: parts.take_one()?.name(), preferred_if: parts.next().map(expr).transpose()?, body })
        };
        let mut variants = inline.map(|node| variant(node, vec![])).collect::<Result<Vec<_>>>()?;
        for child in &line.children {
            let head = Node::parse(Rule::variant_line, &child.span)?.children().take_one()?;
            variants.push(variant(head, self.body(&child.children, Rule::map_line))?);
        }
        if variants.is_empty() {
            return Err(err!(Map: Syntax, "this choice has no variants").at(&line.span, ""));
        }
        Ok(variants)
    }

    fn declaration(&mut self, mut parts: Children, line: &Line) -> Result<Kind> {
        let name = pattern(parts.take_one()?)?;
        Ok(match parts.next() {
            None => Kind::Prefix { left: name, right: None, ops: vec![], body: self.block(line, Rule::layout_line)? },
            Some(used) if used.rule() == Rule::use_part => {
                no_body(line)?;
                Kind::Prefix { left: name, right: None, ops: vec![], body: vec![use_of(&used)?] }
            }
            Some(tie) if tie.rule() == Rule::tie => {
                Kind::Tie { pattern: name, owner: pattern(tie.children().take_one()?)? }
            }
            Some(shape) => Kind::Tensor {
                pattern: name,
                shape: shape.children().map(expr).collect::<Result<_>>()?,
                rotary: parts.take_if(Rule::rotary).map(|rotary| expr(rotary.children().take_one()?)).transpose()?,
                dtype: parts.next().map(|dtype| dtype.name()),
            },
        })
    }

    fn rule(&mut self, mut parts: Children, line: &Line) -> Result<Kind> {
        let left = pattern(parts.take_one()?)?;
        let right = parts.take_if(Rule::pattern).map(pattern).transpose()?;
        if let Some(used) = parts.take_if(Rule::use_part) {
            no_body(line)?;
            return Ok(Kind::Prefix { left, right, ops: vec![], body: vec![use_of(&used)?] });
        }
        let mut own = parts.next().map_or(Ok(vec![]), ops)?;
        let holds_operations = |child: &Line| {
            let text = child.span.text();
            Node::parse(Rule::ops_line, &child.span).is_ok()
                || !text.contains(':') && text.contains('(') && Node::parse(Rule::map_line, &child.span).is_err()
        };
        if !line.children.iter().all(holds_operations) || own.is_empty() && line.children.is_empty() {
            return Ok(Kind::Prefix { left, right, ops: own, body: self.block(line, Rule::map_line)? });
        }
        for child in &line.children {
            own.extend(ops(Node::parse(Rule::ops_line, &child.span)?)?);
            no_body(child)?;
        }
        Ok(Kind::Rule { left, right, ops: own })
    }
}

fn parent(parts: &mut Children) -> Result<Option<Parent>> {
    let Some(node) = parts.take_if(Rule::extends) else { return Ok(None) };
    let mut parts = node.children();
    Ok(Some(Parent { name: parts.take_one()?.name(), config: parts.next().map(expr).transpose()? }))
}

fn signature(node: Node) -> Result<Vec<Parameter>> {
    let mut parameters: Vec<Parameter> = Vec::new();
    for parameter in node.children() {
        let mut parts = parameter.children();
        let name = parts.take_one()?.name();
        if parameters.iter().any(|earlier| earlier.name == name.text) {
            return Err(err!(Map: Syntax, "there are two parameters called `{}`", name.text).at(&name.span, ""));
        }
        parameters.push(Parameter { name: name.text, default: parts.next().map(expr).transpose()? });
    }
    Ok(parameters)
}

fn stages(node: Node) -> Result<ast::Expr> {
    if node.rule() != Rule::stage_end {
        return expr(node);
    }
    let number = if node.text() == "first" { 0 } else { -1 };
    Ok(ast::Expr::new(ast::ExprKind::Literal(number.into()), &node.span()))
}

fn use_of(node: &Node) -> Result<Statement> {
    let mut parts = node.children();
    let (name, arguments) = (parts.take_one()?.name(), parts.next().map_or(Ok(vec![]), arguments)?);
    Ok(Statement::new(Kind::Use { name, arguments }, node.span()))
}

fn no_body(line: &Line) -> Result<()> {
    match line.children.first() {
        Some(child) => {
            Err(err!(Map: Syntax, "this line is indented under one that opens no block").at(&child.span, ""))
        }
        None => Ok(()),
    }
}
