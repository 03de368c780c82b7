//! A file of a model on the hub, read by ranges or from the local cache.

use std::io::Read;

use reqwest::blocking::Response;
use reqwest::{Method, StatusCode, Url};

use super::Key;
use super::client::{ATTEMPTS, Client, header, host, pause, redirection};
use crate::error::{Error, Result};
use crate::io::{Blob, File, changed, local};
use crate::limits;
use crate::threads::lock;

/// Where a file's bytes are. The hub counts its own requests, so ranges go straight to the host that it names.
#[derive(Clone)]
pub struct Download {
    size: u64,
    url: Url,
}

pub struct HubFile {
    key: Key,
    name: String,
    size: u64,
    stamp: String,
    cached: Option<local::Reader>,
}

impl HubFile {
    fn read(&self, buffer: &mut [u8], offset: u64, is_header: bool) -> Result<()> {
        if let Some(file) = &self.cached {
            return file.read_at(buffer, offset);
        }
        let fetch = |buffer: &mut [u8], offset| {
            self.fetch(buffer, offset).map_err(|error| error.context(format!("cannot read {}", self.name)))
        };
        self.key.model.read_ahead.read_at(self, buffer, offset, is_header, fetch)
    }

    pub fn open(key: &Key) -> Result<Self> {
        let path = key.model.cached(&key.path);
        let cached = if path.is_file() { Some(local::Reader::open(&path)?) } else { None };
        let size = match &cached {
            Some(file) => file.size(),
            None => key.download().map_err(|error| error.context(format!("cannot open {key}")))?.size,
        };
        Ok(Self {
            key: key.clone(),
            name: key.to_string(),
            size,
            stamp: format!("{size} {}", key.model.commit),
            cached,
        })
    }

    fn fetch(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (client, mut filled, mut failures) = (self.key.client()?, 0, 0);
        loop {
            let (url, start) = (self.key.download()?.url, offset + filled as u64);
            let range = format!("{start}-{}", offset + buffer.len() as u64 - 1);
            let mut response = client.send(&Method::GET, &url, Some(&format!("bytes={range}")))?;
            let fault = if response.status().is_success() {
                self.seek(&mut response, start)?;
                let before = filled;
                while let Ok(count @ 1..) = response.read(&mut buffer[filled..]) {
                    filled += count;
                }
                if filled == buffer.len() {
                    return Ok(());
                }
                // A connection that keeps dropping still gets there, as long as each brings something.
                if filled - before >= 1 << 16 {
                    continue;
                }
                err!(Io, "the connection to {} keeps breaking", host(&url)).help("check the network, and run again")
            } else if !client.is_hub(response.url()) && [400, 401, 403, 410].contains(&response.status().as_u16()) {
                // The link has expired.
                lock(&self.key.model.downloads).remove(&self.key.path);
                self.key.refusal(client, &response)
            } else {
                return Err(self.key.refusal(client, &response));
            };
            failures += 1;
            if failures == ATTEMPTS {
                return Err(fault);
            }
            std::thread::sleep(pause(failures - 1));
        }
    }

    /// Sees that what is read next of `response` is this file from `start` on.
    fn seek(&self, response: &mut Response, start: u64) -> Result<()> {
        self.key.check_commit(response)?;
        if response.status() == StatusCode::PARTIAL_CONTENT {
            let stated = header(response, "content-range").unwrap_or_default();
            if stated.starts_with(&format!("bytes {start}-")) && stated.ends_with(&format!("/{}", self.size)) {
                return Ok(());
            }
        } else if response.content_length() == Some(self.size) && self.size <= limits::CONFIG_BYTES {
            // Some mirrors send a small file whole.
            if std::io::copy(&mut response.take(start), &mut std::io::sink()).is_ok_and(|skipped| skipped == start) {
                return Ok(());
            }
        }
        Err(err!(Io, "{} does not send the range that is asked for", host(response.url()))
            .help("check HF_ENDPOINT and any proxy, or fill the cache with `hf download`"))
    }
}

impl Key {
    fn client(&self) -> Result<&Client> {
        self.model.client.as_ref().ok_or_else(|| {
            err!(Io, "HF_HUB_OFFLINE is set, and the cache lacks it")
                .help("unset it, or fill the cache with `hf download`")
        })
    }

    fn refusal(&self, client: &Client, response: &Response) -> Error {
        client.refusal(response, &self.model.name, &self.model.commit)
    }

    fn check_commit(&self, response: &Response) -> Result<()> {
        match header(response, "x-repo-commit") {
            Some(commit) if commit != self.model.commit => Err(changed(&self.model.name)),
            _ => Ok(()),
        }
    }

    fn download(&self) -> Result<Download> {
        let (model, client) = (&self.model, self.client()?);
        if let Some(known) = lock(&model.downloads).get(&self.path) {
            return Ok(known.clone());
        }
        let url = client.url(model.name.split('/').chain(["resolve", &model.commit]).chain(self.path.split('/')));
        let response = client.send(&Method::HEAD, &url, None)?;
        let (url, size) = match redirection(&response) {
            Some(elsewhere) => (elsewhere, header(&response, "x-linked-size")),
            None if response.status().is_success() => (response.url().clone(), header(&response, "content-length")),
            None => return Err(self.refusal(client, &response)),
        };
        self.check_commit(&response)?;
        let Some(size) = size.and_then(|size| size.parse().ok()) else {
            return Err(
                err!(Io, "{} does not tell its size", host(response.url())).help("check HF_ENDPOINT and any proxy")
            );
        };
        let download = Download { size, url };
        lock(&model.downloads).insert(self.path.clone(), download.clone());
        Ok(download)
    }
}

impl Blob for HubFile {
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
        self.cached.is_none()
    }
}

impl File for HubFile {
    fn stamp(&self) -> &str {
        &self.stamp
    }

    fn identity(&self) -> String {
        self.stamp.clone()
    }

    /// The files of one commit are equally old.
    fn modified(&self) -> f64 {
        0.0
    }

    fn check_unchanged(&self) -> Result<()> {
        self.cached.as_ref().map_or(Ok(()), File::check_unchanged)
    }
}
