#include "base/parallel.h"

#include "base/base.h"

#include <stdatomic.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
enum { IEEE_MODE = 0x1F80, STICKY_FLAGS = 0x3F };
static uint64_t float_mode(void) { return _mm_getcsr() & ~STICKY_FLAGS; }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { IEEE_MODE = 0 };
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "halfstep supports x86-64 and aarch64"
#endif

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

/* libgomp's threads do not survive a fork, and the child would wait for them for ever. */
static void stop_threads(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void guard_forks(void) {
    pthread_atfork(stop_threads, NULL, NULL);
}

static int default_count(void) { return omp_get_max_threads(); }
#else
static int default_count(void) { return 1; }
#endif

static void run_on_openmp(void *user, int workers, void (*work)(void *, int), void *job) {
    (void)user;
#ifdef _OPENMP
#pragma omp parallel for num_threads(workers) schedule(static, 1)
#endif
    for (int worker = 0; worker < workers; worker++) work(job, worker);
}

thread_team hst_thread_team(int count, hst_executor executor) {
    if (!executor.run) executor.run = run_on_openmp;
    return (thread_team){count ? count : (int)min64(default_count(), HST_MAX_THREADS), executor};
}

typedef struct {
    _Alignas(CACHE_LINE) atomic_int_fast64_t next;
    int64_t end;
} share;

typedef struct {
    task_fn run;
    const void *job;
    int workers;
    share *shares;
} loop;

/* A worker starts on its own stretch of the tasks, so that the same rows stay in the same core's
 * cache from one op to the next, and then helps the others with theirs. */
static void work_through(void *argument, int worker) {
    const loop *l = argument;
    uint64_t callers_mode = float_mode();
    if (callers_mode != IEEE_MODE) set_float_mode(IEEE_MODE);
    for (int i = 0; i < l->workers; i++) {
        share *s = &l->shares[(worker + i) % l->workers];
        while (atomic_load_explicit(&s->next, memory_order_relaxed) < s->end) {
            int64_t task = atomic_fetch_add_explicit(&s->next, 1, memory_order_relaxed);
            if (task < s->end) l->run(l->job, task, worker);
        }
    }
    if (callers_mode != IEEE_MODE) set_float_mode(callers_mode);
}

void hst_parallel_for(const thread_team *team, int64_t tasks, task_fn run, const void *job) {
    share shares[HST_MAX_THREADS];
    loop l = {run, job, (int)min64(team->count, tasks), shares};
    for (int i = 0; i < l.workers; i++) {
        atomic_init(&shares[i].next, tasks * i / l.workers);
        shares[i].end = tasks * (i + 1) / l.workers;
    }
    if (l.workers == 1)
        work_through(&l, 0);
    else if (l.workers > 1)
        team->executor.run(team->executor.user, l.workers, work_through, &l);
}
