//! State on the device. A committed value never changes, and rows that were made together stay in one buffer.
//!
//! So while a batch keeps its rows, a step's output is the next step's input as it stands. Once some rows have left
//! a buffer, the others are copied out, so that one idle row never pins the rest.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::rows::OwnedRow;
use super::{Device, Fault, Location, Rows, allocator};
use crate::api::Shape;
use crate::memory::{Account, Purpose, Reservation};

/// libtorch's and our own bookkeeping for a row, which the allocator does not see.
const ROW_OVERHEAD_BYTES: usize = 768;

/// CUDA's allocator counts a tensor as a multiple of this.
const GPU_GRAIN_BYTES: usize = 512;

/// Counts one version's state, and keeps it from pinning memory that no row uses.
pub struct StateStore {
    account: Account,
    grain_bytes: usize,
    sparse: Mutex<Vec<Weak<RowGroup>>>,
}

impl StateStore {
    pub fn new(device: Device, version: (&str, u64)) -> Arc<Self> {
        Arc::new(Self {
            account: device.ledger().account(version, Purpose::State),
            grain_bytes: if device.is_cpu() { 1 } else { GPU_GRAIN_BYTES },
            sparse: Mutex::default(),
        })
    }

    /// Of this version, and of any load of it that it has replaced.
    pub fn bytes(&self) -> usize {
        self.account.bytes()
    }

    /// Keeps a batch as state, copying it only if something else could change it. Rows past `real_rows` are padding.
    pub fn adopt(self: &Arc<Self>, rows: Rows, real_rows: usize) -> Result<Arc<RowGroup>, Fault> {
        let rows = if rows.is_exclusive() { rows } else { rows.copy()? };
        Ok(self.group(self.own(rows), real_rows))
    }

    /// For memory that is counted elsewhere. Its owner must call [`RowGroup::move_out`] before changing it.
    pub fn borrow(self: &Arc<Self>, rows: Rows, real_rows: usize) -> Arc<RowGroup> {
        self.group(GroupBuffer { rows, reservation: None }, real_rows)
    }

    /// Copies out the rows that others have left. Where there is no room for that, the next call tries again.
    pub fn compact(&self) {
        let mut sparse = std::mem::take(&mut *self.sparse.lock());
        sparse.retain(|group| group.upgrade().is_some_and(|group| group.split().is_err()));
        self.sparse.lock().append(&mut sparse);
    }

    fn own(&self, rows: Rows) -> GroupBuffer {
        GroupBuffer { reservation: Some(self.reserve(rows.bytes())), rows }
    }

    /// Counts memory that a request keeps beside its rows.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        self.account.reserve(bytes.next_multiple_of(self.grain_bytes))
    }

    fn group(self: &Arc<Self>, buffer: GroupBuffer, real_rows: usize) -> Arc<RowGroup> {
        let (shape, row_bytes) = (buffer.rows.shape().into(), buffer.rows.bytes() / buffer.rows.count());
        let claims = SmallVec::from_elem(0, real_rows);
        let contents = Mutex::new(Contents::Whole { buffer, claims, is_sparse: false, reusable: true });
        Arc::new(RowGroup { store: self.clone(), shape, row_bytes, contents })
    }
}

struct GroupBuffer {
    rows: Rows,
    /// `None` when it is borrowed.
    reservation: Option<Reservation>,
}

/// A row's claims are the [`Row`]s that name it.
enum Contents {
    Whole { buffer: GroupBuffer, claims: SmallVec<[u32; 4]>, is_sparse: bool, reusable: bool },
    Split(BTreeMap<usize, SplitRow>),
}

struct SplitRow {
    row: OwnedRow,
    claims: u32,
    _reservation: Reservation,
}

impl Contents {
    fn claims_of(&mut self, index: usize) -> &mut u32 {
        match self {
            Self::Whole { claims, .. } => &mut claims[index],
            Self::Split(rows) => &mut rows.get_mut(&index).expect("a claimed row is kept").claims,
        }
    }
}

/// One input's values for the rows of one batch.
pub struct RowGroup {
    store: Arc<StateStore>,
    shape: Shape,
    row_bytes: usize,
    contents: Mutex<Contents>,
}

impl RowGroup {
    /// Of one row.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// A handle on its buffer, if that may be the next input: it has these many real rows, padded to `count`.
    pub(super) fn reuse(&self, real_rows: usize, count: usize) -> Option<Rows> {
        match &*self.contents.lock() {
            Contents::Whole { buffer, claims, reusable: true, .. }
                if claims.len() == real_rows && buffer.rows.count() == count =>
            {
                Some(buffer.rows.share())
            }
            _ => None,
        }
    }

    /// A row must have its first claim before the group's memory can move.
    pub fn claim(self: &Arc<Self>, index: usize) -> Row {
        *self.contents.lock().claims_of(index) += 1;
        Row { group: self.clone(), index }
    }

    /// Its padding must not reach the program again, so the next batch is gathered afresh.
    pub fn forbid_reuse(&self) {
        if let Contents::Whole { reusable, .. } = &mut *self.contents.lock() {
            *reusable = false;
        }
    }

