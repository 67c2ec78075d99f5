/* A trainer's parameters, policy and state: it joins tensors to the optimizer's raw buffers. */
#include "tensor/trainer.h"

#include <stdio.h>

hst_trainer_options hst_trainer_defaults(hst_dtype dtype) {
    return (hst_trainer_options){hst_policy_for(dtype), hst_optimizer_defaults(), .retries = true};
}

static tensor scalar_view(hst_context *context, float *address) {
    return (tensor){.context = context, .storage = hst_storage_borrow(context, address)};
}

hst_trainer *hst_trainer_new(hst_context *context, const hst_trainer_options *options) {
    hst_trainer *trainer =
        context ? hst_heap_allocate(&context->device->host, sizeof *trainer) : NULL;
    if (!trainer) return NULL;
    const hst_trainer_options o = options ? *options : hst_trainer_defaults(HST_FP32);
    trainer->context = context;
    trainer->policy = o.policy;

    trainer->owns_scaler = !o.optimizer.scaler;
    /* A reduction is a call to the host in the middle of the step, which all processes make alike.
     */
    trainer->retries = o.retries && !o.optimizer.reduce;
    trainer->captures = o.capture && context->device->kernels->replay && !o.optimizer.reduce;
    trainer->optimizer = hst_optimizer_new(context->device, &o.policy, &o.optimizer);
    if (trainer->optimizer) {
        scaler_state *scaler = hst_optimizer_scaler(trainer->optimizer)->state->data;
        trainer->scale = scalar_view(context, &scaler->scale);
        trainer->loss = scalar_view(context, &hst_optimizer_state(trainer->optimizer)->report.loss);
        if (hst_take_error(context) == HST_OK) return trainer;
    }
    hst_trainer_free(trainer);
    return NULL;
}

static void set_working(storage *weights, storage *working, hst_dtype dtype) {
    hst_storage_release(weights->working);
    weights->working = working;
    weights->working_dtype = dtype;
}

void hst_mark_written(hst_trainer *trainer) {
    for (int64_t i = 0; i < trainer->count; i++) {
        storage *weights = trainer->parameters[i].storage;
        weights->version++;
        if (weights->working) weights->working->version++;
    }
    trainer->scale.storage->version++;
}

void hst_trainer_free(hst_trainer *trainer) {
    if (!trainer) return;
    hst_graph_free(&trainer->graph, trainer->context);
    for (int64_t i = 0; i < trainer->count; i++) {
        storage *weights = trainer->parameters[i].storage;
        set_working(weights, NULL, HST_FP32);
        weights->is_trained = false;
        hst_assign(&trainer->parameters[i], NULL);
    }
    if (trainer->scale.storage) trainer->scale.storage->version++; /* its memory is about to go */
    hst_assign(&trainer->scale, NULL);
    hst_assign(&trainer->loss, NULL);
    hst_optimizer_free(trainer->optimizer);
    hst_heap_release(&trainer->context->device->host, trainer->parameters);
    hst_heap_release(&trainer->context->device->host, trainer);
}

hst_optimizer *hst_trainer_optimizer(const hst_trainer *trainer) { return trainer->optimizer; }
const hst_policy *hst_trainer_policy(const hst_trainer *trainer) { return &trainer->policy; }

static bool needs_converting(const hst_trainer *trainer, const tensor *t) {
    return t->dtype == HST_FP32 && trainer->policy.parameters != HST_FP32;
}

static hst_status check_parameter(const hst_trainer *trainer, const tensor *t) {
    const char *problem = NULL;
    if (!t->node || !t->node->name)
        problem = "is not a parameter: pass it to hst_parameter first";
    else if (t->context != trainer->context)
        problem = "belongs to another context";
    else if (t->storage->is_trained)
        problem = "is already in a trainer";
    else if (t->storage->bytes != (size_t)(hst_element_count(t->shape) * element_bytes(t->dtype)))
        problem = "is a slice of a larger tensor";
    else if (needs_converting(trainer, t) &&
             (t->storage->references > 1 || t->node->references > 1))
        problem = "cannot become 16-bit while a view or the tape refers to it";
    if (!problem) return HST_OK;
    return hst_fail(HST_INVALID, "trainer: %s %s", hst_describe("tensor", t).text, problem);
}

/* The buffers of a parameter, with a new working copy if the forward dtype calls for one. */
static hst_buffers buffers_for(const tensor *t, hst_dtype forward, int group, storage **working) {
    const int64_t count = hst_element_count(t->shape);
    *working = forward != HST_FP32 && t->dtype == HST_FP32
                   ? hst_storage_new(t->context, count * element_bytes(forward))
                   : NULL;
    return (hst_buffers){count,
                         data_of(t),
                         t->dtype,
                         .working = *working ? (*working)->data : NULL,
                         .working_dtype = forward,
                         .group = group};
}

