//! A CUDA graph: work that is recorded once, and then launched with one call on the same addresses.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Fault, shim};

/// Once a version's graphs have been freed for lack of memory, this many of its steps run uncaptured.
pub const STEPS_BEFORE_RECAPTURE: u32 = 1024;

static CAPTURING: Mutex<()> = Mutex::new(());

/// Runs `run` while no thread is capturing. Waiting for the whole GPU, or freeing the worker's pinned memory, would
/// spoil a capture.
pub fn between_captures<T>(run: impl FnOnce() -> T) -> T {
    let _turn = CAPTURING.lock();
    run()
}

/// Rounds up to the next of 1, 2, 3, 4, 6, 8, 12, 16 and so on, so that few graphs serve every size.
pub fn bucket_size(size: usize) -> usize {
    let power = size.next_power_of_two();
    if size <= power / 4 * 3 { power / 4 * 3 } else { power }
}

pub struct Graph {
    handle: *mut c_void,
    /// Where its temporaries are.
    pool: u64,
}

// SAFETY: the shim's graph belongs to no thread, and is replayed only through `&mut`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `work` queues for each index, and runs none of it. The graphs share their temporary memory,
    /// so `work` must copy whatever is to last into tensors that it did not make.
    pub fn capture<E: From<Fault>>(
        count: usize,
        mut work: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<Vec<Self>, E> {
        let _turn = CAPTURING.lock();
        // A capture can neither use the allocator's cache nor free it.
        shim::stepserve_gpu_empty_cache().check()?;
        let pool = new_pool();
        (0..count).map(|index| Self::record(pool, || work(index))).collect()
    }

    /// As `capture`, for one graph that shares its temporary memory with `other` and all that do so already.
    pub fn capture_beside(
        other: Option<&Self>,
        work: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<Self, Fault> {
        let _turn = CAPTURING.lock();
        shim::stepserve_gpu_empty_cache().check()?;
        Self::record(other.map_or_else(new_pool, |other| other.pool), work)
    }

    fn record<E: From<Fault>>(pool: u64, work: impl FnOnce() -> Result<(), E>) -> Result<Self, E> {
        let mut handle = ptr::null_mut();
        shim::stepserve_graph_begin(pool, &mut handle).check()?;
        let (graph, worked) = (Self { handle, pool }, work());
        // SAFETY: the handle is live. The stream can be used again only after this, even if the work failed.
        let ended = unsafe { shim::stepserve_graph_end(graph.handle) }.check();
        worked?;
        Ok(ended.map(|()| graph)?)
    }

    /// Queues the recorded work. The tensors that it was recorded on must still be there.
    pub fn replay(&mut self) -> Result<(), Fault> {
        // SAFETY: the handle is live.
        unsafe { shim::stepserve_graph_replay(self.handle) }.check()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle came from `stepserve_graph_begin`, and this is its last use.
        unsafe { shim::stepserve_graph_free(self.handle) };
    }
}

/// libtorch does not let a pool's number be used again once its graphs have gone.
fn new_pool() -> u64 {
    // Clear of the numbers that libtorch hands out, which begin at 1.
    static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
