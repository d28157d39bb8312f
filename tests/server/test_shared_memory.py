"""Triton's system shared-memory extension, through the stock clients."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton
import tritonclient.http as rest
from harness import PATIENCE, ROOT, Server, run
from text import calls as text_calls
from text.folders import write_scripted
from torch import nn
from tritonclient.grpc._utils import _get_inference_request
from tritonclient.utils import InferenceServerException

from server.calls import Answer, Sequence, assert_names, assert_same, f32, fails, i64, infer, normal
from server.folders import write_model
from server.gate import enqueue
from server.gauges import MIB, queued_bytes, rows_run, wait_for_empty_queue
from server.programs import Countdown, Counter, Decay, Reverse
from server.regions import FOLDER, Region, new_name

ONE = f32([[1, 2]])


class Negate(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [-1], max_shape = [4000000] }]
        output = [{ name = "y", dtype = "float32", shape = [-1] }]
    """

    def forward(self, x):
        return -x


class Widen(nn.Module):
    """Its output is one element wider at each step."""

    tensors = """
        input = [{ name = "count", dtype = "float32", shape = [1], feed = "counted", init = "zeros" }]
        output = [
            { name = "wide", dtype = "float32", shape = [-1] },
            { name = "counted", dtype = "float32", shape = [1] },
        ]
    """

    def forward(self, count):
        return (count + 1) * torch.ones(int(count[0, 0]) + 1), count + 1


class Delay(nn.Module):
    """Feeds its input back untouched. A step uses rows this large where they were read."""

    tensors = """
        input = [
            { name = "x", dtype = "float32", shape = [40000], per_step = true, required = true },
            { name = "last", dtype = "float32", shape = [40000], feed = "same", init = "zeros" },
        ]
        output = [
            { name = "same", dtype = "float32", shape = [40000] },
            { name = "change", dtype = "float32", shape = [40000] },
        ]
    """

    def forward(self, x, last):
        return x, x - last


class Scribble(Delay):
    """Writes into its input, and then fails on a batch of random rows, so that each runs again."""

    def forward(self, x, last):
        x.add_(1)
        if x.size(0) > 1 and bool(x.std() > 0.5):
            raise ValueError("too many rows")
        return x, x - last


@pytest.fixture(scope="module")
def models(folder, gate):
    for module in (Delay(), Scribble()):
        write_model(folder / type(module).__name__.lower(), module, max_batch=2)
    for module in (Counter(), Countdown(), Decay(), Negate(), Widen()):
        write_model(folder / type(module).__name__.lower(), module)
    write_model(folder / "flags", Reverse("bool"))
    write_scripted(folder / "scripted")
    gate.write_model(folder / "gate")


@pytest.fixture(scope="module")
def server_args():
    return ["--shared-memory", "--max-message", "8MiB", "--max-queue", "16MiB", "--memory", "1GiB"]


@pytest.fixture(autouse=True)
def unregistered(client):
    yield
    client.unregister_system_shared_memory()


@pytest.fixture
def region(client):
    with Region(client, 1024) as region:
        yield region


def message(model, inputs=(), outputs=None, sequence=0, start=False, **parameters):
    """The request that tritonclient would send."""
    return _get_inference_request(model, inputs, "", "", outputs, sequence, start, False, 0, None, parameters)


def call(wire, *arguments, **parameters):
    return wire.stub.ModelInfer(message(*arguments, **parameters), timeout=PATIENCE)


def stream(wire, *messages):
    return list(wire.stub.ModelStreamInfer(iter(messages), timeout=PATIENCE))


def open_files(server):
    links = (f"/proc/{server.pid}/fd/{number}" for number in os.listdir(f"/proc/{server.pid}/fd"))
    return [path for path in map(os.path.realpath, links) if "stepserve-test-" in os.path.basename(path)]


