// Gives libgomp a default for GOMP_SPINCOUNT, by defining the getenv that it calls.
//
// libgomp has no call for this setting, and reads the variable before main, so setenv comes too late. Setting it from
// .preinit_array fails too, since libc then restores the first environment. Executing the binary again would work, but
// adds a tenth to its start-up time and loses tools such as valgrind.

#include <unistd.h>

#include <algorithm>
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

const char* inherited(std::string_view name) {
  for (char** entry = environ; entry && *entry; ++entry) {
    const char* text = *entry;
    if (strncmp(text, name.data(), name.size()) == 0 && text[name.size()] == '=') return text + name.size() + 1;
  }
  return nullptr;
}

}  // namespace

extern "C" bool stepserve_spinning_is_set_by_user() {
  return inherited("GOMP_SPINCOUNT") || inherited("OMP_WAIT_POLICY");
}

extern "C" char* getenv(const char* name) noexcept {
  const bool is_ours = strcmp(name, "GOMP_SPINCOUNT") == 0 && !stepserve_spinning_is_set_by_user();
  return const_cast<char*>(is_ours ? spin_count() : inherited(name));
}
