//! A step of one size as two CUDA graphs, and the two sets of buffers that they alternate between.
//!
//! A graph reads its own set and writes the other, so a replay never overwrites the state that it starts from. Each
//! set is one allocation, so that what comes from the host is one copy, and what goes back is another.

use std::ops::Range;
use std::sync::{Arc, Weak};

use crate::api::DType;
use crate::memory::Reservation;
use crate::torch::{Device, Fault, Graph, HostRows, RowGroup, Rows, StateStore};

/// Downloading this much that nobody wants costs less than another copy.
const LARGEST_GAP_BYTES: usize = 256 << 10;
/// Kernels that add with atomics differ by this much from run to run: relative, and absolute.
const TOLERANCE: (f64, f64) = (1e-4, 1e-6);

/// One tensor's place in a set.
pub struct Slot {
    pub span: Range<usize>,
    pub rows: Rows,
    /// The state that it holds.
    pub group: Weak<RowGroup>,
    /// That state is here and nowhere else, so it must move out before the slot is written.
    is_only_copy: bool,
}

impl Slot {
    /// Must come before anything writes here.
    pub fn vacate(&mut self) -> Result<(), Fault> {
        if let Some(group) = self.group.upgrade().filter(|_| self.is_only_copy) {
            group.move_out()?;
        }
        (self.group, self.is_only_copy) = (Weak::new(), false);
        Ok(())
    }

    pub fn lend(&mut self, store: &Arc<StateStore>, real_rows: usize) -> Arc<RowGroup> {
        let group = store.borrow(self.rows.share(), real_rows);
        (self.group, self.is_only_copy) = (Arc::downgrade(&group), true);
        group
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Rows that find no room stay valid where they are, since nothing will write here again.
        _ = self.vacate();
    }
}

pub struct BufferSet {
    bytes: Rows,
    /// The inputs, in the program's order, and then the other results.
    pub slots: Vec<Slot>,
}

/// One copy between a set and pinned memory.
pub struct Transfer {
    pub slots: Vec<usize>,
    /// Where in the set it begins.
    pub start: usize,
    pub device: Rows,
    pub host: Rows,
}

/// Which slot has each result.
pub struct Layout {
    pub outputs: Vec<usize>,
    /// By input, as is `range_samples`. A value that the client sends each time has its own slot to be fed to, or the
    /// upload would overwrite committed state.
    pub fed: Vec<Option<usize>>,
    pub range_samples: Vec<Option<usize>>,
    /// In the order of `results`.
    pub written: Vec<usize>,
}

pub struct CapturedStep {
    pub graphs: Vec<Graph>,
    pub sets: [BufferSet; 2],
    pub layout: Layout,
    /// The set that the next replay reads.
    pub current: usize,
    /// Pinned memory, by the number of steps that are queued before this one: their copies may not have run yet.
    pub uploads: Vec<Option<Rows>>,
    /// A step that downloads is always waited for, so one buffer serves.
    pub downloads: Option<Rows>,
    pub bytes: usize,
    pub _reservation: Reservation,
}

impl BufferSet {
    pub fn new(device: Device, spans: &[Range<usize>], tensors: &[&Rows]) -> Result<Self, Fault> {
        let size = spans.iter().map(|span| span.end).max().unwrap_or(0);
        let bytes = Rows::empty(device, DType::U8, size, &[])?;
        let slots = spans.iter().zip(tensors).map(|(span, like)| {
            let rows = bytes.part(span.start, like.dtype(), like.count(), like.shape())?;
            Ok(Slot { span: span.clone(), rows, group: Weak::new(), is_only_copy: false })
        });
        Ok(Self { slots: slots.collect::<Result<_, Fault>>()?, bytes })
    }

    /// Joins slots that are at most `gap_bytes` apart into one copy each, and makes `staging` large enough for all.
    pub fn transfers(
        &self,
        mut slots: Vec<usize>,
        gap_bytes: usize,
        staging: &mut Option<Rows>,
    ) -> Result<Vec<Transfer>, Fault> {
        let span = |slot: usize| &self.slots[slot].span;
        // An empty slot begins where the next one does.
        slots.sort_by_key(|&slot| (span(slot).start, span(slot).end));
        let runs = || slots.chunk_by(|&first, &second| span(second).start <= span(first).end + gap_bytes);
        let whole = |run: &[usize]| span(run[0]).start..span(run[run.len() - 1]).end;
        let (size, mut offset) = (runs().map(|run| whole(run).len()).sum(), 0);
        if !slots.is_empty() && staging.as_ref().is_none_or(|staging| staging.count() < size) {
            *staging = Some(Rows::pinned(DType::U8, size, &[])?);
        }
        let transfers = runs().map(|run| {
            let (span, staging) = (whole(run), staging.as_ref().expect("there is a slot"));
            let host = staging.range(offset..offset + span.len())?;
            offset += span.len();
            Ok(Transfer { slots: run.to_vec(), start: span.start, device: self.bytes.range(span)?, host })
        });
        transfers.collect()
    }

    /// Queues the copies, and returns the means to view one of the `wanted` slots on the host.
    pub fn download(
        &self,
        wanted: Vec<usize>,
        staging: &mut Option<Rows>,
    ) -> Result<impl Fn(usize) -> Result<HostRows, Fault>, Fault> {
        let mut transfers = self.transfers(wanted, LARGEST_GAP_BYTES, staging)?;
        transfers.iter_mut().try_for_each(|transfer| transfer.host.copy_from(&transfer.device))?;
        Ok(move |slot: usize| {
            let transfer = transfers.iter().find(|transfer| transfer.slots.contains(&slot));
            let (Transfer { start, host, .. }, Slot { span, rows, .. }) =
                (transfer.expect("the slot was wanted"), &self.slots[slot]);
            host.part(span.start - start, rows.dtype(), rows.count(), rows.shape())?.download()
        })
    }
}

impl CapturedStep {
    /// Whether each graph gives the `expected` results for these inputs.
    pub fn agrees(&mut self, inputs: &[Rows], expected: &[Rows]) -> Result<bool, Fault> {
        for from in 0..2 {
            for (slot, rows) in self.sets[from].slots.iter_mut().zip(inputs) {
                slot.rows.copy_from(rows)?;
            }
            self.graphs[from].replay()?;
            for (&slot, expected) in self.layout.written.iter().zip(expected) {
                let (got, (relative, absolute)) = (self.sets[1 - from].slots[slot].rows.tensor(), TOLERANCE);
                let differs = if expected.dtype().is_float() {
                    got.f_isclose(expected.tensor(), relative, absolute, true)?.f_logical_not()?
                } else {
                    got.f_ne_tensor(expected.tensor())?
                };
                if differs.f_any()?.f_int64_value(&[])? != 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
