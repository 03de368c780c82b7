//! Between mapc's names and byte offsets, and the protocol's URIs and UTF-16 positions.

use std::ops::Range;
use std::path::PathBuf;

use gen_lsp_types as lsp;

use crate::compile::{self, Library};
use crate::error::Span;
use crate::io::{Location, local};

/// A file's path, or the URI of a text that has not been saved yet.
pub fn name_of(uri: &lsp::Uri) -> String {
    let path = uri.to_file_path().ok().filter(|_| uri.scheme() == "file");
    path.map_or(uri.to_string(), |path| path.display().to_string())
}

/// A position past the end of its line or of the text means that end.
pub fn offset(text: &str, position: lsp::Position) -> usize {
    let start: usize = text.split_inclusive('\n').take(position.line as usize).map(str::len).sum();
    let mut units = 0;
    for (at, character) in text[start..].char_indices() {
        if character == '\n' || units >= position.character as usize {
            return start + at;
        }
        units += character.len_utf16();
    }
    text.len()
}

pub fn line_start(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |newline| newline + 1)
}

pub fn line_end(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |newline| at + newline)
}

pub fn range(text: &str, bytes: Range<usize>) -> lsp::Range {
    let position = |at: usize| lsp::Position {
        line: text[..at].matches('\n').count() as u32,
        character: text[line_start(text, at)..at].encode_utf16().count() as u32,
    };
    lsp::Range { start: position(bytes.start), end: position(bytes.end) }
}

/// Nothing, if it is in a built-in file and no copy of that can be made.
pub fn location(span: &Span) -> Option<lsp::Location> {
    let name = &span.file.name;
    let uri = match compile::built_in_path(name) {
        Some(inside) => lsp::Uri::from_file_path(built_in_copies()?.join(inside)).ok()?,
        None if name.contains(':') && !name.starts_with('/') && !std::path::Path::new(name).exists() => {
            name.parse().ok()?
        }
        None => lsp::Uri::from_file_path(std::path::absolute(name).ok()?).ok()?,
    };
    Some(lsp::Location { uri, range: range(&span.file.text, span.start..span.end) })
}

/// The built-in maps are inside the program, and an editor opens only files. So they are copied to the user's cache.
fn built_in_copies() -> Option<PathBuf> {
    let modules = Library::built_in().ok()?.modules();
    let mut digest = crc32fast::Hasher::new();
    for module in modules {
        digest.update(module.source.text.as_bytes());
    }
    let folder = local::cache_folder().join(format!("mapc/mappings-{:08x}", digest.finalize()));
    for module in modules {
        let (path, text) = (folder.join(compile::built_in_path(&module.source.name)?), &module.source.text);
        if std::fs::read(&path).is_ok_and(|copy| copy == text.as_bytes()) {
            continue;
        }
        local::create_folder(path.parent()?).ok()?;
        Location::Local(path.clone()).write(text.as_bytes(), false).ok()?;
        // Changing a copy would change nothing.
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o444)).ok()?;
    }
    Some(folder)
}
