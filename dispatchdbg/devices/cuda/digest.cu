// Digests several tensors in one launch, reading each element once, and publishes the results to host memory.
// It must agree with devices/host.py. The upper-case constants come from kernel.py, which puts launch.h first.

#if __CUDA_ARCH__ < 700
#define __grid_constant__
#endif
#define INF __longlong_as_double(0x7FF0000000000000ll)

struct Slot {
  i64 tag;
  Sums sums;
  u64 ticket;
};
struct Scratch {  // one per stream
  u32 finished[32];
  Sums partial[MAX_BLOCKS];
};

__device__ inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Each element type: its bits, the type that holds its value exactly, and how many loads to keep in flight.
#define ELEMENT(Name, B, V, LOADS, VALUE)            \
  struct Name {                                      \
    typedef B Bits;                                  \
    typedef V Value;                                 \
    static const int loads = LOADS;                  \
    __device__ static V value(B x) { return VALUE; } \
  };
ELEMENT(F32, u32, float, 4, __uint_as_float(x))
ELEMENT(F16, u16, float, 4, half_to_float(x))
ELEMENT(BF16, u16, float, 4, __uint_as_float((u32)x << 16))
ELEMENT(F64, u64, double, 2, __longlong_as_double(x))
ELEMENT(E4M3, u8, float, 1, (x & 0x7F) == 0x7F ? __uint_as_float(0x7FC00000) : 256.f * half_to_float((x & 0x80) << 8 | (x & 0x7F) << 7))
ELEMENT(E5M2, u8, float, 1, half_to_float(x << 8))
ELEMENT(U8, u8, float, 1, x)
ELEMENT(I8, u8, float, 1, (signed char)x)
ELEMENT(U16, u16, float, 1, x)
ELEMENT(I16, u16, float, 1, (short)x)
ELEMENT(U32, u32, double, 1, x)
ELEMENT(I32, u32, double, 1, (int)x)
ELEMENT(U64, u64, double, 1, x)
ELEMENT(I64, u64, double, 2, (i64)x)

__device__ inline u32 key_of(u32 t) { return ((t ^ t >> 15) | 1) * t; }
__device__ inline float weight_of(u32 key) {
  u32 bits;  // (key & 0x807FFFFF) | 0x3F000000. The compiler makes that two instructions, on the busiest unit
  asm("lop3.b32 %0, %1, 0x807FFFFF, 0x3F000000, 0xEA;" : "=r"(bits) : "r"(key));
  return __uint_as_float(bits);
}
__device__ inline float least(float x, float y) { return fminf(x, y); }
__device__ inline float most(float x, float y) { return fmaxf(x, y); }
__device__ inline float size_of(float x) { return fabsf(x); }
__device__ inline double least(double x, double y) { return fmin(x, y); }
__device__ inline double most(double x, double y) { return fmax(x, y); }
__device__ inline double size_of(double x) { return fabs(x); }
__device__ inline Sums nothing() { return {0, 0, 0, INF, -INF, 0, 0, 0, 0}; }

template <class Bits> __device__ inline u64 hash_of(Bits bits, u32 key) {
  u64 hash = (u64)(u32)bits * key;
  if (sizeof(Bits) == 8) hash += ((u64)bits >> 32) * (u32)(key * KEY_SECOND);
  return hash;
}

// The careful way, for any element.
template <class E> __device__ inline void add_one(Sums& sums, typename E::Bits bits, u32 t) {
  double x = E::value(bits);
  u32 key = key_of(t);
  sums.hash += x != x ? 0xFFFFFFFFull * key : hash_of(bits, key);
  if (x != x) {
    sums.nan++;
  } else if (fabs(x) == INF) {
    sums.inf++;
  } else {
    sums.low = fmin(sums.low, x);
    sums.high = fmax(sums.high, x);
    sums.total += x;
    sums.magnitude += fabs(x);
    sums.a += x * weight_of(key);
    sums.b += x * weight_of(key * KEY_SECOND);
  }
}

// Where the nth element in memory order lies, and its key's t, if only `width` elements of each row are counted.
__device__ inline u64 locate(const Item& item, u64 width, u64 n, u32& t) {
  u64 at = 0;
  t = KEY_START;
  u32 last = item.dims - 1;
#pragma unroll 1
  for (u32 d = 0; d < last; d++) {
    u64 size = d ? item.size[d] : width;
    u64 outer = (n | size) >> 32 ? n / size : (u32)n / (u32)size;
    u64 inner = n - outer * size;
    at += inner * item.stride[d];
    t += (u32)inner * item.step[d];
    n = outer;
  }
  t += (u32)n * item.step[last];
  return at + n * item.stride[last];
}

template <class Bits> __device__ inline Bits lane_of(const uint4& vector, int j) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
  if (sizeof(Bits) == 8) return (Bits)((u64)words[(2 * j + 1) & 3] << 32 | words[(2 * j) & 3]);
  const int bit = j * 8 * sizeof(Bits);
  return (Bits)(words[(bit / 32) & 3] >> bit % 32);
}

