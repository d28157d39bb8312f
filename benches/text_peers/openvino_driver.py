"""Generates with OpenVINO GenAI's continuous batching, speaking the protocol in benchlib/text_engine.py."""

import itertools
import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

BLOCK_TOKENS = 32

request_ids = itertools.count()


def load(folder: str, kv_tokens: int, settings: dict[str, Any]) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = kv_tokens // BLOCK_TOKENS
    scheduler.max_num_batched_tokens = settings["batch"]
    scheduler.dynamic_split_fuse = settings["split_fuse"]
    scheduler.enable_prefix_caching = False
    properties = {
        "INFERENCE_NUM_THREADS": settings["threads"],
        "KV_CACHE_PRECISION": settings["kv_precision"],
        "ENABLE_CPU_PINNING": settings["pinning"],
    }
    return genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)


def generate(
    pipeline: genai.ContinuousBatchingPipeline, prompts: list[list[int]], output_tokens: int
) -> dict[str, object]:
    config = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True, do_sample=False)
    tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    start = time.perf_counter()
    handles = [pipeline.add_request(next(request_ids), tensor, config) for tensor in tensors]
    first_token_seconds = None
    tokens: list[list[int]] = [[] for _ in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for handle, generated in zip(handles, tokens, strict=True):
            while handle.can_read():
                for output in handle.read().values():
                    generated += output.generated_ids
        if first_token_seconds is None and any(tokens):
            first_token_seconds = time.perf_counter() - start
    return {
        "seconds": time.perf_counter() - start,
        "first_token_seconds": first_token_seconds,
        "tokens": tokens,
    }


def main(folder: str, kv_tokens: str, settings: str) -> None:
    pipeline = load(folder, int(kv_tokens), json.loads(settings))
    print(genai.__version__.split("-")[0], flush=True)
    for line in sys.stdin:
        _, output_tokens, *fields = line.split(",")
        prompts = [[int(token) for token in field.split()] for field in fields]
        print(json.dumps(generate(pipeline, prompts, int(output_tokens))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
