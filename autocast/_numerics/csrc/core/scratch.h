/* Memory that a thread keeps between kernels, so that small ones call no allocator.

   It also stands in for large local arrays, since Python lets a thread's stack be as small as
   32 KB. No function should have more than about 2 KB of those. */
#ifndef AUTOCAST_SCRATCH_H
#define AUTOCAST_SCRATCH_H

#include <stddef.h>

typedef enum {
    SCRATCH_A,
    SCRATCH_B,
    SCRATCH_C,
    SCRATCH_PIECE,
    SCRATCH_FORMULA,
    SCRATCH_REDUCTION,
    SCRATCH_ELEMENTWISE,
    SCRATCH_STOCHASTIC,
    SCRATCH_COUNT
} Scratch;

/* Returns 0 or an errno value. */
int scratch_init(void);

/* The calling thread's buffer, aligned to a cache line, or NULL. It is freed when the thread ends.
   Each buffer is always asked for with the same `size`, in bytes. */
void *scratch(Scratch which, size_t size);

#endif
