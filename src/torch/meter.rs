//! Measures the tensor memory that a piece of work takes.
//!
//! On a CPU it counts the calling thread's own tensors. A GPU's allocator counts only for the whole device, so
//! there a load and a step that overlap are measured together.

use super::allocator::THREAD_BYTES;
use super::{Device, Fault, FaultReason, shim};

pub struct MemoryMeter {
    device: Device,
    start_bytes: isize,
    refusals: u64,
}

impl MemoryMeter {
    /// Only the thread's newest meter has a true peak.
    pub fn start(device: Device) -> Self {
        let memory = device.allocator_memory();
        let start_bytes = if device.is_cpu() {
            let (live, _) = THREAD_BYTES.get();
            THREAD_BYTES.set((live, live));
            live
        } else {
            // The ledger keeps the peak that is about to be forgotten.
            _ = device.memory();
            _ = shim::stepserve_gpu_reset_peak(device.index()).check();
            memory.active_bytes as isize
        };
        Self { device, start_bytes, refusals: memory.refusals }
    }

    /// How many more bytes are in use than at the start.
    pub fn growth_bytes(&self) -> isize {
        self.read().0 - self.start_bytes
    }

    /// The most that `growth_bytes` has been.
    pub fn peak_bytes(&self) -> usize {
        (self.read().1 - self.start_bytes).max(0) as usize
    }

    /// If an allocation has been refused since the start, by how many bytes it missed the limit. `fault` is what
    /// the work raised. It cannot show a refusal by itself, since programs wrap exceptions.
    pub fn shortfall_bytes(&self, fault: Option<&Fault>) -> Option<usize> {
        let memory = self.device.allocator_memory();
        if memory.refusals == self.refusals || self.device.is_cpu() {
            return (memory.refusals > self.refusals).then_some(memory.shortfall_bytes);
        }
        // A GPU's allocator gives the size only in its exception.
        let wanted_bytes = match fault.map(Fault::reason) {
            Some(FaultReason::GpuOutOfMemory { wanted_bytes }) => wanted_bytes,
            _ => 0,
        };
        Some((memory.peak_bytes + wanted_bytes).saturating_sub(memory.limit_bytes))
    }

    fn read(&self) -> (isize, isize) {
        if self.device.is_cpu() {
            return THREAD_BYTES.get();
        }
        let memory = self.device.allocator_memory();
        (memory.active_bytes as isize, memory.peak_bytes as isize)
    }
}
