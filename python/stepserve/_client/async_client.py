"""The client's public calls. client.py turns each into a call of `Client`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Self, Unpack

from . import description, mapping, schema, snapshot, streams, tensors, text
from .casting import Caster
from .connection import Connection, Deadline, File, RequestError, credentials
from .description import Description
from .groups import Columns, Job
from .opening import opening
from .sequence import AsyncSequence
from .streams import AsyncStream
from .tensors import Inputs, Result
from .text import Prompt, Sampling, Token
from .transports import AsyncioConnection

_POLL_SECONDS = 0.02
# Even `wait_ready(0)` gets an answer from a server that is there.
_LEAST_PROBE_SECONDS = 0.25


class AsyncClient:
    """`Client` for asyncio, with the same arguments and calls. Tasks of one event loop may share it.

    Await its calls, and read `stream` and `generate` with `async for`. Cancelling a task cancels its request.
    """

    _connection_type: type[Connection] = AsyncioConnection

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
        self._connection = self._connection_type(target, secrets, tls_name, token)
        self._caster = Caster(self._connection)

    async def wait_ready(self, timeout: float | None = None) -> None:
        """Waits until the server listens and its models are warm.

        After `timeout` seconds it raises `RequestError` with the code `DEADLINE_EXCEEDED`.
        """
        deadline = Deadline(timeout)
        while True:
            left = deadline.left()
            patience = None if left is None else max(left, _LEAST_PROBE_SECONDS)
            try:
                if (await self._connection.call(schema.READY, schema.READY.request(), patience)).ready:
                    return
                cause = "it is loading, stuck or shutting down"
            except RequestError as error:
                if error.code not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                    raise
                cause = error.args[1]
            if deadline.left() == 0:
                raise RequestError("DEADLINE_EXCEEDED", f"the server is not ready after {timeout} s: {cause}")
            await self._connection.sleep(_POLL_SECONDS)

    async def describe(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> Description:
        """A model's inputs, outputs and options."""
        return await description.describe(self._caster, model, version, Deadline(timeout))

    async def step(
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
        return tensors.result(await self._caster.infer(request, timeout))

    async def rollout(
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
        return tensors.result(await self._caster.infer(request, timeout))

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
    ) -> AsyncStream[Result]:
        """A rollout that yields each step as `[rows, ...]`, or `chunk` at a time as `[rows, chunk, ...]`.

        It begins when it is first read. Closing or dropping it cancels the rest.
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
        begin = partial(streams.begin, self._connection, schema.STREAM_INFER)
        return AsyncStream(
            self._connection, partial(self._caster.send, request, timeout, begin), tensors.result
        )

    async def map(
        self,
        model: str,
        data: Any,
        *,
        by: Columns | None = None,
        time: Hashable | None = None,
        freq: Any = None,
        inputs: Columns | Mapping[str, Columns] | None = None,
        steps: int | None = None,
        every: int | None = None,
        time_axis: int | None = None,
        horizon: int | None = None,
        outputs: Iterable[str] | None = None,
        members: int | None = None,
        seed: int | None = None,
        version: int | None = None,
        priority: int = 0,
        concurrency: int | None = None,
        progress: bool | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Rolls out many series, several at a time. The first that fails is named, and cancels the rest.

        Args:
            data: A long-format DataFrame, which gives one with a row for each group and returned time. Or a
                list or dict of series, which gives a list or dict of `Result`s. A series is an array for the
                model's only input, or a dict of arrays by name. Neither they nor the results have a row axis.
            by: The DataFrame's column, or list of columns, that tells its groups apart.
            time: The column that orders each group. The result continues it.
            freq: The spacing of `time`, such as `"D"` or 5. By default it is inferred, and a gap is an error.
            inputs: The column, or list of columns, for the model's only input, or a dict of those by input.
            steps: By default one, or one for each row of a series that gives a `per_step` input.
            time_axis: For a model that predicts several times in a step, the axis of a step's outputs that
                counts them. The steps are then joined along it, and it comes first.
            horizon: With `time_axis`, how many times to return. It stands in for `steps`.
            seed: Series i uses `seed + i`.
            concurrency: The most series in progress. By default it is enough to fill the model's batches.
            progress: Whether to show a progress bar. By default it is shown in a terminal or a notebook.
        """
        deadline = Deadline(timeout)
        job = Job(
            model=await description.describe(self._caster, model, version, deadline),
            steps=steps,
            every=every,
            time_axis=time_axis,
            horizon=horizon,
            outputs=None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs),
            members=members,
            seed=seed,
            version=version,
            priority=priority,
            concurrency=concurrency,
            progress=progress,
        )
        return await mapping.run(
            self._caster, job, data, deadline, by=by, time=time, freq=freq, inputs=inputs
        )

    @opening
    async def sequence(
        self,
        model: str,
        *,
        id: str | int | None = None,
        restore: File | None = None,
        durable: bool | None = None,
        members: int | None = None,
        seed: int | None = None,
        version: int | None = None,
        priority: int = 0,
    ) -> AsyncSequence:
        """A sequence whose state stays on the server between requests. Use it in a `with` block.

        Args:
            id: Attaches to the sequence of this id, at its `position`. If there is none, it names a new one.
            restore: A new one begins from this file, which `save` or a server's store wrote. It has the
                file's seed and members, and by default its version of the model.
            durable: A new one is kept in the server's `--state-dir`. By default the model's manifest decides.
        """
        saved = None
        if restore is not None:
            saved = await self._connection.offload(partial(snapshot.read, restore, model))
            for name, given, own in (("seed", seed, saved.seed), ("members", members, saved.members)):
                if given not in (None, own):
                    raise ValueError(
                        f"{name}: {restore} has {own}, got {given}; restore it, and then fork it"
                    )
        sequence = AsyncSequence(self._caster, model, version, seed, priority, members, durable)
        if id is not None:
            await sequence._attach(id)
        if saved is not None and not sequence._started:
            try:
                restoring = sequence._restore(saved)
                # One with an id can be attached to again.
                await (sequence._end_if_interrupted(restoring) if id is None else restoring)
            except RequestError as error:
                raise error.about(f"cannot restore {restore}") from None
        return sequence

    def generate(
        self,
        model: str,
        prompt: Prompt,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        lark: str | None = None,
        version: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncStream[Token]:
        """Yields a language model's tokens, until it stops, reaches `max_tokens` or fills its context.

        It begins when it is first read. Closing or dropping it cancels the rest.

        Args:
            model: May be empty when the server has just one language model.
            prompt: Text, token ids, or chat messages: dicts with `role`, `content` and any other keys.
            chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            tools: For a chat, with `tool_choice` and `parallel_tool_calls`, all in OpenAI's form.
            json_schema: The text must be JSON that follows it. Give at most one of this and the next two.
            regex: The whole text must match it.
            lark: The text must follow this grammar.
            sampling: The server's sampling keys, such as `max_tokens`, `temperature`, `seed` and `stop`.
        """
        request = text.request(model, version, prompt, chat_template_kwargs, priority, sampling)
        text.set_tools(request, tools, tool_choice, parallel_tool_calls)
        text.set_constraint(request, json_schema, regex, lark)
        begin = partial(streams.begin, self._connection, schema.GENERATE, request, timeout)
        return AsyncStream(self._connection, begin, text.token)

    async def close(self) -> None:
        """Closes the connection, and cancels the calls in progress."""
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
