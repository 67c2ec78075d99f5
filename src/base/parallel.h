/* The one way that the library uses threads. */
#ifndef HST_BASE_PARALLEL_H
#define HST_BASE_PARALLEL_H

#include <halfstep/device.h>

typedef struct {
    int count;
    hst_executor executor;
} thread_team;

/* A count of 0 and a zeroed executor are OpenMP's. */
thread_team hst_thread_team(int count, hst_executor executor);

typedef void (*task_fn)(const void *job, int64_t task, int worker);

/* Runs every task in [0, tasks) once, with subnormals kept and rounding to nearest whatever the
 * caller's mode. `worker` is below min(team->count, tasks), and runs one task at a time. */
void hst_parallel_for(const thread_team *team, int64_t tasks, task_fn run, const void *job);

#endif
