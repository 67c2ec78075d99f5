/* The inside of an optimizer. */
#ifndef HST_AMP_OPTIMIZER_H
#define HST_AMP_OPTIMIZER_H

#include "amp/amp.h"

/* The host's side of a parameter. Its step_parameter is what kernels see. */
typedef struct {
    char *name;
    hst_buffers buffers;
    block *state;  /* the progress, the moments, and any master or remainder */
    block *sums;   /* once it has accumulated */
    bool has_sums; /* since the last step */
    hst_dtype summed_dtype;
} parameter_record;

struct hst_optimizer {
    hst_device *device;
    hst_optimizer_options options;
    hst_weight_storage weights;
    hst_moment_storage moments;
    float max_grad_value, max_grad_norm;
    hst_scaler *scaler;
    block *state; /* a step_state */
    int64_t revision;

    int group_count;
    hst_group *groups;

    int64_t count;
    parameter_record *records;
    step_parameter *table;
    int32_t *by_name, *by_address; /* indices, in sorted order */
    block *layout;                 /* the table's copy on the device, with the scan's scratch */
    step_args step;                /* points into the layout */
    bool table_changed;
    bool has_scanned; /* the layout holds a scan's sums */

    double accumulated_weight, accumulated_loss;
};

/* The index of a parameter, or an error that names it. */
hst_status hst_locate(const hst_optimizer *optimizer, const char *name, int64_t *index);

void hst_free_parameters(hst_optimizer *optimizer);

/* The bytes of one moment, and the words of the 8-bit moments' bases. */
static inline int64_t moment_bytes(const hst_optimizer *optimizer, int64_t count) {
    return count * (optimizer->moments == HST_MOMENTS_FP32   ? 4
                    : optimizer->moments == HST_MOMENTS_BF16 ? 2
                                                             : 1);
}

static inline int64_t base_count(const hst_optimizer *optimizer, int64_t count) {
    return optimizer->moments == HST_MOMENTS_8BIT ? ceil_div(count, MOMENT_BLOCK) : 0;
}

/* Rewrites a working copy from its fp32 weights. */
hst_status hst_refresh_working(hst_optimizer *optimizer, const hst_buffers *buffers);

/* Gives a parameter its buffer of sums, if it has none yet. */
hst_status hst_reserve_sums(hst_optimizer *optimizer, parameter_record *record);

#endif
