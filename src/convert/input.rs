//! An opened checkpoint, and the way from a route to its output's files.

use std::path::Path;
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::{Lowered, Options, Plan, Report, Route, base, casting, reading, vocabulary};
use crate::error::{Error, Result};
use crate::format::Part;
use crate::io::{Inputs, Location};
use crate::mesh::Grid;
use crate::output::{self, Job, Replace};
use crate::plan::file::digest;
use crate::store::names::{self, Library};
use crate::store::{Checkpoint, Companions, Content, OutputFile, Surroundings, WEIGHTS_FIELD};

pub struct Input {
    pub location: Location,
    pub files: Inputs,
    pub checkpoint: Checkpoint,
    /// Further files that the command has read, which no output may replace.
    pub protected: Vec<Location>,
    opened: Instant,
}

impl Input {
    /// Its faults are left for the caller to report.
    pub fn open_as_it_is(path: &Path, options: &Options, files: Inputs) -> Result<Self> {
        let (opened, location) = (Instant::now(), Location::parse(path)?);
        options.check()?;
        let stated = options.config_path.as_deref().map(|path| super::read_config_with(path, &files)).transpose()?;
        let config = options.config.clone().or(stated);
        let is_stated = config.is_some();
        let mut checkpoint = Checkpoint::open(&location, options.request(&files), is_stated)?;
        checkpoint.config = config.unwrap_or(checkpoint.config);
        if let Some(path) = &options.base {
            let base = base::open(path, &files)?;
            if !is_stated && checkpoint.plan.is_none() {
                base::lend_config(&base, &mut checkpoint);
            }
            checkpoint.base = Some(base.into());
        }
        checkpoint.warnings.extend(files.warnings());
        Ok(Self { location, files, checkpoint, protected: vec![], opened })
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

    /// The files that go with the weights: the checkpoint's own first, then those of `--config` and of `--base`.
    fn companions(&self, options: &Options) -> Result<Companions> {
        let checkpoint = &self.checkpoint;
        let mut companions = Companions::of(checkpoint, &self.files)?;
        let lent = |surroundings: &Surroundings, own: &Companions| {
            let mut files = Companions::around(surroundings, &checkpoint.config, 0, &self.files)?.carried;
            files.retain(|name, _| !describes_other_weights(name) && !own.carried.contains_key(name));
            // Those of a sentence model's modules, which may have been trained too.
            let weights: Vec<String> = files.keys().filter(|name| names::is_weights(name)).cloned().collect();
            Ok::<_, Error>((files, weights))
        };
        if let Some(folder) = options.config_path.as_deref().map(Location::parse).transpose()?
            && !folder.is_file()?
        {
            let (mut files, weights) = lent(&Surroundings::find(&folder, None)?, &companions)?;
            if let Some(name) = weights.first() {
                files.retain(|name, _| !name.contains('/') && name != "modules.json");
                let warning = err!(Usage, "the modules in {folder} are not taken, since {name} holds weights");
                companions.warnings.push(warning.help("if those were frozen, use --base and --fill").into_warning());
            }
            companions.add(files);
        }
        if let Some(base) = &checkpoint.base {
            let ((files, weights), fill) = (lent(&base.surroundings, &companions)?, options.leftovers()?.fill);
            if let Some(name) = weights.iter().find(|name| !fill.is_match(name)) {
                return Err(err!(Usage, "the base has further weights in {name}, and the checkpoint has no such file")
                    .help(format!(
                        "save the whole model with its library; only if they were frozen, add --fill '{name}'"
                    )));
            }
            companions.add(files);
        }
        Ok(companions)
    }

    /// Removes a wrapper's prefix that the base shows. A user's map may expect it, so this is for the built-in ones.
    pub fn remove_wrapper(&mut self, options: &Options) -> Result<()> {
        base::remove_wrapper(&mut self.checkpoint, options)
    }

    /// The route's outputs and the files that go with them, if nothing speaks against writing those.
    pub fn lower(&self, route: &Route, options: &Options) -> Result<(Lowered, Companions)> {
        let (mut lowered, companions) = (Lowered::new(route, options)?, self.companions(options)?);
        let warning = vocabulary::check(route, &lowered, &companions, options)?;
        lowered.warnings.extend(warning.into_iter().chain(companions.warnings.clone()));
        Ok((lowered, companions))
    }

    pub fn deliver(&self, route: &Route, options: &Options, replace: Option<Replace>) -> Result<Report> {
        let (mut lowered, mut companions) = self.lower(route, options)?;
        let destination =
            options.output.as_deref().map_or_else(|| Ok(self.default_output(route, options)), Location::parse)?;
        let mut report = Report::new(route, &lowered, &destination, options);
        let own = self.lay_out(route, &mut lowered, options)?;
        let mut files = Vec::new();
        for (name, location) in std::mem::take(&mut companions.carried) {
            if own
                .iter()
                .any(|file| Path::new(&name).starts_with(&file.name) || Path::new(&file.name).starts_with(&name))
            {
                companions.left.push(name);
            } else {
                files.push(OutputFile::copy(&name, &location, &self.files)?);
                report.carried.push(name);
            }
        }
        files.extend(output::manifest(&files)?);
        files.extend(own);
        (report.files, report.bytes) = (files.len(), files.iter().map(OutputFile::size).sum());
        report.files_left = companions.left;

        let replace = replace.unwrap_or(if options.force { Replace::Checkpoint } else { Replace::Nothing });
        let read = [self.files.locations(), self.protected.clone(), vec![self.location.clone()]].concat();
        let earlier = &output::check(&destination, &read, &files, replace)?;
        if !options.dry_run {
            let (id, Options { sync, worker, timeout, resources, .. }) =
                (&self.job_id(route, &files, options), options);
            let job = Job {
                id,
                files: &files,
                inputs: &self.files,
                replace,
                earlier,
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
        casting::check_stated(&config, options)?;
        let mut content = Content::new(side.mesh, std::mem::take(&mut lowered.outputs), side.objects.clone());
        (content.config, content.args, content.step, content.optimizer) =
            (config, route.args.clone(), route.checkpoint.step, lowered.optimizer.take());
        content.library = match route.checkpoint.library {
            _ if content.config["_diffusers_version"].is_string() => Library::Diffusers,
            library => library,
        };
        // Every worker needs whole files of its own.
        let total: u64 =
            side.mesh.processes().flat_map(|rank| content.tensors_of(rank)).map(|(_, tensor)| tensor.bytes()).sum();
        let share = if options.worker.count > 1 {
            (total / u64::from(options.worker.count) / 4).max(256 << 20)
        } else {
            u64::MAX
        };
        crate::store::files(route.store, &content, options.max_shard_size.min(share))
    }

    fn default_output(&self, route: &Route, options: &Options) -> Location {
        let name = self.location.name();
        let stem = if self.location.is_file().unwrap_or(false) {
            name.rsplit_once('.').map_or(&*name, |(stem, _)| stem)
        } else {
            &name
        };
        let degrees = options.degrees().unwrap_or_default();
        let degrees = if degrees == Grid::WHOLE {
            String::new()
        } else {
            format!("-{degrees}").replace(", ", "-").replace(' ', "")
        };
        self.location.parent().join(&format!("{stem}-{}{degrees}", reading::framework(&route.target)))
    }

    /// A digest of all that the output's bytes depend on.
    fn job_id(&self, route: &Route, files: &[OutputFile], options: &Options) -> String {
        let mut headers = Sha256::new();
        for part in files.iter().flat_map(|file| &file.parts) {
            if let Part::Bytes(bytes) = part {
                headers.update(bytes);
            }
        }
        let files: Vec<_> = files.iter().map(|file| (&file.name, file.size())).collect();
        let inputs =
            (self.location.to_string(), self.files.stamps(), &options.select, route.checkpoint.mesh.to_string());
        let choices = (options.dtype, &options.keep_dtype, options.optimizer, options.first_replica);
        let outputs = (files, headers.finalize().to_vec(), &route.config, &route.args, route.circuit.digest());
        let described = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), inputs, choices, outputs));
        digest(&described.unwrap_or_default())[..16].into()
    }
}

/// Whether a file of another model's folder would be untrue of this one.
fn describes_other_weights(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with("adapter_") || name.starts_with("readme") || name.contains("quant") || name.contains("results")
}
