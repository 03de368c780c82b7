//! LoRA adapters. An input that has one becomes the merged model or PEFT's folder before any map sees it.

mod adapter;
mod base;
mod ends;
mod export;
mod megatron;
mod merge;
mod on_ranks;
mod product;
mod settings;

use std::collections::HashSet;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use ends::stated_tie;
pub use export::may_be_exported;
pub use megatron::is_factor as is_megatrons;
pub use product::at_most_float32;
pub use settings::FILE as CONFIG_FILE;

use super::casting::Wanted;
use super::{Equality, Input, Options, encoded, quantised, vocabulary};
use crate::convert::identify::maps_for;
use crate::error::{Error, Result};
use crate::io::is_hub_name;
use crate::mesh::{Grid, Slot};
use crate::store::names::Library;
use crate::store::save::SavedAdapter;
use crate::store::{Checkpoint, Tensors};
use crate::text;
use adapter::Adapter;
use ends::Tie;
use merge::{Merger, Model};
use settings::Settings;

/// What to make of an input that has a LoRA adapter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Lora {
    /// The model with the adapter added to its weights.
    Merge,
    /// The adapter alone, as a folder that PEFT loads.
    Adapter,
}

impl FromStr for Lora {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "merge" => Ok(Self::Merge),
            "adapter" => Ok(Self::Adapter),
            _ => Err(err!(Usage, "an adapter cannot become `{text}`").help("use merge or adapter")),
        }
    }
}

/// What the options or a trainer's save ask for. A run that saved nothing but its adapter can only give that.
pub fn asked_for(checkpoint: &Checkpoint, options: &Options) -> Result<Option<Lora>> {
    if let Some(saved) = checkpoint.adapter.as_ref().filter(|_| options.lora.is_none()) {
        return saved.wanted.parse().map(Some);
    }
    let is_adapters =
        |(slot, tensor): (&Slot, &crate::format::Stored)| adapter::is_adapters(&slot.name) || tensor.bytes() == 0;
    let is_lone_adapter = checkpoint.weights.tensors.iter().all(is_adapters)
        && !adapter::names_in(&checkpoint.weights).is_empty()
        && checkpoint.library != Library::Peft
        && checkpoint.base.is_none()
        && checkpoint.surroundings.file(settings::FILE).is_some();
    let is_plain_job = options.format.is_none() && options.keep.is_empty() && !options.optimizer;
    Ok(options.lora.or((is_lone_adapter && is_plain_job).then_some(Lora::Adapter)))
}

/// What a trainer's save is to record, so that `finish` can do as `options` ask.
pub fn to_save(wanted: Lora, options: &Options) -> Result<SavedAdapter> {
    let settings = Settings::new(options.adapter_config.clone().ok_or_else(settings::missing)?)?;
    if wanted == Lora::Merge {
        settings.check_mergeable()?;
    }
    Ok(SavedAdapter {
        wanted: if wanted == Lora::Merge { "merge" } else { "adapter" }.into(),
        name: options.adapter_name.clone(),
        config: settings.stated,
        model_config: options.config.clone().unwrap_or_default(),
    })
}

/// Makes the input what is `wanted` of it.
pub fn apply(input: &mut Input, wanted: Lora, options: &Options) -> Result<()> {
    if options.optimizer {
        return Err(err!(Usage, "an adapter's optimizer state cannot be carried").help("leave out --optimizer"));
    }
    if let Some(saved) = input.checkpoint.adapter.as_ref().filter(|_| input.checkpoint.config.is_null()) {
        input.checkpoint.config = saved.model_config.clone();
    }
    let (adapter, settings) = read(input, options)?;
    let model = match wanted {
        Lora::Merge => merged(input, adapter, &settings, options)?,
        Lora::Adapter => {
            input.derivation.adapter_config = Some(export::config(&adapter, &settings)?);
            let tensors = export::tensors(&adapter, &settings, input.checkpoint.base.as_deref());
            input.checkpoint.config = Default::default();
            // The base still supplies its tokenizer, and says nothing of these names.
            input.checkpoint.base = input
                .checkpoint
                .base
                .take()
                .map(|base| Checkpoint { surroundings: base.surroundings.clone(), ..Checkpoint::default() }.into());
            tensors
        }
    };
    input.derivation.note((wanted, &settings.stated));
    input.derivation.lora = Some(wanted);
    input.restart(model.into_iter().map(|(name, tensor)| (name.as_str().into(), tensor)).collect());
    input.checkpoint.library = if wanted == Lora::Adapter { Library::Peft } else { Library::Transformers };
    Ok(())
}

