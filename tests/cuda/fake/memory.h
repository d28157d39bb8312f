// The fake's device memory and pinned memory. What has not been written, or has been freed, reads as NaN.
#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <set>
#include <tuple>

#include "streams.h"

namespace fake {

inline const std::string CAP_KEY = "per_process_memory_fraction";

inline void scramble(void* data, size_t bytes) { memset(data, 0xff, bytes); }

inline void* scrambled_block(size_t bytes) {
  void* data = aligned_alloc(512, bytes);
  scramble(data, bytes);
  return data;
}

inline size_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }

// As in libtorch, a freed block goes at once to the next tensor of the same stream and graph pool.
// Blocks never go back to the system, so a stale pointer gives wrong numbers and not a crash.
class DeviceMemory final : public c10::DeviceAllocator {
 public:
  static DeviceMemory& get() {
    static auto* const instance = new DeviceMemory;
    return *instance;
  }

  c10::DataPtr allocate(size_t wanted) override {
    if (wanted == 0) return {nullptr, GPU};
    std::lock_guard lock(mutex);
    const Capture* capture = streams[current_stream].capture;
    const Kind kind = {capture ? capture->pool : NO_POOL, current_stream, rounded(wanted)};
    auto& spare = spare_[kind];
    if (kind.pool == NO_POOL || spare.empty()) reserve(kind.bytes);
    if (spare.empty()) spare.push_back(scrambled_block(kind.bytes));
    void* data = spare.back();
    spare.pop_back();
    live_[data] = kind;
    stats_.allocated_bytes[0].increase(kind.bytes);
    return {data, data, [](void* data) { get().release(data); }, GPU};
  }

  // A pool's blocks stay reserved for as long as a graph may write to them.
  void hold_pool(PoolId pool) { pools_.insert(pool); }

  void release_pool(PoolId pool) {
    pools_.erase(pools_.find(pool));
    if (pools_.contains(pool)) return;
    for (auto& [kind, spare] : spare_) {
      if (kind.pool != pool) continue;
      for (void* data : std::exchange(spare, {})) recycle(data, kind);
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    return stats_;
  }

  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    stats_.allocated_bytes[0].reset_peak();
    stats_.reserved_bytes[0].reset_peak();
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override { TORCH_CHECK(false, "the fake lacks recordStream"); }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    submit([=] { memcpy(target, source, bytes); });
  }

 private:
  struct Kind {
    PoolId pool;
    c10::StreamId stream;
    size_t bytes;
    auto operator<=>(const Kind&) const = default;
  };

  static size_t limit_bytes() {
    const std::string text = c10::CachingAllocator::getAllocatorSettings();
    const size_t at = text.rfind(CAP_KEY);
    size_t total_bytes = 0;
    cuDeviceTotalMem_v2(&total_bytes, 0);
    return at == text.npos ? total_bytes : total_bytes * atof(&text[at + CAP_KEY.size() + 1]);
  }

  void reserve(size_t bytes) {
    const bool is_crowded = !pools_.empty() && mock_switch("FAKE_CROWDED");
    const bool fits = !is_crowded && stats_.reserved_bytes[0].current + bytes <= limit_bytes();
    stats_.num_ooms += !fits;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    stats_.reserved_bytes[0].increase(bytes);
  }

  void release(void* data) {
    std::lock_guard lock(mutex);
    // As PyTorch 2.11 may. Tensors that an exception frees on its way out are beyond any caller's control.
    if (getenv("FAKE_ABORT_ON_FREE") && is_poisoned() && !std::uncaught_exceptions()) std::terminate();
    const Kind kind = live_.extract(data).mapped();
    stats_.allocated_bytes[0].decrease(kind.bytes);
    if (pools_.contains(kind.pool)) {
      spare_[kind].push_back(data);
    } else {
      recycle(data, kind);
    }
  }

  // The block's next owner could overwrite it at this point in its stream, so that is when it is scrambled.
  void recycle(void* data, Kind kind) {
    stats_.reserved_bytes[0].decrease(kind.bytes);
    streams[kind.stream].queue.push_back([=] { scramble(data, kind.bytes); });
    spare_[{NO_POOL, kind.stream, kind.bytes}].push_back(data);
  }

  std::map<void*, Kind> live_;
  std::map<Kind, std::vector<void*>> spare_;
  std::multiset<PoolId> pools_;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& get() {
    static auto* const instance = new PinnedMemory;
    return *instance;
  }

  c10::DataPtr allocate(size_t wanted) override {
    std::lock_guard lock(mutex);
    const size_t bytes = rounded(wanted + 1);
    void* data = scrambled_block(bytes);
    sizes_[data] = bytes;
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  bool holds(const void* address) const {
    std::lock_guard lock(mutex);
    auto block = sizes_.upper_bound(address);
    if (block == sizes_.begin()) return false;
    --block;
    return address < static_cast<const char*>(block->first) + block->second;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }

 private:
  // Never freed, since a graph may still copy to or from it.
  static void release(void* data) {
    std::lock_guard lock(mutex);
    scramble(data, get().sizes_.extract(data).mapped());
  }

  std::map<const void*, size_t> sizes_;
};

}  // namespace fake
