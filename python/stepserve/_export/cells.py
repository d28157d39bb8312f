"""Recurrent cells as plain operators.

On a GPU, PyTorch runs a cell as one fused operator. Release 2.11 cannot trace that, and Inductor cannot join
it to its neighbours in any release.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


class PlainCells(TorchFunctionMode):
    """Under this mode, `nn.GRUCell`, `nn.LSTMCell` and the functions behind them use no fused operator."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


# The arguments have PyTorch's names, since a caller may give them as keywords.
def _gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    input_reset, input_update, input_new = linear(input, w_ih, b_ih).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = linear(hx, w_hh, b_hh).chunk(3, 1)
    new = torch.tanh(input_new + torch.sigmoid(input_reset + hidden_reset) * hidden_new)
    return new + torch.sigmoid(input_update + hidden_update) * (hx - new)


def _lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    hidden, cell = hx
    admit, forget, new, emit = (linear(input, w_ih, b_ih) + linear(hidden, w_hh, b_hh)).chunk(4, 1)
    cell = torch.sigmoid(forget) * cell + torch.sigmoid(admit) * torch.tanh(new)
    return torch.sigmoid(emit) * torch.tanh(cell), cell


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
}
