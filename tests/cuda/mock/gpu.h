// The mock's GPU: its settings, its memory, its captures and the log of what it is asked to do.
#pragma once

#include <driver_types.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace mock {

constexpr size_t MIB = 1 << 20;

// A stream's handle is its number, and 0 is the default stream.
using Stream = size_t;

inline size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  return text ? strtoull(text, nullptr, 10) : otherwise;
}

inline bool file_exists(const char* variable) {
  const char* path = getenv(variable);
  return path && access(path, F_OK) == 0;
}

struct Range {
  size_t bytes;
  cudaMemoryType type;
};

struct Capture {
  size_t id;
  pid_t thread;
  cudaStreamCaptureMode mode;
  bool invalidated = false;
};

struct Gpu {
  const size_t count = setting("MOCK_GPUS", 1);
  const size_t capability = setting("MOCK_CAPABILITY", 90);
  const size_t total_bytes = setting("MOCK_TOTAL_MIB", 16384) * MIB;
  const int log = getenv("MOCK_LOG") ? open(getenv("MOCK_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0644) : -1;

  std::recursive_mutex mutex;
  size_t used_bytes = setting("MOCK_OTHERS_MIB", 0) * MIB;
  std::map<const char*, Range> ranges;
  std::map<Stream, Capture> captures;
  std::map<const void*, const char*> kernel_names;
  std::atomic<size_t> handles = 0;
};

// Never destroyed, since libraries call in while they load and unload.
inline Gpu& gpu() {
  static Gpu* const instance = new Gpu;
  return *instance;
}

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// Above the handles that CUDA gives a meaning, and aligned, as libtorch expects of a stream.
inline size_t new_handle() { return ++gpu().handles * 256; }

// One write for each line, so that those of several threads never mix.
inline void note(Stream stream, const char* kind, const std::string& detail = "") {
  char thread[16] = "", line[400];
  prctl(PR_GET_NAME, thread);
  const int length = snprintf(line, sizeof line, "%s\t%zu\t%s\t%.300s\n", thread, stream, kind, detail.c_str());
  if (gpu().log >= 0 && write(gpu().log, line, length) != length) abort();
}

inline cudaError_t fail(cudaError_t error) { return last_error = error; }

inline cudaError_t health() { return file_exists("MOCK_POISON") ? fail(cudaErrorAssert) : cudaSuccess; }

// Refuses a call if it is illegal during any capture that `disturbs` picks out, and invalidates that capture.
template <typename Predicate>
cudaError_t check_captures(const char* call, Predicate disturbs) {
  std::lock_guard lock(gpu().mutex);
  cudaError_t error = health();
  for (auto& [stream, capture] : gpu().captures) {
    if (!disturbs(stream, capture)) continue;
    capture.invalidated = true;
    note(stream, "illegal", call);
    error = fail(cudaErrorStreamCaptureUnsupported);
  }
  return error;
}

// For the calls that CUDA terms potentially unsafe: whether they are allowed depends on the capture modes.
inline cudaError_t check_unsafe(const char* call) {
  return check_captures(call, [](Stream, const Capture& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed) return false;
    const bool both_global = thread_mode == cudaStreamCaptureModeGlobal && capture.mode == thread_mode;
    return capture.thread == gettid() || both_global;
  });
}

// Work for a stream. A capturing stream only records it, which costs a later step nothing.
inline cudaError_t submit(Stream stream, const char* kind, const std::string& detail) {
  if (const auto error = health()) return error;
  std::lock_guard lock(gpu().mutex);
  const auto capture = gpu().captures.find(stream);
  if (capture == gpu().captures.end()) {
    note(stream, kind, detail);
  } else if (capture->second.invalidated) {
    return fail(cudaErrorStreamCaptureInvalidated);
  } else {
    note(stream, "recorded", kind + (" " + detail));
  }
  return cudaSuccess;
}

// Addresses for device memory have no access rights, so a host that reads them gets SIGSEGV.
inline void* map_range(size_t bytes, cudaMemoryType type) {
  const int rights = type == cudaMemoryTypeDevice ? PROT_NONE : PROT_READ | PROT_WRITE;
  void* start = mmap(nullptr, bytes ? bytes : 1, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  std::lock_guard lock(gpu().mutex);
  gpu().ranges[static_cast<char*>(start)] = {bytes, type};
  return start;
}

// Returns the range's size.
inline size_t unmap_range(void* start) {
  std::lock_guard lock(gpu().mutex);
  const auto range = gpu().ranges.extract(static_cast<char*>(start));
  if (!range) return 0;
  munmap(start, range.mapped().bytes);
  return range.mapped().bytes;
}

inline cudaMemoryType memory_type(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  std::lock_guard lock(gpu().mutex);
  auto range = gpu().ranges.upper_bound(address);
  if (range == gpu().ranges.begin()) return cudaMemoryTypeUnregistered;
  --range;
  return address < range->first + range->second.bytes ? range->second.type : cudaMemoryTypeUnregistered;
}

inline bool take_memory(size_t bytes) {
  std::lock_guard lock(gpu().mutex);
  if (gpu().used_bytes + bytes > gpu().total_bytes) return false;
  gpu().used_bytes += bytes;
  note(0, "allocate", std::to_string(bytes));
  return true;
}

inline void return_memory(size_t bytes) {
  std::lock_guard lock(gpu().mutex);
  gpu().used_bytes -= bytes;
  note(0, "free", std::to_string(bytes));
}

inline void memory_info(size_t* free_bytes, size_t* total_bytes) {
  std::lock_guard lock(gpu().mutex);
  *free_bytes = gpu().total_bytes - gpu().used_bytes;
  *total_bytes = gpu().total_bytes;
}

// The driver numbers its attributes as the runtime does.
inline int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return gpu().capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return gpu().capability % 10;
    case cudaDevAttrMultiProcessorCount: return 128;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxRegistersPerBlock: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 96 << 10;
    default: return 0;
  }
}

}  // namespace mock
