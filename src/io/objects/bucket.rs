//! A bucket's client, and what the clients of all services share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use object_store::multipart::MultipartStore;
use object_store::{BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig};
use tokio::runtime::Runtime;

use super::s3::{self, StatedRegion};
use super::{azure, profile};
use crate::error::{Diagnostic, Result};
use crate::io::read_ahead::ReadAhead;
use crate::threads::{self, lock};

/// The client's own settings give up on a 503 within seconds, and on completing a large upload within 30.
pub const RETRIES: usize = 12;
pub const TIMEOUTS: [(ClientConfigKey, &str); 2] =
    [(ClientConfigKey::Timeout, "15min"), (ClientConfigKey::ReadTimeout, "2min")];

pub fn retries() -> RetryConfig {
    let backoff = BackoffConfig { base: 3.0, ..BackoffConfig::default() };
    RetryConfig { backoff, max_retries: RETRIES, retry_timeout: Duration::from_secs(270) }
}

pub trait Client: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Client for T {}

/// By their names in lower case.
pub type Variables = BTreeMap<String, String>;

/// Those of the environment that begin with `prefix` and are not blank.
fn variables(prefix: &str) -> Variables {
    let mut found = Variables::new();
    for (name, value) in std::env::vars_os() {
        if let Some((name, value)) = name.to_str().zip(value.to_str().map(str::trim))
            && name.starts_with(prefix)
            && !value.is_empty()
        {
            found.insert(name.to_lowercase(), value.into());
        }
    }
    found
}

/// The client puts a setting into a header or a URL, and panics if it does not fit there.
pub fn one_line<'v>(name: &str, value: &'v str) -> Result<&'v str> {
    if value.contains(char::is_control) {
        return Err(err!(Usage, "the setting {name} has a line break or a control character in it")
            .help("correct its variable; in a profile, an indented line continues the line above"));
    }
    Ok(value)
}

/// Naming a plain HTTP endpoint is consent to use it, as it is for other clients.
pub fn is_plain_http(endpoint: &str, variable: &str) -> Result<bool> {
    let url = url::Url::parse(endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    match url.filter(|_| endpoint.bytes().all(|byte| byte.is_ascii_graphic())) {
        Some(url) => Ok(url.scheme() == "http"),
        None => Err(err!(Usage, "the endpoint `{endpoint}` is not a URL")
            .help(format!("write {variable} like https://host:9000"))),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    S3,
    Azure,
}

impl Service {
    pub fn scheme(self) -> &'static str {
        if self == Self::S3 { "s3" } else { "az" }
    }

    /// What to do about a request that has failed for no clearer cause.
    pub fn advice(self) -> &'static str {
        if self == Self::S3 { s3::ADVICE } else { azure::ADVICE }
    }
}

pub struct Bucket {
    pub service: Service,
    pub name: String,
    settings: Variables,
    pub warning: Option<Diagnostic>,
    /// With the region that it was made for, if the server stated that.
    client: Mutex<(Arc<dyn Client>, Option<String>)>,
    region: StatedRegion,
    /// Each has its own, so that a process that was forked can open another.
    runtime: Runtime,
    pub read_ahead: ReadAhead,
}

impl Bucket {
    pub fn new(service: Service, name: &str) -> Result<Self> {
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            let help = format!("write it like {}://bucket/path", service.scheme());
            return Err(err!(Usage, "that is not a bucket's name").help(help));
        }
        let region = StatedRegion::default();
        let mut settings = variables(if service == Service::S3 { "AWS_" } else { "AZURE_" });
        let (warning, client) = match service {
            Service::S3 => (profile::complete(&mut settings)?, s3::client(name, &settings, &region)?),
            Service::Azure => (None, azure::client(name, &settings)?),
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(threads::cores().min(4)).enable_all().build();
        let runtime = runtime.map_err(|error| err!(Io, "cannot start the client: {error}"))?;
        let (client, read_ahead) = (Mutex::new((client, None)), ReadAhead::default());
        Ok(Self { service, name: name.into(), settings, warning, client, region, runtime, read_ahead })
    }

    /// Makes a request, and once more if S3 answers that the bucket is in another region.
    pub fn request<T>(
        &self,
        mut request: impl AsyncFnMut(&dyn Client) -> object_store::Result<T>,
    ) -> Result<object_store::Result<T>> {
        let (client, region) = lock(&self.client).clone();
        let outcome = self.runtime.block_on(request(&*client));
        let stated = self.region.get();
        if outcome.is_ok() || stated == region {
            return Ok(outcome);
        }
        let client = s3::client(&self.name, &self.settings, &self.region)?;
        *lock(&self.client) = (client.clone(), stated);
        Ok(self.runtime.block_on(request(&*client)))
    }
}
