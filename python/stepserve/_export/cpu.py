"""Chooses the CPU that a package is compiled for, and finds the features that it then needs."""

import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from .._options import ExportError

# Each portable target, with Inductor's name for its vector instructions.
PORTABLE_TARGETS = {"x86-64-v2": None, "x86-64-v3": "avx2", "x86-64-v4": "avx512"}

# Not a mnemonic: it stands for any instruction that has AVX-512's encoding.
_EVEX = "evex"
_ANY = ".*"
_AVX512 = rf"{_EVEX}|k\w+"
_VNNI = "vpdp(bus|wss)ds?"

# A feature's name in /proc/cpuinfo, the macro that says that the compiler may use it, and its mnemonics.
# What compiled arithmetic never uses, such as `aes` or `rdseed`, is left out.
_FEATURES = {
    "pni": ("SSE3", _ANY),
    "ssse3": ("SSSE3", _ANY),
    "sse4_1": ("SSE4_1", _ANY),
    "sse4_2": ("SSE4_2", _ANY),
    "popcnt": ("POPCNT", _ANY),
    "abm": ("LZCNT", _ANY),
    "bmi1": ("BMI", _ANY),
    "bmi2": ("BMI2", _ANY),
    "movbe": ("MOVBE", _ANY),
    "avx": ("AVX", _ANY),
    "avx2": ("AVX2", _ANY),
    "fma": ("FMA", _ANY),
    "f16c": ("F16C", _ANY),
    "sse4a": ("SSE4A", "extrq|insertq|movnts[sd]"),
    "fma4": ("FMA4", "vfn?m(add|sub)+[ps][sd]"),
    "xop": ("XOP", _ANY),
    "tbm": ("TBM", _ANY),
    "gfni": ("GFNI", r"v?gf2p8\w+"),
    "avx512f": ("AVX512F", _AVX512),
    "avx512dq": ("AVX512DQ", _AVX512),
    "avx512bw": ("AVX512BW", _AVX512),
    "avx512vl": ("AVX512VL", _AVX512),
    "avx512cd": ("AVX512CD", r"vp(conflict|lzcnt|broadcastm)\w+"),
    "avx512ifma": ("AVX512IFMA", r"vpmadd52\w+"),
    "avx512vbmi": ("AVX512VBMI", "vperm([it]2)?b|vpmultishiftqb"),
    "avx512_vbmi2": ("AVX512VBMI2", "vp(compress|expand)[bw]|vpsh[lr]dv?[wdq]"),
    "avx512_vnni": ("AVX512VNNI", _VNNI),
    "avx512_bitalg": ("AVX512BITALG", "vpopcnt[bw]|vpshufbitqmb"),
    "avx512_vpopcntdq": ("AVX512VPOPCNTDQ", "vpopcnt[dq]"),
    "avx512_bf16": ("AVX512BF16", "vcvtne2?ps2bf16[xyz]?|vdpbf16ps"),
    "avx512_fp16": ("AVX512FP16", r"vmovw|(?!(vcvtph2ps|vcvtps2ph)$)v\w+[ps]h([xyz]*|2\w+)"),
    "avx_vnni": ("AVXVNNI", _VNNI),
    "avx_ifma": ("AVXIFMA", r"vpmadd52\w+"),
    "avx_ne_convert": ("AVXNECONVERT", r"v(bcst|cvt)ne\w+"),
    "avx_vnni_int8": ("AVXVNNIINT8", "vpdpb(ss|su|uu)ds?"),
    "avx_vnni_int16": ("AVXVNNIINT16", "vpdpw(su|us|uu)ds?"),
    "amx_tile": ("AMX_TILE", r"ldtilecfg|tile\w+"),
    "amx_int8": ("AMX_INT8", "tdpb[su][su]d"),
    "amx_bf16": ("AMX_BF16", "tdpbf16ps"),
    "amx_fp16": ("AMX_FP16", "tdpfp16ps"),
    "avx10_2": ("AVX10_2", _AVX512),
    "apx": ("APX_F", _ANY),
}


@contextmanager
def compiling_for(target: str) -> Iterator[None]:
    """Inductor has no setting for `-march` before PyTorch 2.15, and none that holds it to plain AVX-512."""
    from torch._inductor import cpp_builder, cpu_vec_isa

    name = PORTABLE_TARGETS[target]
    vector_sets = [found for found in cpu_vec_isa.valid_vec_isa_list() if str(found) == name]
    if platform.machine() != "x86_64" or (name and not vector_sets):
        raise ExportError(
            f"cpu_target: this machine cannot run {target}, so it could not check the package; "
            "choose a lower target, or export on a CPU that has this one"
        )
    usual = cpp_builder._get_optimization_cflags

    def flags(compiler: str, min_optimize: bool = False) -> tuple[list[str], list[str]]:
        compiling, linking = usual(compiler, min_optimize)
        return [*(flag for flag in compiling if not flag.startswith("march=")), f"march={target}"], linking

    with ExitStack() as stack:
        stack.enter_context(patch.object(cpp_builder, "_get_optimization_cflags", flags))
        stack.enter_context(patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: vector_sets))
        for found in vector_sets:
            # Its own method adds whatever else this CPU has.
            plain = cpu_vec_isa.VecISA.build_arch_flags
            stack.enter_context(patch.object(type(found), "build_arch_flags", plain))
        yield


def needed_features(library: Path, tuned: bool) -> list[str]:
    """Those that the compiler was allowed to use, and did use, in a library that Inductor has just built."""
    from torch._inductor import cpp_builder, cpu_vec_isa

    if platform.machine() != "x86_64":
        return []
    compiler, vector_set = cpp_builder.get_cpp_compiler(), cpu_vec_isa.pick_vec_isa()
    usual, _ = cpp_builder._get_optimization_cflags(compiler)
    flags = [f"-{flag}" for flag in usual if flag.startswith("march=")]
    features = features_of(library, compiler, flags + vector_set.build_arch_flags().split())
    if tuned and "amx_tile" in str(vector_set):
        # Its weights may be laid out for libtorch's own AMX kernels.
        features.add("amx_tile")
    return sorted(features)


def features_of(library: Path, compiler: str, flags: list[str]) -> set[str]:
    macros = _output(compiler, *flags, "-dM", "-E", "-x", "c++", "/dev/null").split()
    allowed = {name: pattern for name, (macro, pattern) in _FEATURES.items() if f"__{macro}__" in macros}
    objdump = shutil.which(_output(compiler, "-print-prog-name=objdump").strip())
    if objdump is None:
        return set(allowed)
    mnemonics = _mnemonics(_output(objdump, "--disassemble", "--insn-width=15", str(library)))
    return {name for name, pattern in allowed.items() if any(map(re.compile(pattern).fullmatch, mnemonics))}


def _mnemonics(disassembly: str) -> set[str]:
    """A line has an address, the bytes, and then any prefixes, the mnemonic and the operands."""
    instructions = set(
        re.findall(r"^ *\w+:\t(?:6[457] )*(62 )?[^\t\n]*\t([a-z{][\w{} ]*)", disassembly, re.M)
    )
    words = {word for _, text in instructions for word in text.split()}
    return words | {_EVEX for is_evex, _ in instructions if is_evex}


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, check=True, text=True, errors="replace").stdout
