//! A map that a user names: a built-in one, a file, or text.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::SearchPath;
use super::known::Known;
use crate::compile::{self, Hand, Item, Library, Program};
use crate::error::{Diagnostic, Error, Result, SourceFile};
use crate::io::Location;
use crate::syntax::ast;
use crate::{limits, text};

/// A parsed map, with all that it imports and extends.
#[derive(Debug, Clone)]
pub struct Map {
    pub(crate) library: Arc<Library>,
    /// The file that it is in, unless it is found by name.
    pub(crate) file: Option<String>,
    /// Its left side.
    pub(crate) name: String,
    /// What reading its files warned of.
    pub(crate) warnings: Vec<Diagnostic>,
    /// The same map without a layout, if it may have been written before its target had a built-in one.
    earlier: Option<Box<Map>>,
}

impl Map {
    /// A name such as `collie.llama`, a file's path, or `path#name` for one of a file's several maps.
    ///
    /// A name is that of a built-in map, or of one in the folders of `MAPC_PATH`.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        Self::open_among(name, &[])
    }

    /// The same, with further folders of maps, as `--maps` gives them.
    pub fn open_among(name: impl AsRef<Path>, folders: &[PathBuf]) -> Result<Self> {
        let (name, search) = (name.as_ref(), SearchPath::open(folders)?);
        let text = Self::name_of(name)?;
        let (path, chosen) = text
            .rsplit_once('#')
            .filter(|_| !name.exists())
            .map_or((text, None), |(path, chosen)| (path, Some(chosen)));
        if Path::new(path).exists() && !Path::new(path).is_dir() {
            let (library, warnings) = Self::library_around(path, &search)?;
            return Ok(Self { warnings, ..Self::in_file(library, path, chosen)? });
        }
        Self::named(text, &search)
    }

    pub(crate) fn name_of(path: &Path) -> Result<&str> {
        path.to_str()
            .ok_or_else(|| err!(Usage, "{} is not valid UTF-8", path.display()).help("rename the map's file or folder"))
    }

    fn named(name: &str, search: &SearchPath) -> Result<Self> {
        let known = search.known(None)?;
        let found = known.iter().find(|one| one.name == name);
        // A built-in map keeps its own parents, whatever names the user has taken.
        let library = if found.is_some_and(Known::is_built_in) { Library::built_in()? } else { search.library()? };
        let warnings = search.warnings.clone();
        // A user's map may have its layout on the left, and is then known by its right side.
        if let Some(program) = found.map(Known::program).transpose()?
            && let Some(map) = program.maps.last().filter(|_| program.anchor == Hand::Left)
        {
            let opened = Self::in_file(library.clone(), &map.module.source.name, Some(&map.ast.left.text))?;
            if opened.program()?.name() != name {
                return Err(err!(Usage, "{name} shares its file with another map from {}", map.ast.left.text)
                    .help("give each a file of its own"));
            }
            return Ok(Self { warnings, ..opened });
        }
        let names = || {
            let layouts = library.layouts().map(|layout| layout.ast.name.text.as_str());
            library.maps().map(|map| map.ast.left.text.as_str()).chain(layouts)
        };
        if !names().any(|other| other == name) {
            let near = text::nearest(name, names())
                .map_or("`mapc list` shows the maps that have a name".into(), |near| format!("did you mean `{near}`?"));
            return Err(err!(Usage, "`{name}` is neither a map's file nor a built-in map").help(near));
        }
        Ok(Self { library: Arc::new(library.clone()), file: None, name: name.into(), warnings, earlier: None })
    }

    /// The one map in `text`, which can import and extend the built-in ones.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_among(text, &SearchPath::default())
    }

    pub(crate) fn parse_among(text: &str, search: &SearchPath) -> Result<Self> {
        const NAME: &str = "<text>";
        let read = |name: &str| Ok((name == NAME).then(|| text::decode(text.as_bytes()).0));
        let library = Library::load(&[NAME.into()], &read)?.followed_by(search.library()?);
        Ok(Self { warnings: search.warnings.clone(), ..Self::in_file(library, NAME, None)? })
    }

    /// A file, the layout in the `hf.map` beside it, the search path, and the built-in files.
    pub(crate) fn library_around(path: &str, search: &SearchPath) -> Result<(Library, Vec<Diagnostic>)> {
        let paths: Vec<String> = [path.into()].into_iter().chain(Self::layout_beside(path)).collect();
        let (library, mut warnings) = Self::load_files(&paths, &HashMap::new())?;
        warnings.extend(search.warnings.clone());
        Ok((library.followed_by(search.library()?), warnings))
    }

    pub(crate) fn layout_beside(path: &str) -> Option<String> {
        Some(compile::beside(path, "hf.map")).filter(|name| Path::new(name).is_file())
    }

    /// Parses the user's files, which must exist, and what they import. `unsaved` has texts that count in their place.
    pub(crate) fn load_files(
        paths: &[String],
        unsaved: &HashMap<String, String>,
    ) -> Result<(Library, Vec<Diagnostic>)> {
        let warnings = RefCell::new(Vec::new());
        let read = |name: &str| {
            let bytes = match Path::new(name) {
                _ if compile::is_built_in(name) => return Ok(None),
                _ if unsaved.contains_key(name) => return Ok(unsaved.get(name).cloned()),
                file if file.is_file() => Location::Local(file.into()).read(limits::MAP_BYTES)?,
                // A pipe, as from a shell's process substitution.
                file if paths.iter().any(|path| path == name) => read_stream(file)?,
                _ => return Ok(None),
            };
            let (text, is_faulty) = text::decode(&bytes);
            if is_faulty {
                warnings.borrow_mut().push(text::invalid_bytes(name));
            }
            Ok(Some(text))
        };
        let library = Library::load(paths, &read);
        let warnings = warnings.into_inner();
        Ok((library.map_err(|error| error.with(warnings.clone()))?, warnings))
    }

    /// The user's files that it was read from.
    pub(crate) fn files(&self) -> Vec<Location> {
        self.library.users_files().map(|name| Location::Local(name.into())).collect()
    }

    pub(crate) fn from_sources(sources: &[SourceFile], file: Option<&str>, name: Option<&str>) -> Result<Self> {
        let names: Vec<String> = sources.iter().map(|source| source.name.clone()).collect();
        let read = |name: &str| Ok(sources.iter().find(|source| source.name == name).map(|source| source.text.clone()));
        let library = Library::load(&names, &read)?.with_built_in()?;
        match file {
            Some(file) => Self::in_file(library, file, name),
            None => Ok(Self {
                library: Arc::new(library),
                file: None,
                name: name.unwrap_or_default().into(),
                warnings: vec![],
                earlier: None,
            }),
        }
    }

    fn in_file(library: Library, file: &str, chosen: Option<&str>) -> Result<Self> {
        let maps: Vec<_> = library.maps().filter(|map| map.module.source.name == file).map(|map| map.ast).collect();
        let between_two: Vec<_> = maps.iter().copied().filter(|map| map.left.text != map.right.text).collect();
        let names = || maps.iter().map(|map| map.left.text.as_str());
        let name = match (chosen, &maps[..], &between_two[..]) {
            (Some(chosen), ..) if names().any(|name| name == chosen) => chosen,
            (Some(chosen), ..) => {
                return Err(err!(Usage, "{file} has no map `{chosen}`").help(text::suggest(chosen, names())));
            }
            (None, [only], _) | (None, _, [only]) => &only.left.text,
            (None, [], _) => return Err(err!(Map, "{file} has no map").help("a map begins `source -> target:`")),
            (None, [first, ..], _) => {
                return Err(err!(Usage, "{file} has several maps: {}", text::list(names(), 8))
                    .help(format!("name one, as in {file}#{}", first.left.text)));
            }
        };
        let (name, file) = (name.into(), Some(file.into()));
        Self { name, file, library: Arc::new(library), warnings: vec![], earlier: None }.shielded_from_later_families()
    }

    /// A user's map may have a name that a built-in family has taken since.
    fn shielded_from_later_families(self) -> Result<Self> {
        let earlier = Self { library: Arc::new(self.library.without_later_families()?), ..self.clone() };
        let gains_a_layout = match (earlier.layout_name(), self.layout_name()) {
            (Err(_), _) => return Ok(self),
            (Ok(None), Ok(Some(_))) => true,
            (Ok(_), _) => false,
        };
        Ok(if gains_a_layout { Self { earlier: Some(Box::new(earlier)), ..self } } else { earlier })
    }

    /// It fails unless both the map and the layout's own map can be resolved.
    fn layout_name(&self) -> Result<Option<&str>> {
        let layout = self.program()?.layout_name();
        layout.map(|layout| Program::native(&self.library, layout)).transpose()?;
        Ok(layout)
    }

    /// What `attempt` gives. If only a layout that the map does not ask for stands in the way, it comes with a warning.
    pub(crate) fn or_without_layout<'a, T>(
        &'a self,
        attempt: impl Fn(&'a Self) -> Result<T>,
    ) -> Result<(T, Option<Diagnostic>)> {
        let misfit = match attempt(self) {
            Ok(result) => return Ok((result, None)),
            Err(misfit) => misfit,
        };
        match self.earlier().map(attempt) {
            Some(Ok(result)) => Ok((result, Some(self.misfit_warning(&misfit)))),
            _ => Err(misfit),
        }
    }

    pub(crate) fn earlier(&self) -> Option<&Self> {
        self.earlier.as_deref()
    }

    pub(crate) fn misfit_warning(&self, misfit: &Error) -> Diagnostic {
        let layout = self.layout_name().ok().flatten().unwrap_or_default();
        let family = layout.rsplit('.').next().unwrap_or_default();
        err!(Map, "the map does not fit the built-in layout {layout}, so it runs without one")
            .note(misfit.message())
            .help(format!("to have such a misfit refused, add `import \"{family}/hf.map\"`"))
            .into_warning()
    }

    /// As it was when a plan was compiled from it without a layout.
    pub(crate) fn without_layout(mut self) -> Self {
        self.earlier.take().map_or(self, |earlier| *earlier)
    }

    pub(crate) fn program(&self) -> Result<Program<'_>> {
        let is_a_layout = self.library.layouts().any(|layout| layout.ast.name.text == self.name);
        let is_meant = |map: &Item<ast::Map>| match &self.file {
            Some(file) => *file == map.module.source.name,
            None => !is_a_layout || map.ast.right.text == self.name,
        };
        match self.library.maps().find(|map| map.ast.left.text == self.name && is_meant(map)) {
            Some(map) => Program::new(&self.library, map),
            None => Program::native(&self.library, &self.name),
        }
    }

    /// The files that it needs, each before those whose definitions it hides.
    pub(crate) fn sources(&self) -> Result<Vec<&SourceFile>> {
        let program = self.program()?;
        let native = program.layout_name().map(|layout| Program::native(&self.library, layout)).transpose()?;
        let needed: Vec<_> = native.iter().chain([&program]).flat_map(Program::modules).collect();
        let mut seen = std::collections::HashSet::new();
        let modules =
            self.library.modules().iter().filter(|module| needed.iter().any(|other| Arc::ptr_eq(module, other)));
        Ok(modules.map(|module| &*module.source).filter(|source| seen.insert(&source.name)).collect())
    }
}

fn read_stream(path: &Path) -> Result<Vec<u8>> {
    use std::io::Read;
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limits::MAP_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::io("read", path, error))?;
    if bytes.len() as u64 > limits::MAP_BYTES {
        bail!(Map, "{} is longer than a map may be", path.display());
    }
    Ok(bytes)
}
