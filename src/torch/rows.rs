//! A batch of rows on the device, and the copies that make one.
//!
//! On a GPU every copy is queued and none is waited for, and those to and from the host go through pinned memory.

use std::ffi::c_void;
use std::ops::Range;
use std::{ptr, slice};

use bytes::Bytes;
use smallvec::SmallVec;
use tch::{Kind, TchError, Tensor};

use super::allocator::HostBytes;
use super::block::ALIGNMENT;
use super::{Device, Fault, Output, shim};
use crate::api::{DType, Number, Shape};

/// libtorch shares a larger copy among its threads.
const LARGEST_BYTE_COPY: usize = 128 << 10;

type Sizes = SmallVec<[i64; 8]>;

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

fn kind(dtype: DType) -> Result<Kind, Fault> {
    kind_of(dtype).ok_or_else(|| Fault::new(format!("libtorch cannot hold {dtype}")))
}

/// A number for an operator on any device. tch's methods that take a `Scalar` panic when the operator fails, as it
/// may for lack of memory.
pub fn scalar(number: impl tch::kind::Element) -> Result<Tensor, TchError> {
    Tensor::f_from_slice(&[number])?.f_squeeze()
}

fn sizes(count: usize, shape: &[usize]) -> Sizes {
    [count].iter().chain(shape).map(|&size| size as i64).collect()
}

pub(super) fn bytes_of(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().product::<usize>() * dtype.size()
}

/// Where one row's value is.
pub enum Location<'a> {
    Host(&'a [u8]),
    /// An index in a batch that is on a GPU, or is not contiguous.
    Batch(&'a Rows, usize),
}

/// A copy of one row in memory of its own.
pub(super) enum OwnedRow {
    Host(HostBytes),
    Batch(Box<Rows>),
}

impl OwnedRow {
    pub fn locate(&self) -> Location<'_> {
        match self {
            Self::Host(bytes) => Location::Host(bytes.as_slice()),
            Self::Batch(rows) => rows.locate(0),
        }
    }
}

/// A batch whose first axis is its rows.
pub struct Rows {
    pub(super) tensor: Tensor,
    device: tch::Device,
    dtype: DType,
    count: usize,
    shape: Shape,
    row_bytes: usize,
    /// Null unless it is contiguous and in host memory.
    host: *mut u8,
    exclusive: bool,
}

// SAFETY: `host` points into `tensor`, which is `Send`.
unsafe impl Send for Rows {}

impl Rows {
    /// Its contents are arbitrary until they are written.
    pub fn empty(device: Device, dtype: DType, count: usize, shape: &[usize]) -> Result<Self, Fault> {
        Self::allocate(device.to_tch(), dtype, count, shape)
    }

    /// As `empty`, with this batch's device and number of rows.
    pub fn sibling(&self, dtype: DType, shape: &[usize]) -> Result<Self, Fault> {
        Self::allocate(self.device, dtype, self.count, shape)
    }

    fn allocate(device: tch::Device, dtype: DType, count: usize, shape: &[usize]) -> Result<Self, Fault> {
        let tensor = Tensor::f_empty(&sizes(count, shape)[..], (kind(dtype)?, device))?;
        Ok(Self::wrap(tensor, device, dtype, count, shape.into()))
    }

    pub(super) fn wrap(
        tensor: Tensor,
        device: tch::Device,
        dtype: DType,
        count: usize,
        shape: Shape,
    ) -> Self {
        let is_bytes = device == tch::Device::Cpu && tensor.is_contiguous();
        let host = if is_bytes { tensor.data_ptr().cast() } else { ptr::null_mut() };
        Self {
            row_bytes: bytes_of(dtype, &shape),
            tensor,
            device,
            dtype,
            count,
            shape,
            host,
            exclusive: true,
        }
    }

    fn measure(tensor: Tensor, device: tch::Device, dtype: DType) -> Self {
        let sizes = tensor.size();
        let shape = sizes[1..].iter().map(|&size| size as usize).collect();
        Self::wrap(tensor, device, dtype, sizes[0] as usize, shape)
    }

    /// Host memory that a GPU can copy to and from while the host goes on.
    pub fn pinned(dtype: DType, count: usize, shape: &[usize]) -> Result<Self, Fault> {
        let mut handle = ptr::null_mut();
        shim::stepserve_gpu_pinned(count * bytes_of(dtype, shape), &mut handle).check()?;
        // SAFETY: the shim gives up its new handle.
        let bytes = unsafe { Tensor::from_ptr(handle) };
        let tensor = bytes.f_view_dtype(kind(dtype)?)?.f_view(&sizes(count, shape)[..])?;
        Ok(Self::wrap(tensor, tch::Device::Cpu, dtype, count, shape.into()))
    }

