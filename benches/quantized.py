"""Quantised language models: stepserve against llama.cpp, on the same GGUF files.

A run with no options takes about a quarter of an hour on two cores, and rewrites its table in
docs/performance.md. Results are saved as they come, so a shorter run replaces only what it measures, and
--publish then rewrites the table. Exits with 1 if a must-reach figure is missed, and with 2 if it could not
measure.
"""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from benchlib import BenchError, limits, llama_cpp, llama_trials, smollm, text_engine
from benchlib.command_line import Parser, run_main
from benchlib.llama_cpp import Settings
from benchlib.quantized_report import CASES, LARGE, PARTS, PERPLEXITY, TYPES, Part, Report
from benchlib.report import Samples, conclude
from benchlib.saved import Saved
from benchlib.smollm import Case, Tokens
from benchlib.text_engine import TextEngine
from benchlib.text_rounds import LLAMA, MEMORY, OURS, SPEED, check_agreement, time_rounds

# A round of 16 requests on the large model takes minutes, which evens out much of the noise.
ROUNDS = {("135M", "1"): 5, ("135M", "16"): 3, (LARGE, "1"): 3, (LARGE, "16"): 1}
WINDOW_TOKENS = 512
WINDOWS = {"135M": 4, LARGE: 1}
# Several times what rounding activations to 8 bits does to a log-probability.
NEAR_TIE_NATS = 0.5


@dataclasses.dataclass
class Benchmark:
    names: list[str]
    server_flags: list[str]
    retune: bool
    saved: Saved
    began: float = dataclasses.field(default_factory=time.time)

    def run(self, part: Part, rounds: int | None) -> None:
        model = llama_cpp.gguf(smollm.INSTRUCT[part.size], part.weights)
        self.saved.put(f"{part.file}: bytes", model.stat().st_size)
        print(f"{part}, {time.time() - self.began:.0f} s into the run", file=sys.stderr)
        # A shared machine's speed drifts, so a limit is the best that was ever seen.
        now, before = dataclasses.asdict(limits.measure()), self.saved.get("limits", {})
        self.saved.put("limits", {key: max(value, before.get(key, 0)) for key, value in now.items()})
        if part.row == PERPLEXITY:
            self.score(part, model)
        else:
            self.time(part, model, rounds or (2 if part.weights == "F16" else ROUNDS[part.size, part.row]))

    @contextlib.contextmanager
    def engines(
        self, model: Path, case: Case, settings: Settings, scored_at_once: int = 1
    ) -> Iterator[dict[str, TextEngine]]:
        with contextlib.ExitStack() as stack:
            engines = {}
            if OURS in self.names:
                engines[OURS] = stack.enter_context(text_engine.stepserve(case, self.server_flags, model))
                self.saved.put(OURS, engines[OURS].version)
            if LLAMA in self.names:
                engines[LLAMA] = stack.enter_context(llama_cpp.start(model, case, settings, scored_at_once))
            yield engines

    def tuned(self, part: Part, model: Path) -> tuple[Settings, float]:
        """llama.cpp's fastest settings, and the MiB that it could save by loading the file the other way."""
        key, case = f"{part}: trials", CASES[part.row]
        if self.retune or not self.saved.get(key):
            settings = llama_trials.fastest_settings(part.size, part.weights, case)
            spare = (
                llama_trials.bytes_saved_by_other_loading(model, case, settings) if part.size == LARGE else 0
            )
            self.saved.put(key, {"settings": dataclasses.asdict(settings), "spare MiB": spare / 2**20})
        return Settings(**self.saved.get(key)["settings"]), self.saved.get(key)["spare MiB"]

    def time(self, part: Part, model: Path, rounds: int) -> None:
        case, samples, random = CASES[part.row], Samples(), np.random.default_rng(0)
        settings, spare_mib = self.tuned(part, model) if LLAMA in self.names else (Settings(), 0)
        with self.engines(model, case, settings) as engines:
            check_agreement(engines, case, NEAR_TIE_NATS)
            for engine in engines.values():
                engine.generate(smollm.random_prompts(random, Case(case.requests, 2, 2)), 2)
            time_rounds(engines, case, rounds, random, samples)
        for name in self.names:
            values = {measure: samples.values(f"{measure}, {case}")[name] for measure in (SPEED, MEMORY)}
            results: dict[str, object] = {"run": self.began, **values}
            if name == LLAMA:
                results[MEMORY] = [mib - spare_mib for mib in values[MEMORY]]
                results["settings"] = dataclasses.asdict(settings)
            self.saved.put(f"{part}: {name}", results)

    def score(self, part: Part, model: Path) -> None:
        windows = prose_windows(WINDOWS[part.size])
        with self.engines(model, Case(1, WINDOW_TOKENS, 1), Settings(), WINDOW_TOKENS) as engines:
            for name, engine in engines.items():
                scores = [score for window in windows for score in engine.score(window, 1)]
                print(f"  Perplexity, {name}: {np.exp(-np.mean(scores)):.4f}", file=sys.stderr)
                self.saved.put(f"{part}: {name}", {"log-probabilities": scores})


def prose_windows(count: int) -> list[Tokens]:
    """From the language reference that comes with Python, with its lines unwrapped."""
    paragraphs = "\n\n".join(topics[name] for name in ["objects", "execmodel"]).split("\n\n")
    tokens = smollm.tokenizer().encode("\n\n".join(" ".join(each.split()) for each in paragraphs)).ids
    if len(tokens) < count * WINDOW_TOKENS:
        raise BenchError(f"expected {count * WINDOW_TOKENS} tokens in pydoc's topics, got {len(tokens)}")
    return [tokens[index * WINDOW_TOKENS :][:WINDOW_TOKENS] for index in range(count)]


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_subset("--models", smollm.INSTRUCT)
    parser.add_subset("--types", TYPES)
    parser.add_subset("--rows", [*CASES, PERPLEXITY], "so many requests at once, or the perplexity")
    parser.add_subset("--engines", [OURS, LLAMA])
    parser.add_rounds(None, "default: from 5 for the quickest row to 1 for the slowest")
    parser.add_server_flags()
    parser.add_argument(
        "--retune", action="store_true", help="repeat llama.cpp's trials even if they are saved"
    )
    parser.add_argument("--publish", action="store_true", help="only rewrite the table, from saved results")
    options = parser.parse_args()

    full_run = options == parser.parse_args([])
    # The table doesn't name the server's flags, so what is measured with them must never reach it.
    saved = Saved("quantized", read=not full_run, write=not options.server_flags)
    report = Report(saved)
    if not options.publish:
        parts = [
            part
            for part in PARTS
            if part.size in options.models and part.weights in options.types and part.row in options.rows
        ]
        if not parts:
            raise BenchError(
                f"these options leave nothing to measure: F16 has only --models {LARGE} --rows 1"
            )
        names = [name for name in (OURS, LLAMA) if name in options.engines]
        benchmark = Benchmark(names, options.server_flags, options.retune, saved)
        for part in parts:
            benchmark.run(part, options.rounds)
    elif missing := report.missing():
        raise BenchError(f"{saved.path} lacks {len(missing)} results, such as {'; '.join(missing[:4])}")
    return conclude("quantized", report.parts(), report.rows, full_run=full_run or options.publish)


if __name__ == "__main__":
    run_main(main)