// Half types are limited by instructions and not by memory, so they find a round's range two elements at a time.
// False for the types that cannot.
template <class E> __device__ inline bool widen_in_pairs(const uint4*, typename E::Value&, typename E::Value&) {
  return false;
}
#if __CUDA_ARCH__ >= 800
#define IN_PAIRS(E, PAIR)                                                                              \
  template <> __device__ inline bool widen_in_pairs<E>(const uint4* loaded, float& low, float& high) { \
    u32 lows = loaded[0].x, highs = lows;                                                              \
    _Pragma("unroll") for (int n = 1; n < 4 * E::loads; n++) {                                         \
      u32 pair = lane_of<u32>(loaded[n / 4], n % 4);                                                   \
      asm("min." PAIR " %0, %0, %1;" : "+r"(lows) : "r"(pair));                                        \
      asm("max." PAIR " %0, %0, %1;" : "+r"(highs) : "r"(pair));                                       \
    }                                                                                                  \
    low = least(low, least(E::value((u16)lows), E::value((u16)(lows >> 16))));                         \
    high = most(high, most(E::value((u16)highs), E::value((u16)(highs >> 16))));                       \
    return true;                                                                                       \
  }
IN_PAIRS(F16, "f16x2")
IN_PAIRS(BF16, "bf16x2")
#endif

// The quick way: 16-byte loads, narrow arithmetic, and one test for NaN, Inf or overflow per round.
template <class E, bool FLAT>
__device__ inline void add_rounds(Sums& sums, const Item& item, u64 width, const typename E::Bits* data, u32 block, u64 rounds) {
  typedef typename E::Bits Bits;
  typedef typename E::Value Value;
  const int LANES = 16 / sizeof(Bits), LOADS = E::loads;
  const u32 step = FLAT ? KEY_STEP : item.step[0];
  Value low = INF, high = -INF;
  // Back to front: the end is what the op has left in the cache, and the front is what the next op will read first.
  for (i64 round = rounds - 1 - block; round >= 0; round -= item.blocks) {
    const u64 first = round * (THREADS * LOADS) + threadIdx.x;
    uint4 loaded[LOADS];
    u32 ts[LOADS];
#pragma unroll
    for (int k = 0; k < LOADS; k++) {
      u64 n = (first + k * THREADS) * LANES;
      ts[k] = KEY_START + (u32)n * step;
      loaded[k] = *(const uint4*)(data + (FLAT || item.dims == 1 ? n : locate(item, width, n, ts[k])));
    }
    u64 hash = 0;
    Value lowest = low, highest = high, total = 0, magnitude = 0, a = 0, b = 0;
    const bool widened = widen_in_pairs<E>(loaded, lowest, highest);
#pragma unroll
    for (int k = 0; k < LOADS; k++) {
#pragma unroll
      for (int j = 0; j < LANES; j++) {
        Bits bits = lane_of<Bits>(loaded[k], j);
        Value x = E::value(bits);
        u32 key = key_of(ts[k] + j * step);
        hash += hash_of(bits, key);
        if (!widened) lowest = least(lowest, x), highest = most(highest, x);
        total += x;
        magnitude += size_of(x);
        a += x * weight_of(key);
        b += x * weight_of(key * KEY_SECOND);
      }
    }
    if (magnitude < (Value)1e37f) {
      low = lowest, high = highest;
      sums.hash += hash, sums.total += total, sums.magnitude += magnitude, sums.a += a, sums.b += b;
    } else {
#pragma unroll 1
      for (int k = 0; k < LOADS; k++) {
        u32 t;
        u64 at = locate(item, width, (first + k * THREADS) * LANES, t);
#pragma unroll 1
        for (int j = 0; j < LANES; j++) add_one<E>(sums, data[at + j], t + j * step);
      }
    }
  }
  sums.low = fmin(sums.low, (double)low);
  sums.high = fmax(sums.high, (double)high);
}

template <class E> __device__ inline Sums scan(const Item& item, const char* start, u32 block) {
  typedef typename E::Bits Bits;
  const u64 ROUND = THREADS * E::loads * (16 / sizeof(Bits));  // elements
  const Bits* data = (const Bits*)start;
  const u64 threads = (u64)item.blocks * THREADS, thread = (u64)block * THREADS + threadIdx.x;
  const bool fits = item.vectors_fit && (u64)start % 16 == 0;
  // A row may end in a part of a vector, as where a compiler has padded the rows of a matrix.
  const u32 ragged = fits && item.dims > 1 ? item.size[0] % (16 / sizeof(Bits)) : 0;
  const u64 width = item.size[0] - ragged, ends = ragged ? item.count / item.size[0] * ragged : 0;
  const u64 count = item.count - ends, rounds = fits ? count / ROUND : 0;
  Sums sums = nothing();
  // A loop of its own for contiguous memory pays only in the half types.
  if (sizeof(Bits) == 2 && E::loads > 1 && item.dims == 1) add_rounds<E, true>(sums, item, width, data, block, rounds);
  else add_rounds<E, false>(sums, item, width, data, block, rounds);

  // What does not fill a round, or cannot be loaded as vectors; then the ends of the rows.
#pragma unroll 4
  for (u64 n = rounds * ROUND + thread; n < item.count; n += threads) {
    u32 t;
    const u64 skipped = n < count ? 0 : width;
    u64 at = locate(item, n < count ? width : ragged, n < count ? n : n - count, t);
    add_one<E>(sums, data[at + skipped], t + (u32)skipped * item.step[0]);
  }
  return sums;
}

