"""A sequence outlives its server, and moves between replicas."""

import itertools

import numpy as np
import pytest
from harness import Server, run, wait_until
from server.calls import Sequence, arguments, assert_same, f32, fails, infer, normal, pipeline
from server.gauges import wait_for_sequences

from durable import crashes
from durable.calls import NEVER, ONE, kill, total
from stepserve import Client, RequestError


def test_an_ensemble_continues_bit_for_bit_after_kill_9(store, models):
    drift, run = {"drift": normal(0, 2, 4)}, {"members": 3, "seed": -5}
    with store.serve(models / "walk", args=NEVER) as server:
        whole = infer(server.client(), "walk", drift, steps=9, **run)["place"]
        sequence = Sequence(server.client(), "walk", "a/../b")
        sequence(drift, steps=4, durable=True, checkpoint=True, **run)
        sequence(steps=2)
        kill(server)
    with store.serve(models / "walk") as server:
        client, named = server.client(), {"sequence_id": "a/../b"}
        with fails("FAILED_PRECONDITION", "a checkpoint at position 4"):
            infer(client, "walk", **named)
        with fails("FAILED_PRECONDITION", "stands at 4"):
            infer(client, "walk", expect_position=6, **named)
        assert infer(client, "walk", steps=0, **named).parameters["position"] == 4
        assert_same(infer(client, "walk", from_sequence="a/../b", steps=5)["place"], whole[:, :, 4:])
        # None of those has claimed it, or kept it in memory.
        assert server.metric("stepserve_sequences_active") == 0
        assert_same(infer(client, "walk", expect_position=4, steps=2, **named)["place"], whole[:, :, 4:6])
        assert_same(infer(client, "walk", steps=3, **named)["place"], whole[:, :, 6:])


@pytest.mark.parametrize("how", ["drain", "interrupt", "unload", "idle"])
def test_a_sequence_that_leaves_memory_resumes_freely_on_another_replica(folder_store, models, how):
    model = "brief" if how == "idle" else "counter"
    with (
        folder_store.serve(models / model, args=[*NEVER, "--admin"]) as first,
        folder_store.serve(models / model) as second,
    ):
        total(first, 1, model, sequence_start=True)
        if how == "drain":
            first.terminate()
            assert first.wait_for_exit() == 0
        elif how == "interrupt":
            first.stop()
        else:
            if how == "unload":
                first.client().unload_model(model)
            wait_for_sequences(first, model, 0)
        assert total(second, 1, model) == 2
        assert "lost a sequence" not in first.log_text


def test_a_long_rollout_is_checkpointed_as_it_runs(folder_store, models):
    flags, long = ["--checkpoint-every", "20ms"], {"steps": 10**6, "every": 10**6}
    with folder_store.serve(models / "counter", args=flags) as server:
        given = arguments(ONE, sequence_id=1, sequence_start=True, **long)
        server.client().async_infer("counter", callback=lambda result, error: None, **given)
        wait_until(lambda: server.metric("stepserve_store_writes_total") >= 2, "two checkpoints")
        kill(server)
    with folder_store.serve(models / "counter") as server:
        state = infer(server.client(), "counter", sequence_id=1, steps=0, return_state=True)
        assert state["total"][0, 0] == state.parameters["position"] > 0


def test_rows_that_are_done_stay_so(folder_store, models):
    with folder_store.serve(models / "race") as server:
        sequence = Sequence(server.client(), "race", 1)
        sequence({"speed": f32([[6, 0], [1, 0], [3, 0]])}, steps=3, durable=True)
    with folder_store.serve(models / "race") as server:
        answer = infer(server.client(), "race", sequence_id=1, steps=20)
        assert (answer["steps_run"].tolist(), answer["moved"][:, 0, 0].tolist()) == ([0, 7, 1], [0, 4, 12])
    with folder_store.serve(models / "race") as server, fails("INVALID_ARGUMENT", "unknown"):
        infer(server.client(), "race", sequence_id=1)


