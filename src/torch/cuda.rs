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

/// The error says why there is no such GPU.
pub fn properties(index: u8) -> Result<Properties, String> {
    // SAFETY: the driver has no initialiser with preconditions, and it is never unloaded.
    let driver = unsafe { Library::new("libcuda.so.1") }
        .map(ManuallyDrop::new)
        .map_err(|_| "no NVIDIA driver is installed (libcuda.so.1 was not found)")?;
    let explain =
        |name: &CStr, problem: String| format!("the NVIDIA driver {problem} {}", name.to_string_lossy());
    macro_rules! call {
        ($name:literal, $($argument:expr => $kind:ty),*) => {
            // SAFETY: each use gives the driver API's documented signature.
            let function = unsafe { driver.get::<extern "C" fn($($kind),*) -> c_int>($name) };
            match function.map_err(|_| explain($name, "lacks".into()))?($($argument),*) {
                0 => {}
                code => return Err(explain($name, format!("gave error {code} for"))),
            }
        };
    }
    let (mut count, mut gpu, mut context) = (0, 0, ptr::null_mut());
    call!(c"cuInit", 0 => u32);
    call!(c"cuDeviceGetCount", &mut count => &mut c_int);
    if c_int::from(index) >= count {
        return Err(format!("this machine has {count} GPUs"));
    }
    call!(c"cuDeviceGet", &mut gpu => &mut c_int, index.into() => c_int);
    let mut capability = [0; 2];
    for (half, attribute) in capability.iter_mut().zip(CAPABILITY_ATTRIBUTES) {
        call!(c"cuDeviceGetAttribute", half => &mut c_int, attribute => c_int, gpu => c_int);
    }
    // libtorch will use this same context.
    call!(c"cuDevicePrimaryCtxRetain", &mut context => &mut *mut c_void, gpu => c_int);
    call!(c"cuCtxSetCurrent", context => *mut c_void);
    let (mut free_bytes, mut total_bytes) = (0, 0);
    call!(c"cuMemGetInfo_v2", &mut free_bytes => &mut usize, &mut total_bytes => &mut usize);
    Ok(Properties { total_bytes, free_bytes, capability: (capability[0] as u8, capability[1] as u8) })
}

/// Must come before libtorch's first question about CUDA, whose answer it remembers.
pub fn load_libraries() -> Result<(), String> {
    // SAFETY: it is the companion of the libtorch_cpu.so that is already loaded.
    unsafe { sys::load_library(Path::new("libtorch_cuda.so")) }
        .map_err(|cause| format!("this PyTorch has no CUDA support ({cause})"))
}
