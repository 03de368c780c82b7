//! From a map's syntax, a config and degrees to a circuit. It sees names and shapes, never files or bytes.
//!
//! A map is always built from the side whose shapes are known: the layout if there is one, or else the
//! checkpoint. To read into a layout, the circuit that would write the checkpoint is compared with it
//! and inverted.

mod arguments;
mod arrangement;
mod bind;
mod bundle;
mod captures;
mod claims;
mod degrees;
mod faults;
mod finder;
mod flags;
mod flatten;
mod focus;
mod gates;
mod layout;
mod library;
mod lint;
mod lists;
mod misspellings;
mod names;
mod operation;
mod overrides;
mod placement;
mod program;
mod reads;
mod rearrange;
mod records;
mod resolve;
mod rule;
mod scope;
mod stage_text;
mod template;
pub mod value;
mod variants;

use std::collections::HashSet;

use globset::GlobSet;
use serde_json::Value;

pub use degrees::{possible_degrees, working_degrees};
pub use focus::{Focus, Needs};
pub use library::{Item, Library, Module, beside, built_in_path, is_built_in};
pub use lint::lint;
pub use operation::SIGNATURES;
pub use program::{Hand, Program};
pub use records::{check_agreement, correct_config, derive_config};
#[cfg(test)]
pub use scope::BUILT_IN_NAMES;
pub use scope::Namespace;
pub use variants::same_bytes;

use crate::error::{Code, Diagnostic, Error, Result, Span};
use crate::limits;
use crate::mesh::{Grid, Listing, Slot};
use crate::plan::Circuit;
use crate::syntax::ast::Kind;
use arrangement::Arrangement;
use bind::Binder;
use flatten::{Flat, flatten};
use misspellings::misspellings;
use variants::{Combinations, best_fit};

/// The built-in map that keeps every tensor as it is.
pub const IDENTITY: &str = "hf";
/// The definitions that quantising reads from a layout: the modules that are not linear, and those that stay dense.
pub const SPARED_MODULES: [&str; 2] = ["hf_not_linear", "hf_dense"];

pub type Settings = serde_json::Map<String, Value>;

/// What a map's expressions can refer to.
#[derive(Debug, Clone, Copy)]
pub struct Facts<'a> {
    pub config: &'a Value,
    /// The config as the user has it, before anything is derived from `args`.
    pub given_config: &'a Value,
    /// The framework's own record of the model, such as `params.json`.
    pub args: &'a Value,
    /// They are from the file of a library around the framework. Only a `record` reads those, and none writes them on.
    pub args_are_borrowed: bool,
    pub settings: &'a Settings,
    /// The variants to take where `settings` name none. Unlike those, they do not count as given.
    pub choices: &'a Settings,
    pub degrees: Grid,
    pub reading: bool,
    pub store: Option<&'a str>,
    pub format: Option<&'a str>,
    /// The kind of optimizer state that is read along with the weights.
    pub optimizer: Option<&'a str>,
    /// The rules are wanted for an optimizer's moments, and not for the weights.
    pub for_moments: bool,
    /// The `quantization_config` of weights whose codes follow them through the map.
    pub moved_codes: &'a Value,
    /// The checkpoint being read.
    pub listing: Option<&'a Listing>,
    /// There is no config: both branches of every condition are taken, and nothing is evaluated.
    pub linting: bool,
    pub focus: Focus<'a>,
}

impl Default for Facts<'_> {
    fn default() -> Self {
        static NO_SETTINGS: std::sync::LazyLock<Settings> = std::sync::LazyLock::new(Settings::new);
        let (config, args, settings) = (&Value::Null, &Value::Null, &*NO_SETTINGS);
        let degrees = Grid::WHOLE;
        Self {
            config,
            given_config: config,
            args,
            args_are_borrowed: false,
            settings,
            choices: settings,
            degrees,
            reading: false,
            store: None,
            format: None,
            optimizer: None,
            for_moments: false,
            moved_codes: &Value::Null,
            listing: None,
            linting: false,
            focus: Focus::All,
        }
    }
}

