//! Errors and warnings as data. Rendering, through miette, comes last.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use miette::{GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, NamedSource, Severity};
use serde::{Deserialize, Serialize};

/// Of a message or an excerpt, in bytes. Names and maps may be far longer.
const LONGEST_LINE: usize = 2000;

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

/// The text of one `.map` file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceFile {
    pub name: String,
    pub text: String,
}

/// A range of bytes in a `.map` file.
#[derive(Clone)]
pub(crate) struct Span {
    pub file: Arc<SourceFile>,
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn text(&self) -> &str {
        &self.file.text[self.start..self.end]
    }

    /// Whether its lines are short enough to show.
    fn is_quotable(&self) -> bool {
        let (before, after) = (&self.file.text[..self.start], &self.file.text[self.end..]);
        let margins = before.rsplit('\n').take(1).chain(after.split('\n').take(1));
        margins.map(str::len).sum::<usize>() + self.text().len() <= LONGEST_LINE
    }

    pub fn location(&self) -> String {
        format!("{}:{}", self.file.name, 1 + self.file.text[..self.start].matches('\n').count())
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.file, &other.file) && (self.start, self.end) == (other.start, other.end)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.location())
    }
}

/// One fault or warning: what is wrong, where, and what to do next.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The cause, in one sentence.
    pub message: String,
    /// Facts that support it.
    pub notes: Vec<String>,
    /// The next step.
    pub help: Option<String>,
    /// Whether work went on in spite of it.
    pub is_warning: bool,
    #[serde(skip)]
    pub(crate) labels: Vec<(Span, String)>,
}

impl Diagnostic {
    pub(crate) fn warning(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_warning: true, ..Self::default() }
    }

    /// The text for a terminal, with an excerpt of the map where there is one.
    pub fn render(&self, colour: bool) -> String {
        let file = self.labels.first().map(|(span, _)| &span.file);
        let (near, far): (Vec<_>, Vec<_>) = self
            .labels
            .iter()
            .partition(|(span, _)| span.is_quotable() && file.is_some_and(|file| Arc::ptr_eq(file, &span.file)));
        let printable = |text: &str| match text.floor_char_boundary(LONGEST_LINE) {
            end if end < text.len() => printable(&text[..end]) + "...",
            _ => printable(text),
        };
        let mut lines = vec![printable(&self.message)];
        lines.extend(self.notes.iter().map(|note| printable(note)));
        lines.extend(
            far.iter()
                .map(|(span, label)| printable(format!("{}: {label}", span.location()).trim_end_matches([':', ' ']))),
        );

        let labels = near.iter().map(|(span, label)| {
            LabeledSpan::new(Some(printable(label)).filter(|text| !text.is_empty()), span.start, span.end - span.start)
        });
        let mut diagnostic = MietteDiagnostic::new(lines.join("\n"))
            .with_severity(if self.is_warning { Severity::Warning } else { Severity::Error })
            .with_labels(labels);
        diagnostic.help = self.help.as_deref().map(printable);
        let mut report = miette::Report::new(diagnostic);
        if let Some(file) = file {
            report = report.with_source_code(NamedSource::new(printable(&file.name), file.text.clone()));
        }

        let mut theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        (theme.characters.error, theme.characters.warning) = ("error:".into(), "warning:".into());
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).with_context_lines(0);
        let mut text = String::new();
        match handler.render_report(&mut text, report.as_ref()) {
            Ok(()) => text.trim_start_matches('\n').to_owned(),
            Err(fmt::Error) => lines.join("\n"),
        }
    }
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
        Self { kind, diagnostics: vec![Diagnostic { message: message.into(), ..Diagnostic::default() }] }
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
        Diagnostic { is_warning: true, ..self.diagnostics.swap_remove(0) }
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

/// `err!(Kind, "format", ...)` builds an [`Error`].
macro_rules! err {
    ($kind:ident, $($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)*))
    };
}

/// `bail!(Kind, "format", ...)` returns one.
macro_rules! bail {
    ($($arguments:tt)*) => { return Err(err!($($arguments)*)) };
}

/// Whether it could drive a terminal or reorder its text. Names come from strangers' files.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}
