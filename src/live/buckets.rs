//! Gathers a trainer's weights, whole and under Hugging Face's names, a few at a time.
//!
//! The shards are shown to an ordinary conversion as files that cannot be read. Its outputs are then views of them,
//! or of nodes that merge or quantise them, and what those views reach is what has to be sent.

use std::collections::HashMap;
use std::sync::Arc;

use super::Live;
use super::holding::{self, Holding, Replicas};
use super::reshard::{Reshard, to_held};
use super::schedule::{Origin, Place, Schedule};
use crate::convert::{Input, Lora, Lowered, Options, Plan, encoding, lora};
use crate::dtype::DType;
use crate::error::{Diagnostic, Result};
use crate::format::Stored;
use crate::io::Blob;
use crate::runtime::node::Node;
use crate::runtime::{self, Device, Region, Resources, Source, Task, overflow};
use crate::store::Checkpoint;
use crate::tensor::{Tensor, Term};
use crate::view::{Piece, View, dense_strides};

/// Each tensor starts on such a boundary in its bucket.
const ALIGNMENT: u64 = 256;

/// One process's part in gathering a model, planned once and replayed for each step.
#[non_exhaustive]
pub struct Buckets {
    /// In the model's order.
    pub buckets: Vec<Bucket>,
    /// What the engine's config has to have as its `quantization_config`, if the weights are quantised.
    pub quantization_config: Option<serde_json::Value>,
    /// What the caller should hear.
    pub warnings: Vec<Diagnostic>,
}

/// Some whole tensors in one buffer.
pub struct Bucket {
    /// The size of that buffer, with room for what tensors are computed from.
    pub bytes: u64,
    /// Its one target is the buffer.
    pub reshard: Reshard,
    tensors: Vec<Gathered>,
    /// The tensors that are not just copied, each with its offset. Their operands follow all tensors.
    computed: Vec<(u64, Stored)>,
    operands_start: u64,
}

/// A tensor in a bucket's buffer, in row-major order.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct Gathered {
    /// As in Hugging Face's files.
    pub name: String,
    /// Its type.
    pub dtype: DType,
    /// Its sizes.
    pub shape: Vec<u64>,
    /// In bytes.
    pub offset: u64,
}

impl Buckets {
    /// `holdings` has each process's tensors under `plan`, and those among `receivers` get every bucket.
    ///
    /// Two buckets and a round's messages stay within `options.resources.memory`, unless one module is too large for
    /// that. `options` may ask to cast, to quantise, or to merge an adapter.
    pub fn new(plan: &Plan, holdings: &[Holding], receivers: &[usize], me: usize, options: &Options) -> Result<Self> {
        options.check()?;
        if let Some(absent) = receivers.iter().chain([&me]).find(|process| **process >= holdings.len()) {
            bail!(Usage, "there is no process {absent} among {}", holdings.len());
        }
        let (lowered, shards) = convert(plan, &holdings.iter().collect::<Vec<_>>(), options)?;
        let outputs = lowered.outputs.into_iter().map(|(slot, tensor)| (slot.name, tensor));
        let (own, for_messages) = (Arc::new(holdings[me].clone()), options.resources.memory / 4);
        let mut buckets = Vec::new();
        for tensors in in_buckets(outputs.collect(), (options.resources.memory - for_messages) / 2) {
            let (mut stager, mut gathered, mut computed) = (Stager::for_planning(), Vec::new(), Vec::new());
            for (name, tensor) in tensors {
                let offset = stager.reserve(&tensor);
                gathered.push(Gathered { name, dtype: tensor.dtype, shape: tensor.shape().to_vec(), offset });
                if tensor.is_computed() {
                    computed.push((offset, tensor))
                } else {
                    stager.wanted.push((offset, tensor))
                }
            }
            let operands_start = stager.end;
            computed.iter().for_each(|(_, tensor)| drop(stager.stage(tensor)));
            let mut schedule = Schedule::new(me, for_messages);
            for (offset, tensor) in &stager.wanted {
                let own = gathered.get(gathered.partition_point(|each| each.offset < *offset));
                let name = own.map_or("a weight", |each| &each.name).into();
                let (offset, strides) = (offset / tensor.dtype.size(), dense_strides(tensor.shape()).into());
                let (tensor, place) = (shards.origins_of(tensor), Place { name, target: 0, offset, strides });
                receivers.iter().for_each(|receiver| schedule.add(*receiver, tensor.clone(), place.clone()));
            }
            let reshard = Reshard::scheduled(own.clone(), None, schedule);
            buckets.push(Bucket { bytes: stager.end, reshard, tensors: gathered, computed, operands_start });
        }
        Ok(Self { buckets, quantization_config: lowered.quantization_config, warnings: lowered.warnings })
    }
}

