// The arithmetic that `translate_ptx.py` leaves to C++, where PTX differs from it.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// What a register holds before it is written.
constexpr uint64_t poison = 0xa5a5a5a5a5a5a5a5;

template <class T> constexpr bool is_float = !std::is_integral_v<T>;
template <class T> using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

template <class T> inline T as(uint64_t contents) {
  if constexpr (is_float<T>) return __builtin_bit_cast(T, (Bits<T>)contents);
  else return (T)contents;
}

template <class T> inline auto bits(T value) {
  if constexpr (is_float<T>) return __builtin_bit_cast(Bits<T>, value);
  else return value;
}

// A GPU does not keep a NaN's sign and payload as the host does, so no kernel may rely on them.
template <class T> inline T canonical(T value) { return value != value ? as<T>(~0ull >> (65 - 8 * sizeof(T))) : value; }

inline bool invert(bool value) { return !value; }
template <class T> inline T invert(T value) { return ~value; }

template <class T> inline T shift_left(T value, uint32_t by) { return by < 8 * sizeof(T) ? (uint64_t)value << by : 0; }
template <class T> inline T shift_right(T value, uint32_t by) { return (__int128)value >> std::min(by, 64u); }

template <class T> inline T insert_bits(T field, T into, uint32_t start, uint32_t length) {
  T mask = shift_left<T>(shift_left<T>(1, length & 255) - 1, start & 255);
  return (into & ~mask) | (shift_left(field, start & 255) & mask);
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  for (int index = 0; index < 4; index++, selectors >>= 4) {
    uint8_t byte = ((uint64_t)high << 32 | low) >> 8 * (selectors & 7);
    if (selectors & 8) byte = (int8_t)byte >> 7;
    result |= (uint32_t)byte << 8 * index;
  }
  return result;
}
