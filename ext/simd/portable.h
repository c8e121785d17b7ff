/* Any CPU that GCC or Clang targets. */
#include "prelude.h"

VECTOR_TYPES(4);
enum { FLOAT_TILE_ROWS = 4, FLOAT_TILE_VECTORS = 2, STORE_GROUP_VECTORS = 2, WORDS_PER_LOAD = 1 };
#ifndef INT8_TILE_SHAPE /* a test overrides it, to check that nothing relies on the two tiles being equal */
#define INT8_TILE_SHAPE INT8_TILE_ROWS = 4, PANEL_VECTORS = 2
#endif
enum { INT8_TILE_SHAPE, INT8_INPUT_OFFSET = 0 };
#include "common.h"

#define MAP_LANES(value) ({ vf y; for (int i = 0; i < LANES; i++) y[i] = (value); y; })

INLINE vf vf_fma(vf a, vf b, vf c) { return MAP_LANES(fmaf(a[i], b[i], c[i])); }
INLINE vf vf_sqrt(vf x) { return MAP_LANES(sqrtf(x[i])); }
INLINE vi mac_f32(vi acc, vi lhs, int word, vi rhs) { return (vi)vf_fma((vf)lhs, (vf)rhs, (vf)acc); }
INLINE vf vf_max(vf a, vf b) { return select_lt(b, a, a, b); }
INLINE vf vf_min(vf a, vf b) { return select_lt(a, b, a, b); }
INLINE vi vi_max(vi a, vi b) { return (vi)select_bits(a > b, (vf)a, (vf)b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return vi_max(a ^ INT32_MIN, b ^ INT32_MIN) ^ INT32_MIN; }
INLINE vf vf_load_u8(const uint8_t *p) { return MAP_LANES(p[i]); }
INLINE vf vf_load_s8(const int8_t *p) { return MAP_LANES(p[i]); }

INLINE void vf_store_u8(uint8_t *p, vf x) {
  vi rounded = to_bits(vf_max(x, vf_splat(0)) + 0x1p23f);
  for (int i = 0; i < LANES; i++) p[i] = (uint8_t)rounded[i];
}
INLINE void vf_store_u8_group(uint8_t *p, const vf *x) {
  vf_store_u8(p, x[0]);
  vf_store_u8(p + LANES, x[1]);
}

enum { MAC_I8_COST = 12, MAC_I16_COST = 16 };
INLINE vi add_i16_pairs(vi16 x) { return ((vi)x << 16 >> 16) + ((vi)x >> 16); }
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
  for (int odd = 0; odd < 2; odd++) acc += add_i16_pairs(widen_u8(lhs, odd) * widen_s8(rhs, odd));
  return acc;
}
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) { return acc + multiply_add_i16_generic(lhs, rhs); }
