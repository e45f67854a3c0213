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
  with_element((u32)launch.element, [&](auto element) {
    typedef decltype(element) E;
#pragma unroll 1
    for (u32 part = 0; part < parts; part++)
      add_one<E>(sums, ((const typename E::Bits*)launch.target)[at * parts + part], KEY_START + (n * parts + part) * KEY_STEP);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) digest_indexed(const __grid_constant__ IndexedLaunch launch) {
  mark_end(launch.marker_buffer, launch.index);
  Sums sums = nothing();
  for (u64 n = blockIdx.x * THREADS + threadIdx.x; n < launch.count; n += gridDim.x * THREADS)
    add_selected(sums, launch, (u32)n);
  if (merge_blocks(sums, *launch.scratch, 0, 0, gridDim.x))
    publish(sums, launch.marker_buffer, launch.ticket, launch.index, 0);  // the written tensor is the op's only output
}
