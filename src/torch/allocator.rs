//! libtorch's CPU allocator, replaced by one that counts, keeps to a budget and reuses its blocks.
//!
//! It behaves like PyTorch's CUDA allocator, so that active and reserved bytes mean the same on both
//! devices and out-of-memory handling is the same code.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use parking_lot::Mutex;

use super::block::{ALIGNMENT, Block, FreePages, can_be_cut};
use super::memcheck;

/// Ever-changing shapes leave blocks of every size behind. Reserved bytes stay within this many times
/// the most that was ever in use, which is enough for a step to find all its blocks again.
const CACHE_FACTOR: usize = 4;

pub static POOL: Mutex<BlockPool> = Mutex::new(BlockPool::new());

/// The block that holds a tensor of `bytes`. There are eight sizes in each doubling, so at most an eighth is wasted.
pub fn block_bytes(bytes: usize) -> usize {
    let needed = bytes.saturating_add(ALIGNMENT);
    let grain = ((1 << needed.ilog2()) / 8).max(ALIGNMENT);
    needed.checked_next_multiple_of(grain).unwrap_or(usize::MAX)
}

thread_local! {
    /// Bytes allocated less bytes freed by this thread, and the most that this has been since a meter started.
    pub(super) static THREAD_BYTES: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

fn count_for_thread(change_bytes: isize) {
    let (live, peak) = THREAD_BYTES.get();
    THREAD_BYTES.set((live + change_bytes, peak.max(live + change_bytes)));
}

/// The allocator's figures, with the weights of packages added.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryStats {
    pub active_bytes: usize,
    pub peak_bytes: usize,
    pub reserved_bytes: usize,
    pub limit_bytes: usize,
    /// Allocations refused so far. Programs wrap exceptions, so this is how out-of-memory is told apart.
    pub refusals: u64,
    /// By how much the last refused allocation missed the limit. Zero where that is not known.
    pub shortfall_bytes: usize,
    /// The part of the active bytes that the limit does not apply to.
    pub exempt_bytes: usize,
}

impl MemoryStats {
    pub fn free_bytes(&self) -> usize {
        self.limit_bytes.saturating_sub(self.active_bytes - self.exempt_bytes)
    }
}

pub struct BlockPool {
    cached: BTreeMap<usize, Vec<Block>>,
    /// What is left of cached blocks that had to make way for other sizes. It counts as reserved.
    free_pages: FreePages,
    pub memory: MemoryStats,
    /// Active bytes, rounded up to their blocks, and the most that they have been.
    used_bytes: usize,
    most_used_bytes: usize,
    /// Held by [`HostCharge`]s. They count as active and reserved, but are no reason for a larger cache.
    charged_bytes: usize,
}

impl BlockPool {
    const fn new() -> Self {
        let memory = MemoryStats {
            active_bytes: 0,
            peak_bytes: 0,
            reserved_bytes: 0,
            limit_bytes: usize::MAX,
            refusals: 0,
            shortfall_bytes: 0,
            exempt_bytes: 0,
        };
        Self {
            cached: BTreeMap::new(),
            free_pages: FreePages::new(),
            memory,
            used_bytes: 0,
            most_used_bytes: 0,
            charged_bytes: 0,
        }
    }

    /// The budget, less what is charged.
    fn tensor_limit_bytes(&self) -> usize {
        self.memory.limit_bytes - self.charged_bytes
    }

    fn charge(&mut self, bytes: usize) -> Option<()> {
        self.used_bytes.checked_add(bytes).filter(|&used| used <= self.tensor_limit_bytes())?;
        self.shrink_to(self.memory.limit_bytes - bytes);
        self.charged_bytes += bytes;
        self.memory.reserved_bytes += bytes;
        self.memory.active_bytes += bytes;
        self.memory.peak_bytes = self.memory.peak_bytes.max(self.memory.active_bytes);
        Some(())
    }

