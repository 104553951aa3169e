/* Where each block format has the codes and the scale of a group. formats/codecs.py is the
   reference. */
#include "core/blocks.h"

enum { VECTORS = GROUP / LANES }; /* of a group's values */

/* A value is code * scale, with whatever else the format's Trait says. Which of the pointers are
   set is known when a loop is compiled. */
typedef struct {
    Bytes codes;            /* signed */
    Vector scale, offset;   /* the same in all lanes */
    const uint8_t *bytes;   /* in place of `codes`, where a block has them as they are */
    const int8_t *factors;  /* one for each half of the group */
    const uint8_t *nibbles; /* if set, the codes are these 4-bit indices into `levels` */
    const int8_t *levels;
} Group;

INLINE Vector half_at(const uint8_t *place)
{
    uint16_t code;
    memcpy(&code, place, sizeof code);
    return splat(float16_values[code]);
}

INLINE Vector float_at(const uint8_t *place)
{
    float value;
    memcpy(&value, place, sizeof value);
    return splat(value);
}

INLINE Vector small_integer(uint8_t code) { return splat(int8_values[code]); }

/* Of each of 32 bytes, `count` bits from bit `from` on, moved to bit `to`. */
INLINE Bytes bits_at(const uint8_t *place, int from, int count, int to)
{
    typedef uint16_t Shorts __attribute__((vector_size(GROUP)));
    Shorts shorts;
    memcpy(&shorts, place, sizeof shorts);
    shorts = from < to ? shorts << (to - from) : shorts >> (from - to);
    return (Bytes)shorts & (uint8_t)(((1 << count) - 1) << to);
}

/* Of 32 bits and then 32 nibbles. */
INLINE Bytes five_bits_at(const uint8_t *place)
{
    typedef uint64_t Longs __attribute__((vector_size(GROUP)));
    const uint64_t ones = 0x0101010101010101, own_bits = 0x8040201008040201;
    const Bytes spread = pick_bytes(place, (Bytes)(Longs){0, ones, 2 * ones, 3 * ones});
    const Longs fifths = (((Longs)spread & own_bits) + 0x7f * ones) >> 3 & 0x10 * ones;
    return nibbles_at(place + 4) | (Bytes)fifths;
}

INLINE Group among_levels(const int8_t levels[16], const uint8_t *nibbles, Vector scale)
{
    return (Group){pick_bytes(levels, nibbles_at(nibbles)), scale, .nibbles = nibbles,
                   .levels = levels};
}

/* Eight groups whose scales and minima have six bits each. */
INLINE Group under_scales_and_minima(const uint8_t *b, int g, Bytes codes)
{
    const uint8_t *six = b + 4 + g % 4;
    const uint8_t scale = g < 4 ? six[0] & 63 : six[0] >> 6 << 4 | (six[8] & 15);
    const uint8_t minimum = g < 4 ? six[4] & 63 : six[4] >> 6 << 4 | six[8] >> 4;
    return (Group){codes, half_at(b) * small_integer(scale),
                   -half_at(b + 2) * small_integer(minimum)};
}

/* Each gives group `g` of the block at `b`. */
#define GROUP_OF(name) INLINE Group group_of_##name(const uint8_t *b, __attribute__((unused)) int g)

GROUP_OF(q8_0) { return (Group){.scale = half_at(b), .bytes = b + 2}; }
GROUP_OF(q5_0) { return (Group){five_bits_at(b + 2) - 16, half_at(b)}; }
GROUP_OF(q5_1) { return (Group){five_bits_at(b + 4), half_at(b), half_at(b + 2)}; }
GROUP_OF(iq4_nl) { return among_levels(iq4_levels, b + 2, half_at(b)); }
GROUP_OF(e4m3) { return (Group){.scale = float_at(b), .bytes = b + 4 + g * GROUP}; }
GROUP_OF(e4m3_32) { return group_of_e4m3(b, g); }

GROUP_OF(q4_0)
{
    static const int8_t levels[] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return (Group){nibbles_at(b + 2) - 8, half_at(b), .nibbles = b + 2, .levels = levels};
}

GROUP_OF(q4_1)
{
    static const int8_t levels[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Group){nibbles_at(b + 4), half_at(b), half_at(b + 2), .nibbles = b + 4,
                   .levels = levels};
}

GROUP_OF(mxfp4)
{
    static const int8_t levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return among_levels(levels, b + 1, splat(mxfp4_scales[*b]));
}

GROUP_OF(q4_k)
{
    return under_scales_and_minima(b, g, bits_at(b + 16 + g / 2 * GROUP, g % 2 * 4, 4, 0));
}

GROUP_OF(q5_k)
{
    const Bytes low = bits_at(b + 48 + g / 2 * GROUP, g % 2 * 4, 4, 0);
    return under_scales_and_minima(b, g, low | bits_at(b + 16, g, 1, 4));
}

GROUP_OF(q6_k)
{
    const Bytes low = bits_at(b + (g / 4 * 2 + g % 2) * GROUP, g / 2 % 2 * 4, 4, 0);
    const Bytes high = bits_at(b + 128 + g / 4 * GROUP, g % 4 * 2, 2, 4);
    return (Group){(low | high) - 32, half_at(b + 208), .factors = (const int8_t *)b + 192 + 2 * g};
}

/* What the loops ask of any format */

typedef Group Reader(const uint8_t *block, int g);

/* The codes as floats. Those of FLOAT_CODES are divided by their gain. */
INLINE void codes_of(Trait trait, Group group, Vector codes[VECTORS])
{
    if (trait == FLOAT_CODES) {
        UNROLL
        for (int v = 0; v < VECTORS; v += 2)
            load_scaled(KIND_E4M3FN, (const char *)group.bytes + v * LANES, 2, codes + v);
    } else if (!group.nibbles || !pick_floats(group.levels, group.nibbles, codes)) {
        Bytes unpacked = group.codes;
        if (!group.bytes && VECTORS > 2)
            __asm__("" : "+m"(unpacked)); /* extending from memory saves the shuffle unit work */
        const uint8_t *bytes = group.bytes ? group.bytes : (const uint8_t *)&unpacked;
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            codes[v] = __builtin_convertvector(extend_to_words(bytes + v * LANES), Vector);
    }
}

/* The scale of the codes in vector `v`. */
INLINE Vector scale_of(Trait trait, Group group, int v)
{
    return trait != HAS_FACTORS
               ? group.scale
               : group.scale * small_integer((uint8_t)group.factors[v / (VECTORS / 2)]);
}

/* Only the last step of each value rounds, so they have the reference's bits. */
INLINE void values_of(Trait trait, Group group, Vector values[VECTORS])
{
    codes_of(trait, group, values);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        if (trait == FLOAT_CODES)
            values[v] *= gain_of(KIND_E4M3FN);
        values[v] = trait == HAS_OFFSET ? multiply_add(values[v], group.scale, group.offset)
                                        : values[v] * scale_of(trait, group, v);
    }
}
