"""`stepserve.export`: describe, link, audit, save, check, tune, publish."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from .._options import ExportError, Input, Output, Start
from . import tuning
from .audit import Audit
from .check import Checker
from .cpu import PORTABLE_TARGETS, compiling_for
from .devices import borrowed, choose_devices, on_device
from .errors import explained, require_choice
from .folder import staged
from .formats import FORMATS, Format
from .links import link
from .manifest import write_manifest
from .program import Program, describe
from .settings import allowed_batch_sizes, choice, count, duration, timeout


def export(
    module: nn.Module,
    example_inputs: object,
    folder: str | PathLike[str],
    feed: Mapping[str, str] | None = None,
    *,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[str, Output | None] | None = None,
    output_names: Sequence[str] | None = None,
    start: Start | None = None,
    format: Literal["aoti", "torchscript"] = "aoti",
    device: str | torch.device | Sequence[str] | None = None,
    cpu_target: Literal["native", "x86-64-v2", "x86-64-v3", "x86-64-v4"] = "native",
    check: bool = True,
    tolerance: float | None = None,
    tune: bool | None = None,
    max_batch: int | None = None,
    batch_sizes: Sequence[int] | None = None,
    mode: Literal["auto", "inference", "no_grad", "grad"] | None = None,
    advertise: Literal["plain", "sequence", "decoupled"] | None = None,
    max_wait: str | timedelta | None = None,
    idle_timeout: str | timedelta | None = None,
    stall_timeout: str | timedelta | None = None,
    durable: bool = False,
    max_sequences: int | None = None,
    max_steps: int | None = None,
    ops: Sequence[str | PathLike[str]] = (),
) -> Path:
    """Writes `module`, one step of a loop, as a model folder that `stepserve serve` can load.

    Tensors are named after the arguments of `forward` and the keys, fields and positions within them:
    `x`, `state.h`, `frames.0`. The name of a container stands for all that it holds.

    Args:
        module: The step. It is exported in eval mode and left as it was.
        example_inputs: A tuple of arguments, a dict of keyword arguments, or the only argument. Each
            tensor has a batch axis, of any size. Anything else is saved as a constant.
        folder: Where to write. An earlier export there is replaced once this one has succeeded.
        feed: For each fed-back input, the output that becomes its next value. A list fed by one output
            becomes one stacked input: the output is appended and the oldest entry drops out.
        inputs: Manifest keys, by input.
        outputs: Manifest keys, by output. None leaves that output out of the program.
        output_names: A name for each returned tensor, or for each item of the returned tuple.
        start: A module that runs once per sequence and gives inputs their first values.
        format: "aoti" compiles with AOTInductor, for this kind of machine, in a minute or so.
            "torchscript" traces in seconds.
        device: "cpu", "cuda", or both for a program each. Defaults to where the module is.
        cpu_target: The CPUs that an "aoti" program must run on, also when it is for a GPU. "native" may use
            all that this CPU has. "x86-64-v3" runs on any with AVX2, and "x86-64-v4" on any with AVX-512.
        check: Whether to test that rows are independent and that the saved program equals the module, and
            to audit the module's use of autograd. The audit is logged, and noted in the manifest.
        tolerance: The relative error that the check allows. Defaults to 1e-3 for float32.
        tune: Whether to compile an "aoti" program for a CPU a second time, with frozen weights and tuned
            matrix products, and keep that package if it gives the same results sooner. Defaults to `check`.
        max_batch: The most rows in one step. Defaults to 32, or to the largest of `batch_sizes`.
        batch_sizes: The only batch sizes that the program is given.
        mode: The server's autograd mode. By default the server chooses, unless it would choose wrongly.
        advertise, max_wait, idle_timeout, stall_timeout, durable, max_sequences, max_steps: Written to
            the manifest as they are.
        ops: Libraries of custom operators, already loaded into this process. They are copied to `folder`.

    Returns:
        The folder.

    Raises:
        ExportError: With the cause and, where there is one, the fix.
    """
    require_choice("format", format, FORMATS)
    require_choice("cpu_target", cpu_target, ["native", *PORTABLE_TARGETS])
    sizes = allowed_batch_sizes(max_batch, batch_sizes)
    settings = {
        "max_batch": sizes[-1],
        "batch_sizes": None if batch_sizes is None else sizes,
        "mode": choice("mode", mode, "auto", "inference", "no_grad", "grad"),
        "advertise": choice("advertise", advertise, "plain", "sequence", "decoupled"),
        "max_wait": duration("max_wait", max_wait),
        "durable": bool(durable) or None,
        "idle_timeout": timeout("idle_timeout", idle_timeout),
        "stall_timeout": timeout("stall_timeout", stall_timeout),
        "max_sequences": count("max_sequences", max_sequences),
        "max_steps": count("max_steps", max_steps),
        "ops": [Path(library).name for library in ops] or None,
    }
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(borrowed(module))
        if format == "aoti" and cpu_target in PORTABLE_TARGETS:
            stack.enter_context(compiling_for(cpu_target))
        devices = choose_devices(module, device)
        programs = {
            "model": describe(
                module,
                example_inputs,
                inputs=inputs or {},
                outputs=outputs or {},
                output_names=output_names,
                feed=feed or {},
                batch_sizes=sizes,
            )
        }
        if start is not None:
            stack.enter_context(borrowed(start.module))
            programs["start"] = _describe_start(start, sizes)
        link(programs["model"], feed or {}, programs.get("start"))

        staging = stack.enter_context(staged(Path(folder)))
        for library in ops:
            with explained("ops"):
                shutil.copy(library, staging)
        audit = Audit()
        notes: list[str] = []
        tunes = format == "aoti" and (check if tune is None else tune)
        files = {
            stem: _save(
                program,
                staging,
                stem,
                FORMATS[format],
                devices,
                audit if check else None,
                tolerance,
                notes if tunes else None,
            )
            for stem, program in programs.items()
        }
        settings["mode"] = audit.choose_mode(mode)
        write_manifest(
            staging, settings, programs["model"], programs.get("start"), files, audit.lines + notes
        )
    return Path(folder)


def _describe_start(start: Start, batch_sizes: Sequence[int]) -> Program:
    try:
        return describe(
            start.module,
            start.example_inputs,
            inputs=start.inputs or {},
            outputs=start.outputs or {},
            output_names=start.output_names,
            feed={},
            batch_sizes=batch_sizes,
            is_start=True,
        )
    except ExportError as error:
        raise ExportError(f"start: {error}") from error.__cause__


def _save(
    program: Program,
    folder: Path,
    stem: str,
    format: Format,
    devices: Sequence[torch.device],
    audit: Audit | None,
    tolerance: float | None,
    tuning_notes: list[str] | None,
) -> str | dict[str, str]:
    """Saves a program for each device, and returns the manifest's `program` key.

    No audit means no check, and no list of notes means no tuning.
    """
    files = {}
    read_only = {spec.name for spec in program.inputs}
    for device in devices:
        name = f"{stem}.{device.type}{format.suffix}" if len(devices) > 1 else f"{stem}{format.suffix}"
        placed = replace(program, flat=program.flat.around(on_device(program.flat.module, device)))
        checker = Checker(placed, device, tolerance)
        if audit is not None:
            checker.check_module()
            checker.check_positions()
            audit.examine_module(name, placed, device, checker)
        unwritten = format.save(placed, device, folder / name)
        if audit is not None:
            with explained("the saved program does not load"):
                saved = format.load(folder / name)
            checker.check_saved(saved)
            audit.examine_saved(saved, checker)
        if tuning_notes is not None and tuning.applies(placed, device):
            unwritten, note = tuning.tune(placed, tuning.Package(folder / name, unwritten), checker)
            tuning_notes.append(note)
        read_only &= unwritten
        files[device.type] = name
    for spec in program.inputs:
        spec.read_only = spec.name in read_only
    return files if len(files) > 1 else files[devices[0].type]
