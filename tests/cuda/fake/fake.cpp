// Stands in for libtorch_cuda.so: tensors say that they are on a GPU, and the CPU's kernels compute them.
//
// Its parts are headers, so that libtorch's own are compiled only once. The mock serves as its driver.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "operators.h"

enum cudaStreamCaptureMode : int;

namespace at::cuda {

// The members of libtorch's class that the server finds by their mangled names.
struct CUDAGraph {
  explicit CUDAGraph(bool keep_graph);
  ~CUDAGraph();
  void capture_begin(fake::PoolId pool, cudaStreamCaptureMode mode);
  void capture_end();
  void replay();
  fake::PoolId pool();

 private:
  // Shared with queued replays, which outlive the graph as they do in CUDA.
  std::shared_ptr<fake::Capture> capture_;
  bool ready_ = false;
};

CUDAGraph::CUDAGraph(bool) {}

CUDAGraph::~CUDAGraph() {
  std::lock_guard lock(fake::mutex);
  if (!capture_) return;
  fake::DeviceMemory::get().release_pool(capture_->pool);
  // A capture that was never ended leaves its stream capturing for good.
  static fake::Capture abandoned = {fake::NO_POOL, {}, true};
  for (auto& entry : fake::streams) {
    if (entry.second.capture == capture_.get()) entry.second.capture = &abandoned;
  }
}

void CUDAGraph::capture_begin(fake::PoolId pool, cudaStreamCaptureMode) {
  static unsigned long long own_pools = 0;
  std::lock_guard lock(fake::mutex);
  fake::Stream& stream = fake::streams[fake::current_stream];
  TORCH_CHECK(fake::current_stream != 0, "CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!capture_ && !stream.capture, "this graph or this stream already has a capture");
  TORCH_CHECK(!mock_switch("FAKE_REFUSE_CAPTURES"), "CUDA error: this device cannot capture");
  capture_ = std::make_shared<fake::Capture>();
  capture_->pool = pool == fake::NO_POOL ? fake::PoolId(++own_pools, 0) : pool;
  fake::DeviceMemory::get().hold_pool(capture_->pool);
  stream.capture = capture_.get();
  mock_note(fake::current_stream, "capture", "begin");
}

void CUDAGraph::capture_end() {
  std::lock_guard lock(fake::mutex);
  fake::Stream& stream = fake::streams[fake::current_stream];
  TORCH_CHECK(capture_ && stream.capture == capture_.get(), "Capture must end on the same stream it began on.");
  stream.capture = nullptr;
  mock_note(fake::current_stream, "capture", capture_->invalidated ? "invalidated" : "end");
  fake::check_whole(*capture_);
  ready_ = true;
}

void CUDAGraph::replay() {
  TORCH_CHECK(ready_, "Called CUDAGraph::replay without a preceding successful capture.");
  mock_note(fake::current_stream, "replay", "");
  if (mock_switch("FAKE_LOSE_REPLAYS")) return;
  fake::submit([capture = capture_] {
    for (const fake::Work& work : capture->work) work();
  });
}

fake::PoolId CUDAGraph::pool() {
  TORCH_CHECK(ready_, "Called CUDAGraph::pool() without a preceding successful capture.");
  return capture_->pool;
}

}  // namespace at::cuda

namespace at {
namespace {

// libtorch looks for this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  int getNumGPUs() const override { return 1; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  bool isPinnedPtr(const void* data) const override { return fake::PinnedMemory::get().holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &fake::PinnedMemory::get(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, fake::Guard)
// libtorch refuses an allocator setting that no device has claimed.
const c10::CachingAllocator::DeviceConfigParserHookRegistry settings([](const std::string&) {}, {fake::CAP_KEY});
const c10::AllocatorRegisterer<kCUDA> allocator(&fake::DeviceMemory::get());

}  // namespace
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", fake::empty);
  library.impl("empty_strided", fake::empty_strided);
  library.impl("resize_", fake::resize);
  library.impl("copy_", fake::copy);
  // Given CUDA tensors, these would call fused kernels that the CPU lacks.
  for (const char* name : {"gru_cell", "lstm_cell", "gru.input", "lstm.input"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<fake::run_late>());
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fake::any_operator>());
}
