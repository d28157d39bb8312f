"""What a caller of `export` can say about a model, and the error it gets back. Free of torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor, nn
    from torch.export import ExportedProgram


class ExportError(ValueError):
    """The model cannot be exported as described. The folder is as it was before."""


@dataclass(frozen=True, kw_only=True)
class Input:
    """Manifest keys of one input, or of every tensor in a dict, list or tuple.

    Shapes, and the axis in `window`, leave out the batch axis.

    Attributes:
        batch_axis: Where the module wants the batch: 1 for an LSTM's state.
        constant: All rows share the example, such as a graph's edges. It is saved in the program.
        init: The first value: `"zeros"`, `"example"` (the example's first row), `"start.NAME"`, or a
            number or array that broadcasts to one row. Without it the first request gives the value.
        window: The axis along which the fed-back output is appended while the oldest entries drop out.
        range: Inclusive bounds, checked before every step. Give one to every index.
        per_step: A rollout may give one value for each step.
        required: Every request that steps must send it. It is never held from an earlier request.
        fill: The server supplies the position, or seeded noise.
        shape: The example's shape, with -1 or a name for each free dimension. Inputs that share a name
            agree in that dimension.
        max_shape: The bounds of `shape`. Defaults to the largest of `pad_to`.
        pad: A value with which short inputs can be padded without changing any result.
        pad_side: Where the padding goes; the end by default.
        pad_to: The sizes to which the free dimension is padded, so that unequal rows share a batch.
    """

    batch_axis: int = 0
    constant: bool = False
    init: str | Tensor | ArrayLike | None = None
    window: int | None = None
    range: tuple[float, float] | None = None
    per_step: bool = False
    required: bool = False
    fill: Literal["step", "normal", "uniform"] | None = None
    shape: Sequence[int | str] | None = None
    max_shape: Sequence[int] | None = None
    pad: float | None = None
    pad_side: Literal["start", "end"] | None = None
    pad_to: Sequence[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Output:
    """Manifest keys of one output, or of every tensor in a dict, list or tuple.

    Attributes:
        send: False returns it only to a request that names it.
        done: A bool that ends its sequence when any element is true.
        finite: A step that makes NaN or infinity there fails, and is not committed.
        batch_axis: Needed only when one batch size is allowed. Otherwise it is found by running the module.
        max_shape: The bounds of an output with a free dimension.
    """

    send: bool = True
    done: bool = False
    finite: bool = False
    batch_axis: int | None = None
    max_shape: Sequence[int] | None = None


@dataclass(frozen=True)
class Start:
    """A module run once per sequence, such as an encoder. `Input(init="start.NAME")` takes its outputs.

    The attributes mean what the arguments of `export` with the same names do.
    """

    module: nn.Module | ExportedProgram | Callable[..., object]
    example_inputs: object
    _: KW_ONLY
    inputs: Mapping[str, Input] | None = None
    outputs: Mapping[str, Output | None] | None = None
    output_names: Sequence[str] | None = None
