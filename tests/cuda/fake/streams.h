// The fake's streams. Work waits in a queue until the host synchronises, which is as late as CUDA may run it.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

// From the mock.
extern "C" {
void mock_note(size_t stream, const char* kind, const char* detail);
void mock_hold_wait(size_t stream);
bool mock_switch(const char* variable);
int cudaPeekAtLastError();
int cuDeviceTotalMem_v2(size_t* bytes, int device);
}

namespace fake {

inline const c10::Device GPU(c10::kCUDA, 0);

// It holds addresses and no tensors, so memory that is freed too soon is not kept alive for it.
using Work = std::function<void()>;

using PoolId = std::pair<unsigned long long, unsigned long long>;
constexpr PoolId NO_POOL = {0, 0};

struct Capture {
  PoolId pool;
  std::vector<Work> work;
  bool invalidated = false;
};

struct Stream {
  std::vector<Work> queue;
  Capture* capture = nullptr;
};

// One lock guards the whole fake.
inline std::recursive_mutex mutex;
inline std::map<c10::StreamId, Stream> streams;
inline thread_local c10::StreamId current_stream = 0;

// What the first kernel to fail said. As on a GPU, nothing works after that.
inline std::string poison;

inline bool is_poisoned() { return !poison.empty() || cudaPeekAtLastError() != 0; }

inline void check_health() { TORCH_CHECK(!is_poisoned(), "CUDA error: device-side assert triggered\n", poison); }

inline void check_whole(const Capture& capture) {
  TORCH_CHECK(!capture.invalidated, "CUDA error: operation failed due to a previous error during capture");
}

inline void submit(Work work) {
  std::lock_guard lock(mutex);
  check_health();
  Stream& stream = streams[current_stream];
  if (stream.capture) check_whole(*stream.capture);
  (stream.capture ? stream.capture->work : stream.queue).push_back(std::move(work));
}

inline void synchronize(c10::StreamId id) {
  std::lock_guard lock(mutex);
  Stream& stream = streams[id];
  if (stream.capture) {
    stream.capture->invalidated = true;
    mock_note(id, "illegal", "synchronize");
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
  }
  mock_note(id, "synchronize", "stream");
  c10::InferenceMode no_autograd;
  try {
    for (const Work& work : std::exchange(stream.queue, {})) work();
  } catch (const c10::Error& error) {
    poison = error.what_without_backtrace();
  }
  check_health();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream handle(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, GPU, id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return GPU; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return handle(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return handle(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<c10::StreamId> count = 0;
    return handle(++count);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return handle(std::exchange(current_stream, stream.id()));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    mock_hold_wait(stream.id());
    synchronize(stream.id());
  }

  void synchronizeDevice(const c10::DeviceIndex) const override {
    std::lock_guard lock(mutex);
    for (const auto& entry : streams) synchronize(entry.first);
  }
};

}  // namespace fake
