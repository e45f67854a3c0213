// The worst error over its tolerance, in one pass. It must agree with `worst_ratio` in ops/arithmetic.py.
// The upper-case constants come from ratio.py.

typedef unsigned long long u64;
typedef unsigned short u16;

struct Operand {  // contiguous
  const void* data;
  u64 element;  // a position in DTYPES
  double weight;
};

struct Launch {
  u64* worst;  // the bits of a double that is not negative, which are ordered as it is. Those of a NaN are the greatest
  u64 count, terms;
  double floor;
  Operand actual, expected, term[MOST_TERMS];  // the weight of `expected` is the relative tolerance
};

__device__ inline double half_to_double(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// A thread's elements of one round. Past the end it takes the last one again, which changes no maximum.
__device__ inline void load(const Operand& from, u64 first, u64 count, double (&values)[LOADS]) {
#define EACH(Bits, VALUE)                                                          \
  _Pragma("unroll") for (int at = 0; at < LOADS; at++) {                           \
    Bits x = static_cast<const Bits*>(from.data)[min(first + at * THREADS, count - 1)]; \
    values[at] = VALUE;                                                            \
  }                                                                                \
  return;
  switch (from.element) {
    case 0: EACH(double, x)
    case 1: EACH(float, x)
    case 2: EACH(u16, half_to_double(x))
    default: EACH(u16, __uint_as_float(unsigned(x) << 16))
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) worst_ratio(const Launch launch) {
  u64 worst = 0, round = THREADS * LOADS;
  for (u64 first = blockIdx.x * round + threadIdx.x; first < launch.count; first += gridDim.x * round) {
    double actual[LOADS], expected[LOADS], allowed[LOADS], term[LOADS];
    load(launch.expected, first, launch.count, expected);
    load(launch.actual, first, launch.count, actual);
#pragma unroll
    for (int at = 0; at < LOADS; at++) allowed[at] = launch.floor + launch.expected.weight * fabs(expected[at]);
#pragma unroll
    for (int number = 0; number < MOST_TERMS; number++) {
      if (number >= launch.terms) break;
      load(launch.term[number], first, launch.count, term);
#pragma unroll
      for (int at = 0; at < LOADS; at++) allowed[at] += launch.term[number].weight * term[at];
    }
#pragma unroll
    for (int at = 0; at < LOADS; at++)
      if (actual[at] != expected[at])  // equal infinities, as in a mask, would give NaN, and so would 0 / 0
        worst = max(worst, u64(__double_as_longlong((actual[at] - expected[at]) / allowed[at])) & ~0ull >> 1);
  }
  for (int lanes = 16; lanes; lanes /= 2) worst = max(worst, __shfl_xor_sync(~0u, worst, lanes));
  if (threadIdx.x % 32 == 0 && worst > *static_cast<volatile u64*>(launch.worst)) atomicMax(launch.worst, worst);
}
