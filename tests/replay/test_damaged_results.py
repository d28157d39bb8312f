"""Results in MCAP have no chunks, and so one checksum for all their data."""

import struct

from server.archives import flip_bit

from replay.runs import line, refusal, replay, write_lines


def test_one_flipped_bit_in_results_is_refused_before_any_request_is_sent(server, tmp_path):
    results, target = tmp_path / "results.mcap", ["--target", server.target]
    job = write_lines(tmp_path / "job.jsonl", [line("counter", "add", [1.25, 2.5], parameters={"steps": 2})])
    replay(job, *target, "--output", results)
    assert replay(results, *target, "--verify")["requests"] == 1

    flip_bit(results, struct.pack("<2f", 2.5, 5))
    served = server.metric("stepserve_requests_total")
    for arguments in ([results, "--verify"], [job, "--output", results, "--resume"]):
        assert f"{results}: it is damaged: the checksum" in refusal(*arguments, *target)
    assert server.metric("stepserve_requests_total") == served
