/* Where each block format has the codes and the scale of a group. formats/codecs.py is the
   reference. */
#include "core/blocks.h"

enum { VECTORS = GROUP / LANES }; /* of a group's values */

/* A value is code * scale, with whatever else the format's Trait says. Which of the pointers are
   set is known when a loop is compiled, and the loop computes only what it uses. */
typedef struct {
    Bytes codes; /* signed */
    float scale, offset;
    const uint8_t *bytes;  /* in place of `codes`, where a block has them as they are */
    const int8_t *factors; /* one for each half of the group */
    const float *scales;   /* those times the scale */

    /* The same codes as indices into a table, for a CPU that picks from a register. */
    const int8_t *levels;
    Nibbles nibbles[2]; /* for each half of the group */
    bool has_fifths;
    uint16_t fifths[2];
} Group;

/* Room for the scales of all groups of a block, which are decoded together. */
typedef struct {
    float (*values)[16];
    bool are_kept; /* from an earlier group of the same block */
} Scales;

static const int8_t counting[] = {
    -16, -15, -14, -13, -12, -11, -10, -9, -8, -7, -6, -5, -4, -3, -2, -1,
    0,   1,   2,   3,   4,   5,   6,   7,  8,  9,  10, 11, 12, 13, 14, 15,
    16,  17,  18,  19,  20,  21,  22,  23, 24, 25, 26, 27, 28, 29, 30, 31};

INLINE Vector floats_at(const void *bytes)
{
    return __builtin_convertvector(extend_to_words(bytes), Vector);
}

INLINE float half_at(const uint8_t *place)
{
    uint16_t code;
    memcpy(&code, place, sizeof code);
    return float16_values[code];
}

/* Of each of 32 bytes, `count` bits from bit `from` on, moved to bit `to`. */
INLINE Bytes bits_at(const uint8_t *place, int from, int count, int to)
{
    typedef uint16_t Shorts __attribute__((vector_size(GROUP)));
    Shorts shorts;
    memcpy(&shorts, place, sizeof shorts);
    shorts = from < to ? shorts << (to - from) : shorts >> (from - to);
    return (Bytes)shorts & (uint8_t)(((1 << count) - 1) << to);
}

INLINE Group among_levels(const int8_t *levels, const uint8_t *nibbles, float scale)
{
    return (Group){pick_bytes(levels, nibbles_at(nibbles)), scale, .levels = levels,
                   .nibbles = {{nibbles, 0}, {nibbles, 4}}};
}

/* Codes that count up from `least`. */
INLINE Group of_four_bits(int8_t least, const uint8_t *nibbles, float scale, float offset)
{
    return (Group){nibbles_at(nibbles) + (uint8_t)least, scale, offset,
                   .levels = counting + 16 + least, .nibbles = {{nibbles, 0}, {nibbles, 4}}};
}

/* The same, with 32 fifth bits before the nibbles. */
INLINE Group of_five_bits(int8_t least, const uint8_t *bits, float scale, float offset)
{
    typedef uint64_t Longs __attribute__((vector_size(GROUP)));
    const uint64_t ones = 0x0101010101010101, own_bits = 0x8040201008040201;
    const Bytes copies = pick_bytes(bits, (Bytes)(Longs){0, ones, 2 * ones, 3 * ones});
    Group group = of_four_bits(least, bits + 4, scale, offset);
    group.codes += (Bytes)((((Longs)copies & own_bits) + 0x7f * ones) >> 3 & 0x10 * ones);
    group.has_fifths = true;
    memcpy(group.fifths, bits, 2), memcpy(group.fifths + 1, bits + 2, 2);
    return group;
}

/* Keeps 16 signed bytes, the first eight times `first` and the rest times `second`. */
INLINE void keep_scales(const void *bytes, float first, float second, Scales s)
{
    UNROLL
    for (int i = 0; i < 16; i += LANES)
        store(*s.values + i, floats_at((const uint8_t *)bytes + i) *
                                 where(lane_numbers() + i < 8, spread(first), spread(second)));
    __asm__("" : "+m"(*s.values)); /* from where a load spreads each over the lanes */
}

/* Eight groups whose scales and minima have six bits each. */
INLINE Group under_scales_and_minima(const uint8_t *b, int g, const uint8_t *nibbles, Scales s)
{
    if (!s.are_kept) {
        typedef uint32_t Four __attribute__((vector_size(16)));
        const uint32_t ones = 0x01010101;
        Four x;
        memcpy(&x, b, sizeof x);
        const Four low = (Four){x[1], x[3], x[2], x[3]} >> (Four){0, 0, 0, 4};
        const Four high = (Four){x[1], x[1], x[2], x[2]} >> 2;
        x = (low & (Four){63, 15, 63, 15} * ones) | (high & (Four){0, 48, 0, 48} * ones);
        keep_scales(&x, half_at(b), -half_at(b + 2), s);
    }
    const int shift = g % 2 * 4;
    nibbles += g / 2 * GROUP;
    return (Group){bits_at(nibbles, shift, 4, 0), (*s.values)[g], (*s.values)[8 + g],
                   .levels = counting + 16, .nibbles = {{nibbles, shift}, {nibbles + 16, shift}}};
}

