//! One commit of a model on the hub: which it is, and what files it has.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use reqwest::Method;
use serde::Deserialize;

use super::client::{Client, host};
use super::download::Download;
use super::settings::Settings;
use crate::error::Result;
use crate::io::Location;
use crate::io::read_ahead::ReadAhead;
use crate::limits;
use crate::threads::lock;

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

        let client = if settings.is_offline { None } else { Some(Client::new(&settings)?) };
        let (commit, files) = match &client {
            Some(client) => on_the_hub(client, name, revision)?,
            None => in_the_cache(&cache_of(&settings, name), revision)?,
        };
        let (name, revision) = (name.into(), revision.into());
        let (downloads, read_ahead) = Default::default();
        let model = Arc::new(Self { name, revision, commit, files, client, settings, downloads, read_ahead });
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

fn on_the_hub(client: &Client, name: &str, revision: &str) -> Result<(String, BTreeSet<String>)> {
    let url = client.url(["api", "models"].into_iter().chain(name.split('/')).chain(["revision", revision]));
    let response = client.send(&Method::GET, &url, None)?;
    if !response.status().is_success() {
        return Err(client.refusal(&response, name, revision));
    }
    let info: Option<Info> = serde_json::from_reader(std::io::BufReader::new(response.take(limits::CONFIG_BYTES))).ok();
    match info.filter(|info| is_commit(&info.sha) && info.siblings.iter().all(|file| is_relative(&file.rfilename))) {
        Some(info) => Ok((info.sha, info.siblings.into_iter().map(|file| file.rfilename).collect())),
        None => Err(err!(Io, "the answer of {} is not a list of a model's files", host(&url))
            .help("check HF_ENDPOINT and any proxy, and run again")),
    }
}

fn in_the_cache(cache: &Path, revision: &str) -> Result<(String, BTreeSet<String>)> {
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
