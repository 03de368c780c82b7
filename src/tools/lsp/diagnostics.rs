//! What `mapc check` would say of an open file, and what its sample shows besides.

use std::ops::Range;

use gen_lsp_types as lsp;
use serde_json::json;

use super::document::Document;
use super::{places, sample};
use crate::error::{Code, Diagnostic};
use crate::tools::Findings;
use crate::tools::maps::lint_library;

/// An editor can show no more with any use.
const MOST: usize = 200;

pub fn of(document: &Document) -> Vec<lsp::Diagnostic> {
    let mut linted = Findings::default();
    if let Err(error) = lint_library(&document.library, |file, _| file == document.name, &mut linted) {
        linted.faults.extend(error.diagnostics().to_vec());
    }
    let is_sound = document.faults.is_empty() && linted.faults.is_empty();
    let mut found = document.faults.clone();
    for one in linted.faults.into_iter().chain(linted.warnings) {
        if document.faults.is_empty() || holds_whatever_is_unread(document, &one) {
            found.push(one);
        }
    }
    if let (true, Some(Ok(sample))) = (is_sound, &document.sample) {
        for one in document.trials().iter().flat_map(|trial| &trial.findings) {
            let place = |diagnostic: &Diagnostic| diagnostic.labels.first().map(|(span, _)| span.location());
            if !found.iter().any(|other| other.message == one.message && place(other) == place(one)) {
                let notes = [one.notes.clone(), vec![format!("with the sample {}", sample.title)]].concat();
                found.push(Diagnostic { notes, ..one.clone() });
            }
        }
    }
    let mut all: Vec<_> = found.iter().take(MOST).map(|one| convert(document, one, None)).collect();
    if let Some(Err(error)) = &document.sample {
        let warning = error.clone().context("the sample cannot be used").into_warning();
        all.push(convert(document, &warning, sample::comment_in(&document.text)));
    }
    all
}

/// While some lines cannot be read, most findings may come of their absence. A name that they do not mention does not.
fn holds_whatever_is_unread(document: &Document, found: &Diagnostic) -> bool {
    let Some(name) = found.facts.get("name").and_then(|name| name.as_str()) else { return false };
    let may_define_it = |lines: &Range<usize>| {
        let text = &document.text[lines.clone()];
        text.contains(name) || text.contains("import") || text.contains("use ")
    };
    found.code == Code::UndefinedName && !document.unread.is_empty() && !document.unread.iter().any(may_define_it)
}

/// What is wrong in another file, such as a parent's, is shown at this file's first header.
fn convert(document: &Document, found: &Diagnostic, place: Option<Range<usize>>) -> lsp::Diagnostic {
    let own = found.labels.iter().find(|(span, _)| span.file.name == document.name);
    let mut message = found.message.clone();
    if let Some((_, label)) = own.filter(|(_, label)| !label.is_empty()) {
        message += &format!(": {label}");
    }
    if let (None, Some((span, _))) = (own, found.labels.first()) {
        message = format!("{}: {message}", span.location());
    }
    for note in &found.notes {
        message += &format!("\n{note}");
    }
    if let Some(help) = &found.help {
        message += &format!("\nhelp: {help}");
    }
    let mut related = Vec::new();
    for other in found.labels.iter().filter(|label| !own.is_some_and(|own| std::ptr::eq(own, *label))) {
        let message = if other.1.is_empty() { "also here".into() } else { other.1.clone() };
        related
            .extend(places::location(&other.0).map(|location| lsp::DiagnosticRelatedInformation { location, message }));
    }
    let bytes = place.or(own.map(|(span, _)| span.start..span.end)).unwrap_or_else(|| first_header(document));
    lsp::Diagnostic {
        range: places::range(&document.text, bytes),
        severity: Some(if found.is_warning {
            lsp::DiagnosticSeverity::Warning
        } else {
            lsp::DiagnosticSeverity::Error
        }),
        code: json!(found.code).as_str().map(|code| lsp::Code::String(code.into())),
        source: Some("mapc".into()),
        message: lsp::Message::String(message),
        related_information: (!related.is_empty()).then_some(related),
        ..lsp::Diagnostic::default()
    }
}

fn first_header(document: &Document) -> Range<usize> {
    let file = document.module().map(|module| &module.file);
    let map = file.and_then(|file| file.maps.first()).map(|map| &map.left);
    let name = map.or(file.and_then(|file| file.layouts.first()).map(|layout| &layout.name));
    name.map_or(0..places::line_end(&document.text, 0), |name| name.span.start..name.span.end)
}
