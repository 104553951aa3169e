/* A pool of threads that share the numbered tasks of one job. */
#ifndef AUTOCAST_POOL_H
#define AUTOCAST_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Returns a status (see status.h). */
typedef int (*Task)(const void *job, ptrdiff_t index);

/* Makes the pool safe across fork. Returns 0 or an errno value. */
int pool_init(void);

/* `threads` counts the caller. With `within_affinity`, no job uses more than the caller's CPUs. */
void pool_configure(int threads, bool within_affinity);

/* As configured. A job may get fewer. */
int pool_threads(void);

/* Runs tasks 0 to count - 1 and returns the union of their statuses. The caller works too, and
   works alone unless `parallel`, or while the pool serves another thread. */
int pool_run(Task task, const void *job, ptrdiff_t count, bool parallel);

#endif
