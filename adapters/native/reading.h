// The record that every back end writes for a measured tensor.
#pragma once

#include <chrono>

#include "statistics.h"

namespace debug_agent {

// protos/readings.py declares the same layout, and explains each field.
struct Reading {
  std::int32_t slot, layout, gate, stored;
  std::int64_t call, seq, time;
  Summary summary;
};
static_assert(sizeof(Reading) == 40 + sizeof(Summary));

inline std::int64_t unix_nanoseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

}  // namespace debug_agent
