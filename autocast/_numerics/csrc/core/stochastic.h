/* The choice between a value's two neighbours in a narrow format. It has no branches, so each
   instruction set's compiler makes a vector loop of it. */
#ifndef AUTOCAST_STOCHASTIC_H
#define AUTOCAST_STOCHASTIC_H

#include "core/format.h"

/* MurmurHash3's finaliser. */
ALWAYS_INLINE uint32_t scramble(uint32_t x)
{
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

/* As the bits of a float32. */
ALWAYS_INLINE uint32_t power_of_two(int32_t exponent)
{
    return exponent < -126 ? 1u << (exponent + 149) : (uint32_t)(exponent + 127) << 23;
}

/* `position`, that of the first value, is a multiple of a power of two that is at least `count`.
   What lies beyond the format's range has no upper neighbour, and is left as it is. */
ALWAYS_INLINE void choose_neighbours(const Format *format, const float *restrict values,
                                     ptrdiff_t count, float *restrict chosen, uint64_t key,
                                     uint64_t position)
{
    const Encoding *e = &format->encoding;
    const int32_t spare = 23 - (int32_t)e->mantissa_bits, least = 128 - (int32_t)e->bias;
    const uint32_t quantum = power_of_two(least - 127 - (int32_t)e->mantissa_bits);
    const uint32_t largest = largest_bits(e);
    const uint32_t low = (uint32_t)key, high = (uint32_t)(key >> 32) + (uint32_t)(position >> 32);
    for (uint32_t i = 0; i < (uint32_t)count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        const uint32_t magnitude = bits & ~FLOAT32_SIGN;
        const int32_t field = (int32_t)(magnitude >> 23), binade = field > 1 ? field : 1;
        const uint32_t digits = magnitude - ((uint32_t)(binade - 1) << 23);
        const int32_t lost = spare + (least > binade ? least - binade : 0); /* of the digits */
        const uint32_t left = (uint32_t)(lost < 32 ? 32 - lost : 0);
        const uint32_t right = (uint32_t)(lost < 32 ? 0 : lost < 63 ? lost - 32 : 31);
        const uint32_t odds = digits << left >> right;
        const uint32_t step = 1u << (lost < 24 ? lost : 0);
        const uint32_t down = lost < 24 ? magnitude & -step : 0;
        const uint32_t up = lost < 24 ? down + step : quantum;
        const uint32_t draw = scramble(scramble(((uint32_t)position + i) ^ low) + high);
        const uint32_t neighbour = (draw < odds ? up : down) | (bits & FLOAT32_SIGN);
        bits = magnitude <= largest ? neighbour : bits;
        memcpy(chosen + i, &bits, sizeof bits);
    }
}

#endif
