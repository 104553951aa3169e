/* The primitives that need nothing but vectors of four lanes. NEON shares them. */
#include "isa/loops/no_masks.h"
#include "isa/loops/no_picks.h"

INLINE Vector larger(Vector a, Vector b)
{
    return (Vector)(((a > b) & (Words)a) | (~(a > b) & (Words)b));
}
INLINE Vector smaller(Vector a, Vector b)
{
    return (Vector)(((a < b) & (Words)a) | (~(a < b) & (Words)b));
}
INLINE Codes larger_codes(Codes a, Codes b) { return ((a > b) & a) | (~(a > b) & b); }
INLINE bool any_lane(Words mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

INLINE void transpose(Vector square[LANES])
{
    const Vector a = square[0], b = square[1], c = square[2], d = square[3];
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = (Vector){a[i], b[i], c[i], d[i]};
}

INLINE void load_eight(Kind kind, const char *codes, Eight *values)
{
    const Vector halves[] = {load_16(kind, codes), load_16(kind, codes + 2 * LANES)};
    memcpy(values, halves, sizeof halves);
}

INLINE Codes extend_bytes(const char *bytes, int count)
{
    typedef int8_t Signed __attribute__((vector_size(PANEL)));
    Signed some = {0};
    memcpy(&some, bytes, (size_t)count);
    return __builtin_convertvector(some, Codes);
}

/* By way of the top of each word, which needs no instruction that extends signs. */
INLINE Words extend_to_words(const uint8_t *bytes)
{
    typedef uint8_t Sixteen __attribute__((vector_size(16)));
    uint32_t four;
    memcpy(&four, bytes, sizeof four);
    const Sixteen x = (Sixteen)(Bits){four};
    const Codes twice = (Codes)(Sixteen){x[0], x[0], x[1], x[1], x[2], x[2], x[3], x[3],
                                         x[4], x[4], x[5], x[5], x[6], x[6], x[7], x[7]};
    return (Words)(Codes){twice[0], twice[0], twice[1], twice[1],
                          twice[2], twice[2], twice[3], twice[3]} >> 24;
}

enum { SIGNED_SHIFT = 0 };

INLINE Words words_among(Bytes bytes, int v, bool is_signed)
{
    return extend_to_words((const uint8_t *)&bytes + v * LANES);
}

INLINE Bytes nibbles_at(const uint8_t *bytes)
{
    Bits halves[2];
    Bytes both;
    memcpy(halves, bytes, sizeof *halves);
    halves[1] = halves[0] >> 4;
    memcpy(&both, halves, sizeof both);
    return both & 15;
}

static __attribute__((noinline)) void pick_in_place(const uint8_t *sixteen, uint8_t *indices)
{
    for (int i = 0; i < GROUP; i++)
        indices[i] = sixteen[indices[i]];
}

INLINE Bytes pick_bytes(const void *sixteen, Bytes indices)
{
    pick_in_place(sixteen, (uint8_t *)&indices);
    return indices;
}

INLINE void store_bytes(char *bytes, const Words four[4])
{
    int32_t words[4 * LANES];
    memcpy(words, four, sizeof words);
    for (int i = 0; i < 4 * LANES; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)words[i];
}

/* As `to_16`, by integer arithmetic. All the codes that it gives are right. */
INLINE Codes encode_16(Kind kind, const Vector pair[2], Codes *unrounded)
{
    const Encoding encoding = kind == KIND_FLOAT16 ? float16_encoding : bfloat16_encoding;
    float values[PANEL];
    uint16_t codes[PANEL];
    uint32_t overflow = 0;
    memcpy(values, pair, sizeof values);
    for (int i = 0; i < PANEL; i++)
        codes[i] = (uint16_t)encode(encoding, 2, false, values[i], &overflow);
    memcpy(unrounded, codes, sizeof codes);
    return *unrounded;
}
