// The vector loops. A buffer is taken in blocks that fit the L1 cache, so memory is read once even
// where a block needs a second look.
//
// This file is compiled once per instruction set. It keeps everything but SCAN private and calls
// no inline library function, lest the linker hand an AVX-512 copy to the other builds.
#include "scan.h"

#if VECTOR_BYTES > 16
#include <immintrin.h>
#endif

namespace debug_agent {
namespace {

using std::size_t;
using std::uint16_t;
using std::uint32_t;

constexpr size_t kBlock = 4096, kPrefetch = 4096;
constexpr size_t kFloats = VECTOR_BYTES / 4, kDoubles = VECTOR_BYTES / 8;
constexpr double kInfinity = __builtin_inf();

template <class T, size_t N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, size_t N>
using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float, kFloats>;
using Doubles = Vector<double, kDoubles>;
using Words = Vector<uint32_t, kFloats>;

template <class V>
V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

Words widen(const uint16_t* p) {
#if VECTOR_BYTES == 64
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(p)));
#elif VECTOR_BYTES == 32
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(p)));
#else
  return __builtin_convertvector((load<Vector<uint16_t, kFloats>>(p)), Words);
#endif
}

Doubles widen(Vector<float, kDoubles> x) {
#if VECTOR_BYTES == 64
  return _mm512_maskz_cvtps_pd(0xff, x);
#elif VECTOR_BYTES == 32
  return _mm256_cvtps_pd(x);
#else
  return __builtin_convertvector(x, Doubles);
#endif
}

// Formats: each reads one vector of its elements, as floats where those hold it exactly.

struct Float32 {
  using Element = float;
  Floats operator()(const float* p) const { return load<Floats>(p); }
};

struct BFloat16 {
  using Element = uint16_t;
  Floats operator()(const uint16_t* p) const { return Floats(widen(p) << 16); }
};

struct Float16 {
  using Element = uint16_t;
  Floats operator()(const uint16_t* p) const {
#if VECTOR_BYTES == 64
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(p));
#elif VECTOR_BYTES == 32
    return _mm256_cvtph_ps(load<__m128i>(p));
#else
    const Words bits = widen(p), size = bits & 0x7fff;
    const Floats tiny = __builtin_convertvector(size, Floats) * 0x1p-24f;
    const Words normal = (size << 13) + (112 << 23), special = (size << 13) | 0x7f800000;
    return Floats((size < 0x400 ? Words(tiny) : size < 0x7c00 ? normal : special) |
                  (bits & 0x8000) << 16);
#endif
  }
};

struct Byte {
  using Element = std::uint8_t;
  const float* values;
  Floats operator()(const Element* p) const {
    Floats x;
    for (size_t i = 0; i < kFloats; ++i) x[i] = values[p[i]];
    return x;
  }
};

template <class T>
struct Wide {
  using Element = T;
  Doubles operator()(const T* p) const {
    return __builtin_convertvector((load<Vector<T, kDoubles>>(p)), Doubles);
  }
};

template <class V>
constexpr size_t kLanes = sizeof(V) / sizeof(V{}[0]);

// Folds a vector's lanes pairwise, which is both the fastest and the most accurate order.
template <class T, size_t N, class Op>
T fold(Vector<T, N> x, Op op) {
  if constexpr (N == 2) {
    return op(x[0], x[1]);
  } else {
    Vector<T, N / 2> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    return fold<T, N / 2>(op(half[0], half[1]), op);
  }
}
template <class V, class Op>
auto fold(V x, Op op) {
  return fold<decltype(+x[0]), kLanes<V>>(x, op);
}
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMin = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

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
// false, with `out` unset, for any other block. `n` is a multiple of 2 * kFloats.
template <class Sums, class Format>
bool plain_block(Format read, const typename Format::Element* p, size_t n, Moments& out) {
  using V = decltype(read(p));
  V low[2] = {read(p), read(p)}, high[2] = {low[0], low[0]};
  decltype(V{} == V{}) zeros[2] = {};
  Sums total[2];
  for (size_t i = 0; i < n; i += 2 * kLanes<V>) {
    // The pause at the end of each block would otherwise let the hardware's prefetcher run dry.
    for (size_t line = 0; line < 2 * kLanes<V> * sizeof *p; line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(p + i) + kPrefetch + line);
    }
    for (size_t j = 0; j < 2; ++j) {
      const V x = read(p + i + j * kLanes<V>);
      low[j] = kMin(low[j], x);
      high[j] = kMax(high[j], x);
      zeros[j] = x == 0 ? zeros[j] + 1 : zeros[j];
      total[j].add(x);
    }
  }
  const auto& [a, b] = total;
  const double sum = fold(a.sum() + b.sum(), kAdd), squares = fold(a.square() + b.square(), kAdd);
  if (!(squares < Sums::kRange)) return false;
  const double min = fold(kMin(low[0], low[1]), kMin), max = fold(kMax(high[0], high[1]), kMax);
  const double mean = min == max ? min : sum / n, m2 = min == max ? 0 : squares - sum * mean;
  if (min != max && (squares < 1 / Sums::kRange || m2 < squares * Sums::kSpread)) return false;
  out = {std::int64_t(n), 0, 0, fold(zeros[0] + zeros[1], kAdd), min, max, mean, m2};
  return true;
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

void SCAN(const void* data, size_t begin, size_t end, Dtype dtype, bool checksum, Moments& into) {
  const auto scan = [&](auto read) {
    const auto* p = static_cast<const typename decltype(read)::Element*>(data);
    [[maybe_unused]] bool exact = false;
    while (begin < end) {
      const size_t whole = kMin(kBlock, (end - begin) / (2 * kFloats) * (2 * kFloats));
      const size_t n = whole ? whole : end - begin;
      Moments block;
      bool done = false;
      if constexpr (sizeof *p == 2 && sizeof read(p)[0] == 4) {
        done = whole && !exact && plain_block<FloatSums>(read, p + begin, n, block);
        exact = !done;  // the next block is most likely like this one
      }
      if (!done && !(whole && plain_block<ExactSums>(read, p + begin, n, block))) {
        block = careful_block(read, p + begin, n);
      }
      if (checksum) block.checksum = checksum_of(p, begin, begin + n);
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
