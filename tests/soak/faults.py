"""The faults injected beside the load. Each has its own rate, the same at the peak and in overload."""

import asyncio
import itertools
import socket
import struct

import grpc
import numpy as np
from grpc import StatusCode
from harness import PATIENCE
from server.calls import f32, i64
from server.wire import STATUS_ERRORS, request
from tritonclient.grpc import service_pb2

from soak.client import RETRY_SECONDS, connect, contents, copied, stub
from soak.json_faults import JsonFaults

ONE = {"add": f32([[1, 1]])}
RELOADED = ("rollouts", "sequences", "fields", "llama")
# 8 MiB, which is more than the buffers between the server and a reader hold.
CLOCK_STEPS = 256
SMALL_WINDOW = ("grpc.http2.bdp_probe", 0)


def malformed_requests():
    """Each as bytes, with the status that it must get."""
    short = request("counter", ONE)
    short.raw_input_contents[0] = b"\0"
    invalid = [
        short,
        request("counter"),
        request("counter", {"add": i64([[1, 1]])}),
        request("counter", {"add": f32([[1, 1, 1]])}),
        request("counter", ONE, steps=-1),
        request("counter", ONE, steps=2**40),
        request("fragile", {"poison": i64([21])}),
        request("llama", {"input_ids": np.array([9999], np.int32)}),
        request("llama", {"input_ids": np.zeros(2000, np.int32)}),
    ]
    others = [
        (request("nobody", ONE), StatusCode.NOT_FOUND),
        (request("clock", steps=100_000), StatusCode.RESOURCE_EXHAUSTED),
        (request("fragile", {"poison": i64([13])}), StatusCode.INTERNAL),
    ]
    pairs = [(message, StatusCode.INVALID_ARGUMENT) for message in invalid] + others
    return [(message.SerializeToString(), code) for message, code in pairs] + [(b"\xff", StatusCode.INTERNAL)]


