//! What names mean in one compilation, and the evaluation of expressions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use compact_str::CompactString;
use foldhash::HashMap;
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::library::is_built_in;
use super::reads::{Meaning, Reads};
use super::{Facts, value};
use crate::error::{Code, Error, Result};
use crate::mesh::{AxisName, Grid};
use crate::syntax::ast::{Entry, Expr, ExprKind, Kind, Statement};
use crate::{limits, marked, text};

pub const BUILT_IN_NAMES: [&str; 11] =
    ["config", "args", "tp", "pp", "ep", "vp", "reading", "writing", "store", "format", "optimizer"];

/// Unlike the names above, a map may define these itself.
pub const INFINITY: &str = "inf";
pub const FOR_MOMENTS: &str = "for_moments";
pub const MOVED_CODES: &str = "moved_codes";

/// Captures and parameters. Later entries hide earlier ones.
pub type Locals = [(String, Value)];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Namespace {
    Value,
    Alias,
    Op,
    Part,
    /// The fields of `args` that have a fallback.
    Fallback,
}

/// Of two definitions of a name, that of the higher level counts, and within a level the later one.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Level {
    /// A map overrides its layout, and each overrides what it extends.
    body: usize,
    /// A body overrides the parts that it uses.
    is_own: bool,
}

impl Level {
    pub const FILE: Self = Self { body: 0, is_own: true };

    pub fn of_body(position: usize) -> Self {
        Self { body: position + 1, is_own: true }
    }

    pub fn inside_part(self) -> Self {
        Self { is_own: false, ..self }
    }
}

type Definitions<'n, 'a> = IndexMap<(Namespace, &'n str), (Level, &'a Statement), foldhash::fast::RandomState>;

#[derive(Default)]
pub struct Scope<'a> {
    pub facts: Facts<'a>,
    definitions: Definitions<'a, 'a>,
    /// The built-in definitions that a user's has replaced without `override`.
    pub displaced: HashMap<&'a str, &'a Expr>,
    /// The further axes, each with its default degree.
    pub axes: IndexMap<&'a str, &'a Expr>,
    pub chosen: IndexMap<String, Value>,
    cache: RefCell<HashMap<String, Value>>,
    depth: Cell<usize>,
    steps: Cell<usize>,
    /// Of [`limits::FITTING_STEPS`].
    pub spent: Rc<Cell<usize>>,
    /// What has been looked up since [`Self::watch`], also in scopes [`Self::under`] this one.
    reads: Rc<RefCell<Option<Reads>>>,
    /// How often a capture or parameter of each name has been evaluated.
    local_reads: RefCell<HashMap<CompactString, usize>>,
}

pub fn defined_name(statement: &Statement) -> Option<(Namespace, &str)> {
    match &statement.kind {
        Kind::Let { name, .. } | Kind::Option { name, .. } | Kind::Axis { name, .. } => {
            Some((Namespace::Value, &name.text))
        }
        Kind::Alias { name, .. } => Some((Namespace::Alias, &name.text)),
        Kind::Op { name, .. } => Some((Namespace::Op, &name.text)),
        Kind::Entry(Entry::Fallback { field, .. }) => Some((Namespace::Fallback, &field.text)),
        Kind::Part { name, .. } => Some((Namespace::Part, &name.text)),
        _ => None,
    }
}

pub fn defined_twice(name: &str, first: &Statement, second: &Statement) -> Error {
    err!(Map, "`{name}` is defined twice").at(&first.span, "here").at(&second.span, "and here")
}

pub fn wrong_count(function: &str, parameters: usize, arguments: usize) -> Error {
    err!(Map, "`{function}` takes {}, not {arguments}", text::count(parameters, "argument"))
}

impl<'a> Scope<'a> {
    pub fn new(facts: Facts<'a>) -> Self {
        Self { facts, ..Self::default() }
    }

    /// The same definitions and choices, under other facts.
    pub fn under(&self, facts: Facts<'a>) -> Self {
        let (definitions, axes, chosen) = (self.definitions.clone(), self.axes.clone(), self.chosen.clone());
        Self { definitions, axes, chosen, reads: self.reads.clone(), spent: self.spent.clone(), ..Self::new(facts) }
    }

    /// Any axis but the stages.
    pub fn axis(&self, name: &str) -> Option<AxisName> {
        if name == "tp" || name == "ep" || self.axes.contains_key(name) { AxisName::from(name).ok() } else { None }
    }

