// Each kernel carries out a table of strided moves in one launch. `table.rs` builds the tables, and
// `scripts/build-ptx` turns this file and `formulas.cu` into `kernel.ptx`.
// They include nothing, so NVRTC alone compiles them.
//
// Memory is the limit, so every kernel issues a round of loads before its first store, and finds its addresses by
// division once and by addition afterwards.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { THREADS = 256, TILE = 64, TILES_DOWN = 4, PATCHES = 16, AXES = 5, STEPS = 6 };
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

// A unit is the work of one thread, or in a transpose that of one block. There the first two axes count blocks.
struct Entry {
  u64 from, to;
  u64 from_step, to_step;  // Bytes between a thread's successive accesses.
  u32 first_block, units;
  u32 size, result_size;   // Bytes of an element. `copy` and `compare` take an aligned run of up to 16 as one.
  u32 type, axes, steps;
  u32 flag;                // A check sets this one.
  u32 repeats;             // Accesses for each thread.
  u32 folded, longer;      // The first `longer` indices of axis `folded` have one more repeat.
  u32 rows, columns;       // Of a transpose's result: elements, or patches if it is wide.
  u32 is_check;            // If so, a conversion stores nothing, and looks for infinity in float16.
  Axis axis[AXES];         // Innermost first.
  Step step[STEPS];
};

template <u32 BYTES> struct alignas(BYTES) Words {
  u32 word[BYTES / 4];
};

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

// Arrays stay in registers only if every index is a constant.
#define UNROLLED(k, count) _Pragma("unroll") for (int k = 0; k < (int)(count); k++)

// `blocks` must fit on a multiprocessor together, which limits the registers.
#define KERNEL(name, blocks) \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const Entry* __restrict__ table, u32 entries, u64 flags)

// ---- Values ----

__device__ inline bool is_nan(u32 bits) { return __uint_as_float(bits) != __uint_as_float(bits); }

// Casts go by way of float32's bits. NaNs come out as they do on the CPU.
__device__ inline u32 widen(u32 bits, u32 type) {
  if (type != F16) return type == BF16 ? bits << 16 : bits;
  u32 wide = __float_as_uint(half_value(bits)), nan = (bits & 0x8000) << 16 | 0x7fc00000 | (bits & 0x3ff) << 13;
  return is_nan(wide) ? nan : wide;
}

__device__ inline u32 narrow(u32 bits, u32 type) {
  if (type == BF16) return is_nan(bits) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type != F16) return bits;
  u32 half = nearest_half(__uint_as_float(bits)), nan = (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x3ff);
  return is_nan(bits) ? nan : half;
}

// Puts N values of at most 32 bits through the entry's steps. Each choice is made once for all of them.
template <u32 N> __device__ inline void apply_steps(const Entry& entry, u32 (&bits)[N]) {
  u32 type = entry.type;
  for (u32 index = 0; index < entry.steps; index++) {
    if (type == BF16) UNROLLED(k, N) bits[k] = widen(bits[k], BF16);
    if (type == F16) UNROLLED(k, N) bits[k] = widen(bits[k], F16);

    const Step& step = entry.step[index];
    float operand = step.operand;
    if (step.op == ADD) UNROLLED(k, N) bits[k] = __float_as_uint(__uint_as_float(bits[k]) + operand);
    if (step.op == MULTIPLY) UNROLLED(k, N) bits[k] = __float_as_uint(__uint_as_float(bits[k]) * operand);
    if (step.op == DIVIDE) UNROLLED(k, N) bits[k] = __float_as_uint(__uint_as_float(bits[k]) / operand);
    // Only a lone cast keeps a NaN's sign and payload.
    if (step.op != KEEP || entry.steps > 1) UNROLLED(k, N) bits[k] = is_nan(bits[k]) ? 0x7fc00000 : bits[k];

    type = step.result;
    if (type == BF16) UNROLLED(k, N) bits[k] = narrow(bits[k], BF16);
    if (type == F16) UNROLLED(k, N) bits[k] = narrow(bits[k], F16);
  }
}

// ---- Addresses ----

struct Cursor {
  u64 from, to;
  int repeats;
};

// Division by multiplication, exact below 2^31.
__device__ inline u32 quotient(u32 n, const Axis& axis) { return (__umulhi(n, axis.magic) + n) >> axis.shift; }

