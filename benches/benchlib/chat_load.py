"""Streamed chats over HTTP or gRPC. curl sends both, and answers are parsed after the clock has stopped."""

import json
import struct
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib import BenchError
from benchlib.install import run
from stepserve._client import schema, text

Chat = list[dict[str, str]]

_GRPC_PREFIX = struct.Struct(">BI")


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    output_tokens: int
    # As far as the answer says.
    cached_tokens: int = 0


def over_http(
    target: str, model: str, chats: Sequence[Chat], keys: Mapping[str, Any]
) -> tuple[list[Answer], float]:
    """The answers of `/v1/chat/completions`, and the seconds that they took."""
    keys = {"model": model, "stream": True, "stream_options": {"include_usage": True}, **keys}
    bodies = [json.dumps({"messages": chat, **keys}).encode() for chat in chats]
    options = ["--header", "content-type: application/json"]
    responses, seconds = _post_all(f"http://{target}/v1/chat/completions", options, bodies)
    return [_from_events(response) for response in responses], seconds


def over_grpc(
    target: str, model: str, chats: Sequence[Chat], sampling: text.Sampling
) -> tuple[list[Answer], float]:
    """The same for `Generate`."""
    messages = [text.request(model, None, chat, None, 0, sampling).SerializeToString() for chat in chats]
    bodies = [_GRPC_PREFIX.pack(0, len(message)) + message for message in messages]
    options = [
        "--http2-prior-knowledge",
        "--header",
        "content-type: application/grpc",
        "--header",
        "te: trailers",
    ]
    responses, seconds = _post_all(f"http://{target}{schema.GENERATE.path}", options, bodies)
    return [_from_messages(response) for response in responses], seconds


def _post_all(url: str, options: list[str], bodies: list[bytes]) -> tuple[list[bytes], float]:
    command: list[object] = ["curl", "--disable", "--parallel", "--parallel-immediate", "--no-progress-meter"]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, f"{index}.out") for index in range(len(bodies))]
        for body, output in zip(bodies, outputs, strict=True):
            (sent := output.with_suffix(".in")).write_bytes(body)
            output.touch()
            command += [url, *options, "--noproxy", "*", "--max-time", 600]
            command += ["--data-binary", f"@{sent}", "--output", output, "--next"]
        start = time.perf_counter()
        run(*command[:-1])
        seconds = time.perf_counter() - start
        return [output.read_bytes() for output in outputs], seconds


def _from_events(response: bytes) -> Answer:
    chunks = [json.loads(line[5:]) for line in response.splitlines() if line.startswith(b"data: {")]
    if not (usage := chunks and chunks[-1].get("usage")):
        raise BenchError(f"a stream ended without `usage`: {response[-500:]!r}")
    pieces = [choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Answer("".join(pieces), usage["prompt_tokens"], usage["completion_tokens"], cached)


def _from_messages(response: bytes) -> Answer:
    tokens = [schema.GENERATE.response.FromString(message) for message in _unframed(response)]
    if not (tokens and tokens[-1].finish_reason):
        raise BenchError(f"`Generate` failed after {len(tokens)} tokens; see the server's log")
    return Answer("".join(token.text for token in tokens), tokens[0].prompt_tokens, len(tokens))


def _unframed(response: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(response):
        start = end + _GRPC_PREFIX.size
        end = start + _GRPC_PREFIX.unpack_from(response, end)[1]
        yield response[start:end]
