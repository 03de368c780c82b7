//! Builds the circuit for each use of each rule, from the known side to the derived one.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use foldhash::HashMap;
use globset::GlobSet;

use super::arrangement::{Arrangement, Processes};
use super::captures::Captures;
use super::claims::{Claims, Item, Known, Use, claim};
use super::faults::Faults;
use super::flatten::Flat;
use super::gates::Builder;
use super::layout::Layout;
use super::lists::Lists;
use super::operation::{Located, Operation, resolve};
use super::placement::{self, Partitions};
use super::program::Hand;
use super::rule::{Purpose, Rule};
use super::{Compiled, Focus, Leftovers, Parameter, Unplaced, focus};
use crate::error::{Code, Result};
use crate::mesh::{Grid, Listing, Rank, Slot};
use crate::plan::{Circuit, RuleText, Wire};
use makers::Makers;

mod coverage;
mod drops;
mod makers;
mod ranks;
mod skipping;

pub struct Binder<'b, 'a> {
    flat: &'b Flat<'a>,
    /// The side of the map whose tensors are known.
    hand: Hand,
    known: Known<'b>,
    focus: Focus<'a>,
    /// Digests of the rules and shapes that a survey has built.
    surveyed: foldhash::HashSet<u64>,
    layout: Option<&'b Layout<'a>>,
    /// The grids of the known and the derived side, with all of the map's axes.
    known_grid: Grid,
    mesh: Grid,
    processes: Processes,
    /// The checkpoint that the derived side has to equal.
    observed: Option<&'b Listing>,
    circuit: Circuit,
    faults: Faults,
    /// Known tensors that have any fault.
    faulty: HashSet<String>,
    /// The rules whose operations could not even be built.
    unbuilt: HashSet<usize>,
    /// The layout's tensors that have further names.
    tie_owners: BTreeSet<&'b str>,
    lists: Lists<'b>,
    /// Those that the checkpoint shows, and those that have been needed and checked so far.
    observed_partitions: Partitions,
    partitions: Partitions,
    /// The rule that made each derived tensor.
    makers: Makers<'b>,
    /// Each rule's latest operations, with those of the captures that they were computed from.
    latest_ops: HashMap<usize, (Captures, Rc<Vec<Located<'a>>>)>,
    /// Derived names that the checkpoint lacks, each with its rule.
    missing: Vec<(usize, Slot)>,
    /// The layout's tensors that the checkpoint may lack, and those that it does.
    fill: GlobSet,
    unfilled: Vec<(String, Vec<u64>)>,
    unplaced: Vec<Unplaced>,
}

/// The tensors at both ends of one use of a rule.
struct Ends {
    known: Vec<(Slot, Wire)>,
    derived: Vec<(Slot, Wire)>,
    padded: Option<(u64, u64)>,
}

impl<'b, 'a> Binder<'b, 'a> {
    pub fn from_layout(
        flat: &'b Flat<'a>,
        hand: Hand,
        layout: &'b Layout<'a>,
        mesh: Arrangement,
        observed: Option<&'b Listing>,
    ) -> Self {
        let tie_owners = layout.values().filter_map(|declared| declared.tied_to.as_deref()).collect();
        let mut binder = Self {
            layout: Some(layout),
            observed,
            tie_owners,
            makers: Makers::new(observed),
            focus: flat.scope.facts.focus,
            ..Self::new(flat, hand, Known::Layout(layout), mesh)
        };
        // Where lines of a grid repeat, a framework need not save the processes that hold nothing new.
        if let Some(observed) = observed.filter(|_| !mesh.brief.is_plain()) {
            let copies = observed.tensors.values().flatten();
            let present: foldhash::HashSet<(u32, u32)> = copies.map(|(rank, _)| (rank.tp, rank.ep)).collect();
            binder.processes.retain(|rank| present.contains(&(rank.tp, rank.ep)));
        }
        binder
    }

