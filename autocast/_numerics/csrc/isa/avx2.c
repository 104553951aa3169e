/* Vectors and conversions for x86-64 with AVX2, F16C and FMA.

   Functions opt in to those instructions one by one, so the file builds with no compiler flag
   and loads on any x86-64. */
#include "core/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#include "core/status.h"

#define TARGET __attribute__((target("avx2,f16c,fma")))
#define INLINE ALWAYS_INLINE TARGET
#define FOR_EACH_KIND(X) \
    X(KIND_FLOAT32) X(KIND_FLOAT16) X(KIND_BFLOAT16) X(KIND_E4M3FN) X(KIND_E5M2)
#define GAIN(kind) ((kind) == KIND_E4M3FN ? 256 : 1)

typedef __m256 Vector;

INLINE void store(float *values, Vector vector) { _mm256_storeu_ps(values, vector); }
INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
INLINE Vector add(Vector a, Vector b) { return _mm256_add_ps(a, b); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

INLINE float add_lanes(Vector lanes)
{
    /* Unused lanes are zero, so that no sum but the wanted one can raise a flag. */
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    __m128 two = _mm_add_ps(_mm_movelh_ps(four, _mm_setzero_ps()),
                            _mm_movehl_ps(_mm_setzero_ps(), four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE void transpose(Vector square[LANES])
{
    Vector pairs[LANES], fours[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
    }
    for (int i = 0; i < LANES; i += 2) {
        int first = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    for (int i = 0; i < 4; i++) {
        square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

/* The float16 codes of 16 float8 values, divided by their gain. */
INLINE __m256i as_float16(Kind kind, __m128i codes)
{
    if (kind == KIND_E5M2) /* the upper byte of a float16 */
        return _mm256_slli_epi16(_mm256_cvtepu8_epi16(codes), 8);
    /* As a float16 with one more exponent bit, clear, the code is worth 1/256 of its value.
       NaN is the one code that carries into that bit when 1 is added, and then sets it. */
    __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    __m256i flips = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    return _mm256_xor_si256(shifted, _mm256_and_si256(flips, _mm256_set1_epi16(0x4000)));
}

INLINE Vector load(Kind kind, const char *codes)
{
    const __m128i *source = (const __m128i *)codes;
    switch (kind) {
    case KIND_FLOAT16:
        return _mm256_cvtph_ps(_mm_loadu_si128(source));
    case KIND_BFLOAT16: {
        /* One shuffle, which leaves the arithmetic units to the products. */
        const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6,
                                                7, -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1,
                                                -1, 14, 15);
        __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(source));
        return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, spread));
    }
    case KIND_E5M2:
        return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(source)));
    case KIND_E4M3FN: {
        __m128i halves = _mm256_castsi256_si128(as_float16(kind, _mm_loadl_epi64(source)));
        return _mm256_mul_ps(_mm256_cvtph_ps(halves), splat(GAIN(kind)));
    }
    default:
        return _mm256_loadu_ps((const float *)codes);
    }
}

INLINE void load_panel(Kind kind, const char *codes, Vector halves[2])
{
    if (kind == KIND_E4M3FN) {
        __m256i both = as_float16(kind, _mm_loadu_si128((const __m128i *)codes));
        __asm__("" : "+m"(both)); /* converting from memory saves the shuffle unit three steps */
        halves[0] = load(KIND_FLOAT16, (const char *)&both);
        halves[1] = load(KIND_FLOAT16, (const char *)&both + sizeof both / 2);
    } else {
        halves[0] = load(kind, codes);
        halves[1] = load(kind, codes + LANES * size_of(kind));
    }
}

#include "isa/loops.h"

/* Of two zeros, NumPy's x86 loops give the second, as these do. */
INLINE Vector basic_of(Basic basic, Vector a, Vector b)
{
    switch (basic) {
    case BASIC_add: return a + b;
    case BASIC_subtract: return a - b;
    case BASIC_multiply: return a * b;
    case BASIC_divide: return a / b;
    default: {
        Vector chosen = basic == BASIC_maximum ? _mm256_max_ps(a, b) : _mm256_min_ps(a, b);
        return _mm256_or_ps(chosen, _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
    }
    }
}

INLINE void combine_vectors(Basic basic, Kind kind, const char *a, const char *b, ptrdiff_t count,
                            float *values)
{
    _Pragma("GCC unroll 4")
    for (ptrdiff_t i = 0; i < count; i += LANES)
        store(values + i, basic_of(basic, load(kind, a + 2 * i), load(kind, b + 2 * i)));
}

INLINE int sse_status(void)
{
    __asm__ volatile("" ::: "memory"); /* so that the arithmetic, which is stored, stays in order */
    return status_of((int)_mm_getcsr());
}

TARGET static int combine(Basic basic, Kind kind, const char *a, const char *b, ptrdiff_t count,
                          float *values)
{
    if (sse_status()) /* these vectors raise no flag of the x87 unit, which is slow to read */
        status_clear();
#define COMBINE(name)                                                     \
    if (basic == BASIC_##name && kind == KIND_FLOAT16)                    \
        combine_vectors(BASIC_##name, KIND_FLOAT16, a, b, count, values); \
    else if (basic == BASIC_##name)                                       \
        combine_vectors(BASIC_##name, KIND_BFLOAT16, a, b, count, values);
    FOR_EACH_BASIC(COMBINE)
    return basic == BASIC_maximum || basic == BASIC_minimum ? 0 : sse_status();
}

/* Narrowing. Each function takes values as if all were in range, and returns whether they were. */

enum { NARROWED_TOGETHER = 4 * LANES };

INLINE __m256i load_bits(const float *values) { return _mm256_castps_si256(load_floats(values)); }

INLINE __m256i to_float16(const float *values, __m256i *magnitudes)
{
    __m256i codes = _mm256_set_m128i(_mm256_cvtps_ph(load_floats(values + LANES), 0),
                                     _mm256_cvtps_ph(load_floats(values), 0));
    *magnitudes = _mm256_and_si256(codes, _mm256_set1_epi16(0x7fff));
    return codes;
}

INLINE __m256i to_bfloat16(const float *values, __m256i *magnitudes)
{
    const __m256i apart = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    __m256i first = _mm256_shuffle_epi8(load_bits(values), apart);
    __m256i second = _mm256_shuffle_epi8(load_bits(values + LANES), apart);
    __m256i kept = _mm256_unpackhi_epi64(first, second);
    __m256i lost = _mm256_unpacklo_epi64(first, second);
    *magnitudes = _mm256_and_si256(kept, _mm256_set1_epi16(0x7fff));
    /* The top bit of this average is the carry out of lost + 0x7fff + the last kept bit. */
    __m256i almost_half = _mm256_or_si256(_mm256_and_si256(kept, _mm256_set1_epi16(1)),
                                          _mm256_set1_epi16(0x7ffe));
    __m256i up = _mm256_srli_epi16(_mm256_avg_epu16(lost, almost_half), 15);
    return _mm256_permute4x64_epi64(_mm256_add_epi16(kept, up), 0xd8);
}

INLINE bool narrow_to_16_bits(Kind kind, const float *values, ptrdiff_t count, uint16_t *codes)
{
    __m256i largest = _mm256_setzero_si256(), magnitudes;
    _Pragma("GCC unroll 2")
    for (ptrdiff_t i = 0; i < count; i += PANEL) {
        __m256i made = (kind == KIND_FLOAT16 ? to_float16 : to_bfloat16)(values + i, &magnitudes);
        _mm256_storeu_si256((__m256i *)(codes + i), made);
        largest = _mm256_max_epi16(largest, magnitudes);
    }
    __m256i safe = _mm256_set1_epi16(kind == KIND_FLOAT16 ? 0x7bff : 0x7f7e);
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi16(largest, safe));
}

/* Adding a number whose last place is the format's, at that magnitude, rounds to that place. */
INLINE bool narrow_to_8_bits(const Encoding *e, const float *values, ptrdiff_t count,
                             uint8_t *codes)
{
    const int dropped = 23 - (int)e->mantissa_bits, least = (128 - (int)e->bias) << 23;
    const __m256i shift = _mm256_set1_epi32(dropped), smallest_normal = _mm256_set1_epi32(least);
    const __m256i up = _mm256_set1_epi32(dropped << 23);
    const __m256i down = _mm256_set1_epi16((short)(least >> dropped));
    __m256i largest = _mm256_setzero_si256();
    for (ptrdiff_t i = 0; i < count; i += NARROWED_TOGETHER) {
        __m256i bits[4], sums[4], pairs[2], signs[2];
        for (int v = 0; v < 4; v++) {
            bits[v] = load_bits(values + i + v * LANES);
            __m256i magnitude = _mm256_and_si256(bits[v], _mm256_set1_epi32((int)~FLOAT32_SIGN));
            __m256i binade = _mm256_max_epi32(
                _mm256_and_si256(bits[v], _mm256_set1_epi32(FLOAT32_INF)), smallest_normal);
            __m256i anchor = _mm256_add_epi32(binade, up);
            Vector sum = add(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(anchor));
            __m256i digits = _mm256_sub_epi32(_mm256_castps_si256(sum), anchor);
            sums[v] = _mm256_add_epi32(digits, _mm256_srlv_epi32(binade, shift));
            largest = _mm256_max_epi32(largest, magnitude);
        }
        for (int v = 0; v < 2; v++) {
            pairs[v] = _mm256_sub_epi16(_mm256_packs_epi32(sums[2 * v], sums[2 * v + 1]), down);
            signs[v] = _mm256_packs_epi32(bits[2 * v], bits[2 * v + 1]);
        }
        __m256i made = _mm256_packus_epi16(pairs[0], pairs[1]);
        __m256i sign =
            _mm256_and_si256(_mm256_packs_epi16(signs[0], signs[1]), _mm256_set1_epi8(-128));
        if (!e->signed_zero)
            sign = _mm256_andnot_si256(_mm256_cmpeq_epi8(made, _mm256_setzero_si256()), sign);
        made = _mm256_permutevar8x32_epi32(_mm256_or_si256(made, sign),
                                           _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *)(codes + i), made);
    }
    __m256i safe = _mm256_set1_epi32((int)largest_bits(e));
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, safe));
}

TARGET static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                          bool saturate)
{
    const Encoding encoding = format->encoding;
    ptrdiff_t done = count / NARROWED_TOGETHER * NARROWED_TOGETHER;
    bool in_range = format->size == 1 ? narrow_to_8_bits(&encoding, values, done, codes)
                    : format->kind == KIND_FLOAT16
                        ? narrow_to_16_bits(KIND_FLOAT16, values, done, codes)
                        : narrow_to_16_bits(KIND_BFLOAT16, values, done, codes);
    if (!in_range)
        done = 0;
    return done < count && encode_run(format, values + done, count - done,
                                      (char *)codes + done * format->size, saturate);
}

static bool supported(void)
{
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* With AVX-512, BLAS has vectors twice as wide as these. */
static ptrdiff_t most_rows(void) { return __builtin_cpu_supports("avx512f") ? 64 : 1024; }

const InstructionSet isa_avx2 = {
    .name = "avx2", .supported = supported, .most_rows = most_rows, .narrow = narrow,
    .combine = combine, SHARED_LOOPS};

#endif
