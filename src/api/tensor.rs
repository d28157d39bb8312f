//! A tensor in host memory whose byte length is known to match its shape.

use bytes::Bytes;
use smallvec::SmallVec;

use super::{DType, Number, Result, invalid};

pub type Shape = SmallVec<[usize; 6]>;

/// `None` if the product of the non-zero sizes overflows an `i64`. Even an empty tensor has strides.
pub fn element_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1i64, |product, &size| product.checked_mul(size.max(1).try_into().ok()?))?;
    Some(shape.iter().product())
}

/// Row-major, little-endian and unpadded. Cloning shares the data.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    data: Bytes,
}

impl Tensor {
    pub fn new(dtype: DType, shape: Shape, data: Bytes) -> Result<Self> {
        let count = element_count(&shape);
        let Some(expected) = count.and_then(|count| count.checked_mul(dtype.size())) else {
            return Err(invalid!("shape {shape:?} has too many elements"));
        };
        if dtype == DType::Bytes {
            let mut rest = &data[..];
            let found = std::iter::from_fn(|| next_string(&mut rest)).count();
            if Some(found) != count || !rest.is_empty() {
                return Err(invalid!(
                    "its {} bytes are not length-prefixed strings of shape {shape:?}",
                    data.len()
                ));
            }
        } else if data.len() != expected {
            return Err(invalid!("expected {expected} bytes for {dtype} {shape:?}, got {}", data.len()));
        }
        // Any other byte is undefined behaviour in libtorch's kernels.
        if let Some(byte) = (dtype == DType::Bool).then(|| data.iter().find(|&&byte| byte > 1)).flatten() {
            return Err(invalid!("expected BOOL bytes of 0 or 1, got {byte}"));
        }
        Ok(Self { dtype, shape, data })
    }

    pub fn from_numbers(
        dtype: DType,
        shape: Shape,
        numbers: impl IntoIterator<Item = Number>,
    ) -> Result<Self> {
        let numbers = numbers.into_iter();
        let mut data = Vec::with_capacity(numbers.size_hint().0 * dtype.size());
        for number in numbers {
            dtype.write(number, &mut data).ok_or_else(|| invalid!("{number} does not fit {dtype}"))?;
        }
        Self::new(dtype, shape, data.into())
    }

    pub fn from_strings(shape: Shape, strings: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self> {
        let mut data = Vec::new();
        for string in strings {
            data.extend_from_slice(&(string.as_ref().len() as u32).to_le_bytes());
            data.extend_from_slice(string.as_ref());
        }
        Self::new(DType::Bytes, shape, data.into())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn data(&self) -> &[u8] {
        &self.data
    }

    pub fn into_data(self) -> Bytes {
        self.data
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> {
        self.dtype.read(&self.data)
    }

    /// The elements of a `Bytes` tensor.
    pub fn strings(&self) -> impl Iterator<Item = &[u8]> {
        Self::strings_in(&self.data)
    }

    /// Those in the raw bytes of a tensor, or in a tail of them that begins with an element.
    pub fn strings_in(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
        std::iter::from_fn(move || next_string(&mut rest))
    }

    /// Floats may be rounded. Any other change of value is an error.
    pub fn converted(self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            Ok(self)
        } else {
            Self::from_numbers(dtype, self.shape.clone(), self.numbers())
        }
    }

    pub fn reshaped(self, shape: Shape) -> Result<Self> {
        Self::new(self.dtype, shape, self.data)
    }

    /// Grows each axis to `shape`, which is nowhere smaller, with copies of the element `fill`.
    pub fn padded(&self, shape: Shape, fill: &[u8], at_start: bool) -> Self {
        let mut data = fill.repeat(shape.iter().product());
        if !self.data.is_empty() {
            copy_block(&self.data, &self.shape, &mut data, &shape, at_start);
        }
        Self { dtype: self.dtype, shape, data: data.into() }
    }
}

/// Copies a block into the first corner of a larger one, or the last when the padding goes `at_start`.
fn copy_block(source: &[u8], source_shape: &[usize], target: &mut [u8], shape: &[usize], at_start: bool) {
    if source_shape.iter().skip(1).eq(shape.iter().skip(1)) {
        let offset = if at_start { target.len() - source.len() } else { 0 };
        return target[offset..][..source.len()].copy_from_slice(source);
    }
    let skipped = if at_start { shape[0] - source_shape[0] } else { 0 };
    let targets = target.chunks_exact_mut(target.len() / shape[0]).skip(skipped);
    for (source, target) in source.chunks_exact(source.len() / source_shape[0]).zip(targets) {
        copy_block(source, &source_shape[1..], target, &shape[1..], at_start);
    }
}

fn next_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = data.split_first_chunk()?;
    let (string, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *data = rest;
    Some(string)
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    #[test]
    fn byte_length_must_match_the_shape() {
        let new = |shape: Shape, bytes| Tensor::new(DType::F32, shape, vec![0; bytes].into());
        assert!(new(smallvec![2, 3], 24).is_ok());
        assert!(new(smallvec![2, 3], 23).unwrap_err().to_string().contains("expected 24 bytes"));
        assert!(new(smallvec![1 << 32, 1 << 32], 0).unwrap_err().to_string().contains("too many"));
        assert!(new(smallvec![0, 1 << 32, 1 << 32], 0).unwrap_err().to_string().contains("too many"));
        assert!(new(smallvec![1 << 62], 0).unwrap_err().to_string().contains("too many"));
    }

    #[test]
    fn strings_must_fill_their_bytes_exactly() {
        let new = |data: &'static [u8]| Tensor::new(DType::Bytes, smallvec![1], data.into());
        assert!(new(b"\x02\0\0\0hi").is_ok());
        assert!(new(b"\x03\0\0\0hi").is_err());
        assert!(new(b"\x01\0\0\0hi").is_err());
    }

    #[test]
    fn padding_fills_either_side_of_every_axis() {
        let tensor = Tensor::new(DType::U8, smallvec![2, 2], vec![1, 2, 3, 4].into()).unwrap();
        assert_eq!(tensor.padded(smallvec![3, 3], &[9], false).data(), [1, 2, 9, 3, 4, 9, 9, 9, 9]);
        assert_eq!(tensor.padded(smallvec![3, 3], &[9], true).data(), [9, 9, 9, 9, 1, 2, 9, 3, 4]);
        assert_eq!(tensor.padded(smallvec![3, 2], &[9], true).data(), [9, 9, 1, 2, 3, 4]);
    }
}