    pub fn from_checkpoint(flat: &'b Flat<'a>, hand: Hand, listing: &'b Listing, mesh: Arrangement) -> Result<Self> {
        let known_grid = Arrangement::of_files(flat, listing.mesh)?.full;
        let mut binder = Self { known_grid, ..Self::new(flat, hand, Known::Checkpoint(listing, known_grid), mesh) };
        binder.circuit.inputs.mesh = listing.mesh;
        Ok(binder)
    }

    fn new(flat: &'b Flat<'a>, hand: Hand, known: Known<'b>, mesh: Arrangement) -> Self {
        let mut circuit = Circuit::default();
        circuit.outputs.mesh = mesh.brief;
        Self {
            flat,
            hand,
            known,
            focus: Focus::All,
            surveyed: Default::default(),
            layout: None,
            // A layout has every axis at degree 1.
            known_grid: Grid { further: mesh.full.further.map(|axis| axis.map(|(name, _)| (name, 1))), ..Grid::WHOLE },
            mesh: mesh.full,
            processes: Processes::new(mesh.full),
            observed: None,
            circuit,
            faults: Faults::default(),
            faulty: HashSet::new(),
            unbuilt: HashSet::new(),
            tie_owners: BTreeSet::new(),
            lists: Lists::default(),
            observed_partitions: Partitions::default(),
            partitions: Partitions::default(),
            makers: Makers::default(),
            latest_ops: HashMap::default(),
            missing: Vec::new(),
            fill: GlobSet::empty(),
            unfilled: Vec::new(),
            unplaced: Vec::new(),
        }
    }

    /// If `hasty`, it stops at the first fault.
    pub fn run(mut self, leftovers: &Leftovers, hasty: bool) -> Compiled {
        let (flat, mut compiled) = (self.flat, Compiled::default());
        self.fill = leftovers.fill.clone();
        if let Some(fault) = hasty.then(|| self.sampled_misfit()).flatten() {
            return Compiled { faults: vec![fault], misfits: 1, ..compiled };
        }
        if let Some(layout) = self.layout.filter(|_| matches!(self.focus, Focus::Rank(_) | Focus::Needs(_))) {
            compiled.layout_digest = focus::digest(layout);
        }
        if matches!(self.focus, Focus::Needs(needs) if !needs.are_of(compiled.layout_digest)) {
            self.focus = Focus::All;
        }
        let claims = claim(flat, self.hand, self.known, self.layout.is_none().then_some(leftovers));
        if let Err(too_large) = self.bind(&claims, leftovers, hasty, &mut compiled) {
            return Compiled { faults: vec![too_large], ..compiled };
        }
        drop((claims, std::mem::take(&mut self.makers)));

        let one_line = |rule: &Rule| rule.span.text().split_whitespace().collect::<Vec<_>>().join(" ");
        let mut texts = HashMap::default();
        for rule in &flat.rules {
            let text = texts.entry(std::ptr::from_ref(rule.span));
            let text = text.or_insert_with(|| RuleText { location: rule.span.location(), text: one_line(rule) });
            self.circuit.rules.push(text.clone());
        }
        match self.focus {
            Focus::Rank(rank) => self.circuit.keep_outputs(|slot| Rank { vp: 0, ..slot.rank } == rank),
            Focus::Needs(needs) => {
                self.circuit = self.circuit.inverse();
                self.circuit.keep_outputs(|slot| needs.contains(&slot.name));
                self.circuit = self.circuit.inverse();
            }
            Focus::All | Focus::Survey { .. } => {}
        }
        let is_listed = matches!(self.focus, Focus::All) || flat.scope.facts.optimizer.is_some();
        let owners =
            self.layout.filter(|_| is_listed).into_iter().flatten().filter(|(_, declared)| declared.tied_to.is_none());
        compiled.parameters =
            owners.map(|(name, declared)| Parameter { name: name.clone(), rotary: declared.rotary }).collect();
        (compiled.faults, compiled.misfits) = self.faults.finish();
        compiled.unplaced = self.unplaced;
        Compiled { circuit: self.circuit, faulty: self.faulty, unfilled: self.unfilled, ..compiled }
    }

