/* Stochastic rounding. A value's draw is a hash of the key and its position, so the bits do not
   depend on who does the work. stochastic.py is the reference. */
#include "core/isa.h"
#include "kernels/kernels.h"
#include "core/pool.h"
#include "core/scratch.h"
#include "core/status.h"

static int stochastic_task(const void *data, ptrdiff_t index)
{
    const Stochastic *job = data;
    const ptrdiff_t first = index * TASK_VALUES;
    const ptrdiff_t last = lesser(first + TASK_VALUES, view_size(&job->output));
    float *buffer = scratch(SCRATCH_STOCHASTIC, sizeof(float[2 * BLOCK]));
    if (!buffer)
        return STATUS_NO_MEMORY;
    float *chosen = buffer + BLOCK;
    int status = 0;
    for (ptrdiff_t start = first; start < last; start += BLOCK) {
        ptrdiff_t count = lesser(BLOCK, last - start);
        const float *values = view_load(&job->input, start, count, buffer, false);
        isa->round_randomly(job->output.format, values, count, chosen, job->key, (uint64_t)start);
        status |= view_store(&job->output, start, count, chosen, job->saturate);
    }
    return status;
}

int stochastic_run(Stochastic *job)
{
    ptrdiff_t size = view_size(&job->output);
    view_simplify(&job->input);
    view_simplify(&job->output);
    return pool_run(stochastic_task, job, divide_up(size, TASK_VALUES), size >= PARALLEL_VALUES);
}
