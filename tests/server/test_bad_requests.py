"""A bad request gets a status that names its cause, and disturbs nothing."""

import random

import grpc
import numpy as np
import pytest
from transports import both_transports, grpc_only
from tritonclient.grpc.service_pb2 import InferParameter

from server.calls import Sequence, assert_names, assert_same, f32, fails, i64, infer
from server.folders import write_model
from server.gauges import MIB, steady, wait_for_baseline
from server.programs import Counter, Echo, Fragile
from server.wire import STATUS_ERRORS, request

pytestmark = both_transports

ONE = {"add": f32([[1, 1]])}


@pytest.fixture(scope="module")
def models(folder):
    write_model(folder / "counter", Counter(), max_batch=4)
    write_model(folder / "fragile", Fragile(), max_batch=4)
    write_model(folder / "echo", Echo(), max_batch=4)


def good(**parameters):
    return request("counter", ONE, **parameters)


def claiming(shape=(1, 2), datatype="FP32", raw=(bytes(8),), typed=None, model="counter", name="add"):
    message = request(model)
    message.inputs.add(name=name, datatype=datatype, shape=shape, contents=typed)
    message.raw_input_contents.extend(raw)
    return message


def with_second_input(name, raw=(), typed=None):
    message = good()
    message.MergeFrom(claiming(name=name, raw=raw, typed=typed))
    return message


def with_tensor_parameter(side, key, **value):
    message = good(outputs=["sum"])
    getattr(message, side)[0].parameters[key].CopyFrom(InferParameter(**value))
    return message


# What is wrong, the request, and the words that its error must hold.
INVALID = {
    "version that is no integer": (good(version="latest"), "latest"),
    "unknown input": (request("counter", ONE | {"totl": f32([[1, 1]])}), "totl"),
    "output sent as an input": (request("counter", ONE | {"sum": f32([[1, 1]])}), "sum"),
    "missing input": (request("counter", {"total": f32([[1, 1]])}), "add"),
    "repeated input": (with_second_input("add", raw=[bytes(8)]), "add"),
    "unknown output": (good(outputs=["product"]), "product"),
    "wrong datatype": (request("counter", {"add": i64([[1, 1]])}), "add", "FP32", "INT64"),
    "unknown datatype": (claiming(datatype="FLOAT"), "add", "FLOAT"),
    "text for numbers": (claiming(datatype="BYTES"), "add", "BYTES"),
    "wrong size": (request("counter", {"add": f32([[1, 1, 1]])}), "add", 2, 3),
    "no row axis": (request("counter", {"add": f32([1, 1])}), "add"),
    "no axes": (claiming(shape=[], raw=[bytes(4)]), "add"),
    "too many axes": (claiming(shape=[1, 1, 1, 2]), "add"),
    "no rows": (claiming(shape=[0, 2], raw=[b""]), "add"),
    "negative rows": (claiming(shape=[-1, 2]), "add", -1),
    "two negative sizes": (claiming(shape=[-1, -2], model="echo", name="x"), "x"),
    "size that wraps to the byte length": (claiming(shape=[2**61 + 1, 2]), "add"),
    "endless rows of no bytes": (claiming(shape=[2**62, 0], raw=[b""]), "add"),
    "unequal rows": (request("counter", ONE | {"total": f32([[1, 1]] * 3)}), "total", 1, 3),
    "too few bytes": (claiming(raw=[bytes(7)]), "add", 7, 8),
    "too many bytes": (claiming(raw=[bytes(12)]), "add", 12, 8),
    "no contents": (claiming(raw=[]), "add"),
    "spare raw entry": (claiming(raw=[bytes(8)] * 2), "raw_input_contents"),
    "raw beside typed": (with_second_input("total", typed={"fp32_contents": [1, 1]}), "raw_input_contents"),
    "raw and typed at once": (claiming(typed={"fp32_contents": [1, 1]}), "raw_input_contents"),
    "too few typed values": (claiming(raw=[], typed={"fp32_contents": [1]}), "add"),
    "wrong typed field": (claiming(raw=[], typed={"int_contents": [1, 1]}), "add"),
    "value out of range": (request("fragile", {"poison": i64([3, 42])}), "poison", 0, 20, 42),
    "shared input": (
        with_tensor_parameter("inputs", "shared_memory_region", string_param="a"),
        "shared_memory_region",
    ),
    "shared output": (
        with_tensor_parameter("outputs", "shared_memory_region", string_param="a"),
        "shared_memory_region",
    ),
    "negative classes": (
        with_tensor_parameter("outputs", "classification", int64_param=-1),
        "classification",
    ),
    **{
        f"{key} = {value!r}": (good(**{key: value}), key)
        for key, value in [
            ("steps", -1),
            ("steps", "many"),
            ("steps", 1.5),
            ("steps", True),
            ("steps", 2**63 - 1),
            ("chunk", 0),
            ("every", 0),
            ("every", -2),
            ("seed", "lucky"),
            ("priority", -1),
            ("priority", True),
            ("timeout", "soon"),
            ("return_state", 5),
            ("sequence_id", 1.5),
            ("sequence_id", True),
            ("sequence_start", True),
            ("sequence_end", True),
            ("checkpoint", True),
            ("expect_position", 0),
            ("triton_enable_empty_final_response", 1),
            ("triton_made_up", True),
        ]
    },
    "flag that is no bool": (good(sequence_id=1, sequence_start=1), "sequence_start"),
    "negative position": (good(sequence_id=1, sequence_start=True, position=-1), "position"),
    "unknown sequence": (good(sequence_id=987), 987),
}

