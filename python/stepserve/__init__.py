"""Export PyTorch step functions as model folders for the stepserve server."""

from typing import TYPE_CHECKING

from ._options import ExportError, Input, Output, Start

__all__ = ["ExportError", "Input", "Output", "Start", "export"]

if TYPE_CHECKING:
    from ._export.api import export
else:

    def __getattr__(name: str) -> object:
        # Importing torch takes seconds and gigabytes, and only `export` needs it.
        if name == "export":
            from ._export.api import export

            return export
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
