//! The whole way from one checkpoint's tensors to another's, as one circuit: a reading, and then a writing.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::Value;

use super::identify::{self, identify, read_with};
use super::known::Known;
use super::options::{Options, idle_globs};
use super::reading::{self, Reading, framework};
use super::settings::{apply_settings, check_settings};
use super::{Input, Map, Plan, as_is, base, encoded, moments, unplaced, vocabulary, writing};
use crate::compile::{self, Compiled, Facts, Hand, Library, Parameter, Program, Settings};
use crate::error::{Diagnostic, Error, Result};
use crate::mesh::{Grid, Slot};
use crate::plan::Circuit;
use crate::store::{self, Checkpoint, Store, names};

pub struct Route<'a> {
    pub checkpoint: Cow<'a, Checkpoint>,
    pub circuit: Circuit,
    /// The optimizer's, if it differs from that of the weights.
    pub moments_circuit: Option<Circuit>,
    /// The names of the map's sides, such as `collie.llama` and `hf.llama`.
    pub source: String,
    pub target: String,
    /// The files that its maps are written in.
    pub map_files: Vec<String>,
    /// The output's store, config and `args`.
    pub store: &'static dyn Store,
    pub config: Value,
    pub args: Value,
    /// A map that has the layout, if there is one.
    pub layout: Option<Program<'a>>,
    /// Empty if there is no layout.
    pub parameters: Vec<Parameter>,
    /// Whether a layout or a base model vouches for the names and shapes.
    pub is_checked: bool,
    /// The size that the input's config gives it.
    pub vocabulary: Option<u64>,
    /// Tensors that are taken from the base model.
    pub filled: Vec<String>,
    /// The variants that the input turned out to have.
    pub choices: Settings,
    /// Unclaimed tensors that were left out on request.
    pub left_out: Vec<String>,
    /// The layout's tensors that the output has no place for.
    pub omitted: Vec<String>,
    /// The output's map judges for itself whether its framework reads quantised weights.
    pub expects_codes: bool,
    pub warnings: Vec<Diagnostic>,
}

impl<'a> Route<'a> {
    /// By the maps that fit, built-in ones or those on the search path, to the framework `to`.
    pub fn convert(input: &'a Input, saved_with: Option<&'a Plan>, to: &str, options: &Options) -> Result<Self> {
        let checkpoint = &input.checkpoint;
        if let Some(format) = &options.format
            && let Some(owner) = store::named(format).and_then(|store| store.traits().framework)
            && owner != framework(to)
        {
            return Err(err!(Usage, "the format `{format}` needs its framework's names, which are not those of {to}")
                .help(format!("use --to {owner}")));
        }
        let adapter = encoded::check_lora(checkpoint, options)?;
        let route = Self::by_known_maps(input, saved_with, to, options);
        let mut route =
            route.map_err(|error| encoded::explain(error, checkpoint).with(input.search.warnings.clone()))?;
        route.warnings.extend(adapter);
        Ok(route)
    }

    fn by_known_maps(input: &'a Input, saved_with: Option<&'a Plan>, to: &str, options: &Options) -> Result<Self> {
        let (checkpoint, library) = (&input.checkpoint, saved_with.map(|plan| &*plan.map.library));
        let mut known = input.search.known(library)?;
        // A user's layout and a built-in one may both be for the model, and only one of them lead to `to`.
        let is_target = |name: &str| framework(name) == to || name == to;
        let leading: HashSet<&str> = known.iter().filter(|one| is_target(one.name)).map(|one| one.layout).collect();
        known.sort_by_key(|one| to != compile::IDENTITY && !leading.contains(one.layout));
        let frameworks: indexmap::IndexSet<&str> = known.iter().map(|one| framework(one.name)).collect();
        if !frameworks.contains(framework(to)) {
            return Err(err!(Usage, "there is no framework `{to}`").help(identify::suggest_framework(to, frameworks)));
        }
        if let Some(plan) = saved_with
            && !plan.has_layout()
        {
            return Self::by_map(checkpoint, &plan.map, &plan.reading_options(options));
        }
        let Some(reading) = identify(&known, checkpoint, saved_with, None, options)? else {
            if to != compile::IDENTITY {
                return Err(match checkpoint.config {
                    Value::Null => err!(Usage, "--to {to} needs the model's config, and none was found")
                        .help("pass it with --config FILE"),
                    _ => identify::no_map(to, &checkpoint.config, &[]),
                });
            }
            refuse_degrees(compile::IDENTITY, options.degrees()?)?;
            return Self::without_layout(
                as_is::prepare(checkpoint, options)?,
                &Program::native(library.map_or(Library::built_in(), Ok)?, compile::IDENTITY)?,
                Hand::Left,
                options,
            );
        };
        let for_model = known.iter().filter(|one| Some(one.layout) == reading.program.layout_name());
        let for_model: Vec<Program> = for_model.map(Known::program).collect::<Result<_>>()?;
        // A layout is the way to Hugging Face, whatever its own name is.
        let writer = for_model.iter().find(|program| is_target(program.name()));
        let writer = writer.or(for_model.first().filter(|_| to == compile::IDENTITY));
        let writer = writer.ok_or_else(|| identify::no_map(to, &reading.config, &for_model))?;
        Self::join(reading, writer, options)
    }

