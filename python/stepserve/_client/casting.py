"""Casts a request's inputs to the dtypes that its model takes."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import schema
from .arrays import DTYPES
from .connection import Connection, Deadline, RequestError, T

Datatypes = Mapping[str, str]
"""The protocol's name for each input's dtype."""


class Caster:
    """Sends requests over a connection, and remembers the dtypes of that server's models."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.known: dict[tuple[str, str], Datatypes] = {}
        """By model and version, as a request names them."""

    async def metadata(self, model: str, version: str, timeout: float | None) -> Any:
        request = schema.METADATA.request(name=model, version=version)
        metadata = await self.connection.call(schema.METADATA, request, timeout)
        inputs = [*metadata.inputs, *metadata.optional_inputs]
        self.known[model, version] = {tensor.name: tensor.datatype for tensor in inputs}
        return metadata

    async def fetch(self, model: str, version: str, timeout: float | None) -> Datatypes:
        """Empty if the server won't say. If the cause matters, the request itself fails for it."""
        with contextlib.suppress(RequestError):
            await self.metadata(model, version, timeout)
        return self.known.setdefault((model, version), {})

    async def infer(self, request: Any, timeout: float | None) -> Any:
        def attempt(sent: Any, left: float | None) -> Awaitable[Any]:
            return self.connection.call(schema.INFER, sent, left)

        return await self.send(request, timeout, attempt)

    async def send(
        self, request: Any, timeout: float | None, attempt: Callable[[Any, float | None], Awaitable[T]]
    ) -> T:
        """A request that is refused for a dtype has changed nothing, so it is cast anew and sent again."""
        deadline, key = Deadline(timeout), (request.model_name, request.model_version)
        if request.inputs and key not in self.known:
            await self.fetch(*key, deadline.left())
        sent = self.guess(request)
        try:
            return await attempt(sent, deadline.left())
        except RequestError as error:
            if error.code != "INVALID_ARGUMENT" or not request.inputs:
                raise
            current = await self.fetch(*key, deadline.left())
            if not any(_wanted(tensor, current) for tensor in sent.inputs):
                raise
        return await attempt(cast(request, current), deadline.left())

    def guess(self, request: Any) -> Any:
        """A request that does not fit is left alone, since a reload may have changed the dtypes."""
        try:
            return cast(request, self.known.get((request.model_name, request.model_version), {}))
        except ValueError:
            return request


def cast(request: Any, datatypes: Datatypes) -> Any:
    """Raises ValueError if a value would change by more than rounding."""
    changes = {i: wanted for i, tensor in enumerate(request.inputs) if (wanted := _wanted(tensor, datatypes))}
    if not changes:
        return request
    copy = schema.INFER.request()
    copy.CopyFrom(request)
    for index, datatype in changes.items():
        copy.raw_input_contents[index] = _cast_input(request, index, datatype)
        copy.inputs[index].datatype = datatype
    return copy


def _wanted(tensor: Any, datatypes: Datatypes) -> str | None:
    """The dtype to cast it to, if any."""
    datatype = datatypes.get(tensor.name)
    return datatype if datatype != tensor.datatype and datatype in DTYPES else None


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
