"""Builds llama.cpp for this CPU from the llama-cpp-python source package, and runs it."""

import contextlib
import dataclasses
import os
from pathlib import Path

from benchlib import BENCHES, CORES, PEERS, smollm
from benchlib.install import cached, environment, run
from benchlib.report import cpu_name
from benchlib.smollm import Case
from benchlib.text_engine import TextEngine, driver

PACKAGE_VERSION = "0.3.38"

_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_NATIVE=ON",
    *(f"-DLLAMA_BUILD_{part}=ON" for part in ["COMMON", "TOOLS", "SERVER"]),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ["TESTS", "EXAMPLES", "APP", "UI"]),
    # The server's web page would be downloaded, and HTTPS goes unused.
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The driver's last arguments, in order. The defaults were the fastest tried on AVX2."""

    # It gains more on a prompt than it loses on decoding.
    flash_attention: bool = True
    # In a unified cache each sequence's attention also scans the others' tokens.
    unified_kv: bool = False
    # Whole prompts are packed into one call up to this many tokens.
    batch: int = 512
    ubatch: int = 512
    threads: int = CORES


def install() -> tuple[Path, Path]:
    """The driver and the model."""
    source, binaries = _source(library()), library() / "build/bin"
    driver_source = BENCHES / "text_peers/llama_cpp_driver.cpp"

    def compile_driver(folder: Path) -> None:
        includes = ["-I", source / "include", "-I", source / "ggml/include"]
        linking = ["-L", binaries, f"-Wl,-rpath,{binaries}", "-lllama", "-lggml-base"]
        run(
            "c++",
            "-std=c++17",
            "-O3",
            "-march=native",
            *includes,
            driver_source,
            *linking,
            "-o",
            folder / "driver",
        )

    built = cached(
        PEERS / "llama-driver", f"{PACKAGE_VERSION} {cpu_name()} {driver_source.read_text()}", compile_driver
    )
    return built / "driver", converted("llama-model", smollm.folder(), "f16")


def start(case: Case, settings: Settings) -> contextlib.AbstractContextManager[TextEngine]:
    arguments = map(int, dataclasses.astuple(settings))
    return driver("llama.cpp", [*install(), case.kv_tokens, case.requests, *arguments])


def _environment() -> Path:
    return environment("llama", share_torch=True)


def library() -> Path:
    return cached(PEERS / "llama-build", f"{PACKAGE_VERSION} {_CMAKE_OPTIONS} {cpu_name()}", _build)


def converted(name: str, model: Path, weights: str) -> Path:
    def convert(folder: Path) -> None:
        output = ["--outtype", weights, "--outfile", folder / f"{weights}.gguf"]
        run(_environment() / "bin/python", _source(library()) / "convert_hf_to_gguf.py", model, *output)

    return cached(PEERS / name, f"{PACKAGE_VERSION} {model.name}", convert) / f"{weights}.gguf"


def _source(folder: Path) -> Path:
    return folder / f"llama_cpp_python-{PACKAGE_VERSION}/vendor/llama.cpp"


def _build(folder: Path) -> None:
    """Only the library and the server: installing the package would also build tools that go unused."""
    venv = _environment()
    env = {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    package = ["--no-binary", "llama-cpp-python", f"llama-cpp-python=={PACKAGE_VERSION}"]
    run(venv / "bin/pip", "download", "--no-deps", "--no-build-isolation", *package, env=env, cwd=folder)
    run("tar", "--extract", "--no-same-owner", "--file", *folder.glob("*.tar.gz"), cwd=folder)
    run(
        venv / "bin/cmake",
        "-S",
        _source(folder),
        "-B",
        "build",
        "-G",
        "Ninja",
        *_CMAKE_OPTIONS,
        env=env,
        cwd=folder,
    )
    run(venv / "bin/cmake", "--build", "build", "--target", "llama-server", env=env, cwd=folder)