static void add_weights(hst_trainer *trainer, tensor *t, int group) {
    hst_context *context = trainer->context;
    const char *name = t->node->name;
    tensor *weights =
        needs_converting(trainer, t) ? hst_empty(context, trainer->policy.parameters, t->shape) : t;
    storage *working;
    const hst_buffers buffers = buffers_for(weights, trainer->policy.forward, group, &working);
    if (!context->error)
        hst_keep_error(context, hst_optimizer_add(trainer->optimizer, name, &buffers));
    if (context->error) {
        hst_storage_release(working);
        return;
    }
    if (weights != t) {
        hst_keep_error(context, hst_optimizer_take_master(trainer->optimizer, name, data_of(t)));
        hst_drop_gradient(t->node);
        t->node->gradient.dtype = weights->dtype;
        tensor converted = *weights;
        converted.node = t->node;
        hst_assign(t, &converted);
    }
    set_working(t->storage, working, trainer->policy.forward);
    t->storage->is_trained = true;
    hst_assign(&trainer->parameters[trainer->count++], t);
}

hst_status hst_trainer_add(hst_trainer *trainer, hst_tensor *parameter, int group) {
    hst_context *context = trainer->context;
    HST_TRY(hst_check(parameter));
    tensor *t = hst_open(parameter, "trainer");
    HST_TRY(check_parameter(trainer, t));
    if (!hst_heap_grow(&context->device->host, &trainer->parameters, trainer->count, sizeof *t))
        return HST_OUT_OF_MEMORY;
    const scope temporaries = hst_enter(context);
    add_weights(trainer, t, group);
    hst_leave(context, temporaries, NULL);
    /* The fp32 values of a converted parameter would otherwise lie idle in the pool for good. */
    if (trainer->policy.parameters != HST_FP32) hst_pool_trim(context->device->buffers);
    return hst_take_error(context);
}

/* If this fails part of the way, the rest keep their old copies, and products then cast the
 * weights. */
static hst_status change_working_copies(hst_trainer *trainer, hst_dtype forward) {
    for (const tensor *t = trainer->parameters; t < trainer->parameters + trainer->count; t++) {
        const int group = hst_optimizer_group_of(trainer->optimizer, t->node->name);
        if (group < 0 || t->storage->working_dtype == forward) continue;
        storage *working;
        const hst_buffers buffers = buffers_for(t, forward, group, &working);
        if (hst_take_error(trainer->context) != HST_OK ||
            hst_optimizer_rebind(trainer->optimizer, t->node->name, &buffers) != HST_OK) {
            hst_storage_release(working);
            return hst_error_status();
        }
        set_working(t->storage, working, forward);
    }
    return HST_OK;
}

hst_status hst_trainer_set_policy(hst_trainer *trainer, const hst_policy *policy) {
    if (policy->parameters != trainer->policy.parameters)
        return hst_fail(
            HST_INVALID, "the parameters are %s, and cannot become %s once a trainer is made",
            hst_dtype_name(trainer->policy.parameters), hst_dtype_name(policy->parameters));
    HST_TRY(hst_optimizer_set_policy(trainer->optimizer, policy));
    trainer->policy = *policy;
    hst_mark_written(trainer);
    return change_working_copies(trainer, policy->forward);
}

static hst_status visit_frozen(const tensor *t, hst_state_fn visit, void *user) {
    char name[NAME_BYTES + 16];
    snprintf(name, sizeof name, "weights/%s", t->node->name);
    hst_array weights = hst_vector(data_of(t), t->dtype, hst_element_count(t->shape));
    weights.device = t->context->device;
    HST_TRY(visit(user, name, weights));
    hst_refresh_working_copy(t);
    return hst_take_error(t->context);
}

hst_status hst_trainer_visit_state(hst_trainer *trainer, hst_state_fn visit, void *user) {
    random_stream *random = &trainer->context->random;
    uint64_t words[3] = {random->seed, random->number, trainer->is_spoiled};
    if (hst_has_gradients(trainer) || trainer->backward_failed)
        return hst_fail(HST_INVALID, "a backward pass is waiting for hst_trainer_update, and is no "
                                     "part of the state that is saved or loaded");
    hst_mark_written(trainer);
    HST_TRY(hst_optimizer_visit_state(trainer->optimizer, visit, user));
    for (const tensor *t = trainer->parameters; t < trainer->parameters + trainer->count; t++)
        if (hst_optimizer_find(trainer->optimizer, t->node->name) < 0)
            HST_TRY(visit_frozen(t, visit, user));
    HST_TRY(visit(user, "trainer", hst_vector(words, HST_I64, 3)));
    if (words[0] != random->seed) hst_graph_free(&trainer->graph, trainer->context);
    random->seed = words[0], random->number = words[1], trainer->is_spoiled = words[2];
    return HST_OK;
}
