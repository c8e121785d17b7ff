/* x86-64 with AVX-512 but no VNNI: Skylake. It has no exact byte dot product, so it provides the operations of the
   acc16 backend (ext/gemm/acc16.pxi). A packed LHS vector has one lane for each row, so 16 rows fill it. */
enum { INT8_TILE_ROWS = 16 };
#include "x86_512.h"

enum { MAC_I8_COST = 2, MAC_I16_COST = 2 };
enum { SUBTILE_ROWS = 8, INTERLEAVED_WORDS = 4, MASK_BITS_PER_WORD = 2 };

typedef __m512i native_vi;
#define INTRINSIC(name) _mm512_##name
#include "x86_acc16.h"

INLINE uint32_t i16_mask_negative(vi x) { return _mm512_movepi16_mask((__m512i)x); }
INLINE uint32_t i16_mask_greater(vi a, vi b) { return _mm512_cmpgt_epi16_mask((__m512i)a, (__m512i)b); }

/* The loads put each row in its 128-bit lane, which leaves a 4 x 4 transpose within the lanes. */
INLINE void interleave_words(const uint8_t *const *rows, ptrdiff_t offset, vi *out) {
  __m512i x[4];
  for (int i = 0; i < 4; i++) {
    x[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[i] + offset)));
    x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 4] + offset)), 1);
    x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 8] + offset)), 2);
    x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 12] + offset)), 3);
  }
  for (int half = 0; half < 2; half++) {
    __m512i a = half ? _mm512_unpackhi_epi32(x[0], x[1]) : _mm512_unpacklo_epi32(x[0], x[1]);
    __m512i b = half ? _mm512_unpackhi_epi32(x[2], x[3]) : _mm512_unpacklo_epi32(x[2], x[3]);
    out[2 * half] = (vi)_mm512_unpacklo_epi64(a, b);
    out[2 * half + 1] = (vi)_mm512_unpackhi_epi64(a, b);
  }
}
