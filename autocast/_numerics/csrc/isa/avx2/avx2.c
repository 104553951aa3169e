/* x86-64 with AVX2, F16C and FMA.

   Functions opt in to those instructions one by one, so the file builds with no compiler flag
   and loads on any x86-64. */
#include "core/isa.h"

#if !defined(__x86_64__)
const InstructionSet isa_avx2 = {.name = "avx2"};
#else
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c,fma")))
enum { LANES = 8, TILE_ROWS = 6 }; /* A tile's sums take 12 of the 16 registers. */

#include "isa/loops/types.h"

#include "isa/avx2/bytes.h"
#include "isa/avx2/eight.h"
#include "isa/loops/no_masks.h"
#include "isa/loops/no_picks.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return _mm256_min_ps(a, b); }
INLINE Codes larger_codes(Codes a, Codes b)
{
    return (Codes)_mm256_max_epi16((__m256i)a, (__m256i)b);
}
INLINE bool any_lane(Words mask) { return _mm256_movemask_epi8((__m256i)mask) != 0; }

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

INLINE Vector load_16(Kind kind, const char *codes)
{
    Eight values;
    load_eight(kind, codes, &values);
    return values;
}

INLINE Codes extend_bytes(const char *bytes, int count)
{
    const __m128i *source = (const __m128i *)bytes;
    return (Codes)_mm256_cvtepi8_epi16(count == PANEL ? _mm_loadu_si128(source)
                                                      : _mm_loadl_epi64(source));
}

INLINE Codes to_16(Kind kind, const Vector pair[2], Codes *unrounded)
{
    if (kind == KIND_FLOAT16)
        return *unrounded = (Codes)_mm256_set_m128i(_mm256_cvtps_ph(pair[1], 0),
                                                    _mm256_cvtps_ph(pair[0], 0));
    const __m256i apart = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i first = _mm256_shuffle_epi8((__m256i)pair[0], apart);
    const __m256i second = _mm256_shuffle_epi8((__m256i)pair[1], apart);
    const __m256i kept = _mm256_unpackhi_epi64(first, second);
    const __m256i lost = _mm256_unpacklo_epi64(first, second);
    *unrounded = (Codes)kept;
    /* The top bit of this average is the carry out of lost + 0x7fff + the last kept bit. */
    const __m256i almost_half = (__m256i)(((Codes)kept & 1) | 0x7ffe);
    const __m256i up = _mm256_srli_epi16(_mm256_avg_epu16(lost, almost_half), 15);
    return (Codes)_mm256_permute4x64_epi64(_mm256_add_epi16(kept, up), 0xd8);
}

INLINE void store_bytes(char *bytes, const Words four[4])
{
    const __m256i mixed =
        _mm256_packus_epi16(_mm256_packs_epi32((__m256i)four[0], (__m256i)four[1]),
                            _mm256_packs_epi32((__m256i)four[2], (__m256i)four[3]));
    _mm256_storeu_si256((__m256i *)bytes, _mm256_permutevar8x32_epi32(
                                              mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

INLINE Words extend_to_words(const uint8_t *bytes)
{
    return (Words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes));
}

/* Moving bytes between the halves of a register is slow, so this does so only once. It puts a
   signed byte at the top of its word. */
enum { SIGNED_SHIFT = 24 };

INLINE Words words_among(Bytes bytes, int v, bool is_signed)
{
    const __m256i dealt =
        _mm256_permutevar8x32_epi32((__m256i)bytes, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    const Bits places = (Bits){0, 1, 2, 3, 0, 1, 2, 3} + 4u * (unsigned)v;
    const Bits picks = is_signed ? places << SIGNED_SHIFT | 0x808080 : places | 0x80808000;
    return (Words)_mm256_shuffle_epi8(dealt, (__m256i)picks);
}

/* In assembly, or GCC regroups the sums and spills them. */
INLINE Words add_pairs(Words a, Words b, Words sums)
{
    Words products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(a), "x"(b));
    return sums;
}

INLINE Words low_halves(Words a, Words b)
{
    return (Words)_mm256_blend_epi16((__m256i)a, _mm256_slli_epi32((__m256i)b, 16), 0xaa);
}

#include "isa/loops/all.h"

#include "isa/loops/integers.h"

static bool supported(void)
{
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* The integer loops need nothing beyond AVX2 itself. */
static bool always(void) { return true; }
static const IntegerLoops integer_loops = {always, by_integers};

const InstructionSet isa_avx2 = {
    .name = "avx2", .description = "AVX2, F16C and FMA", .supported = supported,
    .depth = 256, .most_rows = PTRDIFF_MAX, .integers = &integer_loops, SHARED_LOOPS};

#endif
