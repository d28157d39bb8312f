// What tch lacks: inference mode, AOTInductor packages, and a say in memory allocation.

#include "shim.h"

#include <ATen/Context.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/headeronly/version.h>

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <iostream>

namespace {

// In older releases a package that fails prints the cause to std::cerr, and the exception leaves it out.
constexpr bool PACKAGES_PRINT_ERRORS = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 15;
thread_local std::string printed;

// Passes std::cerr on, and keeps the start of what each thread wrote.
struct ErrorRecorder final : std::streambuf {
  std::streambuf* next = std::cerr.rdbuf();

  std::streamsize xsputn(const char* text, std::streamsize length) override {
    if (printed.size() < 4096) printed.append(text, length);
    return next->sputn(text, length);
  }

  int overflow(int code) override {
    const auto character = static_cast<char>(code);
    return code == EOF || xsputn(&character, 1) == 1 ? traits_type::not_eof(code) : EOF;
  }
};

std::vector<at::Tensor> copy_handles(const at::Tensor* const* tensors, size_t count) {
  std::vector<at::Tensor> list;
  list.reserve(count);
  for (size_t index = 0; index < count; ++index) list.push_back(*tensors[index]);
  return list;
}

std::vector<at::Tensor> take_handles(at::Tensor* const* tensors, size_t count) {
  std::vector<at::Tensor> list(count);
  for (size_t index = 0; index < count; ++index) std::swap(list[index], *tensors[index]);
  return list;
}

// Hands libtorch's CPU allocations to allocator.rs. oneDNN uses the raw interface, which needs a
// raw deleter and a context equal to the data.
struct HostAllocator final : c10::Allocator {
  void* (*acquire)(size_t);
  c10::DeleterFnPtr release;

  HostAllocator(void* (*acquire)(size_t), c10::DeleterFnPtr release) : acquire(acquire), release(release) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : acquire(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data || bytes == 0, "out of memory for a tensor of ", bytes, " bytes");
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

void flatten(const c10::IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTuple()) {
    for (const auto& element : value.toTupleRef().elements()) flatten(element, tensors);
  } else if (value.isList()) {
    for (const auto& element : value.toListRef()) flatten(element, tensors);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) flatten(entry.value(), tensors);
  } else {
    TORCH_CHECK(false, "expected the program to return tensors, got ", value.tagKind());
  }
}

// Rust reads an output's bytes, so they must be there, and be its values.
at::Tensor readable(const at::Tensor& output) {
  TORCH_CHECK(output.defined() && output.layout() == c10::kStrided && !output.is_nested() && !output.is_meta(),
              "expected the program to return dense tensors");
  // Autograd gives some derivatives that are zero everywhere no memory at all.
  if (output._is_zerotensor()) return output.clone(c10::MemoryFormat::Contiguous);
  return output.is_neg() ? output.resolve_neg().contiguous() : output.contiguous();
}

// Otherwise a package's runner records and waits on events, which no CUDA graph can capture.
constexpr bool RUN_SINGLE_THREADED = true;

struct Program {
  std::shared_ptr<torch::inductor::AOTIModelContainerRunner> package;
  std::optional<torch::jit::Method> forward;

  std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) {
    if (package) return package->boxed_run(std::move(inputs));
    std::vector<at::Tensor> outputs;
    flatten((*forward)({std::make_move_iterator(inputs.begin()), std::make_move_iterator(inputs.end())}), outputs);
    return outputs;
  }
};

// These two are as in shim.rs.
enum class Mode : int { Inference, NoGrad, Grad };

struct TrainingLayers {
  bool dropout;
  bool batch_norm;
};

thread_local TrainingLayers seen_training;

// Goes by the arguments' names, so it covers every variant of dropout, recurrent layers and attention.
std::unique_ptr<at::ObserverContext> note_training(const at::RecordFunction& call) {
  const auto schema = call.operator_schema();
  if (!schema || schema->arguments().size() > call.inputs().size()) return nullptr;
  // TorchScript passes its whole stack, with the operator's arguments on top.
  const auto inputs = call.inputs().slice(call.inputs().size() - schema->arguments().size());
  const auto argument = [&](std::string_view name) {
    const auto index = schema->argumentIndexWithName(name);
    return index ? inputs[*index] : c10::IValue();
  };
  const auto is_set = [&](std::string_view name) {
    const auto value = argument(name);
    if (value.isTensor()) return value.toTensor().defined();
    return value.isBool() ? value.toBool() : value.isDouble() && value.toDouble() > 0;
  };
  seen_training.dropout |= (is_set("train") && (is_set("p") || is_set("dropout"))) || is_set("dropout_p");
  seen_training.batch_norm |= is_set("training") && is_set("running_mean");
  return nullptr;
}

}  // namespace

// Null would mean success, so a failed allocation ends the process, as it does in Rust.
char* failure(const char* message) {
  char* copy = strdup(message);
  if (!copy) std::abort();
  return copy;
}

