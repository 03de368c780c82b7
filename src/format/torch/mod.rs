//! `torch.save` files: a pickle whose tensors refer to storages, in a zip archive or the older container.

mod distributed;
mod legacy;
mod rebuild;
mod write;
mod zip;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

pub use rebuild::{dtype, is_array, is_tensor};
pub use write::{Saver, save};

use super::pickle::{Pickle, Ref};
use crate::error::{Error, Result};
use crate::io::{Blob, Inputs};
use crate::limits;
use crate::threads::lock;

enum Container {
    Zip(zip::Archive),
    Legacy(HashMap<String, Arc<dyn Blob>>),
}

pub struct TorchFile<'i> {
    blob: Arc<dyn Blob>,
    inputs: &'i Inputs,
    pickle: Arc<Pickle>,
    container: Container,
    /// Each is opened once, so that all reads of it add up to its checksum.
    storages: Mutex<HashMap<String, Arc<dyn Blob>>>,
}

fn damaged(blob: &dyn Blob, cause: impl std::fmt::Display) -> Error {
    err!(Checkpoint: Damaged, "{} is damaged: {cause}", blob.name())
        .help("copy or download it again, or use another save")
}

impl<'i> TorchFile<'i> {
    pub fn open(blob: Arc<dyn Blob>, inputs: &'i Inputs) -> Result<Self> {
        Self::open_like(blob, inputs, None)
    }

    /// Data-parallel ranks often save the very same pickle, which then is parsed only for `like`.
    pub fn open_like(blob: Arc<dyn Blob>, inputs: &'i Inputs, like: Option<&TorchFile>) -> Result<Self> {
        let start = blob.read_range(0, blob.size().min(64))?;
        let (pickle, container) = if start.starts_with(b"PK\x03\x04") {
            let archive = zip::Archive::open(&blob)?;
            let bytes = archive.pickle()?;
            let known = like.filter(|like| matches!(&like.container, Container::Zip(other) if other.pickle_is(&bytes)));
            let parse = || {
                Pickle::parse(&mut &bytes[..])
                    .map(Arc::new)
                    .map_err(|stop| stop.about(blob.name(), |cause| damaged(&*blob, cause)))
            };
            (
                known.map_or_else(parse, |like| Ok(like.pickle.clone()))?,
                Container::Zip(archive.keeping(like.is_none().then_some(bytes))),
            )
        } else if legacy::has_magic(&start) {
            let (pickle, storages) = legacy::open(&blob)?;
            (Arc::new(pickle), Container::Legacy(storages))
        } else {
            return Err(super::not_a_checkpoint(blob.name(), &start));
        };
        Ok(Self { blob, inputs, pickle, container, storages: Mutex::default() })
    }

    pub fn name(&self) -> &str {
        self.blob.name()
    }

    pub fn root(&self) -> Ref<'_> {
        self.pickle.root()
    }

    pub fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        damaged(&*self.blob, cause)
    }

    fn storage(&self, key: &str) -> Result<Arc<dyn Blob>> {
        if let Some(storage) = lock(&self.storages).get(key) {
            return Ok(storage.clone());
        }
        let storage = match &self.container {
            Container::Zip(archive) => archive.storage(key, self.inputs),
            Container::Legacy(storages) => storages.get(key).cloned(),
        };
        let storage = storage.ok_or_else(|| self.damaged(format!("the storage `{key}` is not in it")))?;
        lock(&self.storages).insert(key.into(), storage.clone());
        Ok(storage)
    }

    /// Every tensor inside `value`, with the keys that lead to it.
    pub fn find_tensors<'a>(&self, value: Ref<'a>) -> Result<Vec<(Vec<String>, Ref<'a>)>> {
        let mut search = Search { found: vec![], path: vec![], open: vec![], entered: HashSet::new(), visits: 0 };
        search.visit(value).map_err(|error| error.context(self.name()))?;
        Ok(search.found)
    }
}

struct Search<'a> {
    found: Vec<(Vec<String>, Ref<'a>)>,
    path: Vec<String>,
    /// The containers around the current one, and the objects whose attributes were looked at.
    open: Vec<u32>,
    entered: HashSet<u32>,
    visits: usize,
}

impl<'a> Search<'a> {
    fn visit(&mut self, value: Ref<'a>) -> Result<()> {
        self.visits += 1;
        let is_too_long = || self.path.iter().map(String::len).sum::<usize>() > limits::NAME_BYTES;
        if self.visits > 8 * limits::TENSORS
            || self.found.len() > limits::TENSORS
            || self.open.len() > limits::NESTING
            || is_too_long()
        {
            let (objects, depth, bytes) = (8 * limits::TENSORS, limits::NESTING, limits::NAME_BYTES);
            return Err(
                err!(Checkpoint: TooLarge, "it holds too many objects, nests them too deeply, or has too long a name")
                    .note(format!(
                        "the limits are {objects} objects, {} tensors, {depth} levels and {bytes} bytes",
                        limits::TENSORS
                    ))
                    .help("save the state dict alone"),
            );
        }
        if rebuild::is_tensor(value) {
            self.found.push((self.path.clone(), value));
            return Ok(());
        }
        if self.open.contains(&value.identity()) {
            return Ok(());
        }
        // An object's tensors count too, so that none is lost without a word. For a module, the names are those of its state dict.
        let is_new_object = value.is_object() && value.pairs().len() == 0 && self.entered.insert(value.identity());
        let insides =
            [value.state(), value.arguments()].into_iter().filter(|_| is_new_object).map(|inside| (None, inside));
        let pairs = value.pairs().map(|(key, child)| (Some(key.key().unwrap_or("?".into())), child));
        let items = value.items().enumerate().filter(|(_, item)| item.count().is_none() || item.is_object());
        self.open.push(value.identity());
        self.visits += value.items().len() / 16;
        for (key, child) in pairs.chain(items.map(|(index, item)| (Some(index.to_string()), item))).chain(insides) {
            let depth = self.path.len();
            self.path.extend(key.filter(|key| !["_modules", "_parameters", "_buffers"].contains(&key.as_str())));
            self.visit(child)?;
            self.path.truncate(depth);
        }
        self.open.pop();
        Ok(())
    }
}
