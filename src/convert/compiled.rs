//! A map compiled for one model and mesh.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::Map;
use super::options::Options;
use super::outward::{Outward, Share};
use super::settings::{apply_settings, check_settings};
use crate::compile::{self, Facts, Focus, Hand, Settings};
use crate::error::{Diagnostic, Result, SourceFile};
use crate::io::Location;
use crate::limits;
use crate::mesh::{Grid, Mesh, Rank, Slot};
use crate::plan::Circuit;
use crate::plan::file::{self, PlanFile};
use crate::store::Checkpoint;

/// Compiling builds this many uses of rules, which is all of a dense model's, and of the rest one of each kind.
const SURVEYED: usize = 1024;

/// A map bound to one model's config and to degrees. It knows no files, so it can be stored, embedded and inverted.
#[derive(Debug, Clone)]
pub struct Plan {
    pub(crate) map: Map,
    pub(crate) config: Value,
    pub(crate) mesh: Grid,
    pub(crate) settings: Settings,
    pub(crate) choices: Settings,
    pub(crate) reverse: bool,
    pub(super) outward: Option<Arc<Outward>>,
    warnings: Vec<Diagnostic>,
    bytes: OnceLock<Vec<u8>>,
    /// The first other form in which a live model had its tensors, since a trainer saves the same model many times.
    pub(crate) live_form: OnceLock<Arc<Form>>,
}

/// A plan for a layout itself, under the choices that a live model shows.
#[derive(Debug)]
pub struct Form {
    pub plan: Plan,
    /// To the tensors that the model has. It may lack some of the plan's, such as a prediction layer.
    pub held: Arc<Circuit>,
}

impl Plan {
    /// `mesh` is the framework's, and `settings` are as `--set` takes them.
    pub fn compile(map: &Map, config: &Value, mesh: Mesh, settings: &Settings) -> Result<Self> {
        Self::compile_on(map, config, mesh, &BTreeMap::new(), settings)
    }

    /// The same, with the degrees of further axes that the map declares, such as `etp`.
    pub fn compile_on(
        map: &Map,
        config: &Value,
        mesh: Mesh,
        axes: &BTreeMap<String, u32>,
        settings: &Settings,
    ) -> Result<Self> {
        let (mut plan, misfit) =
            map.or_without_layout(|map| Self::compile_exactly(map, config, mesh, axes, settings))?;
        plan.warnings.extend(misfit);
        Ok(plan)
    }

    fn compile_exactly(
        map: &Map,
        config: &Value,
        mesh: Mesh,
        axes: &BTreeMap<String, u32>,
        settings: &Settings,
    ) -> Result<Self> {
        let (program, mut config) = (map.program()?, config.clone());
        if !config.is_null() && !config.is_object() {
            bail!(Usage, "a config has keys and values, unlike {config}");
        }
        check_settings(&program, settings, &config, "--set")?;
        let settings = apply_settings(&program, settings, &mut config)?;
        let facts =
            Facts { config: &config, settings: &settings, degrees: Grid::stated(mesh, axes)?, ..Facts::default() };
        let (outward, choices, warnings) = match program.layout_name() {
            Some(_) => {
                let survey = Facts { focus: Focus::Survey { first: SURVEYED }, ..facts };
                let (compiled, _) = super::writing::write_and_compare(&program, survey)?;
                (Some(Arc::default()), compiled.choices, compiled.warnings)
            }
            None => (None, Settings::new(), compile::lint(&program)?),
        };
        let mesh = compile::arrange(&program, facts)?;
        Ok(Self {
            map: map.clone(),
            config,
            mesh,
            settings,
            choices,
            reverse: false,
            outward,
            warnings: [map.warnings.clone(), warnings].concat(),
            bytes: OnceLock::new(),
            live_form: OnceLock::new(),
        })
    }

    /// The same plan with other variants. It keeps its digest, so either of the two can finish the other's save.
    pub(crate) fn with_choices(&self, choices: &Settings) -> Result<Self> {
        let outward = Some(Outward::built(self.whole_under(&self.config, choices)?).into());
        let (bytes, live_form) = Default::default();
        Ok(Self { choices: choices.clone(), outward, bytes, live_form, ..self.clone() })
    }

