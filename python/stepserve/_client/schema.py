"""The messages that the client uses, as a subset of proto/. A test compares the two, field by field.

Generated modules would put `inference.*` into protobuf's global pool, where tritonclient and kserve each
put their own, and would tie the package to one range of protobuf releases. These live in a private pool.
"""

from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

TOOL_CHOICES = {"auto": 0, "none": 1, "required": 2}
FINISH_REASONS = {1: "stop", 2: "length", 3: "tool_calls"}

# A field is `[repeated | optional] TYPE NAME NUMBER`, and a name that ends in `Entry` is a map's entry.
# Members of a oneof are `optional` here, and enums are `int32`: on the wire they are the same.
_MESSAGES = {
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready 1",
    "ModelRequest": """
        string name 1
        string version 2""",
    "ModelMetadataResponse": """
        string name 1
        repeated string versions 2
        string platform 3
        repeated Tensor inputs 4
        repeated Tensor outputs 5
        repeated Tensor optional_inputs 1001
        repeated Tensor optional_outputs 1002""",
    "ModelConfigResponse": "ModelConfig config 1",
    "ModelConfig": """
        int32 max_batch_size 4
        DynamicBatching dynamic_batching 11
        SequenceBatching sequence_batching 13""",
    "DynamicBatching": "uint64 max_queue_delay_microseconds 2",
    "SequenceBatching": "uint64 max_sequence_idle_microseconds 1",
    "InferParameter": """
        optional bool bool_param 1
        optional int64 int64_param 2
        optional string string_param 3
        optional uint64 uint64_param 5""",
    "ModelInferRequest": """
        string model_name 1
        string model_version 2
        repeated ModelInferRequest.ParametersEntry parameters 4
        repeated Tensor inputs 5
        repeated RequestedOutput outputs 6
        repeated bytes raw_input_contents 7""",
    "ModelInferRequest.ParametersEntry": """
        string key 1
        InferParameter value 2""",
    "ModelInferResponse": """
        string model_version 2
        repeated ModelInferResponse.ParametersEntry parameters 4
        repeated Tensor outputs 5
        repeated bytes raw_output_contents 6""",
    "ModelInferResponse.ParametersEntry": """
        string key 1
        InferParameter value 2""",
    "ModelStreamInferResponse": """
        string error_message 1
        ModelInferResponse infer_response 2""",
    "Tensor": """
        string name 1
        string datatype 2
        repeated int64 shape 3""",
    "RequestedOutput": "string name 1",
    "GenerateRequest": """
        string model 1
        string model_version 2
        optional string prompt 3
        TokenIds token_ids 4
        Chat chat 5
        Sampling sampling 6
        uint64 priority 7
        Constraint constraint 9""",
    "Constraint": """
        optional string json_schema 1
        optional string regex 2
        optional string lark 3""",
    "TokenIds": "repeated uint32 ids 1",
    "Chat": """
        repeated ChatMessage messages 1
        string template_kwargs_json 2
        Tools tools 3""",
    "Tools": """
        string definitions_json 1
        int32 choice 2
        string name 3
        bool single_call 4""",
    "ChatMessage": """
        string role 1
        string content 2
        string extra_json 3""",
    "Sampling": """
        optional uint32 max_tokens 1
        uint32 min_tokens 2
        optional float temperature 3
        optional float top_p 4
        uint32 top_k 5
        float min_p 6
        optional float repetition_penalty 7
        float presence_penalty 8
        float frequency_penalty 9
        optional uint64 seed 10
        repeated string stop 11
        repeated uint32 stop_token_ids 12
        bool ignore_eos 13
        optional bool skip_special_tokens 14
        bool include_stop_str_in_output 15
        optional uint32 logprobs 16
        uint32 n 17
        repeated Sampling.LogitBiasEntry logit_bias 18
        optional uint32 prompt_logprobs 19""",
    "Sampling.LogitBiasEntry": """
        uint32 key 1
        float value 2""",
    "GenerateResponse": """
        string text 1
        uint32 token_id 2
        int32 finish_reason 3
        uint64 seed 4
        uint32 prompt_tokens 5
        repeated Logprob logprobs 7
        uint32 index 9
        repeated PromptToken prompt_logprobs 10
        repeated ToolCallPart tool_calls 11""",
    "PromptToken": "repeated Logprob logprobs 2",
    "ToolCallPart": """
        uint32 index 1
        string id 2
        string name 3
        string arguments 4""",
    "Logprob": """
        uint32 token_id 1
        float logprob 2""",
}

_PACKAGE = "stepserve.client"
_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, line: str) -> None:
    *label, kind, name, number = line.split()
    field = message.field.add(name=name, number=int(number))
    field.label = _Field.LABEL_REPEATED if label == ["repeated"] else _Field.LABEL_OPTIONAL
    if kind in _MESSAGES:
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    if label == ["optional"]:
        field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{name}")


def _build_pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="client.proto", package=_PACKAGE, syntax="proto3")
    built: dict[str, Any] = {}
    for path, fields in _MESSAGES.items():
        parent, _, name = path.rpartition(".")
        built[path] = message = (built[parent].nested_type if parent else file.message_type).add(name=name)
        if name.endswith("Entry"):
            message.options.map_entry = True
        for line in fields.strip().splitlines():
            _add_field(message, line)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _build_pool()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))


class Method(NamedTuple):
    path: str
    request: Any
    response: Any


def _method(path: str, request: str, response: str) -> Method:
    return Method(path, _message(request), _message(response))


_SERVICE = "/inference.GRPCInferenceService"
READY = _method(f"{_SERVICE}/ServerReady", "ServerReadyRequest", "ServerReadyResponse")
METADATA = _method(f"{_SERVICE}/ModelMetadata", "ModelRequest", "ModelMetadataResponse")
CONFIG = _method(f"{_SERVICE}/ModelConfig", "ModelRequest", "ModelConfigResponse")
INFER = _method(f"{_SERVICE}/ModelInfer", "ModelInferRequest", "ModelInferResponse")
STREAM_INFER = _method(f"{_SERVICE}/ModelStreamInfer", "ModelInferRequest", "ModelStreamInferResponse")
GENERATE = _method("/stepserve.v1.GenerationService/Generate", "GenerateRequest", "GenerateResponse")

UNARY = (READY, METADATA, CONFIG, INFER)
# One request and then the end of the stream looks the same on the wire as a call that takes only one.
STREAMING = (STREAM_INFER, GENERATE)