/// What to do with tensors that no rule claims, and with those that a checkpoint lacks.
#[derive(Debug, Clone, Default)]
pub struct Leftovers {
    pub keep: GlobSet,
    pub drop: GlobSet,
    /// By their names in the layout.
    pub fill: GlobSet,
}

/// What a layout says of one tensor, beyond its shape.
#[derive(Debug, Clone)]
pub struct Parameter {
    pub name: String,
    pub rotary: Option<u64>,
}

/// A dropped tensor that the other side has no place for, and that is harmless only while it has certain values.
#[derive(Debug, Clone)]
pub struct Unplaced {
    pub slot: Slot,
    pub harmless: Vec<f64>,
    /// What the map says of any other values.
    pub message: String,
}

/// A circuit and all that was learnt in making it. With faults, the circuit is incomplete.
#[derive(Debug, Clone, Default)]
pub struct Compiled {
    pub circuit: Circuit,
    pub faults: Vec<Error>,
    /// How many tensors the faults concern, to tell the nearest miss.
    pub misfits: usize,
    /// The layout's tensors that the faults concern.
    pub faulty: HashSet<String>,
    pub warnings: Vec<Diagnostic>,
    /// Tensors of the checkpoint that no rule claims and that [`Leftovers`] provides for.
    pub leftovers: Vec<String>,
    /// The layout's tensors that the checkpoint lacks and that are to be filled, with their shapes.
    pub unfilled: Vec<(String, Vec<u64>)>,
    pub unplaced: Vec<Unplaced>,
    pub choices: Settings,
    /// The choices that resharding keeps.
    pub lasting_choices: Settings,
    pub store: Option<(String, Span)>,
    /// The layout in order, without tied names. Under a narrower focus, only for an optimizer's sake.
    pub parameters: Vec<Parameter>,
    /// Under a rank's focus, or that of its needs.
    pub layout_digest: u64,
    /// When writing, the output's config and `args`.
    pub config: Value,
    pub args: Value,
}

impl Compiled {
    /// The store that the map names.
    pub fn store_name(&self) -> Option<&str> {
        self.store.as_ref().map(|(name, _)| name.as_str())
    }

    pub fn checked(mut self) -> Result<Self> {
        Error::all(std::mem::take(&mut self.faults)).map_err(|error| error.with(self.warnings.clone()))?;
        Ok(self)
    }

    fn describe(mut self, program: &Program, flat: &Flat) -> Self {
        if self.faults.is_empty() && flat.faults.is_empty() {
            match records::uncovered(program, flat) {
                Ok(warning) => self.warnings.extend(warning),
                Err(fault) => self.faults.push(fault),
            }
        }
        // A map's own requirement says why its rules cannot be built. A checkpoint may have faults besides.
        if flat.faults.iter().any(|fault| fault.code() == Code::Requirement) {
            self.faults.retain(|fault| flat.scope.facts.reading && fault.code() != Code::Indivisible);
        }
        self.faults.splice(0..0, flat.faults.clone());
        self.warnings.splice(0..0, flat.warnings.clone());
        self.choices = flat.scope.chosen.clone().into_iter().collect();
        self.lasting_choices = flat.unconditional.iter().cloned().collect();
        self.store = flat.store.map(|store| (store.text.clone(), store.span.clone()));
        self
    }
}

/// Tells whether the files hold whole tensors whatever the degrees, given the store that a map asks for.
pub type IsWhole<'a> = &'a dyn Fn(Option<&str>) -> bool;

/// The degrees in `facts`, with their axes arranged as the map says.
pub fn arrange(program: &Program, facts: Facts) -> Result<Grid> {
    let has_grid = program.statements().iter().any(|line| matches!(line.kind, Kind::Axis { .. } | Kind::Grid(_)));
    if facts.degrees.is_plain() && !has_grid {
        return Ok(facts.degrees);
    }
    Ok(Arrangement::new(&flatten(program, facts, &[])?, facts.degrees)?.brief)
}

/// The circuit from the layout to the framework's tensors, with default choices.
pub fn write(program: &Program, facts: Facts, is_whole: IsWhole) -> Result<Compiled> {
    write_flat(program, flatten(program, facts, &[])?, is_whole)
}

