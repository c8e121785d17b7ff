/* x86-64 with AVX-VNNI but no AVX-512: Alder Lake, Sierra Forest and later. */
#include "x86_256.h"

enum { MAC_I8_COST = 1, MAC_I16_COST = 1 };
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
#ifdef EMULATED /* the tests supply the intrinsic on a CPU that lacks it */
  return (vi)_mm256_dpbusd_avx_epi32((__m256i)acc, (__m256i)lhs, (__m256i)rhs);
#else /* Without the {vex} prefix, the assembler emits the AVX-512 encoding. */
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(acc) : "x"(lhs), "x"(rhs));
  return acc;
#endif
}
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) {
#ifdef EMULATED
  return acc + (vi)_mm256_madd_epi16((__m256i)lhs, (__m256i)rhs);
#else
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(acc) : "x"(lhs), "x"(rhs));
  return acc;
#endif
}