    /// A batch on the CPU that is these very bytes, so nothing may write into it. `None` unless they are aligned as
    /// libtorch's own would be, since kernels may round differently otherwise.
    pub fn borrowing(
        data: Bytes,
        dtype: DType,
        count: usize,
        shape: &[usize],
    ) -> Result<Option<Self>, Fault> {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: it is the box below, which libtorch releases once.
            drop(unsafe { Box::from_raw(owner.cast::<Bytes>()) });
        }
        let (start, length, mut handle) = (data.as_ptr(), data.len(), ptr::null_mut());
        if !start.addr().is_multiple_of(ALIGNMENT) {
            return Ok(None);
        }
        let owner = Box::into_raw(Box::new(data)).cast();
        // SAFETY: `owner` keeps the bytes where they are until it is released.
        unsafe { shim::stepserve_borrow(start, length, owner, release, &mut handle) }.check()?;
        // SAFETY: the shim gives up its new handle.
        let bytes = unsafe { Tensor::from_ptr(handle) };
        let tensor = bytes.f_view_dtype(kind(dtype)?)?.f_view(&sizes(count, shape)[..])?;
        Ok(Some(Self {
            exclusive: false,
            ..Self::wrap(tensor, tch::Device::Cpu, dtype, count, shape.into())
        }))
    }

    /// A new batch, all of whose bytes `write` sets.
    pub fn written(
        device: Device,
        dtype: DType,
        count: usize,
        shape: &[usize],
        write: impl FnOnce(&mut [u8]),
    ) -> Result<Self, Fault> {
        let mut rows = Self::empty(device, dtype, count, shape)?;
        rows.write(write).map(|()| rows)
    }

    /// Replaces the bytes of a contiguous batch, in one transfer.
    pub fn write(&mut self, write: impl FnOnce(&mut [u8])) -> Result<(), Fault> {
        if self.bytes() == 0 {
            return Ok(());
        }
        let staging =
            self.host.is_null().then(|| Self::pinned(self.dtype, self.count, &self.shape)).transpose()?;
        let start = staging.as_ref().unwrap_or(self).host;
        // SAFETY: either is contiguous, this long and in host memory, and nothing else runs on this thread.
        write(unsafe { slice::from_raw_parts_mut(start, self.bytes()) });
        staging.map_or(Ok(()), |staging| self.copy_from(&staging))
    }

    /// Copies each of these rows out. On a GPU it is one kernel.
    pub(super) fn split(&self, indexes: &[usize]) -> Result<Vec<OwnedRow>, Fault> {
        if self.is_bytes() {
            let copies =
                indexes.iter().map(|&index| HostBytes::copy_of(self.host_row(index)).map(OwnedRow::Host));
            return copies.collect::<Option<_>>().ok_or_else(|| Fault::new("out of memory for a row"));
        }
        let owned = |_| Self::allocate(self.device, self.dtype, 1, &self.shape);
        let owned_rows: Vec<Self> = indexes.iter().map(owned).collect::<Result<_, _>>()?;
        let rows = indexes.iter().map(|&index| self.tensor.f_narrow(0, index as i64, 1));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let sources: Vec<_> = rows.iter().map(Tensor::as_ptr).collect();
        let targets: Vec<_> = owned_rows.iter().map(|owned| owned.tensor.as_ptr()).collect();
        // SAFETY: the two lists are equally long, and their tensors outlive the call.
        unsafe { shim::stepserve_copy_each(targets.as_ptr(), sources.as_ptr(), targets.len()) }.check()?;
        Ok(owned_rows.into_iter().map(|rows| OwnedRow::Batch(Box::new(rows))).collect())
    }

    /// Takes a program's result, whose rows lie along `batch_axis`. The error says what came instead.
    pub fn from_result(device: Device, output: Output, batch_axis: usize) -> Result<Self, Fault> {
        let Output { tensor, exclusive } = output;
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
        // A view, so that an output that is fed back keeps the program's own layout.
        let tensor = if batch_axis == 0 { tensor } else { tensor.f_movedim(batch_axis as i64, 0)? };
        let tensor =
            if tensor.device() == device.to_tch() { tensor } else { tensor.f_to_device(device.to_tch())? };
        Ok(Self { exclusive, ..Self::measure(tensor, device.to_tch(), dtype) })
    }

    /// Takes a new tensor that was computed from this batch, and casts it.
    pub fn derived(&self, tensor: Tensor, dtype: DType) -> Result<Self, Fault> {
        Ok(Self::measure(tensor.f_to_kind(kind(dtype)?)?, self.device, dtype))
    }

    /// A program's argument, with its rows along `batch_axis`. One that it may write into is shared with nothing.
    pub fn into_argument(self, batch_axis: usize, writable: bool) -> Result<Tensor, Fault> {
        if batch_axis == 0 && writable && !self.exclusive {
            return Ok(self.copy()?.tensor);
        }
        let mut sizes: Sizes = self.shape.iter().map(|&size| size as i64).collect();
        sizes.insert(batch_axis, self.count as i64);
        let moved =
            if batch_axis == 0 { self.tensor } else { self.tensor.f_movedim(0, batch_axis as i64)? };
        if !moved.is_contiguous() || writable && !self.exclusive {
            let mut argument = Tensor::f_empty(&sizes[..], (kind(self.dtype)?, self.device))?;
            argument.f_copy_(&moved)?;
            return Ok(argument);
        }
        if sizes.iter().all(|&size| size > 1) {
            return Ok(moved);
        }
        // A contiguous tensor may have any stride along an axis of length one, but AOTInductor takes only the usual.
        let mut strides = Sizes::from_elem(1, sizes.len());
        for axis in (1..sizes.len()).rev() {
            strides[axis - 1] = strides[axis] * sizes[axis].max(1);
        }
        if moved.stride() == strides[..] {
            return Ok(moved);
        }
        Ok(moved.f_as_strided(&sizes[..], &strides[..], None)?)
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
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

    pub fn bytes(&self) -> usize {
        self.count * self.row_bytes
    }

    /// Whether it fills its memory, and no program or other state can write there.
    pub fn is_exclusive(&self) -> bool {
        self.exclusive
    }

    /// Another handle on the same memory.
    pub fn share(&self) -> Self {
        Self { tensor: self.tensor.shallow_clone(), shape: self.shape.clone(), exclusive: false, ..*self }
    }

    /// As `share`, but it is the new handle that may be kept as state.
    pub fn hand_over(&mut self) -> Self {
        Self { exclusive: std::mem::take(&mut self.exclusive), ..self.share() }
    }

    pub fn copy(&self) -> Result<Self, Fault> {
        let mut copy = Self::allocate(self.device, self.dtype, self.count, &self.shape)?;
        if self.host.is_null() || self.bytes() > LARGEST_BYTE_COPY {
            return copy.copy_from(self).map(|()| copy);
        }
        // SAFETY: both are contiguous, this long and in host memory, and the copy is new.
        unsafe { ptr::copy_nonoverlapping(self.host, copy.host, self.bytes()) };
        Ok(copy)
    }

    pub fn copy_from(&mut self, source: &Self) -> Result<(), Fault> {
        // SAFETY: both handles are live.
        unsafe { shim::stepserve_queue_copy(self.tensor.as_ptr(), source.tensor.as_ptr()) }.check()
    }

    /// A view of some of its rows.
    pub fn range(&self, rows: Range<usize>) -> Result<Self, Fault> {
        let tensor = self.tensor.f_narrow(0, rows.start as i64, rows.len() as i64)?;
        let view = Self::wrap(tensor, self.device, self.dtype, rows.len(), self.shape.clone());
        Ok(Self { exclusive: false, ..view })
    }

    /// A view of the bytes from `offset` on as another batch. This one's rows must be single bytes.
    pub fn part(&self, offset: usize, dtype: DType, count: usize, shape: &[usize]) -> Result<Self, Fault> {
        let bytes = self.range(offset..offset + count * bytes_of(dtype, shape))?;
        let tensor = bytes.tensor.f_view_dtype(kind(dtype)?)?.f_view(&sizes(count, shape)[..])?;
        Ok(Self { exclusive: false, ..Self::wrap(tensor, self.device, dtype, count, shape.into()) })
    }

    /// Appends each row of `newest` along `axis` of a row, and drops as much from its start.
    pub fn slid(&self, axis: usize, newest: &Self) -> Result<Self, Fault> {
        let (length, axis) = (self.shape[axis] as i64, axis as i64 + 1);
        let mut added = newest.tensor.shallow_clone();
        if newest.shape.len() < self.shape.len() {
            added = added.f_unsqueeze(axis)?;
        }
        let offered = added.size()[axis as usize];
        let taken = offered.min(length);
        let parts = [
            self.tensor.f_narrow(axis, taken, length - taken)?,
            added.f_narrow(axis, offered - taken, taken)?,
        ];
        Ok(Self::measure(Tensor::f_cat(&parts, axis)?, self.device, self.dtype))
    }

    /// Grows each row to `shape`, which is nowhere smaller, with copies of the element `fill`.
    pub fn padded(&self, shape: &[usize], fill: &[u8], at_start: bool) -> Result<Self, Fault> {
        let fill = match self.dtype.read(fill).next().expect("the padding is one element") {
            Number::Int(whole) => scalar(whole as i64)?,
            Number::Float(float) => scalar(float)?,
        };
        let tensor = self.sibling(self.dtype, shape)?.tensor.f_fill_tensor_(&fill)?;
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

    /// Queues a copy of this batch, which is in pinned memory, to a GPU.
    pub fn upload(&self, device: Device) -> Result<Self, Fault> {
        let mut copy = Self::empty(device, self.dtype, self.count, &self.shape)?;
        copy.copy_from(self).map(|()| copy)
    }

    /// From a GPU, the bytes are there only once the device has been synchronised. A CPU copies nothing.
    pub fn download(&self) -> Result<HostRows, Fault> {
        if self.is_bytes() {
            return Ok(HostRows(self.share()));
        }
        if self.device == tch::Device::Cpu {
            return self.copy().map(HostRows);
        }
        let mut staging = Self::pinned(self.dtype, self.count, &self.shape)?;
        staging.copy_from(self).map(|()| HostRows(staging))
    }

    pub(super) fn locate(&self, index: usize) -> Location<'_> {
        if self.is_bytes() { Location::Host(self.host_row(index)) } else { Location::Batch(self, index) }
    }

    /// Whether the host can read it without a copy.
    fn is_bytes(&self) -> bool {
        !self.host.is_null() || self.bytes() == 0
    }

    fn host_row(&self, index: usize) -> &[u8] {
        if self.row_bytes == 0 {
            return &[];
        }
        assert!(index < self.count && !self.host.is_null());
        // SAFETY: the tensor is contiguous and in host memory, and no program runs while a step reads it.
        unsafe { slice::from_raw_parts(self.host.add(index * self.row_bytes), self.row_bytes) }
    }
}

