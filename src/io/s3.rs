//! S3 through `object_store`, behind blocking calls. Endpoint and credentials come from the `AWS_*` variables.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig,
};
use tokio::runtime::Runtime;

use super::{Blob, File, Listed, changed, check_range};
use crate::error::{Error, Result};
use crate::threads::lock;

/// Headers are read in many small steps, which one request can serve.
const READ_AHEAD: u64 = 128 << 10;
const RETRIES: usize = 12;

struct Bucket {
    name: String,
    store: AmazonS3,
    /// Each has its own, so that a process that was forked can open another.
    runtime: Runtime,
    /// The latest small reads: object, offset and bytes.
    recent: Mutex<Vec<(String, u64, Vec<u8>)>>,
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

fn client(bucket: &str) -> Result<AmazonS3> {
    // The client's own settings give up on a 503 within seconds, and on completing a large upload within 30.
    let backoff = BackoffConfig { base: 3.0, ..BackoffConfig::default() };
    let mut builder = AmazonS3Builder::new()
        .with_retry(RetryConfig { backoff, max_retries: RETRIES, retry_timeout: Duration::from_secs(270) })
        .with_config(Setting::Client(ClientConfigKey::Timeout), "15min")
        .with_config(Setting::Client(ClientConfigKey::ReadTimeout), "2min");
    for (name, value) in std::env::vars_os() {
        let name = name.to_str().filter(|name| name.starts_with("AWS_"));
        let setting = name.and_then(|name| name.to_lowercase().parse().ok());
        if let (Some(setting), Some(value)) = (setting, value.to_str().map(str::trim).filter(|text| !text.is_empty())) {
            builder = builder.with_config(setting, value);
        }
    }
    // The client would go on without a word as the machine's own role, which is another identity.
    let has_credentials = is_set("AWS_ACCESS_KEY_ID") || is_set("AWS_SKIP_SIGNATURE");
    if is_set("AWS_PROFILE") && !has_credentials {
        return Err(err!(Usage, "AWS_PROFILE is set, and mapc does not read profiles")
            .help("run `eval \"$(aws configure export-credentials --format env)\"`, or unset AWS_PROFILE"));
    }
    if let Some(endpoint) =
        [Setting::S3Endpoint, Setting::Endpoint].iter().find_map(|key| builder.get_config_value(key))
    {
        let url = url::Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.filter(|_| endpoint.bytes().all(|byte| byte.is_ascii_graphic())).ok_or_else(|| {
            err!(Usage, "the endpoint `{endpoint}` is not a URL").help("write AWS_ENDPOINT_URL like https://host:9000")
        })?;
        // Naming a plain HTTP endpoint is consent to use it, as it is for other S3 clients.
        builder = builder.with_allow_http(url.scheme() == "http");
    }
    if bucket.is_empty() || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
        return Err(err!(Usage, "that is not a bucket's name").help("write it like s3://bucket/path"));
    }
    builder.with_bucket_name(bucket).build().map_err(|error| err!(Usage, "{error}"))
}

#[derive(Clone)]
pub struct Key {
    bucket: Arc<Bucket>,
    path: String,
}

