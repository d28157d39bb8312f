//! The `sgemm_` that libtorch calls for a step program's products.
//!
//! On AMD's CPUs, MKL packs the weights afresh at every call, which costs a small batch more than its
//! arithmetic. Linear layers with few rows go to [`Linear`] instead, and all else to libtorch's own BLAS.

use std::arch::x86_64::__cpuid;
use std::ffi::c_void;
use std::mem::transmute;
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::linear::Linear;
use super::openmp::{self, find};
use super::rows::{Rows, RowsMut};
use super::simd::{Avx2, Avx512};

/// With more rows than this, MKL is as quick.
static MOST_ROWS: LazyLock<i32> = LazyLock::new(|| {
    // Before Zen 5, AVX-512 does no more arithmetic in a cycle than AVX2.
    let signature = __cpuid(1).eax;
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    if family >= ZEN_5_FAMILY && Avx512::detect().is_some() { 128 } else { 16 }
});
const ZEN_5_FAMILY: u32 = 26;
/// With shorter rows than this, MKL is as quick.
const LEAST_DEPTH: i32 = 64;
/// Less work than this does not repay waking other threads.
const LEAST_SHARED_PRODUCTS: usize = 1 << 18;

pub(super) static WANTED: AtomicBool = AtomicBool::new(true);

/// Fortran passes everything by address.
type Int = *const i32;
type Floats = *const f32;
type Sgemm =
    unsafe extern "C" fn(&u8, &u8, Int, Int, Int, &f32, Floats, Int, Floats, Int, &f32, *mut f32, Int);

static LIBTORCH_SGEMM: LazyLock<Sgemm> = LazyLock::new(|| {
    // SAFETY: this is the function's type in every BLAS, and null is `None`.
    unsafe { transmute::<*mut c_void, Option<Sgemm>>(find(c"sgemm_")) }.expect("libtorch has a BLAS")
});

/// `None` on Intel's CPUs, where MKL has kernels that do not pack.
static AVX2_ON_AMD: LazyLock<Option<Avx2>> =
    LazyLock::new(|| Avx2::detect().filter(|_| __cpuid(0).ebx.to_le_bytes() == *b"Auth"));

/// `c = alpha * op(a) · op(b) + beta * c`, by columns. So for a linear layer, `a` is the weights.
///
/// # Safety
///
/// As for BLAS: the matrices have the sizes given, and `c` overlaps neither of the others.
#[unsafe(no_mangle)]
unsafe extern "C" fn sgemm_(
    op_a: &u8,
    op_b: &u8,
    &m: &i32,
    &n: &i32,
    &k: &i32,
    alpha: &f32,
    a: Floats,
    &a_stride: &i32,
    b: Floats,
    &b_stride: &i32,
    beta: &f32,
    c: *mut f32,
    &c_stride: &i32,
) {
    let is_linear = op_a.eq_ignore_ascii_case(&b't') && op_b.eq_ignore_ascii_case(&b'n') && *alpha == 1.0;
    let is_dense = a_stride == k && (n == 1 || (b_stride, c_stride) == (k, m));
    let is_worthwhile = (1..=*MOST_ROWS).contains(&n) && k >= LEAST_DEPTH && m > 0;
    let [outputs, rows, depth] = [m, n, k].map(|size| size as usize);
    if is_linear
        && is_dense
        && is_worthwhile
        && Linear::fits(outputs, depth)
        && WANTED.load(Ordering::Relaxed)
        && let Some(avx2) = *AVX2_ON_AMD
        && openmp::is_present()
    {
        // SAFETY: the caller's promise, and the matrices have no gaps.
        let (weights, input, out) = unsafe {
            let (weights, input) =
                (slice::from_raw_parts(a, outputs * depth), slice::from_raw_parts(b, rows * depth));
            (weights, input, slice::from_raw_parts_mut(c, rows * outputs))
        };
        let linear = Linear::new(avx2, Rows::new(input, depth), weights, *beta, RowsMut::new(out, outputs));
        let is_large = rows * outputs * depth >= LEAST_SHARED_PRODUCTS;
        // SAFETY: each call has its own `part`.
        return openmp::share(is_large, |part, parts| unsafe { linear.run(part, parts) });
    }
    // SAFETY: the caller's promise.
    unsafe { LIBTORCH_SGEMM(op_a, op_b, &m, &n, &k, alpha, a, &a_stride, b, &b_stride, beta, c, &c_stride) }
}
