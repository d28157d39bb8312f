//! CPU vector kernels over slices, for language models, noise and small batches of step programs.
//! See `docs/kernels.md`.
//!
//! Every output is computed in one fixed order of operations, so its bits depend neither on the other rows
//! of a call nor on the thread count or instruction set.
//!
//! The functions here are safe: they panic when sizes disagree, which is a bug in the caller.

#![allow(unsafe_code)]

mod attention;
#[cfg(target_arch = "x86_64")]
mod blas;
mod cache;
mod convert;
mod element;
mod epilogue;
#[cfg(target_arch = "x86_64")]
mod linear;
pub mod logits;
mod math;
mod matrix;
mod memory;
mod noise;
mod openmp;
mod pool;
mod product;
mod quantized;
mod ranks;
mod rows;
mod rowwise;
mod simd;
mod tile;
mod weight_type;

pub use attention::{Queries, Scoring};
pub use cache::{CacheShape, KvCache, PAGE_TOKENS, Slot};
pub use convert::Quantization;
pub use epilogue::Epilogue;
pub use matrix::Matrix;
pub use memory::{Arena, Buffer};
pub use noise::{Distribution, GAMMA, MIX_LAST_SHIFT, MIX_ROUNDS, fill_noise, mix, uniform_bits};
pub use ranks::{MOST_RANKED_MEMBERS, select_ranks};
pub use rows::{Rows, RowsMut};
pub use rowwise::Norm;
pub use simd::Isa;
pub use weight_type::WeightType;

/// Leaves all of a step program's arithmetic to libtorch from now on.
pub fn leave_programs_alone() {
    #[cfg(target_arch = "x86_64")]
    blas::WANTED.store(false, std::sync::atomic::Ordering::Relaxed);
}

/// An instruction set and the threads that run it. The kernels are its methods.
pub struct Cpu {
    isa: Isa,
    pool: pool::ThreadPool,
    rounded: quantized::RoundedInputs,
}

impl Cpu {
    /// `threads` includes the calling thread.
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: pool::ThreadPool::new(threads)?, rounded: Default::default() })
    }
}

#[cfg(test)]
mod testing {
    use super::{Cpu, Isa};

    pub fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
    }

    /// Set-ups that must all give the same bits.
    pub fn cpus() -> Vec<Cpu> {
        let setups = Isa::available().map(|isa| (isa, 1)).chain([(Isa::best(), 3)]);
        setups.map(|(isa, threads)| Cpu::new(isa, threads).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
        assert_eq!(got.len(), expected.len());
        for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
            assert!((got - expected).abs() <= tolerance, "element {index}: expected {expected}, got {got}");
        }
    }
}
