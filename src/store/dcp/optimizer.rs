//! Adam's state in a distributed checkpoint.

use indexmap::IndexMap;

use super::Dcp;
use crate::error::Result;
use crate::format::pickle::Ref;
use crate::store::optimizer::{Group, Optimizer, amsgrad_refusal, common_step, moment_name, unusable};
use crate::{text, threads};

impl Dcp<'_> {
    pub fn optimizer(&self) -> Result<Option<Optimizer>> {
        let keys: Vec<(&str, String)> = self.keys().filter_map(|key| Some((key, moment_name(key)?))).collect();
        if keys.is_empty() {
            return Ok(None);
        }
        if self.keys().any(|key| key.ends_with(".max_exp_avg_sq")) {
            return Err(amsgrad_refusal());
        }
        let weights: Vec<&str> = keys.iter().filter_map(|(key, _)| key.strip_suffix(".exp_avg")).collect();
        let steps = threads::map(&weights, |weight| Ok((*weight, self.counter(&format!("{weight}.step"))?)))?;
        let (moments, step) = (self.load(&keys)?, common_step(steps)?);
        if !moments.replicas.is_empty() {
            return Err(unusable("the checkpoint has several optimizers for the same weights"));
        }
        Ok(Some(Optimizer { kind: "torch", moments, step, groups: self.groups()?, ..Optimizer::default() }))
    }

    /// Settings are under a group's number or, in a flattened state, under the name of each weight.
    fn groups(&self) -> Result<Vec<Group>> {
        let (mut numbered, mut by_weight) = (std::collections::BTreeMap::<u32, Group>::new(), IndexMap::new());
        let objects: Vec<_> = self.metadata.objects.iter().filter(|(key, _)| key.contains("param_groups.")).collect();
        let files = threads::map(&objects, |(key, range)| self.open_range(key, **range))?;
        for ((key, _), file) in objects.into_iter().zip(files) {
            let Some((_, rest)) = key.split_once("param_groups.") else { continue };
            let (group, field): (&mut Group, _) = match (rest.split_once('.'), rest.rsplit_once('.')) {
                (Some((index, field)), _) if text::is_number(index) => {
                    let Ok(index) = index.parse() else { continue };
                    (numbered.entry(index).or_default(), field)
                }
                (_, Some((weight, field))) => (by_weight.entry(weight).or_default(), field),
                _ => continue,
            };
            match field {
                "params" => group.members = file.root().items().filter_map(Ref::key).collect(),
                "param_names" => {}
                _ => group.settings.extend(file.root().plain().map(|value| (field.into(), value))),
            }
        }
        let mut alike = IndexMap::<String, Group>::new();
        for (weight, mut group) in by_weight {
            group.settings.sort_keys();
            let spelled = serde_json::Value::Object(group.settings.clone()).to_string();
            alike.entry(spelled).or_insert(group).members.push(weight.to_owned());
        }
        Ok(numbered.into_values().chain(alike.into_values()).collect())
    }
}
