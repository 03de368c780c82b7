//! Applies an adapter to a model's tensors, under the names that both have in a loaded model.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::adapter::{Adapter, Update};
use super::product::{Product, at_most_float32};
use super::settings::Settings;
use crate::convert::casting::Wanted;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::format::Stored;
use crate::runtime::node::{Formula, Node, Operand, Role};
use crate::tensor::Tensor;

pub type Model = IndexMap<String, Stored>;

const WRONG_BASE: &str = "check that --base is the model that the adapter was trained on";

pub fn weight_of(module: &str) -> String {
    format!("{module}.weight")
}

/// The tensors that have all of a module's experts, by module.
pub fn stacks_of(model: &Model) -> HashMap<String, Vec<String>> {
    let mut stacks = HashMap::<String, Vec<String>>::new();
    for name in model.iter().filter(|(_, tensor)| tensor.shape().len() == 3).map(|(name, _)| name) {
        if let Some((module, _)) = name.rsplit_once('.') {
            stacks.entry(module.into()).or_default().push(name.clone());
        }
    }
    stacks
}

/// For each module that has linear layers in it: whether any has a row for each output, and whether any has a column.
///
/// A bias shows that, unless its weight is square.
fn orientations(model: &Model) -> HashMap<String, [bool; 2]> {
    let mut found = HashMap::<String, [bool; 2]>::new();
    for (name, weight) in model {
        let bias = name.strip_suffix(".weight").and_then(|module| model.get(&format!("{module}.bias")));
        if let ([rows, columns], Some([length])) = (weight.shape(), bias.map_or(&[][..], Stored::shape).first_chunk())
            && rows != columns
        {
            for module in enclosing(name) {
                found.entry(module.into()).or_default()[usize::from(length == columns)] = true;
            }
        }
    }
    found
}

/// A tensor's module and the two around it, which are within one layer.
fn enclosing(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('.').take(3).map(|(dot, _)| &name[..dot])
}

pub struct Merger<'a> {
    pub model: &'a mut Model,
    pub adapter: &'a Adapter,
    pub settings: &'a Settings,
    pub wanted: &'a Wanted,
}

