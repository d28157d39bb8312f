// Streams, pinned memory and graphs, through libtorch's device-generic headers, so that a build needs no CUDA.

#include "shim.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/headeronly/version.h>

#include <dlfcn.h>

namespace {

template <typename Function>
Function* find(const char* symbol) {
  void* address = dlsym(RTLD_DEFAULT, symbol);
  TORCH_CHECK(address, "this PyTorch lacks ", symbol);
  return reinterpret_cast<Function*>(address);
}

// A mode of capture in which other threads, such as a loader's, may go on using the GPU.
constexpr int THREAD_LOCAL_MODE = 1;
// In older releases a capture that fails leaves the allocators and the random generator waiting for its end.
constexpr bool FAILED_CAPTURES_LINGER = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 15;

// at::cuda::CUDAGraph, whose header needs CUDA's. Its methods are called as the C++ ABI calls them.
class Graph {
 public:
  Graph() { find<void(void*, bool)>("_ZN2at4cuda9CUDAGraphC1Eb")(object, /*keep_graph=*/false); }
  Graph(const Graph&) = delete;
  ~Graph() { destroy(object); }

  void begin(uint64_t pool) {
    using PoolId = std::pair<unsigned long long, unsigned long long>;
    find<void(void*, PoolId, int)>("_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode")(
        object, {0, pool}, THREAD_LOCAL_MODE);
  }

  void end() {
    const auto end_capture = find<void(void*)>("_ZN2at4cuda9CUDAGraph11capture_endEv");
    try {
      end_capture(object);
    } catch (...) {
      if (FAILED_CAPTURES_LINGER) {
        // So it is given an empty capture to end.
        const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
        void* stream = cuda.getStream(cuda.getDevice()).native_handle();
        if (find<int(void*, int)>("cudaStreamBeginCapture")(stream, THREAD_LOCAL_MODE) == 0) end_capture(object);
      }
      throw;
    }
  }

  void replay() { launch(object); }

 private:
  void (*destroy)(void*) = find<void(void*)>("_ZN2at4cuda9CUDAGraphD1Ev");
  void (*launch)(void*) = find<void(void*)>("_ZN2at4cuda9CUDAGraph6replayEv");
  // Several times the size of the class in any supported release.
  alignas(64) char object[4096];
};

}  // namespace

extern "C" {

char* stepserve_gpu_configure_allocator(const char* settings) {
  return guarded([&] { c10::CachingAllocator::setAllocatorSettings(settings); });
}

char* stepserve_gpu_select(int gpu) {
  return guarded([&] { at::accelerator::setDeviceIndex(device_at(gpu).index()); });
}

// The same two streams are always used. Fresh ones from libtorch's pool would repeat once it wraps around, and cuBLAS
// keeps a workspace for each stream that it has seen.
char* stepserve_gpu_use_stream(int gpu, bool is_worker) {
  return guarded([&] {
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    static const c10::Stream streams[] = {cuda.getStreamFromGlobalPool(device_at(gpu)),
                                          cuda.getStreamFromGlobalPool(device_at(gpu))};
    cuda.exchangeStream(streams[is_worker]);
  });
}

char* stepserve_gpu_stream(int gpu, void** stream) {
  return guarded([&] { *stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device_at(gpu)).native_handle(); });
}

char* stepserve_gpu_synchronize(int gpu) {
  return guarded([&] { c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device_at(gpu)).synchronize(); });
}

// libtorch caches pinned blocks, and reuses one only after the copies that were queued on it have run.
char* stepserve_gpu_pinned(size_t bytes, at::Tensor** tensor) {
  return guarded([&] {
    const auto options = at::TensorOptions(at::kByte).pinned_memory(true);
    *tensor = new at::Tensor(at::empty({static_cast<int64_t>(bytes)}, options));
  });
}

char* stepserve_queue_copy(const at::Tensor* target, const at::Tensor* source) {
  return guarded([&] { target->copy_(*source, /*non_blocking=*/true); });
}

char* stepserve_graph_begin(uint64_t pool, void** begun) {
  return guarded([&] {
    auto graph = std::make_unique<Graph>();
    graph->begin(pool);
    *begun = graph.release();
  });
}

char* stepserve_graph_end(void* graph) {
  return guarded([&] { static_cast<Graph*>(graph)->end(); });
}

char* stepserve_graph_replay(void* graph) {
  return guarded([&] { static_cast<Graph*>(graph)->replay(); });
}

void stepserve_graph_free(void* graph) { delete static_cast<Graph*>(graph); }

void stepserve_gpu_avoid_cudnn_attention() { at::globalContext().setSDPUseCuDNN(false); }

char* stepserve_gpu_empty_cache() {
  return guarded([] { at::accelerator::emptyCache(); });
}

char* stepserve_gpu_reset_peak(int gpu) {
  return guarded([&] { at::accelerator::resetPeakStats(device_at(gpu).index()); });
}

// Active, peak and reserved bytes, then the number of refused allocations.
char* stepserve_gpu_memory(int gpu, int64_t figures[4]) {
  return guarded([&] {
    const auto stats = at::accelerator::getDeviceStats(device_at(gpu).index());
    const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    figures[0] = stats.allocated_bytes[all].current;
    figures[1] = stats.allocated_bytes[all].peak;
    figures[2] = stats.reserved_bytes[all].current;
    figures[3] = stats.num_ooms;
  });
}

}  // extern "C"
