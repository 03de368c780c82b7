//! Conversions of files: open, find the route, lower, lay out, deliver.

pub mod casting;
mod compiled;
pub mod encoded;
mod lowered;
mod map;
mod options;
pub mod reading;
mod report;
pub mod route;
pub mod row_order;
mod settings;

use std::path::Path;
use std::time::Instant;

pub use compiled::Plan;
pub use lowered::{Equality, Lowered};
pub use map::Map;
pub use options::Options;
pub use report::Report;
pub use route::Route;

use crate::error::{Error, Result};
use crate::io::{Inputs, Location};
use crate::output::{self, Job, Replace};
use crate::plan::file::digest;
use crate::store::{Checkpoint, Content, OutputFile, WEIGHTS_FIELD};

/// Converts a checkpoint to the framework `to`, by the built-in maps.
pub fn convert(input: impl AsRef<Path>, to: &str, options: &Options) -> Result<Report> {
    let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
    let plan = input.saved_plan()?;
    input.deliver(&Route::convert(&input.checkpoint, plan.as_ref(), to, options)?, options, None)
}

impl Map {
    /// Converts a checkpoint by this map.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
        let saved_with = input.saved_plan()?.filter(|plan| plan.map.name == self.name);
        let options = &saved_with
            .map_or(options.clone(), |plan| Options { reverse: options.reverse, ..plan.reading_options(options) });
        input.deliver(&Route::apply(&input.checkpoint, self, options)?, options, None)
    }
}

impl Plan {
    /// Converts a checkpoint by this plan.
    pub fn apply(&self, input: impl AsRef<Path>, options: &Options) -> Result<Report> {
        let mut input = Input::open(input.as_ref(), options, Inputs::default())?;
        input.saved_plan()?;
        let options = &self.bind(&mut input.checkpoint, options)?;
        input.deliver(&Route::apply(&input.checkpoint, &self.map, options)?, options, None)
    }
}

/// Reads a JSON or YAML config.
pub fn read_config(path: impl AsRef<Path>) -> Result<serde_json::Value> {
    let location = Location::parse(path.as_ref())?;
    let is_folder = !location.is_file()? && location.join("config.json").is_file()?;
    crate::format::config::read(&if is_folder { location.join("config.json") } else { location }, &Inputs::default())
}

/// An opened checkpoint.
pub(crate) struct Input {
    pub location: Location,
    pub files: Inputs,
    pub checkpoint: Checkpoint,
    opened: Instant,
}

impl Input {
    /// Its faults are left for the caller to report.
    pub fn open_as_it_is(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (opened, location) = (Instant::now(), Location::parse(path)?);
        options.check()?;
        let mut checkpoint = Checkpoint::open(&location, options.request(&files), options.config.is_some())?;
        if let Some(config) = &options.config {
            checkpoint.config = config.clone();
        }
        Ok(Self { location, files, checkpoint, opened })
    }

    pub fn open(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (input, leftovers) = (Self::open_as_it_is(path, options, files)?, options.leftovers()?);
        // These explain more than the misfit of shapes that they would cause.
        Error::all(input.checkpoint.faults(|name| !leftovers.drop.is_match(name) && !leftovers.keep.is_match(name)))?;
        Ok(input)
    }

    /// The plan that a trainer saved it with, whose config it takes.
    pub fn saved_plan(&mut self) -> Result<Option<Plan>> {
        let plan = self.checkpoint.plan.as_deref().map(Plan::from_bytes).transpose()?;
        if let Some(plan) = plan.as_ref().filter(|_| self.checkpoint.config.is_null()) {
            self.checkpoint.config = plan.config.clone();
        }
        Ok(plan)
    }

    pub fn deliver(&self, route: &Route, options: &Options, replace: Option<Replace>) -> Result<Report> {
        let mut lowered = Lowered::new(route, options)?;
        let destination =
            options.output.as_deref().map_or_else(|| Ok(self.default_output(route, options)), Location::parse)?;
        let mut report = Report::new(route, &lowered, &destination, options);
        let files = self.lay_out(route, &mut lowered, options)?;
        (report.files, report.bytes) = (files.len(), files.iter().map(OutputFile::size).sum());

        let replace = replace.unwrap_or(if options.force { Replace::Checkpoint } else { Replace::Nothing });
        output::check(&destination, &self.location, &self.files, replace)?;
        if !options.dry_run {
            let (id, Options { sync, worker, timeout, resources, .. }) =
                (&self.job_id(route, &files, options), options);
            let job = Job {
                id,
                files: &files,
                inputs: &self.files,
                replace,
                sync: *sync,
                worker: *worker,
                timeout: *timeout,
                resources,
            };
            report.files_reused = output::deliver(job, lowered.checks(options.first_replica), &destination)?;
        }
        report.warnings.extend(lowered.drift());
        report.seconds = self.opened.elapsed().as_secs_f64();
        Ok(report)
    }

    fn lay_out(&self, route: &Route, lowered: &mut Lowered, options: &Options) -> Result<Vec<OutputFile>> {
        let (side, mut config) = (&route.circuit.outputs, route.config.clone());
        config.as_object_mut().map(|fields| fields.shift_remove(WEIGHTS_FIELD));
        let is_derived = route.checkpoint.config.is_null() && !route.parameters.is_empty();
        casting::describe(&mut config, &lowered.outputs, options.dtype.is_some() || is_derived);
        let mut content = Content::new(side.mesh, std::mem::take(&mut lowered.outputs), side.objects.clone());
        (content.config, content.args, content.step, content.optimizer) =
            (config, route.args.clone(), route.checkpoint.step, lowered.optimizer.take());
        // Every worker needs whole files of its own.
        let total: u64 =
            side.mesh.processes().flat_map(|rank| content.tensors_of(rank)).map(|(_, tensor)| tensor.bytes()).sum();
        let share = if options.worker.count > 1 {
            (total / u64::from(options.worker.count) / 4).max(256 << 20)
        } else {
            u64::MAX
        };
        let companions = route.checkpoint.companions.iter().map(|location| OutputFile::copy(location, &self.files));
        companions.chain(route.kind.files(&content, options.max_shard_size.min(share))?.into_iter().map(Ok)).collect()
    }

    fn default_output(&self, route: &Route, options: &Options) -> Location {
        let name = self.location.name();
        let stem = if self.location.is_file().unwrap_or(false) {
            name.rsplit_once('.').map_or(&*name, |(stem, _)| stem)
        } else {
            &name
        };
        let degrees = if options.mesh == crate::Mesh::WHOLE {
            String::new()
        } else {
            format!("-{}", options.mesh).replace(", ", "-").replace(' ', "")
        };
        self.location.parent().join(&format!("{stem}-{}{degrees}", reading::framework(&route.target)))
    }

    /// A digest of all that the output's bytes depend on.
    fn job_id(&self, route: &Route, files: &[OutputFile], options: &Options) -> String {
        let files: Vec<_> = files.iter().map(|file| (&file.name, file.size())).collect();
        let inputs = (self.location.to_string(), self.files.stamps(), &options.select, route.checkpoint.mesh);
        let outputs = (files, &route.config, &route.args, options.dtype, options.optimizer, options.first_replica);
        let described = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), inputs, outputs, route.circuit.digest()));
        digest(&described.unwrap_or_default())[..16].into()
    }
}
