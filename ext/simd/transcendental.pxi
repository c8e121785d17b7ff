# Exponentials, logarithms and the functions built on them, to a few ulp on all of float32, with IEEE 754's special
# values. They use correctly rounded operations alone, so every CPU gives the same bits. The activations in
# activations.pxi are faster, as they saturate. Each polynomial is a minimax fit on the interval that it states.

cdef enum:
    SIGN_BIT = -0x7FFFFFFF - 1


cdef inline vf multiply_by_sign(vf y, vf x) noexcept nogil:
    """-y where the sign bit of x is set, else y."""
    return from_bits(to_bits(y) ^ (to_bits(x) & vi_splat(SIGN_BIT)))


cdef inline vf round_product(vf x, float factor, vi* integer) noexcept nogil:
    """The integer nearest to x * factor, which is under 2^22 in magnitude."""
    cdef vf magic_bias = vf_splat(12582912.0)  # 1.5 * 2^23, whose ulp is 1
    cdef vf shifted = vf_fma(x, vf_splat(factor), magic_bias)
    integer[0] = to_bits(shifted) - to_bits(magic_bias)
    return shifted - magic_bias


cdef inline vf get_power_of_two(vi exponent) noexcept nogil:
    return from_bits((exponent + vi_splat(127)) << 23)


cdef inline vf reduce_by_ln2(vf x, vi* exponent) noexcept nogil:
    """x = exponent * ln(2) + result."""
    cdef vf n = round_product(x, 1.44269504, exponent)
    return vf_fma(n, vf_splat(1.90465430e-9), vf_fma(n, vf_splat(-0.693147182), x))


cdef inline vf compute_reduced_expm1(vf r) noexcept nogil:
    """For |r| <= ln(2) / 2."""
    cdef float[5] coefficients = [0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646]
    return vf_fma(evaluate_polynomial(r, coefficients, 4), r * r, r)


cdef inline vf compute_scaled_exp(vf x, const vf* correction, int exponent_offset) noexcept nogil:
    """exp(x + correction) * 2^exponent_offset. `correction` is NULL or small, and the offset is 0 or -1."""
    cdef vi exponent
    cdef vf r = reduce_by_ln2(clamp(x, -105, 90), &exponent)
    cdef vf first, second
    if correction:
        r = r + correction[0]
    exponent = exponent + vi_splat(exponent_offset)
    # Two factors reach both the subnormals and infinity. A factor of 0 avoids an underflow, which is slow on x86.
    first = get_power_of_two(exponent >> 1)
    second = get_power_of_two(exponent - (exponent >> 1))
    return vf_fma(compute_reduced_expm1(r), first, first) * select_lt(x, vf_splat(-104), vf_splat(0), second)


cdef inline vf compute_exp(vf x) noexcept nogil:
    return compute_scaled_exp(x, NULL, 0)


cdef inline vf select_tiny_input(vf x, vf y) noexcept nogil:
    """x if it is tiny, else y = f(x), where f(0) = 0 and f'(0) = 1. Preserves subnormals and the sign of zero."""
    return select_lt(vf_abs(x), vf_splat(1e-8), x, y)


cdef inline vf compute_expm1(vf x) noexcept nogil:
    cdef vi exponent
    cdef vf fraction = compute_reduced_expm1(reduce_by_ln2(clamp(x, -20, 89), &exponent))
    cdef vf half_power = get_power_of_two(exponent - vi_splat(1))  # 2^128 is not a float
    return select_tiny_input(x, vf_fma(half_power, fraction, half_power - vf_splat(0.5)) * vf_splat(2))


cdef inline vf split_positive(vf x, vf* exponent) noexcept nogil:
    """As `split_normal`, for subnormals too, whose bits are the integer x * 2^149."""
    cdef vf mantissa = split_normal(select_lt(x, vf_splat(FLT_MIN), to_floats(to_bits(x)), x), exponent)
    exponent[0] = exponent[0] - select_lt(x, vf_splat(FLT_MIN), vf_splat(149), vf_splat(0))
    return mantissa


cdef inline vf select_special_log(vf x, vf y) noexcept nogil:
    """ln(x), given a y that is ln(x) wherever x is positive and finite."""
    cdef vf special = select_lt(x, vf_splat(0), vf_splat(NAN), vf_splat(-INFINITY))
    return select_le(x, vf_splat(0), special, select_lt(x, vf_splat(INFINITY), y, x))


