//! Builds the circuit for each use of each rule, from the known side to the derived one.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use globset::GlobSet;

use super::bundle::{Bundle, degree};
use super::claims::{Item, claim, one_sided};
use super::faults::Faults;
use super::flatten::{Flat, Purpose, Rule};
use super::gates::Builder;
use super::layout::Layout;
use super::lists::Lists;
use super::operation::{Along, Joint, Located, Operation, Parts, resolve};
use super::placement::{self, Partition, Partitions};
use super::program::Hand;
use super::template::{Captured, Captures, Index, Spread, Template, locals};
use super::{Compiled, Leftovers, Listing, Parameter};
use crate::error::{Code, Result};
use crate::mesh::{Mesh, Rank, Slot};
use crate::plan::{Circuit, RuleText, Wire};
use crate::syntax::ast::StageEnd;

mod coverage;
mod drops;

pub struct Binder<'b, 'a> {
    flat: &'b Flat<'a>,
    /// The side of the map whose tensors are known.
    hand: Hand,
    known: Rc<Cow<'b, Listing>>,
    layout: Option<&'b Layout<'a>>,
    /// The mesh of the derived side.
    mesh: Mesh,
    /// The checkpoint that the derived side has to equal.
    observed: Option<&'b Listing>,
    circuit: Circuit,
    faults: Faults,
    /// Known tensors that have any fault, and those whose operations could not even be built.
    faulty: HashSet<String>,
    unbuilt: HashSet<String>,
    /// The layout's tensors that have further names.
    tie_owners: BTreeSet<&'b str>,
    lists: Lists<'b>,
    /// Those that the checkpoint shows, and those that have been needed and checked so far.
    observed_partitions: Partitions,
    partitions: Partitions,
    /// The rule that made each derived tensor.
    makers: HashMap<Slot, usize>,
    /// Operations that are the same for every use of their rule.
    constant_ops: HashMap<usize, Rc<Vec<Located<'a>>>>,
    /// Derived names that the checkpoint lacks, each with its rule.
    missing: Vec<(usize, Slot)>,
    /// The layout's tensors that the checkpoint may lack, and those that it does.
    fill: GlobSet,
    unfilled: Vec<(String, Vec<u64>)>,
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
        mesh: Mesh,
        observed: Option<&'b Listing>,
    ) -> Self {
        let whole = |shape: &Vec<u64>| BTreeMap::from([(Rank::default(), shape.clone())]);
        let tensors = layout.iter().map(|(name, declared)| (name.clone(), whole(&declared.shape))).collect();
        let known = Cow::Owned(Listing { mesh: Mesh::WHOLE, tensors });
        let tie_owners = layout.values().filter_map(|declared| declared.tied_to.as_deref()).collect();
        Self { layout: Some(layout), observed, tie_owners, ..Self::new(flat, hand, known, mesh) }
    }

    pub fn from_checkpoint(flat: &'b Flat<'a>, hand: Hand, listing: &'b Listing, mesh: Mesh) -> Self {
        Self::new(flat, hand, Cow::Borrowed(listing), mesh)
    }

    fn new(flat: &'b Flat<'a>, hand: Hand, known: Cow<'b, Listing>, mesh: Mesh) -> Self {
        let mut circuit = Circuit::default();
        (circuit.inputs.mesh, circuit.outputs.mesh) = (known.mesh, mesh);
        Self {
            flat,
            hand,
            known: Rc::new(known),
            layout: None,
            mesh,
            observed: None,
            circuit,
            faults: Faults::default(),
            faulty: HashSet::new(),
            unbuilt: HashSet::new(),
            tie_owners: BTreeSet::new(),
            lists: Lists::new(&flat.rules),
            observed_partitions: Partitions::new(),
            partitions: Partitions::new(),
            makers: HashMap::new(),
            constant_ops: HashMap::new(),
            missing: Vec::new(),
            fill: GlobSet::empty(),
            unfilled: Vec::new(),
        }
    }

    /// If `hasty`, it stops at the first fault.
    pub fn run(mut self, leftovers: &Leftovers, hasty: bool) -> Compiled {
        let (flat, known) = (self.flat, self.known.clone());
        self.fill = leftovers.fill.clone();
        let unclaimable = self.layout.is_none().then_some(leftovers);
        let claims = claim(flat, self.hand, &known, unclaimable, &mut self.lists, &mut self.faults);
        if let Some(observed) = self.observed {
            self.observed_partitions = placement::observe(flat, self.hand.other(), &self.lists, observed);
        }
        let mut compiled = Compiled::default();
        for ((index, captures), items) in &claims.uses {
            if hasty && !(self.faults.is_empty() && self.missing.is_empty()) {
                break;
            }
            let rule = &flat.rules[*index];
            let outcome = match rule.purpose {
                Purpose::Move => self.use_rule(*index, captures, items),
                Purpose::Drop => self.drop_known(*index, captures, items),
                Purpose::EmptyLayer | Purpose::Broken => Ok(()),
            };
            if let Err(error) = outcome {
                if error.code() == Code::TooLarge {
                    return Compiled { faults: vec![error], ..compiled };
                }
                self.faulty.extend(items.iter().map(|item| item.name.to_owned()));
                self.unbuilt.insert(items[0].name.into());
                self.faults.add(rule.span, "operation", items[0].name, || rule.trace(error));
            }
        }
        let stopped = hasty && !(self.faults.is_empty() && self.missing.is_empty());
        if !stopped {
            self.join_ties();
            self.drop_derived();
        }
        self.check_coverage(&claims, leftovers, stopped, &mut compiled);

        let one_line = |rule: &Rule| rule.span.text().split_whitespace().collect::<Vec<_>>().join(" ");
        let mut texts = HashMap::new();
        for rule in &flat.rules {
            let text = texts.entry(std::ptr::from_ref(rule.span));
            let text = text.or_insert_with(|| RuleText { location: rule.span.location(), text: one_line(rule) });
            self.circuit.rules.push(text.clone());
        }
        let owners = self.layout.into_iter().flatten().filter(|(_, declared)| declared.tied_to.is_none());
        compiled.parameters =
            owners.map(|(name, declared)| Parameter { name: name.clone(), rotary: declared.rotary }).collect();
        (compiled.faults, compiled.misfits) = self.faults.finish();
        Compiled { circuit: self.circuit, faulty: self.faulty, unfilled: self.unfilled, ..compiled }
    }

    /// The rule's operations, in the order that leads from the known side.
    fn operations(&mut self, index: usize, captures: &Captures) -> Result<Rc<Vec<Located<'a>>>> {
        if let Some(operations) = self.constant_ops.get(&index) {
            return Ok(operations.clone());
        }
        let rule = &self.flat.rules[index];
        let mut operations = resolve(rule, &self.flat.scope, &locals(&rule.words, captures))?;
        if self.hand == Hand::Right {
            let invert = |located: Located<'a>| Located { operation: located.operation.inverse(), ..located };
            operations = operations.into_iter().rev().map(invert).collect();
        }
        let operations = Rc::new(operations);
        let mut exprs =
            rule.ops.iter().flat_map(|op| op.arguments.iter().map(|argument| &argument.value).chain(&op.condition));
        if !exprs.any(|expr| expr.any(&mut |part| part.as_variable().is_some_and(|name| captures.contains_key(name)))) {
            self.constant_ops.insert(index, operations.clone());
        }
        Ok(operations)
    }

    fn use_rule(&mut self, index: usize, captures: &Captures, items: &[Item]) -> Result<()> {
        let is_alias = |item: &Item| self.layout.is_some_and(|layout| layout[item.name].tied_to.is_some());
        if self.observed.is_none() && !self.flat.copy_ties && items.iter().all(is_alias) {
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
        if self.is_absent(&ends) && items.iter().all(|item| self.fill.is_match(item.name)) {
            undo(&mut self.circuit);
            self.unfilled.extend(items.iter().map(|item| (item.name.to_owned(), item.shape.to_vec())));
            return Ok(());
        }
        self.compare_with_checkpoint(index, items, &ends);
        if let Some(dtype) = self.layout.and_then(|layout| items.iter().find_map(|item| layout[item.name].dtype)) {
            self.circuit.own_dtypes.extend(ends.derived.iter().map(|(slot, _)| (slot.name.clone(), dtype)));
        }
        self.circuit.inputs.tensors.extend(ends.known);
        self.add_derived(index, ends.derived);
        Ok(())
    }

    fn add_derived(&mut self, index: usize, derived: Vec<(Slot, Wire)>) {
        for (slot, _) in &derived {
            if let Some(first) = self.makers.insert(slot.clone(), index) {
                self.faults.overlap(&self.flat.rules[first], &self.flat.rules[index], &slot.name);
            }
        }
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

    /// Arranges the known tensors on the axes that the operations use. On the others they are replicas.
    fn gather(
        &mut self,
        index: usize,
        captures: &Captures,
        items: &[Item],
        operations: &[Located],
    ) -> Result<(Bundle, Vec<(Slot, Wire)>)> {
        let (rule, mesh) = (&self.flat.rules[index], self.known.mesh);
        let templates = rule.side(self.hand);
        let indices = one_sided(templates, rule.side(self.hand.other()));
        let mut axes: Vec<Along> = indices.iter().map(|name| Along::Index(name.to_string())).collect();
        for axis in [Along::Tp, Along::Ep, Along::Pp] {
            let mut mentions = operations.iter().filter_map(|located| match &located.operation {
                Operation::Join(along, ..) | Operation::Divide(along, ..) if *along == axis => Some(&located.operation),
                _ => None,
            });
            axes.extend(matches!(mentions.next(), Some(Operation::Join(..))).then(|| axis.clone()));
        }
        let (mut known, mut cells) = (Vec::new(), BTreeMap::<Vec<u64>, Vec<Vec<Wire>>>::new());
        for item in items {
            let on_mesh = axes[indices.len()..].iter().map(|axis| u64::from(coordinate(mesh, item.rank, axis)));
            let position = item.position.iter().copied().chain(on_mesh).collect();
            let wire = self.circuit.wire(item.shape.to_vec());
            cells.entry(position).or_insert_with(|| vec![vec![]; templates.len()])[item.member].push(wire);
            known.push((Slot::new(item.name, item.rank), wire));
        }

        let extent =
            |axis: usize| degree(mesh, &axes[axis]).or_else(|| cells.keys().map(|position| position[axis] + 1).max());
        let extents: Vec<u64> = (0..axes.len()).filter_map(extent).collect();
        let replicas = if axes.contains(&Along::Tp) { 1 } else { mesh.tp as usize };
        let is_whole = |wires: &Vec<Wire>| !wires.is_empty() && wires.len().is_multiple_of(replicas);
        for flat in 0..extents.iter().fold(1u64, |n, extent| n.saturating_mul(*extent)) {
            let position = crate::view::unravel(flat, &extents);
            let Some(member) =
                cells.get(&position).map_or(Some(0), |tuple| tuple.iter().position(|wires| !is_whole(wires)))
            else {
                continue;
            };
            let values = indices.iter().zip(&position).map(|(name, value)| (name.to_string(), Captured::Index(*value)));
            let name = templates[member].render(&captures.clone().into_iter().chain(values).collect());
            let place = if self.layout.is_some() {
                "the layout"
            } else if mesh == Mesh::WHOLE {
                "the checkpoint"
            } else {
                "some ranks"
            };
            return Err(err!(Map: MissingTensor, "{name} is missing from {place}")
                .fact("tensor", &name)
                .note(format!("the rule needs it together with {}", items[0].name)));
        }

        let mut builder = Builder { circuit: &mut self.circuit, rule: index, observed_padding: None, padded: None };
        let mut bundle = Bundle { axes, cells: BTreeMap::new() };
        for (position, tuple) in cells {
            let merged = tuple.iter().map(|replicas| builder.join(replicas, &Joint::Same, &Parts::Unstated));
            let help = "ranks that hold parts of a tensor need `concat(dim=...) over tp`";
            bundle.cells.insert(
                position,
                merged.collect::<Result<_>>().map_err(|error| error.context(items[0].name).help(help))?,
            );
        }
        Ok((bundle, known))
    }

    /// Names each tensor of `bundle`, and repeats it on the ranks of the axes that the rule does not use.
    fn scatter(
        &mut self,
        index: usize,
        templates: &[Template],
        shared: &Captures,
        bundle: Bundle,
    ) -> Result<Vec<(Slot, Wire)>> {
        let indices = || {
            bundle
                .axes
                .iter()
                .enumerate()
                .filter_map(|(at, axis)| if let Along::Index(name) = axis { Some((at, name)) } else { None })
        };
        let unused = indices()
            .map(|(_, name)| name.as_str())
            .find(|name| !templates[0].captures().any(|capture| capture == *name));
        let unset = templates[0]
            .captures()
            .find(|name| !shared.contains_key(*name) && !indices().any(|(_, index)| index == name));
        if let Some(name) = unused.or(unset) {
            return Err(err!(Map, "`{name}` is on only one side of this rule").help(format!(
                "put it on both, or move it between the name and an axis with stack({name}) or unstack({name})"
            )));
        }
        let mut cells = Vec::new();
        for (position, tuple) in &bundle.cells {
            let mut captures = shared.clone();
            captures.extend(indices().map(|(at, name)| (name.clone(), Captured::Index(position[at]))));
            if indices().next().is_some() {
                self.lists.record(index, &captures);
            }
            cells.push((position, tuple, captures));
        }
        let mut derived = Vec::new();
        for (position, tuple, captures) in cells {
            let on = |axis: Along| bundle.axes.iter().position(|other| *other == axis).map(|at| position[at] as u32);
            for (template, &wire) in templates.iter().zip(tuple) {
                let slots = self.place(index, template, &captures, [on(Along::Tp), on(Along::Pp), on(Along::Ep)])?;
                let mut builder =
                    Builder { circuit: &mut self.circuit, rule: index, observed_padding: None, padded: None };
                let copies = builder.divide(wire, &Joint::Same, &Parts::Unstated, Some(slots.len() as u64))?;
                derived.extend(slots.into_iter().zip(copies));
            }
        }
        Ok(derived)
    }

    /// The slots that hold one derived tensor, given its rank on the axes that it was divided over.
    fn place(
        &mut self,
        rule: usize,
        template: &Template,
        captures: &Captures,
        [tp, mut stage, mut ep]: [Option<u32>; 3],
    ) -> Result<Vec<Slot>> {
        let (mesh, mut shown) = (self.mesh, Cow::Borrowed(captures));
        let mut stage_is_fixed = stage.is_some();
        stage =
            stage.or(self.flat.rules[rule].stage.map(|end| if end == StageEnd::First { 0 } else { mesh.stages() - 1 }));
        for index in template.indices() {
            let Some(&Captured::Index(value)) = captures.get(&index.name) else { continue };
            if (value as i64).saturating_add(index.offset) < 0 {
                bail!(Map, "`{}` is {value}, which makes a negative number in {template}", index.name);
            }
            let Some(spread) = index.spread.filter(|spread| spread.holders(mesh) > 1) else { continue };
            if spread == Spread::Stages && !index.local && self.observed.is_some() {
                continue;
            }
            let partition = self.partition(rule, index, spread, captures)?;
            let holder = partition.holder(value);
            if index.local {
                shown.to_mut().insert(index.name.clone(), Captured::Index(value - partition.start(holder)));
            }
            stage_is_fixed |= spread == Spread::Stages;
            *(if spread == Spread::Stages { &mut stage } else { &mut ep }) = Some(holder);
        }
        let name = template.render(&shown);
        let all = |only: Option<u32>, degree: u32| only.map_or(0..degree, |only| only..only + 1);
        let mut stages: Vec<u32> = all(stage, mesh.stages()).collect();
        // A name that does not restart on each stage is looked for on all of them.
        if let Some(observed) = self.observed.filter(|_| !stage_is_fixed) {
            let mut found: Vec<u32> =
                observed.tensors.get(&name).into_iter().flatten().map(|(rank, _)| mesh.stage_of(*rank)).collect();
            found.dedup();
            stages = if found.is_empty() { vec![stages[0]] } else { found };
        }
        let ranks = stages.iter().flat_map(|&stage| {
            all(ep, mesh.ep).flat_map(move |ep| all(tp, mesh.tp).map(move |tp| mesh.rank(tp, stage, ep)))
        });
        Ok(ranks.map(|rank| Slot::new(name.clone(), rank)).collect())
    }

    fn partition(&mut self, rule: usize, index: &Index, spread: Spread, captures: &Captures) -> Result<&Partition> {
        let key = self.lists.key(rule, &index.name, captures);
        if !self.partitions.contains_key(&key) {
            let total = self.lists.values(&key).next_back().map_or(0, |last| last + 1);
            let partition = if self.observed.is_some() && index.local {
                let nothing = || Partition::of_lengths(vec![0; spread.holders(self.mesh) as usize]);
                self.observed_partitions.remove(&key).unwrap_or_else(nothing)
            } else {
                Partition::balance(total, spread, self.mesh, self.flat, self.flat.rules[rule].span)?
            };
            if partition.total() != total {
                let (noun, lengths) = (spread.noun(), partition.lengths());
                let error =
                    err!(Map, "the {noun}s hold {lengths:?} values of `{}`, and the config makes {total}", index.name)
                        .help(format!("a {noun}'s files may be missing, or the config may be another model's"));
                self.faults.add(self.flat.rules[rule].span, "partition", &index.name, || error);
            }
            self.partitions.insert(key.clone(), partition);
        }
        Ok(&self.partitions[&key])
    }
}

fn coordinate(mesh: Mesh, rank: Rank, axis: &Along) -> u32 {
    match axis {
        Along::Tp => rank.tp,
        Along::Ep => rank.ep,
        _ => mesh.stage_of(rank),
    }
}
