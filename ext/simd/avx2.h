/* x86-64 with AVX2 and FMA: Haswell, Zen and later. It has no exact byte dot product, so it provides the operations
   of the acc16 backend (ext/gemm/acc16.pxi). */
#include "x86_256.h"

enum { MAC_I8_COST = 2, MAC_I16_COST = 2 };
enum { SUBTILE_ROWS = 6, INTERLEAVED_WORDS = 8, MASK_BITS_PER_WORD = 4 };

typedef __m256i native_vi;
#define INTRINSIC(name) _mm256_##name
#include "x86_acc16.h"

INLINE uint32_t i16_mask_negative(vi x) { return (uint32_t)_mm256_movemask_epi8((__m256i)x) >> 1 & 0x55555555; }
INLINE uint32_t i16_mask_greater(vi a, vi b) {
  return _mm256_movemask_epi8(_mm256_cmpgt_epi16((__m256i)a, (__m256i)b)) & 0x55555555;
}

_Static_assert(INT8_TILE_ROWS == 6, "interleave_words is written for 6 rows.");
INLINE void interleave_words(const uint8_t *const *rows, ptrdiff_t offset, vi *out) {
  __m256i pairs[3][2];
  for (int i = 0; i < 3; i++) {
    __m256i a = (__m256i)vi_load(rows[2 * i] + offset), b = (__m256i)vi_load(rows[2 * i + 1] + offset);
    pairs[i][0] = _mm256_unpacklo_epi32(a, b);
    pairs[i][1] = _mm256_unpackhi_epi32(a, b);
  }
  for (int i = 0; i < 4; i++) {
    __m256i a = pairs[0][i / 2], b = pairs[1][i / 2], c = pairs[2][i / 2];
    __m256i first = i % 2 ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
    __m256i rest = i % 2 ? _mm256_unpackhi_epi64(c, c) : c;
    out[i] = (vi)_mm256_permute2x128_si256(first, rest, 0x20);
    out[i + 4] = (vi)_mm256_permute2x128_si256(first, rest, 0x31);
  }
}
