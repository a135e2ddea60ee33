// Picks an instruction set, shares a large buffer between threads, and merges their moments.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <mutex>
#include <system_error>
#include <thread>

#include "scan.h"

namespace debug_agent {
namespace {

constexpr std::size_t kChunk = 1 << 16;  // elements: what a thread takes at a time

struct InstructionSet {
  std::string_view name;
  Scan* scan;
};

const std::vector<InstructionSet>& available() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", scan_avx512});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", scan_avx2});
    }
#endif
    found.push_back({"baseline", scan_baseline});
    return found;
  }();
  return sets;
}

std::atomic<Scan*> chosen{available().front().scan};

// A sign, `exponent_bits` and a fraction, before the patterns that each format reserves.
float small_float(int bits, int exponent_bits, int bias) {
  const int fraction_bits = 7 - exponent_bits, one = 1 << fraction_bits;
  const int exponent = (bits & 0x7f) >> fraction_bits, fraction = bits & (one - 1);
  const float size = std::ldexp(float(exponent ? one + fraction : fraction),
                                std::max(exponent, 1) - bias - fraction_bits);
  return bits & 0x80 ? -size : size;
}

float byte_value(Dtype dtype, int bits) {
  const int size = bits & 0x7f;
  switch (dtype) {
    case Dtype::e4m3fn: return size == 0x7f ? NAN : small_float(bits, 4, 7);
    case Dtype::e4m3fnuz: return bits == 0x80 ? NAN : small_float(bits, 4, 8);
    case Dtype::e5m2: return size > 0x7c ? NAN : size == 0x7c ? INFINITY : small_float(bits, 5, 15);
    case Dtype::e5m2fnuz: return bits == 0x80 ? NAN : small_float(bits, 5, 16);
    case Dtype::e8m0fnu: return bits == 0xff ? NAN : std::ldexp(1.0f, bits - 127);
    case Dtype::i8: return std::int8_t(bits);
    case Dtype::boolean: return bits != 0;
    default: return bits;
  }
}

// PyTorch's OpenMP workers spin between ops, so threads of our own would compete with them for the
// cores. Where the process has loaded GNU OpenMP, we borrow its workers instead. They do not
// survive a fork.
using OpenMp = void(void (*)(void*), void*, unsigned, unsigned);

OpenMp* loaded_openmp() {
  static const pid_t owner = getpid();
  static OpenMp* const parallel = [] {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<OpenMp*>(library ? dlsym(library, "GOMP_parallel") : nullptr);
  }();
  return getpid() == owner ? parallel : nullptr;
}

// Runs `work`, which takes chunks until none is left, on as many threads as pay for themselves.
template <class Work>
void share(Work work, std::size_t chunks, int threads) {
  if (OpenMp* parallel = threads > 1 ? loaded_openmp() : nullptr) {
    // Always the whole team: libgomp ends and restarts workers when its size changes.
    return parallel([](void* w) { (*static_cast<Work*>(w))(); }, &work, threads, 0);
  }
  std::vector<std::thread> helpers;
  try {
    const std::size_t wanted = std::min<std::size_t>(std::max(threads, 1), chunks / 8);
    while (helpers.size() + 1 < wanted) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The process is at its thread limit; those we have will do.
  }
  work();
  for (auto& helper : helpers) helper.join();
}

PackedCells pack(const std::int64_t* cells, Dtype dtype) {
  PackedCells packed;
  const int first = dtype >= kFirstInteger ? kFloatCells : 0;
  for (int cell = 0; cell < kValueCells; ++cell) {
    if (cells[cell]) packed.push_back(cells[cell] << kCellBits | (first + cell));
  }
  return packed;
}

}  // namespace

void merge(Moments& into, const Moments& part) {
  into.nan += part.nan;
  into.inf += part.inf;
  into.zeros += part.zeros;
  into.checksum += part.checksum;
  if (!part.finite) return;
  const long double gap = part.mean - into.mean;
  const long double weight = static_cast<long double>(part.finite) / (into.finite + part.finite);
  into.m2 += part.m2 + gap * gap * into.finite * weight;
  into.mean += gap * weight;
  into.finite += part.finite;
  into.min = std::min(into.min, part.min);
  into.max = std::max(into.max, part.max);
}

const float* byte_values(Dtype dtype) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, std::size(kDtypes)> values;
    for (std::size_t type = 0; type < values.size(); ++type) {
      for (int bits = 0; bits < 256; ++bits) values[type][bits] = byte_value(Dtype(type), bits);
    }
    return values;
  }();
  return tables[int(dtype)].data();
}

Summary summarize(const void* data, std::size_t numel, Dtype dtype, bool checksum, int threads,
                  PackedCells* histogram) {
  Scan* const scan = chosen;
  Moments total;
  std::int64_t cells[kValueCells];
  if (histogram) std::fill_n(cells, kValueCells, 0);
  if (numel < 2 * kChunk) {
    scan(data, 0, numel, dtype, checksum, total, histogram ? cells : nullptr);
  } else {
    std::vector<Moments> parts((numel + kChunk - 1) / kChunk);
    std::atomic<std::size_t> next{0};
    std::mutex adding;
    const auto work = [&] {
      std::int64_t own[kValueCells];
      if (histogram) std::fill_n(own, kValueCells, 0);
      for (std::size_t i; (i = next++) < parts.size();) {
        Moments part;
        const std::size_t end = std::min(numel, (i + 1) * kChunk);
        scan(data, i * kChunk, end, dtype, checksum, part, histogram ? own : nullptr);
        parts[i] = part;
      }
      if (!histogram) return;
      const std::lock_guard lock(adding);
      for (int cell = 0; cell < kValueCells; ++cell) cells[cell] += own[cell];
    };
    share(work, parts.size(), threads);
    for (const Moments& part : parts) merge(total, part);
  }

  if (histogram) *histogram = pack(cells, dtype);
  const std::uint32_t flags = Summary::kMeasured | (checksum ? Summary::kHasChecksum : 0) |
                              (histogram ? Summary::kHasHistogram : 0);
  Summary out{std::int64_t(numel), total.nan, total.inf, total.zeros, NAN, NAN, NAN, NAN, NAN,
              total.checksum, flags};
  if (total.finite) {
    out.min = total.min;
    out.max = total.max;
    out.mean = total.mean;
    out.std = std::sqrt(total.m2 / total.finite);
    out.l2 = std::sqrt(total.m2 + total.mean * total.mean * total.finite);
  }
  return out;
}

std::vector<std::string_view> instruction_sets() {
  std::vector<std::string_view> names;
  for (const auto& set : available()) names.push_back(set.name);
  return names;
}

bool use_instruction_set(std::string_view name) {
  for (const auto& set : available()) {
    if (set.name == name) return chosen = set.scan, true;
  }
  return false;
}

}  // namespace debug_agent
