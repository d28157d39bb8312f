"""Runs llama.cpp's HTTP server."""

import contextlib
import http.client
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchlib import CORES, llama_cpp
from benchlib.process import launch
from benchlib.server import HOST, free_ports
from benchlib.smollm import Case

_PATIENCE_SECONDS = 120

# Each spares it work that greedy answers to unrelated prompts don't need.
FIXED_FLAGS = "--samplers top_k --top-k 1 --no-cache-prompt --cache-ram 0 --no-jinja --reasoning-format none"


@dataclass(frozen=True)
class Settings:
    """Those whose best value depends on the CPU."""

    weights: str
    flash_attention: bool
    unified_kv: bool

    @property
    def flags(self) -> str:
        attention = "on" if self.flash_attention else "off"
        return f"--flash-attn {attention} --{'' if self.unified_kv else 'no-'}kv-unified"

    def __str__(self) -> str:
        return f"{self.weights} weights and `{self.flags}`"


CANDIDATES = list(
    itertools.starmap(Settings, itertools.product(["f16", "bf16"], [True, False], [False, True]))
)


@contextlib.contextmanager
def start(repository: str, case: Case, settings: Settings) -> Iterator[str]:
    """Yields its address, once it is ready."""
    (port,) = free_ports(1)
    command = [
        llama_cpp.library() / "build/bin/llama-server",
        *("--model", llama_cpp.gguf(repository, settings.weights.upper())),
        *("--host", HOST, "--port", port, "--offline", "--no-webui", "--verbosity", 1),
        *("--parallel", case.requests, "--ctx-size", case.kv_tokens, "--threads", CORES),
        *f"{FIXED_FLAGS} {settings.flags}".split(),
    ]
    with launch("llama-server", command) as child:
        while not _is_ready(port):
            if child.process.poll() is not None or time.perf_counter() - child.launched > _PATIENCE_SECONDS:
                raise child.failure("did not become ready")
            time.sleep(0.05)
        yield f"{HOST}:{port}"


def _is_ready(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=_PATIENCE_SECONDS)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
