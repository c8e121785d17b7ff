/* The operations of the acc16 backend (ext/gemm/acc16.pxi) that are the same at both x86 vector widths. The including
   header defines `native_vi` and INTRINSIC for its width. */
#define BINARY(name, intrinsic) INLINE vi name(vi a, vi b) { return (vi)intrinsic((native_vi)a, (native_vi)b); }
BINARY(multiply_add_u8s8, INTRINSIC(maddubs_epi16))
BINARY(multiply_add_i16, INTRINSIC(madd_epi16))
BINARY(i16_add_saturating, INTRINSIC(adds_epi16))
BINARY(i16_subtract, INTRINSIC(sub_epi16))
BINARY(u8_subtract_saturating, INTRINSIC(subs_epu8))
BINARY(u8_subtract, INTRINSIC(sub_epi8))

INLINE vi u8_halve_up(vi x) { return (vi)INTRINSIC(avg_epu8)((native_vi)x, (native_vi)vi_splat(0)); }
INLINE vi u8_halve_down(vi x) { return x >> 1 & 0x7F7F7F7F; }
INLINE vi16 i16_max(vi16 a, vi16 b) { return (vi16)INTRINSIC(max_epi16)((native_vi)a, (native_vi)b); }
INLINE vi i16_max_abs(vi a, vi b) {
  return (vi)INTRINSIC(max_epu16)(INTRINSIC(abs_epi16)((native_vi)a), INTRINSIC(abs_epi16)((native_vi)b));
}

/* Inline assembly: AVX2's tile leaves one free register, and compilers spill if they can reorder the instructions. */
INLINE vi mac_i16(vi acc, vi lhs, int word, vi rhs) {
  vi temp;
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(acc), "=v"(temp) : "v"(lhs), "v"(rhs));
  return acc;
}
/* Exact only if the sum of each pair of products fits in int16. */
INLINE vi mac_i8(vi acc, vi lhs, int word, vi rhs) {
  vi temp;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
          : "+v"(acc), "=&v"(temp)
          : "v"(lhs), "v"(rhs), "vm"(vi_splat(0x00010001)));
  return acc;
}
#define ORDERED_ASM __asm__ volatile
#define MAC_PAIR(first, second)                                                                                 \
  ORDERED_ASM("vpmaddubsw " first ", %2\n\tvpmaddubsw " second ", %3\n\tvpaddw %3, %1, %1\n\tvpaddw %2, %0, %0" \
              : "+&v"(*acc0), "+&v"(*acc1), "=&v"(temp), "+&v"(lhs)                                             \
              : "v"(rhs0), "v"(rhs1))
INLINE void mac_acc16_pair(vi *acc0, vi *acc1, vi lhs, vi rhs0, vi rhs1, int is_signed) {
  vi temp;
  if (is_signed) MAC_PAIR("%3, %4", "%3, %5");
  else MAC_PAIR("%4, %3", "%5, %3");
}
INLINE void init_acc16(vi *acc, vi lhs, vi rhs, int is_signed) {
  ORDERED_ASM("vpmaddubsw %2, %1, %0" : "=v"(*acc) : "v"(is_signed ? rhs : lhs), "v"(is_signed ? lhs : rhs));
}
INLINE void add_to_acc16(vi *acc, vi x) { ORDERED_ASM("vpaddw %1, %0, %0" : "+v"(*acc) : "v"(x)); }
INLINE void add_to_acc16_pair(vi *acc0, vi *acc1, const int32_t *word) {
  vi temp;
  ORDERED_ASM("vpbroadcastd %3, %2\n\tvpaddw %2, %0, %0\n\tvpaddw %2, %1, %1"
              : "+v"(*acc0), "+v"(*acc1), "=&v"(temp)
              : "m"(*word));
}
INLINE void widen_acc16(vi *acc, vi ones) { ORDERED_ASM("vpmaddwd %1, %0, %0" : "+v"(*acc) : "v"(ones)); }
INLINE void add_from_memory(vi *x, const vi *p) { ORDERED_ASM("vpaddd %1, %0, %0" : "+v"(*x) : "m"(*p)); }
INLINE void vi_store_volatile(vi *p, vi x) { *(volatile vi *)p = x; }
INLINE vi vi_load_volatile(const vi *p) { return *(const volatile vi *)p; }
