#include "tensor/replay.h"

void hst_graph_free(step_graph *graph, hst_context *context) {
    hst_device *device = context->device;
    if (graph->recording)
        hst_keep_error(context, device->kernels->release_graph(device, graph->recording));
    hst_pool_give(graph->shift);
    if (graph->buffers) {
        hst_pool_trim(graph->buffers);
        graph->buffers->is_reserved = false;
    }
    hst_heap_release(&device->host, graph->inputs.handles);
    *graph = (step_graph){0};
}

static bool is_stale(const step_graph *graph, const hst_context *context) {
    const modes *then = &graph->modes, *now = &context->modes;
    bool stale = then->recording != now->recording || then->training != now->training ||
                 then->fusion != now->fusion;
    for (int64_t i = 0; i < graph->inputs.count; i++)
        stale |= !hst_is_unmoved(graph->inputs.handles[i]);
    return stale;
}

static hst_status run_in_own_pool(step_graph *graph, hst_device *device, hst_status (*step)(void *),
                                  void *argument) {
    pool *outer = device->buffers;
    device->buffers = graph->buffers;
    const hst_status status = step(argument);
    device->buffers = outer;
    return status;
}

static hst_status rehearse(step_graph *graph, hst_device *device, hst_status (*step)(void *),
                           void *argument) {
    graph->shift = device_take(device, sizeof(uint64_t));
    graph->buffers = graph->shift ? hst_reserve_pool(device) : NULL;
    if (!graph->buffers) return HST_OUT_OF_MEMORY;
    device->is_rehearsing = true;
    const hst_status status = run_in_own_pool(graph, device, step, argument);
    device->is_rehearsing = false;
    return status;
}

static hst_status record(step_graph *graph, hst_context *context, hst_status (*step)(void *),
                         void *argument) {
    hst_device *device = context->device;
    HST_TRY(device->kernels->capture_begin(device));
    graph->modes = context->modes;
    graph->first_stream = context->random.number;
    graph->inputs.depth = context->depth;
    context->watching = &graph->inputs;
    context->random.shift = graph->shift->data;
    hst_keep_error(context, run_in_own_pool(graph, device, step, argument));
    context->watching = NULL;
    context->random.shift = NULL;
    graph->streams = context->random.number - graph->first_stream;
    context->random.number = graph->first_stream;
    hst_keep_error(context, device->kernels->capture_end(device, &graph->recording));
    return hst_take_error(context);
}

static hst_status replay(step_graph *graph, hst_context *context) {
    hst_device *device = context->device;
    const uint64_t shift = context->random.number - graph->first_stream;
    if (graph->streams)
        HST_TRY(device->kernels->upload(device, graph->shift->data, &shift, sizeof shift));
    context->random.number += graph->streams;
    return device->kernels->replay(device, graph->recording);
}

hst_status hst_graph_run(step_graph *graph, hst_context *context, hst_status (*step)(void *),
                         void *argument) {
    if (graph->recording && is_stale(graph, context)) hst_graph_free(graph, context);
    hst_status status = HST_OK;
    if (!graph->buffers)
        status = rehearse(graph, context->device, step, argument);
    else if (!graph->recording)
        status = record(graph, context, step, argument);
    if (status == HST_OK && graph->recording) status = replay(graph, context);
    if (status != HST_OK) hst_graph_free(graph, context);
    return status;
}
