/* Inner loops for x86-64 with AVX2, F16C and FMA.

   Functions opt in to those instructions one by one, so the file builds with no compiler flag
   and loads on any x86-64. `kind`, `rows` and the like are constants wherever an INLINE function
   is called: each call compiles to a loop of its own, with its sums in registers. */
#include "isa.h"
#include "stochastic.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c,fma")))
#define INLINE ALWAYS_INLINE TARGET
#define UNROLL _Pragma("GCC unroll 8")

static bool supported(void)
{
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* Conversions */

INLINE ptrdiff_t size_of(Kind kind)
{
    return kind == KIND_FLOAT32 ? 4 : kind == KIND_FLOAT16 || kind == KIND_BFLOAT16 ? 2 : 1;
}

INLINE __m256 load8(Kind kind, const char *codes)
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
    case KIND_E5M2: /* the upper byte of a float16 */
        return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(source)));
    case KIND_E4M3FN: {
        /* As a float16 with one more exponent bit, clear, the code is worth 1/256 of its value.
           NaN is the one code that carries into that bit when 1 is added, and then sets it. */
        __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(source)), 7);
        __m128i flips = _mm_add_epi16(shifted, _mm_set1_epi16(0x80));
        __m128i half = _mm_xor_si128(shifted, _mm_and_si128(flips, _mm_set1_epi16(0x4000)));
        return _mm256_mul_ps(_mm256_cvtph_ps(half), _mm256_set1_ps(256));
    }
    default:
        return _mm256_loadu_ps((const float *)codes);
    }
}

INLINE float load1(Kind kind, const char *code)
{
    char padded[32] = {0};
    memcpy(padded, code, (size_t)size_of(kind));
    return _mm256_cvtss_f32(load8(kind, padded));
}

INLINE ptrdiff_t widen_vectors(Kind kind, const char *codes, ptrdiff_t count, float *values)
{
    ptrdiff_t i = 0;
    UNROLL
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(values + i, load8(kind, codes + i * size_of(kind)));
    return i;
}

TARGET static void widen(const Format *format, const void *codes, ptrdiff_t count, float *values)
{
    ptrdiff_t done = 0;
    switch (format->kind) {
    case KIND_FLOAT16: done = widen_vectors(KIND_FLOAT16, codes, count, values); break;
    case KIND_BFLOAT16: done = widen_vectors(KIND_BFLOAT16, codes, count, values); break;
    case KIND_E4M3FN: done = widen_vectors(KIND_E4M3FN, codes, count, values); break;
    case KIND_E5M2: done = widen_vectors(KIND_E5M2, codes, count, values); break;
    default: break;
    }
    decode_run(format, (const char *)codes + done * format->size, count - done, values + done);
}

INLINE __m256i round_to_bfloat16(__m256i bits)
{
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    return _mm256_srli_epi32(bits, 16);
}

/* Narrows a multiple of 16 values as if all were in range, and returns whether they were. */
INLINE bool narrow_in_range(Kind kind, const float *values, ptrdiff_t count, uint16_t *codes)
{
    const __m256i magnitude = _mm256_set1_epi32((int)~FLOAT32_SIGN);
    __m256i largest = _mm256_setzero_si256();
    for (ptrdiff_t i = 0; i < count; i += 16) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(values + i));
        __m256i high = _mm256_loadu_si256((const __m256i *)(values + i + 8));
        largest = _mm256_max_epi32(largest, _mm256_max_epi32(_mm256_and_si256(low, magnitude),
                                                             _mm256_and_si256(high, magnitude)));
        __m128i *target = (__m128i *)(codes + i);
        if (kind == KIND_FLOAT16) {
            _mm_storeu_si128(target, _mm256_cvtps_ph(_mm256_castsi256_ps(low), 0));
            _mm_storeu_si128(target + 1, _mm256_cvtps_ph(_mm256_castsi256_ps(high), 0));
        } else {
            __m256i packed = _mm256_packus_epi32(round_to_bfloat16(low), round_to_bfloat16(high));
            _mm256_storeu_si256((__m256i *)target, _mm256_permute4x64_epi64(packed, 0xd8));
        }
    }
    __m256i max = _mm256_set1_epi32((int)bits_of(kind == KIND_FLOAT16 ? 0x1.ffcp15f : 0x1.fep127f));
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, max));
}

