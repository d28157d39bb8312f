"""Tensors and parameters on the wire: typed contents, classification, compression and size."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import Server, run
from torch import nn
from transports import both_transports, grpc_only
from tritonclient.utils import np_to_triton_dtype

from server.calls import arguments, assert_same, f32, fails, i64, infer, normal, pipeline, streamed
from server.folders import write_model
from server.gauges import MIB, batches_run
from server.programs import DTYPES, Clock, Counter, Echo, Reverse
from server.wire import request

pytestmark = both_transports

ONE = {"add": f32([[1, 10]])}


class Wide(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "uint8", shape = [1048576], range = [0, 255] }]
        output = [{ name = "y", dtype = "uint8", shape = [1048576] }]
    """

    def forward(self, x):
        return ~x


class Nothing(nn.Module):
    tensors = """
        input = [{ name = "x", dtype = "float32", shape = [2] }]
        output = [
            { name = "none", dtype = "float32", shape = [-1] },
            { name = "y", dtype = "float32", shape = [2] },
        ]
    """

    def forward(self, x):
        return x[:, :0], x


@pytest.fixture(scope="module")
def models(folder):
    for dtype in DTYPES:
        write_model(folder / dtype, Reverse(dtype), max_batch=2)
    write_model(folder / "counter", Counter(), max_batch=2)
    write_model(folder / "echo", Echo(), max_batch=2)
    write_model(folder / "wide", Wide(), max_batch=8)
    write_model(folder / "nothing", Nothing())
    write_model(folder / "clock", Clock())


def typed(dtype, field, values):
    message = request(dtype)
    message.inputs.add(
        name="x", datatype=np_to_triton_dtype(np.dtype(DTYPES[dtype])), shape=[1, 3], contents={field: values}
    )
    return message


@pytest.mark.parametrize(
    ("dtype", "field", "values"),
    [
        ("bool", "bool_contents", [True, True, False]),
        ("uint8", "uint_contents", [0, 1, 255]),
        ("int8", "int_contents", [-128, 1, 127]),
        ("int16", "int_contents", [-32768, 1, 32767]),
        ("int32", "int_contents", [-(2**31), 1, 2**31 - 1]),
        ("int64", "int64_contents", [-(2**63), 1, 2**63 - 1]),
        ("float32", "fp32_contents", [-0.1, np.inf, np.nan]),
        ("float64", "fp64_contents", [-0.1, 1e300, np.nan]),
    ],
)
def test_typed_contents_are_accepted_and_answered_raw(wire, dtype, field, values):
    answer = wire.infer(typed(dtype, field, values))
    assert_same(answer["y"], np.array([values[::-1]], DTYPES[dtype]))
    assert len(answer.response.raw_output_contents) == 1
    assert not answer.response.outputs[0].HasField("contents")


@pytest.mark.parametrize(
    ("dtype", "field", "value"),
    [
        ("uint8", "uint_contents", 256),
        ("int8", "int_contents", 128),
        ("int8", "int_contents", -129),
        ("int16", "int_contents", 32768),
    ],
)
def test_typed_value_too_wide_for_its_datatype_is_refused(wire, dtype, field, value):
    with fails("INVALID_ARGUMENT", "x", value):
        wire.infer(typed(dtype, field, [0, value, 0]))


@grpc_only
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_are_raw_only(wire, dtype):
    with fails("INVALID_ARGUMENT", "x"):
        wire.infer(typed(dtype, "fp32_contents", [1, 2, 3]))


def test_inputs_may_come_in_any_order_and_outputs_come_in_the_order_asked(client):
    answer = infer(client, "counter", {"total": f32([[5, 5]])} | ONE, ["batch", "add", "sum"])
    assert [(name, value.tolist()) for name, value in answer.items()] == [
        ("batch", [1]),
        ("add", [[1, 10]]),
        ("sum", [[6, 15]]),
    ]


def test_empty_output_keeps_its_raw_entry(client):
    answer = infer(client, "nothing", {"x": f32([[1, 2]])})
    assert list(answer.response.raw_output_contents) == [b"", f32([1, 2]).tobytes()]
    assert answer["none"].shape == (1, 0)


@pytest.mark.parametrize("id", ["", "naïve 7"])
def test_response_echoes_the_id_and_names_the_model_and_version(client, id):
    response = infer(client, "counter", ONE, request_id=id).response
    assert (response.id, response.model_name, response.model_version) == (id, "counter", "1")


def test_response_parameters_use_only_the_types_that_kserves_client_reads(client):
    (answer,) = streamed(
        client, "counter", ONE, sequence_id=1, sequence_start=True, sequence_end=True, steps=1
    )
    kinds = {key: value.WhichOneof("parameter_choice") for key, value in answer.response.parameters.items()}
    assert kinds["position"] == kinds["step"] == kinds["seed"] == "int64_param"
    assert set(kinds.values()) <= {"bool_param", "int64_param", "string_param"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"triton_enable_empty_final_response": True},
        {"triton_enable_empty_final_response": False},
        {"sequence_start": False, "sequence_end": False},
        {"priority": 2, "timeout": 0},
        {"somebody_elses": 1.5},
    ],
    ids=str,
)
def test_parameters_that_stock_clients_add_change_nothing(wire, parameters):
    assert_same(wire.infer(request("counter", ONE, **parameters))["sum"], ONE["add"])


