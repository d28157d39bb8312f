"""The manifest keys that describe the whole model."""

import re
from collections.abc import Sequence
from datetime import timedelta

from .._options import ExportError
from .errors import require_choice

_DEFAULT_MAX_BATCH = 32


def allowed_batch_sizes(max_batch: int | None, batch_sizes: Sequence[int] | None) -> Sequence[int]:
    """Every number of rows that the server may pass to the program, rising."""
    count("max_batch", max_batch)
    if batch_sizes is None:
        return range(1, (max_batch or _DEFAULT_MAX_BATCH) + 1)
    sizes = list(batch_sizes)
    if not sizes or sizes != sorted(set(sizes)) or sizes[0] < 1:
        raise ExportError(f"batch_sizes: expected positive, rising numbers, got {sizes}")
    if max_batch not in (None, sizes[-1]):
        raise ExportError(f"max_batch: expected the largest of batch_sizes, {sizes[-1]}, got {max_batch}")
    return sizes


def count(key: str, value: int | None) -> int | None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise ExportError(f"{key}: expected a whole number above 0, got {value!r}")
    return value


def choice(key: str, value: str | None, *choices: str) -> str | None:
    require_choice(key, value, choices)
    return value


def timeout(key: str, value: str | timedelta | None) -> str | None:
    text = duration(key, value)
    if text is not None and not re.search("[1-9]", text):
        raise ExportError(f"{key}: expected a duration above zero, got {value!r}")
    return text


def duration(key: str, value: str | timedelta | None) -> str | None:
    if isinstance(value, timedelta):
        value = f"{value // timedelta(microseconds=1)}us"
    if value is not None and not (
        isinstance(value, str) and re.fullmatch(r"(\d+(\.\d+)?(us|ms|s|m|h) ?)+", value)
    ):
        raise ExportError(f'{key}: expected a timedelta, or a duration such as "5ms" or "60s", got {value!r}')
    return value
