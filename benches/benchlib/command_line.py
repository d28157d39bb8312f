"""The options and exit codes that the benchmarks share."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from benchlib import BenchError


class Parser(argparse.ArgumentParser):
    def add_rounds(self, default: int | None, help: str = "default: %(default)s") -> None:
        self.add_argument("--rounds", type=positive_int, default=default, help=help)

    def add_subset(self, flag: str, choices: Iterable[str], help: str = "") -> None:
        every = list(choices)
        self.add_argument(
            flag, nargs="+", choices=every, default=every, help=f"{help} (default: all)".strip()
        )

    def add_seconds(self, default: float) -> None:
        help = "of each measurement (default: %(default)s)"
        self.add_argument("--seconds", type=positive_float, default=default, help=help)

    def add_server_flags(self) -> None:
        help = "for stepserve, as in --server-flags='--threads 1'"
        self.add_argument("--server-flags", type=shlex.split, default=[], help=help)


def positive_float(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
    return float(text)


def positive_int(text: str) -> int:
    positive_float(text)
    return int(text)


def run_main(main: Callable[[], int]) -> NoReturn:
    """Exits with what `main` returns, or with 2 if it could not measure."""
    try:
        sys.exit(main())
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
