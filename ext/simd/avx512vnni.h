/* x86-64 with AVX-512 and VNNI: Cascade Lake, Zen 4 and later. */
enum { INT8_TILE_ROWS = 6 };
#include "x86_512.h"

enum { MAC_I8_COST = 1, MAC_I16_COST = 1 };
#ifdef EMULATED
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
  return (vi)_mm512_dpbusd_epi32((__m512i)acc, (__m512i)lhs, (__m512i)rhs);
}
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) {
  return (vi)_mm512_dpwssd_epi32((__m512i)acc, (__m512i)lhs, (__m512i)rhs);
}
#else /* Inline assembly: with the intrinsics, GCC copies each accumulator and spills. */
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(acc) : "v"(lhs), "v"(rhs));
  return acc;
}
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(acc) : "v"(lhs), "v"(rhs));
  return acc;
}
#endif
