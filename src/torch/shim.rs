//! The declarations of shim.cpp and gpu.cpp, with the types that cross them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;

use torch_sys::C_tensor;

use super::Fault;

/// The autograd mode of a call. It lasts for that call alone, so it cannot leak or change threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[repr(C)]
pub enum Mode {
    Inference,
    NoGrad,
    Grad,
}

impl Mode {
    /// Fastest first.
    pub const ALL: [Self; 3] = [Self::Inference, Self::NoGrad, Self::Grad];

    pub fn name(self) -> &'static str {
        match self {
            Self::Inference => "inference",
            Self::NoGrad => "no_grad",
            Self::Grad => "grad",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a TorchScript program may do beside returning its outputs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Effects {
    pub writes_inputs: bool,
    pub changes_attributes: bool,
}

/// The kinds of layer that were seen to train.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TrainingLayers {
    pub dropout: bool,
    pub batch_norm: bool,
}

/// Null, or a message from `malloc`.
#[must_use]
#[repr(transparent)]
pub struct ShimResult(*mut c_char);

impl ShimResult {
    pub fn check(self) -> Result<(), Fault> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only the shim makes a `ShimResult`, from `strdup`, and taking `self` frees it once.
        let message = unsafe {
            let message = CStr::from_ptr(self.0).to_string_lossy().into_owned();
            libc::free(self.0.cast());
            message
        };
        // SAFETY: it is a C string that stays as it is until this thread next runs or loads a program.
        let printed = unsafe { CStr::from_ptr(stepserve_printed()) }.to_string_lossy();
        Err(Fault::with_printed(&message, &printed))
    }
}

unsafe extern "C" {
    safe fn stepserve_torch_version() -> *const c_char;
    safe fn stepserve_printed() -> *const c_char;
    pub fn stepserve_configure(
        acquire: extern "C" fn(usize) -> *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    );
    pub fn stepserve_load(
        path: *const c_char,
        is_package: bool,
        gpu: c_int,
        loaded: &mut *mut c_void,
    ) -> ShimResult;
    pub fn stepserve_load_unpacked(
        folder: *const c_char,
        library: *const c_char,
        weights: *const c_char,
        gpu: c_int,
        loaded: &mut *mut c_void,
    ) -> ShimResult;
    pub fn stepserve_unload(program: *mut c_void);
    pub fn stepserve_effects(program: *mut c_void, effects: &mut Effects) -> ShimResult;
    pub fn stepserve_package_weights(program: *mut c_void, bytes: &mut usize) -> ShimResult;
    pub fn stepserve_run(
        program: *mut c_void,
        mode: Mode,
        keeps_graph: bool,
        inputs: *const *mut C_tensor,
        count: usize,
        collect: unsafe extern "C" fn(*mut c_void, *mut C_tensor, bool),
        collector: *mut c_void,
    ) -> ShimResult;
    pub safe fn stepserve_observe_training() -> u64;
    pub safe fn stepserve_stop_observing(observer: u64) -> TrainingLayers;
    pub fn stepserve_borrow(
        start: *const u8,
        bytes: usize,
        owner: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        tensor: &mut *mut C_tensor,
    ) -> ShimResult;
    pub fn stepserve_copy_each(
        targets: *const *const C_tensor,
        sources: *const *const C_tensor,
        count: usize,
    ) -> ShimResult;
    pub safe fn stepserve_use_threads(threads: c_int);
    pub fn stepserve_gpu_configure_allocator(settings: *const c_char) -> ShimResult;
    pub safe fn stepserve_gpu_select(gpu: c_int) -> ShimResult;
    pub safe fn stepserve_gpu_use_stream(gpu: c_int, is_worker: bool) -> ShimResult;
    pub safe fn stepserve_gpu_stream(gpu: c_int, stream: &mut *mut c_void) -> ShimResult;
    pub safe fn stepserve_gpu_pinned(bytes: usize, tensor: &mut *mut C_tensor) -> ShimResult;
    pub fn stepserve_queue_copy(target: *const C_tensor, source: *const C_tensor) -> ShimResult;
    pub safe fn stepserve_graph_begin(pool: u64, graph: &mut *mut c_void) -> ShimResult;
    pub fn stepserve_graph_end(graph: *mut c_void) -> ShimResult;
    pub fn stepserve_graph_replay(graph: *mut c_void) -> ShimResult;
    pub fn stepserve_graph_free(graph: *mut c_void);
    pub safe fn stepserve_gpu_synchronize(gpu: c_int) -> ShimResult;
    pub safe fn stepserve_gpu_avoid_cudnn_attention();
    pub safe fn stepserve_gpu_empty_cache() -> ShimResult;
    pub safe fn stepserve_gpu_reset_peak(gpu: c_int) -> ShimResult;
    pub safe fn stepserve_gpu_memory(gpu: c_int, figures: &mut [i64; 4]) -> ShimResult;
}

/// The PyTorch release that this binary was built for.
pub fn torch_version() -> &'static str {
    // SAFETY: the shim returns a string literal.
    unsafe { CStr::from_ptr(stepserve_torch_version()) }.to_str().unwrap_or_default()
}
