"""Run by kserve's own Python with a server's address. Prints the answers as JSON."""

import asyncio
import functools
import json
import sys
import types

import grpc
import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

import stepserve


async def ask(client):
    async def infer(model, inputs, **parameters):
        response = await client.infer(InferRequest(model, inputs, parameters=parameters))
        return response.outputs[0].as_numpy().tolist()

    def reading(data):
        return [InferInput("reading", [1, 2], "FP32", data)]

    binary = reading(None)
    binary[0].set_data_from_numpy(np.float32([[8, 16]]), binary_data=True)
    sampling = json.dumps({"max_tokens": 16, "temperature": 0})
    texts = {"text_input": "Once upon a time", "sampling_parameters": sampling}
    prompt = [InferInput(name, [1], "BYTES", [text]) for name, text in texts.items()]
    answers = {
        "health": [await client.is_server_live(), await client.is_server_ready()],
        "models": [await client.is_model_ready(name) for name in ("smooth", "absent")],
        "list": await infer("smooth", reading([8, 16])),
        "array": await infer("smooth", reading(np.float32([[8, 16]]))),
        "binary": await infer("smooth", binary, binary_data_output=True),
        "rollout": await infer("smooth", reading([8, 16]), steps=3),
        "sequence": [
            await infer("smooth", reading([8, 16]), sequence_id="kserve", sequence_start=True),
            await infer("smooth", reading([0, 4]), sequence_id="kserve", sequence_end=True),
        ],
        "text": (await infer("random", prompt))[0],
    }
    try:
        await infer("absent", reading([8, 16]))
    except grpc.RpcError as error:
        answers["error"] = error.code().name
    except httpx.HTTPStatusError as error:
        answers["error"] = error.response.reason_phrase.upper().replace(" ", "_")
    return answers


def at(url, client):
    """The REST client's methods also take the server's address, and the model's name apart."""
    calls = ("is_server_live", "is_server_ready", "is_model_ready")
    return types.SimpleNamespace(
        infer=lambda request: client.infer(url, request, request.model_name),
        **{call: functools.partial(getattr(client, call), url) for call in calls},
    )


async def main(target):
    async with InferenceGRPCClient(target) as client:
        answers = {"grpc": await ask(client)}
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        answers["rest"] = await ask(at(f"http://{target}", client))
    with stepserve.Client(target) as ours:
        answers["ours"] = ours.step("smooth", {"reading": np.float32([[8, 16]])})["average"].tolist()
    print(json.dumps(answers, default=bytes.decode))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
