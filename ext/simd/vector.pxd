# The SIMD operations that the kernels use. The build defines VECTOR_HEADER as one instruction set's header in this
# directory. Every operation gives the same bits in every header.
#
# A *word* is four bytes: one float32, two int16 or four int8. A vector holds LANES words.
from libc.stdint cimport int8_t, int32_t, uint8_t, uint32_t


cdef extern from * nogil:
    """
    #include VECTOR_HEADER
    """
    enum:
        LANES
        REDUCTION_LANES  # 16 on every instruction set, which fixes the order of a reduction
        REDUCTION_VECTORS
        STORE_GROUP_VECTORS  # the vectors that vf_store_u8_group packs at once
        STORE_GROUP_LANES
        WORDS_PER_LOAD  # the words of an LHS row that the micro-kernel loads at once: 1 or LANES

        # The float tile: the accumulators that fit in the vector registers.
        FLOAT_TILE_ROWS
        FLOAT_TILE_VECTORS
        FLOAT_TILE_COLUMNS

        # The int8 GEMM's tile and the width of a packed weight panel. Nothing outside gemm/ depends on their values.
        INT8_TILE_ROWS
        PANEL_VECTORS
        PANEL_CHANNELS
        INT8_INPUT_OFFSET  # 128 where mac_i8 needs a signed LHS, else 0

        # Only for the acc16 backend.
        SUBTILE_ROWS  # the rows of the int8 tile whose 16-bit accumulators are in registers together
        INTERLEAVED_WORDS  # the vectors that interleave_words writes
        MASK_BITS_PER_WORD  # in the results of i16_mask_greater and i16_mask_negative

        # Upper bounds on both tiles' dimensions, for array sizes.
        MAX_TILE_ROWS
        MAX_TILE_VECTORS

        # Approximate instruction counts, for the Winograd cost model.
        MAC_I8_COST
        MAC_I16_COST

    # Declared as scalars, so that Cython passes + - * / & << >> through to C.
    ctypedef float vf  # LANES float32
    ctypedef int vi  # LANES int32
    ctypedef short vi16  # 2 * LANES int16

    vf vf_load(const void* p)
    vf vf_load_volatile(const void* p)  # loads into a register once, and is never folded into each use
    vi vi_load(const void* p)
    vf vf_load_u8(const uint8_t* p)
    vf vf_load_s8(const int8_t* p)
    vf vf_load_s16(const void* p)
    vf vf_splat(float x)
    vi vi_splat(int32_t x)
    vi broadcast_word(const void* p)
    vi load_words(const void* p)  # WORDS_PER_LOAD words, as the `lhs` of a MAC

    void vf_store(void* p, vf x)
    void store_first_bytes(void* p, vf x, Py_ssize_t byte_count)  # fewer than sizeof(vf)
    void vf_store_u8(uint8_t* p, vf x)  # x <= 255; rounds to nearest even; a negative value or NaN gives 0
    void vf_store_u8_group(uint8_t* p, const vf* x)  # the same for STORE_GROUP_VECTORS vectors

    vf to_floats(vi x)
    vf from_bits(vi x)
    vi to_bits(vf x)
    vi16 widen_u8(vi x, bint odd)  # the even or the odd bytes, zero-extended
    vi16 widen_s8(vi x, bint odd)  # the same, sign-extended
    vf pack_to_i16(vi first, vi second)  # the low 16 bits of each lane, in order

    vf vf_fma(vf a, vf b, vf c)
    vf vf_max(vf a, vf b)  # b if they are equal or either is NaN
    vf vf_min(vf a, vf b)  # likewise
    vi vi_max(vi a, vi b)
    vi vi_max_unsigned(vi a, vi b)
    vf vf_abs(vf x)
    vf vf_sqrt(vf x)
    float sqrtf(float x)

    bint is_all_less(vf a, vf b)  # in every lane; false if a lane is NaN
    vf select_lt(vf a, vf b, vf if_true, vf if_false)  # if_true in the lanes where a < b
    vf select_le(vf a, vf b, vf if_true, vf if_false)  # if_true in the lanes where a <= b
    vf vf_mask_tail(vf x, Py_ssize_t count, vf fill)  # the first `count` lanes of x, then those of `fill`
    vf vf_interleave(vf a, vf b, int half)  # a[0], b[0], a[1], ... from the low (0) or the high (1) half
    vf vf_permute(vf x, vi indices)  # lane i is x[indices[i]]
    float vf_reduce_add(const vf* x)  # of REDUCTION_LANES lanes: i with i + 8, then i with i + 4, and so on
    float vf_reduce_max(const vf* x)

    const float* make_opaque(const float* p)  # p; stops the compiler from giving each derived address a register
    void insert_compiler_barrier()  # later reads are loaded again, instead of being kept in registers
    void prefetch(const void* p)

    # Multiply-accumulate: to each lane of `acc`, adds the dot product of word `word` of `lhs` and that lane of `rhs`.
    vi mac_f32(vi acc, vi lhs, int word, vi rhs)  # one FMA, on the bits of floats
    vi mac_i16(vi acc, vi lhs, int word, vi rhs)  # two s16 x s16 products

    # With the acc16 backend, exact only if the sum of each pair of products fits in int16.
    vi mac_i8(vi acc, vi lhs, int word, vi rhs)  # four (u8 - INT8_INPUT_OFFSET) x s8 products

    # Only for the acc16 backend.
    vi multiply_add_u8s8(vi unsigned_bytes, vi signed_bytes)  # two products in each int16 lane, saturating
    vi multiply_add_i16(vi a, vi b)  # two products in each int32 lane
    vi i16_add_saturating(vi a, vi b)
    vi i16_subtract(vi a, vi b)
    vi16 i16_max(vi16 a, vi16 b)
    vi i16_max_abs(vi a, vi b)  # max(|a|, |b|), unsigned
    uint32_t i16_mask_greater(vi a, vi b)  # bit i * MASK_BITS_PER_WORD / 2 is set if a > b in int16 lane i
    uint32_t i16_mask_negative(vi x)  # likewise for x < 0
    vi u8_subtract(vi a, vi b)
    vi u8_subtract_saturating(vi a, vi b)
    vi u8_halve_up(vi x)
    vi u8_halve_down(vi x)
    void interleave_words(const uint8_t** rows, Py_ssize_t offset, vi* out)  # lane m of out[i] = word i of row m
    # The compiler cannot reorder these, and the acc16 micro-kernel's speed depends on their order.
    void init_acc16(vi* acc, vi lhs, vi rhs, bint is_lhs_signed)  # = multiply_add_u8s8
    void add_to_acc16(vi* acc, vi x)  # in int16 lanes
    void mac_acc16_pair(vi* acc0, vi* acc1, vi lhs, vi rhs0, vi rhs1, bint is_lhs_signed)  # += multiply_add_u8s8
    void add_to_acc16_pair(vi* acc0, vi* acc1, const int32_t* word)  # += the broadcast word, as two int16
    void widen_acc16(vi* acc, vi ones)  # adds each pair of int16 lanes into an int32 lane
    void add_from_memory(vi* x, const vi* p)
    void vi_store_volatile(vi* p, vi x)
    vi vi_load_volatile(const vi* p)
