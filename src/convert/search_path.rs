//! A user's folders of maps, which take part in every job as the built-in maps do.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;

use super::Map;
use super::known::{self, Known};
use crate::compile::{self, Library, Program};
use crate::error::{Diagnostic, Result, Span};
use crate::io::Location;
use crate::limits;
use crate::store::names;

const VARIABLE: &str = "MAPC_PATH";

/// The maps in the folders of `--maps` and `MAPC_PATH`. By default there are none.
#[derive(Debug, Clone, Default)]
pub struct SearchPath {
    /// Their files, and then the built-in ones.
    library: Option<Arc<Library>>,
    pub warnings: Vec<Diagnostic>,
}

impl SearchPath {
    /// Reads the maps in `stated`, and then those in the environment's folders.
    pub fn open(stated: &[PathBuf]) -> Result<Self> {
        let (files, mut warnings) = find_files(stated)?;
        if files.is_empty() {
            return Ok(Self { library: None, warnings });
        }
        let on_the_path = |error: crate::Error| error.note(format!("every map in --maps and {VARIABLE} is read"));
        let (library, misread) =
            Map::load_files(&files.keys().cloned().collect::<Vec<_>>(), &HashMap::new()).map_err(on_the_path)?;
        let library = library.with_built_in()?;
        warnings.extend(misread);
        let programs = users_programs(&library).map_err(on_the_path)?;
        warnings.extend(clashes(&programs, &files)?);
        warnings.extend(unrecognised(&programs));
        Ok(Self { library: Some(Arc::new(library)), warnings })
    }

    /// The files that `folder` would add. There are none if it is, or has, a checkpoint.
    pub fn files_in(folder: &Path) -> Vec<PathBuf> {
        let has_checkpoint =
            |folder: &Path| visible_entries(folder).is_ok_and(|all| all.iter().any(|path| is_of_a_checkpoint(path)));
        let inside = visible_entries(folder).unwrap_or_default();
        if has_checkpoint(folder) || inside.iter().any(|path| path.is_dir() && has_checkpoint(path)) {
            return vec![];
        }
        maps_under(folder, &mut vec![]).unwrap_or_default()
    }

    pub fn library(&self) -> Result<&Library> {
        self.library.as_deref().map_or(Library::built_in(), Ok)
    }

    /// Every map that a checkpoint may be read or written by. The user's maps in `first` hide those of the folders.
    pub fn known<'a>(&'a self, first: Option<&'a Library>) -> Result<Vec<Known<'a>>> {
        known::all(&first.into_iter().chain(self.library.as_deref()).collect::<Vec<_>>())
    }

    /// The user's files, with those that they import.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.library.iter().flat_map(|library| library.users_files())
    }

    /// Those of `used` that are among its files.
    pub fn among<'a>(&self, used: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let used: HashSet<&str> = used.into_iter().collect();
        self.files().filter(|file| used.contains(file)).map(String::from).collect()
    }
}

/// Each file, with the position of its folder on the path.
type Files = IndexMap<String, usize>;

fn find_files(stated: &[PathBuf]) -> Result<(Files, Vec<Diagnostic>)> {
    let variable = std::env::var_os(VARIABLE).unwrap_or_default();
    // An empty entry does not mean the current folder, which may well be a checkpoint.
    let inherited: Vec<PathBuf> =
        std::env::split_paths(&variable).filter(|path| !path.as_os_str().is_empty()).collect();
    let (mut files, mut warnings, mut seen) = (Files::new(), Vec::new(), HashSet::new());
    for (position, folder) in stated.iter().chain(&inherited).enumerate() {
        let origin = if position < stated.len() { "--maps" } else { VARIABLE };
        if !folder.is_dir() {
            let help = if folder.is_file() { "name the folder that the file is in" } else { "check the path" };
            let error = err!(Usage, "{origin} names {}, which is not a local folder", folder.display());
            return Err(error.help(help));
        }
        let found = maps_under(folder, &mut warnings)?;
        if found.is_empty() {
            let warning = err!(Usage, "{origin} names {}, which has no .map files", folder.display());
            warnings.push(warning.help("maps lie in the folder itself, or one level down").into_warning());
        }
        for file in found {
            // Two folders may overlap, as a family's does with the one around it.
            if seen.insert(file.canonicalize().unwrap_or(file.clone())) {
                let name = Map::name_of(&file)?;
                files.insert(compile::beside("", name), position);
            }
        }
        if files.len() > limits::MAP_FILES {
            return Err(err!(Usage: TooLarge, "the search path has more than {} maps", limits::MAP_FILES)
                .help("name only the folders that this job needs"));
        }
    }
    Ok((files, warnings))
}

