//! A tensor's chunks, read as one run of bytes. Each is a `torch.save` of its own, and is opened only when it is read.

use std::sync::{Arc, OnceLock};

use super::metadata::{Described, Metadata, Range};
use crate::dtype::DType;
use crate::error::Result;
use crate::format::torch::TorchFile;
use crate::format::{Shard, Stored, safetensors};
use crate::io::{Blob, Inputs, Slice, check_range};
use crate::runtime::{self, Source};
use crate::tensor::Tensor;
use crate::threads;

/// A chunk's archive has about 1.5 KB besides its values. One with much more is not fetched whole.
const MOST_FRAMING: u64 = 16 << 10;

struct Chunk {
    range: Range,
    /// Where its values end, among those of all.
    end: u64,
    /// Its values as a vector, if it has been read in parts.
    opened: OnceLock<Box<Result<Stored>>>,
}

struct Chunks {
    key: String,
    dtype: DType,
    chunks: Vec<Chunk>,
    files: Arc<[Arc<dyn Blob>]>,
    inputs: crate::io::Registry,
}

/// Workers that each read a part of a chunk find each other's checksums under this name.
fn archive_name(file: &dyn Blob, key: &str, range: Range) -> String {
    format!("{} at {} ({key})", file.name(), range.offset)
}

/// The archive in `range`. With `in_memory`, it is fetched in one read.
pub fn open_range<'i>(
    file: &Arc<dyn Blob>,
    key: &str,
    range: Range,
    in_memory: bool,
    inputs: &'i Inputs,
) -> Result<TorchFile<'i>> {
    let name = archive_name(&**file, key, range);
    let archive = if in_memory {
        let mut bytes = vec![0; range.length as usize];
        file.read_at(&mut bytes, range.offset)?;
        Slice::new(name, Arc::new(bytes), 0, range.length)
    } else {
        Slice::new(name, file.clone(), range.offset, range.length)
    };
    TorchFile::open(Arc::new(archive?), inputs).map_err(|error| {
        if !file.read_range(0, 16).is_ok_and(|start| safetensors::has_magic(&start)) {
            return error;
        }
        err!(Checkpoint, "{} has its chunks in safetensors", file.name())
            .help("save with the default serialization_format")
    })
}

/// The files from which to read all chunks of `keys`. Over the network, small neighbours then share a request.
pub fn files_for<'k>(
    metadata: &Metadata,
    keys: impl ExactSizeIterator<Item = &'k str>,
    inputs: &Inputs,
) -> Arc<[Arc<dyn Blob>]> {
    // One tensor's chunks are in different files.
    if keys.len() < 2 || inputs.is_partial() || !metadata.files.iter().any(|file| file.is_remote()) {
        return metadata.files.clone();
    }
    let mut wanted = vec![Vec::new(); metadata.files.len()];
    for (_, range) in keys.flat_map(|key| &metadata.tensors[key].ranges) {
        wanted[range.file as usize].push(range.offset..range.offset + range.length);
    }
    crate::io::bundled(&metadata.files, wanted).into()
}

/// The boxes of the tensor under `key`. A chunk that is listed but not stored shows as a gap.
pub fn shard(metadata: &Metadata, key: &str, files: Arc<[Arc<dyn Blob>]>, inputs: &Inputs) -> Shard {
    let described @ Described { dtype, shape, .. } = &metadata.tensors[key];
    let mut stored = Vec::with_capacity(described.chunks.len());
    for &(start, size) in &described.chunks {
        let [at, size] = [start, size].map(|point| &metadata.points[point as usize][..]);
        stored.extend(described.range_at(start).filter(|_| !size.contains(&0)).map(|range| (at, size, range)));
    }
    stored.sort_by_key(|(start, ..)| (start.get(1..), start.first()));
    stored.dedup_by_key(|(start, size, _)| (*start, *size));

    // Chunks that continue each other down the first axis, as FSDP's thousand do, are one box.
    let mut boxes: Vec<(Vec<u64>, Vec<u64>, u64)> = Vec::new();
    let (mut chunks, mut elements) = (Vec::with_capacity(stored.len()), 0u64);
    for (start, size, range) in stored {
        match boxes.last_mut() {
            Some((above, length, _)) if continues(above, length, start, size) => length[0] += size[0],
            _ => boxes.push((start.to_vec(), size.to_vec(), elements)),
        }
        elements = elements.saturating_add(size.iter().product());
        chunks.push(Chunk { range, end: elements.saturating_mul(dtype.size()), opened: OnceLock::new() });
    }
    let blob = Arc::new(Chunks { key: key.into(), dtype: *dtype, chunks, files, inputs: inputs.registry() });
    inputs.open_on_demand(Arc::downgrade(&blob) as _);
    let all = Tensor::dense(Source::Stored(blob, 0), *dtype, &[]);
    let boxes = boxes.into_iter().map(|(start, size, offset)| (start, all.dense_at(offset, &size)));
    Shard { dtype: *dtype, shape: shape.clone(), boxes: boxes.collect(), position: None }
}

