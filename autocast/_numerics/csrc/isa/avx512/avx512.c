/* x86-64 with AVX-512 (F, BW, DQ and VL), with and without its bfloat16 instructions. */
#include "core/isa.h"

#if !defined(__x86_64__)
const InstructionSet isa_avx512 = {.name = "avx512"}, isa_avx512bf16 = {.name = "avx512bf16"};
#else
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,f16c,fma")))
enum { LANES = 16, TILE_ROWS = 12 }; /* A tile's sums take 24 of the 32 registers. */

#include "isa/loops/types.h"

#include "isa/avx2/bytes.h"
#include "isa/avx2/eight.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return _mm512_min_ps(a, b); }
INLINE Codes larger_codes(Codes a, Codes b)
{
    return (Codes)_mm512_max_epi16((__m512i)a, (__m512i)b);
}
INLINE bool any_lane(Words mask)
{
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
}

INLINE void transpose(Vector square[LANES])
{
    Vector mixed[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        mixed[i] = _mm512_unpacklo_ps(square[i], square[i + 1]);
        mixed[i + 1] = _mm512_unpackhi_ps(square[i], square[i + 1]);
    }
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        square[i] = _mm512_shuffle_ps(mixed[first], mixed[first + 2], 0x44);
        square[i + 1] = _mm512_shuffle_ps(mixed[first], mixed[first + 2], 0xee);
    }
    /* Each square of four by four is now transposed in its place, and two rounds move them. */
    UNROLL
    for (int i = 0; i < 8; i++) {
        const int first = i / 4 * 8 + i % 4;
        mixed[first] = _mm512_shuffle_f32x4(square[first], square[first + 4], 0x88);
        mixed[first + 4] = _mm512_shuffle_f32x4(square[first], square[first + 4], 0xdd);
    }
    UNROLL
    for (int i = 0; i < 8; i++) {
        square[i] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0x88);
        square[i + 8] = _mm512_shuffle_f32x4(mixed[i], mixed[i + 8], 0xdd);
    }
}

INLINE Vector load_16(Kind kind, const char *codes)
{
    const __m256i halves = _mm256_loadu_si256((const __m256i *)codes);
    return kind == KIND_FLOAT16 ? (Vector)_mm512_cvtph_ps(halves)
                                : (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

INLINE Codes extend_bytes(const char *bytes, int count)
{
    return (Codes)_mm512_cvtepi8_epi16(
        count == PANEL ? _mm256_loadu_si256((const __m256i *)bytes)
                       : _mm256_zextsi128_si256(_mm_loadu_si128((const __m128i *)bytes)));
}

/* The lower (0) or the upper (1) halves of the words of two vectors. */
INLINE __m512i halves_of(const Vector pair[2], int16_t which)
{
    const Codes even = {0,  2,  4,  6,  8,  10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                        32, 34, 36, 38, 40, 42, 44, 46, 48, 50, 52, 54, 56, 58, 60, 62};
    return _mm512_permutex2var_epi16((__m512i)pair[0], (__m512i)(even + which), (__m512i)pair[1]);
}

/* The CPU's own conversion to bfloat16 is not used, since it flushes subnormals. */
INLINE Codes to_16(Kind kind, const Vector pair[2], Codes *unrounded)
{
    if (kind == KIND_FLOAT16)
        return *unrounded =
                   (Codes)_mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph(pair[0], 0)),
                                             _mm512_cvtps_ph(pair[1], 0), 1);
    *unrounded = (Codes)halves_of(pair, 1);
    /* The top bit of this average is the carry out of lost + 0x7fff + the last kept bit. */
    const __m512i average =
        _mm512_avg_epu16(halves_of(pair, 0), (__m512i)((*unrounded & 1) | 0x7ffe));
    return (Codes)_mm512_add_epi16((__m512i)*unrounded, _mm512_srli_epi16(average, 15));
}

INLINE void store_bytes(char *bytes, const Words four[4])
{
    const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const __m512i mixed =
        _mm512_packus_epi16(_mm512_packs_epi32((__m512i)four[0], (__m512i)four[1]),
                            _mm512_packs_epi32((__m512i)four[2], (__m512i)four[3]));
    _mm512_storeu_si512(bytes, _mm512_permutexvar_epi32((__m512i)order, mixed));
}

/* The first `bytes` at `offset`, which may be none or more than a vector, and then `fill`. */
INLINE __m512i load_part(const char *from, ptrdiff_t offset, ptrdiff_t bytes, int fill)
{
    const __mmask64 mask = bytes >= 64 ? ~0ull : (1ull << greater(bytes, 0)) - 1;
    return _mm512_mask_loadu_epi8(_mm512_set1_epi8((char)fill), mask,
                                  (const void *)((uintptr_t)from + (uintptr_t)offset));
}

INLINE void copy_part(char *spare, const char *from, ptrdiff_t bytes, int fill)
{
    _mm512_storeu_si512(spare, load_part(from, 0, bytes, fill));
    _mm512_storeu_si512(spare + 64, load_part(from, 64, bytes - 64, fill));
}

INLINE Words extend_to_words(const uint8_t *bytes)
{
    return (Words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes));
}

enum { SIGNED_SHIFT = 0 };

INLINE Words words_among(Bytes bytes, int v, bool is_signed)
{
    return extend_to_words((const uint8_t *)&bytes + v * LANES);
}

enum { PICKS_FLOATS = true };

INLINE void pick_floats(Vector *table, const Nibbles *nibbles, const uint16_t *fifths)
{
    const Vector low = table[0], high = fifths ? table[1] : low;
    UNROLL
    for (int v = 0; v < 2; v++) { /* Only the last four bits of an index count. */
        const __m512i indices = (__m512i)(extend_to_words(nibbles[v].bytes) >> nibbles[v].shift);
        table[v] = _mm512_permutexvar_ps(indices, low);
        if (fifths)
            table[v] = _mm512_mask_permutexvar_ps(table[v], fifths[v], indices, high);
    }
}

INLINE uint16_t bit_of_each(const uint8_t *bytes, int bit)
{
    return _mm512_test_epi32_mask((__m512i)extend_to_words(bytes), _mm512_set1_epi32(1 << bit));
}

/* Of VNNI, without which integers are no faster than floats. */
INLINE Words add_pairs(Words a, Words b, Words sums)
{
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE Words low_halves(Words a, Words b)
{
    const Words evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return (Words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(evens | (evens + 32) << 16),
                                            (__m512i)b);
}

#include "isa/loops/all.h"

#include "isa/avx512/pairs.h"
#include "isa/loops/integers.h"

static bool supported(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool supports_bfloat16(void)
{
    unsigned a, b, c, d;
    return supported() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 5);
}

static bool supports_vnni(void) { return __builtin_cpu_supports("avx512vnni"); }
static const IntegerLoops integer_loops = {supports_vnni, by_integers};

#define AVX512_LOOPS \
    .depth = 384, .most_rows = PTRDIFF_MAX, .integers = &integer_loops, SHARED_LOOPS

const InstructionSet isa_avx512 = {
    .name = "avx512", .description = "AVX-512", .supported = supported, AVX512_LOOPS};

const InstructionSet isa_avx512bf16 = {
    .name = "avx512bf16", .description = "AVX-512, with its bfloat16 products",
    .supported = supports_bfloat16, .pairs = &pair_loops, AVX512_LOOPS};

#endif
