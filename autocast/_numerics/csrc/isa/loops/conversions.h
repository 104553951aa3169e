/* Runs of values, to float32 and back. */
#include "core/stochastic.h"

INLINE ptrdiff_t widen_vectors(Kind kind, const char *codes, ptrdiff_t count, float *values)
{
    ptrdiff_t i = 0;
    const ptrdiff_t line = CACHE_LINE / size_of(kind);
    for (; i + line <= count; i += line) {
        prefetch(codes, (i + BLOCK) * size_of(kind)); /* arrives while this block is computed on */
        UNROLL
        for (ptrdiff_t j = 0; j < line; j += LANES)
            store(values + i + j, load(kind, codes + (i + j) * size_of(kind)));
    }
    for (; i + LANES <= count; i += LANES)
        store(values + i, load(kind, codes + i * size_of(kind)));
    return i;
}

#define CONVERT(type, expression)               \
    for (ptrdiff_t i = 0; i < count; i++) {     \
        type value = ((const type *)codes)[i];  \
        values[i] = (float)(expression);        \
    }                                           \
    return

#define CONVERT_INTEGERS(sign)                  \
    switch (format->size) {                     \
    case 1: CONVERT(sign##8_t, value);          \
    case 2: CONVERT(sign##16_t, value);         \
    case 4: CONVERT(sign##32_t, value);         \
    default: CONVERT(sign##64_t, value);        \
    }

#define WIDEN(kind, ...) \
    case kind: done = widen_vectors(kind, codes, count, values); break;

TARGET static void widen(const Format *format, const void *restrict codes, ptrdiff_t count,
                         float *restrict values)
{
    ptrdiff_t done = 0;
    switch (format->kind) {
        FOR_EACH_VECTOR_KIND(WIDEN)
    case KIND_FLOAT64: CONVERT(double, value);
    case KIND_BOOL: CONVERT(uint8_t, value != 0);
    case KIND_SIGNED: CONVERT_INTEGERS(int)
    case KIND_UNSIGNED: CONVERT_INTEGERS(uint)
    default: break;
    }
    if (done < count)
        decode_run(format, (const char *)codes + done * format->size, count - done, values + done);
}

TARGET static void round_randomly(const Format *format, const float *values, ptrdiff_t count,
                                  float *chosen, uint64_t key, uint64_t position)
{
    choose_neighbours(format, values, count, chosen, key, position);
}

/* Narrowing. These two take values as if all were in range, and return whether they were. */

INLINE bool narrow_to_16_bits(Kind kind, const float *values, ptrdiff_t count, uint16_t *codes)
{
    Codes largest = {0}, unrounded;
    _Pragma("GCC unroll 2")
    for (ptrdiff_t i = 0; i < count; i += PANEL) {
        i = lesser(i, count - PANEL); /* the last panel may overlap the one before */
        const Vector pair[] = {load_floats(values + i), load_floats(values + i + LANES)};
        const Codes made = to_16(kind, pair, &unrounded);
        memcpy(codes + i, &made, sizeof made);
        largest = larger_codes(largest, unrounded & 0x7fff);
    }
    return !any_lane((Words)(largest > (int16_t)(kind == KIND_FLOAT16 ? 0x7bff : 0x7f7e)));
}

/* Adding a number whose last place is the format's, at that magnitude, rounds to that place. */
INLINE bool narrow_to_8_bits(Encoding e, const float *values, ptrdiff_t count, char *codes)
{
    const int dropped = 23 - (int)e.mantissa_bits;
    const int32_t least = (128 - (int32_t)e.bias) << 23, most = (int32_t)largest_bits(&e);
    Words too_large = {0};
    for (ptrdiff_t i = 0; i < count; i += 4 * LANES) {
        i = lesser(i, count - 4 * LANES);
        Words made[4];
        UNROLL
        for (int v = 0; v < 4; v++) {
            const Vector value = load_floats(values + i + v * LANES);
            const Vector size = smaller(magnitude_of(value), (Vector)((Words){0} + most));
            const Words binade = (Words)larger((Vector)((Words)size & (int32_t)FLOAT32_INF),
                                               (Vector)((Words){0} + least));
            const Words anchor = binade + (dropped << 23);
            const Words code =
                (Words)(size + (Vector)anchor) - anchor + ((binade - least) >> dropped);
            made[v] =
                code | ((Words)value >> 24 & 0x80 & (e.signed_zero ? ~(Words){0} : code != 0));
            too_large |= most - (Words)magnitude_of(value);
        }
        store_bytes(codes + i, made);
    }
    return !any_lane(too_large < 0);
}

TARGET static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                          bool saturate)
{
    if (format->size == 1 ? count >= 4 * LANES &&
                                narrow_to_8_bits(format->encoding, values, count, codes)
        : format->kind == KIND_FLOAT16
            ? count >= PANEL && narrow_to_16_bits(KIND_FLOAT16, values, count, codes)
            : count >= PANEL && narrow_to_16_bits(KIND_BFLOAT16, values, count, codes))
        return false;
    return encode_run(format, values, count, codes, saturate);
}
