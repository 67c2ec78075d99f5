/* The step: scan, decide, apply. */
#include "amp/amp.h"
#include "amp/parameters.h"

#include <inttypes.h>

struct hst_optimizer {
    parameter_set parameters;
    block *state;
    step_args step;
};

hst_optimizer_options hst_optimizer_defaults(void) {
    return (hst_optimizer_options){
        .learning_rate = 1e-3F,
        .beta1 = 0.9,
        .beta2 = 0.999,
        .epsilon = 1e-8F,
        .weight_decay = 0.01F,
    };
}

static hst_status check_options(const hst_optimizer_options *o) {
    const hst_schedule *s = &o->schedule;
    HST_TRY(hst_require(o->learning_rate >= 0, "the learning rate", o->learning_rate, "0 or more"));
    HST_TRY(hst_require(o->beta1 >= 0 && o->beta1 < 1, "beta1", o->beta1, "in [0, 1)"));
    HST_TRY(hst_require(o->beta2 >= 0 && o->beta2 < 1, "beta2", o->beta2, "in [0, 1)"));
    HST_TRY(hst_require(o->epsilon > 0, "epsilon", o->epsilon, "above 0"));
    HST_TRY(hst_require(o->weight_decay >= 0, "weight_decay", o->weight_decay, "0 or more"));
    HST_TRY(
        hst_require(s->warmup_steps >= 0, "warmup_steps", (double)s->warmup_steps, "0 or more"));
    HST_TRY(hst_require(s->total_steps >= 0, "total_steps", (double)s->total_steps, "0 or more"));
    return hst_require(s->final_ratio >= 0, "final_ratio", s->final_ratio, "0 or more");
}

hst_optimizer *hst_optimizer_new(hst_device *device, const hst_policy *policy,
                                 const hst_optimizer_options *options) {
    if (!device) return NULL;
    step_args step = {
        .policy = policy ? *policy : hst_policy_for(HST_FP32),
        .options = options ? *options : hst_optimizer_defaults(),
    };
    if (hst_policy_check(&step.policy) != HST_OK || check_options(&step.options) != HST_OK)
        return NULL;
    hst_optimizer *optimizer = hst_heap_allocate(&device->host, sizeof *optimizer);
    if (!optimizer) return NULL;
    *optimizer = (hst_optimizer){{.device = device}, device_take(device, sizeof(step_state)), step};

    const step_state start = {.scaler.scale = step.policy.scaler.initial_scale, .report.loss = NAN};
    if (optimizer->state) optimizer->step.state = optimizer->state->data;
    if (optimizer->state &&
        device->kernels->upload(device, optimizer->step.state, &start, sizeof start) == HST_OK)
        return optimizer;
    hst_optimizer_free(optimizer);
    return NULL;
}

void hst_optimizer_free(hst_optimizer *optimizer) {
    if (!optimizer) return;
    hst_parameters_free(&optimizer->parameters);
    hst_pool_give(optimizer->state);
    hst_heap_release(&optimizer->parameters.device->host, optimizer);
}

hst_status hst_optimizer_add(hst_optimizer *optimizer, const char *name,
                             const hst_buffers *buffers) {
    if (!name) return hst_fail(HST_INVALID, "a parameter needs a name");
    return hst_parameters_add(&optimizer->parameters, name, buffers);
}

hst_status hst_optimizer_set_gradients(hst_optimizer *optimizer, int64_t parameter,
                                       const void *gradients, hst_dtype dtype) {
    parameter_set *set = &optimizer->parameters;
    if (parameter < 0 || parameter >= set->count)
        return hst_fail(HST_INVALID, "there is no parameter %" PRId64 " among %" PRId64, parameter,
                        set->count);
    if (gradients && !is_computable(dtype))
        return hst_fail(HST_INVALID, "the gradients of \"%s\" are %s, not fp32, bf16 or fp16",
                        set->records[parameter].name, hst_dtype_name(dtype));
    buffer *bound = &set->table[parameter].gradient;
    set->table_changed |= bound->data != gradients || bound->dtype != dtype;
    *bound = (buffer){(void *)gradients, dtype};
    return HST_OK;
}

step_state *hst_optimizer_state(const hst_optimizer *optimizer) { return optimizer->step.state; }

void hst_optimizer_forget_table(hst_optimizer *optimizer) {
    optimizer->parameters.table_changed = true;
}

hst_status hst_loss_scale(hst_optimizer *optimizer, float *scale) {
    hst_device *device = optimizer->parameters.device;
    return device->kernels->download(device, scale, &optimizer->step.state->scaler.scale,
                                     sizeof *scale);
}

hst_status hst_step(hst_optimizer *optimizer, hst_step_report *report) {
    hst_device *device = optimizer->parameters.device;
    step_args *step = &optimizer->step;
    if (optimizer->parameters.count == 0)
        return hst_fail(HST_INVALID, "step: the optimizer has no parameters");
    HST_TRY(hst_parameters_bind(&optimizer->parameters, step));
    HST_TRY(device->kernels->step_scan(device, step));
    if (step->options.reduce)
        HST_TRY(
            step->options.reduce(step->options.reduce_user, step->squares, step->parameter_count));
    HST_TRY(device->kernels->step_decide(device, step));
    HST_TRY(device->kernels->step_apply(device, step));
    return report ? hst_optimizer_report(optimizer, report) : HST_OK;
}

/* An overflow spreads from where it starts to every earlier layer, so the last is the one to name.
 */
static hst_status find_culprit(const hst_optimizer *optimizer, const char **culprit) {
    const parameter_set *set = &optimizer->parameters;
    double squares[256];
    for (int64_t end = optimizer->step.parameter_count; end > 0; end -= COUNT_OF(squares)) {
        const int64_t first = max64(end - COUNT_OF(squares), 0);
        HST_TRY(set->device->kernels->download(set->device, squares,
                                               optimizer->step.squares + first,
                                               (end - first) * sizeof *squares));
        for (int64_t i = end - 1; i >= first; i--) {
            if (isfinite(squares[i - first])) continue;
            *culprit = set->records[i].name;
            return HST_OK;
        }
    }
    return HST_OK;
}

hst_status hst_optimizer_report(hst_optimizer *optimizer, hst_step_report *report) {
    hst_device *device = optimizer->parameters.device;
    HST_TRY(
        device->kernels->download(device, report, &optimizer->step.state->report, sizeof *report));
    if (report->applied_steps + report->skipped_steps == 0)
        return hst_fail(HST_INVALID, "there is no report before the first step");
    /* Adding a parameter drops the layout, and the last scan's sums with it. */
    if (report->outcome == HST_STEP_APPLIED || !optimizer->parameters.layout) return HST_OK;
    return find_culprit(optimizer, &report->culprit);
}
