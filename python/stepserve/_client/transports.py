"""The two kinds of connection. All that differs between `Client` and `AsyncClient` on the wire is here."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from .connection import Connection, RequestError, T
from .schema import Method


class BlockingConnection(Connection):
    """Its coroutines block, and never suspend."""

    def __init__(self, target: str, tls: Any, server_name: str | None, token: str | None) -> None:
        super().__init__(target, tls, server_name, token)
        self._channel, self._stubs = self._connect(grpc)

    async def call(self, method: Method, request: Any, timeout: float | None) -> Any:
        # `start` would need a thread of gRPC's.
        return self._wait(lambda: self._stub(method)(request, timeout=timeout, metadata=self._headers))

    def start(self, method: Method, request: Any, timeout: float | None) -> Any:
        return self._stub(method).future(request, timeout=timeout, metadata=self._headers)

    async def finish(self, call: Any) -> Any:
        return self._wait(call.result)

    async def read(self, call: Any) -> Any:
        return self._wait(lambda: next(call, None))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def close(self) -> None:
        self.closed = True
        self._channel.close()

    def _stub(self, method: Method) -> Any:
        return self._stubs[method.path]

    def _wait(self, response: Callable[[], Any]) -> Any:
        try:
            return response()
        except grpc.RpcError as error:
            raise self._explain(error) from None


class AsyncioConnection(Connection):
    """A channel belongs to one event loop, so the first call makes it."""

    _loop: asyncio.AbstractEventLoop | None = None

    def start(self, method: Method, request: Any, timeout: float | None) -> Any:
        return self._stub(method)(request, timeout=timeout, metadata=self._headers)

    async def finish(self, call: Any) -> Any:
        return await self._wait(call)

    async def read(self, call: Any) -> Any:
        response = await self._wait(call.read())
        return None if response is grpc.aio.EOF else response

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def close(self) -> None:
        self.closed = True
        if self._loop is not None:
            await self._channel.close()

    def _stub(self, method: Method) -> Any:
        if self.closed:
            raise ValueError("the client is closed")
        loop = asyncio.get_running_loop()
        if self._loop is None:
            self._channel, self._stubs = self._connect(grpc.aio)
            self._loop = loop
        elif loop is not self._loop:
            raise RuntimeError(
                "this AsyncClient was first used in another event loop: make one for each loop"
            )
        return self._stubs[method.path]

    async def _wait(self, response: Awaitable[Any]) -> Any:
        try:
            return await response
        except grpc.RpcError as error:
            raise self._explain(error) from None
        except asyncio.CancelledError:
            # gRPC reports a closed channel in this way too, which would end the caller's task in silence.
            task = asyncio.current_task()
            if self.closed and not (task and task.cancelling()):
                raise RequestError("CANCELLED", "the client was closed") from None
            raise
