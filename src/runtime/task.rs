//! What a runtime is asked to do, and the places that bytes come from and go to.

use std::marker::PhantomData;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Device;
use super::node::Node;
use crate::error::Result;
use crate::io::Blob;
use crate::tensor::{Data, Tensor};
use crate::view::dense_strides;

/// Memory that mapc uses but does not own.
#[derive(Debug, Clone, Copy)]
pub struct Region {
    address: usize,
    size: u64,
    pub device: Device,
}

impl Region {
    /// # Safety
    /// The bytes must stay valid on `device` while any task has them: unchanged if they are a source, and
    /// otherwise unused if they are a target.
    pub unsafe fn new(address: usize, size: u64, device: Device) -> Self {
        Self { address, size, device }
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

#[derive(Clone)]
pub enum Source {
    /// The bytes of a blob from an offset on.
    Stored(Arc<dyn Blob>, u64),
    Memory(Region),
    /// A result of a node, in row-major order.
    Computed(Arc<Node>, usize),
}

impl Data for Source {
    fn constant(bytes: Vec<u8>) -> Self {
        Self::Stored(Arc::new(bytes), 0)
    }
}

impl Source {
    /// Equal for sources that share their bytes, with where this one starts in them.
    pub fn identity(&self) -> (usize, u64) {
        match self {
            Self::Stored(blob, start) => (Arc::as_ptr(blob).addr(), *start),
            Self::Memory(region) => (region.address, 0),
            Self::Computed(node, result) => (Arc::as_ptr(node).addr() + result, 0),
        }
    }

    pub fn is_remote(&self) -> bool {
        self.origins().iter().any(|origin| matches!(origin, Self::Stored(blob, _) if blob.is_remote()))
    }

    /// Nothing, unless it is memory of that device.
    pub(super) fn address_on(&self, device: Device) -> Option<usize> {
        match self {
            Self::Memory(region) if region.device == device => Some(region.address),
            _ => None,
        }
    }

    /// The files and the memory that its bytes are in, or are computed from.
    fn origins(&self) -> SmallVec<[&Self; 1]> {
        let Self::Computed(node, _) = self else { return [self].into() };
        let pieces = node.operands.iter().flat_map(|operand| &operand.tensor.view.pieces);
        pieces.flat_map(|piece| piece.source.data.origins()).collect()
    }

    /// `offset` counts from the start of the shared bytes.
    pub(super) fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        match self {
            Self::Stored(blob, _) => blob.read_at(buffer, offset),
            Self::Memory(region) if region.device == Device::Cpu && offset + buffer.len() as u64 <= region.size => {
                // SAFETY: the range was just checked, and `Region::new` promises that it is valid.
                buffer.copy_from_slice(unsafe {
                    std::slice::from_raw_parts((region.address + offset as usize) as *const u8, buffer.len())
                });
                Ok(())
            }
            _ => Err(err!(Usage, "a tensor reaches outside its memory")),
        }
    }
}

impl Tensor<Source> {
    /// Whether any part of it is a node's result.
    pub fn is_computed(&self) -> bool {
        self.view.pieces.iter().any(|piece| matches!(piece.source.data, Source::Computed(..)))
    }

    /// The [identity](Source::identity) of its largest piece's source, and the bytes that the piece reaches there.
    pub fn main_span(&self) -> Option<(usize, std::ops::Range<u64>)> {
        let piece = self.view.pieces.iter().rev().max_by_key(|piece| piece.elements())?;
        let ((source, base), size) = (piece.source.data.identity(), piece.source.dtype.size());
        Some((source, base + piece.offset * size..base + piece.source_end() * size))
    }

    /// Whether both are the very same stored elements, as tied weights often are.
    pub fn is_alias_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.view.pieces, &other.view.pieces);
        (self.shape(), ours.len()) == (other.shape(), theirs.len())
            && ours.iter().zip(theirs).all(|(a, b)| {
                (&a.start, a.offset, &a.loops, a.source.data.identity(), a.source.dtype, &a.source.steps)
                    == (&b.start, b.offset, &b.loops, b.source.data.identity(), b.source.dtype, &b.source.steps)
            })
    }
}

