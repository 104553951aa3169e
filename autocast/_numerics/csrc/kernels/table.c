/* The table of all that a loop gives for the values of a 16-bit format. */
#include "kernels/kernels.h"
#include "core/status.h"

enum { FLAGGED = 64 }; /* values whose flags are read together. Most groups raise none. */

/* Returns a status. */
static int evaluate(Loop loop, const float *other, const Format *format, const uint16_t *codes,
                    ptrdiff_t count, uint16_t *results)
{
    float x[FLAGGED + 16], y[FLAGGED + 16]; /* NumPy 2.0 has other loops for neighbours with no gap */
    isa->widen(format, codes, count, x);
    char *operands[] = {(char *)x, other ? (char *)other : (char *)y, (char *)y};
    const ptrdiff_t strides[] = {sizeof(float), other ? 0 : sizeof(float), sizeof(float)};
    status_clear();
    loop.function(operands, &count, strides, loop.data);
    const int status = status_read();
    return status | (isa->narrow(format, y, count, results, false) ? STATUS_OVERFLOW : 0);
}

void tabulate(Loop loop, const float *other, const Format *format, uint32_t *table)
{
    fenv_t own; /* the table outlives whatever mode its first user is in */
    fegetenv(&own);
    fesetenv(FE_DFL_ENV);
    for (int first = 0; first < TABLE_ENTRIES; first += FLAGGED) {
        uint16_t codes[FLAGGED], results[FLAGGED], unused;
        for (int i = 0; i < FLAGGED; i++)
            codes[i] = (uint16_t)(first + i);
        const int any = evaluate(loop, other, format, codes, FLAGGED, results);
        for (int i = 0; i < FLAGGED; i++) {
            const int status = any ? evaluate(loop, other, format, codes + i, 1, &unused) : 0;
            table[first + i] = results[i] | (uint32_t)status << 16;
        }
    }
    fesetenv(&own);
}
