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
typedef hst_tensor *(*hst_loss_fn)(void *user);

typedef struct {
    hst_policy policy;
    hst_optimizer_options optimizer;
    /* On a GPU, hst_train_step records its second step as a graph and from then on replays that,
     * without calling the loss function. So the function must do the same thing each time, read no
     * values, and get its batch from tensors that outlive the step and are refilled by hst_write.
     * Releasing one of those, or passing another function or `user`, starts a new recording. */
    bool capture;
} hst_trainer_options;

typedef enum { HST_DECAY, HST_NO_DECAY } hst_decay;

HST_API hst_trainer_options hst_trainer_defaults(hst_dtype forward);
HST_API hst_trainer *hst_trainer_new(hst_context *context, const hst_trainer_options *options);

/* Free a trainer before its context. */
HST_API void hst_trainer_free(hst_trainer *trainer);

HST_API hst_status hst_trainer_add(hst_trainer *trainer, hst_tensor *parameter, hst_decay decay);

/* Calls `loss` in a scope of its own under the policy's autocast, then does the two calls below.
 * A step that fails changes no weight. With a NULL report it does not wait for the device. */
HST_API hst_status hst_train_step(hst_trainer *trainer, hst_loss_fn loss, void *user,
                                  hst_step_report *report);

/* For a loop of your own: hst_backward with the loss scale, any number of times, and then the
 * update, which also clears the gradients. After a failed backward pass the update is refused. */
HST_API hst_status hst_trainer_backward(hst_trainer *trainer, hst_tensor *loss);
HST_API hst_status hst_trainer_update(hst_trainer *trainer, hst_step_report *report);

/* The report of the latest step. Waits for the device. */
HST_API hst_status hst_trainer_report(hst_trainer *trainer, hst_step_report *report);

HST_END_DECLS
#endif
