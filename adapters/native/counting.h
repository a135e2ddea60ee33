// Counts one block, which the statistics have just brought into the cache, into a histogram's
// cells. Only for scan.cc.
//
// Adding to a cell in memory takes several cycles for each element. But a block's floats crowd into
// the few powers of two below its largest. So each float becomes a one-byte code, which says how
// far below that it is, and 16 codes at a time are counted in vector registers.
#pragma once

#include "scan.h"
#include "vectors.h"

namespace debug_agent {
namespace {

template <class T>
int cell_of_value(T value) {
  return value >= kValues ? kValues + 1 : std::int64_t(value) < 0 ? 0 : int(value) + 1;
}

// A float's cell is its level, plus kNegative if it is negative. Zero has the level -1.
constexpr int kNegative = kFloatCells / 2, kTopLevel = kNegative - 2;

int level_of(double x) {
  const std::int64_t size = load<std::int64_t>(&x) & 0x7fffffffffffffff;
  return size ? kMin(kMax(int((size - 1) >> 52) - (1023 - 127), 0), kTopLevel) : -1;
}

// Counts the finite values whose level is at most `highest`, one by one. Returns how many.
template <class Format>
[[gnu::noinline]] size_t count_each(Format read, const typename Format::Element* p, size_t n,
                                    int highest, std::int64_t* cells) {
  using V = decltype(read(p));
  size_t counted = 0;
  const auto count = [&](V values) {
#pragma GCC unroll 1
    for (size_t j = 0; j < kLanes<V>; ++j) {
      const double x = values[j];
      const int level = level_of(x);
      if (x == 0 || x - x != 0 || level > highest) continue;
      ++cells[level + (x < 0) * kNegative];
      ++counted;
    }
  };
  const size_t whole = n - n % kLanes<V>;
  for (size_t i = 0; i < whole; i += kLanes<V>) count(read(p + i));
  typename Format::Element tail[kLanes<V>] = {};
  __builtin_memcpy(tail, p + whole, (n - whole) * sizeof *p);
  V last = read(tail);
  for (size_t j = n - whole; j < kLanes<V>; ++j) last[j] = 0;  // float8_e8m0 has no zero to pad with
  count(last);
  return counted;
}

#if VECTOR_BYTES > 16

using Bytes = Vector<std::uint8_t, VECTOR_BYTES>;

#if VECTOR_BYTES == 64
Bytes narrow(Halves a, Halves b) { return Bytes(_mm512_packus_epi16(__m512i(a), __m512i(b))); }
Bytes add_saturating(Bytes a, Bytes b) { return Bytes(_mm512_adds_epu8(__m512i(a), __m512i(b))); }
Bytes look_up(Bytes table, Bytes at) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(at)));
}
std::uint64_t lanes_with(Bytes x, int bit) {
  return _mm512_test_epi8_mask(__m512i(x), _mm512_set1_epi8(char(1 << bit)));
}
std::uint64_t lanes_below(Bytes x, int limit) {
  return _mm512_cmplt_epu8_mask(__m512i(x), _mm512_set1_epi8(char(limit)));
}
// Adds `a` and `b` to `sum`, bit by bit, and returns the carries.
Bytes add_bits(Bytes& sum, Bytes a, Bytes b) {
  sum = Bytes(_mm512_ternarylogic_epi32(__m512i(sum), __m512i(a), __m512i(b), 0x96));
  return Bytes(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(sum), 0xd4));
}
#else
Bytes narrow(Halves a, Halves b) { return Bytes(_mm256_packus_epi16(__m256i(a), __m256i(b))); }
Bytes add_saturating(Bytes a, Bytes b) { return Bytes(_mm256_adds_epu8(__m256i(a), __m256i(b))); }
Bytes look_up(Bytes table, Bytes at) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(at)));
}
std::uint64_t lanes_with(Bytes x, int bit) {
  return uint32_t(_mm256_movemask_epi8(__m256i(Halves(x) << (7 - bit))));
}
std::uint64_t lanes_below(Bytes x, int limit) {
  return uint32_t(_mm256_movemask_epi8(__m256i(x < std::uint8_t(limit))));
}
Bytes add_bits(Bytes& sum, Bytes a, Bytes b) {
  const Bytes odd = a ^ b, carries = (a & b) | (odd & sum);
  return sum ^= odd, carries;
}
#endif

