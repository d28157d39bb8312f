//! Memory from the system, and mapped pages that can be joined and cut into blocks of other sizes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

/// libtorch's alignment. It is also the size of a block's header, which records the bytes that were asked for.
pub const ALIGNMENT: usize = 64;
/// Larger blocks are mapped on their own, so that freeing one always lowers resident memory.
pub const MAPPED_FROM_BYTES: usize = 128 << 10;
/// The size of every mapped block is a multiple of this.
const MAPPED_GRAIN_BYTES: usize = MAPPED_FROM_BYTES / 8;

/// Returned to the system on drop.
pub struct Block {
    pub start: NonNull<u8>,
    pub bytes: usize,
}

// SAFETY: a block is the only owner of its memory.
unsafe impl Send for Block {}

impl Block {
    pub fn new(bytes: usize) -> Option<Self> {
        let start = if bytes < MAPPED_FROM_BYTES {
            // SAFETY: `block_bytes` is never zero.
            unsafe { System.alloc(Layout::from_size_align(bytes, ALIGNMENT).ok()?) }
        } else {
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: an anonymous mapping at an address of the kernel's choosing touches nothing else.
            let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, kind, -1, 0) };
            if start == libc::MAP_FAILED { ptr::null_mut() } else { start.cast() }
        };
        NonNull::new(start).map(|start| Self { start, bytes })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the size picks the same source, and the same layout, as it did in `new`.
        unsafe {
            if self.bytes < MAPPED_FROM_BYTES {
                System.dealloc(self.start.as_ptr(), Layout::from_size_align_unchecked(self.bytes, ALIGNMENT));
            } else {
                libc::munmap(self.start.as_ptr().cast(), self.bytes);
            }
        }
    }
}

/// Whether blocks of this size are whole pages. Where pages are 64 KiB, not all blocks are, and so none is cut.
pub fn can_be_cut(bytes: usize) -> bool {
    // SAFETY: it has no preconditions.
    bytes >= MAPPED_FROM_BYTES && unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize <= MAPPED_GRAIN_BYTES
}

/// Mapped pages that no block holds, as ranges that never touch. Reusing a page costs far less than faulting one in.
pub struct FreePages {
    /// Each range's bytes, by its address.
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl FreePages {
    pub const fn new() -> Self {
        Self { by_start: BTreeMap::new(), by_size: BTreeSet::new() }
    }

    /// The block must be one that [`can_be_cut`].
    pub fn add(&mut self, block: Block) {
        let block = ManuallyDrop::new(block);
        let (mut start, mut bytes) = (block.start.as_ptr().expose_provenance(), block.bytes);
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
        {
            (start, bytes) = (before, bytes + self.remove(before));
        }
        bytes += self.remove(start + bytes);
        self.insert(start, bytes);
    }

    /// Cuts a block from the smallest range that holds it. Its size must be one that [`can_be_cut`].
    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        let &(_, start) = self.by_size.range((bytes, 0)..).next()?;
        Some(Block { start: NonNull::new(self.cut(start, bytes))?, bytes })
    }

    /// Makes a block of the largest range, which is too small, and says how many bytes had to be added to it.
    /// `None` if there is no range, or if the kernel refuses, as it does when the range spans two mappings.
    pub fn grow_largest(&mut self, bytes: usize) -> Option<(Block, usize)> {
        let &(length, start) =
            self.by_size.last().filter(|(length, _)| *length < bytes && can_be_cut(bytes))?;
        // SAFETY: they are whole pages, which nothing holds, and the kernel chooses where they move to.
        let moved = unsafe {
            libc::mremap(ptr::with_exposed_provenance_mut(start), length, bytes, libc::MREMAP_MAYMOVE)
        };
        let block = Block { start: NonNull::new(moved.cast()).filter(|_| moved != libc::MAP_FAILED)?, bytes };
        self.remove(start);
        Some((block, bytes - length))
    }

    /// Unmaps about `wanted` bytes of the smallest range, or all of it, and says how many. `None` if there is no range.
    pub fn unmap(&mut self, wanted: usize) -> Option<usize> {
        let &(length, start) = self.by_size.first()?;
        let bytes = wanted.min(length).next_multiple_of(MAPPED_GRAIN_BYTES);
        // SAFETY: they are whole pages, which were mapped for blocks, and which nothing holds.
        unsafe { libc::munmap(self.cut(start, bytes).cast(), bytes) };
        Some(bytes)
    }

    fn cut(&mut self, start: usize, bytes: usize) -> *mut u8 {
        let length = self.remove(start);
        self.insert(start + bytes, length - bytes);
        ptr::with_exposed_provenance_mut(start)
    }

    fn insert(&mut self, start: usize, bytes: usize) {
        if bytes > 0 {
            self.by_start.insert(start, bytes);
            self.by_size.insert((bytes, start));
        }
    }

    /// The bytes of the range that began there, or 0.
    fn remove(&mut self, start: usize) -> usize {
        self.by_start.remove(&start).inspect(|&bytes| _ = self.by_size.remove(&(bytes, start))).unwrap_or(0)
    }
}
