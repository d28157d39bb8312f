//! A compiled function from tensors to tensors.

use std::ffi::{CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tch::Tensor;
use torch_sys::C_tensor;

use super::unpack::{UnpackedPackage, unpack};
use super::{Device, Effects, Fault, Format, Mode, shim};

/// One result of a program: contiguous, and with no graph.
pub struct Output {
    pub tensor: Tensor,
    /// It fills its memory, which the program has let go of. Other outputs may be views of it.
    pub exclusive: bool,
}

struct ProgramHandle(*mut c_void);

// SAFETY: the shim's program belongs to no thread, and `Program`'s lock admits one caller at a time.
unsafe impl Send for ProgramHandle {}

pub struct Program {
    handle: Mutex<ProgramHandle>,
    format: Format,
    device: Device,
    pub fingerprint: String,
    /// Removed once the program is unloaded.
    _files: Option<UnpackedPackage>,
}

impl Program {
    /// The error is a phrase about the file, with the fix.
    pub fn load(path: &Path, device: Device) -> Result<Self, String> {
        let (format, mut archive) = super::format::identify(path, device)?;
        let files = match format {
            Format::AotInductor => unpack(&mut archive)?,
            Format::TorchScript => archive.verify().map(|()| None)?,
        };
        let name = |path: &Path| CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string());
        let (gpu, mut handle) = (device.index(), ptr::null_mut());
        if let Some(UnpackedPackage { folder, library, weights }) = &files {
            let (folder, library) = (name(folder.path())?, name(library)?);
            let weights = weights.as_deref().map(name).transpose()?;
            let weights = weights.as_ref().map_or(ptr::null(), |weights| weights.as_ptr());
            // SAFETY: these are C strings that outlive the call, and `weights` may be null.
            unsafe {
                shim::stepserve_load_unpacked(folder.as_ptr(), library.as_ptr(), weights, gpu, &mut handle)
            }
        } else {
            let path = name(path)?;
            // SAFETY: `path` is a C string that outlives the call.
            unsafe { shim::stepserve_load(path.as_ptr(), format == Format::AotInductor, gpu, &mut handle) }
        }
        .check()
        .map_err(|fault| {
            tracing::debug!(text = fault.full_text(), "libtorch refused a program");
            format!(
                "does not load: {fault}; if it was made with another PyTorch, export it again with \
                 PyTorch {}, and if it calls custom operators, list their library in `ops`",
                shim::torch_version()
            )
        })?;
        Ok(Self {
            handle: Mutex::new(ProgramHandle(handle)),
            format,
            device,
            fingerprint: archive.fingerprint(),
            _files: files,
        })
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// `None` for a package, which cannot be analysed.
    pub fn effects(&self) -> Option<Effects> {
        let mut effects = Effects { writes_inputs: true, changes_attributes: true };
        // SAFETY: the handle is live and locked. If the analysis fails, the worst stays assumed.
        _ = unsafe { shim::stepserve_effects(self.handle.lock().0, &mut effects) }.check();
        (self.format == Format::TorchScript).then_some(effects)
    }

    /// The weights that a package has allocated for itself, where the allocator does not see them.
    pub fn package_weight_bytes(&self) -> Result<usize, Fault> {
        let mut bytes = 0;
        // SAFETY: the handle is live and locked.
        unsafe { shim::stepserve_package_weights(self.handle.lock().0, &mut bytes) }.check().map(|()| bytes)
    }

    /// Takes the inputs, since a program may write into them.
    pub fn run(&self, mode: Mode, inputs: Vec<Tensor>) -> Result<Vec<Output>, Fault> {
        self.call(mode, false, inputs)
    }

    /// What serving never does: autograd is on, and the outputs keep their graph.
    pub fn run_undetached(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>, Fault> {
        Ok(self.call(Mode::Grad, true, inputs)?.into_iter().map(|output| output.tensor).collect())
    }

    fn call(&self, mode: Mode, keeps_graph: bool, mut inputs: Vec<Tensor>) -> Result<Vec<Output>, Fault> {
        unsafe extern "C" fn collect(outputs: *mut c_void, tensor: *mut C_tensor, exclusive: bool) {
            // SAFETY: `outputs` is the vector below, and the shim gives up its new handle.
            unsafe {
                (*outputs.cast::<Vec<Output>>()).push(Output { tensor: Tensor::from_ptr(tensor), exclusive })
            };
        }
        let pointers: SmallVec<[_; 8]> = inputs.iter_mut().map(Tensor::as_mut_ptr).collect();
        let mut outputs: Vec<Output> = Vec::new();
        let handle = self.handle.lock();
        // SAFETY: the handle is live and locked, and `inputs` and `outputs` outlive the call.
        unsafe {
            shim::stepserve_run(
                handle.0,
                mode,
                keeps_graph,
                pointers.as_ptr(),
                pointers.len(),
                collect,
                (&raw mut outputs).cast(),
            )
        }
        .check()?;
        Ok(outputs)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // Any thread may be the last to hold a program. It is freed even if the GPU has failed.
        _ = self.device.select();
        // SAFETY: the handle came from `stepserve_load`, and this is its last use.
        unsafe { shim::stepserve_unload(self.handle.get_mut().0) };
        // No step will ask for blocks the size of these weights again.
        self.device.trim();
    }
}