/// The first that `take` accepts of the circuits to the framework's whole tensors, under each combination of choices.
pub fn find_form<T>(program: &Program, facts: Facts, take: impl Fn(&Circuit) -> Option<T>) -> Result<Option<T>> {
    let (mut combinations, mut faults) = (Combinations::new(program, facts), Vec::new());
    let mut has_circuit = false;
    while let Some(flat) = combinations.take_next()? {
        match write_flat(program, flat, &|_| true).and_then(Compiled::checked) {
            Ok(compiled) => {
                has_circuit = true;
                if let Some(taken) = take(&compiled.circuit) {
                    return Ok(Some(taken));
                }
            }
            Err(fault) => faults.push(fault),
        }
    }
    faults.into_iter().next().filter(|_| !has_circuit).map_or(Ok(None), Err)
}

fn write_flat<'a>(program: &'a Program, flat: Flat<'a>, is_whole: IsWhole) -> Result<Compiled> {
    let facts = flat.scope.facts;
    let layout = layout::expand(program, &flat.scope)?;
    let mut mesh = Arrangement::new(&flat, facts.degrees)?;
    if is_whole(flat.store.map(|store| store.text.as_str())) {
        mesh = Arrangement::whole(&flat)?;
    }
    check_size(layout.len(), mesh.brief)?;
    let mut compiled =
        Binder::from_layout(&flat, program.anchor, &layout, mesh, None).run(&Leftovers::default(), false);
    (compiled.config, compiled.args) = records::written(&flat)?;
    compiled.warnings.extend(misspellings(program, facts.config));
    Ok(compiled.describe(program, &flat))
}

/// Refuses at once what would pass the limit only after seconds of building.
fn check_size(tensors: usize, mesh: Grid) -> Result<()> {
    if tensors * mesh.tp as usize > limits::WIRES {
        return Err(
            err!(Map: TooLarge, "{tensors} tensors at {mesh} make a plan of more than {} tensors", limits::WIRES)
                .help("lower --tp"),
        );
    }
    Ok(())
}

/// The circuit from `listing` to the layout, under the choices that fit it.
pub fn read<'a>(
    program: &'a Program,
    facts: Facts<'a>,
    listing: &Listing,
    leftovers: &Leftovers,
    explain: bool,
) -> Result<Compiled> {
    let layouts = layout::Cache::default();
    let misspellings = misspellings(program, facts.config);
    best_fit(program, facts, program.anchor, explain, |flat, hasty| {
        if hasty && !flat.faults.is_empty() {
            return Ok(Compiled::default());
        }
        let layout = layouts.expand(program, &flat.scope)?;
        let mesh = Arrangement::of_files(flat, listing.mesh)?;
        let mut compiled =
            Binder::from_layout(flat, program.anchor, &layout, mesh, Some(listing)).run(leftovers, hasty);
        compiled.circuit = compiled.circuit.inverse();
        compiled.warnings.extend(misspellings.clone());
        Ok(compiled)
    })
}

/// The circuit of a map without a layout, from `listing` on its `from` side to `mesh` on the other.
pub fn unchecked(
    program: &Program,
    facts: Facts,
    listing: &Listing,
    from: Hand,
    mesh: Grid,
    leftovers: &Leftovers,
) -> Result<Compiled> {
    check_size(listing.tensors.len(), mesh)?;
    let misspellings = misspellings(program, facts.config);
    let bind = |flat: &Flat, hasty| {
        let is_whole = from == Hand::Left && mesh == Grid::WHOLE;
        let mesh = if is_whole { Arrangement::whole(flat) } else { Arrangement::new(flat, mesh) }?;
        let mut compiled = Binder::from_checkpoint(flat, from, listing, mesh)?.run(leftovers, hasty);
        (compiled.config, compiled.args) = records::written(flat)?;
        compiled.warnings.extend(misspellings.clone());
        Ok(compiled)
    };
    if from == Hand::Left {
        return best_fit(program, facts, from, true, bind);
    }
    let flat = flatten(program, facts, &[])?;
    Ok(bind(&flat, false)?.describe(program, &flat))
}