TARGET static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                          bool saturate)
{
    ptrdiff_t done = count / 16 * 16;
    bool in_range = false;
    if (format->kind == KIND_FLOAT16)
        in_range = narrow_in_range(KIND_FLOAT16, values, done, codes);
    else if (format->kind == KIND_BFLOAT16)
        in_range = narrow_in_range(KIND_BFLOAT16, values, done, codes);
    if (!in_range)
        done = 0;
    return done < count && encode_run(format, values + done, count - done,
                                      (char *)codes + done * format->size, saturate);
}

TARGET static void chance(const Format *format, const float *values, ptrdiff_t count, float *chosen,
                          uint64_t key, uint64_t position)
{
    choose_neighbours(format, values, count, chosen, key, position);
}

/* Products whose `b` has contiguous rows */

/* How many rows of `b` are read side by side: few enough for the hardware to prefetch each. */
enum { STREAMS = 8 };

/* c[i:i + rows, j:j + 8 * vectors] += a[i:i + rows, first:last] @ b[first:last, the same] */
INLINE void add_rows(Kind kind, int rows, int vectors, const Tile *t, ptrdiff_t i, ptrdiff_t j,
                     ptrdiff_t first, ptrdiff_t last)
{
    const ptrdiff_t a_stride = t->a_stride, b_stride = t->b_stride, c_stride = t->c_stride;
    const float *a = t->a + i * a_stride;
    const char *b = t->b + first * b_stride + j * size_of(kind);
    float *c = t->c + i * c_stride + j;
    __m256 sums[6][8], b_values[8];
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = _mm256_loadu_ps(c + r * c_stride + 8 * v);
    }
    for (ptrdiff_t p = first; p < last; p++, b += b_stride) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            if (kind != KIND_FLOAT32 && 8 * v * size_of(kind) % 64 == 0)
                __builtin_prefetch(b + STREAMS * b_stride + 8 * v * size_of(kind), 0, 2);
            b_values[v] = load8(kind, b + 8 * v * size_of(kind));
        }
        UNROLL
        for (int r = 0; r < rows; r++) {
            __m256 a_value = _mm256_broadcast_ss(a + r * a_stride + p);
            UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = _mm256_fmadd_ps(a_value, b_values[v], sums[r][v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            _mm256_storeu_ps(c + r * c_stride + 8 * v, sums[r][v]);
    }
}

INLINE void sweep_rows(Kind kind, int rows, int vectors, const Tile *t, ptrdiff_t i,
                       ptrdiff_t first, ptrdiff_t last)
{
    ptrdiff_t j = 0;
    for (; j + 8 * vectors <= t->n; j += 8 * vectors)
        add_rows(kind, rows, vectors, t, i, j, first, last);
    for (; j + 8 <= t->n; j += 8)
        add_rows(kind, rows, 1, t, i, j, first, last);
    for (; j < t->n; j++)
        for (ptrdiff_t p = first; p < last; p++) {
            float b = load1(kind, t->b + p * t->b_stride + j * size_of(kind));
            for (ptrdiff_t r = i; r < i + rows; r++)
                t->c[r * t->c_stride + j] += t->a[r * t->a_stride + p] * b;
        }
}

INLINE void by_rows(Kind kind, const Tile *t)
{
    ptrdiff_t depth = kind == KIND_FLOAT32 ? t->k : STREAMS; /* float32 is a panel, in cache */
    for (ptrdiff_t first = 0; first < t->k; first += depth) {
        ptrdiff_t last = lesser(first + depth, t->k);
        for (ptrdiff_t i = 0; i < t->m;) {
            ptrdiff_t left = t->m - i, rows = left == 8 ? 4 : lesser(left, 6);
            switch (rows) {
            case 1: sweep_rows(kind, 1, 8, t, i, first, last); break;
            case 2: sweep_rows(kind, 2, 4, t, i, first, last); break;
            case 3: sweep_rows(kind, 3, 3, t, i, first, last); break;
            case 4: sweep_rows(kind, 4, 3, t, i, first, last); break;
            case 5: sweep_rows(kind, 5, 2, t, i, first, last); break;
            default: sweep_rows(kind, 6, 2, t, i, first, last); break;
            }
            i += rows;
        }
    }
}

/* Products whose `b` has contiguous columns */

INLINE float add_lanes(__m256 lanes)
{
    /* Unused lanes are zero, so that no sum but the wanted one can raise a flag. */
    __m128 four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
    __m128 two = _mm_hadd_ps(four, _mm_setzero_ps());
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

/* c[i:i + rows, j:j + columns] += a[i:i + rows] @ b[:, j:j + columns] */
INLINE void add_dots(Kind kind, int rows, int columns, const Tile *t, ptrdiff_t i, ptrdiff_t j)
{
    const ptrdiff_t a_stride = t->a_stride, b_stride = t->b_stride, k = t->k;
    const float *a = t->a + i * a_stride;
    const char *b = t->b + j * b_stride;
    __m256 sums[3][8], a_values[3];
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int s = 0; s < columns; s++)
            sums[r][s] = _mm256_setzero_ps();
    }
    ptrdiff_t p = 0;
    for (; p + 8 <= k; p += 8) {
        if (kind != KIND_FLOAT32 && i == 0 && p * size_of(kind) % 64 == 0) {
            UNROLL
            for (int s = 0; s < columns; s++)
                __builtin_prefetch(b + (columns + s) * b_stride + p * size_of(kind), 0, 2);
        }
        UNROLL
        for (int r = 0; r < rows; r++)
            a_values[r] = _mm256_loadu_ps(a + r * a_stride + p);
        UNROLL
        for (int s = 0; s < columns; s++) {
            __m256 b_value = load8(kind, b + s * b_stride + p * size_of(kind));
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][s] = _mm256_fmadd_ps(a_values[r], b_value, sums[r][s]);
        }
    }
    float *c = t->c + i * t->c_stride + j;
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int s = 0; s < columns; s++)
            c[r * t->c_stride + s] += add_lanes(sums[r][s]);
    }
    for (; p < k; p++)
        for (int s = 0; s < columns; s++) {
            float b_value = load1(kind, b + s * b_stride + p * size_of(kind));
            for (int r = 0; r < rows; r++)
                c[r * t->c_stride + s] += a[r * a_stride + p] * b_value;
        }
}

