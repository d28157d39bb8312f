//! The device that runs the steps: choosing it, setting libtorch up for it, and reading its memory.

use std::ffi::CString;
use std::str::FromStr;
use std::{env, fmt};

use super::allocator::{self, MemoryStats, POOL};
use super::{Fault, cuda, graph, shim};
use crate::memory::{Ledger, Purpose};
use crate::sys;

/// The share of a GPU's free memory that tensors get. The rest is for kernels' code and for libraries, which the
/// allocator does not see.
const DEFAULT_GPU_SHARE: f64 = 0.9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(u8),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let index = text.strip_prefix("cuda:").and_then(|index| index.parse().ok());
                index.map(Self::Cuda).ok_or("expected auto, cpu, cuda or cuda:N")
            }
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Device {
    gpu: Option<u8>,
    capability: Option<(u8, u8)>,
    threads: usize,
    ledger: &'static Ledger,
}

pub struct Devices {
    pub cpu: Device,
    gpu: Option<Device>,
    choice: DeviceChoice,
}

impl Devices {
    /// The devices that models may be placed on, the preferred one first.
    pub fn usable(self) -> Vec<Device> {
        match self.gpu {
            Some(gpu) if self.choice == DeviceChoice::Auto => vec![gpu, self.cpu],
            gpu => vec![gpu.unwrap_or(self.cpu)],
        }
    }
}

/// Sets libtorch up, once. `memory_bytes` is the GPU's budget if one is used, and otherwise the CPU's, whose
/// default is `host_share_bytes`.
///
/// It replaces libtorch's allocator, so it must come before any other use of libtorch.
pub fn prepare(
    choice: DeviceChoice,
    threads: usize,
    memory_bytes: Option<usize>,
    host_share_bytes: usize,
) -> Result<Devices, String> {
    // SAFETY: `release` accepts exactly what `acquire` returns, and both may be called from any thread. No
    // thread has used libtorch yet, so none is reading the allocator that this replaces.
    unsafe { shim::stepserve_configure(allocator::acquire, allocator::release) };

    let gpu = match choice {
        DeviceChoice::Cpu => None,
        DeviceChoice::Cuda(index) => Some(prepare_gpu(index, threads, memory_bytes).map_err(|cause| {
            format!("cannot use cuda:{index}: {cause}; choose another device, such as --device cpu")
        })?),
        DeviceChoice::Auto => prepare_gpu(0, threads, memory_bytes)
            .inspect_err(|cause| tracing::info!(cause, "using the CPU, since no GPU can be used"))
            .ok(),
    };
    let ledger = open_ledger(memory_bytes.filter(|_| gpu.is_none()), host_share_bytes);
    POOL.lock().memory.limit_bytes = ledger.limit_bytes();
    Ok(Devices { cpu: Device { gpu: None, capability: None, threads, ledger }, gpu, choice })
}

fn open_ledger(given_bytes: Option<usize>, default_bytes: usize) -> &'static Ledger {
    Box::leak(Box::new(Ledger::new(given_bytes.unwrap_or(default_bytes), given_bytes.is_none())))
}

fn prepare_gpu(index: u8, threads: usize, memory_bytes: Option<usize>) -> Result<Device, String> {
    let cuda::Properties { total_bytes, free_bytes, capability } = cuda::properties(index)?;
    let default_bytes = (free_bytes as f64 * DEFAULT_GPU_SHARE) as usize;
    let ledger = open_ledger(memory_bytes.map(|bytes| bytes.min(total_bytes)), default_bytes);
    cuda::load_libraries()?;
    cap_gpu_allocator(ledger.limit_bytes() as f64 / total_bytes as f64).map_err(|fault| fault.to_string())?;

    let device = Device { gpu: Some(index), capability: Some(capability), threads, ledger };
    // A first tensor starts the allocator, and shows that this PyTorch has kernels for this GPU.
    _ = tch::Tensor::f_ones([1], (tch::Kind::Float, device.to_tch()))
        .map_err(|error| Fault::from(error).to_string())?;
    Ok(device)
}

/// Must come after the CUDA libraries are loaded, and before the first tensor. The user's other settings stay.
fn cap_gpu_allocator(share: f64) -> Result<(), Fault> {
    let names = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"];
    let given = names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    let settings = CString::new(allocator_settings(given, share)).expect("no variable holds a NUL");
    // SAFETY: `settings` is a C string that outlives the call.
    unsafe { shim::stepserve_gpu_configure_allocator(settings.as_ptr()) }.check()
}

fn allocator_settings(given: Option<String>, share: f64) -> String {
    let mut settings = given.map_or_else(String::new, |given| given + ",");
    if !settings.contains("expandable_segments") {
        // With fixed segments, rows of many sizes leave gaps that use up the cap.
        settings += "expandable_segments:True,";
    }
    format!("{settings}per_process_memory_fraction:{share:.9}")
}

impl Device {
    /// A CPU with libtorch as it comes, for tests that need no accounting.
    #[cfg(any(test, fuzzing))]
    pub const PLAIN_CPU: Self = {
        static LEDGER: Ledger = Ledger::new(usize::MAX, false);
        Self { gpu: None, capability: None, threads: 1, ledger: &LEDGER }
    };

    pub fn is_cpu(self) -> bool {
        self.gpu.is_none()
    }

