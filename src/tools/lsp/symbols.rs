//! Which names can be used at a place in a file, and where each is defined.

use std::ops::Range;
use std::sync::Arc;

use gen_lsp_types as lsp;

use super::document::{Document, indentation};
use super::places;
use crate::compile::{Item, Module, Namespace};
use crate::error::Span;
use crate::syntax::ast::{Kind, Name, Statement};
use crate::syntax::{self, descendants};

pub struct Symbol<'a> {
    pub namespace: Namespace,
    pub name: &'a str,
    pub span: &'a Span,
    /// The line that defines it, unless it is a capture or a parameter.
    pub definition: Option<&'a Statement>,
}

/// What the cursor is in.
#[derive(Default)]
pub struct Surroundings<'a> {
    /// The statements around it, the outermost first. The last may be the one on its own line.
    pub statements: Vec<&'a Statement>,
    /// The layout or map that it is in with all that this inherits, a child before its parent.
    pub bodies: Vec<(&'a Arc<Module>, &'a [Statement])>,
    pub is_in_layout: bool,
}

pub fn surroundings(document: &Document, at: usize) -> Surroundings<'_> {
    let (Some(module), library) = (document.module(), &document.library) else { return Surroundings::default() };
    let layout = module.file.layouts.iter().rfind(|layout| layout.name.span.start <= at);
    let map = module.file.maps.iter().rfind(|map| map.span.start <= at);
    let definition = module.file.definitions.iter().rfind(|statement| statement.span.start <= at);
    let starts = [
        layout.map(|layout| layout.name.span.start),
        map.map(|map| map.span.start),
        definition.map(|statement| statement.span.start),
    ];
    let [is_layout, is_map, _] = starts.map(|start| start.is_some() && Some(&start) == starts.iter().max());

    // A definition at the top of a file serves the file's maps, so it sees what the first of them sees.
    let map = if is_map { map } else { module.file.maps.first().filter(|_| !is_layout) };
    let layout = if is_layout { layout } else { module.file.layouts.first() };
    let layout_names = match map {
        Some(map) => vec![&map.right.text, &map.left.text],
        None => layout.iter().map(|layout| &layout.name.text).collect(),
    };
    let maps = map.and_then(|ast| library.map_chain(Item { module, ast }).ok()).unwrap_or_default();
    let layouts = layout_names.iter().flat_map(|name| library.layout_chain(name)).find(|chain| !chain.is_empty());
    let mut bodies: Vec<_> = maps.iter().rev().map(|map| (map.module, &map.ast.body[..])).collect();
    bodies.extend(layouts.unwrap_or_default().iter().rev().map(|layout| (layout.module, &layout.ast.body[..])));

    let own = match (map, layout) {
        (Some(map), _) if is_map => &map.body,
        (_, Some(layout)) if is_layout => &layout.body,
        _ => &module.file.definitions,
    };
    let statements = enclosing(document, own, at);
    let is_in_part = statements.first().is_some_and(|outermost| outermost.span.text().starts_with("layout"));
    Surroundings { statements, bodies, is_in_layout: is_layout || !is_map && is_in_part }
}

fn enclosing<'a>(document: &Document, body: &'a [Statement], at: usize) -> Vec<&'a Statement> {
    let indent = indentation(document.before(at));
    let (mut around, mut lines) = (Vec::new(), body.iter().collect::<Vec<_>>());
    while let Some(statement) = lines.into_iter().rfind(|statement| statement.span.start <= at) {
        if at > statement.span.end && indentation(document.before(statement.span.start)) >= indent {
            break;
        }
        around.push(statement);
        lines = statement.bodies().into_iter().flatten().collect();
    }
    around
}

fn defined_by(statement: &Statement) -> Option<Symbol<'_>> {
    let (namespace, name): (_, &Name) = match &statement.kind {
        Kind::Let { name, .. } | Kind::Option { name, .. } => (Namespace::Value, name),
        Kind::Choose { name, .. } | Kind::Axis { name, .. } => (Namespace::Value, name),
        Kind::Op { name, .. } => (Namespace::Op, name),
        Kind::Alias { name, .. } => (Namespace::Alias, name),
        Kind::Part { name, .. } => (Namespace::Part, name),
        _ => return None,
    };
    Some(Symbol { namespace, name: &name.text, span: &name.span, definition: Some(statement) })
}

