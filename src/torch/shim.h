// What the shim's files share. No exception leaves them: a function that can fail returns null, or a message to free().

#pragma once

#include <ATen/core/Tensor.h>

namespace torch::jit {
struct Graph;
}

// `gpu` is a GPU's index, or -1 for the CPU.
inline c10::Device device_at(int gpu) {
  return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
}

char* failure(const char* message);

template <typename Body>
char* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    return failure(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return failure(error.what());
  } catch (...) {
    return failure("unknown C++ exception");
  }
}

// As in shim.rs.
struct Effects {
  bool writes_inputs;
  bool changes_attributes;
};

// In aliasing.cpp.
Effects effects_of(torch::jit::Graph& forward);
bool is_exclusive(const at::Tensor& output, const std::vector<at::Tensor>& outputs);
