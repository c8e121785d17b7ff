# The trigonometric functions and their inverses, with the accuracy and the conventions of transcendental.pxi.

cdef enum:
    LARGE_ANGLE = 65536  # from here on, three floats do not hold enough bits of pi / 2

# The binary expansion of 2 / pi. The first word is the integer part.
cdef uint32_t[8] TWO_OVER_PI = [0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB]


cdef struct ReducedAngle:  # quadrant * pi / 2 + remainder, modulo 2 * pi
    vf remainder
    vi quadrant


cdef inline uint64_t get_two_over_pi_word(int bit_index) noexcept nogil:
    """32 bits of TWO_OVER_PI, where `bit_index` counts from its most significant bit."""
    cdef uint64_t pair = <uint64_t>TWO_OVER_PI[bit_index // 32] << 32 | TWO_OVER_PI[bit_index // 32 + 1]
    return <uint32_t>(pair >> (32 - bit_index % 32))


cdef void reduce_large_angles(const float* angles, float* remainders, int32_t* quadrants) noexcept nogil:
    """Payne and Hanek's reduction, for the finite lanes that are at least LARGE_ANGLE."""
    cdef uint64_t mantissa, product
    cdef uint32_t bits
    cdef int lane, first
    for lane in range(LANES):
        if LARGE_ANGLE <= angles[lane] <= FLT_MAX:
            bits = (<const uint32_t*>angles)[lane]
            # The bits of 2 / pi before `first` add multiples of 4 quadrants. `product` has 62 fractional bits.
            mantissa = bits & 0x7FFFFF | 0x800000
            first = (bits >> 23) - 120
            product = mantissa * (get_two_over_pi_word(first) << 32 | get_two_over_pi_word(first + 32))
            product += mantissa * get_two_over_pi_word(first + 64) >> 32
            quadrants[lane] = ((product >> 61) + 1) >> 1
            remainders[lane] = <int64_t>(product << 2) * (M_PI_2 / 18446744073709551616.0)


cdef inline ReducedAngle reduce_angle(vf angle) noexcept nogil:
    """For angle >= 0. The remainder is within about pi / 4 of 0, and NaN for infinity."""
    cdef ReducedAngle reduced, large
    cdef vf angles, n = round_product(angle, 0.636619772, &reduced.quadrant)
    reduced.remainder = vf_fma(n, vf_splat(4.371139e-8), vf_fma(n, vf_splat(-M_PI_2), angle))
    reduced.remainder = vf_fma(n, vf_splat(1.7151245e-15), reduced.remainder)
    if is_all_less(angle, vf_splat(LARGE_ANGLE)):
        return reduced
    angles = angle  # copies, so that the common path stays in registers
    large = reduced
    reduce_large_angles(<const float*>&angles, <float*>&large.remainder, <int32_t*>&large.quadrant)
    return large


cdef inline vf compute_reduced_sin(vf r) noexcept nogil:
    """For |r| <= 0.79."""
    cdef float[3] coefficients = [-0.16666654, 0.008332106, -0.00019507846]
    return vf_fma(evaluate_polynomial(r * r, coefficients, 2) * (r * r), r, r)


cdef inline vf compute_reduced_cos(vf r) noexcept nogil:
    """For |r| <= 0.79."""
    cdef float[5] coefficients = [1, -0.5, 0.041666646, -0.0013887304, 2.4431201e-5]
    return evaluate_polynomial(r * r, coefficients, 4)


cdef inline vf select_by_parity(vi quadrant, vf even, vf odd) noexcept nogil:
    return select_lt(vf_splat(0), from_bits((quadrant & vi_splat(1)) << 30), odd, even)


cdef inline vf compute_shifted_sin(vf angle, int quadrant_offset) noexcept nogil:
    """sin(angle + quadrant_offset * pi / 2), for angle >= 0."""
    cdef ReducedAngle reduced = reduce_angle(angle)
    cdef vi quadrant = reduced.quadrant + vi_splat(quadrant_offset)
    cdef vf sine = compute_reduced_sin(reduced.remainder), cosine = compute_reduced_cos(reduced.remainder)
    return multiply_by_sign(select_by_parity(quadrant, sine, cosine), from_bits(quadrant << 30))


cdef inline vf compute_sin(vf x) noexcept nogil:
    return multiply_by_sign(compute_shifted_sin(vf_abs(x), 0), x)


cdef inline vf compute_cos(vf x) noexcept nogil:
    return compute_shifted_sin(vf_abs(x), 1)


cdef inline vf compute_tan(vf x) noexcept nogil:
    cdef ReducedAngle reduced = reduce_angle(vf_abs(x))
    cdef vf sine = compute_reduced_sin(reduced.remainder), cosine = compute_reduced_cos(reduced.remainder)
    return multiply_by_sign(
        select_by_parity(reduced.quadrant, sine, -cosine) / select_by_parity(reduced.quadrant, cosine, sine), x
    )


cdef inline vf compute_arctan(vf x) noexcept nogil:
    cdef float[8] coefficients = [  # on [0, 1]
        -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598
    ]
    cdef vf one = vf_splat(1), magnitude = vf_abs(x), t = vf_min(one, magnitude) / vf_max(one, magnitude)
    cdef vf angle = vf_fma(evaluate_polynomial(t * t, coefficients, 7) * (t * t), t, t)
    return multiply_by_sign(select_lt(one, magnitude, vf_splat(M_PI_2) - angle, angle), x)


cdef inline vf compute_reduced_arcsin(vf magnitude) noexcept nogil:
    """arcsin(magnitude) below 0.5, and arccos(magnitude) from there on."""
    cdef float[5] coefficients = [0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306]  # on [0, 0.5]
    cdef vf half = vf_splat(0.5)
    cdef vf square = select_lt(magnitude, half, magnitude * magnitude, vf_fma(magnitude, -half, half))
    cdef vf t = select_lt(magnitude, half, magnitude, vf_sqrt(square) * vf_splat(2))
    return vf_fma(evaluate_polynomial(square, coefficients, 4) * square, t, t)


cdef inline vf compute_arcsin(vf x) noexcept nogil:
    cdef vf angle = compute_reduced_arcsin(vf_abs(x))
    return multiply_by_sign(select_lt(vf_abs(x), vf_splat(0.5), angle, vf_splat(M_PI_2) - angle), x)


cdef inline vf compute_arccos(vf x) noexcept nogil:
    cdef vf angle = multiply_by_sign(compute_reduced_arcsin(vf_abs(x)), x)
    cdef vf outer = select_lt(x, vf_splat(0), vf_splat(M_PI) + angle, angle)
    return select_lt(vf_abs(x), vf_splat(0.5), vf_splat(M_PI_2) - angle, outer)
