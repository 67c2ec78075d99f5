/* What this folder offers the layers above it, beyond the public headers. */
#ifndef HST_AMP_H
#define HST_AMP_H

#include "math/decision.h"

/* Fails with "`setting` is `value`, but must be `rule`" unless it holds and the value is finite. */
hst_status hst_require(bool holds, const char *setting, double value, const char *rule);

/* In the device's memory, where a trainer's kernels read the scale and write the loss. */
step_state *hst_optimizer_state(const hst_optimizer *optimizer);

/* Has the next step upload its table of parameters, as a captured step must, and any after one. */
void hst_optimizer_forget_table(hst_optimizer *optimizer);

#endif
