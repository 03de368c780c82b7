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

/// Equally long buffers in pinned host memory and on the device. It must be dropped within its context.
#[derive(Default)]
pub struct Mirror {
    host: usize,
    pub device: usize,
    size: usize,
}

impl Mirror {
    pub fn new(size: usize) -> Result<Self> {
        let (mut mirror, mut device, mut host) = (Self { host: 0, device: 0, size }, 0, null_mut());
        // SAFETY: both calls only write the pointers given. Without flags, pinned memory is cached and quick to read.
        unsafe {
            allocate("allocate a buffer on the GPU", || driver!(cuMemAlloc_v2(&mut device, size)))?;
            mirror.device = device as usize;
            allocate("pin host memory", || driver!(cuMemHostAlloc(&mut host, size, 0)))?;
            mirror.host = host as usize;
        }
        Ok(mirror)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// No transfer of it may be under way.
    pub fn host(&mut self) -> &mut [u8] {
        if self.size == 0 {
            return &mut [];
        }
        // SAFETY: the driver allocated and mapped `size` bytes, which only this value hands out.
        unsafe { std::slice::from_raw_parts_mut(self.host as *mut u8, self.size) }
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: `new` allocated whichever is not null, and the owner's stream has been waited for.
        unsafe {
            if self.device != 0 {
                driver!(cuMemFree_v2(self.device as sys::CUdeviceptr));
            }
            if self.host != 0 {
                driver!(cuMemFreeHost(self.host as *mut c_void));
            }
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

    pub fn upload(&self, mirror: &mut Mirror, length: usize) -> Result<()> {
        let (device, host) = (mirror.device as sys::CUdeviceptr, &mirror.host()[..length]);
        if length == 0 {
            return Ok(());
        }
        // SAFETY: both halves have `length` bytes, and outlive the stream's work.
        let status = unsafe { driver!(cuMemcpyHtoDAsync_v2(device, host.as_ptr().cast(), length, self.handle())) };
        check("copy to the GPU", status)
    }

    pub fn download(&self, mirror: &mut Mirror, start: usize, length: usize) -> Result<()> {
        let (device, host) = ((mirror.device + start) as sys::CUdeviceptr, &mut mirror.host()[start..][..length]);
        // SAFETY: both halves have the range, and outlive the stream's work.
        check("copy from the GPU", unsafe {
            driver!(cuMemcpyDtoHAsync_v2(host.as_mut_ptr().cast(), device, length, self.handle()))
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
