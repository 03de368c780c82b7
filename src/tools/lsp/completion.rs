//! What may be typed next. The line is seldom whole, so this goes by the text before the cursor.

use gen_lsp_types::{self as lsp, CompletionItemKind as ItemKind};
use indexmap::IndexMap;

use super::document::Document;
use super::symbols::{self, open_call};
use super::{hover, places, reference};
use crate::compile::{self, Namespace};
use crate::syntax::ast::Kind;
use crate::syntax::{self, descendants};
use crate::{store, text};

const IN_FILES: &[&str] = &["import", "layout", "part", "let", "op", "override"];
const IN_LAYOUTS: &[&str] = &["let", "override", "if", "else", "use", "require", "recognise"];
const IN_MAPS: &[&str] = &[
    "op",
    "option",
    "choose",
    "warn",
    "evidence",
    "store",
    "stages",
    "axis",
    "grid",
    "record args",
    "correct",
    "empty",
    "copy ties",
    "on first stage",
    "on last stage",
    "on stage",
];
const IN_RECORDS: &[&str] = &["fixed", "ignore", "fallback", "config", "args", "if", "else", "require", "warn"];

/// Each text with its kind, and what the editor shows beside it.
#[derive(Default)]
struct Offers {
    all: IndexMap<String, (ItemKind, Option<String>)>,
    /// The characters besides letters that the offered texts replace before the cursor.
    further: &'static str,
}

impl Offers {
    fn add(&mut self, kind: ItemKind, text: impl Into<String>, documentation: Option<String>) {
        self.all.entry(text.into()).or_insert((kind, documentation));
    }

    fn add_all(&mut self, kind: ItemKind, texts: impl IntoIterator<Item = impl Into<String>>) {
        for text in texts {
            self.add(kind, text, None);
        }
    }

    /// The map's own definitions, and then the language's.
    fn add_names(&mut self, namespace: Namespace, document: &Document, at: usize) {
        let kind = match namespace {
            Namespace::Op => ItemKind::Function,
            Namespace::Part => ItemKind::Module,
            _ => ItemKind::Variable,
        };
        for symbol in symbols::visible(document, at).iter().filter(|symbol| symbol.namespace == namespace) {
            self.add(kind, symbol.name, hover::definition(symbol));
        }
        for name in reference::names(namespace) {
            self.add(kind, name, reference::describe(namespace, name));
        }
    }
}

pub fn at(document: &Document, at: usize) -> Vec<lsp::CompletionItem> {
    let offers = offers(document, at);
    let range = places::range(&document.text, document.word_at(at, offers.further).start..at);
    let mut items = Vec::new();
    for (position, (label, (kind, documentation))) in offers.all.into_iter().enumerate() {
        items.push(lsp::CompletionItem {
            text_edit: Some(lsp::TextEdit { range, new_text: label.clone() }.into()),
            label,
            kind: Some(kind),
            documentation: documentation.map(|text| hover::markdown(text).into()),
            sort_text: Some(format!("{position:05}")),
            ..lsp::CompletionItem::default()
        });
    }
    items
}

fn offers(document: &Document, at: usize) -> Offers {
    let (line, mut offers) = (document.before(at), Offers::default());
    let before = document.before(document.word_at(at, "").start);
    let before_name = document.before(document.word_at(at, ".").start);
    let last_word = before_name.split_whitespace().next_back().filter(|_| before_name.ends_with(' '));
    let is_at_top = !line.starts_with([' ', '\t']);
    let path = before[before_name.len()..].rsplit("..").next().unwrap_or_default();
    if syntax::code(line).len() < line.trim_end().len() {
        return offers;
    }
    if line.starts_with("import \"") {
        offers.further = "./-";
        offers.add_all(ItemKind::File, importable(document));
    } else if before.ends_with('$') {
        offers.add_names(Namespace::Alias, document, at);
    } else if let Some(outer) = path.strip_prefix("config.") {
        offers.add_all(ItemKind::Field, fields(document, outer));
    } else if is_at_top && matches!(last_word, Some("extends" | "->")) {
        offers.further = ".";
        if last_word == Some("->") || line.starts_with("layout") {
            offers.add_all(ItemKind::Struct, document.library.layouts().map(|layout| &layout.ast.name.text));
        } else {
            offers.add_all(ItemKind::Struct, document.library.maps().map(|map| &map.ast.left.text));
        }
    } else if last_word == Some("use") {
        offers.add_names(Namespace::Part, document, at);
    } else if last_word == Some("store") {
        offers.add_all(ItemKind::EnumMember, store::writable_names());
    } else if matches!(last_word, Some("over" | "within")) {
        offers.add_all(ItemKind::EnumMember, ["tp", "pp", "ep"]);
        let symbols = symbols::visible(document, at);
        let axes = symbols
            .iter()
            .filter(|symbol| symbol.definition.is_some_and(|line| matches!(line.kind, Kind::Axis { .. })));
        offers.add_all(ItemKind::EnumMember, axes.map(|axis| axis.name));
    } else if before_name.trim().is_empty() || last_word == Some("->") {
        start_of_name(document, at, last_word.is_none(), &mut offers);
    } else if !before.ends_with('.') || before.ends_with("..") {
        inside_line(document, at, before, &mut offers);
    }
    offers
}