cdef inline bint is_positive_normal(vf x) noexcept nogil:
    """In every lane. It only selects a shorter path to the same bits, since lane counts differ between CPUs."""
    return is_all_less(vf_splat(FLT_MIN), vf_fma(x, vf_splat(0), x))  # infinity becomes NaN


cdef inline vf compute_split_log(vf mantissa, vf exponent) noexcept nogil:
    cdef float[8] coefficients = [
        -0.4999999, 0.3333395, -0.25001794, 0.19962054, -0.16569693, 0.14917445, -0.14312837, 0.087425716
    ]
    cdef vf f = mantissa - vf_splat(1)
    return vf_fma(exponent, vf_splat(M_LN2), vf_fma(evaluate_polynomial(f, coefficients, 7), f * f, f))


cdef inline vf compute_log(vf x) noexcept nogil:
    cdef vf exponent, mantissa
    if is_positive_normal(x):
        mantissa = split_normal(x, &exponent)
        return compute_split_log(mantissa, exponent)
    mantissa = split_positive(x, &exponent)
    return select_special_log(x, compute_split_log(mantissa, exponent))


cdef inline vf compute_finite_log1p(vf x) noexcept nogil:
    """For a finite x > -1. The quotient corrects for the rounding of 1 + x."""
    cdef vf exponent, rounded = x + vf_splat(1)
    cdef vf mantissa = split_normal(rounded, &exponent)
    return compute_split_log(mantissa, exponent) + (x - (rounded - vf_splat(1))) / rounded


cdef inline vf compute_log1p(vf x) noexcept nogil:
    return select_tiny_input(x, select_special_log(x + vf_splat(1), compute_finite_log1p(x)))


cdef inline vf compute_softplus(vf x) noexcept nogil:
    return vf_max(vf_splat(0), x) + compute_finite_log1p(compute_exp(-vf_abs(x)))


cdef inline vf compute_extended_log(vf mantissa, vf exponent, vf* low) noexcept nogil:
    """ln(mantissa * 2^exponent) = result + low, to about 30 bits, from the series of 2 * atanh(s / 2)."""
    cdef float[3] coefficients = [0.08333347, 0.012492993, 0.002333677]
    cdef vf f = mantissa - vf_splat(1), half_f = f * vf_splat(0.5)
    cdef vf inverse = vf_splat(1) / (half_f + vf_splat(1))
    cdef vf s = f * inverse, square = s * s
    cdef vf s_low = vf_fma(-s, half_f, f - s) * inverse
    cdef vf tail = vf_fma(evaluate_polynomial(square, coefficients, 2), s, s_low * vf_splat(0.25))
    cdef vf multiple = exponent * vf_splat(0.693145751953125)  # exact: these are the first 15 bits of ln(2)
    cdef vf head = multiple + s, high
    tail = vf_fma(tail, square, vf_fma(exponent, vf_splat(1.42860682e-6), s_low) + ((multiple - head) + s))
    high = head + tail
    low[0] = (head - high) + tail
    return high


cdef inline vf compute_base_log(vf x, vf* low) noexcept nogil:
    """ln(|x|) = result + low: the first stage of x^y."""
    cdef vf exponent, mantissa, magnitude = vf_abs(x)
    if is_positive_normal(magnitude):
        mantissa = split_normal(magnitude, &exponent)
        return compute_extended_log(mantissa, exponent, low)
    mantissa = split_positive(magnitude, &exponent)
    return select_special_log(magnitude, compute_extended_log(mantissa, exponent, low))


cdef inline vf apply_base_sign(vf x, vf y, vf magnitude) noexcept nogil:
    """x^y, given |x|^y."""
    cdef vf one = vf_splat(1), zero = vf_splat(0), magic_bias = vf_splat(16777216.0)  # 2^24, whose ulp is 2
    cdef vf bounded = vf_min(magic_bias, vf_abs(y))
    cdef vf parity = vf_abs(bounded - ((bounded + magic_bias) - magic_bias))  # 0 if y is even, and 1 if it is odd
    cdef vf fractional = select_lt(x, zero, select_lt(vf_splat(-INFINITY), x, vf_splat(NAN), magnitude), magnitude)
    cdef vf integral = multiply_by_sign(magnitude, select_lt(parity, one, zero, x))
    return select_lt(zero, vf_min(parity, one - parity), fractional, integral)


