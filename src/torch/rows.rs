//! State on the device, one buffer a row, and the copies between rows and batches.
//!
//! A gather is one `stack` and a scatter one `_foreach_copy_`, each a single kernel on a GPU. A CPU
//! skips the dispatcher and copies bytes, which is several times quicker for small rows.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use smallvec::SmallVec;
use tch::{Kind, Tensor};

use super::{Device, Fault, allocator, shim};
use crate::api::{DType, Shape};

/// libtorch's and our own bookkeeping for a row, which the allocator does not see.
const ROW_OVERHEAD_BYTES: usize = 384;

static LIVE_ROW_BYTES: AtomicUsize = AtomicUsize::new(0);

fn kind_of(dtype: DType) -> Option<Kind> {
    Some(match dtype {
        DType::Bool => Kind::Bool,
        DType::U8 => Kind::Uint8,
        DType::I8 => Kind::Int8,
        DType::I16 => Kind::Int16,
        DType::I32 => Kind::Int,
        DType::I64 => Kind::Int64,
        DType::F16 => Kind::Half,
        DType::BF16 => Kind::BFloat16,
        DType::F32 => Kind::Float,
        DType::F64 => Kind::Double,
        DType::U16 | DType::U32 | DType::U64 | DType::Bytes => return None,
    })
}

/// Whether programs can take and return this type.
pub fn supports(dtype: DType) -> bool {
    kind_of(dtype).is_some()
}

fn empty(dtype: DType, sizes: impl Iterator<Item = usize>, device: tch::Device) -> Result<Tensor, Fault> {
    let kind = kind_of(dtype).ok_or_else(|| Fault::new(format!("libtorch cannot hold {dtype}")))?;
    let sizes: SmallVec<[i64; 8]> = sizes.map(|size| size as i64).collect();
    Ok(Tensor::f_empty(&sizes[..], (kind, device))?)
}

fn bytes_of(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * dtype.size()
}

/// The address of a contiguous tensor's bytes when they are in host memory, and otherwise null.
fn host_address(tensor: &Tensor, device: tch::Device) -> *mut u8 {
    if device == tch::Device::Cpu { tensor.data_ptr().cast() } else { ptr::null_mut() }
}

/// One input's value for one sequence. It shares its memory with no batch, and never has a graph.
pub struct Row {
    tensor: Tensor,
    shape: Shape,
    bytes: usize,
    host: *mut u8,
}

// SAFETY: `host` points into `tensor`, which is `Send`.
unsafe impl Send for Row {}
// SAFETY: the buffer is written only through `&mut Row`, and libtorch's reference counts are atomic.
unsafe impl Sync for Row {}

