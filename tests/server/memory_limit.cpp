// Preloaded into a server, it shows it a cgroup's memory limit without changing any cgroup.

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

extern "C" int open64(const char* path, int flags, unsigned mode) {
    static const auto real = reinterpret_cast<int (*)(const char*, int, ...)>(dlsym(RTLD_NEXT, "open64"));
    const std::string_view name = path;
    const bool is_limit = name.starts_with("/sys/fs/cgroup/") && name.ends_with("/memory.max");
    return real(is_limit ? std::getenv("MEMORY_LIMIT_FILE") : path, flags, mode);
}
