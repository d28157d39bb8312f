"""`tritonclient.http`, as it comes."""

import asyncio
import re

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from google.protobuf import json_format
from harness import PATIENCE
from server.calls import assert_names, assert_same, f32, normal
from server.programs import DTYPES
from server.wire import request
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ADD = f32([[1, 10]])
FORMS = {"binary": True, "json": False}


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.target, network_timeout=PATIENCE, concurrency=4) as client:
        yield client


def tensor(name, array, binary=True):
    described = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return described.set_data_from_numpy(array, binary_data=binary)


def extremes(dtype):
    if dtype == "bool":
        return [True, True, False]
    if "int" in dtype:
        return [np.iinfo(dtype).min, 1, np.iinfo(dtype).max]
    if dtype == "bfloat16":
        return [-0.1, 1e-30, 3e38]
    return [-0.1, np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max]


# The client refuses to send BF16 as JSON.
@pytest.mark.parametrize(
    ("dtype", "sent"), [(d, form) for d in DTYPES for form in FORMS if (d, form) != ("bfloat16", "json")]
)
def test_every_type_keeps_its_bits_in_either_form(stock, dtype, sent):
    x = np.array([extremes(dtype)], DTYPES[dtype])
    for binary in FORMS.values():
        wanted = triton.InferRequestedOutput("y", binary_data=binary)
        result = stock.infer(dtype, [tensor("x", x, FORMS[sent])], outputs=[wanted])
        assert ("data" in result.get_output("y")) != binary
        assert_same(result.as_numpy("y"), x[:, ::-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_bits_survive_json(stock, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(2400), dtype)
    x = np.where(np.isfinite(x), x, -0.0).reshape(-1, 3)
    wanted = triton.InferRequestedOutput("y", binary_data=False)
    y = stock.infer(dtype, [tensor("x", x, binary=False)], outputs=[wanted]).as_numpy("y")
    assert y.tobytes() == x[:, ::-1].tobytes()


@pytest.mark.parametrize("sent", FORMS)
def test_floats_that_json_lacks_pass_both_ways(stock, sent):
    """The client writes them as Python does: NaN, Infinity and -Infinity."""
    x = f32([[np.nan, np.inf, -np.inf]])
    wanted = triton.InferRequestedOutput("y", binary_data=False)
    result = stock.infer("float32", [tensor("x", x, FORMS[sent])], outputs=[wanted])
    assert result.get_output("y")["data"] == ["-inf", "inf", None]
    assert_same(result.as_numpy("y"), x[:, ::-1])


@pytest.mark.parametrize("form", FORMS)
def test_text_passes_in_either_form(stock, form):
    prompt = tensor("text_input", np.array(['"é\n>'.encode()], object), FORMS[form])
    wanted = triton.InferRequestedOutput("text_output", binary_data=FORMS[form])
    text = stock.infer("scripted", [prompt], outputs=[wanted]).as_numpy("text_output").item()
    assert (text.decode() if FORMS[form] else text) == '"é\n>xabcde'


def test_forms_mix_in_one_request_and_one_answer(stock):
    inputs = [tensor("total", f32([[5, 5]]), binary=False), tensor("add", ADD)]
    forms = {"batch": True, "add": False, "sum": True}
    result = stock.infer("counter", inputs, outputs=[triton.InferRequestedOutput(*f) for f in forms.items()])
    assert {o["name"]: "data" not in o for o in result.get_response()["outputs"]} == forms
    assert [result.as_numpy(name).tolist() for name in forms] == [[1], [[1, 10]], [[6, 15]]]


def test_an_outputs_own_choice_of_form_beats_the_requests(peer):
    outputs = [{"name": "frame", "parameters": {"binary_data": False}}]
    body = {"inputs": [], "outputs": outputs, "parameters": {"binary_data_output": True}}
    assert peer.post("/v2/models/clock/infer", body).data() == [1] * 8192


def test_the_clients_own_parameters_draw_no_warning(stock):
    for outputs in (None, [triton.InferRequestedOutput("sum")]):
        parameters = (
            stock.infer("counter", [tensor("add", ADD)], outputs=outputs).get_response().get("parameters", {})
        )
        assert not [key for key in parameters if "warning" in key]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_in_both_directions(stock, algorithm, form):
    x = np.tile(normal(1, 1, 10), 1000)
    both = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    assert_same(stock.infer("echo", [tensor("x", x, FORMS[form])], **both).as_numpy("y"), x)


@pytest.mark.parametrize("form", FORMS)
def test_classification(stock, form):
    wanted = triton.InferRequestedOutput("y", binary_data=FORMS[form], class_count=2)
    classes = stock.infer("echo", [tensor("x", f32([[0.25, -3, 7.5]]))], outputs=[wanted]).as_numpy("y")
    assert classes.astype(str).tolist() == [["7.500000:2", "0.250000:0"]]


def test_a_sequence_goes_from_one_transport_to_the_other(stock, wire):
    stock.infer("counter", [tensor("add", ADD)], sequence_id=2**63 + 1, sequence_start=True)
    message = request("counter")
    message.parameters["sequence_id"].uint64_param = 2**63 + 1
    assert_same(wire.infer(message)["sum"], 2 * ADD)
    assert_same(stock.infer("counter", [], sequence_id=2**63 + 1, sequence_end=True).as_numpy("sum"), 3 * ADD)


def test_concurrent_and_asyncio_calls(server, stock):
    calls = [stock.async_infer("counter", [tensor("add", ADD * n)]) for n in range(12)]
    assert [call.get_result().as_numpy("sum")[0, 0] for call in calls] == list(range(12))

    async def total():
        async with triton_aio.InferenceServerClient(server.target) as client:
            assert await client.is_server_ready()
            return (await client.infer("counter", [tensor("add", ADD)])).as_numpy("sum")

    assert_same(asyncio.run(total()), ADD)


def test_health(stock):
    assert stock.is_server_live() and stock.is_server_ready()
    asked = [("twice", ""), ("twice", "1"), ("naïve name?", ""), ("twice", "3"), ("nobody", "")]
    assert [stock.is_model_ready(*model) for model in asked] == [True, True, True, False, False]


def assert_says(body, message):
    """The body is the gRPC message, and may have keys that tritonclient's messages lack."""
    parsed = json_format.ParseDict(body, type(message)(), ignore_unknown_fields=True)
    # As Triton's does, the body spells out the counts of a cache that there is not.
    assert re.sub(r" *cache_\w+ {\s*}\n", "", str(parsed)) == str(message)


@pytest.mark.parametrize(
    "model", [("counter", ""), ("twice", "1"), ("naïve name?", ""), ("scripted", "")], ids=str
)
def test_a_models_metadata_config_and_statistics_are_those_of_grpc(stock, client, model):
    assert_says(stock.get_model_metadata(*model), client.get_model_metadata(*model))
    assert_says(stock.get_model_config(*model), client.get_model_config(*model).config)
    assert_says(stock.get_inference_statistics(*model), client.get_inference_statistics(*model))


def test_the_servers_metadata_index_and_statistics_are_those_of_grpc(stock, client):
    assert_says(stock.get_server_metadata(), client.get_server_metadata())
    assert_says({"models": stock.get_model_repository_index()}, client.get_model_repository_index())
    assert_says(stock.get_inference_statistics(), client.get_inference_statistics())


def test_numbers_are_numbers_and_keys_are_tritons(stock):
    """Protobuf's own JSON would have strings for these numbers, and camel case."""
    stock.infer("counter", [tensor("add", ADD)])
    assert stock.get_model_metadata("counter")["inputs"] == [
        {"name": "add", "datatype": "FP32", "shape": [-1, 2]}
    ]
    config = stock.get_model_config("counter")
    assert (config["max_batch_size"], config["input"][0]["data_type"], config["input"][0]["dims"]) == (
        4,
        "TYPE_FP32",
        [2],
    )
    (statistics,) = stock.get_inference_statistics("counter")["model_stats"]
    assert statistics["inference_count"] > 0 and statistics["inference_stats"]["success"]["ns"] > 0
    assert statistics["inference_stats"]["fail"].keys() == {"count", "ns"}


def test_kserves_list_names_each_model_once(peer, folder):
    assert sorted(peer.ask("GET", "/v2/models").json()["models"]) == sorted(f.name for f in folder.iterdir())


def test_unload_and_load(stock):
    stock.unload_model("spare")
    assert not stock.is_model_ready("spare")
    stock.load_model("spare")
    assert_same(stock.infer("spare", [tensor("add", ADD)]).as_numpy("sum"), ADD)


def test_an_error_has_its_status_and_grpcs_message(stock, client):
    for status, call in [
        ("404", lambda client: client.get_model_metadata("nobody")),
        ("400", lambda client: client.get_model_config("twice", "newest")),
        ("400", lambda client: client.infer("counter", [])),
        ("501", lambda client: client.load_model("spare", config="{}")),
    ]:
        with pytest.raises(InferenceServerException) as over_http:
            call(stock)
        with pytest.raises(InferenceServerException) as over_grpc:
            call(client)
        assert (over_http.value.status(), over_http.value.message()) == (status, over_grpc.value.message())


@pytest.mark.parametrize(("call", "word"), [("get_log_settings", "logging"), ("get_trace_settings", "trace")])
def test_an_extension_that_is_left_out_is_named(stock, call, word):
    with pytest.raises(InferenceServerException) as caught:
        getattr(stock, call)()
    assert caught.value.status() in ("404", "501")
    assert_names(caught.value.message(), word)
