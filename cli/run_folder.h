/* A run's folder: its log.jsonl, and the name of its checkpoint. */
#ifndef HST_CLI_RUN_FOLDER_H
#define HST_CLI_RUN_FOLDER_H

#include <halfstep/optimizer.h>
#include <limits.h>
#include <stdio.h>

typedef struct {
    char text[PATH_MAX + 32];
} path;

path checkpoint_in(const char *folder);

/* While it is open, no other run can have the folder. */
typedef struct {
    char name[PATH_MAX];
    FILE *log;
} run_folder;

/* Makes the folder, or the first free runs/N if `name` is NULL. Refuses one that holds a run. */
hst_status create_folder(run_folder *folder, const char *name);

/* Drops whatever was logged after the checkpoint, which is about to be done again. */
hst_status reopen_folder(run_folder *folder, const char *name, int64_t log_bytes);

hst_status log_step(run_folder *folder, int64_t step, const hst_step_report *report,
                    double milliseconds);
hst_status log_evaluation(run_folder *folder, int64_t step, double loss);

/* Puts the log on the disk, and gives its length. */
hst_status sync_log(run_folder *folder, int64_t *bytes);
void close_folder(run_folder *folder);

#endif
