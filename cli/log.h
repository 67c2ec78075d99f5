/* A run's folder, and the log.jsonl in it. */
#ifndef HST_CLI_LOG_H
#define HST_CLI_LOG_H

#include <halfstep/optimizer.h>
#include <limits.h>
#include <stdio.h>

typedef struct {
    FILE *file;
    char path[PATH_MAX];
} run_log;

/* Makes the folder, or the first free runs/N if it is NULL. Refuses one that has a log already. */
hst_status open_log(run_log *log, const char *folder);
hst_status log_step(run_log *log, int64_t step, const hst_step_report *report, double milliseconds);
hst_status log_evaluation(run_log *log, int64_t step, double loss);
void close_log(run_log *log);

#endif
