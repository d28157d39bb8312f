// Settings that libtorch and its libraries take only from environment variables.
//
// setenv cannot give them. libgomp reads its own before main begins, and later on other threads may be
// reading the environment. But every library calls the executable's getenv in place of libc's.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <cstring>
#include <string_view>

namespace {

// How long an OpenMP thread looks for work before it sleeps. It covers the gaps within and between small steps,
// since waking a thread can cost as much as one. libgomp's own count lasts for whole time slices, which threads
// that share a core take from each other. worker/thread_policy.rs deals with what is left of that.
constexpr std::chrono::nanoseconds SPIN_TIME = std::chrono::microseconds(400);
constexpr long FEWEST_SPINS = 2'000, MOST_SPINS = 100'000;

// libgomp takes a count of pauses, and one pause lasts ten times as long on some processors as on others.
long spins_in(std::chrono::nanoseconds time) {
  constexpr long SAMPLE = 200;
  auto shortest = time;
  for (int round = 0; round < 5; ++round) {
    const auto began = std::chrono::steady_clock::now();
    for (long spin = 0; spin < SAMPLE; ++spin) {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    shortest = std::min(shortest, std::chrono::steady_clock::now() - began);
  }
  return std::clamp(time.count() * SAMPLE / (shortest.count() + 1), FEWEST_SPINS, MOST_SPINS);
}

const char* spin_count() {
  static char digits[24];
  [[maybe_unused]] static const auto written = std::to_chars(digits, std::end(digits), spins_in(SPIN_TIME));
  return digits;
}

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
  if (name == "GOMP_SPINCOUNT" && !inherited(name) && !inherited("OMP_WAIT_POLICY")) return spin_count();
  return inherited(name);
}

}  // namespace

extern "C" {

char* getenv(const char* name) noexcept { return const_cast<char*>(value_of(name)); }

void stepserve_set_cuda_allocator(const char* settings) { cuda_allocator_settings = settings; }

}  // extern "C"
