/* Number formats, and the conversion of one value to and from float32. */
#ifndef AUTOCAST_FORMAT_H
#define AUTOCAST_FORMAT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* The formats that loops read a vector at a time, where they lie: X(kind, NumPy's name, bytes,
   gain). A product may read values divided by their gain, and multiply its other operand by that.
   A new one needs a row here, and a case in `load_scaled` of isa/loops/vectors.h. */
#define FOR_EACH_VECTOR_KIND(X)               \
    X(KIND_FLOAT32, "float32", 4, 1)          \
    X(KIND_FLOAT16, "float16", 2, 1)          \
    X(KIND_BFLOAT16, "bfloat16", 2, 1)        \
    X(KIND_E4M3FN, "float8_e4m3fn", 1, 256)   \
    X(KIND_E5M2, "float8_e5m2", 1, 1)
#define LIST_KIND(kind, name, bytes, gain) kind,

/* What a block format has, beyond integer codes under a scale. */
typedef enum { ONLY_SCALED, HAS_OFFSET, HAS_FACTORS, FLOAT_CODES } Trait;

/* The block formats: X(name, values in a block, its bytes, Trait). A new one needs a row here, and
   a function in isa/loops/groups.h. */
#define FOR_EACH_BLOCK_KIND(X)                                                           \
    X(q8_0, 32, 34, ONLY_SCALED) X(q5_0, 32, 22, ONLY_SCALED) X(q4_0, 32, 18, ONLY_SCALED) \
    X(iq4_nl, 32, 18, ONLY_SCALED) X(mxfp4, 32, 17, ONLY_SCALED)                         \
    X(e4m3, 128, 132, FLOAT_CODES) X(e4m3_32, 32, 36, FLOAT_CODES)                       \
    X(q5_1, 32, 24, HAS_OFFSET) X(q4_1, 32, 20, HAS_OFFSET)                              \
    X(q6_k, 256, 210, HAS_FACTORS) X(q5_k, 256, 176, HAS_OFFSET) X(q4_k, 256, 144, HAS_OFFSET)
#define LIST_BLOCK_KIND(name, ...) BLOCKS_##name,

typedef enum { FOR_EACH_BLOCK_KIND(LIST_BLOCK_KIND) BLOCK_KIND_COUNT } BlockKind;

enum {
    GROUP = 32, /* values that are decoded together. Every block is whole groups. */
    MOST_BLOCK_SIZE = 256
};

typedef enum {
    FOR_EACH_VECTOR_KIND(LIST_KIND)
    KIND_OTHER_FLOAT8,
    KIND_FLOAT64,
    KIND_BOOL,
    KIND_SIGNED,
    KIND_UNSIGNED,
    KIND_BLOCKS,
    KIND_COUNT
} Kind;

/* How a narrow format spends its bits. Codes are given without their sign. */
typedef struct {
    uint32_t mantissa_bits, bias;
    uint32_t max_code, nan_code;
    uint32_t inf_code; /* nan_code where the format has no infinity */
    uint32_t signed_zero;
} Encoding;

/* These are for loops that need an encoding at compile time. Python hands down all the others. */
static const Encoding float16_encoding = {10, 15, 0x7bff, 0x7e00, 0x7c00, true};
static const Encoding bfloat16_encoding = {7, 127, 0x7f7f, 0x7fc0, 0x7f80, true};

typedef struct {
    Kind kind;
    int size;            /* bytes per value */
    Encoding encoding;   /* narrow formats only */
    const float *values; /* float8 only: the value of each of the 256 codes */
    /* Blocks only. Their values have addresses as if each took one byte, from `blocks` on, so that
       strides serve for them too. Only `block_at` makes a real address of one. */
    BlockKind block_kind;
    const char *blocks;
} Format;

extern const Format format_float32, format_float64;

#define FLOAT32_SIGN 0x80000000u
#define FLOAT32_INF 0x7f800000u