/// Merges the adapter of a live model, whose values cannot be looked at yet.
pub fn merge_live(input: &mut Input, options: &Options) -> Result<()> {
    let settings = Settings::new(options.adapter_config.clone().ok_or_else(settings::missing)?)?;
    if settings.flag("use_dora") {
        return Err(
            err!(Usage, "DoRA is not merged on the way to an engine").help("save with lora='merge', and load that")
        );
    }
    if input.checkpoint.weights.names().any(is_megatrons) {
        return on_ranks::merge(&mut input.checkpoint, &settings, &Wanted::new(options)?);
    }
    apply(input, Lora::Merge, options)
}

fn read(input: &mut Input, options: &Options) -> Result<(Adapter, Settings)> {
    if !input.checkpoint.weights.names().any(encoded::is_lora) && input.checkpoint.library != Library::Peft {
        take_adapter_beside(input)?;
    }
    if let Some(name) = &options.adapter_name
        && adapter::names_in(&input.checkpoint.weights).is_empty()
    {
        take_named_adapter(input, name)?;
    }
    let dropped = options.leftovers()?.drop;
    let checkpoint = &mut input.checkpoint;
    // ZeRO still lists a tied head where it has left out the frozen weights.
    let has_frozen = checkpoint
        .weights
        .tensors
        .iter()
        .any(|(slot, tensor)| tensor.bytes() > 0 && slot.name.contains("base_layer.weight"));
    checkpoint.weights.tensors.retain(|slot, tensor| {
        let is_left_out = !has_frozen && tensor.shape() == [0] && !adapter::is_adapters(&slot.name);
        !is_left_out && !dropped.is_match(&slot.name)
    });
    let kept: HashSet<&str> = checkpoint.weights.names().collect();
    Error::all(checkpoint.faults(|name| kept.contains(name)))?;
    input.derivation.equalities.extend(Equality::of_replicas(&checkpoint.weights, |name| !dropped.is_match(name)));

    if checkpoint.weights.names().any(is_megatrons) {
        return megatron::translate(checkpoint, &input.files, options);
    }
    let settings = Settings::new(settings::find(checkpoint, &input.files, options)?.ok_or_else(settings::missing)?)?;
    let whole = whole(checkpoint)?;
    input.derivation.equalities.extend(whole.iter().flat_map(|whole| Equality::of_replicas(whole, |_| true)));
    let name = options.adapter_name.as_deref().or(checkpoint.adapter.as_ref().and_then(|saved| saved.name.as_deref()));
    Ok((Adapter::new(whole.as_ref().unwrap_or(&checkpoint.weights), &settings, name)?, settings))
}

/// Nothing, if it is not split. PEFT's wrappers have no map, so ranks can only be copies of one another.
fn whole(checkpoint: &Checkpoint) -> Result<Option<Tensors>> {
    if checkpoint.mesh == Grid::WHOLE {
        return Ok(None);
    }
    match checkpoint.joined()? {
        Some(joined) => Ok(Some(joined.weights)),
        None if checkpoint.tp_is_open && checkpoint.mesh.pp == 1 => Ok(Some(checkpoint.with_tp(1)?.weights)),
        None => Err(err!(Usage, "the adapter is split at {}, and its files do not say how", checkpoint.mesh)
            .help("save it whole, or with torch.distributed.checkpoint")),
    }
}

/// Where PEFT's file lies beside a model's, it is the input and that model its base.
fn take_adapter_beside(input: &mut Input) -> Result<()> {
    let model = &input.checkpoint;
    let Some(file) = Library::Peft.file_names().into_iter().find_map(|name| model.surroundings.file(name)) else {
        return Err(err!(Usage, "--lora is for an input with an adapter, and {} has none", input.location)
            .help("give the adapter's folder or the training checkpoint, and the model with --base"));
    };
    let adapter = Checkpoint::open(&file, Options::default().request(&input.files), true)?;
    let mut base = model.clone();
    Error::all(base.faults(|_| true))?;
    quantised::decode(&mut base, &Wanted::default())?;
    input.checkpoint.base = input.checkpoint.base.take().or(Some(base.into()));
    (input.checkpoint.weights, input.checkpoint.library) = (adapter.weights, Library::Peft);
    Ok(())
}

/// PEFT saves the default adapter in its folder, and each other one in a sub-folder of its name.
fn take_named_adapter(input: &mut Input, name: &str) -> Result<()> {
    if let Some(folder) = input.checkpoint.surroundings.file(name) {
        input.checkpoint.weights = Checkpoint::open(&folder, Options::default().request(&input.files), true)?.weights;
    } else if name != "default" && name != input.location.name() {
        return Err(err!(Usage, "{} has no adapter `{name}`", input.location)
            .help("give the adapter's own folder, and leave out --adapter-name"));
    }
    Ok(())
}

