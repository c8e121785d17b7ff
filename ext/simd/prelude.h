/* Included first by every instruction set's header. */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define VECTOR_TYPES(lanes)                                     \
  enum { LANES = lanes };                                       \
  typedef float vf __attribute__((vector_size(4 * lanes)));     \
  typedef int16_t vi16 __attribute__((vector_size(4 * lanes))); \
  typedef int32_t vi __attribute__((vector_size(4 * lanes)))