/// The maps in a folder and in the folders directly under it, except in checkpoints.
fn maps_under(folder: &Path, warnings: &mut Vec<Diagnostic>) -> Result<Vec<PathBuf>> {
    let own = visible_entries(folder)?;
    let mut files: Vec<PathBuf> = own.iter().filter(|path| is_map(path)).cloned().collect();
    for family in own.iter().filter(|path| path.is_dir()) {
        // Such as `lost+found`. A family that is missing for this reason is named by the job that needs it.
        let Ok(inside) = visible_entries(family) else { continue };
        let maps: Vec<PathBuf> = inside.iter().filter(|path| is_map(path)).cloned().collect();
        if maps.is_empty() {
            continue;
        }
        if inside.iter().any(|path| is_of_a_checkpoint(path)) {
            let warning = err!(Usage, "the maps in {} were not read, since it holds a checkpoint", family.display());
            warnings.push(warning.help("if they are yours, move them to a folder of their own").into_warning());
        } else {
            files.extend(maps);
        }
    }
    Ok(files)
}

/// Hidden names are left out, since editors and macOS put their own files beside a map under such names.
fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = Location::Local(folder.into()).list()?;
    let mut paths: Vec<PathBuf> =
        entries.iter().filter(|entry| !entry.name.starts_with('.')).map(|entry| folder.join(&entry.name)).collect();
    paths.sort();
    Ok(paths)
}

/// A link that leads nowhere counts, so that it is reported.
fn is_map(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "map") && (path.is_file() || !path.exists())
}

fn is_of_a_checkpoint(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    names::is_weights(&name)
        || names::is_step(&name)
        || names::POINTERS.contains(&&*name)
        || name.starts_with("mp_rank_")
}

/// A user's layout or map, with the place of its header.
struct Defined<'a> {
    program: Program<'a>,
    name: &'a str,
    header: &'a Span,
    noun: Noun,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Noun {
    Layout,
    Map,
}

fn users_programs(library: &Library) -> Result<Vec<Defined<'_>>> {
    let mut all = Vec::new();
    for layout in library.layouts().filter(|layout| layout.module.is_users()) {
        let name = &layout.ast.name;
        let program = Program::native(library, &name.text)?;
        all.push(Defined { program, name: &name.text, header: &name.span, noun: Noun::Layout });
    }
    for map in library.maps().filter(|map| map.module.is_users()) {
        let program = Program::new(library, map)?;
        let name = if program.layout_name().is_some() { program.name() } else { &map.ast.left.text };
        all.push(Defined { program, name, header: &map.ast.left.span, noun: Noun::Map });
    }
    Ok(all)
}

/// The earlier folder has a name, and any folder has it before mapc. Within one folder, nothing could decide.
fn clashes(programs: &[Defined], files: &Files) -> Result<Vec<Diagnostic>> {
    let built_in = Library::built_in()?;
    let (mut first, mut warnings) = (IndexMap::<(Noun, &str), &Defined>::new(), Vec::new());
    for one in programs {
        let (name, file) = (one.name, &one.header.file.name);
        let noun = if one.noun == Noun::Layout { "layout" } else { "map" };
        if let Some(earlier) = first.get(&(one.noun, name)) {
            let earlier_file = &earlier.header.file.name;
            let clash = err!(Map: NameClash, "the {noun} {name} is both in {earlier_file} and in {file}")
                .fact("name", name)
                .help("rename or remove one of them");
            // A map without a layout is never picked for a checkpoint, so a spare draft need not stop every job.
            if files.get(earlier_file) == files.get(file) && one.program.layout_name().is_some() {
                return Err(clash.at(earlier.header, "").at(one.header, ""));
            }
            warnings.push(clash.note(format!("the one in {earlier_file} is used")).into_warning());
            continue;
        }
        first.insert((one.noun, name), one);
        let is_built_in = match one.noun {
            Noun::Layout => built_in.layouts().any(|layout| layout.ast.name.text == name),
            Noun::Map => built_in.map(name).is_some(),
        };
        if is_built_in {
            let warning = err!(Map: NameClash, "the {noun} {name} in {file} replaces the built-in one of that name")
                .fact("name", name)
                .help("to have both, rename yours; to have the built-in one, take yours off the search path");
            warnings.push(warning.into_warning());
        }
    }
    Ok(warnings)
}

/// Without this warning, a model of such a family would pass as one that has no layout.
fn unrecognised(programs: &[Defined]) -> Vec<Diagnostic> {
    let mut parents = HashSet::new();
    for one in programs {
        parents.extend(one.program.layouts.iter().rev().skip(1).map(|layout| layout.ast.name.text.as_str()));
    }
    let mut warnings = Vec::new();
    for one in programs {
        if one.noun == Noun::Layout && !one.program.has_recognition() && !parents.contains(one.name) {
            let warning = err!(Map, "the layout {} does not say which models it is for, so none is detected", one.name)
                .at(one.header, "")
                .help("give it a line such as `recognise config.model_type == \"my_model\"`");
            warnings.push(warning.into_warning());
        }
    }
    warnings
}