impl Bucket {
    /// What a receiver's buffer holds in the end.
    pub fn tensors(&self) -> &[Gathered] {
        &self.tensors
    }

    /// Merges and quantises, once a receiver's `buffer` has been filled.
    pub fn compute(&self, buffer: &mut Live, resources: &Resources) -> Result<()> {
        buffer.check_buffer(self.bytes)?;
        let (mut stager, mut tasks) = (Stager::new(buffer.region, self.operands_start), Vec::new());
        for (offset, tensor) in &self.computed {
            let target = buffer.target_at(offset / tensor.dtype.size(), &dense_strides(tensor.shape()), tensor)?;
            let tensor = stager.stage(tensor);
            tasks.extend(overflow::second_pass(&tensor));
            tasks.push(Task::Write { tensor, target });
        }
        runtime::run(&tasks, resources)
    }
}

/// The model as `finish` would write it, with all warnings.
fn convert(plan: &Plan, holdings: &[&Holding], options: &Options) -> Result<(Lowered, Shards)> {
    if options.lora == Some(Lora::Adapter) {
        return Err(err!(Usage, "buckets hold the whole model, and no adapter of its own").help("use lora='merge'"));
    }
    let has_adapter = options.lora.is_some();
    let form = if has_adapter { None } else { holding::form(plan, holdings, options)? };
    let held = to_held(plan, form.as_deref())?.filter(|_| !has_adapter);
    let mut shards = Shards::default();
    let tensors = holding::assemble(held, holdings, options, |replicas| shards.stand_in(replicas))?;
    let config = if plan.config.is_null() { options.config.clone().unwrap_or_default() } else { plan.config.clone() };
    let mut input = Input::of(Checkpoint { config, ..Checkpoint::in_memory(plan.mesh, tensors) });
    let mut options = options.clone();
    if has_adapter {
        let is_untied = |input: &Input| lora::stated_tie(&input.checkpoint.config) == Some(false);
        let was_untied = is_untied(&input);
        lora::merge_live(&mut input, &options)?;
        // An engine that takes the two for tied would pass over the head.
        if !was_untied && is_untied(&input) {
            return Err(err!(Usage, "the adapter makes the embedding differ from the head that is tied to it")
                .help("set tie_word_embeddings to false in the plan's config, and start the engine with that too"));
        }
        // PEFT's model has been merged in the form that it has in memory, such as with its experts fused.
        if input.derivation.is_restarted {
            options.set.extend(plan.choices.clone());
        }
    }
    let (route, options) = plan.route_from_live(&input, form.as_ref().map_or(plan, |form| &form.plan), &options)?;
    let mut lowered = Lowered::new(&route, &options)?;
    encoding::finish(&input, &route, &mut lowered, &options)?;
    let of_encoding = lowered.encoded.take().map(|encoded| encoded.warnings).unwrap_or_default();
    lowered.warnings.extend(route.warnings.into_iter().chain(of_encoding));
    Ok((lowered, shards))
}

/// Cuts the model into runs of at most `most` bytes. A module stays in one, and so does the module around it if it
/// fits, since engines join such weights as they load them.
fn in_buckets(tensors: Vec<(String, Stored)>, most: u64) -> Vec<Vec<(String, Stored)>> {
    type Named = (String, Stored);
    let are_together = |depth: usize| {
        let module = move |name: &'_ str| name.rsplitn(depth + 1, '.').last().unwrap_or_default().to_owned();
        move |a: &Named, b: &Named| module(&a.0) == module(&b.0)
    };
    let size_of = |tensors: &[Named]| {
        let mut stager = Stager::for_planning();
        for (_, tensor) in tensors {
            stager.reserve(tensor);
            if tensor.is_computed() {
                stager.stage(tensor);
            }
        }
        stager.end
    };
    let (mut buckets, mut size) = (Vec::<Vec<Named>>::new(), 0);
    for outer in tensors.chunk_by(are_together(2)) {
        let runs = if size_of(outer) <= most { vec![outer] } else { outer.chunk_by(are_together(1)).collect() };
        for run in runs {
            let added = size_of(run);
            match buckets.last_mut().filter(|_| size + added <= most) {
                Some(last) => last.extend_from_slice(run),
                None => {
                    buckets.push(run.to_vec());
                    size = 0;
                }
            }
            size += added;
        }
    }
    buckets
}

