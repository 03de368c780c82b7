//! The language's operations, with their arguments evaluated, and their inverses.

use std::fmt;

use serde_json::Value;

use super::arguments::Arguments;
use super::rearrange::Rearrangement;
use super::rule::Rule;
use super::scope::{Locals, Namespace, Scope};
use crate::dtype::DType;
use crate::error::{Error, Result, Span};
use crate::mesh::AxisName;
use crate::syntax::ast::{Expr, ExprKind, Kind, Op};
use crate::tensor::Step;
use crate::text;

/// Each built-in operation with its parameters, in order.
pub const SIGNATURES: [(&str, &[&str]); 18] = [
    ("rename", &[]),
    ("concat", &["dim", "parts", "sizes", "groups", "distinct"]),
    ("split", &["dim", "parts", "sizes", "groups", "distinct"]),
    ("stack", &["index", "dim"]),
    ("unstack", &["index", "dim"]),
    ("same", &[]),
    ("rearrange", &["pattern", "*"]),
    ("transpose", &["dim0", "dim1"]),
    ("reorder", &["dim", "order", "groups"]),
    ("reshape", &["to", "from"]),
    ("trim", &["dim", "to", "from", "multiple"]),
    ("pad", &["dim", "to", "from", "multiple"]),
    ("drop", &["restore", "lost", "dtype"]),
    ("omit", &[]),
    ("cast", &["to", "from"]),
    ("stored_as", &["dtype"]),
    ("add", &["value"]),
    ("scale", &["factor"]),
];
pub const JOINS: [&str; 5] = ["concat", "split", "stack", "unstack", "same"];
const MOST_OPERATIONS: usize = 256;

/// What the several tensors of a join or a division are.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Along {
    Tuple,
    Axis(AxisName),
    Pp,
    Index(String),
}

