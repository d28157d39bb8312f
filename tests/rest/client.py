"""`tritonclient.http` behind the interface of `tritonclient.grpc`."""

from ssl import create_default_context

import numpy as np
import tritonclient.grpc as triton
import tritonclient.http
from harness import PATIENCE
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import InferenceServerException, deserialize_bytes_tensor, triton_to_np_dtype

from rest.channel import Channel
from rest.messages import STATUSES, as_bytes, as_message, values


class Client(triton.InferenceServerClient):
    """The stock client makes each `infer`. It has no streams, so a `Channel` makes the other calls."""

    def __init__(self, target, ssl=False, root_certificates=None):
        super().__init__(target)
        self._channel.close()
        tls = create_default_context(cafile=root_certificates) if ssl else None
        self._channel = Channel(target, tls)
        self._client_stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        secure = {"ssl": True, "ssl_context_factory": lambda **_: tls} if ssl else {}
        self._stock = tritonclient.http.InferenceServerClient(target, network_timeout=PATIENCE, **secure)

    def close(self):
        super().close()
        self._stock.close()

    def infer(self, model, inputs, outputs=None, client_timeout=None, compression_algorithm=None, **options):
        Channel.requests_made += 1
        try:
            result = self._stock.infer(
                model,
                [_input(tensor) for tensor in inputs],
                outputs=[_output(tensor) for tensor in outputs or ()],
                request_compression_algorithm=compression_algorithm,
                **options,
            )
        except InferenceServerException as error:
            code = next(code for code, status in STATUSES.items() if str(status) == error.status())
            raise InferenceServerException(error.message(), f"StatusCode.{code.upper()}") from error
        body = result.get_response()
        return triton.InferResult(
            as_message(body, [as_bytes(result.as_numpy(o["name"])) for o in body["outputs"]])
        )


def _input(tensor):
    name, shape, datatype, raw = tensor.name(), list(tensor.shape()), tensor.datatype(), tensor._get_content()
    array = (
        deserialize_bytes_tensor(raw)
        if datatype == "BYTES"
        else np.frombuffer(raw, triton_to_np_dtype(datatype))
    )
    return tritonclient.http.InferInput(name, shape, datatype).set_data_from_numpy(array.reshape(shape))


def _output(tensor):
    classes = values(tensor._get_tensor().parameters).get("classification", 0)
    return tritonclient.http.InferRequestedOutput(tensor.name(), class_count=classes)