/// Every name that can be used at `at`. Of two with one name, the earlier counts.
pub fn visible(document: &Document, at: usize) -> Vec<Symbol<'_>> {
    let around = surroundings(document, at);
    let (mut locals, mut captures) = (Vec::new(), Vec::new());
    for statement in around.statements.iter().rev() {
        let local = |name, span| Symbol { namespace: Namespace::Value, name, span, definition: None };
        match &statement.kind {
            Kind::Let { parameters, .. } | Kind::Op { parameters, .. } => {
                locals.extend(parameters.iter().map(|name| local(name, &statement.span)));
            }
            Kind::Part { parameters, body, .. } => {
                locals.extend(parameters.iter().flatten().map(|parameter| local(&parameter.name, &statement.span)));
                locals.extend(descendants(body).into_iter().filter_map(defined_by));
            }
            _ => {}
        }
        for pattern in statement.patterns() {
            captures.extend(pattern.parts.iter().filter_map(|part| Some(local(part.capture()?, &pattern.span))));
        }
    }

    let mut files = Vec::new();
    for module in document.module().into_iter().chain(around.bodies.iter().map(|(module, _)| *module)) {
        add_with_imports(module, &mut files);
    }
    let in_files: Vec<&Statement> = files.iter().flat_map(|module| &module.file.definitions).collect();
    let mut used = Vec::new();
    for (_, body) in &around.bodies {
        add_shared(body, &in_files, &mut used, &mut locals);
    }
    locals.extend(in_files.into_iter().filter_map(defined_by));
    // A name in braces is a capture only if nothing defines it, and the outermost mention is the one that captures.
    locals.extend(captures.into_iter().rev());
    locals
}

/// An importer comes before what it imports.
fn add_with_imports<'a>(module: &'a Arc<Module>, files: &mut Vec<&'a Arc<Module>>) {
    if files.iter().any(|known| Arc::ptr_eq(known, module)) {
        return;
    }
    files.push(module);
    for import in module.imports.iter().rev() {
        add_with_imports(import, files);
    }
}

/// A body's definitions, and then those of the plain parts that it uses.
fn add_shared<'a>(body: &'a [Statement], parts: &[&'a Statement], used: &mut Vec<&'a str>, all: &mut Vec<Symbol<'a>>) {
    let lines = descendants(body);
    all.extend(lines.iter().copied().filter_map(defined_by));
    for line in lines {
        let Kind::Use { name: wanted, .. } = &line.kind else { continue };
        if used.contains(&wanted.text.as_str()) {
            continue;
        }
        used.push(&wanted.text);
        let is_wanted = |part: &&&Statement| matches!(&part.kind, Kind::Part { name, .. } if name.text == wanted.text);
        if let Some(Kind::Part { parameters: None, body, .. }) = parts.iter().find(is_wanted).map(|part| &part.kind) {
            add_shared(body, parts, used, all);
        }
    }
}

