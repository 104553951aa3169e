/* The primitives on Bytes, which AVX-512 shares. */

INLINE __m256i in_both_halves(const void *sixteen)
{
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(sixteen));
}

INLINE Bytes nibbles_at(const uint8_t *bytes)
{
    return (Bytes)_mm256_srlv_epi64(in_both_halves(bytes), _mm256_setr_epi64x(0, 0, 4, 4)) & 15;
}

INLINE Bytes pick_bytes(const void *sixteen, Bytes indices)
{
    return (Bytes)_mm256_shuffle_epi8(in_both_halves(sixteen), (__m256i)indices);
}
