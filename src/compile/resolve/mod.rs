//! Resolves a program's parts once, for every config: each `use` becomes the part's lines.
//!
//! A plain part is inserted as it is, and so sees the names of its user. A block, which is a part with parameters,
//! has its parameters and its own definitions replaced by what they stand for. What is left refers only to the
//! program's own definitions and to the captures of the prefixes around it.

mod substitute;

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::library::{Item, Module};
use super::scope::{Namespace, defined_name, defined_twice};
use crate::error::Result;
use crate::syntax::ast::{self, Argument, Expr, ExprKind, Kind, Name, Parent, Statement};
use crate::syntax::descendants;
use crate::{limits, text};
use substitute::{Frame, Substituter, match_arguments};

/// A program's statements, with no `use` left.
#[derive(Debug, Default)]
pub struct Resolved {
    /// Imports come before their importers.
    pub files: Vec<File>,
    /// The oldest ancestor first.
    pub layouts: Vec<Vec<Statement>>,
    pub maps: Vec<Vec<Statement>>,
}

#[derive(Debug)]
pub struct File {
    pub module: Arc<Module>,
    /// All but its parts.
    pub definitions: Vec<Statement>,
}

/// A layout or a map.
struct Body<'a> {
    module: &'a Arc<Module>,
    statements: &'a [Statement],
    parent: Option<&'a Parent>,
}

/// A file, with what `config` means in it unless that is the whole config.
#[derive(Clone)]
struct Source<'a> {
    module: &'a Arc<Module>,
    config: Option<Expr>,
}

/// Where a line stands.
#[derive(Clone)]
struct Place<'a> {
    source: Source<'a>,
    /// Those of the prefixes around it.
    captures: Vec<String>,
    is_in_block: bool,
    depth: usize,
}

#[derive(Default)]
struct Resolver<'a> {
    sources: Vec<Source<'a>>,
    /// Each with the index of its source.
    parts: IndexMap<&'a str, (usize, &'a Statement)>,
    /// The values that the program may define, which are therefore no captures.
    values: HashSet<&'a str>,
    substituter: Substituter,
    statements: usize,
}

pub fn resolve(layouts: &[Item<ast::Layout>], maps: &[Item<ast::Map>]) -> Result<Resolved> {
    let layouts: Vec<Body> = (layouts.iter())
        .map(|item| Body { module: item.module, statements: &item.ast.body, parent: item.ast.extends.as_ref() })
        .collect();
    let maps: Vec<Body> = (maps.iter())
        .map(|item| Body { module: item.module, statements: &item.ast.body, parent: item.ast.extends.as_ref() })
        .collect();
    let mut resolver = Resolver::default();
    let (layout_sources, map_sources) = (resolver.enter(&layouts)?, resolver.enter(&maps)?);

    let mut resolved = Resolved::default();
    for source in resolver.sources.clone() {
        let others = source.module.file.definitions.iter().filter(|one| !matches!(one.kind, Kind::Part { .. }));
        let definitions = resolver.outermost(others.cloned().collect(), source.clone());
        resolved.files.push(File { module: source.module.clone(), definitions });
    }
    for (layout, source) in layouts.iter().zip(layout_sources) {
        resolved.layouts.push(resolver.outermost(layout.statements.to_vec(), source));
    }
    for (map, source) in maps.iter().zip(map_sources) {
        resolved.maps.push(resolver.outermost(map.statements.to_vec(), source));
    }
    Ok(resolved)
}

