"""Saves a program for each device: checks and audits it, and tunes it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from . import tuning
from .audit import Audit
from .check import Checker
from .devices import on_device
from .errors import curable_at, explained
from .formats import Format
from .program import Program
from .reference import Reference, compare


@dataclass
class Saver:
    folder: Path
    format: Format
    devices: Sequence[torch.device]
    check: bool
    tolerance: float | None
    tune: bool
    audit: Audit = field(default_factory=Audit)
    notes: list[str] = field(default_factory=list)
    """What tuning chose."""

    def save(self, program: Program, stem: str, reference: Reference | None) -> str | dict[str, str]:
        """Returns the manifest's `program` key."""
        files = {}
        read_only = {spec.name for spec in program.inputs}
        for device in self.devices:
            name = (f"{stem}.{device.type}" if len(self.devices) > 1 else stem) + self.format.suffix
            module = on_device(program.flat.step.module, device)
            placed = replace(program, flat=program.flat.around(module, device))
            read_only &= self._save_file(placed, device, self.folder / name, reference)
            files[device.type] = name
        for spec in program.inputs:
            spec.read_only = spec.name in read_only
        return files if len(files) > 1 else files[self.devices[0].type]

    def _save_file(
        self, program: Program, device: torch.device, path: Path, reference: Reference | None
    ) -> set[str]:
        checker = Checker(program, device, self.tolerance)
        if self.check:
            checker.check_module()
            checker.check_positions()
            checker.check_ranges()
            self.audit.examine_module(path.name, program, device, checker)
        if reference is not None:
            compare(reference, program, checker, program.flat)
        # The batching is our own work, so it is always checked, and one row at a time can do without it.
        checks_saved = self.check or program.uses_vmap
        with curable_at(1) if program.uses_vmap else nullcontext():
            unwritten = self.format.save(program, device, path)
            if checks_saved or reference is not None:
                with explained("the saved program does not load"):
                    saved = self.format.load(path)
            if checks_saved:
                checker.check_saved(saved)
            if reference is not None:
                compare(reference, program, checker, saved)
        if self.check:
            self.audit.examine_saved(saved, checker)
        if self.tune and tuning.applies(program, device):
            unwritten, note = tuning.tune(program, tuning.Package(path, unwritten), checker)
            self.notes.append(note)
        return unwritten
