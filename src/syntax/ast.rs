//! The syntax tree of a `.map` file.

use serde_json::Value;

use crate::error::Span;

#[derive(Debug, Clone)]
pub struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub struct File {
    pub imports: Vec<Name>,
    /// `let`, `op` and `part` definitions outside any map or layout.
    pub definitions: Vec<Statement>,
    pub layouts: Vec<Layout>,
    pub maps: Vec<Map>,
}

#[derive(Debug)]
pub struct Layout {
    pub name: Name,
    pub extends: Option<Name>,
    pub body: Vec<Statement>,
}

#[derive(Debug)]
pub struct Map {
    pub left: Name,
    pub right: Name,
    pub extends: Option<Name>,
    pub body: Vec<Statement>,
    pub span: Span,
}

#[derive(Debug)]
pub struct Statement {
    pub kind: Kind,
    pub span: Span,
}

#[derive(Debug)]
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
        body: Vec<Statement>,
    },
    Use(Name),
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
        end: StageEnd,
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
    CopyTies,
    Empty(Pattern),
    Link {
        config: String,
        args: String,
    },
    Assign {
        record: Record,
        field: String,
        value: Expr,
    },
    /// A shared prefix, and operations that come before those of every rule in it.
    Block {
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
    },
    Tie {
        pattern: Pattern,
        owner: Pattern,
    },
}

impl Statement {
    /// The lists of statements nested in this one.
    pub fn bodies(&self) -> Vec<&[Statement]> {
        match &self.kind {
            Kind::Part { body, .. } | Kind::OnStage { body, .. } | Kind::Block { body, .. } => vec![body],
            Kind::If { then, otherwise, .. } => vec![then, otherwise],
            Kind::Choose { variants, .. } => variants.iter().map(|variant| variant.body.as_slice()).collect(),
            _ => vec![],
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Record {
    Config,
    Args,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StageEnd {
    First,
    Last,
}

#[derive(Debug)]
pub struct Variant {
    pub name: Name,
    pub preferred_if: Option<Expr>,
    pub body: Vec<Statement>,
}

#[derive(Debug)]
pub struct Pattern {
    pub parts: Vec<Part>,
    pub span: Span,
}

#[derive(Debug)]
pub enum Part {
    Literal(String),
    Alias(Name),
    Rest,
    Tuple(Vec<String>),
    Range {
        capture: String,
        start: Expr,
        end: Expr,
    },
    Words {
        capture: String,
        words: Vec<String>,
    },
    AnyWord(String),
    Placed {
        capture: String,
        offset: Option<Expr>,
        local: bool,
        axis: Name,
    },
    /// A capture, a capture plus a number, or a value: it depends on what is defined.
    Braces(Expr),
}

#[derive(Debug)]
pub struct Op {
    pub name: Name,
    pub arguments: Vec<Argument>,
    pub over: Option<Name>,
    /// The members of the tuple that it is for. Empty means all.
    pub only: Vec<Name>,
    pub condition: Option<Expr>,
    pub span: Span,
}

#[derive(Debug)]
pub struct Argument {
    pub name: Option<Name>,
    pub value: Expr,
}

#[derive(Debug)]
pub struct Expr {
    pub kind: Box<ExprKind>,
    pub span: Span,
}

#[derive(Debug)]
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

impl Expr {
    pub fn operands(&self) -> Vec<&Expr> {
        match &*self.kind {
            ExprKind::Literal(_) | ExprKind::Variable(_) => vec![],
            ExprKind::Text(items) | ExprKind::List(items) | ExprKind::Call(_, items) => items.iter().collect(),
            ExprKind::Comprehension { item, start, end, .. } => vec![item, start, end],
            ExprKind::Table(fields) => fields.iter().map(|(_, value)| value).collect(),
            ExprKind::Field(of, _) | ExprKind::Not(of) | ExprKind::Negate(of) => vec![of],
            ExprKind::Index(a, b) | ExprKind::Binary(a, _, b) => vec![a, b],
            ExprKind::Conditional { then, condition, otherwise } => vec![then, condition, otherwise],
        }
    }

    pub fn as_variable(&self) -> Option<&str> {
        if let ExprKind::Variable(name) = &*self.kind { Some(name) } else { None }
    }

    /// Whether `test` holds for this expression or any inside it.
    pub fn any(&self, test: &mut impl FnMut(&Expr) -> bool) -> bool {
        test(self) || self.operands().iter().any(|operand| operand.any(test))
    }
}
