"""A package records the CPU features that its machine code needs, and no others."""

import platform
import subprocess

import pytest

from stepserve._export.cpu import features_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names features of x86-64")

V2 = {"pni", "ssse3", "sse4_1", "sse4_2", "popcnt"}
V3 = V2 | {"abm", "bmi1", "bmi2", "movbe", "avx", "avx2", "fma", "f16c"}
V4 = V3 | {"avx512f", "avx512dq", "avx512bw", "avx512vl"}


@pytest.mark.parametrize(
    ("march", "instruction", "expected"),
    [
        ("x86-64", "nop", set()),
        ("x86-64-v2", "nop", V2),
        ("znver3", "vaddps %ymm0, %ymm1, %ymm2", V3),
        ("znver3", "extrq %xmm0, %xmm1", V3 | {"sse4a"}),
        ("sapphirerapids", "vcvtph2ps %xmm0, %ymm1; vcvtps2ph $0, %ymm0, %xmm1", V3),
        ("sapphirerapids", "vmovups %fs:(%rax), %ymm17", V4),
        ("sapphirerapids", "kmovw %k1, %eax", V4),
        ("sapphirerapids", "vpermt2b %zmm0, %zmm1, %zmm2", V4 | {"avx512vbmi"}),
        ("sapphirerapids", "vpshldq $1, %zmm0, %zmm1, %zmm2", V4 | {"avx512_vbmi2"}),
        ("sapphirerapids", "vpopcntq %zmm0, %zmm1", V4 | {"avx512_vpopcntdq"}),
        ("sapphirerapids", "vdpbf16ps %zmm0, %zmm1, %zmm2", V4 | {"avx512_bf16"}),
        ("sapphirerapids", "vcvtsh2ss %xmm0, %xmm1, %xmm2", V4 | {"avx512_fp16"}),
        ("sapphirerapids", "tilezero %tmm0; tdpbf16ps %tmm0, %tmm1, %tmm2", V3 | {"amx_tile", "amx_bf16"}),
        ("alderlake", "{vex} vpdpbusd %ymm0, %ymm1, %ymm2", V3 | {"avx_vnni"}),
        # Code that the compiler was not allowed to write is a library's, which tests the CPU first.
        ("x86-64-v3", "vaddps %zmm0, %zmm1, %zmm2", V3),
    ],
)
def test_a_feature_is_needed_if_it_was_allowed_and_used(tmp_path, march, instruction, expected):
    library = tmp_path / "code.o"
    subprocess.run(["as", "-o", library], input=f"{instruction}\n", text=True, check=True)
    assert features_of(library, "g++", [f"-march={march}"]) == expected


def test_without_a_disassembler_every_allowed_feature_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert features_of(tmp_path / "code.o", "g++", ["-march=x86-64-v4"]) == V4 | {"avx512cd"}
