//! The values of inputs with `fill`. The noise is a stored format: docs/manifest.md specifies it, and
//! a seed must give the same numbers in every release and on every CPU.
//!
//! The host works out one key for each row, and the device makes the row from it.

use std::f64::consts::TAU;
use std::sync::OnceLock;

use tch::{Kind, TchError, Tensor};

use super::spec::{Dim, Fill, Signature};
use crate::api::{DType, Number};
use crate::kernels::{Distribution, GAMMA, MIX_LAST_SHIFT, MIX_ROUNDS, fill_noise, mix, uniform_bits};
use crate::torch::{Device, Fault, NoiseKernel, Rows, scalar};

/// A process uses one GPU at most. `None` where libtorch's operators must make its noise.
static KERNEL: OnceLock<Option<NoiseKernel>> = OnceLock::new();

/// Makes one input's keys. The key of `Fill::Step` is the position itself.
pub struct Keys {
    fill: Fill,
    name_hash: u64,
}

impl Keys {
    pub fn new(fill: Fill, signature: &Signature) -> Self {
        let fnv1a = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3);
        Self { fill, name_hash: signature.name.bytes().fold(0xCBF2_9CE4_8422_2325, fnv1a) }
    }

    pub fn of(&self, seed: u64, position: u64) -> u64 {
        match self.fill {
            Fill::Step => position,
            _ => mix(mix(mix(seed.wrapping_add(GAMMA)) ^ position) ^ self.name_hash),
        }
    }
}

/// Fills `bytes` with a row for each key. A position that the type cannot hold gives zeros: callers check for that.
pub fn write(fill: Fill, signature: &Signature, keys: &[u64], bytes: &mut [u8]) {
    let dtype = signature.dtype;
    match fill {
        Fill::Normal => fill_noise(Distribution::Normal, dtype, keys, bytes),
        Fill::Uniform => fill_noise(Distribution::Uniform, dtype, keys, bytes),
        Fill::Step => {
            for (row, &position) in bytes.chunks_exact_mut(bytes.len() / keys.len()).zip(keys) {
                let element =
                    dtype.encode(Number::Int(position.into())).unwrap_or_else(|| vec![0; dtype.size()]);
                row.chunks_exact_mut(dtype.size()).for_each(|target| target.copy_from_slice(&element));
            }
        }
    }
}

/// Readies a GPU to make noise with our kernel, which must first agree with the CPU.
pub fn prepare_gpu(device: Device) {
    KERNEL.get_or_init(|| {
        let checked = NoiseKernel::compile(device).and_then(|kernel| match agrees(&kernel, device) {
            Ok(true) => Ok(kernel),
            Ok(false) => Err("its results differ from the CPU's".into()),
            Err(fault) => Err(fault.to_string()),
        });
        checked.inspect_err(|cause| tracing::warn!(cause, "making noise slowly, without the GPU kernel")).ok()
    });
}

fn agrees(kernel: &NoiseKernel, device: Device) -> Result<bool, Fault> {
    let (key, width) = (mix(GAMMA), 1001);
    let dims = vec![Dim::Fixed(width)];
    let signature = Signature { name: String::new(), dtype: DType::F32, dims, batch_axis: 0, line: 0 };
    let mut expected = vec![0; signature.least_bytes()];
    write(Fill::Normal, &signature, &[key], &mut expected);
    let keys = Rows::written(device, DType::I64, 1, &[], |bytes| bytes.copy_from_slice(&key.to_le_bytes()))?;
    let got = kernel.fill(&keys, DType::F32, &[width], None)?.download()?;
    device.synchronize()?;
    let mut pairs = DType::F32.read(got.row(0)).zip(DType::F32.read(&expected));
    Ok(pairs.all(|(got, expected)| (got.to_f64() - expected.to_f64()).abs() < 1e-6))
}

