"""Lines that leave types and shapes to the model, and lines that hold a chat."""

import pandas as pd
import pytest
from text.calls import Typed

from replay import traffic
from replay.runs import line, read_lines, refusal, replay, write_lines

HELLO = [{"role": "user", "content": "Hello"}]
ADD = {"inputs": {"add": [[1, 2]]}}


@pytest.fixture
def play(server, tmp_path):
    def play(lines, *flags, output="results"):
        path = write_lines(tmp_path / "jobs", lines)
        replay(path, *(flags or ["--target", server.target]), "--output", tmp_path / output)
        return read_lines(tmp_path / output)

    return play


def sums(result):
    return result["outputs"][0]["data"]


def test_a_short_line_gives_the_result_of_its_rest_body_here_and_on_a_server(play, models):
    short = [
        {"inputs": {"add": [[0.1, 2]]}, "steps": 3, "id": 7},
        {"inputs": {"push": [1, 2, 3, 4]}, "Steps": 4.0, "parameters": {"every": 2}, "members": 2},
        {"model": "counter", "inputs": {"add": [float("nan"), float("inf")]}, "outputs": ["sum", "sum[1:]"]},
    ]
    bodies = [
        line("counter", "add", [0.1, 2], parameters={"steps": 3}, id="7"),
        line("drift", "push", [1, 2, 3, 4], parameters={"steps": 4, "every": 2, "members": 2}),
        line("counter", "add", [float("nan"), float("inf")], outputs=["sum", "sum[1:]"]),
    ]
    local = play(short, "--model", models, *traffic.ENGINE, output="local")
    runs = [play(bodies, output="bodies"), play(short), local]
    wanted, *others = ([{**result, "fingerprint": None} for result in results] for results in runs)
    assert others == [wanted, wanted]


def test_sequences_steps_and_inputs_with_init_take_the_short_form(play):
    results = play(
        [
            {"inputs": {"add": [1, 2], "total": [10, 20]}, "sequence_id": "a", "sequence_start": 1},
            {"inputs": {"add": [[[1, 1], [2, 2]]]}, "sequence_id": "a", "steps": 2},
            {"sequence_id": "a", "sequence_end": True},
        ]
    )
    assert [sums(result) for result in results] == [[11, 22], [12, 23, 14, 25], [16, 27]]


def test_a_chat_line_is_answered_as_generate_answers(server, play):
    sampling = {"max_tokens": 20, "seed": 5, "top_k": 9, "temperature": 2, "ignore_eos": True}
    [result] = play([{"id": "hi", "messages": HELLO, "priority": 1, **sampling}])
    with Typed(server) as typed:
        pieces = typed.generate(chat={"messages": HELLO}, sampling=sampling)
    assert (result["id"], result["model_name"], result["output_tokens"]) == ("hi", "random", 20)
    assert result["text"] == "".join(piece.text for piece in pieces)


def test_a_chat_has_no_limit_of_16_tokens(play):
    [result] = play([{"messages": HELLO, "min_tokens": 17, "stop_token_ids": list(range(250))}])
    assert result["output_tokens"] >= 17


@pytest.mark.parametrize("name", ["results.jsonl", "results.mcap"])
def test_a_frame_of_both_kinds_resumes_unless_it_has_changed(server, tmp_path, name):
    frame = pd.DataFrame([{"id": 1, "messages": HELLO, "max_tokens": 2}, {**ADD, "steps": 2}, ADD])
    frame.to_json(tmp_path / "jobs", orient="records", lines=True)
    command = [tmp_path / "jobs", "--target", server.target, "--output", tmp_path / name, "--resume"]
    assert replay(*command, "--limit", 2)["requests"] == 2
    assert replay(*command)["requests"] == 1
    frame.at[1, "inputs"] = {"add": [[1, 3]]}
    frame.to_json(tmp_path / "jobs", orient="records", lines=True)
    assert "has changed at line 2" in refusal(*command)


def test_keys_that_were_spare_columns_still_are(play):
    prompt, body = play(
        [
            {"prompt": "a", "messages": HELLO, "max_tokens": 1},
            line("counter", "add", [1, 2], members=3, messages=4),
        ]
    )
    assert (prompt["input_tokens"], sums(body)) == (2, [1, 2])


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"inputs": {"add": [[1, 2], [3]]}}, "`add`: the lists are ragged"),
        ({**ADD, "step": 24}, "unknown key `step`"),
        ({**ADD, "model": "absent"}, "unknown model `absent`"),
        ({**ADD, "model": "random"}, "it is a language model"),
    ],
)
def test_a_broken_line_is_reported_by_number_and_cause(server, tmp_path, broken, cause):
    path = write_lines(tmp_path / "jobs.jsonl", [ADD, broken])
    message = refusal(path, "--target", server.target, "--output", tmp_path / "results")
    assert "jobs.jsonl: line 2" in message
    assert cause in message
    assert len(read_lines(tmp_path / "results")) == 1
