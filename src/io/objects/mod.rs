//! Object storage through `object_store`, behind blocking calls.

mod azure;
mod bucket;
mod profile;
mod s3;

use std::fmt;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt};
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStoreExt, PutMode, PutPayload};

pub use self::bucket::Service;
use self::bucket::{Bucket, Client, RETRIES};
use super::{Blob, File, Listed, changed};
use crate::error::{Diagnostic, Error, Result};
use crate::threads::lock;

#[derive(Clone)]
pub struct Key {
    bucket: Arc<Bucket>,
    path: String,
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
        Ok(Self { bucket: Arc::new(bucket), path: path.trim_matches('/').into() })
    }

    pub fn join(&self, name: &str) -> Self {
        Self { bucket: self.bucket.clone(), path: format!("{}/{name}", self.path).trim_matches('/').into() }
    }

    pub fn parent(&self) -> Self {
        Self { bucket: self.bucket.clone(), path: self.path.rsplit_once('/').map_or("", |(parent, _)| parent).into() }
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
            all.try_for_each_concurrent(32, |path| delete(path)).await
        })
    }

    pub fn start_upload(&self) -> Result<Upload> {
        let id = self.call("start writing", async |store, path| store.create_multipart(path).await)?;
        Ok(Upload { key: self.clone(), id: Some(id), parts: Mutex::default() })
    }

    pub fn resume_upload(&self, sent: Sent) -> Upload {
        let parts = sent.parts.into_iter().map(|content_id| PartId { content_id }).enumerate().collect();
        Upload { key: self.clone(), id: Some(sent.id), parts: Mutex::new(parts) }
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

/// A multipart upload. Nothing shows until it is completed, and dropping it first aborts it.
pub struct Upload {
    key: Key,
    id: Option<String>,
    parts: Mutex<std::collections::BTreeMap<usize, PartId>>,
}

/// What it takes to complete an upload in another run.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Sent {
    id: String,
    parts: Vec<String>,
}

impl Upload {
    pub fn sent(&self) -> Sent {
        let parts = lock(&self.parts).values().map(|part| part.content_id.clone()).collect();
        Sent { id: self.id.clone().unwrap_or_default(), parts }
    }

    /// Whether it has been neither completed nor aborted. A part of an `unused` index tells, and is never included.
    pub fn is_open(&self, unused: usize) -> bool {
        self.put_part(unused, vec![0]).is_ok() && lock(&self.parts).remove(&unused).is_some()
    }

    pub fn leave_open(mut self) {
        self.id = None;
    }

    pub fn put_part(&self, index: usize, bytes: Vec<u8>) -> Result<()> {
        // An empty file has one empty part in S3, and none in Azure.
        if bytes.is_empty() && self.key.bucket.service == Service::Azure {
            return Ok(());
        }
        let (id, payload) = (self.id.clone().unwrap_or_default(), PutPayload::from(bytes));
        let part = self.key.call("write", async |store, path| {
            // S3 answers a body that stalled with a 400, which the client takes as final.
            for _ in 0..RETRIES {
                match store.put_part(path, &id, index, payload.clone()).await {
                    Err(error) if error.to_string().contains("<Code>RequestTimeout</Code>") => {}
                    outcome => return outcome,
                }
            }
            store.put_part(path, &id, index, payload.clone()).await
        })?;
        lock(&self.parts).insert(index, part);
        Ok(())
    }

    pub fn complete(mut self) -> Result<()> {
        let (id, parts): (_, Vec<_>) =
            (self.id.clone().unwrap_or_default(), lock(&self.parts).values().cloned().collect());
        self.key
            .call("finish writing", async |store, path| store.complete_multipart(path, &id, parts.clone()).await)?;
        self.id = None;
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(id) = self.id.take() {
            drop(self.key.call("abort", async |store, path| store.abort_multipart(path, &id).await));
        }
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
