// The kernels that compute a window of a node. This file follows `kernel.cu`, and `call.rs` gives it its arguments.
// Every rounding and its order are those of `cpu/formulas.rs`, so that both give the same bytes.
//
// A thread takes eight neighbouring elements of a row, which is a word of four-bit codes.

enum Role { MAIN, SCALES, ZEROS, TABLE, GROUPS, LEFT, RIGHT, RESULT, RESULT_SCALES, MATRICES };
enum Codes { E4M3, FLOATS, BYTES, NIBBLES, NIBBLE_ROWS };
enum Recipe { MULTIPLIED, POWER_OF_TWO, DIVIDED, DIVIDED_INT4 };
// The words at `flags`. The sums of squares are two for each block of threads.
enum Outcome { NON_FINITE, STRAY_GROUP, SQUARES };

struct Matrix {
  u64 at, pitch;  // Bytes. `at` is 0 if the node has no such matrix.
  u32 columns, type;
};

struct Call {
  Matrix matrix[MATRICES];
  u32 rows, columns;
  u32 height, width;  // Of a block.
  u32 rows_skipped, columns_skipped;
  u32 kind;           // The codes or the recipe.
  u32 order;          // Of the nibbles in a word, four bits each.
  u32 divides;
  u32 team;           // The threads that encode one block together.
  float factor[2], divisor;
  u32 unused;
};

#define FORMULA(name, blocks) \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const Call* __restrict__ table, u32, u64 flags)

// The elements of one thread. Only the first `count` exist.
struct Eight {
  u32 row, column;
  int count;
};

__device__ inline Eight eight_at(const Call& call, u32 row, u32 column) {
  return {row, column, row < call.rows ? (int)call.columns - (int)column : 0};
}

// If a thread takes several `lines`, this is the first.
__device__ inline Eight own_eight(const Call& call, u32 lines = 1) {
  u32 unit = blockIdx.x * THREADS + threadIdx.x, in_row = (call.columns + 7) / 8;
  return eight_at(call, unit / in_row * lines, unit % in_row * 8);
}

__device__ inline u64 address(const Matrix& matrix, u32 row, u32 byte) { return matrix.at + row * matrix.pitch + byte; }
__device__ inline float number(const Matrix& matrix, u32 row, u32 column) { return load<float>(address(matrix, row, 4 * column)); }
__device__ inline u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }
__device__ inline float rounded(float value, u32 type) { return __uint_as_float(widen(narrow(__float_as_uint(value), type), type)); }

// Elements that do not exist are 0.
template <u32 SIZE, class T> __device__ inline void load_eight(u64 from, int count, u32 (&bits)[8]) {
  enum { BYTES = SIZE == 1 ? 8 : 16, EACH = BYTES / SIZE };
  if (count < 8 || from % BYTES != 0) return load_round<T>(from, SIZE, count, bits);
  UNROLLED(part, 8 / EACH) {
    Words<BYTES> words = load<Words<BYTES>>(from + part * BYTES);
    UNROLLED(k, EACH) bits[part * EACH + k] = element<SIZE>(words, k);
  }
}

template <u32 SIZE, class T> __device__ inline void store_eight(u64 to, int count, const u32 (&bits)[8]) {
  enum { BYTES = SIZE == 1 ? 8 : 16, EACH = BYTES / SIZE };
  if (count < 8 || to % BYTES != 0) return store_round<T>(to, SIZE, count, bits);
  UNROLLED(part, 8 / EACH) store(to + part * BYTES, pack<SIZE, BYTES, 1>(bits + part * EACH));
}

__device__ inline void load_values(const Matrix& matrix, Eight at, float (&values)[8]) {
  u32 bits[8];
  if (matrix.type == F32) load_eight<4, u32>(address(matrix, at.row, 4 * at.column), at.count, bits);
  else load_eight<2, u16>(address(matrix, at.row, 2 * at.column), at.count, bits);
  if (matrix.type == BF16) UNROLLED(k, 8) bits[k] = widen(bits[k], BF16);
  if (matrix.type == F16) UNROLLED(k, 8) bits[k] = __float_as_uint(half_value(bits[k]));
  UNROLLED(k, 8) values[k] = __uint_as_float(bits[k]);
}

