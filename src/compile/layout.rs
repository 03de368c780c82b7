//! Writes a layout out for one config: every tensor's name and shape, in parameter order.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use indexmap::IndexMap;

use super::captures::Captures;
use super::flatten::require;
use super::program::Program;
use super::reads::Reads;
use super::scope::{Locals, Scope};
use super::template::{Path, Template, word_combinations};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::mesh::Shape;
use crate::syntax::ast::{Expr, Kind, Name, Part, Pattern, Statement};
use crate::{limits, text};

#[derive(Debug, Clone)]
pub struct Declared<'a> {
    pub shape: Shape,
    /// The tensor that this is another name for.
    pub tied_to: Option<String>,
    /// The head size, if rows are rotary pairs half a head apart.
    pub rotary: Option<u64>,
    /// The dtype that it has whatever the rest of the model has.
    pub dtype: Option<DType>,
    /// When linting: whether only some configs have it.
    pub conditional: bool,
    pub statement: &'a Statement,
}

impl<'a> Declared<'a> {
    pub fn sizes(&self) -> &'a [Expr] {
        if let Kind::Tensor { shape, .. } = &self.statement.kind { shape } else { &[] }
    }
}

pub type Layout<'a> = IndexMap<String, Declared<'a>, foldhash::fast::RandomState>;

pub fn expand<'a>(program: &'a Program, scope: &Scope<'a>) -> Result<Layout<'a>> {
    let mut expander = Expander { scope, tensors: Layout::default(), visits: 0, conditions: 0, elements: 0 };
    program.resolved.layouts.iter().try_for_each(|layout| expander.body(layout, "", &[], 0))?;
    let mut tensors = expander.tensors;
    if scope.facts.linting {
        return Ok(tensors);
    }
    for index in 0..tensors.len() {
        let Some(owner) = tensors[index].tied_to.clone() else { continue };
        let Some(declared) = tensors.get(&owner).filter(|owner| owner.tied_to.is_none()) else {
            return Err(no_owner(&owner, &tensors[index], &tensors));
        };
        tensors[index].shape = declared.shape.clone();
    }
    Ok(tensors)
}

pub fn no_owner(owner: &str, tie: &Declared, layout: &Layout) -> Error {
    let near = text::nearest(owner, layout.keys().map(String::as_str)).map(|near| format!("did you mean {near}?"));
    err!(Map, "the layout has no {owner} to tie to").at(&tie.statement.span, "").help_or_keep(near)
}

struct Expander<'s, 'a> {
    scope: &'s Scope<'a>,
    tensors: Layout<'a>,
    visits: usize,
    conditions: usize,
    elements: u128,
}

fn too_many() -> Error {
    err!(Map, "the layout has more than {} tensors", limits::TENSORS).help("check the config's counts")
}

pub fn own_dtype(name: &Name) -> Result<DType> {
    name.text.parse().ok().filter(|dtype: &DType| dtype.is_castable()).ok_or_else(|| {
        let error = err!(Map, "a tensor's own dtype cannot be `{}`", name.text).at(&name.span, "");
        error.help("the choices are float64, float32, float16 and bfloat16")
    })
}

type Bound = Vec<(String, serde_json::Value)>;

