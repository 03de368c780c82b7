//! A map with everything that it inherits: its ancestors, its layout, and their files' definitions.

use std::sync::Arc;

use super::Facts;
use super::library::{Item, Library, Module};
use super::scope::{Namespace, Scope};
use crate::error::{Result, Span};
use crate::syntax::ast::{self, Expr, Kind, Statement};
use crate::{limits, text};

/// Which side of a map's arrow.
#[derive(Debug, Clone, Copy, PartialEq)]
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
}

impl<'a> Program<'a> {
    pub fn new(library: &'a Library, map: Item<'a, ast::Map>) -> Result<Self> {
        let maps = library.map_chain(map)?;
        for (side, anchor) in [(&map.ast.right, Hand::Right), (&map.ast.left, Hand::Left)] {
            let layouts = library.layout_chain(&side.text)?;
            if !layouts.is_empty() {
                return Ok(Self { maps, layouts, anchor });
            }
        }
        Ok(Self { maps, layouts: vec![], anchor: Hand::Right })
    }

    /// The map that says how a layout's own framework stores it, or that of a layout that it extends.
    pub fn native(library: &'a Library, layout: &str) -> Result<Self> {
        let layouts = library.layout_chain(layout)?;
        let own = |name: &str| library.maps().find(|map| map.ast.left.text == name && map.ast.right.text == name);
        let map = layouts.iter().rev().find_map(|layout| own(&layout.ast.name.text)).or_else(|| own(super::IDENTITY));
        Ok(Self { maps: map.map_or(Ok(vec![]), |map| library.map_chain(map))?, layouts, anchor: Hand::Right })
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

    pub fn header(&self) -> Option<&'a Span> {
        self.map().map(|map| &map.span)
    }

