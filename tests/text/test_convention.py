"""The text convention of Triton's vLLM backend."""

import numpy as np
import pytest
from transports import both_transports, grpc_only

from text.calls import EXTRAS, GREEDY, Answer, Stream, complete, inputs, refused, streamed, tensor, triton
from text.folders import AB, BEGIN, CONTEXT, DE, END, RARE, VOCAB_SIZE

pytestmark = both_transports

SCRIPT = [ord("x"), AB, ord("c"), DE, END]


def test_metadata_and_config_have_no_row_axis_and_only_optional_inputs(client):
    config, metadata = client.get_model_config("random").config, client.get_model_metadata("random")
    assert (config.max_batch_size, config.model_transaction_policy.decoupled) == (0, True)
    assert all(input.optional for input in config.input)
    for listed, configured in [(metadata.inputs, config.input), (metadata.outputs, config.output)]:
        assert [(t.name, t.shape) for t in listed] == [(t.name, t.dims) for t in configured]
    assert {t.name: (t.datatype, *t.shape) for t in metadata.inputs} == {
        "text_input": ("BYTES", 1),
        "input_ids": ("INT32", -1),
        "stream": ("BOOL", 1),
        "sampling_parameters": ("BYTES", 1),
        "exclude_input_in_output": ("BOOL", 1),
        **{f"return_{name}": ("BOOL", 1) for name in EXTRAS},
    }
    assert {t.name for t in metadata.outputs} == {"text_output", "token_ids", *EXTRAS}


@pytest.mark.parametrize("prompt", ["é>", [BEGIN, *"é>".encode()]])
def test_by_default_the_answer_is_the_prompt_and_its_continuation(client, prompt):
    answer = Answer(client.infer("scripted", inputs(prompt)))
    assert (answer.text, list(answer.outputs), answer.response.model_version) == (
        "é>xabcde",
        ["text_output"],
        "1",
    )


def test_each_extra_output_comes_with_its_flag_and_not_by_its_name(client):
    for name in EXTRAS:
        flagged = Answer(client.infer("scripted", inputs(">", **{f"return_{name}": True})))
        named = Answer(client.infer("scripted", inputs(">"), outputs=[triton.InferRequestedOutput(name)]))
        assert (list(flagged.outputs), list(named.outputs)) == (["text_output", name], ["text_output"])


def test_one_response_counts_every_token_and_the_stop_token_adds_no_text(client):
    answer = complete(client, "scripted", ">", {"skip_special_tokens": False})
    assert (answer.text, answer.tokens, answer["finish_reason"]) == ("xabcde", SCRIPT, "stop")
    assert (answer["num_input_tokens"], answer["num_output_tokens"], answer["logprobs"]) == (2, 5, None)
    assert answer.outputs["num_input_tokens"].dtype == answer.outputs["num_output_tokens"].dtype == np.uint32


def test_a_stream_has_a_response_for_each_token(client):
    answers = streamed(client, "scripted", ">")
    assert [answer.text for answer in answers] == ["x", "ab", "c", "de", ""]
    assert [answer.tokens for answer in answers] == [[token] for token in SCRIPT]
    assert [answer["finish_reason"] for answer in answers] == ["None"] * 4 + ["stop"]
    assert [answer["num_output_tokens"] for answer in answers] == [1] * 5
    assert [answer.final for answer in answers] == [False] * 4 + [True]


def test_a_unary_call_that_asks_to_stream_gets_the_whole_new_text(client):
    assert Answer(client.infer("scripted", inputs(">", stream=True))).text == "xabcde"


@pytest.mark.parametrize(
    ("sampling", "text", "reason"),
    [
        ({"stop": "bcd"}, "xa", "stop"),
        ({"stop": ["nope", "bcd"], "include_stop_str_in_output": True}, "xabcd", "stop"),
        ({"stop": "bcq"}, "xabcde", "stop"),
        ({"stop": "bcd", "max_tokens": 3}, "xabc", "length"),
        ({"stop_token_ids": [ord("c")]}, "xab", "stop"),
        ({"ignore_eos": True}, "xabcde" + "z" * 11, "length"),
        ({"ignore_eos": "true", "skip_special_tokens": "false", "max_tokens": "6"}, "xabcde<end>z", "length"),
    ],
)
def test_stops_give_the_same_text_streamed_or_not(client, sampling, text, reason):
    whole, parts = complete(client, "scripted", ">", sampling), streamed(client, "scripted", ">", sampling)
    assert (whole.text, whole["finish_reason"]) == (text, reason)
    assert ("".join(part.text for part in parts), parts[-1]["finish_reason"]) == (text, reason)


@pytest.mark.parametrize("max_tokens", range(1, 14))
def test_no_chunk_splits_a_character_wherever_the_limit_falls(client, max_tokens):
    sampling = {"max_tokens": max_tokens}
    whole, parts = complete(client, "scripted", "#", sampling), streamed(client, "scripted", "#", sampling)
    expected = (RARE * 2).encode()[:max_tokens].decode(errors="replace")
    assert "".join(part.text for part in parts) == whole.text == expected


def test_min_tokens_holds_off_the_end(client):
    tokens = complete(client, "scripted", ">", {"min_tokens": 6, "max_tokens": 6, "temperature": 0}).tokens
    assert tokens[:4] == SCRIPT[:4] and len(tokens) == 6 and END not in tokens


def test_request_parameters_are_sampling_keys_only_without_the_input(client):
    parameters = {"max_tokens": 3, "temperature": "0.5", "top_p": 0.9, "ignore_eos": True, "unrelated": 1}
    assert complete(client, "scripted", ">", None, parameters).text == "xabc"
    assert complete(client, "scripted", ">", {}, parameters).text == "xabcde"


