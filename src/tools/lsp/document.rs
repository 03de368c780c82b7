//! One open file, with as much of it understood as can be.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::places::{line_end, line_start};
use super::sample::{Sample, Trial};
use crate::compile::{self, Library, Module, Program};
use crate::convert::{Map, SearchPath};
use crate::error::{Diagnostic, Error, Result};
use crate::{limits, syntax, text};

/// How often faulty lines are taken out before the rest of a file is given up.
const ROUNDS: usize = 16;

pub struct Document {
    pub name: String,
    pub text: String,
    /// Its first file is this one, with spaces in place of the lines that cannot be read.
    pub library: Library,
    /// Why some lines cannot be read.
    pub faults: Vec<Diagnostic>,
    /// Where those lines are.
    pub unread: Vec<Range<usize>>,
    pub sample: Option<Result<Sample>>,
    trials: OnceCell<Vec<Trial>>,
}

impl Document {
    /// `open` has the texts that count in place of the files of their names, and this one's among them.
    pub fn new(name: &str, open: &HashMap<String, String>, folders: &[PathBuf], sample: Option<&str>) -> Self {
        let text = open.get(name).cloned().unwrap_or_default();
        let sample = Sample::find(name, &text, sample);
        let (name, library) = (name.to_owned(), Library::default());
        let mut document =
            Self { name, text, library, faults: vec![], unread: vec![], sample, trials: OnceCell::new() };
        document.load(open.clone());
        // The search path may have this very file, as it was saved with a fault that its own diagnostics show.
        let search = SearchPath::open(folders).unwrap_or_default();
        if let Ok(others) = search.library() {
            document.library = std::mem::take(&mut document.library).followed_by(others);
        }
        document
    }

    fn load(&mut self, mut texts: HashMap<String, String>) {
        if self.text.len() as u64 > limits::MAP_BYTES {
            self.faults = err!(Map: TooLarge, "this file is longer than a map may be").diagnostics().to_vec();
            return;
        }
        let mut names = vec![self.name.clone()];
        names.extend(Map::layout_beside(&self.name).filter(|beside| *beside != self.name));
        for _ in 0..ROUNDS {
            let error = match Map::load_files(&names, &texts) {
                Ok((library, _)) => return self.library = library,
                Err(error) => error,
            };
            // Later faults may come of the lines that were taken out.
            if self.faults.is_empty() {
                self.faults = error.diagnostics().to_vec();
            }
            let own = texts.entry(self.name.clone()).or_default();
            let faulty = self.faulty_lines(&error, own);
            if faulty.is_empty() && names.len() == 1 {
                return;
            }
            if faulty.is_empty() {
                names.pop();
            }
            for lines in faulty {
                let blank: String =
                    own[lines.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }).collect();
                own.replace_range(lines.clone(), &blank);
                self.unread.push(lines);
            }
        }
    }

    /// The lines of `text` that `error` points at, each with those under it.
    fn faulty_lines(&self, error: &Error, text: &str) -> Vec<Range<usize>> {
        let spans = error.diagnostics().iter().filter_map(|fault| fault.labels.first());
        let mut all = Vec::new();
        for (span, _) in spans.filter(|(span, _)| span.file.name == self.name) {
            let mut start = line_start(text, span.start);
            // A line that is being typed may end in a comma, and so draw in a sound one.
            if start > 0 && syntax::code(&text[line_start(text, start - 1)..start]).ends_with(',') {
                start = line_start(text, start - 1);
            }
            let mut end = line_end(text, start);
            let indent = indentation(&text[start..end]);
            while end < text.len() {
                let next = syntax::code(&text[end + 1..line_end(text, end + 1)]);
                if !next.is_empty() && indentation(next) <= indent {
                    break;
                }
                end = line_end(text, end + 1);
            }
            all.push(start..end);
        }
        all
    }

    pub fn module(&self) -> Option<&Arc<Module>> {
        self.library.modules().first().filter(|module| module.source.name == self.name)
    }

    /// The maps and layouts that it defines, as far as they can be resolved.
    pub fn programs(&self) -> Vec<Program<'_>> {
        let Some(module) = self.module() else { return vec![] };
        let maps = module.file.maps.iter().map(|ast| Program::new(&self.library, compile::Item { module, ast }));
        let layouts = module.file.layouts.iter().map(|layout| Program::native(&self.library, &layout.name.text));
        maps.chain(layouts).flatten().collect()
    }

    /// What each of its maps does with the sample.
    pub fn trials(&self) -> &[Trial] {
        self.trials.get_or_init(|| match &self.sample {
            Some(Ok(sample)) => self.programs().iter().filter_map(|program| sample.try_on(program)).collect(),
            _ => vec![],
        })
    }

    /// The text of the line that `at` is in, before `at`.
    pub fn before(&self, at: usize) -> &str {
        &self.text[line_start(&self.text, at)..at]
    }

    /// The run around `at` of letters, digits, `_` and any of `further`.
    pub fn word_at(&self, at: usize, further: &str) -> Range<usize> {
        let is_inside = |c: char| text::is_word_character(c) || further.contains(c);
        let start = self.text[..at].trim_end_matches(is_inside).len();
        start..self.text.len() - self.text[at..].trim_start_matches(is_inside).len()
    }
}

pub fn indentation(line: &str) -> usize {
    line.len() - line.trim_start().len()
}
