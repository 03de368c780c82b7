//! What a conversion can be told.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use globset::{Glob, GlobSet};
use serde_json::Value;

use super::{Lora, quantised};
use crate::compile::{IDENTITY, Leftovers, Settings};
use crate::dtype::DType;
use crate::error::Result;
use crate::io::{Inputs, Location};
use crate::mesh::{Grid, Mesh};
use crate::output::Worker;
use crate::runtime::Resources;
use crate::store::{self, Request};

/// The command line's options, under the same names. Start from `Options::default()`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// A folder, or for GGUF a file. By default it is a new one beside the input.
    pub output: Option<PathBuf>,
    /// Applies a map from its right side to its left.
    pub reverse: bool,
    /// The framework whose model class the input's tensors belong to.
    pub from: Option<String>,
    /// Folders of further maps, which count as built-in ones do. Those in `MAPC_PATH` come after them.
    pub maps: Vec<PathBuf>,
    /// The output's degrees.
    pub mesh: Mesh,
    /// The degrees of further axes that the output's map declares, such as `etp`.
    pub axes: BTreeMap<String, u32>,
    /// The input's tensor-parallel degree, where its files cannot tell.
    pub from_tp: Option<u32>,
    /// The same for pipeline stages.
    pub from_pp: Option<u32>,
    /// The same for expert ranks.
    pub from_ep: Option<u32>,
    /// The same for further axes.
    pub from_axes: BTreeMap<String, u32>,
    /// The output's store, if not the framework's usual one.
    pub format: Option<String>,
    /// In place of the config in or beside the checkpoint.
    pub config: Option<Value>,
    /// The file or folder that has that config. It is never replaced, and a folder's tokenizer is carried along.
    pub config_path: Option<PathBuf>,
    /// The model that training started from. It supplies missing files, and vouches for names and shapes.
    pub base: Option<PathBuf>,
    /// Globs of tensors to take from `base` where the checkpoint lacks them.
    pub fill: Vec<String>,
    /// Config values, options and choices for the output.
    pub set: Settings,
    /// The same for the input.
    pub from_set: Settings,
    /// Globs of unclaimed tensors to carry over.
    pub keep: Vec<String>,
    /// Globs of unclaimed tensors to leave out.
    pub drop: Vec<String>,
    /// The key in a trainer's dict under which the weights are.
    pub select: Option<String>,
    /// Takes the first of replicas that differ, and warns, instead of refusing.
    pub first_replica: bool,
    /// Casts floating-point weights, but not the scales of quantised ones.
    pub dtype: Option<DType>,
    /// Globs of tensors that `dtype` spares, by their names in the input or the output.
    pub keep_dtype: Vec<String>,
    /// Writes dense weights in place of quantised ones.
    pub dequantize: bool,
    /// The scheme to quantise by: `fp8`, `fp8-ue8m0`, `fp8-channel` or `int4`, and for GGUF `q8_0` or `q4_0`.
    pub quantize: Option<String>,
    /// A config or a model whose scheme, sizes and exempt modules to quantise by.
    pub quantize_like: Option<PathBuf>,
    /// What to make of an input that has a LoRA adapter.
    pub lora: Option<Lora>,
    /// In place of the `adapter_config.json` beside the checkpoint.
    pub adapter_config: Option<Value>,
    /// Which of a checkpoint's several adapters to take.
    pub adapter_name: Option<String>,
    /// Carries Adam's state too, and the further state of a trainer's save.
    pub optimizer: bool,
    /// Bytes; 5 GB by default.
    pub max_shard_size: u64,
    /// Checks all that headers can tell, and writes nothing.
    pub dry_run: bool,
    /// Replaces an earlier checkpoint at the output.
    pub force: bool,
    /// Flushes the output to storage before it appears; on by default.
    pub sync: bool,
    /// This process's place among those that convert together.
    pub worker: Worker,
    /// How long another worker may be silent.
    pub timeout: Duration,
    /// Memory, threads and device.
    pub resources: Resources,
    /// Reads a trainer's further state, even without its optimizer.
    pub(crate) with_state: bool,
    /// What was in `set` for the output's store.
    pub(crate) store_settings: Settings,
    /// What has been read for these options. Holding it keeps a model on the hub at one commit for the whole job.
    pub(crate) opened: Vec<Location>,
    /// The layout's tensors to read, where one rank loads its share.
    pub(crate) needs: Option<std::sync::Arc<crate::compile::Needs>>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            output: None,
            reverse: false,
            from: None,
            maps: vec![],
            mesh: Mesh::WHOLE,
            axes: BTreeMap::new(),
            from_axes: BTreeMap::new(),
            from_tp: None,
            from_pp: None,
            from_ep: None,
            format: None,
            config: None,
            config_path: None,
            base: None,
            fill: vec![],
            set: Settings::new(),
            from_set: Settings::new(),
            keep: vec![],
            drop: vec![],
            select: None,
            first_replica: false,
            dtype: None,
            keep_dtype: vec![],
            dequantize: false,
            quantize: None,
            quantize_like: None,
            lora: None,
            adapter_config: None,
            adapter_name: None,
            optimizer: false,
            max_shard_size: 5_000_000_000,
            dry_run: false,
            force: false,
            sync: true,
            worker: Worker::ALONE,
            timeout: Duration::from_secs(120),
            resources: Resources::default(),
            with_state: false,
            store_settings: Settings::new(),
            opened: vec![],
            needs: None,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(dtype) = self.dtype.filter(|dtype| !dtype.is_castable()) {
            return Err(err!(Usage, "cannot cast weights to {dtype}")
                .help("--dtype takes float64, float32, float16 or bfloat16"));
        }
        if !self.fill.is_empty() && self.base.is_none() {
            return Err(err!(Usage, "--fill takes tensors from a base model").help("name its folder with --base"));
        }
        self.quantize.as_deref().map(quantised::check_name).transpose()?;
        let clashes = [
            (self.quantize.is_some() && self.quantize_like.is_some(), "--quantize-like"),
            (self.optimizer, "--optimizer"),
            (self.lora == Some(Lora::Adapter), "--lora adapter"),
        ];
        if let Some((_, other)) = clashes.into_iter().find(|(is_given, _)| *is_given && self.quantises()) {
            return Err(err!(Usage, "quantising does not go with {other}").help("leave out one of them"));
        }
        self.degrees()?;
        Grid::stated(Mesh::WHOLE, &self.from_axes)?;
        self.worker.checked()?;
        self.resources.check()
    }

    /// Reads a config that is to become one of the options.
    pub(crate) fn read_config(&mut self, path: Option<&Path>) -> Result<Option<Value>> {
        let inputs = Inputs::default();
        let config = path.map(|path| super::read_config_with(path, &inputs)).transpose()?;
        self.opened.extend(inputs.locations());
        Ok(config)
    }

    /// With the settings that the output's store takes for itself out of the maps' sight.
    pub(crate) fn for_store(&self) -> Self {
        let keys = self.format.as_deref().and_then(store::named).map_or(&[][..], |store| store.traits().settings);
        let (store_settings, set) = self.set.clone().into_iter().partition(|(key, _)| keys.contains(&key.as_str()));
        Self { set, store_settings, ..self.clone() }
    }

    pub(crate) fn quantises(&self) -> bool {
        self.quantize.is_some() || self.quantize_like.is_some()
    }

    /// Those that still hold for an input that has been read, and has Hugging Face's names.
    pub(crate) fn after_reading(&self) -> Self {
        Self { from: Some(IDENTITY.into()), from_set: Settings::new(), drop: vec![], fill: vec![], ..self.clone() }
    }

    /// For a second checkpoint, to which the input's options do not apply.
    pub(crate) fn for_another(&self) -> Self {
        Self { resources: self.resources.clone(), maps: self.maps.clone(), ..Self::default() }
    }

    /// The output's, before a map has arranged them.
    pub(crate) fn degrees(&self) -> Result<Grid> {
        Grid::stated(self.mesh, &self.axes)
    }

    pub(crate) fn with_degrees(&self, degrees: Grid) -> Self {
        Self { mesh: degrees.mesh(), axes: degrees.further_axes(), ..self.clone() }
    }

    pub(crate) fn request<'a>(&'a self, inputs: &'a Inputs) -> Request<'a> {
        Request {
            inputs,
            optimizer: self.optimizer,
            state: self.optimizer || self.with_state,
            select: self.select.as_deref(),
            stated: [self.from_tp, self.from_pp, self.from_ep],
            stated_axes: &self.from_axes,
        }
    }

    pub(crate) fn leftovers(&self) -> Result<Leftovers> {
        Ok(Leftovers { keep: glob_set(&self.keep)?, drop: glob_set(&self.drop)?, fill: glob_set(&self.fill)? })
    }
}

pub(crate) fn glob_set(globs: &[String]) -> Result<GlobSet> {
    let globs = globs.iter().map(|glob| Glob::new(glob)).collect::<Result<Vec<_>, _>>();
    globs.and_then(GlobSet::new).map_err(|error| err!(Usage, "{error}").help("a glob looks like 'v_head.*'"))
}

/// Those of `globs`, from which `set` was made, that match none of `names`.
pub(crate) fn idle_globs(
    globs: &[String],
    set: &GlobSet,
    names: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Vec<String> {
    let used: HashSet<usize> = names.into_iter().flat_map(|name| set.matches(name)).collect();
    globs.iter().enumerate().filter(|(index, _)| !used.contains(index)).map(|(_, glob)| glob.clone()).collect()
}
