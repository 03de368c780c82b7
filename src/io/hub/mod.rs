//! Models on the Hugging Face hub, as folders that can only be read.

mod client;
mod download;
mod model;
mod settings;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use self::download::HubFile;
use self::model::{Model, is_relative};
use super::Listed;
use crate::error::{Diagnostic, Error, Result};

const MAIN: &str = "main";

/// A file or folder in one commit of a model.
#[derive(Clone)]
pub struct Key {
    model: Arc<Model>,
    path: String,
}

/// The model, the revision and the path in `org/name[@revision][/path]`.
fn split(text: &str) -> Option<(String, String, String)> {
    let text = text.trim().trim_end_matches('/');
    // The hub's own client may spell out the kind of repository.
    let mut parts = text.strip_prefix("models/").unwrap_or(text).split('/');
    let (organisation, name) = (parts.next()?, parts.next()?);
    let (name, revision) = name.split_once('@').unwrap_or((name, MAIN));
    let mut revision = revision.replace("%2F", "/").replace("%2f", "/");
    // As in `refs/pr/3`. Other revisions spell a slash as `%2F`.
    if revision == "refs" {
        revision = ["refs", parts.next()?, parts.next()?].join("/");
    }
    let (model, path) = (format!("{organisation}/{name}"), parts.collect::<Vec<_>>().join("/"));
    let is_valid = super::is_hub_name(&model)
        && !["datasets", "spaces"].contains(&organisation)
        && is_relative(&revision)
        && (path.is_empty() || is_relative(&path));
    is_valid.then_some((model, revision, path))
}

impl Key {
    /// From what follows `hf://`. This fixes the commit.
    pub fn parse(text: &str) -> Result<Self> {
        let Some((name, revision, path)) = split(text) else {
            return Err(err!(Usage, "hf://{text} is not a model's name")
                .help("write it like hf://org/name, hf://org/name@revision or hf://org/name/file"));
        };
        let model = Model::open(&name, &revision).map_err(|error| error.context(format!("cannot open hf://{text}")))?;
        Ok(Self { model, path })
    }

    pub fn commit(&self) -> &str {
        &self.model.commit
    }

    pub fn is_only_cached(&self) -> bool {
        self.model.client.is_none()
    }

    pub fn warning(&self) -> Option<Diagnostic> {
        self.model.warning.clone()
    }

    /// Where the local cache has it, or would.
    pub fn cached(&self) -> PathBuf {
        self.model.cached(&self.path)
    }

    pub fn join(&self, name: &str) -> Self {
        Self { model: self.model.clone(), path: format!("{}/{name}", self.path).trim_matches('/').into() }
    }

    /// Nothing lies around a model, so it is its own parent.
    pub fn parent(&self) -> Self {
        Self { model: self.model.clone(), path: self.path.rsplit_once('/').map_or("", |(parent, _)| parent).into() }
    }

    pub fn name(&self) -> &str {
        let whole = if self.path.is_empty() { &self.model.name } else { &self.path };
        whole.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_file(&self) -> bool {
        self.model.files.contains(&self.path)
    }

    /// As in object storage, a folder that is not there is empty.
    pub fn list(&self) -> Vec<Listed> {
        let prefix = if self.path.is_empty() { String::new() } else { format!("{}/", self.path) };
        let mut entries = BTreeSet::new();
        for inner in self.model.files.range(prefix.clone()..).map_while(|path| path.strip_prefix(&prefix)) {
            let name = inner.split('/').next().unwrap_or(inner);
            entries.insert(Listed { name: name.into(), is_folder: name != inner });
        }
        entries.into_iter().collect()
    }

    pub fn open(&self) -> Result<HubFile> {
        if !self.is_file() {
            return Err(self.absent());
        }
        HubFile::open(self)
    }

    pub fn absent(&self) -> Error {
        let place = if self.model.client.is_some() { "that revision" } else { "the local cache" };
        let others = crate::text::list(self.parent().list().into_iter().map(|entry| entry.name), 12);
        err!(Io, "cannot open {self}: {place} has no such file or folder").help(if others.is_empty() {
            "check the name".into()
        } else {
            format!("there are {others}")
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.model.name)?;
        if self.model.revision != MAIN {
            write!(f, "@{}", self.model.revision.replace('/', "%2F"))?;
        }
        if self.path.is_empty() { Ok(()) } else { write!(f, "/{}", self.path) }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn a_name_has_a_model_a_revision_and_a_path() {
        for (text, revision, path) in [
            ("org/name/", "main", ""),
            ("org/name@v1.0/a/b.json", "v1.0", "a/b.json"),
            ("org/name@refs/pr/3/a", "refs/pr/3", "a"),
            ("org/name@fix%2Frope", "fix/rope", ""),
        ] {
            assert_eq!(split(text), Some(("org/name".into(), revision.into(), path.into())));
        }
        for text in ["name", "org/name@", "../name", "org/name/../other", "org/name@..", "org/na me"] {
            assert_eq!(split(text), None, "{text}");
        }
    }
}
