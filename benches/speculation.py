"""Speculation on against off, on a chat whose answer copies its prompt and on one whose answer doesn't.

A run with no options rewrites its table in docs/performance.md. Exits with 1 if a must-reach figure is
missed, and with 2 if it could not measure.
"""

import contextlib
import time
from typing import NamedTuple

from benchlib import BenchError, llama_cpp, server, smollm
from benchlib.command_line import Parser, run_main
from benchlib.report import Goal, Row, Samples, at_least, conclude, hardware, in_turn, number, table

from stepserve import Client, Token

WEIGHTS = "Q4_K_M"
ON, OFF = "auto", "off"
ROUNDS = {"135M": 9, "1.7B": 3}
OUTPUT_TOKENS = 72


class Chat(NamedTuple):
    label: str
    question: str
    copies: bool

    @property
    def goal(self) -> Goal:
        return at_least(1.5, 2.5) if self.copies else at_least(0.97, 1)


PROOFREADING = (
    "Fix any spelling mistakes in this text, and reply with the whole text.\n\n"
    "The ferry leaves the north quay at seven every morning and reaches the island shortly before nine. "
    "Passengers who bring bicycles should arrive twenty minutes early, because the lower deck is loaded "
    "first. In rough wether the captain may take the longer route behind the lighthouse, which adds half an "
    "hour. Tea and sandwiches are sold on board, and the last boat home departs at a quarter past six."
)
CHATS = [
    Chat("correcting a text", PROOFREADING, copies=True),
    Chat("writing a story", "Write a short story about a fox who finds a lantern.", copies=False),
]


def answer(running: server.Server, chat: Chat, max_tokens: int) -> tuple[list[Token], float]:
    """The tokens, and how many came each second after the first."""
    messages = [{"role": "user", "content": chat.question}]
    with Client(running.target) as client:
        stream = client.generate(running.model, messages, max_tokens=max_tokens, temperature=0)
        arrivals = [(token, time.perf_counter()) for token in stream]
    if len(arrivals) != max_tokens:
        raise BenchError(f"expected {max_tokens} tokens for {chat.label}, got {len(arrivals)}")
    return [token for token, _ in arrivals], (max_tokens - 1) / (arrivals[-1][1] - arrivals[0][1])


def check_copying(chat: Chat, text: str) -> None:
    """An answer copies if most of its runs of three words are in the question."""
    words = text.split()
    found = [" ".join(words[start : start + 3]) in chat.question for start in range(len(words) - 2)]
    if (sum(found) > len(found) / 2) != chat.copies:
        expected = "copy" if chat.copies else "not copy"
        raise BenchError(f"expected the answer for {chat.label} to {expected} its prompt, got {text!r}")


def measure(servers: dict[str, server.Server], chat: Chat, label: str, rounds: int) -> tuple[Row, float]:
    """The speeds, and the share of tokens that came from guesses."""

    def accepted() -> float:
        return servers[ON].metric("stepserve_speculation_accepted_total")

    for running in servers.values():
        answer(running, chat, 4)
    samples, answers, accepted_before = Samples(), set(), accepted()
    for turn in range(rounds):
        for mode in in_turn(list(servers), turn):
            # The other server's threads may spin for a while before they sleep.
            time.sleep(0.25)
            tokens, speed = answer(servers[mode], chat, OUTPUT_TOKENS)
            samples.add(label, mode, speed)
            answers.add((tuple(token.id for token in tokens), "".join(token.text for token in tokens)))
    texts = [text for _, text in answers]
    if len(texts) > 1:
        raise BenchError(f"the answers for {label} differ: {texts}")
    check_copying(chat, texts[0])
    speeds = samples.medians(label)
    share = (accepted() - accepted_before) / (rounds * OUTPUT_TOKENS)
    return Row(label, speeds[ON], f"`--speculate {OFF}`", speeds[OFF], chat.goal), share


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_subset("--models", smollm.INSTRUCT)
    parser.add_rounds(None, "default: 9 for the small model and 3 for the large one")
    parser.add_server_flags()
    options = parser.parse_args()

    rows, lines = [], []
    for size in options.models:
        model, rounds = llama_cpp.gguf(smollm.INSTRUCT[size], WEIGHTS), options.rounds or ROUNDS[size]
        with contextlib.ExitStack() as stack:
            servers = {}
            for mode in (ON, OFF):
                flags = ["--kv-tokens", 1024, "--speculate", mode, *options.server_flags]
                launch = server.stepserve(model, model.stem, *flags, name=f"speculate-{mode}")
                servers[mode] = stack.enter_context(launch)
            version = servers[ON].version
            for chat in CHATS:
                row, share = measure(servers, chat, f"{size}, {chat.label}", rounds)
                rows.append(row)
                figures = map(number, [row.ours, row.theirs, row.ratio])
                lines.append([row.label, *figures, f"{share:.0%}", str(rounds)])

    header = ["Tokens a second, after the first", "On", "Off", "On ÷ off", "Tokens from guesses", "Rounds"]
    conditions = (
        f"Medians of interleaved rounds on {hardware()}, with stepserve {version} and {WEIGHTS} files. "
        f"Each answer has {OUTPUT_TOKENS} tokens."
    )
    parts = [table(header, lines), conditions]
    return conclude("speculation", parts, rows, full_run=options == parser.parse_args([]))


if __name__ == "__main__":
    run_main(main)
