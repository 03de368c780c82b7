//! What a conversion did.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::{Input, Lowered, Options, Route};
use crate::compile::{Settings, value};
use crate::error::{Diagnostic, printable};
use crate::io::Location;
use crate::mesh::{Grid, Mesh};
use crate::store::Optimizer;
use crate::text;

/// What a conversion did, or would do. It prints as the command's closing summary.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// What the input's files are.
    pub input: String,
    /// The reading that was chosen, such as `collie.llama`.
    pub from: String,
    /// The input's degrees.
    pub from_mesh: Mesh,
    /// Those of its further axes, such as `etp`.
    pub from_axes: BTreeMap<String, u32>,
    /// The variants that the input turned out to have.
    pub choices: Settings,
    /// The same as `from`, for the output.
    pub to: String,
    /// The output's degrees.
    pub mesh: Mesh,
    /// Those of its further axes.
    pub axes: BTreeMap<String, u32>,
    /// The files on the search path that the maps are written in.
    pub map_files: Vec<String>,
    /// The output's store.
    pub format: String,
    /// Where it is.
    pub output: String,
    /// Whether a layout or a base model vouches for every name and shape.
    pub shapes_checked: bool,
    /// Tensors written, counted on each rank.
    pub tensors: usize,
    /// How many of them `dtype` changed.
    pub cast: usize,
    /// Weights that were quantised.
    pub quantised: usize,
    /// The one that lost most by that.
    pub largest_error: Option<LargestError>,
    /// Weights that were dequantised.
    pub dequantised: usize,
    /// Weights that an adapter was merged into.
    pub merged: usize,
    /// Optimizer moments written.
    pub moments: usize,
    /// The input's tensors that were left out.
    pub dropped: Vec<String>,
    /// The tensors that were taken from the base model.
    pub filled: Vec<String>,
    /// The files that were copied along, by their paths in the output.
    pub carried: Vec<String>,
    /// The input's files and folders that are not in the output, other than a trainer's usual state.
    pub files_left: Vec<String>,
    /// The same for entries that lie in the files of weights and are not weights.
    pub entries_left: Vec<String>,
    /// Files written.
    pub files: usize,
    /// How many of this worker's files an earlier run had finished.
    pub files_reused: usize,
    /// The size of all files.
    pub bytes: u64,
    /// From opening the input to the end.
    pub seconds: f64,
    /// Whether nothing was written.
    pub dry_run: bool,
    /// What the user should know.
    pub warnings: Vec<Diagnostic>,
}

/// What quantising did to one weight.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct LargestError {
    /// Its name in the layout.
    pub tensor: String,
    /// The Frobenius norm of its error, over that of the weight.
    pub relative: f64,
}

/// A trainer's usual state is named only where the optimizer is carried, since that run is meant to resume.
fn entries_left(route: &Route, options: &Options) -> Vec<String> {
    let (mut left, further) =
        (route.checkpoint.unused.clone(), route.checkpoint.entries.iter().map(|entry| entry.key()));
    if route.store.traits().is_nested {
        let carried: std::collections::HashSet<String> = further.collect();
        left.retain(|key| !carried.contains(key));
    } else if options.optimizer {
        left.extend(further);
    }
    left.into_iter().collect()
}

