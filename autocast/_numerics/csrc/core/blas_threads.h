/* Runs work on OpenBLAS's threads while they are awake.

   They spin for tens of milliseconds after each call. A worker of ours then gets half of a CPU, and
   a product that follows a float32 one takes half as long again. So they are given the work.
   Only one thread at a time may call these functions. */
#ifndef AUTOCAST_BLAS_THREADS_H
#define AUTOCAST_BLAS_THREADS_H

#include <stdbool.h>

/* Looks for OpenBLAS among what the loaded library at `path` depends on. */
void blas_threads_find(const char *path);

/* Whether OpenBLAS has `threads` threads, the caller included, and they are spinning now. */
bool blas_threads_are_awake(int threads);

/* Calls `work` on that many threads, and waits for all. */
void blas_threads_run(int threads, void (*work)(bool is_caller));

#endif
