//! A map with everything that it inherits: its ancestors, its layout, and their files' definitions.

use std::sync::Arc;

use serde_json::Value;

use super::Facts;
use super::library::{Item, Library, Module};
use super::resolve::{Resolved, resolve};
use super::scope::{FOR_MOMENTS, Level, MOVED_CODES, Scope};
use crate::error::{Result, Span};
use crate::syntax::ast::{self, Expr, Kind, Statement};
use crate::syntax::descendants;

/// Which side of a map's arrow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Hand {
    Left,
    Right,
}

impl Hand {
    pub fn other(self) -> Self {
        if self == Self::Left { Self::Right } else { Self::Left }
    }
}

#[derive(Debug, Clone)]
pub struct Program<'a> {
    /// The oldest ancestor first. Empty for a layout on its own.
    pub maps: Vec<Item<'a, ast::Map>>,
    pub layouts: Vec<Item<'a, ast::Layout>>,
    /// The side that has the layout, if there is one.
    pub anchor: Hand,
    pub(super) resolved: Arc<Resolved>,
}

impl<'a> Program<'a> {
    pub fn new(library: &'a Library, map: Item<'a, ast::Map>) -> Result<Self> {
        let maps = library.map_chain(map)?;
        for (side, anchor) in [(&map.ast.right, Hand::Right), (&map.ast.left, Hand::Left)] {
            let layouts = library.layout_chain(&side.text)?;
            if !layouts.is_empty() {
                return Self::of(maps, layouts, anchor);
            }
        }
        Self::of(maps, vec![], Hand::Right)
    }

    fn of(maps: Vec<Item<'a, ast::Map>>, layouts: Vec<Item<'a, ast::Layout>>, anchor: Hand) -> Result<Self> {
        let resolved = Arc::new(resolve(&layouts, &maps)?);
        let program = Self { maps, layouts, anchor, resolved };
        super::overrides::check(&program)?;
        Ok(program)
    }

    /// The map that says how a layout's own framework stores it, or that of a layout that it extends.
    pub fn native(library: &'a Library, layout: &str) -> Result<Self> {
        let layouts = library.layout_chain(layout)?;
        let own = |name: &str| library.maps().find(|map| map.ast.left.text == name && map.ast.right.text == name);
        let map = layouts.iter().rev().find_map(|layout| own(&layout.ast.name.text)).or_else(|| own(super::IDENTITY));
        Self::of(map.map_or(Ok(vec![]), |map| library.map_chain(map))?, layouts, Hand::Right)
    }

