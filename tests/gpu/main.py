"""Tests stepserve on this machine's GPU, or else its CPU, against the PyTorch in this Python."""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from importlib import util
from pathlib import Path
from typing import NoReturn


def refuse(problem: str) -> NoReturn:
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(2)


def main(built_for: str) -> None:
    if not util.find_spec("torch"):
        refuse(f"{sys.executable} has no PyTorch; run this with a Python that has PyTorch {built_for}")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy|.*deprecated")
    import torch

    from . import checks
    from .host import Failed, Host, Skipped

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="*", help=f"any of {', '.join(checks.ALL)} (default: all)")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    args = parser.parse_args()
    if unknown := [name for name in args.check if name not in checks.ALL]:
        refuse(f"expected any of {', '.join(checks.ALL)}, got {unknown[0]}")
    if (release := ".".join(torch.__version__.split(".")[:2])) != built_for:
        refuse(f"expected PyTorch {built_for}, found {release}; bundle with `make test-gpu TORCH={release}`")
    on_gpu = args.device != "cpu" and torch.cuda.is_available()
    if args.device == "cuda" and not on_gpu:
        refuse("PyTorch finds no GPU; check the driver with nvidia-smi, or use --device cpu")
    # As for the servers: the models are small, and threads that share a busy core wait on each other.
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.init()
    where = torch.cuda.get_device_name() if on_gpu else "the CPU, with no GPU tested"
    print(f"PyTorch {torch.__version__} on {where}", flush=True)

    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(prefix="stepserve-") as folder:
        host = Host(torch.device("cuda" if on_gpu else "cpu"), Path(folder))
        try:
            host.install()
        except PermissionError:
            refuse(f"cannot run programs from {folder}; set TMPDIR to a folder that allows it")
        except (Failed, OSError) as error:
            refuse(f"{error}; bundle on a machine of this kind whose glibc is no newer")
        for name in args.check or checks.ALL:
            try:
                outcome, detail = "passed", checks.ALL[name](host)
            except Skipped as reason:
                outcome, detail = "skipped", str(reason)
            except Exception as error:
                outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
            tally[outcome] += 1
            print(f"{outcome:8}{name:15}" + detail.replace("\n", "\n" + " " * 23), flush=True)
    print(f"{', '.join(f'{count} {outcome}' for outcome, count in tally.items())} on {where}")
    sys.exit(1 if tally["FAILED"] else 0)
