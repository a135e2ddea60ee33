// The vector loops. A buffer is taken in blocks that fit the L1 cache, so memory is read once even
// where a block needs a second look.
//
// This file is compiled once per instruction set. It keeps everything but SCAN private and calls
// no inline library function, lest the linker hand an AVX-512 copy to the other builds.
#include "scan.h"

#include "counting.h"
#include "vectors.h"

namespace debug_agent {
namespace {

// Sums in doubles, whatever the lanes hold.
struct ExactSums {
  Doubles sums[2] = {}, squares[2] = {};

  void add(Doubles x, int which = 0) {
    sums[which] += x;
    squares[which] += x * x;
  }
  void add(Floats x) {
    Vector<float, kDoubles> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    add(widen(half[0]), 0);
    add(widen(half[1]), 1);
  }
  Doubles sum() const { return sums[0] + sums[1]; }
  Doubles square() const { return squares[0] + squares[1]; }

  // The sum of squares must be within a factor kRange of 1, and the variance kSpread of their mean.
  static constexpr double kRange = 0x1p900, kSpread = 0x1p-12;
};

// Sums in floats, at twice the speed. For the 16-bit formats, whose values and squares floats hold
// exactly, so that one block's rounding is far below the format's own.
struct FloatSums {
  Floats sums = {}, squares = {};

  void add(Floats x) {
    sums += x;
    squares += x * x;
  }
  static Doubles widened(Floats x) {
    ExactSums exact;
    exact.add(x);
    return exact.sum();
  }
  Doubles sum() const { return widened(sums); }
  Doubles square() const { return widened(squares); }

  static constexpr double kRange = 0x1p80, kSpread = 0.25;
};

// The common case: all values finite, of moderate size, and not crowded far from zero. Returns
// false, with `out` unset, for any other block.
template <class Sums>
bool finish_plain(const Sums (&total)[2], size_t n, std::int64_t zeros, double min, double max,
                  Moments& out) {
  const auto& [a, b] = total;
  const double sum = fold(a.sum() + b.sum(), kAdd), squares = fold(a.square() + b.square(), kAdd);
  if (!(squares < Sums::kRange)) return false;
  const double mean = min == max ? min : sum / n, m2 = min == max ? 0 : squares - sum * mean;
  if (min != max && (squares < 1 / Sums::kRange || m2 < squares * Sums::kSpread)) return false;
  out = {std::int64_t(n), 0, 0, zeros, min, max, mean, m2};
  return true;
}

// The pause at the end of each block would otherwise let the hardware's prefetcher run dry.
void prefetch(const void* p, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(static_cast<const char*>(p) + kPrefetch + line);
  }
}

// In both of these, `n` is a multiple of 2 * kFloats.
template <class Format>
bool plain_block(Format read, const typename Format::Element* p, size_t n, Moments& out) {
  using V = decltype(read(p));
  V low[2] = {read(p), read(p)}, high[2] = {low[0], low[0]};
  decltype(V{} == V{}) zeros[2] = {};
  ExactSums total[2];
  for (size_t i = 0; i < n; i += 2 * kLanes<V>) {
    prefetch(p + i, 2 * kLanes<V> * sizeof *p);
    for (size_t j = 0; j < 2; ++j) {
      const V x = read(p + i + j * kLanes<V>);
      low[j] = kMin(low[j], x);
      high[j] = kMax(high[j], x);
      zeros[j] = x == 0 ? zeros[j] + 1 : zeros[j];
      total[j].add(x);
    }
  }
  const double min = fold(kMin(low[0], low[1]), kMin), max = fold(kMax(high[0], high[1]), kMax);
  return finish_plain(total, n, fold(zeros[0] + zeros[1], kAdd), min, max, out);
}

// For the 16-bit floats. Their extremes and zeros are found in the bits, twice as many at a time.
// As integers, the bits order the positive values, and order the negative ones by magnitude.
template <class Format>
bool plain_block_of_halves(Format read, const uint16_t* p, size_t n, Moments& out) {
  Halves least = load<Halves>(p), most = least, zeros{};
  SignedHalves most_signed = SignedHalves(least);
  FloatSums total[2];
  for (size_t i = 0; i < n; i += 2 * kFloats) {
    prefetch(p + i, VECTOR_BYTES);
    const Halves bits = load<Halves>(p + i);
    least = kMin(least, bits);
    most = kMax(most, bits);
    most_signed = kMax(most_signed, SignedHalves(bits));
#if VECTOR_BYTES == 64
    const __mmask32 zero = _mm512_testn_epi16_mask(__m512i(bits), _mm512_set1_epi16(0x7fff));
    const __m512i counts = __m512i(zeros);
    zeros = Halves(_mm512_mask_add_epi16(counts, zero, counts, _mm512_set1_epi16(1)));
#else
    zeros -= Halves(bits << 1 == 0);
#endif
    for (int j = 0; j < 2; ++j) total[j].add(read.part(p + i, j));
  }
  const uint16_t smallest = fold(least, kMin), largest = fold(most, kMax);
  const std::int16_t largest_positive = fold(most_signed, kMax);
  uint16_t ends[kFloats] = {largest >> 15 ? largest : smallest,
                            largest_positive >= 0 ? uint16_t(largest_positive) : smallest};
  const Floats extremes = read(ends);
  return finish_plain(total, n, fold(zeros, kAdd), extremes[0], extremes[1], out);
}

// Any block: skips NaN and infinities, and measures from one of its own values, rescaled by a power
// of two, so that nothing cancels, overflows or underflows.
template <class Format>
Moments careful_block(Format read, const typename Format::Element* p, size_t n) {
  using V = decltype(read(p));
  alignas(VECTOR_BYTES) double values[kBlock + kFloats];
  const auto decode = [&](const typename Format::Element* from, double* to) {
    const V x = read(from);
    for (size_t j = 0; j < kLanes<V>; ++j) to[j] = x[j];
  };
  const size_t whole = n - n % kLanes<V>;
  for (size_t i = 0; i < whole; i += kLanes<V>) decode(p + i, values + i);
  typename Format::Element tail[kLanes<V>] = {};
  __builtin_memcpy(tail, p + whole, (n - whole) * sizeof *p);
  decode(tail, values + whole);
  size_t padded = n;
  while (padded % kDoubles) values[padded++] = __builtin_nan("");

  Doubles low = Doubles{} + kInfinity, high = -low;
  decltype(low == low) nan{}, finite{}, zeros{};
  for (size_t i = 0; i < padded; i += kDoubles) {
    const Doubles x = load<Doubles>(values + i);
    const auto ok = x - x == 0;
    nan -= x != x;
    finite -= ok;
    zeros -= x == 0;
    low = kMin(low, ok ? x : low);
    high = kMax(high, ok ? x : high);
  }
  Moments out;
  out.finite = fold(finite, kAdd);
  out.nan = fold(nan, kAdd) - (padded - n);
  out.inf = n - out.finite - out.nan;
  out.zeros = fold(zeros, kAdd);
  if (!out.finite) return out;
  out.min = fold(low, kMin);
  out.max = fold(high, kMax);

  const double size = kMax(-out.min, out.max);
  const double scale = size > 0x1p400 ? 0x1p-600 : size < 0x1p-400 ? 0x1p600 : 1;
  const double origin = scale * (out.min > 0 ? out.min : out.max < 0 ? out.max : 0);
  ExactSums total;
  for (size_t i = 0; i < padded; i += kDoubles) {
    const Doubles x = load<Doubles>(values + i);
    total.add(x - x == 0 ? x * scale - origin : Doubles{});
  }
  const long double sum = fold(total.sums[0], kAdd), offset = sum / out.finite;
  out.mean = (origin + offset) / scale;
  out.m2 = kMax(fold(total.squares[0], kAdd) - sum * offset, 0.0L) / scale / scale;
  return out;
}

// See "Checksum" in docs/store.md. Each word is mixed with its position, then all are added, so
// that parts can be taken in any order, here or on a device.
template <class Word>
uint32_t checksum_words(const void* data, size_t begin, size_t end) {
  uint32_t total = 0, position = uint32_t(begin) * 0x9e3779b9u;
  for (size_t i = begin; i < end; ++i) {
    position += 0x9e3779b9u;
    uint32_t h = load<Word>(static_cast<const Word*>(data) + i) + position;
    h = (h ^ (h >> 16)) * 0x85ebca6bu;
    h = (h ^ (h >> 13)) * 0xc2b2ae35u;
    total += h ^ (h >> 16);
  }
  return total;
}

template <class Element>
uint32_t checksum_of(const Element* data, size_t begin, size_t end) {
  if (sizeof(Element) == 1) return checksum_words<std::uint8_t>(data, begin, end);
  if (sizeof(Element) == 2) return checksum_words<uint16_t>(data, begin, end);
  constexpr size_t words = sizeof(Element) / 4;
  return checksum_words<uint32_t>(data, begin * words, end * words);
}

}  // namespace