fn merged(input: &mut Input, mut adapter: Adapter, settings: &Settings, options: &Options) -> Result<Model> {
    settings.check_mergeable()?;
    let (wanted, derivation) = (Wanted::new(options)?, &mut input.derivation);
    let mut config = input.checkpoint.config.clone();
    let has_own_base = input.checkpoint.library != Library::Peft
        && !adapter.shared.is_empty()
        && base::unplaced(&adapter, &adapter.shared).is_empty();
    let mut model = if has_own_base {
        own_base(&mut adapter, &config, &wanted)?
    } else {
        let Some(base) = input.checkpoint.base.as_deref().filter(|base| !base.weights.tensors.is_empty()) else {
            if input.checkpoint.base.is_some() {
                return Err(err!(Usage, "the base has no weights in Hugging Face's files to merge the adapter into")
                    .help("download them, or convert that model with --to hf first"));
            }
            let named = settings.stated["base_model_name_or_path"].as_str().map(|name| {
                let on_hub =
                    if is_hub_name(name) { format!("; from the hub, that is --base hf://{name}") } else { "".into() };
                format!(", which its config calls `{name}`{on_hub}")
            });
            return Err(err!(Usage, "the input has an adapter, and not the model to merge it into")
                .help(format!("give that model's folder with --base{}", named.unwrap_or_default())));
        };
        // Where that worked, it was done when the base was opened.
        quantised::decode(&mut base.clone(), &wanted)?;
        derivation.equalities.extend(Equality::of_replicas(&base.weights, |_| true));
        base::fitted(base, &mut adapter, &input.search, derivation)?
    };
    model.retain(|name, _| !quantised::is_activation_scale(name));
    quantised::remove_from(&mut config);
    ends::name_head_as_in(&model, &mut adapter);
    ends::suit_task(&mut model, &adapter, settings, &mut config)?;
    let is_unsaved = |name: &&String| settings.is_saved(name) && !adapter.saved.contains_key(*name);
    let unsaved = text::list_folded(model.keys().filter(is_unsaved).map(String::as_str), 4);
    if !unsaved.is_empty() {
        let warning = err!(Checkpoint, "the adapter lacks {unsaved} of its modules_to_save, so the base's are kept");
        input
            .checkpoint
            .warnings
            .push(warning.help("if they were trained, use the training checkpoint").into_warning());
    }

    let (embedding, tie) = (ends::embedding(&model, &config), Tie::find(&model, &adapter, &config)?);
    if let Some(tie) = &tie {
        derivation.equalities.extend(tie.of_base(&model, &adapter)?);
    }
    for (name, tensor) in &adapter.shared {
        merge::replace(&mut model, name, tensor, &wanted);
    }
    if let Some(tie) = &tie {
        tie.part(&mut model, &mut adapter, settings);
    }
    Merger { model: &mut model, adapter: &adapter, settings, wanted: &wanted }.run()?;
    if let Some(tie) = &tie {
        derivation.equalities.extend(tie.rejoin(&mut model, &adapter, settings, &mut config)?);
        if tie.invents_a_head(&model) && maps_for(&config, &input.search, options)?.is_empty() {
            let warning = err!(Map, "the merge unties the head, and no layout tells its name, so it is lm_head.weight")
                .help("if transformers reports a missing head as it loads the model, use the adapter without merging");
            input.checkpoint.warnings.push(warning.into_warning());
        }
    }
    // Added tokens show only as further rows.
    let rows = embedding.and_then(|module| model[&merge::weight_of(&module)].shape().first().copied());
    if let (Some(rows), Some(stated)) = (rows, vocabulary::size(&config))
        && rows != stated
        && ends::embedding(&adapter.saved, &config).or(ends::embedding(&adapter.shared, &config)).is_some()
    {
        ends::restate(&mut config, "vocab_size", rows.into());
    }
    derivation.merged = adapter.updates.len();
    input.checkpoint.config = config;
    Ok(model)
}

/// The frozen weights that a training checkpoint has beside its adapter, dense.
fn own_base(adapter: &mut Adapter, config: &serde_json::Value, wanted: &Wanted) -> Result<Model> {
    let tensors = adapter.shared.iter().map(|(name, tensor)| (name.as_str().into(), tensor.clone())).collect();
    let mut own = Checkpoint { config: config.clone(), ..Checkpoint::in_memory(Grid::WHOLE, tensors) };
    quantised::decode(&mut own, wanted)?;
    adapter.shared = base::model_of(&own.weights.tensors);
    Ok(adapter.shared.clone())
}
