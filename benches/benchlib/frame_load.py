"""Sends video frames with stock tritonclient, in messages or through shared memory."""

import contextlib
import itertools
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
import tritonclient.utils.shared_memory as shm

from benchlib import BenchError

Pixels = npt.NDArray[np.uint8]

SHAPE = (1, 1080, 1920, 3)
_FRAMES = np.random.default_rng(0).integers(0, 256, (3, *SHAPE), np.uint8)
_FRAME_BYTES = _FRAMES[0].nbytes
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Model:
    """Its input is `frame`, and its output `result`."""

    name: str
    step: Callable[[Any], Any]
    """For a tensor or an array."""


@dataclass(frozen=True)
class Way:
    """One way to use the client."""

    protocol: ModuleType
    target: str
    in_flight: int
    streams: bool = False

    def __str__(self) -> str:
        socket = "a Unix socket" if self.target.startswith("unix:") else "TCP"
        calls = "one stream" if self.streams else "calls"
        return f"{calls} over {socket}, {self.in_flight} in flight"


def ways(protocol: ModuleType, tcp: str, unix: str) -> list[Way]:
    if protocol is httpclient:
        return [Way(protocol, tcp, in_flight) for in_flight in (1, 2, 4)]
    options = itertools.product((tcp, unix), (1, 2, 4), (False, True))
    return [Way(grpcclient, *each) for each in options]


class _Slot:
    """The tensors of one request in flight, which are reused for the next."""

    def __init__(self, protocol: ModuleType, model: Model, region: Any, name: str) -> None:
        self._model, self._region, self._frames = model, region, itertools.cycle(_FRAMES)
        self._frame = _FRAMES[0]
        self._shape = model.step(self._frame).shape
        self._input = protocol.InferInput("frame", list(SHAPE), "UINT8")
        self._output = protocol.InferRequestedOutput("result")
        if region:
            self._input.set_shared_memory(name, _FRAME_BYTES)
            self._output.set_shared_memory(name, _FRAME_BYTES, _FRAME_BYTES)

    def next_request(self) -> dict[str, Any]:
        """Either way, each frame begins in an array of the client's own."""
        self._frame = next(self._frames)
        if self._region:
            shm.set_shared_memory_region(self._region, [self._frame])
        else:
            self._input.set_data_from_numpy(self._frame)
        return {"model_name": self._model.name, "inputs": [self._input], "outputs": [self._output]}

    def take(self, response: Any, check: bool = False) -> None:
        if isinstance(response, Exception):
            raise BenchError(f"a request failed: {response}")
        if self._region:
            result = shm.get_contents_as_numpy(self._region, np.uint8, self._shape, _FRAME_BYTES)
        else:
            result = response.as_numpy("result")
        if check and not np.array_equal(result, self._model.step(self._frame)):
            raise BenchError(f"`{self._model.name}` returned a wrong result")


@contextlib.contextmanager
def _slot(client: Any, way: Way, model: Model, shared: bool) -> Iterator[_Slot]:
    with contextlib.ExitStack() as cleanup:
        name, region = f"stepserve-bench-{uuid.uuid4().hex}", None
        if shared:
            region = shm.create_shared_memory_region(name, f"/{name}", 2 * _FRAME_BYTES)
            cleanup.callback(shm.destroy_shared_memory_region, region)
            client.register_system_shared_memory(name, f"/{name}", 2 * _FRAME_BYTES)
            cleanup.callback(client.unregister_system_shared_memory, name)
        slot = _Slot(way.protocol, model, region, name)
        for _ in _FRAMES:
            slot.take(client.infer(**slot.next_request()), check=True)
        yield slot


def _connect(way: Way) -> Any:
    if way.protocol is httpclient:
        return httpclient.InferenceServerClient(way.target)
    # A connection for each thread, and no limit on an answer's size.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
    return grpcclient.InferenceServerClient(way.target, channel_args=options)


def _call(way: Way, model: Model, shared: bool, seconds: float, start: Callable[[], object]) -> float:
    with _connect(way) as client, _slot(client, way, model, shared) as slot:
        start()
        began, frames = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            slot.take(client.infer(**slot.next_request()))
            frames += 1
    return frames / elapsed


def _stream(way: Way, model: Model, shared: bool, seconds: float) -> float:
    responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with _connect(way) as client, contextlib.ExitStack() as cleanup:
        slots = [cleanup.enter_context(_slot(client, way, model, shared)) for _ in range(way.in_flight)]
        client.start_stream(lambda result, error: responses.put(error or result))
        cleanup.callback(client.stop_stream)
        began, frames, turns = time.perf_counter(), 0, itertools.cycle(slots)
        for slot in slots:
            client.async_stream_infer(**slot.next_request())
        # Responses come in the order of their requests.
        while (elapsed := time.perf_counter() - began) < seconds:
            slot = next(turns)
            slot.take(responses.get(timeout=_PATIENCE_SECONDS))
            client.async_stream_infer(**slot.next_request())
            frames += 1
    return frames / elapsed


def frames_per_second(way: Way, model: Model, shared: bool, seconds: float) -> float:
    if way.streams:
        return _stream(way, model, shared, seconds)
    start = threading.Barrier(way.in_flight, timeout=_PATIENCE_SECONDS).wait
    with ThreadPoolExecutor(way.in_flight) as pool:
        return sum(pool.map(lambda _: _call(way, model, shared, seconds, start), range(way.in_flight)))