    /// By one map, in the direction that `options` says.
    pub fn apply(checkpoint: &'a Checkpoint, map: &'a Map, options: &Options) -> Result<Self> {
        let route = map.or_without_layout(|map| Self::by_map(checkpoint, map, options));
        let (mut route, misfit) =
            route.map_err(|error| encoded::explain(error, checkpoint).with(map.warnings.clone()))?;
        let new =
            map.warnings.iter().filter(|warning| !checkpoint.warnings.iter().any(|own| own.message == warning.message));
        route.warnings.extend(new.cloned().chain(misfit));
        Ok(route)
    }

    fn by_map(checkpoint: &'a Checkpoint, map: &'a Map, options: &Options) -> Result<Self> {
        let (program, from) = (map.program()?, if options.reverse { Hand::Right } else { Hand::Left });
        let Some(layout) = program.layout_name() else {
            let is_identity = map.file.is_none() && map.name == compile::IDENTITY && options.degrees()? == Grid::WHOLE;
            let input = if is_identity { as_is::prepare(checkpoint, options)? } else { Cow::Borrowed(checkpoint) };
            return Self::without_layout(input, &program, from, options);
        };
        let native = Program::native(&map.library, layout)?;
        let (reader, writer) = if from == program.anchor { (&native, &program) } else { (&program, &native) };
        let mut route = Self::join(read_with(reader, checkpoint, options)?, writer, options)?;
        let facts = Facts { config: &route.config, ..Facts::default() };
        if route.config["model_type"].is_string()
            && program.has_recognition()
            && !program.layout_recognises(facts).unwrap_or(true)
        {
            let message =
                format!("the config, of a {} model, is not one that {layout} is meant for", route.config["model_type"]);
            route.warnings.push(Diagnostic::warning(message));
        }
        Ok(route)
    }

    pub fn join(reading: Reading<'a>, writer: &Program, options: &Options) -> Result<Self> {
        if writer.is_a_layouts_own() {
            refuse_degrees(writer.name(), options.degrees()?)?;
        }
        check_settings(writer, &options.set, &reading.config, "--set")?;
        // Resharding keeps what the checkpoint says about itself.
        let is_same = reading.program.name() == writer.name();
        let (mut config, own_args) = (reading.config.clone(), &reading.checkpoint.args);
        // They state the old degrees, which only a record could bring up to date.
        let are_args_stale = is_same
            && own_args.is_object()
            && writer.maps.last().is_some_and(|map| map.module.is_users())
            && !writer.mentions("args")
            && options.degrees()? != reading.checkpoint.degrees;
        let args = if is_same && !are_args_stale { own_args } else { &Value::Null };
        let mut settings = if is_same { reading.compiled.lasting_choices.clone() } else { Settings::new() };
        settings.extend(apply_settings(writer, &options.set, &mut config)?);
        let facts = Facts {
            config: &config,
            args,
            args_are_borrowed: reading.checkpoint.args_are_borrowed,
            settings: &settings,
            moved_codes: &reading.checkpoint.moved_codes,
            degrees: options.degrees()?,
            format: options.format.as_deref(),
            ..Facts::default()
        };
        let (mut written, store) = writing::write_and_compare(writer, facts)?;
        if are_args_stale {
            let warning =
                err!(Map, "the checkpoint's args are left out, since {} cannot bring them up to date", writer.name());
            written.warnings.push(warning.help("to have them written, give the map a `record args`").into_warning());
        }
        let moments_circuit = moments::circuit(&reading, writer, &written, facts, options)?;

        let Reading { program, mut checkpoint, compiled: mut read, config: input_config } = reading;
        base::fill(&mut checkpoint, &mut read.circuit, &read.unfilled)?;
        let omitted = written.circuit.dropped().map(|slot| slot.name.clone()).collect();
        let (circuit, warnings) = (read.circuit.then(written.circuit)?, [read.warnings, written.warnings].concat());
        let both = Compiled { circuit, warnings, config: written.config, args: written.args, ..read };
        let route = Self::new(checkpoint, [program.name(), writer.name()], store, both);
        Self {
            vocabulary: vocabulary::size(&input_config),
            moments_circuit,
            omitted,
            expects_codes: writer.looks_at_codes(),
            map_files: program.files().chain(writer.files()).map(String::from).collect(),
            layout: Some(program),
            ..route
        }
        .completed(options)
    }