/// Takes a tensor's row-major bytes, in runs, in any order, from any thread.
pub trait Sink: Send + Sync {
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()>;
}

impl<F: Fn(&[u8], u64) -> Result<()> + Send + Sync> Sink for F {
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self(bytes, offset)
    }
}

pub enum Target<'a> {
    Sink(Box<dyn Sink + 'a>),
    /// The tensor is only looked at for overflow.
    Nowhere,
    /// The address of the first element, and strides in bytes.
    Memory {
        address: usize,
        strides: Vec<usize>,
        device: Device,
        borrowed: PhantomData<&'a mut [u8]>,
    },
}

impl<'a> Target<'a> {
    /// Room for `tensor` in `region`, with `offset` and `strides` in elements.
    pub fn memory<D: Data>(region: Region, offset: u64, strides: &[u64], tensor: &Tensor<D>) -> Result<Self> {
        let mut axes: Vec<_> = strides.iter().zip(tensor.shape()).filter(|(_, size)| **size > 1).collect();
        axes.sort_unstable();
        let span = axes.into_iter().try_fold(1u64, |span, (&stride, &size)| {
            stride.checked_mul(size - 1)?.checked_add(span).filter(|_| stride >= span)
        });
        let end = span.and_then(|span| span.checked_add(offset)?.checked_mul(tensor.dtype.size()));
        if tensor.bytes() > 0 && (strides.len() != tensor.shape().len() || end.is_none_or(|end| end > region.size)) {
            return Err(err!(Usage, "cannot write into a tensor whose elements overlap, or lie outside its memory")
                .help("make it contiguous"));
        }
        let bytes = |elements: u64| elements.saturating_mul(tensor.dtype.size()) as usize;
        let strides = strides
            .iter()
            .zip(tensor.shape())
            .map(|(&stride, &size)| if size > 1 { bytes(stride) } else { 0 })
            .collect();
        Ok(Self::Memory {
            address: region.address + bytes(offset),
            strides,
            device: region.device,
            borrowed: PhantomData,
        })
    }

    pub fn slice(bytes: &'a mut [u8], tensor: &Tensor<Source>) -> Result<Self> {
        // SAFETY: the target borrows `bytes` exclusively for as long as it exists.
        let region = unsafe { Region::new(bytes.as_mut_ptr() as usize, bytes.len() as u64, Device::Cpu) };
        Self::memory(region, 0, &dense_strides(tensor.shape()), tensor)
    }
}

/// Is shown the same tile of two tensors, if they differ in it.
pub type Differs<'a> = dyn Fn(&[u8], &[u8]) -> Result<()> + Send + Sync + 'a;

pub enum Task<'a> {
    Write {
        tensor: Tensor<Source>,
        target: Target<'a>,
    },
    /// The tensors have one shape and dtype.
    Compare {
        tensors: [Tensor<Source>; 2],
        differs: Box<Differs<'a>>,
    },
}

impl Task<'_> {
    pub(super) fn tensors(&self) -> &[Tensor<Source>] {
        match self {
            Self::Write { tensor, .. } => std::slice::from_ref(tensor),
            Self::Compare { tensors, .. } => tensors,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.tensors()[0].bytes()
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.tensors().iter().flat_map(|tensor| &tensor.view.pieces).map(|piece| &piece.source.data)
    }

    pub(super) fn is_remote(&self) -> bool {
        self.sources().any(Source::is_remote)
    }

    /// Where its memory is.
    pub(super) fn devices(&self) -> impl Iterator<Item = Device> {
        let target =
            if let Self::Write { target: Target::Memory { device, .. }, .. } = self { Some(*device) } else { None };
        self.sources()
            .flat_map(Source::origins)
            .filter_map(|source| if let Source::Memory(region) = source { Some(region.device) } else { None })
            .chain(target)
    }
}