INLINE void sweep_dots(Kind kind, int columns, const Tile *t, ptrdiff_t j)
{
    ptrdiff_t i = 0;
    for (; i + 3 <= t->m; i += 3)
        add_dots(kind, 3, columns, t, i, j);
    if (t->m - i == 2)
        add_dots(kind, 2, columns, t, i, j);
    else if (t->m - i == 1)
        add_dots(kind, 1, columns, t, i, j);
}

INLINE void by_columns(Kind kind, const Tile *t)
{
    ptrdiff_t j = 0;
    for (; t->m == 1 && j + STREAMS <= t->n; j += STREAMS)
        add_dots(kind, 1, STREAMS, t, 0, j);
    for (; j + 4 <= t->n; j += 4)
        sweep_dots(kind, 4, t, j);
    for (; j < t->n; j++)
        sweep_dots(kind, 1, t, j);
}

#define FOR_EACH_KIND(X) \
    X(KIND_FLOAT32) X(KIND_FLOAT16) X(KIND_BFLOAT16) X(KIND_E4M3FN) X(KIND_E5M2)
#define DEFINE_KERNELS(kind)                                                     \
    TARGET static void by_rows_##kind(const Tile *tile) { by_rows(kind, tile); } \
    TARGET static void by_columns_##kind(const Tile *tile) { by_columns(kind, tile); }
#define LIST_KERNELS(kind) .by_rows[kind] = by_rows_##kind, .by_columns[kind] = by_columns_##kind,

FOR_EACH_KIND(DEFINE_KERNELS)

const InstructionSet isa_avx2 = {
    .name = "avx2",
    .supported = supported,
    .widen = widen,
    .narrow = narrow,
    .chance = chance,
    FOR_EACH_KIND(LIST_KERNELS)
};

#endif
