/* What the loops share: loads of each format, and work across lanes. */
#include <math.h>

#include "core/status.h"
#include "core/view.h"

enum { ZEROS = 0x00, NANS = 0xff }; /* as the bytes of any kind */

/* Calls `function(kind, ...)` with the kind of a Patch as a constant. */
#define WITH_KIND(kind, function, ...)                            \
    ((kind) == KIND_FLOAT32   ? function(KIND_FLOAT32, __VA_ARGS__) \
     : (kind) == KIND_FLOAT16 ? function(KIND_FLOAT16, __VA_ARGS__) \
                              : function(KIND_BFLOAT16, __VA_ARGS__))

INLINE Vector splat(float value) { return (Vector)((Words){0} + (int32_t)bits_of(value)); }
/* The same by arithmetic, which GCC folds into the load of an operand. */
INLINE Vector spread(float value) { return value - (Vector){0}; }
INLINE void store(float *values, Vector vector) { memcpy(values, &vector, sizeof vector); }

INLINE Vector load_floats(const float *values)
{
    Vector vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

INLINE Vector where(Words mask, Vector yes, Vector no)
{
    return (Vector)((mask & (Words)yes) | (~mask & (Words)no));
}

INLINE Vector magnitude_of(Vector x) { return (Vector)((Words)x & INT32_MAX); }

INLINE Words lane_numbers(void)
{
    static const int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Words)load_floats((const float *)counting);
}

/* The first `count` lanes of `x`, and `others` in the rest. */
INLINE Vector first_lanes(Vector x, ptrdiff_t count, float others)
{
    return where(lane_numbers() < (int32_t)lesser(count, LANES), x, splat(others));
}

/* Gives each lane the value of the one whose number differs in the bit `distance`. */
INLINE Vector swapped(Vector x, int distance)
{
#if defined(__clang__)
    Vector result;
    UNROLL
    for (int i = 0; i < LANES; i++)
        result[i] = x[i ^ distance];
    return result;
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

INLINE float add_lanes(Vector x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x += swapped(x, distance);
    return x[0];
}

/* Of lanes that are not NaN. */
INLINE float largest_lane(Vector x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = larger(x, swapped(x, distance));
    return x[0];
}

/* Loads `count` vectors, one or two, of values divided by their gain. */
INLINE void load_scaled(Kind kind, const char *codes, int count, Vector *vectors)
{
    Codes halves;
    if (size_of(kind) == 1) {
        halves = extend_bytes(codes, count * LANES);
        if (kind == KIND_E5M2) { /* the upper byte of a float16 */
            halves *= 256;
        } else {
            /* As a float16 with one more exponent bit, clear, the code is worth 1/256 of its value.
               NaN is the one code that carries into that bit when 1 is added, and then sets it. */
            halves *= 128;
            halves ^= (halves + 0x80) & 0x4000;
        }
        if (count == 2)
            __asm__("" : "+m"(halves)); /* converting from memory saves the shuffle unit work */
        codes = (const char *)&halves;
        kind = KIND_FLOAT16;
    }
    UNROLL
    for (int v = 0; v < count; v++, codes += LANES * size_of(kind))
        vectors[v] =
            kind == KIND_FLOAT32 ? load_floats((const float *)codes) : load_16(kind, codes);
}

INLINE Vector load(Kind kind, const char *codes)
{
    Vector vector;
    load_scaled(kind, codes, 1, &vector);
    return gain_of(kind) == 1 ? vector : vector * gain_of(kind);
}

INLINE float load_one(Kind kind, const char *code)
{
    if (kind == KIND_FLOAT32)
        return *(const float *)code;
    const uint32_t bits = *(const uint16_t *)code;
    return kind == KIND_FLOAT16 ? decode_float16(bits) : float_of(bits << 16);
}

/* Room for a panel of any kind. */
typedef struct {
    _Alignas(Vector) char bytes[PANEL * sizeof(float)];
} Spare;

/* Returns `codes` if `count` fills a panel, and else a copy in `spare`. */
INLINE const char *whole_panel(Kind kind, const char *codes, ptrdiff_t count, int fill,
                               Spare *spare)
{
    if (count >= PANEL)
        return codes;
    copy_part(spare->bytes, codes, count * size_of(kind), fill);
    return spare->bytes;
}

/* By way of an integer, since the address may lie past the array. */
INLINE void prefetch(const char *address, ptrdiff_t offset)
{
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)offset), 0, 2);
}

/* exp(x) for x up to 0, within an ulp or so. NaN stays NaN. */
INLINE Vector exponential(Vector x)
{
    const float rounder = 0x1.8p23f; /* a sum with it has a whole number in its last bits */
    const Words vanishes = x < -104.0f;
    x = where(vanishes, splat(0), x);
    const Vector sum = multiply_add(x, splat(0x1.715476p0f), splat(rounder)), n = sum - rounder;
    Vector r = multiply_add(n, splat(-0x1.62e4p-1f), x); /* log(2), in two parts */
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);
    Vector series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL
    for (int i = 0; i < 7; i++)
        series = multiply_add(series, r, splat(terms[i]));
    /* 2**n in two factors, since it may be subnormal. */
    const Vector power = (Vector)((((Bits)sum + (127 + 64)) & 0xff) << 23 & (Bits)~vanishes);
    return series * power * 0x1p-64f;
}
