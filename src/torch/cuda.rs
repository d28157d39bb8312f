//! Finds a GPU through its driver, and only then loads libtorch's CUDA half.

use std::ffi::{CStr, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr;

use libloading::os::unix::Library;

use crate::sys;

/// The driver's numbers for the two halves of a compute capability.
const CAPABILITY_ATTRIBUTES: [c_int; 2] = [75, 76];

pub struct Properties {
    pub total_bytes: usize,
    /// What neither other processes nor our own context hold.
    pub free_bytes: usize,
    pub capability: (u8, u8),
}

/// A library whose functions return 0 or an error's number. It is never unloaded.
pub struct NvidiaLibrary {
    library: ManuallyDrop<Library>,
    /// What errors call it.
    pub label: &'static str,
}

impl NvidiaLibrary {
    pub fn open(file: &str, label: &'static str) -> Option<Self> {
        // SAFETY: NVIDIA's libraries have no initialiser with preconditions.
        unsafe { Library::new(file) }.ok().map(|library| Self { library: ManuallyDrop::new(library), label })
    }

    pub fn driver() -> Result<Self, &'static str> {
        Self::open("libcuda.so.1", "the NVIDIA driver")
            .ok_or("no NVIDIA driver is installed (libcuda.so.1 was not found)")
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Result<F, String> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.library.get::<F>(name) };
        found
            .map(|function| *function)
            .map_err(|_| format!("{} lacks {}", self.label, name.to_string_lossy()))
    }
}

/// Calls a function of an [`NvidiaLibrary`], with each argument given as `value => type`.
macro_rules! call {
    ($library:ident, $name:literal, $($argument:expr => $kind:ty),*) => {{
        // SAFETY: each use gives the function's documented signature.
        let function = unsafe { $library.function::<extern "C" fn($($kind),*) -> c_int>($name) };
        function.and_then(|function| match function($($argument),*) {
            0 => Ok(()),
            code => Err(format!("{} gave error {code} for {}", $library.label, $name.to_string_lossy())),
        })
    }};
}
pub(super) use call;

/// The error says why there is no such GPU.
pub fn properties(index: u8) -> Result<Properties, String> {
    let driver = NvidiaLibrary::driver()?;
    let (mut count, mut gpu, mut context) = (0, 0, ptr::null_mut());
    call!(driver, c"cuInit", 0 => u32)?;
    call!(driver, c"cuDeviceGetCount", &mut count => &mut c_int)?;
    if c_int::from(index) >= count {
        return Err(format!("this machine has {count} GPUs"));
    }
    call!(driver, c"cuDeviceGet", &mut gpu => &mut c_int, index.into() => c_int)?;
    let mut capability = [0; 2];
    for (half, attribute) in capability.iter_mut().zip(CAPABILITY_ATTRIBUTES) {
        call!(driver, c"cuDeviceGetAttribute", half => &mut c_int, attribute => c_int, gpu => c_int)?;
    }
    // libtorch will use this same context.
    call!(driver, c"cuDevicePrimaryCtxRetain", &mut context => &mut *mut c_void, gpu => c_int)?;
    call!(driver, c"cuCtxSetCurrent", context => *mut c_void)?;
    let (mut free_bytes, mut total_bytes) = (0, 0);
    call!(driver, c"cuMemGetInfo_v2", &mut free_bytes => &mut usize, &mut total_bytes => &mut usize)?;
    Ok(Properties { total_bytes, free_bytes, capability: (capability[0] as u8, capability[1] as u8) })
}

/// Must come before libtorch's first question about CUDA, whose answer it remembers.
pub fn load_libraries() -> Result<(), String> {
    // SAFETY: it is the companion of the libtorch_cpu.so that is already loaded.
    unsafe { sys::load_library(Path::new("libtorch_cuda.so")) }
        .map_err(|cause| format!("this PyTorch has no CUDA support ({cause})"))
}