def test_the_seed_in_a_response_repeats_its_text(client):
    first, second = (complete(client, "random", "Hi", {"ignore_eos": True, "top_k": 20}) for _ in range(2))
    assert first.seed != second.seed and first.tokens != second.tokens
    again = complete(client, "random", "Hi", {"ignore_eos": True, "top_k": 20, "seed": first.seed})
    by_parameter = complete(
        client, "random", "Hi", None, {"ignore_eos": True, "top_k": 20, "seed": first.seed}
    )
    assert (
        (again.seed, again.tokens) == (by_parameter.seed, by_parameter.tokens) == (first.seed, first.tokens)
    )


def test_logprobs_hold_the_top_and_the_chosen_and_add_up(client):
    answer = complete(client, "random", "Hi", {"logprobs": 3, "seed": 1, "ignore_eos": True, "top_k": 50})
    chosen = [step[str(token)] for token, step in zip(answer.tokens, answer["logprobs"], strict=True)]
    assert any(entry["rank"] > 3 for entry in chosen)
    for entry, step in zip(chosen, answer["logprobs"], strict=True):
        assert {other["rank"] for other in step.values()} == {1, 2, 3, entry["rank"]}
        assert all(other["decoded_token"] == chr(int(id)) for id, other in step.items() if int(id) < 128)
    assert answer["cumulative_logprob"] == pytest.approx(sum(entry["logprob"] for entry in chosen), abs=1e-3)


@grpc_only
def test_text_requests_overtake_each_other_and_an_error_leaves_the_stream_open(client):
    with Stream(client) as stream:
        stream.send("scripted", "#", {"max_tokens": 60000})
        stream.send("scripted", "")
        with pytest.raises(triton.InferenceServerException, match="request `1`: the prompt is empty"):
            stream.receive()
        short = stream.send("scripted", ">")
        assert list(stream.collect(1)) == [short]


def test_a_prompt_may_fill_the_context_to_its_last_token(client):
    assert len(complete(client, "random", [7] * (CONTEXT - 2), {**GREEDY, "max_tokens": 2}).tokens) == 2


BAD = {
    "empty text": (inputs(""), ["empty"]),
    "no ids": (inputs([]), ["empty"]),
    "negative id": (inputs([5, -1]), [f"0 to {VOCAB_SIZE - 1}", "got -1 at index 1"]),
    "id of the vocabulary's size": (inputs([VOCAB_SIZE]), [f"got {VOCAB_SIZE}"]),
    "too long": (inputs("a" * 2000), [2001, CONTEXT]),
    "too long with max_tokens": (inputs([1] * 1000, {"max_tokens": 25}), [1000, 25, 1025, CONTEXT]),
    "huge": (inputs("a" * (32 << 20)), [32 << 20, CONTEXT]),
    "too many ids": (inputs([1] * 5000), [5000, CONTEXT]),
    "endless": (inputs("a", {"max_tokens": 2**31}), [2**31, CONTEXT]),
    "no prompt": (inputs(None, {}), ["neither"]),
    "two prompts": (inputs("a", input_ids=[1]), ["both"]),
    "repeated input": (inputs("a") * 2, ["twice"]),
    "not UTF-8": (inputs(b"a\xff"), ["UTF-8"]),
    "row axis": (inputs([[1, 2]]), ["[-1]", "[1, 2]"]),
    "wide ids": ([tensor("input_ids", np.array([1], np.int64))], ["INT32", "INT64"]),
    "unknown input": (inputs("a", image="b"), ["`image`", "`text_input`"]),
    "echo in a stream": (
        inputs("a", stream=True, exclude_input_in_output=False),
        ["exclude_input_in_output"],
    ),
    "not JSON": (inputs("a", sampling_parameters="{'a': 1}"), ["JSON object"]),
    "not an object": (inputs("a", [1]), ["JSON object"]),
    "unknown key": (inputs("a", {"temprature": 1}), ["`temprature`"]),
    "several completions": (inputs("a", {"n": 2}), ["`n`"]),
    "negative temperature": (inputs("a", {"temperature": -1}), ["`temperature`", "-1"]),
    "no tokens": (inputs("a", {"max_tokens": 0}), ["`max_tokens`"]),
    "stop id out of range": (inputs("a", {"stop_token_ids": [VOCAB_SIZE]}), [VOCAB_SIZE]),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_with_its_numbers_and_others_go_on(client, case):
    tensors, phrases = BAD[case]
    with refused("INVALID_ARGUMENT", *phrases):
        client.infer("random", tensors)
    assert len(complete(client, "random", "a", GREEDY).tokens) == 16


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"parameters": {"steps": 3}}, "`steps`"),
        ({"parameters": {"temperature": float("nan")}}, "`temperature`"),
        ({"sequence_id": 7, "sequence_start": True}, "`sequence_id`"),
        ({"outputs": [triton.InferRequestedOutput("logits")]}, "`logits`"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(client, options, phrase):
    with refused("INVALID_ARGUMENT", phrase):
        client.infer("random", inputs("a"), **options)


def test_statistics_count_requests_and_steps(client):
    def read():
        [model] = client.get_inference_statistics("scripted").model_stats
        times = model.inference_stats
        return np.array(
            [model.inference_count, times.success.count, times.queue.count, model.execution_count]
        )

    before = read()
    complete(client, "scripted", ">")
    assert (read() - before).tolist() == [1, 1, 1, len(SCRIPT)]
