//! The parsed `.map` files that a compilation can see: the user's, then the built-in ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

use include_dir::{Dir, include_dir};

use crate::error::{Result, SourceFile};
use crate::syntax::{self, ast};
use crate::threads::{self, lock};
use crate::{limits, text};

static MAPPINGS: Dir = include_dir!("$CARGO_MANIFEST_DIR/mappings");
const FIRST_RELEASE: &str = include_str!("../../mappings/common/first_release.txt");
const BUILT_IN_ROOT: &str = "<mapc>/";

#[derive(Debug)]
pub struct Module {
    pub source: Arc<SourceFile>,
    pub file: ast::File,
    pub imports: Vec<Arc<Module>>,
}

impl Module {
    pub fn is_users(&self) -> bool {
        !is_built_in(&self.source.name)
    }
}

/// A map or layout, with the file that it is in.
#[derive(Debug)]
pub struct Item<'a, T> {
    pub module: &'a Arc<Module>,
    pub ast: &'a T,
}

impl<T> Clone for Item<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Item<'_, T> {}

/// Gives the text of the file of that name, or nothing if there is none.
pub type Reader<'a> = &'a dyn Fn(&str) -> Result<Option<String>>;

/// Where two files define one name, the earlier one's definition is used.
#[derive(Debug, Clone, Default)]
pub struct Library {
    modules: Vec<Arc<Module>>,
}

impl Library {
    pub fn built_in() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        let load = || {
            let files =
                MAPPINGS.dirs().flat_map(Dir::files).filter(|file| file.path().extension() == Some("map".as_ref()));
            let mut names: Vec<_> = files.map(|file| format!("{BUILT_IN_ROOT}{}", file.path().display())).collect();
            names.sort();
            // Parsing them is most of a small job's time.
            let (parsed, read) = (Mutex::new(HashMap::new()), &|_: &str| Ok(None));
            threads::for_each(
                names.len(),
                threads::cores().min(4),
                || Ok(()),
                |(), at| {
                    let file = parse(&names[at], read)?;
                    lock(&parsed).extend(file.map(|file| (names[at].clone(), file)));
                    Ok(())
                },
            )?;
            Self::link(
                &names,
                Loader { read, parsed: std::mem::take(&mut lock(&parsed)), loaded: vec![], open: vec![] },
            )
        };
        LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Parses those of `names` that exist, and what they import.
    pub fn load(names: &[String], read: Reader) -> Result<Self> {
        Self::link(names, Loader { read, parsed: HashMap::new(), loaded: vec![], open: vec![] })
    }

    fn link(names: &[String], mut loader: Loader) -> Result<Self> {
        let named: Vec<_> = names.iter().map(|name| loader.module(name)).collect::<Result<_>>()?;
        let mut modules: Vec<_> = named.into_iter().flatten().collect();
        loader.loaded.retain(|loaded| !modules.iter().any(|module| Arc::ptr_eq(module, loaded)));
        modules.extend(loader.loaded);
        Ok(Self { modules })
    }

    pub fn with_built_in(self) -> Result<Self> {
        Ok(self.followed_by(Self::built_in()?))
    }

    pub fn followed_by(mut self, later: &Self) -> Self {
        self.modules.extend(later.modules.iter().cloned());
        self
    }

    pub fn users_files(&self) -> impl Iterator<Item = &str> {
        self.modules.iter().map(|module| module.source.name.as_str()).filter(|name| !is_built_in(name))
    }

    /// Without the built-in families that came after the first release, apart from the files that it imports.
    pub fn without_later_families(&self) -> Result<Self> {
        let built_in = Self::built_in()?;
        let is_later = |module: &Arc<Module>| {
            let folder = module.source.name.trim_start_matches(BUILT_IN_ROOT).split('/').next();
            built_in.modules.iter().any(|own| Arc::ptr_eq(own, module))
                && !FIRST_RELEASE.lines().any(|released| Some(released) == folder)
        };
        Ok(Self { modules: self.modules.iter().filter(|module| !is_later(module)).cloned().collect() })
    }

    pub fn modules(&self) -> &[Arc<Module>] {
        &self.modules
    }

