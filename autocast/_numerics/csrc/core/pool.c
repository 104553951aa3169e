#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "core/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include "core/blas_threads.h"

enum {
    MAX_WORKERS = 255,
    /* Waking a thread costs as much as a small product, so a worker stays awake for about the
       time that a model's Python code takes between two of them. */
    AWAKE_NANOSECONDS = 500 * 1000,
    /* The caller keeps its core while it waits this long for a worker's last task. Another process
       that was offered it would keep it for milliseconds. */
    PATIENT_NANOSECONDS = 300 * 1000
};

/* Held by whoever runs a job or starts or stops workers. */
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER;
static pthread_t workers[MAX_WORKERS];
static int worker_count;
static atomic_int wanted_threads = 1;
static bool limit_to_affinity;
static int (*get_blas_limit)(void);
static int unlimited_blas_threads;
static _Thread_local int caller_limit = MAX_WORKERS + 1;

/* The current job. It is stable for any thread that has claimed a task and not finished it. */
static Task job_task;
static const void *job_data;
static fenv_t job_mode; /* the caller's: how to round, and whether to flush subnormals to zero */
static uint64_t job_number;
static _Alignas(64) atomic_ptrdiff_t unclaimed;
static atomic_ptrdiff_t last_taken; /* by a worker */
static _Alignas(64) atomic_ptrdiff_t unfinished;
static atomic_int job_status;

static _Alignas(64) atomic_ptrdiff_t unfetched; /* bytes */
static atomic_uintptr_t fetch_start;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static atomic_int sleepers;
static atomic_bool stopping;

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* One turn of a wait. Now and then it may offer the core to others, BLAS's workers above all. */
static void relax(unsigned turn, int64_t offers_from)
{
    if (turn % 64 == 63 && nanoseconds() > offers_from)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

/* The caller takes tasks from the start, and workers from the end. So from one job to the next,
   each tends to meet the values that are in its own cache. */
static void run_unclaimed_tasks(bool is_caller)
{
    ptrdiff_t left = unclaimed, next = 0;
    fenv_t own_mode;
    uint64_t joined = 0; /* a worker can pass from one job to the next within this loop */
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1))
            continue;
        if (!is_caller && joined != job_number) {
            if (!joined)
                fegetenv(&own_mode);
            fesetenv(&job_mode);
            joined = job_number;
        }
        int status = job_task(job_data, is_caller ? next++ : --last_taken);
        if (status)
            job_status |= status;
        unfinished--;
        left = unclaimed;
    }
    if (joined)
        fesetenv(&own_mode);
}

static bool needed(void) { return unclaimed > 0 || stopping; }

void pool_fetch_when_idle(uintptr_t end, ptrdiff_t bytes)
{
    fetch_start = end - (uintptr_t)bytes;
    unfetched = bytes;
}

/* A piece is so short that the next job does not wait for it. */
static void fetch_until_needed(void)
{
    enum { PIECE = 8192, LINE = 64 };
    while (unfetched > 0 && !needed()) {
        const uintptr_t piece = fetch_start + (uintptr_t)(unfetched -= PIECE);
        for (int offset = 0; offset < PIECE; offset += LINE)
            __builtin_prefetch((const void *)(piece + (uintptr_t)offset), 0, 2);
    }
}

static void *work(void *unused)
{
    (void)unused;
    while (!stopping) {
        run_unclaimed_tasks(false);
        int64_t deadline = nanoseconds() + AWAKE_NANOSECONDS;
        for (unsigned turn = 0; !needed(); turn++) {
            fetch_until_needed();
            relax(turn, 0);
            if (turn % 64 == 0 && nanoseconds() > deadline) {
                pthread_mutex_lock(&sleep_lock);
                sleepers++;
                if (!needed())
                    pthread_cond_wait(&wake, &sleep_lock);
                sleepers--;
                pthread_mutex_unlock(&sleep_lock);
                break;
            }
        }
    }
    return NULL;
}

static void wake_workers(void)
{
    if (sleepers == 0)
        return;
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
}

static void stop_workers(void)
{
    stopping = true;
    wake_workers();
    while (worker_count > 0)
        pthread_join(workers[--worker_count], NULL);
    stopping = false;
}

/* If the system refuses a thread, jobs run on those there are. */
static void keep_workers(int count)
{
    if (worker_count > count)
        stop_workers();
    if (worker_count == count)
        return;
    sigset_t all, previous; /* workers inherit the mask, and signals belong to Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    while (worker_count < count && pthread_create(&workers[worker_count], NULL, work, NULL) == 0)
        worker_count++;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static int usable_threads(void)
{
    int threads = wanted_threads < caller_limit ? wanted_threads : caller_limit;
    const int blas_limit = get_blas_limit ? get_blas_limit() : threads;
    if (blas_limit < unlimited_blas_threads && blas_limit < threads)
        threads = blas_limit;
#if defined(__linux__)
    cpu_set_t cpus;
    if (limit_to_affinity && sched_getaffinity(0, sizeof cpus, &cpus) == 0 &&
        CPU_COUNT(&cpus) < threads)
        threads = CPU_COUNT(&cpus);
#endif
    return threads;
}

/* A process forks with no workers, and each side starts its own when it next needs them. */
static void before_fork(void)
{
    pthread_mutex_lock(&owner);
    stop_workers();
}

static void after_fork(void) { pthread_mutex_unlock(&owner); }

int pool_init(void)
{
    static bool registered;
    if (registered)
        return 0;
    registered = true;
    return pthread_atfork(before_fork, after_fork, after_fork);
}

void pool_configure(int threads, bool within_affinity, int blas_threads)
{
    pthread_mutex_lock(&owner);
    wanted_threads = threads;
    limit_to_affinity = within_affinity;
    unlimited_blas_threads = blas_threads;
    stop_workers();
    pthread_mutex_unlock(&owner);
}

void pool_follow_blas(int (*get_limit)(void)) { get_blas_limit = get_limit; }

void pool_limit_caller(int threads)
{
    if (threads < caller_limit)
        caller_limit = threads;
}

int pool_threads(void) { return wanted_threads; }

/* The caller must hold `owner`. */
static int run_on_threads(Task task, const void *job, ptrdiff_t count, int threads)
{
    keep_workers(threads - 1);
    const bool on_blas = blas_threads_are_awake(threads);
    job_task = task;
    job_data = job;
    fegetenv(&job_mode);
    job_number++;
    last_taken = count;
    job_status = 0;
    unfinished = count;
    unclaimed = count;
    if (on_blas) {
        blas_threads_run(threads, run_unclaimed_tasks);
    } else {
        wake_workers();
        run_unclaimed_tasks(true);
    }
    const int64_t offers_from = unfinished > 0 ? nanoseconds() + PATIENT_NANOSECONDS : 0;
    for (unsigned turn = 0; unfinished > 0; turn++)
        relax(turn, offers_from);
    return job_status;
}

int pool_run(Task task, const void *job, ptrdiff_t count, bool parallel)
{
    int status = 0;
    if (parallel && count > 1 && pthread_mutex_trylock(&owner) == 0) {
        const int threads = usable_threads();
        if (threads > 1)
            status = run_on_threads(task, job, count, threads);
        pthread_mutex_unlock(&owner);
        if (threads > 1)
            return status;
    }
    for (ptrdiff_t index = 0; index < count; index++)
        status |= task(job, index);
    return status;
}
