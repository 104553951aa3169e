/* What a kernel reports: NumPy's four floating-point errors, with NumPy's values, and one more. */
#ifndef AUTOCAST_STATUS_H
#define AUTOCAST_STATUS_H

#include <fenv.h>

enum {
    STATUS_DIVIDE = 1,
    STATUS_OVERFLOW = 2,
    STATUS_UNDERFLOW = 4,
    STATUS_INVALID = 8,
    STATUS_NO_MEMORY = 16
};

#define WATCHED_FLAGS (FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID)

/* Conversions raise flags that mean nothing, so arithmetic is bracketed by this and a read. */
static inline void status_clear(void)
{
    if (fetestexcept(WATCHED_FLAGS)) /* testing is far cheaper than clearing */
        feclearexcept(WATCHED_FLAGS);
}

static inline int status_of(int flags)
{
    return (flags & FE_DIVBYZERO ? STATUS_DIVIDE : 0) |
           (flags & FE_OVERFLOW ? STATUS_OVERFLOW : 0) |
           (flags & FE_UNDERFLOW ? STATUS_UNDERFLOW : 0) |
           (flags & FE_INVALID ? STATUS_INVALID : 0);
}

static inline int status_read(void) { return status_of(fetestexcept(WATCHED_FLAGS)); }

#endif
