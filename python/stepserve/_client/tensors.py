"""NumPy arrays into a `ModelInferRequest`, and out of its response."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import schema
from .arrays import DATATYPES, DTYPES, as_array

Inputs = Mapping[str, ArrayLike]


class Result(dict[str, NDArray[Any]]):
    """A response's outputs, by name.

    Attributes:
        step: The index, within its request, of the first step that it holds.
        seed: The seed of the model's noise. Sending it again repeats the result.
        version: The version of the model that ran.
    """

    step: int
    seed: int
    version: int


def request(
    model: str,
    version: int | None,
    inputs: Inputs | None = None,
    outputs: Iterable[str] | None = None,
    **parameters: int | None,
) -> Any:
    """Parameters that are None are left out."""
    message = schema.INFER.request(model_name=model, model_version=version_text(version))
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"inputs: expected a dict of arrays by name, got {type(inputs).__name__}")
    for name, value in (inputs or {}).items():
        array = as_array(name, value)
        message.inputs.add(name=name, datatype=DATATYPES[array.dtype.name], shape=array.shape)
        if array.dtype.str.startswith(">"):
            array = array.byteswap()
        message.raw_input_contents.append(array.tobytes())
    for name in [outputs] if isinstance(outputs, str) else outputs or ():
        message.outputs.add(name=name)
    for name, number in parameters.items():
        if number is not None:
            _set_integer(message.parameters[name], name, number)
    return message


def version_text(version: int | None) -> str:
    return "" if version is None else str(version)


def set_id(parameter: Any, id: str | int) -> None:
    if isinstance(id, str):
        parameter.string_param = id
    else:
        _set_integer(parameter, "id", id)


def _set_integer(parameter: Any, name: str, value: int) -> None:
    try:
        number = operator.index(value)
        setattr(parameter, "int64_param" if number < 2**63 else "uint64_param", number)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: expected a 64-bit integer, got {value!r}") from None


def integer(response: Any, name: str) -> int:
    """The server sends every number as an int64, whatever its top bit."""
    return int(response.parameters[name].int64_param) % 2**64


def result(response: Any) -> Result:
    arrays = Result()
    for output, data in zip(response.outputs, response.raw_output_contents, strict=True):
        # An array over `bytes` would be read-only.
        arrays[output.name] = np.frombuffer(bytearray(data), _dtype(output)).reshape(tuple(output.shape))
    arrays.step, arrays.seed = integer(response, "step"), integer(response, "seed")
    arrays.version = int(response.model_version)
    return arrays


def _dtype(output: Any) -> np.dtype[Any]:
    if output.datatype == "BF16":
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError(
                f"output `{output.name}` is bfloat16, which NumPy lacks: run `pip install ml_dtypes`"
            ) from None
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if output.datatype not in DTYPES:
        raise TypeError(f"output `{output.name}`: expected numbers, got {output.datatype}; use `generate`")
    return np.dtype(DTYPES[output.datatype]).newbyteorder("<")
