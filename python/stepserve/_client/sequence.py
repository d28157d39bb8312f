"""A client-driven sequence: stepping it, branching from it, saving it, and moving it between servers."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Any, Self

from . import casting, schema, snapshot, tensors
from .casting import Caster, Datatypes
from .connection import Deadline, File, RequestError
from .opening import opening
from .snapshot import Snapshot, Tensor
from .tensors import Inputs, Result

if TYPE_CHECKING:
    from .async_client import AsyncClient

# A server that has not answered by then drops the sequence itself, at `idle_timeout`.
_END_TIMEOUT_SECONDS = 5


class AsyncSequence:
    """State that stays on a server between requests. `AsyncClient.sequence` makes one.

    It starts with its first request, which fixes how many rows it has. An input keeps its last value until
    another is sent. Use it from one task at a time.
    """

    def __init__(
        self,
        caster: Caster,
        model: str,
        version: int | None,
        seed: int | None,
        priority: int,
        members: int | None,
        durable: bool | None,
    ) -> None:
        self._caster = caster
        self._model, self._version, self._seed, self._priority = model, version, seed, priority
        self._members, self._durable = members, durable
        self._id: str | int = uuid.uuid4().hex
        self._has_sent_start = False
        # Its own, since it keeps its version of the model through a reload.
        self._datatypes: Datatypes | None = None
        self._position = 0
        self._started = False
        self._closed = False

    @property
    def id(self) -> str | int:
        """Give it to `Client.sequence` to attach to this sequence from elsewhere."""
        return self._id

    @property
    def position(self) -> int:
        """The steps that it is known to have committed.

        Every request states it. So if a request that failed has moved the sequence on, the next one raises
        `FAILED_PRECONDITION` and changes nothing, until `sync` is called.
        """
        return self._position

    async def step(
        self,
        inputs: Inputs | None = None,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs one step. Arrays are `[rows, ...]`."""
        return await self._advance(inputs, outputs, timeout)

    async def rollout(
        self,
        inputs: Inputs | None = None,
        *,
        steps: int,
        every: int | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs up to `steps` steps, and returns `[rows, steps, ...]`. 0 only reads or writes state."""
        return await self._advance(inputs, outputs, timeout, steps=steps, every=every)

    async def branch(
        self,
        inputs: Inputs | None = None,
        *,
        steps: int | None = None,
        every: int | None = None,
        outputs: Iterable[str] | None = None,
        members: int | None = None,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs a step, or a rollout of `steps`, from a copy of its state, and leaves it unchanged.

        If it has one row, the inputs may have several, such as one for each action to try. Every copy has
        this sequence's noise, unless `seed` or `members` is given.
        """
        message = self._branch_request(inputs, outputs, steps=steps, every=every, members=members, seed=seed)
        return tensors.result(await self._infer(message, timeout))

    @opening
    async def fork(
        self, *, members: int | None = None, seed: int | None = None, timeout: float | None = None
    ) -> AsyncSequence:
        """A new sequence that goes on from this one's state, and shares its memory until either steps."""
        message = self._branch_request(None, None, steps=0, members=members, seed=seed)
        members = self._members if members is None else members
        fork = AsyncSequence(self._caster, self._model, self._version, seed, self._priority, members, None)
        tensors.set_id(message.parameters["sequence_id"], fork._id)
        message.parameters["sequence_start"].bool_param = fork._has_sent_start = True
        await fork._end_if_interrupted(fork._send(message, timeout))
        return fork

    async def checkpoint(self, *, timeout: float | None = None) -> None:
        """Waits until a durable sequence's state is stored, so that no crash takes it back past here."""
        self._check_open()
        if self._started:
            message = self._request(self._id, steps=0, expect_position=self._position)
            message.parameters["checkpoint"].bool_param = True
            await self._infer(message, timeout)

    async def sync(self, *, timeout: float | None = None) -> int:
        """Asks the server for the position after a request has failed, and returns it.

        After a crash, that is the position of a durable sequence's last checkpoint.
        """
        self._check_open()
        if self._started:
            response = await self._infer(self._request(self._id, steps=0), timeout)
            self._position = tensors.integer(response, "position")
        return self._position

    async def move(
        self, to: AsyncClient, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        """Continues on the server of `to`, with the same results. If it raises, the sequence has not moved.

        It gets a new `id`. It keeps its version of the model, unless `version` names another with the same
        inputs.
        """
        self._check_open()
        if not hasattr(to, "_caster"):
            raise TypeError(f"to: expected an AsyncClient, got {type(to).__name__}")
        version = self._version if version is None else version
        # A new id, since a load balancer may have led both clients to one server.
        new_id = uuid.uuid4().hex if self._started else self._id
        if self._started:
            state = await self._read_state(timeout)
            write = self._request(
                new_id, steps=0, position=self._position, seed=self._seed, members=self._members
            )
            write.model_version = tensors.version_text(version)
            write.parameters["sequence_start"].bool_param = True
            if self._durable:
                # Stored before the old one is deleted.
                for name in ("durable", "checkpoint"):
                    write.parameters[name].bool_param = True
            write.inputs.extend(state.outputs)
            write.raw_input_contents.extend(state.raw_output_contents)
            await to._caster.connection.call(schema.INFER, write, timeout)
        await self._end()
        self._caster, self._id, self._version = to._caster, new_id, version

    async def save(self, path: File, *, timeout: float | None = None) -> None:
        """Writes its state to a file, from which `sequence(model, restore=path)` goes on exactly.

        The file is replaced atomically, and the sequence does not change.
        """
        self._check_has_state()
        response = await self._read_state(timeout)
        state = {
            output.name: Tensor(output.datatype, tuple(output.shape), data)
            for output, data in zip(response.outputs, response.raw_output_contents, strict=True)
        }
        seed = tensors.integer(response, "seed")
        rows = next((tensor.shape[0] for tensor in state.values()), 1)
        saved = Snapshot(
            model=self._model,
            version=int(response.model_version),
            position=self._position,
            seed=seed,
            seeds=snapshot.seeds_from(seed, (rows,) if self._members is None else (rows, self._members)),
            state=state,
        )
        await self._caster.connection.offload(lambda: snapshot.write(path, saved, self._id))

    async def close(self) -> None:
        """Checkpoints a durable sequence and lets go of it. Any other is ended.

        Only a checkpoint that fails raises: a sequence or a server that is gone does not matter otherwise.
        """
        if self._closed:
            return
        try:
            if self._durable:
                await self.checkpoint()
            else:
                await self._end()
        finally:
            self._closed = True

    async def end(self, *, timeout: float | None = None) -> None:
        """Frees its state on the server, and deletes what is stored of a durable one."""
        self._check_open()
        if self._started:
            message = self._request(self._id, steps=0)
            message.parameters["sequence_end"].bool_param = True
            message.parameters["checkpoint"].bool_param = bool(self._durable)
            await self._infer(message, timeout)
        self._closed = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        # A checkpoint that fails too must not hide the first error.
        with contextlib.suppress(RequestError) if error else contextlib.nullcontext():
            await self.close()

    async def _attach(self, id: str | int) -> None:
        if not id:
            raise ValueError(f"id: expected text or a number other than 0, got {id!r}")
        self._id = id
        try:
            await self._send(self._request(id, steps=0, members=self._members), None)
        except RequestError as error:
            if error.reason != "unknown_sequence":
                raise

    async def _restore(self, saved: Snapshot) -> None:
        self._members, self._seed = saved.members, saved.seed
        self._version = saved.version if self._version is None else self._version
        message = self._request(
            self._id, steps=0, position=saved.position, seed=saved.seed, members=saved.members
        )
        for name, (datatype, shape, data) in saved.state.items():
            message.inputs.add(name=name, datatype=datatype, shape=shape)
            message.raw_input_contents.append(data)
        # State that had to be cast would not give the same results.
        await self._start(message, None, cast=False)

    async def _end_if_interrupted(self, start: Awaitable[Any]) -> None:
        """For a sequence that its caller has not yet received, and so could never close."""
        try:
            await start
        except (asyncio.CancelledError, KeyboardInterrupt):
            await self._end()
            raise

    async def _read_state(self, timeout: float | None) -> Any:
        message = self._request(self._id, steps=0, expect_position=self._position)
        message.parameters["return_state"].bool_param = True
        return await self._infer(message, timeout)

    def _check_has_state(self) -> None:
        self._check_open()
        if not self._started:
            raise ValueError("the sequence has no state yet; step it first")

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the sequence is closed")

    def _request(
        self,
        id: str | int,
        inputs: Inputs | None = None,
        outputs: Iterable[str] | None = None,
        **more: int | None,
    ) -> Any:
        # A live sequence holds its version, even one that can no longer be asked for.
        version = None if self._started else self._version
        message = tensors.request(
            self._model, version, inputs, outputs, priority=self._priority or None, **more
        )
        tensors.set_id(message.parameters["sequence_id"], id)
        return message

    def _branch_request(
        self, inputs: Inputs | None, outputs: Iterable[str] | None, **more: int | None
    ) -> Any:
        self._check_has_state()
        message = self._request(self._id, inputs, outputs, expect_position=self._position, **more)
        tensors.set_id(message.parameters["from_sequence"], self._id)
        del message.parameters["sequence_id"]
        return message

    async def _advance(
        self, inputs: Inputs | None, outputs: Iterable[str] | None, timeout: float | None, **more: int | None
    ) -> Result:
        self._check_open()
        # With it, the server checks the request before its turn comes.
        more["members"] = self._members
        if self._started:
            message = self._request(self._id, inputs, outputs, expect_position=self._position, **more)
            return tensors.result(await self._send(message, timeout))
        message = self._request(self._id, inputs, outputs, seed=self._seed, **more)
        return tensors.result(await self._start(message, timeout))

    async def _start(self, message: Any, timeout: float | None, cast: bool = True) -> Any:
        # A start on a live id restarts it, so a first request that failed can be sent again.
        message.parameters["sequence_start"].bool_param = self._has_sent_start = True
        # A durable one is stored at once, so that whoever attaches to the id finds it.
        asked = self._durable
        if asked is not None:
            for name in ("durable", "checkpoint"):
                message.parameters[name].bool_param = asked
        response = await self._send(message, timeout, cast)
        if self._durable and not asked:
            await self.checkpoint(timeout=timeout)
        return response

    async def _send(self, message: Any, timeout: float | None, cast: bool = True) -> Any:
        response = await self._infer(message, timeout, cast)
        self._started, self._durable = True, "durable" in response.parameters
        self._position = tensors.integer(response, "position")
        self._seed, self._version = tensors.integer(response, "seed"), int(response.model_version)
        if "members" in response.parameters:
            self._members = tensors.integer(response, "members")
        return response

    async def _infer(self, message: Any, timeout: float | None, cast: bool = True) -> Any:
        caster, deadline = self._caster, Deadline(timeout)
        if cast and not self._started:
            response = await caster.infer(message, timeout)
            self._datatypes = caster.known.get((self._model, message.model_version)) or None
            return response
        if cast and message.inputs:
            # Empty if asking has failed before.
            if not self._datatypes:
                self._datatypes = await caster.fetch(self._model, str(self._version), deadline.left())
            message = casting.cast(message, self._datatypes)
        return await caster.connection.call(schema.INFER, message, deadline.left())

    async def _end(self) -> None:
        """Sent even if the start failed, since it may have committed steps."""
        if self._caster.connection.closed or not (self._started or self._has_sent_start):
            return
        message = self._request(self._id, steps=0)
        message.parameters["sequence_end"].bool_param = True
        with contextlib.suppress(RequestError):
            await self._infer(message, _END_TIMEOUT_SECONDS)
