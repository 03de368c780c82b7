//! Turns operations on single tensors, joins and divisions into a circuit's gates, checking shapes.

use smallvec::smallvec;

use super::operation::{Joint, Operation, Padding, Parts};
use crate::error::Result;
use crate::plan::{Circuit, Gate, Op, Wire, Wires};
use crate::tensor::Step;
use crate::{limits, text};

pub struct Builder<'c> {
    pub circuit: &'c mut Circuit,
    pub rule: usize,
    /// The padded length that a checkpoint turned out to have, in place of the formula's.
    pub observed_padding: Option<u64>,
    /// The true and the padded length at the last padding.
    pub padded: Option<(u64, u64)>,
}

impl Builder<'_> {
    fn shape(&self, wire: Wire) -> Vec<u64> {
        self.circuit.shapes[wire].clone()
    }

    pub fn gate(&mut self, op: Op, from: &[Wire], shapes: impl IntoIterator<Item = Vec<u64>>) -> Result<Wires> {
        let mut to = Wires::new();
        for shape in shapes {
            limits::elements(&shape)?;
            if self.circuit.shapes.len() >= limits::WIRES {
                bail!(Map: TooLarge, "the plan has more than {} tensors", limits::WIRES);
            }
            to.push(self.circuit.wire(&shape));
        }
        self.circuit.gates.push(Gate::new(op, from, &to, self.rule));
        Ok(to)
    }

    fn one(&mut self, op: Op, from: &[Wire], shape: Vec<u64>) -> Result<Wire> {
        Ok(self.gate(op, from, [shape])?[0])
    }

    fn reshape(&mut self, wire: Wire, shape: Vec<u64>) -> Result<Wire> {
        if self.circuit.shapes[wire] == shape { Ok(wire) } else { self.one(Op::Reshape, &[wire], shape) }
    }

    /// Replaces `count` axes from `dim` on by `sizes`.
    fn respell(&mut self, wire: Wire, dim: usize, count: usize, sizes: &[u64]) -> Result<Wire> {
        let mut shape = self.shape(wire);
        shape.splice(dim..dim + count, sizes.iter().copied());
        self.reshape(wire, shape)
    }

    fn permute(&mut self, wire: Wire, order: Vec<usize>) -> Result<Wire> {
        let shape = order.iter().map(|&axis| self.circuit.shapes[wire][axis]).collect();
        if order.is_sorted() { Ok(wire) } else { self.one(Op::Permute(order), &[wire], shape) }
    }

    fn resize(&mut self, op: fn(usize) -> Op, wire: Wire, dim: usize, length: u64) -> Result<Wire> {
        let mut shape = self.shape(wire);
        if std::mem::replace(&mut shape[dim], length) == length { Ok(wire) } else { self.one(op(dim), &[wire], shape) }
    }

    pub fn transform(&mut self, operation: &Operation, wire: Wire) -> Result<Wire> {
        let shape = self.shape(wire);
        match operation {
            Operation::Rearrange(pattern) => {
                let recipe = pattern.recipe(&shape)?;
                let wire = self.reshape(wire, recipe.unfolded)?;
                let wire = self.permute(wire, recipe.order)?;
                self.reshape(wire, recipe.folded)
            }
            Operation::Transpose(a, b) => {
                let mut order: Vec<usize> = (0..shape.len()).collect();
                order.swap(axis(*a, shape.len())?, axis(*b, shape.len())?);
                self.permute(wire, order)
            }
            Operation::Reorder { dim, order, groups } => {
                let joint = Joint::Concat { dim: *dim, groups: *groups, distinct: vec![] };
                let blocks = self.divide(wire, &joint, &Parts::Unstated, Some(order.len() as u64))?;
                self.join(&order.iter().map(|&block| blocks[block]).collect::<Vec<_>>(), &joint, &Parts::Unstated)
            }
            Operation::Reshape { to: None, .. } => {
                Err(err!(Map, "this reshape has to be undone, and the shape before it is unknown")
                    .help("add it: reshape([...], from=[...])"))
            }
            Operation::Reshape { from, to: Some(to) } => {
                if let Some(from) = from.as_ref().filter(|from| fill_in(from, &shape).ok().as_ref() != Some(&shape)) {
                    bail!(Map, "expected the shape {from:?}, found {shape:?}");
                }
                self.reshape(wire, fill_in(to, &shape)?)
            }
            Operation::Trim(padding) => self.trim(wire, padding),
            Operation::Pad(padding) => self.pad(wire, padding),
            Operation::Apply(step) => self.one(Op::Apply(*step), &[wire], shape),
            Operation::StoredAs { dtype, is_writing } => {
                let cast = Step::Cast { from: None, to: Some(*dtype) };
                self.one(Op::Apply(if *is_writing { cast } else { cast.inverse() }), &[wire], shape)
            }
            Operation::Join(..) | Operation::Divide(..) | Operation::Drop { .. } => Ok(wire),
        }
    }

    fn trim(&mut self, wire: Wire, padding: &Padding) -> Result<Wire> {
        let dim = axis(padding.dim, self.circuit.shapes[wire].len())?;
        let long = self.circuit.shapes[wire][dim];
        let Some(short) = padding.short else {
            return Err(
                err!(Map, "the length without padding is unknown").help("add it: to=... for trim, from=... for pad")
            );
        };
        let most = padding.long.or(padding.multiple.map(|multiple| short.next_multiple_of(multiple)));
        if long < short || most.is_some_and(|most| long > most) {
            bail!(
                Map,
                "an axis of {long} is not one of {short} with padding{}",
                most.map_or(String::new(), |n| format!(" up to {n}"))
            );
        }
        self.resize(Op::Trim, wire, dim, short)
    }

    fn pad(&mut self, wire: Wire, padding: &Padding) -> Result<Wire> {
        let dim = axis(padding.dim, self.circuit.shapes[wire].len())?;
        let short = self.circuit.shapes[wire][dim];
        let long = padding.long.unwrap_or(short.next_multiple_of(padding.multiple.unwrap_or(1)));
        if padding.short.is_some_and(|stated| stated != short) || long < short {
            bail!(Map, "the axis has length {short} without padding, which does not fit these lengths");
        }
        // `trim(to=n)` alone names the length to keep, and so accepts any padding.
        let open_ended = padding.short.is_some() && padding.long.is_none() && padding.multiple.is_none();
        self.padded = Some((short, if open_ended { limits::ELEMENTS } else { long }));
        self.resize(Op::Pad, wire, dim, self.observed_padding.unwrap_or(long))
    }

    pub fn join(&mut self, wires: &[Wire], joint: &Joint, parts: &Parts) -> Result<Wire> {
        if let ([only], Joint::Same) = (wires, joint) {
            return Ok(*only);
        }
        let first = self.shape(wires[0]);
        let Joint::Concat { dim, groups, ref distinct } = *joint else {
            if let Some(&other) = wires.iter().find(|&&wire| self.circuit.shapes[wire] != first) {
                bail!(Map, "these tensors must have one shape, but have {first:?} and {:?}", self.shape(other));
            }
            let Joint::Stack { dim } = *joint else {
                return self.one(Op::Same, wires, first);
            };
            let dim = axis(dim, first.len() + 1)?;
            let raised = wires.iter().map(|&wire| self.respell(wire, dim, 0, &[1])).collect::<Result<Vec<_>>>()?;
            return self.concat(&raised, dim);
        };
        let dim = axis(dim, first.len())?;
        let replicas = wires.chunks(replication(wires.len() as u64, distinct)? as usize);
        let wires = replicas.map(|same| self.join(same, &Joint::Same, parts)).collect::<Result<Vec<_>>>()?;
        let off_axis =
            |shape: &[u64]| (shape.len() == first.len()).then(|| [&shape[..dim], &shape[dim + 1..]].concat());
        if let Some(&other) = wires.iter().find(|&&wire| off_axis(&self.circuit.shapes[wire]) != off_axis(&first)) {
            bail!(Map, "cannot join {first:?} and {:?} along axis {dim}", self.shape(other));
        }
        let lengths: Vec<u64> = wires.iter().map(|&wire| self.circuit.shapes[wire][dim]).collect();
        let total = lengths.iter().fold(0u64, |sum, length| sum.saturating_add(*length));
        if matches!(parts, Parts::Proportions(_) | Parts::Sizes(_))
            && part_lengths(total, parts, 0).ok().as_ref() != Some(&lengths)
        {
            bail!(Map, "the parts have the lengths {lengths:?}, which are not the ones stated");
        }
        if groups == 1 {
            return self.concat(&wires, dim);
        }
        let each = in_groups(&lengths, groups)?;
        let grouped = wires.iter().zip(each).map(|(&wire, each)| self.respell(wire, dim, 1, &[groups, each]));
        let grouped = grouped.collect::<Result<Vec<_>>>()?;
        let joined = self.concat(&grouped, dim + 1)?;
        self.respell(joined, dim, 2, &[total])
    }

    fn concat(&mut self, wires: &[Wire], dim: usize) -> Result<Wire> {
        let mut shape = self.shape(wires[0]);
        shape[dim] = wires.iter().fold(0u64, |sum, &wire| sum.saturating_add(self.circuit.shapes[wire][dim]));
        if wires.len() == 1 { Ok(wires[0]) } else { self.one(Op::Concat(dim), wires, shape) }
    }

    fn split(&mut self, wire: Wire, dim: usize, lengths: &[u64]) -> Result<Wires> {
        let shape = self.shape(wire);
        let part = |&length: &u64| [&shape[..dim], &[length], &shape[dim + 1..]].concat();
        if lengths.len() == 1 {
            Ok(smallvec![wire])
        } else {
            self.gate(Op::Split(dim), &[wire], lengths.iter().map(part))
        }
    }

    /// `count` is the number of tensors to make, where the operation does not say.
    pub fn divide(&mut self, wire: Wire, joint: &Joint, parts: &Parts, count: Option<u64>) -> Result<Wires> {
        if let (Joint::Same, Parts::Unstated, Some(1)) = (joint, parts, count) {
            return Ok(smallvec![wire]);
        }
        let shape = self.shape(wire);
        let stacked = if let Joint::Stack { dim } = *joint { Some(shape[axis(dim, shape.len())?]) } else { None };
        let counts = [count, parts.count(), stacked];
        let Some(count) = counts.into_iter().flatten().next() else {
            return Err(err!(Map, "cannot tell how many parts to make").help("add parts=N"));
        };
        if let Some(other) = counts.into_iter().flatten().find(|other| *other != count) {
            bail!(Map, "this makes {other} parts, where {count} are needed");
        }
        if count == 0 || count > limits::TENSORS as u64 {
            bail!(Map, "cannot divide a tensor into {count} parts");
        }
        match *joint {
            Joint::Same if count == 1 => Ok(smallvec![wire]),
            Joint::Same => self.gate(Op::Repeat, &[wire], (0..count).map(|_| shape.clone())),
            Joint::Stack { dim } => {
                let dim = axis(dim, shape.len())?;
                let slices = self.split(wire, dim, &vec![1; count as usize])?;
                slices.into_iter().map(|slice| self.respell(slice, dim, 1, &[])).collect()
            }
            Joint::Concat { dim, groups, ref distinct } => {
                let (dim, copies) = (axis(dim, shape.len())?, replication(count, distinct)?);
                let lengths = part_lengths(shape[dim], parts, count / copies)?;
                let mut wires = Wires::new();
                for part in self.split_groups(wire, dim, &lengths, groups)? {
                    wires.extend(self.divide(part, &Joint::Same, &Parts::Unstated, Some(copies))?);
                }
                Ok(wires)
            }
        }
    }

    fn split_groups(&mut self, wire: Wire, dim: usize, lengths: &[u64], groups: u64) -> Result<Wires> {
        if groups == 1 {
            return self.split(wire, dim, lengths);
        }
        let each = in_groups(lengths, groups)?;
        let grouped = self.respell(wire, dim, 1, &[groups, each.iter().sum()])?;
        let parts = self.split(grouped, dim + 1, &each)?;
        parts.into_iter().zip(lengths).map(|(part, &length)| self.respell(part, dim, 2, &[length])).collect()
    }
}

