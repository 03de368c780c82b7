//! Says how two checkpoints differ, and where values are only arranged differently, what repairs that.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::arrangement::{self, Repair};
use super::compare::{Distance, Tolerance, distance};
use crate::convert::casting::Wanted;
use crate::convert::{Equality, Input, Lowered, Map, Options, Way, encoded, encoding, pipeline, quantised};
use crate::dtype::DType;
use crate::error::{Diagnostic, Result, printable};
use crate::format::Stored;
use crate::io::Inputs;
use crate::mesh::{Grid, Slot};
use crate::runtime;
use crate::runtime::sample::{RELATED, sampled_similarity};
use crate::text;

/// Searches for a repair that may fail for one kind of tensor, before the rest of that kind are not searched.
const SEARCHES: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    OnlyInA,
    OnlyInB,
    Renamed,
    Recast,
    Reshaped,
    Rearranged,
    Changed,
}

/// One way in which some tensors with the same folded name differ.
#[derive(Serialize)]
struct Difference {
    kind: Kind,
    /// Folded, if there are several.
    name: String,
    tensors: IndexSet<String>,
    /// B's name, the two dtypes or shapes, or the operations that turn A's tensor into B's.
    detail: String,
    /// For what is rearranged: whether the repair gives B's values to within the tolerance.
    #[serde(skip_serializing_if = "Option::is_none")]
    exact: Option<bool>,
    /// The lowest similarity, after any repair, where 1 is equal and 0 unrelated.
    #[serde(skip_serializing_if = "Option::is_none")]
    similarity: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    similarity_as_stored: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    confidence: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    distance: Option<Distance>,
}

#[derive(Default, Serialize)]
pub struct Diff {
    pub equal: bool,
    /// Whether any tensor of A resembles one of B.
    related: bool,
    tensors_equal: usize,
    differences: Vec<Difference>,
    /// The files on the search path that A was converted by.
    map_files: Vec<String>,
    pub warnings: Vec<Diagnostic>,
}

type Tensors = IndexMap<Slot, Stored>;

/// With `map`, or with `options.from`, A is first converted.
pub fn diff(paths: [&Path; 2], map: Option<&Map>, tolerance: Tolerance, options: &Options) -> Result<Diff> {
    let mut a = Input::open(paths[0], options, Inputs::default())?;
    let mut b = open_b(paths[1], &a, map.is_some() || options.from.is_some(), options)?;
    // A user's map may be for the codes and scales themselves.
    if !map.is_some_and(encoding::has_rules_for_codes) {
        see_through_quantisation([&mut a, &mut b]);
    }
    if map.is_none() {
        see_through_gguf([&mut a, &mut b], options)?;
    }
    if map.is_none() && options.from.is_some() && b.checkpoint.mesh != Grid::WHOLE {
        return Err(err!(Usage, "--from makes A whole, and B is split at {}", b.checkpoint.mesh)
            .help("compare each with a whole checkpoint, or leave out --from if they have the same degrees"));
    }
    let way = map.map_or(Way::To(crate::compile::IDENTITY), Way::Map);
    let options = &pipeline::prepare(&mut a, way, &options.with_degrees(b.checkpoint.mesh))?;
    let is_converted = map.is_some() || options.from.is_some() || options.base.is_some() || a.saved_with.is_some();
    let route = match is_converted.then(|| pipeline::route(&a, way, options)) {
        Some(route) => Some(route?),
        None if a.checkpoint.mesh == b.checkpoint.mesh => None,
        None => {
            return Err(err!(
                Usage,
                "A has {} and B has {}, so their stored tensors cannot be paired",
                a.checkpoint.mesh,
                b.checkpoint.mesh
            )
            .help("convert A on the way with --map or --from, or let `mapc infer` find the map"));
        }
    };
    let mut comparer =
        Comparer { tolerance, options, found: IndexMap::new(), repairs: HashMap::new(), diff: Diff::default() };
    let mut ours: Tensors = a.checkpoint.weights.tensors.clone();
    if let Some(route) = route {
        let (lowered, _) = pipeline::lower(&a, &route, options)?;
        runtime::run(&lowered.checks(options.first_replica), &options.resources)?;
        comparer.diff.warnings =
            route.warnings.iter().chain(&lowered.warnings).cloned().chain(lowered.drift()).collect();
        comparer.diff.map_files = a.search.among(route.map_files.iter().map(String::as_str));
        ours = lowered.outputs.into_iter().collect();
    } else {
        comparer.diff.warnings.extend(compare_copies(&a, options)?);
    }
    // A has warned of the search path already.
    let theirs = compare_copies(&b, options)?.into_iter().filter(|warning| !b.search.warnings.contains(warning));
    comparer.diff.warnings.extend(theirs);
    options.resources.progress.expect(ours.values().fold(0, |sum, tensor| tensor.bytes().saturating_add(sum)));
    comparer.compare(&ours, &b.checkpoint.weights.tensors)?;
    [&a, &b]
        .iter()
        .try_for_each(|input| input.files.verify_checksums().and_then(|()| input.files.check_unchanged()))?;

    let mut differences: Vec<Difference> = comparer.found.into_values().collect();
    differences.sort_by_key(|difference| difference.kind);
    Ok(Diff { equal: differences.is_empty(), differences, ..comparer.diff })
}