    /// Takes in the definitions that are directly in `body`.
    pub fn define(&mut self, body: &'a [Statement], level: Level) -> Result<()> {
        let mut here = HashMap::default();
        for statement in body {
            let Some(key) = defined_name(statement) else { continue };
            if let Some(first) = here.insert(key, statement) {
                return Err(defined_twice(key.1, first, statement));
            }
            if key.0 == Namespace::Value && BUILT_IN_NAMES.contains(&key.1) {
                return Err(err!(Map, "`{}` is a built-in name", key.1).at(&statement.span, "").help("choose another"));
            }
            if let Kind::Axis { default, .. } = &statement.kind {
                self.axes.insert(key.1, default);
            }
            if self.definitions.get(&key).is_none_or(|(old, _)| *old <= level) {
                if let Some((_, old)) = self.definitions.insert(key, (level, statement))
                    && let Kind::Let { value, .. } = &old.kind
                    && is_built_in(&old.span.file.name)
                    && !is_built_in(&statement.span.file.name)
                    && !statement.overrides
                {
                    self.displaced.insert(key.1, value);
                }
                self.cache.get_mut().clear();
            }
        }
        Ok(())
    }

    pub fn definition(&self, namespace: Namespace, name: &str) -> Option<&'a Kind> {
        self.defining_line(namespace, name).map(|statement| &statement.kind)
    }

    pub fn defining_line(&self, namespace: Namespace, name: &str) -> Option<&'a Statement> {
        self.note(namespace, name);
        self.line_of(namespace, name)
    }

    fn line_of(&self, namespace: Namespace, name: &str) -> Option<&'a Statement> {
        // A map with shorter-lived keys can be asked for a shorter-lived name.
        let definitions: &Definitions<'_, 'a> = &self.definitions;
        definitions.get(&(namespace, name)).map(|(_, statement)| *statement)
    }

    fn meaning(&self, namespace: Namespace, name: &str) -> Meaning {
        let choice = self.chosen.get(name).filter(|_| namespace == Namespace::Value);
        (self.line_of(namespace, name).map(std::ptr::from_ref), choice.cloned())
    }

    fn note(&self, namespace: Namespace, name: &str) {
        if let Some(reads) = &mut *self.reads.borrow_mut() {
            reads.note(namespace, name, || self.meaning(namespace, name));
        }
    }

    fn degrees(&self) -> Grid {
        if let Some(reads) = &mut *self.reads.borrow_mut() {
            reads.degrees.get_or_insert(self.facts.degrees);
        }
        self.facts.degrees
    }

    /// Starts anew to note what is looked up.
    pub fn watch(&self) {
        self.watch_after(Reads::default());
    }

    /// The same, where the result of work with those reads is taken over.
    pub fn watch_after(&self, reads: Reads) {
        self.cache.borrow_mut().clear();
        self.reads.replace(Some(reads));
    }

    pub fn reads(&self) -> Reads {
        self.reads.borrow().clone().unwrap_or_default()
    }

    /// Whether the work that made `reads` would go the same way here. The config and settings must be the same.
    pub fn agrees_with(&self, reads: &Reads) -> bool {
        reads.hold(self.facts.degrees, |namespace, name| self.meaning(namespace, name))
    }

    /// It grows whenever a capture or parameter of that name is evaluated.
    pub fn count_of_reads(&self, local: &str) -> usize {
        self.local_reads.borrow().get(local).copied().unwrap_or(0)
    }

    pub fn names(&self, namespace: Namespace) -> impl Iterator<Item = &'a str> {
        self.definitions.keys().filter(move |key| key.0 == namespace).map(|key| key.1)
    }

    pub fn is_defined(&self, name: &str) -> bool {
        BUILT_IN_NAMES.contains(&name)
            || [INFINITY, FOR_MOMENTS, MOVED_CODES].contains(&name)
            || self.definition(Namespace::Value, name).is_some()
            || self.chosen.contains_key(name)
    }

    fn unknown_name(&self, name: &str, locals: &Locals) -> Error {
        let known = self.names(Namespace::Value).chain(self.chosen.keys().map(String::as_str));
        let known = known.chain(locals.iter().map(|(name, _)| name.as_str())).chain(BUILT_IN_NAMES);
        super::names::not_defined(name, known)
    }

    /// Fails once a map has taken too long on a model, which the limits on each of the two alone cannot prevent.
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(steps));
        if self.spent.get() <= limits::FITTING_STEPS {
            return Ok(());
        }
        Err(err!(Usage: TooLarge, "this map is past the limit of {} steps for fitting it to a model", limits::FITTING_STEPS)
            .help("state its choices with --from-set, and write rules that differ only by a number as one, with a capture"))
    }

    pub fn evaluate(&self, expr: &Expr, locals: &Locals) -> Result<Value> {
        self.spend(1)?;
        let depth = self.depth.replace(self.depth.get() + 1);
        self.steps.set(if depth == 0 { 0 } else { self.steps.get() + 1 });
        let result = if depth > 4 * limits::NESTING || self.steps.get() > limits::EVALUATION_STEPS {
            Err(err!(Map, "this expression depends on itself, or is too large"))
        } else {
            self.compute(expr, locals)
        };
        self.depth.set(depth);
        result.map_err(|error| if error.span().is_some() { error } else { self.blame(error, expr) })
    }

    pub fn holds(&self, expr: &Expr, locals: &Locals) -> Result<bool> {
        self.is_true(&self.evaluate(expr, locals)?, expr, locals)
    }

    pub fn integer(&self, expr: &Expr, locals: &Locals) -> Result<i64> {
        let found = self.evaluate(expr, locals)?;
        value::as_integer(&found).ok_or_else(|| {
            self.blame(value::unfit(err!(Map, "expected a whole number, found {found}"), [&found]), expr)
        })
    }

    pub fn size(&self, expr: &Expr, locals: &Locals) -> Result<u64> {
        let found = self.integer(expr, locals)?;
        let size = u64::try_from(found).ok().filter(|size| *size <= limits::ELEMENTS);
        size.ok_or_else(|| self.blame(err!(Map, "{found} is not a possible size"), expr))
    }

    /// Points at `expr`, and says which fields of the config went into it.
    fn blame(&self, error: Error, expr: &Expr) -> Error {
        let missing = self.missing_field(expr, 0);
        match missing.filter(|_| error.code() == Code::NoValue) {
            Some(field) if self.facts.config.is_null() => {
                err!(Map: MissingField, "this needs the model's config, and none was found")
                    .fact("field", "config")
                    .at(&field.span, "")
                    .help("put config.json in or beside the checkpoint, or pass --config FILE")
            }
            Some(field) => {
                let path = field.path_from("config").unwrap_or_default();
                let (name, near) = (&path.join("."), value::near_field(self.facts.config, &path));
                let help = near.map_or("add it to the config, or pass another with --config".into(), |near| {
                    format!("it has `{near}`: is one of the two misspelt?")
                });
                err!(Map: MissingField, "the config has no `{name}`")
                    .fact("field", name)
                    .at(&field.span, "needed here")
                    .help(help)
            }
            None => self.config_behind([expr]).into_iter().fold(error.at(&expr.span, ""), Error::note),
        }
    }

    /// The field of the config that makes `expr`, or one of its operands, null.
    fn missing_field<'e>(&self, expr: &'e Expr, depth: usize) -> Option<&'e Expr>
    where
        'a: 'e,
    {
        let is_null = |expr: &Expr| self.compute_quietly(expr).is_some_and(|found| found.is_null());
        match &*expr.kind {
            _ if depth > limits::NESTING => None,
            ExprKind::Field(..) if expr.path_from("config").is_some() => is_null(expr).then_some(expr),
            ExprKind::Variable(name) => match self.definition(Namespace::Value, name)? {
                Kind::Let { value, .. } => self.missing_field(value, depth + 1),
                _ => None,
            },
            _ => self.missing_field(expr.operands().into_iter().find(|operand| is_null(operand))?, depth + 1),
        }
    }

    /// The value of a name or field that is known without further work.
    fn compute_quietly(&self, expr: &Expr) -> Option<Value> {
        match &*expr.kind {
            ExprKind::Variable(name) => self.cache.borrow().get(name).cloned(),
            _ => Some(value::at(self.facts.config, &expr.path_from("config")?).clone()),
        }
    }

    /// "the config has hidden_size = 32, ...", for the fields that `exprs` depend on.
    pub fn config_behind<'e>(&self, exprs: impl IntoIterator<Item = &'e Expr>) -> Option<String>
    where
        'a: 'e,
    {
        let (mut pending, mut seen, mut fields) =
            (exprs.into_iter().collect::<Vec<_>>(), IndexSet::new(), IndexSet::new());
        while let Some(expr) = pending.pop() {
            if let Some(path) = expr.path_from("config").filter(|path| !path.is_empty()) {
                fields.insert(path);
                continue;
            }
            match &*expr.kind {
                ExprKind::Variable(name) | ExprKind::Call(name, _) if seen.insert(name) => {
                    if let Some(Kind::Let { value, .. }) = self.definition(Namespace::Value, name) {
                        pending.push(value);
                    }
                }
                _ => {}
            }
            pending.extend(expr.operands());
        }
        let mut present = Vec::new();
        for path in fields.iter().rev() {
            let found = value::at(self.facts.config, path);
            if !found.is_null() {
                present.push(format!("{} = {found}", path.join(".")));
            }
        }
        (!present.is_empty()).then(|| format!("the config has {}", text::list(present, 6)))
    }

    fn compute(&self, expr: &Expr, locals: &Locals) -> Result<Value> {
        let of = |operand: &Expr| self.evaluate(operand, locals);
        let all = |operands: &[Expr]| operands.iter().map(of).collect::<Result<Vec<_>>>();
        Ok(match &*expr.kind {
            ExprKind::Literal(value) => value.clone(),
            ExprKind::Variable(name) => self.variable(name, locals)?,
            ExprKind::Text(parts) => value::bounded(all(parts)?.iter().map(value::show).collect::<String>().into())?,
            ExprKind::List(items) => value::bounded(all(items)?.into())?,
            ExprKind::Table(fields) => {
                let fields = fields.iter().map(|(key, value)| Ok((key.clone(), of(value)?)));
                value::bounded(Value::Object(fields.collect::<Result<_>>()?))?
            }
            ExprKind::Comprehension { item, variable, start, end } => {
                let indices = self.integer(start, locals)?..self.integer(end, locals)?;
                let at = |index: i64| self.evaluate(item, &[locals, &[(variable.clone(), index.into())]].concat());
                value::bounded(indices.map(at).collect::<Result<Vec<_>>>()?.into())?
            }
            ExprKind::Field(record, field) => match record.as_variable() {
                Some("config") => self.facts.config[field].clone(),
                Some("args") => self.recorded(field)?,
                _ => of(record)?[field].clone(),
            },
            ExprKind::Index(list, index) => match (of(list)?, of(index)?) {
                (record, Value::String(key)) => record[key].clone(),
                (list, _) => list[usize::try_from(self.integer(index, locals)?).unwrap_or(usize::MAX)].clone(),
            },
            ExprKind::Call(function, arguments) => self.call(function, all(arguments)?)?,
            ExprKind::Not(operand) => (!self.holds(operand, locals)?).into(),
            ExprKind::Negate(operand) => value::binary(&0.into(), "-", &of(operand)?)?,
            ExprKind::Binary(a, operator, b) => self.binary(operator, [a, b], locals)?,
            ExprKind::Conditional { then, condition, otherwise } => {
                of(if self.holds(condition, locals)? { then } else { otherwise })?
            }
        })
    }

    /// A field of `args`, or what stands in for it.
    fn recorded(&self, field: &str) -> Result<Value> {
        let found = &self.facts.args[field];
        if let Some(what) = marked::as_unreadable(found) {
            return Err(err!(Map, "args.{field} holds {what}, which mapc cannot read")
                .help("save it as a plain number, string or list"));
        }
        match self.definition(Namespace::Fallback, field) {
            Some(Kind::Entry(Entry::Fallback { value, .. })) if found.is_null() => self.evaluate(value, &[]),
            _ => Ok(found.clone()),
        }
    }

    /// Goes on as if there were no `args`.
    pub fn forget_args(&mut self) {
        self.facts.args = &Value::Null;
        self.cache.get_mut().clear();
    }

    fn binary(&self, operator: &str, [a, b]: [&Expr; 2], locals: &Locals) -> Result<Value> {
        let mut left = self.evaluate(a, locals)?;
        match operator {
            "or" => return self.either(left, [a, b], locals),
            "and" if self.is_true(&left, a, locals)? => return self.evaluate(b, locals),
            "and" => return Ok(if left.is_null() { left } else { false.into() }),
            _ => {}
        }
        let right = self.evaluate(b, locals)?;
        if right.is_boolean() && ["==", "!="].contains(&operator) {
            left = self.as_flag(&left, a, locals)?.map_or(left, Value::from);
        }
        value::binary(&left, operator, &right)
    }

    pub fn variable(&self, name: &str, locals: &Locals) -> Result<Value> {
        let facts = &self.facts;
        if let Some((_, value)) = locals.iter().rev().find(|(local, _)| local == name) {
            *self.local_reads.borrow_mut().entry(name.into()).or_default() += 1;
            return Ok(value.clone());
        }
        if let Some(value) = self.chosen.get(name) {
            self.note(Namespace::Value, name);
            return Ok(value.clone());
        }
        if let Some(value) = self.cache.borrow().get(name) {
            return Ok(value.clone());
        }
        let value = match (name, self.definition(Namespace::Value, name)) {
            (_, Some(Kind::Option { default, .. })) if facts.settings.contains_key(name) => {
                let given = &facts.settings[name];
                if !given.is_boolean() && self.evaluate(default, &[]).is_ok_and(|default| default.is_boolean()) {
                    return Err(err!(Usage, "the option `{name}` cannot be {given}").help("it takes true or false"));
                }
                given.clone()
            }
            (_, Some(Kind::Option { default, .. })) => self.evaluate(default, &[])?,
            (_, Some(Kind::Axis { default, .. })) => self.degree(name, default)?,
            (_, Some(_)) => self.call(name, vec![])?,
            ("config", _) => facts.config.clone(),
            ("args", _) => facts.args.clone(),
            ("tp", _) => self.degrees().tp.into(),
            ("pp", _) => self.degrees().pp.into(),
            ("ep", _) => self.degrees().ep.into(),
            ("vp", _) => self.degrees().vp.into(),
            ("reading", _) => facts.reading.into(),
            ("writing", _) => (!facts.reading).into(),
            ("store", _) => facts.store.into(),
            ("format", _) => facts.format.into(),
            ("optimizer", _) => facts.optimizer.into(),
            (MOVED_CODES, _) => facts.moved_codes.clone(),
            (FOR_MOMENTS, _) => facts.for_moments.into(),
            (INFINITY, _) => marked::number(f64::INFINITY),
            _ => return Err(self.unknown_name(name, locals)),
        };
        self.cache.borrow_mut().insert(name.into(), value.clone());
        Ok(value)
    }

    fn degree(&self, axis: &str, default: &Expr) -> Result<Value> {
        match self.degrees().degree(axis) {
            Some(stated) => Ok(stated.into()),
            None => self.evaluate(default, &[]),
        }
    }

    fn call(&self, function: &str, arguments: Vec<Value>) -> Result<Value> {
        if let Some(Kind::Let { parameters, value, .. }) = self.definition(Namespace::Value, function) {
            if parameters.len() != arguments.len() {
                return Err(wrong_count(function, parameters.len(), arguments.len()));
            }
            return self.evaluate(value, &parameters.iter().cloned().zip(arguments).collect::<Vec<_>>());
        }
        let tensors = self.facts.listing.map(|listing| &listing.tensors);
        match (function, arguments.as_slice()) {
            ("has", [Value::String(end)]) => {
                Ok(self.facts.listing.is_some_and(|listing| listing.has_name_ending_in(end)).into())
            }
            ("shape", [Value::String(name)]) => {
                Ok(tensors.and_then(|all| all.get(name)?.first()).map(|(_, shape)| shape.to_vec()).into())
            }
            ("given", [Value::String(name)]) => Ok((self.facts.settings.contains_key(name)
                || !value::at(self.facts.given_config, &name.split('.').collect::<Vec<_>>()).is_null())
            .into()),
            ("degree", [Value::String(axis)]) if self.axes.contains_key(axis.as_str()) => {
                self.degree(axis, self.axes[axis.as_str()])
            }
            ("stage_counts", [Value::String(layout), Value::String(symbol)]) => {
                Ok(super::stage_text::counts(layout, symbol)?.into())
            }
            _ if !value::FUNCTIONS.contains(&function) => {
                Err(err!(Map, "there is no function `{function}`").help(text::suggest(function, value::FUNCTIONS)))
            }
            _ => value::call(function, &arguments).ok_or_else(|| {
                value::unfit(err!(Map, "`{function}` cannot take {}", text::list(&arguments, 4)), &arguments)
            }),
        }
    }
}
