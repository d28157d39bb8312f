"""The four kinds of request, with stubs that generate.sh makes: python stub_client.py [HOST:PORT]"""

import struct
import sys
import uuid

import grpc
from generation_pb2 import GenerateRequest, Sampling
from generation_pb2_grpc import GenerationServiceStub
from inference.inference_pb2 import ModelInferRequest, ModelInferResponse
from inference.inference_pb2_grpc import GRPCInferenceServiceStub

TIMEOUT_SECONDS = 60


def smooth(reading: list[float]) -> ModelInferRequest:
    """A request with one row. Large tensors are better sent in `raw_input_contents`."""
    request = ModelInferRequest(model_name="smooth")
    request.inputs.add(name="reading", datatype="FP32", shape=[1, 2]).contents.fp32_contents.extend(reading)
    return request


def show(label: str, response: ModelInferResponse) -> None:
    """Outputs are always raw, and little-endian."""
    values = struct.iter_unpack("<f", response.raw_output_contents[0])
    print(f"{label}:", *(f"{value:.2f}" for (value,) in values))


def rollout(inference: GRPCInferenceServiceStub) -> None:
    request = smooth([8, 16])
    request.parameters["steps"].int64_param = 3
    for message in inference.ModelStreamInfer(iter([request]), timeout=TIMEOUT_SECONDS):
        # A failed request does not end the stream.
        if message.error_message:
            raise RuntimeError(message.error_message)
        response = message.infer_response
        show(f"rollout step {response.parameters['step'].int64_param}", response)


def sequence(inference: GRPCInferenceServiceStub) -> None:
    """The level stays on the server between requests."""
    sequence_id = str(uuid.uuid4())
    readings: list[list[float]] = [[8, 16], [0, 4], [3, -6]]
    for index, reading in enumerate(readings):
        request = smooth(reading)
        request.parameters["sequence_id"].string_param = sequence_id
        request.parameters["sequence_start"].bool_param = index == 0
        request.parameters["sequence_end"].bool_param = index == len(readings) - 1
        response = inference.ModelInfer(request, timeout=TIMEOUT_SECONDS)
        show(f"sequence position {response.parameters['position'].int64_param}", response)


def generate(generation: GenerationServiceStub) -> None:
    """With no `model`, it goes to the server's only language model."""
    request = GenerateRequest(prompt="Once upon a time", sampling=Sampling(max_tokens=16, temperature=0))
    print("text: ", end="")
    for response in generation.Generate(request, timeout=TIMEOUT_SECONDS):
        print(response.text, end="", flush=True)
    print()


def main(target: str = "127.0.0.1:8001") -> None:
    # gRPC's default refuses a response above 4 MiB.
    with grpc.insecure_channel(target, [("grpc.max_receive_message_length", 256 << 20)]) as channel:
        inference = GRPCInferenceServiceStub(channel)
        show("unary", inference.ModelInfer(smooth([8, 16]), timeout=TIMEOUT_SECONDS))
        rollout(inference)
        sequence(inference)
        generate(GenerationServiceStub(channel))


if __name__ == "__main__":
    main(*sys.argv[1:])
