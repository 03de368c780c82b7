//! The maps that a checkpoint may be read or written by.

use indexmap::IndexMap;

use crate::compile::{self, Library, Program};
use crate::error::Result;

/// A map that has a layout. A built-in one is resolved only when it is needed, so that a job does not pay for them all.
pub struct Known<'a> {
    pub name: &'a str,
    pub layout: &'a str,
    /// A user's, or one that leads to a user's layout.
    resolved: Option<Program<'a>>,
}

impl<'a> Known<'a> {
    fn of(program: Program<'a>) -> Option<Self> {
        Some(Self { name: program.name(), layout: program.layout_name()?, resolved: Some(program) })
    }

    pub fn is_built_in(&self) -> bool {
        self.resolved.is_none()
    }

    pub fn program(&self) -> Result<Program<'a>> {
        if let Some(program) = &self.resolved {
            return Ok(program.clone());
        }
        let built_in = Library::built_in()?;
        match built_in.map(self.name).filter(|_| self.name != self.layout) {
            Some(map) => Program::new(built_in, map),
            None => Program::native(built_in, self.layout),
        }
    }
}

/// Every layout's own map, and then every other map that has a layout.
///
/// A stored plan's library has its release's copies of some built-in files, which today's other files need not suit.
/// So only the user's own layouts and maps are resolved in `library`, and all else among today's built-in maps.
pub fn all(library: &Library) -> Result<Vec<Known<'_>>> {
    let built_in = Library::built_in()?;
    let (mut native, mut others) = (IndexMap::new(), Vec::new());
    for layout in library.layouts().filter(|layout| !compile::is_built_in(&layout.module.source.name)) {
        native.insert(layout.ast.name.text.as_str(), Known::of(Program::native(library, &layout.ast.name.text)?));
    }
    for map in library.maps().filter(|map| !compile::is_built_in(&map.module.source.name)) {
        let [left, right] = [&map.ast.left.text, &map.ast.right.text];
        if left == right {
            native.insert(left, Known::of(Program::native(library, left)?));
        } else {
            others.extend(Known::of(Program::new(library, map)?));
        }
    }
    for map in built_in.maps().filter(|map| map.ast.left.text != map.ast.right.text) {
        let (name, layout) = (map.ast.left.text.as_str(), map.ast.right.text.as_str());
        if native.contains_key(layout) {
            // The user has replaced its layout, with one that it may not suit.
            others.extend(Program::new(library, map).ok().and_then(Known::of));
        } else {
            others.push(Known { name, layout, resolved: None });
        }
    }
    for name in built_in.layouts().map(|layout| layout.ast.name.text.as_str()) {
        native.entry(name).or_insert(Some(Known { name, layout: name, resolved: None }));
    }
    Ok(native.into_values().flatten().chain(others).collect())
}
