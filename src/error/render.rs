//! Diagnostics as text for a terminal.

use std::fmt;
use std::sync::Arc;

use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, MietteError, MietteSpanContents, Severity,
    SourceCode, SourceSpan, SpanContents,
};

use super::{Diagnostic, SourceFile, Span};

/// Of a message or an excerpt, in bytes. Names and maps may be far longer.
const LONGEST_LINE: usize = 2000;

impl Diagnostic {
    /// The text for a terminal, with an excerpt of the map where there is one.
    pub fn render(&self, colour: bool) -> String {
        let file = self.labels.first().map(|(span, _)| &span.file);
        let (near, far): (Vec<_>, Vec<_>) = self.labels.iter().partition(|(span, _)| {
            span.lines().len() <= LONGEST_LINE && file.is_some_and(|file| Arc::ptr_eq(file, &span.file))
        });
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
            report = report.with_source_code(WholeLines(file.clone()));
        }

        let mut theme = if colour { GraphicalTheme::unicode() } else { GraphicalTheme::unicode_nocolor() };
        (theme.characters.error, theme.characters.warning) = ("error:".into(), "warning:".into());
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false).with_context_lines(1);
        let mut text = String::new();
        match handler.render_report(&mut text, report.as_ref()) {
            Ok(()) => text.trim_start_matches('\n').to_owned(),
            Err(fmt::Error) => lines.join("\n"),
        }
    }
}

/// Gives a span's own lines as its context. miette would give either the bare span, or its neighbours too.
struct WholeLines(Arc<SourceFile>);

impl SourceCode for WholeLines {
    fn read_span<'a>(
        &'a self,
        wanted: &SourceSpan,
        context_before: usize,
        _: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        let bare = wanted.offset()..wanted.offset() + wanted.len();
        self.0.text.get(bare.clone()).ok_or(MietteError::OutOfBounds)?;
        let span = Span { file: self.0.clone(), start: bare.start, end: bare.end };
        let shown = if context_before == 0 { bare } else { span.lines() };
        let (text, column) = (&self.0.text[shown.clone()], shown.start - span.lines().start);
        let (name, line, lines) = (printable(&self.0.name), span.line() - 1, text.lines().count());
        Ok(Box::new(MietteSpanContents::new_named(name, text.as_bytes(), shown.into(), line, column, lines)))
    }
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