def test_it_is_advertised_only_when_it_is_on_and_a_refusal_names_the_flag(client, folder, region):
    assert "system_shared_memory" in client.get_server_metadata().extensions
    with Server(folder / "counter") as server:
        plain = server.client()
        assert "system_shared_memory" not in plain.get_server_metadata().extensions
        for attempt in (
            plain.get_system_shared_memory_status,
            plain.unregister_system_shared_memory,
            lambda: plain.register_system_shared_memory("a", region.key, 8),
        ):
            with fails("UNIMPLEMENTED", "--shared-memory"):
                attempt()
        with fails("INVALID_ARGUMENT", "`add`", "--shared-memory"):
            plain.infer("counter", [region.input("add", ONE)])


def test_the_manuals_example_runs(server):
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/shared-memory.md").read_text())
    code = code.replace("127.0.0.1:8001", server.target).replace("levels", new_name())
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.stdout, done.stderr) == ("[[0.1 4.6]]\n", "")


def test_regions_are_listed_until_they_are_unregistered(client, server):
    def listed(name=""):
        regions = client.get_system_shared_memory_status(name).regions
        return {
            name: (region.name, region.key, region.offset, region.byte_size)
            for name, region in regions.items()
        }

    with Region(client, 100, offset=36) as first, Region(client, 8) as second:
        assert listed(first.name) == {first.name: (first.name, first.key, 36, 64)}
        assert listed().keys() == {first.name, second.name}
        with fails("FAILED_PRECONDITION", first.name, "already"):
            client.register_system_shared_memory(first.name, second.key, 8)
        assert not any(
            "stepserve-test-" in mapping.path for mapping in psutil.Process(server.pid).memory_maps()
        )
        for _ in range(2):
            client.unregister_system_shared_memory(first.name)
        with fails("NOT_FOUND", first.name):
            listed(first.name)
        assert open_files(server) == [str(second.path)]
        client.unregister_cuda_shared_memory()
        client.unregister_system_shared_memory()
        assert (listed(), open_files(server)) == ({}, [])


