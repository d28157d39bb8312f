"""Well-behaved clients, and the counts of how their requests and the faulty ones ended."""

import asyncio
import collections
import itertools
import sys
import time

import grpc
from grpc import StatusCode
from harness import PATIENCE
from tritonclient.grpc import service_pb2_grpc

from soak import json_client

# An error within a stream has no status, so a refusal is known by its words.
FULL_QUEUE = "the queue is full"
RETRY_SECONDS = 0.02


class Outcomes:
    def __init__(self):
        self.counts = collections.Counter()
        # Right answers, each weighed by its case's cost, so that serving only cheap ones gains nothing.
        self.work = 0.0

    def note(self, what):
        self.counts[what] += 1

    def fault(self, what, detail):
        self.note(what)
        if self.counts[what] <= 5:
            print(f"{what}: {detail}"[:400], file=sys.stderr)

    def failed(self, error):
        """For a status that is no fair answer to what was sent."""
        hung = error.code() == StatusCode.DEADLINE_EXCEEDED
        self.fault("not ended once" if hung else "unexpected error", f"{error.code()} {error.details()}")

    def compare(self, got, expected, what):
        if got != expected:
            self.fault("wrong answer", what)
        return got == expected


def connect(target, *options):
    return grpc.aio.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1), *options])


def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def contents(response):
    return list(response.raw_output_contents)


def is_final(message):
    return message.infer_response.parameters["triton_final_response"].bool_param


def copied(message):
    return type(message).FromString(message.SerializeToString())


class Client:
    """Each kind of case has a method, which gives each request's responses, or None for one refused."""

    def __init__(self, channel, session, outcomes):
        self.stub, self.session, self.outcomes = stub(channel), session, outcomes
        self._sequence_ids = itertools.count(1)

    async def run_solo(self, case):
        began = time.monotonic()
        case.solo = await getattr(self, case.kind)(case.requests)
        case.cost = time.monotonic() - began
        assert None not in case.solo, f"an idle server failed a {case.kind} case"

    async def run(self, case):
        """Whether all of it was served."""
        answers = await getattr(self, case.kind)(case.requests)
        for sent, got, solo in zip(case.requests, answers, case.solo, strict=False):
            if got is not None and self.outcomes.compare(got, solo, f"{case.kind} to {sent.model_name}"):
                self.outcomes.work += case.cost / len(case.requests)
        return None not in answers

    async def infer(self, message, *, retry=False):
        give_up = time.monotonic() + PATIENCE
        while True:
            try:
                response = await self.stub.ModelInfer(message, timeout=PATIENCE)
            except grpc.aio.AioRpcError as error:
                if error.code() != StatusCode.UNAVAILABLE or time.monotonic() > give_up:
                    return self.outcomes.failed(error)
                self.outcomes.note("refused")
                if not retry:
                    return None
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self.outcomes.note("answered")
                return [contents(response)]

    async def unary(self, requests):
        return [await self.infer(message) for message in requests]

    async def posts(self, requests):
        return [await json_client.send(self.session, post, self.outcomes) for post in requests]

    async def sequence(self, requests):
        """Once it has begun it resends what is refused, which `expect_position` shows to be safe."""
        id, answers = next(self._sequence_ids), []
        for message in map(copied, requests):
            message.parameters["sequence_id"].int64_param = id
            answers.append(await self.infer(message, retry=bool(answers)))
            if answers[-1] is None:
                break
        return answers

    async def stream(self, requests):
        """All on one stream, which is read to its end, so that a second ending would be seen."""
        requests = [copied(message) for message in requests]
        for index, message in enumerate(requests):
            message.id = str(index)
        received = collections.defaultdict(list)
        try:
            async for message in self.stub.ModelStreamInfer(iter(requests), timeout=PATIENCE):
                received[message.infer_response.id].append(message)
        except grpc.aio.AioRpcError as error:
            return [self.outcomes.failed(error)]
        answers = [self.conclude(received.pop(message.id, [])) for message in requests]
        if received:
            self.outcomes.fault("wrong answer", f"nobody sent the ids {list(received)}")
        return answers

    def conclude(self, messages):
        """The responses in all of one streamed request's messages."""
        finals = [is_final(message) for message in messages]
        if finals != [False] * (len(messages) - 1) + [True]:
            return self.outcomes.fault("not ended once", f"the final flags were {finals}")
        if not (error := messages[-1].error_message):
            self.outcomes.note("answered")
            return [contents(message.infer_response) for message in messages]
        if FULL_QUEUE in error and len(messages) == 1:
            return self.outcomes.note("refused")
        return self.outcomes.fault("unexpected error", error)
