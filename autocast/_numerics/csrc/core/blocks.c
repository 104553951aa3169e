#include "core/blocks.h"

#include <math.h>

#include "core/isa.h"

float float16_values[1 << 16], mxfp4_scales[1 << 8];

void blocks_init(void)
{
    for (uint32_t code = 0; code < 1 << 16; code++)
        float16_values[code] = decode_float16(code);
    for (int code = 0; code < 1 << 8; code++)
        mxfp4_scales[code] = ldexpf(1, code - 128);
}

void decode_values(const Format *format, const char *first, ptrdiff_t count, float *values)
{
    Decoder *decode = isa->block_loops[format->block_kind].decode;
    for (ptrdiff_t at = first - format->blocks, done; count > 0;
         at += done, values += done, count -= done) {
        if (at % GROUP == 0 && count >= GROUP) {
            done = count / GROUP * GROUP;
            decode(format->blocks, at / GROUP, count / GROUP, 0, values);
        } else {
            float group[GROUP];
            done = lesser(count, GROUP - at % GROUP);
            decode(format->blocks, at / GROUP, 1, 0, group);
            memcpy(values, group + at % GROUP, (size_t)done * sizeof(float));
        }
    }
}