    pub fn maps(&self) -> impl Iterator<Item = Item<'_, ast::Map>> {
        self.modules.iter().flat_map(|module| module.file.maps.iter().map(move |ast| Item { module, ast }))
    }

    pub fn layouts(&self) -> impl Iterator<Item = Item<'_, ast::Layout>> {
        self.modules.iter().flat_map(|module| module.file.layouts.iter().map(move |ast| Item { module, ast }))
    }

    pub fn map(&self, name: &str) -> Option<Item<'_, ast::Map>> {
        self.maps().find(|map| map.ast.left.text == name)
    }

    /// The layout of that name and those that it extends, the oldest ancestor first.
    pub fn layout_chain(&self, name: &str) -> Result<Vec<Item<'_, ast::Layout>>> {
        let all: Vec<_> = self.layouts().collect();
        let first = all.iter().find(|layout| layout.ast.name.text == name);
        first.map_or(Ok(vec![]), |first| {
            chain(*first, &all, |layout| (&layout.name, layout.extends.as_ref().map(|parent| &parent.name)))
        })
    }

    pub fn map_chain<'a>(&'a self, map: Item<'a, ast::Map>) -> Result<Vec<Item<'a, ast::Map>>> {
        chain(map, &self.maps().collect::<Vec<_>>(), |map| (&map.left, map.extends.as_ref().map(|parent| &parent.name)))
    }
}

type NameAndParent<T> = fn(&T) -> (&ast::Name, Option<&ast::Name>);

fn chain<'a, T>(last: Item<'a, T>, all: &[Item<'a, T>], names: NameAndParent<T>) -> Result<Vec<Item<'a, T>>> {
    let mut chain = vec![last];
    while let Some(parent) = names(chain[0].ast).1 {
        let mut unused = all.iter().filter(|item| !chain.iter().any(|link| std::ptr::eq(link.ast, item.ast)));
        let Some(found) = unused.find(|item| names(item.ast).0.text == parent.text) else {
            let help = text::suggest(&parent.text, all.iter().map(|item| names(item.ast).0.text.as_str()));
            return Err(err!(Map, "`{}` is not defined, or extends itself", parent.text)
                .at(&parent.span, "")
                .help(help));
        };
        if chain.len() > limits::NESTING {
            return Err(err!(Map, "`extends` goes more than {} deep", limits::NESTING).at(&parent.span, ""));
        }
        chain.insert(0, *found);
    }
    Ok(chain)
}

type Parsed = (Arc<SourceFile>, ast::File);

fn parse(name: &str, read: Reader) -> Result<Option<Parsed>> {
    let built_in = || Some(text::decode(MAPPINGS.get_file(built_in_path(name)?)?.contents()).0);
    let Some(text) = read(name)?.or_else(built_in) else { return Ok(None) };
    let source = Arc::new(SourceFile::new(name, text));
    syntax::parse(&source).map(|file| Some((source, file)))
}

struct Loader<'a> {
    read: Reader<'a>,
    /// The files that were parsed ahead.
    parsed: HashMap<String, Parsed>,
    loaded: Vec<Arc<Module>>,
    open: Vec<String>,
}

impl Loader<'_> {
    fn module(&mut self, name: &str) -> Result<Option<Arc<Module>>> {
        if let Some(module) = self.loaded.iter().find(|module| module.source.name == name) {
            return Ok(Some(module.clone()));
        }
        let parsed = self.parsed.remove(name).map_or_else(|| parse(name, self.read), |parsed| Ok(Some(parsed)))?;
        let Some((source, file)) = parsed else { return Ok(None) };
        self.open.push(name.into());
        let imports = file.imports.iter().map(|import| self.import(name, import)).collect::<Result<_>>()?;
        self.open.pop();
        self.loaded.push(Arc::new(Module { source, file, imports }));
        Ok(self.loaded.last().cloned())
    }

    fn import(&mut self, importer: &str, import: &ast::Name) -> Result<Arc<Module>> {
        let built_in = format!("{BUILT_IN_ROOT}{}", import.text.trim_start_matches("../"));
        for name in [beside(importer, &import.text), built_in] {
            if self.open.contains(&name) || self.open.len() > limits::NESTING {
                return Err(err!(Map, "{} imports itself, or imports go too deep", import.text).at(&import.span, ""));
            }
            if let Some(module) = self.module(&name)? {
                return Ok(module);
            }
        }
        let help = "paths are relative to the importing file, or else to mapc's own `mappings` folder";
        Err(err!(Map, "there is no file {}", import.text).at(&import.span, "").help(help))
    }
}

/// The name of the file at `relative` from the folder that `file` is in.
pub fn beside(file: &str, relative: &str) -> String {
    let mut parts: Vec<&str> = if relative.starts_with('/') { vec![] } else { file.split('/').collect() };
    parts.pop();
    for part in relative.split('/') {
        match (part, parts.last()) {
            ("..", Some(&last)) if !["..", ".", ""].contains(&last) => drop(parts.pop()),
            (".", _) => {}
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// A built-in file's path from `mappings`.
pub fn built_in_path(file: &str) -> Option<&str> {
    file.strip_prefix(BUILT_IN_ROOT)
}

pub fn is_built_in(file: &str) -> bool {
    file.starts_with(BUILT_IN_ROOT)
}