    /// Copies the rows out of borrowed memory.
    pub fn move_out(self: &Arc<Self>) -> Result<(), Fault> {
        match &mut *self.contents.lock() {
            Contents::Whole { buffer, claims, .. } if buffer.reservation.is_none() => {
                if claims.len() == buffer.rows.count() && !claims.contains(&0) {
                    *buffer = self.store.own(buffer.rows.copy()?);
                    return Ok(());
                }
            }
            _ => return Ok(()),
        }
        self.split()
    }

    fn split(&self) -> Result<(), Fault> {
        let mut contents = self.contents.lock();
        if let Contents::Whole { buffer, claims, .. } = &*contents {
            let indexes: Vec<usize> = (0..claims.len()).filter(|&index| claims[index] > 0).collect();
            let rows = buffer.rows.split(&indexes)?.into_iter().zip(indexes).map(|(row, index)| {
                (
                    index,
                    SplitRow { row, claims: claims[index], _reservation: self.store.reserve(self.row_bytes) },
                )
            });
            *contents = Contents::Split(rows.collect());
        }
        Ok(())
    }

    /// Borrowed memory stays whether or not rows are in it, so it is never sparse.
    fn mark_sparse(self: &Arc<Self>, contents: &mut Contents) {
        if let Contents::Whole { buffer, is_sparse, .. } = contents
            && buffer.reservation.is_some()
            && buffer.rows.count() > 1
            && !std::mem::replace(is_sparse, true)
        {
            self.store.sparse.lock().push(Arc::downgrade(self));
        }
    }
}

/// One input's value for one sequence. It never has a graph. A clone shares its memory.
pub struct Row {
    pub(super) group: Arc<RowGroup>,
    pub(super) index: usize,
}

impl Row {
    pub fn shape(&self) -> &[usize] {
        &self.group.shape
    }

    pub fn bytes(&self) -> usize {
        self.group.row_bytes
    }

    /// All that a row of `bytes` costs.
    pub fn footprint(bytes: usize) -> usize {
        allocator::block_bytes(bytes).saturating_add(ROW_OVERHEAD_BYTES)
    }

    /// Its value does not move while `look` runs.
    pub fn read<T>(&self, look: impl FnOnce(Location<'_>) -> T) -> T {
        match &*self.group.contents.lock() {
            Contents::Whole { buffer, .. } => look(buffer.rows.locate(self.index)),
            Contents::Split(rows) => look(rows[&self.index].row.locate()),
        }
    }

    /// Marks a row that may not step for a while, so that it does not keep its batch's padding in memory.
    pub fn rest(&self) {
        let mut contents = self.group.contents.lock();
        if matches!(&*contents, Contents::Whole { buffer, claims, .. } if claims.len() < buffer.rows.count())
        {
            self.group.mark_sparse(&mut contents);
        }
    }
}

impl Clone for Row {
    fn clone(&self) -> Self {
        self.group.claim(self.index)
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        let mut contents = self.group.contents.lock();
        let claims = contents.claims_of(self.index);
        *claims -= 1;
        if *claims == 0 {
            if let Contents::Split(rows) = &mut *contents {
                rows.remove(&self.index);
            }
            self.group.mark_sparse(&mut contents);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::RowSource;
    use super::super::rows::tests::{batch, read};
    use super::*;

    fn value(row: &Row) -> Vec<u8> {
        let mut bytes = Vec::new();
        crate::torch::RowSource::Row(row).append_to(&mut bytes, Device::PLAIN_CPU).unwrap();
        bytes
    }

    #[test]
    fn only_the_same_rows_in_the_same_order_reuse_their_buffer() {
        let store = StateStore::new(Device::PLAIN_CPU, ("reuse", 1));
        let group = store.adopt(batch(&[1], &[&[1], &[2], &[1]]), 2).unwrap();
        let rows = [0, 1].map(|index| group.claim(index));
        let [first, second] = rows.each_ref().map(RowSource::Row);
        assert_eq!(read(&RowGroup::of(&[first, second], 3).unwrap().1), [[1], [2], [1]]);
        for (sources, count) in [(&[second, first][..], 3), (&[first], 3), (&[first, second], 2)] {
            assert!(RowGroup::of(sources, count).is_none());
        }
    }

    #[test]
    fn a_row_that_is_left_behind_keeps_its_value_and_pins_no_other() {
        let store = StateStore::new(Device::PLAIN_CPU, ("sparse", 1));
        let group = store.adopt(batch(&[2], &[&[1, 2], &[3, 4], &[5, 6]]), 3).unwrap();
        let [first, second, third] = [0, 1, 2].map(|index| group.claim(index));
        drop(group);
        store.compact();
        assert_eq!(store.bytes(), 6);
        drop((first, third));
        store.compact();
        assert_eq!((value(&second), store.bytes()), (vec![3, 4], 2));
        drop(second);
        assert_eq!(store.bytes(), 0);
    }

    #[test]
    fn rows_that_have_moved_out_of_borrowed_memory_do_not_see_it_change() {
        let (store, mut memory) =
            (StateStore::new(Device::PLAIN_CPU, ("moved", 1)), batch(&[1], &[&[1], &[2]]));
        let group = store.borrow(memory.share(), 2);
        let rows = [0, 1].map(|index| group.claim(index));
        group.move_out().unwrap();
        memory.write(|bytes| bytes.fill(9)).unwrap();
        assert_eq!(rows.each_ref().map(value), [[1], [2]]);
    }
}
