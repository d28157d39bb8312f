"""The protocol's gRPC messages as REST bodies, and back."""

import json
import math

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

JSON_LENGTH = "Inference-Header-Content-Length"
PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}

STATUSES = {
    "invalid_argument": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "cancelled": 408,
    "failed_precondition": 409,
    "aborted": 409,
    "resource_exhausted": 413,
    "out_of_range": 422,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
}


def read_error(status, headers, body):
    """The gRPC code and the message of an HTTP error, which must have the form that all of them have."""
    code = headers["stepserve-code"]
    assert STATUSES.get(code) == status, f"the status {status} came with the code {code}: {body!r}"
    assert ("retry-after" in headers) == (status == 503)
    return grpc.StatusCode[code.upper()], json.loads(body)["error"]


def write_request(message, *, binary_outputs):
    """The body and its headers. Raw contents follow the JSON as bytes, and typed contents are its `data`."""
    raw = list(message.raw_input_contents)
    assert len(raw) <= len(message.inputs), "HTTP cannot carry bytes that belong to no input"
    body = {"inputs": [], "parameters": values(message.parameters)}
    for index, tensor in enumerate(message.inputs):
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        entry["parameters"] = values(tensor.parameters)
        if index < len(raw):
            entry["parameters"]["binary_data_size"] = len(raw[index])
        for _, contents in tensor.contents.ListFields():
            entry["data"] = [_element(value) for value in contents]
        body["inputs"].append(entry)
    if message.outputs:
        body["outputs"] = [{"name": o.name, "parameters": values(o.parameters)} for o in message.outputs]
    if message.id:
        body["id"] = message.id
    if binary_outputs:
        body["parameters"]["binary_data_output"] = True
    text = json.dumps(body, ensure_ascii=False).encode()
    return b"".join([text, *raw]), {JSON_LENGTH: str(len(text))} if raw else {}


def values(parameters):
    return {key: getattr(value, value.WhichOneof("parameter_choice")) for key, value in parameters.items()}


def _element(value):
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value.decode() if isinstance(value, bytes) else value


def read_body(data, json_length=None):
    """A whole answer as a `ModelInferResponse`."""
    offset = int(json_length or len(data))
    body = json.loads(data[:offset])
    raw = []
    for output in body["outputs"]:
        if "data" in output:
            raw.append(as_bytes(as_array(output)))
        else:
            size = output["parameters"]["binary_data_size"]
            raw.append(data[offset : (offset := offset + size)])
    assert offset == len(data), "the outputs' sizes do not add up to the body's"
    return as_message(body, raw)


def as_array(output):
    """An output's `data`, in which NaN is null, and the infinities are strings."""
    dtype = triton_to_np_dtype(output["datatype"])
    is_float = output["datatype"].startswith(("FP", "BF"))
    return np.array(output["data"], np.float64 if is_float else dtype).astype(dtype).reshape(output["shape"])


def as_bytes(array):
    if array.dtype == object:
        return serialize_byte_tensor(array).item() if array.size else b""
    return array.tobytes()


def as_message(body, raw):
    names = {key: body[key] for key in ("model_name", "model_version", "id") if key in body}
    message = service_pb2.ModelInferResponse(**names, raw_output_contents=raw)
    for key, value in body.get("parameters", {}).items():
        setattr(message.parameters[key], PARAMETER_FIELDS[type(value)], value)
    for output in body["outputs"]:
        message.outputs.add(name=output["name"], datatype=output["datatype"], shape=output["shape"])
    return message