__device__ inline void store_values(const Matrix& matrix, Eight at, const float (&values)[8], u64 flags) {
  u32 bits[8], largest = 0;
  UNROLLED(k, 8) bits[k] = __float_as_uint(values[k]);
  UNROLLED(k, 8) largest = k < at.count ? max(largest, magnitude(values[k])) : largest;
  u32 least_to_overflow = matrix.type == BF16 ? 0x7f7f8000 : matrix.type == F16 ? 0x477ff000 : 0x7f800000;
  if (largest >= least_to_overflow) store<u32>(flags + 4 * NON_FINITE, 1);

  if (matrix.type == BF16) UNROLLED(k, 8) bits[k] = (bits[k] + 0x7fff + (bits[k] >> 16 & 1)) >> 16;
  if (matrix.type == F16) UNROLLED(k, 8) bits[k] = nearest_half(values[k]);
  if (matrix.type == F32) store_eight<4, u32>(address(matrix, at.row, 4 * at.column), at.count, bits);
  else store_eight<2, u16>(address(matrix, at.row, 2 * at.column), at.count, bits);
}

// ---- What the threads of a block find together. All of them have to make these calls. ----

enum { FEW = 16 };

// Each result takes two rounds: a few threads combine the values of all, and then those few values are combined.
struct Exchange {
  u32 largest[THREADS], largest_of_few[THREADS];
  float squares[2][THREADS], squares_of_few[2][FEW];
};

// A team is a power of two of neighbouring threads.
__device__ inline u32 largest_in_team(Exchange& shared, u32 largest, u32 team) {
  u32 member = threadIdx.x % team, first = threadIdx.x - member, few = min(team, (u32)FEW);
  shared.largest[threadIdx.x] = largest;
  __syncthreads();
  if (member < few) {
    for (u32 other = few; other < team; other += few) largest = max(largest, shared.largest[threadIdx.x + other]);
    shared.largest_of_few[threadIdx.x] = largest;
  }
  __syncthreads();
  for (u32 other = 0; other < few; other++) largest = max(largest, shared.largest_of_few[first + other]);
  return largest;
}

__device__ inline void report_squares(Exchange& shared, const float (&squares)[2], u64 flags) {
  UNROLLED(k, 2) shared.squares[k][threadIdx.x] = squares[k];
  __syncthreads();
  if (threadIdx.x < 2 * FEW) {
    float sum = 0;
    UNROLLED(k, THREADS / FEW) sum += shared.squares[threadIdx.x / FEW][k * FEW + threadIdx.x % FEW];
    shared.squares_of_few[threadIdx.x / FEW][threadIdx.x % FEW] = sum;
  }
  __syncthreads();
  if (threadIdx.x < 2) {
    float sum = 0;
    UNROLLED(k, FEW) sum += shared.squares_of_few[threadIdx.x][k];
    store<float>(flags + 4ull * (SQUARES + 2 * blockIdx.x + threadIdx.x), sum);
  }
}

// ---- Dequantising ----

