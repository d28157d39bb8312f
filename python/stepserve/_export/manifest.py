"""Writes model.toml and the .npy files that it names."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .program import Program
from .samples import sample
from .specs import InputSpec, OutputSpec, dtype_name

MANIFEST = "model.toml"

Table = Mapping[str, object]


def write_manifest(
    folder: Path,
    settings: Table,
    step: Program,
    start: Program | None,
    files: Mapping[str, object],
    comments: Sequence[str],
) -> None:
    """`files` holds the `program` key of the step, as "model", and of the start program, as "start"."""
    sections = [_table("", {"version": 1, "program": files["model"], **settings})]
    sections += _tensor_tables(folder, "", step)
    if start is not None:
        sections.append(_table("[start]", {"program": files["start"]}))
        sections += _tensor_tables(folder, "start.", start)
    if comments:
        # They may quote an exception, and TOML allows no control character in a comment.
        sections.append("".join(f"# {''.join(filter(str.isprintable, line))}\n" for line in comments))
    (folder / MANIFEST).write_text("\n".join(sections), encoding="utf-8")


def _tensor_tables(folder: Path, prefix: str, program: Program) -> list[str]:
    examples = sample(program.inputs, rows=1)
    return [
        *(
            _table(f"[[{prefix}input]]", _input(folder, spec, examples[spec.name][0]))
            for spec in program.inputs
        ),
        *(_table(f"[[{prefix}output]]", _output(spec)) for spec in program.outputs),
    ]


def _input(folder: Path, spec: InputSpec, example: Tensor) -> Table:
    options, init = spec.options, spec.init
    # The server warms up on zeros unless told otherwise, and only the example is known to be valid.
    needs_example = init is None and options.fill is None and bool(spec.free or example.any())
    return {
        "name": spec.name,
        "dtype": dtype_name(spec.dtype),
        "shape": spec.shape,
        "max_shape": spec.max_shape if spec.free else None,
        "batch_axis": spec.batch_axis or None,
        "feed": spec.feed,
        "window": spec.window,
        "init": _save(folder, spec.name, "init", init) if isinstance(init, Tensor) else init,
        "fill": options.fill,
        "read_only": spec.read_only or None,
        "per_step": options.per_step or None,
        "required": options.required or None,
        "range": options.range and [_number(bound) for bound in options.range],
        "pad": None if options.pad is None else _number(options.pad),
        "pad_side": options.pad_side,
        "pad_to": options.pad_to and list(options.pad_to),
        "example": _save(folder, spec.name, "example", example) if needs_example else None,
    }


def _output(spec: OutputSpec) -> Table:
    return {
        "name": spec.name,
        "dtype": dtype_name(spec.dtype),
        "shape": spec.shape,
        "max_shape": spec.options.max_shape and list(spec.options.max_shape),
        "batch_axis": spec.batch_axis or None,
        "done": spec.options.done or None,
        "finite": spec.options.finite or None,
        "send": None if spec.options.send else False,
    }


def _save(folder: Path, name: str, role: str, row: Tensor) -> str:
    stem = re.sub(r"[^\w.-]", "_", name)
    while (folder / f"{stem}.{role}.npy").exists():
        stem += "_"
    # NumPy has no bfloat16.
    array = (row.float() if row.dtype == torch.bfloat16 else row).contiguous().numpy()
    np.save(folder / f"{stem}.{role}.npy", array)
    return f"{stem}.{role}.npy"


def _number(value: float) -> float:
    """A plain Python number, whatever type it came as."""
    return int(value) if isinstance(value, int | np.integer) else float(value)


def _table(header: str, keys: Table) -> str:
    lines = [header] if header else []
    lines += [f"{key} = {_toml(value)}" for key, value in keys.items() if value is not None]
    return "".join(f"{line}\n" for line in lines)


def _toml(value: object) -> str:
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    return str(value)  # Python and TOML spell numbers alike, `nan` and `inf` included.
