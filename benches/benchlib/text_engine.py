"""One interface to whatever generates tokens: stepserve over gRPC, or a peer's driver over pipes."""

import contextlib
import json
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as grpcclient

from benchlib import server, smollm
from benchlib.process import Child, launch
from benchlib.smollm import Case, Generation, Tokens
from stepserve import Client

# Random prompts make a model repeat itself, so guessing from repeats would flatter stepserve.
NO_SPECULATION = ["--speculate", "off"]

_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class TextEngine:
    child: Child
    version: str
    # Greedy, for exactly this many tokens after each prompt, all of which are handed over at once.
    generate: Callable[[list[Tokens], int], Generation]
    # The log-probability of each token from an index on, given those before it. OpenVINO's driver lacks it.
    score: Callable[[Tokens, int], list[float]]


@contextlib.contextmanager
def driver(
    name: str, command: Sequence[object], env: Mapping[str, str] | None = None
) -> Iterator[TextEngine]:
    """Runs a program of text_peers/. It times itself, so a peer pays nothing for transport.

    It prints its version when ready, and then answers each line with one of JSON. Tokens are ids with spaces
    between. `generate,OUTPUT_TOKENS,PROMPT,PROMPT...` gets a `Generation`, and `score,FIRST,TOKENS` a list.
    """
    with launch(name, command, env, pipes=True) as child:

        def read_line() -> str:
            assert child.process.stdout
            if not (line := child.process.stdout.readline()):
                raise child.failure("ended early")
            return str(line).strip()

        def ask(command: str, count: int, texts: list[Tokens]) -> Any:
            fields = (" ".join(map(str, tokens)) for tokens in texts)
            print(command, count, *fields, sep=",", file=child.process.stdin, flush=True)
            return json.loads(read_line())

        def generate(prompts: list[Tokens], output_tokens: int) -> Generation:
            return Generation(**ask("generate", output_tokens, prompts))

        yield TextEngine(child, read_line(), generate, lambda tokens, first: ask("score", first, [tokens]))


@contextlib.contextmanager
def stepserve(case: Case, flags: Sequence[str], gguf: Path | None = None) -> Iterator[TextEngine]:
    """Serves the file, or else the 16-bit SmolLM2-135M."""
    source, model = (gguf, gguf.stem) if gguf else (f"hf:{smollm.REPOSITORY}", smollm.NAME)
    with server.stepserve(source, model, "--kv-tokens", case.kv_tokens, *NO_SPECULATION, *flags) as running:
        responses: queue.SimpleQueue[tuple[float, Any, Exception | None]] = queue.SimpleQueue()
        running.client.start_stream(lambda result, error: responses.put((time.perf_counter(), result, error)))

        def generate(prompts: list[Tokens], output_tokens: int) -> Generation:
            requests = [_inputs(prompt, output_tokens) for prompt in prompts]
            outputs = [grpcclient.InferRequestedOutput("token_ids")]
            start = time.perf_counter()
            for index, inputs in enumerate(requests):
                running.client.async_stream_infer(model, inputs, outputs=outputs, request_id=str(index))
            tokens: list[Tokens] = [[] for _ in prompts]
            arrivals, unfinished = [], len(prompts)
            while unfinished:
                try:
                    arrived, result, error = responses.get(timeout=_PATIENCE_SECONDS)
                except queue.Empty:
                    raise running.child.failure(f"sent nothing for {_PATIENCE_SECONDS} s") from None
                if error is not None:
                    raise running.child.failure(f"failed a request: {error}")
                response, new = result.get_response(), result.as_numpy("token_ids")
                if new is not None and new.size:
                    tokens[int(response.id)] += new.tolist()
                    arrivals.append(arrived - start)
                unfinished -= response.parameters["triton_final_response"].bool_param
            if not arrivals:
                raise running.child.failure("sent no `token_ids`")
            return Generation(tokens, arrivals[0], arrivals[-1])

        def score(tokens: Tokens, first: int) -> list[float]:
            with Client(running.target) as client:
                (response,) = client.generate(model, tokens, max_tokens=1, prompt_logprobs=0)
            return [response.prompt_logprobs[index][tokens[index]] for index in range(first, len(tokens))]

        try:
            yield TextEngine(running.child, running.version, generate, score)
        finally:
            running.client.stop_stream(cancel_requests=True)


def _inputs(prompt: Tokens, output_tokens: int) -> list[grpcclient.InferInput]:
    sampling = json.dumps({"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True})
    tensors = [
        ("input_ids", "INT32", np.array(prompt, np.int32)),
        ("stream", "BOOL", np.array([True])),
        ("sampling_parameters", "BYTES", np.array([sampling.encode()], object)),
    ]
    return [
        grpcclient.InferInput(name, value.shape, datatype).set_data_from_numpy(value)
        for name, datatype, value in tensors
    ]
