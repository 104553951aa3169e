/* A checksum at the speed of memory, by which a gradient sees that a weight has not changed. */
#include <stdatomic.h>

#include "kernels/kernels.h"
#include "core/pool.h"

enum { TASK_BYTES = 256 * 1024 };

typedef struct {
    const char *bytes;
    ptrdiff_t count;
    atomic_uint_least64_t *total;
} Checksum;

static int checksum_task(const void *data, ptrdiff_t index)
{
    const Checksum *job = data;
    const ptrdiff_t first = index * TASK_BYTES, count = lesser(TASK_BYTES, job->count - first);
    char last[8] = {0};
    memcpy(last, job->bytes + first + count / 8 * 8, (size_t)count % 8);
    *job->total += isa->checksum(job->bytes + first, count / 8, (uint64_t)first / 8) +
                   isa->checksum(last, 1, ~(uint64_t)index);
    return 0;
}

uint64_t checksum_run(const char *bytes, ptrdiff_t count)
{
    atomic_uint_least64_t total = 0;
    pool_run(checksum_task, &(Checksum){bytes, count, &total}, divide_up(count, TASK_BYTES), true);
    return total;
}
