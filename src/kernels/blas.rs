//! The `sgemm_` that libtorch calls for a step program's products.
//!
//! On AMD's CPUs, MKL packs the weights afresh at every call, which costs a small batch more than its
//! arithmetic. Linear layers with few rows go to [`Linear`] instead, and all else to libtorch's own BLAS.

use std::arch::x86_64::__cpuid;
use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::linear::Linear;
use super::rows::{Rows, RowsMut};
use super::simd::Avx2;

/// With more rows, or shorter ones, MKL is as quick.
const MOST_ROWS: i32 = 16;
const LEAST_DEPTH: i32 = 64;
/// Less work than this does not repay waking other threads.
const LEAST_SHARED_PRODUCTS: usize = 1 << 18;

pub(super) static WANTED: AtomicBool = AtomicBool::new(true);

/// Fortran passes everything by address.
type Int = *const i32;
type Floats = *const f32;
type Sgemm =
    unsafe extern "C" fn(&u8, &u8, Int, Int, Int, &f32, Floats, Int, Floats, Int, &f32, *mut f32, Int);

/// The function that a library of libtorch's has under this name.
fn find(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

static THEIRS: LazyLock<Sgemm> = LazyLock::new(|| {
    // SAFETY: this is the function's type in every BLAS, and null is `None`.
    unsafe { transmute::<*mut c_void, Option<Sgemm>>(find(c"sgemm_")) }.expect("libtorch has a BLAS")
});

/// Intel's CPUs get MKL's kernels that do not pack.
static AMD: LazyLock<Option<Avx2>> =
    LazyLock::new(|| Avx2::detect().filter(|_| __cpuid(0).ebx.to_le_bytes() == *b"Auth"));

/// libtorch's own threads, which the worker has already given their number.
struct OpenMp {
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(&Linear<'_>), &Linear<'_>, u32, u32),
    most_threads: extern "C" fn() -> u32,
    threads: extern "C" fn() -> u32,
    thread: extern "C" fn() -> u32,
}

static OPENMP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    let count = |name| {
        // SAFETY: each of these takes nothing and returns an int, and null is `None`.
        unsafe { transmute::<*mut c_void, Option<extern "C" fn() -> u32>>(find(name)) }
    };
    Some(OpenMp {
        // SAFETY: it takes a function, a pointer to pass it, a count of threads and flags.
        parallel: unsafe { transmute::<*mut c_void, Option<_>>(find(c"GOMP_parallel")) }?,
        most_threads: count(c"omp_get_max_threads")?,
        threads: count(c"omp_get_num_threads")?,
        thread: count(c"omp_get_thread_num")?,
    })
});

impl OpenMp {
    fn run(&self, linear: Linear<'_>, products: usize) {
        unsafe extern "C" fn part(linear: &Linear<'_>) {
            let openmp = OPENMP.as_ref().expect("it started this thread");
            // SAFETY: each thread of a team has its own number.
            unsafe { linear.run((openmp.thread)() as usize, (openmp.threads)() as usize) }
        }
        // All of them or one, since OpenMP ends the threads that a team does not use.
        let threads = (self.most_threads)();
        if threads > 1 && products >= LEAST_SHARED_PRODUCTS {
            // SAFETY: `Linear` is `Sync`, and the call returns only when every thread has.
            unsafe { (self.parallel)(part, &linear, threads, 0) }
        } else {
            // SAFETY: nobody else has `linear`.
            unsafe { linear.run(0, 1) }
        }
    }
}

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
    let is_worthwhile = (1..=MOST_ROWS).contains(&n) && k >= LEAST_DEPTH && m > 0;
    let [outputs, rows, depth] = [m, n, k].map(|size| size as usize);
    if is_linear
        && is_dense
        && is_worthwhile
        && Linear::fits(outputs, depth)
        && WANTED.load(Ordering::Relaxed)
        && let (Some(avx2), Some(openmp)) = (*AMD, &*OPENMP)
    {
        // SAFETY: the caller's promise, and the matrices have no gaps.
        let (weights, input, out) = unsafe {
            let (weights, input) =
                (slice::from_raw_parts(a, outputs * depth), slice::from_raw_parts(b, rows * depth));
            (weights, input, slice::from_raw_parts_mut(c, rows * outputs))
        };
        let linear = Linear::new(avx2, Rows::new(input, depth), weights, *beta, RowsMut::new(out, outputs));
        return openmp.run(linear, rows * outputs * depth);
    }
    // SAFETY: the caller's promise.
    unsafe { THEIRS(op_a, op_b, &m, &n, &k, alpha, a, &a_stride, b, &b_stride, beta, c, &c_stride) }
}
