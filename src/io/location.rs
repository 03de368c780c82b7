//! A path on this machine, in object storage or on the hub.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "s3")]
use super::objects::{Key, Service};
use super::{Blob, File, is_hub_name, local};
use crate::error::{Diagnostic, Error, Result};
use crate::text;

#[derive(Debug, Clone)]
pub enum Location {
    Local(PathBuf),
    #[cfg(feature = "s3")]
    Object(Key),
    #[cfg(feature = "hub")]
    Hub(super::hub::Key),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    pub name: String,
    pub is_folder: bool,
}

impl Location {
    pub fn parse(path: &Path) -> Result<Self> {
        match path.to_str().and_then(|text| text.split_once("://")).filter(|(scheme, _)| !scheme.contains('/')) {
            #[cfg(feature = "s3")]
            Some(("s3", rest)) => Key::parse(Service::S3, rest).map(Self::Object),
            #[cfg(feature = "s3")]
            Some(("az", rest)) => Key::parse(Service::Azure, rest).map(Self::Object),
            #[cfg(feature = "hub")]
            Some(("hf", rest)) => super::hub::Key::parse(rest).map(Self::Hub),
            Some((scheme, rest)) => {
                let help = match rest.split_once('/') {
                    Some(("huggingface.co" | "hf.co", _)) => "write a model on the hub like hf://org/name",
                    _ => "use a local path",
                };
                Err(err!(Usage, "this build of mapc cannot reach {scheme}:// locations").help(help))
            }
            None => Ok(Self::Local(path.into())),
        }
    }

    /// Of something that is to be read, and so has to be there.
    pub fn of_input(path: &Path) -> Result<Self> {
        let location = Self::parse(path)?;
        #[cfg(feature = "hub")]
        if let Self::Hub(key) = &location
            && !key.is_file()
            && key.list().is_empty()
        {
            return Err(key.absent());
        }
        let name = path.to_str().unwrap_or_default();
        // Python's `Path` makes `hf:/` of `hf://`.
        let name = name.strip_prefix("hf:/").unwrap_or(name);
        let is_bare_name = is_hub_name(name.split('@').next().unwrap_or(name)) && !local::parent(path).exists();
        if is_bare_name && let Err(error) = path.metadata() {
            return Err(Error::io("open", path, error).help(format!("for the model on the hub, write hf://{name}")));
        }
        Ok(location.remembering(true))
    }

    /// Finding out what a checkpoint is looks at its folder many times, and in object storage each look takes a request.
    #[cfg_attr(not(feature = "s3"), expect(unused_variables))]
    fn remembering(self, remembers: bool) -> Self {
        match self {
            #[cfg(feature = "s3")]
            Self::Object(key) => Self::Object(key.remembering(remembers)),
            other => other,
        }
    }

    /// Of something that is to be written.
    pub fn of_output(path: &Path) -> Result<Self> {
        if path.starts_with("hf:") { Err(read_only(path.display())) } else { Self::parse(path) }
    }

    #[cfg(feature = "hub")]
    pub fn read_only(&self) -> Error {
        read_only(self)
    }

    /// The commit that it is fixed to, if it is on the hub.
    pub fn commit(&self) -> Option<&str> {
        match self {
            #[cfg(feature = "hub")]
            Self::Hub(key) => Some(key.commit()),
            _ => None,
        }
    }

    /// Whether it is a model on the hub of which only the files in the local cache are known.
    pub fn is_only_cached(&self) -> bool {
        match self {
            #[cfg(feature = "hub")]
            Self::Hub(key) => key.is_only_cached(),
            _ => false,
        }
    }

    /// What the user should know of how it is reached.
    pub fn warning(&self) -> Option<Diagnostic> {
        match self {
            Self::Local(_) => None,
            #[cfg(feature = "s3")]
            Self::Object(key) => key.warning(),
            #[cfg(feature = "hub")]
            Self::Hub(key) => key.warning(),
        }
    }

    pub fn is_on_hub(&self) -> bool {
        self.commit().is_some()
    }

    /// A place for an output that is made from this: next to it, or for the hub in the working folder.
    pub fn beside(&self, name: &str) -> Self {
        if self.is_on_hub() { Self::Local(name.into()) } else { self.parent().join(name).remembering(false) }
    }

