// What the digest kernel takes and gives. The native front end fills these in, and kernel.py packs the same bytes.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

struct Scratch;
struct Sums {
  u64 hash, nan, inf;
  double low, high, total, magnitude, a, b;
};
struct Item {  // dimensions come in memory order, the innermost first
  u64 offset, count;
  u32 element, dims, position, first_block, blocks, vectors_fit;
  u64 size[MAX_DIMS], stride[MAX_DIMS];
  u32 step[MAX_DIMS];  // what one move along the dimension adds to a key's t
};
template <int N> struct Launch {
  i64 index;
  u64 ticket;
  Scratch* scratch;
  const char* storage[N];
  char* marker_buffer;
  u64 items;
  Item item[N];
};
