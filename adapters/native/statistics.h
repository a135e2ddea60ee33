// The statistics kernel: every figure of a `stats` row from one read of a dense buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace debug_agent {

// In the order of kDtypes.
enum class Dtype : int {
  f64, f32, f16, bf16, e4m3fn, e4m3fnuz, e5m2, e5m2fnuz, e8m0fnu,
  i64, i32, i16, i8, u64, u32, u16, u8, boolean,
};

struct DtypeInfo {
  const char* name;
  std::size_t size;
  int dlpack_code;
};

inline constexpr DtypeInfo kDtypes[] = {
    {"float64", 8, 2}, {"float32", 4, 2}, {"float16", 2, 2}, {"bfloat16", 2, 4},
    {"float8_e4m3fn", 1, 10}, {"float8_e4m3fnuz", 1, 11}, {"float8_e5m2", 1, 12},
    {"float8_e5m2fnuz", 1, 13}, {"float8_e8m0fnu", 1, 14},
    {"int64", 8, 0}, {"int32", 4, 0}, {"int16", 2, 0}, {"int8", 1, 0},
    {"uint64", 8, 1}, {"uint32", 4, 1}, {"uint16", 2, 1}, {"uint8", 1, 1}, {"bool", 1, 6},
};

// Goes on the wire as it is: protos/summary.py reads the same layout.
struct Summary {
  static constexpr std::uint32_t kMeasured = 1, kHasChecksum = 2, kHasHistogram = 4;

  std::int64_t numel, nan, inf, zeros;
  double min, max, mean, std, l2;  // of the finite values; NaN when there are none
  std::uint32_t checksum, flags;
};
static_assert(sizeof(Summary) == 80);

// protos/histogram.py explains the cells, and how those that are not empty are packed.
inline constexpr int kFloatCells = 512, kValues = 512, kValueCells = kValues + 2, kCellBits = 16;
using PackedCells = std::vector<std::int64_t>;

inline constexpr Dtype kFirstInteger = Dtype::i64;

// Uses up to `threads` threads on a large buffer. The result does not depend on their number.
Summary summarize(const void* data, std::size_t numel, Dtype dtype, bool checksum, int threads,
                  PackedCells* histogram = nullptr);

// The instruction sets that this processor can run, best first. The best is used by default.
std::vector<std::string_view> instruction_sets();
bool use_instruction_set(std::string_view name);

}  // namespace debug_agent
