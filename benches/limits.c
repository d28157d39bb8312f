// Measures what bounds any CPU inference: reading memory, and multiply-adds of floats and of bytes.
// Build with -O3 -march=native -ffp-contract=fast -fopenmp. Prints the best of several tries as JSON.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum {
    TRIES = 8,
    // Far beyond any cache.
    BUFFER_BYTES = 1 << 30,
    HUGE_PAGE_BYTES = 2 << 20,
    MAX_STREAMS = 8,
    // Enough independent sums to hide the latency of two FMA units, and few enough to stay in registers.
    CHAINS = 12,
    REPEATS = 1 << 23,
};

// Keeps the compiler from knowing the inputs or dropping the results.
static volatile float opaque = 0.5f;

// One core needs several streams in flight to fill its share of the bus.
static inline void read_part(const vector *part, size_t count, int streams) {
    vector sums[MAX_STREAMS] = {0};
    const size_t length = count / streams;
    for (size_t i = 0; i < length; i++)
        for (int stream = 0; stream < streams; stream++) sums[stream] += part[stream * length + i];
    for (int stream = 1; stream < streams; stream++) sums[0] += sums[stream];
    if (sums[0][0] < 0) opaque = sums[0][1];
}

static double bytes_per_second(const vector *buffer, int many_streams) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
        const size_t count = BUFFER_BYTES / sizeof(vector) / omp_get_num_threads();
        const vector *part = buffer + count * omp_get_thread_num();
        if (many_streams) read_part(part, count, MAX_STREAMS);
        else read_part(part, count, 2);
    }
    return BUFFER_BYTES / (omp_get_wtime() - start);
}

static double flops_per_second(void) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
        const vector half = (vector){0} + opaque;
        vector sums[CHAINS];
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = half + (float)chain;
        for (int i = 0; i < REPEATS; i++)
            for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * half + half;
        for (int chain = 1; chain < CHAINS; chain++) sums[0] += sums[chain];
        if (sums[0][0] < 0) opaque = sums[0][1];
    }
    const double flops = 2.0 * REPEATS * CHAINS * (VECTOR_BYTES / sizeof(float)) * omp_get_max_threads();
    return flops / (omp_get_wtime() - start);
}

#ifdef __AVX2__
#ifdef __AVX512BW__
typedef __m512i integers;
#define SIMD(name) _mm512_##name
#else
typedef __m256i integers;
#define SIMD(name) _mm256_##name
#endif

// Adds products of bytes to `sum`. Without VNNI, 32-bit sums take a second multiplication, which weights of
// 4 bits can put off, as many of their products fit in 16 bits.
static inline integers add_products(integers sum, integers bytes, int narrow_sums) {
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512BW__))
    return SIMD(dpbusd_epi32)(sum, bytes, bytes);
#else
    const integers pairs = SIMD(maddubs_epi16)(bytes, bytes);
    if (narrow_sums) return SIMD(add_epi16)(sum, pairs);
    return SIMD(add_epi32)(sum, SIMD(madd_epi16)(pairs, SIMD(set1_epi16)(1)));
#endif
}

static inline __attribute__((always_inline)) void multiply_bytes(int narrow_sums) {
    integers bytes = SIMD(set1_epi8)(3), sums[CHAINS] = {0};
    for (int i = 0; i < REPEATS; i++) {
#pragma GCC unroll CHAINS
        for (int chain = 0; chain < CHAINS; chain++) {
            // Each product must be computed anew, and each sum kept.
            __asm__ volatile("" : "+v"(bytes));
            sums[chain] = add_products(sums[chain], bytes, narrow_sums);
            __asm__ volatile("" : "+v"(sums[chain]));
        }
    }
}

static double integer_ops_per_second(int narrow_sums) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
        if (narrow_sums) multiply_bytes(1);
        else multiply_bytes(0);
    }
    return 2.0 * REPEATS * CHAINS * sizeof(integers) * omp_get_max_threads() / (omp_get_wtime() - start);
}
#else
// Other CPUs have no integer kernels in stepserve, which widens their weights to floats.
static double integer_ops_per_second(int narrow_sums) { return flops_per_second(); }
#endif

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
    vector *buffer = aligned_alloc(HUGE_PAGE_BYTES, BUFFER_BYTES);
    if (!buffer) {
        perror("aligned_alloc");
        return 1;
    }
    madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
    // Untouched pages would all be the one zero page. This byte makes an ordinary float, not a denormal.
    memset(buffer, 0x30, BUFFER_BYTES);

    double bytes = 0, flops = 0, int8_ops = 0, int4_ops = 0;
    for (int try = 0; try < TRIES; try++) {
        bytes = larger(bytes, bytes_per_second(buffer, try % 2));
        flops = larger(flops, flops_per_second());
        int8_ops = larger(int8_ops, integer_ops_per_second(0));
        int4_ops = larger(int4_ops, integer_ops_per_second(1));
    }
    printf("{\"bytes_per_second\": %g, \"flops_per_second\": %g, ", bytes, flops);
    printf("\"int8_ops_per_second\": %g, \"int4_ops_per_second\": %g}\n", int8_ops, int4_ops);
}