/// A row for each of `keys`, on their device.
pub fn expand(fill: Fill, signature: &Signature, keys: &Rows) -> Result<Rows, Fault> {
    let shape = signature.shape_near(0);
    if keys.tensor().device() == tch::Device::Cpu {
        let host = keys.download()?;
        let key = |row| u64::from_le_bytes(host.row(row).try_into().expect("a key has eight bytes"));
        let numbers: Vec<u64> = (0..keys.count()).map(key).collect();
        let mut rows = keys.sibling(signature.dtype, &shape)?;
        return rows.write(|bytes| write(fill, signature, &numbers, bytes)).map(|()| rows);
    }
    if let Some(Some(kernel)) = KERNEL.get().filter(|_| fill != Fill::Step) {
        let bits = (fill == Fill::Uniform).then(|| uniform_bits(signature.dtype));
        return kernel.fill(keys, signature.dtype, &shape, bits);
    }
    let sizes: Vec<i64> = [keys.count()].iter().chain(&shape).map(|&size| size as i64).collect();
    let flat = by_operators(fill, signature, keys.tensor(), shape.iter().product::<usize>() as i64)?;
    keys.derived(flat.f_contiguous()?.f_view(&sizes[..])?, signature.dtype)
}

/// The formula in libtorch's operators, as `[rows, elements]`. Their `log`, `sin` and `cos` may differ in a last bit.
fn by_operators(fill: Fill, signature: &Signature, keys: &Tensor, elements: i64) -> Result<Tensor, TchError> {
    let (keys, options) = (keys.f_unsqueeze(1)?, (Kind::Int64, keys.device()));
    let whole = |number: u64| scalar(number as i64);
    // libtorch's shift keeps the sign.
    let shifted = |word: &Tensor, bits: u32| {
        word.f_bitwise_right_shift(&whole(bits.into())?)?.f_bitwise_and_tensor_(&whole(u64::MAX >> bits)?)
    };
    let uniform = |first: u64, stride: u64, count: i64, bits: u32| {
        let from_one = Tensor::f_ones([count], options)?.f_cumsum(0, Kind::Int64)?;
        let counters = from_one.f_mul(&whole(stride)?)?.f_sub_(&whole(stride - 1 - first)?)?;
        let mut word = keys.f_add(&counters.f_mul(&whole(GAMMA)?)?)?;
        for (shift, factor) in MIX_ROUNDS {
            word = shifted(&word, shift)?.f_bitwise_xor_tensor_(&word)?.f_mul_(&whole(factor)?)?;
        }
        word = shifted(&word, MIX_LAST_SHIFT)?.f_bitwise_xor_tensor_(&word)?;
        shifted(&word, 64 - bits)?.f_to_kind(Kind::Double)?.f_mul_(&scalar(0.5f64.powi(bits as i32))?)
    };
    match fill {
        Fill::Step => keys.f_repeat([1, elements]),
        Fill::Uniform => uniform(0, 1, elements, uniform_bits(signature.dtype)),
        Fill::Normal => {
            let pairs = (elements + 1) / 2;
            let radius = uniform(0, 2, pairs, 53)?.f_neg_()?.f_add_(&scalar(1.0)?)?.f_log_()?;
            let radius = radius.f_mul(&scalar(-2.0)?)?.f_sqrt_()?;
            let angle = uniform(1, 2, pairs, 53)?.f_mul_(&scalar(TAU)?)?;
            let halves = [angle.f_cos()?.f_mul_(&radius)?, angle.f_sin()?.f_mul_(&radius)?];
            Tensor::f_stack(&halves, 2)?.f_flatten(1, 2)?.f_narrow(1, 0, elements)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_operators_that_a_gpu_uses_agree_with_the_kernel() {
        let (dims, keys) = (vec![Dim::Fixed(1001)], [0, 1 << 63, 0x1234_5678_9ABC_DEF0]);
        let signature = Signature { name: "noise".into(), dtype: DType::F32, dims, batch_axis: 0, line: 0 };
        for fill in [Fill::Uniform, Fill::Normal] {
            let mut bytes = vec![0; 3 * 1001 * 4];
            write(fill, &signature, &keys, &mut bytes);
            let expected = Tensor::from_data_size(&bytes, &[3, 1001], Kind::Float);
            let got = by_operators(fill, &signature, &Tensor::from_slice(&keys.map(|key| key as i64)), 1001);
            assert!(got.unwrap().to_kind(Kind::Float).allclose(&expected, 2e-7, 0.0, false), "{fill:?}");
        }
    }
}