// A code is twice a value's distance from the block's top level, plus one if it is negative. Those
// of zeros are beyond the lowest level, and those that do not fit are kNoCode.
constexpr int kNoCode = 255;

// For half a vector of codes, in any order: the sign, then the distance in the exponent's place.
template <class Format>
Halves distances(Format read, const typename Format::Element* p, int top) {
  if constexpr (std::is_same_v<Format, BFloat16>) {
    return uint16_t((top + 1) << 7) - load<Halves>(p);
  } else {
    const uint32_t edge = (top + 1) << 23;
    const Words a = edge - Words(read(p)), b = edge - Words(read(p + kFloats));
    return Halves(a >> 16 | (b & 0xffff0000));
  }
}

template <class Format>
Bytes codes_of(Format read, const typename Format::Element* p, int top) {
  if constexpr (std::is_same_v<decltype(read(p)), Floats>) {
    const auto half = [&](size_t at) {
      const Halves own = distances(read, p + at, top);
      return (own >> 6 & 0x1fe) | own >> 15;
    };
    return narrow(half(0), half(2 * kFloats));
  } else {
    std::uint8_t codes[VECTOR_BYTES];
    for (size_t i = 0; i < VECTOR_BYTES; ++i) {
      codes[i] = kMin(2 * (top - level_of(p[i])) + (p[i] < 0), kNoCode);
    }
    return load<Bytes>(codes);
  }
}

// Counts 16 codes in every lane. Each has a bit of its own in `low` or `high`, and the counts are
// binary numbers that run across `digits`, so that one instruction adds to eight of them.
struct CodeCounter {
  struct Bits {
    Bytes low, high;
  };
  static constexpr int kTreeDepth = 4, kDigits = VECTOR_BYTES == 64 ? 7 : 8;
  static constexpr size_t kVectors = 1 << kTreeDepth;
  static_assert(kBlock / VECTOR_BYTES < 1 << kDigits);

  // Adds 2**depth vectors, and returns what carries into the digit `depth`.
  template <int depth>
  [[gnu::always_inline]] Bits add_tree(const Bytes* codes, const char* ahead) {
    if constexpr (depth == 0) {
      using Table = Vector<std::uint64_t, kDoubles>;
      Table low{}, high{};
      for (size_t i = 0; i < kDoubles; i += 2) low[i] = high[i + 1] = 0x8040201008040201;
      __builtin_prefetch(ahead, 0, 2);
      // Other codes get their top bit set, for which the look-up gives zero.
      const Bytes at = add_saturating(*codes - first, Bytes{} + 0x70);
      return {look_up(Bytes(low), at), look_up(Bytes(high), at)};
    } else {
      constexpr size_t half = 1 << (depth - 1);
      const Bits a = add_tree<depth - 1>(codes, ahead);
      const Bits b = add_tree<depth - 1>(codes + half, ahead + half * VECTOR_BYTES);
      Bits& digit = digits[depth - 1];
      return {add_bits(digit.low, a.low, b.low), add_bits(digit.high, a.high, b.high)};
    }
  }

  [[gnu::always_inline]] void add(const Bytes* codes, const char* ahead) {
    Bits carries = add_tree<kTreeDepth>(codes, ahead);
    for (int d = kTreeDepth; d < kDigits; ++d) {
      const Bits old = digits[d];
      digits[d] = {old.low ^ carries.low, old.high ^ carries.high};
      carries = {old.low & carries.low, old.high & carries.high};
    }
  }

  // How often the code `first + offset` has occurred.
  [[gnu::always_inline]] int total(int offset) const {
    int sum = 0;
    for (int d = 0; d < kDigits; ++d) {
      const Bytes bits = offset < 8 ? digits[d].low : digits[d].high;
      sum += __builtin_popcountll(lanes_with(bits, offset % 8)) << d;
    }
    return sum;
  }

