//! A tensor's entry in the header.

use std::io::Read;

use super::reader::Reader;

const MAX_DIMENSIONS: u32 = 4;

/// ggml's types, as (id, name, weights in a block, bytes in a block). Those that no back end runs are here too, so
/// that they can be refused by name.
const TYPES: &[(u32, &str, u64, u64)] = &[
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (9, "Q8_1", 32, 36),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (15, "Q8_K", 256, 292),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (24, "I8", 1, 1),
    (25, "I16", 1, 2),
    (26, "I32", 1, 4),
    (27, "I64", 1, 8),
    (28, "F64", 1, 8),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (34, "TQ1_0", 256, 54),
    (35, "TQ2_0", 256, 66),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
    (41, "Q1_0", 128, 18),
];

#[derive(Debug, Clone, PartialEq)]
pub struct TensorInfo {
    /// In PyTorch's order, which is the reverse of the file's.
    pub shape: Vec<usize>,
    /// ggml's name for the type, such as `Q4_K`.
    pub type_name: &'static str,
    /// From the file's start.
    pub offset: u64,
    pub bytes: u64,
}

impl TensorInfo {
    /// Its `offset` still counts from the end of the header.
    pub(super) fn read(reader: &mut Reader<impl Read>) -> Result<Self, String> {
        let dimensions = reader.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(format!("damaged: expected at most {MAX_DIMENSIONS} dimensions, got {dimensions}"));
        }
        let mut sizes = (0..dimensions).map(|_| reader.u64()).collect::<Result<Vec<_>, _>>()?;
        sizes.reverse();
        let (type_id, offset) = (reader.u32()?, reader.u64()?);
        let &(_, type_name, block_len, block_bytes) = TYPES
            .iter()
            .find(|(id, ..)| *id == type_id)
            .ok_or_else(|| format!("the type with the number {type_id} is not supported"))?;
        let row = sizes.last().copied().unwrap_or(1);
        if !row.is_multiple_of(block_len) {
            return Err(format!(
                "damaged: expected rows of whole {type_name} blocks of {block_len}, got {row}"
            ));
        }
        // Sizes of zero are left out, so that no product of some of the sizes can overflow either.
        if sizes.iter().try_fold(block_bytes, |bytes, &size| bytes.checked_mul(size.max(1))).is_none() {
            return Err(format!("damaged: the shape {sizes:?} is too large"));
        }
        let bytes = sizes.iter().product::<u64>() / block_len * block_bytes;
        let shape = sizes.into_iter().map(|size| size as usize).collect();
        Ok(Self { shape, type_name, offset, bytes })
    }
}
