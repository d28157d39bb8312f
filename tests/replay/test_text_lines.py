"""JSON Lines, as people write them by hand, with Python's `json` or from pandas."""

import gzip
import json

import pandas as pd
import pytest

from replay.runs import line, read_lines, refusal, replay, write_lines

GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
PROMPTS = ["crème 🦀", 'say "NaN"', "a\u2028b"]
PLAIN = "".join(json.dumps({"prompt": prompt, **GREEDY}, ensure_ascii=False) + "\n" for prompt in PROMPTS)


@pytest.fixture
def play(server, tmp_path):
    def play(path, code=0):
        output = tmp_path / f"{path.name}.out"
        summary = replay(path, "--target", server.target, "--speed", "max", "--output", output, code=code)
        return summary, [json.loads(result) for result in output.read_bytes().splitlines()]

    return play


def data(result, name):
    return next(output["data"] for output in result["outputs"] if output["name"] == name)


def counter(**changes):
    body = line("counter", "add", [1, 2])
    body["inputs"][0].update(changes)
    return json.dumps(body)


def test_prompts_give_the_same_answers_however_the_file_was_saved(play, tmp_path):
    files = {
        "plain": PLAIN.encode(),
        "notepad": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell": PLAIN.replace("\n", "\r\n").encode("utf-16"),
        "packed": gzip.compress(PLAIN[:30].encode()) + gzip.compress(PLAIN[30:].encode("utf-8")),
        "pasted": f"```json\n// jobs\n{PLAIN}```".replace("}\n", "},\n  \n").encode(),
        "retyped": PLAIN.replace('"prompt"', '"Prompt"')
        .replace('max_tokens": 4', 'Max Tokens": "4"')
        .encode(),
    }
    answers = {}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        summary, results = play(tmp_path / name)
        assert summary["stderr"] == "", name
        answers[name] = [(each["text"], each["input_tokens"], each["output_tokens"]) for each in results]

    # The tokenizer makes a token of each byte, and adds one.
    assert [answer[1:] for answer in answers["plain"]] == [
        (len(prompt.encode()) + 1, 4) for prompt in PROMPTS
    ]
    assert answers == dict.fromkeys(files, answers["plain"])


def test_a_frame_with_gaps_dates_and_spare_columns_is_read(play, tmp_path):
    rows = [
        {"id": 1, "prompt": "a", "max_tokens": 3, "seed": 7, "ignore_eos": True, "topic": "x"},
        line("counter", "add", [1.5, 2], parameters={"steps": 2}, topic="y"),
        {"id": 3, "prompt": "b", "ignore_eos": True, "stream": True},
    ]
    frame = pd.DataFrame(rows).assign(timestamp=pd.date_range("2024-01-31", periods=3, freq="10ms"))
    frame.to_json(tmp_path / "frame.jsonl.gz", orient="records", lines=True, date_format="iso")
    summary, (first, second, third) = play(tmp_path / "frame.jsonl.gz")

    assert (first["id"], first["output_tokens"], first["parameters"]["seed"]) == ("1", 3, 7)
    assert data(second, "sum") == [1.5, 2, 3, 4]
    assert (third["id"], len(third["responses"])) == ("3", 16)
    assert summary["stderr"].count("`topic`") == 1


def test_a_rest_body_takes_nested_data_sequences_and_what_python_writes(play, tmp_path):
    nested = {"Name": "add", "DataType": "float32", "Shape": [2, 2], "Data": [[1, 2], [3, 4]]}
    bodies = [
        {"model": "counter", "inputs": [nested], "parameters": {"Steps": 2.0}},
        line("counter", "add", [float("nan"), float("-inf")]),
        line("counter", "add", [0.1, 1], parameters={"sequence_id": "a", "sequence_start": True}),
        {"model_name": "counter", "parameters": {"sequence_id": "a", "sequence_end": True}},
        line("counter", "add", [1, 1], parameters={"steps": 3, "chunk": 2}, outputs=[{"name": "sum"}]),
    ]
    _, results = play(write_lines(tmp_path / "bodies", bodies))

    sums = [data(result, "sum") for result in results[:4]]
    assert sums == [[1, 2, 2, 4, 3, 4, 6, 8], [None, "-inf"], [0.1, 1], [0.2, 2]]
    assert [data(response, "sum") for response in results[4]["responses"]] == [[1, 1, 2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ('{"prompt": "a"', "does not end on this line"),
        ("{'prompt': 'a'}", "straight double quotes"),
        ("a stray remark", "expected a JSON object, got `a stray remark`"),
        ('{"prompt": "caf\udce9"}', "save the file as UTF-8"),
        ('{"text": "a"}', "expected the key `prompt`"),
        ('{"prompt": "a", "Prompt": "b"}', "keep one"),
        ('{"prompt": "a", "max_tokens": 2.5}', "`max_tokens`: expected a whole number, got `2.5`"),
        ('{"prompt": "a", "max_token": 2}', "write `max_tokens`"),
        ('{"prompt": "a", "max_new_tokens": 2}', "write `max_tokens`"),
        ('{"prompt": "a", "timestamp": "noon"}', "timestamp: expected milliseconds"),
        (counter()[:-1] + ', "steps": 5}', "go into `parameters`"),
        (counter(data=[1, 2, 3]), "the shape [1, 2] does not match its 3 elements"),
        (counter(shape=[2, 3], data=[[1, 2], [3, 4], [5, 6]]), "nested as [3, 2]"),
        (counter(shape=[2, 2], data=[[1, 2, 3], [4]]), "ragged"),
        (counter(datatype="INT8", data=[1, 200]), "200 does not fit INT8"),
        (counter(datatype="FLOAT"), "unknown datatype `FLOAT`"),
    ],
)
def test_a_broken_line_is_reported_by_number_and_cause(server, tmp_path, broken, cause):
    path = tmp_path / "jobs.jsonl"
    path.write_bytes(f"{counter()}\n\n{broken}\n".encode(errors="surrogateescape"))
    message = refusal(path, "--target", server.target, "--output", tmp_path / "results")
    assert "jobs.jsonl: line 3: " in message
    assert cause in message
    assert len(read_lines(tmp_path / "results")) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no requests"),
        (b'[{"prompt": "a"}]', "lines=True"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not text"),
        (b"prompt,max_tokens\nhello,3\n", "line 1: expected a JSON object, or a trace's header"),
    ],
)
def test_another_kind_of_file_is_refused_with_the_cause(server, tmp_path, content, cause):
    (tmp_path / "jobs").write_bytes(content)
    assert cause in refusal(tmp_path / "jobs", "--target", server.target)


def test_a_title_and_a_time_out_of_order_are_pointed_out(play, tmp_path):
    lines = [json.dumps(line("counter", "add", [1, 1], timestamp=time)) for time in (20, 10)]
    (tmp_path / "jobs").write_text("\n".join(["Monday's jobs", *lines]))
    summary, _ = play(tmp_path / "jobs")
    assert summary["requests"] == 2
    assert "line 1: `Monday's jobs` is taken as a title" in summary["stderr"]
    assert "line 3: its time is before" in summary["stderr"]
