// valgrind's client requests, which are macros. Built without its headers, these do nothing.

#include <cstddef>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND false
#define VALGRIND_MAKE_MEM_NOACCESS(start, bytes) ((void)start, bytes)
#define VALGRIND_MAKE_MEM_UNDEFINED VALGRIND_MAKE_MEM_NOACCESS
#define VALGRIND_MAKE_MEM_DEFINED VALGRIND_MAKE_MEM_NOACCESS
#endif

extern "C" {

bool stepserve_memcheck_is_running() { return RUNNING_ON_VALGRIND; }

void stepserve_memcheck_forbid(const void* start, size_t bytes) { (void)VALGRIND_MAKE_MEM_NOACCESS(start, bytes); }

void stepserve_memcheck_allow_unwritten(const void* start, size_t bytes) {
  (void)VALGRIND_MAKE_MEM_UNDEFINED(start, bytes);
}

void stepserve_memcheck_allow(const void* start, size_t bytes) { (void)VALGRIND_MAKE_MEM_DEFINED(start, bytes); }

}  // extern "C"