@pytest.mark.parametrize("elements", [3, 5 * MIB // 4])
def test_a_tensor_goes_in_and_out_at_its_offsets_and_no_other_byte_changes(client, server, elements):
    x = normal(0, 1, elements)
    with Region(client, 2 * x.nbytes + 40, offset=5) as region:
        region.path.write_bytes(b"\7" * region.path.stat().st_size)
        inputs, before = [region.input("x", x, 3)], bytearray(region.path.read_bytes())
        result = client.infer("negate", inputs, outputs=[region.output("y", x.nbytes + 9, x.nbytes + 11)])
        before[x.nbytes + 16 : 2 * x.nbytes + 16] = (-x).tobytes()
        assert region.path.read_bytes() == before
        assert_same(region.returned(result.get_response(), "y"), -x)
    assert result.get_output("y").parameters["shared_memory_byte_size"].int64_param == x.nbytes
    assert result.get_response().raw_output_contents == [b""]
    wait_for_empty_queue(server)


@pytest.mark.parametrize("form", ["raw", "raw with an empty entry", "typed"])
def test_tensors_in_a_region_go_beside_others_in_the_message(wire, region, form):
    outputs = [region.output("sum", 8, 8), triton.InferRequestedOutput("batch")]
    sent = message("counter", [region.input("add", ONE), text_calls.tensor("total", 10 * ONE)], outputs)
    if form == "typed":
        del sent.raw_input_contents[:]
        sent.inputs[1].contents.fp32_contents.extend([10, 20])
    elif form != "raw":
        sent.raw_input_contents.insert(0, b"")
    response = wire.stub.ModelInfer(sent, timeout=PATIENCE)
    assert_same(region.returned(response, "sum"), 11 * ONE)
    assert_same(triton.InferResult(response).as_numpy("batch"), i64([1]))


def test_the_rest_client_works_alike(server):
    with rest.InferenceServerClient(server.target) as client, Region(client, 64, 4, rest) as region:
        assert "system_shared_memory" in client.get_server_metadata()["extensions"]
        listed = [{"name": region.name, "key": region.key, "offset": 4, "byte_size": 60}]
        assert client.get_system_shared_memory_status(region.name) == listed
        total = rest.InferInput("total", [1, 2], "FP32").set_data_from_numpy(10 * ONE)
        outputs = [region.output("sum", 24, 16), rest.InferRequestedOutput("batch")]
        result = client.infer(
            "counter", [region.input("add", ONE), total], outputs=outputs, parameters={"steps": 2}
        )
        place = {
            "shared_memory_region": region.name,
            "shared_memory_offset": 16,
            "shared_memory_byte_size": 16,
        }
        assert result.get_output("sum") == {
            "name": "sum",
            "datatype": "FP32",
            "shape": [1, 2, 2],
            "parameters": place,
        }
        assert_same(region.read(np.float32, [2, 2], 16), f32([[11, 22], [12, 24]]))
        assert_same(result.as_numpy("batch"), i64([[1, 1]]))

        client.register_system_shared_memory("a/b c", region.key, 8)
        for status, words, attempt in [
            (409, "`a/b c`", lambda: client.register_system_shared_memory("a/b c", region.key, 8)),
            (400, "`byte_size`", lambda: client.register_system_shared_memory("other", region.key, -1)),
            (404, "`other`", lambda: client.get_system_shared_memory_status("other")),
        ]:
            with pytest.raises(InferenceServerException, match=rf"\[{status}\].*{words}"):
                attempt()
        client.unregister_system_shared_memory("a/b c")
        client.unregister_cuda_shared_memory()
        assert client.get_system_shared_memory_status() == listed
        client.unregister_system_shared_memory()
        assert client.get_system_shared_memory_status() == []


@pytest.mark.parametrize("model", ["delay", "scribble"])
@pytest.mark.parametrize(
    ("rows", "steps", "members"), [(1, 3, {}), (3, 1, {}), (2, 2, {}), (1, 2, {"members": 2})]
)
def test_large_inputs_give_the_steps_and_the_state_that_they_should(
    client, wire, model, rows, steps, members
):
    x, end = normal(2, rows, steps, 40000), normal(3, rows, 40000)
    with Region(client, x.nbytes) as region:
        first = Answer(call(wire, model, [region.input("x", x)], None, 9, True, steps=steps, **members))
        second = Answer(call(wire, model, [region.input("x", end)], None, 9, steps=1))
    infer(client, model, sequence_id=9, sequence_end=True, steps=0)
    seen = np.concatenate([x, end[:, None]], 1) + (model == "scribble")
    changes = np.concatenate([first["change"], second["change"]], -2)
    assert_same(changes[:, -1] if members else changes, np.diff(seen, axis=1, prepend=np.float32(0)))


def test_strings_go_in_and_out_for_a_language_model(wire, region):
    others = text_calls.inputs(None, {"temperature": 0}, exclude_input_in_output=True)
    inputs = [region.input("text_input", np.array([b">"], object)), *others]
    response = call(wire, "scripted", inputs, [region.output("text_output", 10, 64)])
    assert region.returned(response, "text_output").tolist() == [b"xabcde"]
    with fails("ABORTED", "`text_output`", 10, 9):
        call(wire, "scripted", inputs, [region.output("text_output", 9, 128)])
    assert not region.read(np.uint8, [16], 128).any()


def test_a_streams_responses_lie_end_to_end_as_a_unary_rollouts_steps_do(wire, region):
    def rollout(size, offset, **parameters):
        outputs = [region.output("sum", size, offset)]
        return message("counter", [region.input("add", ONE)], outputs, steps=10, every=2, **parameters)

    whole = region.returned(wire.stub.ModelInfer(rollout(40, 100)), "sum")
    assert_same(whole, f32([2, 4, 6, 8, 10])[None, :, None] * ONE)
    pieces = [region.returned(each.infer_response, "sum") for each in stream(wire, rollout(40, 200, chunk=2))]
    assert [piece.shape[1] for piece in pieces] == [2, 2, 1]
    assert_same(np.concatenate(pieces, 1), whole)
    assert_same(region.read(np.float32, whole.shape, 200), whole)
    (refusal,) = stream(wire, rollout(39, 300))
    assert_names(refusal.error_message, "`sum`", 40, 39)


def test_pipelined_requests_keep_their_order_and_a_refusal_its_turn(client, wire, server):
    large = normal(1, 1, 5 * MIB // 4)
    with Region(client, 11 * MIB) as region:

        def step(index, size=8):
            add = region.input("add", index * ONE, 16 * index).set_shared_memory(
                region.name, size, 16 * index
            )
            return message("counter", [add], [region.output("sum", 8, 16 * index + 8)], 5, index == 1)

        first = message(
            "negate", [region.input("x", large, 1024)], [region.output("y", 5 * MIB, 5 * MIB + 1024)]
        )
        answers = stream(wire, first, step(1), step(2), step(3, size=1 << 40), step(4))
        assert_same(region.returned(answers[0].infer_response, "y"), -large)
        assert_names(answers.pop(3).error_message, "sequence 5 at position 2", "`add`", 1 << 40)
        sums = [region.returned(answer.infer_response, "sum") for answer in answers[1:]]
    assert_same(np.stack(sums), np.stack([ONE, 3 * ONE, 7 * ONE]))
    assert server.metric("stepserve_requests_total", model="counter", outcome="invalid_argument") > 0


@pytest.mark.parametrize(
    ("model", "inputs", "output", "parameters", "needed"),
    [
        ("counter", {"add": ONE}, "sum", {}, 8),
        ("counter", {"add": ONE}, "sum[0]", {"steps": 3, "members": 2}, 24),
        ("counter", {"add": ONE}, "total", {"steps": 3}, 8),
        # It would be done after two steps, but nothing says so beforehand.
        ("countdown", {"left": f32([[2]])}, "was", {"steps": 5}, 20),
    ],
)
def test_an_output_that_would_not_fit_is_refused_before_any_step(
    wire, server, region, model, inputs, output, parameters, needed
):
    inputs = [text_calls.tensor(*item) for item in inputs.items()]
    before = rows_run(server, model)
    with fails("INVALID_ARGUMENT", f"`{output}`", needed, needed - 1):
        call(wire, model, inputs, [region.output(output, needed - 1)], **parameters)
    assert rows_run(server, model) == before
    assert region.returned(
        call(wire, model, inputs, [region.output(output, needed)], **parameters), output
    ).any()


def test_an_output_whose_size_shows_in_its_step_is_refused_before_that_commits(client, wire, region):
    # Room for widths of 1, 2 and 3, and not for 4.
    *sent, refusal = stream(wire, message("widen", [], [region.output("wide", 39)], 6, True, steps=5))
    assert [region.returned(each.infer_response, "wide").size for each in sent] == [1, 2, 3]
    assert_names(refusal.error_message, "position 3", "`wide`", 40, 39)
    with fails("INVALID_ARGUMENT", "position 3", 16, 15):
        call(wire, "widen", [], [region.output("wide", 15)], 6)
    assert_same(infer(client, "widen", sequence_id=6, sequence_end=True)["wide"], f32([[4] * 4]))


def changed(key, **value):
    def change(sent):
        sent.inputs[0].parameters[key].CopyFrom(triton.service_pb2.InferParameter(**value))

    return change


def classify(sent):
    sent.outputs[0].parameters["classification"].int64_param = 1


BAD_TENSORS = {
    "unknown region": (changed("shared_memory_region", string_param="nowhere"), "`nowhere`"),
    "region not text": (changed("shared_memory_region", int64_param=7), "string"),
    "no size": (lambda sent: sent.inputs[0].parameters.pop("shared_memory_byte_size"), "needs"),
    "negative size": (changed("shared_memory_byte_size", int64_param=-8), "-8"),
    "size not the shape's": (changed("shared_memory_byte_size", int64_param=12), "12"),
    "past the end": (changed("shared_memory_offset", int64_param=1017), "1024"),
    "huge offset": (changed("shared_memory_offset", int64_param=2**63 - 1), "1024"),
    "offset that wraps": (changed("shared_memory_offset", uint64_param=2**64 - 4), "`shared_memory_offset`"),
    "raw too": (lambda sent: sent.raw_input_contents.append(bytes(8)), "both"),
    "typed too": (lambda sent: sent.inputs[0].contents.fp32_contents.extend([1, 2]), "both"),
    "spare entries": (lambda sent: sent.raw_input_contents.extend([b"", b""]), "`raw_input_contents`"),
    "classification": (classify, "`classification`"),
}


@pytest.mark.parametrize(("spoil", "word"), BAD_TENSORS.values(), ids=BAD_TENSORS)
def test_a_bad_tensor_is_refused(wire, region, spoil, word):
    sent = message("counter", [region.input("add", ONE)], [region.output("sum", 8, 8)])
    spoil(sent)
    with fails("INVALID_ARGUMENT", word):
        wire.stub.ModelInfer(sent, timeout=PATIENCE)


def test_bytes_from_a_region_get_the_checks_that_a_messages_do(wire, region):
    region.input("x", np.uint8([[0, 1, 2]]))
    with fails("INVALID_ARGUMENT", "BOOL"):
        call(wire, "flags", [triton.InferInput("x", [1, 3], "BOOL").set_shared_memory(region.name, 3)])


@pytest.fixture
def odd_path():
    path = FOLDER / new_name()
    yield path
    path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)


def bind(path, _):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))


