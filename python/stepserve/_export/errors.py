"""The wording that export errors share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .._options import ExportError


def listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names) or "none"


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    if value is not None and value not in list(choices):
        raise ExportError(f"{what}: expected one of {listed(choices)}, got {value!r}")


@contextmanager
def explained(failure: str, advice: str = "") -> Iterator[None]:
    """Says which stage an error came from. PyTorch's own runs to pages, and stays as the cause."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{failure}: {summary(error)}\n{advice}".strip()) from error


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first and the cause last.
    cause = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {cause}"
