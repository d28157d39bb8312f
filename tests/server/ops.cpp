// Custom operators for the tests. Only light headers: <torch/torch.h> would triple the compile time.
#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <unistd.h>

#include <cstdio>
#include <string>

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

}  // namespace

TORCH_LIBRARY(testing, library) {
  library.def("triple", &triple);
  library.def("pass_gate", &pass_gate);
}
