//! Object storage through `object_store`, behind blocking calls.

mod azure;
mod bucket;
mod profile;
mod s3;
mod upload;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStoreExt, PutMode, PutPayload};

pub use self::bucket::Service;
use self::bucket::{Bucket, Client, RETRIES};
pub use self::upload::{Sent, Upload};
use super::{Blob, File, Listed, changed};
use crate::error::{Diagnostic, Error, Result};
use crate::threads::lock;

type Listings = Mutex<HashMap<String, Vec<Listed>>>;

#[derive(Clone)]
pub struct Key {
    bucket: Arc<Bucket>,
    path: String,
    /// The folders that have been listed, if it [remembers](Self::remembering) them.
    listings: Option<Arc<Listings>>,
}

/// The error with only the code and the message of the server's XML, whose other fields repeat the request's token.
fn without_details(error: &object_store::Error) -> String {
    let whole = error.to_string();
    let Some(start) = whole.find("<?xml").or(whole.find("<Error")) else { return whole };
    let field = |name: &str| {
        let rest = whole.split_once(&format!("<{name}>")).map_or("", |(_, rest)| rest);
        rest.split(['<', '\n']).next().unwrap_or_default()
    };
    format!("{}{}: {}", &whole[..start], field("Code"), field("Message"))
}

impl Key {
    /// From `bucket/path`.
    pub fn parse(service: Service, text: &str) -> Result<Self> {
        let (name, path) = text.split_once('/').unwrap_or((text, ""));
        let bucket = Bucket::new(service, name);
        let bucket = bucket.map_err(|error| error.context(format!("cannot use {}://{name}", service.scheme())))?;
        Ok(Self { bucket: Arc::new(bucket), path: path.trim_matches('/').into(), listings: None })
    }

    /// With `remembers`, it and the keys made from it list each folder once, and look for files in those lists.
    pub fn remembering(self, remembers: bool) -> Self {
        Self { listings: remembers.then(Arc::default), ..self }
    }

    fn with_path(&self, path: &str) -> Self {
        Self { bucket: self.bucket.clone(), path: path.into(), listings: self.listings.clone() }
    }

    pub fn join(&self, name: &str) -> Self {
        self.with_path(format!("{}/{name}", self.path).trim_matches('/'))
    }

