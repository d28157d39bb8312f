"""What is known about each tensor of a program. A value here leads with its batch axis, as on the wire."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._options import ExportError, Input, Output

Shape = list[int | str]
"""One row's shape. A free dimension is -1 or a name."""

_NO_LIMIT = 1e9
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")


@dataclass
class InputSpec:
    name: str
    options: Input
    example: Tensor
    shape: Shape
    max_shape: list[int]
    stacked_from: object = None
    """The list argument that this input stands for, if any."""
    has_batch_axis: bool = True
    """Whether the module takes it with one. The program always does."""
    noise: Literal["normal", "uniform"] | None = None
    """The kind of draw in the module that this input replaces, if any."""
    feed: str | None = None
    window: int | None = None
    init: str | Tensor | None = None
    read_only: bool = False
    """Whether the saved program is known never to write into it, on any device."""

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    @property
    def batch_axis(self) -> int:
        """Where the saved program wants the batch."""
        return self.options.batch_axis if self.stacked_from is None else 0

    @property
    def free(self) -> dict[int, str]:
        """A label for each free axis of `shape`. Axes with the same label have the same size."""
        return {
            axis: size if isinstance(size, str) else f"{self.name}[{axis}]"
            for axis, size in enumerate(self.shape)
            if is_free(size)
        }

    @property
    def free_axes(self) -> list[int]:
        """Where the saved program has its free dimensions."""
        return [axis + (axis >= self.batch_axis) for axis in self.free]

    def allows(self, value: Tensor) -> bool:
        """Whether the server would pass `value` to the program."""
        fits = all(size <= bound for size, bound in zip(value.shape[1:], self.max_shape, strict=True))
        return fits and self.in_range(value)

    def bounds(self) -> list[float]:
        """The least and greatest values of its range, leaving out an end that only stands for no limit."""
        if self.options.range is None:
            return []
        low, high = self.options.range
        if self.dtype.is_floating_point:
            return [end for end in (low, high) if abs(end) <= min(torch.finfo(self.dtype).max, _NO_LIMIT)]
        limits = torch.iinfo(torch.uint8 if self.dtype == torch.bool else self.dtype)
        ends = [to(end) for to, end in ((math.ceil, low), (math.floor, high)) if abs(end) <= _NO_LIMIT]
        return [min(max(end, limits.min), limits.max) for end in ends]

    def in_range(self, value: Tensor) -> bool:
        if self.options.range is None:
            return True
        # Rounded as the values are, so that a float32 0.1 lies within (0, 0.1).
        dtype = self.dtype if self.dtype.is_floating_point else torch.float64
        value, (low, high) = value.to(dtype), torch.tensor(self.options.range, dtype=dtype)
        return not ((value < low) | (value > high)).any()


@dataclass
class OutputSpec:
    name: str
    options: Output
    dtype: torch.dtype
    shape: Shape
    batch_axis: int


def is_free(size: int | str) -> bool:
    return isinstance(size, str) or size == -1


def matches(shape: Shape, sizes: Sequence[int | str]) -> bool:
    """Whether `sizes` differs from `shape` only where that is free."""
    return len(shape) == len(sizes) and all(is_free(a) or a == b for a, b in zip(shape, sizes, strict=True))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_dtype(what: str, dtype: torch.dtype) -> None:
    if dtype_name(dtype) not in _DTYPES:
        raise ExportError(f"{what}: expected one of the dtypes {', '.join(_DTYPES)}, got {dtype_name(dtype)}")