impl fmt::Display for Along {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tuple => "the tuple",
            Self::Axis(name) => name,
            Self::Pp => "pp",
            Self::Index(name) => name,
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Parts {
    Unstated,
    Count(u64),
    Proportions(Vec<u64>),
    Sizes(Vec<u64>),
}

impl Parts {
    pub fn count(&self) -> Option<u64> {
        match self {
            Self::Unstated => None,
            Self::Count(count) => Some(*count),
            Self::Proportions(each) | Self::Sizes(each) => Some(each.len() as u64),
        }
    }
}

/// How several tensors relate to the one that they make up.
#[derive(Debug, Clone, PartialEq)]
pub enum Joint {
    /// End to end along `dim`, within each of `groups`. With more tensors than `distinct`, neighbours are replicas.
    Concat {
        dim: i64,
        groups: u64,
        /// Nothing, one for all members of the tuple, or one for each.
        distinct: Vec<u64>,
    },
    Stack {
        dim: i64,
    },
    Same,
}

impl Joint {
    /// As it is for each member of a tuple.
    pub fn for_members(&self, members: usize) -> Result<Vec<Self>> {
        match *self {
            Self::Concat { dim, groups, ref distinct } if distinct.len() > 1 => {
                if distinct.len() != members {
                    let error =
                        err!(Map, "`distinct` has {} numbers, for {}", distinct.len(), text::count(members, "tensor"));
                    return Err(error.help("a list is for the members of a tuple that `split` has made, over an axis"));
                }
                Ok(distinct.iter().map(|&own| Self::Concat { dim, groups, distinct: vec![own] }).collect())
            }
            _ => Ok(vec![self.clone(); members]),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Padding {
    pub dim: i64,
    pub short: Option<u64>,
    pub long: Option<u64>,
    pub multiple: Option<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Operation {
    Join(Along, Joint, Parts),
    Divide(Along, Joint, Parts),
    Rearrange(Rearrangement),
    Transpose(i64, i64),
    /// Block `k` of the result is block `order[k]`, within each of `groups`.
    Reorder {
        dim: i64,
        order: Vec<usize>,
        groups: u64,
    },
    Reshape {
        from: Option<Vec<i64>>,
        to: Option<Vec<i64>>,
    },
    Trim(Padding),
    Pad(Padding),
    Apply(Step),
    /// The rule's left side has this dtype. On the way there it is a cast, and otherwise it changes nothing.
    StoredAs {
        dtype: DType,
        is_writing: bool,
    },
    /// With the value to write on the way back, if any.
    Drop {
        restore: Option<Value>,
        /// What to say if the tensor has other values than `restore`.
        lost: Option<String>,
        /// That of the restored tensor, if it is not to follow the weights'.
        dtype: Option<DType>,
    },
}

impl Operation {
    pub fn inverse(self) -> Self {
        match self {
            Self::Join(along, joint, parts) => Self::Divide(along, joint, parts),
            Self::Divide(along, joint, parts) => Self::Join(along, joint, parts),
            Self::Rearrange(pattern) => Self::Rearrange(pattern.inverse()),
            Self::Reorder { dim, order, groups } => {
                Self::Reorder { dim, order: crate::view::inverse_order(&order), groups }
            }
            Self::Reshape { from, to } => Self::Reshape { from: to, to: from },
            Self::Trim(padding) => Self::Pad(padding),
            Self::Pad(padding) => Self::Trim(padding),
            Self::Apply(step) => Self::Apply(step.inverse()),
            Self::StoredAs { dtype, is_writing } => Self::StoredAs { dtype, is_writing: !is_writing },
            Self::Transpose(..) | Self::Drop { .. } => self,
        }
    }
}

/// An operation, where the rule calls for it, and where it is spelled out if that is elsewhere.
#[derive(Debug, Clone)]
pub struct Located<'a> {
    pub operation: Operation,
    /// The members of the tuple that it is for, if not all.
    pub only: Option<Vec<usize>>,
    pub call: &'a Span,
    pub definition: &'a Span,
}

impl Located<'_> {
    pub fn blame(&self, error: Error) -> Error {
        let error = error.at(self.call, "");
        if self.call == self.definition { error } else { error.at(self.definition, "defined here") }
    }
}

/// What can be told about a rule's operations without evaluating anything.
#[derive(Default)]
pub struct Outline {
    pub drops: bool,
    /// Whether what it drops is on its right side.
    pub omits: bool,
    /// Whether the members of a tuple meet.
    pub regroups: bool,
    count: usize,
}

pub fn outline<'a>(ops: &[&'a Op], scope: &Scope<'a>) -> Result<Outline> {
    fn visit<'a>(op: &'a Op, scope: &Scope<'a>, outline: &mut Outline) -> Result<()> {
        outline.count += 1;
        if outline.count > MOST_OPERATIONS {
            return Err(err!(Map, "`{}` uses itself, or is too long", op.name.text).at(&op.span, ""));
        }
        Arguments::bind(op, &parameters(op, scope)?, scope, &[])?;
        match (scope.definition(Namespace::Op, &op.name.text), op.name.text.as_str(), &op.over) {
            (None, name, over) if JOINS.contains(&name) => {
                let has_index = op.name.text.ends_with("stack")
                    && op.arguments.iter().any(|a| a.name.as_ref().is_none_or(|n| n.text == "index"));
                outline.regroups |= over.is_none() && !has_index;
            }
            (_, name, Some(axis)) => {
                let help = "only concat, split, stack, unstack and same work over an axis";
                return Err(err!(Map, "`{name}` takes no `over`").at(&axis.span, "").help(help));
            }
            (Some(Kind::Op { ops, .. }), ..) if ops.iter().any(|inner| !inner.only.is_empty()) => {
                return Err(
                    err!(Map, "`on` belongs in a rule, not in the definition of `{}`", op.name.text).at(&op.span, "")
                );
            }
            (Some(Kind::Op { ops, .. }), ..) => ops.iter().try_for_each(|inner| visit(inner, scope, outline))?,
            (_, name @ ("drop" | "omit"), _) if op.condition.is_some() => {
                return Err(err!(Map, "`{name}` takes no `if`").at(&op.span, "").help("put the rule under `if ...:`"));
            }
            (_, "omit", _) => (outline.drops, outline.omits) = (true, true),
            (_, name, _) => outline.drops |= name == "drop",
        }
        Ok(())
    }
    let mut outline = Outline::default();
    ops.iter().try_for_each(|op| visit(op, scope, &mut outline))?;
    Ok(outline)
}

fn parameters<'a>(op: &Op, scope: &Scope<'a>) -> Result<Vec<&'a str>> {
    let name = op.name.text.as_str();
    if let Some(Kind::Op { parameters, .. }) = scope.definition(Namespace::Op, name) {
        return Ok(parameters.iter().map(String::as_str).collect());
    }
    SIGNATURES.iter().find(|(known, _)| *known == name).map(|(_, parameters)| parameters.to_vec()).ok_or_else(|| {
        let known = SIGNATURES.iter().map(|(name, _)| *name).chain(scope.names(Namespace::Op));
        err!(Map: UndefinedName, "there is no operation `{name}`")
            .fact("name", name)
            .at(&op.name.span, "")
            .help(text::suggest(name, known))
    })
}

