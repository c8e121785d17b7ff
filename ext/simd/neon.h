/* aarch64 with the dot-product extension: Graviton2, Ampere Altra, Apple M1 and later. */
#include "prelude.h"
#include <arm_neon.h>

VECTOR_TYPES(4);
/* `sdot` and `fmla` take an operand by lane index, so one load supplies four words. `sdot` takes only signed bytes. */
enum { FLOAT_TILE_ROWS = 5, FLOAT_TILE_VECTORS = 4, STORE_GROUP_VECTORS = 4, WORDS_PER_LOAD = 4 };
enum { INT8_TILE_ROWS = 5, PANEL_VECTORS = 4, INT8_INPUT_OFFSET = 128 };
#include "common.h"

INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf vf_sqrt(vf x) { return vsqrtq_f32(x); }
/* `fmax` and `fmin` differ from x86 for NaN and -0. */
INLINE vf vf_max(vf a, vf b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE vf vf_min(vf a, vf b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
INLINE vi vi_max_unsigned(vi a, vi b) { return (vi)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b); }

/* An embedding table can end at a page boundary, so these read exactly four bytes. */
INLINE uint8x8_t load_word(const void *p) { uint32_t word; memcpy(&word, p, 4); return vcreate_u8(word); }
INLINE vf vf_load_u8(const uint8_t *p) { return to_floats((vi)vmovl_u16(vget_low_u16(vmovl_u8(load_word(p))))); }
INLINE vf vf_load_s8(const int8_t *p) { return to_floats(vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_word(p))))); }

/* The conversion maps negative values and NaN to 0, so each lane's low byte is its result. */
INLINE uint8x16_t pack_to_u8(vf a, vf b, vf c, vf d) {
  uint16x8_t low = vuzp1q_u16((uint16x8_t)vcvtnq_u32_f32(a), (uint16x8_t)vcvtnq_u32_f32(b));
  uint16x8_t high = vuzp1q_u16((uint16x8_t)vcvtnq_u32_f32(c), (uint16x8_t)vcvtnq_u32_f32(d));
  return vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high);
}
INLINE void vf_store_u8(uint8_t *p, vf x) {
  uint32_t bytes = ((uint32x4_t)pack_to_u8(x, x, x, x))[0];
  memcpy(p, &bytes, sizeof bytes);
}
INLINE void vf_store_u8_group(uint8_t *p, const vf *x) { vst1q_u8(p, pack_to_u8(x[0], x[1], x[2], x[3])); }

/* Inline assembly: GCC moves the lane for `fmla` through a general register. The lane index must be a literal. */
#define BY_LANE(instruction, lhs, rhs)                                             \
  if (word == 0) __asm__(instruction "[0]" : "+w"(acc) : "w"(rhs), "w"(lhs));      \
  else if (word == 1) __asm__(instruction "[1]" : "+w"(acc) : "w"(rhs), "w"(lhs)); \
  else if (word == 2) __asm__(instruction "[2]" : "+w"(acc) : "w"(rhs), "w"(lhs)); \
  else __asm__(instruction "[3]" : "+w"(acc) : "w"(rhs), "w"(lhs))
INLINE vi mac_f32(vi acc, vi lhs, int word, vi rhs) {
  BY_LANE("fmla %0.4s, %1.4s, %2.s", lhs, rhs);
  return acc;
}
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
  uint8x16_t signed_lhs = (uint8x16_t)lhs ^ INT8_INPUT_OFFSET;
  BY_LANE("sdot %0.4s, %1.16b, %2.4b", signed_lhs, rhs);
  return acc;
}
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) {
  return acc + multiply_add_i16_generic(vi_splat(lhs[word]), rhs);
}
enum { MAC_I8_COST = 1, MAC_I16_COST = 4 };
