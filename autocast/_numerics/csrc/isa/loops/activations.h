/* The activations of autocast.nn and their slopes, each within a few units in float32's last place
   and with that relative accuracy in its tails. nn/_activations.py has the references. */

/* Far enough out that every slope is at its limit. A bound keeps inf * 0 out of the products. */
INLINE Vector bounded(Vector x) { return smaller(splat(128), larger(splat(-128), x)); }

/* Returns the sigmoid, and sets its slope. */
INLINE Vector sigmoid_and_slope(Vector x, Vector *slope)
{
    const Vector small = exponential(-magnitude_of(x)), near_one = 1.0f / (1.0f + small);
    *slope = small * near_one * near_one;
    return where(x < 0.0f, small * near_one, near_one);
}

/* Returns the normal distribution function, and sets its density. The polynomial is a fit of
   erfc(z) * exp(z**2) / t in t = 2 / (2 + z), mapped to [-1, 1]. */
INLINE Vector normal_and_density(Vector x, Vector *density)
{
    static const float terms[] = {
        2.04950828e-05f, -3.18923820e-06f, -1.74263100e-04f, 1.51362807e-04f,
        1.09142131e-03f, -1.75900837e-03f, -8.76444315e-03f, 1.20064508e-02f,
        1.23559787e-01f, 3.37819293e-01f,  5.36052099e-01f,
    };
    const Vector t = 2.0f / multiply_add(magnitude_of(x), splat(0.70710678f), splat(2));
    const Vector u = multiply_add(t, splat(28.0f / 13), splat(-15.0f / 13));
    Vector series = splat(terms[0]);
    UNROLL
    for (int i = 1; i < 11; i++)
        series = multiply_add(series, u, splat(terms[i]));
    const Vector bell = exponential(-0.5f * x * x), tail = 0.5f * t * series * bell;
    *density = 0.39894228f * bell;
    return where(x < 0.0f, tail, 1.0f - tail);
}

/* All but the sigmoid are x times a gate. Returns that, and sets its slope. */
INLINE Vector gate_and_slope(Activation activation, Vector x, Vector *slope)
{
    if (activation == ACTIVATION_gelu)
        return normal_and_density(x, slope);
    if (activation != ACTIVATION_gelu_by_tanh)
        return sigmoid_and_slope(x, slope);
    const float linear = 1.59576912f, cubic = 1.59576912f * 0.044715f; /* 2 * sqrt(2 / pi) */
    const Vector gate =
        sigmoid_and_slope(x * multiply_add(x * x, splat(cubic), splat(linear)), slope);
    *slope *= multiply_add(x * x, splat(3 * cubic), splat(linear));
    return gate;
}

INLINE Vector activate(Activation activation, bool is_gradient, Vector x, Vector g)
{
    Vector slope;
    const Vector near = bounded(x), gate = gate_and_slope(activation, near, &slope);
    if (activation == ACTIVATION_sigmoid)
        return is_gradient ? g * slope : gate;
    return is_gradient ? g * multiply_add(near, slope, gate) : larger(near, x) * gate;
}

INLINE Vector some_of(const char *values, ptrdiff_t stride, ptrdiff_t i, ptrdiff_t count)
{
    Spare spare;
    if (stride == 0)
        return splat(*(const float *)values);
    return load(KIND_FLOAT32, whole_panel(KIND_FLOAT32, values + 4 * i,
                                          count - i < LANES ? count - i : PANEL, ZEROS, &spare));
}

/* The operands are x, or a gradient and x, and then the result. */
INLINE void activate_run(Activation activation, bool is_gradient, char **operands, ptrdiff_t count,
                         const ptrdiff_t *strides)
{
    const char *g = operands[0], *x = operands[is_gradient];
    const ptrdiff_t g_stride = strides[0], x_stride = strides[is_gradient];
    float *y = (float *)operands[is_gradient + 1];
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        const Vector result = activate(activation, is_gradient, some_of(x, x_stride, i, count),
                                       some_of(g, g_stride, i, count));
        if (i + LANES <= count) {
            store(y + i, result);
        } else {
            float last[LANES];
            store(last, result);
            memcpy(y + i, last, (size_t)(count - i) * sizeof(float));
        }
    }
    vector_status_clear();
}

#define DEFINE_LOOP(name, activation, is_gradient)                                              \
    TARGET static void name(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides,  \
                            void *unused)                                                       \
    {                                                                                           \
        (void)unused, activate_run(activation, is_gradient, operands, *count, strides);         \
    }
#define DEFINE_ACTIVATION_LOOPS(name)                  \
    DEFINE_LOOP(name##_loop, ACTIVATION_##name, false) \
    DEFINE_LOOP(name##_gradient_loop, ACTIVATION_##name, true)
FOR_EACH_ACTIVATION(DEFINE_ACTIVATION_LOOPS)
