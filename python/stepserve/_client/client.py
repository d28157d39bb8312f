"""`Client` and `Sequence`: the calls of their asynchronous twins, run to their end where they are made."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, Self

from .async_client import AsyncClient
from .connection import File, T
from .sequence import AsyncSequence
from .streams import AsyncStream
from .transports import BlockingConnection

P = ParamSpec("P")


def _run(call: Awaitable[T]) -> T:
    try:
        next(call.__await__())
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a call over a blocking connection never suspends")


def _like(method: Callable[..., Any], call: Any, returns: str | None = None) -> Any:
    """Gives `call` the name, documentation and arguments of `method`, for `help` and notebooks."""
    functools.update_wrapper(call, method)
    call.__qualname__ = call.__qualname__.removeprefix("Async")
    if returns is not None:
        call.__signature__ = inspect.signature(method).replace(return_annotation=returns)
    return call


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run(method(self._twin, *args, **kwargs))

    _like(method, call)
    return call


def _generating(
    method: Callable[Concatenate[Any, P], AsyncStream[T]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    def read(stream: AsyncStream[T]) -> Generator[T, None, None]:
        try:
            while True:
                yield _run(anext(stream))
        except StopAsyncIteration:
            return
        finally:
            _run(stream.aclose())

    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return read(method(self._twin, *args, **kwargs))

    _like(method, call, method.__annotations__["return"].replace("AsyncStream", "Generator"))
    return call


def _opening(
    method: Callable[Concatenate[Any, P], Awaitable[AsyncSequence]],
) -> Callable[Concatenate[Any, P], "Sequence"]:
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> "Sequence":
        return Sequence(_run(method(self._twin, *args, **kwargs)))

    _like(method, call, "Sequence")
    return call


class _BlockingTwin(AsyncClient):
    _connection_type = BlockingConnection


class Client:
    """One connection to a server, opened by the first call. Threads may share it.

    A call raises `RequestError` when the server refuses or fails it, and never runs twice. Calls take:

    - `inputs`: arrays, tensors or lists by name, that lead with the row axis. They are cast to the model's
      dtypes, and a value that would change by more than float rounding raises `ValueError`.
    - `outputs`: the names to return in place of the default ones. An input's name gives its next value.
      A name may be an expression that the server works out, such as `"field[0,8:24]:sum_steps:q0.9"`.
    - `members`: makes each row an ensemble of so many. Outputs gain their axis, after the rows'.
    - `seed`: for the model's noise. Row r uses `seed + r`. By default the server draws one.
    - `position`: the step at which it begins, which the noise and `fill = "step"` depend on.
    - `version`: of the model. By default the newest.
    - `priority`: 1 goes first, larger numbers later, and 0 last.
    - `timeout`: seconds for the whole call. By default there is no limit.

    Args:
        target: `HOST:PORT` or `unix:PATH`.
        tls: Use TLS, trusting the usual public authorities. Any other `tls_` argument implies it.
        tls_ca: A PEM file of the authorities to trust instead.
        tls_cert, tls_key: PEM files of the client's own certificate and key, for mutual TLS.
        tls_name: The name in the server's certificate, when it is not the target's host.
        token: The bearer token.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:8001",
        *,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
        tls_name: str | None = None,
        token: str | None = None,
    ) -> None:
        self._twin = _BlockingTwin(
            target, tls=tls, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key, tls_name=tls_name, token=token
        )
        self._connection = self._twin._connection

    wait_ready = _blocking(AsyncClient.wait_ready)
    describe = _blocking(AsyncClient.describe)
    step = _blocking(AsyncClient.step)
    rollout = _blocking(AsyncClient.rollout)
    stream = _generating(AsyncClient.stream)
    map = _blocking(AsyncClient.map)
    sequence = _opening(AsyncClient.sequence)
    generate = _generating(AsyncClient.generate)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Sequence:
    """State that stays on a server between requests. `Client.sequence` makes one.

    It starts with its first request, which fixes how many rows it has. An input keeps its last value until
    another is sent. Use it from one thread at a time.
    """

    def __init__(self, twin: AsyncSequence) -> None:
        self._twin = twin

    @property
    def id(self) -> str | int:
        """Give it to `Client.sequence` to attach to this sequence from elsewhere."""
        return self._twin.id

    @property
    def position(self) -> int:
        """The steps that it is known to have committed. After a request has failed, `sync` fetches it."""
        return self._twin.position

    step = _blocking(AsyncSequence.step)
    rollout = _blocking(AsyncSequence.rollout)
    branch = _blocking(AsyncSequence.branch)
    fork = _opening(AsyncSequence.fork)
    checkpoint = _blocking(AsyncSequence.checkpoint)
    sync = _blocking(AsyncSequence.sync)
    save = _blocking(AsyncSequence.save)
    close = _blocking(AsyncSequence.close)
    end = _blocking(AsyncSequence.end)

    def move(self, to: Client, *, version: int | None = None, timeout: float | None = None) -> None:
        """Continues on the server of `to`, with the same results. If it raises, the sequence has not moved.

        It gets a new `id`. It keeps its version of the model, unless `version` names another with the same
        inputs.
        """
        if not isinstance(to, Client):
            raise TypeError(f"to: expected a Client, got {type(to).__name__}")
        _run(self._twin.move(to._twin, version=version, timeout=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _run(self._twin.__aexit__(kind, error, traceback))
