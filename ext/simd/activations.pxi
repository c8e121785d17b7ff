# Activation functions, and fast saturating versions of exp and log. They use only + - * / and FMA, so every CPU gives
# the same bits. All of them propagate NaN.

cdef enum:
    NO_FUNCTION, LEAKY_RELU, ELU, THRESHOLD, SIGMOID, TANH, SILU, HARD_SIGMOID, HARD_SWISH, GELU, GELU_TANH

ACTIVATION_FUNCTIONS = {
    "leaky_relu": LEAKY_RELU, "elu": ELU, "threshold": THRESHOLD, "sigmoid": SIGMOID, "tanh": TANH,
    "silu": SILU, "hard_sigmoid": HARD_SIGMOID, "hard_swish": HARD_SWISH, "gelu": GELU,
    "gelu_tanh": GELU_TANH,
}


cdef struct ActivationParams:  # an optional function, then a clamp; ReLU and clip are only a clamp
    int function
    float alpha  # the function's parameters
    float beta
    float clamp_min
    float clamp_max


cdef inline vf clamp(vf x, float minimum, float maximum) noexcept nogil:
    return vf_min(vf_splat(maximum), vf_max(vf_splat(minimum), x))


cdef inline vf apply_horner_step(vf partial, vf x, float coefficient) noexcept nogil:
    return vf_fma(partial, x, vf_splat(coefficient))


cdef inline vf evaluate_polynomial(vf x, const float* coefficients, int degree) noexcept nogil:
    """`coefficients` begins with the constant term."""
    cdef vf result = vf_splat(coefficients[degree])
    cdef int i
    for i in range(degree):
        result = apply_horner_step(result, x, coefficients[degree - 1 - i])
    return result


cdef inline vf split_exp(vf x, vf* power) noexcept nogil:
    """exp(x) = power * (1 + result), where `power` is a power of two, for x in [-87, 87]."""
    cdef float[4] coefficients = [0.49999231, 0.16667115, 4.1890274e-2, 8.3125082e-3]
    cdef vf magic_bias = vf_splat(12583039.0)  # 1.5 * 2^23 + 127 leaves the biased exponent in the low bits
    cdef vf shifted = vf_fma(x, vf_splat(1.44269504), magic_bias)
    cdef vf n = shifted - magic_bias
    cdef vf r = vf_fma(n, vf_splat(1.90465430e-9), vf_fma(n, vf_splat(-0.693147182), x))
    power[0] = from_bits(to_bits(shifted) << 23)
    return vf_fma(evaluate_polynomial(r, coefficients, 3), r * r, r)


cdef inline vf compute_fast_exp(vf x) noexcept nogil:
    """Saturates outside [-80, 80]."""
    cdef vf power
    cdef vf fraction = split_exp(clamp(x, -80, 80), &power)
    return vf_fma(power, fraction, power)


cdef inline vf compute_nonpositive_exp(vf x) noexcept nogil:
    """For x <= 0. The result is 0 below -60, which keeps slow subnormals out of later arithmetic."""
    cdef vf power
    cdef vf fraction = split_exp(x, &power)
    return select_lt(x, vf_splat(-60), vf_splat(0), vf_fma(power, fraction, power))


cdef inline vf compute_nonpositive_expm1(vf x) noexcept nogil:
    cdef vf power
    cdef vf fraction = split_exp(vf_max(vf_splat(-80), x), &power)
    return vf_fma(power, fraction, power - vf_splat(1))


cdef inline vf split_normal(vf x, vf* exponent) noexcept nogil:
    """x = result * 2^exponent, with the result within a factor sqrt(2) of 1, for a positive, normal x."""
    cdef vi shift = (to_bits(x) - vi_splat(0x3F3504F3)) >> 23
    exponent[0] = to_floats(shift)
    return from_bits(to_bits(x) - (shift << 23))


cdef inline vf compute_fast_log(vf x) noexcept nogil:
    """For a positive, normal x, from the series of 2 * atanh(s). Infinity gives NaN."""
    cdef float[5] coefficients = [2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9]
    cdef vf exponent
    cdef vf mantissa = split_normal(x, &exponent)
    cdef vf s = (mantissa - vf_splat(1)) / (mantissa + vf_splat(1))
    return vf_fma(exponent, vf_splat(0.693147182), vf_fma(evaluate_polynomial(s * s, coefficients, 4), s, x - x))


cdef inline vf compute_sigmoid(vf x) noexcept nogil:
    return vf_splat(1) / (compute_fast_exp(-x) + vf_splat(1))


cdef inline vf compute_tanh(vf x) noexcept nogil:
    cdef vf expm1 = compute_nonpositive_expm1(vf_abs(x) * vf_splat(-2))
    cdef vf magnitude = vf_abs(expm1 / (expm1 + vf_splat(2)))
    return select_lt(x, vf_splat(0), -magnitude, magnitude)


cdef inline vf compute_gelu(vf x) noexcept nogil:
    # The tail of the normal distribution is t^-16 / 2, to 1.5e-7 (Abramowitz and Stegun, 26.2.19). These coefficients
    # are scaled by 2^(1/16), which absorbs the division by 2.
    cdef float[7] coefficients = [
        1.0442738, 5.2075163e-2, 2.2076998e-2, 3.4227392e-3, 3.9686163e-5, 5.1055172e-5, 5.6213258e-6
    ]
    cdef vf magnitude = vf_abs(x)
    cdef vf t = evaluate_polynomial(magnitude, coefficients, 6)
    t = t * t
    t = t * t
    t = t * t
    return vf_max(vf_splat(0), x) - magnitude / (t * t)


cdef inline vf compute_hard_sigmoid(vf x, float slope, float offset) noexcept nogil:
    return clamp(vf_fma(x, vf_splat(slope), vf_splat(offset)), 0, 1)


cdef inline vf compute_activation(int function, vf x, float alpha, float beta) noexcept nogil:
    if function == GELU:
        return compute_gelu(x)
    if function == SILU:
        return x / (compute_fast_exp(-x) + vf_splat(1))
    if function == HARD_SWISH:
        return x * compute_hard_sigmoid(x, 1.0 / 6, 0.5)
    if function == HARD_SIGMOID:
        return compute_hard_sigmoid(x, alpha, beta)
    if function == SIGMOID:
        return compute_sigmoid(x)
    if function == TANH:
        return compute_tanh(x)
    if function == GELU_TANH:
        return x * compute_sigmoid(x * apply_horner_step(x * x, vf_splat(0.0713548163), 1.59576912))
    if function == LEAKY_RELU:
        return select_lt(x, vf_splat(0), x * vf_splat(alpha), x)
    if function == ELU:
        return select_lt(x, vf_splat(0), compute_nonpositive_expm1(x) * vf_splat(alpha), x)
    return select_le(x, vf_splat(alpha), vf_splat(beta), x)  # THRESHOLD


cdef inline void map_activation(int function, vf* x, Py_ssize_t vector_count, float alpha, float beta) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(vector_count):
        x[i] = compute_activation(function, x[i], alpha, beta)


cdef void apply_activation(const ActivationParams* activation, vf* x, Py_ssize_t vector_count) noexcept nogil:
    """Applies the function in place, without the clamp. The common functions have specialized loops."""
    if activation.function == GELU:
        map_activation(GELU, x, vector_count, 0, 0)
    elif activation.function == SILU:
        map_activation(SILU, x, vector_count, 0, 0)
    elif activation.function == HARD_SWISH:
        map_activation(HARD_SWISH, x, vector_count, 0, 0)
    elif activation.function != NO_FUNCTION:
        map_activation(activation.function, x, vector_count, activation.alpha, activation.beta)
