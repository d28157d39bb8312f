"""tritonclient's generated stubs, for what its client cannot do: malformed requests, unread streams."""

import queue

import transports
from harness import PATIENCE
from rest.messages import PARAMETER_FIELDS
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from server.calls import Answer

STATUS_ERRORS = (("triton_grpc_error", "true"),)


def request(model, inputs=None, outputs=(), id="", version="", **parameters):
    message = service_pb2.ModelInferRequest(model_name=model, model_version=version, id=id)
    for name, array in (inputs or {}).items():
        message.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        message.raw_input_contents.append(array.tobytes())
    for name in outputs:
        message.outputs.add(name=name)
    for key, value in parameters.items():
        setattr(message.parameters[key], PARAMETER_FIELDS[type(value)], value)
    return message


class Wire:
    """One connection of its own."""

    def __init__(self, server):
        options = [
            ("grpc.max_receive_message_length", -1),
            # A window that grows would let this side swallow much of a stream that it isn't reading.
            ("grpc.http2.bdp_probe", 0),
        ]
        self.channel = transports.channel(server.target, options=options)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()

    def infer(self, message):
        return Answer(self.stub.ModelInfer(message, timeout=PATIENCE))

    def begin(self, message, deadline=PATIENCE):
        """A unary call as a future."""
        return self.stub.ModelInfer.future(message, timeout=deadline)

    def stream(self, *messages, headers=(), deadline=PATIENCE):
        stream = Stream(self.stub, headers, deadline)
        stream.send(*messages)
        return stream


class Stream:
    """A stream that is read only when the test asks."""

    def __init__(self, stub, headers, deadline):
        self._outbox = outbox = queue.SimpleQueue()
        self.call = stub.ModelStreamInfer(iter(outbox.get, None), metadata=headers, timeout=deadline)
        self.call.add_done_callback(lambda call: outbox.put(None))

    def send(self, *messages):
        for message in messages:
            self._outbox.put(message)

    def read(self):
        """The next message, with its `error_message` as `.error`."""
        return _answer(next(self.call))

    def finish(self):
        """Half-closes, and returns every message left. Raises unless the stream ends with OK."""
        self._outbox.put(None)
        return [_answer(message) for message in self.call]

    def cancel(self):
        self.call.cancel()


def _answer(message):
    answer = Answer(message.infer_response)
    answer.error = message.error_message
    return answer
