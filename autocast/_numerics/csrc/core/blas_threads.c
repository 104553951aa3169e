#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "core/blas_threads.h"

#if defined(__linux__)
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <time.h>

/* OpenBLAS's own way to lend its threads, which only its builds on POSIX threads have. It calls
   `function` with `argument + i * stride` on thread i, and thread 0 is the caller. */
static int (*gotoblas_pthread)(int threads, void (*function)(void *), void *argument, int stride);
static const int *blas_cpu_number;

static clockid_t worker_clock; /* the CPU time of its first worker */
static bool knows_clock;

static void (*lent_work)(bool is_caller);
static char places[256]; /* one for each thread that the pool can have */

/* A worker that is busy with another thread's product looks like one that spins, and the caller
   has to wait for it. After such a wait, the threads are left alone for many times as long. */
static const double LONG_WAIT = 1e-3, PAUSE_PER_WAIT = 100; /* seconds, and a ratio */
static double asked_at, paused_until;

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void run_lent_work(void *place)
{
    const double wait = place == places ? seconds() - asked_at : 0;
    if (wait > LONG_WAIT)
        paused_until = asked_at + PAUSE_PER_WAIT * wait;
    lent_work(place == places);
}

void blas_threads_run(int threads, void (*work)(bool is_caller))
{
    lent_work = work;
    asked_at = seconds();
    gotoblas_pthread(threads, run_lent_work, places, 1);
}

static void note_clock(bool is_caller)
{
    if (!is_caller)
        knows_clock = pthread_getcpuclockid(pthread_self(), &worker_clock) == 0;
}

void blas_threads_find(const char *path)
{
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library && (blas_cpu_number = dlsym(library, "blas_cpu_number")))
        *(void **)&gotoblas_pthread = dlsym(library, "gotoblas_pthread");
}

/* OpenBLAS puts a record for every thread that it could have on the caller's stack. */
static bool has_large_stack(void)
{
    enum { ENOUGH = 256 * 1024 };
    static _Thread_local size_t size;
    pthread_attr_t attributes;
    if (size == 0 && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstacksize(&attributes, &size);
        pthread_attr_destroy(&attributes);
    }
    return size >= ENOUGH;
}

bool blas_threads_are_awake(int threads)
{
    if (!gotoblas_pthread || threads < 2 || *blas_cpu_number < threads ||
        seconds() < paused_until || !has_large_stack())
        return false;
    struct timespec before, after;
    /* The clock is gone after a fork, for which OpenBLAS ends its threads. */
    if (!knows_clock || clock_gettime(worker_clock, &before) != 0) {
        /* This may start them again, and they would keep the caller's floating-point mode. */
        fenv_t own;
        fegetenv(&own);
        fesetenv(FE_DFL_ENV);
        blas_threads_run(2, note_clock);
        fesetenv(&own);
        return seconds() >= paused_until;
    }
    return clock_gettime(worker_clock, &after) == 0 && after.tv_nsec != before.tv_nsec;
}

#else

void blas_threads_find(const char *path) { (void)path; }
bool blas_threads_are_awake(int threads) { return (void)threads, false; }
void blas_threads_run(int threads, void (*work)(bool is_caller)) { (void)threads, work(true); }

#endif