cdef inline vf compute_power(vf x, vf y, vf log_high, vf log_low) noexcept nogil:
    """x^y, given the results of `compute_base_log`."""
    cdef vf one = vf_splat(1), zero = vf_splat(0), result
    cdef vf finite_y = clamp(y, -FLT_MAX, FLT_MAX)  # (-1)^infinity is 1
    cdef vf product = finite_y * log_high
    cdef vf correction = vf_fma(finite_y, log_low, vf_fma(finite_y, log_high, -product))
    # The correction is large or NaN only where the result is 0, infinity or NaN.
    correction = vf_min(vf_max(correction, vf_splat(-1e-3)), vf_splat(1e-3))
    result = compute_scaled_exp(product, &correction, 0)
    if is_all_less(zero, vf_fma(product, zero, x)):  # x is positive and the product is finite
        return result
    result = select_le(vf_abs(x - one), zero, one, apply_base_sign(x, y, result))  # 1^y = 1
    return select_le(vf_abs(y), zero, one, result)  # x^0 = 1


cdef inline vf compute_half_power(vf x) noexcept nogil:
    """x^0.5, which differs from sqrt(x) at -0 and at -infinity."""
    return select_le(x, vf_splat(-INFINITY), vf_splat(INFINITY), vf_sqrt(x) + vf_splat(0))


cdef inline vf compute_erf(vf x) noexcept nogil:
    # erf(x) / x - 1 in x^2 on [0, 1], and ln(erfc(1 + t)) on [0, 3].
    cdef float[7] inner = [0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-5]
    cdef float[6] outer = [-1.8496056, -2.63896, -0.8432181, -0.04104715, 0.009046319, -0.0011569681]
    cdef vf one = vf_splat(1), magnitude = vf_min(vf_splat(4), vf_abs(x))
    cdef vf small_result = vf_fma(evaluate_polynomial(magnitude * magnitude, inner, 6), magnitude, magnitude)
    cdef vf large_result = one - compute_exp(evaluate_polynomial(magnitude - one, outer, 5))
    return multiply_by_sign(select_lt(magnitude, one, small_result, large_result), x)


cdef inline vf compute_sinh(vf x) noexcept nogil:
    cdef float[4] coefficients = [1.0 / 6, 1.0 / 120, 1.0 / 5040, 1.0 / 362880]  # Taylor series, for |x| < 1
    cdef vf magnitude = vf_abs(x), square = x * x, half_exp = compute_scaled_exp(magnitude, NULL, -1)
    cdef vf series = vf_fma(evaluate_polynomial(square, coefficients, 3) * square, magnitude, magnitude)
    return multiply_by_sign(select_lt(magnitude, vf_splat(1), series, half_exp - vf_splat(0.25) / half_exp), x)


cdef inline vf compute_cosh(vf x) noexcept nogil:
    cdef vf half_exp = compute_scaled_exp(vf_abs(x), NULL, -1)
    return half_exp + vf_splat(0.25) / half_exp


cdef inline vf compute_inverse_hyperbolic(vf x, vf argument) noexcept nogil:
    """ln(1 + argument), or ln(2 * x) for an x so large that `argument` may have overflowed."""
    cdef vf limit = vf_splat(1e9)
    return compute_log1p(select_lt(x, limit, argument, x)) + select_lt(x, limit, vf_splat(0), vf_splat(M_LN2))


cdef inline vf compute_arcsinh(vf x) noexcept nogil:
    cdef vf one = vf_splat(1), magnitude = vf_abs(x)
    cdef vf argument = vf_fma(magnitude, magnitude / (one + vf_sqrt(vf_fma(x, x, one))), magnitude)
    return multiply_by_sign(compute_inverse_hyperbolic(magnitude, argument), x)


cdef inline vf compute_arccosh(vf x) noexcept nogil:
    cdef vf excess = x - vf_splat(1)
    return compute_inverse_hyperbolic(x, vf_fma(vf_sqrt(excess), vf_sqrt(x + vf_splat(1)), excess))


cdef inline vf compute_arctanh(vf x) noexcept nogil:
    cdef vf magnitude = vf_abs(x)
    return multiply_by_sign(compute_log1p((magnitude + magnitude) / (vf_splat(1) - magnitude)) * vf_splat(0.5), x)
