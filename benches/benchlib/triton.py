"""Installs and runs the real Triton Inference Server, with its Python backend."""

import contextlib
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib import BENCHES, BenchError, gru
from benchlib.install import PYTHON_VERSION, environment, library_path, site_packages
from benchlib.server import HOST, Server, free_ports, serve


@dataclass(frozen=True)
class Settings:
    strategy: str = "oldest"
    queue_delay_us: int = 0
    instances: int = 1
    threads: int = 1

    def __str__(self) -> str:
        instances = f"{self.instances} instance{'s' * (self.instances > 1)}"
        delay = f"{self.queue_delay_us / 1000:g} ms" if self.queue_delay_us else "no"
        return f"{instances}, `{self.strategy}` with {delay} queue delay"


def install() -> Path:
    """The virtual environment."""
    venv = environment("triton", share_torch=True)
    home = _home(venv)
    stub = home / f"python_backend_stubs/{PYTHON_VERSION}/triton_python_backend_stub"
    if not stub.is_file():
        raise BenchError(f"Triton's Python backend has no build for Python {PYTHON_VERSION}")
    if not (home / "backends/python" / stub.name).exists():
        shutil.copy(stub, home / "backends/python")
    return venv


@contextlib.contextmanager
def triton(model: str, settings: Settings, name: str) -> Iterator[Server]:
    """Serves `triton_models/MODEL.py` alone."""
    venv = install()
    [port] = free_ports(1)
    env = {
        # The backend finds its packages through the first Python on PATH.
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        # NumPy only copies here, so its threads would just take turns from the others.
        "OPENBLAS_NUM_THREADS": "1",
        **library_path(sysconfig.get_config_var("LIBDIR")),
    }
    with tempfile.TemporaryDirectory() as repository:
        folder = Path(repository, model)
        (folder / "1").mkdir(parents=True)
        shutil.copy(BENCHES / f"triton_models/{model}.py", folder / "1/model.py")
        (folder / "config.pbtxt").write_text(_config(settings))
        command = [
            _home(venv) / "bin/tritonserver",
            f"--model-repository={repository}",
            f"--backend-directory={_home(venv) / 'backends'}",
            f"--grpc-address={HOST}",
            f"--grpc-port={port}",
            "--allow-http=false",
            "--allow-metrics=false",
            # It would start Python, and import PyTorch, a second time.
            "--disable-auto-complete-config",
            "--pinned-memory-pool-byte-size=0",
            # The default of 8 makes it allocate afresh for most of 32 concurrent requests.
            f"--grpc-infer-allocation-pool-size={4 * gru.BATCH}",
            "--exit-timeout-secs=3",
        ]
        with serve(name, command, port, model, env) as server:
            yield server


def _home(venv: Path) -> Path:
    return site_packages(venv) / "pytriton/tritonserver"


def _config(settings: Settings) -> str:
    slots = gru.BATCH // settings.instances
    delay = f"max_queue_delay_microseconds: {settings.queue_delay_us}"
    strategy = {
        "oldest": f"oldest {{ max_candidate_sequences: {slots} {delay} }}",
        "direct": f"direct {{ minimum_slot_utilization: {float(settings.queue_delay_us > 0)} {delay} }}",
    }[settings.strategy]
    return f"""
        backend: "python"
        max_batch_size: {slots}
        input {{ name: "x" data_type: TYPE_FP32 dims: 64 }}
        output {{ name: "y" data_type: TYPE_FP32 dims: 64 }}
        instance_group {{ kind: KIND_CPU count: {settings.instances} }}
        sequence_batching {{ max_sequence_idle_microseconds: 1000000 {strategy} }}
        parameters {{ key: "program" value {{ string_value: "{gru.folder() / "model.pt2"}" }} }}
        parameters {{ key: "threads" value {{ string_value: "{settings.threads}" }} }}
    """
