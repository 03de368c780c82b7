//! Lays a route's results out as files, and has them written.

use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Input, LargestError, Lowered, Options, Report, Route, casting, encoding, gguf, lora, reading};
use crate::error::{Diagnostic, Result};
use crate::format::Part;
use crate::format::gguf::Keys;
use crate::io::Location;
use crate::mesh::Grid;
use crate::output::{self, Job, Losses, Replace};
use crate::plan::file::digest;
use crate::store::names::Library;
use crate::store::{self, Companions, Content, OutputFile, WEIGHTS_FIELD};

/// An output whose every byte has its place, and none has been moved yet.
pub struct Delivery {
    destination: Location,
    files: Vec<OutputFile>,
    /// It still has the comparisons, which run while the files are written.
    lowered: Lowered,
    report: Report,
}

impl Delivery {
    pub fn lay_out(
        input: &Input,
        route: &Route,
        mut lowered: Lowered,
        mut companions: Companions,
        options: &Options,
    ) -> Result<Self> {
        let destination = match &options.output {
            Some(path) => Location::of_output(path)?,
            None => default_output(input, route, options),
        };
        let (mut own, mut tokenizer) = (Vec::new(), None);
        let is_one_file = route.store.traits().is_one_file;
        if is_one_file {
            tokenizer = Some(gguf::tokenizer_keys(input, route, &mut lowered, &mut companions)?);
            companions.left.extend(std::mem::take(&mut companions.carried).into_keys());
        } else {
            own = gguf::tokenizer_files(input, &mut lowered, &mut companions)?;
        }
        let mut report = Report::new(input, route, &lowered, &destination, options);
        report.files_left = companions.left;
        report.warnings.extend(destination.warning().filter(|warning| !route.warnings.contains(warning)));
        own.extend(stores_files(input, route, &mut lowered, tokenizer, &mut report.warnings, options)?);
        if is_one_file {
            own[0].name = destination.name();
        }
        if let Some(config) = &input.derivation.adapter_config {
            own.insert(0, OutputFile::json(lora::CONFIG_FILE, config));
        }
        let mut files = Vec::new();
        for (name, location) in companions.carried {
            let clashes = |file: &OutputFile| {
                Path::new(&name).starts_with(&file.name) || Path::new(&file.name).starts_with(&name)
            };
            if own.iter().any(clashes) {
                report.files_left.push(name);
            } else {
                files.push(OutputFile::copy(&name, &location, &input.files)?);
                report.carried.push(name);
            }
        }
        files.extend(output::manifest(&files, options.dry_run)?);
        files.extend(own);
        report.files = files.len();
        report.bytes = files.iter().map(OutputFile::size).sum();
        Ok(Self { destination, files, lowered, report })
    }

    /// Writes all of it or nothing. A dry run only checks that it may.
    pub fn deliver(self, input: &Input, route: &Route, replace: Replace, options: &Options) -> Result<Report> {
        let Self { destination, files, lowered, mut report } = self;
        let read = [input.files.locations(), input.protected.clone(), vec![input.location.clone()]].concat();
        let is_one_file = route.store.traits().is_one_file;
        let earlier = if is_one_file {
            output::check_file(&destination, &read, replace)?
        } else {
            output::check(&destination, &read, &files, replace)?
        };
        let encoded = lowered.encoded.as_ref().or(input.derivation.encoded.as_ref());
        let losses = Losses::new(encoded.map_or(&[], |encoded| &encoded.nodes));
        if !options.dry_run {
            let job = Job {
                id: &job_id(input, route, &files, options),
                files: &files,
                inputs: &input.files,
                losses: &losses,
                is_one_file,
                replace,
                earlier: &earlier,
                sync: options.sync,
                worker: options.worker,
                timeout: options.timeout,
                resources: &options.resources,
            };
            report.files_reused = output::deliver(job, lowered.checks(options.first_replica), &destination)?;
        }
        report.warnings.extend(lowered.drift());
        report.largest_error = losses.largest().map(|(tensor, relative)| LargestError { tensor, relative });
        report.seconds = input.opened.elapsed().as_secs_f64();
        Ok(report)
    }
}

