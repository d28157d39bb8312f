"""Drives an `AsyncClient` as if it were a `Client`, so that one test can run over both."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator

from harness import PATIENCE

from stepserve import AsyncSequence


class LoopThread:
    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def wait(self, awaitable):
        async def wait():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(wait(), self._loop).result(PATIENCE)


class Awaited:
    def __init__(self, loop, inner):
        self._loop, self._inner = loop, inner

    def __getattr__(self, name):
        method = getattr(self._inner, name)
        if not callable(method):
            return method

        def call(*args, **options):
            value = method(*(arg._inner if isinstance(arg, Awaited) else arg for arg in args), **options)
            if inspect.isawaitable(value):
                value = self._loop.wait(value)
            return Awaited(self._loop, value) if isinstance(value, AsyncSequence | AsyncIterator) else value

        return call

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._loop.wait(self._inner.__aexit__(*error))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._loop.wait(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self):
        self._loop.wait(
            self._inner.aclose() if isinstance(self._inner, AsyncIterator) else self._inner.close()
        )