fn continues(above: &[u64], length: &[u64], start: &[u64], size: &[u64]) -> bool {
    let ([top, beside @ ..], [height, widths @ ..]) = (above, length) else { return false };
    let joined = [&[height.saturating_add(size.first().copied().unwrap_or(0))], widths].concat();
    start.first().copied() == top.checked_add(*height)
        && (start.get(1..), size.get(1..)) == (Some(beside), Some(widths))
        && crate::limits::elements(&joined).is_ok()
}

impl Chunks {
    fn start_of(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |before| self.chunks[before].end)
    }

    /// A chunk's values, as a vector.
    fn open(&self, index: usize, in_memory: bool, inputs: &Inputs) -> Result<Stored> {
        let Chunk { range, end, .. } = self.chunks[index];
        let file = open_range(&self.files[range.file as usize], &self.key, range, in_memory, inputs)?;
        let (values, elements) =
            (file.tensor(file.root(), "the chunk")?, (end - self.start_of(index)) / self.dtype.size());
        if (values.dtype, values.view.elements()) != (self.dtype, elements) {
            let (dtype, shape) = (values.dtype, values.shape());
            let cause =
                format!("it holds {dtype} {shape:?}, where the metadata has {elements} elements of {}", self.dtype);
            return Err(file.damaged(cause));
        }
        values.reshape(&[elements])
    }

    fn opened(&self, index: usize) -> Result<&Stored> {
        let open = || Box::new(self.open(index, false, &self.inputs.inputs()));
        (**self.chunks[index].opened.get_or_init(open)).as_ref().map_err(Clone::clone)
    }

    /// `offset` counts from the start of the chunk's values.
    fn read_chunk(&self, index: usize, buffer: &mut [u8], offset: u64) -> Result<()> {
        let (chunk, length) = (&self.chunks[index], buffer.len() as u64);
        let is_whole = length == chunk.end - self.start_of(index);
        // Read whole, it is verified at once, and nothing of it need be kept.
        if is_whole && chunk.range.length <= length + MOST_FRAMING && chunk.opened.get().is_none() {
            let inputs = Inputs::default();
            read_values(&self.open(index, true, &inputs)?, buffer, 0)?;
            return inputs.verify_checksums();
        }
        read_values(self.opened(index)?, buffer, offset)
    }
}

/// Some bytes of a vector.
fn read_values(values: &Stored, buffer: &mut [u8], offset: u64) -> Result<()> {
    let size = values.dtype.size();
    if let Some((term, first, strides)) = values.view.as_strided()
        && let Source::Stored(blob, start) = &term.data
        && term.steps.is_empty()
        && (strides == [1] || values.shape() == [1])
    {
        return blob.read_at(buffer, start + first * size + offset);
    }
    // It was saved as a view, such as a transposed one.
    let elements = offset / size..(offset + buffer.len() as u64).div_ceil(size);
    runtime::read(&values.with_view(values.view.slice(0, elements)))?.read_at(buffer, offset % size)
}

impl Blob for Chunks {
    fn name(&self) -> &str {
        &self.key
    }

    fn size(&self) -> u64 {
        self.start_of(self.chunks.len())
    }

    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        let (mut index, mut reads) = (self.chunks.partition_point(|chunk| chunk.end <= offset), Vec::new());
        while !buffer.is_empty() {
            let (here, rest) = buffer.split_at_mut(buffer.len().min((self.chunks[index].end - offset) as usize));
            let within = offset - self.start_of(index);
            (offset, buffer) = (offset + here.len() as u64, rest);
            reads.push((index, here, within));
            index += 1;
        }
        threads::call_each(reads, self.is_remote(), |(index, buffer, within)| self.read_chunk(index, buffer, within))
    }

    fn is_remote(&self) -> bool {
        self.chunks.first().is_some_and(|chunk| self.files[chunk.range.file as usize].is_remote())
    }
}

impl crate::io::Unopened for Chunks {
    fn open_those(&self, is_wanted: &dyn Fn(&str) -> bool) -> Result<()> {
        for (index, Chunk { range, .. }) in self.chunks.iter().enumerate() {
            if is_wanted(&archive_name(&*self.files[range.file as usize], &self.key, *range)) {
                self.opened(index)?;
            }
        }
        Ok(())
    }
}