/// The files of the route's store. They take the tensors out of `lowered`.
fn stores_files(
    input: &Input,
    route: &Route,
    lowered: &mut Lowered,
    tokenizer: Option<Arc<Keys>>,
    warnings: &mut Vec<Diagnostic>,
    options: &Options,
) -> Result<Vec<OutputFile>> {
    let mut config = route.config.clone();
    if let Some(fields) = config.as_object_mut() {
        fields.shift_remove(WEIGHTS_FIELD);
    }
    // A plan brings its own config, which may be that of the quantised model.
    if lowered.quantization_config.is_some() || input.derivation.dequantised > 0 {
        encoding::state(&mut config, lowered.quantization_config.as_ref());
    }
    let is_derived = route.checkpoint.config.is_null() && !route.parameters.is_empty();
    casting::describe(&mut config, &lowered.outputs, options.dtype.is_some() || is_derived);
    casting::check_stated(&config, options)?;

    let total: u64 = lowered.outputs.iter().map(|(_, tensor)| tensor.bytes()).sum();
    let side = &route.circuit.outputs;
    let mut content = Content::new(side.mesh, std::mem::take(&mut lowered.outputs), &side.objects);
    content.library =
        if config["_diffusers_version"].is_string() { Library::Diffusers } else { route.checkpoint.library };
    content.config = config;
    content.args = route.args.clone();
    content.tokenizer = tokenizer;
    content.step = route.checkpoint.step;
    content.optimizer = lowered.optimizer.take();
    content.state = route.checkpoint.state.clone();
    content.entries = route.checkpoint.entries.clone();
    content.settings = options.store_settings.clone();
    if content.optimizer.is_some() {
        warnings.extend(route.store.on_resuming(&content));
    }

    let mut largest = options.max_shard_size;
    // Every worker needs whole files of its own.
    if options.worker.count > 1 {
        largest = largest.min((total / u64::from(options.worker.count) / 4).max(256 << 20));
    }
    store::files(route.store, &content, largest)
}

fn default_output(input: &Input, route: &Route, options: &Options) -> Location {
    let name = input.location.name();
    let stem = if input.location.is_file().unwrap_or(false) {
        name.rsplit_once('.').map_or(&*name, |(stem, _)| stem)
    } else {
        &name
    };
    let degrees = options.degrees().unwrap_or_default();
    let degrees =
        if degrees == Grid::WHOLE { String::new() } else { format!("-{degrees}").replace(", ", "-").replace(' ', "") };
    if route.store.traits().is_one_file {
        let kind = options.quantize.clone().or(options.dtype.map(|dtype| dtype.to_string()));
        let kind = kind.map_or(String::new(), |kind| format!("-{}", kind.to_lowercase()));
        return input.location.beside(&format!("{stem}{kind}{}", store::gguf::EXTENSION));
    }
    input.location.beside(&format!("{stem}-{}{degrees}", reading::framework(&route.target)))
}

/// A digest of all that the output's bytes depend on.
fn job_id(input: &Input, route: &Route, files: &[OutputFile], options: &Options) -> String {
    let mut headers = Sha256::new();
    for part in files.iter().flat_map(|file| &file.parts) {
        if let Part::Bytes(bytes) = part {
            headers.update(bytes);
        }
    }
    let files: Vec<_> = files.iter().map(|file| (&file.name, file.size())).collect();
    let inputs = (input.location.to_string(), input.files.stamps(), &options.select, route.checkpoint.mesh.to_string());
    let choices =
        (options.dtype, &options.keep_dtype, options.optimizer, options.first_replica, &input.derivation.recipe);
    let outputs = (files, headers.finalize().to_vec(), &route.config, &route.args, route.circuit.digest());
    let described = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), inputs, choices, outputs));
    digest(&described.unwrap_or_default())[..16].into()
}
