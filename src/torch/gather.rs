//! Makes a step's input from rows of state and of requests.
//!
//! A CPU gathers by copying bytes, which is several times quicker than the dispatcher for small rows.

use std::sync::Arc;

use tch::Tensor;

use super::rows::bytes_of;
use super::{Device, Fault, Location, Row, RowGroup, Rows};
use crate::api::DType;

/// Where one row of a batch comes from.
#[derive(Clone, Copy)]
pub enum RowSource<'a> {
    Host(&'a [u8]),
    Row(&'a Row),
}

impl RowSource<'_> {
    /// Waits for the device, if the value is there.
    pub fn append_to(self, bytes: &mut Vec<u8>, device: Device) -> Result<(), Fault> {
        self.read(|location| {
            match location {
                Location::Host(value) => bytes.extend_from_slice(value),
                Location::Batch(rows, index) => {
                    let host = rows.range(index..index + 1)?.download()?;
                    device.synchronize()?;
                    bytes.extend_from_slice(host.row(0));
                }
            }
            Ok(())
        })
    }

    fn read<T>(self, look: impl FnOnce(Location<'_>) -> T) -> T {
        match self {
            Self::Host(bytes) => look(Location::Host(bytes)),
            Self::Row(row) => row.read(look),
        }
    }

    fn is_bytes(&self) -> bool {
        self.read(|location| matches!(location, Location::Host(_)))
    }
}

impl RowGroup {
    /// The group whose buffer is exactly these rows, padded to `count`, and a handle on that buffer.
    pub fn of<'a>(sources: &[RowSource<'a>], count: usize) -> Option<(&'a Arc<Self>, Rows)> {
        let RowSource::Row(Row { group, .. }) = sources.first()? else { return None };
        let in_place = |(index, source): (usize, &RowSource<'_>)| match source {
            RowSource::Row(row) => row.index == index && Arc::ptr_eq(&row.group, group),
            RowSource::Host(_) => false,
        };
        if !sources.iter().enumerate().all(in_place) {
            return None;
        }
        Some((group, group.reuse(sources.len(), count)?))
    }
}

impl Rows {
    /// Copies rows of one `shape` into a new batch.
    pub fn gather(
        device: Device,
        dtype: DType,
        shape: &[usize],
        sources: &[RowSource<'_>],
    ) -> Result<Self, Fault> {
        let row_bytes = bytes_of(dtype, shape);
        let fits = |source: &RowSource<'_>| match source {
            RowSource::Host(bytes) => bytes.len() == row_bytes,
            RowSource::Row(row) => row.bytes() == row_bytes && row.shape() == shape,
        };
        if row_bytes > 0 && !sources.iter().all(fits) {
            return Err(Fault::new(format!("a batch of shape {shape:?} was given a row of another")));
        }
        if row_bytes == 0 || sources.iter().all(RowSource::is_bytes) {
            return Self::gather_bytes(device, dtype, shape, sources);
        }
        // One transfer for all that comes from the host, and one kernel.
        let on_host: Vec<_> = sources.iter().copied().filter(RowSource::is_bytes).collect();
        let (uploaded, mut next) = (Self::gather_bytes(device, dtype, shape, &on_host)?, 0..);
        let parts = sources.iter().map(|source| {
            source.read(|location| match location {
                Location::Host(_) => uploaded.tensor.f_select(0, next.next().unwrap_or_default()),
                Location::Batch(rows, index) => rows.tensor.f_select(0, index as i64),
            })
        });
        let tensor = Tensor::f_stack(&parts.collect::<Result<Vec<_>, _>>()?, 0)?;
        Ok(Self::wrap(tensor, device.to_tch(), dtype, sources.len(), shape.into()))
    }

    fn gather_bytes(
        device: Device,
        dtype: DType,
        shape: &[usize],
        sources: &[RowSource<'_>],
    ) -> Result<Self, Fault> {
        Self::written(device, dtype, sources.len(), shape, |bytes| {
            for (target, source) in bytes.chunks_exact_mut(bytes_of(dtype, shape)).zip(sources) {
                source.read(|location| match location {
                    Location::Host(bytes) => target.copy_from_slice(bytes),
                    Location::Batch(..) => unreachable!("the sources are bytes"),
                });
            }
        })
    }
}
