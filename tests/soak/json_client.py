"""Clients of the JSON routes: the protocol's REST form, and OpenAI's API."""

import json
from dataclasses import dataclass

import aiohttp
from harness import PATIENCE


@dataclass
class Post:
    model_name: str
    path: str
    body: dict


def open_session(target):
    """It opens as many connections as it needs, so that overload reaches the server."""
    return aiohttp.ClientSession(
        f"http://{target}",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=PATIENCE),
        read_bufsize=1 << 20,
    )


def contents(data):
    """What must be the same each time, of a body or an event."""
    if data == b"[DONE]":
        return data
    body = json.loads(data)
    return next(body[key] for key in ("error", "outputs", "choices") if key in body)


def events(body):
    return [
        contents(line.removeprefix(b"data: ")) for line in body.splitlines() if line.startswith(b"data: ")
    ]


def ends_once(post, body):
    """Whether a stream's last event, and no other, says that it is the last."""
    mark = b"data: [DONE]" if post.path.startswith("/v1") else b'"triton_final_response":true'
    return body.count(mark) == 1 and mark in body.rstrip().rpartition(b"\n")[2]


async def send(session, post, outcomes):
    """The responses, or None if it was refused or failed."""
    try:
        async with session.post(post.path, json=post.body) as response:
            body = await response.read()
    except TimeoutError:
        return outcomes.fault("not ended once", f"{post.path} hung")
    except aiohttp.ClientError as error:
        return outcomes.fault("unexpected error", f"{post.path}: {error!r}")
    if response.status == 503:
        return outcomes.note("refused")
    if response.status != 200 or b'data: {"error"' in body:
        return outcomes.fault("unexpected error", f"{post.path}: {response.status} {body[-300:]}")
    is_stream = response.content_type == "text/event-stream"
    if is_stream and not ends_once(post, body):
        return outcomes.fault("not ended once", f"{post.path} ended with {body[-100:]}")
    outcomes.note("answered")
    return events(body) if is_stream else [contents(body)]
