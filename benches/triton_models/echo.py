"""Returns its input, which shows what Triton costs with no model to run."""

from typing import Any

import triton_python_backend_utils as backend


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [
            backend.InferenceResponse([backend.Tensor("y", request.inputs()[0].as_numpy())])
            for request in requests
        ]
