// Custom operators for the tests. Only light headers: <torch/torch.h> would triple the compile time.
#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

namespace {

at::Tensor triple(const at::Tensor& x) { return x.mul(3); }

// Notes the ticket in the folder's journal, then waits for as long as a file of that name exists.
int64_t pass_gate(std::string folder, int64_t ticket) {
  const std::string name = std::to_string(ticket);
  if (FILE* journal = std::fopen((folder + "/journal").c_str(), "a")) {
    std::fputs((name + "\n").c_str(), journal);
    std::fclose(journal);
  }
  while (access((folder + "/" + name).c_str(), F_OK) == 0) usleep(2000);
  return ticket;
}

int64_t recurse(int64_t depth) {
  volatile int64_t frame[64] = {depth};
  return depth < 0 ? 0 : recurse(depth + 1) + frame[0];
}

// Ends the process in one of four ways, numbered from 2, since a warm-up may pass 0 or 1.
int64_t crash(int64_t way) {
  const auto write_to_null = [] { *static_cast<volatile int*>(nullptr) = 1; };
  if (way == 2) write_to_null();
  if (way == 3) std::abort();
  if (way == 4) std::thread(write_to_null).join();
  return way == 5 ? recurse(0) : way;
}

}  // namespace

TORCH_LIBRARY(testing, library) {
  library.def("triple", &triple);
  library.def("crash", &crash);
  library.def("pass_gate", &pass_gate);
}
