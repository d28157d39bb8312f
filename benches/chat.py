"""Chats over HTTP: against `Generate`, against llama-server, and under a JSON schema.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import dataclasses
import random
import re
import sys
import time
from collections.abc import Callable
from functools import partial

from benchlib import BenchError, chat_load, llama_cpp, llama_server, server, smollm
from benchlib.chat_load import Answer, Chat
from benchlib.command_line import Parser, positive_int, run_main
from benchlib.report import Row, Samples, at_least, comparison, conclude, hardware, in_turn
from benchlib.smollm import Case
from benchlib.text_engine import NO_SPECULATION

REPOSITORY = smollm.INSTRUCT["135M"]
MODEL = f"{smollm.NAME}-Instruct"
HTTP, GRPC, LLAMA, FREE, CONSTRAINED = "HTTP", "`Generate`", "`llama-server`", "No schema", "Schema"

STREAMS = 16
QUESTION = "List some people in JSON, each with a name, an age, a city and a role."
# What the question and the template add to a prompt's random words.
FRAME_TOKENS = 34
# Its answer has no near ties, which rounding could break either way.
REAL_CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]

PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "city": {"type": "string"},
    "role": {"enum": ["student", "teacher", "guest"]},
}
# No answer can reach its end, so each has as many tokens as a free one.
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
    "minItems": 50,
}

# Sends the chats at once, for so many tokens each. Returns the answers, and the seconds that they took.
Contender = Callable[[list[Chat], int], tuple[list[Answer], float]]


def over_http(target: str, chats: list[Chat], tokens: int, **keys: object) -> tuple[list[Answer], float]:
    keys = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, **keys}
    return chat_load.over_http(target, MODEL, chats, keys)


def over_grpc(target: str, chats: list[Chat], tokens: int) -> tuple[list[Answer], float]:
    return chat_load.over_grpc(
        target, MODEL, chats, {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    )


def under_schema(target: str, chats: list[Chat], tokens: int) -> tuple[list[Answer], float]:
    response_format = {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    answers, seconds = over_http(target, chats, tokens, ignore_eos=False, response_format=response_format)
    if stray := [answer.text for answer in answers if not re.match(r'\s*\[\s*\{\s*"name"', answer.text)]:
        raise BenchError(f"an answer does not follow the schema: {stray[0]!r}")
    return answers, seconds


@dataclasses.dataclass
class Benchmark:
    rounds: int
    words: list[str]
    samples: Samples = dataclasses.field(default_factory=Samples)

    def chats(self, case: Case) -> list[Chat]:
        """Each begins with a word that no other has had, so that there is no prefix to reuse."""
        if len(self.words) < case.requests + case.input_tokens:
            raise BenchError("there are too few words left for fresh prompts: ask for fewer rounds")
        count = case.input_tokens - FRAME_TOKENS - 1
        texts = ["".join([self.words.pop(), *self.words[:count]]) for _ in range(case.requests)]
        return [
            [{"role": "system", "content": text}, {"role": "user", "content": QUESTION}] for text in texts
        ]

    def speed(self, name: str, contender: Contender, case: Case) -> float:
        # The last server's threads may spin for a while before they sleep.
        time.sleep(0.25)
        answers, seconds = contender(self.chats(case), case.output_tokens)
        counts = {(answer.prompt_tokens, answer.output_tokens, answer.cached_tokens) for answer in answers}
        if counts != {(case.input_tokens, case.output_tokens, 0)}:
            raise BenchError(f"{name} had these (prompt, output, cached) tokens for {case}: {counts}")
        return case.requests * case.output_tokens / seconds

    def warm_up(self, name: str, contender: Contender, case: Case) -> None:
        self.speed(name, contender, dataclasses.replace(case, output_tokens=8))

    def compare(self, contenders: dict[str, Contender], case: Case) -> dict[str, float]:
        for name, contender in contenders.items():
            self.warm_up(name, contender, case)
        for turn in range(self.rounds):
            for name in in_turn(list(contenders), turn):
                self.samples.add(str(case), name, self.speed(name, contenders[name], case))
        return self.samples.medians(str(case))

    def fastest_settings(self, case: Case) -> llama_server.Settings:
        speeds = {}
        for settings in llama_server.CANDIDATES:
            with llama_server.start(REPOSITORY, case, settings) as target:
                contender = partial(over_http, target)
                self.warm_up(LLAMA, contender, case)
                speeds[settings] = max(self.speed(LLAMA, contender, case) for _ in range(min(self.rounds, 2)))
            print(f"  {LLAMA} with {settings}: {speeds[settings]:.0f}", file=sys.stderr)
        return max(speeds, key=speeds.__getitem__)


def single_token_words() -> list[str]:
    words = sorted(
        f" {name[1:]}" for name in smollm.tokenizer().get_vocab() if re.fullmatch("Ġ[a-z]{3,}", name)
    )
    encodings = smollm.tokenizer().encode_batch(words)
    words = [word for word, encoding in zip(words, encodings, strict=True) if len(encoding.ids) == 1]
    random.Random(0).shuffle(words)
    return words


def check_agreement(contenders: dict[str, Contender]) -> None:
    """Random prompts give nonsense from anyone, so a real one shows that all run the same model."""
    texts = {name: contender([REAL_CHAT], 7)[0][0].text for name, contender in contenders.items()}
    if len(set(texts.values())) > 1:
        raise BenchError(f"the servers answer a real chat differently: {texts}")


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "--no-peer", action="store_true", help="leave out llama-server, which is slow to build"
    )
    parser.add_argument("--streams", type=positive_int, default=STREAMS, help="default: %(default)s")
    parser.add_rounds(7)
    parser.add_server_flags()
    options = parser.parse_args()

    benchmark = Benchmark(options.rounds, single_token_words())
    case = Case(options.streams, 128, 64)
    decoding = [Case(streams, 48, 128) for streams in sorted({1, options.streams})]
    settings = None if options.no_peer else benchmark.fastest_settings(case)
    with contextlib.ExitStack() as stack:
        flags = ["--kv-tokens", case.kv_tokens, *NO_SPECULATION, *options.server_flags]
        ours = stack.enter_context(server.stepserve(f"hf:{REPOSITORY}", MODEL, *flags))
        version = ours.version
        contenders: dict[str, Contender] = {
            HTTP: partial(over_http, ours.target),
            GRPC: partial(over_grpc, ours.target),
        }
        if settings:
            peer = stack.enter_context(llama_server.start(REPOSITORY, case, settings))
            contenders[LLAMA] = partial(over_http, peer)

        speeds, label = benchmark.compare(contenders, case), f"Tokens a second over HTTP, {case}"
        rows = [
            Row(label, speeds[HTTP], GRPC, speeds[GRPC], at_least(0.95)),
            Row("The same", speeds[HTTP], LLAMA, speeds.get(LLAMA), at_least(1.4)),
        ]
        for case in decoding:
            speeds = benchmark.compare(
                {FREE: contenders[HTTP], CONSTRAINED: partial(under_schema, ours.target)}, case
            )
            label = f"Tokens a second under a JSON schema, {case}"
            rows.append(Row(label, speeds[CONSTRAINED], FREE, speeds[FREE], at_least(0.9)))
        if hits := ours.metric("stepserve_prefix_hit_tokens_total"):
            raise BenchError(f"stepserve found {hits:.0f} prompt tokens in its cache")
        check_agreement(contenders)

    conditions = (
        f"Medians of {options.rounds} interleaved rounds on {hardware()}, with stepserve {version}. "
        f"`llama-server` is from llama-cpp-python {llama_cpp.PACKAGE_VERSION}, built for this CPU. "
        f"It ran with `{llama_server.FIXED_FLAGS}`, and was fastest with {settings}."
    )
    parts = [comparison(rows), conditions if settings else ""]
    return conclude("chat", parts, rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