__device__ inline float e4m3_value(u32 code) {
  // In these places of a float16, its bits mean 2^-8 of its value.
  float value = half_value((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
  return (code & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : value;
}

__device__ inline void load_codes(const Call& call, Eight at, float (&values)[8]) {
  const Matrix& main = call.matrix[MAIN];
  if (call.kind == FLOATS) return load_values(main, at, values);
  u32 codes[8];
  if (call.kind == NIBBLES) {
    u64 from = address(main, at.row, at.column / 2);
    u32 word = 0, bytes = main.pitch - at.column / 2;
    if (bytes >= 4 && from % 4 == 0) word = load<u32>(from);
    else UNROLLED(k, 4) word |= k < bytes ? load<u8>(from + k) << 8 * k : 0;
    UNROLLED(k, 8) codes[k] = word >> 4 * (call.order >> 4 * k & 7) & 15;
  } else if (call.kind == NIBBLE_ROWS) {
    load_eight<1, u8>(address(main, at.row / 2, at.column), at.count, codes);
    UNROLLED(k, 8) codes[k] = codes[k] >> at.row % 2 * 4 & 15;
  } else {
    load_eight<1, u8>(address(main, at.row, at.column), at.count, codes);
  }
  if (call.kind == E4M3) UNROLLED(k, 8) values[k] = e4m3_value(codes[k]);
  else UNROLLED(k, 8) values[k] = number(call.matrix[TABLE], 0, codes[k]);
}

__device__ inline float apply_scale(const Call& call, float value, float zero, float scale) {
  return call.divides ? (value - zero) / scale : (value - zero) * scale;
}

FORMULA(decode, 4) {
  const Call& call = *table;
  Eight at = own_eight(call);
  if (at.count <= 0) return;
  float values[8];
  load_codes(call, at, values);

  const Matrix &scales = call.matrix[SCALES], &zeros = call.matrix[ZEROS], &groups = call.matrix[GROUPS];
  u32 band = (call.rows_skipped + at.row) / call.height, column = call.columns_skipped + at.column;
  u32 group = column / call.width, within = column - group * call.width;
  if (scales.at && !groups.at && within + 8 <= call.width) {
    float scale = number(scales, band, group), zero = zeros.at ? number(zeros, band, group) : 0.0f;
    UNROLLED(k, 8) values[k] = apply_scale(call, values[k], zero, scale);
  } else if (scales.at && !groups.at && !zeros.at && call.width == 1) {
    float own[8];
    load_values(scales, {band, at.column, at.count}, own);
    UNROLLED(k, 8) values[k] = apply_scale(call, values[k], 0.0f, own[k]);
  } else if (scales.at) {
    UNROLLED(k, 8) if (k < at.count) {
      u32 own = groups.at ? load<u32>(address(groups, 0, 4 * (at.column + k))) : group;
      if (own >= scales.columns) store<u32>(flags + 4 * STRAY_GROUP, 1);
      else values[k] = apply_scale(call, values[k], zeros.at ? number(zeros, band, own) : 0.0f, number(scales, band, own));
      if (++within == call.width) within = 0, group++;
    }
  }
  store_values(call.matrix[RESULT], at, values, flags);
}

// FP8 to bfloat16, where blocks and matrices are whole patches of 8 by 8. A thread takes a patch, which has one scale.
FORMULA(decode_wide, 4) {
  const Call& call = *table;
  const Matrix &main = call.matrix[MAIN], &result = call.matrix[RESULT];
  u32 unit = blockIdx.x * THREADS + threadIdx.x, in_row = call.columns / 8;
  u32 row = unit / in_row * 8, column = unit % in_row * 8;
  if (row >= call.rows) return;
  Words<8> codes[8];
  UNROLLED(line, 8) codes[line] = load<Words<8>>(address(main, row + line, column));
  float scale = number(call.matrix[SCALES], (call.rows_skipped + row) / call.height, (call.columns_skipped + column) / call.width);

  u32 largest = 0, nans = 0;
  UNROLLED(line, 8) {
    u32 bits[8];
    UNROLLED(k, 8) {
      // In these places of a float32, a code's bits mean 2^-120 of its value.
      u32 placed = (int)(codes[line].word[k / 4] << 24 - k % 4 * 8) >> 4 & 0x87f00000;
      float value = __uint_as_float(placed) * __uint_as_float(247 << 23) * scale;
      largest = max(largest, magnitude(value));
      bits[k] = (__float_as_uint(value) + 0x7fff + (__float_as_uint(value) >> 16 & 1)) >> 16;
    }
    UNROLLED(k, 2) nans |= (codes[line].word[k] & 0x7f7f7f7f) + 0x01010101;
    store(address(result, row + line, 2 * column), pack<2, 16, 1>(bits));
  }
  if (largest >= 0x7f7f8000 || nans & 0x80808080) store<u32>(flags + 4 * NON_FINITE, 1);
}

// ---- Quantising ----

struct Scaling {
  float scale, multiplier;
};

__device__ inline Scaling scaling_of(u32 recipe, float largest, u32 type) {
  if (recipe == DIVIDED || recipe == DIVIDED_INT4) {
    float scale = rounded(largest / (recipe == DIVIDED ? 448.0f : 7.5f), type);
    float epsilon = type == BF16 ? 1.0f / 128 : type == F16 ? 1.0f / 1024 : 1.0f / 8388608;
    return {scale == 0.0f ? epsilon : scale, 0.0f};
  }
  float multiplier = 1.0f / largest * 448.0f;
  if (magnitude(multiplier) >= 0x7f800000) multiplier = 1.0f;
  if (recipe == MULTIPLIED) return {1.0f / multiplier, multiplier};
  u32 bits = max(__float_as_uint(1.0f / multiplier), 1u << 23);
  float exponent = (float)(bits >> 23) - 127.0f, fraction = __uint_as_float(bits & 0x7fffff | 127 << 23) - 1.0f;
  float scale = __uint_as_float((bits >> 23) + (exponent + fraction * 1.44269504f > exponent) << 23);
  return {scale, 1.0f / scale};
}

__device__ inline void store_scale(const Matrix& scales, u32 band, u32 group, float scale) {
  u32 bits = __float_as_uint(scale);
  if (scales.type == RAW) store<u8>(address(scales, band, group), bits >> 23);
  else if (scales.type == F32) store<u32>(address(scales, band, 4 * group), bits);
  else store<u16>(address(scales, band, 2 * group), narrow(bits, scales.type));
}

// For a value with no sign. Its sum with 2^20 times its power of two has room for just three bits of its fraction.
__device__ inline float nearest_e4m3(float value) {
  u32 bits = min(__float_as_uint(value), 0x43e00000u);
  float power = __uint_as_float(max(bits & 0x7f800000, 121u << 23));
  return __fmaf_rn(power, -1048576.0f, __fmaf_rn(power, 1048576.0f, __uint_as_float(bits)));
}

// 2^-120 of such a value has its code from bit 20 on, and no other bits.
__device__ inline u32 placed_e4m3(float nearest) { return __float_as_uint(nearest * __uint_as_float(7 << 23)); }

// These leave `value` as that of its code.
__device__ inline u32 encode_e4m3(float& value) {
  u32 sign = __float_as_uint(value) & 0x80000000;
  float nearest = nearest_e4m3(fabsf(value));
  value = __uint_as_float(sign | __float_as_uint(nearest));
  return sign >> 24 | placed_e4m3(nearest) >> 20;
}

__device__ inline u32 encode_int4(float& value) {
  float sum = fminf(fmaxf(value, -8.0f), 7.0f) + 12582920.0f;
  value = sum - 12582920.0f;
  return __float_as_uint(sum) & 15;
}

__device__ inline void encode_eight(const Call& call, Eight at, Scaling scaling, float (&squares)[2]) {
  const Matrix &weight = call.matrix[MAIN], &result = call.matrix[RESULT];
  float values[8], scaled[8];
  u32 codes[8], word = 0;
  load_values(weight, at, values);
  if (call.kind >= DIVIDED) UNROLLED(k, 8) scaled[k] = rounded(values[k] / scaling.scale, weight.type);
  else UNROLLED(k, 8) scaled[k] = values[k] * scaling.multiplier;

  if (call.kind == DIVIDED_INT4) {
    UNROLLED(k, 8) if (k < at.count) word |= encode_int4(scaled[k]) << 4 * k;
    store<u32>(address(result, at.row, at.column / 2), word);
  } else {
    UNROLLED(k, 8) codes[k] = encode_e4m3(scaled[k]);
    store_eight<1, u8>(address(result, at.row, at.column), at.count, codes);
  }
  UNROLLED(k, 8) {
    float error = values[k] - scaled[k] * scaling.scale;
    squares[0] += error * error;
    squares[1] += values[k] * values[k];
  }
}

// A team reads its block twice, the second time from the cache.
FORMULA(encode, 4) {
  __shared__ Exchange shared;
  const Call& call = *table;
  const Matrix &weight = call.matrix[MAIN], &scales = call.matrix[RESULT_SCALES];
  u32 own = blockIdx.x * (THREADS / call.team) + threadIdx.x / call.team, member = threadIdx.x % call.team;
  u32 band = own / scales.columns, group = own % scales.columns, in_row = (call.width + 7) / 8;
  auto eight = [&](u32 unit) {
    Eight at = eight_at(call, band * call.height + unit / in_row, group * call.width + unit % in_row * 8);
    at.count = min(at.count, (int)(call.width - unit % in_row * 8));
    return at;
  };

  u32 largest = 0;
  for (u32 unit = member; unit < call.height * in_row; unit += call.team) {
    float values[8];
    load_values(weight, eight(unit), values);
    UNROLLED(k, 8) largest = max(largest, magnitude(values[k]));
  }
  largest = largest_in_team(shared, largest, call.team);

  float squares[2] = {};
  if (largest >= 0x7f800000) {
    store<u32>(flags + 4 * NON_FINITE, 1);
  } else if (band * call.height < call.rows) {
    Scaling scaling = scaling_of(call.kind, __uint_as_float(largest), weight.type);
    if (member == 0) store_scale(scales, band, group, scaling.scale);
    for (u32 unit = member; unit < call.height * in_row; unit += call.team) {
      Eight at = eight(unit);
      if (at.count > 0) encode_eight(call, at, scaling, squares);
    }
  }
  report_squares(shared, squares, flags);
}

// Four bfloat16 values to their codes, by a recipe that multiplies.
__device__ inline u32 encode_four(u32 first, u32 second, Scaling scaling, float (&squares)[2]) {
  u32 codes = __byte_perm(first, second, 0x7531) & 0x80808080;
  UNROLLED(k, 4) {
    u32 pair = k < 2 ? first : second;
    float value = fabsf(__uint_as_float(k % 2 ? pair & 0xffff0000 : pair << 16));
    float nearest = nearest_e4m3(value * scaling.multiplier), error = __fmaf_rn(nearest, -scaling.scale, value);
    codes += k == 3 ? placed_e4m3(nearest) << 4 : placed_e4m3(nearest) >> 20 - 8 * k;
    squares[0] = __fmaf_rn(error, error, squares[0]);
    squares[1] = __fmaf_rn(value, value, squares[1]);
  }
  return codes;
}

// bfloat16 to FP8 in blocks of 128 by 128, where rows are whole eights. The threads hold a block, and so read it once.
FORMULA(encode_wide, 4) {
  enum { SIDE = 128, IN_ROW = SIDE / 8, ROWS_APART = THREADS / IN_ROW, LINES = SIDE / ROWS_APART };
  __shared__ Exchange shared;
  const Call& call = *table;
  const Matrix &weight = call.matrix[MAIN], &result = call.matrix[RESULT], &scales = call.matrix[RESULT_SCALES];
  u32 band = blockIdx.x / scales.columns, group = blockIdx.x % scales.columns;
  u32 row = band * SIDE + threadIdx.x / IN_ROW, column = group * SIDE + threadIdx.x % IN_ROW * 8;
  int count = row < call.rows && column < call.columns ? (call.rows - row - 1) / ROWS_APART + 1 : 0;
  u64 from = address(weight, row, 2 * column), to = address(result, row, column);
  Words<16> lines[LINES];
  load_round<Words<16>>(from, ROWS_APART * weight.pitch, count, lines);

  u32 largest = 0;
  UNROLLED(k, 4 * LINES) {
    u32 magnitudes = lines[k / 4].word[k % 4] & 0x7fff7fff;
    largest = max(largest, max(magnitudes, magnitudes << 16));
  }
  largest = largest_in_team(shared, largest & 0xffff0000, THREADS);
  if (largest >= 0x7f800000) return store<u32>(flags + 4 * NON_FINITE, 1);

  Scaling scaling = scaling_of(call.kind, __uint_as_float(largest), BF16);
  if (threadIdx.x == 0) store_scale(scales, band, group, scaling.scale);
  float squares[2] = {};
  Words<8> codes[LINES];
  UNROLLED(line, LINES) UNROLLED(k, 2) {
    codes[line].word[k] = encode_four(lines[line].word[2 * k], lines[line].word[2 * k + 1], scaling, squares);
  }
  store_round<Words<8>>(to, ROWS_APART * result.pitch, count, codes);
  report_squares(shared, squares, flags);
}

// ---- Sums ----

// Loading the right factor is the limit, so a thread uses each load for several rows.
FORMULA(add_product, 3) {
  enum { LINES = 4 };
  const Call& call = *table;
  const Matrix &left = call.matrix[LEFT], &right = call.matrix[RIGHT];
  Eight first = own_eight(call, LINES);
  if (first.count <= 0) return;
  u64 lefts[LINES], rights = address(right, 0, 4 * first.column);
  UNROLLED(line, LINES) lefts[line] = address(left, min(first.row + line, call.rows - 1), 0);

  float sums[LINES][8] = {};
  for (u32 index = 0; index < left.columns; index++, rights += right.pitch) {
    u32 bits[8];
    load_eight<4, u32>(rights, first.count, bits);
    UNROLLED(line, LINES) {
      float own = load<float>(lefts[line] + 4ull * index);
      UNROLLED(k, 8) sums[line][k] = __fmaf_rn(own, __uint_as_float(bits[k]), sums[line][k]);
    }
  }
  UNROLLED(line, LINES) {
    Eight at = eight_at(call, first.row + line, first.column);
    if (at.count <= 0) return;
    float values[8];
    load_values(call.matrix[MAIN], at, values);
    UNROLLED(k, 8) values[k] += sums[line][k] * call.factor[0];
    store_values(call.matrix[RESULT], at, values, flags);
  }
}

FORMULA(blend, 4) {
  const Call& call = *table;
  Eight at = own_eight(call);
  if (at.count <= 0) return;
  float values[8], others[8];
  load_values(call.matrix[LEFT], at, values);
  load_values(call.matrix[RIGHT], at, others);
  UNROLLED(k, 8) values[k] = (values[k] * call.factor[0] + others[k] * call.factor[1]) / call.divisor;
  store_values(call.matrix[RESULT], at, values, flags);
}

// ---- GGUF's blocks ----

enum Blocks { Q8_0, Q4_0 };

// A block is aligned only to two bytes.
__device__ inline void pack_block(const Call& call, u32 row, u32 block, u64 flags, float (&squares)[2]) {
  float values[4][8], extreme = 0.0f;
  UNROLLED(part, 4) load_values(call.matrix[MAIN], {row, 32 * block + 8 * part, 8}, values[part]);
  UNROLLED(k, 32) if (k == 0 || magnitude(values[k / 8][k % 8]) > magnitude(extreme)) extreme = values[k / 8][k % 8];

  float scale = call.kind == Q8_0 ? __uint_as_float(magnitude(extreme)) / 127.0f : extreme * -0.125f;
  if (magnitude(scale) >= 0x477ff000) return store<u32>(flags + 4 * NON_FINITE, 1);
  float multiplier = 1.0f / scale, stored = half_value(nearest_half(scale));
  if (magnitude(multiplier) >= 0x7f800000) multiplier = 0.0f;

  u32 codes[32];
  UNROLLED(k, 32) {
    float value = values[k / 8][k % 8], scaled = value * multiplier;
    if (call.kind == Q4_0) scaled = fminf(scaled + 8.5f - 0.5f, 15.0f);
    // Setting the last bit makes halves round away from zero, and the sum's low bits are then the integer.
    float sum = __uint_as_float(__float_as_uint(scaled) | 1) + 12582912.0f;
    float error = value - (sum - (call.kind == Q4_0 ? 12582920.0f : 12582912.0f)) * stored;
    codes[k] = __float_as_uint(sum) & 255;
    squares[0] += error * error;
    squares[1] += value * value;
  }
  u64 to = address(call.matrix[RESULT], row, block * (call.kind == Q8_0 ? 34 : 18));
  store<u16>(to, nearest_half(scale));
  if (call.kind == Q4_0) UNROLLED(k, 16) codes[k] |= codes[k + 16] << 4;
  UNROLLED(k, 16) if (k < 8 || call.kind == Q8_0) store<u16>(to + 2 + 2 * k, codes[2 * k] | codes[2 * k + 1] << 8);
}

// A thread takes one block.
FORMULA(pack_blocks, 4) {
  __shared__ Exchange shared;
  const Call& call = *table;
  u32 unit = blockIdx.x * THREADS + threadIdx.x, in_row = call.columns / 32;
  float squares[2] = {};
  if (unit / in_row < call.rows) pack_block(call, unit / in_row, unit % in_row, flags, squares);
  report_squares(shared, squares, flags);
}
