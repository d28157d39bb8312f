"""What `map` is asked to do, and the series that it does it to."""

import contextlib
import math
import numbers
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .connection import RequestError
from .description import Description, TensorInfo
from .tensors import Result

Columns = Hashable | list[Hashable]

COUNTERS = ("steps_run", "member_seeds")
"""Outputs that have no step axis."""
_OVER_MEMBERS = re.compile(r":(mean|min|max|std|q[^:]*|above\(.*\))$")


@dataclass(frozen=True)
class Group:
    """One series. Its inputs have no row axis."""

    label: str
    inputs: dict[str, NDArray[Any]]
    steps: int


@contextlib.contextmanager
def naming(label: str) -> Iterator[None]:
    """Makes an error say which series it is about."""
    try:
        yield
    except RequestError as error:
        raise error.about(label) from None
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{label}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `Client.map` that apply to every kind of data."""

    model: Description
    steps: int | None
    every: int | None
    time_axis: int | None
    horizon: int | None
    outputs: list[str] | None
    members: int | None
    seed: int | None
    version: int | None
    priority: int
    concurrency: int | None
    progress: bool | None

    def __post_init__(self) -> None:
        if "max_batch" not in self.model.options:
            raise ValueError(f"`{self.model.name}` is a language model: use `generate`")
        for name in ("steps", "every", "horizon", "members", "concurrency"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise ValueError(f"{name}: expected an integer above 0, got {value!r}")
        if self.horizon is not None and self.time_axis is None:
            raise ValueError(
                "horizon: needs `time_axis`, the axis of a step's outputs that counts time; "
                "if a step predicts only one time, use `steps`"
            )
        if self.every is not None and self.time_axis is not None:
            raise ValueError("every: it would leave gaps along `time_axis`, so give only one of the two")

    @cached_property
    def all_inputs(self) -> dict[str, TensorInfo]:
        return self.model.inputs | self.model.optional_inputs

    def only_input(self, advice: str) -> str:
        if len(self.model.inputs) != 1:
            raise ValueError(f"`{self.model.name}` needs the inputs {list(self.model.inputs)}: {advice}")
        return next(iter(self.model.inputs))

    def asked_steps(self) -> int | None:
        """None if it is left to each series."""
        if self.steps is not None or self.horizon is None:
            return self.steps
        name = next(name for name in [*(self.outputs or self.model.outputs), ""] if name not in COUNTERS)
        output = self.model.outputs.get(name) or self.model.outputs.get(name.partition(":")[0])
        if output is None or (size := output.shape[self._time_axis_of(name, output.shape)]) < 1:
            raise ValueError(f"horizon: the length of `{name}` in time is not known, so give `steps` too")
        return math.ceil(self.horizon / size)

    def asked_outputs(self) -> list[str] | None:
        """A model that can end early must say when it did."""
        if self.outputs and "steps_run" in self.model.outputs and "steps_run" not in self.outputs:
            return [*self.outputs, "steps_run"]
        return self.outputs

    def has_members(self, output: str) -> bool:
        return self.members is not None and (output in self.model.outputs or not _OVER_MEMBERS.search(output))

    def returned_steps(self, result: Result, steps: int, row_axes: int = 0) -> NDArray[Any]:
        """Their indexes. Each output must have an axis for them, which an input's last value has not."""
        last = int(result["steps_run"].max()) if "steps_run" in result else steps
        every = self.every or 1
        indexes: NDArray[Any] = np.minimum(np.arange(every, last + every, every), last) - 1
        for name in result.keys() - COUNTERS:
            lengths = result[name].shape[row_axes + self.has_members(name) :]
            if lengths[:1] != indexes.shape or name.partition("[")[0] in self.all_inputs:
                raise ValueError(f"outputs: `{name}` is an input, so it has no value for each time")
        return indexes

    def joined(self, result: Result, steps: int) -> Result:
        """Joins the steps of a request's rows along `time_axis`, and cuts them to `horizon`."""
        if self.time_axis is None:
            return result
        self.returned_steps(result, steps, row_axes=1)
        for name in result.keys() - COUNTERS:
            array, steps_axis = result[name], 1 + self.has_members(name)
            axis = steps_axis + 1 + self._time_axis_of(name, array.shape[steps_axis + 1 :])
            array = np.moveaxis(array, axis, steps_axis + 1)
            times = array.shape[steps_axis] * array.shape[steps_axis + 1]
            if times < (self.horizon or 0) and "steps_run" not in result:
                raise ValueError(f"horizon: `steps={steps}` gives only {times} times, so raise it")
            array = array.reshape(*array.shape[:steps_axis], times, *array.shape[steps_axis + 2 :])
            result[name] = array[(slice(None),) * steps_axis + (slice(self.horizon),)]
        return result

    def _time_axis_of(self, name: str, shape: tuple[int, ...]) -> int:
        if not isinstance(self.time_axis, int) or not -len(shape) <= self.time_axis < len(shape):
            raise ValueError(
                f"time_axis: a step's `{name}` has the shape {list(shape)}, with no axis {self.time_axis!r}; "
                "give another, or leave that output out of `outputs`"
            )
        return self.time_axis % len(shape)
