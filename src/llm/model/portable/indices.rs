//! Indices as tensors on the device.

use tch::{Device, TchError, Tensor};

use crate::kernels::Slot;
use crate::llm::model::{PAGE_TOKENS, Segment};

pub fn slot_index(segment: &Segment, position: usize) -> usize {
    let Slot { page, token } = segment.slot(position);
    page as usize * PAGE_TOKENS + token
}

pub fn upload(indices: impl Iterator<Item = usize>, device: Device) -> Result<Tensor, TchError> {
    Tensor::f_from_slice(&indices.map(|index| index as i64).collect::<Vec<_>>())?.f_to_device(device)
}
