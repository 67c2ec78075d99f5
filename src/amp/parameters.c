#include "amp/parameters.h"

#include <string.h>

typedef int (*order_fn)(const parameter_record *a, const parameter_record *b);

static int name_order(const parameter_record *a, const parameter_record *b) {
    return strcmp(a->name, b->name);
}

/* Ranges that overlap are equal. */
static int address_order(const parameter_record *a, const parameter_record *b) {
    return a->end_byte <= b->first_byte ? -1 : a->first_byte >= b->end_byte;
}

/* Finds where a record belongs in a sorted index, and returns any that is equal to it. */
static const parameter_record *find(const parameter_set *set, const int32_t *sorted, order_fn order,
                                    const parameter_record *wanted, int64_t *position) {
    *position = 0;
    for (int64_t end = set->count; *position < end;) {
        int64_t middle = (*position + end) / 2;
        int side = order(wanted, &set->records[sorted[middle]]);
        if (side == 0) return &set->records[sorted[middle]];
        if (side < 0)
            end = middle;
        else
            *position = middle + 1;
    }
    return NULL;
}

static void insert(int32_t *sorted, int64_t count, int64_t position) {
    memmove(sorted + position + 1, sorted + position, (count - position) * sizeof *sorted);
    sorted[position] = (int32_t)count;
}

static hst_status check_buffers(const char *name, const hst_buffers *b) {
    const char *problem = NULL;
    if (b->count <= 0 || b->count > (int64_t)1 << 40) problem = "a count outside [1, 2^40]";
    if (!b->weights) problem = "no weights";
    if (!is_computable(b->weight_dtype)) problem = "weights that are not fp32, bf16 or fp16";
    if (b->gradients && !is_computable(b->gradient_dtype))
        problem = "gradients that are not fp32, bf16 or fp16";
    if (b->working && (b->weight_dtype != HST_FP32 || hst_dtype_size(b->working_dtype) != 2))
        problem = "a working copy, which needs fp32 weights and a 16-bit dtype";
    return problem ? hst_fail(HST_INVALID, "parameter \"%s\" has %s", name, problem) : HST_OK;
}

static bool make_room(parameter_set *set) {
    heap *host = &set->device->host;
    return hst_heap_grow(host, &set->records, set->count, sizeof *set->records) &&
           hst_heap_grow(host, &set->table, set->count, sizeof *set->table) &&
           hst_heap_grow(host, &set->by_name, set->count, sizeof *set->by_name) &&
           hst_heap_grow(host, &set->by_address, set->count, sizeof *set->by_address);
}

/* Makes a parameter's zeroed state, and whichever of its master and working copy it lacks. */
static hst_status start_state(hst_device *device, const hst_buffers *b, block **state,
                              step_parameter *p) {
    enum { LINE_FLOATS = CACHE_LINE / sizeof(float) };
    _Static_assert(sizeof(step_progress) <= CACHE_LINE, "the progress takes one line");
    const bool needs_master = b->weight_dtype != HST_FP32;
    const int64_t padded = round_up(b->count, LINE_FLOATS), zeroed = LINE_FLOATS + 2 * padded;
    *state = device_take(device, (zeroed + (needs_master ? padded : 0)) * sizeof(float));
    if (!*state) return HST_OUT_OF_MEMORY;

    float *floats = (*state)->data;
    const buffer weights = {b->weights, b->weight_dtype};
    *p = (step_parameter){
        .count = b->count,
        .master = needs_master ? floats + zeroed : b->weights,
        .mean = floats + LINE_FLOATS,
        .square = floats + LINE_FLOATS + padded,
        .progress = (*state)->data,
        .gradient = {(void *)b->gradients, b->gradient_dtype},
        .working = needs_master ? weights : (buffer){b->working, b->working_dtype},
        .working_leads = needs_master,
        .decays = !b->no_decay,
    };
    HST_TRY(hst_map_flat(device, MAP_FILL, zeroed, (buffer){floats, HST_FP32}, (buffer){0}));
    const buffer copy = needs_master ? (buffer){p->master, HST_FP32} : p->working;
    return copy.data ? hst_map_flat(device, MAP_COPY, b->count, copy, weights) : HST_OK;
}

