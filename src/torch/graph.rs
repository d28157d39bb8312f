//! A CUDA graph: work that is recorded once, and then launched with one call on the same addresses.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Fault, shim};

static CAPTURING: Mutex<()> = Mutex::new(());

/// Runs `run` while no thread is capturing. Waiting for the whole GPU, or freeing the worker's pinned memory, would
/// spoil a capture.
pub fn between_captures<T>(run: impl FnOnce() -> T) -> T {
    let _turn = CAPTURING.lock();
    run()
}

pub struct Graph(*mut c_void);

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

    fn record<E: From<Fault>>(pool: u64, work: impl FnOnce() -> Result<(), E>) -> Result<Self, E> {
        let mut handle = ptr::null_mut();
        shim::stepserve_graph_begin(pool, &mut handle).check()?;
        let (graph, worked) = (Self(handle), work());
        // SAFETY: the handle is live. The stream can be used again only after this, even if the work failed.
        let ended = unsafe { shim::stepserve_graph_end(graph.0) }.check();
        worked?;
        Ok(ended.map(|()| graph)?)
    }

    /// Queues the recorded work. The tensors that it was recorded on must still be there.
    pub fn replay(&mut self) -> Result<(), Fault> {
        // SAFETY: the handle is live.
        unsafe { shim::stepserve_graph_replay(self.0) }.check()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle came from `stepserve_graph_begin`, and this is its last use.
        unsafe { shim::stepserve_graph_free(self.0) };
    }
}

/// libtorch does not let a pool's number be used again once its graphs have gone.
fn new_pool() -> u64 {
    // Clear of the numbers that libtorch hands out, which begin at 1.
    static NEXT: AtomicU64 = AtomicU64::new(1 << 32);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