def test_a_replica_that_has_lost_its_claim_drops_its_copy_and_overwrites_nothing(store, models):
    with (
        store.serve(models / "counter", args=NEVER) as old,
        store.serve(models / "counter", args=NEVER) as new,
    ):
        for id in (1, 2, 3):
            total(old, id, sequence_start=True, checkpoint=True)
            assert total(new, id, expect_position=1, steps=5, every=5, checkpoint=True)[0] == 6
        # It asks the store if the position is absent or wrong, and otherwise learns from its next write.
        with fails("FAILED_PRECONDITION", "a checkpoint at position 6"):
            total(old, 1)
        assert total(old, 2, expect_position=6) == 7
        with fails("ABORTED", "another replica has taken"):
            total(old, 3, expect_position=1, checkpoint=True)
        assert old.metric("stepserve_claims_lost_total") == 3
        assert infer(old.client(), "counter", sequence_id=3, steps=0).parameters["position"] == 6
        assert [total(new, id) for id in (1, 3)] == [7, 7]


def test_a_start_replaces_what_is_stored_and_an_end_deletes_it(store, models):
    with store.serve(models / "counter", args=NEVER) as server:
        for id in (1, "1", 2, 3):
            total(server, id, sequence_start=True, steps=3, checkpoint=True)
    with store.serve(models / "counter", args=NEVER) as server:
        with fails("INVALID_ARGUMENT", "missing input"):
            infer(server.client(), "counter", sequence_id="1", sequence_start=True)
        total(server, 1, sequence_start=True)
        total(server, 2, sequence_end=True)
        total(server, 3, sequence_start=True, durable=False, sequence_end=True)
        # It waits for that deletion.
        with fails("INVALID_ARGUMENT", "unknown"):
            total(server, 3)
        kill(server)
    with store.serve(models / "counter") as server:
        assert (total(server, 1, expect_position=1), total(server, "1")) == (2, 4)
        for id in (2, 3):
            with fails("INVALID_ARGUMENT", "unknown"):
                total(server, id)


@pytest.mark.parametrize(("model", "args"), [("few", []), ("smoke", ["--memory", "8MiB"])])
def test_durable_sequences_make_room_for_each_other(folder_store, models, model, args):
    ids, inputs, output = (
        range(1, 13),
        ONE if model == "few" else None,
        "sum[:1]" if model == "few" else "next[:1]",
    )
    with folder_store.serve(models / model, args=args) as server:
        client = server.client()
        for turn in range(3):
            requests = [
                arguments(inputs, [output], sequence_id=id, sequence_start=turn == 0, seed=id) for id in ids
            ]
            answers = pipeline(client, [(model, given) for given in requests])
            assert [answer for answer in answers if isinstance(answer, Exception)] == []
        for id, answer in zip(ids, answers, strict=True):
            assert_same(
                answer[output], infer(client, model, inputs, [output], steps=3, seed=id)[output][:, -1]
            )
        assert server.metric("stepserve_store_loads_total") >= 12


def test_another_models_rollout_gets_their_memory(folder_store, models):
    with folder_store.serve(models / "smoke", models / "walk", args=["--memory", "12MiB"]) as server:
        client = server.client()
        for id in range(1, 5):
            infer(client, "smoke", None, ["next[0]"], sequence_id=id, sequence_start=True)
        assert server.metric("stepserve_sequences_active", model="smoke") == 4
        infer(client, "walk", {"drift": normal(0, 1, 4)}, ["place:mean"], steps=2, members=4000)
        assert server.metric("stepserve_sequences_active", model="smoke") < 4


def test_steps_go_on_while_the_store_is_down_and_nothing_is_dropped(store, models):
    with store.serve(models / "counter", args=["--checkpoint-every", "20ms"]) as server:
        total(server, 1, sequence_start=True)
        store.stop()
        assert total(server, 1, expect_position=1) == 2
        wait_until(lambda: server.metric("stepserve_store_write_failures_total"), "a write to fail")
        with fails("ABORTED", "position 3", "not stored"):
            total(server, 1, expect_position=2, checkpoint=True)
        for id, parameters in [(1, {}), (2, {}), (2, {"sequence_start": True})]:
            with fails("UNAVAILABLE", "the state store failed"):
                total(server, id, **parameters)
        assert total(server, 3, sequence_start=True, durable=False) == 1
        store.start()
        assert total(server, 1, checkpoint=True) == 4


