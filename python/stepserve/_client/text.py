"""A prompt into a `GenerateRequest`, and its responses as tokens."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from . import schema
from .tensors import version_text

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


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
    n: int
    logit_bias: Mapping[int, float]
    prompt_logprobs: int | None


@dataclass(frozen=True, kw_only=True)
class ToolCallPart:
    """A piece of a tool call.

    Attributes:
        index: Which of the answer's calls it belongs to.
        id: The call's id in its first part, and empty after that.
        name: The tool's name, likewise.
        arguments: Joined in order, a call's parts are its arguments as the model wrote them. They are
            sure to be valid JSON only if the call was required, and was not cut short.
    """

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class Token:
    """One generated token.

    Attributes:
        text: The text that it made certain: whole characters, or none.
        id: Its id in the model's vocabulary.
        finish_reason: `"stop"`, `"length"` or `"tool_calls"` for an answer's last token, and None before.
        seed: Sending it again repeats the text.
        prompt_tokens: The length of the prompt.
        logprobs: With the sampling key `logprobs`, the log-probability of this token and then those of the
            likeliest, by id.
        index: With `n`, the answer that it belongs to.
        tool_calls: With `tools`, the parts of calls that it made certain.
        prompt_logprobs: With that sampling key, the first token has such a dict for each of the prompt's
            tokens. The first dict is empty.
    """

    text: str
    id: int
    finish_reason: str | None
    seed: int
    prompt_tokens: int
    logprobs: dict[int, float]
    index: int = 0
    tool_calls: tuple[ToolCallPart, ...] = ()
    prompt_logprobs: tuple[dict[int, float], ...] = ()


def request(
    model: str,
    version: int | None,
    prompt: Prompt,
    template_kwargs: Mapping[str, Any] | None,
    priority: int,
    sampling: Sampling,
) -> Any:
    message = schema.GENERATE.request(model=model, model_version=version_text(version), priority=priority)
    try:
        _set_prompt(message, prompt)
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(
            "prompt: expected a string, a list of token ids, or a list of dicts with `role` and `content`, "
            f"got {prompt!r:.100}"
        ) from error
    # After the above, so that a value that JSON cannot hold gets an error of its own.
    for index, sent in enumerate(message.chat.messages):
        if extra := _other_keys(prompt[index]):
            sent.extra_json = _json(f"prompt: message {index}", extra)
    if not isinstance(template_kwargs, Mapping | None):
        raise TypeError(f"chat_template_kwargs: expected a dict, got {type(template_kwargs).__name__}")
    if template_kwargs:
        if not message.chat.messages:
            raise ValueError("chat_template_kwargs: only a prompt of chat messages goes through the template")
        message.chat.template_kwargs_json = _json("chat_template_kwargs", dict(template_kwargs))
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


def set_tools(
    message: Any,
    tools: Sequence[Mapping[str, Any]] | None,
    choice: str | Mapping[str, Any],
    parallel_calls: bool,
) -> None:
    if tools is None and choice in ("auto", "none"):
        return
    if not message.chat.messages:
        raise ValueError("tools: only a prompt of chat messages can have tools")
    sent = message.chat.tools
    sent.definitions_json, sent.single_call = _json("tools", tools or []), not parallel_calls
    match choice:
        case str() if choice in schema.TOOL_CHOICES:
            sent.choice = schema.TOOL_CHOICES[choice]
        case {"function": {"name": str(name)}} if name:
            sent.choice, sent.name = schema.TOOL_CHOICES["required"], name
        case _:
            raise ValueError(
                'tool_choice: expected "auto", "none", "required" or {"function": {"name": ...}}, '
                f"got {choice!r:.100}"
            )


def set_constraint(
    message: Any, json_schema: Mapping[str, Any] | str | None, regex: str | None, lark: str | None
) -> None:
    if not isinstance(json_schema, str | None):
        json_schema = _json("json_schema", json_schema)
    kinds = {"json_schema": json_schema, "regex": regex, "lark": lark}
    given = {kind: text for kind, text in kinds.items() if text is not None}
    if len(given) > 1:
        raise ValueError(f"expected at most one of {', '.join(kinds)}, got {' and '.join(given)}")
    for kind, text in given.items():
        if not isinstance(text, str):
            raise TypeError(f"{kind}: expected a string, got {type(text).__name__}")
        setattr(message.constraint, kind, text)


def _set_prompt(message: Any, prompt: Any) -> None:
    if isinstance(prompt, str):
        message.prompt = prompt
    elif isinstance(prompt, bytes):
        raise TypeError("its bytes would be taken for token ids")
    elif len(prompt) > 0 and isinstance(prompt[0], Mapping):
        for turn in prompt:
            # A turn that only calls a tool may have no content.
            content = turn.get("content") if turn["role"] == "assistant" else turn["content"]
            if not isinstance(content, str | list | tuple | None):
                raise TypeError("its content is not text, a list of parts or None")
            message.chat.messages.add(role=turn["role"], content=content if isinstance(content, str) else "")
    else:
        message.token_ids.SetInParent()
        message.token_ids.ids.extend(prompt)


def _other_keys(turn: Any) -> dict[str, Any]:
    """What the message's own two fields cannot hold."""
    held = ("role", "content") if isinstance(turn.get("content"), str) else ("role",)
    return {key: value for key, value in turn.items() if key not in held}


def _json(what: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{what}: expected only values that JSON can hold: {error}") from None


def token(response: Any) -> Token:
    reason = response.finish_reason
    return Token(
        text=response.text,
        id=response.token_id,
        # A reason that a newer server adds must still mark the end.
        finish_reason=schema.FINISH_REASONS.get(reason, "unknown") if reason else None,
        seed=response.seed,
        prompt_tokens=response.prompt_tokens,
        logprobs=_by_id(response.logprobs),
        index=response.index,
        tool_calls=tuple(
            ToolCallPart(index=part.index, id=part.id, name=part.name, arguments=part.arguments)
            for part in response.tool_calls
        ),
        prompt_logprobs=tuple(_by_id(place.logprobs) for place in response.prompt_logprobs),
    )


def _by_id(logprobs: Any) -> dict[int, float]:
    return {entry.token_id: entry.logprob for entry in logprobs}
