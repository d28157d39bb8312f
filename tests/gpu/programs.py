"""Step programs and their folders. Manifests are written by hand, since the exporter needs NumPy."""

from pathlib import Path

import torch
from torch import Tensor, nn

from .compiler import need_compiler
from .fields import Field
from .host import Host

MAX_BATCH = 32


class GatedCell(nn.Module):
    """A GRU cell in plain operators. PyTorch 2.11 can't export the fused one for CUDA."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_hidden = nn.Linear(inputs, 3 * width), nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        new, old = self.from_input(x).chunk(3, 1), self.from_hidden(hidden).chunk(3, 1)
        reset, keep = torch.sigmoid(new[0] + old[0]), torch.sigmoid(new[1] + old[1])
        return torch.lerp(torch.tanh(new[2] + reset * old[2]), hidden, keep)


class Forecaster(nn.Module):
    """A recurrent state, and a window of its own last four predictions."""

    SENT = "window"
    TENSORS = """
        input = [
            { name = "window", dtype = "float32", shape = [4, 16], feed = "value", window = 0 },
            { name = "hidden", dtype = "float32", shape = [256], feed = "hidden_next", init = "zeros" },
        ]
        output = [
            { name = "value", dtype = "float32", shape = [16] },
            { name = "hidden_next", dtype = "float32", shape = [256], send = false },
        ]
    """

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = GatedCell(64, 256), nn.Linear(256, 16)

    def forward(self, window: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.cell(window.flatten(1), hidden)
        # The oldest value comes back, so that rows stay distinct however long they run.
        return 0.1 * self.head(hidden) - window[:, 0], hidden

    @staticmethod
    def start(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        window = torch.randn(rows, 4, 16, generator=torch.Generator().manual_seed(rows))
        return window.to(device), torch.zeros(rows, 256, device=device)

    def advance(self, window: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        value, hidden = self(window, hidden)
        return torch.cat([window[:, 1:], value[:, None]], 1), hidden

    @staticmethod
    def value(window: Tensor, hidden: Tensor) -> Tensor:
        return window[:, -1]

    @torch.inference_mode()
    def rollout(self, window: Tensor, hidden: Tensor, steps: int) -> Tensor:
        values = []
        for _ in range(steps):
            window, hidden = self.advance(window, hidden)
            values.append(self.value(window, hidden))
        return torch.stack(values, 1).cpu()


class Noisy(nn.Module):
    """Returns the noise that the server gives it. An odd length leaves half of a normal pair unused."""

    TENSORS = """
        input = [
            { name = "scale", dtype = "float32", shape = [1] },
            { name = "kick", dtype = "float32", shape = [4099], fill = "normal" },
            { name = "jitter", dtype = "float32", shape = [4099], fill = "uniform" },
        ]
        output = [
            { name = "normal", dtype = "float32", shape = [4099] },
            { name = "uniform", dtype = "float32", shape = [4099] },
        ]
    """

    def forward(self, scale: Tensor, kick: Tensor, jitter: Tensor) -> tuple[Tensor, Tensor]:
        return scale * kick, scale * jitter


class Hungry(nn.Module):
    """Counts its steps, and needs as many MiB of scratch as its rows ask for in all."""

    TENSORS = """
        input = [
            { name = "mebibytes", dtype = "int64", shape = [], range = [0, 4096] },
            { name = "count", dtype = "float32", shape = [], feed = "counted" },
        ]
        output = [{ name = "counted", dtype = "float32", shape = [] }]
    """

    def forward(self, mebibytes: Tensor, count: Tensor) -> Tensor:
        count.add_(1)  # Before the allocation, so that a retry from a used copy would count twice.
        scratch = torch.zeros([int(mebibytes.sum()) * 262144 + 1], device=count.device)
        return count + scratch[-1]


def _folder(host: Host, name: str, program: str, tensors: str) -> Path:
    folder = host.folder / name
    folder.mkdir(exist_ok=True)
    (folder / "model.toml").write_text(f'program = "{program}"\nmax_batch = {MAX_BATCH}\n{tensors}')
    return folder


def scripted(host: Host, model: type[Forecaster | Hungry | Noisy | Field] = Forecaster) -> Path:
    folder = _folder(host, f"scripted-{model.__name__}", "model.pt", model.TENSORS)
    torch.jit.script(model().eval()).save(str(folder / "model.pt"))
    return folder


def compiled(host: Host) -> Path:
    folder = _folder(host, "compiled", "model.pt2", Forecaster.TENSORS)
    if (folder / "model.pt2").exists():
        return folder
    need_compiler(host)
    model, example = Forecaster().eval().to(host.device), Forecaster.start(MAX_BATCH, host.device)
    with torch.no_grad():
        program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2)
        # With PyTorch's defaults, as users' own packages are: it refuses one row, so the server must pad.
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return folder


def exported(host: Host) -> Path:
    import stepserve

    need_compiler(host)
    return stepserve.export(
        Forecaster().to(host.device),
        Forecaster.start(2, host.device),
        host.folder / "exported",
        output_names=["value", "hidden_next"],
        feed={"window": "value", "hidden": "hidden_next"},
        inputs={"window": stepserve.Input(window=0), "hidden": stepserve.Input(init="zeros")},
        tune=False,
    )
