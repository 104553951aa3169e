/* `load_eight`, which AVX-512 shares. */

INLINE void load_eight(Kind kind, const char *codes, Eight *values)
{
    const __m128i halves = _mm_loadu_si128((const __m128i *)codes);
    /* For bfloat16 one shuffle, which leaves the arithmetic units to the sums. */
    const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                            -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1,
                                            14, 15);
    *values = kind == KIND_FLOAT16
                  ? (Eight)_mm256_cvtph_ps(halves)
                  : (Eight)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), spread);
}