impl Key {
    /// From `bucket/path`.
    pub fn parse(text: &str) -> Result<Self> {
        let (name, path) = text.split_once('/').unwrap_or((text, ""));
        let store = client(name).map_err(|error| error.context(format!("cannot use s3://{name}")))?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(crate::threads::cores().min(4))
            .enable_all()
            .build();
        let runtime = runtime.map_err(|error| err!(Io, "cannot start the S3 client: {error}"))?;
        let bucket = Arc::new(Bucket { name: name.into(), store, runtime, recent: Mutex::default() });
        Ok(Self { bucket, path: path.trim_matches('/').into() })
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

    fn call<T>(
        &self,
        action: &str,
        request: impl AsyncFnOnce(&AmazonS3, &Path) -> object_store::Result<T>,
    ) -> Result<T> {
        let path = Path::parse(&self.path).map_err(|error| err!(Usage, "{self} is not a usable key: {error}"))?;
        self.bucket.runtime.block_on(request(&self.bucket.store, &path)).map_err(|error| self.explain(action, &error))
    }

    fn explain(&self, action: &str, error: &object_store::Error) -> Error {
        match error {
            object_store::Error::Precondition { .. } => changed(&self.to_string()),
            object_store::Error::NotFound { .. } => {
                err!(Io, "cannot {action} {self}: it does not exist").help("check the bucket and the key")
            }
            _ => err!(Io, "cannot {action} {self}: {error}").help(
                "check AWS_ENDPOINT_URL, AWS_REGION and the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ),
        }
    }

    pub fn exists(&self) -> Result<bool> {
        let head = async |store: &AmazonS3, path: &Path| match store.head(path).await {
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
        self.call("write", async |store, path| store.put(path, bytes.into()).await.map(drop))
    }

    /// Writes it only if it is not there, and says whether it did.
    pub fn create(&self, bytes: Vec<u8>) -> Result<bool> {
        self.call("write", async |store, path| match store.put_opts(path, bytes.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            other => other.map(|_| true),
        })
    }

    /// Removes this object, and all that have it as their folder.
    pub fn remove(&self) -> Result<()> {
        self.call("remove", async |store, path| {
            let inside: Vec<Path> = store.list(Some(path)).map_ok(|object| object.location).try_collect().await?;
            for path in inside.iter().chain([path]) {
                match store.delete(path).await {
                    Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    pub fn start_upload(&self) -> Result<Upload> {
        let id = self.call("start writing", async |store, path| store.create_multipart(path).await)?;
        Ok(Upload { key: self.clone(), id: Some(id), parts: Mutex::default() })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket.name, self.path)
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

impl Upload {
    pub fn put_part(&self, index: usize, bytes: Vec<u8>) -> Result<()> {
        let (id, payload) = (self.id.clone().unwrap_or_default(), PutPayload::from(bytes));
        let part = self.key.call("write", async |store, path| {
            // S3 answers a body that stalled with a 400, which the client takes as final.
            for _ in 0..RETRIES {
                match store.put_part(path, &id, index, payload.clone()).await {
                    Err(error) if error.to_string().contains("<Code>RequestTimeout</Code>") => {}
                    outcome => return outcome,
                }
            }
            store.put_part(path, &id, index, payload).await
        })?;
        lock(&self.parts).insert(index, part);
        Ok(())
    }

    pub fn complete(mut self) -> Result<()> {
        let (id, parts) = (self.id.clone().unwrap_or_default(), lock(&self.parts).values().cloned().collect());
        self.key.call("finish writing", async |store, path| store.complete_multipart(path, &id, parts).await)?;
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
        let length = buffer.len() as u64;
        check_range(self, offset, length)?;
        if length == 0 || length > READ_AHEAD / 2 {
            return if length == 0 { Ok(()) } else { self.fetch(buffer, offset) };
        }
        let (recent, version) = (&self.key.bucket.recent, format!("{} {}", self.name, self.stamp));
        let holds = |(object, start, bytes): &&(String, u64, Vec<u8>)| {
            *object == version && *start <= offset && offset + length <= start + bytes.len() as u64
        };
        if let Some((_, start, bytes)) = lock(recent).iter().find(holds) {
            return bytes.read_at(buffer, offset - start);
        }
        let start = offset.min(self.size.saturating_sub(READ_AHEAD));
        let mut bytes = vec![0; READ_AHEAD.min(self.size) as usize];
        self.fetch(&mut bytes, start)?;
        bytes.read_at(buffer, offset - start)?;
        let mut recent = lock(recent);
        recent.truncate(31);
        recent.insert(0, (version, start, bytes));
        Ok(())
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