def test_state_that_cannot_be_stored_is_not_dropped_for_being_idle(folder_store, models):
    def failures():
        return server.metric("stepserve_store_write_failures_total")

    with folder_store.serve(models / "brief", args=NEVER) as server:
        # The store must stop before the sequence idles out, which a slow machine may need several tries for.
        for id in itertools.count(1):
            total(server, id, "brief", sequence_start=True)
            folder_store.stop()
            wait_until(
                lambda: failures() >= 2 or not server.metric("stepserve_sequences_active"), "two writes"
            )
            folder_store.start()
            if failures() >= 2:
                break
        wait_for_sequences(server, "brief", 0)
        assert total(server, id, "brief") == 2


def test_random_kills_a_full_disk_a_stopped_store_and_racing_replicas(store, models):
    counts = crashes.run(store, models / "smoke", faults=5)
    assert counts["FAILED_PRECONDITION"] and counts["UNAVAILABLE"]


def test_the_python_client_attaches_lets_go_and_ends(folder_store, models):
    with folder_store.serve(models / "walk", args=NEVER) as server, Client(server.target) as client:
        whole = client.rollout("walk", {"drift": f32([[1] * 4])}, steps=5, members=2, seed=3)["place"]
        with client.sequence("walk", id="sensor", durable=True, members=2, seed=3) as sequence:
            sequence.step({"drift": f32([[1] * 4])})
            sequence.step()
        kill(server)
    with folder_store.serve(models / "walk") as server, Client(server.target) as client:
        with client.sequence("walk", id="sensor") as sequence:
            assert (sequence.id, sequence.position) == ("sensor", 2)
            assert_same(sequence.rollout(steps=3)["place"], whole[:, :, 2:])
        client.sequence("walk", id="sensor").end()
        assert client.sequence("walk", id="sensor").position == 0
        with pytest.raises(RequestError, match="not durable"), client.sequence("walk") as plain:
            plain.step({"drift": np.ones((1, 4), np.float32)})
            plain.checkpoint()


def test_what_needs_a_store_or_a_durable_sequence(folder_store, models, tmp_path):
    addresses = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    (tmp_path / "file").touch()
    for flags, words in [
        ([], "`durable` needs a store; serve with --state-dir"),
        (["--state-dir", tmp_path / "file"], "cannot use --state-dir"),
        (["--state-dir", "ftp://127.0.0.1/state"], "a folder or an s3:// URL"),
        (["--state-dir", tmp_path, "--state-ttl", "0s"], "1s or more"),
    ]:
        refused = run("serve", models / "counter", *addresses, *flags)
        assert refused.returncode == 2 and words in refused.stderr, refused.stderr
    assert run("check", models / "few", "--device", "cpu").returncode == 0

    start = {"inputs": {"drift": normal(0, 1, 4)}, "sequence_id": 1, "sequence_start": True}
    with Server(models / "walk") as server, fails("INVALID_ARGUMENT", "durable", "--state-dir"):
        infer(server.client(), "walk", durable=True, **start)
    with folder_store.serve(models / "walk") as server:
        for parameters, words in [
            ({"checkpoint": True, **start}, "not durable"),
            ({"durable": True, "sequence_id": 1}, "sequence_start"),
            ({"durable": True}, "sequence_id"),
        ]:
            with fails("INVALID_ARGUMENT", words):
                infer(server.client(), "walk", **parameters)


def test_a_replay_touches_nothing_in_the_store(folder_store, models, tmp_path):
    def files():
        return {path: path.read_bytes() for path in folder_store.path.rglob("*") if path.is_file()}

    recording = tmp_path / "traffic.mcap"
    with folder_store.serve(models / "brief", args=["--record", recording]) as server:
        total(server, 1, "brief", sequence_start=True, durable=True, checkpoint=True)
        wait_for_sequences(server, "brief", 0)
        total(server, 1, "brief", checkpoint=True)
    before, flags = files(), ["--verify", "--speed", "max"]
    # The same program, with time enough between two requests.
    with folder_store.serve(models / "counter", args=["--name", "brief"]) as server:
        for where in (["--target", server.target], ["--model", models / "counter", "--name", "brief"]):
            replayed = run("replay", recording, *where, *flags)
            assert replayed.returncode == 0, replayed.stdout + replayed.stderr
    assert files() == before
