//! Which instructions this processor can run.

use std::fs;
use std::sync::LazyLock;

/// `name` is as in `/proc/cpuinfo`, such as `avx2`.
pub fn has_cpu_feature(name: &str) -> bool {
    static FLAGS: LazyLock<Option<String>> = LazyLock::new(|| {
        let info = fs::read_to_string("/proc/cpuinfo").ok()?;
        info.lines().find_map(|line| Some(line.strip_prefix("flags")?.split_once(':')?.1.to_owned()))
    });
    // Where the system does not say, nothing is refused on its account.
    confirm(name, FLAGS.as_ref().is_none_or(|flags| flags.split_whitespace().any(|flag| flag == name)))
}

#[cfg(not(target_arch = "x86_64"))]
fn confirm(_name: &str, is_listed: bool) -> bool {
    is_listed
}

/// Linux's list is not enough: under an emulator it describes the host, and it leaves out recent features.
#[cfg(target_arch = "x86_64")]
fn confirm(name: &str, is_listed: bool) -> bool {
    use std::arch::is_x86_feature_detected as detected;
    use std::arch::x86_64::{__cpuid_count, CpuidResult};

    let leaf = |leaf, subleaf| match __cpuid_count(0, 0).eax {
        last if leaf <= last => __cpuid_count(leaf, subleaf),
        _ => CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 },
    };
    let bit = |register: u32, bit: u32| register >> bit & 1 == 1;
    match name {
        // Every kernel lists these, unless it has turned them off.
        "pni" => is_listed && detected!("sse3"),
        "ssse3" => is_listed && detected!("ssse3"),
        "sse4_1" => is_listed && detected!("sse4.1"),
        "sse4_2" => is_listed && detected!("sse4.2"),
        "sse4a" => is_listed && detected!("sse4a"),
        "popcnt" => is_listed && detected!("popcnt"),
        "abm" => is_listed && detected!("lzcnt"),
        "bmi1" => is_listed && detected!("bmi1"),
        "bmi2" => is_listed && detected!("bmi2"),
        "movbe" => is_listed && detected!("movbe"),
        "avx" => is_listed && detected!("avx"),
        "avx2" => is_listed && detected!("avx2"),
        "fma" => is_listed && detected!("fma"),
        "f16c" => is_listed && detected!("f16c"),
        "avx512f" => is_listed && detected!("avx512f"),
        "avx512cd" => is_listed && detected!("avx512cd"),
        "avx512dq" => is_listed && detected!("avx512dq"),
        "avx512bw" => is_listed && detected!("avx512bw"),
        "avx512vl" => is_listed && detected!("avx512vl"),
        "avx512ifma" => is_listed && detected!("avx512ifma"),
        "avx512vbmi" => is_listed && detected!("avx512vbmi"),
        "avx512_vbmi2" => is_listed && detected!("avx512vbmi2"),
        "avx512_vnni" => is_listed && detected!("avx512vnni"),
        "avx512_bitalg" => is_listed && detected!("avx512bitalg"),
        "avx512_vpopcntdq" => is_listed && detected!("avx512vpopcntdq"),
        "gfni" => is_listed && detected!("gfni"),
        // Only later kernels list these, or none does.
        "avx512_bf16" => detected!("avx512bf16"),
        "avx512_fp16" => detected!("avx512fp16"),
        "avx_vnni" => detected!("avxvnni"),
        "avx_ifma" => detected!("avxifma"),
        "avx_ne_convert" => detected!("avxneconvert"),
        "avx_vnni_int8" => detected!("avxvnniint8"),
        "avx_vnni_int16" => detected!("avxvnniint16"),
        // Rust does not detect these yet.
        "amx_fp16" => bit(leaf(7, 1).eax, 21),
        "apx" => bit(leaf(7, 1).edx, 21),
        "avx10_2" => bit(leaf(7, 1).edx, 19) && leaf(0x24, 0).ebx & 0xFF >= 2,
        _ => is_listed,
    }
}
