/* The training step on tensors: forward, backward and update, and what follows an overflow. */
#include "tensor/trainer.h"

static hst_status backward_from(hst_trainer *trainer, hst_tensor *loss, const tensor *scale) {
    hst_context *context = trainer->context;
    const tensor *t = hst_open(loss, "backward");
    if (t && t->context == context) {
        hst_backward_from(t, scale);
        hst_copy_into(&trainer->loss, t);
    } else {
        hst_poison(context, HST_INVALID, "backward: the loss is NULL, or of another context");
    }
    trainer->backward_failed |= context->error != HST_OK;
    return hst_take_error(context);
}

hst_status hst_trainer_backward(hst_trainer *trainer, hst_tensor *loss) {
    return backward_from(trainer, loss, &trainer->scale);
}

static hst_status forward_and_backward(hst_trainer *trainer, const tensor *scale) {
    hst_context *context = trainer->context;
    scope step = hst_enter(context), forward = hst_enter(context);
    context->modes.policy = &trainer->policy;
    context->modes.loss_scale = scale;
    /* With the forward pass's scope closed, the tape alone holds the activations, and can free each
     * as the backward pass is done with it. */
    tensor *loss =
        hst_leave(context, forward, hst_open(trainer->loss_fn(trainer->loss_user), "the loss"));
    if (context->inspection && loss) hst_inspect_loss(loss);
    hst_status status = backward_from(trainer, hst_handle(loss), scale);
    hst_leave(context, step, NULL);
    return status;
}

bool hst_has_gradients(const hst_trainer *trainer) {
    bool any = false;
    for (int64_t i = 0; i < trainer->count; i++)
        any |= trainer->parameters[i].node->gradient.storage != NULL;
    return any;
}

static void drop_gradients(hst_trainer *trainer) {
    for (int64_t i = 0; i < trainer->count; i++) hst_drop_gradient(trainer->parameters[i].node);
}

static hst_status bind_gradients(hst_trainer *trainer) {
    HST_TRY(hst_take_error(trainer->context));
    if (trainer->backward_failed)
        return hst_fail(HST_INVALID, "update: refused, since a backward pass failed");
    if (!hst_has_gradients(trainer) && !hst_is_accumulating(trainer->optimizer))
        return hst_fail(HST_INVALID, "update: no parameter of the trainer has a gradient");
    for (const tensor *t = trainer->parameters; t < trainer->parameters + trainer->count; t++)
        if (hst_optimizer_find(trainer->optimizer, t->node->name) >= 0)
            HST_TRY(hst_optimizer_set_gradients(trainer->optimizer, t->node->name,
                                                data_of(&t->node->gradient), t->dtype));
    return HST_OK;
}

static hst_status apply_gradients(hst_trainer *trainer) {
    if (hst_is_accumulating(trainer->optimizer) && hst_has_gradients(trainer))
        return hst_fail(
            HST_INVALID,
            "update: micro-batches have been accumulated, and these gradients are not among them");
    HST_TRY(bind_gradients(trainer));
    return hst_step(trainer->optimizer, NULL);
}

static void begin_step(hst_trainer *trainer) {
    if (trainer->is_between_steps) trainer->retry_count = 0, trainer->overflow = (hst_overflow){0};
    trainer->is_between_steps = false;
}

static hst_status finish_step(hst_trainer *trainer, hst_status status, hst_step_report *report) {
    hst_mark_written(trainer);
    drop_gradients(trainer);
    hst_drop_accumulation(trainer->optimizer);
    trainer->backward_failed = trainer->is_spoiled = false;
    trainer->is_between_steps = true;
    return status == HST_OK && report ? hst_trainer_report(trainer, report) : status;
}

hst_status hst_trainer_report(hst_trainer *trainer, hst_step_report *report) {
    HST_TRY(hst_optimizer_report(trainer->optimizer, report));
    report->retries = trainer->retry_count;
    report->overflow = trainer->overflow;
    return HST_OK;
}

/* Runs the batch again, at the scale and with the dropout that it had, checking every op. */
static hst_status diagnose(hst_trainer *trainer, uint64_t first_stream, float scale,
                           hst_overflow_pass *pass) {
    hst_context *context = trainer->context;
    inspection found = {0};
    drop_gradients(trainer);
    context->random.number = first_stream;
    const scope temporaries = hst_enter(context);
    const tensor *seed = hst_open(hst_scalar(context, scale), "the loss scale");
    context->inspection = &found;
    const hst_status status = forward_and_backward(trainer, seed);
    context->inspection = NULL;
    hst_leave(context, temporaries, NULL);
    *pass = found.overflow.pass;
    if (trainer->overflow.pass == HST_NO_OVERFLOW || *pass == HST_FORWARD_OVERFLOW)
        trainer->overflow = found.overflow;
    return status;
}

static hst_status run_again(hst_trainer *trainer, uint64_t first_stream) {
    drop_gradients(trainer);
    trainer->context->random.number = first_stream;
    trainer->retry_count++;
    HST_TRY(forward_and_backward(trainer, &trainer->scale));
    return bind_gradients(trainer);
}

static bool may_retry(const hst_trainer *trainer, hst_overflow_pass pass,
                      const scaler_state *failed) {
    return pass != HST_FORWARD_OVERFLOW && trainer->owns_scaler &&
           can_back_off(failed, &hst_optimizer_scaler(trainer->optimizer)->options);
}

