//! The lines of a draft that are no rules: its store, its grid, and the degrees for which it is known to hold.

use super::rule::Rule;
use super::sizes::Fields;
use super::writing::Draft;
use crate::store::{self, Checkpoint};

/// A tensor with as many groups as ranks may as well be fused on each rank. This settles that where the config can.
pub fn settle_groups(rules: &mut [Rule], source: &Checkpoint) {
    let fields = Fields::of(&source.config);
    let heads = fields.heads();
    if heads.is_empty() || heads.iter().any(|(_, count)| *count == u64::from(source.mesh.tp)) {
        return;
    }
    for rule in rules {
        if let Some(operations) = rule.operations.fused_on_each_rank() {
            rule.operations = operations;
        }
    }
}

/// Whether some rule is one of two that agree only at this tp. In Megatron's own files it is the one with groups.
pub fn holds_only_at_this_tp(rules: &[Rule], source: &Checkpoint) -> bool {
    source.store.traits().framework != Some("megatron")
        && rules.iter().any(|rule| rule.operations.fused_on_each_rank().is_some())
}

pub fn lines(draft: &Draft, fields: &Fields, has_layout: bool) -> Vec<String> {
    let (source, mut lines) = (draft.source, Vec::new());
    let (mesh, store) = (source.mesh, source.store.traits().name);
    if has_layout && store == "ranks" && !source.description.contains(".safetensors") {
        lines.push("store torch".into());
    } else if has_layout && store::named(store).is_some() && !["hf", "ranks"].contains(&store) {
        lines.push(format!("store {store}"));
    }
    if !mesh.is_plain() {
        for (axis, degree) in mesh.further_axes() {
            let default = if axis == "etp" && degree == mesh.tp { "tp".into() } else { degree.to_string() };
            lines.push(format!("axis {axis} = {default}"));
        }
        for line in mesh.lines() {
            lines.push(format!("grid {}", line.iter().map(|axis| axis.as_str()).collect::<Vec<_>>().join(", ")));
        }
    }

    // Along an axis that the source does not show, the rules would make copies.
    let stated = source.degrees;
    let degrees = stated.axes().map(|(axis, degree)| (axis.to_string(), degree)).chain([("pp".into(), stated.pp)]);
    let unseen: Vec<String> =
        degrees.filter(|(_, degree)| *degree == 1).map(|(axis, _)| format!("{axis} == 1")).collect();
    if !unseen.is_empty() {
        lines.push(format!("require {}, \"this map was inferred at {stated}\"", unseen.join(" and ")));
    }
    let tp = u64::from(mesh.tp);
    if holds_only_at_this_tp(draft.rules, source) {
        lines.push(format!(
            "require tp == {tp}, \"at tp {tp}, the values did not tell whether `groups` counts heads or ranks\""
        ));
    } else if let Some((heads, _)) = fields.heads().into_iter().find(|(_, count)| tp > 1 && count.is_multiple_of(tp)) {
        lines.push(format!("require {heads} % tp == 0, \"tp {{tp}} does not divide the heads\""));
    }
    lines
}

/// A condition and the line under it, if the layers are not spread as they would be by default.
pub fn uneven_stages(draft: &Draft) -> Option<(String, String)> {
    let (_, lengths) = draft.pair.source.stage_lengths.first()?;
    let (first, last) = (lengths[0], lengths[lengths.len() - 1]);
    let has_surplus_first = lengths.is_sorted_by(|a, b| a >= b) && first <= last + 1 && last > 0;
    if has_surplus_first && (first == last || draft.source.mesh.vp == 1) {
        return None;
    }
    Some((format!("if pp * vp == {}", lengths.len()), format!("stages(lengths={lengths:?})")))
}