/// Where A is compared as it is stored, the degrees that were stated for it are B's too, unless B shows them itself.
fn open_b(path: &Path, a: &Input, converts_a: bool, options: &Options) -> Result<Input> {
    let plain = options.for_another();
    let b = Input::open(path, &plain, Inputs::default());
    let has_degrees = [options.from_tp, options.from_pp, options.from_ep] != [None; 3] || !options.from_axes.is_empty();
    if converts_a || !has_degrees || b.as_ref().is_ok_and(|b| b.checkpoint.degrees == a.checkpoint.degrees) {
        return b;
    }
    let Options { from_tp, from_pp, from_ep, from_axes, .. } = options.clone();
    Input::open(path, &Options { from_tp, from_pp, from_ep, from_axes, ..plain }, Inputs::default()).or(b)
}

/// Puts dense weights in place of codes and scales, in the dtype of the other side's if that is dense.
fn see_through_quantisation(inputs: [&mut Input; 2]) {
    let are_quantised = inputs.each_ref().map(|input| encoded::quantisation(&input.checkpoint).is_some());
    let dense = inputs.iter().zip(are_quantised).find(|(_, is_quantised)| !is_quantised);
    let dtype = dense.and_then(|(input, _)| crate::plan::usual_dtype(input.checkpoint.weights.tensors.values()));
    for (input, _) in inputs.into_iter().zip(are_quantised).filter(|(_, is_quantised)| *is_quantised) {
        let checkpoint = &mut input.checkpoint;
        match quantised::decode(checkpoint, &Wanted::all(dtype)) {
            Ok(decoded) => {
                let (equalities, scales) =
                    decoded.map(|decoded| (decoded.equalities, decoded.activation_scales)).unwrap_or_default();
                input.derivation.equalities.extend(equalities);
                checkpoint.weights.tensors.extend(scales);
                if are_quantised != [true; 2] {
                    checkpoint.weights.tensors.retain(|slot, _| !quantised::is_activation_scale(&slot.name));
                }
                let notice = format!("{} is quantised, and is compared by its dequantised values", input.location);
                checkpoint.warnings.push(Diagnostic::warning(notice));
            }
            Err(error) => {
                checkpoint.warnings.push(error.note("so its codes and scales are compared as they are").into_warning())
            }
        }
    }
}

/// Gives a GGUF file Hugging Face's names and row order, unless it is compared with another as they are stored.
fn see_through_gguf(inputs: [&mut Input; 2], options: &Options) -> Result<()> {
    let are_gguf = inputs.each_ref().map(|input| input.checkpoint.store.traits().is_one_file);
    if are_gguf == [true; 2] && options.from.is_none() && options.base.is_none() {
        return Ok(());
    }
    let [a, b] = inputs;
    if are_gguf[0] {
        pipeline::bring_to_layout(a, options)?;
    }
    if are_gguf[1] {
        pipeline::bring_to_layout(b, &options.for_another())?;
    }
    let (gguf, other) = match are_gguf {
        [true, false] => (a, b),
        [false, true] => (b, a),
        _ => return Ok(()),
    };
    // GGUF's norms and decoded blocks are float32 whatever the model was. Widening the other side hides nothing.
    for (slot, tensor) in &mut other.checkpoint.weights.tensors {
        let is_widened = gguf.checkpoint.weights.tensors.get(slot).is_some_and(|own| own.dtype == DType::F32);
        if is_widened && DType::F32.holds_all_of(tensor.dtype) && other.checkpoint.mesh == Grid::WHOLE {
            *tensor = tensor.clone().cast(DType::F32);
        }
    }
    Ok(())
}

/// Refuses a checkpoint whose own copies of a tensor differ, as a conversion would, and returns its warnings.
fn compare_copies(input: &Input, options: &Options) -> Result<Vec<Diagnostic>> {
    let mut lowered = Lowered::default();
    lowered.equalities.extend(Equality::of_replicas(&input.checkpoint.weights, |_| true));
    lowered.equalities.extend(input.derivation.equalities.iter().cloned());
    runtime::run(&lowered.checks(options.first_replica), &options.resources)?;
    Ok(input.checkpoint.warnings.iter().cloned().chain(lowered.drift()).collect())
}