/* After a step that may have been skipped. The scaler has then already backed off, if it could. */
static hst_status mend_step(hst_trainer *trainer, uint64_t first_stream, hst_step_report *report) {
    hst_optimizer *optimizer = trainer->optimizer;
    HST_TRY(hst_optimizer_report(optimizer, report));
    if (report->outcome == HST_STEP_APPLIED) return HST_OK;

    hst_overflow_pass pass;
    scaler_state first;
    HST_TRY(hst_scaler_before_step(optimizer, &first));
    HST_TRY(diagnose(trainer, first_stream, first.scale, &pass));
    for (scaler_state failed = first;
         report->outcome != HST_STEP_APPLIED && may_retry(trainer, pass, &failed);) {
        HST_TRY(run_again(trainer, first_stream));
        HST_TRY(hst_step_again(optimizer));
        HST_TRY(hst_optimizer_report(optimizer, report));
        HST_TRY(hst_scaler_before_step(optimizer, &failed));
    }
    if (report->outcome != HST_STEP_APPLIED) HST_TRY(hst_step_was_futile(optimizer, first));
    return hst_trainer_report(trainer, report);
}

static hst_status run_step(void *argument) {
    hst_trainer *trainer = argument;
    HST_TRY(forward_and_backward(trainer, &trainer->scale));
    return apply_gradients(trainer);
}

static hst_status replay_step(hst_trainer *trainer) {
    if (trainer->graph_revision != hst_optimizer_revision(trainer->optimizer))
        hst_graph_free(&trainer->graph, trainer->context);
    trainer->graph_revision = hst_optimizer_revision(trainer->optimizer);
    hst_optimizer_forget_table(trainer->optimizer);
    const hst_status status = hst_graph_run(&trainer->graph, trainer->context, run_step, trainer);
    hst_optimizer_forget_table(trainer->optimizer);
    return status;
}

/* Returns whether the batch is all that there is to this step, so that it can be run again. */
static bool begin_batch(hst_trainer *trainer, hst_loss_fn loss, void *user) {
    if (loss != trainer->loss_fn || user != trainer->loss_user)
        hst_graph_free(&trainer->graph, trainer->context);
    trainer->loss_fn = loss;
    trainer->loss_user = user;
    begin_step(trainer);
    return !trainer->context->error && !trainer->backward_failed && !hst_has_gradients(trainer);
}

hst_status hst_train_step(hst_trainer *trainer, hst_loss_fn loss, void *user,
                          hst_step_report *report) {
    if (hst_is_accumulating(trainer->optimizer))
        return hst_fail(HST_INVALID,
                        "train_step: micro-batches are waiting for hst_trainer_update");
    const bool stands_alone = begin_batch(trainer, loss, user);
    const uint64_t first_stream = trainer->context->random.number;
    const hst_status status =
        trainer->captures && stands_alone ? replay_step(trainer) : run_step(trainer);
    if (status != HST_OK || !trainer->retries || !stands_alone)
        return finish_step(trainer, status, report);
    hst_step_report unread;
    return finish_step(trainer, mend_step(trainer, first_stream, report ? report : &unread), NULL);
}

/* Lowers the scale until a micro-batch goes through. One that never does spoils the whole step. */
static hst_status mend_micro_batch(hst_trainer *trainer, uint64_t first_stream) {
    hst_scaler *scaler = hst_optimizer_scaler(trainer->optimizer);
    bool overflows;
    HST_TRY(hst_optimizer_probe(trainer->optimizer, &overflows));
    if (!overflows) return HST_OK;

    hst_overflow_pass pass;
    scaler_state first;
    HST_TRY(hst_scaler_read(scaler, &first));
    HST_TRY(diagnose(trainer, first_stream, first.scale, &pass));
    for (scaler_state s = first; overflows && may_retry(trainer, pass, &s);) {
        scaler_note(&s, INFINITY);
        scaler_update(&s, &scaler->options, false);
        HST_TRY(hst_scaler_write(scaler, &s));
        HST_TRY(run_again(trainer, first_stream));
        HST_TRY(hst_optimizer_probe(trainer->optimizer, &overflows));
    }
    if (overflows) HST_TRY(hst_scaler_write(scaler, &first));
    trainer->is_spoiled |= overflows;
    return bind_gradients(trainer);
}

static hst_status accumulate(hst_trainer *trainer, bool stands_alone, double weight) {
    hst_device *device = trainer->context->device;
    const uint64_t first_stream = trainer->context->random.number;
    float loss;
    HST_TRY(forward_and_backward(trainer, &trainer->scale));
    HST_TRY(bind_gradients(trainer));
    if (trainer->retries && stands_alone) HST_TRY(mend_micro_batch(trainer, first_stream));
    HST_TRY(device->kernels->download(device, &loss, data_of(&trainer->loss), sizeof loss));
    return hst_accumulate_with_loss(trainer->optimizer, weight, loss);
}

hst_status hst_train_accumulate(hst_trainer *trainer, hst_loss_fn loss, void *user, double weight) {
    const hst_status status = accumulate(trainer, begin_batch(trainer, loss, user), weight);
    drop_gradients(trainer);
    trainer->backward_failed |= status != HST_OK;
    return status;
}

static hst_status update(hst_trainer *trainer) {
    HST_TRY(apply_gradients(trainer));
    if (!trainer->is_spoiled) return HST_OK;
    scaler_state before;
    HST_TRY(hst_scaler_before_step(trainer->optimizer, &before));
    return hst_step_was_futile(trainer->optimizer, before);
}

hst_status hst_trainer_update(hst_trainer *trainer, hst_step_report *report) {
    begin_step(trainer);
    return finish_step(trainer, update(trainer), report);
}