CASES = {name: ("INVALID_ARGUMENT", *case) for name, case in INVALID.items()} | {
    "unknown model": ("NOT_FOUND", request("nobody", ONE), "nobody"),
    "unknown version": ("NOT_FOUND", good(version="3"), "counter", 3),
    "answer too large": (
        "RESOURCE_EXHAUSTED",
        request("echo", {"x": f32([[0] * 99])}, steps=10**6, chunk=10**6),
    ),
    "program raises": ("INTERNAL", request("fragile", {"poison": i64([13])}), "unlucky number"),
}


# JSON has no typed contents, and its flags may be 0 or 1.
PROTOBUF_ONLY = [
    "spare raw entry",
    "raw beside typed",
    "raw and typed at once",
    "wrong typed field",
    "flag that is no bool",
]


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=grpc_only) if c in PROTOBUF_ONLY else c for c in CASES]
)
def test_bad_request_gets_a_status_that_names_the_cause(wire, case):
    status, message, *words = CASES[case]
    with fails(status, *words):
        wire.infer(message)
    with fails(status, *words):
        wire.stream(message, headers=STATUS_ERRORS).finish()


@grpc_only
def test_stream_answers_every_bad_request_by_id_and_stays_open(wire):
    stream = wire.stream()
    for number, (_, message, *words) in enumerate(CASES.values()):
        named = type(message)(id=f"bad-{number}")
        named.MergeFrom(message)
        stream.send(named)
        failure = stream.read()
        assert (failure.id, failure.final, list(failure)) == (named.id, True, [])
        assert_names(failure.error, named.id, *words)
    stream.send(good())
    (answer,) = stream.finish()
    assert_same(answer["sum"], ONE["add"])


def test_program_error_reaches_the_client_without_its_traceback(client):
    with fails("INTERNAL", "unlucky number") as caught:
        infer(client, "fragile", {"poison": i64([13])})
    assert "Traceback" not in caught.value.message()
    assert len(caught.value.message()) < 400


def test_error_about_a_huge_name_still_fits_in_a_status(wire):
    with fails("INVALID_ARGUMENT"):
        wire.infer(request("counter", ONE | {"é" * 100_000: f32([[1, 1]])}))


def test_position_near_the_largest_integer_does_not_wrap(wire):
    with fails("INVALID_ARGUMENT", "position"):
        wire.infer(good(sequence_id=1, sequence_start=True, sequence_end=True, position=2**63 - 1, steps=2))


@grpc_only
def test_ten_thousand_failures_leave_memory_gauges_and_a_bystander_as_they_were(server, client, wire):
    baseline = steady(server.active_bytes)
    bystander = Sequence(client, "fragile", "bystander")
    bystander({"poison": i64([0])})
    late = {"poison": i64([[0, 13]] * 2)}
    kinds = [message for _, message, *_ in CASES.values()] + 4 * [
        request("fragile", late, steps=2, every=2),
        request("fragile", {"poison": i64([13])}, sequence_id="doomed", sequence_start=True),
        request("fragile", {"poison": i64([13])}, sequence_id="bystander", sequence_end=True),
        request("fragile", sequence_id="bystander", expect_position=99),
    ]
    choose = random.Random(1).choices

    def fail_many(count):
        failures = wire.stream(*choose(kinds, k=count)).finish()
        assert sum(bool(failure.error) for failure in failures) == len(failures) == count
        for _ in range(10):
            abandoned = wire.stream(good(steps=1_000_000))
            abandoned.read()
            abandoned.cancel()

    fail_many(2000)
    resident = server.resident_bytes()
    for _ in range(4):
        fail_many(2000)
    assert_same(bystander(sequence_end=True)["counted"], f32([[2] * 4]))
    wait_for_baseline(server, baseline)
    assert server.resident_bytes() - resident < 16 * MIB


@grpc_only
def test_requests_with_random_bytes_changed_never_crash_the_server(server, client, wire):
    baseline = steady(server.active_bytes)
    originals = [
        request("counter", {"add": np.ones((2, 3, 2), np.float32)}, ["sum", "total"], steps=3, every=2),
        request("echo", {"x": f32([[1, 2, 3]])}, ["y"], seed=4, priority=1, return_state=True),
        claiming(raw=[], typed={"fp32_contents": [1, 2]}),
    ]
    call = wire.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    chance, codes = random.Random(2), set()
    for _ in range(1000):
        data = bytearray(chance.choice(originals).SerializeToString(deterministic=True))
        data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 0x7F, 0xFF, chance.randrange(256)])
        codes.add(call.future(bytes(data), timeout=60).code())
    status = grpc.StatusCode
    # gRPC's own answer to a message that doesn't parse is INTERNAL.
    assert {status.OK, status.INVALID_ARGUMENT} <= codes
    assert codes <= {status.OK, status.INVALID_ARGUMENT, status.NOT_FOUND, status.INTERNAL}
    assert "panicked" not in server.log_text
    assert_same(infer(client, "counter", ONE)["sum"], ONE["add"])
    wait_for_baseline(server, baseline)
