"""A tiny client of the fake. `planted.py CASE` prints what it reads without the fault, and then with it.

It calls libtorch's C interface, because `import torch` needs the real libtorch_cuda.so.
"""

import ctypes
import sys
from ctypes import byref, c_double, c_float, c_int64, c_ulonglong, c_void_p

LIBRARIES = ctypes.CDLL(None)
CUDA = LIBRARIES.aoti_torch_device_type_cuda()


class Stream(ctypes.Structure):
    _fields_ = (("device_type", ctypes.c_int8), ("device_index", ctypes.c_int8), ("id", c_int64))


def call(name, *arguments):
    assert LIBRARIES[f"aoti_torch_{name}"](*arguments) == 0, f"{name} failed"


def empty(pinned=False):
    """One float."""
    tensor, one = c_void_p(), (c_int64 * 1)(1)
    name, device = ("empty_strided_pinned", (0, -1)) if pinned else ("empty_strided", (CUDA, 0))
    call(name, c_int64(1), one, one, LIBRARIES.aoti_torch_dtype_float32(), *device, byref(tensor))
    return tensor


def on_host(tensor):
    address = c_void_p()
    call("get_data_ptr", tensor, byref(address))
    return c_float.from_address(address.value)


def filled(value):
    tensor = empty()
    call("aten_fill__Scalar", tensor, c_double(value))
    return tensor


def copy(target, source):
    call("copy_", target, source, 1)


def use_stream(number):
    stream = Stream(CUDA, 0, number)
    LIBRARIES._ZN2at11accelerator16setCurrentStreamEN3c106StreamE(stream)
    return stream


def synchronize(stream):
    LIBRARIES._ZNK3c106Stream11synchronizeEv(byref(stream))


def read(tensor, stream, wait=True):
    pinned = empty(pinned=True)
    copy(pinned, tensor)
    if wait:
        synchronize(stream)
    return on_host(pinned).value


def capture(work):
    """Returns the function that replays `work`."""
    graph, no_pool = ctypes.create_string_buffer(4096), c_ulonglong(0)
    LIBRARIES._ZN2at4cuda9CUDAGraphC1Eb(graph, False)
    LIBRARIES._ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode(
        graph, no_pool, no_pool, 1
    )
    work()
    LIBRARIES._ZN2at4cuda9CUDAGraph11capture_endEv(graph)
    return lambda: LIBRARIES._ZN2at4cuda9CUDAGraph6replayEv(graph)


def missing_wait(faulty):
    stream = use_stream(1)
    return read(filled(7), stream, wait=not faulty)


def pinned_buffer_reused_too_soon(faulty):
    stream, pinned, tensor = use_stream(1), empty(pinned=True), empty()
    on_host(pinned).value = 7
    copy(tensor, pinned)
    if not faulty:
        synchronize(stream)
    on_host(pinned).value = 8
    return read(tensor, stream)


def missing_wait_for_another_stream(faulty):
    first = use_stream(1)
    tensor = filled(7)
    if not faulty:
        synchronize(first)
    return read(tensor, use_stream(2))


def stale_pointer(faulty):
    stream = use_stream(1)
    source, target = filled(1), empty()
    replay, newer = capture(lambda: copy(target, source)), filled(7)
    if faulty:
        call("delete_tensor_object", source)
    else:
        copy(source, newer)
    replay()
    return read(target, stream)


def capture_taken_for_a_run(faulty):
    stream = use_stream(1)
    source, target = filled(7), filled(1)
    replay = capture(lambda: copy(target, source))
    if not faulty:
        replay()
    return read(target, stream)


if __name__ == "__main__":
    print(*(globals()[case](faulty) for case in sys.argv[1:] for faulty in (False, True)))
