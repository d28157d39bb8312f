//! Stored weights to floats, and floats to the two quantised types that can be made at load.

use std::str::FromStr;

use half::{bf16, f16};

use super::element::Element;
use super::quantized;
use super::weight_type::WeightType;

impl WeightType {
    /// Widens little-endian blocks of this type.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => f32::decode(bytes).collect(),
            Self::F16 => f16::decode(bytes).map(f32::from).collect(),
            Self::Bf16 => bf16::decode(bytes).map(f32::from).collect(),
            _ => quantized::decode(self, bytes),
        }
    }
}

/// A type that needs no search for its scales. Each rounds exactly as ggml does, and so gives the same blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Q8_0,
    Q4_0,
}

impl FromStr for Quantization {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_named = |choice: &Self| choice.weight_type().to_string().eq_ignore_ascii_case(text);
        [Self::Q8_0, Self::Q4_0].into_iter().find(is_named).ok_or("expected q8_0 or q4_0")
    }
}

type Block = [f32; WeightType::Q8_0.block_len()];

impl Quantization {
    pub fn weight_type(self) -> WeightType {
        match self {
            Self::Q8_0 => WeightType::Q8_0,
            Self::Q4_0 => WeightType::Q4_0,
        }
    }

    /// `weights` are whole blocks.
    pub fn encode(self, weights: &[f32]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.weight_type().bytes(weights.len()));
        let (blocks, []) = weights.as_chunks() else {
            panic!("{} weights aren't whole blocks", weights.len())
        };
        for block in blocks {
            let scale = extreme(block).map_or(f32::NAN, |extreme| match self {
                Self::Q8_0 => extreme.abs() / 127.0,
                Self::Q4_0 => extreme / -8.0,
            });
            let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
            bytes.extend(f16::from_f32(scale).to_le_bytes());
            match self {
                Self::Q8_0 => bytes.extend(block.map(|weight| round(weight * inverse) as u8)),
                Self::Q4_0 => {
                    let codes = block.map(|weight| ((weight * inverse + 8.5) as u8).min(15));
                    let (low, high) = codes.split_at(codes.len() / 2);
                    bytes.extend(low.iter().zip(high).map(|(low, high)| low | high << 4));
                }
            }
        }
        bytes
    }
}

/// The first weight of the greatest magnitude. `None` if any is NaN, which must not pass for a number.
fn extreme(block: &Block) -> Option<f32> {
    let magnitude = f32::from_bits(block.iter().map(|weight| weight.abs().to_bits()).max()?);
    block.iter().copied().find(|weight| weight.abs() == magnitude)
}

/// `f32::round`, which without SSE4.1 is a library call for each weight.
fn round(value: f32) -> i8 {
    (value + 0.5_f32.next_down().copysign(value)) as i8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{assert_close, random};

    #[test]
    fn quantised_weights_are_within_a_step_of_the_originals() {
        let mut weights = random(&mut fastrand::Rng::with_seed(1), 320);
        weights[..32].fill(0.0);
        for (quantization, step) in [(Quantization::Q8_0, 0.6 / 127.0), (Quantization::Q4_0, 1.0 / 8.0)] {
            assert_close(&quantization.weight_type().decode(&quantization.encode(&weights)), &weights, step);
        }
    }

    #[test]
    fn nan_stays_nan() {
        let mut weights = [0.5; 32];
        weights[7] = f32::NAN;
        for quantization in [Quantization::Q8_0, Quantization::Q4_0] {
            assert!(quantization.weight_type().decode(&quantization.encode(&weights))[7].is_nan());
        }
    }

    #[test]
    fn halves_round_away_from_zero() {
        for half in (-254..=254).map(|halves| halves as f32 / 2.0) {
            for value in [half.next_down(), half, half.next_up()] {
                assert_eq!(round(value), value.round() as i8, "{value}");
            }
        }
    }
}