    pub fn map(&self) -> Option<&'a ast::Map> {
        self.maps.last().map(|map| map.ast)
    }

    pub fn layout_name(&self) -> Option<&'a str> {
        self.layouts.last().map(|layout| layout.ast.name.text.as_str())
    }

    /// The name of the side that has no layout, such as `collie.llama`.
    pub fn name(&self) -> &'a str {
        let own = self.map().filter(|map| map.left.text != map.right.text);
        let side = own.map(|map| if self.anchor == Hand::Right { &map.left } else { &map.right });
        side.map(|side| side.text.as_str()).or(self.layout_name()).unwrap_or(super::IDENTITY)
    }

    /// Whether it says how a layout's own framework stores the layout.
    pub fn is_a_layouts_own(&self) -> bool {
        self.layout_name() == Some(self.name())
    }

    pub fn header(&self) -> Option<&'a Span> {
        self.map().map(|map| &map.span)
    }

    /// The files that it is written in, imports before their importers.
    pub fn modules(&self) -> Vec<&Arc<Module>> {
        self.resolved.files.iter().map(|file| &file.module).collect()
    }

    /// The names of those files.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.resolved.files.iter().map(|file| file.module.source.name.as_str())
    }

    /// The bodies of its layouts and then its maps, each with its level.
    pub(super) fn bodies(&self) -> impl Iterator<Item = (Level, &[Statement])> {
        let bodies = self.resolved.layouts.iter().chain(&self.resolved.maps);
        bodies.enumerate().map(|(position, body)| (Level::of_body(position), body.as_slice()))
    }

    /// The file that each of those bodies is in.
    pub(super) fn body_files(&self) -> impl Iterator<Item = &'a Arc<Module>> {
        self.layouts.iter().map(|item| item.module).chain(self.maps.iter().map(|item| item.module))
    }

    /// Every statement in any branch, and then its files' definitions.
    pub(super) fn statements(&self) -> Vec<&Statement> {
        let definitions = self.resolved.files.iter().flat_map(|file| &file.definitions);
        self.bodies().flat_map(|(_, body)| descendants(body)).chain(definitions).collect()
    }

    /// A scope with the definitions that depend on no condition or choice.
    pub(super) fn scope<'p>(&'p self, facts: Facts<'p>) -> Result<Scope<'p>> {
        fn define<'p>(scope: &mut Scope<'p>, body: &'p [Statement], level: Level) -> Result<()> {
            scope.define(body, level)?;
            for statement in body {
                match &statement.kind {
                    Kind::Inlined(lines) | Kind::Record { body: lines, .. } => {
                        define(scope, lines, level.inside_part())?
                    }
                    Kind::Fault(error) => return Err(error.clone()),
                    _ => {}
                }
            }
            Ok(())
        }
        let mut scope = Scope::new(facts);
        for file in &self.resolved.files {
            define(&mut scope, &file.definitions, Level::FILE)?;
        }
        for (level, body) in self.bodies() {
            define(&mut scope, body, level)?;
        }
        if facts.args.is_object() && !self.takes_args(&scope)? {
            scope.forget_args();
        }
        Ok(scope)
    }

    /// Whether the `args` in `scope` are those that the map is written for.
    fn takes_args(&self, scope: &Scope) -> Result<bool> {
        let mut has_record = false;
        for statement in self.resolved.maps.iter().flat_map(|body| descendants(body)) {
            if let Kind::Record { condition, .. } = &statement.kind {
                has_record = true;
                if !condition.as_ref().map_or(Ok(true), |condition| scope.holds(condition, &[]))? {
                    return Ok(false);
                }
            }
        }
        Ok(has_record || !scope.facts.args_are_borrowed)
    }

    /// Whether the layout is for the config in `facts`.
    pub fn layout_recognises(&self, facts: Facts) -> Result<bool> {
        self.holds(last_recognition(&self.resolved.layouts), facts, false)
    }

    pub fn has_recognition(&self) -> bool {
        last_recognition(&self.resolved.layouts).is_some()
    }

    pub fn has_record(&self) -> bool {
        self.statements().iter().any(|statement| matches!(statement.kind, Kind::Record { .. }))
    }

    /// Whether it stores an optimizer's moments by other rules than the weights.
    pub fn has_rules_for_moments(&self) -> bool {
        self.mentions(FOR_MOMENTS)
    }

    /// Whether it depends on the scheme that the weights are quantised by.
    pub fn looks_at_codes(&self) -> bool {
        self.mentions(MOVED_CODES)
    }

    pub fn mentions(&self, name: &str) -> bool {
        let mut expressions = self.statements().into_iter().flat_map(Statement::expressions);
        expressions.any(|expr| expr.any(&mut |part| part.as_variable() == Some(name)))
    }

    /// Whether the map is for the `args` in `facts`, which matters when there is no config.
    pub fn map_recognises(&self, facts: Facts) -> Result<bool> {
        let has_args = self.scope(facts)?.facts.args.is_object();
        Ok(has_args && self.holds(last_recognition(&self.resolved.maps), facts, false)?)
    }

    /// Whether the checkpoint looks enough like this map's for it to be tried without `--from`.
    /// A map that asks for no evidence gives `default`.
    pub fn has_evidence(&self, facts: Facts, default: bool) -> Result<bool> {
        let mut lines = self.resolved.maps.iter().flat_map(|body| with_parts(body)).rev();
        let test = lines.find_map(|line| if let Kind::Evidence(test) = &line.kind { Some(test) } else { None });
        self.holds(test, facts, default)
    }

    fn holds(&self, test: Option<&Expr>, facts: Facts, default: bool) -> Result<bool> {
        test.map_or(Ok(default), |test| self.scope(facts)?.holds(test, &[]))
    }

    /// The value of a `let`, if it has one of that name.
    pub fn value_of(&self, name: &str, facts: Facts) -> Result<Option<Value>> {
        let scope = self.scope(facts)?;
        scope.is_defined(name).then(|| scope.variable(name, &[])).transpose()
    }

    /// The values of expressions that need only its shared definitions.
    pub fn evaluate(&self, expressions: &[Expr], facts: Facts) -> Result<Vec<Value>> {
        let scope = self.scope(facts)?;
        expressions.iter().map(|expression| scope.evaluate(expression, &[])).collect()
    }

    /// The lines of each of its layouts, with the parts written out.
    pub fn layout_lines(&self) -> impl Iterator<Item = &[Statement]> {
        self.resolved.layouts.iter().map(Vec::as_slice)
    }

    /// The values of its layouts' own `let`s, which say what a config means whichever way it is spelled.
    pub fn layout_values(&self, facts: Facts) -> Result<Value> {
        let (scope, mut values) = (self.scope(facts)?, serde_json::Map::new());
        for statement in self.resolved.layouts.iter().flatten() {
            if let Kind::Let { name, .. } = &statement.kind {
                // Functions have no value, nor have those that this config has no use for.
                values.extend(scope.variable(&name.text, &[]).ok().map(|value| (name.text.clone(), value)));
            }
        }
        Ok(values.into())
    }

    /// Its options and choices, which `--set` can give a value.
    pub fn options(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for statement in self.statements() {
            if let Kind::Option { name, .. } | Kind::Choose { name, .. } = &statement.kind {
                names.push(name.text.as_str());
            }
        }
        names
    }

    /// The stores that it names anywhere.
    pub fn stores(&self) -> Vec<&ast::Name> {
        let mut names = Vec::new();
        for statement in self.statements() {
            if let Kind::Store(name) = &statement.kind {
                names.push(name);
            }
        }
        names
    }

    /// The fields of the config that it names anywhere, nested ones with dots.
    pub fn config_fields(&self) -> Vec<String> {
        let expressions = self.statements().into_iter().flat_map(Statement::expressions);
        expressions.flat_map(|expr| expr.fields_of("config")).map(|(path, _)| path.join(".")).collect()
    }
}

/// The lines of `body`, with those of the parts that it uses in their places.
pub(super) fn with_parts(body: &[Statement]) -> Vec<&Statement> {
    let mut lines = Vec::new();
    for statement in body {
        match &statement.kind {
            Kind::Inlined(inner) => lines.extend(with_parts(inner)),
            _ => lines.push(statement),
        }
    }
    lines
}

fn last_recognition(bodies: &[Vec<Statement>]) -> Option<&Expr> {
    let mut lines = bodies.iter().flat_map(|body| with_parts(body)).rev();
    lines.find_map(|line| if let Kind::Recognise(test) = &line.kind { Some(test) } else { None })
}
