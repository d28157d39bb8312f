//! Finds the first element outside a range, at the speed of memory.

use half::{bf16, f16};

use super::{DType, Number};

/// Each block is tested without a branch, which the compiler turns into vector instructions.
const BLOCK_BYTES: usize = 4096;

impl DType {
    /// The first element of `data` that is not from `low` to `high`. NaN is outside, unless `allows_nan`.
    pub fn first_outside(
        self,
        data: &[u8],
        (low, high): (Number, Number),
        allows_nan: bool,
    ) -> Option<Number> {
        let allowed = |value: &Number| (low..=high).contains(value) || allows_nan && value.is_nan();
        // The quick test may reject a valid block, but never accepts an invalid one.
        let suspect_blocks =
            data.chunks(BLOCK_BYTES).filter(|block| !self.is_inside(block, low, high, allows_nan));
        suspect_blocks.flat_map(|block| self.read(block)).find(|value| !allowed(value))
    }

    fn is_inside(self, block: &[u8], low: Number, high: Number, allows_nan: bool) -> bool {
        let (least, most) = (low.to_f64(), high.to_f64());
        if least.is_nan() || most.is_nan() {
            return false;
        }
        macro_rules! integers {
            ($type:ty) => {{
                let low = low.to_whole().unwrap_or(least.ceil() as i128).max(<$type>::MIN.into());
                let high = high.to_whole().unwrap_or(most.floor() as i128).min(<$type>::MAX.into());
                let (Ok(low), Ok(high)) = (<$type>::try_from(low), <$type>::try_from(high)) else {
                    return false;
                };
                all(block, |bytes| {
                    let value = <$type>::from_le_bytes(bytes);
                    (low <= value) & (value <= high)
                })
            }};
        }
        macro_rules! halves {
            ($type:ty) => {{
                let (low, high) = (<$type>::from_f64(least), <$type>::from_f64(most));
                let low = sort_key(low.to_bits()).saturating_add((low.to_f64() < least).into());
                let high = sort_key(high.to_bits()).saturating_sub((high.to_f64() > most).into());
                let infinity = sort_key(<$type>::INFINITY.to_bits());
                all(block, |bytes| {
                    let value = sort_key(u16::from_le_bytes(bytes));
                    (low <= value) & (value <= high) | allows_nan & (value.abs() > infinity)
                })
            }};
        }
        match self {
            Self::Bool | Self::U8 => integers!(u8),
            Self::U16 => integers!(u16),
            Self::U32 | Self::Bytes => integers!(u32),
            Self::U64 => integers!(u64),
            Self::I8 => integers!(i8),
            Self::I16 => integers!(i16),
            Self::I32 => integers!(i32),
            Self::I64 => integers!(i64),
            Self::F16 => halves!(f16),
            Self::BF16 => halves!(bf16),
            Self::F32 => {
                let (low, high) = (least as f32, most as f32);
                let low = if f64::from(low) < least { low.next_up() } else { low };
                let high = if f64::from(high) > most { high.next_down() } else { high };
                all(block, |bytes| {
                    let value = f32::from_le_bytes(bytes);
                    (low <= value) & (value <= high) | allows_nan & value.is_nan()
                })
            }
            Self::F64 => all(block, |bytes| {
                let value = f64::from_le_bytes(bytes);
                (least <= value) & (value <= most) | allows_nan & value.is_nan()
            }),
        }
    }
}

fn all<const SIZE: usize>(block: &[u8], test: impl Fn([u8; SIZE]) -> bool) -> bool {
    block.as_chunks().0.iter().fold(true, |all, &element| all & test(element))
}

/// Maps the bits of a 16-bit float to an integer that sorts the same way.
fn sort_key(bits: u16) -> i16 {
    let magnitude = (bits & 0x7FFF) as i16;
    if bits >> 15 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_test_agrees_with_exact_comparison_around_every_bound() {
        let floats =
            [f64::NEG_INFINITY, -1e300, -70000.0, -1.5, -0.1, -0.0, 1e-50, 0.1, 1.0, 255.5, 1e19, 1e300];
        let integers = [i64::MIN.into(), -129, -1, 0, 2049, (1 << 53) + 1, u64::MAX.into()];
        let bounds: Vec<_> = floats.map(Number::Float).into_iter().chain(integers.map(Number::Int)).collect();
        for dtype in DType::all().filter(|dtype| dtype.is_float() || dtype.is_integer()) {
            let specials = [f64::NAN, f64::INFINITY].map(Number::Float);
            let near = bounds.iter().flat_map(|bound| [*bound, Number::Int(bound.to_f64() as i128)]);
            let elements =
                near.chain(specials).filter_map(|number| dtype.encode(number)).flat_map(|element| {
                    let bits = element.iter().rfold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
                    [-1, 0, 1]
                        .map(|step| bits.wrapping_add_signed(step).to_le_bytes()[..dtype.size()].to_vec())
                });
            for element in elements {
                let value = dtype.read(&element).next().unwrap();
                for (&low, &high) in bounds.iter().flat_map(|low| bounds.iter().map(move |high| (low, high)))
                {
                    for allows_nan in [false, true] {
                        let exact = (low..=high).contains(&value) || allows_nan && value.is_nan();
                        let quick = dtype.is_inside(&element, low, high, allows_nan);
                        // Past 2^53, an integer and a float compare only roughly.
                        let is_rough = dtype.is_integer() && value.to_f64().abs() >= 2f64.powi(53);
                        assert!(quick == exact || exact && is_rough, "{dtype} {value} in {low} to {high}");
                    }
                }
            }
        }
    }

    #[test]
    fn the_first_outlier_is_found_in_any_block() {
        let mut data = vec![1; 3 * BLOCK_BYTES + 5];
        let range = (Number::Int(0), Number::Int(1));
        assert_eq!(DType::U8.first_outside(&data, range, false), None);
        for (index, value) in [(3 * BLOCK_BYTES + 4, 2), (BLOCK_BYTES, 3), (BLOCK_BYTES - 1, 4)] {
            data[index] = value;
            assert_eq!(DType::U8.first_outside(&data, range, false), Some(Number::Int(value.into())));
        }
    }
}
