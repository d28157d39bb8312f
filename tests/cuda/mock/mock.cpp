// Stands in for NVIDIA's runtime, driver, cuBLAS and NVML, under the real libtorch_cuda.so.
//
// It logs what it is asked to do and runs no kernel, so device memory always reads as zeros. Each function
// names only the leading parameters that it uses. A call that is missing here reaches NVIDIA's own library,
// which fails for want of a driver, so nothing passes unseen.

#include <dlfcn.h>
#include <vector_types.h>

#include <cstring>
#include <utility>

#include "gpu.h"

using namespace mock;

// Defines a function that does its work, if it has any, and reports success.
#define SUCCEED(name, parameters, ...) \
  int name parameters {                \
    __VA_ARGS__;                       \
    return 0;                          \
  }

namespace {

constexpr int VERSION = 13000;

// What `kernel<<<...>>>` holds between its two calls.
struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  Stream stream;
};
thread_local Launch next_launch;

// Each thread has a cuBLAS handle of its own.
thread_local Stream blas_stream;

int launch(const void* kernel, Stream stream) {
  std::lock_guard lock(gpu().mutex);
  const char* name = gpu().kernel_names[kernel];
  return submit(stream, "launch", name ? name : "unnamed");
}

std::string place(const void* pointer) {
  const auto type = memory_type(pointer);
  return type == cudaMemoryTypeDevice ? "device" : type == cudaMemoryTypeHost ? "pinned" : "pageable";
}

int unsupported() { return cudaErrorNotSupported; }

}  // namespace

extern "C" {

// For the fake, which has the same log and the same kind of switches.
void mock_note(Stream stream, const char* kind, const char* detail) { note(stream, kind, detail); }
bool mock_switch(const char* variable) { return file_exists(variable); }

// Lets a test line requests up while a step is under way.
void mock_hold_wait(Stream stream) {
  if (file_exists("MOCK_HOLD_WAITS")) note(stream, "held");
  while (file_exists("MOCK_HOLD_WAITS")) usleep(1000);
}

// Devices

SUCCEED(cudaGetDeviceCount, (int* count), *count = gpu().count)
SUCCEED(cudaGetDevice, (int* device), *device = current_device)
SUCCEED(cudaSetDevice, (int device), current_device = device)
SUCCEED(cudaDriverGetVersion, (int* version), *version = VERSION)
SUCCEED(cudaRuntimeGetVersion, (int* version), *version = VERSION)
SUCCEED(cudaDeviceGetAttribute, (int* value, int which), *value = attribute(which))
SUCCEED(cudaDeviceCanAccessPeer, (int* can), *can = 0)

int cudaGetDeviceProperties(cudaDeviceProp* device) {
  *device = {};
  strcpy(device->name, "Mock GPU");
  device->totalGlobalMem = gpu().total_bytes;
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = 32;
  device->regsPerBlock = device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  for (int axis = 0; axis < 3; ++axis) {
    device->maxThreadsDim[axis] = axis == 2 ? 64 : 1024;
    device->maxGridSize[axis] = axis == 0 ? attribute(cudaDevAttrMaxGridDimX) : 65535;
  }
  return cudaSuccess;
}

// Errors

int cudaPeekAtLastError() { return health() ? cudaErrorAssert : last_error; }
int cudaGetLastError() { return health() ? cudaErrorAssert : std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "the mock lacks this call";
  }
}

const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

// Memory

SUCCEED(cudaMemGetInfo, (size_t* free_bytes, size_t* total_bytes), memory_info(free_bytes, total_bytes))

int cudaMalloc(void** pointer, size_t bytes) {
  if (const auto error = check_unsafe(__func__)) return error;
  if (!take_memory(bytes)) return fail(cudaErrorMemoryAllocation);
  *pointer = map_range(bytes, cudaMemoryTypeDevice);
  return cudaSuccess;
}

int cudaFree(void* pointer) {
  if (const auto error = check_unsafe(__func__)) return error;
  if (pointer) return_memory(unmap_range(pointer));
  return cudaSuccess;
}

int cudaHostAlloc(void** pointer, size_t bytes) {
  if (const auto error = check_unsafe(__func__)) return error;
  note(0, "pin", std::to_string(bytes));
  *pointer = map_range(bytes, cudaMemoryTypeHost);
  return cudaSuccess;
}

SUCCEED(cudaFreeHost, (void* pointer), unmap_range(pointer))

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = memory_type(pointer);
  attributes->device = current_device;
  return cudaSuccess;
}

int cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, Stream stream) {
  const auto error = submit(stream, "copy", place(source) + ">" + place(target) + " " + std::to_string(bytes));
  if (!error && memory_type(target) != cudaMemoryTypeDevice) memset(target, 0, bytes);
  return error;
}

int cudaMemsetAsync(void*, int, size_t, Stream stream) { return submit(stream, "launch", "memset"); }

// Streams and events