  std::uint8_t first;
  Bits digits[kDigits] = {};
};

// Counts the codes below `end`, until none of the `left` values remains. Returns how many do.
// Memory would stand idle meanwhile, so what lies `ahead` is fetched.
[[gnu::noinline]] std::int64_t count_codes(const Bytes* codes, size_t vectors, int top, int end,
                                           std::int64_t left, const char* ahead,
                                           std::int64_t* cells) {
  constexpr int kFew = 12;  // up to this many values, a search beats counting 16 more codes
  const auto add = [&](int code, int count) {
    if (code >= end) return;
    cells[top - code / 2 + code % 2 * kNegative] += count;
    left -= count;
  };
  int first = 0;
  for (; left > kFew && first < end; first += 16) {
    CodeCounter counter{std::uint8_t(first)};
    for (size_t i = 0; i < vectors; i += CodeCounter::kVectors) {
      counter.add(codes + i, ahead);
      ahead += CodeCounter::kVectors * VECTOR_BYTES;
    }
#pragma GCC unroll 16
    for (int offset = 0; offset < 16; ++offset) add(first + offset, counter.total(offset));
  }
  for (size_t i = 0; left > 0 && first < end && i < vectors; ++i) {
    std::uint64_t lanes = lanes_below(codes[i] - std::uint8_t(first), end - first);
    for (; lanes; lanes &= lanes - 1) add(codes[i][__builtin_ctzll(lanes)], 1);
  }
  return left;
}

// For finite values, of which `left` are not zero. `n` is a multiple of VECTOR_BYTES.
template <class Format>
void count_in_vectors(Format read, const typename Format::Element* p, size_t n, int top,
                      std::int64_t left, std::int64_t* cells) {
  Bytes codes[kBlock / VECTOR_BYTES];
  size_t vectors = 0;
  for (size_t i = 0; i < n; i += VECTOR_BYTES) codes[vectors++] = codes_of(read, p + i, top);
  while (vectors % CodeCounter::kVectors) codes[vectors++] = Bytes{} + kNoCode;

  const int levels = kMin(top + 1, kNoCode / 2);
  const char* ahead = reinterpret_cast<const char*>(p + n) + kPrefetch;
  if (count_codes(codes, vectors, top, 2 * levels, left, ahead, cells) > 0) {
    count_each(read, p, n, top - levels, cells);
  }
}

#endif

template <class Format>
void count_floats(Format read, const typename Format::Element* p, size_t n,
                  [[maybe_unused]] const Moments& block, std::int64_t* cells) {
#if VECTOR_BYTES > 16
  if (n >= 4 * VECTOR_BYTES && size_t(block.finite) == n) {
    const size_t whole = n - n % VECTOR_BYTES;
    const size_t last = whole < n ? count_each(read, p + whole, n - whole, kTopLevel, cells) : 0;
    const std::int64_t left = n - block.zeros - last;
    const int top = level_of(kMax(-block.min, block.max));
    if (left > 0) count_in_vectors(read, p, whole, top, left, cells);
    return;
  }
#endif
  count_each(read, p, n, kTopLevel, cells);
}

// Not inlined, so that the loop of the statistics alone stays small.
template <class Format>
[[gnu::noinline]] void count_block(Format read, const typename Format::Element* p, size_t n,
                                   bool by_value, const Moments& block, std::int64_t* cells) {
  using Element = typename Format::Element;
  if constexpr (std::is_same_v<Format, Byte>) {
    if (!by_value) return count_floats(read, p, n, block, cells);
    for (size_t i = 0; i < n; ++i) ++cells[cell_of_value(read.values[p[i]])];
  } else if constexpr (std::is_integral_v<Element> && std::is_same_v<Format, Wide<Element>>) {
    for (size_t i = 0; i < n; ++i) ++cells[cell_of_value(p[i])];
  } else {
    count_floats(read, p, n, block, cells);
  }
}

}  // namespace
}  // namespace debug_agent
