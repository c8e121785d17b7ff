/* SIMDe's AVX-512 intrinsics, and the three that it lacks, as the Intel Intrinsics Guide defines them. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <string.h>

#define LANEWISE(name, Argument, Lane, value)              \
  static inline __m512i name(Argument x) {                 \
    Lane in[16];                                           \
    int32_t out[16];                                       \
    memcpy(in, &x, sizeof in);                             \
    for (int i = 0; i < 16; i++) out[i] = (value);         \
    return simde_mm512_loadu_si512(out);                   \
  }
LANEWISE(widen_unsigned, __m128i, uint8_t, in[i])
LANEWISE(widen_signed, __m128i, int8_t, in[i])
LANEWISE(round_to_int32, __m512, float, _mm_cvtss_si32(_mm_set_ss(in[i])))
#define _mm512_cvtepu8_epi32 widen_unsigned
#define _mm512_cvtepi8_epi32 widen_signed
#define _mm512_cvtps_epi32 round_to_int32

/* SIMDe's FMA rounds twice. */
static inline __m512 emulate_fmadd(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulate_fmadd
