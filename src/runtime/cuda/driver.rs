//! The few driver calls that mapc makes, as owned resources. The driver is loaded on first use.
//!
//! cudarc's own wrappers take ownership of contexts and pointers, which here belong to the caller.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, OnceLock};

use cudarc::driver::sys;
use libloading::Library;

use super::entry::{Kernel, THREADS};
use crate::error::Result;

/// The first driver that understands the committed PTX.
const OLDEST_DRIVER: i32 = 11080;
const PTX: &str = concat!(include_str!("kernel.ptx"), "\0");

/// Every driver installs this name, and torch opens it too. cudarc would try `libcuda.so` first, which is often the
/// toolkit's stub.
// SAFETY: the driver's initialisers ask nothing of the process.
static DRIVER: LazyLock<Result<Library, libloading::Error>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });

/// A call as cudarc declares it, and as it is made here. Drivers return statuses that cudarc's enum lacks.
trait Declared {
    type Raw: Copy;
}

macro_rules! declared {
    ($(($($argument:ident)*))*) => {
        $(impl<$($argument),*> Declared for unsafe fn($($argument),*) -> sys::CUresult {
            type Raw = unsafe extern "C" fn($($argument),*) -> u32;
        })*
    };
}

declared!((A) (A B) (A B C) (A B C D) (A B C D E F G H I J K));

/// # Safety
/// `name` must be the symbol that `F` declares.
unsafe fn symbol<F: Declared>(_: F, name: &str) -> Option<F::Raw> {
    // SAFETY: the types differ only in the status, which C returns as an int.
    unsafe { DRIVER.as_ref().ok()?.get::<F::Raw>(name).ok().map(|symbol| *symbol) }
}

/// `driver!(cuInit(0))` gives that call's status.
macro_rules! driver {
    (@inferred $argument:expr) => { _ };
    ($name:ident($($argument:expr),* $(,)?)) => {{
        let declared: unsafe fn($(driver!(@inferred $argument)),*) -> sys::CUresult = sys::$name;
        match symbol(declared, stringify!($name)) {
            Some(function) => function($($argument),*),
            None => sys::CUresult::CUDA_ERROR_NOT_FOUND as u32,
        }
    }};
}

fn check(action: &str, status: u32) -> Result<()> {
    use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_STUB_LIBRARY};
    let (cause, help) = match status {
        0 => return Ok(()),
        _ if status == CUDA_ERROR_OUT_OF_MEMORY as u32 => {
            ("out of memory".into(), "free some of the GPU's memory, lower mapc's memory limit")
        }
        _ if status == CUDA_ERROR_NO_DEVICE as u32 => ("it finds no device".into(), "check CUDA_VISIBLE_DEVICES"),
        _ if status == CUDA_ERROR_STUB_LIBRARY as u32 => {
            ("libcuda.so.1 is the toolkit's stub".into(), "take its `stubs` folder out of LD_LIBRARY_PATH")
        }
        _ => (format!("{} ({status})", name_of(status)), "check the GPU with nvidia-smi"),
    };
    Err(err!(Device, "cannot {action}: {cause}").help(format!("{help}, or work on the CPU")))
}

static RECLAIM: OnceLock<fn()> = OnceLock::new();

/// Names a function that hands cached memory back to the driver. It is called with the GPU's context current.
#[cfg(feature = "python")]
pub fn when_out_of_memory(reclaim: fn()) {
    RECLAIM.get_or_init(|| reclaim);
}

/// Makes a call that takes memory. A framework's cache may hold all that there is, and yield it only when asked.
fn allocate(action: &str, mut call: impl FnMut() -> u32) -> Result<()> {
    let mut status = call();
    if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32
        && let Some(reclaim) = RECLAIM.get()
    {
        reclaim();
        status = call();
    }
    check(action, status)
}

fn name_of(status: u32) -> String {
    let mut name = std::ptr::null();
    // SAFETY: a status comes from a loaded driver, whose call takes any int and gives a static C string or null.
    unsafe {
        if let Ok(driver) = &*DRIVER
            && let Ok(ask) = driver.get::<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>("cuGetErrorName")
        {
            ask(status, &mut name);
        }
        if name.is_null() { "an unknown error".into() } else { CStr::from_ptr(name).to_string_lossy().into() }
    }
}

/// A device's primary context, which PyTorch uses too, with the kernels loaded. It lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Context {
    context: usize,
    kernels: [usize; Kernel::NAMES.len()],
}

