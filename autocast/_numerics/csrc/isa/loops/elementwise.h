/* The usual ufuncs of two operands, on values where they lie, and `np.where`. */

#define CONSTANT KIND_COUNT /* in place of a kind: one value for a whole row */

/* NumPy's maximum or minimum. Of two zeros, its loops for x86 give the second, as `larger` and
   `smaller` do. Those for Arm take -0 to be less than 0. */
INLINE Vector extreme_of(bool is_maximum, Vector a, Vector b)
{
    Vector found = is_maximum ? larger(a, b) : smaller(a, b);
#if defined(__aarch64__)
    found = where(a == b, (Vector)(is_maximum ? (Words)a & (Words)b : (Words)a | (Words)b), found);
#endif
    return (Vector)((Words)found | (a != a));
}

INLINE Vector basic_of(Basic basic, Vector a, Vector b)
{
    switch (basic) {
    case BASIC_add: return a + b;
    case BASIC_subtract: return a - b;
    case BASIC_multiply: return a * b;
    case BASIC_divide: return a / b;
    case BASIC_maximum: return extreme_of(true, a, b);
    case BASIC_minimum: return extreme_of(false, a, b);
    case BASIC_less: return (Vector)(a < b);
    case BASIC_less_equal: return (Vector)(a <= b);
    case BASIC_equal: return (Vector)(a == b);
    case BASIC_not_equal: return (Vector)(a != b);
    default: return (Vector)(magnitude_of(a) < INFINITY);
    }
}

INLINE Vector operand_at(Kind kind, const char *row, ptrdiff_t i, Vector constant)
{
    return kind == CONSTANT ? constant : load(kind, row + i * size_of(kind));
}

INLINE void combine_rows(Basic basic, Kind left, Kind right, const Combination *job)
{
    const Combination c = *job;
    const ptrdiff_t last = c.length - LANES;
    for (ptrdiff_t r = 0; r < c.rows; r++) {
        const char *a = c.a.data + r * c.a.stride, *b = c.b.data + r * c.b.stride;
        const Vector x = left == CONSTANT ? splat(load_one(c.a.kind, a)) : splat(0);
        const Vector y = right == CONSTANT ? splat(load_one(c.b.kind, b)) : splat(0);
        float *values = c.values + r * c.stride;
        /* This may overlap the vector before it, which may be written over an operand. */
        const Vector end =
            basic_of(basic, operand_at(left, a, last, x), operand_at(right, b, last, y));
        _Pragma("GCC unroll 2")
        for (ptrdiff_t i = 0; i < last; i += LANES)
            store(values + i,
                  basic_of(basic, operand_at(left, a, i, x), operand_at(right, b, i, y)));
        store(values + last, end);
    }
}

INLINE void combine_kinds(Kind right, Kind left, const Combination *job)
{
#define COMBINE(name) \
    case BASIC_##name: combine_rows(BASIC_##name, left, right, job); break;
    switch (job->basic) {
        FOR_EACH_ARITHMETIC(COMBINE)
        COMBINE(less) COMBINE(less_equal) COMBINE(equal) COMBINE(not_equal)
    default: combine_rows(BASIC_isfinite, left, left, job);
    }
}

INLINE void combine_with(Kind left, const Combination *job)
{
    if (job->b.is_constant)
        combine_kinds(CONSTANT, left, job);
    else
        WITH_KIND(job->b.kind, combine_kinds, left, job);
}

TARGET static int combine(const Combination *job)
{
    vector_status_clear();
    if (job->a.is_constant)
        combine_with(CONSTANT, job);
    else
        WITH_KIND(job->a.kind, combine_with, job);
    return job->basic >= BASIC_maximum ? 0 : vector_status_read();
}

TARGET static void to_truths(const float *masks, ptrdiff_t count, bool *truths)
{
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        Words four[4];
        UNROLL
        for (int v = 0; v < 4; v++)
            four[v] = (Words)load_floats(masks + i + v * LANES) & 1;
        store_bytes((char *)truths + i, four);
    }
    for (; i < count; i++)
        truths[i] = bits_of(masks[i]) & 1;
}

TARGET static uint32_t look_up(const uint32_t *table, const uint16_t *codes, ptrdiff_t count,
                               uint16_t *results)
{
    uint32_t seen = 0;
    _Pragma("GCC unroll 8")
    for (ptrdiff_t i = 0; i < count; i++) {
        const uint32_t entry = table[codes[i]];
        results[i] = (uint16_t)entry;
        seen |= entry;
    }
    return seen;
}

/* A word's halves are mixed with its place and multiplied, as in XXH3. */
TARGET static uint64_t checksum(const char *bytes, ptrdiff_t count, uint64_t place)
{
    const uint64_t golden = 0x9e3779b97f4a7c15;
    uint64_t total = 0, key = place * golden;
    for (ptrdiff_t i = 0; i < count; i++) {
        uint64_t word;
        memcpy(&word, bytes + 8 * i, 8);
        const uint64_t mixed = word ^ (key += golden);
        total += (mixed & 0xffffffff) * (mixed >> 32) + (word << 32 | word >> 32);
    }
    return total;
}

INLINE void choose_each(const float *condition, const float *yes, ptrdiff_t yes_step,
                        const float *no, ptrdiff_t no_step, ptrdiff_t count, float *chosen)
{
    for (ptrdiff_t i = 0; i < count; i++)
        chosen[i] = float_of(choose(bits_of(condition[i]) != 0, bits_of(yes[i * yes_step]),
                                    bits_of(no[i * no_step])));
}

TARGET static void choice(char **operands, const ptrdiff_t *count, const ptrdiff_t *strides,
                          void *unused)
{
    (void)unused;
    const float *condition = (float *)operands[0], *yes = (float *)operands[1];
    const float *no = (float *)operands[2];
    float *chosen = (float *)operands[3];
    if (strides[0] == 0) {
        const int taken = bits_of(*condition) ? 1 : 2;
        for (ptrdiff_t i = 0; i < *count; i++)
            memcpy(chosen + i, operands[taken] + i * strides[taken], sizeof(float));
    } else if (strides[1] && strides[2]) { /* each case is a vector loop of its own */
        choose_each(condition, yes, 1, no, 1, *count, chosen);
    } else if (strides[1]) {
        choose_each(condition, yes, 1, no, 0, *count, chosen);
    } else if (strides[2]) {
        choose_each(condition, yes, 0, no, 1, *count, chosen);
    } else {
        choose_each(condition, yes, 0, no, 0, *count, chosen);
    }
}
