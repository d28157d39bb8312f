"""Parameters that are ignored, though they look meant to have an effect."""

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import Server

from text.calls import Stream, complete, inputs, refused, tensor

LOGGED = "a request has a parameter that is ignored"
ADD = [tensor("add", np.ones((1, 2), np.float32))]


def warning(response):
    return response.parameters["warning"].string_param if "warning" in response.parameters else None


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_token", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("temprature", "temperature"),
        ("topk", "top_k"),
        ("repitition_penality", "repetition_penalty"),
        ("timeuot", "timeout"),
    ],
)
def test_a_misspelt_sampling_key_is_ignored_with_a_warning(client, name, meant):
    answer = complete(client, "scripted", "z", parameters={name: 2})
    assert answer.text == "z" * 16
    assert warning(answer.response) == f"parameter `{name}` is ignored (did you mean `{meant}`?)"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("step", "steps"),
        ("Steps", "steps"),
        ("evry", "every"),
        ("sequence_strat", "sequence_start"),
        ("expected_position", "expect_position"),
    ],
)
def test_a_misspelt_parameter_of_a_step_program_is_ignored_with_a_warning(client, name, meant):
    result = client.infer("counter", ADD, parameters={name: 3})
    assert result.as_numpy("sum").tolist() == [[1, 1]]
    assert warning(result.get_response()) == f"parameter `{name}` is ignored (did you mean `{meant}`?)"


def test_a_misspelt_parameter_of_an_output_draws_a_warning(client):
    output = triton.InferRequestedOutput("sum")
    output._get_tensor().parameters["clasification"].int64_param = 1
    assert "`classification`" in warning(client.infer("counter", ADD, outputs=[output]).get_response())


def test_an_error_carries_the_warning_that_may_explain_it(client):
    with refused("INVALID_ARGUMENT", "`sequence_strat` is ignored", "77"):
        client.infer("counter", ADD, sequence_id=77, parameters={"sequence_strat": True})


def test_every_streamed_response_carries_the_warning(client):
    with Stream(client) as stream:
        id = stream.send("scripted", ">", options={"parameters": {"num_beams": 4}}, stream=True)
        warnings = [warning(answer.response) for answer in stream.collect()[id]]
    assert warnings == ["parameter `num_beams` is ignored (it is not supported)"] * 5


def test_a_key_that_sampling_parameters_hides_draws_a_warning_unless_both_agree(client):
    sampling = {"temperature": "0.1", "top_p": 0.95, "max_tokens": 3}
    assert warning(complete(client, "scripted", "z", sampling, sampling).response) is None
    answer = complete(client, "scripted", "z", sampling, {"max_tokens": 5, "stop": "z", "top_p": 0.95})
    assert answer.text == "zzz"
    assert [part.split("`")[1] for part in warning(answer.response).split("; ")] == ["max_tokens", "stop"]


def test_known_and_unrelated_parameters_draw_none(client):
    others = {"stream": False, "content_type": "np", "traceparent": "x", "user": "a", "id": 1, "x": 1}
    usual = {"priority": 1, "timeout": 10**9}
    sequence = {"sequence_id": 78, "sequence_start": True, "sequence_end": True}
    steps = {"steps": 2, "every": 1, "chunk": 1, "seed": 1, "max_new_tokens": 1, **others}
    assert warning(client.infer("counter", ADD, parameters=steps, **usual, **sequence).get_response()) is None
    sampling = {"max_tokens": 1, "top_k": 1, "top_p": 1, "n": 1, "seed": 1, "stop": "q", **others}
    assert warning(client.infer("scripted", inputs(">"), parameters=sampling, **usual).get_response()) is None
    with Stream(client) as stream:
        stream.send("scripted", ">", options={"enable_empty_final_response": True})
        assert warning(stream.receive().response) is None


def test_the_log_has_a_warning_once_and_cannot_be_flooded(folder):
    with Server(folder / "counter") as server:
        client = server.client()
        for _ in range(3):
            client.infer("counter", ADD, parameters={"step": 2})
        [record] = [record for record in server.log if record["message"] == LOGGED]
        assert (record["level"], record["model"], "`step`" in record["warning"]) == ("WARN", "counter", True)

        for dashes in range(1, 40):
            names = {f"steps{'-' * dashes}{'_' * count}": 1 for count in range(100)}
            assert (
                warning(client.infer("counter", ADD, parameters=names).get_response()).count("ignored") == 4
            )
        assert sum(record["message"] == LOGGED for record in server.log) == 16