SUCCEED(cudaDeviceGetStreamPriorityRange, (int* least, int* greatest), *least = 0, *greatest = -3)
SUCCEED(cudaStreamCreateWithPriority, (Stream* stream), *stream = new_handle())
SUCCEED(cudaStreamCreateWithFlags, (Stream* stream), *stream = new_handle())
SUCCEED(cudaStreamDestroy, ())
SUCCEED(cudaEventCreateWithFlags, (size_t* event), *event = new_handle())
SUCCEED(cudaEventDestroy, ())

int cudaEventRecord(size_t, Stream stream) { return submit(stream, "event", "record"); }
int cudaEventRecordWithFlags(size_t event, Stream stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(Stream stream) { return submit(stream, "event", "wait"); }
int cudaEventQuery() { return check_unsafe(__func__); }

int cudaEventSynchronize() {
  note(0, "synchronize", "event");
  return check_unsafe(__func__);
}

int cudaStreamQuery(Stream stream) {
  return check_captures(__func__, [&](Stream capturing, const Capture&) { return capturing == stream; });
}

int cudaStreamSynchronize(Stream stream) {
  mock_hold_wait(stream);
  note(stream, "synchronize", "stream");
  return check_captures(__func__, [&](Stream capturing, const Capture&) { return capturing == stream; });
}

int cudaDeviceSynchronize() {
  note(0, "synchronize", "device");
  return check_captures(__func__, [](Stream, const Capture&) { return true; });
}

int cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  const int error = cudaMemcpyAsync(target, source, bytes, kind, 0);
  return error ? error : cudaStreamSynchronize(0);
}

// Kernels

void* __cudaRegisterFatBinary() { return reinterpret_cast<void*>(new_handle()); }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void*, const void* kernel, const char*, const char* name) {
  std::lock_guard lock(gpu().mutex);
  gpu().kernel_names[kernel] = name;
}

SUCCEED(__cudaGetKernel, (const void** handle, const void* kernel), *handle = kernel)
SUCCEED(__cudaPushCallConfiguration, (dim3 grid, dim3 block, size_t shared_bytes, Stream stream),
        next_launch = {grid, block, shared_bytes, stream})
SUCCEED(__cudaPopCallConfiguration, (dim3* grid, dim3* block, size_t* shared_bytes, Stream* stream),
        *grid = next_launch.grid, *block = next_launch.block, *shared_bytes = next_launch.shared_bytes,
        *stream = next_launch.stream)

int __cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, Stream stream) { return launch(kernel, stream); }
int cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, Stream stream) { return launch(kernel, stream); }

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel) {
  return launch(kernel, reinterpret_cast<Stream>(config->stream));
}

SUCCEED(cudaFuncSetAttribute, ())
SUCCEED(cudaFuncGetAttributes, (cudaFuncAttributes* kernel), *kernel = {}, kernel->maxThreadsPerBlock = 1024,
        kernel->numRegs = 32, kernel->ptxVersion = kernel->binaryVersion = gpu().capability)
SUCCEED(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks), *blocks = 1)
SUCCEED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int* blocks), *blocks = 1)

// Graphs

SUCCEED(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode* mode), std::swap(*mode, thread_mode))

int cudaStreamBeginCapture(Stream stream, cudaStreamCaptureMode mode) {
  if (const auto error = health()) return error;
  std::lock_guard lock(gpu().mutex);
  if (!stream || !gpu().captures.emplace(stream, Capture{new_handle(), gettid(), mode}).second) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  note(stream, "capture", "begin");
  return cudaSuccess;
}

int cudaStreamEndCapture(Stream stream, size_t* graph) {
  // Lets a test make other things happen in the middle of a capture.
  while (file_exists("MOCK_HOLD_CAPTURE")) usleep(1000);
  std::lock_guard lock(gpu().mutex);
  const auto capture = gpu().captures.extract(stream);
  const bool whole = capture && !capture.mapped().invalidated;
  note(stream, "capture", whole ? "end" : "invalidated");
  *graph = whole ? new_handle() : 0;
  return whole ? health() : fail(cudaErrorStreamCaptureInvalidated);
}

int cudaStreamGetCaptureInfo(Stream stream, cudaStreamCaptureStatus* status, size_t* id, size_t* graph) {
  std::lock_guard lock(gpu().mutex);
  const auto capture = gpu().captures.find(stream);
  *status = cudaStreamCaptureStatusNone;
  if (capture == gpu().captures.end()) return cudaSuccess;
  *status = capture->second.invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = capture->second.id;
  if (graph) *graph = capture->second.id;
  return cudaSuccess;
}

int cudaStreamIsCapturing(Stream stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr);
}

SUCCEED(cudaGraphGetNodes, (size_t, void*, size_t* count), *count = 1)
SUCCEED(cudaGraphInstantiate, (size_t* executable), *executable = new_handle())
SUCCEED(cudaGraphInstantiateWithFlags, (size_t* executable), *executable = new_handle())
SUCCEED(cudaGraphDestroy, ())
SUCCEED(cudaGraphExecDestroy, ())
SUCCEED(cudaUserObjectCreate, (size_t* object), *object = new_handle())
SUCCEED(cudaUserObjectRelease, ())
SUCCEED(cudaGraphRetainUserObject, ())

