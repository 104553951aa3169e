/* Memory that a thread keeps between kernels, so that small ones call no allocator. */
#ifndef AUTOCAST_SCRATCH_H
#define AUTOCAST_SCRATCH_H

#include <stddef.h>

typedef enum { SCRATCH_A, SCRATCH_B, SCRATCH_C, SCRATCH_BLOCKS, SCRATCH_COUNT } Scratch;

/* Returns 0 or an errno value. */
int scratch_init(void);

/* The calling thread's buffer, aligned to a cache line, or NULL. It is freed when the thread ends.
   Each buffer is always asked for with the same `count`. */
float *scratch(Scratch which, size_t count);

#endif