hst_status hst_parameters_add(parameter_set *set, const char *name, const hst_buffers *buffers) {
    HST_TRY(check_buffers(name, buffers));
    parameter_record record = {
        (char *)name, (uintptr_t)buffers->weights,
        (uintptr_t)element_at(buffers->weights, buffers->weight_dtype, buffers->count), NULL};
    int64_t name_position, address_position;
    if (find(set, set->by_name, name_order, &record, &name_position))
        return hst_fail(HST_INVALID, "there is already a parameter \"%s\"", name);
    const parameter_record *other =
        find(set, set->by_address, address_order, &record, &address_position);
    if (other)
        return hst_fail(HST_INVALID, "the weights of \"%s\" overlap those of \"%s\"", name,
                        other->name);

    record.name = make_room(set) ? hst_heap_allocate(&set->device->host, strlen(name) + 1) : NULL;
    if (!record.name) return HST_OUT_OF_MEMORY;
    memcpy(record.name, name, strlen(name) + 1);
    hst_status status = start_state(set->device, buffers, &record.state, &set->table[set->count]);
    if (status != HST_OK) {
        hst_pool_give(record.state);
        hst_heap_release(&set->device->host, record.name);
        return status;
    }
    set->table[set->count].first_chunk = set->chunk_count;
    set->chunk_count += ceil_div(buffers->count, STEP_CHUNK);
    insert(set->by_name, set->count, name_position);
    insert(set->by_address, set->count, address_position);
    set->records[set->count++] = record;
    hst_pool_give(set->layout);
    set->layout = NULL;
    return HST_OK;
}

void hst_parameters_free(parameter_set *set) {
    heap *host = &set->device->host;
    for (int64_t i = 0; i < set->count; i++) {
        hst_pool_give(set->records[i].state);
        hst_heap_release(host, set->records[i].name);
    }
    hst_pool_give(set->layout);
    hst_heap_release(host, set->records);
    hst_heap_release(host, set->table);
    hst_heap_release(host, set->by_name);
    hst_heap_release(host, set->by_address);
}

static hst_status upload_owners(const parameter_set *set, int32_t *to) {
    hst_device *device = set->device;
    int32_t *owners = hst_heap_allocate(&device->host, set->chunk_count * sizeof *owners);
    if (!owners) return HST_OUT_OF_MEMORY;
    for (int64_t chunk = 0, owner = 0; chunk < set->chunk_count; chunk++) {
        if (owner + 1 < set->count && chunk == set->table[owner + 1].first_chunk) owner++;
        owners[chunk] = (int32_t)owner;
    }
    hst_status status = device->kernels->upload(device, to, owners, set->chunk_count * sizeof *to);
    hst_heap_release(&device->host, owners);
    return status;
}

hst_status hst_parameters_bind(parameter_set *set, step_args *args) {
    hst_device *device = set->device;
    const size_t table_bytes = set->count * sizeof *set->table;
    block *layout = set->layout;
    if (!layout)
        layout = device_take(device, table_bytes + set->count * sizeof(double) +
                                         set->chunk_count * (sizeof(double) + sizeof(int32_t)));
    if (!layout) return HST_OUT_OF_MEMORY;
    args->parameter_count = set->count;
    args->chunk_count = set->chunk_count;
    args->parameters = layout->data;
    args->squares = (double *)(args->parameters + set->count);
    args->chunk_squares = args->squares + set->count;
    args->chunk_owners = (int32_t *)(args->chunk_squares + set->chunk_count);

    if (!set->layout) {
        if (upload_owners(set, (int32_t *)args->chunk_owners) != HST_OK) {
            hst_pool_give(layout);
            return hst_error_status();
        }
        set->layout = layout;
        set->table_changed = true;
    }
    if (set->table_changed)
        HST_TRY(device->kernels->upload(device, layout->data, set->table, table_bytes));
    set->table_changed = false;
    return HST_OK;
}
