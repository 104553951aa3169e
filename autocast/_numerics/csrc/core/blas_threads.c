#include "core/blas_threads.h"

#if defined(__linux__)
#include <dlfcn.h>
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

bool blas_threads_are_awake(int threads)
{
    if (!gotoblas_pthread || threads < 2 || *blas_cpu_number < threads || seconds() < paused_until)
        return false;
    struct timespec before, after;
    /* The clock is gone after a fork, for which OpenBLAS ends its threads. */
    if (!knows_clock || clock_gettime(worker_clock, &before) != 0) {
        blas_threads_run(2, note_clock);
        return seconds() >= paused_until;
    }
    return clock_gettime(worker_clock, &after) == 0 && after.tv_nsec != before.tv_nsec;
}

#else

void blas_threads_find(const char *path) { (void)path; }
bool blas_threads_are_awake(int threads) { return (void)threads, false; }
void blas_threads_run(int threads, void (*work)(bool is_caller)) { (void)threads, work(true); }

#endif