__device__ inline void merge(Sums& into, const Sums& more) {
  into.hash += more.hash, into.nan += more.nan, into.inf += more.inf;
  into.low = fmin(into.low, more.low), into.high = fmax(into.high, more.high);
  into.total += more.total, into.magnitude += more.magnitude, into.a += more.a, into.b += more.b;
}

__device__ inline void merge_warp(Sums& sums, int width) {
#define DOWN(field) __shfl_down_sync(0xFFFFFFFF, sums.field, distance)
#pragma unroll 1
  for (int distance = width / 2; distance; distance /= 2)
    merge(sums, {DOWN(hash), DOWN(nan), DOWN(inf), DOWN(low), DOWN(high), DOWN(total), DOWN(magnitude), DOWN(a), DOWN(b)});
}

// Thread 0 ends up with the block's result.
__device__ inline void merge_block(Sums& sums) {
  __shared__ Sums warps[THREADS / 32];
  merge_warp(sums, 32);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x < 32) {
    sums = threadIdx.x < THREADS / 32 ? warps[threadIdx.x] : nothing();
    merge_warp(sums, THREADS / 32);
  }
}

// Calls `work` with a value of the element type at that position in ELEMENTS.
template <class Work> __device__ inline void with_element(u32 element, Work work) {
  switch (element) {
    case 0: return work(F32());
    case 1: return work(F16());
    case 2: return work(BF16());
    case 3: return work(F64());
    case 4: return work(E4M3());
    case 5: return work(E5M2());
    case 6: return work(U8());
    case 7: return work(I8());
    case 8: return work(U16());
    case 9: return work(I16());
    case 10: return work(U32());
    case 11: return work(I32());
    case 12: return work(U64());
    default: return work(I64());
  }
}

// The op is over, or this kernel would not have started: that makes it the op's end mark.
__device__ inline void mark_end(char* marker_buffer, i64 index) {
  if (blockIdx.x == 0 && threadIdx.x == 0) ((volatile u32*)marker_buffer)[index % MARK_SLOTS * 2 + 1] = (u32)(index + 1);
}

// Adds up the threads of all the blocks that share the launch's tensor `which`. True in the one thread that has the total.
__device__ inline bool merge_blocks(Sums& sums, Scratch& scratch, u32 which, u32 first_block, u32 blocks) {
  merge_block(sums);
  if (blocks > 1) {  // the block that finishes last adds up the others
    __shared__ bool is_last;
    if (threadIdx.x == 0) {
      scratch.partial[blockIdx.x] = sums;
      __threadfence();
      is_last = atomicInc(&scratch.finished[which], blocks - 1) == blocks - 1;  // wraps back to 0
    }
    __syncthreads();
    if (!is_last) return false;
    __threadfence();
    sums = nothing();
    for (u32 other = threadIdx.x; other < blocks; other += THREADS) {
      const volatile Sums& p = scratch.partial[first_block + other];
      merge(sums, {p.hash, p.nan, p.inf, p.low, p.high, p.total, p.magnitude, p.a, p.b});
    }
    merge_block(sums);
  }
  return threadIdx.x == 0;
}

__device__ inline void publish(const Sums& sums, char* marker_buffer, u64 ticket, i64 index, u32 position) {
  Slot& slot = ((Slot*)(marker_buffer + DIGESTS_OFFSET))[ticket % DIGEST_SLOTS];
  slot.tag = index << POSITION_BITS | position;
  slot.sums = sums;
  __threadfence_system();
  *(volatile u64*)&slot.ticket = ticket + 1;
}

template <int N> __device__ inline void digest_items(const Launch<N>& launch) {
  mark_end(launch.marker_buffer, launch.index);
  u32 which = 0;
  while (which + 1 < launch.items && blockIdx.x >= launch.item[which + 1].first_block) which++;
  const Item& item = launch.item[which];
  Sums sums;
  with_element(item.element, [&](auto element) {
    sums = scan<decltype(element)>(item, launch.storage[which] + item.offset, blockIdx.x - item.first_block);
  });
  if (merge_blocks(sums, *launch.scratch, which, item.first_block, item.blocks))
    publish(sums, launch.marker_buffer, launch.ticket + which, launch.index, item.position);
}

#define KERNEL(name, N) \
  extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) name(const __grid_constant__ Launch<N> launch) { digest_items(launch); }
KERNEL(digest, MAX_ITEMS)
KERNEL(digest_few, FEW_ITEMS)
