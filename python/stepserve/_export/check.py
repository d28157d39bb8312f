"""Checks that a module is fit to serve, and that its saved program gives the same results."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._options import ExportError
from .attributes import borrowed
from .errors import curable_at, explained, summary
from .outputs import on_batch_of
from .program import Program, Runner
from .samples import Batch, free_dimensions, program_inputs, sample
from .specs import InputSpec, dtype_name, matches

MODES = ("inference", "no_grad", "grad")
"""In the order that the server tries them."""

_CHAINED_STEPS = 3
_LATE_POSITION = 1_000_000
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float32: 1e-3, torch.float64: 1e-6}


@dataclass(frozen=True)
class ModeFailure:
    """Why an autograd mode cannot be used. If it `ran`, its results were wrong."""

    ran: bool
    text: str


class Checker:
    def __init__(self, program: Program, device: torch.device, tolerance: float | None) -> None:
        self._program = program
        self._device = device
        self._tolerance = tolerance

    def check_module(self) -> None:
        """Runs before compiling, which is slow and cannot mend what this finds."""
        eager, sizes = self._program.flat, self._program.batch_sizes
        rows = next((rows for rows in sizes if rows >= 3), sizes[-1])
        batch = sample(self._program.inputs, rows)
        with on_batch_of(rows, self._program.inputs):
            together = self.run(eager, batch)
        with explained("forward failed"):
            if difference := self.difference(self.run(eager, batch), together):
                raise ExportError(
                    f"two runs on the same inputs differ: {difference}. Name the attributes that hold "
                    "state in state=[...], and draw any noise with PyTorch under lift_noise=True; "
                    "or pass check=False"
                )
            for row in sorted({0, 1, rows - 1}) if rows > 1 else ():
                # Among copies of itself, since a batch of one row may not be allowed.
                alone = self.run(eager, {name: x[[row] * sizes[0]] for name, x in batch.items()})
                if difference := self.difference(_row(together, row), _row(alone, 0)):
                    raise ExportError(
                        f"a row's result depends on the other rows of its batch: {difference}. "
                        "The server batches unrelated sequences. If the module takes one sample, pass "
                        "batched=False; otherwise keep rows apart or pass max_batch=1"
                    )
            self._check_first_row()

    def _check_first_row(self) -> None:
        """The example's first axis may be no batch at all, which batches of one row would never show."""
        program = self._program
        if program.example_rows == 1:
            return
        # Disturbed, since equal rows would hide it.
        batch = {
            k: x[program.example_rows :] for k, x in sample(program.inputs, 2 * program.example_rows).items()
        }
        with torch.set_grad_enabled(program.differentiates):
            whole = program.flat.run_whole(program_inputs(program.inputs, batch, self._device))
        expected = {
            name: (value if axis is None or axis >= value.ndim else value.select(axis, 0)).detach().cpu()
            for (name, axis), value in zip(program.module_axes.items(), whole, strict=True)
        }
        alone = self.run(program.flat, {name: x[[0] * program.batch_sizes[0]] for name, x in batch.items()})
        if difference := self.difference(_row(alone, 0), expected):
            raise ExportError(
                f"the example's first row gives another result alone: {difference}. If the module takes one "
                "sample, with no batch axis, pass batched=False"
            )

    def check_ranges(self) -> None:
        """The server passes on any value within a range, and a bad index can end its process."""
        for where, batch in self._bounds():
            with explained(f"forward failed on {where}", "Narrow the range, which includes both its ends."):
                self.run(self._program.flat, batch)

    def _bounds(self) -> Iterator[tuple[str, Batch]]:
        if self._device.type != "cpu":
            return  # On a GPU a bad index would end this process.
        batch = sample(self._program.inputs, self._program.batch_sizes[0])
        for spec in self._program.inputs:
            for bound in spec.bounds():
                value = torch.full_like(batch[spec.name], bound)
                yield f"`{spec.name}` at {bound}, an end of its range", batch | {spec.name: value}

    def check_positions(self) -> None:
        """A request chooses its position, and a compiled lookup that is out of bounds ends the process."""
        if self._device.type != "cpu":
            return  # On a GPU it would end this one.
        batch = sample(self._program.inputs, self._program.batch_sizes[0])
        for spec in self._program.inputs:
            if spec.options.fill != "step" or spec.options.range is not None:
                continue
            limits = torch.finfo(spec.dtype) if spec.dtype.is_floating_point else torch.iinfo(spec.dtype)
            late = torch.full_like(batch[spec.name], min(_LATE_POSITION, limits.max))
            try:
                self.run(self._program.flat, batch | {spec.name: late})
            except IndexError as error:
                raise ExportError(
                    f"input `{spec.name}`: the position is used as an index, and a long rollout would pass "
                    'its end; bound it with Input(fill="step", range=(0, LAST))'
                ) from error
            except Exception:  # The server survives any other error, which fails only its request.
                continue

    def try_modes(self, runner: Runner) -> dict[str, ModeFailure]:
        """The modes in which `runner` fails, or differs from the module as it is exported."""
        eager, failures = self._program.flat, {}
        batch = sample(self._program.inputs, self._program.batch_sizes[0])
        with borrowed(eager), explained("forward failed"):
            expected = self.run(eager, batch)
        for mode in MODES:
            try:
                # Or a tensor that it stores under inference mode would upset every later run.
                with borrowed(eager):
                    actual = self.run(runner, batch, mode)
            except Exception as error:
                failures[mode] = ModeFailure(ran=False, text=f"fails with {summary(error)}")
                continue
            if difference := self.difference(actual, expected):
                failures[mode] = ModeFailure(ran=True, text=f"differs from {self._export_mode}: {difference}")
        return failures

    @property
    def _export_mode(self) -> str:
        return "grad" if self._program.differentiates else "no_grad"

    def check_saved(self, saved: Runner) -> None:
        advice = (
            "Python branches, loops and numbers that depend on a tensor or its size are saved as constants: "
            "use tensor operations such as torch.where."
        )
        for case, first, steps in self._cases():
            batch: Batch | None = first
            for step in range(steps):
                if batch is None:
                    break
                where = f"{case}, step {step + 1}"
                with curable_at(self._program.example_rows), explained(f"forward failed on {where}"):
                    expected = self.run(self._program.flat, batch)
                self._require_declared_shapes(expected, where)
                with (
                    curable_at(self._program.example_rows),
                    explained(f"the saved program failed on {where}", advice),
                ):
                    actual = self.run(saved, batch)
                if difference := self.difference(actual, expected):
                    raise ExportError(
                        f"the saved program differs from eager PyTorch on {where}: {difference}\n"
                        f"{advice} If this is only rounding, raise `tolerance`."
                    )
                # Both go on from the same state, or a chaotic model would fail on rounding alone.
                batch = self._advance(batch, actual)

    def _cases(self) -> Iterator[tuple[str, Batch, int]]:
        inputs, sizes = self._program.inputs, self._program.batch_sizes
        steps = _CHAINED_STEPS if any(spec.feed or spec.options.fill for spec in inputs) else 1
        small = sorted({sizes[0], sizes[min(2, len(sizes) - 1)]})
        for rows in small:
            yield f"a batch of {rows}", sample(inputs, rows), steps
        if sizes[-1] not in small:
            yield f"a batch of {sizes[-1]}", sample(inputs, sizes[-1]), 1
        for label, free in free_dimensions(inputs).items():
            for size, rows in {free.largest: small[0], free.other: small[-1]}.items():
                yield f"a batch of {rows} with `{label}` at {size}", sample(inputs, rows, {label: size}), 1
        for where, batch in self._bounds():
            # Kernels may differ on overflow, and on a row that is wholly masked.
            if all(value.isfinite().all() for value in self.run(self._program.flat, batch).values()):
                yield where, batch, 1

    def run_any_rows(self, runner: Runner, batch: Batch) -> Batch:
        """Splits and fills up the batch, as the server does."""
        sizes, parts = self._program.batch_sizes, []
        for rows in torch.arange(len(next(iter(batch.values())))).split(sizes[-1]):
            picks = rows[torch.arange(next(size for size in sizes if size >= len(rows))) % len(rows)]
            outputs = self.run(runner, {name: value[picks] for name, value in batch.items()})
            parts.append({name: value[: len(rows)] for name, value in outputs.items()})
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def run(self, runner: Runner, batch: Batch, mode: str | None = None) -> Batch:
        program, mode = self._program, mode or self._export_mode
        # Made outside the mode, as the server makes them.
        inputs = program_inputs(program.inputs, batch, self._device)
        with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "grad"):
            values = runner(*inputs)
        return {
            spec.name: value.detach().movedim(spec.batch_axis, 0).to("cpu", copy=True)
            for spec, value in zip(program.outputs, values, strict=True)
        }

    def _advance(self, batch: Batch, outputs: Batch) -> Batch | None:
        """The next step's inputs, or None where the server would end the sequence."""
        program = self._program
        if any(spec.options.done and outputs[spec.name].any() for spec in program.outputs):
            return None
        following = {spec.name: next_value(spec, batch[spec.name], outputs) for spec in program.inputs}
        return following if all(spec.allows(following[spec.name]) for spec in program.inputs) else None

    def _require_declared_shapes(self, outputs: Batch, where: str) -> None:
        for spec in self._program.outputs:
            row = list(outputs[spec.name].shape[1:])
            if not matches(spec.shape, row):
                raise ExportError(
                    f"output `{spec.name}`: expected rows of shape {spec.shape}, got {row} on {where}. "
                    "An output's shape may depend on the shapes of the inputs, but not on their values"
                )

    def difference(self, actual: Batch, expected: Batch) -> str | None:
        for name, wanted in expected.items():
            got = actual[name]
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                found, due = (f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (got, wanted))
                return f"output `{name}` is {found}, not {due}"
            wrong = ~self._close(got, wanted)
            if wrong.any():
                return (
                    f"output `{name}` in {int(wrong.sum())} of {wrong.numel()} elements, "
                    f"such as {got[wrong][0].item():.6g} for {wanted[wrong][0].item():.6g}"
                )
        return None

    def _close(self, got: Tensor, wanted: Tensor) -> Tensor:
        if not wanted.is_floating_point():
            return got == wanted
        tolerance = _TOLERANCES[wanted.dtype] if self._tolerance is None else self._tolerance
        # Rounding errors follow the size of the whole tensor, not of an element that is near zero.
        sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
        typical = max(sizes.median().item() if sizes.numel() else 0, 1e-3)
        return torch.isclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def _row(batch: Batch, row: int) -> Batch:
    return {name: value[row] for name, value in batch.items()}


def next_value(spec: InputSpec, value: Tensor, outputs: Batch) -> Tensor:
    if spec.options.fill == "step":
        return value + 1
    if spec.feed is None:
        return value
    fed = outputs[spec.feed]
    if spec.window is None:
        return fed
    axis = spec.window + 1
    joined = torch.cat([value, fed if fed.ndim == value.ndim else fed.unsqueeze(axis)], axis)
    return joined.narrow(axis, -value.shape[axis], value.shape[axis])
