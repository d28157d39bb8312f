"""Step programs with rows of megabytes. A request sends one number a row, and gets a few back."""

import torch
from torch import Tensor, nn


def _tensors(shape: list[int], output_shape: list[int], options: str = "", others: str = "") -> str:
    return f"""
        input = [
            {{ name = "drive", dtype = "float32", shape = [1] }},
            {{ name = "field", dtype = "float32", shape = {shape}, feed = "next", init = "zeros"{options} }},
            {others}
        ]
        output = [
            {{ name = "value", dtype = "float32", shape = [16] }},
            {{ name = "next", dtype = "float32", shape = {output_shape}, send = false }},
        ]
    """


class Field(nn.Module):
    """A running sum, which is bound by memory traffic. The others change its step."""

    SENT = "drive"
    SHAPE: tuple[int, ...] = (2**20,)
    TENSORS = _tensors([2**20], [2**20])

    def forward(self, drive: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        field = field + drive
        return field[:, :16], field

    def start(self, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        drive = torch.linspace(0.5, 1, rows, device=device)[:, None]
        return drive, torch.zeros(rows, *self.SHAPE, device=device)

    def advance(self, drive: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        return drive, self(drive, field)[1]

    @staticmethod
    def value(drive: Tensor, field: Tensor) -> Tensor:
        return field[:, :16]


class Stencil(Field):
    """The half that it returns gets no noise, so that a loop with other noise can be compared."""

    SHAPE = (2, 2**19)
    TENSORS = _tensors(
        [2, 2**19],
        [2, 2**19],
        others='{ name = "noise", dtype = "float32", shape = [2, 524288], fill = "normal" },',
    )

    def __init__(self) -> None:
        super().__init__()
        self.spread = nn.Buffer(torch.tensor([[0.0], [0.1]]))

    def forward(self, drive: Tensor, field: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        field = 0.5 * field + 0.24 * (field.roll(1, 2) + field.roll(-1, 2)) + self.spread * noise
        field = field + drive[:, None]
        return field[:, 0, :16], field

    def advance(self, drive: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        return drive, self(drive, field, torch.randn_like(field))[1]

    @staticmethod
    def value(drive: Tensor, field: Tensor) -> Tensor:
        return field[:, 0, :16]


class Frames(Field):
    """Predicts a frame from a window of the last four."""

    SHAPE = (4, 3, 256, 256)
    TENSORS = _tensors([4, 3, 256, 256], [3, 256, 256], ", window = 0")

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(12, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)

    def forward(self, drive: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        frame = self.second(self.first(field.flatten(1, 2)).relu()) + drive[:, None, None]
        return frame[:, 0, 0, :16], frame

    def advance(self, drive: Tensor, field: Tensor) -> tuple[Tensor, Tensor]:
        return drive, torch.cat([field[:, 1:], self(drive, field)[1][:, None]], 1)

    @staticmethod
    def value(drive: Tensor, field: Tensor) -> Tensor:
        return field[:, -1, 0, 0, :16]