impl<'a> Resolver<'a> {
    /// Takes in the files of a chain of `extends`, and returns what `config` means to each link.
    fn enter(&mut self, chain: &[Body<'a>]) -> Result<Vec<Source<'a>>> {
        let (mut sources, mut config) = (Vec::new(), None);
        for body in chain.iter().rev() {
            sources.insert(0, Source { module: body.module, config: config.clone() });
            if let Some(narrower) = body.parent.and_then(|parent| parent.config.as_ref()) {
                config = Some(self.substituter.argument(narrower, &Frame::with_config(config))?);
            }
        }
        for (body, source) in chain.iter().zip(&sources) {
            self.note_values(body.statements);
            self.add_file(source.clone())?;
        }
        Ok(sources)
    }

    fn add_file(&mut self, source: Source<'a>) -> Result<()> {
        let module = source.module;
        if self.sources.iter().any(|known| Arc::ptr_eq(known.module, module)) {
            return Ok(());
        }
        for import in &module.imports {
            self.add_file(Source { module: import, config: source.config.clone() })?;
        }
        let index = self.sources.len();
        self.sources.push(source);
        for definition in &module.file.definitions {
            match &definition.kind {
                Kind::Part { name, parameters, body } => {
                    if let Some((file, first)) = self.parts.insert(&name.text, (index, definition))
                        && file == index
                    {
                        return Err(defined_twice(&name.text, first, definition));
                    }
                    if parameters.is_none() {
                        self.note_values(body);
                    }
                }
                _ => self.note_values(std::slice::from_ref(definition)),
            }
        }
        Ok(())
    }

    fn note_values(&mut self, body: &'a [Statement]) {
        for statement in descendants(body) {
            if let Some((Namespace::Value, name)) = defined_name(statement) {
                self.values.insert(name);
            } else if let Kind::Choose { name, .. } = &statement.kind {
                self.values.insert(&name.text);
            }
        }
    }

    fn outermost(&mut self, mut body: Vec<Statement>, source: Source<'a>) -> Vec<Statement> {
        let frame = Frame::with_config(source.config.clone());
        self.body(&mut body, &frame, &Place { source, captures: vec![], is_in_block: false, depth: 0 });
        body
    }

    fn body(&mut self, body: &mut Vec<Statement>, outer: &Frame, place: &Place<'a>) {
        let own: Vec<Statement> = body.extract_if(.., |line| place.is_in_block && is_local(line)).collect();
        let frame = Frame::with_definitions(outer, &own);
        for statement in body.iter_mut() {
            if let Err(error) = self.statement(statement, &frame, place) {
                statement.kind = Kind::Fault(error.or_at(&statement.span));
            }
        }
        let mut seen = IndexMap::new();
        for definition in &own {
            let Some(key) = defined_name(definition) else { continue };
            if let Some(first) = seen.insert(key, definition) {
                let fault = Kind::Fault(defined_twice(key.1, first, definition));
                body.insert(0, Statement::new(fault, definition.span.clone()));
            }
        }
    }

    fn statement(&mut self, statement: &mut Statement, frame: &Frame, place: &Place<'a>) -> Result<()> {
        self.statements += 1;
        if place.is_in_block {
            refuse_leaks(statement)?;
        }
        self.substituter.line(statement, frame)?;
        if let Kind::Use { name, arguments } = &statement.kind {
            statement.kind = Kind::Inlined(self.inline(name, arguments, frame, place)?);
            return Ok(());
        }
        if statement.bodies().is_empty() {
            return Ok(());
        }
        let mut inner = Place { depth: place.depth + 1, ..place.clone() };
        for part in statement.patterns().into_iter().flat_map(|pattern| &pattern.parts) {
            let is_value = |name: &&str| matches!(part, ast::Part::Braces(_)) && self.values.contains(name);
            inner.captures.extend(part.capture().filter(|name| !is_value(name)).map(String::from));
        }
        for body in statement.bodies_mut() {
            self.body(body, frame, &inner);
        }
        Ok(())
    }

    fn inline(&mut self, name: &Name, given: &[Argument], frame: &Frame, place: &Place<'a>) -> Result<Vec<Statement>> {
        let Some(&(file, Statement { kind: Kind::Part { parameters, body, .. }, .. })) = self.parts.get(&*name.text)
        else {
            let error = err!(Map: UndefinedName, "there is no part `{}`", name.text).fact("name", &name.text);
            return Err(error.at(&name.span, "").help(text::suggest(&name.text, self.parts.keys().copied())));
        };
        if place.depth > 2 * limits::NESTING || self.statements > 4 * limits::RULES {
            return Err(err!(Map, "`{}` uses itself, or too many parts are used", name.text).at(&name.span, ""));
        }
        let is_same_file = Arc::ptr_eq(self.sources[file].module, place.source.module);
        let source = if is_same_file { &place.source } else { &self.sources[file] }.clone();
        let mut own = Frame::with_config(source.config.clone());
        let mut inner = Place { source, depth: place.depth + 1, ..place.clone() };

        let declared = parameters.as_deref().unwrap_or_default();
        let names: Vec<&str> = declared.iter().map(|parameter| parameter.name.as_str()).collect();
        let arguments = match_arguments(name, &names, given)?;
        if parameters.is_some() {
            inner.is_in_block = true;
            // The block's own indices must not be taken for those around it, nor for names in its arguments.
            let mut taken = place.captures.clone();
            taken.extend(indices_named_in(given, body));
            for capture in &taken {
                let mut fresh = format!("{capture}'");
                while taken.contains(&fresh) {
                    fresh.push('\'');
                }
                own.rename(capture, Expr::new(ExprKind::Variable(fresh), &name.span));
            }
        }
        for (parameter, argument) in declared.iter().zip(arguments) {
            if let Some(definition) =
                body.iter().find(|line| defined_name(line) == Some((Namespace::Value, &parameter.name)))
            {
                let error = err!(Map, "`{}` is a parameter of `{}` already", parameter.name, name.text);
                return Err(error.at(&definition.span, "").help("choose another name"));
            }
            let value = match (argument, &parameter.default) {
                (Some(value), _) => value.clone(),
                (None, Some(default)) => self.substituter.argument(default, &own)?,
                (None, None) => return Err(substitute::missing_argument(name, &parameter.name)),
            };
            own.bind(&parameter.name, value)?;
        }
        let mut lines = body.clone();
        let sees_its_user = parameters.is_none() && place.is_in_block;
        self.body(&mut lines, if sees_its_user { frame } else { &own }, &inner);
        Ok(lines)
    }
}

/// The names that `body` captures under, and that any of `arguments` uses for something else.
fn indices_named_in(arguments: &[Argument], body: &[Statement]) -> Vec<String> {
    let mut names = Vec::new();
    for part in descendants(body).into_iter().flat_map(Statement::patterns).flat_map(|pattern| &pattern.parts) {
        // A name alone in braces is the value of that name, if there is one.
        if let Some(name) = part.capture()
            && !matches!(part, ast::Part::Braces(_))
            && arguments.iter().any(|argument| argument.value.any(&mut |expr| expr.as_variable() == Some(name)))
        {
            names.push(name.into());
        }
    }
    names
}

fn is_local(statement: &Statement) -> bool {
    matches!(statement.kind, Kind::Let { .. } | Kind::Op { .. })
}

/// In a block, a definition is seen only by the lines beside and below it. These would seem to be seen further.
fn refuse_leaks(statement: &Statement) -> Result<()> {
    match &statement.kind {
        Kind::Alias { name, .. } => Err(err!(Map, "a part with parameters cannot define `${}`", name.text)
            .at(&name.span, "")
            .help("define a string with `let`, and put its name in braces")),
        Kind::Option { name, .. } | Kind::Axis { name, .. } | Kind::Choose { name, .. } => {
            let error =
                err!(Map, "`{}` would hold for the whole map, so a part with parameters cannot declare it", name.text);
            Err(error.at(&name.span, "").help("declare it in the map, or in a part without brackets"))
        }
        Kind::If { then, otherwise, .. } => match then.iter().chain(otherwise).find(|line| is_local(line)) {
            Some(definition) => Err(err!(Map, "in a part with parameters, a definition cannot be under `if`")
                .at(&definition.span, "")
                .help("put the condition in the definition: `let x = a if condition else b`")),
            None => Ok(()),
        },
        _ => Ok(()),
    }
}
