"""The client's public calls."""

import time
from collections.abc import Generator, Iterable
from typing import Self, Unpack

from . import tensors, text
from .connection import Connection, File, RequestError, credentials
from .sequence import Sequence
from .tensors import Inputs, Result
from .text import Prompt, Sampling, Token


class Client:
    """One connection to a server, opened by the first call. Threads may share it.

    A call raises `RequestError` when the server refuses or fails it, and is never sent twice. Calls take:

    - `inputs`: arrays by name, in the model's own dtypes, that lead with the row axis.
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
        secure = tls or any(given is not None for given in (tls_ca, tls_cert, tls_key, tls_name))
        secrets = credentials(tls_ca, tls_cert, tls_key) if secure else None
        self._connection = Connection(target, secrets, tls_name, token)

    def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until the server listens and its models are warm.

        After `timeout` seconds it raises `RequestError` with the code `DEADLINE_EXCEEDED`.
        """
        end = None if timeout is None else time.monotonic() + timeout
        while True:
            try:
                if self._connection.is_ready(None if end is None else max(end - time.monotonic(), 0.1)):
                    return
                cause = "it is loading or shutting down"
            except RequestError as error:
                if error.code not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                    raise
                cause = error.args[1]
            if end is not None and time.monotonic() >= end:
                raise RequestError("DEADLINE_EXCEEDED", f"the server is not ready after {timeout} s: {cause}")
            time.sleep(0.02)

    def step(
        self,
        model: str,
        inputs: Inputs | None = None,
        *,
        outputs: Iterable[str] | None = None,
        members: int | None = None,
        seed: int | None = None,
        position: int | None = None,
        version: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Result:
        """Runs one step. Outputs are `[rows, ...]`."""
        request = tensors.request(
            model,
            version,
            inputs,
            outputs,
            members=members,
            seed=seed,
            position=position,
            priority=priority or None,
        )
        return tensors.result(self._connection.infer(request, timeout))

    def rollout(
        self,
        model: str,
        inputs: Inputs | None = None,
        *,
        steps: int,
        every: int | None = None,
        outputs: Iterable[str] | None = None,
        members: int | None = None,
        seed: int | None = None,
        position: int | None = None,
        version: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Result:
        """Runs up to `steps` steps and returns them at once, as `[rows, steps, ...]`.

        With `every=K`, only each Kth step and the last are returned. A row that is done between two of them
        has its last output in the next, and zeros after that.
        """
        request = tensors.request(
            model,
            version,
            inputs,
            outputs,
            steps=steps,
            every=every,
            members=members,
            seed=seed,
            position=position,
            priority=priority or None,
        )
        return tensors.result(self._connection.infer(request, timeout))

    def stream(
        self,
        model: str,
        inputs: Inputs | None = None,
        *,
        steps: int,
        every: int | None = None,
        chunk: int | None = None,
        outputs: Iterable[str] | None = None,
        members: int | None = None,
        seed: int | None = None,
        position: int | None = None,
        version: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Generator[Result, None, None]:
        """A rollout that yields each step as `[rows, ...]`, or `chunk` at a time as `[rows, chunk, ...]`.

        It begins when it is first read. Closing or dropping the generator cancels the rest.
        """
        request = tensors.request(
            model,
            version,
            inputs,
            outputs,
            steps=steps,
            every=every,
            chunk=chunk,
            members=members,
            seed=seed,
            position=position,
            priority=priority or None,
        )
        return (tensors.result(response) for response in self._connection.stream(request, timeout))

    def sequence(
        self,
        model: str,
        *,
        id: str | int | None = None,
        durable: bool | None = None,
        members: int | None = None,
        seed: int | None = None,
        version: int | None = None,
        priority: int = 0,
    ) -> Sequence:
        """A sequence whose state stays on the server between requests. Use it in a `with` block.

        Args:
            id: Attaches to the sequence of this id, at its `position`. If there is none, it names a new one.
            durable: A new one is kept in the server's `--state-dir`. By default the model's manifest decides.
        """
        sequence = Sequence(self._connection, model, version, seed, priority, members, durable)
        if id is not None:
            sequence._attach(id)
        return sequence

    def generate(
        self,
        model: str,
        prompt: Prompt,
        *,
        version: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> Generator[Token, None, None]:
        """Yields a language model's tokens, until it stops, reaches `max_tokens` or fills its context.

        It begins when it is first read. Closing or dropping the generator cancels the rest.

        Args:
            model: May be empty when the server has just one language model.
            prompt: Text, token ids, or chat messages: dicts with `role` and `content`.
            sampling: The server's sampling keys, such as `max_tokens`, `temperature`, `seed` and `stop`.
        """
        request = text.request(model, version, prompt, priority, sampling)
        return (text.token(response) for response in self._connection.generate(request, timeout))

    def close(self) -> None:
        """Closes the connection, and cancels the calls in progress."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
