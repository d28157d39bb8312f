"""A sequence's state as a file, in version 1 of the format that docs/durable.md describes.

It is read and written here, since the checksum covers the header's own bytes, and the safetensors package
neither exposes those nor takes bfloat16 from NumPy.
"""

import json
import math
import os
import re
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import DTYPES
from .connection import File

_FORMAT_VERSION = "1"
_LENGTH_BYTES = 8
# A quote inside a string is escaped, so nothing else in the header reads like this.
_CHECKSUM = re.compile(rb'(?<!\\)"checksum":"(.{8})"')
_NO_CHECKSUM = "00000000"
_SAFETENSORS_TYPES = {name: re.sub("^(F)P|^(I)NT|^(U)INT", r"\1\2\3", name) for name in DTYPES}
_DATATYPES = {theirs: ours for ours, theirs in _SAFETENSORS_TYPES.items()}


class Tensor(NamedTuple):
    datatype: str
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    model: str
    version: int
    position: int
    seed: int
    seeds: NDArray[np.uint64]
    """Of each row, as `[rows]`, or of each member, as `[rows, members]`."""
    state: dict[str, Tensor]

    @property
    def members(self) -> int | None:
        return self.seeds.shape[1] if self.seeds.ndim == 2 else None


def seeds_from(seed: int, shape: tuple[int, ...]) -> NDArray[np.uint64]:
    """The seeds that the server gives a new sequence's rows or members. docs/ensembles.md has the formula."""
    rows = np.arange(shape[0], dtype=np.uint64)
    if len(shape) == 1:
        return rows + np.uint64(seed)
    start = _mix(np.array([(seed - 0x9E3779B97F4A7C15) % 2**64], np.uint64))
    return _mix(_mix(start ^ rows)[:, None] ^ np.arange(shape[1], dtype=np.uint64)) >> np.uint64(11)


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


def write(path: File, snapshot: Snapshot, id: str | int) -> None:
    """After a crash, the path holds the old file or the new one."""
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(_encode(snapshot, id))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _encode(snapshot: Snapshot, id: str | int) -> list[bytes]:
    seeds = snapshot.seeds
    tensors = {
        "seeds": Tensor("UINT64", seeds.shape, seeds.astype("<u8").tobytes()),
        "done": Tensor("BOOL", seeds.shape, bytes(seeds.size)),
        **{f"state.{name}": tensor for name, tensor in snapshot.state.items()},
    }
    metadata = {
        "checksum": _NO_CHECKSUM,
        "format_version": _FORMAT_VERSION,
        # Its client may go on to see later steps.
        "kind": "checkpoint",
        "writer": uuid.uuid4().hex,
        "model": snapshot.model,
        "model_version": snapshot.version,
        "sequence_id_type": "string" if isinstance(id, str) else "integer",
        "sequence_id": id,
        "position": snapshot.position,
        "seed": snapshot.seed,
    }
    header: dict[str, Any] = {"__metadata__": {key: str(value) for key, value in metadata.items()}}
    pieces, end = [], 0
    # Widest first, so that each is aligned.
    for name in sorted(tensors, key=lambda name: -_element_bytes(tensors[name].datatype)):
        datatype, shape, data = tensors[name]
        start, end = end, end + len(data)
        header[name] = {"dtype": _SAFETENSORS_TYPES[datatype], "shape": shape, "data_offsets": [start, end]}
        pieces.append(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    length = len(text).to_bytes(_LENGTH_BYTES, "little")
    return [length, text.replace(_NO_CHECKSUM.encode(), _checksum(length, text, *pieces), 1), *pieces]


def read(path: File, model: str) -> Snapshot:
    """Refuses a file from which a sequence of `model` could not go on exactly."""
    file = Path(path).read_bytes()
    try:
        return _decode(file, model)
    except ValueError as error:
        raise ValueError(f"cannot restore {os.fspath(path)}: {error}") from None


def _decode(file: bytes, model: str) -> Snapshot:
    header, data = _checked_parts(file)
    metadata = header.pop("__metadata__")
    if metadata.get("kind") not in ("checkpoint", "closed"):
        raise ValueError(f"it holds no state: its kind is `{metadata.get('kind')}`, so try an earlier entry")
    if metadata.get("model") != model:
        raise ValueError(f"it belongs to the model `{metadata.get('model')}`, and not to `{model}`")
    try:
        tensors = {name: _tensor(info, data) for name, info in header.items()}
        seeds, done = tensors.pop("seeds"), tensors.pop("done")
        if (seeds.datatype, done.shape) != ("UINT64", seeds.shape) or len(seeds.shape) not in (1, 2):
            raise ValueError("`seeds` or `done`")
        version, position, seed = (
            int(np.uint64(metadata[key])) for key in ("model_version", "position", "seed")
        )
        state = {re.sub(r"^(state|shared)\.", "", name): tensor for name, tensor in tensors.items()}
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"it is damaged: a part is missing or malformed ({error})") from None
    snapshot = Snapshot(
        model=model,
        version=version,
        position=position,
        seed=seed,
        seeds=np.frombuffer(seeds.data, "<u8").reshape(seeds.shape),
        state=state,
    )
    # A request can only start rows that are live, and whose seeds follow from its own.
    if any(done.data):
        raise ValueError("some of its rows are done, so only a server that has it in its store can resume it")
    if not np.array_equal(snapshot.seeds, seeds_from(seed, seeds.shape)):
        raise ValueError(
            "its rows are copies of one row and share its noise, "
            "so only a server that has it in its store can resume it"
        )
    return snapshot


def _checked_parts(file: bytes) -> tuple[dict[str, Any], memoryview]:
    """The header and the tensors' bytes, once the format's version and the checksum are right."""
    end = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
    try:
        header = json.loads(file[_LENGTH_BYTES:end])
        version = header["__metadata__"]["format_version"]
    except (KeyError, RecursionError, TypeError, ValueError):
        raise ValueError("it is damaged, or is no snapshot: its header cannot be read") from None
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version}, and this client reads {_FORMAT_VERSION}: upgrade stepserve"
        )
    found, view = _CHECKSUM.search(file, 0, end), memoryview(file)
    if not found or found[1] != _checksum(
        view[: found.start(1)], _NO_CHECKSUM.encode(), view[found.end(1) :]
    ):
        raise ValueError("it is damaged: its checksum is wrong")
    return header, view[end:]


def _tensor(info: Any, data: memoryview) -> Tensor:
    start, end = info["data_offsets"]
    tensor = Tensor(_DATATYPES[info["dtype"]], tuple(info["shape"]), bytes(data[start:end]))
    if len(tensor.data) != math.prod(tensor.shape) * _element_bytes(tensor.datatype):
        raise ValueError(f"{len(tensor.data)} bytes for the shape {list(tensor.shape)}")
    return tensor


def _element_bytes(datatype: str) -> int:
    return 2 if datatype == "BF16" else np.dtype(DTYPES[datatype]).itemsize


def _checksum(*pieces: bytes | memoryview) -> bytes:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return b"%08x" % crc
