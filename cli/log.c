#include "log.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

static hst_status cannot_write(const run_log *log) {
    return hst_fail(HST_IO_ERROR, "cannot write %s: %s", log->path, strerror(errno));
}

/* Never opens a file that exists. */
static bool create(run_log *log) {
    for (char *slash = log->path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        const bool is_there = mkdir(log->path, 0777) == 0 || errno == EEXIST;
        *slash = '/';
        if (!is_there) return false;
    }
    log->file = fopen(log->path, "wx");
    return log->file != NULL;
}

hst_status open_log(run_log *log, const char *folder) {
    if (folder && (!*folder || strlen(folder) > sizeof log->path - sizeof "/log.jsonl"))
        return hst_fail(HST_INVALID, "the output folder's name is empty or too long");
    for (int number = 1;; number++) {
        if (folder)
            snprintf(log->path, sizeof log->path, "%s/log.jsonl", folder);
        else
            snprintf(log->path, sizeof log->path, "runs/%d/log.jsonl", number);
        if (create(log)) return HST_OK;
        if (errno != EEXIST) return cannot_write(log);
        if (folder)
            return hst_fail(HST_INVALID,
                            "%s holds an earlier run: remove it, or choose another --out", folder);
    }
}

/* JSON has no inf or NaN. */
static void put_number(const run_log *log, const char *key, double value, int digits) {
    if (isfinite(value))
        fprintf(log->file, ", \"%s\": %.*g", key, digits, value);
    else
        fprintf(log->file, ", \"%s\": null", key);
}

static hst_status end_line(run_log *log) {
    fputs("}\n", log->file);
    return fflush(log->file) == 0 ? HST_OK : cannot_write(log);
}

hst_status log_step(run_log *log, int64_t step, const hst_step_report *report,
                    double milliseconds) {
    fprintf(log->file, "{\"step\": %" PRId64, step);
    put_number(log, "loss", report->loss, 9);
    put_number(log, "grad_norm", report->grad_norm, 9);
    put_number(log, "scale", report->scale, 12);
    fprintf(log->file, ", \"skipped\": %s", report->outcome == HST_STEP_APPLIED ? "false" : "true");
    put_number(log, "ms", milliseconds, 5);
    return end_line(log);
}

hst_status log_evaluation(run_log *log, int64_t step, double loss) {
    fprintf(log->file, "{\"step\": %" PRId64, step);
    put_number(log, "val_loss", loss, 9);
    return end_line(log);
}

void close_log(run_log *log) {
    if (log->file) fclose(log->file);
}
