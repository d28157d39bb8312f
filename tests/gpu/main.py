"""Tests stepserve on this machine's GPU, or else its CPU, against the PyTorch in this Python."""

import argparse
import sys
import tempfile
import time
import warnings
from functools import partial
from importlib import util
from pathlib import Path
from typing import NoReturn

# Eight minutes, less the time to start Python and to clean up.
LIMIT_SECONDS = 465


def refuse(problem: str) -> NoReturn:
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(2)


def main(built_for: str) -> None:
    deadline = time.monotonic() + LIMIT_SECONDS
    if not util.find_spec("torch"):
        refuse(f"{sys.executable} has no PyTorch; run this with a Python that has PyTorch {built_for}")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy|.*deprecated")
    import torch

    from . import checks
    from .host import Failed, Host, Skipped
    from .runner import run_all, run_isolated

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="*", help=f"any of {', '.join(checks.ALL)} (default: all)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    args = parser.parse_args()
    if unknown := [name for name in args.check if name not in checks.ALL]:
        refuse(f"expected any of {', '.join(checks.ALL)}, got {unknown[0]}")
    if (release := ".".join(torch.__version__.split(".")[:2])) != built_for:
        refuse(f"expected PyTorch {built_for}, found {release}; bundle with `make test-gpu TORCH={release}`")
    # As for the servers: the models are small, and threads that share a busy core wait on each other.
    torch.set_num_threads(1)

    def find_gpu() -> str:
        if not torch.cuda.is_available():
            raise Skipped("PyTorch finds no GPU")
        return torch.cuda.get_device_name()

    # This process never starts CUDA, which would not survive a fork.
    outcome, detail = ("skipped", "") if args.device == "cpu" else run_isolated(find_gpu, seconds=60)
    on_gpu = outcome == "passed"
    if outcome == "FAILED" or (args.device == "cuda" and not on_gpu):
        refuse(f"{detail}; check the driver with nvidia-smi, or use --device cpu")
    where = detail if on_gpu else "the CPU, with no GPU tested"
    print(f"PyTorch {torch.__version__} on {where}", flush=True)

    def run(name: str) -> str:
        if on_gpu:
            torch.cuda.init()
        return checks.ALL[name](host)

    with tempfile.TemporaryDirectory(prefix="stepserve-") as folder:
        host = Host(torch.device("cuda" if on_gpu else "cpu"), Path(folder))
        try:
            host.install()
        except PermissionError:
            refuse(f"cannot run programs from {folder}; set TMPDIR to a folder that allows it")
        except (Failed, OSError) as error:
            refuse(f"{error}; bundle on a machine of this kind whose glibc is no newer")
        tally = run_all({name: partial(run, name) for name in args.check or checks.ALL}, deadline)
    print(f"{', '.join(f'{count} {outcome}' for outcome, count in tally.items())} on {where}")
    sys.exit(1 if tally["FAILED"] else 0)