    /// `cpu` or `cuda`, as manifests and packages spell it.
    pub fn kind(self) -> &'static str {
        if self.is_cpu() { "cpu" } else { "cuda" }
    }

    pub fn threads(self) -> usize {
        self.threads
    }

    /// A GPU's compute capability, such as (9, 0).
    pub fn capability(self) -> Option<(u8, u8)> {
        self.capability
    }

    pub fn ledger(self) -> &'static Ledger {
        self.ledger
    }

    /// Readies the calling thread to load and run programs. libtorch keeps these settings for each thread.
    pub fn attach(self) -> Result<(), Fault> {
        self.attach_as(false)
    }

    /// As `attach`, for the one thread that serves. On a GPU it gets a stream that no load uses.
    pub fn attach_worker(self) -> Result<(), Fault> {
        self.attach_as(true)
    }

    fn attach_as(self, is_worker: bool) -> Result<(), Fault> {
        tch::set_num_threads(self.threads as i32);
        // libtorch applies its count on a thread's first use, which must not undo a later `use_threads`.
        _ = tch::get_num_threads();
        self.select()?;
        self.gpu.map_or(Ok(()), |gpu| shim::stepserve_gpu_use_stream(gpu.into(), is_worker).check())
    }

    /// Without this, the calling thread's first CUDA call would take memory for a context on GPU 0.
    pub(super) fn select(self) -> Result<(), Fault> {
        self.gpu.map_or(Ok(()), |gpu| shim::stepserve_gpu_select(gpu.into()).check())
    }

    /// Changes how many threads the calling thread's programs use. It is cheap enough to do between steps.
    pub fn use_threads(self, threads: usize) {
        shim::stepserve_use_threads(threads as i32);
    }

    /// On some GPUs libtorch prefers cuDNN's fused attention, which builds and keeps a plan for every new shape. From
    /// now on, the whole process uses libtorch's own kernels.
    pub fn avoid_cudnn_attention(self) {
        shim::stepserve_gpu_avoid_cudnn_attention();
    }

    pub fn memory(self) -> MemoryStats {
        let (memory, package_bytes) =
            (self.allocator_memory(), self.ledger.total_bytes(Purpose::PackageWeights));
        // When packages count against the CPU's limit, they hold a `HostCharge`, so the allocator has counted them.
        let unseen_bytes = if self.is_cpu() && self.ledger.limits_packages() { 0 } else { package_bytes };
        MemoryStats {
            active_bytes: memory.active_bytes + unseen_bytes,
            peak_bytes: self.ledger.note_peak(memory.peak_bytes + unseen_bytes),
            reserved_bytes: memory.reserved_bytes + unseen_bytes,
            exempt_bytes: if self.ledger.limits_packages() { 0 } else { package_bytes },
            ..memory
        }
    }

    pub(super) fn allocator_memory(self) -> MemoryStats {
        let Some(gpu) = self.gpu else { return POOL.lock().memory };
        let mut figures = [0; 4];
        if let Err(fault) = shim::stepserve_gpu_memory(gpu.into(), &mut figures).check() {
            tracing::warn!(%fault, "cannot read the GPU's memory");
        }
        let [active_bytes, peak_bytes, reserved_bytes, refusals] = figures.map(|figure| figure as usize);
        let (limit_bytes, refusals) = (self.ledger.limit_bytes(), refusals as u64);
        MemoryStats {
            active_bytes,
            peak_bytes,
            reserved_bytes,
            limit_bytes,
            refusals,
            ..MemoryStats::default()
        }
    }

    /// The budget that is left for state and steps. It includes what graphs hold, since they can be freed.
    /// It is accurate only between steps.
    pub fn capacity_bytes(self) -> usize {
        let memory = self.memory();
        let freeable_bytes =
            self.ledger.total_bytes(Purpose::State) + self.ledger.total_bytes(Purpose::Graphs);
        memory
            .limit_bytes
            .saturating_sub((memory.active_bytes - memory.exempt_bytes).saturating_sub(freeable_bytes))
    }

    /// What one version's graphs may hold.
    pub fn graph_budget_bytes(self) -> usize {
        self.ledger.limit_bytes() / 8
    }

    /// Lets the peak begin again from what is active now.
    pub fn reset_peak(self) -> Result<(), Fault> {
        self.ledger.reset_peak();
        let memory = &mut POOL.lock().memory;
        memory.peak_bytes = memory.active_bytes;
        self.gpu.map_or(Ok(()), |gpu| shim::stepserve_gpu_reset_peak(gpu.into()).check())
    }

    /// Waits for the work that this thread has queued. After an error here a GPU is poisoned: nothing on it
    /// will work again.
    pub fn synchronize(self) -> Result<(), Fault> {
        self.gpu.map_or(Ok(()), |gpu| shim::stepserve_gpu_synchronize(gpu.into()).check())
    }

    /// Returns cached blocks to the system. On a GPU this is a barrier, so it is not for the hot path.
    pub fn trim(self) {
        POOL.lock().shrink_to(0);
        sys::trim_heaps();
        if self.gpu.is_some()
            && let Err(fault) = graph::between_captures(|| shim::stepserve_gpu_empty_cache().check())
        {
            tracing::warn!(%fault, "cannot empty the GPU's cache");
        }
    }

    pub fn to_tch(self) -> tch::Device {
        self.gpu.map_or(tch::Device::Cpu, |gpu| tch::Device::Cuda(gpu.into()))
    }

    /// The shim's name for a device: the GPU's index, or -1.
    pub(super) fn index(self) -> i32 {
        self.gpu.map_or(-1, i32::from)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gpu {
            None => f.write_str("cpu"),
            Some(index) => write!(f, "cuda:{index}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_allocator_settings_stay_and_the_cap_has_the_last_word() {
        let settings = |given: Option<&str>| allocator_settings(given.map(String::from), 0.25);
        let cap = "per_process_memory_fraction:0.250000000";
        assert_eq!(settings(None), format!("expandable_segments:True,{cap}"));
        assert_eq!(settings(Some("expandable_segments:False")), format!("expandable_segments:False,{cap}"));
    }
}
