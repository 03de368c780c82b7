//! Finds the files that go with the weights, such as the tokenizer's.

use super::{Input, Options, quantised};
use crate::error::{Error, Result};
use crate::io::Location;
use crate::store::{Companions, Surroundings, names};

/// The files that go with the weights: the checkpoint's own first, then those of `--config` and of `--base`.
pub fn companions(input: &Input, options: &Options) -> Result<Companions> {
    let checkpoint = &input.checkpoint;
    let mut companions = Companions::of(checkpoint, &input.files)?;
    let derivation = &input.derivation;
    let is_requantised = derivation.dequantised > 0 || options.quantises() || derivation.encoded.is_some();
    // These would make a loader apply the adapter a second time, or look for scales that are gone.
    companions.carried.retain(|name, _| {
        let is_adapters =
            derivation.lora.is_some() && (name.contains("adapter_") || name.starts_with("lora_train_meta"));
        !(is_adapters || (is_requantised || derivation.lora.is_some()) && quantised::is_description(name))
    });
    let lent = |surroundings: &Surroundings, own: &Companions| {
        let mut files = Companions::around(surroundings, &checkpoint.config, 0, &input.files)?.carried;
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

/// Whether a file of another model's folder would be untrue of this one.
fn describes_other_weights(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with("adapter_") || name.starts_with("readme") || name.contains("quant") || name.contains("results")
}
