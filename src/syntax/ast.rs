//! The syntax tree of a `.map` file.

use std::sync::Arc;

use serde_json::Value;

use crate::error::{Error, Span};

#[derive(Debug, Clone)]
pub struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub struct File {
    pub imports: Vec<Name>,
    /// The definitions outside any map or layout.
    pub definitions: Vec<Statement>,
    pub layouts: Vec<Layout>,
    pub maps: Vec<Map>,
}

#[derive(Debug, Clone)]
pub struct Layout {
    pub name: Name,
    pub extends: Option<Parent>,
    pub body: Vec<Statement>,
}

#[derive(Debug, Clone)]
pub struct Map {
    pub left: Name,
    pub right: Name,
    pub extends: Option<Parent>,
    pub body: Vec<Statement>,
    pub span: Span,
}

/// What follows `extends`.
#[derive(Debug, Clone)]
pub struct Parent {
    pub name: Name,
    /// What `config` means to the parent, if not the same as to the child.
    pub config: Option<Expr>,
}

#[derive(Debug, Clone)]
pub struct Parameter {
    pub name: String,
    pub default: Option<Expr>,
}

#[derive(Debug, Clone)]
pub struct Statement {
    pub kind: Kind,
    /// Whether it is a definition that says `override`.
    pub overrides: bool,
    pub span: Span,
}

#[derive(Debug, Clone)]
pub enum Kind {
    Let {
        name: Name,
        parameters: Vec<String>,
        value: Expr,
    },
    Option {
        name: Name,
        default: Expr,
    },
    Op {
        name: Name,
        parameters: Vec<String>,
        ops: Vec<Op>,
    },
    Alias {
        name: Name,
        pattern: Pattern,
    },
    Part {
        name: Name,
        /// A part with a list of parameters, even an empty one, is a block and has a scope of its own.
        parameters: Option<Vec<Parameter>>,
        body: Vec<Statement>,
    },
    Use {
        name: Name,
        arguments: Vec<Argument>,
    },
    /// What resolving puts in place of a `use`: the part's lines.
    Inlined(Vec<Statement>),
    /// What resolving puts in place of a line that it cannot resolve. It is an error only if it is reached.
    Fault(Error),
    If {
        condition: Expr,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    Choose {
        name: Name,
        variants: Vec<Variant>,
    },
    OnStage {
        /// A stage's number or a list of them. Negative ones count from the end.
        stages: Expr,
        body: Vec<Statement>,
    },
    Require {
        condition: Expr,
        message: Expr,
    },
    Warn(Expr),
    Recognise(Expr),
    Evidence(Expr),
    Store(Name),
    Stages(Vec<Argument>),
    Axis {
        name: Name,
        default: Expr,
    },
    Grid(Vec<Name>),
    CopyTies,
    Empty(Pattern),
    Record {
        /// What `args` must be like to be this framework's.
        condition: Option<Expr>,
        body: Vec<Statement>,
    },
    Entry(Entry),
    /// A field of the input's config that is known to be untrue, and the warning about it.
    Correct {
        target: Expr,
        value: Expr,
        message: Expr,
    },
    /// Outside a record, each side is just a field.
    Link {
        config: Expr,
        args: Expr,
    },
    Assign {
        target: Expr,
        value: Expr,
    },
    /// A shared prefix, and operations that come before those of every rule in it.
    Prefix {
        left: Pattern,
        right: Option<Pattern>,
        ops: Vec<Op>,
        body: Vec<Statement>,
    },
    Rule {
        left: Pattern,
        right: Option<Pattern>,
        ops: Vec<Op>,
    },
    Tensor {
        pattern: Pattern,
        shape: Vec<Expr>,
        rotary: Option<Expr>,
        dtype: Option<Name>,
    },
    Tie {
        pattern: Pattern,
        owner: Pattern,
    },
}

impl Statement {
    pub fn new(kind: Kind, span: Span) -> Self {
        Self { kind, overrides: false, span }
    }
}

/// A line of a record.
#[derive(Debug, Clone)]
pub enum Entry {
    TwoWay {
        config: Expr,
        args: Expr,
    },
    OneWay {
        target: Expr,
        value: Expr,
    },
    /// What stands in for a field that `args` lacks.
    Fallback {
        field: Name,
        value: Expr,
    },
    /// Fields, each with the one value that it may have. Without one, it must be unset.
    Fixed(Vec<(Expr, Option<Expr>)>),
    Ignore {
        within: Expr,
        globs: Vec<String>,
    },
}

#[derive(Debug, Clone)]
pub struct Variant {
    pub name: Name,
    pub preferred_if: Option<Expr>,
    pub body: Vec<Statement>,
}

#[derive(Debug, Clone)]
pub struct Pattern {
    pub parts: Vec<Part>,
    pub span: Span,
}

#[derive(Debug, Clone)]
pub enum Part {
    Literal(String),
    Alias(Name),
    Rest,
    Tuple(Vec<String>),
    Range {
        capture: String,
        start: Expr,
        end: Expr,
        placement: Option<Placement>,
    },
    Words {
        capture: String,
        words: Vec<String>,
    },
    AnyWord(String),
    Placed {
        capture: String,
        offset: Option<Expr>,
        placement: Placement,
    },
    /// A capture, a capture plus a number, or a value: it depends on what is defined.
    Braces(Expr),
}

#[derive(Debug, Clone)]
pub struct Placement {
    pub axis: Name,
    /// Whether the numbers restart on each of its ranks.
    pub local: bool,
}

#[derive(Debug, Clone)]
pub struct Op {
    pub name: Name,
    pub arguments: Vec<Argument>,
    pub over: Option<Name>,
    /// The members of the tuple that it is for. Empty means all.
    pub only: Vec<Name>,
    pub condition: Option<Expr>,
    pub span: Span,
}

#[derive(Debug, Clone)]
pub struct Argument {
    pub name: Option<Name>,
    pub value: Expr,
}

#[derive(Debug, Clone)]
pub struct Expr {
    pub kind: Arc<ExprKind>,
    pub span: Span,
}

#[derive(Debug, Clone)]
pub enum ExprKind {
    Literal(Value),
    Variable(String),
    /// Pieces of a string, to be printed and joined.
    Text(Vec<Expr>),
    List(Vec<Expr>),
    Comprehension {
        item: Expr,
        variable: String,
        start: Expr,
        end: Expr,
    },
    Table(Vec<(String, Expr)>),
    Field(Expr, String),
    Index(Expr, Expr),
    Call(String, Vec<Expr>),
    Not(Expr),
    Negate(Expr),
    Binary(Expr, String, Expr),
    Conditional {
        then: Expr,
        condition: Expr,
        otherwise: Expr,
    },
}
