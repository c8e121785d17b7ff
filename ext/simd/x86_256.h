/* Shared by the kernel sets with sixteen 256-bit registers: everything except their integer MACs. */
#include "prelude.h"
#include <immintrin.h>

VECTOR_TYPES(8);
enum { FLOAT_TILE_ROWS = 6, FLOAT_TILE_VECTORS = 2, STORE_GROUP_VECTORS = 2, WORDS_PER_LOAD = 1 };
enum { INT8_TILE_ROWS = 6, PANEL_VECTORS = 2, INT8_INPUT_OFFSET = 0 };
#include "common.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vf_sqrt(vf x) { return _mm256_sqrt_ps(x); }
INLINE vf vf_max(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vf_min(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return (vi)_mm256_max_epu32((__m256i)a, (__m256i)b); }
INLINE vf vf_load_u8(const uint8_t *p) { return to_floats((vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((void *)p))); }
INLINE vf vf_load_s8(const int8_t *p) { return to_floats((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)p))); }

INLINE __m128i pack_to_u8(vf a, vf b) {
  __m256i i16 = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(i16), _mm256_extracti128_si256(i16, 1));
  return _mm_shuffle_epi32(bytes, 0xD8);
}
INLINE void vf_store_u8(uint8_t *p, vf x) { _mm_storel_epi64((void *)p, pack_to_u8(x, x)); }
INLINE void vf_store_u8_group(uint8_t *p, const vf *x) { _mm_storeu_si128((void *)p, pack_to_u8(x[0], x[1])); }

/* Inline assembly: the tile leaves one free register, and compilers spill if they can reorder the instructions. */
INLINE vi mac_f32(vi acc, vi lhs, int word, vi rhs) {
  __asm__("vfmadd231ps %2, %1, %0" : "+x"(acc) : "x"(lhs), "x"(rhs));
  return acc;
}
