#include "backend/cpu/loops.h"

hst_status ISA(check_indices)(const int32_t *indices, int64_t count, int64_t limit) {
    for (int64_t i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit) return index_error(indices[i], limit);
    return HST_OK;
}

static void gather_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const gather_args a = *(const gather_args *)argument;
    span rows = span_of(task, rows_per_task(a.width), a.count);
    for (int64_t row = rows.first; row < rows.end; row++) {
        int64_t from = table_offset(&a, row);
        FOR_LANES (i, n, a.width)
            lane_store(a.rows, row * a.width + i, n, lane_load(a.table, from + i, n));
    }
}

hst_status ISA(gather)(hst_device *device, const gather_args *a) {
    HST_TRY(ISA(check_indices)(a->indices, a->count, a->limit));
    hst_parallel_for(&device->threads, ceil_div(a->count, rows_per_task(a->width)), gather_task, a);
    return HST_OK;
}

/* Tasks split the columns, so that rows with the same index are added in order and never at once.
 */
enum { SCATTER_COLUMNS = 64 };

static void scatter_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const gather_args a = *(const gather_args *)argument;
    const gradient_sink table = {a.table, true};
    span columns = span_of(task, SCATTER_COLUMNS, a.width);
    for (int64_t row = 0; row < a.count; row++) {
        int64_t to = table_offset(&a, row) + columns.first, from = row * a.width + columns.first;
        FOR_LANES (i, n, columns.end - columns.first)
            sink_store(table, to + i, n, lane_load(a.rows, from + i, n));
    }
}

hst_status ISA(scatter)(hst_device *device, const gather_args *a) {
    HST_TRY(ISA(check_indices)(a->indices, a->count, a->limit));
    hst_parallel_for(&device->threads, ceil_div(a->width, SCATTER_COLUMNS), scatter_task, a);
    return HST_OK;
}
