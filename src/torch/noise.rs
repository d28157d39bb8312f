//! Compiles noise.cu for the GPU, with the NVRTC that comes with PyTorch, and launches it.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use super::cuda::{NvidiaLibrary, call};
use super::{Device, Fault, Rows, between_captures, shim};
use crate::api::DType;

const BLOCK_THREADS: usize = 256;
const NAME: &CStr = c"noise";

type Handle = *mut c_void;

/// `cuLaunchKernel`: the function, the grid, the block, shared memory, the stream, the arguments and extras.
#[rustfmt::skip]
type Launch =
    unsafe extern "C" fn(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut Handle, *mut Handle) -> c_int;

pub struct NoiseKernel {
    device: Device,
    function: Handle,
    launch: Launch,
}

// SAFETY: a function belongs to its context, which every thread shares, and is never unloaded.
unsafe impl Send for NoiseKernel {}
// SAFETY: likewise.
unsafe impl Sync for NoiseKernel {}

impl NoiseKernel {
    /// The error says what is missing.
    pub fn compile(device: Device) -> Result<Self, String> {
        let binary = compile(device.capability().ok_or("the device is no GPU")?)?;
        let (driver, mut module, mut function) = (NvidiaLibrary::driver()?, ptr::null_mut(), ptr::null_mut());
        // The driver needs a current context, which libtorch's first call on a thread sets.
        device.synchronize().map_err(|fault| fault.to_string())?;
        // Loading code may wait for the whole GPU.
        between_captures(|| {
            call!(driver, c"cuModuleLoadData", &mut module => &mut Handle, binary.as_ptr() => *const u8)?;
            call!(driver, c"cuModuleGetFunction", &mut function => &mut Handle, module => Handle, NAME.as_ptr() => *const c_char)
        })?;
        // SAFETY: `Launch` is its documented signature.
        Ok(Self { device, function, launch: unsafe { driver.function(c"cuLaunchKernel") }? })
    }

    /// Queues a row of noise for each of `keys`. It is uniform if it has `uniform_bits`, and otherwise normal.
    pub fn fill(
        &self,
        keys: &Rows,
        dtype: DType,
        shape: &[usize],
        uniform_bits: Option<u32>,
    ) -> Result<Rows, Fault> {
        let key_tensor = keys.tensor();
        assert!(keys.dtype() == DType::I64 && keys.shape().is_empty() && key_tensor.is_contiguous());
        assert_eq!(key_tensor.device(), self.device.to_tch());
        let rows = keys.sibling(if dtype == DType::F64 { dtype } else { DType::F32 }, shape)?;
        let mut width = shape.iter().product::<usize>();
        let blocks_per_row = width.div_ceil(2 * BLOCK_THREADS).max(1);
        let blocks = c_int::try_from(blocks_per_row * keys.count())
            .map_err(|_| Fault::new("a batch of noise is too large for one kernel"))?;
        let (mut source, mut target) = (key_tensor.data_ptr(), rows.tensor().data_ptr());
        let mut numbers = [blocks_per_row as c_uint, uniform_bits.unwrap_or(0), (dtype == DType::F64).into()];
        let [blocks_per_row, bits, is_double] = numbers.each_mut().map(|number| ptr::from_mut(number).cast());
        let (source, target, width) =
            ((&raw mut source).cast(), (&raw mut target).cast(), (&raw mut width).cast());
        let mut arguments: [Handle; 6] = [source, target, width, blocks_per_row, bits, is_double];

        let mut stream = ptr::null_mut();
        shim::stepserve_gpu_stream(self.device.index(), &mut stream).check()?;
        let (blocks, threads, arguments) =
            (blocks as c_uint, BLOCK_THREADS as c_uint, arguments.as_mut_ptr());
        // SAFETY: the arguments are the kernel's, and it stays within the two tensors. libtorch gives their memory
        // only to work that is queued later on this stream.
        match unsafe {
            (self.launch)(self.function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, ptr::null_mut())
        } {
            0 => rows.derived(rows.tensor().shallow_clone(), dtype),
            code => Err(Fault::new(format!("the NVIDIA driver gave error {code} for the noise kernel"))),
        }
    }
}

/// Machine code, since the driver may be too old for this NVRTC's PTX.
fn compile((major, minor): (u8, u8)) -> Result<Vec<u8>, String> {
    // It links to the NVRTC of this PyTorch, whose own name changes with CUDA's release.
    let nvrtc = NvidiaLibrary::open("libcaffe2_nvrtc.so", "NVRTC").ok_or("this PyTorch has no NVRTC")?;
    let text = |text: &str| CString::new(text).expect("it holds no NUL");
    let (source, option) = (text(include_str!("noise.cu")), text(&format!("-arch=sm_{major}{minor}")));
    let (mut program, mut bytes) = (ptr::null_mut(), 0);
    call!(
        nvrtc, c"nvrtcCreateProgram", &mut program => &mut Handle, source.as_ptr() => *const c_char,
        NAME.as_ptr() => *const c_char, 0 => c_int, ptr::null_mut() => Handle, ptr::null_mut() => Handle
    )?;
    call!(nvrtc, c"nvrtcCompileProgram", program => Handle, 1 => c_int, &option.as_ptr() => &*const c_char)?;
    call!(nvrtc, c"nvrtcGetCUBINSize", program => Handle, &mut bytes => &mut usize)?;
    let mut binary = vec![0; bytes];
    call!(nvrtc, c"nvrtcGetCUBIN", program => Handle, binary.as_mut_ptr() => *mut u8)?;
    call!(nvrtc, c"nvrtcDestroyProgram", &mut program => &mut Handle)?;
    Ok(binary)
}