    fn refund(&mut self, bytes: usize) {
        self.charged_bytes -= bytes;
        self.memory.reserved_bytes -= bytes;
        self.memory.active_bytes -= bytes;
    }

    fn take(&mut self, bytes: usize) -> Option<Block> {
        let size = block_bytes(bytes);
        let Some(block) = self.cached.get_mut(&size).and_then(Vec::pop).or_else(|| self.reserve(size)) else {
            self.memory.refusals += 1;
            self.memory.shortfall_bytes =
                self.used_bytes.saturating_add(size).saturating_sub(self.tensor_limit_bytes());
            return None;
        };
        self.used_bytes += size;
        self.most_used_bytes = self.most_used_bytes.max(self.used_bytes);
        self.memory.active_bytes += bytes;
        self.memory.peak_bytes = self.memory.peak_bytes.max(self.memory.active_bytes);
        Some(block)
    }

    fn reserve(&mut self, size: usize) -> Option<Block> {
        let used = self.used_bytes.checked_add(size).filter(|&used| used <= self.tensor_limit_bytes())?;
        let ceiling =
            used.max(self.most_used_bytes).saturating_mul(CACHE_FACTOR).min(self.tensor_limit_bytes());
        let most_reserved = self.charged_bytes + ceiling - size;
        let is_full = self.memory.reserved_bytes > most_reserved;
        if let Some(block) = self.cut_from_cache(size, is_full) {
            return Some(block);
        }
        // Live blocks lie between the free pages. This way, only what the largest range lacks is faulted in.
        if is_full && let Some((block, added_bytes)) = self.free_pages.grow_largest(size) {
            self.memory.reserved_bytes += added_bytes;
            self.shrink_to(most_reserved + size);
            return Some(block);
        }
        self.shrink_to(most_reserved);
        let block = Block::new(size)?;
        self.memory.reserved_bytes += size;
        Some(block)
    }

    /// Near the budget, batches of changing sizes would otherwise unmap pages and fault them in again at every step.
    fn cut_from_cache(&mut self, size: usize, is_full: bool) -> Option<Block> {
        while can_be_cut(size) {
            if let Some(block) = self.free_pages.take(size) {
                return Some(block);
            }
            let mut largest =
                self.cached.last_entry().filter(|largest| is_full && can_be_cut(*largest.key()))?;
            match largest.get_mut().pop() {
                Some(block) => self.free_pages.add(block),
                None => _ = largest.remove(),
            }
        }
        None
    }

    fn give_back(&mut self, block: Block, bytes: usize) {
        self.used_bytes -= block.bytes;
        self.memory.active_bytes -= bytes;
        self.cached.entry(block.bytes).or_default().push(block);
    }

    /// Frees pages and then cached blocks, largest first, until no more than `reserved_bytes` are held or none is left.
    pub fn shrink_to(&mut self, reserved_bytes: usize) {
        while self.memory.reserved_bytes > reserved_bytes
            && let Some(bytes) = self.free_pages.unmap(self.memory.reserved_bytes - reserved_bytes)
        {
            self.memory.reserved_bytes -= bytes;
        }
        while self.memory.reserved_bytes > reserved_bytes
            && let Some(mut largest) = self.cached.last_entry()
        {
            match largest.get_mut().pop() {
                Some(block) => self.memory.reserved_bytes -= block.bytes,
                None => _ = largest.remove(),
            }
        }
    }
}

/// Host memory that libtorch did not allocate, counted against the CPU's budget until this is dropped.
pub struct HostCharge(usize);

impl HostCharge {
    /// `None` when the budget has no room.
    pub fn new(bytes: usize) -> Option<Self> {
        POOL.lock().charge(bytes).map(|()| Self(bytes))
    }
}

impl Drop for HostCharge {
    fn drop(&mut self) {
        POOL.lock().refund(self.0);
    }
}

/// Bytes that count as a tensor's do, without the cost of making one.
pub struct HostBytes(NonNull<[u8]>);

// SAFETY: it is the only owner of its memory, which any thread may release.
unsafe impl Send for HostBytes {}

