/* Shared by the kernel sets with thirty-two 512-bit registers: everything except their integer MACs. Each set defines
   INT8_TILE_ROWS first. */
#include "prelude.h"
#ifndef EMULATED /* the tests supply the intrinsics on a CPU that lacks them */
#include <immintrin.h>
#endif

VECTOR_TYPES(16);
enum { FLOAT_TILE_ROWS = 6, FLOAT_TILE_VECTORS = 4, STORE_GROUP_VECTORS = 4, WORDS_PER_LOAD = 1 };
enum { PANEL_VECTORS = 4, INT8_INPUT_OFFSET = 0 };
#ifndef EMULATED
#define HAS_MASK_REGISTERS
#define SELECT(predicate) _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, predicate), no, yes)
INLINE vf select_lt(vf a, vf b, vf yes, vf no) { return SELECT(_CMP_LT_OQ); }
INLINE vf select_le(vf a, vf b, vf yes, vf no) { return SELECT(_CMP_LE_OQ); }
INLINE void store_first_bytes(void *p, vf x, ptrdiff_t n) { _mm512_mask_storeu_epi8(p, (1ull << n) - 1, (__m512i)x); }
#endif
#include "common.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vf_sqrt(vf x) { return _mm512_sqrt_ps(x); }
INLINE vf vf_max(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return (vi)_mm512_max_epu32((__m512i)a, (__m512i)b); }
INLINE vf vf_load_u8(const uint8_t *p) { return to_floats((vi)_mm512_cvtepu8_epi32(_mm_loadu_si128((void *)p))); }
INLINE vf vf_load_s8(const int8_t *p) { return to_floats((vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)p))); }

INLINE __m512i pack_to_u8(vf a, vf b, vf c, vf d) {
  __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
  __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
  vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, high));
}
INLINE void vf_store_u8(uint8_t *p, vf x) {
  _mm_storeu_si128((void *)p, _mm512_castsi512_si128(pack_to_u8(x, x, x, x)));
}
INLINE void vf_store_u8_group(uint8_t *p, const vf *x) { _mm512_storeu_si512(p, pack_to_u8(x[0], x[1], x[2], x[3])); }

INLINE vi mac_f32(vi acc, vi lhs, int word, vi rhs) {
#ifdef EMULATED
  return (vi)vf_fma((vf)lhs, (vf)rhs, (vf)acc);
#else /* Inline assembly: with the intrinsic, GCC copies each accumulator and spills. */
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(lhs), "v"(rhs));
  return acc;
#endif
}
