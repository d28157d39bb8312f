"""The pods that the Job controller makes of deploy/replay, each run to its end."""

import json

import pytest
from harness import PATIENCE

from deploy.node import Pod


@pytest.fixture(scope="module")
def job(cluster):
    cluster.apply("replay")
    (job,) = cluster.get("replay", "jobs")
    return job["spec"]


def line(id, add, **parameters):
    tensor = {"name": "add", "datatype": "FP32", "shape": [1, len(add)], "data": add}
    return json.dumps({"model_name": "counter", "id": id, "parameters": parameters, "inputs": [tensor]})


def provide(node, folder, lines):
    (folder / "requests.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return node.provide("replay", folder, writable=True)


def run(node, pod):
    with Pod(node, pod).server.start() as container:
        code = container.process.wait(PATIENCE)
        print(container.log_tail())
        return code


def test_the_shards_answer_each_request_once_though_one_was_cut_short(cluster, node, job, tmp_path):
    turns = [(id, turn) for turn in (1, 2, 3) for id in range(1, 30)]
    lines = [
        line(f"{id}.{turn}", [id, 1], sequence_id=id, sequence_start=turn == 1, sequence_end=turn == 3)
        for id, turn in turns
    ]
    volume = provide(node, tmp_path, lines)
    pods = cluster.pods("replay", count=job["completions"])
    assert run(node, pods[0]) == 0
    (first,) = volume.glob("results-*.jsonl")
    first.write_bytes(first.read_bytes()[: first.stat().st_size // 2])

    assert [run(node, pod) for pod in pods] == [0] * len(pods)
    shards = [path.read_text().splitlines() for path in volume.glob("results-*.jsonl")]
    assert len(shards) == len(pods) and all(shards)
    results = [json.loads(result) for shard in shards for result in shard]
    sums = sorted((result["id"], result["outputs"][0]["data"]) for result in results)
    assert sums == sorted((f"{id}.{turn}", [id * turn, turn]) for id, turn in turns)


def fatal_codes(job):
    (rule,) = (rule for rule in job["podFailurePolicy"]["rules"] if rule["action"] == "FailJob")
    return rule["onExitCodes"]["values"]


def test_a_bad_file_exits_with_the_code_that_fails_the_whole_job(cluster, node, job, tmp_path):
    provide(node, tmp_path, ["These are not requests."])
    assert run(node, cluster.pods("replay")[0]) in fatal_codes(job)


def test_a_failed_request_spares_the_other_shards_and_no_retry_hides_it(cluster, node, job, tmp_path):
    provide(node, tmp_path, [line("too long", [1, 2, 3])] * 40)
    pod = cluster.pods("replay")[0]
    for _ in range(2):
        assert run(node, pod) not in [0, *fatal_codes(job)]
