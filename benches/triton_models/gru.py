"""The GRU for Triton's Python backend: one PyTorch call a batch, with the state kept here."""

import json
from typing import Any

import numpy as np
import torch
import triton_python_backend_utils as backend

HIDDEN = 256


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        torch.set_num_threads(int(parameters["threads"]["string_value"]))
        # The very program that stepserve runs. The public loader would import all of Inductor.
        path = parameters["program"]["string_value"]
        self.program = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1)
        self.zeros = np.zeros(HIDDEN, np.float32)
        self.states: dict[int, Any] = {}

    def execute(self, requests: list[Any]) -> list[Any]:
        # Ids and flags are read from the request: as control inputs they would each cost a tensor.
        ids = [request.correlation_id() for request in requests]
        flags = [request.flags() for request in requests]
        x = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        for id, flag in zip(ids, flags, strict=True):
            if flag & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.states.pop(id, None)
        h = np.array([self.states.get(id, self.zeros) for id in ids])
        y, h_next = (out.numpy() for out in self.program.run([torch.from_numpy(x), torch.from_numpy(h)]))
        for id, flag, state in zip(ids, flags, h_next, strict=True):
            if flag & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self.states.pop(id, None)
            else:
                self.states[id] = state
        return [backend.InferenceResponse([backend.Tensor("y", row)]) for row in y[:, None]]