    /// Whether it has no faults, given the `claims` of rules like its own.
    pub fn binds_without_fault<'c: 'b>(mut self, claims: &Claims<'c>) -> bool {
        self.bind(claims, &Leftovers::default(), true, &mut Compiled::default()).is_ok() && self.faults.is_empty()
    }

    /// It fails only past a limit. Other faults are collected.
    fn bind<'c: 'b>(
        &mut self,
        claims: &Claims<'c>,
        leftovers: &Leftovers,
        hasty: bool,
        compiled: &mut Compiled,
    ) -> Result<()> {
        let flat = self.flat;
        (self.lists, self.faults) = (claims.lists.clone(), claims.faults.clone());
        if let Some(observed) = self.observed {
            self.observed_partitions = placement::observe(flat, self.hand.other(), &self.lists, observed, self.mesh);
        }
        flat.scope.spend(0)?;
        let has_stopped = |binder: &Self| hasty && !(binder.faults.is_empty() && binder.missing.is_empty());
        for (number, one) in claims.uses().enumerate() {
            let Use { rule: index, captures, items } = &one;
            if has_stopped(self) {
                break;
            }
            let rule = &flat.rules[*index];
            let outcome = match (rule.purpose, self.skips(number, *index, captures, items)) {
                (Purpose::EmptyLayer | Purpose::Broken, _) | (_, Ok(true)) => Ok(()),
                // Building it says what is wrong with its place.
                (Purpose::Move, _) => self.use_rule(*index, captures, items),
                (Purpose::Drop, _) => self.drop_known(*index, captures, items),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.code() == Code::TooLarge => return Err(error),
                Err(error) => {
                    self.faulty.extend(items.iter().map(|item| item.name.to_owned()));
                    self.unbuilt.insert(*index);
                    self.faults.add(rule.span, "operation", items[0].name, || rule.trace(error));
                }
            }
        }
        let stopped = has_stopped(self);
        if !stopped {
            self.join_ties();
            self.drop_derived();
        }
        flat.scope.spend(0)?;
        self.check_coverage(claims, leftovers, stopped, compiled);
        Ok(())
    }

    /// The rule's latest operations, if they hold for these captures too.
    fn known_operations(&self, index: usize, captures: &Captures) -> Option<&(Captures, Rc<Vec<Located<'a>>>)> {
        self.latest_ops.get(&index).filter(|(read, _)| captures.include(read))
    }

    /// The rule's operations, in the order that leads from the known side.
    fn operations(&mut self, index: usize, captures: &Captures) -> Result<Rc<Vec<Located<'a>>>> {
        if let Some((_, operations)) = self.known_operations(index, captures) {
            return Ok(operations.clone());
        }
        let (rule, scope) = (&self.flat.rules[index], &self.flat.scope);
        let (operations, read) = captures.track(scope, || resolve(rule, scope, &captures.locals(&rule.words)));
        let mut operations = operations?;
        if self.hand == Hand::Right {
            let invert = |located: Located<'a>| Located { operation: located.operation.inverse(), ..located };
            operations = operations.into_iter().rev().map(invert).collect();
        }
        let operations = Rc::new(operations);
        self.latest_ops.insert(index, (read, operations.clone()));
        Ok(operations)
    }