extern "C" {

const char* stepserve_torch_version() { return TORCH_VERSION; }

// What the calling thread wrote to std::cerr during its last load or run.
const char* stepserve_printed() { return printed.c_str(); }

void stepserve_configure(void* (*acquire)(size_t), c10::DeleterFnPtr release) {
  // Never freed: tensors in static storage may outlive any destructor of ours.
  c10::SetCPUAllocator(new HostAllocator(acquire, release), 1);
  if (PACKAGES_PRINT_ERRORS) std::cerr.rdbuf(new ErrorRecorder);
  // With profiling on, TorchScript recompiles on the second call at each new shape, long after warm-up.
  torch::jit::getProfilingMode() = false;
  // cuDNN's attention, the first choice on recent GPUs, does the same, and each step of text has a new shape.
  at::globalContext().setSDPUseCuDNN(false);
}

// at::set_num_threads would also rebuild a thread pool and empty oneDNN's cache, which is too slow
// between steps. Not every build has OpenMP or MKL.
void stepserve_use_threads(int threads) {
  static const auto openmp = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  static const auto mkl = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  if (openmp) openmp(threads);
  if (mkl) mkl(threads);
}

// libtorch unpacks a package itself, and compiles one that holds only source.
char* stepserve_load(const char* path, bool is_package, int gpu, void** loaded) {
  if (PACKAGES_PRINT_ERRORS) printed.clear();
  return guarded([&] {
    auto program = std::make_unique<Program>();
    if (is_package) {
      const auto loader = std::make_shared<torch::inductor::AOTIModelPackageLoader>(
          path, "model", RUN_SINGLE_THREADED, /*num_runners=*/1, static_cast<c10::DeviceIndex>(gpu));
      program->package = {loader, loader->get_runner()};
    } else {
      auto module = torch::jit::load(path, device_at(gpu));
      module.eval();
      program->forward = module.get_method("forward");
    }
    *loaded = program.release();
  });
}

// A package that unpack.rs has unpacked. `weights` is null if they are in the library.
char* stepserve_load_unpacked(const char* folder, const char* library, const char* weights, int gpu, void** loaded) {
  if (PACKAGES_PRINT_ERRORS) printed.clear();
  return guarded([&] {
    const auto device = device_at(gpu);
    const auto& runners = torch::inductor::getAOTIModelRunnerRegistry();
    const auto create = runners.find(c10::DeviceTypeName(device.type(), /*lower_case=*/true));
    TORCH_CHECK(create != runners.end(), "this PyTorch cannot run packages on ", device);
    auto program = std::make_unique<Program>();
    program->package = create->second(library, /*num_models=*/1, device.str(), folder, RUN_SINGLE_THREADED);
    if (weights) program->package->update_constant_buffer_from_blob(weights);
    *loaded = program.release();
  });
}

void stepserve_unload(void* program) { delete static_cast<Program*>(program); }

// Leaves `effects` alone for a package.
char* stepserve_effects(void* program, Effects* effects) {
  return guarded([&] {
    if (const auto& forward = static_cast<Program*>(program)->forward) *effects = effects_of(*forward->graph());
  });
}

char* stepserve_package_weights(void* program, size_t* bytes) {
  return guarded([&] {
    const auto& package = static_cast<Program*>(program)->package;
    if (!package) return;
    for (const auto& [name, constant] : package->extract_constants_map(/*use_inactive=*/false)) {
      if (constant.defined()) *bytes += constant.numel() * constant.element_size();
    }
  });
}

// Empties the handles in `inputs`, so that the program can free them early. Passes each output to `collect` as a
// new handle, contiguous and, unless it `keeps_graph`, detached, and says whether the caller alone has its memory.
char* stepserve_run(void* program, Mode mode, bool keeps_graph, at::Tensor* const* inputs, size_t count,
                    void (*collect)(void*, at::Tensor*, bool), void* collector) {
  if (PACKAGES_PRINT_ERRORS) printed.clear();
  return guarded([&] {
    // Both guards end with the call, and undo whatever the program did to this thread's modes.
    c10::InferenceMode inference(mode == Mode::Inference);
    c10::AutoGradMode grad(mode == Mode::Grad);
    auto outputs = static_cast<Program*>(program)->run(take_handles(inputs, count));
    for (auto& output : outputs) {
      if (output.defined() && output.requires_grad() && !keeps_graph) output = output.detach();
      output = readable(output);
    }
    c10::SmallVector<bool, 8> exclusive;
    for (const auto& output : outputs) exclusive.push_back(is_exclusive(output, outputs));
    for (size_t index = 0; index < outputs.size(); ++index) {
      collect(collector, new at::Tensor(std::move(outputs[index])), exclusive[index]);
    }
  });
}

uint64_t stepserve_observe_training() noexcept {
  seen_training = {};
  return at::addThreadLocalCallback(at::RecordFunctionCallback(note_training).needsInputs(true));
}

TrainingLayers stepserve_stop_observing(uint64_t observer) noexcept {
  at::removeCallback(observer);
  return seen_training;
}

// `release` is called with `owner` when the last tensor that uses the bytes has gone.
char* stepserve_borrow(const uint8_t* start, size_t bytes, void* owner, void (*release)(void*), at::Tensor** tensor) {
  return guarded([&] {
    const int64_t sizes[] = {static_cast<int64_t>(bytes)};
    auto maker = at::for_blob(const_cast<uint8_t*>(start), sizes);
    *tensor = new at::Tensor(maker.context(owner, release).options(at::TensorOptions(at::kByte)).make_tensor());
  });
}

char* stepserve_copy_each(const at::Tensor* const* targets, const at::Tensor* const* sources, size_t count) {
  return guarded([&] { at::_foreach_copy_(copy_handles(targets, count), copy_handles(sources, count)); });
}

}  // extern "C"
