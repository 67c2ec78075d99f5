/* An optimizer's parameters: adding, finding, rebinding and removing them, and their masters. */
#include "amp/optimizer.h"

#include <inttypes.h>
#include <string.h>

typedef int (*order_fn)(const parameter_record *a, const parameter_record *b);

static int name_order(const parameter_record *a, const parameter_record *b) {
    return strcmp(a->name, b->name);
}

static bool ends_before(const hst_buffers *a, const hst_buffers *b) {
    return (uintptr_t)a->weights + a->count * element_bytes(a->weight_dtype) <=
           (uintptr_t)b->weights;
}

/* Weights that overlap are equal. */
static int address_order(const parameter_record *a, const parameter_record *b) {
    return ends_before(&a->buffers, &b->buffers) ? -1 : ends_before(&b->buffers, &a->buffers);
}

/* The index of a record that is equal to `wanted`, or -1. `*position` is its place in the first
 * `count` of a sorted index, or the place where it belongs. */
static int64_t find(const hst_optimizer *o, const int32_t *sorted, int64_t count, order_fn order,
                    const parameter_record *wanted, int64_t *position) {
    for (int64_t first = 0, end = count;;) {
        *position = (first + end) / 2;
        if (first == end) return -1;
        const int side = order(wanted, &o->records[sorted[*position]]);
        if (side == 0) return sorted[*position];
        *(side < 0 ? &end : &first) = *position + (side > 0);
    }
}

static void insert(int32_t *sorted, int64_t count, int64_t position, int64_t index) {
    memmove(sorted + position + 1, sorted + position, (count - position) * sizeof *sorted);
    sorted[position] = (int32_t)index;
}

/* Takes an index out, and if `renumbers`, closes the gap in the numbering too. */
static void withdraw(int32_t *sorted, int64_t count, int64_t index, bool renumbers) {
    for (int64_t i = 0, kept = 0; i < count; i++)
        if (sorted[i] != index) sorted[kept++] = sorted[i] - (renumbers && sorted[i] > index);
}

int64_t hst_optimizer_count(const hst_optimizer *optimizer) { return optimizer->count; }

int64_t hst_optimizer_find(const hst_optimizer *optimizer, const char *name) {
    int64_t position;
    return name ? find(optimizer, optimizer->by_name, optimizer->count, name_order,
                       &(parameter_record){(char *)name}, &position)
                : -1;
}

int hst_optimizer_group_of(const hst_optimizer *optimizer, const char *name) {
    const int64_t index = hst_optimizer_find(optimizer, name);
    return index < 0 ? -1 : optimizer->records[index].buffers.group;
}

hst_status hst_locate(const hst_optimizer *optimizer, const char *name, int64_t *index) {
    *index = hst_optimizer_find(optimizer, name);
    return *index >= 0 ? HST_OK
                       : hst_fail(HST_INVALID, "there is no parameter \"%s\"", name ? name : "");
}

static hst_weight_storage storage_for(const hst_optimizer *o, hst_dtype dtype) {
    return dtype == HST_FP32                ? HST_WEIGHTS_FP32
           : o->weights == HST_WEIGHTS_FP32 ? HST_WEIGHTS_MASTER
                                            : o->weights;
}

static hst_status check_buffers(const hst_optimizer *o, const char *name, const hst_buffers *b) {
    const char *problem = NULL;
    if (b->count <= 0 || b->count > (int64_t)1 << 40) problem = "a count outside [1, 2^40]";
    if (!b->weights) problem = "no weights";
    if (storage_for(o, b->weight_dtype) == HST_WEIGHTS_SPLIT && b->weight_dtype != HST_BF16)
        problem = "split storage, which needs bf16 weights";
    if (!is_computable(b->weight_dtype)) problem = "weights that are not fp32, bf16 or fp16";
    if (b->gradients && !is_computable(b->gradient_dtype))
        problem = "gradients that are not fp32, bf16 or fp16";
    if (b->working && (b->weight_dtype != HST_FP32 || hst_dtype_size(b->working_dtype) != 2))
        problem = "a working copy, which needs fp32 weights and a 16-bit dtype";
    if (b->group < 0 || b->group >= o->group_count) problem = "a group that does not exist";
    return problem ? hst_fail(HST_INVALID, "parameter \"%s\" has %s", name, problem) : HST_OK;
}

/* Finds a record's place among the first `count` by address. */
static hst_status place_by_address(const hst_optimizer *o, int64_t count,
                                   const parameter_record *record, int64_t *position) {
    const int64_t other = find(o, o->by_address, count, address_order, record, position);
    if (other < 0) return HST_OK;
    return hst_fail(HST_INVALID, "the weights of \"%s\" overlap those of \"%s\"", record->name,
                    o->records[other].name);
}

