"""Step programs and their folders. Manifests are written by hand, since the exporter needs NumPy."""

import functools
from pathlib import Path

import torch
from torch import Tensor, nn

from .compiler import need_compiler
from .host import Host

MAX_BATCH = 32


class Forecaster(nn.Module):
    """A recurrent state, and a window of its own last four predictions."""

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
        self.cell, self.head = nn.GRUCell(64, 256), nn.Linear(256, 16)

    def forward(self, window: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.cell(window.flatten(1), hidden)
        # The oldest value comes back, so that rows stay distinct however long they run.
        return 0.1 * self.head(hidden) - window[:, 0], hidden

    @staticmethod
    def start(rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
        window = torch.randn(rows, 4, 16, generator=torch.Generator().manual_seed(rows))
        return window.to(device), torch.zeros(rows, 256, device=device)

    @torch.inference_mode()
    def rollout(self, window: Tensor, hidden: Tensor, steps: int, every: int = 1) -> Tensor:
        """The loop that one would write without a server."""
        values = []
        for step in range(1, steps + 1):
            value, hidden = self(window, hidden)
            window = torch.cat([window[:, 1:], value[:, None]], 1)
            if step % every == 0:
                values.append(value)
        return torch.stack(values, 1).cpu()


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


@functools.cache
def scripted(host: Host, model: type[Forecaster | Hungry] = Forecaster) -> Path:
    folder = _folder(host, f"scripted-{model.__name__}", "model.pt", model.TENSORS)
    torch.jit.script(model().eval()).save(str(folder / "model.pt"))
    return folder


@functools.cache
def compiled(host: Host) -> Path:
    need_compiler(host)
    folder = _folder(host, "compiled", "model.pt2", Forecaster.TENSORS)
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
    )
