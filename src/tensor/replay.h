/* Running the same step again and again as one recorded graph. */
#ifndef HST_TENSOR_REPLAY_H
#define HST_TENSOR_REPLAY_H

#include "tensor/tensor.h"

/* Zeroed, it is ready for its first run. */
typedef struct {
    pool *buffers; /* set once the step has been rehearsed */
    void *recording;
    outside_handles inputs;
    modes modes;
    /* The recording's random streams are numbered from `first_stream`, plus the word in `shift`. */
    uint64_t first_stream, streams;
    block *shift;
} step_graph;

/* The first run calls `step` as usual, which lets the backend plan and tune. The second records it.
 * Later ones replay that, until the modes change or a tensor that it used is released. */
hst_status hst_graph_run(step_graph *graph, hst_context *context, hst_status (*step)(void *),
                         void *argument);

/* Leaves it zeroed. */
void hst_graph_free(step_graph *graph, hst_context *context);

#endif