impl Report {
    pub(super) fn new(input: &Input, route: &Route, lowered: &Lowered, output: &Location, options: &Options) -> Self {
        let derivation = &input.derivation;
        let encoded = lowered.encoded.as_ref().or(derivation.encoded.as_ref());
        let dropped: indexmap::IndexSet<&String> = route
            .circuit
            .dropped()
            .map(|slot| &slot.name)
            .chain(&route.left_out)
            .chain(&route.omitted)
            .chain(&derivation.dropped)
            .collect();
        Self {
            input: route.checkpoint.description.clone(),
            from: derivation.read_as.as_ref().unwrap_or(&route.source).clone(),
            from_mesh: route.checkpoint.degrees.mesh(),
            from_axes: route.checkpoint.degrees.further_axes(),
            axes: options.axes.clone(),
            choices: route.choices.clone(),
            to: route.target.clone(),
            map_files: input.search.among(route.map_files.iter().chain(&derivation.map_files).map(String::as_str)),
            mesh: options.mesh,
            format: route.store.traits().description.into(),
            output: output.to_string(),
            shapes_checked: route.is_checked,
            tensors: lowered.outputs.len(),
            cast: lowered.cast,
            quantised: encoded.map_or(0, |encoded| encoded.weights),
            dequantised: derivation.dequantised,
            merged: derivation.merged,
            moments: lowered.optimizer.as_ref().map_or(0, |optimizer| optimizer.moments.tensors.len()),
            dropped: dropped.into_iter().cloned().collect(),
            filled: route.filled.clone(),
            entries_left: entries_left(route, options),
            dry_run: options.dry_run,
            warnings: route
                .warnings
                .iter()
                .chain(&lowered.warnings)
                .chain(encoded.iter().flat_map(|encoded| &encoded.warnings))
                .cloned()
                .chain(
                    lowered
                        .optimizer
                        .as_ref()
                        .filter(|_| !route.store.traits().is_for_resuming)
                        .and_then(Optimizer::warning),
                )
                .collect(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let degrees = |mesh, axes| match Grid::stated(mesh, axes) {
            Ok(degrees) if degrees != Grid::WHOLE => format!(" at {degrees}"),
            _ => String::new(),
        };
        let choices = self.choices.iter().map(|(key, variant)| format!("{key}={}", value::show(variant)));
        let choices = if self.choices.is_empty() { String::new() } else { format!(" ({})", text::list(choices, 8)) };
        let mut lines = vec![
            format!("read     {} as {}{}{choices}", self.input, self.from, degrees(self.from_mesh, &self.from_axes)),
            format!(
                "{} {}{} as {}",
                if self.dry_run { "planned " } else { "wrote   " },
                self.to,
                degrees(self.mesh, &self.axes),
                self.format
            ),
            format!("tensors  {} written, {} dropped, {} cast", self.tensors, self.dropped.len(), self.cast),
        ];
        if self.moments > 0 {
            lines[2] += &format!(", and {} of Adam's moments", self.moments);
        }
        let counts = [
            (self.dequantised, "dequantised"),
            (self.merged, "merged with their adapter"),
            (self.quantised, "quantised"),
        ];
        let computed: Vec<String> =
            counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
        if !computed.is_empty() {
            lines.push(format!("weights  {}", computed.join(", ")));
        }
        if let Some(LargestError { tensor, relative }) = &self.largest_error {
            lines.push(format!("rounding the largest relative error is {:.2}%, in {tensor}", 100.0 * relative));
        }
        if !self.map_files.is_empty() {
            lines.push(format!("maps     {} (on the search path)", text::list(&self.map_files, 8)));
        }
        let lists = [
            ("dropped ", &self.dropped, "", 4),
            ("filled  ", &self.filled, " from the base", 32),
            ("carried ", &self.carried, "", 6),
            ("left out", &self.files_left, "", 32),
            ("left out", &self.entries_left, " (in the weights' files)", 32),
        ];
        for (label, names, remark, most) in lists.into_iter().filter(|(_, names, ..)| !names.is_empty()) {
            lines.push(format!("{label} {}{remark}", text::list_folded(names.iter().map(String::as_str), most)));
        }
        lines.extend(
            (self.files_reused > 0)
                .then(|| format!("kept     {} from an earlier run", text::count(self.files_reused, "file"))),
        );
        let end =
            if self.dry_run { "not written, as this is a dry run".into() } else { format!("{:.2} s", self.seconds) };
        lines.push(format!(
            "output   {} ({} in {}, {end})",
            self.output,
            text::size(self.bytes),
            text::count(self.files, "file")
        ));
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}
