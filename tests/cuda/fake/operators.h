// The fake's operators: the CPU's kernels, run late on the addresses that they were given.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace fake {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

constexpr c10::DispatchKeySet ON_GPU(c10::DispatchKey::CUDA), ON_CPU(c10::DispatchKey::CPU);

inline size_t span_bytes(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// A CPU tensor over the same addresses, which does not own them.
inline Tensor borrow(const Tensor& tensor) {
  c10::DataPtr data(const_cast<void*>(tensor.const_data_ptr()), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), span_bytes(tensor), std::move(data));
  c10::InferenceMode no_autograd;
  auto borrowed = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), ON_CPU, tensor.dtype());
  borrowed.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  borrowed._set_neg(tensor.is_neg());
  borrowed._set_conj(tensor.is_conj());
  return borrowed;
}

inline Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &DeviceMemory::get(), ON_GPU, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &DeviceMemory::get(), ON_GPU, c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  const c10::Storage& storage = tensor.storage();
  const size_t bytes = tensor.storage_offset() * tensor.itemsize() + span_bytes(tensor);
  if (tensor.numel() > 0 && bytes > storage.nbytes()) {
    c10::DataPtr larger = DeviceMemory::get().allocate(bytes);
    if (storage.nbytes() > 0) DeviceMemory::get().copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return tensor;
}

// The host goes on without waiting only if its side is pinned and laid out as the device's is.
inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  const Tensor expanded = source.expand(target.sizes());
  if (target.numel() == 0) return target;
  std::lock_guard lock(mutex);
  const Tensor& host = target.is_cpu() ? target : source;
  const bool pinned = host.is_cpu() && PinnedMemory::get().holds(host.const_data_ptr());
  submit([to = borrow(target), from = borrow(expanded)] { to.copy_(from); });
  if (!host.is_cpu()) return target;
  if (pinned && non_blocking && host.is_non_overlapping_and_dense()) {
    // libtorch too keeps a pinned block from its next owner until the stream has passed this point.
    streams[current_stream].queue.push_back([kept = host.storage()] {});
  } else {
    synchronize(current_stream);
  }
  return target;
}

// `value`, with `change` applied to each tensor in it.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) map_tensors(value, [&](const Tensor& one) { return found.emplace_back(one); });
  return found;
}

inline Stack map_all(const Stack& values, const std::function<Tensor(const Tensor&)>& change) {
  Stack changed;
  for (const IValue& value : values) changed.push_back(map_tensors(value, change));
  return changed;
}

// Whether the host needs the arguments' values, for a number or a shape, before it can go on.
inline bool reads_on_host(const c10::OperatorHandle& op, const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (!argument.isOptionalTensorList()) continue;
    for (const Tensor& index : tensors_in(argument)) {
      if (index.is_cpu() || index.scalar_type() == at::kBool) return true;
    }
    return false;
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

inline void check_devices(const c10::OperatorHandle& op, const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isOptionalTensorList()) continue;
    for (const Tensor& tensor : tensors_in(argument)) {
      TORCH_CHECK(tensor.is_cuda() || tensor.dim() == 0, "Expected all tensors to be on the same device in ",
                  op.schema().name());
    }
  }
}

enum class Contents { Real, Zeros, Ones };

// A run on scratch tensors, which shows the shapes of what the operator returns and of what it resizes.
struct Trial {
  Stack arguments, results;

  Trial(const c10::OperatorHandle& op, const Stack& real, Contents contents) {
    c10::InferenceMode no_autograd;
    results = arguments = map_all(real, [&](const Tensor& tensor) {
      if (tensor.is_cpu()) return tensor;
      Tensor scratch = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      if (tensor.numel() == 0) return scratch;
      if (contents != Contents::Real) return scratch.fill_(contents == Contents::Ones);
      memcpy(scratch.data_ptr(), tensor.const_data_ptr(), span_bytes(tensor));
      return scratch;
    });
    op.callBoxed(results);
  }
};

inline Trial try_out(const c10::OperatorHandle& op, const Stack& arguments) {
  if (reads_on_host(op, arguments)) {
    synchronize(current_stream);
    return Trial(op, arguments, Contents::Real);
  }
  try {
    return Trial(op, arguments, Contents::Zeros);
  } catch (const c10::Error&) {
    // Zeros make good indices, but bad divisors.
    return Trial(op, arguments, Contents::Ones);
  }
}

inline void run_late(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  check_devices(op, arguments);
  const Trial trial = try_out(op, arguments);

  const auto given = tensors_in(arguments), scratch = tensors_in(trial.arguments);
  for (size_t index = 0; index < given.size(); ++index) resize(given[index], scratch[index].sizes(), {});
  const Stack results = map_all(trial.results, [&](const Tensor& result) {
    for (size_t index = 0; index < given.size(); ++index) {
      if (result.is_same(scratch[index])) return given[index];
    }
    return empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
  });

  // A launch takes a host scalar by value. Nothing writes to a wrapped number, whose copy would promote differently.
  const Stack inputs = map_all(arguments, [](const Tensor& tensor) {
    if (tensor.is_cuda()) return borrow(tensor);
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  });
  submit([op, inputs, targets = tensors_in(map_all(results, borrow))] {
    Stack values = inputs;
    op.callBoxed(values);
    const auto made = tensors_in(values);
    for (size_t index = 0; index < made.size(); ++index) {
      if (made[index].const_data_ptr() != targets[index].const_data_ptr()) targets[index].copy_(made[index]);
    }
  });
  stack->insert(stack->end(), results.begin(), results.end());
}

inline void any_operator(const c10::OperatorHandle& op, Stack* stack) {
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  // Making a view touches no memory, so the CPU's kernel serves for any device.
  if ((alias && !alias->isWrite()) || op.schema().name() == "aten::set_") {
    op.redispatchBoxed(ON_CPU, stack);
  } else {
    run_late(op, stack);
  }
}

}  // namespace fake
