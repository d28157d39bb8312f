"""A client-driven sequence, branching from it, and moving it between servers."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from . import tensors
from .connection import Connection, RequestError
from .tensors import Inputs, Result

if TYPE_CHECKING:
    from .client import Client

# A server that has not answered by then drops the sequence itself, at `idle_timeout`.
_END_TIMEOUT_SECONDS = 5


class Sequence:
    """State that stays on a server between requests. `Client.sequence` makes one.

    It starts with its first request, which fixes how many rows it has. An input keeps its last value until
    another is sent. Use it from one thread at a time.
    """

    def __init__(
        self,
        connection: Connection,
        model: str,
        version: int | None,
        seed: int | None,
        priority: int,
        members: int | None,
        durable: bool | None,
    ) -> None:
        self._connection = connection
        self._model, self._version, self._seed, self._priority = model, version, seed, priority
        self._members, self._durable = members, durable
        self._id: str | int = uuid.uuid4().hex
        self._has_sent_start = False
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

    def step(
        self,
        inputs: Inputs | None = None,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs one step. Arrays are `[rows, ...]`."""
        return self._advance(inputs, outputs, timeout)

    def rollout(
        self,
        inputs: Inputs | None = None,
        *,
        steps: int,
        every: int | None = None,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs up to `steps` steps, and returns `[rows, steps, ...]`. 0 only reads or writes state."""
        return self._advance(inputs, outputs, timeout, steps=steps, every=every)

    def branch(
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
        return tensors.result(self._connection.infer(message, timeout))

    def fork(
        self, *, members: int | None = None, seed: int | None = None, timeout: float | None = None
    ) -> Sequence:
        """A new sequence that goes on from this one's state, and shares its memory until either steps."""
        message = self._branch_request(None, None, steps=0, members=members, seed=seed)
        members = self._members if members is None else members
        fork = Sequence(self._connection, self._model, self._version, seed, self._priority, members, None)
        tensors.set_id(message.parameters["sequence_id"], fork._id)
        message.parameters["sequence_start"].bool_param = True
        fork._send(message, timeout)
        return fork

    def checkpoint(self, *, timeout: float | None = None) -> None:
        """Waits until a durable sequence's state is stored, so that no crash takes it back past here."""
        self._check_open()
        if self._started:
            message = self._request(self._id, steps=0, expect_position=self._position)
            message.parameters["checkpoint"].bool_param = True
            self._connection.infer(message, timeout)

    def sync(self, *, timeout: float | None = None) -> int:
        """Asks the server for the position after a request has failed, and returns it.

        After a crash, that is the position of a durable sequence's last checkpoint.
        """
        self._check_open()
        if self._started:
            response = self._connection.infer(self._request(self._id, steps=0), timeout)
            self._position = tensors.integer(response, "position")
        return self._position

    def move(self, to: Client, *, version: int | None = None, timeout: float | None = None) -> None:
        """Continues on the server of `to`, with the same results. If it raises, the sequence has not moved.

        It gets a new `id`. It keeps its version of the model, unless `version` names another with the same
        inputs.
        """
        self._check_open()
        version = self._version if version is None else version
        # A new id, since a load balancer may have led both clients to one server.
        new_id = uuid.uuid4().hex if self._started else self._id
        if self._started:
            read = self._request(self._id, steps=0, expect_position=self._position)
            read.parameters["return_state"].bool_param = True
            state = self._connection.infer(read, timeout)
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
            to._connection.infer(write, timeout)
        self._end()
        self._connection, self._id, self._version = to._connection, new_id, version

    def close(self) -> None:
        """Checkpoints a durable sequence and lets go of it. Any other is ended.

        Only a checkpoint that fails raises: a sequence or a server that is gone does not matter otherwise.
        """
        if self._closed:
            return
        try:
            if self._durable:
                self.checkpoint()
            else:
                self._end()
        finally:
            self._closed = True

    def end(self, *, timeout: float | None = None) -> None:
        """Frees its state on the server, and deletes what is stored of a durable one."""
        self._check_open()
        if self._started:
            message = self._request(self._id, steps=0)
            message.parameters["sequence_end"].bool_param = True
            message.parameters["checkpoint"].bool_param = bool(self._durable)
            self._connection.infer(message, timeout)
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A checkpoint that fails too must not hide the first error.
        with contextlib.suppress(RequestError) if error else contextlib.nullcontext():
            self.close()

    def _attach(self, id: str | int) -> None:
        if not id:
            raise ValueError(f"id: expected text or a number other than 0, got {id!r}")
        self._id = id
        try:
            self._send(self._request(id, steps=0, members=self._members), None)
        except RequestError as error:
            if error.reason != "unknown_sequence":
                raise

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
        self._check_open()
        if not self._started:
            raise ValueError("the sequence has no state yet; step it first")
        message = self._request(self._id, inputs, outputs, expect_position=self._position, **more)
        tensors.set_id(message.parameters["from_sequence"], self._id)
        del message.parameters["sequence_id"]
        return message

    def _advance(
        self, inputs: Inputs | None, outputs: Iterable[str] | None, timeout: float | None, **more: int | None
    ) -> Result:
        self._check_open()
        # With it, the server checks the request before its turn comes.
        more["members"] = self._members
        if self._started:
            message = self._request(self._id, inputs, outputs, expect_position=self._position, **more)
            return self._send(message, timeout)
        # A start on a live id restarts it, so a first request that failed can be sent again.
        message = self._request(self._id, inputs, outputs, seed=self._seed, **more)
        message.parameters["sequence_start"].bool_param = self._has_sent_start = True
        # A durable one is stored at once, so that whoever attaches to the id finds it.
        asked = self._durable
        if asked is not None:
            for name in ("durable", "checkpoint"):
                message.parameters[name].bool_param = asked
        result = self._send(message, timeout)
        if self._durable and not asked:
            self.checkpoint(timeout=timeout)
        return result

    def _send(self, message: Any, timeout: float | None) -> Result:
        response = self._connection.infer(message, timeout)
        self._started, self._durable = True, "durable" in response.parameters
        self._position = tensors.integer(response, "position")
        self._seed, self._version = tensors.integer(response, "seed"), int(response.model_version)
        return tensors.result(response)

    def _end(self) -> None:
        """Sent even if the start failed, since it may have committed steps."""
        if self._connection.closed or not (self._started or self._has_sent_start):
            return
        message = self._request(self._id, steps=0)
        message.parameters["sequence_end"].bool_param = True
        with contextlib.suppress(RequestError):
            self._connection.infer(message, _END_TIMEOUT_SECONDS)
