/* The training step on tensors: it joins the tape to the optimizer's raw buffers. */
#include "amp/amp.h"
#include "tensor/replay.h"
#include "tensor/tape.h"

#include <halfstep/trainer.h>

struct hst_trainer {
    hst_context *context;
    hst_dtype forward;
    hst_optimizer *optimizer;
    tensor scale, loss; /* views of the optimizer's state */
    int64_t count;
    tensor *parameters;
    bool backward_failed;
    bool captures;
    step_graph graph;
    hst_loss_fn loss_fn; /* of the latest hst_train_step, with its argument */
    void *loss_user;
};

hst_trainer_options hst_trainer_defaults(hst_dtype forward) {
    return (hst_trainer_options){hst_policy_for(forward), hst_optimizer_defaults()};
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
    trainer->forward = o.policy.forward;
    /* A reduction is a call to the host in the middle of the step. */
    trainer->captures = o.capture && context->device->kernels->replay && !o.optimizer.reduce;
    trainer->optimizer = hst_optimizer_new(context->device, &o.policy, &o.optimizer);
    if (trainer->optimizer) {
        step_state *state = hst_optimizer_state(trainer->optimizer);
        trainer->scale = scalar_view(context, &state->scaler.scale);
        trainer->loss = scalar_view(context, &state->report.loss);
        if (hst_take_error(context) == HST_OK) return trainer;
    }
    hst_trainer_free(trainer);
    return NULL;
}

static void mark_written(storage *weights) {
    weights->version++;
    if (weights->working) weights->working->version++;
}

void hst_trainer_free(hst_trainer *trainer) {
    if (!trainer) return;
    hst_graph_free(&trainer->graph, trainer->context);
    for (int64_t i = 0; i < trainer->count; i++) {
        storage *weights = trainer->parameters[i].storage;
        hst_storage_release(weights->working);
        weights->working = NULL;
        weights->is_trained = false;
        hst_assign(&trainer->parameters[i], NULL);
    }
    if (trainer->scale.storage) mark_written(trainer->scale.storage);
    hst_assign(&trainer->scale, NULL);
    hst_assign(&trainer->loss, NULL);
    hst_optimizer_free(trainer->optimizer);
    hst_heap_release(&trainer->context->device->host, trainer->parameters);
    hst_heap_release(&trainer->context->device->host, trainer);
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
    if (!problem) return HST_OK;
    return hst_fail(HST_INVALID, "trainer: %s %s", hst_describe("tensor", t).text, problem);
}

hst_status hst_trainer_add(hst_trainer *trainer, hst_tensor *parameter, hst_decay decay) {
    hst_context *context = trainer->context;
    HST_TRY(hst_check(parameter));
    const tensor *t = hst_open(parameter, "trainer");
    HST_TRY(check_parameter(trainer, t));
    if (!hst_heap_grow(&context->device->host, &trainer->parameters, trainer->count, sizeof *t))
        return HST_OUT_OF_MEMORY;

    const int64_t count = hst_element_count(t->shape);
    storage *working = NULL;
    if (trainer->forward != HST_FP32 && t->dtype == HST_FP32)
        working = hst_storage_new(context, count * element_bytes(trainer->forward));
    HST_TRY(hst_take_error(context));
    const hst_buffers buffers = {
        .count = count,
        .weights = data_of(t),
        .weight_dtype = t->dtype,
        .working = working ? working->data : NULL,
        .working_dtype = trainer->forward,
        .no_decay = decay == HST_NO_DECAY,
    };
    if (hst_optimizer_add(trainer->optimizer, t->node->name, &buffers) != HST_OK) {
        hst_storage_release(working);
        return hst_error_status();
    }
    t->storage->working = working;
    t->storage->working_dtype = trainer->forward;
    t->storage->is_trained = true;
    hst_graph_free(&trainer->graph, context);
    hst_assign(&trainer->parameters[trainer->count++], t);
    return HST_OK;
}

hst_status hst_trainer_backward(hst_trainer *trainer, hst_tensor *loss) {
    hst_context *context = trainer->context;
    const tensor *t = hst_open(loss, "backward");
    if (t && t->context == context) {
        hst_backward_from(t, &trainer->scale);
        hst_copy_into(&trainer->loss, t);
    } else {
        hst_poison(context, HST_INVALID, "backward: the loss is NULL, or of another context");
    }
    trainer->backward_failed |= context->error != HST_OK;
    return hst_take_error(context);
}

static hst_status apply_gradients(hst_trainer *trainer) {
    HST_TRY(hst_take_error(trainer->context));
    if (trainer->backward_failed)
        return hst_fail(HST_INVALID, "update: refused, since a backward pass failed");
    bool has_any = false;
    for (int64_t i = 0; i < trainer->count; i++) {
        const tensor *gradient = &trainer->parameters[i].node->gradient;
        HST_TRY(
            hst_optimizer_set_gradients(trainer->optimizer, i, data_of(gradient), gradient->dtype));
        has_any |= gradient->storage != NULL;
    }
    if (!has_any)
        return hst_fail(HST_INVALID, "update: no parameter of the trainer has a gradient");
    return hst_step(trainer->optimizer, NULL);
}

static hst_status finish_step(hst_trainer *trainer, hst_status status, hst_step_report *report) {
    for (int64_t i = 0; i < trainer->count; i++) {
        mark_written(trainer->parameters[i].storage);
        hst_drop_gradient(trainer->parameters[i].node);
    }
    mark_written(trainer->scale.storage);
    trainer->backward_failed = false;
    return status == HST_OK && report ? hst_trainer_report(trainer, report) : status;
}

hst_status hst_trainer_update(hst_trainer *trainer, hst_step_report *report) {
    return finish_step(trainer, apply_gradients(trainer), report);
}

static hst_status run_step(void *argument) {
    hst_trainer *trainer = argument;
    hst_context *context = trainer->context;
    scope step = hst_enter(context), forward = hst_enter(context);
    context->modes.autocast = trainer->forward;
    context->modes.loss_scale = &trainer->scale;
    /* With the forward pass's scope closed, the tape alone holds the activations, and can free each
     * as the backward pass is done with it. */
    tensor *loss =
        hst_leave(context, forward, hst_open(trainer->loss_fn(trainer->loss_user), "the loss"));
    hst_status status = hst_trainer_backward(trainer, hst_handle(loss));
    hst_leave(context, step, NULL);
    return status == HST_OK ? apply_gradients(trainer) : status;
}

/* A graph starts from no gradients and no error, as it did when it was captured. */
static bool starts_clean(const hst_trainer *trainer) {
    bool is_clean = !trainer->context->error && !trainer->backward_failed;
    for (int64_t i = 0; i < trainer->count; i++)
        is_clean &= !trainer->parameters[i].node->gradient.storage;
    return is_clean;
}

hst_status hst_train_step(hst_trainer *trainer, hst_loss_fn loss, void *user,
                          hst_step_report *report) {
    if (loss != trainer->loss_fn || user != trainer->loss_user)
        hst_graph_free(&trainer->graph, trainer->context);
    trainer->loss_fn = loss;
    trainer->loss_user = user;
    if (!trainer->captures || !starts_clean(trainer))
        return finish_step(trainer, run_step(trainer), report);

    hst_optimizer_forget_table(trainer->optimizer);
    const hst_status status = hst_graph_run(&trainer->graph, trainer->context, run_step, trainer);
    hst_optimizer_forget_table(trainer->optimizer);
    return finish_step(trainer, status, report);
}

hst_status hst_trainer_report(hst_trainer *trainer, hst_step_report *report) {
    return hst_optimizer_report(trainer->optimizer, report);
}