    /// Those of its choices in which `other` differs.
    pub(crate) fn choices_unlike(&self, other: &Self) -> Settings {
        self.choices.clone().into_iter().filter(|(name, choice)| other.choices.get(name) != Some(choice)).collect()
    }

    /// The plan that goes the other way.
    pub fn inverse(&self) -> Self {
        Self { reverse: !self.reverse, bytes: OnceLock::new(), live_form: OnceLock::new(), ..self.clone() }
    }

    /// The framework's degrees.
    pub fn mesh(&self) -> Mesh {
        self.mesh.mesh()
    }

    /// The degrees of its further axes. There are none if all have their defaults and add no ranks.
    pub fn axes(&self) -> BTreeMap<String, u32> {
        self.mesh.further_axes()
    }

    /// One rank for each of the framework's processes, stage by stage.
    pub fn ranks(&self) -> Vec<Rank> {
        self.mesh.processes().collect()
    }

    /// The first rank that has all these coordinates, such as `tp` 1, `ep` 1 and `etp` 0.
    pub fn rank(&self, coordinates: &BTreeMap<String, u32>) -> Result<Rank> {
        self.mesh.find(coordinates)
    }

    /// What compiling it warned of.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The names and shapes of the tensors that the framework has on `rank`, in all its virtual stages.
    ///
    /// There are none if the map has a fault that only this rank's share shows, which `load` and `save` then report.
    pub fn tensors(&self, rank: Rank) -> Vec<(Slot, Vec<u64>)> {
        self.tensors_or_fault(rank).unwrap_or_default()
    }

    pub(crate) fn tensors_or_fault(&self, rank: Rank) -> Result<Vec<(Slot, Vec<u64>)>> {
        let Some(Share { circuit, .. }) = self.share(rank)? else { return Ok(vec![]) };
        let own = circuit.outputs.tensors.iter().filter(|(slot, _)| Rank { vp: rank.vp, ..slot.rank } == rank);
        Ok(own.map(|(slot, wire)| (slot.clone(), circuit.shapes[*wire].clone())).collect())
    }

    /// The contents of a `.plan` file.
    pub fn to_bytes(&self) -> Result<&[u8]> {
        if let Some(bytes) = self.bytes.get() {
            return Ok(bytes);
        }
        let sources = self.map.sources()?.into_iter().map(|source| SourceFile::new(&source.name, &source.text));
        let bytes = file::encode(PlanFile {
            map: self.map.name.clone(),
            file: self.map.file.clone(),
            sources: sources.collect(),
            config: self.config.clone(),
            mesh: self.mesh,
            settings: self.settings.clone(),
            choices: self.choices.clone(),
            reverse: self.reverse,
            has_layout: self.has_layout(),
            circuit: None,
        })?;
        Ok(self.bytes.get_or_init(|| bytes))
    }

