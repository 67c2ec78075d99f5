/* What `halfstep train` says of precision, at a run's start and at its end. */
#ifndef HST_CLI_SUMMARY_H
#define HST_CLI_SUMMARY_H

#include <halfstep/trainer.h>

void print_policy(const hst_policy *policy, const char *remark);

/* `last_overflow` is the report of the latest step that had one, or zeros. */
hst_status print_health(hst_trainer *trainer, const hst_step_report *last_overflow);

#endif