pub fn join_with_on() -> Error {
    let help = "where members differ in how ranks repeat them, give each its own number: distinct=[heads, kv, kv]";
    err!(Map, "joins and divisions take no `on`").help(help)
}

/// Evaluates a rule's operations, which [`outline`] has accepted.
pub fn resolve<'a>(rule: &Rule<'a>, scope: &Scope<'a>, locals: &Locals) -> Result<Vec<Located<'a>>> {
    let (left, right) = (rule.left.len(), rule.right.len());
    let mut resolved = Vec::new();
    for (op, only) in rule.ops.iter().zip(&rule.only) {
        let first = resolved.len();
        inline(op, &op.span, scope, locals, &mut resolved)?;
        resolved[first..].iter_mut().for_each(|located| located.only = only.clone());
    }
    // Each join learns how many tensors it takes, so that its inverse knows how many to make.
    let (mut members, mut last_parts) = (left as u64, Parts::Count(left as u64));
    for located in &mut resolved {
        let fault = match &mut located.operation {
            Operation::Join(..) | Operation::Divide(..) if located.only.is_some() => Some(join_with_on()),
            Operation::StoredAs { .. } if located.only.is_some() => {
                Some(err!(Map, "`stored_as` takes no `on`").help("give that tensor a rule of its own"))
            }
            _ if located.only.iter().flatten().any(|member| members == 1 || *member as u64 >= members) => {
                Some(err!(Map, "the members that `on` names are not apart at this point"))
            }
            Operation::Divide(Along::Tuple, _, parts) if members == 1 => {
                if *parts == Parts::Unstated {
                    *parts = Parts::Count(right as u64);
                }
                members = parts.count().unwrap_or(1);
                last_parts =
                    if let Parts::Sizes(sizes) = parts { Parts::Proportions(sizes.clone()) } else { parts.clone() };
                (members < 2).then(|| err!(Map, "cannot tell how many parts to make").help("add parts=N, or `over tp`"))
            }
            Operation::Divide(Along::Tuple, ..) => {
                Some(err!(Map, "a tuple cannot be divided again").help("join it first"))
            }
            Operation::Join(Along::Tuple, _, parts) => {
                if *parts == Parts::Unstated {
                    *parts = last_parts.clone();
                }
                match (std::mem::replace(&mut members, 1), parts.count()) {
                    (1, _) => Some(
                        err!(Map, "there is only one tensor to join").help("to join the ranks' shards, add `over tp`"),
                    ),
                    (members, Some(count)) if count != members => {
                        Some(err!(Map, "this joins {members} tensors, not {count}"))
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        if let Some(fault) = fault {
            return Err(located.blame(fault));
        }
    }
    if members != right as u64 && right > 0 {
        bail!(Map, "the operations give {}, and the target names {right}", text::count(members as usize, "tensor"));
    }
    Ok(resolved)
}

/// Refuses a built-in operation whose arguments name nothing, and are wrong.
pub fn check_constant<'a>(op: &'a Op, scope: &Scope<'a>) -> Result<()> {
    let is_name = &mut |expr: &Expr| matches!(*expr.kind, ExprKind::Variable(_) | ExprKind::Call(..));
    let has_names = op.arguments.iter().any(|argument| argument.value.any(is_name));
    if has_names || scope.definition(Namespace::Op, &op.name.text).is_some() {
        return Ok(());
    }
    built_in(op, &Arguments::bind(op, &parameters(op, scope)?, scope, &[])?, scope).map(drop)
}

fn inline<'a>(
    op: &'a Op,
    call: &'a Span,
    scope: &Scope<'a>,
    locals: &Locals,
    resolved: &mut Vec<Located<'a>>,
) -> Result<()> {
    if !op.condition.as_ref().map_or(Ok(true), |condition| scope.holds(condition, locals))? {
        return Ok(());
    }
    let arguments = Arguments::bind(op, &parameters(op, scope)?, scope, locals)?;
    if let Some(Kind::Op { parameters, ops, .. }) = scope.definition(Namespace::Op, &op.name.text) {
        let bind = |name: &String| Ok((name.clone(), arguments.required(name, Arguments::value)?));
        let locals = parameters.iter().map(bind).collect::<Result<Vec<_>>>()?;
        return ops.iter().try_for_each(|inner| inline(inner, call, scope, &locals, resolved));
    }
    let operation = built_in(op, &arguments, scope).map_err(|error| error.or_at(&op.span))?;
    resolved.extend(operation.map(|operation| Located { operation, only: None, call, definition: &op.span }));
    Ok(())
}

fn built_in(op: &Op, arguments: &Arguments, scope: &Scope) -> Result<Option<Operation>> {
    let name = op.name.text.as_str();
    let along = match op.over.as_ref().map(|axis| axis.text.as_str()).or(arguments.word("index")?) {
        None => Along::Tuple,
        Some("pp") => Along::Pp,
        Some(name) => scope.axis(name).map_or_else(|| Along::Index(name.into()), Along::Axis),
    };
    let dim = || arguments.required("dim", Arguments::integer);
    let forward = match name {
        "rename" | "omit" => return Ok(None),
        "concat" | "split" => {
            let groups = arguments.count("groups")?.unwrap_or(1);
            let distinct = match arguments.value("distinct")? {
                Some(Value::Array(_)) => arguments.required("distinct", Arguments::counts)?,
                _ => arguments.count("distinct")?.into_iter().collect(),
            };
            let parts = match (arguments.value("parts")?, arguments.counts("sizes")?) {
                (Some(_), Some(_)) => bail!(Map, "give `parts` or `sizes`, not both"),
                (Some(Value::Array(_)), _) => Parts::Proportions(arguments.required("parts", Arguments::counts)?),
                (Some(_), _) => Parts::Count(arguments.required("parts", Arguments::count)?),
                (None, sizes) => sizes.map_or(Parts::Unstated, Parts::Sizes),
            };
            Operation::Join(along, Joint::Concat { dim: dim()?, groups, distinct }, parts)
        }
        "stack" | "unstack" => {
            Operation::Join(along, Joint::Stack { dim: arguments.integer("dim")?.unwrap_or(0) }, Parts::Unstated)
        }
        "same" => Operation::Join(along, Joint::Same, Parts::Unstated),
        "rearrange" => {
            let pattern = super::value::show(&arguments.required("pattern", Arguments::value)?);
            Operation::Rearrange(Rearrangement::parse(&pattern, arguments.other_counts()?)?)
        }
        "transpose" => {
            Operation::Transpose(arguments.integer("dim0")?.unwrap_or(-2), arguments.integer("dim1")?.unwrap_or(-1))
        }
        "reorder" => {
            let order: Vec<usize> =
                arguments.required("order", Arguments::integers)?.into_iter().map(|block| block as usize).collect();
            let mut sorted = order.clone();
            sorted.sort_unstable();
            if order.is_empty() || !sorted.into_iter().eq(0..order.len()) {
                bail!(Map, "`order` must have each block's number once, counting from 0");
            }
            Operation::Reorder { dim: dim()?, order, groups: arguments.count("groups")?.unwrap_or(1) }
        }
        "reshape" => Operation::Reshape {
            from: arguments.integers("from")?,
            to: Some(arguments.required("to", Arguments::integers)?),
        },
        "trim" | "pad" => {
            let (to, from) = (arguments.count("to")?, arguments.count("from")?);
            let (short, long) = if name == "trim" { (to, from) } else { (from, to) };
            Operation::Trim(Padding { dim: dim()?, short, long, multiple: arguments.count("multiple")? })
        }
        "drop" => {
            let (restore, lost) = (arguments.value("restore")?, arguments.value("lost")?);
            if lost.is_some() && restore.as_ref().is_none_or(Value::is_null) {
                bail!(Map, "`lost` needs the harmless values, as `restore`");
            }
            Operation::Drop { restore, lost: lost.as_ref().map(super::value::show), dtype: arguments.dtype("dtype")? }
        }
        "cast" => Operation::Apply(Step::Cast {
            from: arguments.dtype("from")?,
            to: Some(arguments.required("to", Arguments::dtype)?),
        }),
        "stored_as" => Operation::StoredAs { dtype: arguments.required("dtype", Arguments::dtype)?, is_writing: false },
        "add" => Operation::Apply(Step::Add(arguments.required("value", Arguments::number)?)),
        _ => match arguments.required("factor", Arguments::number)? {
            0.0 => bail!(Map, "scaling by zero cannot be undone"),
            factor => Operation::Apply(Step::Multiply(factor)),
        },
    };
    Ok(Some(if matches!(name, "split" | "unstack" | "pad") { forward.inverse() } else { forward }))
}
