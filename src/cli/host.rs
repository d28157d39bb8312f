//! Divides what this process may use among tensors, messages and connections.

use std::num::NonZeroUsize;

use crate::api::units::show_size;
use crate::memory::HostBudget;
use crate::sys::{self, Limits};
use crate::torch::Device;

const DEFAULT_CONNECTIONS: usize = 4096;
/// Open files that are kept back from `--max-connections`, for probes, metrics, models and recordings.
const OTHER_FILES: usize = 256;
/// Shared-memory regions. The least are taken from [`OTHER_FILES`].
const REGIONS: std::ops::RangeInclusive<usize> = 64..=1024;
/// What the first steps add to the process: libtorch's code as it is read in, and its threads.
const WARM_UP_BYTES: usize = 64 << 20;
/// Kept back for memory that no budget counts: stacks, HTTP/2's buffers, and the heap's own waste.
const MARGIN_BYTES: usize = 32 << 20;
/// The smallest host budget that holds one message of the default `--max-message`.
const ONE_MESSAGE_BYTES: usize = HostBudget::limit_for(257 << 20);

pub struct HostShares {
    pub cpus: usize,
    pub memory_bytes: usize,
    /// What the process takes before it holds any model or request.
    base_bytes: usize,
    open_files: usize,
}

impl HostShares {
    pub fn detect() -> Self {
        let Limits { cpus, memory_bytes, open_files } = Limits::detect();
        Self { cpus, memory_bytes, open_files, base_bytes: sys::resident_bytes() + WARM_UP_BYTES }
    }

    /// The default of `--memory`: 60% of the limit, or less where that would leave too little for messages.
    pub fn tensor_share(&self) -> usize {
        (self.memory_bytes / 100 * 60).min(self.usable_bytes() - self.least_host_budget())
    }

    /// Gives the host budget the memory that tensors and the base leave. The budget shrinks if the base grows.
    pub fn limit(&self, budget: &HostBudget, cpu: Option<Device>) {
        let tensor_bytes = cpu.map_or(0, |cpu| cpu.memory().limit_bytes);
        // The user may choose a `--memory` that leaves too little, and messages must still get through.
        let planned = self.usable_bytes().saturating_sub(tensor_bytes).max(self.least_host_budget());
        let (least, base_bytes) = (self.least_host_budget() / 4, self.base_bytes);
        budget.set_limit(move |held_bytes| {
            sys::trim_rust_heap();
            let reserved_bytes = cpu.map_or(0, |cpu| cpu.memory().reserved_bytes.min(tensor_bytes));
            let measured = sys::resident_bytes().saturating_sub(reserved_bytes + held_bytes);
            planned.saturating_sub(measured.saturating_sub(base_bytes)).max(least)
        });
        let (limit, base) = (show_size(self.memory_bytes), show_size(base_bytes));
        tracing::info!(limit, base, budget = show_size(budget.limit_bytes()), "host memory");
    }

    /// What tensors and the host budget share. It is at least a quarter of the limit, however large the base.
    fn usable_bytes(&self) -> usize {
        self.memory_bytes.saturating_sub(self.base_bytes + MARGIN_BYTES).max(self.memory_bytes / 4)
    }

    fn least_host_budget(&self) -> usize {
        ONE_MESSAGE_BYTES.min(self.usable_bytes() / 5 * 2)
    }

    /// The default of `--max-queue`.
    pub fn queue_share(&self) -> usize {
        self.memory_bytes / 100 * 15
    }

    /// How many shared-memory regions may be open beside so many connections.
    pub fn regions(&self, connections: usize) -> usize {
        self.open_files.saturating_sub(connections + OTHER_FILES).clamp(*REGIONS.start(), *REGIONS.end())
    }

    /// Checks `--max-connections`, or gives its default. If connections took every file, probes and loads would fail.
    pub fn connections(&self, wanted: Option<NonZeroUsize>) -> Result<usize, String> {
        let (files, half) = (self.open_files, self.open_files / 2);
        let most = files.saturating_sub(OTHER_FILES).max(half);
        match wanted.map_or(DEFAULT_CONNECTIONS.min(half), usize::from) {
            wanted if wanted > most => Err(format!(
                "--max-connections: a limit of {files} open files allows {most}, not {wanted}; raise `ulimit -n`"
            )),
            wanted => Ok(wanted),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: HostShares = HostShares { cpus: 1, memory_bytes: 0, base_bytes: 200 << 20, open_files: 1024 };

    #[test]
    fn connections_stay_under_the_soft_limit_on_open_files() {
        assert_eq!(HOST.connections(None), Ok(512));
        assert_eq!(HOST.connections(NonZeroUsize::new(768)), Ok(768));
        assert!(HOST.connections(NonZeroUsize::new(769)).unwrap_err().contains("ulimit"));
    }

    #[test]
    fn tensors_get_their_share_unless_the_largest_message_would_not_fit_beside_them() {
        let host = |mebibytes: usize| HostShares { memory_bytes: mebibytes << 20, ..HOST };
        assert_eq!(host(2000).tensor_share(), 1200 << 20);
        assert_eq!(host(1024).tensor_share(), (824 << 20) - MARGIN_BYTES - ONE_MESSAGE_BYTES);
        assert_eq!(host(200).tensor_share(), 30 << 20);
    }
}
