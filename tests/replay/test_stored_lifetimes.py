"""A stored recording whose ends hold `start_position` and `lifetime_microseconds`."""

from harness import ROOT
from server.folders import write_model
from server.programs import Counter

from replay.runs import exchanges, read_lines, replay
from replay.traffic import ENGINE

SAMPLE = ROOT / "tests/samples/recording-with-lifetimes.mcap"


def test_a_stored_sequence_expires_where_it_did_and_makes_room_for_the_next(tmp_path):
    ends = [(found.end.start_position, found.end.lifetime_microseconds) for found in exchanges(SAMPLE)]
    assert ends == [(5, 2_000_000), (6, 2_000_000), (0, 0)]

    # The first sequence was never ended, and this model has room for only one.
    model = write_model(tmp_path / "counter", Counter(), max_sequences=1, idle_timeout="1h")
    flags = ["--speed", "max", "--concurrency", 1, "--verify", "--output", tmp_path / "out.jsonl"]
    assert replay(SAMPLE, "--model", model, *ENGINE, *flags)["stderr"] == ""
    assert [result["parameters"]["position"] for result in read_lines(tmp_path / "out.jsonl")] == [6, 8, 1]
