"""Language models: stepserve against llama.cpp and OpenVINO GenAI, on SmolLM2-135M.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import dataclasses
import sys
import time
from typing import NamedTuple

import numpy as np
from benchlib import BenchError, limits, llama_cpp, openvino_genai, smollm, text_engine
from benchlib.command_line import Parser, run_main
from benchlib.report import (
    Goal,
    Row,
    Samples,
    at_least,
    at_most,
    comparison,
    conclude,
    hardware,
    in_turn,
    number,
    table,
)
from benchlib.smollm import Case
from benchlib.text_engine import TextEngine

OURS, LLAMA, OPENVINO = "stepserve", "llama.cpp", "openvino"
TITLES = {OURS: OURS, LLAMA: LLAMA, OPENVINO: "OpenVINO GenAI"}
SPEED, FIRST_TOKEN, MEMORY = "Output tokens a second", "Time to first token, ms", "Resident memory, MiB"


class Plan(NamedTuple):
    case: Case
    rounds: int
    goal: Goal


PLANS = {
    "short-1": Plan(Case(1, 128, 64), 7, at_least(1.2, 1.6)),
    "short-16": Plan(Case(16, 128, 64), 5, at_least(1.3, 1.8)),
    "long-1": Plan(Case(1, 1024, 128), 5, at_least(1.1, 1.5)),
    "long-16": Plan(Case(16, 1024, 128), 2, at_least(1.1, 1.5)),
}


@dataclasses.dataclass
class Benchmark:
    names: list[str]
    server_flags: list[str]
    samples: Samples = dataclasses.field(default_factory=Samples)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    random: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def start(self, name: str, case: Case) -> contextlib.AbstractContextManager[TextEngine]:
        if name == LLAMA:
            return llama_cpp.start(case, llama_cpp.Settings())
        if name == OPENVINO:
            return openvino_genai.start(case, openvino_genai.Settings())
        return text_engine.stepserve(case, self.server_flags)

    def run(self, case: Case, rounds: int) -> None:
        with contextlib.ExitStack() as stack:
            engines = {name: stack.enter_context(self.start(name, case)) for name in self.names}
            check_agreement(engines, case)
            warm_up = Case(case.requests, min(case.input_tokens, 1024 // case.requests), 4)
            for name, engine in engines.items():
                self.versions[name] = engine.version
                # OpenVINO reaches its pace only at the third run.
                for _ in range(2):
                    engine.generate(smollm.random_prompts(self.random, warm_up), warm_up.output_tokens)
            for turn in range(rounds):
                print(f"{case}: round {turn + 1} of {rounds}", file=sys.stderr)
                prompts = smollm.random_prompts(self.random, case)
                for name in in_turn(self.names, turn):
                    self.time(name, engines[name], case, prompts)

    def time(self, name: str, engine: TextEngine, case: Case, prompts: list[smollm.Tokens]) -> None:
        # The last engine's threads may spin for a while before they sleep.
        time.sleep(0.25)
        generation = engine.generate(prompts, case.output_tokens)
        lengths = [len(tokens) for tokens in generation.tokens]
        if lengths != [case.output_tokens] * case.requests:
            raise BenchError(f"{name} made {lengths} tokens, not {case.output_tokens} for each prompt")
        self.samples.add(f"{SPEED}, {case}", name, sum(lengths) / generation.seconds)
        self.samples.add(f"{MEMORY}, {case}", name, engine.child.resident_bytes() / 2**20)
        if case.requests == 1:
            self.samples.add(f"{FIRST_TOKEN}, {case}", name, generation.first_token_seconds * 1000)

    def results(self, plans: list[Plan]) -> list[Row]:
        def row(measure: str, peers: list[str], goal: Goal) -> Row:
            medians = self.samples.medians(measure)
            best = max if goal.higher_is_better else min
            peer = best((name for name in peers if name in medians), key=medians.__getitem__, default="")
            return Row(measure, medians.get(OURS), TITLES.get(peer, "-"), medians.get(peer), goal)

        peers = [LLAMA, OPENVINO]
        single = [plan.case for plan in plans if plan.case.requests == 1]
        batched = [plan.case for plan in plans if plan.case.requests > 1]
        return [
            *(row(f"{SPEED}, {plan.case}", peers, plan.goal) for plan in plans),
            *(row(f"{FIRST_TOKEN}, {case}", peers, at_most(1, 0.7)) for case in single),
            *(row(f"{MEMORY}, {case}", [LLAMA], at_most(1.5, 1.1)) for case in batched),
        ]

    def details(self, plans: list[Plan], machine: limits.Limits) -> str:
        rows = []
        for measure in (SPEED, FIRST_TOKEN, MEMORY):
            for case, _, _ in plans:
                if medians := self.samples.medians(f"{measure}, {case}"):
                    seconds = smollm.least_seconds(case, machine)
                    limit = number(case.requests * case.output_tokens / seconds) if measure == SPEED else ""
                    rows.append(
                        [f"{measure}, {case}", *(number(medians[name]) for name in self.names), limit]
                    )
        return (
            f"{table(['Measure', *(TITLES[name] for name in self.names), 'Limit'], rows)}\n\n"
            "The limit is the most that this machine could do, given its measured "
            f"{machine.bytes_per_second / 1e9:.0f} GB/s of memory reads and "
            f"{machine.flops_per_second / 1e9:.0f} GFLOP/s of float32 multiply-adds."
        )

    def conditions(self, plans: list[Plan]) -> str:
        rows = [[str(case), str(rounds), f"{case.kv_tokens:,}"] for case, rounds, _ in plans]
        entries = {
            OURS: "stepserve {}, streaming each token over gRPC.",
            LLAMA: f"llama.cpp from llama-cpp-python {llama_cpp.PACKAGE_VERSION} {{}}, built for this CPU "
            f"and timed in its own process: {describe(llama_cpp.Settings())}.",
            OPENVINO: f"OpenVINO GenAI {{}}, timed likewise: {describe(openvino_genai.Settings())}.",
        }
        engines = "\n".join(f"- {entries[name].format(self.versions[name])}" for name in self.names)
        return (
            f"Medians of interleaved rounds on {hardware()}, with 16-bit weights. Times include the prompt."
            f"\n\n{engines}\n\n{table(['Workload', 'Rounds', 'KV cache, tokens'], rows)}"
        )


def describe(settings: llama_cpp.Settings | openvino_genai.Settings) -> str:
    return ", ".join(f"`{key}={value}`".lower() for key, value in dataclasses.asdict(settings).items())


def check_agreement(engines: dict[str, TextEngine], case: Case) -> None:
    """Random prompts give nonsense from anyone, so real ones show that all run the same model."""
    tokenizer = smollm.tokenizer()
    prompts = [tokenizer.encode(text).ids for text in smollm.REAL_PROMPTS[: case.requests]]
    texts = {
        name: tuple(tokenizer.decode_batch(engine.generate(prompts, smollm.REAL_TOKENS).tokens))
        for name, engine in engines.items()
    }
    if len(set(texts.values())) > 1:
        raise BenchError(f"the engines continue real prompts differently: {texts}")
    print(f"real prompts continue with {next(iter(texts.values()))}", file=sys.stderr)


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=PLANS, default=list(PLANS), help="default: all")
    parser.add_argument("--engines", nargs="+", choices=TITLES, default=list(TITLES), help="default: all")
    parser.add_rounds(None, "default: from 7 for the quickest row to 2 for the slowest")
    parser.add_server_flags()
    options = parser.parse_args()

    plans = [
        plan._replace(rounds=options.rounds or plan.rounds)
        for name, plan in PLANS.items()
        if name in options.rows
    ]
    benchmark = Benchmark([name for name in TITLES if name in options.engines], options.server_flags)
    for case, rounds, _ in plans:
        benchmark.run(case, rounds)
    rows = benchmark.results(plans)
    parts = [comparison(rows), benchmark.details(plans, limits.measure()), benchmark.conditions(plans)]
    return conclude("text", parts, rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