fn axis(dim: i64, rank: usize) -> Result<usize> {
    let axis = usize::try_from(if dim < 0 { dim.saturating_add(rank as i64) } else { dim }).ok();
    axis.filter(|axis| *axis < rank)
        .ok_or_else(|| err!(Map, "a tensor with {} has no axis {dim}", text::count(rank, "dimension")))
}

/// How many neighbours hold the same part.
fn replication(count: u64, distinct: &[u64]) -> Result<u64> {
    match distinct.first().copied() {
        Some(distinct) if count.is_multiple_of(distinct) => Ok(count / distinct),
        Some(distinct) if !distinct.is_multiple_of(count) => {
            bail!(Map, "{distinct} distinct parts cannot be shared among {count}")
        }
        _ => Ok(1),
    }
}

fn in_groups(lengths: &[u64], groups: u64) -> Result<Vec<u64>> {
    match lengths.iter().find(|length| !length.is_multiple_of(groups)) {
        Some(length) => bail!(Map, "cannot divide an axis of {length} into {groups} groups"),
        None => Ok(lengths.iter().map(|length| length / groups).collect()),
    }
}

fn part_lengths(total: u64, parts: &Parts, count: u64) -> Result<Vec<u64>> {
    let sum = |each: &[u64]| each.iter().map(|&n| u128::from(n)).sum::<u128>();
    match parts {
        Parts::Sizes(sizes) if sum(sizes) == u128::from(total) => Ok(sizes.clone()),
        Parts::Sizes(sizes) => bail!(Map, "the sizes {sizes:?} add up to {}, and the axis has {total}", sum(sizes)),
        Parts::Proportions(shares) => {
            let (whole, scaled) = (sum(shares), shares.iter().map(|&share| u128::from(share) * u128::from(total)));
            let lengths = scaled.map(|scaled| scaled.is_multiple_of(whole).then_some((scaled / whole) as u64));
            lengths
                .collect::<Option<_>>()
                .ok_or_else(|| err!(Map, "cannot divide an axis of {total} in the proportions {shares:?}"))
        }
        _ if total.is_multiple_of(count) => Ok(vec![total / count; count as usize]),
        _ => Err(err!(Map: Indivisible, "cannot divide an axis of {total} into {count} equal parts")
            .fact("total", total)
            .fact("parts", count)),
    }
}

/// `sizes` with its one `-1`, if any, replaced so that it has as many elements as `like`.
fn fill_in(sizes: &[i64], like: &[u64]) -> Result<Vec<u64>> {
    let elements: u64 = like.iter().product();
    let known = sizes.iter().filter(|&&size| size != -1).fold(1u64, |n, size| n.saturating_mul(size.unsigned_abs()));
    let shape: Vec<u64> = sizes.iter().map(|&size| u64::try_from(size).unwrap_or(elements / known.max(1))).collect();
    let open = sizes.iter().filter(|&&size| size < 0).count();
    if open > 1 || sizes.iter().any(|&size| size < -1) || limits::elements(&shape).ok() != Some(elements) {
        bail!(Map, "cannot reshape {like:?} to {sizes:?}");
    }
    Ok(shape)
}
