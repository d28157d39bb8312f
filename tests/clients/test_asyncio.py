"""What only `AsyncClient` has to get right. The other files run their tests over both clients."""

import asyncio
import inspect

import pytest
from server.calls import f32
from server.gauges import wait_for_sequences

from clients.calls import fails
from stepserve import AsyncClient, AsyncSequence, Client, Sequence
from stepserve._client.transports import AsyncioConnection

ONE = {"add": f32([[1, 10]])}
ENDLESS = {"steps": 10_000_000, "every": 10_000_000}


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Sequence, AsyncSequence)])
def test_both_have_the_same_calls_and_arguments(blocking, awaited):
    def calls(kind):
        public = inspect.getmembers(kind, inspect.isfunction)
        return {
            name: [
                (each.name, each.kind, each.default) for each in inspect.signature(call).parameters.values()
            ]
            for name, call in public
            if not name.startswith("_") or (name, blocking) == ("__init__", Client)
        }

    assert calls(blocking) == calls(awaited)


def test_sequence_is_awaited_or_entered(server):
    async def main():
        async with AsyncClient(server.target) as client, client.sequence("counter") as sequence:
            await sequence.step(ONE)
            async with sequence.fork() as entered, await sequence.fork() as awaited:
                results = await asyncio.gather(entered.step(), awaited.rollout(steps=2), sequence.step())
                assert [result["sum"].max() for result in results] == [20, 30, 20]
            assert [step.step async for step in client.stream("counter", ONE, steps=2)] == [0, 1]

    asyncio.run(main())
    wait_for_sequences(server, "counter", 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.rollout("counter", ONE, **ENDLESS),
        lambda client: anext(client.stream("counter", ONE, **ENDLESS)),
        lambda client: client.map("counter", [[1, 10]], **ENDLESS),
    ],
    ids=["rollout", "stream", "map"],
)
def test_call_holds_up_no_other_task_and_ends_with_its_task_or_its_client(server, call):
    async def running(client):
        task = asyncio.ensure_future(call(client))
        await asyncio.to_thread(wait_for_sequences, server, "counter", 1)
        return task

    async def main():
        async with AsyncClient(server.target) as client:
            task = await running(client)
            task.cancel()
            await asyncio.to_thread(wait_for_sequences, server, "counter", 0)
            assert task.cancelled()
            task = await running(client)
        with fails("CANCELLED"):
            await task
        with pytest.raises(ValueError, match="closed"):
            await call(client)

    asyncio.run(main())
    wait_for_sequences(server, "counter", 0)


def test_sequence_is_opened_in_a_task_and_ends_if_that_is_cancelled(server, tmp_path, monkeypatch):
    call = AsyncioConnection.call

    async def cancelled_on_its_way_back(self, method, request, timeout):
        response = await call(self, method, request, timeout)
        if "sequence_start" in request.parameters:
            raise asyncio.CancelledError
        return response

    async def main():
        async with (
            AsyncClient(server.target) as client,
            await asyncio.create_task(client.sequence("counter")) as sequence,
        ):
            await sequence.step(ONE)
            await sequence.save(tmp_path / "state")
            monkeypatch.setattr(AsyncioConnection, "call", cancelled_on_its_way_back)
            with pytest.raises(asyncio.CancelledError):
                await sequence.fork()
            with pytest.raises(asyncio.CancelledError):
                await client.sequence("counter", restore=tmp_path / "state")

    asyncio.run(main())
    wait_for_sequences(server, "counter", 0)


def test_client_belongs_to_the_loop_that_first_uses_it(server, loop):
    client = AsyncClient(server.target)
    loop.wait(client.step("counter", ONE))
    with pytest.raises(RuntimeError, match="another event loop"):
        asyncio.run(client.step("counter", ONE))
    loop.wait(client.close())


def test_blocking_client_works_inside_a_running_loop_as_in_a_notebook(server):
    async def begin(client):
        stream = client.stream("counter", ONE, steps=3)
        next(stream)
        return stream

    with Client(server.target) as client:
        assert [step.step for step in asyncio.run(begin(client))] == [1, 2]
