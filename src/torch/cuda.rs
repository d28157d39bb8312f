//! Finds a GPU through its driver, and only then loads libtorch's CUDA half.

use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// The GPU's memory in bytes, or why there is no such GPU.
pub fn total_bytes(index: u8) -> Result<usize, String> {
    let missing = |_| "no NVIDIA driver is installed (libcuda.so.1 was not found)".to_owned();
    let succeeded = |call: &str, code: c_int| match code {
        0 => Ok(()),
        _ => Err(format!("the NVIDIA driver answered {call} with error {code}")),
    };
    let (mut count, mut handle, mut bytes) = (0, 0, 0);
    // SAFETY: these are the driver API's documented signatures, and the library is never unloaded.
    unsafe {
        let driver = std::mem::ManuallyDrop::new(Library::new("libcuda.so.1").map_err(missing)?);
        let init = driver.get::<extern "C" fn(u32) -> c_int>(c"cuInit").map_err(missing)?;
        let count_gpus =
            driver.get::<extern "C" fn(&mut c_int) -> c_int>(c"cuDeviceGetCount").map_err(missing)?;
        let gpu = driver.get::<extern "C" fn(&mut c_int, c_int) -> c_int>(c"cuDeviceGet").map_err(missing)?;
        let memory = driver
            .get::<extern "C" fn(&mut usize, c_int) -> c_int>(c"cuDeviceTotalMem_v2")
            .map_err(missing)?;
        succeeded("cuInit", init(0))?;
        succeeded("cuDeviceGetCount", count_gpus(&mut count))?;
        if c_int::from(index) >= count {
            return Err(format!("this machine has {count} GPUs"));
        }
        succeeded("cuDeviceGet", gpu(&mut handle, index.into()))?;
        succeeded("cuDeviceTotalMem", memory(&mut bytes, handle))?;
    }
    Ok(bytes)
}

/// Must come before libtorch's first question about CUDA, whose answer it remembers.
pub fn load_libraries() -> Result<(), String> {
    // SAFETY: it is the companion of the libtorch_cpu.so that is already loaded, and is never unloaded.
    let library = unsafe { Library::open(Some("libtorch_cuda.so"), RTLD_NOW | RTLD_GLOBAL) };
    library
        .map(std::mem::forget)
        .map_err(|error| format!("this PyTorch has no CUDA support ({})", describe(&error)))
}

/// libloading keeps the dynamic linker's own words in the error's source.
pub fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
