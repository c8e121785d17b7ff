/* The vector operations that all kernel sets share. Each set's header defines its vector types and tile shapes, and
   then includes this. vector.pxd specifies each operation. */
#pragma once

enum {
  REDUCTION_LANES = 16,
  REDUCTION_VECTORS = REDUCTION_LANES / LANES,
  FLOAT_TILE_COLUMNS = FLOAT_TILE_VECTORS * LANES,
  STORE_GROUP_LANES = STORE_GROUP_VECTORS * LANES,
  PANEL_CHANNELS = PANEL_VECTORS * LANES,
  MAX_TILE_ROWS = +INT8_TILE_ROWS > +FLOAT_TILE_ROWS ? +INT8_TILE_ROWS : +FLOAT_TILE_ROWS,
  MAX_TILE_VECTORS = 4,
};
_Static_assert(PANEL_VECTORS <= 4 && FLOAT_TILE_VECTORS <= 4, "The kernels are specialized for 1 to 4 vectors.");
_Static_assert(PANEL_VECTORS % STORE_GROUP_VECTORS == 0, "The epilogue stores a panel's row as whole groups.");

INLINE vf vf_load(const void *p) { vf x; memcpy(&x, p, sizeof x); return x; }
INLINE vi vi_load(const void *p) { vi x; memcpy(&x, p, sizeof x); return x; }
INLINE void vf_store(void *p, vf x) { memcpy(p, &x, sizeof x); }
INLINE vi vi_splat(int32_t x) { return x - (vi){0}; }
INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vi broadcast_word(const void *p) { int32_t word; memcpy(&word, p, 4); return vi_splat(word); }
INLINE vi load_words(const void *p) { return WORDS_PER_LOAD == 1 ? broadcast_word(p) : vi_load(p); }
INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf from_bits(vi x) { return (vf)x; }
INLINE vi to_bits(vf x) { return (vi)x; }
INLINE vf vf_abs(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf select_bits(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

#ifndef HAS_MASK_REGISTERS
INLINE vf select_lt(vf a, vf b, vf yes, vf no) { return select_bits(a < b, yes, no); }
INLINE vf select_le(vf a, vf b, vf yes, vf no) { return select_bits(a <= b, yes, no); }
/* A call to memcpy would clobber all of the caller's vector registers. */
INLINE void store_first_bytes(void *p, vf x, ptrdiff_t n) {
  ptrdiff_t offset = 0;
  for (int i = 0; i < 6; i++) {
    int chunk = 32 >> i;
    if (chunk < 4 * LANES && n & chunk) {
      memcpy((char *)p + offset, (char *)&x + offset, chunk);
      offset += chunk;
    }
  }
}
#endif

INLINE vf vf_interleave(vf a, vf b, int half) {
  vi order;
  for (int i = 0; i < LANES; i++) order[i] = half * LANES / 2 + i / 2 + i % 2 * LANES;
#ifdef __clang__
  vf result;
  for (int i = 0; i < LANES; i++) result[i] = (i % 2 ? b : a)[order[i] % LANES];
  return result;
#else
  return __builtin_shuffle(a, b, order);
#endif
}

INLINE vf vf_permute(vf x, vi indices) {
#ifdef __clang__
  vf result;
  for (int i = 0; i < LANES; i++) result[i] = x[indices[i]];
  return result;
#else
  return __builtin_shuffle(x, indices);
#endif
}

typedef uint16_t vu16 __attribute__((vector_size(4 * LANES)));
INLINE vi16 widen_u8(vi x, int odd) { return (vi16)(odd ? (vu16)x >> 8 : (vu16)x & 255); }
INLINE vi16 widen_s8(vi x, int odd) { return (odd ? (vi16)x : (vi16)((vu16)x << 8)) >> 8; }
INLINE vi multiply_add_i16_generic(vi a, vi b) { return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }

INLINE vi make_lane_mask(ptrdiff_t n) {
  static const int32_t lane[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return vi_load(lane) < (int32_t)(n < LANES ? n : LANES);
}
INLINE vf vf_mask_tail(vf x, ptrdiff_t n, vf fill) { return select_bits(make_lane_mask(n), x, fill); }

typedef float f32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef int64_t i64x2 __attribute__((vector_size(16)));
INLINE f32x4 extract_f32x4(const vf *x, int i) {
  vf vector = x[4 * i / LANES];
  int lane = 4 * i % LANES;
  return (f32x4){vector[lane], vector[lane + 1], vector[lane + 2], vector[lane + 3]};
}
INLINE f32x4 f32x4_add(f32x4 a, f32x4 b) { return a + b; }
INLINE f32x4 f32x4_max(f32x4 a, f32x4 b) {
  i32x4 greater = a > b;
  return (f32x4)((greater & (i32x4)a) | (~greater & (i32x4)b));
}
INLINE float reduce_lanes(const vf *x, f32x4 (*op)(f32x4, f32x4)) {
  f32x4 q = op(op(extract_f32x4(x, 0), extract_f32x4(x, 2)), op(extract_f32x4(x, 1), extract_f32x4(x, 3)));
  q = op(q, (f32x4){q[2], q[3], q[2], q[3]});
  return op(q, (f32x4){q[1], q[1], q[1], q[1]})[0];
}
INLINE float vf_reduce_add(const vf *x) { return reduce_lanes(x, f32x4_add); }
INLINE float vf_reduce_max(const vf *x) { return reduce_lanes(x, f32x4_max); }

INLINE int is_all_less(vf a, vf b) {
  vf mask = (vf)(a < b);
  i64x2 all = (i64x2)extract_f32x4(&mask, 0);
  for (int i = 1; i < LANES / 4; i++) all &= (i64x2)extract_f32x4(&mask, i);
  return (all[0] & all[1]) == -1;
}

typedef int16_t vi16_narrow __attribute__((vector_size(2 * LANES)));
INLINE vf vf_load_s16(const void *p) {
  vi16_narrow x;
  memcpy(&x, p, sizeof x);
  return to_floats(__builtin_convertvector(x, vi));
}

INLINE vf pack_to_i16(vi first, vi second) {
#ifdef __clang__
  typedef int32_t vi_wide __attribute__((vector_size(8 * LANES)));
  union { vi vectors[2]; vi_wide wide; } pair = {{first, second}};
  return (vf)__builtin_convertvector(pair.wide, vi16);
#else /* GCC converts a vector that is wider than a register one element at a time */
  vi16 even;
  for (int i = 0; i < 2 * LANES; i++) even[i] = 2 * i;
  return (vf)__builtin_shuffle((vi16)first, (vi16)second, even);
#endif
}

INLINE vf vf_load_volatile(const void *p) {
  typedef vf unaligned __attribute__((aligned(4)));
  return *(const volatile unaligned *)p;
}

INLINE const float *make_opaque(const float *p) {
  __asm__("" : "+r"(p));
  return p;
}

INLINE void insert_compiler_barrier(void) { __asm__ volatile("" ::: "memory"); }
INLINE void prefetch(const void *p) { __builtin_prefetch(p, 0, 2); }