struct Comparer<'a> {
    tolerance: Tolerance,
    options: &'a Options,
    found: IndexMap<(Kind, String, String), Difference>,
    /// By folded name: the last repair that worked, and how many searches have failed.
    repairs: HashMap<String, (Option<Repair>, usize)>,
    diff: Diff,
}

impl Comparer<'_> {
    fn note(&mut self, kind: Kind, name: &str, detail: String) -> &mut Difference {
        let folded = (text::folded(name), if kind == Kind::Renamed { text::folded(&detail) } else { detail.clone() });
        let difference = self.found.entry((kind, folded.0.clone(), folded.1.clone())).or_insert_with(|| {
            let (exact, similarity, similarity_as_stored, confidence, distance) = Default::default();
            Difference {
                kind,
                name: name.into(),
                tensors: IndexSet::new(),
                detail,
                exact,
                similarity,
                similarity_as_stored,
                confidence,
                distance,
            }
        });
        if difference.tensors.insert(name.into()) && difference.tensors.len() > 1 {
            (difference.name, difference.detail) = folded;
        }
        difference
    }

    fn compare(&mut self, ours: &Tensors, theirs: &Tensors) -> Result<()> {
        let mut spare: IndexMap<&Slot, &Stored> = theirs.iter().filter(|(slot, _)| !ours.contains_key(*slot)).collect();
        let mut renamer = Renamer::default();
        for (slot, tensor) in ours {
            if let Some(other) = theirs.get(slot) {
                let is_equal = self.compare_pair(&slot.name, tensor, other)?;
                self.diff.tensors_equal += usize::from(is_equal);
            } else if let Some((new, other)) =
                renamer.find(slot, tensor, &spare)?.and_then(|new| spare.shift_remove_entry(&new))
            {
                self.note(Kind::Renamed, &slot.name, new.name.clone());
                self.compare_pair(&slot.name, tensor, other)?;
            } else {
                self.note(Kind::OnlyInA, &slot.name, String::new());
            }
        }
        spare.keys().for_each(|slot| _ = self.note(Kind::OnlyInB, &slot.name, String::new()));
        Ok(())
    }

    /// Whether they are equal.
    fn compare_pair(&mut self, name: &str, a: &Stored, b: &Stored) -> Result<bool> {
        if a.dtype != b.dtype {
            self.note(Kind::Recast, name, format!("{} to {}", a.dtype, b.dtype));
        }
        let apart = distance(a, b, self.tolerance, &self.options.resources)?;
        // Norms are much alike even in unrelated models, so only matrices vouch for a relation.
        let is_telling = b.shape().len() > 1;
        if apart.beyond == 0 && a.shape() == b.shape() {
            self.diff.related |= is_telling;
            return Ok(a.dtype == b.dtype);
        }
        let as_stored = sampled_similarity(a, b)?;
        let lowest = |known: &mut Option<f64>, new: f64| *known = Some(known.map_or(new, |known| known.min(new)));
        if let Some((repair, repaired, score)) = self.repair(name, a, b, as_stored)? {
            self.diff.related = true;
            let left = distance(&repaired, b, self.tolerance, &self.options.resources)?;
            let difference = self.note(Kind::Rearranged, name, repair.to_string());
            lowest(&mut difference.similarity, score);
            lowest(&mut difference.similarity_as_stored, as_stored);
            difference.distance.get_or_insert_default().add(left);
            difference.exact = Some(difference.exact != Some(false) && left.beyond == 0);
            difference.confidence = Some(match difference.similarity {
                _ if difference.exact == Some(true) => "certain",
                Some(0.95..) => "high",
                _ => "moderate",
            });
        } else if a.shape() != b.shape() {
            self.note(Kind::Reshaped, name, format!("{:?} to {:?}", a.shape(), b.shape()));
        } else {
            self.diff.related |= is_telling && as_stored >= RELATED;
            let difference = self.note(Kind::Changed, name, String::new());
            lowest(&mut difference.similarity, as_stored);
            difference.distance.get_or_insert_default().add(apart);
        }
        Ok(false)
    }

    /// What worked for another layer is tried first.
    fn repair(&mut self, name: &str, a: &Stored, b: &Stored, as_stored: f64) -> Result<Option<(Repair, Stored, f64)>> {
        let (known, failures) = self.repairs.entry(text::folded(name)).or_default();
        if let Some((repair, repaired)) = known.as_ref().and_then(|repair| Some((repair, repair.apply(a)?))) {
            let score = sampled_similarity(&repaired, b)?;
            if score >= RELATED && 1.0 - score < (1.0 - as_stored) / 2.0 {
                return Ok(Some((repair.clone(), repaired, score)));
            }
        }
        // A tensor that is nearly the same as it stands needs no search, and does not use one up.
        let is_searched = as_stored < 0.98 && *failures < SEARCHES;
        let found =
            if is_searched { arrangement::find(a, b, true)? } else { None }.filter(|(repair, _)| !repair.is_empty());
        *failures += usize::from(is_searched && found.is_none());
        *known = found.as_ref().map(|(repair, _)| repair.clone()).or(known.take());
        Ok(found.and_then(|(repair, score)| Some((repair.clone(), repair.apply(a)?, score))))
    }
}

