/* A pool of threads that share the numbered tasks of one job. */
#ifndef AUTOCAST_POOL_H
#define AUTOCAST_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Returns a status (see status.h). */
typedef int (*Task)(const void *job, ptrdiff_t index);

/* Makes the pool safe across fork. Returns 0 or an errno value. */
int pool_init(void);

/* `threads` counts the caller. With `within_affinity`, no job uses more than the caller's CPUs.
   Whenever BLAS is limited to fewer than `blas_threads`, a job uses no more than BLAS would. */
void pool_configure(int threads, bool within_affinity, int blas_threads);

/* Names the function that returns BLAS's limit for the calling thread. */
void pool_follow_blas(int (*get_limit)(void));

/* Bounds the jobs that the calling thread runs from now on. */
void pool_limit_caller(int threads);

/* As configured. A job may get fewer. */
int pool_threads(void);

/* Runs tasks 0 to count - 1 and returns the union of their statuses. The caller works too, and
   works alone unless `parallel`, or while the pool serves another thread. Every task runs in the
   caller's floating-point mode. */
int pool_run(Task task, const void *job, ptrdiff_t count, bool parallel);

/* Has workers that are awake with no task fetch the `bytes` before `end`, from the last back. */
void pool_fetch_when_idle(uintptr_t end, ptrdiff_t bytes);

#endif
