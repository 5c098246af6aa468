// What the stub's parts share with each other, and with Python through `tests/support/stub/library.py`.
#pragma once

#include <cstdlib>

extern "C" {

struct Counts {
  long kernels, matmuls, waits, transfers, splits;
};

extern Counts stub_counts;
}

// Without values no large copy is made and NCCL has no peers, so a real model's sizes cost no memory.
inline const bool has_values = std::getenv("STUB_MAILBOX") != nullptr;