ODD_FILES = {
    "link": (lambda path, plain: path.symlink_to(plain), "symbolic link"),
    "hard link": (lambda path, plain: path.hardlink_to(plain), "hard links"),
    "pipe": (lambda path, _: os.mkfifo(path), "pipe"),
    "socket": (bind, "socket"),
    "folder": (lambda path, _: path.mkdir(), "folder"),
    "nothing": (lambda *_: None, "same /dev/shm"),
}


@pytest.mark.parametrize(("make", "words"), ODD_FILES.values(), ids=ODD_FILES)
def test_only_a_plain_file_can_be_registered(client, region, odd_path, make, words):
    make(odd_path, region.path)
    with fails("INVALID_ARGUMENT", odd_path.name, words):
        client.register_system_shared_memory("odd", f"/{odd_path.name}", 0)


def test_a_key_cannot_leave_the_folder_nor_a_region_its_file(client, region, tmp_path):
    outside = tmp_path / "outside"
    outside.write_bytes(bytes(8))
    for key in (f"/../..{outside}", str(outside), f"../shm/{region.name}", "/..", "/", f"{region.key}\0"):
        with fails("INVALID_ARGUMENT", "directly in /dev/shm"):
            client.register_system_shared_memory("outside", key, 8)
    for size, offset in [(1025, 0), (1, 1024), (2**64 - 1, 2), (2, 2**64 - 1)]:
        with fails("INVALID_ARGUMENT", size, offset, 1024):
            client.register_system_shared_memory("outside", region.key, size, offset)
    for name in ("", "n" * 257):
        with fails("INVALID_ARGUMENT", "`name`", 256):
            client.register_system_shared_memory(name, region.key, 8)
    assert list(client.get_system_shared_memory_status().regions) == [region.name]


