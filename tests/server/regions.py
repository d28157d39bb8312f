"""Regions of shared memory, made and read with tritonclient's own helpers."""

import uuid
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
import tritonclient.utils.shared_memory as shm
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor, triton_to_np_dtype

FOLDER = Path("/dev/shm")


def new_name():
    return f"stepserve-test-{uuid.uuid4().hex}"


class Region:
    """A new file of `size` bytes, registered from `offset` on. `protocol` is the client's module."""

    def __init__(self, client, size, offset=0, protocol=triton):
        self.client, self.size, self.offset, self.protocol = client, size - offset, offset, protocol
        self.name = new_name()
        self.key, self.path = f"/{self.name}", FOLDER / self.name
        self.handle = shm.create_shared_memory_region(self.name, self.key, size)

    def __enter__(self):
        self.client.register_system_shared_memory(self.name, self.key, self.size, self.offset)
        return self

    def __exit__(self, *error):
        self.path.touch()
        shm.destroy_shared_memory_region(self.handle)

    def input(self, name, array, offset=0):
        data = serialize_byte_tensor(array) if array.dtype == object else array
        shm.set_shared_memory_region(self.handle, [data], self.offset + offset)
        size = len(data.item()) if array.dtype == object else array.nbytes
        tensor = self.protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        return tensor.set_shared_memory(self.name, size, offset)

    def output(self, name, size, offset=0):
        tensor = self.protocol.InferRequestedOutput(name)
        tensor.set_shared_memory(self.name, size, offset)
        return tensor

    def read(self, dtype, shape, offset=0):
        return np.array(shm.get_contents_as_numpy(self.handle, dtype, shape, self.offset + offset))

    def returned(self, response, name):
        """A gRPC response's output, from where the response says that it is."""
        (output,) = (output for output in response.outputs if output.name == name)
        assert output.parameters["shared_memory_region"].string_param == self.name
        offset = output.parameters["shared_memory_offset"].int64_param
        return self.read(triton_to_np_dtype(output.datatype), list(output.shape), offset)