impl Context {
    pub fn open(ordinal: u32) -> Result<Self> {
        if DRIVER.is_err() {
            return Err(err!(Device, "cannot use cuda:{ordinal}: no NVIDIA driver (libcuda.so.1) can be loaded")
                .help("install one, or work on the CPU"));
        }
        // SAFETY: each pointer is to a local or a C string.
        unsafe {
            let (mut version, mut count, mut device, mut context) = (0, 0, 0, null_mut());
            check("ask the driver its version", driver!(cuDriverGetVersion(&mut version)))?;
            if version < OLDEST_DRIVER {
                return Err(err!(
                    Device,
                    "the NVIDIA driver is too old: it has CUDA {}.{}, and mapc needs 11.8",
                    version / 1000,
                    version % 1000 / 10
                )
                .help("install driver 520 or later, or work on the CPU"));
            }
            check("start the CUDA driver", driver!(cuInit(0)))?;
            check("count the GPUs", driver!(cuDeviceGetCount(&mut count)))?;
            if i64::from(ordinal) >= i64::from(count) {
                return Err(err!(Device, "there is no device cuda:{ordinal}: the driver finds {count}")
                    .help("devices count from 0; check CUDA_VISIBLE_DEVICES"));
            }
            check("find the GPU", driver!(cuDeviceGet(&mut device, ordinal as i32)))?;
            check("open the GPU", driver!(cuDevicePrimaryCtxRetain(&mut context, device)))?;
            let mut opened = Self { context: context as usize, kernels: Default::default() };
            let _current = opened.enter()?;
            let (mut module, mut function) = (null_mut(), null_mut());
            allocate("load the kernels, which need a V100 or later", || {
                driver!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))
            })?;
            for (kernel, name) in opened.kernels.iter_mut().zip(Kernel::NAMES) {
                allocate("find a kernel", || driver!(cuModuleGetFunction(&mut function, module, name.as_ptr())))?;
                *kernel = function as usize;
            }
            Ok(opened)
        }
    }

    pub fn enter(self) -> Result<Current> {
        // SAFETY: the context was retained, and is never released.
        check("select the GPU", unsafe { driver!(cuCtxPushCurrent_v2(self.context as sys::CUcontext)) })?;
        Ok(Current(std::marker::PhantomData))
    }
}

/// While it lives, the context is this thread's. Afterwards the caller's own is again.
pub struct Current(std::marker::PhantomData<*mut ()>);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context when it made this value.
        unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}

/// Memory that the driver hands out. It must be dropped within its context, and while no stream uses it.
pub trait Buffer: Default {
    fn new(size: usize) -> Result<Self>;
    fn size(&self) -> usize;
}

#[derive(Default)]
pub struct OnDevice {
    pub address: usize,
    size: usize,
}

impl Buffer for OnDevice {
    fn new(size: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it only writes `address`.
        allocate("allocate a buffer on the GPU", || unsafe { driver!(cuMemAlloc_v2(&mut address, size)) })?;
        Ok(Self { address: address as usize, size })
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for OnDevice {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: `new` allocated it, and the owner's stream has been waited for.
            unsafe { driver!(cuMemFree_v2(self.address as sys::CUdeviceptr)) };
        }
    }
}

/// Host memory that a transfer can use while the host goes on.
#[derive(Default)]
pub struct Pinned {
    address: usize,
    size: usize,
}

impl Buffer for Pinned {
    fn new(size: usize) -> Result<Self> {
        let mut address = null_mut();
        // SAFETY: it only writes `address`. Without flags, pinned memory is cached and quick to read.
        allocate("pin host memory", || unsafe { driver!(cuMemHostAlloc(&mut address, size, 0)) })?;
        Ok(Self { address: address as usize, size })
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Pinned {
    /// No transfer may be writing it. While one reads it, it must not be changed.
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.size == 0 {
            return &mut [];
        }
        // SAFETY: the driver allocated and mapped `size` bytes, which only this value hands out.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.size > 0 {
            // SAFETY: `new` allocated it, and the owner's stream has been waited for.
            unsafe { driver!(cuMemFreeHost(self.address as *mut c_void)) };
        }
    }
}

/// The caller's stream, or one that lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Stream(usize);

impl Stream {
    pub fn new() -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it only writes `handle`.
        allocate("create a stream", || unsafe {
            driver!(cuStreamCreate(&mut handle, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        })?;
        Ok(Self(handle as usize))
    }

    pub fn borrowed(handle: usize) -> Self {
        Self(handle)
    }

    fn handle(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }

    /// # Safety
    /// The device must have as many bytes at `to`. Both must be left alone until the stream has been waited for.
    pub unsafe fn upload(&self, from: &[u8], to: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        check("copy to the GPU", unsafe {
            driver!(cuMemcpyHtoDAsync_v2(to as sys::CUdeviceptr, from.as_ptr().cast(), from.len(), self.handle()))
        })
    }

    /// # Safety
    /// As for [`Self::upload`].
    pub unsafe fn download(&self, from: usize, to: &mut [u8]) -> Result<()> {
        // SAFETY: passed on from the caller.
        check("copy from the GPU", unsafe {
            driver!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from as sys::CUdeviceptr, to.len(), self.handle()))
        })
    }

    /// # Safety
    /// The kernel's `entries` must be at `address` on the device, and all that they address must be valid.
    pub unsafe fn launch(
        &self,
        context: Context,
        kernel: Kernel,
        blocks: u32,
        mut entries: u32,
        mut address: usize,
        mut flags: usize,
    ) -> Result<()> {
        let mut parameters: [*mut c_void; 3] =
            [(&raw mut address).cast(), (&raw mut entries).cast(), (&raw mut flags).cast()];
        let (kernel, parameters) = (context.kernels[kernel as usize] as sys::CUfunction, parameters.as_mut_ptr());
        // SAFETY: the parameters are those of every kernel, and the caller vouches for the table.
        allocate("launch a kernel", || unsafe {
            driver!(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, self.handle(), parameters, null_mut()))
        })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours, or the caller's and in use by it.
        check("finish the work on the GPU", unsafe { driver!(cuStreamSynchronize(self.handle())) })
    }
}
