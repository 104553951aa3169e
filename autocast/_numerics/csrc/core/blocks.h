/* The tables that block formats are read with. */
#ifndef AUTOCAST_BLOCKS_H
#define AUTOCAST_BLOCKS_H

#include "core/format.h"

#pragma GCC visibility push(hidden) /* A loop then needs no load to find them. */

/* The value of each code. A load from these costs the vector units nothing. */
extern float float16_values[1 << 16], mxfp4_scales[1 << 8];

static const int8_t iq4_levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};

void blocks_init(void);

/* Decodes `count` values that follow one another, from the address of any value on. */
void decode_values(const Format *format, const char *first, ptrdiff_t count, float *values);

#pragma GCC visibility pop

#endif
