/* The inside of a trainer. */
#ifndef HST_TENSOR_TRAINER_H
#define HST_TENSOR_TRAINER_H

#include "amp/amp.h"
#include "tensor/replay.h"
#include "tensor/tape.h"

#include <halfstep/trainer.h>

struct hst_trainer {
    hst_context *context;
    hst_policy policy;
    hst_optimizer *optimizer;
    bool retries, owns_scaler, captures;
    tensor scale, loss; /* views of the scaler's and the optimizer's state */
    int64_t count;
    tensor *parameters;

    bool backward_failed;
    bool is_spoiled;       /* by a micro-batch that no scale could save */
    bool is_between_steps; /* no micro-batch or retry has added to the two below */
    int retry_count;
    hst_overflow overflow;

    step_graph graph;
    int64_t graph_revision; /* the optimizer's, when the graph was begun */
    hst_loss_fn loss_fn;    /* of the latest step, with its argument */
    void *loss_user;
};

bool hst_has_gradients(const hst_trainer *trainer);

/* Tells the tape that the weights and the scale may have changed. */
void hst_mark_written(hst_trainer *trainer);

#endif