/// A statement's first word, or a tensor of the layout.
fn start_of_name(document: &Document, at: usize, is_first_word: bool, offers: &mut Offers) {
    let around = symbols::surroundings(document, at);
    if !document.before(at).starts_with([' ', '\t']) {
        return offers.add_all(ItemKind::Keyword, IN_FILES.iter().copied());
    }
    if around.statements.iter().any(|line| matches!(line.kind, Kind::Record { .. })) {
        return offers.add_all(ItemKind::Keyword, IN_RECORDS.iter().copied());
    }
    offers.further = ".";
    if !around.is_in_layout {
        for program in document.programs() {
            let lines = program.layout_lines().flat_map(descendants);
            let tensors = lines.filter(|line| matches!(line.kind, Kind::Tensor { .. } | Kind::Tie { .. }));
            offers.add_all(ItemKind::Value, tensors.map(|line| line.patterns()[0].span.text()));
        }
    }
    if is_first_word {
        offers.add_all(ItemKind::Keyword, IN_LAYOUTS.iter().copied());
        if !around.is_in_layout {
            offers.add_all(ItemKind::Keyword, IN_MAPS.iter().copied());
        }
    }
}

/// An operation, one of its parameters, or a value.
fn inside_line(document: &Document, at: usize, before: &str, offers: &mut Offers) {
    let is_in_brackets = before.rfind(['[', '{']) > before.rfind([']', '}']);
    let follows = |marks: &[char]| before.trim_end().ends_with(marks) && !is_in_brackets;
    let first_word = before.split_whitespace().find(|word| *word != "override");
    match open_call(before) {
        Some(call) if follows(&['(', ',']) => {
            offers.add_all(ItemKind::Property, reference::parameters(call).iter().map(|name| format!("{name}=")));
        }
        None if follows(&[':']) && symbols::surroundings(document, at).is_in_layout => {
            return offers.add_all(ItemKind::Keyword, ["tied to", "use"]);
        }
        None if follows(&[':', ',']) && before.contains(':') || follows(&['=', ',']) && first_word == Some("op") => {
            return offers.add_names(Namespace::Op, document, at);
        }
        None if before.ends_with(' ') && before.trim_end().ends_with(')') && before.contains(':') => {
            return offers.add_all(ItemKind::Keyword, ["over", "on", "if"]);
        }
        _ => {}
    }
    offers.add_names(Namespace::Value, document, at);
}

/// The keys under `config.` and `outer`: the sample's, and those that the maps name already.
fn fields(document: &Document, outer: &str) -> Vec<String> {
    let mut keys = Vec::new();
    if let Some(Ok(sample)) = &document.sample {
        let table = outer.split_terminator('.').fold(&sample.config, |table, key| &table[key]);
        keys.extend(table.as_object().into_iter().flat_map(|table| table.keys().cloned()));
    }
    for field in document.programs().iter().flat_map(|program| program.config_fields()) {
        keys.extend(field.strip_prefix(outer).and_then(|rest| rest.split('.').next()).map(String::from));
    }
    keys.retain(|key| key.chars().all(text::is_word_character));
    keys
}

/// The maps beside the file, and then the built-in ones.
fn importable(document: &Document) -> Vec<String> {
    let own = std::path::Path::new(&document.name);
    let entries = own.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let beside = entries.filter(|entry| entry.path() != own).filter_map(|entry| entry.file_name().into_string().ok());
    let mut files: Vec<String> = beside.filter(|name| name.ends_with(".map") && !name.starts_with('.')).collect();
    let modules = document.library.modules().iter();
    files.extend(modules.filter_map(|module| compile::built_in_path(&module.source.name)).map(String::from));
    files
}