class ResettingProxy:
    """A proxy that resets its TCP connections at the end of its `with` block, with no goodbye in HTTP/2."""

    def __init__(self, target):
        self._address, self._writers = target.rsplit(":", 1), []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        return f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    async def __aexit__(self, *_):
        self._listener.close()
        for writer in self._writers:
            if not writer.is_closing():
                linger = struct.pack("ii", 1, 0)
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                writer.transport.abort()

    async def _relay(self, near_reader, near_writer):
        async def copy(reader, writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

        far_reader, far_writer = await asyncio.open_connection(*self._address)
        self._writers += [far_writer, near_writer]
        await asyncio.gather(
            copy(near_reader, far_writer), copy(far_reader, near_writer), return_exceptions=True
        )


class FaultInjector:
    def __init__(self, target, channel, client, load, cases, rng):
        self._target, self._load, self._rng = target, load, rng
        self._client, self._outcomes = client, client.outcomes
        self._raw_infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self._unary, self._streamed = (
            [
                pair
                for case in cases
                if case.kind == kind
                for pair in zip(case.requests, case.solo, strict=True)
            ]
            for kind in ("unary", "stream")
        )
        self._json = JsonFaults(target, client, cases, rng)
        self._malformed = itertools.cycle(malformed_requests())
        self._reloaded = itertools.cycle(RELOADED)
        self._numbers = itertools.count(1)

    async def run(self, stop):
        """Until `stop` is set."""

        async def repeat(inject, pause_seconds):
            while not stop.is_set():
                try:
                    await inject()
                except grpc.aio.AioRpcError as error:
                    self._outcomes.failed(error)
                await asyncio.sleep(pause_seconds * self._rng.uniform(0.5, 1.5))

        self._long_lived = self._client.stub.ModelStreamInfer()
        await asyncio.gather(
            repeat(self.cancel, 0.3),
            repeat(self.time_out, 0.2),
            repeat(self.drop_connection, 1),
            repeat(self.stall, 2),
            repeat(self.send_malformed, 0.1),
            repeat(self.reload, 3),
            repeat(self.use_long_lived_stream, 0.05),
            repeat(self._json.send_bad_body, 0.1),
            repeat(self._json.leave_early, 0.5),
            repeat(self._json.leave_a_stream, 0.5),
        )
        await self._long_lived.done_writing()
        async for message in iter_rest(self._long_lived):
            self._outcomes.fault("not ended once", f"the long-lived stream had more: {message}")

    async def _begin(self, service, message, expected):
        """A streamed request whose first response has come, and is right. It is resent if refused."""
        for _ in range(int(PATIENCE / RETRY_SECONDS)):
            call = service.ModelStreamInfer(iter([message]), metadata=STATUS_ERRORS, timeout=PATIENCE)
            try:
                first = await call.read()
            except grpc.aio.AioRpcError as error:
                if error.code() != StatusCode.UNAVAILABLE:
                    raise
                self._outcomes.note("refused")
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._outcomes.compare(
                    contents(first.infer_response), expected, f"{message.model_name}, at first"
                )
                return call
        raise AssertionError(f"{message.model_name} refused a request for {PATIENCE:g} s")

    async def cancel(self):
        message, solo = self._rng.choice(self._streamed)
        (await self._begin(self._client.stub, message, solo[0])).cancel()
        self._outcomes.note("cancelled")

    async def time_out(self):
        """A short deadline, or a short `timeout` for the wait."""
        message, solo = self._rng.choice(self._unary)
        message, seconds, deadline = copied(message), self._rng.uniform(0.001, 0.05), PATIENCE
        if self._rng.random() < 0.5:
            message.parameters["timeout"].int64_param = int(seconds * 1e5)
        else:
            deadline = seconds
        try:
            response = await self._client.stub.ModelInfer(message, timeout=deadline)
        except grpc.aio.AioRpcError as error:
            if error.code() == StatusCode.UNAVAILABLE:
                self._outcomes.note("refused")
            elif error.code() == StatusCode.DEADLINE_EXCEEDED and deadline < PATIENCE:
                self._outcomes.note("past their deadline")
            else:
                raise
        else:
            self._outcomes.note("answered")
            self._outcomes.compare([contents(response)], solo, f"{message.model_name}, with a short deadline")

    async def drop_connection(self):
        """It leaves a request running, and a sequence that only `idle_timeout` can end."""
        orphan = request("counter", ONE, sequence_id=next(self._numbers), sequence_start=True)
        await self._client.infer(orphan, retry=True)
        message, solo = self._rng.choice(self._streamed)
        async with ResettingProxy(self._target) as target:
            channel = connect(target)
            call = await self._begin(stub(channel), message, solo[0])
        # The reset goes out first, or closing the channel would cancel the call politely.
        await asyncio.sleep(RETRY_SECONDS)
        call.cancel()
        await channel.close()
        self._outcomes.note("dropped connections")

    async def stall(self):
        """Reads nothing for longer than `stall_timeout`. What was sent before the end must be right."""

        def frame(step):
            return [np.full(8192, step, np.float32).tobytes()]

        async with connect(self._target, SMALL_WINDOW) as channel:
            async with self._load.pausing_arrivals():
                call = await self._begin(stub(channel), request("clock", steps=CLOCK_STEPS), frame(1))
            await asyncio.sleep(3)
            step = 1
            try:
                async for message in iter_rest(call):
                    step += 1
                    self._outcomes.compare(contents(message.infer_response), frame(step), f"frame {step}")
            except grpc.aio.AioRpcError as error:
                if error.code() != StatusCode.ABORTED:
                    raise
                self._outcomes.note("stalled readers")
            else:
                self._outcomes.note("answered")
                self._outcomes.compare(step, CLOCK_STEPS, "the number of frames")

    async def send_malformed(self):
        data, expected = next(self._malformed)
        try:
            await self._raw_infer(data, timeout=PATIENCE)
        except grpc.aio.AioRpcError as error:
            if error.code() not in (expected, StatusCode.UNAVAILABLE):
                raise
            self._outcomes.note("malformed" if error.code() == expected else "refused")
        else:
            self._outcomes.fault("wrong answer", f"{data[:60]} was accepted")

    async def reload(self):
        """A reload needs room for two copies, so it may be refused. The old copy must then go on serving."""
        message = service_pb2.RepositoryModelLoadRequest(model_name=next(self._reloaded))
        try:
            await self._client.stub.RepositoryModelLoad(message, timeout=PATIENCE)
        except grpc.aio.AioRpcError as error:
            if "--memory" not in error.details():
                raise
            self._outcomes.note("reloads without room")
        else:
            self._outcomes.note("reloads")

    async def use_long_lived_stream(self):
        """One stream stays open from first to last, as a sidecar's would."""
        number = next(self._numbers)
        add = f32([[number, 1]])
        await self._long_lived.write(request("counter", {"add": add}, id=str(number)))
        message = await asyncio.wait_for(self._long_lived.read(), PATIENCE)
        if message.infer_response.id != str(number):
            self._outcomes.fault("not ended once", f"{message.infer_response.id} came in place of {number}")
        elif answer := self._client.conclude([message]):
            self._outcomes.compare(answer, [[add.tobytes()]], "on the long-lived stream")


async def iter_rest(call):
    """gRPC does not let a call that has been `read` be iterated."""
    while (message := await call.read()) is not grpc.aio.EOF:
        yield message