/// Finds the tensor that another has become under a new name.
#[derive(Default)]
struct Renamer {
    /// By folded name: the folded name in B, or how many searches have failed.
    known: HashMap<String, Result<String, usize>>,
}

impl Renamer {
    fn find(&mut self, slot: &Slot, tensor: &Stored, spare: &IndexMap<&Slot, &Stored>) -> Result<Option<Slot>> {
        let known = self.known.entry(text::folded(&slot.name)).or_insert(Err(0));
        if let Ok(pattern) = known {
            let mut numbers = slot.name.split('.').filter(|part| text::is_number(part));
            let name: Vec<&str> = pattern
                .split('.')
                .map(|part| if part == "*" { numbers.next().unwrap_or(part) } else { part })
                .collect();
            let expected = Slot::new(name.join("."), slot.rank);
            if spare.contains_key(&expected) {
                return Ok(Some(expected));
            }
        }
        let failures = *known.as_ref().err().unwrap_or(&0);
        let mut candidates: Vec<_> = spare
            .iter()
            .filter(|(other, its)| {
                other.rank == slot.rank && its.view.elements() == tensor.view.elements() && failures < SEARCHES
            })
            .collect();
        let is_affixed = |other: &Slot| {
            other.name.ends_with(&format!(".{}", slot.name)) || slot.name.ends_with(&format!(".{}", other.name))
        };
        let numbers = |name: &str| name.split('.').filter(|part| text::is_number(part)).collect::<Vec<_>>().join(".");
        candidates.sort_by_cached_key(|(other, _)| {
            (
                !is_affixed(other),
                numbers(&other.name) != numbers(&slot.name),
                strsim::levenshtein(&other.name, &slot.name),
            )
        });
        for (turn, (other, its)) in candidates.into_iter().take(16).enumerate() {
            let least = if tensor.shape().len() > 1 { RELATED } else { 0.95 };
            if is_affixed(other) || arrangement::find(tensor, its, turn < 4)?.is_some_and(|(_, score)| score >= least) {
                *known = Ok(text::folded(&other.name));
                return Ok(Some((*other).clone()));
            }
        }
        if known.is_err() {
            *known = Err(failures + 1);
        }
        Ok(None)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (detail, apart, similarity) =
            (&self.detail, self.distance.unwrap_or_default(), self.similarity.unwrap_or_default());
        let what = match self.kind {
            Kind::OnlyInA => "missing from B".into(),
            Kind::OnlyInB => "missing from A".into(),
            Kind::Renamed => format!("renamed to {detail}"),
            Kind::Recast => format!("recast from {detail}"),
            Kind::Reshaped => format!("reshaped from {detail}"),
            Kind::Rearranged if self.exact == Some(true) => format!("{detail}  # exact"),
            Kind::Rearranged => format!(
                "{detail}  # values are close; {} confidence: similarity {similarity:.4}, against {:.2} as stored",
                self.confidence.unwrap_or_default(),
                self.similarity_as_stored.unwrap_or_default()
            ),
            Kind::Changed => format!(
                "changed: {} by up to {:.3e}; similarity {similarity:.4}",
                text::count(apart.beyond as usize, "element"),
                apart.largest
            ),
        };
        let noun = if self.name.matches('*').count() == 1 { "layers" } else { "tensors" };
        let count = if self.tensors.len() > 1 { format!(", {} {noun}", self.tensors.len()) } else { String::new() };
        f.write_str(&printable(&format!("{}{count}: {what}", self.name)))
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.differences.iter().try_for_each(|difference| writeln!(f, "{difference}"))?;
        let (equal, compares_values) = (
            text::count(self.tensors_equal, "tensor"),
            self.differences.iter().any(|one| one.kind != Kind::Renamed && one.kind != Kind::Recast),
        );
        match (self.equal, self.related) {
            (true, _) => write!(f, "no differences in {equal}"),
            (false, false) if compares_values => write!(
                f,
                "no match: no matrix of A resembles one of B, in any arrangement that mapc knows ({equal} equal)"
            ),
            _ => write!(f, "{}; {equal} equal", text::count(self.differences.len(), "difference")),
        }?;
        super::write_map_files(f, &self.map_files)
    }
}
