//! A tensor in the caller's memory.

use std::marker::PhantomData;

use ndarray::{ArrayView, ArrayViewMut, Dimension};
use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::error::Result;
use crate::format::Stored;
use crate::limits;
use crate::mesh::{Rank, Slot};
use crate::runtime::{Device, Region, Source, Target};
use crate::store::save::Extent;
use crate::tensor::{Data, Tensor};

/// A Rust type for the elements of a dtype.
pub trait Element: bytemuck::Pod {
    /// Which dtype.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident),*) => { $(impl Element for $type { const DTYPE: DType = DType::$dtype; })* };
}

elements!(f64: F64, f32: F32, half::f16: F16, half::bf16: BF16, i64: I64, i32: I32, i16: I16, i8: I8, u64: U64, u32: U32, u16: U16, u8: U8);

/// All that another process needs to know of a live tensor.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub slot: Slot,
    pub dtype: DType,
    /// Of what is held, with strides in elements.
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
    /// Which part that is of the rank's tensor, and the shape of that tensor.
    pub extent: Extent,
    pub whole_shape: Vec<u64>,
    pub is_optional: bool,
    /// The same for the several names of a tied tensor.
    pub identity: u64,
}

impl Description {
    /// The bytes from its first element to the end of its last.
    pub fn span(&self) -> Result<u64> {
        let (held, whole) = (limits::elements(&self.shape)?, limits::elements(&self.whole_shape)?);
        let is_inside = match &self.extent {
            Extent::Whole => self.shape == self.whole_shape,
            Extent::Flat(start) => self.shape.len() == 1 && (held == 0 || start.saturating_add(held) <= whole),
            Extent::Box(start) => {
                let mut axes = start.iter().zip(&self.shape).zip(&self.whole_shape);
                start.len() == self.shape.len()
                    && start.len() == self.whole_shape.len()
                    && (held == 0 || axes.all(|((at, size), whole)| at.saturating_add(*size) <= *whole))
            }
        };
        let last = self
            .shape
            .iter()
            .zip(&self.strides)
            .try_fold(0u64, |last, (size, stride)| last.checked_add(size.saturating_sub(1).checked_mul(*stride)?));
        let span = last.filter(|last| *last < limits::ELEMENTS && self.strides.len() == self.shape.len() && is_inside);
        let span = span.ok_or_else(|| {
            err!(
                Usage,
                "{} {:?} has impossible strides, or lies outside {:?}",
                self.slot.name,
                self.shape,
                self.whole_shape
            )
        })?;
        Ok(if held == 0 { 0 } else { (span + 1) * self.dtype.size() })
    }

    /// Whether the two differ at most in where their memory is.
    pub fn is_laid_out_like(&self, other: &Self) -> bool {
        (&self.slot, self.dtype, &self.shape, &self.strides, &self.extent, &self.whole_shape)
            == (&other.slot, other.dtype, &other.shape, &other.strides, &other.extent, &other.whole_shape)
    }

    pub fn tensor<D: Data>(&self, data: D) -> Tensor<D> {
        Tensor::strided(data, self.dtype, 0, &self.shape, &self.strides)
    }

    /// What it holds of the rank's tensor `whole`, in its own dtype.
    pub fn share_of<D: Data>(&self, whole: &Tensor<D>) -> Result<Tensor<D>> {
        if whole.dtype != self.dtype && !(whole.dtype.is_castable() && self.dtype.is_castable()) {
            bail!(Map, "{} is {}, and cannot take {} values", self.slot.name, self.dtype, whole.dtype);
        }
        let view = match &self.extent {
            _ if self.shape.contains(&0) => return Ok(Tensor::zeros(self.dtype, &self.shape)),
            Extent::Whole => whole.view.clone(),
            Extent::Box(start) => whole.view.window(start, &self.shape),
            Extent::Flat(start) => {
                whole.view.clone().reshape(&[whole.view.elements()])?.slice(0, *start..start + self.shape[0])
            }
        };
        Ok(whole.with_view(view).cast(self.dtype))
    }
}

/// A named tensor in the caller's memory, on the CPU or a GPU. mapc uses it in place, and never frees it.
#[derive(Debug)]
pub struct Live<'a> {
    pub(crate) description: Description,
    pub(crate) region: Region,
    is_writable: bool,
    borrowed: PhantomData<&'a mut [u8]>,
}

