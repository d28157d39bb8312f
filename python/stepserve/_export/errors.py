"""The wording that export errors and warnings share."""

import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from .._options import ExportError

_OURS = f"{Path(__file__).parent.parent}/"
TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_FRAMEWORKS = (_OURS, TORCH_FOLDER, "<eval_with_key>", "<frozen ")
_SCRIPT_PLACE = re.compile(r'File "([^"]+)", line (\d+)')


class BatchSizeError(ExportError):
    """The same export may succeed for batches of `rows` alone."""

    rows = 1


def listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value is not None and value not in list(choices):
        raise ExportError(f"{what}: expected one of {listed(choices)}, got {value!r}")


def warn(message: str) -> None:
    """At the line that called `export`."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next(level for level, file in enumerate(files, 1) if not file.startswith(_OURS))
    warnings.warn(message, UserWarning, stacklevel=level)


@contextmanager
def explained(failure: str, advice: str = "") -> Iterator[None]:
    """Says which stage an error came from. PyTorch's own runs to pages, and stays as the cause."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{failure}: {summary(error)}{_places(error)}\n{advice}".strip()) from error


@contextmanager
def curable_at(rows: int) -> Iterator[None]:
    """Marks the block's errors as ones that a fixed batch of `rows` may cure."""
    try:
        yield
    except ExportError as error:
        marked = BatchSizeError(*error.args)
        marked.rows = rows
        raise marked from error.__cause__


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first and the cause last.
    cause = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {cause}"


def calling_line(frame: FrameType) -> tuple[str, int]:
    """The file and line that made a call into PyTorch, from a frame that may be another mode's handler."""
    frames = traceback.walk_stack(frame)
    caller, line = next(found for found in frames if found[0].f_code.co_name != "__torch_function__")
    return caller.f_code.co_filename, line


def current_place() -> str:
    """Where the module's code is, seen from a function that it has called."""
    frames = traceback.extract_stack()
    ours = [index for index, frame in enumerate(frames) if frame.name == "call" and _OURS in frame.filename]
    return _describe(frames[ours[-1] :])


def _places(error: BaseException) -> str:
    """PyTorch may wrap the error that came from the module. TorchScript names its line only in the text."""
    scripted = [
        traceback.FrameSummary(file, int(line), "") for file, line in _SCRIPT_PLACE.findall(str(error))
    ]
    found = _describe([*traceback.extract_tb(error.__traceback__), *scripted])
    cause = error.__cause__ or error.__context__
    return found or (_places(cause) if cause else "")


def _describe(frames: Iterable[traceback.FrameSummary]) -> str:
    """The last line of the user's own code, and the last of any library that it was in."""
    installed = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")
    lines = [frame for frame in frames if not frame.filename.startswith((*_FRAMEWORKS, "code/"))]
    own = [frame for frame in lines if not any(part in frame.filename for part in installed)]
    library = [frame for frame in lines if "-packages" in frame.filename and frame is lines[-1]]
    return "".join(
        f'\n  File "{frame.filename}", line {frame.lineno}' + (f"\n    {frame.line}" if frame.line else "")
        for frame in own[-1:] + library
    )