    /// Reads the contents of a `.plan` file, as from `include_bytes!`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let PlanFile { map, file, sources, config, mesh, settings, choices, reverse, has_layout, circuit } =
            file::decode(bytes)?;
        let map = Map::from_sources(&sources, file.as_deref(), Some(&map))?;
        Ok(Self {
            map: if has_layout { map } else { map.without_layout() },
            config,
            mesh,
            settings,
            choices,
            reverse,
            outward: has_layout.then(|| circuit.map(Outward::built).unwrap_or_default().into()),
            warnings: vec![],
            bytes: bytes.to_vec().into(),
            live_form: OnceLock::new(),
        })
    }

    /// Reads a `.plan` file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::parse(path.as_ref())?;
        Self::from_bytes(&location.read(limits::PLAN_BYTES)?).map_err(|error| error.context(location))
    }

    /// Writes a `.plan` file, all or nothing, once every rank's part of it has been checked.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.prove()?;
        Location::of_output(path.as_ref())?.write(self.to_bytes()?, true)
    }

    /// Whether a path means a plan, rather than a map.
    pub(crate) fn is_at(path: &Path) -> bool {
        let mut start = [0; 16];
        let has_magic = path.is_file()
            && std::fs::File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut start)).is_ok();
        path.extension().is_some_and(|extension| extension == "plan")
            || has_magic && start.starts_with(file::MAGIC.as_bytes())
    }

    /// Equal for plans that read a save's parts alike, wherever their maps' files lay.
    pub(crate) fn digest(&self) -> String {
        self.digest_of(|_| true)
    }

    /// Whether the two differ at most in the release that their built-in maps are from.
    pub(crate) fn is_a_version_of(&self, other: &Self) -> bool {
        let is_users = |name: &str| !compile::is_built_in(name);
        self.digest_of(is_users) == other.digest_of(is_users)
    }

    fn digest_of(&self, counts: impl Fn(&str) -> bool) -> String {
        let sources = self.map.sources().unwrap_or_default().into_iter().filter(|source| counts(&source.name));
        let texts: Vec<&str> = sources.map(|source| source.text.as_str()).collect();
        let sorted = |fields: &Settings| {
            fields
                .iter()
                .filter(|(key, _)| !key.starts_with('_'))
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect::<BTreeMap<_, _>>()
        };
        let described = serde_json::json!([
            self.map.name,
            texts,
            self.config.as_object().map(sorted),
            crate::stored::Grid::from(self.mesh),
            sorted(&self.settings)
        ]);
        file::digest(described.to_string().as_bytes())
    }

    /// The side of the map that is the framework's.
    fn framework_side(&self) -> Hand {
        self.map.program().map_or(Hand::Left, |program| program.anchor.other())
    }

    /// Whether, applied with `options`, it starts from the framework's tensors.
    pub(crate) fn gathers(&self, options: &Options) -> bool {
        (self.reverse == options.reverse) == (self.framework_side() == Hand::Left)
    }

    /// `options`, for reading a save that was made with this plan, and so under its very choices.
    pub(crate) fn reading_options(&self, options: &Options) -> Options {
        let from_set =
            self.choices.clone().into_iter().chain(self.settings.clone()).chain(options.from_set.clone()).collect();
        Options { from_set, reverse: self.framework_side() == Hand::Right, ..options.clone() }
    }

    /// `options` and `checkpoint`, for applying its map as it was compiled. Anything that contradicts it is refused.
    pub(crate) fn bind(&self, checkpoint: &mut Checkpoint, options: &Options) -> Result<Options> {
        let is_stated = |key: &String| self.settings.contains_key(key) || options.from_set.contains_key(key);
        let recompile = "compile the map again for this checkpoint, or apply the map itself";
        if checkpoint.config.is_null() {
            checkpoint.config = self.config.clone();
        } else if !self.config.is_null() {
            let facts = Facts { config: &self.config, settings: &self.settings, ..Facts::default() };
            compile::check_agreement(&self.map.program()?, facts, &checkpoint.config)
                .map_err(|error| error.context("the plan is for another model").help(recompile))?;
        }
        if !self.gathers(options) {
            let has_other_axes = !options.axes.is_empty() && options.axes != self.axes();
            if options.mesh != Mesh::WHOLE && options.mesh != self.mesh() || has_other_axes {
                return Err(err!(Usage, "the plan is for {}, not {}", self.mesh, options.degrees()?).help(recompile));
            }
            let set = self.settings.clone().into_iter().chain(options.set.clone()).collect();
            return Ok(Options {
                set,
                reverse: self.framework_side() == Hand::Left,
                ..options.with_degrees(self.mesh)
            });
        }
        if checkpoint.tp_is_open && checkpoint.mesh.tp.is_multiple_of(self.mesh.tp) {
            *checkpoint = checkpoint.with_tp(self.mesh.tp)?;
        }
        if (Mesh { vp: self.mesh.vp, ..checkpoint.degrees.mesh() }) != self.mesh() {
            return Err(err!(Usage, "the plan is for {}, and the checkpoint has {}", self.mesh, checkpoint.degrees)
                .help(recompile));
        }
        let mut options = self.reading_options(options);
        // Other checkpoints show by their own names which variants they have.
        if checkpoint.plan.is_none() {
            options.from_set.retain(|key, _| is_stated(key));
        }
        Ok(options)
    }
}
