/* Making an optimizer, and its settings. */
#include "amp/optimizer.h"

hst_optimizer_options hst_optimizer_defaults(void) {
    return (hst_optimizer_options){.group = {.learning_rate = 1e-3F,
                                             .weight_decay = 0.01F,
                                             .beta1 = 0.9,
                                             .beta2 = 0.999,
                                             .epsilon = 1e-8F}};
}

static hst_status check_group(const hst_group *g, hst_algorithm algorithm) {
    HST_TRY(hst_require(g->learning_rate >= 0, "the learning rate", g->learning_rate, "0 or more"));
    HST_TRY(hst_require(g->weight_decay >= 0, "the weight decay", g->weight_decay, "0 or more"));
    if (algorithm == HST_SGD)
        return hst_require(g->momentum >= 0 && (g->momentum > 0 || !g->nesterov), "the momentum",
                           g->momentum, "0 or more, and more with Nesterov's");
    HST_TRY(hst_require(g->momentum == 0 && !g->nesterov, "the momentum", g->momentum,
                        "0, without Nesterov's, except in SGD"));
    HST_TRY(hst_require(g->beta1 >= 0 && g->beta1 < 1, "beta1", g->beta1, "in [0, 1)"));
    HST_TRY(hst_require(g->beta2 >= 0 && g->beta2 < 1, "beta2", g->beta2, "in [0, 1)"));
    return hst_require(g->epsilon > 0, "epsilon", g->epsilon, "above 0");
}

static hst_status check_options(const hst_optimizer_options *o, const hst_device *device) {
    const hst_schedule *s = &o->schedule;
    if (o->scaler && o->scaler->device != device)
        return hst_fail(HST_INVALID, "the scaler is on another device");
    HST_TRY(hst_require((unsigned)o->algorithm <= HST_SGD, "the algorithm", o->algorithm,
                        "an hst_algorithm"));
    HST_TRY(
        hst_require(s->warmup_steps >= 0, "warmup_steps", (double)s->warmup_steps, "0 or more"));
    HST_TRY(hst_require(s->total_steps >= 0, "total_steps", (double)s->total_steps, "0 or more"));
    return hst_require(s->final_ratio >= 0, "final_ratio", s->final_ratio, "0 or more");
}

static hst_status start(hst_optimizer *o, const hst_policy *policy) {
    hst_group without_decay = o->options.group;
    without_decay.weight_decay = 0;
    HST_TRY(hst_policy_check(policy));
    HST_TRY(check_options(&o->options, o->device));
    HST_TRY(hst_optimizer_set_group(o, HST_DECAY, &o->options.group));
    HST_TRY(hst_optimizer_set_group(o, HST_NO_DECAY, &without_decay));
    o->scaler = o->options.scaler ? o->options.scaler : hst_scaler_new(o->device, &policy->scaler);
    o->state = o->scaler ? device_take(o->device, sizeof(step_state)) : NULL;
    if (!o->state) return hst_error_status();
    return o->device->kernels->upload(o->device, o->state->data, &(step_state){.report.loss = NAN},
                                      sizeof(step_state));
}

hst_optimizer *hst_optimizer_new(hst_device *device, const hst_policy *policy,
                                 const hst_optimizer_options *options) {
    const hst_policy p = policy ? *policy : hst_policy_for(HST_FP32);
    hst_optimizer *optimizer = device ? hst_heap_allocate(&device->host, sizeof *optimizer) : NULL;
    if (!optimizer) return NULL;
    *optimizer = (hst_optimizer){device,           options ? *options : hst_optimizer_defaults(),
                                 p.weights,        p.moments,
                                 p.max_grad_value, p.max_grad_norm};
    if (start(optimizer, &p) == HST_OK) return optimizer;
    hst_optimizer_free(optimizer);
    return NULL;
}

void hst_optimizer_free(hst_optimizer *optimizer) {
    if (!optimizer) return;
    hst_free_parameters(optimizer);
    if (!optimizer->options.scaler) hst_scaler_free(optimizer->scaler);
    hst_pool_give(optimizer->state);
    hst_heap_release(&optimizer->device->host, optimizer->groups);
    hst_heap_release(&optimizer->device->host, optimizer);
}

hst_status hst_optimizer_set_policy(hst_optimizer *optimizer, const hst_policy *policy) {
    HST_TRY(hst_policy_check(policy));
    if (policy->weights != optimizer->weights || policy->moments != optimizer->moments)
        return hst_fail(
            HST_INVALID,
            "the storage of weights and moments cannot change once an optimizer is made");
    if (!optimizer->options.scaler)
        HST_TRY(hst_scaler_set_options(optimizer->scaler, &policy->scaler));
    optimizer->max_grad_value = policy->max_grad_value;
    optimizer->max_grad_norm = policy->max_grad_norm;
    optimizer->revision++;
    return HST_OK;
}

static hst_status check_group_number(int group, int count) {
    return group >= 0 && group < count ? HST_OK
                                       : hst_fail(HST_INVALID, "there is no group %d", group);
}

hst_status hst_optimizer_set_group(hst_optimizer *optimizer, int group, const hst_group *settings) {
    hst_optimizer *o = optimizer;
    HST_TRY(check_group_number(group, o->group_count + 1));
    HST_TRY(check_group(settings, o->options.algorithm));
    for (int64_t i = 0; settings->momentum > 0 && i < o->count; i++)
        if (o->records[i].buffers.group == group && !o->table[i].moments[MEAN])
            return hst_fail(HST_INVALID,
                            "parameter \"%s\" was added without momentum, and has no room for it",
                            o->records[i].name);
    if (group == o->group_count &&
        !hst_heap_grow(&o->device->host, &o->groups, group, sizeof *settings))
        return HST_OUT_OF_MEMORY;
    o->group_count += group == o->group_count;
    o->groups[group] = *settings;
    o->table_changed = true;
    o->revision++;
    return HST_OK;
}

hst_status hst_optimizer_get_group(const hst_optimizer *optimizer, int group, hst_group *settings) {
    HST_TRY(check_group_number(group, optimizer->group_count));
    *settings = optimizer->groups[group];
    return HST_OK;
}

hst_scaler *hst_optimizer_scaler(const hst_optimizer *optimizer) { return optimizer->scaler; }
hst_status hst_loss_scale(hst_optimizer *optimizer, float *scale) {
    return hst_scaler_scale(optimizer->scaler, scale);
}
