// What statistics.cc asks of each instruction set's build of scan.cc.
#pragma once

#include "statistics.h"

namespace debug_agent {

// Moments of a part of a buffer. The squares of large doubles need long double's range.
struct Moments {
  std::int64_t finite = 0, nan = 0, inf = 0, zeros = 0;
  double min = __builtin_inf(), max = -__builtin_inf();
  long double mean = 0, m2 = 0;  // m2 is the sum of squared distances from the mean
  std::uint32_t checksum = 0;
};

void merge(Moments& into, const Moments& part);

// The value of each bit pattern of a one-byte type.
const float* byte_values(Dtype dtype);

// Adds elements [begin, end) of `data` to `into`, and to a histogram's `cells` unless null.
using Scan = void(const void* data, std::size_t begin, std::size_t end, Dtype dtype, bool checksum,
                  Moments& into, std::int64_t* cells);
Scan scan_baseline, scan_avx2, scan_avx512;

}  // namespace debug_agent
