"""Language models: the tokens that they decode, and their speed beside transformers' `generate`."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import util
from pathlib import Path

import torch

from .host import Host, Server, Skipped, count_captures, expect
from .llama import SMOL_1_7B, SMOL_135M, TINY, Llama, Sizes

SAMPLINGS: list[dict[str, float]] = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"temperature": 1.3, "min_p": 0.05},
    {"top_k": 20},
    {"top_p": 0.9},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.8, "min_p": 0.01},
]
# It changes no logit, but only the host's sampler takes it.
ON_THE_HOST = {"logit_bias": {"0": 0}}


def language(host: Host) -> str:
    worst, captures = {}, 0
    # Only a GPU computes in bfloat16.
    for dtype, margin in (
        (torch.float32, 1e-3),
        (torch.bfloat16, 1e-3 if host.server_device == "cpu" else 0.25),
    ):
        model, name = Llama(dtype), str(dtype).removeprefix("torch.")
        # `portable` is a GPU's back end. The small budget splits the longer prompts over several steps.
        with host.serve(
            model.save(host.folder / name), "--backend", "portable", "--step-tokens", 64
        ) as server:
            worst[name] = greedy_parity(server, model, margin)
            if host.server_device != "cpu":
                worst[name] = max(worst[name], uneven_parity(server, model, margin))
                captures += count_captures(server)
    gaps = ", ".join(f"{gap:.1g} in {name}" for name, gap in worst.items())
    report = f"greedy tokens trail PyTorch's best logit by at most {gaps}"
    return f"{report}; {captures} captures" if captures else report


def _prompts(*lengths: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(TINY.vocabulary), k=length) for length in lengths]


def _shortfall(model: Llama, prompt: list[int], tokens: list[int], count: int, margin: float) -> float:
    """Compares logits and not tokens, since rounding may settle a near tie either way."""
    expect(len(tokens) == count, f"expected {count} tokens, got {tokens}")
    logits = model.logits(prompt + tokens)[len(prompt) - 1 : -1]
    gap = float((logits.amax(1) - logits[range(count), tokens]).max())
    expect(gap <= margin, f"a greedy token's logit is {gap:.3g} below PyTorch's best")
    return gap


def greedy_parity(server: Server, model: Llama, margin: float, count: int = 48) -> float:
    def shortfall(prompt: list[int]) -> float:
        text = server.call("generate", " ".join(map(str, prompt)), "--temperature", 0, "--max-tokens", count)
        return _shortfall(model, prompt, [int(word) for word in text.split()], count, margin)

    # The first grows past a bucket of lengths.
    prompts = _prompts(230, 1, 17, 70)
    gaps = [shortfall(prompts[0])]
    with ThreadPoolExecutor(len(prompts)) as pool:
        gaps += pool.map(shortfall, prompts)
    expect(server.metric("prefix_hit_tokens_total") > 0, "a repeated prompt missed the prefix cache")
    return max(gaps)


def uneven_parity(server: Server, model: Llama, margin: float, count: int = 32) -> float:
    """One long sequence among short ones, which attend in blocks."""
    prompts = _prompts(800, *range(1, 11))
    # With its prompt cached, the long one decodes at the same time as the others.
    server.complete(prompts[:1], max_tokens=1)
    answers = server.complete(prompts, max_tokens=count, temperature=0)
    return max(_shortfall(model, *pair, count, margin) for pair in zip(prompts, answers, strict=True))


def sampling(host: Host) -> str:
    if host.server_device == "cpu":
        raise Skipped("only a GPU has a sampler of its own")
    # libtorch sorts long rows with other kernels than short ones.
    return samplers_match(host, Llama(torch.bfloat16, TINY._replace(vocabulary=49152)))


def samplers_match(host: Host, model: Llama, count: int = 32) -> str:
    """A request that runs alone has the same logits however it is sampled, captured or not."""
    folder = model.save(host.folder / "sampled")

    def answers(server: Server, **others: object) -> list[list[int]]:
        ask = partial(server.complete, [[1, 2, 3]], max_tokens=count, **others)
        return [ask(seed=seed, **settings)[0] for seed, settings in enumerate(SAMPLINGS)]

    with host.serve(folder) as server:
        captured, on_the_host = answers(server), answers(server, **ON_THE_HOST)
        captures = count_captures(server)
    with host.serve(folder, "--cuda-graphs", "off") as server:
        uncaptured = answers(server)
        expect(not server.logged("captured"), "a step was captured under --cuda-graphs off")
    expect(captured == uncaptured, f"graphs gave {captured}, and uncaptured steps {uncaptured}")
    # Now and then a draw lands within rounding of the boundary between two tokens.
    differing = [
        each for each, *pair in zip(SAMPLINGS, captured, on_the_host, strict=True) if pair[0] != pair[1]
    ]
    expect(len(differing) <= 1, f"the device's tokens differ from the host's with {differing}")
    same = len(SAMPLINGS) - len(differing)
    return f"{same} of {len(SAMPLINGS)} texts equal the host's, and all equal uncaptured; {captures} captures"


def benchmark_text(host: Host) -> str:
    if host.device.type == "cpu":
        raise Skipped("these models are sized for a GPU")
    lines = ["new tokens a second, for 128 in and 64 out in bfloat16, as medians of 3 interleaved rounds"]
    for name, sizes in (("135M", SMOL_135M), ("1.7B", SMOL_1_7B)):
        folder = Llama(torch.bfloat16, sizes, host.device).save(host.folder / name)
        lines += [f"{name}, {line}" for line in races(host, folder, sizes, (1, 16), 128, 64)]
        (folder / "model.safetensors").unlink()
    return "\n".join(lines)


def races(
    host: Host, folder: Path, sizes: Sizes, batches: tuple[int, ...], length: int, count: int
) -> list[str]:
    lines, generate = [], _transformers(host, folder, count)
    with host.serve(folder, "--kv-tokens", 1 << 15) as server:
        runs: dict[str, Callable[[list[list[int]]], list[list[int]]]] = {
            "served": partial(server.complete, max_tokens=count, temperature=0),
            "with top-p": partial(server.complete, max_tokens=count, top_p=0.9),
            **({"transformers": generate} if generate else {}),
        }
        for rows in batches:
            seconds: dict[str, list[float]] = {name: [] for name in runs}
            # The first round warms each up.
            for _ in range(4):
                for name, run in runs.items():
                    # New ones, or the server would find them in its prefix cache.
                    prompts, before = (
                        torch.randint(sizes.vocabulary, [rows, length]).tolist(),
                        time.perf_counter(),
                    )
                    lengths = [len(tokens) for tokens in run(prompts)]
                    seconds[name].append(time.perf_counter() - before)
                    expect(lengths == [count] * rows, f"{name}: expected {count} tokens each, got {lengths}")
            rates = {name: rows * count / statistics.median(rounds[1:]) for name, rounds in seconds.items()}
            ratio = (
                f"ratio {rates['served'] / rates['transformers']:.2f}" if generate else "no transformers here"
            )
            figures = ", ".join(f"{name} {rate:6,.0f}" for name, rate in rates.items())
            lines.append(f"batch {rows:2}: {figures} ({ratio})")
        return lines + [
            f"uncaptured: {record.get('cause')}" for record in server.logged("running uncaptured")
        ]


def _transformers(
    host: Host, folder: Path, count: int
) -> Callable[[list[list[int]]], list[list[int]]] | None:
    """Greedy `generate` with its default settings, if transformers is installed."""
    if not util.find_spec("transformers"):
        return None
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16().to(host.device)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=host.device)
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        tokens: list[list[int]] = model.generate(
            ids, attention_mask=torch.ones_like(ids), **settings
        ).tolist()
        return [row[len(prompts[0]) :] for row in tokens]

    return generate
