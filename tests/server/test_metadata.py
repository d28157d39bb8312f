"""What the server says about itself and its models: metadata, config, statistics and metrics."""

import re
import time

import pytest
from harness import PATIENCE
from transports import both_transports, grpc_only
from tritonclient.grpc import model_config_pb2 as config_pb2

from server.calls import Sequence, assert_same, f32, fails, i64, infer, streamed
from server.folders import write_model
from server.gate import enqueue
from server.gauges import steady, wait_for_sequences, wait_for_value
from server.programs import DTYPES, Countdown, Counter, Echo, Fragile, Reverse, Walk
from server.wire import request

pytestmark = both_transports

ONE = {"add": f32([[1, 1]])}
WIRE_TYPES = ["BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FP16", "BF16", "FP32", "FP64"]


@pytest.fixture(scope="module")
def models(folder, gate):
    write_model(folder / "plain", Counter(), max_batch=4, max_wait="2ms")
    write_model(folder / "sequence", Counter(), advertise="sequence", idle_timeout="90s")
    write_model(folder / "decoupled", Counter(), advertise="decoupled")
    for transport in ("grpc", "http"):
        write_model(folder / f"counted-{transport}", Fragile(), max_batch=4)
    write_model(folder / "measured", Counter(), max_batch=4)
    write_model(folder / "walk", Walk())
    write_model(folder / "echo", Echo())
    write_model(folder / "countdown", Countdown())
    for dtype in DTYPES:
        write_model(folder / dtype, Reverse(dtype))
    gate.write_model(folder / "gate")


def described(tensors):
    return [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]


def test_server_metadata_names_the_server_and_its_extensions(client):
    metadata = client.get_server_metadata()
    assert metadata.name == "stepserve"
    assert re.match(r"\d+\.\d+\.\d+", metadata.version)
    assert set(metadata.extensions) == {
        "binary_tensor_data",
        "classification",
        "sequence",
        "schedule_policy",
        "parameters",
        "model_configuration",
        "model_repository",
        "statistics",
    }


@pytest.mark.parametrize(
    ("model", "inputs", "outputs"),
    [
        ("plain", [("add", "FP32", [-1, 2])], [("sum", "FP32", [-1, 2])]),
        ("walk", [("drift", "FP32", [-1, 4])], [("place", "FP32", [-1, 4])]),
        ("echo", [("x", "FP32", [-1, -1])], [("y", "FP32", [-1, -1])]),
        (
            "countdown",
            [("left", "FP32", [-1, 1])],
            [("was", "FP32", [-1, 1]), ("finished", "BOOL", [-1, 2]), ("steps_run", "INT64", [-1])],
        ),
    ],
)
def test_metadata_lists_what_a_client_must_send_and_what_it_gets(client, model, inputs, outputs):
    metadata = client.get_model_metadata(model)
    assert (metadata.name, list(metadata.versions)) == (model, ["1"])
    assert metadata.platform
    assert (described(metadata.inputs), described(metadata.outputs)) == (inputs, outputs)


@pytest.mark.parametrize(("dtype", "datatype"), list(zip(DTYPES, WIRE_TYPES, strict=True)))
def test_each_dtype_has_its_protocol_name(client, dtype, datatype):
    assert client.get_model_metadata(dtype).inputs[0].datatype == datatype
    assert client.get_model_config(dtype).config.output[0].data_type == config_pb2.DataType.Value(
        f"TYPE_{datatype}"
    )


@pytest.mark.parametrize("model", ["plain", "walk", "echo", "countdown"])
def test_config_lists_the_metadatas_tensors_without_the_row_axis(client, model):
    metadata, config = client.get_model_metadata(model), client.get_model_config(model).config
    assert (config.name, config.platform) == (model, metadata.platform)
    assert config.max_batch_size == (4 if model == "plain" else 1)
    for listed, configured in [(metadata.inputs, config.input), (metadata.outputs, config.output)]:
        assert [(t.name, list(t.dims)) for t in configured] == [(t.name, t.shape[1:]) for t in listed]


def test_advertise_sets_what_the_config_claims(client):
    plain, sequence, decoupled = (
        client.get_model_config(m).config for m in ("plain", "sequence", "decoupled")
    )
    configs = (plain, sequence, decoupled)
    assert [config.HasField("sequence_batching") for config in configs] == [False, True, False]
    assert [config.model_transaction_policy.decoupled for config in configs] == [False, False, True]
    assert plain.dynamic_batching.max_queue_delay_microseconds == 2000
    assert sequence.sequence_batching.max_sequence_idle_microseconds == 90_000_000


@pytest.mark.parametrize("model", ["plain", "sequence", "decoupled"])
def test_every_kind_of_request_is_accepted_whatever_is_advertised(client, model):
    assert_same(infer(client, model, ONE)["sum"], f32([[1, 1]]))
    assert_same(infer(client, model, ONE, steps=2)["sum"], f32([[[1, 1], [2, 2]]]))
    assert len(streamed(client, model, ONE, steps=2)) == 2
    sequence = Sequence(client, model, 1)
    sequence(ONE)
    assert_same(sequence(sequence_end=True)["sum"], f32([[2, 2]]))