int cudaGraphLaunch(size_t graph, Stream stream) { return submit(stream, "replay", std::to_string(graph)); }

// The driver, whose error codes are the runtime's

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  void* own = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  *function = own ? own : reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

SUCCEED(cuInit, ())
SUCCEED(cuDeviceGetCount, (int* count), *count = gpu().count)
SUCCEED(cuDeviceGet, (int* device, int index), *device = index)
SUCCEED(cuDeviceTotalMem_v2, (size_t* bytes), *bytes = gpu().total_bytes)
SUCCEED(cuDeviceGetAttribute, (int* value, int which), *value = attribute(which))
SUCCEED(cuDevicePrimaryCtxRetain, (size_t* context), *context = 1)
SUCCEED(cuDevicePrimaryCtxRelease_v2, ())
SUCCEED(cuDevicePrimaryCtxGetState, (int, unsigned* flags, int* active), *flags = 0, *active = 1)
SUCCEED(cuCtxGetCurrent, (size_t* context), *context = 1)
SUCCEED(cuCtxSetCurrent, ())
SUCCEED(cuMemGetInfo_v2, (size_t* free_bytes, size_t* total_bytes), memory_info(free_bytes, total_bytes))
SUCCEED(cuGetErrorString, (int error, const char** text), *text = cudaGetErrorString(error))

// Kernels that are compiled at run time, or come in a package. A function's handle is its name.
SUCCEED(cuModuleLoad, (size_t* module), *module = new_handle())
SUCCEED(cuModuleLoadData, (size_t* module), *module = new_handle())
SUCCEED(cuModuleGetFunction, (char** function, size_t, const char* name), *function = strdup(name))
SUCCEED(cuFuncSetAttribute, ())

int cuLaunchKernel(const char* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Stream stream) {
  return submit(stream, "launch", function);
}

// The allocator's expandable segments. A piece of memory's handle is its size.
SUCCEED(cuMemGetAllocationGranularity, (size_t* bytes), *bytes = 2 * MIB)
SUCCEED(cuMemAddressReserve, (void** start, size_t bytes), *start = map_range(bytes, cudaMemoryTypeDevice))
SUCCEED(cuMemAddressFree, (void* start), unmap_range(start))
SUCCEED(cuMemRelease, (size_t handle), return_memory(handle))
SUCCEED(cuMemMap, ())
SUCCEED(cuMemUnmap, ())
SUCCEED(cuMemSetAccess, ())

int cuMemCreate(size_t* handle, size_t bytes) {
  if (const auto error = health()) return error;
  *handle = bytes;
  return take_memory(bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}

// NVML, which the allocator asks about fabrics and about other processes

SUCCEED(nvmlInit_v2, ())
SUCCEED(nvmlDeviceGetHandleByPciBusId_v2, (const char*, size_t* device), *device = 1)
SUCCEED(nvmlDeviceGetComputeRunningProcesses, (size_t, unsigned* count), *count = 0)
SUCCEED(nvmlDeviceGetGpuFabricInfoV, ())
SUCCEED(nvmlDeviceGetNvLinkRemoteDeviceType, ())
SUCCEED(nvmlDeviceGetNvLinkRemotePciInfo_v2, ())
SUCCEED(nvmlSystemGetCudaDriverVersion_v2, (int* version), *version = VERSION)

// cuBLAS

SUCCEED(cublasCreate_v2, (size_t* handle), *handle = new_handle())
SUCCEED(cublasDestroy_v2, ())
SUCCEED(cublasSetStream_v2, (size_t, Stream stream), blas_stream = stream)
SUCCEED(cublasSetWorkspace_v2, ())
SUCCEED(cublasSetMathMode, ())
SUCCEED(cublasGetMathMode, (size_t, int* mode), *mode = 0)
SUCCEED(cublasSetPointerMode_v2, ())
SUCCEED(cublasGetPointerMode_v2, (size_t, int* mode), *mode = 0)
SUCCEED(cublasLtMatmulDescCreate, (size_t* handle), *handle = new_handle())
SUCCEED(cublasLtMatmulDescSetAttribute, ())
SUCCEED(cublasLtMatmulDescDestroy, ())
SUCCEED(cublasLtMatrixLayoutCreate, (size_t* handle), *handle = new_handle())
SUCCEED(cublasLtMatrixLayoutSetAttribute, ())
SUCCEED(cublasLtMatrixLayoutDestroy, ())
SUCCEED(cublasLtMatmulPreferenceCreate, (size_t* handle), *handle = new_handle())
SUCCEED(cublasLtMatmulPreferenceSetAttribute, ())
SUCCEED(cublasLtMatmulPreferenceDestroy, ())
SUCCEED(cublasLtMatmulAlgoGetHeuristic, (void*, void*, void*, void*, void*, void*, void*, int, void*, int* found),
        *found = 1)

size_t cublasLtGetVersion() { return VERSION * 10; }

#define PRODUCT(name) \
  int name() { return submit(blas_stream, "launch", #name); }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, Stream stream) {
  return submit(stream, "launch", __func__);
}

}  // extern "C"