static void point_at_weights(step_parameter *p, const hst_buffers *b) {
    if (p->storage == HST_WEIGHTS_FP32) p->exact = b->weights;
    p->narrow = p->storage == HST_WEIGHTS_FP32
                    ? (buffer){b->working, b->working ? b->working_dtype : HST_BF16}
                    : (buffer){b->weights, b->weight_dtype};
}

hst_status hst_refresh_working(hst_optimizer *optimizer, const hst_buffers *b) {
    if (!b->working) return HST_OK;
    return hst_map_flat(optimizer->device, MAP_COPY, b->count,
                        (buffer){b->working, b->working_dtype}, (buffer){b->weights, HST_FP32});
}

/* State starts as zeros, a master too: it is no rounding of its weight, so it takes that value. */
static hst_status start_state(hst_optimizer *o, parameter_record *record, step_parameter *p) {
    enum { PROGRESS, EXACT, MEANS, SQUARES, BASES, PARTS };
    const hst_buffers *b = &record->buffers;
    const bool is_sgd = o->options.algorithm == HST_SGD;
    *p = (step_parameter){
        .count = b->count, .storage = storage_for(o, b->weight_dtype), .seed = o->options.seed};
    const int64_t sizes[PARTS] = {
        sizeof(step_progress),
        b->count * (p->storage == HST_WEIGHTS_MASTER  ? 4
                    : p->storage == HST_WEIGHTS_SPLIT ? 2
                                                      : 0),
        is_sgd && o->groups[b->group].momentum == 0 ? 0 : moment_bytes(o, b->count),
        is_sgd ? 0 : moment_bytes(o, b->count),
        base_count(o, b->count) * 4,
    };
    int64_t bytes = 0;
    for (int i = 0; i < PARTS; i++) bytes += round_up(sizes[i], CACHE_LINE);
    record->state = device_take(o->device, bytes);
    if (!record->state) return HST_OUT_OF_MEMORY;

    char *parts[PARTS], *next = record->state->data;
    for (int i = 0; i < PARTS; next += round_up(sizes[i++], CACHE_LINE))
        parts[i] = sizes[i] ? next : NULL;
    p->progress = (step_progress *)parts[PROGRESS], p->exact = parts[EXACT];
    p->moments[MEAN] = parts[MEANS], p->moments[SQUARE] = parts[SQUARES],
    p->bases = (uint32_t *)parts[BASES];
    for (const char *c = record->name; *c; c++) p->seed = random_at(p->seed, (unsigned char)*c);
    point_at_weights(p, b);
    HST_TRY(
        hst_map_flat(o->device, MAP_FILL, bytes / 4, (buffer){p->progress, HST_FP32}, (buffer){0}));
    return hst_refresh_working(o, b);
}

static void free_record(hst_optimizer *o, parameter_record *record) {
    hst_pool_give(record->state);
    hst_pool_give(record->sums);
    hst_heap_release(&o->device->host, record->name);
}

static void drop_layout(hst_optimizer *o) {
    hst_pool_give(o->layout);
    o->layout = NULL;
    o->has_scanned = false;
    o->revision++;
}

hst_status hst_optimizer_add(hst_optimizer *optimizer, const char *name,
                             const hst_buffers *buffers) {
    hst_optimizer *o = optimizer;
    heap *host = &o->device->host;
    if (!name || strlen(name) >= NAME_BYTES)
        return hst_fail(HST_INVALID, "a parameter needs a name of under %d bytes", NAME_BYTES);
    HST_TRY(check_buffers(o, name, buffers));
    parameter_record record = {(char *)name, *buffers};
    int64_t name_position, address_position;
    if (find(o, o->by_name, o->count, name_order, &record, &name_position) >= 0)
        return hst_fail(HST_INVALID, "there is already a parameter \"%s\"", name);
    HST_TRY(place_by_address(o, o->count, &record, &address_position));

    const bool has_room = hst_heap_grow(host, &o->records, o->count, sizeof *o->records) &&
                          hst_heap_grow(host, &o->table, o->count, sizeof *o->table) &&
                          hst_heap_grow(host, &o->by_name, o->count, sizeof *o->by_name) &&
                          hst_heap_grow(host, &o->by_address, o->count, sizeof *o->by_address);
    record.name = has_room ? hst_heap_allocate(host, strlen(name) + 1) : NULL;
    if (!record.name) return HST_OUT_OF_MEMORY;
    memcpy(record.name, name, strlen(name) + 1);
    if (start_state(o, &record, &o->table[o->count]) != HST_OK) {
        free_record(o, &record);
        return hst_error_status();
    }
    insert(o->by_name, o->count, name_position, o->count);
    insert(o->by_address, o->count, address_position, o->count);
    o->records[o->count++] = record;
    drop_layout(o);
    return HST_OK;
}