/// The name under the cursor and what kind of thing it must be. A tensor's name, a field or a comment has none.
pub fn mention(document: &Document, at: usize) -> Option<(Range<usize>, Namespace)> {
    let word = document.word_at(at, "");
    let (before, after) = (document.before(word.start), &document.text[word.end..]);
    if word.is_empty() || syntax::code(before).len() < before.trim_end().len() {
        return None;
    }
    if before.ends_with('$') {
        return Some((word, Namespace::Alias));
    }
    let is_argument_name = after.starts_with('=') && !after.starts_with("==");
    if before.ends_with('.') && !before.ends_with("..") || is_argument_name && before.contains('(') {
        return None;
    }
    let is_at = |span: &Span| (span.start..span.end).contains(&word.start);
    let is_in_braces = before.rfind('{') > before.rfind('}');
    let Some(line) = surroundings(document, word.start).statements.pop().filter(|line| is_at(&line.span)) else {
        // The line cannot be read, so its punctuation has to tell.
        let is_operation = before.trim_end().ends_with([':', ',']) && open_call(before).is_none() && !is_in_braces;
        let namespace = if is_operation { Namespace::Op } else { Namespace::Value };
        return Some((word, if before.trim_end().ends_with("use") { Namespace::Part } else { namespace }));
    };
    let namespace = match (&line.kind, defined_by(line)) {
        (_, Some(own)) if is_at(own.span) => own.namespace,
        (Kind::Use { name, .. }, _) if is_at(&name.span) => Namespace::Part,
        _ if line.ops().iter().any(|op| is_at(&op.name.span)) => Namespace::Op,
        _ if line.patterns().iter().any(|pattern| is_at(&pattern.span)) && !is_in_braces => return None,
        _ => Namespace::Value,
    };
    Some((word, namespace))
}

/// The name in front of the innermost round bracket that is open at the end of `text`.
pub fn open_call(text: &str) -> Option<&str> {
    let mut open = Vec::new();
    for (at, character) in text.char_indices() {
        match character {
            '(' => open.push(at),
            ')' => drop(open.pop()),
            _ => {}
        }
    }
    text[..open.pop()?].rsplit(|c| !crate::text::is_word_character(c)).next()
}

pub fn locations(document: &Document, at: usize) -> Vec<lsp::Location> {
    let spans = file_or_header(document, at).map_or_else(|| definitions(document, at), |span| vec![span]);
    spans.iter().filter_map(places::location).collect()
}

fn definitions(document: &Document, at: usize) -> Vec<Span> {
    let Some((word, namespace)) = mention(document, at) else { return vec![] };
    let is_meant = |symbol: &Symbol| symbol.namespace == namespace && symbol.name == &document.text[word.clone()];
    let mut found = visible(document, at).into_iter().filter(is_meant);
    if let Some(first) = found.next() {
        // From a definition, one goes on to the one that it replaces.
        let is_here = first.span.file.name == document.name && (first.span.start..=first.span.end).contains(&at);
        let replaced = found.find(|other| is_here && other.span != first.span);
        return vec![replaced.unwrap_or(first).span.clone()];
    }
    // A part may use what only its users define.
    if !surroundings(document, at).statements.first().is_some_and(|line| matches!(line.kind, Kind::Part { .. })) {
        return vec![];
    }
    let library = &document.library;
    let bodies = library.layouts().map(|layout| &layout.ast.body).chain(library.maps().map(|map| &map.ast.body));
    let symbols = bodies.flat_map(|body| descendants(body)).filter_map(defined_by);
    symbols.filter(is_meant).map(|symbol| symbol.span.clone()).collect()
}

/// What an import or a name in a header leads to.
fn file_or_header(document: &Document, at: usize) -> Option<Span> {
    let (module, library) = (document.module()?, &document.library);
    let is_at = |name: &Name| (name.span.start..=name.span.end).contains(&at);
    if let Some(position) = module.file.imports.iter().position(is_at) {
        return Some(Span { file: module.imports.get(position)?.source.clone(), start: 0, end: 0 });
    }
    for layout in &module.file.layouts {
        if layout.extends.as_ref().is_some_and(|parent| is_at(&parent.name)) {
            let chain = library.layout_chain(&layout.name.text).ok()?;
            return Some(chain.iter().nth_back(1)?.ast.name.span.clone());
        }
    }
    for ast in &module.file.maps {
        if ast.extends.as_ref().is_some_and(|parent| is_at(&parent.name)) {
            return Some(library.map_chain(Item { module, ast }).ok()?.iter().nth_back(1)?.ast.left.span.clone());
        }
        if let Some(side) = [&ast.left, &ast.right].into_iter().find(|side| is_at(side)) {
            return Some(library.layout_chain(&side.text).ok()?.last()?.ast.name.span.clone());
        }
    }
    None
}