/// Gives the operands of computed tensors places in a buffer, and rebuilds those tensors on them.
struct Stager {
    buffer: Region,
    end: u64,
    /// What has to be gathered, each with its offset.
    wanted: Vec<(u64, Stored)>,
    rebuilt: HashMap<*const Node, Arc<Node>>,
}

impl Stager {
    fn new(buffer: Region, start: u64) -> Self {
        Self { buffer, end: start, wanted: vec![], rebuilt: HashMap::new() }
    }

    fn for_planning() -> Self {
        // SAFETY: a region without bytes is valid anywhere.
        Self::new(unsafe { Region::new(0, 0, Device::Cpu) }, 0)
    }

    fn reserve(&mut self, tensor: &Stored) -> u64 {
        let offset = self.end;
        self.end = (offset + tensor.bytes()).next_multiple_of(ALIGNMENT);
        offset
    }

    fn stage(&mut self, tensor: &Stored) -> Stored {
        if !tensor.is_computed() {
            let (offset, shape) = (self.reserve(tensor), tensor.shape());
            self.wanted.push((offset, tensor.clone()));
            let first = offset / tensor.dtype.size();
            return Tensor::strided(Source::Memory(self.buffer), tensor.dtype, first, shape, &dense_strides(shape));
        }
        let pieces = tensor.view.pieces.iter().map(|piece| self.stage_piece(piece, tensor.dtype)).collect();
        tensor.with_view(View { shape: tensor.shape().to_vec(), pieces })
    }

    fn stage_piece(&mut self, piece: &Piece<Arc<Term<Source>>>, dtype: DType) -> Piece<Arc<Term<Source>>> {
        let mut staged = piece.clone();
        if let Source::Computed(node, result) = &piece.source.data {
            if !self.rebuilt.contains_key(&Arc::as_ptr(node)) {
                let rebuilt = node.with_operands(|operand| self.stage(operand));
                self.rebuilt.insert(Arc::as_ptr(node), rebuilt);
            }
            let data = Source::Computed(self.rebuilt[&Arc::as_ptr(node)].clone(), *result);
            staged.source = Arc::new(piece.source.on(data));
            return staged;
        }
        // A plain piece among computed ones is gathered by itself, with an axis for each of its loops.
        let (shape, strides): (Vec<u64>, Vec<u64>) = piece.loops.iter().map(|l| (l.extent, l.stride)).unzip();
        let alone = Tensor { dtype, view: View::strided(piece.source.clone(), piece.offset, &shape, &strides) };
        let dense = self.stage(&alone).view.pieces.swap_remove(0);
        staged.loops.iter_mut().zip(dense_strides(&shape)).for_each(|(l, stride)| l.stride = stride);
        Piece { source: dense.source, offset: dense.offset, ..staged }
    }
}

/// The blobs that stand for the processes' shards, by their addresses.
#[derive(Default)]
struct Shards(HashMap<usize, (Source, Replicas)>);

impl Shards {
    fn stand_in(&mut self, replicas: Replicas) -> Source {
        let source = Source::Stored(Arc::new(Elsewhere), 0);
        self.0.insert(source.identity().0, (source.clone(), replicas));
        source
    }

    fn origins_of(&self, tensor: &Stored) -> Tensor<Origin> {
        let view = tensor.view.clone().map_sources(|term| {
            Arc::new(term.on(match self.0.get(&term.data.identity().0) {
                Some((_, replicas)) => Origin::Held(replicas.clone()),
                None => Origin::Constant(term.data.clone()),
            }))
        });
        Tensor { dtype: tensor.dtype, view }
    }
}

struct Elsewhere;

impl Blob for Elsewhere {
    fn name(&self) -> &str {
        "another process's shard"
    }

    fn size(&self) -> u64 {
        u64::MAX
    }

    fn read_at(&self, _buffer: &mut [u8], _offset: u64) -> Result<()> {
        Err(err!(Usage, "this conversion looks at the weights before it is planned, so it cannot be done in buckets")
            .help("save the model, and convert that"))
    }

    fn is_remote(&self) -> bool {
        false
    }
}
