//! Views of row-major activations, and the means for threads to write to separate parts of one.

use std::marker::PhantomData;
use std::ops::Range;

/// A slice read as rows of equal width.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    values: &'a [f32],
    pub(super) count: usize,
    pub(super) width: usize,
}

impl<'a> Rows<'a> {
    pub fn new(values: &'a [f32], width: usize) -> Self {
        assert!(values.len().is_multiple_of(width), "{} values aren't rows of {width}", values.len());
        Self { values, count: values.len() / width, width }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.width..][..self.width]
    }
}

/// A slice written as rows of equal width.
pub struct RowsMut<'a> {
    values: SharedSliceMut<'a, f32>,
    pub(super) count: usize,
    pub(super) width: usize,
}

impl<'a> RowsMut<'a> {
    pub fn new(values: &'a mut [f32], width: usize) -> Self {
        let count = Rows::new(values, width).count;
        Self { values: SharedSliceMut::new(values), count, width }
    }

    /// # Safety
    ///
    /// As for [`SharedSliceMut::part`].
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(super) unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(columns.end <= self.width);
        // SAFETY: the caller's promise.
        unsafe { self.values.part(row * self.width + columns.start, columns.len()) }
    }
}

/// A mutable slice that tasks share, each writing parts that no other touches.
pub(super) struct SharedSliceMut<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get only disjoint parts, as if by `split_at_mut`.
unsafe impl<T: Send> Sync for SharedSliceMut<'_, T> {}

impl<'a, T> SharedSliceMut<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No overlapping part may be in use at the same time.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part(&self, first: usize, len: usize) -> &mut [T] {
        assert!(first <= self.len && len <= self.len - first);
        // SAFETY: it is within the borrowed slice, and the caller promises that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}