    fn new(checkpoint: Cow<'a, Checkpoint>, sides: [&str; 2], store: &'static dyn Store, compiled: Compiled) -> Self {
        let [source, target] = sides.map(String::from);
        Self {
            checkpoint,
            circuit: compiled.circuit,
            moments_circuit: None,
            layout: None,
            map_files: vec![],
            source,
            target,
            store,
            config: compiled.config,
            args: compiled.args,
            is_checked: !compiled.parameters.is_empty(),
            parameters: compiled.parameters,
            vocabulary: None,
            filled: compiled.unfilled.into_iter().map(|(name, _)| name).collect(),
            choices: compiled.choices,
            left_out: compiled.leftovers,
            omitted: vec![],
            expects_codes: false,
            warnings: compiled.warnings,
        }
    }

    fn without_layout(
        checkpoint: Cow<'a, Checkpoint>,
        program: &Program,
        from: Hand,
        options: &Options,
    ) -> Result<Self> {
        let checkpoint = reading::arranged(program, &checkpoint, options)?.map_or(checkpoint, Cow::Owned);
        let (listing, mut config) = (checkpoint.listing(), checkpoint.config.clone());
        let mut settings = Settings::new();
        for (given, flag) in [(&options.from_set, "--from-set"), (&options.set, "--set")] {
            check_settings(program, given, &checkpoint.config, flag)?;
            settings.extend(apply_settings(program, given, &mut config)?);
        }
        let degrees = if from == Hand::Left && options.degrees()? == Grid::WHOLE {
            checkpoint.degrees
        } else {
            options.degrees()?
        };
        let facts = reading::facts(&checkpoint, &listing, &config, &settings);
        let facts = Facts { degrees, reading: from == Hand::Left, format: options.format.as_deref(), ..facts };
        let mut compiled =
            compile::unchecked(program, facts, &listing, from, options.degrees()?, &options.leftovers()?)?.checked()?;
        compiled.warnings.extend(unplaced::warnings(&checkpoint, &compiled.unplaced)?);

        let usual = if from == Hand::Right { compiled.store_name() } else { None };
        let store = store::choose(usual, options.format.as_deref(), compiled.circuit.outputs.mesh)?;
        let mut sides = program.map().map_or([compile::IDENTITY; 2], |map| [&map.left.text, &map.right.text]);
        sides.rotate_left(usize::from(from == Hand::Right));
        let mut route = Self::new(checkpoint, sides, store, compiled);
        route.vocabulary = vocabulary::size(&config);
        route.map_files = program.files().map(String::from).collect();
        // The base's names are those of a map's right side.
        let is_comparable = from == Hand::Left && options.degrees()? == Grid::WHOLE;
        if is_comparable && let Some(base) = base::as_layout(&route.checkpoint).and(route.checkpoint.base.clone()) {
            base::fit(&mut route, &base, options)?;
            route.is_checked = true;
        } else {
            route.warnings.push(route.why_unchecked(is_comparable));
        }
        route.completed(options)
    }

