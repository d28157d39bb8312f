"""`stepserve.export`: describe, link, audit, save, check, tune, publish."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from torch.export import ExportedProgram

from .._options import ExportError, Input, Output, Start
from .attributes import borrowed
from .cpu import PORTABLE_TARGETS, compiling_for
from .devices import choose_devices
from .errors import BatchSizeError, explained, require_choice, warn
from .folder import staged
from .formats import FORMATS
from .links import link
from .manifest import write_manifest
from .modules import as_module, has_sparse, is_scripted, prepared, warn_of_dropout
from .program import Program, describe
from .reference import Loop, run_loop
from .saver import Saver
from .settings import allowed_batch_sizes, choice, count, duration, timeout


def export(
    module: nn.Module | ExportedProgram | Callable[..., object],
    example_inputs: object,
    folder: str | PathLike[str],
    feed: Mapping[str, str] | None = None,
    *,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[str, Output | None] | None = None,
    output_names: Sequence[str] | None = None,
    start: Start | None = None,
    state: Sequence[str] = (),
    batched: bool = True,
    lift_noise: bool = False,
    reference: Loop | None = None,
    format: Literal["aoti", "torchscript"] | None = None,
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
        module: The step: a module, a function or an `ExportedProgram`. It is exported in eval mode and
            left as it was.
        example_inputs: A tuple of arguments, a dict of keyword arguments, or the only argument. Each
            tensor has a batch axis, of any size, or no axes at all. Anything else is saved as a constant.
        folder: Where to write. An earlier export there is replaced once this one has succeeded.
        feed: For each fed-back input, the output that becomes its next value. A list fed by one output
            becomes one stacked input: the output is appended and the oldest entry drops out.
        inputs: Manifest keys, by input.
        outputs: Manifest keys, by output. None leaves that output out of the program.
        output_names: A name for each returned tensor, or for each item of the returned tuple.
        start: A module that runs once per sequence and gives inputs their first values.
        state: Attributes or buffers that the module updates between calls, such as "cell.h". Each becomes
            a fed-back input of that name, which starts from its present value.
        batched: False if the module and the example have one sample, with no batch axis.
        lift_noise: Turns each random draw in the step into an input that the server fills from a seed.
        reference: Your own loop, as `loop(example_inputs, steps)`, which returns each step's outputs. The
            export fails unless the saved program gives the same.
        format: "aoti" compiles with AOTInductor, for this kind of machine, in a minute or so.
            "torchscript" traces in seconds. Defaults to "aoti", unless the module is scripted or sparse.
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
    step = as_module(module)
    starter = None if start is None else as_module(start.module)
    modules = [step] if starter is None else [step, starter]
    format = format or ("torchscript" if any(is_scripted(x) or has_sparse(x) for x in modules) else "aoti")
    paths = [state] if isinstance(state, str) else list(dict.fromkeys(state or ()))
    warn_of_dropout(step, lift_noise)

    def attempt(sizes: Sequence[int], check: bool, may_vmap: bool) -> None:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(prepared(step, keeps_dropout=lift_noise))
            if format == "aoti" and cpu_target in PORTABLE_TARGETS:
                stack.enter_context(compiling_for(cpu_target))
            devices = choose_devices(step, device)
            loop = None
            if reference is not None:
                with borrowed(step):
                    loop = run_loop(reference, example_inputs, inputs or {}, max_steps)
            programs = {
                "model": describe(
                    step,
                    example_inputs,
                    inputs=inputs or {},
                    outputs=outputs or {},
                    output_names=output_names,
                    batch_sizes=sizes,
                    batched=batched,
                    check=check,
                    feed=feed or {},
                    state=paths,
                    lift_noise=lift_noise,
                    may_vmap=may_vmap,
                )
            }
            if start is not None and starter is not None:
                stack.enter_context(prepared(starter))
                programs["start"] = _describe_start(starter, start, sizes, batched, check, may_vmap)
            link(programs["model"], feed or {}, programs.get("start"))

            staging = stack.enter_context(staged(Path(folder)))
            for library in ops:
                with explained("ops"):
                    shutil.copy(library, staging)
            saver = Saver(
                staging,
                FORMATS[format],
                devices,
                check=check,
                tolerance=tolerance,
                tune=format == "aoti" and (check if tune is None else tune),
            )
            files = {
                stem: saver.save(program, stem, loop if stem == "model" else None)
                for stem, program in programs.items()
            }
            settings["mode"] = saver.audit.choose_mode(mode)
            comments = saver.audit.lines + saver.notes
            write_manifest(staging, settings, programs["model"], programs.get("start"), files, comments)

    try:
        attempt(sizes, check, may_vmap=True)
    except BatchSizeError as error:
        is_asked_for = list(sizes) == [error.rows]
        if not is_asked_for and (batch_sizes is not None or error.rows > (max_batch or error.rows)):
            raise
        rows, cause = error.rows, str(error)
    else:
        return Path(folder)
    settings |= {"max_batch": rows, "batch_sizes": [rows]}
    try:
        # Only the check can tell a batch of a fixed size from the first axis of one sample.
        attempt([rows], check or rows > 1, may_vmap=rows > 1)
    except ExportError as error:
        if str(error) != cause and not is_asked_for:
            error.args = (f"{error}\nThis was for batches of {rows}, since other sizes had failed: {cause}",)
        raise
    if not is_asked_for:
        warn(
            f"exported with max_batch={rows} and batch_sizes=[{rows}], since other batch sizes fail: {cause}"
        )
    return Path(folder)


def _describe_start(
    module: nn.Module, start: Start, batch_sizes: Sequence[int], batched: bool, check: bool, may_vmap: bool
) -> Program:
    try:
        return describe(
            module,
            start.example_inputs,
            inputs=start.inputs or {},
            outputs=start.outputs or {},
            output_names=start.output_names,
            batch_sizes=batch_sizes,
            batched=batched,
            check=check,
            feed={},
            may_vmap=may_vmap,
            is_start=True,
        )
    except ExportError as error:
        error.args = (f"start: {error}",)
        raise
