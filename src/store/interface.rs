//! What a store is to the rest of mapc, and the list of all stores.

use super::dcp::{DcpStore, Olmo, Torchtitan};
use super::deepspeed::{DeepSpeed, Universal};
use super::folder::Folder;
use super::gguf::Gguf;
use super::megatron::{FullyReshardable, MegatronRanks, TorchDist};
use super::meta::Meta;
use super::names::ARGS_FILE;
use super::one_file::{LITGPT, TORCHTUNE};
use super::ranks::{DTensorRanks, Ranks};
use super::save::TrainersSave;
use super::vllm::Vllm;
use super::write::Container;
use super::{Checkpoint, Content, OutputFile, Request};
use crate::error::{Diagnostic, Result};
use crate::io::{Listed, Location};
use crate::mesh::Grid;
use crate::text;

/// A folder is offered to them in this order, so a special kind of store comes before the general one.
pub const ALL: [&dyn Store; 17] = [
    &TorchDist,
    &FullyReshardable,
    &Olmo,
    &DcpStore,
    &Torchtitan,
    &DeepSpeed,
    &Universal,
    &MegatronRanks,
    &Meta,
    &Vllm,
    &Gguf,
    &LITGPT,
    &TORCHTUNE,
    &Ranks(Container::Torch),
    &DTensorRanks,
    &Folder(Container::Safetensors),
    &TrainersSave,
];

/// A way of keeping a checkpoint in files.
pub trait Store: Sync {
    fn traits(&self) -> Traits;

    /// Whether only this store has files of such a name.
    fn has_file(&self, _name: &str) -> bool {
        false
    }

    /// Whether only this store has folders of such a name.
    fn has_folder(&self, _name: &str) -> bool {
        false
    }

    /// Reads the headers of the checkpoint in `folder`, if the names there show that it is this store's.
    ///
    /// Files that anyone may have named are told apart by `detect`, after every store has declined.
    fn open(&self, _folder: &Location, _entries: &[Listed], _request: Request) -> Result<Option<Checkpoint>> {
        Ok(None)
    }

    /// Adds what the files around an opened checkpoint record about it.
    fn look_around(&self, _checkpoint: &mut Checkpoint, _folder: &Location, _request: Request) -> Result<()> {
        Ok(())
    }

    fn can_hold(&self, mesh: Grid) -> bool {
        mesh == Grid::WHOLE
    }

    /// The files of weights, each of at most `largest` bytes if the store can split them.
    ///
    /// The file that makes the checkpoint loadable is last.
    fn lay_out(&self, _content: &Content, _largest: u64) -> Result<Vec<OutputFile>> {
        Err(err!(Usage, "a conversion cannot write {}", self.traits().description).help("choose another --format"))
    }

    /// What a user has to know to resume from the optimizer in `content`.
    fn on_resuming(&self, _content: &Content) -> Option<Diagnostic> {
        None
    }

    /// If it writes a file at this path, a name that all of that checkpoint's files share. `--force` replaces those.
    fn checkpoint_of(&self, _path: &[&str]) -> Option<String> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Traits {
    /// What maps know it by, as `store`, and what `--format` takes.
    pub name: &'static str,
    pub description: &'static str,
    pub is_written: bool,
    /// The general `--format` that it is a kind of.
    pub format: Option<&'static str>,
    /// The framework whose names its tensors always have.
    pub framework: Option<&'static str>,
    /// Where `args` are written, unless its own files have them.
    pub args_file: Option<&'static str>,
    /// Where the Hugging Face config is written.
    pub config_file: &'static str,
    /// It holds a split model's tensors whole, so that degrees decide only the padding.
    pub joins_ranks: bool,
    /// Its weights are in a step's folder, below a file that points to it.
    pub has_step_folders: bool,
    /// It holds any nested state: the optimizer beside the weights, and keys for `--select`.
    pub is_nested: bool,
    /// Each of its files is a state dict that a library loads as it is.
    pub is_plain: bool,
    /// It is a file and no folder, and has the config and the tokenizer inside.
    pub is_one_file: bool,
    /// It is where a framework resumes from, and holds the optimizer in that framework's own form.
    pub is_for_resuming: bool,
    /// The store that it adds the optimizer to, and that maps take it for.
    pub extends: Option<&'static str>,
    /// The keys of `--set` that are its own, and no map's.
    pub settings: &'static [&'static str],
}

impl Traits {
    pub fn new(name: &'static str, description: &'static str) -> Self {
        Self {
            name,
            description,
            is_written: true,
            format: None,
            framework: None,
            args_file: Some(ARGS_FILE),
            config_file: "config.json",
            joins_ranks: false,
            has_step_folders: false,
            is_nested: false,
            is_plain: false,
            is_one_file: false,
            is_for_resuming: false,
            extends: None,
            settings: &[],
        }
    }

    pub fn read_only(name: &'static str, description: &'static str) -> Self {
        Self { is_written: false, ..Self::new(name, description) }
    }
}

/// A live model's tensors, which have no files.
pub struct Memory;

impl Store for Memory {
    fn traits(&self) -> Traits {
        Traits::read_only("memory", "tensors in memory")
    }
}

impl Default for &'static dyn Store {
    fn default() -> Self {
        &Memory
    }
}

fn written() -> impl Iterator<Item = &'static dyn Store> {
    ALL.into_iter().filter(|store| store.traits().is_written)
}

pub fn writable_names() -> impl Iterator<Item = &'static str> {
    written().map(|store| store.traits().name)
}

/// The store that a conversion can write under this name.
pub fn named(name: &str) -> Option<&'static dyn Store> {
    written().find(|store| store.traits().name == name)
}

/// The output's store, from the one that the map names and the one that `--format` asks for instead.
pub fn choose(usual: Option<&str>, format: Option<&str>, mesh: Grid) -> Result<&'static dyn Store> {
    if let Some(store) = usual.and_then(named)
        && format.is_some()
        && store.traits().format == format
    {
        return Ok(store);
    }
    let is_whole = mesh == Grid::WHOLE;
    match format.or(usual).unwrap_or("safetensors") {
        "safetensors" | "hf" if is_whole => Ok(&Folder(Container::Safetensors)),
        "safetensors" | "hf" => Ok(&Ranks(Container::Safetensors)),
        "torch" if is_whole => Ok(&Folder(Container::Torch)),
        "torch" => Ok(&Ranks(Container::Torch)),
        name => named(name).ok_or_else(|| {
            let names = ["safetensors", "torch"].into_iter().chain(writable_names());
            err!(Usage, "there is no format `{name}`").help(text::suggest(name, names))
        }),
    }
}

pub fn is_stores_file(name: &str) -> bool {
    ALL.iter().any(|store| store.has_file(name))
}

pub fn is_stores_folder(name: &str) -> bool {
    ALL.iter().any(|store| store.has_folder(name))
}
