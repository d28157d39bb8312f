//! NumPy's `.npy` files. npyz reads and writes the header; the data is already in our layout.

use npyz::{Endianness, NpyHeader, Order, TypeChar, WriterBuilder};

use super::{DType, Result, Shape, Tensor, invalid, quoted};

const MAGIC: &[u8] = b"\x93NUMPY";
/// Room for NumPy's 64 dimensions, and its padding.
const MAX_HEADER_BYTES: usize = 1024;

/// Reads a numeric array of either byte order and either memory order.
pub fn read(file: &[u8]) -> Result<Tensor> {
    let text = header_text(file)?;
    let shown = || quoted(String::from_utf8_lossy(text).trim());
    let unsupported = || invalid!("expected an array of numbers or bools, got {}", shown());
    // A plain array has a dict and a tuple. npyz's time doubles with each further level of brackets.
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > 2 {
        return Err(unsupported());
    }
    let mut data = file;
    let header =
        NpyHeader::from_reader(&mut data).map_err(|_| invalid!("its .npy header is damaged: {}", shown()))?;
    let npyz::DType::Plain(element) = header.dtype() else { return Err(unsupported()) };
    let dtype = DType::all()
        .find(|&dtype| {
            type_char(dtype) == Some(element.type_char()) && element.num_bytes() == Some(dtype.size())
        })
        .ok_or_else(unsupported)?;

    let mut data = data.to_vec();
    if element.endianness() == Endianness::Big {
        data.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let shape: Shape = header.shape().iter().map(|&size| size as usize).collect();
    let tensor = Tensor::new(dtype, shape, data.into())?;
    match header.order() {
        Order::C => Ok(tensor),
        Order::Fortran => from_column_major(&tensor),
    }
}

/// Checks the header's length before npyz sees it, since npyz would allocate whatever the file states.
fn header_text(file: &[u8]) -> Result<&[u8]> {
    let (bytes, rest) = match file.strip_prefix(MAGIC) {
        Some(&[1, 0, a, b, ref rest @ ..]) => (u16::from_le_bytes([a, b]).into(), rest),
        Some(&[2 | 3, 0, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => return Err(invalid!("not a .npy file of version 1, 2 or 3")),
    };
    if bytes > MAX_HEADER_BYTES {
        return Err(invalid!(
            "expected the .npy header of an array of numbers or bools, got one of {bytes} bytes"
        ));
    }
    rest.get(..bytes).ok_or_else(|| invalid!("it is cut short inside its .npy header"))
}

/// NumPy has no bfloat16, so that is written as float32, which holds it exactly.
pub fn write(tensor: &Tensor) -> Result<Vec<u8>> {
    fn save<T: npyz::AutoSerialize>(
        tensor: &Tensor,
        from_bytes: impl Fn(&[u8]) -> T,
    ) -> std::io::Result<Vec<u8>> {
        let mut file = Vec::new();
        let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
        let mut writer =
            npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut file).begin_nd()?;
        writer.extend(tensor.data().chunks_exact(tensor.dtype().size()).map(from_bytes))?;
        writer.finish()?;
        Ok(file)
    }
    macro_rules! save_as {
        ($type:ty) => {
            save(tensor, |bytes| {
                <$type>::from_le_bytes(bytes.try_into().expect("chunks have the type's size"))
            })
        };
    }
    match tensor.dtype() {
        DType::Bool => save(tensor, |bytes| bytes[0] == 1),
        DType::U8 => save_as!(u8),
        DType::U16 => save_as!(u16),
        DType::U32 => save_as!(u32),
        DType::U64 => save_as!(u64),
        DType::I8 => save_as!(i8),
        DType::I16 => save_as!(i16),
        DType::I32 => save_as!(i32),
        DType::I64 => save_as!(i64),
        DType::F16 => save_as!(half::f16),
        DType::BF16 => save(tensor, |bytes| half::bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32()),
        DType::F32 => save_as!(f32),
        DType::F64 => save_as!(f64),
        DType::Bytes => return Err(invalid!("strings cannot be saved as .npy")),
    }
    .map_err(|error| invalid!("cannot write .npy: {error}"))
}

fn type_char(dtype: DType) -> Option<TypeChar> {
    match dtype {
        DType::Bool => Some(TypeChar::Bool),
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => Some(TypeChar::Uint),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Some(TypeChar::Int),
        DType::F16 | DType::F32 | DType::F64 => Some(TypeChar::Float),
        DType::BF16 | DType::Bytes => None,
    }
}

fn from_column_major(stored: &Tensor) -> Result<Tensor> {
    let size = stored.dtype().size();
    let mut data = Vec::with_capacity(stored.data().len());
    for mut index in 0..stored.data().len() / size {
        // Peel off the last axis first: it varies fastest in the result, and slowest in the file.
        let mut source = 0;
        for &length in stored.shape().iter().rev() {
            source = source * length + index % length;
            index /= length;
        }
        data.extend_from_slice(&stored.data()[source * size..][..size]);
    }
    Tensor::new(stored.dtype(), stored.shape().into(), data.into())
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;
    use crate::api::Number;

    fn file(header: &str, data: &[u8]) -> Vec<u8> {
        [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
    }

    #[test]
    fn every_numpy_type_survives_a_round_trip() {
        for dtype in DType::all().filter(|&dtype| type_char(dtype).is_some()) {
            let tensor = Tensor::from_numbers(dtype, smallvec![3, 1], [1, 0, 1].map(Number::Int)).unwrap();
            assert_eq!(read(&write(&tensor).unwrap()), Ok(tensor));
        }
    }

    #[test]
    fn big_endian_fortran_order_is_put_right() {
        let header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
        let tensor = read(&file(header, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6])).unwrap();
        assert_eq!(tensor.numbers().collect::<Vec<_>>(), [1, 2, 3, 4, 5, 6].map(Number::Int));
    }

    #[test]
    fn a_header_is_refused_at_once_whatever_its_stated_length_or_depth() {
        let refusal = |file: &[u8]| read(file).unwrap_err().to_string();
        assert!(refusal(b"\x93NUMPY\x02\0\xff\xff\xff\xff").contains("4294967295 bytes"));
        assert!(refusal(&file(&format!("{{'shape': {}", "(".repeat(100)), &[])).contains("numbers or bools"));
        assert_eq!(refusal(&file("{'shape'\n", &[])), "its .npy header is damaged: `{'shape'`");
    }

    #[test]
    fn truncated_and_pickled_arrays_are_refused() {
        let short = file("{'descr': '<f4', 'fortran_order': False, 'shape': (2,), }\n", &[0; 7]);
        assert!(read(&short).unwrap_err().to_string().contains("expected 8 bytes"));
        assert!(read(&file("{'descr': '|O', 'fortran_order': False, 'shape': (1,), }\n", &[0; 8])).is_err());
    }
}
