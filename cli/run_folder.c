#include "run_folder.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static path file_in(const char *folder, const char *name) {
    path p;
    snprintf(p.text, sizeof p.text, "%.*s/%s", PATH_MAX, folder, name);
    return p;
}

path checkpoint_in(const char *folder) { return file_in(folder, "checkpoint.safetensors"); }

static hst_status cannot_write(const run_folder *folder) {
    return hst_fail(HST_IO_ERROR, "cannot write %s/log.jsonl: %s", folder->name, strerror(errno));
}

/* Opens the log, to add to it, and gives its length; -1 if another run has it. */
static hst_status open_log(run_folder *folder, const char *name, int64_t *bytes) {
    if (!*name || strlen(name) >= sizeof folder->name)
        return hst_fail(HST_INVALID, "the run's folder has an empty name, or too long a one");
    memcpy(folder->name, name, strlen(name) + 1);
    path log = file_in(name, "log.jsonl");
    for (char *slash = log.text; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(log.text, 0777) != 0 && errno != EEXIST) return cannot_write(folder);
    }
    struct stat facts;
    folder->log = fopen(log.text, "a");
    if (!folder->log) return cannot_write(folder);
    const bool is_taken =
        flock(fileno(folder->log), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (fstat(fileno(folder->log), &facts) != 0) return cannot_write(folder);
    *bytes = is_taken ? -1 : facts.st_size;
    return HST_OK;
}

hst_status create_folder(run_folder *folder, const char *name) {
    for (int number = 1;; number++) {
        char numbered[32];
        snprintf(numbered, sizeof numbered, "runs/%d", number);
        int64_t bytes = 0;
        HST_TRY(open_log(folder, name ? name : numbered, &bytes));
        if (bytes == 0 && access(checkpoint_in(folder->name).text, F_OK) != 0) return HST_OK;
        if (name)
            return hst_fail(
                HST_INVALID,
                "%s holds an earlier run: --resume it, remove it, or choose another --out", name);
        close_folder(folder);
    }
}

hst_status reopen_folder(run_folder *folder, const char *name, int64_t log_bytes) {
    int64_t bytes = 0;
    HST_TRY(open_log(folder, name, &bytes));
    if (bytes < 0) return hst_fail(HST_INVALID, "the run in %s is still going", name);
    return bytes <= log_bytes || ftruncate(fileno(folder->log), log_bytes) == 0
               ? HST_OK
               : cannot_write(folder);
}

/* JSON has no inf or NaN. */
static void put_number(const run_folder *folder, const char *key, double value, int digits) {
    if (isfinite(value))
        fprintf(folder->log, ", \"%s\": %.*g", key, digits, value);
    else
        fprintf(folder->log, ", \"%s\": null", key);
}

static hst_status end_line(run_folder *folder) {
    fputs("}\n", folder->log);
    return fflush(folder->log) == 0 ? HST_OK : cannot_write(folder);
}

hst_status log_step(run_folder *folder, int64_t step, const hst_step_report *report,
                    double milliseconds) {
    const hst_overflow *overflow = &report->overflow;
    fprintf(folder->log, "{\"step\": %" PRId64, step);
    put_number(folder, "loss", report->loss, 9);
    put_number(folder, "grad_norm", report->grad_norm, 9);
    put_number(folder, "scale", report->scale, 12);
    fprintf(folder->log, ", \"skipped\": %s",
            report->outcome == HST_STEP_APPLIED ? "false" : "true");
    put_number(folder, "ms", milliseconds, 5);
    /* These names are the model's own, and need no escapes. */
    if (overflow->pass)
        fprintf(folder->log,
                ", \"retries\": %d, \"overflow\": {\"pass\": \"%s\", \"op\": \"%s\", \"layer\": "
                "\"%s\"}",
                report->retries, overflow->pass == HST_FORWARD_OVERFLOW ? "forward" : "backward",
                overflow->op, overflow->layer);
    return end_line(folder);
}

hst_status log_evaluation(run_folder *folder, int64_t step, double loss) {
    fprintf(folder->log, "{\"step\": %" PRId64, step);
    put_number(folder, "val_loss", loss, 9);
    return end_line(folder);
}

hst_status sync_log(run_folder *folder, int64_t *bytes) {
    struct stat facts;
    if (fsync(fileno(folder->log)) != 0 || fstat(fileno(folder->log), &facts) != 0)
        return cannot_write(folder);
    *bytes = facts.st_size;
    return HST_OK;
}

void close_folder(run_folder *folder) {
    if (folder->log) fclose(folder->log);
    folder->log = NULL;
}