/* Each gives group `g` of the block at `b`. */
typedef Group GroupOf(const uint8_t *b, int g, Scales s);
#define GROUP_OF(name) INLINE Group group_of_##name(const uint8_t *b, int g, Scales s)

GROUP_OF(q8_0) { return (Group){.scale = half_at(b), .bytes = b + 2}; }
GROUP_OF(q5_0) { return of_five_bits(-16, b + 2, half_at(b), 0); }
GROUP_OF(q5_1) { return of_five_bits(0, b + 4, half_at(b), half_at(b + 2)); }
GROUP_OF(q4_0) { return of_four_bits(-8, b + 2, half_at(b), 0); }
GROUP_OF(q4_1) { return of_four_bits(0, b + 4, half_at(b), half_at(b + 2)); }
GROUP_OF(iq4_nl) { return among_levels(iq4_levels, b + 2, half_at(b)); }
GROUP_OF(q4_k) { return under_scales_and_minima(b, g, b + 16, s); }

GROUP_OF(mxfp4)
{
    static const int8_t levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return among_levels(levels, b + 1, mxfp4_scales[*b]);
}

GROUP_OF(e4m3)
{
    Group group = {.bytes = b + sizeof group.scale + g * GROUP};
    memcpy(&group.scale, b, sizeof group.scale);
    return group;
}

GROUP_OF(e4m3_32) { return group_of_e4m3(b, g, s); }

GROUP_OF(q5_k)
{
    Group group = under_scales_and_minima(b, g, b + 48, s);
    group.codes |= bits_at(b + 16, g, 1, 4);
    group.has_fifths = true;
    group.fifths[0] = bit_of_each(b + 16, g), group.fifths[1] = bit_of_each(b + 32, g);
    return group;
}

GROUP_OF(q6_k)
{
    const float scale = half_at(b + 208);
    if (!s.are_kept)
        keep_scales(b + 192, scale, scale, s);
    const Bytes low = bits_at(b + (g / 4 * 2 + g % 2) * GROUP, g / 2 % 2 * 4, 4, 0);
    const Bytes high = bits_at(b + 128 + g / 4 * GROUP, g % 4 * 2, 2, 4);
    return (Group){(low | high) - 32, scale, .factors = (const int8_t *)b + 192 + 2 * g,
                   .scales = *s.values + 2 * g};
}

/* What the loops ask of any format */

/* What `codes_of` has divided the codes by. */
INLINE float gain_in(Trait trait, Group group)
{
    return trait == FLOAT_CODES                ? gain_of(KIND_E4M3FN)
           : trait == HAS_OFFSET || group.bytes ? 1
                                                : 1.0f / (1 << SIGNED_SHIFT);
}

/* The codes as floats, or for a format that HAS_OFFSET the values. */
INLINE void codes_of(Trait trait, Group group, Vector codes[VECTORS])
{
    if (trait == FLOAT_CODES) {
        UNROLL
        for (int v = 0; v < VECTORS; v += 2)
            load_scaled(KIND_E4M3FN, (const char *)group.bytes + v * LANES, 2, codes + v);
        return;
    }
    const bool picks = PICKS_FLOATS && group.levels; /* in which case `codes` start as the table */
    const int count = picks && !group.has_fifths ? 1 : VECTORS;
    UNROLL
    for (int v = 0; v < count; v++) {
        const uint8_t *bytes = picks ? (const uint8_t *)group.levels : group.bytes;
        const Words words = bytes ? extend_to_words(bytes + v * LANES)
                                  : words_among(group.codes, v, trait != HAS_OFFSET);
        codes[v] = __builtin_convertvector(words, Vector);
        if (trait == HAS_OFFSET)
            codes[v] = multiply_add(codes[v], spread(group.scale), spread(group.offset));
    }
    if (picks)
        pick_floats(codes, group.nibbles, group.has_fifths ? group.fifths : NULL);
}

/* What vector `v` of those has yet to be multiplied by, unless the format HAS_OFFSET. */
INLINE Vector scale_of(Trait trait, Group group, int v)
{
    return spread(trait == HAS_FACTORS ? group.scales[v / (VECTORS / 2)] : group.scale);
}

/* Only the last step of each value rounds, so they have the reference's bits. */
INLINE void values_of(Trait trait, Group group, Vector values[VECTORS])
{
    codes_of(trait, group, values);
    UNROLL
    for (int v = 0; v < VECTORS && trait != HAS_OFFSET; v++)
        values[v] = values[v] * gain_in(trait, group) * scale_of(trait, group, v);
}
