"""Installs and runs OpenVINO GenAI."""

import contextlib
import dataclasses
import json
from pathlib import Path

from benchlib import BENCHES, CORES, PEERS, smollm
from benchlib.install import cached, environment, pinned, run
from benchlib.smollm import Case
from benchlib.text_engine import TextEngine, driver

# The model is on disk by now, and nothing else may reach the network.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults were the fastest tried on AVX2, where OpenVINO's own 8-bit cache gains nothing."""

    kv_precision: str = "f16"
    # Tokens a step.
    batch: int = 256
    split_fuse: bool = True
    pinning: bool = True
    threads: int = CORES


def install() -> tuple[Path, Path]:
    """The interpreter and the model."""
    venv = environment("openvino", share_torch=True)

    def convert(folder: Path) -> None:
        options = [
            "--model",
            smollm.folder(),
            "--task",
            "text-generation-with-past",
            "--weight-format",
            "fp16",
        ]
        run(venv / "bin/optimum-cli", "export", "openvino", *options, folder, env=_OFFLINE)

    recipe = f"{pinned('openvino', 'openvino')} {pinned('openvino', 'optimum-intel')} {smollm.folder().name}"
    return venv / "bin/python", cached(PEERS / "openvino-model", recipe, convert)


def start(case: Case, settings: Settings) -> contextlib.AbstractContextManager[TextEngine]:
    python, model = install()
    arguments = [model, case.kv_tokens, json.dumps(dataclasses.asdict(settings))]
    return driver("openvino", [python, BENCHES / "text_peers/openvino_driver.py", *arguments], _OFFLINE)
