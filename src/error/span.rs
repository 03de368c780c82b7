//! Places in `.map` files.

use std::fmt;
use std::sync::{Arc, OnceLock};

use serde::Serialize;

/// The text of one `.map` file.
#[derive(Debug, Clone)]
pub(crate) struct SourceFile {
    pub name: String,
    pub text: String,
    line_ends: OnceLock<Vec<usize>>,
}

impl SourceFile {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into(), line_ends: OnceLock::new() }
    }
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

    /// The bytes of the whole lines that it is on, without the last line's end.
    pub(super) fn lines(&self) -> std::ops::Range<usize> {
        let text = &self.file.text;
        let start = text[..self.start].rfind('\n').map_or(0, |newline| newline + 1);
        start..text[self.end..].find('\n').map_or(text.len(), |newline| self.end + newline)
    }

    pub(super) fn line(&self) -> usize {
        let ends = self.file.line_ends.get_or_init(|| self.file.text.match_indices('\n').map(|(at, _)| at).collect());
        1 + ends.partition_point(|end| *end < self.start)
    }

    /// Equal for equal spans, while their file lives.
    pub fn identity(&self) -> (usize, usize, usize) {
        (Arc::as_ptr(&self.file).addr(), self.start, self.end)
    }

    pub fn location(&self) -> String {
        format!("{}:{}", self.file.name, self.line())
    }
}

impl PartialEq for Span {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.location())
    }
}

/// A place in a map that a [`Diagnostic`](super::Diagnostic) points at.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Label {
    /// The map's file.
    pub file: String,
    /// The line on which it starts, from 1.
    pub line: usize,
    /// The character of that line at which it starts, from 1.
    pub column: usize,
    /// The text that is pointed at.
    pub text: String,
    /// What is said of it, which may be nothing.
    pub label: String,
}

impl Label {
    pub(super) fn new((span, label): &(Span, String)) -> Self {
        let column = 1 + span.file.text[span.lines().start..span.start].chars().count();
        Self { file: span.file.name.clone(), line: span.line(), column, text: span.text().into(), label: label.clone() }
    }
}
