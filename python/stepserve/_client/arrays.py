"""What a caller gives as an input, as a NumPy array."""

import contextlib
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
}
"""The protocol's name for each of NumPy's."""
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Its dtype is one of `DATATYPES`. A masked element becomes NaN, which only a float input can take."""
    try:
        array = _convert(value)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"input `{name}`: cannot be read as an array: {error}") from None
    if array.dtype.name not in DATATYPES:
        raise TypeError(f"input `{name}`: expected an array of real numbers or bools, got {array.dtype}")
    return array


def stacked(items: Sequence[Any]) -> NDArray[Any]:
    """Whole numbers stay exact. NumPy alone rounds a large integer that is beside a float."""
    array = np.asarray(items)
    if array.dtype == np.float64 and (np.abs(array) >= 2**53).any() and (array == np.trunc(array)).all():
        with contextlib.suppress(OverflowError):
            exact = np.array(items, object).astype(np.int64)
            if (exact.astype(object) != array.astype(object)).any():
                return exact
    return array


def _convert(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray and value.dtype != object:
        return value
    # Whoever has a tensor has imported torch.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().to_dense().cpu()
        if value.is_floating_point() and value.dtype not in (torch.float16, torch.float64):
            # NumPy lacks bfloat16 and the 8-bit floats. float32 holds them exactly.
            value = value.float()
        return np.asarray(value.numpy(force=True))
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value) or value.dtype.name not in DATATYPES:
            return np.asarray(value)
        return np.asarray(
            np.ma.filled(value if value.dtype.kind == "f" else value.astype(np.float64), np.nan)
        )
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {bool, int, float}:
        # NumPy would drop its items' masks, and fail on their gradients.
        value = [_convert(item) for item in value]
    array = stacked(value) if isinstance(value, list | tuple) else np.asarray(value)
    if array.dtype == object and all(isinstance(item, numbers.Real) for item in array.flat):
        array = np.array(array.tolist())
        # Still objects, if an integer has over 64 bits.
        return array.astype(np.float64) if array.dtype == object else array
    return array
