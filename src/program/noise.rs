//! The values of inputs with `fill`. The noise is a stored format: docs/manifest.md specifies it, and
//! a seed must give the same numbers in every release and on every machine.

use std::f64::consts::TAU;

use super::spec::{Fill, Signature};
use crate::api::{DType, Number};

const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// SplitMix64's finaliser.
fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ (word >> 31)
}

fn fnv1a(text: &str) -> u64 {
    text.bytes()
        .fold(0xCBF2_9CE4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3))
}

/// Appends one row. A position that the type cannot hold appends nothing: callers check for that first.
pub fn fill_row(fill: Fill, signature: &Signature, seed: u64, position: u64, data: &mut Vec<u8>) {
    let dtype = signature.dtype;
    let count: usize = signature.shape_near(0).iter().product();
    let key = mix(mix(mix(seed.wrapping_add(GAMMA)) ^ position) ^ fnv1a(&signature.name));
    let uniform = |element: usize, bits: u32| {
        let word = mix(key.wrapping_add((element as u64 + 1).wrapping_mul(GAMMA)));
        (word >> (64 - bits)) as f64 / (1u64 << bits) as f64
    };
    let mut push = |value| _ = dtype.write(value, data);
    match fill {
        Fill::Step => (0..count).for_each(|_| push(Number::Int(position.into()))),
        Fill::Uniform => {
            // No more bits than the type holds, or rounding could reach 1.
            let bits = match dtype {
                DType::BF16 => 8,
                DType::F16 => 11,
                DType::F32 => 24,
                _ => 53,
            };
            (0..count).for_each(|element| push(Number::Float(uniform(element, bits))));
        }
        Fill::Normal => {
            // Box-Muller, by libm's own functions: the system's differ in their last bits.
            let pairs = (0..count).step_by(2).flat_map(|element| {
                let radius = (-2.0 * libm::log(1.0 - uniform(element, 53))).sqrt();
                let (sine, cosine) = libm::sincos(TAU * uniform(element + 1, 53));
                [radius * cosine, radius * sine]
            });
            pairs.take(count).for_each(|value| push(Number::Float(value)));
        }
    }
}