def test_a_file_that_has_shrunk_is_refused_before_the_step(client, wire, region):
    sequence = Sequence(client, "counter", 7)
    sequence({"add": ONE})
    add = region.input("add", ONE, 8)
    os.truncate(region.path, 12)
    with fails("INVALID_ARGUMENT", "position 1", "`add`", region.name, 12):
        call(wire, "counter", [add], sequence=7)
    with fails("INVALID_ARGUMENT", "position 1", "`sum`", region.name, 12):
        call(wire, "counter", [], [region.output("sum", 8, 8)], sequence=7)
    assert sequence.end().parameters["position"] == 1


def test_a_file_that_shrinks_during_the_step_stays_so_and_the_step_is_not_safe_to_resend(wire, gate, region):
    ticket = gate.ticket()
    with gate.held(ticket):
        sent = message(
            "gate", [region.input("ticket", i64([ticket]))], [region.output("passed", 8, 8)], 8, True
        )
        pending = wire.begin(sent)
        gate.wait_for(ticket)
        os.truncate(region.path, 15)
    with fails("ABORTED", "sequence 8 at position 1", "`passed`", region.name):
        pending.result()
    assert region.path.stat().st_size == 15


def test_a_waiting_request_has_its_inputs_and_keeps_its_outputs_region(client, wire, server, gate, region):
    with gate.worker_busy(wire):
        pending = enqueue(
            server, wire, message("counter", [region.input("add", ONE)], [region.output("sum", 8)])
        )
        region.input("add", 5 * ONE)
        region.path.unlink()
        client.unregister_system_shared_memory(region.name)
    assert_same(region.returned(pending.result(), "sum"), ONE)
    wait_for_empty_queue(server)
    assert open_files(server) == []


