// How a digest walks a tensor, and the digest of host memory. It must agree with devices/host.py.
#pragma once

#include <c10/util/SmallVector.h>

#include "support.h"

namespace dispatchdbg {

// A tensor's dimensions in memory order, the innermost first, with neighbours merged. As in devices/cuda/kernel.py.
struct Walk {
  struct Dim {
    Word size, stride, position;  // `position` is the stride that it would have in row-major order
    u32 step() const { return u32(position) * KEY_STEP; }
  };
  c10::SmallVector<Dim, MAX_DIMS> dims;
  Word count = 1;

  // A complex number counts as two elements.
  Walk(c10::IntArrayRef sizes, c10::IntArrayRef strides, bool is_complex) {
    c10::SmallVector<Dim, MAX_DIMS> sorted;
    if (is_complex) sorted.push_back({count = 2, 1, 1});
    for (size_t at = sizes.size(); at--; count *= sizes[at]) {
      Dim dim{sizes[at], strides[at] << is_complex, count};
      auto is_inside = [](const Dim& one, const Dim& other) { return u64(one.stride - 1) < u64(other.stride - 1); };
      if (dim.size != 1) sorted.insert(std::ranges::upper_bound(sorted, dim, is_inside), dim);  // a stride of 0 last
    }
    for (const Dim& dim : sorted) {
      Dim* last = dims.empty() ? nullptr : &dims.back();
      if (last && dim.stride == last->size * last->stride && dim.position == last->size * last->position)
        last->size *= dim.size;
      else dims.push_back(dim);
    }
    if (dims.empty() || !count) dims.assign(1, {count, 1, 1});
  }
};

namespace host {

inline u32 key_of(u32 t) { return ((t ^ t >> 15) | 1) * t; }
inline double weight_of(u32 key) { return std::bit_cast<float>((key & 0x807FFFFF) | 0x3F000000); }

template <class Bits>
inline u64 hash_of(Bits bits, u32 key) {
  u64 hash = u64(u32(bits)) * key;
  if constexpr (sizeof(Bits) == 8) hash += (bits >> 32) * u32(key * KEY_SECOND);
  return hash;
}

// `count` elements, `stride` apart. The first pass takes them all for finite, and is the one that has to be quick.
template <class Value, class Bits, bool kIsCareful>
inline Sums add_run(const Sums& before, const Bits* data, u32 count, auto stride, u32 t, u32 step) {
  u64 hash = before.hash, nan = before.nan, inf = before.inf;
  double low = before.low, high = before.high, total = 0, magnitude = 0, a = 0, b = 0;
#pragma omp simd reduction(+ : hash, nan, inf, total, magnitude, a, b) reduction(min : low) reduction(max : high)
  for (u32 n = 0; n < count; n++) {
    Bits bits = data[Word(n) * stride];
    u32 key = key_of(t + n * step);
    double x = std::bit_cast<Value>(bits);
    if constexpr (kIsCareful) {
      if (x != x) bits = Bits(), hash += 0xFFFFFFFFull * key;
      nan += x != x, inf += std::abs(x) == INFINITY;
    }
    hash += hash_of(bits, key);
    if (kIsCareful && !(std::abs(x) < INFINITY)) continue;
    low = x < low ? x : low, high = x > high ? x : high;
    total += x, magnitude += std::abs(x), a += x * weight_of(key), b += x * weight_of(key * KEY_SECOND);
  }
  if (!kIsCareful && !(magnitude < INFINITY)) return add_run<Value, Bits, true>(before, data, count, stride, t, step);
  return {hash, nan, inf, low, high, before.total + total, before.magnitude + magnitude, before.a + a, before.b + b};
}

template <class Value, class Bits>
void add_dims(Sums& sums, const Bits* data, const Walk::Dim* innermost, const Walk::Dim* dim, u32 t) {
  constexpr Word kRun = 4096;
  u32 step = dim->step();
  for (Word at = 0; at < dim->size; at += dim == innermost ? kRun : 1) {
    const Bits* start = data + at * dim->stride;
    u32 count = std::min(kRun, dim->size - at), first = t + u32(at) * step;
    if (dim != innermost) add_dims<Value>(sums, start, innermost, dim - 1, first);
    else if (dim->stride != 1) sums = add_run<Value, Bits, false>(sums, start, count, dim->stride, first, step);
    else sums = add_run<Value, Bits, false>(sums, start, count, std::integral_constant<Word, 1>(), first, step);
  }
}

template <class Value, class Bits>
Sums digest_as(Word address, const Walk& walk) {
  Sums sums{0, 0, 0, INFINITY, -INFINITY, 0, 0, 0, 0};
  add_dims<Value>(sums, reinterpret_cast<const Bits*>(address), &walk.dims.front(), &walk.dims.back(), KEY_START);
  return sums;
}

// `element` is a position in ELEMENTS, and `address` is that of the tensor's first element.
inline Sums digest(int element, Word address, const Walk& walk) {
  static constexpr std::array kDigests = {digest_as<float, u32>,
                                          digest_as<c10::Half, u16>,
                                          digest_as<c10::BFloat16, u16>,
                                          digest_as<double, u64>,
                                          digest_as<c10::Float8_e4m3fn, u8>,
                                          digest_as<c10::Float8_e5m2, u8>,
                                          digest_as<u8, u8>,
                                          digest_as<int8_t, u8>,
                                          digest_as<u16, u16>,
                                          digest_as<int16_t, u16>,
                                          digest_as<u32, u32>,
                                          digest_as<int32_t, u32>,
                                          digest_as<u64, u64>,
                                          digest_as<i64, u64>};
  return kDigests.at(element)(address, walk);
}

}  // namespace host
}  // namespace dispatchdbg
