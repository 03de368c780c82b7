//! A path on this machine or in object storage.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::{Blob, File, local};
use crate::error::{Error, Result};
use crate::text;

#[derive(Debug, Clone)]
pub enum Location {
    Local(PathBuf),
    #[cfg(feature = "s3")]
    S3(super::s3::Key),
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
            Some(("s3", rest)) => super::s3::Key::parse(rest).map(Self::S3),
            Some((scheme, _)) => {
                Err(err!(Usage, "this build of mapc cannot reach {scheme}:// locations").help("use a local path"))
            }
            None => Ok(Self::Local(path.into())),
        }
    }

    pub fn as_path(&self) -> Option<&Path> {
        match self {
            Self::Local(path) => Some(path),
            #[cfg(feature = "s3")]
            Self::S3(_) => None,
        }
    }

    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.join(name)),
            #[cfg(feature = "s3")]
            Self::S3(key) => Self::S3(key.join(name)),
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
            Self::S3(key) => Self::S3(key.parent()),
        }
    }

    pub fn name(&self) -> String {
        match self.named() {
            Self::Local(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
            #[cfg(feature = "s3")]
            Self::S3(key) => key.name().into(),
        }
    }

    /// The first of `others` that is this or lies in it, by its name or by what that links to.
    pub fn first_inside<'a>(&self, others: &'a [Self]) -> Option<&'a Self> {
        let own = self.spellings();
        others.iter().find(|other| other.spellings().iter().any(|path| own.iter().any(|own| path.starts_with(own))))
    }

    fn spellings(&self) -> Vec<PathBuf> {
        let Some(path) = self.as_path() else { return vec![self.to_string().into()] };
        let folder = local::parent(path).canonicalize().ok();
        let by_name = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
        path.canonicalize().into_iter().chain(by_name).collect()
    }

    pub fn is_file(&self) -> Result<bool> {
        match self {
            Self::Local(path) => Ok(path.is_file()),
            #[cfg(feature = "s3")]
            Self::S3(key) => key.exists(),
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
            Self::S3(key) => key.list(),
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
            Self::S3(key) => Arc::new(key.open()?),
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
            Self::S3(key) => key.put(bytes.to_vec()),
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
            Self::S3(key) => key.create(bytes.to_vec()).map(drop),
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
            Self::S3(key) => key.remove(),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            #[cfg(feature = "s3")]
            Self::S3(key) => key.fmt(f),
        }
    }
}