impl<'a> Live<'a> {
    /// A tensor to read.
    pub fn new<T: Element, D: Dimension>(name: &str, array: ArrayView<'a, T, D>) -> Result<Self> {
        // SAFETY: the view is borrowed for `'a`, and is only read.
        let live = unsafe { Self::of_array(name, array.as_ptr(), array.shape(), array.strides())? };
        Ok(Self { is_writable: false, ..live })
    }

    /// A tensor to fill, or to read.
    pub fn new_mut<T: Element, D: Dimension>(name: &str, mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        // SAFETY: the view is borrowed exclusively for `'a`, and any bytes are a valid `T`.
        unsafe { Self::of_array(name, array.as_mut_ptr().cast_const(), array.shape(), array.strides()) }
    }

    unsafe fn of_array<T: Element>(name: &str, first: *const T, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let strides = strides
            .iter()
            .zip(shape)
            .map(|(&stride, &size)| if size > 1 { u64::try_from(stride).ok() } else { Some(0) })
            .collect::<Option<Vec<_>>>();
        let strides = strides
            .ok_or_else(|| err!(Usage, "{name} has a negative stride").help("pass a copy in standard layout"))?;
        let shape: Vec<u64> = shape.iter().map(|&size| size as u64).collect();
        // SAFETY: passed on from the caller.
        unsafe { Self::from_raw(name, first as usize, T::DTYPE, &shape, &strides, Device::Cpu) }
    }

    /// A tensor at a host or device address, with `strides` in elements.
    ///
    /// # Safety
    /// For `'a`, all memory from its first element to its last must be valid on `device`. Nothing else may
    /// write it while mapc reads it, or use it while mapc fills it.
    pub unsafe fn from_raw(
        name: &str,
        address: usize,
        dtype: DType,
        shape: &[u64],
        strides: &[u64],
        device: Device,
    ) -> Result<Self> {
        let (slot, shape, strides) = (name.into(), shape.to_vec(), strides.to_vec());
        let description = Description {
            slot,
            dtype,
            whole_shape: shape.clone(),
            shape,
            strides,
            extent: Extent::Whole,
            is_optional: false,
            identity: address as u64,
        };
        // SAFETY: passed on from the caller.
        unsafe { Self::described(description, address, device, true) }
    }

    /// # Safety
    /// As for [`Self::from_raw`].
    pub(crate) unsafe fn described(
        description: Description,
        address: usize,
        device: Device,
        is_writable: bool,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the span.
        let region = unsafe { Region::new(address, description.span()?, device) };
        Ok(Self { description, region, is_writable, borrowed: PhantomData })
    }

    /// Says which rank's it is. Loading and saving look only at the virtual stage.
    pub fn on(mut self, rank: Rank) -> Self {
        self.description.slot.rank = rank;
        self
    }

    /// Says that it is only a data-parallel shard of its rank's tensor, which has `shape`.
    pub fn part_of(mut self, shape: &[u64], extent: Extent) -> Result<Self> {
        (self.description.whole_shape, self.description.extent) = (shape.to_vec(), extent);
        self.description.span().map(|_| self)
    }

    /// Refuses unless it can stand for so many bytes in a row.
    pub(crate) fn check_buffer(&self, needed: u64) -> Result<()> {
        let bytes = self.source().bytes();
        if bytes < needed || self.description.span()? != bytes {
            bail!(Usage, "{needed} bytes need a contiguous buffer of that size");
        }
        Ok(())
    }

    pub(crate) fn source(&self) -> Stored {
        self.description.tensor(Source::Memory(self.region))
    }

    /// Room for `tensor`, at an offset and with strides in elements.
    pub(crate) fn target_at(&self, offset: u64, strides: &[u64], tensor: &Stored) -> Result<Target<'_>> {
        let name = &self.description.slot.name;
        if !self.is_writable {
            bail!(Usage, "{name} is read-only, and cannot be filled");
        }
        Target::memory(self.region, offset, strides, tensor).map_err(|error| error.context(name))
    }

    pub(crate) fn target(&self, tensor: &Stored) -> Result<Target<'_>> {
        self.target_at(0, &self.description.strides, tensor)
    }
}
