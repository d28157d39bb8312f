"""The two ways to offer the cases: a fixed number of clients, or a fixed rate whatever becomes of them."""

import asyncio
import contextlib
import statistics
import time

from soak.client import RETRY_SECONDS

SETTLING_SECONDS = 1


class Load:
    def __init__(self, client, cases, rng):
        self._client, self._cases, self._rng = client, cases, rng
        self._mean_cost = statistics.mean(case.cost for case in cases)
        self._arrivals = asyncio.Lock()
        self._undrawn = []

    def _draw(self):
        """Without replacement, so that even a short stretch has the whole mix."""
        self._undrawn = self._undrawn or self._rng.sample(self._cases, len(self._cases))
        return self._undrawn.pop()

    async def _served_rate(self, seconds):
        """In average cases a second."""
        await asyncio.sleep(SETTLING_SECONDS)
        began, work = time.monotonic(), self._client.outcomes.work
        await asyncio.sleep(seconds)
        return (self._client.outcomes.work - work) / self._mean_cost / (time.monotonic() - began)

    async def closed(self, clients, seconds):
        """The rate served to clients that each wait for one case before they send the next."""
        rate = asyncio.create_task(self._served_rate(seconds))

        async def client():
            while not rate.done():
                if not await self._client.run(self._draw()):
                    await asyncio.sleep(RETRY_SECONDS)

        await asyncio.gather(*(client() for _ in range(clients)))
        return rate.result()

    async def open(self, per_second, seconds):
        """The rates offered and served, with Poisson arrivals."""
        rate = asyncio.create_task(self._served_rate(seconds))
        began = due = time.monotonic()
        running, sent = [], 0
        while due < began + SETTLING_SECONDS + seconds:
            due += self._rng.expovariate(per_second)
            await asyncio.sleep(due - time.monotonic())
            async with self._arrivals:
                running.append(asyncio.create_task(self._client.run(self._draw())))
            sent += 1
            # Awaited, so that a client that raised is not lost.
            while running and running[0].done():
                await running.pop(0)
        offered = sent / (time.monotonic() - began)
        await asyncio.gather(*running)
        return offered, rate.result()

    @contextlib.asynccontextmanager
    async def pausing_arrivals(self):
        """Holds arrivals back, to be sent in a burst afterwards. A large request needs that to get in."""
        async with self._arrivals:
            yield
