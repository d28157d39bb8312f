"""A model's inputs, outputs and options."""

from dataclasses import dataclass
from typing import Any

from . import schema
from .arrays import DTYPES
from .casting import Caster
from .connection import Deadline
from .tensors import version_text


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output.

    Attributes:
        dtype: NumPy's name for it, such as `"float32"`, or `"bytes"` for text.
        shape: Of one row. A dimension whose size may vary is -1.
    """

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `Client.describe` returns.

    Attributes:
        version: The one described.
        versions: All that are loaded.
        platform: The kind of program.
        inputs: Those that a client must send.
        outputs: Those that it gets by default.
        optional_inputs: Those that have an `init`.
        optional_outputs: Those that it gets only by naming them.
        options: A step model's `max_batch`, and in seconds its `max_wait` or, if it advertises sequences, its
            `idle_timeout`.
    """

    name: str
    version: int
    versions: tuple[int, ...]
    platform: str
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    optional_inputs: dict[str, TensorInfo]
    optional_outputs: dict[str, TensorInfo]
    options: dict[str, float]

    def __repr__(self) -> str:
        others = f" of {', '.join(map(str, self.versions))}" if len(self.versions) > 1 else ""
        lines = [f"{self.name}, version {self.version}{others} ({self.platform})"]
        groups = [
            ("input", self.inputs, ""),
            ("input", self.optional_inputs, "  optional"),
            ("output", self.outputs, ""),
            ("output", self.optional_outputs, "  on request"),
        ]
        width = max((len(name) for _, tensors, _ in groups for name in tensors), default=0)
        rows = ["rows"] if "max_batch" in self.options else []
        for kind, tensors, note in groups:
            for name, tensor in tensors.items():
                shape = ", ".join([*rows, *("any" if size < 0 else str(size) for size in tensor.shape)])
                lines.append(f"  {kind:6}  {name:{width}}  {tensor.dtype:8}  [{shape}]{note}")
        if self.options:
            lines.append("  " + ", ".join(f"{key} = {value:g}" for key, value in self.options.items()))
        return "\n".join(lines)


async def describe(caster: Caster, model: str, version: int | None, deadline: Deadline) -> Description:
    metadata = await caster.metadata(model, version_text(version), deadline.left())
    request = schema.CONFIG.request(name=model, version=version_text(version))
    config = (await caster.connection.call(schema.CONFIG, request, deadline.left())).config
    # A language model's tensors have no row axis.
    has_rows = config.max_batch_size > 0
    options = {"max_batch": config.max_batch_size} if has_rows else {}
    if config.HasField("dynamic_batching"):
        options["max_wait"] = config.dynamic_batching.max_queue_delay_microseconds / 1e6
    if config.HasField("sequence_batching"):
        options["idle_timeout"] = config.sequence_batching.max_sequence_idle_microseconds / 1e6

    def by_name(tensors: Any) -> dict[str, TensorInfo]:
        return {
            each.name: TensorInfo(DTYPES.get(each.datatype, "bytes"), tuple(each.shape[int(has_rows) :]))
            for each in tensors
        }

    versions = tuple(map(int, metadata.versions))
    return Description(
        name=metadata.name,
        version=max(versions) if version is None else int(version),
        versions=versions,
        platform=metadata.platform,
        inputs=by_name(metadata.inputs),
        outputs=by_name(metadata.outputs),
        optional_inputs=by_name(metadata.optional_inputs),
        optional_outputs=by_name(metadata.optional_outputs),
        options=options,
    )
