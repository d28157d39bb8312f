"""A streaming call, as an asynchronous iterator."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self

from .connection import Connection, RequestError, T
from .schema import STREAM_INFER, Method

Begun = tuple[Any, Any]
"""A call, and its first response."""


async def begin(connection: Connection, method: Method, request: Any, timeout: float | None) -> Begun:
    """A request that is refused fails here."""
    call = connection.open(method, request, timeout)
    try:
        return call, await _read(connection, call)
    except BaseException:
        call.cancel()
        raise


async def _read(connection: Connection, call: Any) -> Any:
    response = await connection.read(call)
    if not isinstance(response, STREAM_INFER.response):
        return response
    if response.error_message:
        # A proxy has dropped the header that asks for a status.
        raise RequestError("UNKNOWN", response.error_message)
    return response.infer_response


class AsyncStream(Generic[T]):
    """Read it with `async for`. It begins when first read, and closing or dropping it cancels the rest."""

    # An asynchronous generator would be closed by whichever event loop was running when it was first read.

    def __init__(
        self, connection: Connection, start: Callable[[], Awaitable[Begun]], convert: Callable[[Any], T]
    ) -> None:
        self._connection, self._convert = connection, convert
        self._start: Callable[[], Awaitable[Begun]] | None = start
        self._call: Any = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        start, self._start = self._start, None
        try:
            if start is not None:
                self._call, response = await start()
            else:
                response = None if self._call is None else await _read(self._connection, self._call)
            if response is None:
                raise StopAsyncIteration
            return self._convert(response)
        except BaseException:
            self._cancel()
            raise

    async def aclose(self) -> None:
        self._cancel()

    def __del__(self) -> None:
        # Its event loop may have closed.
        with contextlib.suppress(RuntimeError):
            self._cancel()

    def _cancel(self) -> None:
        call, self._call, self._start = self._call, None, None
        if call is not None:
            call.cancel()