__device__ inline Cursor locate(const Entry& entry, u32 unit) {
  Cursor at = {entry.from, entry.to, (int)entry.repeats};
#pragma unroll 1
  for (u32 k = 0; k < entry.axes; k++) {
    u32 outer = quotient(unit, entry.axis[k]), index = unit - outer * entry.axis[k].extent;
    at.from += index * entry.axis[k].from;
    at.to += index * entry.axis[k].to;
    if (k == entry.folded && index < entry.longer) at.repeats++;
    unit = outer;
  }
  return at;
}

// Blocks have about the same amount of work, and each finds its entry by bisection.
__device__ inline const Entry& own_entry(const Entry* table, u32 entries) {
  u32 low = 0;
  for (u32 high = entries; high - low > 1;) {
    u32 middle = (low + high) / 2;
    if (table[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  return table[low];
}

__device__ inline Cursor own_cursor(const Entry& entry) {
  u32 unit = (blockIdx.x - entry.first_block) * THREADS + threadIdx.x;
  return unit < entry.units ? locate(entry, unit) : Cursor{};
}

// Loads the first `count` of N values that lie `step` apart, and leaves `address` after all N.
template <class T, class Value, u32 N> __device__ inline void load_round(u64& address, u64 step, int count, Value (&values)[N]) {
  UNROLLED(k, N) {
    values[k] = {};
    if (k < count) values[k] = load<T>(address);
    address += step;
  }
}

template <class T, class Value, u32 N> __device__ inline void store_round(u64& address, u64 step, int count, const Value (&values)[N]) {
  UNROLLED(k, N) {
    if (k < count) store<T>(address, values[k]);
    address += step;
  }
}

template <u32 N> __device__ inline void load_elements(u64& address, u64 step, int count, u32 size, u32 (&bits)[N]) {
  if (size == 4) load_round<u32>(address, step, count, bits);
  else if (size == 2) load_round<u16>(address, step, count, bits);
  else load_round<u8>(address, step, count, bits);
}

template <u32 N> __device__ inline void store_elements(u64& address, u64 step, int count, u32 size, const u32 (&bits)[N]) {
  if (size == 4) store_round<u32>(address, step, count, bits);
  else if (size == 2) store_round<u16>(address, step, count, bits);
  else store_round<u8>(address, step, count, bits);
}

template <u32 SIZE, u32 BYTES> __device__ inline u32 element(const Words<BYTES>& words, u32 index) {
  return words.word[index * SIZE / 4] >> index * SIZE % 4 * 8 & ~0u >> (32 - 8 * SIZE);
}

// BYTES' worth of the elements that are STRIDE apart in `bits`.
template <u32 SIZE, u32 BYTES, u32 STRIDE> __device__ inline Words<BYTES> pack(const u32* bits) {
  Words<BYTES> words = {};
  UNROLLED(k, BYTES / SIZE) words.word[k * SIZE / 4] |= bits[k * STRIDE] << k * SIZE % 4 * 8;
  return words;
}

// A quad is four neighbouring elements, which one access moves. A round has eight.
template <u32 SIZE> __device__ inline void load_quads(u64& address, u64 step, int count, u32 (&bits)[32]) {
  Words<4 * SIZE> quads[8];
  load_round<Words<4 * SIZE>>(address, step, count, quads);
  UNROLLED(k, 32) bits[k] = element<SIZE>(quads[k / 4], k % 4);
}

template <u32 SIZE> __device__ inline void store_quads(u64& address, u64 step, int count, const u32 (&bits)[32]) {
  Words<4 * SIZE> quads[8];
  UNROLLED(k, 8) quads[k] = pack<SIZE, 4 * SIZE, 1>(bits + 4 * k);
  store_round<Words<4 * SIZE>>(address, step, count, quads);
}

// ---- Moves in which neighbouring threads are neighbours on both sides ----

template <class T, u32 N> __device__ inline void copy_as(const Entry& entry, Cursor at) {
  for (; at.repeats > 0; at.repeats -= N) {
    T values[N];
    load_round<T>(at.from, entry.from_step, at.repeats, values);
    store_round<T>(at.to, entry.to_step, at.repeats, values);
  }
}

KERNEL(copy, 4) {
  const Entry& entry = own_entry(table, entries);
  Cursor at = own_cursor(entry);
  if (entry.size == 16) copy_as<Words<16>, 8>(entry, at);
  else if (entry.size == 8) copy_as<u64, 8>(entry, at);
  else if (entry.size == 4) copy_as<u32, 16>(entry, at);
  else if (entry.size == 2) copy_as<u16, 16>(entry, at);
  else copy_as<u8, 16>(entry, at);
}

template <class T> __device__ inline bool differ(T a, T b) { return a != b; }

__device__ inline bool differ(Words<16> a, Words<16> b) {
  return (a.word[0] ^ b.word[0]) | (a.word[1] ^ b.word[1]) | (a.word[2] ^ b.word[2]) | (a.word[3] ^ b.word[3]);
}

template <class T> __device__ inline void compare_as(const Entry& entry, Cursor at, u64 flags) {
  bool differs = false;
  for (; at.repeats > 0; at.repeats -= 4) {
    T first[4], second[4];
    load_round<T>(at.from, entry.from_step, at.repeats, first);
    load_round<T>(at.to, entry.to_step, at.repeats, second);
    UNROLLED(k, 4) differs |= differ(first[k], second[k]);
  }
  if (differs) store<u32>(flags + 4ull * entry.flag, 1);
}

KERNEL(compare, 4) {
  const Entry& entry = own_entry(table, entries);
  Cursor at = own_cursor(entry);
  if (entry.size == 16) compare_as<Words<16>>(entry, at, flags);
  else if (entry.size == 8) compare_as<u64>(entry, at, flags);
  else if (entry.size == 4) compare_as<u32>(entry, at, flags);
  else if (entry.size == 2) compare_as<u16>(entry, at, flags);
  else compare_as<u8>(entry, at, flags);
}

template <u32 N> __device__ inline void flag_infinity(const Entry& entry, const u32 (&halves)[N], u64 flags) {
  bool has_found = false;
  UNROLLED(k, N) has_found |= (halves[k] & 0x7fff) == 0x7c00;
  if (has_found) store<u32>(flags + 4ull * entry.flag, 1);
}

KERNEL(convert, 4) {
  const Entry& entry = own_entry(table, entries);
  for (Cursor at = own_cursor(entry); at.repeats > 0; at.repeats -= 16) {
    u32 bits[16];
    load_elements(at.from, entry.from_step, at.repeats, entry.size, bits);
    apply_steps(entry, bits);
    if (entry.is_check) flag_infinity(entry, bits, flags);
    else store_elements(at.to, entry.to_step, at.repeats, entry.result_size, bits);
  }
}

__device__ inline void convert_quads(const Entry& entry, u64& from, int count, u32 (&bits)[32]) {
  if (entry.size == 4) load_quads<4>(from, entry.from_step, count, bits);
  else load_quads<2>(from, entry.from_step, count, bits);
  apply_steps(entry, bits);
}

KERNEL(convert_wide, 3) {
  const Entry& entry = own_entry(table, entries);
  for (Cursor at = own_cursor(entry); at.repeats > 0; at.repeats -= 8) {
    u32 bits[32];
    convert_quads(entry, at.from, at.repeats, bits);
    if (entry.is_check) flag_infinity(entry, bits, flags);
    else if (entry.result_size == 4) store_quads<4>(at.to, entry.to_step, at.repeats, bits);
    else store_quads<2>(at.to, entry.to_step, at.repeats, bits);
  }
}

// Steps that involve float64. Below it, computing in float64 and rounding equals computing in float32.
KERNEL(convert_double, 4) {
  const Entry& entry = own_entry(table, entries);
  for (Cursor at = own_cursor(entry); at.repeats > 0; at.repeats--, at.from += entry.from_step, at.to += entry.to_step) {
    u32 type = entry.type;
    double value;
    if (type == F64) value = load<double>(at.from);
    else value = __uint_as_float(type == F32 ? load<u32>(at.from) : widen(load<u16>(at.from), type));

    for (u32 k = 0; k < entry.steps; k++) {
      const Step& step = entry.step[k];
      double operand = type == F64 ? step.operand : (float)step.operand;
      if (step.op == ADD) value += operand;
      if (step.op == MULTIPLY) value *= operand;
      if (step.op == DIVIDE) value /= operand;
      type = step.result;
      if (type != F64) value = __uint_as_float(widen(narrow(__float_as_uint((float)value), type), type));
    }

    u32 single = value != value ? 0x7fc00000 : __float_as_uint((float)value);
    if (entry.is_check) flag_infinity<1>(entry, {narrow(single, F16)}, flags);
    else if (type == F32) store<u32>(at.to, single);
    else if (type != F64) store<u16>(at.to, narrow(single, type));
    else if (value != value) store<u64>(at.to, 0x7ff8ull << 48);
    else store<double>(at.to, value);
  }
}

// ---- Transposes. The source runs along the result's columns, so a column is read and a row is written. ----

struct Tile {
  u64 from, to;
  int height, width;  // From its corner to the matrix's edges.
};

__device__ inline Tile own_tile(const Entry& entry, u32 height, u32 width) {
  u32 unit = blockIdx.x - entry.first_block;
  Cursor corner = locate(entry, unit);
  u32 down = quotient(unit, entry.axis[0]), across = unit - down * entry.axis[0].extent;
  down -= quotient(down, entry.axis[1]) * entry.axis[1].extent;
  return {corner.from, corner.to, (int)(entry.rows - down * height), (int)(entry.columns - across * width)};
}

// Single elements, of any alignment, by way of shared memory. Its padding keeps a warp's accesses in different banks.
__device__ inline void turn_tile(const Entry& entry, Tile tile, u32 (*shared)[TILE + 1]) {
  enum { GROUPS = THREADS / TILE, EACH = TILE / GROUPS };
  const Axis &columns = entry.axis[0], &rows = entry.axis[1];
  int lane = threadIdx.x % TILE, first = threadIdx.x / TILE * EACH;
  u32 bits[EACH];

  u64 from = tile.from + lane * (rows.from / (TILES_DOWN * TILE)) + first * entry.from_step;
  load_elements(from, entry.from_step, lane < tile.height ? tile.width - first : 0, entry.size, bits);
  apply_steps(entry, bits);
  UNROLLED(k, EACH) shared[first + k][lane] = bits[k];
  __syncthreads();

  UNROLLED(k, EACH) bits[k] = shared[lane][first + k];
  u64 to = tile.to + lane * (columns.to / TILE) + first * entry.to_step;
  store_elements(to, entry.to_step, lane < tile.width ? tile.height - first : 0, entry.result_size, bits);
  __syncthreads();
}

// A block goes down and its neighbours are beside it, so a sector that two tiles share is still in the cache for both.
KERNEL(transpose, 4) {
  __shared__ u32 shared[TILE][TILE + 1];
  const Entry& entry = own_entry(table, entries);
  Tile tile = own_tile(entry, TILES_DOWN * TILE, TILE);
#pragma unroll 1
  for (int down = 0; down < TILES_DOWN && tile.height > 0; down++) {
    turn_tile(entry, tile, shared);
    tile.from += entry.axis[1].from / TILES_DOWN;
    tile.to += entry.axis[1].to / TILES_DOWN;
    tile.height -= TILE;
  }
}

// A patch is what one thread turns in its registers. Its rows are 16 bytes long.
template <u32 SIZE, u32 ROWS> __device__ inline void turn_patch(const Entry& entry, u64 from, u64 to) {
  enum { COLUMNS = 16 / SIZE };
  Words<ROWS * SIZE> columns[COLUMNS];
  load_round<Words<ROWS * SIZE>>(from, entry.from_step, COLUMNS, columns);
  UNROLLED(row, ROWS) {
    u32 bits[COLUMNS];
    UNROLLED(k, COLUMNS) bits[k] = element<SIZE>(columns[k], row);
    store(to, pack<SIZE, 16, 1>(bits));
    to += entry.to_step;
  }
}

// Four rows of eight elements, whatever their size.
__device__ inline void convert_patch(const Entry& entry, u64 from, u64 to) {
  u32 bits[32];
  convert_quads(entry, from, 8, bits);
  UNROLLED(row, 4) {
    if (entry.result_size == 2) {
      store(to, pack<2, 16, 4>(bits + row));
    } else {
      store(to, pack<4, 16, 4>(bits + row));
      store(to + 16, pack<4, 16, 4>(bits + 16 + row));
    }
    to += entry.to_step;
  }
}

// A warp takes 8 by 4 patches, so that it reads and writes whole sectors with no need of shared memory.
KERNEL(transpose_wide, 3) {
  const Entry& entry = own_entry(table, entries);
  Tile tile = own_tile(entry, PATCHES, PATCHES);
  const Axis &columns = entry.axis[0], &rows = entry.axis[1];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int row = warp % 2 * 8 + lane % 8, column = warp / 2 * 4 + lane / 8;
  if (row >= tile.height || column >= tile.width) return;

  u64 from = tile.from + row * (rows.from / PATCHES) + column * (columns.from / PATCHES);
  u64 to = tile.to + row * (rows.to / PATCHES) + column * (columns.to / PATCHES);
  if (entry.steps > 0) convert_patch(entry, from, to);
  else if (entry.size == 4) turn_patch<4, 4>(entry, from, to);
  else if (entry.size == 2) turn_patch<2, 8>(entry, from, to);
  else turn_patch<1, 8>(entry, from, to);
}