hst_status hst_optimizer_remove(hst_optimizer *optimizer, const char *name) {
    hst_optimizer *o = optimizer;
    int64_t index;
    HST_TRY(hst_locate(o, name, &index));
    free_record(o, &o->records[index]);
    withdraw(o->by_name, o->count, index, true);
    withdraw(o->by_address, o->count--, index, true);
    memmove(o->records + index, o->records + index + 1, (o->count - index) * sizeof *o->records);
    memmove(o->table + index, o->table + index + 1, (o->count - index) * sizeof *o->table);
    drop_layout(o);
    return HST_OK;
}

void hst_free_parameters(hst_optimizer *optimizer) {
    heap *host = &optimizer->device->host;
    for (int64_t i = 0; i < optimizer->count; i++) free_record(optimizer, &optimizer->records[i]);
    hst_pool_give(optimizer->layout);
    hst_heap_release(host, optimizer->records);
    hst_heap_release(host, optimizer->table);
    hst_heap_release(host, optimizer->by_name);
    hst_heap_release(host, optimizer->by_address);
}

static hst_status move_weights(hst_optimizer *o, int64_t index, const parameter_record *moved) {
    int64_t position, old_position;
    find(o, o->by_address, o->count, address_order, &o->records[index], &old_position);
    withdraw(o->by_address, o->count, index, false);
    const hst_status status = place_by_address(o, o->count - 1, moved, &position);
    insert(o->by_address, o->count - 1, status == HST_OK ? position : old_position, index);
    return status;
}

hst_status hst_optimizer_rebind(hst_optimizer *optimizer, const char *name,
                                const hst_buffers *buffers) {
    int64_t index;
    HST_TRY(hst_locate(optimizer, name, &index));
    HST_TRY(check_buffers(optimizer, name, buffers));
    parameter_record *record = &optimizer->records[index];
    const hst_buffers old = record->buffers;
    if (buffers->count != old.count || buffers->weight_dtype != old.weight_dtype ||
        buffers->group != old.group)
        return hst_fail(HST_INVALID,
                        "parameter \"%s\" must stay %" PRId64 " %s weights in group %d", name,
                        old.count, hst_dtype_name(old.weight_dtype), old.group);
    if (buffers->weights != old.weights)
        HST_TRY(move_weights(optimizer, index, &(parameter_record){record->name, *buffers}));
    record->buffers = *buffers;
    point_at_weights(&optimizer->table[index], buffers);
    optimizer->table_changed = true;
    optimizer->revision++;
    const bool is_fresh = buffers->working != old.working ||
                          buffers->working_dtype != old.working_dtype ||
                          buffers->weights != old.weights;
    return is_fresh ? hst_refresh_working(optimizer, buffers) : HST_OK;
}

hst_status hst_optimizer_set_gradients(hst_optimizer *optimizer, const char *name,
                                       const void *gradients, hst_dtype dtype) {
    int64_t index;
    HST_TRY(hst_locate(optimizer, name, &index));
    hst_buffers buffers = optimizer->records[index].buffers;
    buffers.gradients = gradients, buffers.gradient_dtype = dtype;
    HST_TRY(check_buffers(optimizer, name, &buffers));
    optimizer->records[index].buffers = buffers;
    return HST_OK;
}

static hst_status move_master(hst_optimizer *o, const char *name, float *values, int64_t count,
                              bool sets) {
    hst_device *device = o->device;
    int64_t index;
    HST_TRY(hst_locate(o, name, &index));
    if (count != o->table[index].count)
        return hst_fail(HST_INVALID, "parameter \"%s\" has %" PRId64 " values, not %" PRId64, name,
                        o->table[index].count, count);
    const size_t bytes = count * sizeof *values;
    block *staged = device_take(device, bytes);
    if (!staged) return HST_OUT_OF_MEMORY;
    hst_status status =
        sets ? device->kernels->upload(device, staged->data, values, bytes) : HST_OK;
    if (status == HST_OK)
        status =
            device->kernels->master(device, &(master_args){o->table[index], staged->data, sets});
    if (status == HST_OK && !sets)
        status = device->kernels->download(device, values, staged->data, bytes);
    hst_pool_give(staged);
    return status;
}

hst_status hst_optimizer_get_master(hst_optimizer *optimizer, const char *name, float *values,
                                    int64_t count) {
    return move_master(optimizer, name, values, count, false);
}

hst_status hst_optimizer_set_master(hst_optimizer *optimizer, const char *name, const float *values,
                                    int64_t count) {
    return move_master(optimizer, name, (float *)values, count, true);
}

hst_status hst_optimizer_take_master(hst_optimizer *optimizer, const char *name,
                                     const float *on_device) {
    int64_t index;
    HST_TRY(hst_locate(optimizer, name, &index));
    return optimizer->device->kernels->master(
        optimizer->device, &(master_args){optimizer->table[index], (float *)on_device, true});
}
