// Carries out a table of strided moves in one launch. `table.rs` builds the table, and
// `scripts/build-ptx` turns this file into `kernel.ptx`. It includes nothing, so NVRTC alone compiles it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { THREADS = 256, UNROLL = 4, ROUNDS = 4, TILE = 64, TILES_PER_BLOCK = 8, AXES = 5, STEPS = 6, LANES = 8 };
enum Kind { COPY, COMPARE, CAST, CONVERT, TRANSPOSE };
enum Type { RAW, F64, F32, F16, BF16 };
enum Operator { KEEP, ADD, MULTIPLY, DIVIDE };

struct Axis {
  u64 from, to;  // Bytes.
  u32 extent, magic, shift, unused;
};

struct Step {
  double operand;
  u32 op, result;
};

struct Entry {
  u64 from, to;
  u32 first_block, units, kind;
  u32 size, result_size;  // Bytes that one access reads and writes.
  u32 type, result, axes, steps;
  u32 flag;            // COMPARE sets this one.
  u32 rows, columns;   // TRANSPOSE: units are tiles, and the first two axes count them.
  u32 wide, unused;    // TRANSPOSE: whole 16-byte accesses fit.
  Axis axis[AXES];     // Innermost first.
  Step step[STEPS];
};

struct alignas(16) Wide {
  u32 word[4];
};

// The tests' stand-in for the driver defines these itself, with bounds checks.
#ifndef HOST_DOUBLE
template <class T> __device__ inline T load(u64 address) { return *(const T*)__cvta_global_to_generic(address); }
template <class T> __device__ inline void store(u64 address, T value) { *(T*)__cvta_global_to_generic(address) = value; }

__device__ inline float half_value(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u16 nearest_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

// Casts go by way of float32's bits. NaNs come out as they do on the CPU.
__device__ inline u32 widen(u32 bits, u32 type) {
  if (type != F16) return type == BF16 ? bits << 16 : bits;
  if ((bits & 0x7fff) > 0x7c00) return (bits & 0x8000) << 16 | 0x7fc00000 | (bits & 0x3ff) << 13;
  return __float_as_uint(half_value(bits));
}

__device__ inline u32 narrow(u32 bits, u32 type) {
  bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  if (type == BF16) return is_nan ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type == F16) return is_nan ? (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x3ff) : nearest_half(__uint_as_float(bits));
  return bits;
}

__device__ inline u32 load_bits(u64 address, u32 size) {
  return size == 4 ? load<u32>(address) : size == 2 ? load<u16>(address) : load<u8>(address);
}

__device__ inline void store_bits(u64 address, u32 size, u32 bits) {
  if (size == 4) store<u32>(address, bits);
  else if (size == 2) store<u16>(address, bits);
  else store<u8>(address, bits);
}

// Division by multiplication, exact below 2^31.
__device__ inline u32 quotient(u32 n, const Axis& axis) { return (__umulhi(n, axis.magic) + n) >> axis.shift; }

__device__ inline void locate(const Entry& entry, u32 unit, u64& from, u64& to) {
  from = entry.from, to = entry.to;
  for (u32 k = 0; k < entry.axes; k++) {
    u32 outer = quotient(unit, entry.axis[k]), index = unit - outer * entry.axis[k].extent;
    from += index * entry.axis[k].from;
    to += index * entry.axis[k].to;
    unit = outer;
  }
}

template <class T> __device__ inline bool differ(T a, T b) { return a != b; }

__device__ inline bool differ(Wide a, Wide b) {
  return (a.word[0] ^ b.word[0]) | (a.word[1] ^ b.word[1]) | (a.word[2] ^ b.word[2]) | (a.word[3] ^ b.word[3]);
}

// All of a round's loads are issued before its first store, to keep the memory system busy.
template <class T> __device__ inline void copy_or_compare(const Entry& entry, u32 unit, u64 flags) {
  for (u32 round = 0; round < ROUNDS && unit < entry.units; round++, unit += UNROLL * THREADS) {
    T values[UNROLL];
    u64 from, to[UNROLL];
#pragma unroll
    for (u32 k = 0; k < UNROLL; k++) {
      if (unit + k * THREADS >= entry.units) continue;
      locate(entry, unit + k * THREADS, from, to[k]);
      values[k] = load<T>(from);
    }
#pragma unroll
    for (u32 k = 0; k < UNROLL; k++) {
      if (unit + k * THREADS >= entry.units) continue;
      if (entry.kind == COPY) store<T>(to[k], values[k]);
      else if (differ(values[k], load<T>(to[k]))) store<u32>(flags + 4ull * entry.flag, 1);
    }
  }
}

// Eight neighbouring elements of two or four bytes each.
__device__ inline void cast_lanes(const Entry& entry, u64 from, u64 to) {
  Wide low = load<Wide>(from), high = entry.type == F32 ? load<Wide>(from + 16) : low;
  u32 bits[LANES];
#pragma unroll
  for (u32 k = 0; k < LANES; k++) {
    u32 stored = entry.type == F32 ? (k < 4 ? low : high).word[k % 4] : low.word[k / 2] >> 16 * (k % 2) & 0xffff;
    bits[k] = narrow(widen(stored, entry.type), entry.result);
  }
#pragma unroll
  for (u32 k = 0; k < 4; k++) {
    low.word[k] = entry.result == F32 ? bits[k] : bits[2 * k] | bits[2 * k + 1] << 16;
    high.word[k] = bits[k + 4];
  }
  store<Wide>(to, low);
  if (entry.result == F32) store<Wide>(to + 16, high);
}

