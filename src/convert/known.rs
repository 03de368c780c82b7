//! The maps that a checkpoint may be read or written by.

use indexmap::IndexMap;

use crate::compile::{Library, Program};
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

/// Every layout's own map, and then every other map that has a layout. Of two with one name, the earlier library's counts.
///
/// A stored plan's library has its release's copies of some built-in files, which today's other files need not suit.
/// So only the user's own layouts and maps are resolved in `libraries`, and all else among today's built-in maps.
pub fn all<'a>(libraries: &[&'a Library]) -> Result<Vec<Known<'a>>> {
    let built_in = Library::built_in()?;
    let (mut native, mut others) = (IndexMap::new(), IndexMap::new());
    let mut owners = IndexMap::new();
    for &library in libraries {
        for layout in library.layouts().filter(|layout| layout.module.is_users()) {
            owners.entry(layout.ast.name.text.as_str()).or_insert(library);
        }
        for map in library.maps().filter(|map| map.module.is_users()) {
            if map.ast.left.text == map.ast.right.text {
                owners.entry(map.ast.left.text.as_str()).or_insert(library);
            } else if let Some(known) = Known::of(Program::new(library, map)?) {
                others.entry((known.name, known.layout)).or_insert(known);
            }
        }
    }
    for (&name, library) in &owners {
        native.insert(name, Known::of(Program::native(library, name)?));
    }
    for map in built_in.maps().filter(|map| map.ast.left.text != map.ast.right.text) {
        let (name, layout) = (map.ast.left.text.as_str(), map.ast.right.text.as_str());
        let known = match owners.get(layout) {
            // The user has replaced its layout, with one that it may not suit.
            Some(library) => Program::new(library, map).ok().and_then(Known::of),
            None => Some(Known { name, layout, resolved: None }),
        };
        if let Some(known) = known {
            others.entry((name, layout)).or_insert(known);
        }
    }
    for name in built_in.layouts().map(|layout| layout.ast.name.text.as_str()) {
        native.entry(name).or_insert(Some(Known { name, layout: name, resolved: None }));
    }
    Ok(native.into_values().flatten().chain(others.into_values()).collect())
}
