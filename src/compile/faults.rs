//! Collects faults so that one cause is one error, and words the ones about coverage and shapes.

use indexmap::{IndexMap, IndexSet};

use super::layout::Declared;
use super::program::Hand;
use super::rule::{Purpose, Rule};
use super::scope::Scope;
use super::template::Template;
use crate::error::{Code, Error, Span};
use crate::mesh::{Grid, Listing, Slot};
use crate::text;

/// How many earlier errors one is compared with, so that very many take no quadratic time.
const COMPARED: usize = 64;

/// The file and position of a rule, and the kind of its fault.
type Key = (usize, usize, &'static str);

#[derive(Clone, Default)]
pub struct Faults {
    found: IndexMap<Key, (Error, IndexSet<String>)>,
}

impl Faults {
    /// Words the first fault of its kind under a rule, and counts the tensors of later ones.
    pub fn add(&mut self, rule: &Span, kind: &'static str, tensor: &str, describe: impl FnOnce() -> Error) {
        let key = (std::sync::Arc::as_ptr(&rule.file).addr(), rule.start, kind);
        self.found.entry(key).or_insert_with(|| (describe().or_at(rule), IndexSet::new())).1.insert(tensor.into());
    }

    pub fn add_unplaced(&mut self, kind: &'static str, tensors: &[&str], error: Error) {
        self.found.insert((0, self.found.len(), kind), (error, tensors.iter().map(|name| name.to_string()).collect()));
    }

    pub fn overlap(&mut self, first: &Rule, second: &Rule, tensor: &str) {
        if (first.purpose, second.purpose) != (Purpose::Drop, Purpose::Drop) {
            self.add(second.span, "overlap", tensor, || {
                let error = if first.span == second.span {
                    let mut error = err!(Map, "this rule claims {tensor} more than once").at(first.span, "");
                    if let Some((one, other)) = first.uses.iter().zip(&second.uses).find(|(one, other)| one != other) {
                        error = error.at(one, "used here").at(other, "and here");
                    }
                    error
                } else {
                    err!(Map, "two rules claim {tensor}").at(first.span, "this one").at(second.span, "and this one")
                };
                error
                    .coded(Code::Overlap)
                    .fact("tensor", tensor)
                    .help("order never picks a winner: narrow one of the patterns")
            });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.found.is_empty()
    }

    /// The errors, and the number of tensors that they concern.
    pub fn finish(self) -> (Vec<Error>, usize) {
        let tensors = self.found.values().map(|(_, tensors)| tensors.len()).sum();
        let mut causes: Vec<(Error, IndexSet<String>)> = Vec::new();
        for ((file, ..), (error, names)) in self.found {
            // An unplaced fault lists its tensors itself.
            let names = if file == 0 { IndexSet::new() } else { names };
            match causes.iter_mut().rev().take(COMPARED).find(|(known, _)| known.has_cause_of(&error)) {
                Some((_, known)) => known.extend(names),
                None => causes.push((error, names)),
            }
        }
        let errors = causes.into_iter().map(|(error, names)| match names.len() {
            n @ 2.. => error.note(format!(
                "this concerns {n} tensors: {}",
                text::list_folded(names.iter().map(String::as_str), 12)
            )),
            _ => error,
        });
        (errors.collect(), tensors)
    }
}

/// A tensor of the checkpoint that does not have the shape that the layout and a rule imply.
pub struct WrongShape<'e, 'a> {
    pub slot: &'e Slot,
    pub mesh: Grid,
    pub expected: &'e [u64],
    pub found: &'e [u64],
    pub target: (&'e str, &'e Declared<'a>),
    /// The true and the greatest padded length, if the rule trims.
    pub padded: Option<(u64, u64)>,
}

impl<'a> WrongShape<'_, 'a> {
    pub fn describe(&self, rule: &Span, scope: &Scope<'a>) -> Error {
        let Self { expected, found, target: (name, declared), .. } = *self;
        let spelled = text::list(declared.sizes().iter().map(|size| size.span.text()), 8);
        let error = err!(Map: WrongShape, "{} has the wrong shape", self.mesh.label(self.slot))
            .fact("tensor", &self.slot.name)
            .fact("expected", expected)
            .fact("found", found)
            .at(rule, format!("expected {expected:?}, found {found:?}"))
            .note(format!("the layout has {name} as [{spelled}] = {:?}", declared.shape));
        scope.config_behind(declared.sizes()).into_iter().fold(error, Error::note).help(self.advice(scope))
    }

    fn advice(&self, scope: &Scope<'a>) -> String {
        let (whole, found, tp) = (self.target.1.shape.as_slice(), self.found, u64::from(self.mesh.tp));
        let only_difference = |shape: &[u64]| {
            let differing: Vec<usize> =
                (0..shape.len().min(found.len())).filter(|&axis| shape[axis] != found[axis]).collect();
            if let ([axis], true) = (&differing[..], shape.len() == found.len()) { Some(*axis) } else { None }
        };
        let shortfall = only_difference(self.expected).map(|axis| (self.expected[axis], found[axis]));
        let is_vocabulary = |axis: usize| {
            let behind = scope.config_behind(self.target.1.sizes().get(axis));
            behind.is_some_and(|fields| fields.ends_with(&format!("has vocab_size = {}", whole[axis])))
        };
        match (only_difference(whole), shortfall, self.padded) {
            (Some(axis), ..) if tp == 1 && found[axis] > whole[axis] && is_vocabulary(axis) => format!(
                "if tokens were added, the config is stale: correct it, or add --from-set vocab_size={}",
                found[axis]
            ),
            _ if tp > 1 && found == whole => "every rank has this tensor whole: use `same over tp`".into(),
            (Some(axis), _, None) if tp > 1 && found[axis] * tp == whole[axis] => {
                format!("the ranks divide axis {axis}: use `concat(dim={axis}) over tp`")
            }
            (_, Some((expected, found)), Some((short, long))) if found > expected => format!(
                "padding may bring {short} up to {long} at most. More rows may be added tokens under a stale config: \
                 correct its vocab_size, or state the true one with --from-set vocab_size=N"
            ),
            (_, Some((expected, found @ 1..)), _) if expected.is_multiple_of(found) => format!(
                "this is 1/{} of what it should be: the files of other ranks may be missing, as when only rank 0 saves. \
                 Save on every rank; if all are here, the config is another model's",
                expected / found
            ),
            _ if self.expected.iter().rev().eq(found) => "it is stored transposed: add `transpose`".into(),
            _ => "check that the config is this model's, or pass the right one with --config".into(),
        }
    }
}

/// A template as [`text::folded`] would show its names.
fn folded(template: &Template) -> String {
    let shown = template.to_string();
    shown
        .split('.')
        .map(|part| if part.starts_with('{') || text::is_number(part) { "*" } else { part })
        .collect::<Vec<_>>()
        .join(".")
}

/// The rule among `idle` whose `hand` side is most likely a misspelling of `name`.
pub fn misspelt_rule<'r, 'a>(name: &str, idle: &[&'r Rule<'a>], hand: Hand) -> Option<&'r Rule<'a>> {
    let spellings: Vec<(String, &Rule)> =
        idle.iter().flat_map(|rule| rule.side(hand).iter().map(move |template| (folded(template), *rule))).collect();
    let near = text::nearest(&text::folded(name), spellings.iter().map(|(spelling, _)| spelling.as_str()))?;
    spellings.iter().find(|(spelling, _)| spelling == near).map(|(_, rule)| *rule)
}

/// `names` are those of `listing` that no rule claims.
pub fn unclaimed(names: &[&str], listing: &Listing) -> Error {
    let spare: IndexSet<&str> = names.iter().copied().collect();
    let claimed: Vec<&str> = listing.tensors.keys().map(String::as_str).filter(|name| !spare.contains(name)).collect();
    let segments: Vec<&str> = names[0].split('.').collect();
    let prefixes = (1..segments.len()).rev().map(|n| format!("{}.", segments[..n].join(".")));
    let shared = prefixes.into_iter().find(|prefix| names.iter().all(|name| name.starts_with(prefix)));
    let is_theirs_alone = |prefix: &String| names.len() > 1 && !claimed.iter().any(|name| name.starts_with(prefix));
    let glob = shared.filter(is_theirs_alone).map_or(text::folded(names[0]), |prefix| format!("{prefix}*"));

    // To leave out a part of the model's own layers would give one that loads and is wrong.
    let module = |name: &str| text::folded(name.rsplit_once('.').map_or("", |(module, _)| module));
    let kinds: IndexSet<String> = claimed.iter().map(|name| text::folded(name)).collect();
    let modules: IndexSet<String> = claimed.iter().map(|name| module(name)).collect();
    let layers: IndexSet<&str> = kinds.iter().filter_map(|kind| Some(kind.split_once('*')?.0)).collect();
    let is_in_a_layer = |name: &&str| {
        text::folded(name).split_once('*').is_some_and(|(list, _)| layers.contains(list))
            || name.contains('.') && modules.contains(&module(name))
    };
    let help = if names.iter().any(|name| kinds.contains(&text::folded(name))) {
        "the checkpoint has more layers or experts than the config or the rules count: check that the config is this \
         model's. --keep and --drop are only for a part that the model can do without, such as a prediction layer"
            .into()
    } else if names.iter().any(is_in_a_layer) {
        "it lies among the model's own tensors, so the model may compute with it: check that the config is this \
         model's, or add a rule. --keep and --drop are only for what the model can do without"
            .into()
    } else {
        format!("carry it over with --keep '{glob}', leave it out with --drop '{glob}', or add a rule")
    };
    err!(Map: UnclaimedTensors, "no rule claims {}", text::list_folded(names.iter().copied(), 8))
        .fact("tensors", names)
        .help(help)
}