ALWAYS_INLINE ptrdiff_t lesser(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
ALWAYS_INLINE ptrdiff_t greater(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
ALWAYS_INLINE ptrdiff_t divide_up(ptrdiff_t a, ptrdiff_t b) { return (a + b - 1) / b; }
ALWAYS_INLINE ptrdiff_t round_up(ptrdiff_t a, ptrdiff_t b) { return divide_up(a, b) * b; }

/* Where NumPy's pairwise sum splits a range. */
ALWAYS_INLINE ptrdiff_t left_half(ptrdiff_t count) { return count / 2 / 8 * 8; }

#define BYTES_IF(own, name, bytes, gain) kind == own ? bytes:
#define GAIN_IF(own, name, bytes, gain) kind == own ? gain:
ALWAYS_INLINE ptrdiff_t size_of(Kind kind) { return FOR_EACH_VECTOR_KIND(BYTES_IF) 0; }
ALWAYS_INLINE float gain_of(Kind kind) { return FOR_EACH_VECTOR_KIND(GAIN_IF) 1; }

#define VALUES_IF(name, values, bytes, trait) kind == BLOCKS_##name ? values:
#define LENGTH_IF(name, values, bytes, trait) kind == BLOCKS_##name ? bytes:
#define TRAIT_IF(name, values, bytes, trait) kind == BLOCKS_##name ? trait:
ALWAYS_INLINE ptrdiff_t block_size(BlockKind kind) { return FOR_EACH_BLOCK_KIND(VALUES_IF) GROUP; }
ALWAYS_INLINE ptrdiff_t block_bytes(BlockKind kind) { return FOR_EACH_BLOCK_KIND(LENGTH_IF) 0; }
ALWAYS_INLINE Trait trait_of(BlockKind kind) { return FOR_EACH_BLOCK_KIND(TRAIT_IF) ONLY_SCALED; }
ALWAYS_INLINE int groups_in(BlockKind kind) { return (int)(block_size(kind) / GROUP); }

/* The bytes of the whole blocks among so many values. A block's size is a power of two. */
ALWAYS_INLINE ptrdiff_t bytes_of(const Format *format, ptrdiff_t values)
{
    if (format->kind != KIND_BLOCKS)
        return values * format->size;
    const BlockKind kind = format->block_kind;
    return (values >> __builtin_ctzl((size_t)block_size(kind))) * block_bytes(kind);
}

/* The block that has a value. In any other format, that is the value's own address. */
ALWAYS_INLINE const char *block_at(const Format *format, const char *value)
{
    return format->kind != KIND_BLOCKS ? value
                                       : format->blocks + bytes_of(format, value - format->blocks);
}

ALWAYS_INLINE bool is_narrow(const Format *format)
{
    return format->kind >= KIND_FLOAT16 && format->kind <= KIND_OTHER_FLOAT8;
}

ALWAYS_INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ALWAYS_INLINE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The format's largest value, as the bits of a float32. */
ALWAYS_INLINE uint32_t largest_bits(const Encoding *e)
{
    return (e->max_code << (23 - e->mantissa_bits)) + ((127 - e->bias) << 23);
}

/* A choice with no branch, so that compilers vectorise the loops around it. */
ALWAYS_INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

ALWAYS_INLINE float decode_float16(uint32_t code)
{
    uint32_t magnitude = code & 0x7fff;
    uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of(choose(magnitude < 0x400, subnormal, normal) | (code & 0x8000) << 16);
}

/* Round to nearest, ties to even. Sets *overflow if a finite value becomes infinite or NaN, or
   an infinite one NaN. */
ALWAYS_INLINE uint32_t encode(Encoding e, int size, bool saturate, float value, uint32_t *overflow)
{
    uint32_t magnitude = bits_of(value) & ~FLOAT32_SIGN;
    uint32_t dropped = 23 - e.mantissa_bits;
    uint32_t rebiased = magnitude - ((127 - e.bias) << 23);
    uint32_t code = (rebiased + (1u << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;

    /* Adding a number whose last place is the smallest subnormal rounds to that place.
       bfloat16 needs none of this: its subnormals are float32's. */
    uint32_t anchor = (128 - e.bias + dropped) << 23;
    uint32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    int32_t smallest_normal = e.bias == 127 ? 0 : (int32_t)(128 - e.bias) << 23;
    code = choose((int32_t)magnitude < smallest_normal, subnormal, code);

    bool finite = (int32_t)magnitude < (int32_t)FLOAT32_INF;
    bool too_large = finite & ((int32_t)code > (int32_t)e.max_code);
    bool loses_infinity = (magnitude == FLOAT32_INF) & (e.inf_code == e.nan_code);
    *overflow |= (too_large & !saturate) | loses_infinity;
    code = choose(too_large, saturate ? e.max_code : e.inf_code, code);
    code = choose(finite, code, choose(magnitude == FLOAT32_INF, e.inf_code, e.nan_code));

    uint32_t sign = bits_of(value) >> 31 << (8 * size - 1);
    return code | choose((code | e.signed_zero) != 0, sign, 0);
}

/* Returns whether a value overflowed; saturating is not overflowing. */
ALWAYS_INLINE bool encode_run(const Format *format, const float *restrict values, ptrdiff_t count,
                              void *restrict codes, bool saturate)
{
    const Encoding encoding = format->encoding;
    uint32_t overflow = 0;
    if (format->size == 1) {
        for (ptrdiff_t i = 0; i < count; i++)
            ((uint8_t *)codes)[i] = (uint8_t)encode(encoding, 1, saturate, values[i], &overflow);
    } else {
        for (ptrdiff_t i = 0; i < count; i++)
            ((uint16_t *)codes)[i] = (uint16_t)encode(encoding, 2, saturate, values[i], &overflow);
    }
    return overflow;
}

ALWAYS_INLINE void decode_run(const Format *format, const void *restrict codes, ptrdiff_t count,
                              float *restrict values)
{
    if (format->kind == KIND_FLOAT32) {
        memcpy(values, codes, (size_t)count * sizeof(float));
    } else if (format->kind == KIND_FLOAT16) {
        for (ptrdiff_t i = 0; i < count; i++)
            values[i] = decode_float16(((const uint16_t *)codes)[i]);
    } else if (format->kind == KIND_BFLOAT16) {
        for (ptrdiff_t i = 0; i < count; i++)
            values[i] = float_of((uint32_t)((const uint16_t *)codes)[i] << 16);
    } else {
        for (ptrdiff_t i = 0; i < count; i++)
            values[i] = format->values[((const uint8_t *)codes)[i]];
    }
}

/* The float32 next to `value` whose last bit is set, or `value` itself if it fits. Rounding
   that to a narrow format gives what rounding `value` directly would. */
ALWAYS_INLINE float round_to_odd(double value)
{
    float nearest = (float)value;
    double back = nearest;
    uint32_t toward_zero = bits_of(nearest) - (__builtin_fabs(back) > __builtin_fabs(value));
    return float_of(toward_zero | (back != value));
}

#endif
