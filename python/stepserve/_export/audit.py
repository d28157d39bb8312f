"""Reports what only the eager module can show, and chooses the autograd mode of the saved programs."""

import logging

import torch

from .._options import ExportError
from .attributes import borrowed
from .check import MODES, Checker, ModeFailure
from .errors import summary
from .graphs import FunctionUse, custom_functions, naive_growth
from .program import Program, Runner

_log = logging.getLogger("stepserve")


class Audit:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._failures: dict[str, ModeFailure] = {}
        """By mode, for all the saved programs together."""

    def examine_module(self, file: str, program: Program, device: torch.device, checker: Checker) -> None:
        """Logs a warning if there is something to know, before the slow work of compiling."""
        failures = checker.try_modes(program.flat)
        lines = [f"{mode}: {failures[mode].text if mode in failures else 'works'}" for mode in MODES]
        lines += [f"In your own loop, use {mode}." for mode in MODES if mode not in failures][:1]
        uses: dict[str, FunctionUse] = {}
        try:
            with borrowed(program.flat):
                uses = custom_functions(program, device)
            lines += [_describe(name, use) for name, use in uses.items()]
            if any(spec.feed for spec in program.inputs):
                with borrowed(program.flat):
                    growth = naive_growth(program, device)
                lines.append(f"An undetached loop with autograd on would gain {growth:,} bytes a step.")
        except Exception as error:  # Serving does not need this to work, so it must not stop an export.
            lines.append(
                f"Its graph was not measured, since with inputs that need gradients: {summary(error)}"
            )
        lines = [f"Audit of the eager module behind {file}:", *(f"  {line}" for line in lines)]
        self.lines += lines
        _log.log(logging.WARNING if failures or uses else logging.INFO, "%s", "\n".join(lines))

    def examine_saved(self, saved: Runner, checker: Checker) -> None:
        """Tracing and compiling remove what made the eager module fail in a mode. Scripting keeps it."""
        self._failures |= checker.try_modes(saved)

    def choose_mode(self, wanted: str | None) -> str | None:
        """The manifest's `mode`."""
        best = next((mode for mode in MODES if mode not in self._failures), None)
        if best is None:
            causes = "; ".join(f"under {mode}, it {self._failures[mode].text}" for mode in MODES)
            raise ExportError(f"no mode suits every saved program: {causes}")
        if wanted in self._failures:
            raise ExportError(
                f'mode: under {wanted}, the saved program {self._failures[wanted].text}; use "{best}"'
            )
        # The server's `auto` takes the first mode that runs, and cannot tell that its results are wrong.
        if wanted in (None, "auto") and any(self._failures[mode].ran for mode in MODES[: MODES.index(best)]):
            wanted = best
        if self.lines:
            self.lines.append(
                f"The server runs the saved program under {wanted if wanted in MODES else best}."
            )
        return wanted


def _describe(name: str, use: FunctionUse) -> str:
    kept = [f"saves {use.saved_bytes:,} bytes for backward"] if use.saved_bytes else []
    kept += [f"keeps {use.attribute_bytes:,} bytes as attributes of ctx"] if use.attribute_bytes else []
    calls = "1 call" if use.calls == 1 else f"{use.calls} calls"
    return f"Function {name}, {calls} a step, {' and '.join(kept) or 'saves no tensor of its own'}."
