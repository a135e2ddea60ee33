// Vectors as wide as this build's instruction set, and how each dtype is read into them.
// Only for scan.cc, which explains why everything here is private.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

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
using Halves = Vector<uint16_t, 2 * kFloats>;
using SignedHalves = Vector<std::int16_t, 2 * kFloats>;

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
  // Two vectors' worth, in any order: the even and the odd elements each cost one instruction.
  Floats part(const uint16_t* p, int which) const {
    return Floats(which ? load<Words>(p) & 0xffff0000 : load<Words>(p) << 16);
  }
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
  Floats part(const uint16_t* p, int which) const { return (*this)(p + which * kFloats); }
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
  return fold<std::remove_reference_t<decltype(x[0])>, kLanes<V>>(x, op);
}
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMin = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

}  // namespace
}  // namespace debug_agent
