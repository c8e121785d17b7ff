/* AVX-VNNI's byte dot product. Each byte is widened first, so nothing saturates. */
#include <immintrin.h>

static inline __m256i emulate_dpbusd(__m256i acc, __m256i lhs, __m256i rhs) {
  __m256i even_lhs = _mm256_and_si256(lhs, _mm256_set1_epi16(255));
  __m256i even = _mm256_madd_epi16(even_lhs, _mm256_srai_epi16(_mm256_slli_epi16(rhs, 8), 8));
  __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(lhs, 8), _mm256_srai_epi16(rhs, 8));
  return _mm256_add_epi32(acc, _mm256_add_epi32(even, odd));
}
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulate_dpbusd
