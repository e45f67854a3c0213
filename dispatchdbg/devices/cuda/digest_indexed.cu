// Digests the elements that an indexed write selects (model/indexed.py), and publishes the result like `digest`.
// It is compiled after digest.cu, whose helpers it uses, and must agree with devices/indexed.py.

struct IndexTensor {
  u64 on_host;  // if so, its address is an offset into `host_indices`
  u64 itemsize;
  i64 bound;
  u64 step;
  u64 stride[INDEXED_DIMS];
};
struct IndexedLaunch {  // dimensions come innermost first
  i64 index;
  u64 ticket;
  Scratch* scratch;
  const char* target;
  u64 address[INDEX_TENSORS];
  char* marker_buffer;
  u64 count, element, parts, dims, tensors;  // a complex number has two parts
  u64 size[INDEXED_DIMS], stride[INDEXED_DIMS];
  IndexTensor tensor[INDEX_TENSORS];
  i64 host_indices[HOST_INDEX_BYTES / 8];
};

// How many elements from a tensor's first the nth of the selection lies, by these strides.
__device__ inline u64 offset_by(const IndexedLaunch& launch, const u64* stride, u32 n) {
  u64 at = 0;
#pragma unroll 1
  for (u32 d = 0; d < launch.dims; d++) {
    const u32 size = (u32)launch.size[d];
    at += (n % size) * stride[d];
    n /= size;
  }
  return at;
}

// An index that is out of range is taken as 0. Only the op may fault on it, or else the op would not be blamed.
__device__ inline i64 index_at(const IndexedLaunch& launch, u32 which, u32 n) {
  const IndexTensor& tensor = launch.tensor[which];
  const u64 address = launch.address[which], at = offset_by(launch, tensor.stride, n);
  i64 value;
  if (tensor.on_host) value = launch.host_indices[address / 8 + at];
  else if (tensor.itemsize == 8) value = ((const i64*)address)[at];
  else value = ((const int*)address)[at];
  if (value < 0) value += tensor.bound;
  return value >= 0 && value < tensor.bound ? value : 0;
}

template <class E> __device__ inline void add_from(Sums& sums, const char* target, u64 at, u32 t) {
  add_one<E>(sums, ((const typename E::Bits*)target)[at], t);
}

__device__ inline void add_any(Sums& sums, u32 element, const char* target, u64 at, u32 t) {
  switch (element) {
    case 0: return add_from<F32>(sums, target, at, t);
    case 1: return add_from<F16>(sums, target, at, t);
    case 2: return add_from<BF16>(sums, target, at, t);
    case 3: return add_from<F64>(sums, target, at, t);
    case 4: return add_from<E4M3>(sums, target, at, t);
    case 5: return add_from<E5M2>(sums, target, at, t);
    case 6: return add_from<U8>(sums, target, at, t);
    case 7: return add_from<I8>(sums, target, at, t);
    case 8: return add_from<U16>(sums, target, at, t);
    case 9: return add_from<I16>(sums, target, at, t);
    case 10: return add_from<U32>(sums, target, at, t);
    case 11: return add_from<I32>(sums, target, at, t);
    case 12: return add_from<U64>(sums, target, at, t);
    default: return add_from<I64>(sums, target, at, t);
  }
}

__device__ inline void add_selected(Sums& sums, const IndexedLaunch& launch, u32 n) {
  u64 at = offset_by(launch, launch.stride, n);
  u32 label = 0;
#pragma unroll 1
  for (u32 which = 0; which < launch.tensors; which++) {
    const u64 value = index_at(launch, which, n);
    at += value * launch.tensor[which].step;
    label = label * (u32)launch.tensor[which].bound + (u32)value;
  }
  sums.hash += hash_of<u32>(label * KEY_SECOND, key_of(KEY_START + n * KEY_STEP));
  const u32 parts = (u32)launch.parts;
#pragma unroll 1
  for (u32 part = 0; part < parts; part++)
    add_any(sums, (u32)launch.element, launch.target, at * parts + part, KEY_START + (n * parts + part) * KEY_STEP);
}

extern "C" __global__ void __launch_bounds__(THREADS) digest_indexed(const __grid_constant__ IndexedLaunch launch) {
  // The op is over, or this kernel would not have started: that makes it the op's end mark.
  if (blockIdx.x == 0 && threadIdx.x == 0)
    ((volatile u32*)launch.marker_buffer)[launch.index % MARK_SLOTS * 2 + 1] = (u32)(launch.index + 1);

  Sums sums = nothing();
  for (u64 n = blockIdx.x * THREADS + threadIdx.x; n < launch.count; n += gridDim.x * THREADS)
    add_selected(sums, launch, (u32)n);
  merge_block(sums);

  if (gridDim.x > 1) {  // the block that finishes last adds up the others
    __shared__ bool is_last;
    Scratch& scratch = *launch.scratch;
    if (threadIdx.x == 0) {
      scratch.partial[blockIdx.x] = sums;
      __threadfence();
      is_last = atomicInc(&scratch.finished[0], gridDim.x - 1) == gridDim.x - 1;  // wraps back to 0
    }
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    sums = nothing();
    for (u32 other = threadIdx.x; other < gridDim.x; other += THREADS) {
      const volatile Sums& p = scratch.partial[other];
      merge(sums, {p.hash, p.nan, p.inf, p.low, p.high, p.total, p.magnitude, p.a, p.b});
    }
    merge_block(sums);
  }

  if (threadIdx.x == 0) {
    Slot& slot = ((Slot*)(launch.marker_buffer + DIGESTS_OFFSET))[launch.ticket % DIGEST_SLOTS];
    slot.tag = launch.index << POSITION_BITS;  // the written tensor is the op's only output
    slot.sums = sums;
    __threadfence_system();
    *(volatile u64*)&slot.ticket = launch.ticket + 1;
  }
}
