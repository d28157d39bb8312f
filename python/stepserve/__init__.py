"""Call a stepserve server with NumPy arrays, and export PyTorch step functions for it to serve."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._options import ExportError, Input, Output, Start

__all__ = [
    "AsyncClient",
    "AsyncSequence",
    "Client",
    "Description",
    "ExportError",
    "Input",
    "Output",
    "RequestError",
    "Result",
    "Sequence",
    "Start",
    "Token",
    "ToolCallPart",
    "export",
    "serve",
]

if TYPE_CHECKING:
    from ._client.async_client import AsyncClient
    from ._client.client import Client, Sequence
    from ._client.connection import RequestError
    from ._client.description import Description
    from ._client.sequence import AsyncSequence
    from ._client.tensors import Result
    from ._client.text import Token, ToolCallPart
    from ._export.api import export
    from ._serve import serve
else:
    # Loaded on first use, so that the client needs no torch and the exporter no gRPC.
    _HOMES = {
        "AsyncClient": "._client.async_client",
        "AsyncSequence": "._client.sequence",
        "Client": "._client.client",
        "Description": "._client.description",
        "RequestError": "._client.connection",
        "Result": "._client.tensors",
        "Sequence": "._client.client",
        "Token": "._client.text",
        "ToolCallPart": "._client.text",
        "export": "._export.api",
        "serve": "._serve",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            message = "stepserve.export needs PyTorch: install the release that the server was built with"
            raise ModuleNotFoundError(message, name="torch") from None
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
