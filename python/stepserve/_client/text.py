"""A prompt into a `GenerateRequest`, and its responses as tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from . import schema
from .tensors import version_text

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class Sampling(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    logprobs: int | None


@dataclass(frozen=True, kw_only=True)
class Token:
    """One generated token.

    Attributes:
        text: The text that it made certain: whole characters, or none.
        id: Its id in the model's vocabulary.
        finish_reason: `"stop"` or `"length"` for the last token, and None before.
        seed: Sending it again repeats the text.
        prompt_tokens: The length of the prompt.
        logprobs: With the sampling key `logprobs`, the log-probability of this token and then those of the
            likeliest, by id.
    """

    text: str
    id: int
    finish_reason: str | None
    seed: int
    prompt_tokens: int
    logprobs: dict[int, float]


def request(model: str, version: int | None, prompt: Prompt, priority: int, sampling: Sampling) -> Any:
    message = schema.GenerateRequest(model=model, model_version=version_text(version), priority=priority)
    try:
        _set_prompt(message, prompt)
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(
            "prompt: expected a string, a list of token ids, or a list of dicts with `role` and `content`, "
            f"got {prompt!r:.100}"
        ) from error
    for key, value in sampling.items():
        if key not in Sampling.__annotations__:
            known = ", ".join(Sampling.__annotations__)
            raise TypeError(f"unknown sampling key `{key}`: expected one of {known}")
        given = [value] if key == "stop" and isinstance(value, str) else value
        try:
            message.sampling.MergeFrom(type(message.sampling)(**{key: given}))
        except (TypeError, ValueError) as error:
            raise type(error)(f"sampling key `{key}` cannot be {value!r:.100}: {error}") from None
    return message


def _set_prompt(message: Any, prompt: Any) -> None:
    if isinstance(prompt, str):
        message.prompt = prompt
    elif isinstance(prompt, bytes):
        raise TypeError("its bytes would be taken for token ids")
    elif len(prompt) > 0 and isinstance(prompt[0], Mapping):
        for turn in prompt:
            message.chat.messages.add(role=turn["role"], content=turn["content"])
    else:
        message.token_ids.SetInParent()
        message.token_ids.ids.extend(prompt)


def token(response: Any) -> Token:
    reason = response.finish_reason
    return Token(
        text=response.text,
        id=response.token_id,
        # A reason that a newer server adds must still mark the end.
        finish_reason=schema.FINISH_REASONS.get(reason, "unknown") if reason else None,
        seed=response.seed,
        prompt_tokens=response.prompt_tokens,
        logprobs={entry.token_id: entry.logprob for entry in response.logprobs},
    )
