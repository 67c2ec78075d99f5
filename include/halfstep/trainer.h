/* A trainer owns the training step: autocast, loss scaling, the backward pass and the update.
 *
 *   static hst_tensor *loss(void *user) {
 *       const mlp *m = user;
 *       hst_tensor *hidden = hst_gelu(hst_linear(m->images, m->w1, m->b1));
 *       return hst_cross_entropy(hst_linear(hidden, m->w2, m->b2), m->labels);
 *   }
 *
 *   hst_trainer_options options = hst_trainer_defaults(HST_BF16);
 *   hst_trainer *trainer = hst_trainer_new(context, &options);
 *   hst_trainer_add(trainer, model.w1, HST_DECAY);      and so on
 *   if (hst_train_step(trainer, loss, &model, &report) != HST_OK) puts(hst_error_message());
 */
#ifndef HALFSTEP_TRAINER_H
#define HALFSTEP_TRAINER_H

#include "optimizer.h"
#include "tensor.h"

HST_BEGIN_DECLS

typedef struct hst_trainer hst_trainer;

/* It may be called again for the same batch, so it must not move on to the next one itself. */
typedef hst_tensor *(*hst_loss_fn)(void *user);

typedef struct {
    hst_policy policy;
    hst_optimizer_options optimizer;
    /* On by default. A batch that overflows is run again, with the same dropout and with each op
     * checked, to find where. If that is the backward pass, it is retried at lower scales until it
     * goes through. If it is the forward pass, or no scale helps, it is skipped and the scale
     * stays. Each step then waits for the device. A shared scaler is never lowered to retry, and a
     * reduction hook turns all this off. */
    bool retries;
    /* On a GPU, hst_train_step records its second step as a graph and from then on replays that,
     * without calling the loss function. So the function must do the same thing each time, read no
     * values, and get its batch from tensors that outlive the step and are refilled by hst_write.
     * Releasing one of those, or changing the function, `user` or a setting, starts a new
     * recording. */
    bool capture;
} hst_trainer_options;

/* hst_policy_for(dtype), and the optimizer's defaults. */
HST_API hst_trainer_options hst_trainer_defaults(hst_dtype dtype);
HST_API hst_trainer *hst_trainer_new(hst_context *context, const hst_trainer_options *options);

/* Free a trainer before its context. */
HST_API void hst_trainer_free(hst_trainer *trainer);

/* `group` is HST_DECAY, HST_NO_DECAY or one of your own. If the policy's parameters are 16-bit,
 * this converts the tensor, which must have no views, and the optimizer keeps its exact values. */
HST_API hst_status hst_trainer_add(hst_trainer *trainer, hst_tensor *parameter, int group);

/* For groups, masters, health and the scaler. Removing a parameter from it freezes that parameter.
 */
HST_API hst_optimizer *hst_trainer_optimizer(const hst_trainer *trainer);

/* Changes the policy between steps, in all but the parameters' dtype and the storages. A forward
 * dtype of fp32 switches mixed precision off. */
HST_API hst_status hst_trainer_set_policy(hst_trainer *trainer, const hst_policy *policy);
HST_API const hst_policy *hst_trainer_policy(const hst_trainer *trainer);

/* Calls `loss` in a scope of its own under the policy, then goes backward and updates. A step that
 * fails changes no weight. The report is optional. */
HST_API hst_status hst_train_step(hst_trainer *trainer, hst_loss_fn loss, void *user,
                                  hst_step_report *report);

/* One micro-batch, whose loss is a mean over `weight` samples or tokens. Follow the last with
 * hst_trainer_update, whose report has the loss over them all. */
HST_API hst_status hst_train_accumulate(hst_trainer *trainer, hst_loss_fn loss, void *user,
                                        double weight);

/* For a loop of your own: hst_backward with the loss scale, any number of times, and then the
 * update, which also clears the gradients. After a failed backward pass the update is refused. */
HST_API hst_status hst_trainer_backward(hst_trainer *trainer, hst_tensor *loss);
HST_API hst_status hst_trainer_update(hst_trainer *trainer, hst_step_report *report);

/* The report of the latest step. Waits for the device. */
HST_API hst_status hst_trainer_report(hst_trainer *trainer, hst_step_report *report);

/* The optimizer's state, with frozen weights and the context's random state. Refused between
 * hst_trainer_backward and the update; micro-batches are fine. */
HST_API hst_status hst_trainer_visit_state(hst_trainer *trainer, hst_state_fn visit, void *user);

HST_END_DECLS
#endif