// Any steps on one element. Below float64, computing in float64 and rounding equals computing in float32.
__device__ inline void convert(const Entry& entry, u64 from, u64 to) {
  u32 type = entry.type;
  double value = type == F64 ? load<double>(from) : __uint_as_float(widen(load_bits(from, entry.size), type));
  for (u32 k = 0; k < entry.steps; k++) {
    const Step& step = entry.step[k];
    double operand = type == F64 ? step.operand : (float)step.operand;
    if (step.op != KEEP) value = step.op == ADD ? value + operand : step.op == MULTIPLY ? value * operand : value / operand;
    type = step.result;
    if (type != F64) value = __uint_as_float(widen(narrow(__float_as_uint((float)value), type), type));
  }
  if (type != F64) store_bits(to, entry.result_size, narrow(value != value ? 0x7fc00000 : __float_as_uint((float)value), type));
  else if (value != value) store<u64>(to, 0x7ff8ull << 48);
  else store<double>(to, value);
}

// Reads a tile along the source's rows and writes it along the destination's, so that both are coalesced.
template <u32 COUNT>
__device__ inline void transpose(const Entry& entry, u32 unit, u32 (*tile)[TILE + 1]) {
  u64 from, to;
  locate(entry, unit, from, to);
  u32 down = quotient(unit, entry.axis[0]), across = unit - down * entry.axis[0].extent;
  down -= quotient(down, entry.axis[1]) * entry.axis[1].extent;
  u32 width = entry.columns - across * TILE, height = entry.rows - down * TILE;
  u64 from_pitch = entry.axis[0].from / TILE, to_pitch = entry.axis[1].to / TILE;
#pragma unroll 4
  for (u32 at = threadIdx.x * COUNT; at < TILE * TILE; at += THREADS * COUNT) {
    u32 column = at / TILE, row = at % TILE;
    if (column >= width || row >= height) continue;
    u64 address = from + column * from_pitch + row * entry.size;
    if (COUNT == 1) {
      tile[column][row] = narrow(widen(load_bits(address, entry.size), entry.type), entry.result);
      continue;
    }
    Wide wide = load<Wide>(address);
#pragma unroll
    for (u32 k = 0; k < COUNT; k++) tile[column][row + k] = COUNT == 4 ? wide.word[k % 4] : wide.word[k / 2] >> 16 * (k % 2) & 0xffff;
  }
  __syncthreads();
  for (u32 at = threadIdx.x * COUNT; at < TILE * TILE; at += THREADS * COUNT) {
    u32 row = at / TILE, column = at % TILE;
    if (column >= width || row >= height) continue;
    u64 address = to + row * to_pitch + column * entry.result_size;
    if (COUNT == 1) {
      store_bits(address, entry.result_size, tile[column][row]);
      continue;
    }
    Wide wide;
#pragma unroll
    for (u32 k = 0; k < 4; k++) wide.word[k] = COUNT == 4 ? tile[column + k][row] : tile[column + 2 * k][row] | tile[column + 2 * k + 1][row] << 16;
    store<Wide>(address, wide);
  }
  __syncthreads();
}

// Every block has the same amount of work, and finds its entry by bisection.
extern "C" __global__ void __launch_bounds__(THREADS, 4) run_table(const Entry* __restrict__ table, u32 entries, u64 flags) {
  __shared__ u32 tile[TILE][TILE + 1];
  u32 low = 0;
  for (u32 high = entries; high - low > 1;) {
    u32 middle = (low + high) / 2;
    if (table[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  const Entry& entry = table[low];
  u32 block = blockIdx.x - entry.first_block, unit = block * (THREADS * UNROLL * ROUNDS) + threadIdx.x;

  if (entry.kind == TRANSPOSE) {
    for (unit = block * TILES_PER_BLOCK; unit < (block + 1) * TILES_PER_BLOCK && unit < entry.units; unit++) {
      if (!entry.wide) transpose<1>(entry, unit, tile);
      else if (entry.size == 2) transpose<8>(entry, unit, tile);
      else transpose<4>(entry, unit, tile);
    }
  } else if (entry.kind == CAST || entry.kind == CONVERT) {
    for (u32 k = 0; k < UNROLL * ROUNDS && unit < entry.units; k++, unit += THREADS) {
      u64 from, to;
      locate(entry, unit, from, to);
      if (entry.kind == CONVERT) convert(entry, from, to);
      else if (entry.size >= 16) cast_lanes(entry, from, to);
      else store_bits(to, entry.result_size, narrow(widen(load_bits(from, entry.size), entry.type), entry.result));
    }
  } else if (entry.size == 16) copy_or_compare<Wide>(entry, unit, flags);
  else if (entry.size == 8) copy_or_compare<u64>(entry, unit, flags);
  else if (entry.size == 4) copy_or_compare<u32>(entry, unit, flags);
  else if (entry.size == 2) copy_or_compare<u16>(entry, unit, flags);
  else copy_or_compare<u8>(entry, unit, flags);
}
