/* What a kernel reports: NumPy's four floating-point errors, with NumPy's values, and two more. */
#ifndef AUTOCAST_STATUS_H
#define AUTOCAST_STATUS_H

#include <fenv.h>

enum {
    STATUS_DIVIDE = 1,
    STATUS_OVERFLOW = 2,
    STATUS_UNDERFLOW = 4,
    STATUS_INVALID = 8,
    STATUS_NO_MEMORY = 16,
    STATUS_UNUSUAL = 32 /* the values need the reference implementation */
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

/* The same two for our own vector loops, whose results must have been stored. On x86 they raise no
   flag of the x87 unit, which is slow to read and slower to clear. */
#if defined(__x86_64__)
static inline unsigned vector_flags(void)
{
    unsigned flags;
    __asm__ volatile("stmxcsr %0" : "=m"(flags) : : "memory");
    return flags;
}

static inline int vector_status_read(void) { return status_of((int)vector_flags()); }

static inline void vector_status_clear(void)
{
    const unsigned flags = vector_flags(), cleared = flags & ~(unsigned)WATCHED_FLAGS;
    if (cleared != flags)
        __asm__ volatile("ldmxcsr %0" : : "m"(cleared) : "memory");
}
#else
#define vector_status_read status_read
#define vector_status_clear status_clear
#endif

#endif