@pytest.mark.parametrize("call", ["get_model_metadata", "get_model_config", "get_inference_statistics"])
def test_questions_about_unknown_models_and_versions_fail(client, call):
    ask = getattr(client, call)
    with fails("NOT_FOUND", "nobody"):
        ask("nobody")
    with fails("NOT_FOUND", "plain", 2):
        ask("plain", "2")
    with fails("INVALID_ARGUMENT", "newest"):
        ask("plain", "newest")


def test_model_ready_answers_false_and_not_a_status(client):
    asked = [("plain", ""), ("plain", "1"), ("plain", "2"), ("nobody", "")]
    assert [client.is_model_ready(*model) for model in asked] == [True, True, False, False]


@grpc_only
@pytest.mark.parametrize(
    "call", ["get_system_shared_memory_status", "get_cuda_shared_memory_status", "get_log_settings"]
)
def test_extensions_left_out_are_unimplemented(client, call):
    with fails("UNIMPLEMENTED"):
        getattr(client, call)(client_timeout=PATIENCE)


def test_statistics_count_rows_batches_and_requests(client, transport):
    counted = f"counted-{transport}"

    def statistics():
        (model,) = client.get_inference_statistics(counted).model_stats
        return model

    assert (statistics().inference_count, statistics().last_inference) == (0, 0)
    began_ms = int(time.time() * 1000)
    infer(client, counted, {"poison": i64([0] * 3)})
    infer(client, counted, {"poison": i64([0] * 2)}, steps=10)
    streamed(client, counted, {"poison": i64([0])}, steps=5)
    model = steady(statistics)
    assert (model.name, model.version, model.inference_count, model.execution_count) == (
        counted,
        "1",
        6,
        16,
    )
    assert began_ms <= model.last_inference <= time.time() * 1000
    times = model.inference_stats
    # perf_analyzer gives up when these differ.
    for kind in (times.success, times.queue, times.compute_input, times.compute_infer, times.compute_output):
        assert kind.count == 3
    assert times.success.ns >= times.compute_infer.ns > 0
    assert times.fail.count == 0

    with fails("INTERNAL"):
        infer(client, counted, {"poison": i64([13])})
    model = steady(statistics)
    times = model.inference_stats
    assert (model.inference_count, times.success.count, times.fail.count) == (6, 3, 1)
    assert times.compute_input.count == times.compute_infer.count == times.compute_output.count


def test_statistics_and_index_cover_every_model(client, folder):
    expected = sorted((model.name, "1") for model in folder.iterdir())
    assert sorted((m.name, m.version) for m in client.get_inference_statistics().model_stats) == expected
    index = client.get_model_repository_index().models
    assert sorted((model.name, model.version) for model in index) == expected
    assert {model.state for model in index} == {"READY"}


@grpc_only
def test_memory_metrics_are_by_device_and_in_order(server):
    active, peak, reserved = (
        server.metric(f"stepserve_memory_{kind}_bytes", device="cpu")
        for kind in ("active", "peak", "reserved")
    )
    assert 0 <= active < peak
    assert active <= reserved


@grpc_only
def test_batch_size_is_a_histogram_of_rows_per_step(server, client):
    infer(client, "measured", {"add": f32([[1, 1]] * 4)}, steps=5)
    infer(client, "measured", ONE, steps=2)
    assert "# TYPE stepserve_batch_size histogram" in server.metrics_text()
    assert server.metric("stepserve_batch_size_count", model="measured") == 7
    assert server.metric("stepserve_batch_size_sum", model="measured") == 22
    samples = server.samples("stepserve_batch_size_bucket")
    buckets = {float(labels["le"]): count for labels, count in samples if labels["model"] == "measured"}
    assert (buckets[1], buckets[4], buckets[float("inf")]) == (2, 7, 7)


def test_sequences_active_counts_client_driven_sequences_and_rollout_rows(server, client, wire):
    sequence = Sequence(client, "plain", 9)
    sequence(ONE)
    wait_for_sequences(server, "plain", 1)
    rollout = wire.begin(request("plain", {"add": f32([[1, 1]] * 3)}, steps=10_000_000, every=10_000_000))
    wait_for_sequences(server, "plain", 4)
    assert server.metric("stepserve_sequences_active", model="walk") == 0
    rollout.cancel()
    sequence.end()
    wait_for_sequences(server, "plain", 0)


def test_requests_waiting_counts_requests_behind_a_long_step(server, wire, gate):
    def waiting():
        return server.metric("stepserve_requests_waiting", model="plain")

    with gate.worker_busy(wire):
        calls = [enqueue(server, wire, request("plain", {"add": f32([[1, 1]] * 2)})) for _ in range(3)]
        assert waiting() == 3
    for call in calls:
        call.result()
    wait_for_value(waiting, 0, "waiting requests")
