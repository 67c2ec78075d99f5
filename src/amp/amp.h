/* What this folder offers the layers above it, beyond the public headers. */
#ifndef HST_AMP_H
#define HST_AMP_H

#include "backend/backend.h"

/* Fails with "`setting` is `value`, but must be `rule`" unless it holds and the value is finite. */
hst_status hst_require(bool holds, const char *setting, double value, const char *rule);

/* ---- policy.c */

/* hst_policy_dtype, where an op that is on no list follows its inputs. */
hst_dtype hst_dtype_under(const hst_policy *policy, const char *op, const char *layer,
                          hst_dtype input);

/* ---- scaler.c */

struct hst_scaler {
    hst_device *device;
    hst_scaler_options options;
    block *state;     /* a scaler_state */
    int64_t revision; /* counts changes to the options */
};

hst_status hst_scaler_check_options(const hst_scaler_options *options);
hst_status hst_scaler_read(hst_scaler *scaler, scaler_state *state);
hst_status hst_scaler_write(hst_scaler *scaler, const scaler_state *state);

/* ---- parameters.c and step.c: for a trainer */

enum { NAME_BYTES = 1024 };

/* hst_optimizer_set_master, from the device's memory. */
hst_status hst_optimizer_take_master(hst_optimizer *optimizer, const char *name,
                                     const float *on_device);

/* -1 for a parameter that is not there. */
int hst_optimizer_group_of(const hst_optimizer *optimizer, const char *name);

/* In the device's memory, where a trainer's kernels write the loss. */
step_state *hst_optimizer_state(const hst_optimizer *optimizer);

/* Changes whenever something does that a captured step holds a copy of. */
int64_t hst_optimizer_revision(const hst_optimizer *optimizer);

/* Has the next step upload its table of parameters, as a captured step must, and any after one. */
void hst_optimizer_forget_table(hst_optimizer *optimizer);

/* hst_step for a batch whose last step was skipped, and which this one takes the place of. */
hst_status hst_step_again(hst_optimizer *optimizer);

/* The scaler as the latest step found it, with that step's gradients noted. */
hst_status hst_scaler_before_step(hst_optimizer *optimizer, scaler_state *before);

/* Takes back all the backing off since `before`, as no scale could have saved the skipped step. */
hst_status hst_step_was_futile(hst_optimizer *optimizer, scaler_state before);

/* Whether a gradient overflows, with no step. */
hst_status hst_optimizer_probe(hst_optimizer *optimizer, bool *overflows);

/* hst_optimizer_accumulate, with the micro-batch's loss for the report. */
hst_status hst_accumulate_with_loss(hst_optimizer *optimizer, double weight, double loss);
bool hst_is_accumulating(const hst_optimizer *optimizer);
void hst_drop_accumulation(hst_optimizer *optimizer);

#endif
