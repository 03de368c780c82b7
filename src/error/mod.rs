//! Errors and warnings as data. Rendering, through miette, comes last.

mod code;
mod render;
mod span;

use std::fmt;
use std::path::Path;

use serde::{Serialize, Serializer};
use serde_json::Value;

pub use code::Code;
pub(crate) use render::{is_unprintable, printable};
pub use span::Label;
pub(crate) use span::{SourceFile, Span};

/// The result of any mapc call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an [`Error`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The options or arguments cannot be honoured.
    Usage,
    /// A map, plan or config is faulty, or does not fit the tensors.
    Map,
    /// A checkpoint is damaged or incomplete.
    Checkpoint,
    /// Storage failed.
    Io,
    /// A GPU or its driver failed or is missing.
    Device,
    /// Another process did not do its part in time.
    Timeout,
    /// The caller asked to stop.
    Interrupted,
}

/// One fault or warning: what is wrong, where, and what to do next.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnostic {
    /// What it is about.
    pub code: Code,
    /// The names and numbers in it, as its [`Code`] lists them.
    pub facts: serde_json::Map<String, Value>,
    /// The cause, in one sentence.
    pub message: String,
    /// Sentences that support it.
    pub notes: Vec<String>,
    /// The next step.
    pub help: Option<String>,
    /// Whether work went on in spite of it.
    pub is_warning: bool,
    #[serde(rename = "spans", serialize_with = "serialize_labels")]
    pub(crate) labels: Vec<(Span, String)>,
}

impl Diagnostic {
    pub(crate) fn warning(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_warning: true, ..Self::default() }
    }

    /// The places in maps that it points at.
    pub fn spans(&self) -> Vec<Label> {
        self.labels.iter().map(Label::new).collect()
    }

    pub(crate) fn coded(self, code: Code) -> Self {
        Self { code, ..self }
    }
}

fn serialize_labels<S: Serializer>(labels: &[(Span, String)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(labels.iter().map(Label::new))
}

/// Why mapc refused or failed. It holds every fault found, not only the first.
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    diagnostics: Vec<Diagnostic>,
}

impl Error {
    /// An error with one diagnostic.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            diagnostics: vec![Diagnostic { code: kind.into(), message: message.into(), ..Diagnostic::default() }],
        }
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The faults, and any warnings that were found with them.
    pub fn diagnostics(&self) -> &[Diagnostic] {
        &self.diagnostics
    }

    pub(crate) fn io(action: &str, path: &Path, error: std::io::Error) -> Self {
        use std::io::ErrorKind::{NotFound, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let help = match error.kind() {
            NotFound => "check the path; a symbolic link may point to a file that is gone",
            PermissionDenied | ReadOnlyFilesystem => "check the permissions, or choose another place",
            StorageFull | QuotaExceeded => "free some space, or choose another place with -o",
            _ => "check the storage and run again",
        };
        Self::new(ErrorKind::Io, format!("cannot {action} {}: {error}", path.display())).help(help)
    }

    pub(crate) fn message(&self) -> &str {
        &self.diagnostics[0].message
    }

    pub(crate) fn code(&self) -> Code {
        self.diagnostics[0].code
    }

    pub(crate) fn coded(mut self, code: Code) -> Self {
        self.diagnostics[0].code = code;
        self
    }

    pub(crate) fn fact(mut self, name: &str, value: impl Serialize) -> Self {
        self.diagnostics[0].facts.insert(name.into(), serde_json::json!(value));
        self
    }

    /// Whether the two are one cause, met at different places.
    pub(crate) fn has_cause_of(&self, other: &Self) -> bool {
        let (own, other) = (&self.diagnostics[0], &other.diagnostics[0]);
        if own.facts.is_empty() {
            let place = |diagnostic: &Diagnostic| diagnostic.labels.first().map(|(span, _)| span.clone());
            return own.message == other.message && place(own) == place(other);
        }
        own.code == other.code && own.facts == other.facts
    }

    pub(crate) fn help(mut self, help: impl Into<String>) -> Self {
        self.diagnostics[0].help = Some(help.into());
        self
    }

    pub(crate) fn help_or_keep(self, help: Option<String>) -> Self {
        help.into_iter().fold(self, Self::help)
    }

    pub(crate) fn note(mut self, note: impl Into<String>) -> Self {
        self.diagnostics[0].notes.push(note.into());
        self
    }

    pub(crate) fn at(mut self, span: &Span, label: impl Into<String>) -> Self {
        self.diagnostics[0].labels.push((span.clone(), label.into()));
        self
    }

    /// Points at `span`, unless a deeper cause has been pointed at already.
    pub(crate) fn or_at(self, span: &Span) -> Self {
        if self.span().is_some() { self } else { self.at(span, "") }
    }

    pub(crate) fn span(&self) -> Option<&Span> {
        self.diagnostics[0].labels.first().map(|(span, _)| span)
    }

    pub(crate) fn context(mut self, context: impl fmt::Display) -> Self {
        self.diagnostics[0].message = format!("{context}: {}", self.diagnostics[0].message);
        self
    }

    /// Puts the subject in front of a message that is only a predicate.
    pub(crate) fn about(mut self, subject: &str) -> Self {
        self.diagnostics[0].message = format!("{subject} {}", self.diagnostics[0].message);
        self
    }

    pub(crate) fn with(mut self, more: impl IntoIterator<Item = Diagnostic>) -> Self {
        self.diagnostics.extend(more);
        self
    }

    pub(crate) fn into_warning(mut self) -> Diagnostic {
        let code = if self.code() == self.kind.into() { Code::Notice } else { self.code() };
        Diagnostic { code, is_warning: true, ..self.diagnostics.swap_remove(0) }
    }

    /// Fails with all of `errors` as one, if there are any.
    pub(crate) fn all(errors: impl IntoIterator<Item = Self>) -> Result<()> {
        errors.into_iter().reduce(|all, next| all.with(next.diagnostics)).map_or(Ok(()), Err)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rendered: Vec<String> = self.diagnostics.iter().map(|diagnostic| diagnostic.render(false)).collect();
        f.write_str(rendered.join("\n").trim_end())
    }
}

impl std::error::Error for Error {}

/// `err!(Kind, "format", ...)` builds an [`Error`], and `err!(Kind: Code, "format", ...)` one with a narrower code.
macro_rules! err {
    ($kind:ident: $code:ident, $($format:tt)*) => {
        err!($kind, $($format)*).coded($crate::error::Code::$code)
    };
    ($kind:ident, $($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)*))
    };
}

/// `bail!(Kind, "format", ...)` returns one.
macro_rules! bail {
    ($($arguments:tt)*) => { return Err(err!($($arguments)*)) };
}
