//! One commit of a model on the hub: which it is, and what files it has.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use reqwest::{Method, Url};
use serde::Deserialize;

use super::client::{ATTEMPTS, Client, host, is_passing};
use super::download::Download;
use super::settings::Settings;
use crate::error::{Diagnostic, Error, Result};
use crate::io::Location;
use crate::io::read_ahead::ReadAhead;
use crate::threads::lock;
use crate::{limits, text};

/// The models that are open, with the process that opened them. A job that names one twice gets one commit.
static OPEN: Mutex<Vec<(u32, Weak<Model>)>> = Mutex::new(Vec::new());

pub struct Model {
    /// As in `org/name`.
    pub name: String,
    /// As the user gave it.
    pub revision: String,
    pub commit: String,
    pub files: BTreeSet<String>,
    /// Nothing, if it is offline.
    pub client: Option<Client>,
    /// That only the cache is used, and why.
    pub warning: Option<Diagnostic>,
    settings: Settings,
    /// Where each file that has been opened is served from.
    pub downloads: Mutex<HashMap<String, Download>>,
    pub read_ahead: ReadAhead,
}

#[derive(Deserialize)]
struct Info {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a name stays inside the folder that it is joined to.
pub fn is_relative(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains('\0'))
}

fn cache_of(settings: &Settings, name: &str) -> PathBuf {
    settings.cache.join(format!("models--{}", name.replace('/', "--")))
}

impl Model {
    pub fn open(name: &str, revision: &str) -> Result<Arc<Self>> {
        let (settings, process) = (Settings::read()?, std::process::id());
        let is_same =
            |model: &Arc<Self>| (&*model.name, &*model.revision, &model.settings) == (name, revision, &settings);
        let known = lock(&OPEN)
            .iter()
            .filter(|(owner, _)| *owner == process)
            .filter_map(|(_, model)| model.upgrade())
            .find(is_same);
        if let Some(model) = known {
            return Ok(model);
        }

        let cached = || in_the_cache(&cache_of(&settings, name), revision);
        let (mut client, mut warning) = (None, None);
        let (commit, files) = if settings.is_offline {
            let listing = cached()?;
            warning = Some(only_cached(err!(Io, "HF_HUB_OFFLINE is set"), name, &listing));
            listing
        } else {
            match on_the_hub(client.insert(Client::new(&settings)?), name, revision)? {
                Ok(listing) => listing,
                Err(outage) => {
                    let listing = cached().map_err(|_| outage.clone())?;
                    (client, warning) = (None, Some(only_cached(outage, name, &listing)));
                    listing
                }
            }
        };
        let (name, revision) = (name.into(), revision.into());
        let (downloads, read_ahead) = Default::default();
        let model = Arc::new(Self { name, revision, commit, files, client, warning, settings, downloads, read_ahead });
        let mut open = lock(&OPEN);
        open.retain(|(_, model)| model.strong_count() > 0);
        open.push((process, Arc::downgrade(&model)));
        Ok(model)
    }

    /// Where the hub's own client would have put this file.
    pub fn cached(&self, path: &str) -> PathBuf {
        cache_of(&self.settings, &self.name).join("snapshots").join(&self.commit).join(path)
    }
}

/// A commit and its files.
type Listing = (String, BTreeSet<String>);

/// The cache does not show whether it has all of a model, and a tokenizer or a template is easily missing.
fn only_cached(cause: Error, name: &str, (commit, files): &Listing) -> Diagnostic {
    let help = format!("only the local cache's files of commit {commit} are used: {}", text::list(files, 12));
    cause.context(format!("hf://{name}")).help(help).into_warning()
}

/// The inner error is an outage, for which the cache may make up, and the outer one the hub's refusal.
fn on_the_hub(client: &Client, name: &str, revision: &str) -> Result<Result<Listing>> {
    let url = client.url(["api", "models"].into_iter().chain(name.split('/')).chain(["revision", revision]));
    for _ in 0..ATTEMPTS {
        let response = match client.send(&Method::GET, &url, None) {
            Ok(response) if response.status().is_success() => response,
            Ok(response) if is_passing(response.status()) => {
                return Ok(Err(client.refusal(&response, name, revision)));
            }
            Ok(response) => return Err(client.refusal(&response, name, revision)),
            Err(outage) => return Ok(Err(outage)),
        };
        let mut body = Vec::new();
        if response.take(limits::CONFIG_BYTES).read_to_end(&mut body).is_ok() {
            return parse(&body, &url).map(Ok);
        }
    }
    Ok(Err(err!(Io, "the connection to {} keeps breaking", host(&url)).help("check the network, and run again")))
}

fn parse(body: &[u8], url: &Url) -> Result<Listing> {
    let info: Option<Info> = serde_json::from_slice(body).ok();
    match info.filter(|info| is_commit(&info.sha) && info.siblings.iter().all(|file| is_relative(&file.rfilename))) {
        Some(info) => Ok((info.sha, info.siblings.into_iter().map(|file| file.rfilename).collect())),
        None => Err(err!(Io, "the answer of {} is not a list of a model's files", host(url))
            .help("check HF_ENDPOINT and any proxy, and run again")),
    }
}

fn in_the_cache(cache: &Path, revision: &str) -> Result<Listing> {
    let named = Location::Local(cache.join("refs").join(revision)).read_text(4096).unwrap_or(revision.into());
    let (commit, mut files) = (named.trim(), BTreeSet::new());
    let snapshot = Location::Local(cache.join("snapshots").join(commit));
    let mut folders = if is_commit(commit) { vec![String::new()] } else { vec![] };
    while let Some(folder) = folders.pop() {
        for entry in snapshot.join(&folder).list_if_present()? {
            let path = format!("{folder}{}", entry.name);
            if !entry.is_folder {
                files.insert(path);
            } else if path.matches('/').count() < 8 {
                folders.push(format!("{path}/"));
            }
        }
    }
    if files.is_empty() {
        return Err(err!(Io, "HF_HUB_OFFLINE is set, and {} has no revision `{revision}`", cache.display())
            .help("unset it, or fill the cache with `hf download`"));
    }
    Ok((commit.into(), files))
}