void SCAN(const void* data, size_t begin, size_t end, Dtype dtype, bool checksum, Moments& into,
          std::int64_t* cells) {
  const auto scan = [&](auto read) {
    const auto* p = static_cast<const typename decltype(read)::Element*>(data);
    [[maybe_unused]] bool exact = false;
    while (begin < end) {
      const size_t whole = kMin(kBlock, (end - begin) / (2 * kFloats) * (2 * kFloats));
      const size_t n = whole ? whole : end - begin;
      Moments block;
      bool done = false;
      if constexpr (sizeof *p == 2 && sizeof read(p)[0] == 4) {
        done = whole && !exact && plain_block_of_halves(read, p + begin, n, block);
        exact = !done;  // the next block is most likely like this one
      }
      if (!done && !(whole && plain_block(read, p + begin, n, block))) {
        block = careful_block(read, p + begin, n);
      }
      if (checksum) block.checksum = checksum_of(p, begin, begin + n);
      if (cells) count_block(read, p + begin, n, dtype >= kFirstInteger, block, cells);
      merge(into, block);
      begin += n;
    }
  };
  switch (dtype) {
    case Dtype::f64: return scan(Wide<double>{});
    case Dtype::f32: return scan(Float32{});
    case Dtype::f16: return scan(Float16{});
    case Dtype::bf16: return scan(BFloat16{});
    case Dtype::i64: return scan(Wide<std::int64_t>{});
    case Dtype::i32: return scan(Wide<std::int32_t>{});
    case Dtype::i16: return scan(Wide<std::int16_t>{});
    case Dtype::u64: return scan(Wide<std::uint64_t>{});
    case Dtype::u32: return scan(Wide<uint32_t>{});
    case Dtype::u16: return scan(Wide<uint16_t>{});
    default: return scan(Byte{byte_values(dtype)});
  }
}

}  // namespace debug_agent