impl Merger<'_> {
    pub fn run(mut self) -> Result<()> {
        for (name, tensor) in &self.adapter.saved {
            replace(self.model, name, tensor, self.wanted);
        }
        // PEFT adds a head's product on top of the rows that it has replaced.
        for (module, rows) in &self.adapter.tokens {
            self.replace_tokens(module, rows)?;
        }
        let (stacks, orientations) = (stacks_of(self.model), orientations(self.model));
        for update in &self.adapter.updates {
            if self.model.contains_key(&weight_of(&update.module)) {
                self.add_to_matrix(update, self.is_by_inputs(&update.module, &orientations))?;
            } else {
                self.add_to_experts(update, stacks.get(&update.module).map_or(&[], Vec::as_slice))?;
            }
        }
        Ok(())
    }

    /// Whether a linear layer has a column for each output, as transformers' `Conv1D` has, always with a bias.
    ///
    /// PEFT goes by the module's class and overrules `fan_in_fan_out`, so that only settles what the neighbours do not.
    fn is_by_inputs(&self, module: &str, orientations: &HashMap<String, [bool; 2]>) -> bool {
        match enclosing(&weight_of(module)).find_map(|module| orientations.get(module)) {
            _ if !self.model.contains_key(&format!("{module}.bias")) => false,
            Some([by_outputs, by_inputs]) if by_outputs != by_inputs => *by_inputs,
            _ => self.settings.flag("fan_in_fan_out"),
        }
    }

    fn dtype_for(&self, name: &str) -> DType {
        let dtype = self.wanted.of(name).unwrap_or(self.model[name].dtype);
        if dtype == DType::F64 { DType::F32 } else { dtype }
    }

    fn misfit(&self, update: &Update, name: &str) -> Error {
        let shape = |factor: &Option<Stored>| factor.as_ref().map_or(vec![], |factor| factor.shape().to_vec());
        let found =
            self.model.get(name).map_or("missing".into(), |weight| format!("{} {:?}", weight.dtype, weight.shape()));
        err!(Map: WrongShape, "the adapter of {} does not fit the base, where {name} is {found}", update.module)
            .note(format!("lora_A is {:?}, and lora_B is {:?}", shape(&update.a), shape(&update.b)))
            .help(WRONG_BASE)
    }

    /// Whether the module's weight has the product's shape, and whether it has that of its transpose.
    fn fitting_ways(&self, update: &Update) -> [bool; 2] {
        let weight = self.model.get(&weight_of(&update.module)).filter(|weight| weight.dtype.is_castable());
        let (Some(weight), Ok([a, b])) = (weight, update.factors()) else { return [false; 2] };
        // A convolution's A has the axes of its kernel too, and its B has them with one element.
        let is_pointwise = b.shape()[2..].iter().all(|size| *size == 1);
        let plain = [&b.shape()[..1], &a.shape()[1..]].concat();
        [is_pointwise && weight.shape() == plain, plain.len() == 2 && weight.shape() == [plain[1], plain[0]]]
    }

    fn add_to_matrix(&mut self, update: &Update, is_by_inputs: bool) -> Result<()> {
        let (name, [a, b]) = (weight_of(&update.module), update.factors()?);
        let is_transposed = match self.fitting_ways(update) {
            [_, true] if update.is_embedding || is_by_inputs => true,
            [true, _] if !update.is_embedding => false,
            _ => return Err(self.misfit(update, &name)),
        };
        let (rank, outputs) = (a.shape()[0], b.shape()[0]);
        let is_vector = |vector: &Stored| vector.view.elements() == outputs && vector.dtype.is_castable();
        if !update.magnitude.iter().chain(&update.bias).all(is_vector) {
            return Err(self
                .misfit(update, &name)
                .note(format!("its magnitude or bias does not have {outputs} values")));
        }
        // A module that is adapted as a parameter, such as a router, has its patterns matched against that.
        let listed = self.settings.stated["target_parameters"].as_array().into_iter().flatten();
        let [parameter, module] = [&name, &update.module].map(|name| update.name_in_training(name));
        let is_parameter =
            listed.filter_map(|end| end.as_str()).any(|end| format!(".{parameter}").ends_with(&format!(".{end}")));
        let scale = self.settings.scale(if is_parameter { &parameter } else { &module }, rank)?;
        let product = Product {
            a: a.clone().reshape(&[rank, a.view.elements() / rank])?,
            b: b.clone().reshape(&[outputs, rank])?,
            scale,
            is_transposed,
            magnitude: update.magnitude.clone(),
        };
        let (weight, dtype) = (&self.model[&name], self.dtype_for(&name));
        let matrix = weight.clone().reshape(&[weight.shape()[0], weight.view.elements() / weight.shape()[0]])?;
        self.model[&name] = product.added_to(&name.as_str().into(), matrix, dtype).result(0).reshape(weight.shape())?;
        update.bias.iter().try_for_each(|bias| self.add_to_bias(&update.module, bias, scale))
    }

    fn add_to_bias(&mut self, module: &str, added: &Stored, scale: f32) -> Result<()> {
        let (name, length) = (format!("{module}.bias"), added.view.elements());
        let Some(bias) = self.model.get(&name).filter(|bias| bias.shape() == [length] && bias.dtype.is_castable())
        else {
            return Err(err!(
                Usage,
                "the adapter of {module} has a lora_bias, and the base has no such bias to add it to"
            )
            .help("use the adapter as it is, without merging"));
        };
        let row = |role, vector: &Stored| {
            Ok::<_, Error>(Operand::new(role, at_most_float32(vector.clone()).reshape(&[1, length])?, [1, 1]))
        };
        let operands = vec![row(Role::Left, bias)?, row(Role::Right, added)?];
        let formula = Formula::Blend { weights: [1.0, scale], divisor: 1.0 };
        let sum = Node::new(&name.as_str().into(), [1, length], formula, operands, self.dtype_for(&name));
        self.model[&name] = sum.result(0).reshape(&[length])?;
        Ok(())
    }

    /// PEFT's names do not say which of the module's `stacks` an update is for, but its sizes do.
    fn add_to_experts(&mut self, update: &Update, stacks: &[String]) -> Result<()> {
        let [a, b] = update.factors()?;
        let (inputs, outputs) = (a.shape()[1], b.shape()[0]);
        let fits = |name: &&String| {
            let stack = &self.model[*name];
            let is_plain = a.shape().len() + b.shape().len() == 4 && stack.dtype.is_castable() && stack.bytes() > 0;
            is_plain
                && a.shape()[0].is_multiple_of(stack.shape()[0])
                && [[outputs, inputs], [inputs, outputs]].iter().any(|size| stack.shape()[1..] == *size)
        };
        let name = match stacks.iter().filter(fits).collect::<Vec<_>>()[..] {
            _ if update.magnitude.is_some() || update.bias.is_some() => {
                return Err(unclear(update, "has a magnitude or a bias"));
            }
            [] => return Err(self.misfit(update, stacks.first().unwrap_or(&weight_of(&update.module)))),
            [only] => only,
            _ => return Err(unclear(update, "fits several of its tensors")),
        };
        let stack = self.model[name].clone();
        let is_transposed = if inputs == outputs {
            self.is_square_transposed(update, name, stacks)?
        } else {
            stack.shape()[1] == inputs
        };
        let (experts, rank) = (stack.shape()[0], a.shape()[0] / stack.shape()[0]);
        let (scale, dtype) = (self.settings.scale(&update.name_in_training(name), rank)?, self.dtype_for(name));
        // An expert has a run of A's rows, but every so many of B's columns.
        let b = b.clone().reshape(&[outputs, rank, experts])?;
        let mut merged = Vec::new();
        for expert in 0..experts {
            let a = a.with_view(a.view.slice(0, expert * rank..(expert + 1) * rank));
            let b = b.with_view(b.view.slice(2, expert..expert + 1)).reshape(&[outputs, rank])?;
            let product = Product { a, b, scale, is_transposed, magnitude: None };
            merged.push(product.added_to(&name.as_str().into(), stack.matrix(expert)?, dtype).result(0));
        }
        self.model[name] = Tensor::stack(merged, stack.shape())?;
        Ok(())
    }

    /// Whether the rows of square experts are their inputs.
    fn is_square_transposed(&self, update: &Update, name: &str, stacks: &[String]) -> Result<bool> {
        let side = self.model[name].shape()[1];
        let Some(other) = stacks.iter().map(|other| &self.model[other].shape()[1..]).find(|size| size[0] != size[1])
        else {
            return Err(unclear(update, "is square, as all of its tensors are"));
        };
        let siblings = self.adapter.updates.iter().filter(|sibling| sibling.module == update.module);
        for sibling in siblings.filter(|sibling| sibling.depth != update.depth) {
            let inputs = sibling.factors()?[0].shape()[1];
            if other.contains(&inputs) {
                return Ok(other[0] == inputs);
            }
        }
        let version = self.settings.stated["peft_version"].as_str().unwrap_or("0.0");
        let version: Vec<u32> = version.split('.').take(2).filter_map(|number| number.parse().ok()).collect();
        if !self.settings.is_complete {
            return Err(unclear(update, "is square, and the config gives no peft_version"));
        }
        // Before 0.19, PEFT took every stack's rows for its inputs.
        if version[..] < [0, 19][..] {
            return Ok(true);
        }
        // The other tensor is gate and up if it is the wider, and then the hidden size is its input.
        let is_wider = other[0] + other[1] > 2 * side;
        let has_rows_as_inputs = (other[0] == side) == is_wider;
        // PEFT learns of such rows from a flag of the class. Classes with biases have it, and of the others some do not.
        if has_rows_as_inputs && !self.model.contains_key(&format!("{name}_bias")) {
            return Err(unclear(update, "is square, and only the model's class tells which way PEFT took it"));
        }
        Ok(has_rows_as_inputs)
    }

    fn replace_tokens(&mut self, module: &str, rows: &Stored) -> Result<()> {
        let name = weight_of(module);
        // A tied head has the rows of the embedding, which is all that the config names.
        let mut modules = [module].into_iter().chain(self.adapter.tokens.keys().map(String::as_str));
        let indices = modules.find_map(|module| self.settings.token_indices(module)).unwrap_or_default();
        let weight = self.model.get(&name).filter(|weight| {
            matches!(weight.shape(), [count, width] if rows.shape() == [indices.len() as u64, *width] && indices.iter().all(|index| index < count))
        });
        let Some(weight) = weight.filter(|weight| weight.dtype.is_castable() && rows.dtype.is_castable()) else {
            return Err(err!(Map: WrongShape, "the trainable tokens of {module} do not fit the base and the config")
                .note(format!("they are {:?}, for {} trainable_token_indices", rows.shape(), indices.len()))
                .help(WRONG_BASE));
        };
        let dtype = self.wanted.of(&name).unwrap_or(weight.dtype);
        let (weight, rows) = (weight.clone().cast_weight(dtype, &name), rows.clone().cast_weight(dtype, &name));
        let positions: std::collections::BTreeMap<u64, u64> = indices.into_iter().zip(0..).collect();
        let (mut parts, mut next) = (Vec::new(), 0);
        for (index, position) in positions {
            parts.push(weight.with_view(weight.view.slice(0, next..index)));
            parts.push(rows.with_view(rows.view.slice(0, position..position + 1)));
            next = index + 1;
        }
        parts.push(weight.with_view(weight.view.slice(0, next..weight.shape()[0])));
        self.model[&name] = Tensor::stack(parts, weight.shape())?;
        Ok(())
    }
}

fn unclear(update: &Update, why: &str) -> Error {
    err!(Usage, "mapc cannot tell how to add the adapter of {}, which {why}", update.module).help("merge it with PEFT")
}

/// A loaded model keeps its dtype, whatever that of the tensor that is copied into it.
pub fn replace(model: &mut Model, name: &str, tensor: &Stored, wanted: &Wanted) {
    let own = model.get(name).map(|own| own.dtype).filter(|dtype| dtype.is_castable());
    let dtype = own.filter(|_| wanted.of(name).is_none()).unwrap_or(tensor.dtype);
    model.insert(name.into(), tensor.clone().cast_weight(dtype, name));
}