impl HostBytes {
    /// `None` when the budget has no room.
    pub fn copy_of(bytes: &[u8]) -> Option<Self> {
        let data = NonNull::new(acquire(bytes.len()).cast::<u8>())?;
        // SAFETY: the new memory is this long.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data.as_ptr(), bytes.len()) };
        Some(Self(NonNull::slice_from_raw_parts(data, bytes.len())))
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: it was written in full, and is never written again.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for HostBytes {
    fn drop(&mut self) {
        // SAFETY: it came from `acquire`.
        unsafe { release(self.0.as_ptr().cast()) }
    }
}

/// Null when the budget, or the system, has no room.
pub extern "C" fn acquire(bytes: usize) -> *mut c_void {
    let Some(block) = POOL.lock().take(bytes) else { return ptr::null_mut() };
    count_for_thread(bytes as isize);
    let block = ManuallyDrop::new(block);
    let header = block.start.as_ptr();
    memcheck::allow(header, size_of::<usize>());
    // SAFETY: the block is aligned, and longer than its header.
    unsafe { header.cast::<usize>().write(bytes) };
    let data = header.wrapping_add(ALIGNMENT);
    memcheck::forbid(header, block.bytes);
    memcheck::allow_unwritten(data, bytes);
    data.cast()
}

/// # Safety
/// `data` is null, or came from [`acquire`] and has not been released.
pub unsafe extern "C" fn release(data: *mut c_void) {
    let Some(data) = NonNull::new(data.cast::<u8>()) else { return };
    // SAFETY: `acquire` wrote the header just in front of `data`, in the same block.
    let (start, bytes) = unsafe {
        let start = data.sub(ALIGNMENT);
        memcheck::allow(start.as_ptr(), size_of::<usize>());
        (start, start.cast::<usize>().read())
    };
    let block = Block { start, bytes: block_bytes(bytes) };
    memcheck::forbid(start.as_ptr(), block.bytes);
    count_for_thread(-(bytes as isize));
    POOL.lock().give_back(block, bytes);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::torch::block::MAPPED_FROM_BYTES;

    #[test]
    fn a_freed_block_is_reused_and_bytes_are_counted_exactly() {
        let mut pool = BlockPool::new();
        let block = pool.take(1000).unwrap();
        let start = block.start;
        pool.give_back(block, 1000);
        assert_eq!((pool.memory.active_bytes, pool.memory.reserved_bytes), (0, block_bytes(1000)));
        assert_eq!(pool.take(990).unwrap().start, start);
        assert_eq!((pool.memory.active_bytes, pool.memory.peak_bytes), (990, 1000));
    }

    #[test]
    fn the_cache_makes_way_before_anything_is_refused() {
        let mut pool = BlockPool::new();
        pool.memory.limit_bytes = 1 << 20;
        let block = pool.take(600_000).unwrap();
        assert!(pool.take(800_000).is_none() && pool.take(usize::MAX).is_none());
        assert_eq!(pool.memory.refusals, 2);
        pool.give_back(block, 600_000);
        assert!(pool.take(800_000).is_some());
        assert!((block_bytes(800_000)..=1 << 20).contains(&pool.memory.reserved_bytes));
    }

    #[test]
    fn near_the_budget_blocks_of_new_sizes_reuse_pages_and_never_overlap() {
        let (mut pool, mut rng) = (BlockPool::new(), fastrand::Rng::with_seed(1));
        pool.memory.limit_bytes = 4 << 20;
        let whole = pool.take((4 << 20) - ALIGNMENT).unwrap();
        // SAFETY: the block is this long.
        unsafe { whole.start.write_bytes(1, whole.bytes) };
        pool.give_back(whole, (4 << 20) - ALIGNMENT);
        for _ in 0..200 {
            let sizes: Vec<_> =
                (0..rng.usize(1..=4)).map(|_| rng.usize(MAPPED_FROM_BYTES..400 << 10)).collect();
            let blocks: Vec<_> = sizes.iter().map(|&bytes| pool.take(bytes).unwrap()).collect();
            let mut ranges: Vec<_> =
                blocks.iter().map(|block| (block.start.addr().get(), block.bytes)).collect();
            ranges.sort_unstable();
            assert!(ranges.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
            for (block, bytes) in blocks.into_iter().zip(sizes) {
                // SAFETY: it is the block's last byte.
                assert_eq!(unsafe { block.start.add(block.bytes - 1).read() }, 1, "a new page would hold 0");
                pool.give_back(block, bytes);
            }
        }
        assert_eq!(pool.memory.reserved_bytes, 4 << 20);
        pool.shrink_to(0);
        assert_eq!(pool.memory.reserved_bytes, 0);
    }

    #[test]
    fn near_the_budget_a_block_that_fits_no_gap_keeps_the_pages_of_the_largest() {
        const MIB: usize = 1 << 20;
        let mut pool = BlockPool::new();
        pool.memory.limit_bytes = 4 * MIB;
        let whole = pool.take(4 * MIB - ALIGNMENT).unwrap();
        // SAFETY: the block is this long.
        unsafe { whole.start.write_bytes(1, whole.bytes) };
        pool.give_back(whole, 4 * MIB - ALIGNMENT);
        let [large, _between, small] = [2 * MIB, MIB, MIB].map(|bytes| pool.take(bytes - ALIGNMENT).unwrap());
        pool.give_back(large, 2 * MIB - ALIGNMENT);
        pool.give_back(small, MIB - ALIGNMENT);

        let block = pool.take(3 * MIB - ALIGNMENT).unwrap();
        // SAFETY: the block is this long, and all of it is mapped.
        let bytes = unsafe { std::slice::from_raw_parts(block.start.as_ptr(), block.bytes) };
        assert_eq!(bytes.iter().filter(|&&byte| byte == 1).count(), 2 * MIB, "a new page would hold 0");
        assert_eq!((block.bytes, pool.memory.reserved_bytes), (3 * MIB, 4 * MIB));
    }

    #[test]
    fn a_charge_takes_its_bytes_from_the_cache_and_the_budget_until_it_is_refunded() {
        let mut pool = BlockPool::new();
        pool.memory.limit_bytes = 1 << 20;
        let block = pool.take(600_000).unwrap();
        assert!(pool.charge(600_000).is_none());
        pool.give_back(block, 600_000);
        pool.charge(600_000).unwrap();
        assert_eq!((pool.memory.active_bytes, pool.memory.reserved_bytes), (600_000, 600_000));
        assert!(pool.take(600_000).is_none());
        pool.refund(600_000);
        assert!(pool.take(600_000).is_some());
    }

    #[test]
    fn ever_new_sizes_keep_the_cache_bounded() {
        let (mut pool, mut rng) = (BlockPool::new(), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let bytes = rng.usize(1..1 << 20);
            let block = pool.take(bytes).unwrap();
            assert!(block.bytes >= bytes + ALIGNMENT && block.start.addr().get().is_multiple_of(ALIGNMENT));
            pool.give_back(block, bytes);
            assert!(pool.memory.reserved_bytes <= CACHE_FACTOR * block_bytes(1 << 20));
        }
        pool.shrink_to(0);
        assert_eq!(pool.memory.reserved_bytes, 0);
    }

    #[test]
    #[ignore = "tests/memcheck.py runs it, to show that valgrind sees these blocks"]
    fn stray_accesses_to_a_tensor() {
        for bytes in [1001, MAPPED_FROM_BYTES + 1] {
            let data = acquire(bytes).cast::<u8>();
            // SAFETY: both bytes lie in a block that is rounded up, and that the pool still holds.
            unsafe {
                data.write_bytes(0, bytes);
                data.add(bytes).write_volatile(0);
                release(data.cast());
                std::hint::black_box(data.read_volatile());
            }
        }
    }
}
