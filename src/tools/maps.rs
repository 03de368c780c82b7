//! The tools that need only maps: listing, linting and formatting.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;

use super::{Findings, table};
use crate::compile::{self, Library, Program};
use crate::convert::{Map, SearchPath, reading};
use crate::error::{Diagnostic, Result, SourceFile};
use crate::io::Location;
use crate::mesh::Grid;
use crate::store;
use crate::{limits, syntax, text};

#[derive(Serialize)]
pub struct Catalogue {
    maps: Vec<Listed>,
    #[serde(skip)]
    pub warnings: Vec<Diagnostic>,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    framework: String,
    layout: String,
    /// What `--set` takes besides the config's fields.
    options: IndexSet<String>,
    /// Nothing, if it is built in.
    file: Option<String>,
}

pub fn list(folders: &[PathBuf]) -> Result<Catalogue> {
    let (search, mut maps) = (SearchPath::open(folders)?, Vec::new());
    for one in search.known(None)? {
        let program = one.program()?;
        let own = if program.is_a_layouts_own() {
            program.layouts.last().map(|layout| layout.module)
        } else {
            program.maps.last().map(|map| map.module)
        };
        maps.push(Listed {
            name: one.name.into(),
            framework: reading::framework(one.name).into(),
            layout: one.layout.into(),
            options: program.options().into_iter().map(String::from).collect(),
            file: own.map(|module| module.source.name.clone()).filter(|name| !compile::is_built_in(name)),
        });
    }
    maps.sort_by(|a, b| a.layout.cmp(&b.layout));
    Ok(Catalogue { maps, warnings: search.warnings.clone() })
}

impl Listed {
    fn title(&self) -> String {
        self.file.as_ref().map_or(self.name.clone(), |file| format!("{} ({file})", self.name))
    }
}

impl fmt::Display for Catalogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.maps.chunk_by(|a, b| a.layout == b.layout).map(|family| {
            vec![family[0].title(), family[1..].iter().map(Listed::title).collect::<Vec<_>>().join(", ")]
        });
        f.write_str(&table(&[vec!["LAYOUT".into(), "MAPS".into()]].into_iter().chain(rows).collect::<Vec<_>>()))
    }
}

/// Checks every map and layout in a file, or one map by its name.
pub fn lint(path: &Path, folders: &[PathBuf]) -> Result<Findings> {
    let name = path.display().to_string();
    let mut findings = Findings { subject: name.clone(), ..Findings::default() };
    let opened = if path.is_file() {
        let around = SearchPath::open(folders).and_then(|search| Map::library_around(&name, &search));
        around.map(|(library, warnings)| (Arc::new(library), warnings))
    } else {
        Map::open_among(path, folders).map(|map| (map.library, map.warnings))
    };
    let Some((library, warnings)) = findings.absorb(opened)? else { return Ok(findings) };
    findings.warnings = warnings;
    let is_meant = |file: &str, item: &str| if path.is_file() { file == name } else { item == name };
    lint_library(&library, is_meant, &mut findings)?;
    Ok(findings)
}

/// Checks the maps and layouts for whose file and name `is_meant` holds.
pub fn lint_library(library: &Library, is_meant: impl Fn(&str, &str) -> bool, findings: &mut Findings) -> Result<()> {
    let maps = library
        .maps()
        .filter(|map| is_meant(&map.module.source.name, &map.ast.left.text))
        .map(|map| Program::new(library, map));
    let layouts = library.layouts().filter(|layout| is_meant(&layout.module.source.name, &layout.ast.name.text));
    for program in maps.chain(layouts.map(|layout| Program::native(library, &layout.ast.name.text))) {
        let warnings =
            findings.absorb(program.and_then(|program| lint_program(&program, library)))?.unwrap_or_default();
        let new: Vec<_> = warnings.into_iter().filter(|warning| !findings.warnings.contains(warning)).collect();
        findings.warnings.extend(new);
    }
    Ok(())
}

fn lint_program(program: &Program, library: &Library) -> Result<Vec<Diagnostic>> {
    let mut warnings = compile::lint(program)?;
    if let (Some(map), None) = (program.map(), program.layout_name())
        && let Some(near) =
            text::nearest(&map.right.text, library.layouts().map(|layout| layout.ast.name.text.as_str()))
        && map.right.text.contains('.')
    {
        let warning = err!(Map: Misspelt, "there is no layout {}, so no name or shape is checked", map.right.text);
        let warning = warning.fact("name", &map.right.text).fact("near", near).at(&map.right.span, "");
        warnings.push(warning.help(format!("did you mean `{near}`?")).into_warning());
    }
    for name in program.stores() {
        if let Err(unknown) = store::choose(Some(&name.text), None, Grid::WHOLE) {
            let error = err!(Map: UndefinedName, "there is no store `{}`", name.text).fact("name", &name.text);
            return Err(error.at(&name.span, "").help_or_keep(unknown.diagnostics()[0].help.clone()));
        }
    }
    Ok(warnings)
}

/// Whether the file was not formatted. With `rewrite` it is afterwards.
pub fn format_file(path: &Path, rewrite: bool) -> Result<bool> {
    let location = Location::Local(path.canonicalize().unwrap_or(path.into()));
    let bytes = location.read(limits::MAP_BYTES)?;
    let (text, is_faulty) = text::decode(&bytes);
    if is_faulty {
        return Err(err!(Map, "{} has bytes that are not valid text, which formatting would lose", path.display())
            .help("save it as UTF-8"));
    }
    let formatted = syntax::format(&Arc::new(SourceFile::new(path.display().to_string(), text)))?;
    let differs = formatted.as_bytes() != bytes;
    if differs && rewrite {
        let permissions = path.metadata().map(|metadata| metadata.permissions());
        location.write(formatted.as_bytes(), true)?;
        drop(permissions.and_then(|permissions| std::fs::set_permissions(path, permissions)));
    }
    Ok(differs)
}
