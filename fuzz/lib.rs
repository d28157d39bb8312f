//! Joins one of `stepserve::fuzzing`'s targets to libFuzzer.

#[macro_export]
macro_rules! target {
    ($target:expr) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            $target.run(input);
        });

        // Fresh samples bring the lengths and checksums that changing bytes would seldom get right.
        libfuzzer_sys::fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
            if !seed.is_multiple_of(32) {
                return libfuzzer_sys::fuzzer_mutate(input, size, max_size);
            }
            let sample = $target.sample(seed.into());
            let size = sample.len().min(max_size);
            input[..size].copy_from_slice(&sample[..size]);
            size
        });
    };
}
