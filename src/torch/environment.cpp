// Settings that libtorch and its libraries take only from environment variables.
//
// setenv cannot give them. libgomp reads its own before main begins, and later on other threads may be
// reading the environment. But every library calls the executable's getenv in place of libc's.

#include <unistd.h>

#include <atomic>
#include <cstring>
#include <string_view>

namespace {

// How many times an OpenMP thread looks for its partners before it sleeps. With libgomp's 300,000, one that
// shares a core with them spends its whole time slice waiting. docs/kernels.md has the measurements.
constexpr const char* SPIN_COUNT = "1000";

std::atomic<const char*> cuda_allocator_settings;

const char* inherited(std::string_view name) {
  for (char** entry = environ; entry && *entry; ++entry) {
    const char* text = *entry;
    if (strncmp(text, name.data(), name.size()) == 0 && text[name.size()] == '=') return text + name.size() + 1;
  }
  return nullptr;
}

const char* value_of(std::string_view name) {
  // Otherwise a package given the wrong shape or type reads out of bounds.
  if (name == "AOTI_RUNTIME_CHECK_INPUTS") return "1";
  if (name == "PYTORCH_CUDA_ALLOC_CONF" && cuda_allocator_settings) return cuda_allocator_settings;
  if (name == "GOMP_SPINCOUNT" && !inherited(name) && !inherited("OMP_WAIT_POLICY")) return SPIN_COUNT;
  return inherited(name);
}

}  // namespace

extern "C" {

char* getenv(const char* name) noexcept { return const_cast<char*>(value_of(name)); }

void stepserve_set_cuda_allocator(const char* settings) { cuda_allocator_settings = settings; }

}  // extern "C"