impl<'a> Expander<'_, 'a> {
    fn body(&mut self, body: &'a [Statement], prefix: &str, locals: &Locals, depth: usize) -> Result<()> {
        let scope = self.scope;
        for statement in body {
            self.count(1, depth).map_err(|error| error.at(&statement.span, ""))?;
            let conditional = self.conditions > 0;
            let declared =
                |shape, tied_to, rotary| Declared { shape, tied_to, rotary, dtype: None, conditional, statement };
            match &statement.kind {
                Kind::Inlined(lines) => self.body(lines, prefix, locals, depth + 1)?,
                Kind::Fault(error) => return Err(error.clone()),
                Kind::Require { .. } if scope.facts.linting => {}
                Kind::Require { condition, message } => require(scope, condition, message, locals)?,
                Kind::If { then, otherwise, .. } if scope.facts.linting => {
                    self.conditions += 1;
                    [then, otherwise]
                        .into_iter()
                        .try_for_each(|branch| self.body(branch, prefix, locals, depth + 1))?;
                    self.conditions -= 1;
                }
                Kind::If { condition, then, otherwise } => {
                    self.body(
                        if scope.holds(condition, locals)? { then } else { otherwise },
                        prefix,
                        locals,
                        depth + 1,
                    )?;
                }
                Kind::Prefix { left, body, .. } => self.block(left, body, prefix, locals, depth + 1)?,
                Kind::Tensor { pattern, .. } if scope.facts.linting => {
                    let names = self.names(pattern, prefix, locals)?;
                    self.tensors.extend(names.into_iter().map(|(name, _)| (name, declared(Shape::new(), None, None))));
                }
                Kind::Tensor { pattern, shape, rotary, dtype } => {
                    let dtype = dtype.as_ref().map(own_dtype).transpose()?;
                    for (name, locals) in self.names(pattern, prefix, locals)? {
                        let shape = shape.iter().map(|size| scope.size(size, &locals)).collect::<Result<Shape>>()?;
                        limits::elements(&shape).map_err(|error| error.at(&statement.span, ""))?;
                        let rotary = rotary.as_ref().map(|size| scope.size(size, &locals)).transpose()?;
                        self.add(name, Declared { dtype, ..declared(shape, None, rotary) })?;
                    }
                }
                Kind::Tie { pattern, owner } => {
                    for (name, locals) in self.names(pattern, prefix, locals)? {
                        let owner = self.names(owner, "", &locals)?.pop().map(|(owner, _)| owner);
                        self.add(name, declared(Shape::new(), owner, None))?;
                    }
                }
                Kind::Rule { .. } => {
                    return Err(err!(Map, "a layout declares shapes, and cannot use a part that has rules")
                        .at(&statement.span, ""));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Writes `body` out under each name that `pattern` stands for.
    fn block(
        &mut self,
        pattern: &'a Pattern,
        body: &'a [Statement],
        outer: &str,
        locals: &Locals,
        depth: usize,
    ) -> Result<()> {
        let (names, before) = (self.names(pattern, outer, locals)?, self.tensors.len());
        // A repeat that never looked at the pattern's captures, as an expert's does not, serves for all later ones.
        let mut model: Option<(Range<usize>, usize)> = None;
        for (done, (name, bound)) in (1..).zip(&names) {
            let prefix = if name == outer { name.clone() } else { format!("{name}.") };
            if let Some((tensors, prefix_length)) = model.clone() {
                self.count(tensors.len() as u64, depth).map_err(|error| error.at(&pattern.span, ""))?;
                for index in tensors {
                    let Some((name, declared)) = self.tensors.get_index(index) else { continue };
                    self.add([&prefix, &name[prefix_length..]].concat(), declared.clone())?;
                }
            } else {
                let (first, captures) = (self.tensors.len(), &bound[locals.len()..]);
                let scope = self.scope;
                let count_of_reads = || captures.iter().map(|(name, _)| scope.count_of_reads(name)).sum::<usize>();
                let reads = count_of_reads();
                self.body(body, &prefix, bound, depth)?;
                if count_of_reads() == reads && !scope.facts.linting {
                    model = Some((first..self.tensors.len(), prefix.len()));
                }
            }
            // Once many of its repeats are written out, they tell what all would come to.
            let made = self.tensors.len() - before;
            if made > limits::TENSORS / 8 && made * names.len() / done > limits::TENSORS {
                return Err(too_many().at(&pattern.span, ""));
            }
        }
        Ok(())
    }

    fn count(&mut self, more: u64, depth: usize) -> Result<()> {
        self.visits = self.visits.saturating_add(more as usize);
        if self.visits > 8 * limits::TENSORS
            || self.tensors.len().max(more as usize) > limits::TENSORS
            || depth > 2 * limits::NESTING
        {
            return Err(too_many());
        }
        Ok(())
    }

    fn add(&mut self, name: String, declared: Declared<'a>) -> Result<()> {
        let span = &declared.statement.span;
        self.scope.spend(name.len())?;
        self.elements += u128::from(declared.shape.iter().product::<u64>());
        // Listing all that such a checkpoint lacks would take minutes.
        if (self.tensors.len() + 1).is_multiple_of(1 << 13)
            && self.scope.facts.listing.is_some_and(|listing| self.elements > 64 * listing.elements())
        {
            return Err(err!(Map, "the config describes a model that is far larger than the checkpoint")
                .help("check the config's counts, and that the files of all ranks are there"));
        }
        match self.tensors.insert_full(name, declared) {
            // Both branches of each condition are written out then.
            (_, Some(_)) if self.scope.facts.linting => Ok(()),
            (index, Some(first)) => {
                let name = &self.tensors.keys()[index];
                Err(err!(Map, "the layout has {name} twice").at(&first.statement.span, "here").at(span, "and here"))
            }
            (_, None) => Ok(()),
        }
    }

    /// Every name that `pattern` stands for, with the values of its captures.
    fn names(&mut self, pattern: &'a Pattern, prefix: &str, locals: &Locals) -> Result<Vec<(String, Bound)>> {
        let at = |error: Error| error.at(&pattern.span, "");
        let path = Path::new(&[pattern], &pattern.span, self.scope)?;
        let words = word_combinations(path.word_lists(), &pattern.span)?;
        let mut bindings: Vec<Bound> = words.into_iter().map(|words| [locals, &words].concat()).collect();
        for part in &pattern.parts {
            let Part::Range { capture, start, end, .. } = part else { continue };
            let mut wider = Vec::new();
            for bound in bindings {
                let linting = self.scope.facts.linting;
                let range =
                    if linting { 0..1 } else { self.scope.size(start, &bound)?..self.scope.size(end, &bound)? };
                self.count(range.end.saturating_sub(range.start), 0).map_err(at)?;
                wider.extend(range.map(|index| [&bound[..], &[(capture.clone(), index.into())]].concat()));
            }
            bindings = wider;
        }
        let mut names = Vec::new();
        for bound in bindings {
            let templates: Vec<Template> = path.templates(self.scope, &bound, &[])?;
            if let Some(capture) = templates[0].captures().next() {
                let help = format!("give it values: {{{capture} in 0..count}}");
                return Err(at(err!(Map, "`{capture}` has no values in this layout")).help(help));
            }
            self.count(templates.len() as u64, 0).map_err(at)?;
            self.scope.spend(templates.len() * (prefix.len() + pattern.span.text().len()) / 2)?;
            names.extend(
                templates
                    .iter()
                    .map(|template| (format!("{prefix}{}", template.render(&Captures::new())), bound.clone())),
            );
        }
        Ok(names)
    }
}

/// Keeps a layout from one combination of choices to the next, as long as they do not bear on it.
#[derive(Default)]
pub struct Cache<'a>(RefCell<Option<(Rc<Layout<'a>>, Reads)>>);

impl<'a> Cache<'a> {
    /// Afterwards the scope is watched, and has the layout's reads.
    pub fn expand(&self, program: &'a Program, scope: &Scope<'a>) -> Result<Rc<Layout<'a>>> {
        if let Some((layout, reads)) = self.0.take().filter(|(_, reads)| scope.agrees_with(reads)) {
            scope.watch_after(reads.clone());
            self.0.replace(Some((layout.clone(), reads)));
            return Ok(layout);
        }
        scope.watch();
        let layout = Rc::new(expand(program, scope)?);
        self.0.replace(Some((layout.clone(), scope.reads())));
        Ok(layout)
    }
}