    fn use_rule(&mut self, index: usize, captures: &Captures, items: &[Item]) -> Result<()> {
        let is_alias = |item: &Item| self.layout.is_some_and(|layout| layout[item.name].tied_to.is_some());
        if self.observed.is_none() && !self.flat.copy_ties && !self.tie_owners.is_empty() && items.iter().all(is_alias)
        {
            return Ok(());
        }
        let operations = self.operations(index, captures)?;
        let mark = (self.circuit.shapes.len(), self.circuit.gates.len());
        let undo = |circuit: &mut Circuit| {
            circuit.shapes.truncate(mark.0);
            circuit.gates.truncate(mark.1);
        };
        let mut ends =
            self.build(index, captures, items, &operations, None).inspect_err(|_| undo(&mut self.circuit))?;
        if let Some(length) = self.observed_padding(&ends) {
            undo(&mut self.circuit);
            let padded = ends.padded;
            ends = self.build(index, captures, items, &operations, Some(length)).or_else(|_| {
                undo(&mut self.circuit);
                self.build(index, captures, items, &operations, None)
            })?;
            ends.padded = padded;
        }
        if self.is_absent_tie(items, &ends) {
            undo(&mut self.circuit);
            return Ok(());
        }
        if items.iter().all(|item| self.fill.is_match(item.name)) && self.is_absent(&ends) {
            undo(&mut self.circuit);
            self.unfilled.extend(items.iter().map(|item| (item.name.to_owned(), item.shape.to_vec())));
            return Ok(());
        }
        self.compare_with_checkpoint(index, items, &ends);
        if !self.is_needed(items) {
            undo(&mut self.circuit);
            self.note_maker(index, &ends.derived);
            return Ok(());
        }
        let stored_as = operations.iter().find_map(|located| match located.operation {
            Operation::StoredAs { dtype, is_writing: true } => Some(dtype),
            _ => None,
        });
        let declared = self.layout.and_then(|layout| items.iter().find_map(|item| layout[item.name].dtype));
        if let Some(dtype) = stored_as.or(declared) {
            self.circuit.own_dtypes.extend(ends.derived.iter().map(|(slot, _)| (slot.name.clone(), dtype)));
        }
        self.circuit.inputs.tensors.extend(ends.known);
        self.add_derived(index, ends.derived);
        Ok(())
    }

    fn note_maker(&mut self, index: usize, derived: &[(Slot, Wire)]) {
        for (slot, _) in derived {
            if let Some(first) = self.makers.insert(&slot.name, slot.rank, index) {
                self.faults.overlap(&self.flat.rules[first], &self.flat.rules[index], &slot.name);
            }
        }
    }

    fn add_derived(&mut self, index: usize, derived: Vec<(Slot, Wire)>) {
        self.note_maker(index, &derived);
        self.circuit.outputs.tensors.extend(derived);
    }

    /// The padded length that the checkpoint has, if it is shorter than the formula's and still holds all rows.
    fn observed_padding(&self, ends: &Ends) -> Option<u64> {
        let (short, most) = ends.padded?;
        let (slot, wire) = ends.derived.first()?;
        let elements = |shape: &[u64]| u128::from(shape.iter().product::<u64>());
        let (found, expected) = (elements(self.observed?.shape(slot)?), elements(&self.circuit.shapes[*wire]));
        let assumed = if most == crate::limits::ELEMENTS { short } else { most };
        let length = u64::try_from((u128::from(assumed) * found).checked_div(expected)?).ok()?;
        (length != assumed && (short..=most).contains(&length)).then_some(length)
    }

    fn build(
        &mut self,
        index: usize,
        captures: &Captures,
        items: &[Item],
        operations: &[Located],
        padding: Option<u64>,
    ) -> Result<Ends> {
        let rule = &self.flat.rules[index];
        let (mut bundle, known) = self.gather(index, captures, items, operations)?;
        let mut builder = Builder { circuit: &mut self.circuit, rule: index, observed_padding: padding, padded: None };
        for located in operations {
            bundle = bundle.apply(located, self.mesh, &mut builder).map_err(|error| {
                let way = if self.hand == Hand::Right { "working backwards from" } else { "starting from" };
                let error = located.blame(error).note(format!("{way} {} {:?}", items[0].name, items[0].shape));
                let sizes = self.layout.map_or(&[][..], |layout| layout[items[0].name].sizes());
                self.flat.scope.config_behind(sizes).into_iter().fold(error, crate::Error::note)
            })?;
        }
        let padded = builder.padded;
        let templates = rule.side(self.hand.other());
        Ok(Ends { known, derived: self.scatter(index, templates, captures, bundle)?, padded })
    }
}