def test_regions_are_bounded_and_one_that_a_request_holds_still_counts(client, wire, server, gate, region):
    def register(name):
        client.register_system_shared_memory(str(name), region.key, 8)

    with gate.worker_busy(wire):
        pending = enqueue(
            server, wire, message("counter", [region.input("add", ONE)], [region.output("sum", 8)])
        )
        client.unregister_system_shared_memory(region.name)
        with fails("RESOURCE_EXHAUSTED", "regions") as caught:
            for name in range(1025):
                register(name)
        assert re.search(r"\d+(?= regions)", caught.value.message())[0] == str(name + 1)
    pending.result()
    register(name)


def test_copies_count_against_the_queue_and_the_message_limit(client, wire, server, gate):
    def negate(mebibytes):
        x = triton.InferInput("x", [1, mebibytes * MIB // 4], "FP32")
        return message(
            "negate", [x.set_shared_memory(region.name, mebibytes * MIB)], [region.output("y[0]", 4)]
        )

    with Region(client, 9 * MIB) as region:
        with fails("RESOURCE_EXHAUSTED", "--max-message"):
            wire.begin(negate(8)).result()
        with gate.worker_busy(wire):
            pending = [enqueue(server, wire, negate(6)) for _ in range(2)]
            assert queued_bytes(server) > 12 * MIB
            read_before = psutil.Process(server.pid).io_counters().read_chars
            with fails("UNAVAILABLE", "--max-queue"):
                wire.begin(negate(6)).result()
            assert psutil.Process(server.pid).io_counters().read_chars - read_before < MIB
        for each in pending:
            each.result()
    wait_for_empty_queue(server)


def test_a_recording_replays_and_verifies_with_no_region(folder, tmp_path):
    recording, model = tmp_path / "traffic.mcap", folder / "counter"
    with Server(model, args=["--shared-memory", "--record", recording]) as server:
        client = server.client()
        with Region(client, 64) as region:
            # The second output has no room, and the third input is outside. Neither may step in a replay.
            for index, (room, offset) in enumerate([(8, 0), (7, 0), (8, 60), (8, 0)]):
                add = region.input("add", (index + 1) * ONE).set_shared_memory(region.name, 8, offset)
                outputs = [region.output("sum", room, 8)]
                with contextlib.suppress(InferenceServerException):
                    client.infer("counter", [add], outputs=outputs, sequence_id=1, sequence_start=index == 0)
            assert_same(region.read(np.float32, [1, 2], 8), 5 * ONE)
    replayed = run("replay", recording, "--model", model, "--speed", "max", "--verify")
    assert replayed.returncode == 0, replayed.stderr

    class Slipped(Counter):
        def forward(self, add, total):
            return total + add.clamp(max=7), torch.ones([add.size(0)], dtype=torch.int64)

    slipped = write_model(tmp_path / "counter", Slipped())
    replayed = run("replay", recording, "--model", slipped, "--speed", "max", "--verify")
    assert replayed.returncode == 1
    assert_names(replayed.stdout + replayed.stderr, "request 4", "recorded 10", "got 9")