/// A batch that can be read as bytes.
pub struct HostRows(Rows);

impl HostRows {
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    pub fn row(&self, index: usize) -> &[u8] {
        self.0.host_row(index)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::RowSource;
    use super::*;

    const CPU: Device = Device::PLAIN_CPU;

    pub fn batch(shape: &[usize], rows: &[&[u8]]) -> Rows {
        Rows::gather(CPU, DType::U8, shape, &rows.iter().map(|row| RowSource::Host(row)).collect::<Vec<_>>())
            .unwrap()
    }

    pub fn read(rows: &Rows) -> Vec<Vec<u8>> {
        let host = rows.download().unwrap();
        (0..rows.count()).map(|index| host.row(index).to_vec()).collect()
    }

    #[test]
    fn bytes_and_rows_of_a_strided_batch_are_gathered_in_order() {
        let strided = batch(&[2], &[&[3, 5], &[4, 6]]).tensor.transpose(0, 1);
        let strided = Rows::measure(strided, tch::Device::Cpu, DType::U8);
        let group = crate::torch::StateStore::new(CPU, ("gather", 1)).borrow(strided, 2);
        let [first, second] = [0, 1].map(|index| group.claim(index));
        let sources = [
            RowSource::Row(&second),
            RowSource::Host(&[7, 8]),
            RowSource::Row(&first),
            RowSource::Host(&[9, 0]),
        ];
        let gathered = Rows::gather(CPU, DType::U8, &[2], &sources).unwrap();
        assert_eq!(read(&gathered), [[5, 6], [7, 8], [3, 4], [9, 0]]);
    }

    #[test]
    fn a_row_of_the_wrong_length_is_refused() {
        assert!(Rows::gather(CPU, DType::F32, &[2], &[RowSource::Host(&[0; 7])]).is_err());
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
