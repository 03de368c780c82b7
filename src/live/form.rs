//! Recognises the form in which a live model holds a layout's tensors, such as with its experts fused.

use std::collections::HashSet;
use std::sync::Arc;

use super::matching;
use super::tensor::Description;
use crate::compile::{self, Facts};
use crate::convert::{Form, Options, Plan};
use crate::error::{Diagnostic, Result};
use crate::mesh::{Grid, Listing, Rank};
use crate::plan::Circuit;
use crate::text;

impl Form {
    /// Names what `circuit` gives and the model has no place for.
    pub fn left_out_warning(&self, circuit: &Circuit) -> Option<Diagnostic> {
        let held: HashSet<&str> = self.held.outputs.tensors.iter().map(|(slot, _)| slot.name.as_str()).collect();
        let names = circuit.outputs.tensors.iter().map(|(slot, _)| slot.name.as_str());
        let left_out: Vec<&str> = names.filter(|name| !held.contains(name)).collect();
        let listed = text::list_folded(left_out.iter().copied(), 4);
        let warning = err!(Map: LostValues, "the model has no place for {listed}, so a save of it lacks them");
        (!left_out.is_empty()).then(|| warning.fact("tensors", &left_out).into_warning())
    }
}

impl Plan {
    /// Nothing, if `tensors` are as the plan has them, or if the map has no other forms.
    pub(super) fn form_of(&self, tensors: &[&Description], rank: Rank, options: &Options) -> Result<Option<Arc<Form>>> {
        let program = self.map.program()?;
        let fits = |circuit: Option<&Circuit>| matching::pair(circuit, rank, tensors, options).is_ok();
        if !program.is_a_layouts_own() || fits(self.whole()?.map(|whole| &**whole)) {
            return Ok(None);
        }
        if let Some(known) = self.live_form.get().filter(|known| fits(Some(&known.held))) {
            return Ok(Some(known.clone()));
        }
        // If no form can be built, the differences from the plan itself are what the user needs to hear.
        let Ok(form) = self.nearest_form(tensors, options).map(Arc::new) else { return Ok(None) };
        if fits(Some(&form.held)) {
            self.live_form.get_or_init(|| form.clone());
        }
        Ok(Some(form))
    }

    /// The plan without a layout, if `tensors` do not fit one that its map does not ask for.
    pub(super) fn without_unasked_layout(
        &self,
        tensors: &[&Description],
        rank: Rank,
        options: &Options,
    ) -> Option<(Plan, Diagnostic)> {
        let earlier = self.map.earlier()?;
        let share = self.share(rank).ok()?;
        let misfit = matching::pair(share.as_ref().map(|share| &*share.circuit), rank, tensors, options).err()?;
        let plan = Plan::compile_on(earlier, &self.config, self.mesh(), &self.axes(), &self.settings).ok()?;
        Some((plan, self.map.misfit_warning(&misfit)))
    }

    fn nearest_form(&self, tensors: &[&Description], options: &Options) -> Result<Form> {
        let program = self.map.program()?;
        let listing = Listing::new(Grid::WHOLE, tensors.iter().map(|tensor| (&tensor.slot, &tensor.whole_shape[..])));
        let optional = tensors.iter().filter(|tensor| tensor.is_optional);
        let drop = optional.map(|tensor| globset::escape(&tensor.slot.name)).chain(options.drop.clone()).collect();
        let leftovers = Options { drop, ..options.clone() }.leftovers()?;
        let (config, settings) = (&self.config, &self.settings);
        let facts = Facts { config, settings, reading: true, listing: Some(&listing), ..Facts::default() };
        let (corrected, _) = compile::correct_config(&program, facts, |_| false)?;
        let facts = Facts { config: &corrected, ..facts };
        let choices = compile::read(&program, facts, &listing, &leftovers, true)?.choices;

        let plan = self.with_choices(&choices)?;
        let held = match plan.whole()? {
            Some(circuit) if corrected == self.config => circuit.clone(),
            _ => self.whole_under(&corrected, &choices)?,
        };
        Ok(Form { plan, held })
    }
}
