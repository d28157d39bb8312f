"""Casts a request's inputs to the dtypes that its model takes."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import schema
from .arrays import DTYPES
from .connection import Connection, Deadline, RequestError, T

# Metadata leaves out inputs that have an `init`, and says nothing of a version that only a sequence still
# holds. For those, the server's refusal is the one place that gives the dtype.
_WRONG_DTYPE = re.compile(r"input `(.*)`: expected ([A-Z0-9]+), got [A-Z0-9]+\b")


class Caster:
    """Sends requests over a connection, and remembers the dtypes of that server's models."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._known: dict[tuple[str, str], dict[str, str]] = {}

    async def metadata(self, model: str, version: str, timeout: float | None) -> Any:
        request = schema.METADATA.request(name=model, version=version)
        metadata = await self.connection.call(schema.METADATA, request, timeout)
        datatypes = {tensor.name: tensor.datatype for tensor in metadata.inputs}
        self._known.setdefault((model, version), {}).update(datatypes)
        return metadata

    async def infer(self, request: Any, timeout: float | None, version: str | None = None) -> Any:
        def attempt(cast: Any, left: float | None) -> Awaitable[Any]:
            return self.connection.call(schema.INFER, cast, left)

        return await self.send(request, timeout, attempt, version)

    async def send(
        self,
        request: Any,
        timeout: float | None,
        attempt: Callable[[Any, float | None], Awaitable[T]],
        version: str | None = None,
    ) -> T:
        """`version` is that of the request's sequence, if it has begun.

        A request that is refused for a dtype has changed nothing, so it is cast anew and sent again.
        """
        deadline = Deadline(timeout)
        key = (request.model_name, request.model_version if version is None else version)
        if request.inputs and key not in self._known:
            # If the cause matters, the request itself fails for it.
            with contextlib.suppress(RequestError):
                await self.metadata(*key, deadline.left())
        refusals = set()
        while True:
            try:
                response = await attempt(self.cast(request, version), deadline.left())
            except RequestError as error:
                found = _WRONG_DTYPE.search(error.args[1]) if error.code == "INVALID_ARGUMENT" else None
                names = [tensor.name for tensor in request.inputs]
                if not found or found[1] not in names or found[2] not in DTYPES or found[0] in refusals:
                    raise
                refusals.add(found[0])
            else:
                if request.inputs:
                    self._known.setdefault(key, {})
                return response
            self._known.setdefault(key, {})[found[1]] = found[2]
            # The dtype is certain now, so a value that does not fit it is the caller's error.
            _cast_input(request, names.index(found[1]), found[2])

    def cast(self, request: Any, version: str | None = None) -> Any:
        """An input that does not fit is left alone, since a reload may have changed its dtype."""
        known = self._known.get(
            (request.model_name, request.model_version if version is None else version), {}
        )
        cast = request
        for index, tensor in enumerate(request.inputs):
            datatype = known.get(tensor.name, tensor.datatype)
            if datatype == tensor.datatype or datatype not in DTYPES:
                continue
            if cast is request:
                cast = schema.INFER.request()
                cast.CopyFrom(request)
            with contextlib.suppress(ValueError):
                cast.raw_input_contents[index] = _cast_input(request, index, datatype)
                cast.inputs[index].datatype = datatype
        return cast


def _cast_input(request: Any, index: int, datatype: str) -> bytes:
    tensor, dtype = request.inputs[index], DTYPES[datatype]
    values = _values(request.raw_input_contents[index], DTYPES[tensor.datatype])
    with np.errstate(all="ignore"):
        if "float" in dtype:
            data = _to_bfloat16(values) if dtype == "bfloat16" else values.astype(_little_endian(dtype))
            changed = np.isinf(_from_bfloat16(data) if dtype == "bfloat16" else data) & ~np.isinf(values)
        else:
            data, changed = values.astype(_little_endian(dtype)), ~_are_held(values, dtype)
    if changed.any():
        first = int(changed.argmax())
        value, place = values[first].item(), [int(at) for at in np.unravel_index(first, tuple(tensor.shape))]
        shown = "a NaN or masked value" if value != value else value
        raise ValueError(
            f"input `{tensor.name}`: the model takes {dtype}, which cannot hold {shown} (at {place})"
        )
    return data.tobytes()


def _are_held(values: NDArray[Any], dtype: str) -> NDArray[np.bool_]:
    """Which are whole numbers in the range of an integer dtype, or of bool."""
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind == "f":
        # A float64 holds `high + 1` exactly, and may not hold `high`.
        values = values.astype(np.float64)
        return np.asarray((values >= float(low)) & (values < float(high + 1)) & (values == np.trunc(values)))
    if values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    own = np.iinfo(values.dtype)
    return (values >= max(low, own.min)) & (values <= min(high, own.max))


def _little_endian(dtype: str) -> np.dtype[Any]:
    return np.dtype(dtype).newbyteorder("<")


def _values(data: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "bfloat16":
        return _from_bfloat16(np.frombuffer(data, "<u2"))
    return np.frombuffer(data, _little_endian(dtype))


# A bfloat16 is the top half of a float32. With these two, sending one needs no ml_dtypes.
def _from_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_bfloat16(values: NDArray[Any]) -> NDArray[Any]:
    single = values.astype(np.float32)
    bits = single.view(np.uint32)
    nearest_even = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(single), 0x7FC0, nearest_even).astype("<u2")
