"""Language models: stepserve against llama.cpp and OpenVINO GenAI, on SmolLM2-135M.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
from benchlib import limits, llama_cpp, openvino_genai, smollm, text_engine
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
    number,
    table,
)
from benchlib.smollm import Case
from benchlib.text_engine import TextEngine
from benchlib.text_rounds import (
    FIRST_TOKEN,
    LLAMA,
    MEMORY,
    OURS,
    SPEED,
    check_agreement,
    describe,
    time_rounds,
)

OPENVINO = "openvino"
TITLES = {OURS: OURS, LLAMA: LLAMA, OPENVINO: "OpenVINO GenAI"}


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
            return llama_cpp.start(llama_cpp.gguf(smollm.REPOSITORY, "F16"), case, llama_cpp.Settings())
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
            time_rounds(engines, case, rounds, self.random, self.samples)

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


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_subset("--rows", PLANS)
    parser.add_subset("--engines", TITLES)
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