    fn why_unchecked(&self, is_comparable: bool) -> Diagnostic {
        let why = match encoded::quantisation(&self.checkpoint) {
            _ if self.source != compile::IDENTITY || self.target != compile::IDENTITY => "the map has no layout".into(),
            _ if self.checkpoint.library == names::Library::Peft => {
                return Diagnostic::warning(
                    "shapes were not checked: the output is a PEFT adapter, and no whole model",
                );
            }
            Some(how) => format!("the model is quantised ({how}), so its codes and scales stay as they are"),
            None => "no layout is known for this model, so names stay as they are".into(),
        };
        let help = match self.checkpoint.base {
            _ if !is_comparable => None,
            Some(_) => Some("the base cannot tell: it has no weights, or only one of the two is quantised".into()),
            None if self.checkpoint.is_lightning => Some(
                "names begin with a LightningModule's attribute, which --select state_dict.NAME removes; \
                 --base FOLDER, the model that training started from, does that and checks them"
                    .into(),
            ),
            None => Some("--base FOLDER checks them against the model that training started from".into()),
        };
        err!(Map, "shapes were not checked: {why}").help_or_keep(help).into_warning()
    }

    /// Adds the tensors to keep, and proves the circuit whole and its inputs sound.
    fn completed(mut self, options: &Options) -> Result<Self> {
        let (leftovers, mesh) = (options.leftovers()?, self.circuit.outputs.mesh);
        let keep = if self.parameters.is_empty() { &[][..] } else { &options.keep };
        for (globs, set) in [(keep, &leftovers.keep), (&options.drop, &leftovers.drop)] {
            for glob in idle_globs(globs, set, &self.left_out) {
                self.warnings
                    .push(Diagnostic::warning(format!("'{glob}' matches no tensor that the map leaves unclaimed")));
            }
        }
        // A glob with a slash is for the base's files.
        for glob in idle_globs(&options.fill, &leftovers.fill, &self.filled).iter().filter(|glob| !glob.contains('/')) {
            self.warnings
                .push(Diagnostic::warning(format!("--fill '{glob}' matches no tensor that the checkpoint lacks")));
        }

        let kept: Vec<String> = self.left_out.extract_if(.., |name| !leftovers.drop.is_match(name)).collect();
        let listing = if kept.is_empty() { Default::default() } else { self.checkpoint.listing() };
        for (name, copies) in kept.iter().map(|name| (name, &listing.tensors[name])) {
            let shape = copies.first().map(|(_, shape)| shape.clone()).unwrap_or_default();
            if copies.iter().any(|(_, other)| *other != shape)
                || self.circuit.outputs.tensors.iter().any(|(slot, _)| slot.name == *name)
            {
                return Err(err!(
                    Usage,
                    "cannot keep {name}: ranks have it in different shapes, or the output has one of that name"
                )
                .help("give it a rule, or use --drop"));
            }
            let last_stage = mesh
                .processes()
                .filter(|rank| rank.pp + 1 == mesh.pp)
                .map(|rank| Slot::new(name, crate::Rank { vp: mesh.vp - 1, ..rank }));
            let from: Vec<Slot> = copies.iter().map(|(rank, _)| Slot::new(name, *rank)).collect();
            let to: Vec<Slot> = last_stage.collect();
            for circuit in [&mut self.circuit].into_iter().chain(&mut self.moments_circuit) {
                circuit.pass_through(from.clone(), to.clone(), &shape, "--keep");
            }
        }
        self.circuit.validate()?;

        if !self.checkpoint.weights.faults.is_empty() {
            let dropped: HashSet<&Slot> = self.circuit.dropped().collect();
            let used = self.circuit.inputs.tensors.iter().filter(|(slot, wire)| {
                let is_kept_empty = self.circuit.shapes[*wire] == [0] && leftovers.keep.is_match(&slot.name);
                !dropped.contains(slot) && !is_kept_empty
            });
            let used: HashSet<&str> = used.map(|(slot, _)| slot.name.as_str()).collect();
            Error::all(self.checkpoint.faults(|name| used.contains(name)))?;
        }
        // An input that was brought to its layout first has the warnings of that route.
        self.warnings.retain(|warning| !self.checkpoint.warnings.contains(warning));
        self.warnings.splice(0..0, self.checkpoint.warnings.clone());
        Ok(self)
    }
}

fn refuse_degrees(layout: &str, mesh: Grid) -> Result<()> {
    if mesh == Grid::WHOLE {
        return Ok(());
    }
    Err(err!(Usage, "the output is {layout}, which is never split, so {mesh} does not apply").help(
        "--tp and its kin are the output's degrees: add --reverse or another --to, or state the input's with --from-tp",
    ))
}