    pub fn parent(&self) -> Self {
        self.with_path(self.path.rsplit_once('/').map_or("", |(parent, _)| parent))
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    pub fn warning(&self) -> Option<Diagnostic> {
        self.bucket.warning.clone()
    }

    fn call<T>(
        &self,
        action: &str,
        mut request: impl AsyncFnMut(&dyn Client, &Path) -> object_store::Result<T>,
    ) -> Result<T> {
        let path = Path::parse(&self.path).map_err(|error| err!(Usage, "{self} is not a usable key: {error}"))?;
        self.bucket.request(async |client| request(client, &path).await)?.map_err(|error| self.explain(action, &error))
    }

    fn explain(&self, action: &str, error: &object_store::Error) -> Error {
        match error {
            object_store::Error::Precondition { .. } => changed(&self.to_string()),
            object_store::Error::NotFound { .. } => {
                err!(Io, "cannot {action} {self}: it does not exist").help("check the bucket and the key")
            }
            _ => err!(Io, "cannot {action} {self}: {}", without_details(error))
                .help(self.bucket.service.advice())
                .with(self.warning()),
        }
    }

    pub fn exists(&self) -> Result<bool> {
        if let Some(listings) = &self.listings
            && let Some(entries) = lock(listings).get(&self.parent().path)
        {
            return Ok(entries.binary_search(&Listed { name: self.name().into(), is_folder: false }).is_ok());
        }
        let head = async |store: &dyn Client, path: &Path| match store.head(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            // A policy for `folder/*` does not cover the folder's bare name.
            Err(object_store::Error::PermissionDenied { .. })
                if store.list(Some(path)).next().await.is_none_or(|first| first.is_ok()) =>
            {
                Ok(false)
            }
            other => other.map(|_| true),
        };
        if self.path.is_empty() { Ok(false) } else { self.call("look for", head) }
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        let Some(listings) = &self.listings else { return self.list_anew() };
        if let Some(entries) = lock(listings).get(&self.path) {
            return Ok(entries.clone());
        }
        let mut entries = self.list_anew()?;
        entries.sort();
        lock(listings).insert(self.path.clone(), entries.clone());
        Ok(entries)
    }

    fn list_anew(&self) -> Result<Vec<Listed>> {
        let found = self.call("list", async |store, path| store.list_with_delimiter(Some(path)).await)?;
        let files = found.objects.iter().map(|object| (&object.location, false));
        let all = files
            .chain(found.common_prefixes.iter().map(|prefix| (prefix, true)))
            .filter(|(path, _)| path.as_ref() != self.path);
        Ok(all.filter_map(|(path, is_folder)| Some(Listed { name: path.filename()?.into(), is_folder })).collect())
    }

    pub fn open(&self) -> Result<Object> {
        let found = self.call("open", async |store, path| store.head(path).await)?;
        let stamp = format!("{} {}", found.size, found.e_tag.as_deref().unwrap_or_default());
        let modified = found.last_modified.timestamp() as f64;
        Ok(Object { name: self.to_string(), key: self.clone(), size: found.size, tag: found.e_tag, stamp, modified })
    }

    pub fn put(&self, bytes: Vec<u8>) -> Result<()> {
        let payload = PutPayload::from(bytes);
        self.call("write", async |store, path| store.put(path, payload.clone()).await.map(drop))
    }

    /// Writes it only if it is not there, and says whether it did.
    pub fn create(&self, bytes: Vec<u8>) -> Result<bool> {
        let payload = PutPayload::from(bytes);
        self.call("write", async |store, path| {
            match store.put_opts(path, payload.clone(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                other => other.map(|_| true),
            }
        })
    }

    /// Removes this object, and all that have it as their folder.
    pub fn remove(&self) -> Result<()> {
        self.call("remove", async |store, path| {
            let inside: Vec<Path> = store.list(Some(path)).map_ok(|object| object.location).try_collect().await?;
            let delete = async |path: &Path| match store.delete(path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(()),
                outcome => outcome,
            };
            let all = futures_util::stream::iter(inside.iter().chain([path]).map(Ok));
            all.try_for_each_concurrent(32, &delete).await
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", self.bucket.service.scheme(), self.bucket.name, self.path)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub struct Object {
    key: Key,
    name: String,
    size: u64,
    tag: Option<String>,
    stamp: String,
    modified: f64,
}

impl Object {
    fn read(&self, buffer: &mut [u8], offset: u64, is_header: bool) -> Result<()> {
        self.key.bucket.read_ahead.read_at(self, buffer, offset, is_header, |buffer, offset| self.fetch(buffer, offset))
    }

    fn fetch(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let filled = self.key.call("read", async |store, path| {
            let (mut filled, mut failures) = (0, 0);
            loop {
                let range = offset + filled as u64..offset + buffer.len() as u64;
                let options =
                    GetOptions { range: Some(range.into()), if_match: self.tag.clone(), ..GetOptions::default() };
                let mut body = store.get_opts(path, options).await?.into_stream();
                // The client retries a request, but gives up on some connections that drop within a body.
                let broken = loop {
                    match body.next().await {
                        Some(Ok(chunk)) if chunk.len() <= buffer.len() - filled => {
                            buffer[filled..][..chunk.len()].copy_from_slice(&chunk);
                            filled += chunk.len();
                        }
                        Some(Err(error)) if filled < buffer.len() => break error,
                        _ => return Ok(filled),
                    }
                };
                failures += 1;
                if failures > RETRIES {
                    return Err(broken);
                }
            }
        })?;
        if filled == buffer.len() { Ok(()) } else { Err(changed(&self.name)) }
    }
}

impl Blob for Object {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read(buffer, offset, false)
    }

    fn peek_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read(buffer, offset, true)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl File for Object {
    fn stamp(&self) -> &str {
        &self.stamp
    }

    fn identity(&self) -> String {
        self.stamp.clone()
    }

    fn modified(&self) -> f64 {
        self.modified
    }

    /// Every read names the version that it wants.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }
}