impl Row {
    /// Holds anything until a [`Scatter`] writes it.
    pub fn empty(device: Device, dtype: DType, shape: &[usize]) -> Result<Self, Fault> {
        let tensor = empty(dtype, shape.iter().copied(), device.to_tch())?;
        let bytes = bytes_of(dtype, shape);
        LIVE_ROW_BYTES.fetch_add(bytes, Ordering::Relaxed);
        Ok(Self { host: host_address(&tensor, device.to_tch()), tensor, shape: shape.into(), bytes })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// All that a row of `bytes` costs.
    pub fn footprint(bytes: usize) -> usize {
        allocator::block_bytes(bytes).saturating_add(ROW_OVERHEAD_BYTES)
    }

    /// The part of the device's active bytes that is state.
    pub fn live_bytes() -> usize {
        LIVE_ROW_BYTES.load(Ordering::Relaxed)
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        LIVE_ROW_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Where one row of a batch comes from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Host(&'a [u8]),
    Row(&'a Row),
}

/// A contiguous batch whose first axis is its rows.
pub struct Rows {
    tensor: Tensor,
    device: tch::Device,
    dtype: DType,
    count: usize,
    shape: Shape,
    row_bytes: usize,
    host: *mut u8,
}

impl Rows {
    /// Copies rows of one `shape` into a new batch.
    pub fn gather(
        device: Device,
        dtype: DType,
        shape: &[usize],
        sources: &[Source<'_>],
    ) -> Result<Self, Fault> {
        let row_bytes = bytes_of(dtype, shape);
        let fits = |source: &Source<'_>| match source {
            Source::Host(bytes) => bytes.len() == row_bytes,
            Source::Row(row) => {
                row.bytes == row_bytes && row.shape() == shape && row.host.is_null() != device.is_cpu()
            }
        };
        if row_bytes > 0 && !sources.iter().all(fits) {
            return Err(Fault::new(format!("a batch of shape {shape:?} was given a row of another")));
        }
        if device.is_cpu() || row_bytes == 0 {
            Self::gather_bytes(device.to_tch(), dtype, shape, sources)
        } else {
            Self::gather_tensors(device.to_tch(), dtype, shape, sources)
        }
    }

    /// Each source must be in host memory, and as long as `shape` says.
    fn gather_bytes(
        device: tch::Device,
        dtype: DType,
        shape: &[usize],
        sources: &[Source<'_>],
    ) -> Result<Self, Fault> {
        let tensor = empty(dtype, [sources.len()].into_iter().chain(shape.iter().copied()), device)?;
        let rows = Self::wrap(tensor, device, dtype, sources.len(), shape.into());
        for (index, source) in sources.iter().enumerate().filter(|_| rows.row_bytes > 0) {
            let from = match source {
                Source::Host(bytes) => bytes.as_ptr(),
                Source::Row(row) => row.host,
            };
            // SAFETY: `gather` checked the source's place and length, and the new tensor has a row for each.
            unsafe { ptr::copy_nonoverlapping(from, rows.host.add(index * rows.row_bytes), rows.row_bytes) };
        }
        Ok(rows)
    }

    fn gather_tensors(
        device: tch::Device,
        dtype: DType,
        shape: &[usize],
        sources: &[Source<'_>],
    ) -> Result<Self, Fault> {
        let on_host: Vec<_> =
            sources.iter().copied().filter(|source| matches!(source, Source::Host(_))).collect();
        // What comes from the host crosses in one transfer.
        let mut tensor =
            Self::gather_bytes(tch::Device::Cpu, dtype, shape, &on_host)?.tensor.f_to_device(device)?;
        if on_host.len() < sources.len() {
            let uploaded = tensor.f_unbind(0)?;
            let mut uploaded = uploaded.iter();
            let parts = sources.iter().filter_map(|source| match source {
                Source::Host(_) => uploaded.next(),
                Source::Row(row) => Some(&row.tensor),
            });
            tensor = Tensor::f_stack(&parts.collect::<Vec<_>>(), 0)?;
        }
        Ok(Self::wrap(tensor, device, dtype, sources.len(), shape.into()))
    }

    fn wrap(tensor: Tensor, device: tch::Device, dtype: DType, count: usize, shape: Shape) -> Self {
        let (host, row_bytes) = (host_address(&tensor, device), bytes_of(dtype, &shape));
        Self { tensor, device, dtype, count, shape, row_bytes, host }
    }

    /// Takes a program's result, whose rows lie along `batch_axis`. The error says what came instead.
    pub fn from_result(device: Device, tensor: Tensor, batch_axis: usize) -> Result<Self, Fault> {
        let kind = tensor.f_kind()?;
        let Some(dtype) = DType::all().find(|&dtype| kind_of(dtype) == Some(kind)) else {
            return Err(Fault::new(format!("got the unsupported type {kind:?}")));
        };
        if batch_axis >= tensor.dim() {
            return Err(Fault::new(format!(
                "expected rows on axis {batch_axis}, got the shape {:?}",
                tensor.size()
            )));
        }
        let tensor = if batch_axis == 0 { tensor } else { tensor.f_movedim(batch_axis as i64, 0)? };
        let tensor =
            if tensor.device() == device.to_tch() { tensor } else { tensor.f_to_device(device.to_tch())? };
        Self::measure(tensor, device.to_tch(), dtype)
    }

    fn measure(tensor: Tensor, device: tch::Device, dtype: DType) -> Result<Self, Fault> {
        let tensor = if tensor.is_contiguous() { tensor } else { tensor.f_contiguous()? };
        let sizes = tensor.size();
        let shape = sizes[1..].iter().map(|&size| size as usize).collect();
        Ok(Self::wrap(tensor, device, dtype, sizes[0] as usize, shape))
    }

    /// A program's argument, with its rows along `batch_axis`.
    pub fn into_argument(self, batch_axis: usize) -> Result<Tensor, Fault> {
        if batch_axis == 0 {
            return Ok(self.tensor);
        }
        // `contiguous` would keep the old stride of an axis of length one, which AOTInductor refuses.
        let mut sizes = self.shape.clone();
        sizes.insert(batch_axis, self.count);
        let mut argument = empty(self.dtype, sizes.into_iter(), self.device)?;
        argument.f_copy_(&self.tensor.f_movedim(0, batch_axis as i64)?)?;
        Ok(argument)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The shape of one row.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Another handle on the same memory.
    pub fn share(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), shape: self.shape.clone(), ..*self }
    }

    /// Appends each row of `newest` along `axis` of a row, and drops as much from its start.
    pub fn slid(&self, axis: usize, newest: &Self) -> Result<Self, Fault> {
        let (length, axis) = (self.shape[axis] as i64, axis as i64 + 1);
        let mut added = newest.tensor.f_narrow(0, 0, self.count as i64)?;
        if newest.shape.len() < self.shape.len() {
            added = added.f_unsqueeze(axis)?;
        }
        let offered = added.size()[axis as usize];
        let taken = offered.min(length);
        let parts = [
            self.tensor.f_narrow(axis, taken, length - taken)?,
            added.f_narrow(axis, offered - taken, taken)?,
        ];
        Self::measure(Tensor::f_cat(&parts, axis)?, self.device, self.dtype)
    }

    /// Grows each row to `shape`, which is nowhere smaller, with copies of the element `fill`.
    pub fn padded(&self, shape: &[usize], fill: &[u8], at_start: bool) -> Result<Self, Fault> {
        assert_eq!(fill.len(), self.dtype.size());
        let fill = Self::gather_bytes(tch::Device::Cpu, self.dtype, &[], &[Source::Host(fill)])?;
        let mut tensor =
            empty(self.dtype, [self.count].into_iter().chain(shape.iter().copied()), self.device)?;
        tensor.f_copy_(&fill.tensor.f_to_device(self.device)?)?;
        let mut corner = tensor.shallow_clone();
        for (axis, (&own, &whole)) in self.shape.iter().zip(shape).enumerate() {
            corner = corner.f_narrow(
                axis as i64 + 1,
                if at_start { whole - own } else { 0 } as i64,
                own as i64,
            )?;
        }
        corner.f_copy_(&self.tensor)?;
        Ok(Self::wrap(tensor, self.device, self.dtype, self.count, shape.into()))
    }

    /// On a CPU this copies nothing.
    pub fn to_host(&self) -> Result<HostRows, Fault> {
        if self.device == tch::Device::Cpu {
            return Ok(HostRows(self.share()));
        }
        Self::measure(self.tensor.f_to_device(tch::Device::Cpu)?, tch::Device::Cpu, self.dtype).map(HostRows)
    }

    pub fn scatter(&self) -> Scatter<'_> {
        Scatter { batch: self, targets: Vec::new(), indexes: Vec::new() }
    }
}

/// Copies rows of a batch into their own buffers. It allocates no tensor, so it cannot run out of memory.
#[must_use]
pub struct Scatter<'a> {
    batch: &'a Rows,
    targets: Vec<Tensor>,
    indexes: Vec<usize>,
}

impl Scatter<'_> {
    pub fn copy(&mut self, index: usize, target: &mut Row) {
        let batch = self.batch;
        assert!(index < batch.count && target.bytes == batch.row_bytes, "the target was made for this batch");
        if batch.host.is_null() || target.host.is_null() {
            return self.defer(index, target);
        }
        // SAFETY: both are in host memory and long enough, and a row shares its buffer with no batch.
        unsafe {
            ptr::copy_nonoverlapping(batch.host.add(index * batch.row_bytes), target.host, target.bytes)
        };
    }

    fn defer(&mut self, index: usize, target: &mut Row) {
        self.targets.push(target.tensor.shallow_clone());
        self.indexes.push(index);
    }

    pub fn finish(self) -> Result<(), Fault> {
        if self.targets.is_empty() {
            return Ok(());
        }
        let rows = self.batch.tensor.f_unbind(0)?;
        let sources: Vec<_> = self.indexes.iter().map(|&index| rows[index].as_ptr()).collect();
        let targets: Vec<_> = self.targets.iter().map(Tensor::as_ptr).collect();
        // SAFETY: the two lists are equally long, and their tensors outlive the call.
        unsafe { shim::stepserve_copy_each(targets.as_ptr(), sources.as_ptr(), targets.len()) }.check()
    }
}

/// A batch that can be read as bytes.
pub struct HostRows(Rows);

impl HostRows {
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn row(&self, index: usize) -> &[u8] {
        let Rows { host, count, row_bytes, .. } = self.0;
        assert!(index < count);
        if row_bytes == 0 {
            return &[];
        }
        // SAFETY: the tensor is contiguous and in host memory, and no program runs while a step reads it.
        unsafe { slice::from_raw_parts(host.add(index * row_bytes), row_bytes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CPU: Device = Device::PLAIN_CPU;

    fn batch(shape: &[usize], rows: &[&[u8]]) -> Rows {
        Rows::gather(CPU, DType::U8, shape, &rows.iter().map(|row| Source::Host(row)).collect::<Vec<_>>())
            .unwrap()
    }

    fn read(rows: &Rows) -> Vec<Vec<u8>> {
        let host = rows.to_host().unwrap();
        (0..rows.count()).map(|index| host.row(index).to_vec()).collect()
    }

    #[test]
    fn the_copies_that_a_gpu_uses_agree_with_the_byte_copies() {
        let values = batch(&[2], &[&[1, 2], &[3, 4], &[5, 6]]);
        let [mut by_bytes, mut by_tensors] = [(); 2].map(|()| Row::empty(CPU, DType::U8, &[2]).unwrap());
        let mut scatter = values.scatter();
        scatter.copy(2, &mut by_bytes);
        scatter.defer(1, &mut by_tensors);
        scatter.finish().unwrap();

        let sources =
            [Source::Row(&by_tensors), Source::Host(&[7, 8]), Source::Row(&by_bytes), Source::Host(&[9, 0])];
        for gather in [Rows::gather_bytes, Rows::gather_tensors] {
            let gathered = gather(tch::Device::Cpu, DType::U8, &[2], &sources).unwrap();
            assert_eq!(read(&gathered), [[3, 4], [7, 8], [5, 6], [9, 0]]);
        }
    }

    #[test]
    fn a_row_of_the_wrong_length_is_refused() {
        assert!(Rows::gather(CPU, DType::F32, &[2], &[Source::Host(&[0; 7])]).is_err());
    }

    #[test]
    fn a_window_advances_by_what_is_added() {
        let window = batch(&[3], &[&[1, 2, 3]]);
        assert_eq!(read(&window.slid(0, &batch(&[], &[&[4]])).unwrap()), [[2, 3, 4]]);
        assert_eq!(read(&window.slid(0, &batch(&[2], &[&[4, 5]])).unwrap()), [[3, 4, 5]]);
        assert_eq!(read(&window.slid(0, &batch(&[4], &[&[4, 5, 6, 7]])).unwrap()), [[5, 6, 7]]);
    }

    #[test]
    fn padding_goes_on_the_chosen_side() {
        let short = batch(&[1, 1], &[&[1], &[2]]);
        assert_eq!(read(&short.padded(&[2, 2], &[9], true).unwrap()), [[9, 9, 9, 1], [9, 9, 9, 2]]);
        assert_eq!(read(&short.padded(&[1, 2], &[9], false).unwrap()), [[1, 9], [2, 9]]);
    }
}