    pub fn as_path(&self) -> Option<&Path> {
        match self {
            Self::Local(path) => Some(path),
            #[cfg(feature = "s3")]
            Self::Object(_) => None,
            #[cfg(feature = "hub")]
            Self::Hub(_) => None,
        }
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(name)),
            #[cfg(feature = "s3")]
            Self::Object(key) => Self::Object(key.join(name)),
            #[cfg(feature = "hub")]
            Self::Hub(key) => Self::Hub(key.join(name)),
        }
    }

    /// Joins a name that the file `origin` gives, which may not lead outside this folder.
    pub fn join_untrusted(&self, name: &str, origin: &Self) -> Result<Self> {
        let stays_inside =
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if name.is_empty() || name.contains('\0') || !stays_inside {
            return Err(err!(Checkpoint, "{origin} refers to `{name}`, which is outside the checkpoint's folder")
                .help("mapc follows only relative names without `..`"));
        }
        Ok(self.join(name.trim_start_matches("./")))
    }

    /// The same place, spelled so that it ends in its own name, unlike `.` or `a/..`.
    fn named(&self) -> Self {
        match self {
            Self::Local(path) if path.file_name().is_none() => Self::Local(path.canonicalize().unwrap_or(path.clone())),
            _ => self.clone(),
        }
    }

    pub fn parent(&self) -> Self {
        match self.named() {
            Self::Local(path) => Self::Local(local::parent(&path).into()),
            #[cfg(feature = "s3")]
            Self::Object(key) => Self::Object(key.parent()),
            #[cfg(feature = "hub")]
            Self::Hub(key) => Self::Hub(key.parent()),
        }
    }

    pub fn name(&self) -> String {
        match self.named() {
            Self::Local(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
            #[cfg(feature = "s3")]
            Self::Object(key) => key.name().into(),
            #[cfg(feature = "hub")]
            Self::Hub(key) => key.name().into(),
        }
    }

    /// The first of `others` that is this or lies in it, by its name or by what that links to.
    pub fn first_inside<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        let own = self.spellings();
        others.iter().find(|other| other.spellings().iter().any(|path| own.iter().any(|own| path.starts_with(own))))
    }

    fn spellings(&self) -> Vec<PathBuf> {
        #[cfg(feature = "hub")]
        if let Self::Hub(key) = self {
            return Self::Local(key.cached()).spellings();
        }
        let Some(path) = self.as_path() else { return vec![self.to_string().into()] };
        let folder = local::parent(path).canonicalize().ok();
        let by_name = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
        path.canonicalize().into_iter().chain(by_name).collect()
    }

    pub fn is_file(&self) -> Result<bool> {
        match self {
            Self::Local(path) => Ok(path.is_file()),
            #[cfg(feature = "s3")]
            Self::Object(key) => key.exists(),
            #[cfg(feature = "hub")]
            Self::Hub(key) => Ok(key.is_file()),
        }
    }

    /// What is directly in this folder, by name.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let mut entries: Vec<Listed> = match self {
            Self::Local(path) => {
                let listed = |entry: std::fs::DirEntry| Listed {
                    name: entry.file_name().to_string_lossy().into(),
                    is_folder: entry
                        .file_type()
                        .is_ok_and(|kind| kind.is_dir() || kind.is_symlink() && entry.path().is_dir()),
                };
                let entries =
                    std::fs::read_dir(path).and_then(|entries| entries.map(|entry| entry.map(listed)).collect());
                entries.map_err(|error| Error::io("open", path, error))
            }
            #[cfg(feature = "s3")]
            Self::Object(key) => key.list(),
            #[cfg(feature = "hub")]
            Self::Hub(key) => Ok(key.list()),
        }?;
        entries.sort();
        Ok(entries)
    }

    /// As [`Self::list`], but a folder that is not there is empty.
    pub fn list_if_present(&self) -> Result<Vec<Listed>> {
        // Another process may make or remove the folder meanwhile, so it is looked for before and after.
        let is_absent = || self.as_path().is_some_and(|path| !path.exists());
        if is_absent() {
            return Ok(vec![]);
        }
        self.list().or_else(|error| if is_absent() { Ok(vec![]) } else { Err(error) })
    }

    pub fn open(&self) -> Result<Arc<dyn File>> {
        Ok(match self {
            Self::Local(path) => Arc::new(local::Reader::open(path)?),
            #[cfg(feature = "s3")]
            Self::Object(key) => Arc::new(key.open()?),
            #[cfg(feature = "hub")]
            Self::Hub(key) => Arc::new(key.open()?),
        })
    }

    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let file: Arc<dyn Blob> = self.open()?;
        file.read_all(limit)
    }

    /// For markers and pointers, where invalid bytes can only fail to match.
    pub fn read_text(&self, limit: u64) -> Result<String> {
        Ok(text::decode(&self.read(limit)?).0)
    }

    /// Writes a small file, all or nothing.
    pub fn write(&self, bytes: &[u8], sync: bool) -> Result<()> {
        match self {
            Self::Local(path) => local::replace(path, bytes, sync),
            #[cfg(feature = "s3")]
            Self::Object(key) => key.put(bytes.to_vec()),
            #[cfg(feature = "hub")]
            Self::Hub(_) => Err(self.read_only()),
        }
    }

    /// Writes a small file only if it is not there. A reader may see it empty for a moment.
    pub fn write_if_absent(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Local(path) => {
                let written = std::fs::File::create_new(path).and_then(|mut file| {
                    std::io::Write::write_all(&mut file, bytes).inspect_err(|_| drop(std::fs::remove_file(path)))
                });
                match written {
                    Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => {
                        Err(Error::io("write", path, error))
                    }
                    _ => Ok(()),
                }
            }
            #[cfg(feature = "s3")]
            Self::Object(key) => key.create(bytes.to_vec()).map(drop),
            #[cfg(feature = "hub")]
            Self::Hub(_) => Err(self.read_only()),
        }
    }

    /// Object storage has no folders to create.
    pub fn create_folder(&self) -> Result<()> {
        self.as_path().map_or(Ok(()), local::create_folder)
    }

    /// Removes a file or a folder, if it is there.
    pub fn remove(&self) -> Result<()> {
        match self {
            Self::Local(path) => local::remove(path),
            #[cfg(feature = "s3")]
            Self::Object(key) => key.remove(),
            #[cfg(feature = "hub")]
            Self::Hub(_) => Err(self.read_only()),
        }
    }
}

fn read_only(place: impl fmt::Display) -> Error {
    err!(Usage, "cannot write {place}: mapc only reads from the hub")
        .help("write to a folder, and send that with `hf upload`")
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            #[cfg(feature = "s3")]
            Self::Object(key) => key.fmt(f),
            #[cfg(feature = "hub")]
            Self::Hub(key) => key.fmt(f),
        }
    }
}
