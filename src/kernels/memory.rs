//! Zeroed memory straight from the system: on huge pages where it has them, and not resident until written.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use half::{bf16, f16};

use crate::torch::memcheck;

pub const CACHE_LINE_BYTES: usize = 64;

/// # Safety
///
/// Any bits must be a valid value.
pub unsafe trait Number {}

// SAFETY: every pattern of a float's or an integer's bits is a value.
unsafe impl Number for f32 {}
// SAFETY: as above.
unsafe impl Number for f16 {}
// SAFETY: as above.
unsafe impl Number for bf16 {}
// SAFETY: as above.
unsafe impl Number for u32 {}

struct Mapping {
    start: *mut libc::c_void,
    bytes: usize,
}

// SAFETY: a mapping only keeps its memory alive; all access goes through buffers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` gave, and the last buffer in it is gone.
        unsafe { libc::munmap(self.start, self.bytes) };
    }
}

/// One mapping cut into buffers, so that small ones share huge pages. It lives as long as any of them.
pub struct Arena {
    mapping: Arc<Mapping>,
    used_bytes: usize,
}

impl Arena {
    /// `bytes` is the sum of each buffer's [`Self::footprint`].
    pub fn new(bytes: usize) -> io::Result<Self> {
        let bytes = bytes.max(1);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: an anonymous mapping at an address of the system's choice aliases nothing.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        #[cfg(target_os = "linux")]
        // SAFETY: the advice covers our own mapping and changes no contents. A refusal only costs speed.
        unsafe {
            libc::madvise(start, bytes, libc::MADV_HUGEPAGE);
        }
        memcheck::forbid(start.cast(), bytes);
        Ok(Self { mapping: Arc::new(Mapping { start, bytes }), used_bytes: 0 })
    }

    /// What a buffer of `bytes` uses of an arena: whole cache lines, and under valgrind one more to catch overruns.
    pub fn footprint(bytes: usize) -> usize {
        let lines = bytes.div_ceil(CACHE_LINE_BYTES) + usize::from(memcheck::is_running());
        lines.saturating_mul(CACHE_LINE_BYTES)
    }

    pub fn take<E: Number>(&mut self, len: usize) -> Buffer<E> {
        let free_bytes = self.mapping.bytes.saturating_sub(self.used_bytes);
        assert!(len <= free_bytes / size_of::<E>(), "an arena is sized for all its buffers");
        let (start, bytes) = (self.mapping.start.wrapping_byte_add(self.used_bytes), len * size_of::<E>());
        memcheck::allow(start.cast(), bytes);
        self.used_bytes += Self::footprint(bytes);
        Buffer { start: start.cast(), len, mapping: Arc::clone(&self.mapping) }
    }
}

/// An owned slice that starts on a cache line.
pub struct Buffer<E> {
    start: *mut E,
    len: usize,
    mapping: Arc<Mapping>,
}

impl<E: Number> Buffer<E> {
    /// A buffer with a mapping to itself.
    pub fn zeroed(len: usize) -> io::Result<Self> {
        Ok(Arena::new(Arena::footprint(len.saturating_mul(size_of::<E>())))?.take(len))
    }

    /// For a buffer from [`Self::zeroed`]. The system moves its pages, so none is copied or made resident.
    /// Elements that are added may hold anything.
    pub fn resize(&mut self, len: usize) -> io::Result<()> {
        let mapping = Arc::get_mut(&mut self.mapping).filter(|mapping| mapping.start == self.start.cast());
        let mapping = mapping.expect("only a buffer with a mapping to itself is resized");
        let used_bytes = len.saturating_mul(size_of::<E>());
        let bytes = Arena::footprint(used_bytes).max(1);
        // SAFETY: this is the range that `mmap` gave, and `&mut self` shows that nothing points into it.
        let start = unsafe { libc::mremap(mapping.start, mapping.bytes, bytes, libc::MREMAP_MAYMOVE) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        memcheck::allow(start.cast(), used_bytes);
        memcheck::forbid(start.wrapping_byte_add(used_bytes).cast(), bytes - used_bytes);
        (mapping.start, mapping.bytes, self.start, self.len) = (start, bytes, start.cast(), len);
        Ok(())
    }
}

// SAFETY: a buffer is the only owner of its range, like a `Box<[E]>`.
unsafe impl<E: Send> Send for Buffer<E> {}
// SAFETY: as above.
unsafe impl<E: Sync> Sync for Buffer<E> {}

impl<E> Deref for Buffer<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: `take` gave this buffer an aligned, zeroed range of a mapping that it keeps alive.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<E> DerefMut for Buffer<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as in `deref`, and no other buffer overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "tests/memcheck.py runs it, to show that valgrind sees these buffers"]
    fn stray_accesses_to_an_arena() {
        let mut arena = Arena::new(2 * Arena::footprint(CACHE_LINE_BYTES)).unwrap();
        let [first, _second] = [(); 2].map(|()| arena.take::<f32>(CACHE_LINE_BYTES / size_of::<f32>()));
        // SAFETY: what follows the first buffer is in the same zeroed mapping, and is not borrowed.
        std::hint::black_box(unsafe { first.start.add(first.len).read_volatile() });
    }
}
