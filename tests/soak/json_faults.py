"""The faults of the JSON routes: bad bodies, and clients that go away."""

import asyncio
import gzip
import itertools
import json

from harness import PATIENCE
from rest.peer import COUNT, counting, post

from soak.client import RETRY_SECONDS
from soak.json_client import events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def bad_bodies():
    """Each is a path, a body, its headers, and the status that it must get."""
    good = json.dumps(counting()).encode()
    anywhere = [
        (good[:-1], {}, 400),
        (b"\xff" * 100_000, {}, 400),
        (b"[" * 100_000, {}, 400),
        (gzip.compress(good)[:-6], {"Content-Encoding": "gzip"}, 400),
        (good, {"Content-Encoding": "br"}, 415),
        (good, {"Origin": "https://stranger.test"}, 403),
    ]
    others = [
        (COUNT, counting(steps=-1), 400),
        ("/v2/models/nobody/infer_stream", counting(), 404),
        ("/v2/models/clock/infer", {"parameters": {"steps": 100_000}}, 413),
        (COMPLETIONS, {"model": "llama", "prompt": [9999]}, 400),
        (COMPLETIONS, {"model": "nobody", "prompt": "a"}, 404),
        (CHAT, {"model": "llama", "messages": []}, 400),
        (CHAT, {"model": "llama", "messages": [{"role": "user", "content": "a" * 2000}]}, 400),
    ]
    return [(path, *rest) for rest in anywhere for path in (COUNT, f"{COUNT}_stream", COMPLETIONS, CHAT)] + [
        (path, json.dumps(body).encode(), {}, status) for path, body, status in others
    ]


class JsonFaults:
    def __init__(self, target, client, cases, rng):
        self._address, self._rng = target.rsplit(":", 1), rng
        self._session, self._outcomes = client.session, client.outcomes
        self._posts = [
            pair
            for case in cases
            if case.kind == "posts"
            for pair in zip(case.requests, case.solo, strict=True)
        ]
        self._bad = itertools.cycle(bad_bodies())

    async def send_bad_body(self):
        path, body, headers, expected = next(self._bad)
        async with self._session.post(path, data=body, headers=headers) as response:
            answer = await response.read()
        if response.status == 503:
            self._outcomes.note("refused")
        elif response.status == expected and b'"error"' in answer:
            self._outcomes.note("bad bodies")
        else:
            self._outcomes.fault("wrong answer", f"{body[:60]} to {path} got {response.status} {answer}")

    async def leave_early(self):
        """Part way through its request, or as it waits for the answer."""
        sent, _ = self._rng.choice(self._posts)
        whole = post(sent.path, sent.body)
        is_cut = self._rng.random() < 0.5
        _, writer = await asyncio.open_connection(*self._address)
        writer.write(whole[: self._rng.randrange(len(whole))] if is_cut else whole)
        await asyncio.sleep(self._rng.uniform(0, 0.05))
        writer.transport.abort()
        self._outcomes.note("half-sent requests" if is_cut else "HTTP disconnects")

    async def leave_a_stream(self):
        """After its first event, which must be right. It is resent if refused."""
        sent, solo = self._rng.choice([pair for pair in self._posts if len(pair[1]) > 1])
        for _ in range(int(PATIENCE / RETRY_SECONDS)):
            async with self._session.post(sent.path, json=sent.body) as response:
                if response.status != 503:
                    first = events(await response.content.readline())
                    self._outcomes.compare(first, solo[:1], f"{sent.path}, at first")
                    response.close()
                    return self._outcomes.note("HTTP disconnects")
            self._outcomes.note("refused")
            await asyncio.sleep(RETRY_SECONDS)
        raise AssertionError(f"{sent.path} refused a request for {PATIENCE:g} s")