def classes(client, model, x, count):
    answer = infer(client, model, {"x": x}, [triton.InferRequestedOutput("y", class_count=count)])
    assert answer.response.outputs[0].datatype == "BYTES"
    return [[text.decode() for text in row] for row in answer["y"]]


def test_classification_lists_each_rows_largest_values_first(client):
    x = f32([[0.25, -3, 7.5, 1 / 3], [-1, -4, -2, -3]])
    assert classes(client, "echo", x, 2) == [["7.500000:2", "0.333333:3"], ["-1.000000:0", "-2.000000:2"]]


def test_classification_of_integers_has_no_decimals_and_no_more_classes_than_elements(client):
    assert classes(client, "int64", i64([[-5, 2**60 + 1, 2**60]]), 10) == [
        [f"{2**60 + 1}:1", f"{2**60}:0", "-5:2"]
    ]


def test_classification_of_wide_rows_equals_a_sort_and_is_bounded(client):
    x = normal(0, 2, 60_000)
    best = [[int(text.split(":")[1]) for text in row] for row in classes(client, "echo", x, 5)]
    assert best == np.argsort(-x)[:, :5].tolist()
    with fails("RESOURCE_EXHAUSTED", "classification", 120_000):
        classes(client, "echo", x, 10**9)


@pytest.mark.parametrize(
    "where", ["inputs", "outputs", "parameters", pytest.param("strings", marks=grpc_only)]
)
def test_message_of_countless_tiny_parts_is_refused_before_it_is_decoded(wire, where):
    message = request("echo")
    tensor = message.inputs.add()
    for number in range(70_000):
        if where == "parameters":
            tensor.parameters[str(number)].bool_param = True
        elif where == "strings":
            tensor.contents.bytes_contents.append(b"")
        else:
            getattr(message, where).add()
    with fails("RESOURCE_EXHAUSTED", 65_536):
        wire.infer(message)


def test_classification_survives_nan(client):
    (row,) = classes(client, "echo", f32([[1, np.nan, 3, 2] * 20]), 80)
    assert [text.split(":")[0] for text in row if "nan" not in text.lower()] == (
        ["3.000000"] * 20 + ["2.000000"] * 20 + ["1.000000"] * 20
    )


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests_are_understood(client, algorithm):
    x = np.tile(normal(1, 1, 10), 1000)
    assert_same(infer(client, "echo", {"x": x}, compression_algorithm=algorithm)["y"], x)
    (answer,) = pipeline(client, [("echo", arguments({"x": x}))], compression_algorithm=algorithm)
    assert_same(answer["y"], x)


def random_rows(mebibytes):
    return np.frombuffer(np.random.default_rng(1).bytes(mebibytes * MIB), np.uint8).reshape(mebibytes, MIB)


@grpc_only
@pytest.mark.parametrize("mebibytes", [8, 64])
def test_large_tensors_pass_unary_and_streamed(client, mebibytes):
    x = random_rows(mebibytes)
    assert np.array_equal(infer(client, "wide", {"x": x})["y"], ~x)
    assert np.array_equal(streamed(client, "wide", {"x": x})[0]["y"], ~x)


def infer_from_the_command_line(server, x, folder):
    np.save(folder / "x.npy", x)
    return run("infer", "wide", "--target", server.target, "-i", "x=x.npy", "--save", "y.npy", cwd=folder)


@grpc_only
@pytest.mark.parametrize("mebibytes", [8, 64])
def test_large_tensors_pass_through_the_infer_command(server, tmp_path, mebibytes):
    x = random_rows(mebibytes)
    result = infer_from_the_command_line(server, x, tmp_path)
    assert result.returncode == 0, result.stderr
    assert np.array_equal(np.load(tmp_path / "y.npy"), ~x)


@pytest.fixture(scope="module")
def narrow(models, folder):
    with Server(folder / "wide", folder / "clock", args=["--max-message", "2MiB"]) as server:
        yield server


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_request_over_max_message_is_told_the_flag(narrow, compression):
    with fails("RESOURCE_EXHAUSTED", "--max-message"):
        infer(narrow.client(), "wide", {"x": np.zeros((3, MIB), np.uint8)}, compression_algorithm=compression)


def test_streamed_request_over_max_message_is_told_the_flag(narrow):
    (error,) = pipeline(narrow.client(), [("wide", arguments({"x": np.zeros((3, MIB), np.uint8)}))])
    assert "--max-message" in error.message()


@grpc_only
def test_infer_command_passes_on_the_name_of_the_flag(narrow, tmp_path):
    result = infer_from_the_command_line(narrow, random_rows(3), tmp_path)
    assert result.returncode == 1
    assert "--max-message" in result.stderr


def test_answer_over_max_message_is_refused_before_its_first_step_and_pointed_to_streaming(narrow):
    client, batches = narrow.client(), batches_run(narrow, "clock")
    # 64 frames are the limit exactly, which leaves no room for the rest of the message.
    for steps in (64, 1000):
        with fails("RESOURCE_EXHAUSTED", "--max-message") as caught:
            infer(client, "clock", steps=steps)
        assert "stream" in caught.value.message().lower()
    assert batches_run(narrow, "clock") == batches

    assert infer(client, "clock", steps=63)["frame"].shape == (1, 63, 8192)
    assert infer(client, "clock", steps=1000, every=100)["frame"][0, -1, 0] == 1000
    assert len(streamed(client, "clock", steps=100)) == 100