    /// The files that it is written in, imports before their importers.
    pub fn modules(&self) -> Vec<&'a Arc<Module>> {
        fn add<'a>(module: &'a Arc<Module>, all: &mut Vec<&'a Arc<Module>>) {
            if !all.iter().any(|known| Arc::ptr_eq(known, module)) {
                module.imports.iter().for_each(|import| add(import, all));
                all.push(module);
            }
        }
        let mut all = Vec::new();
        self.layouts.iter().for_each(|layout| add(layout.module, &mut all));
        self.maps.iter().for_each(|map| add(map.module, &mut all));
        all
    }

    /// The bodies of layouts and then maps, each with its level. Files' definitions are at level 0.
    pub fn bodies(&self) -> impl Iterator<Item = (usize, &'a [Statement])> {
        let layouts = self.layouts.iter().map(|layout| layout.ast.body.as_slice());
        (2..).step_by(2).zip(layouts.chain(self.maps.iter().map(|map| map.ast.body.as_slice())))
    }

    /// Every statement in any branch, parts that are used included.
    pub fn statements(&self, scope: &Scope<'a>) -> Vec<&'a Statement> {
        let mut pending: Vec<&'a Statement> = self.bodies().flat_map(|(_, body)| body).collect();
        let (mut next, mut used) = (0, Vec::new());
        while let Some(statement) = pending.get(next).copied() {
            pending.extend(statement.bodies().into_iter().flatten());
            if let Kind::Use(name) = &statement.kind
                && !used.contains(&&name.text)
            {
                used.push(&name.text);
                pending.extend(part(scope, name).unwrap_or_default());
            }
            next += 1;
        }
        pending
    }

    /// A scope with the definitions that depend on no condition or choice.
    pub fn scope(&self, facts: Facts<'a>) -> Result<Scope<'a>> {
        fn define<'a>(scope: &mut Scope<'a>, body: &'a [Statement], level: usize, uses: &mut usize) -> Result<()> {
            scope.define(body, level)?;
            for statement in body {
                if let Kind::Use(name) = &statement.kind {
                    *uses += 1;
                    if *uses > 4 * limits::NESTING {
                        return Err(
                            err!(Map, "`{}` uses itself, or too many parts are used", name.text).at(&name.span, "")
                        );
                    }
                    define(scope, part(scope, name)?, inside_part(level), uses)?;
                }
            }
            Ok(())
        }
        let mut scope = Scope::new(facts);
        self.modules().into_iter().try_for_each(|module| scope.define(&module.file.definitions, 0))?;
        for (level, body) in self.bodies() {
            scope.define(body, level)?;
        }
        for (level, body) in self.bodies() {
            define(&mut scope, body, level, &mut 0)?;
        }
        Ok(scope)
    }

    /// Whether the layout is for the config in `facts`.
    pub fn layout_recognises(&self, facts: Facts<'a>) -> Result<bool> {
        let bodies = self.layouts.iter().map(|layout| layout.ast.body.as_slice());
        self.last_condition(
            bodies,
            facts,
            false,
            |kind| if let Kind::Recognise(test) = kind { Some(test) } else { None },
        )
    }

    pub fn has_recognition(&self) -> bool {
        self.layouts
            .iter()
            .flat_map(|layout| &layout.ast.body)
            .any(|statement| matches!(statement.kind, Kind::Recognise(_)))
    }

    /// Whether the map is for the `args` in `facts`, which matters when there is no config.
    pub fn map_recognises(&self, facts: Facts<'a>) -> Result<bool> {
        let bodies = self.maps.iter().map(|map| map.ast.body.as_slice());
        self.last_condition(
            bodies,
            facts,
            false,
            |kind| if let Kind::Recognise(test) = kind { Some(test) } else { None },
        )
    }

    /// Whether the checkpoint looks enough like this map's for it to be tried without `--from`.
    /// A map that asks for no evidence gives `default`.
    pub fn has_evidence(&self, facts: Facts<'a>, default: bool) -> Result<bool> {
        let bodies = self.maps.iter().map(|map| map.ast.body.as_slice());
        self.last_condition(
            bodies,
            facts,
            default,
            |kind| if let Kind::Evidence(test) = kind { Some(test) } else { None },
        )
    }

    fn last_condition(
        &self,
        bodies: impl Iterator<Item = &'a [Statement]>,
        facts: Facts<'a>,
        default: bool,
        select: fn(&'a Kind) -> Option<&'a Expr>,
    ) -> Result<bool> {
        let last = bodies.flatten().filter_map(|statement| select(&statement.kind)).last();
        last.map_or(Ok(default), |test| self.scope(facts)?.holds(test, &[]))
    }

    /// The names that `--set` can give a value: options and choices, and then the config's fields that are read.
    pub fn settings(&self) -> Result<(Vec<&'a str>, Vec<&'a str>)> {
        let scope = self.scope(Facts::default())?;
        let (mut own, mut fields) = (Vec::new(), Vec::new());
        let definitions = self.modules().into_iter().flat_map(|module| &module.file.definitions);
        for statement in self.statements(&scope).into_iter().chain(definitions) {
            if let Kind::Option { name, .. } | Kind::Choose { name, .. } = &statement.kind {
                own.push(name.text.as_str());
            }
            let mentions = statement.span.text().split("config.").skip(1);
            fields.extend(mentions.filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next()));
        }
        Ok((own, fields))
    }
}

/// The statements of the part that `name` refers to.
pub fn part<'a>(scope: &Scope<'a>, name: &ast::Name) -> Result<&'a [Statement]> {
    match scope.definition(Namespace::Part, &name.text) {
        Some(Kind::Part { body, .. }) => Ok(body),
        _ => Err(err!(Map, "there is no part `{}`", name.text)
            .at(&name.span, "")
            .help(text::suggest(&name.text, scope.names(Namespace::Part)))),
    }
}

/// What a part defines gives way to what its user defines, and overrides what that one inherits.
pub fn inside_part(level: usize) -> usize {
    (level - 1) | 1
}
