/* Elementwise kernels, and the small writes that a graph can carry. */
#include "backend/cuda/kernels.cuh"

#include "backend/shared/map.h"

template <map_op op, int inputs>
static __global__ void map_kernel(const __grid_constant__ map_args a, int64_t items,
                                  int64_t lanes_per_row, bool aligned) {
    await_inputs();
    const int64_t width = a.shape.dims[a.shape.rank - 1];
    const uint64_t key = stream_key(a.stream);
    FOR_ITEMS (item, items) {
        const int64_t index = a.shape.rank > 1 ? item / lanes_per_row : 0;
        const int64_t column = (item - index * lanes_per_row) * LANES;
        map_lane(op, inputs, map_row_at(&a, inputs, index), a.constants, key, index * width, column,
                 lane_count(aligned, width - column));
    }
}

static bool rows_are_aligned(const strided &array, int rank) {
    if (array.strides[rank - 1] != 1) return true; /* it is read an element at a time */
    bool aligned = is_aligned({array.data, array.dtype});
    for (int axis = 0; axis < rank - 1; axis++) aligned &= array.strides[axis] % LANES == 0;
    return aligned;
}

hst_status cuda_map(hst_device *device, const map_args *a) {
    const int rank = a->shape.rank;
    const int64_t lanes_per_row = ceil_div(a->shape.dims[rank - 1], LANES);
    int64_t items = lanes_per_row;
    for (int axis = 0; axis < rank - 1; axis++) items *= a->shape.dims[axis];
    bool aligned = rows_are_aligned(a->out, rank);
    for (const strided &array : a->in) aligned &= rows_are_aligned(array, rank);

#define MAP_CASE(name, inputs)                                                                     \
    case MAP_##name:                                                                               \
        return launch(device, map_kernel<MAP_##name, inputs>, spread(items), *a, items,            \
                      lanes_per_row, aligned);
    switch (a->op) { MAP_OPS(MAP_CASE) }
    return hst_fail(HST_INVALID, "%d is not an elementwise op", a->op);
}

template <int size> struct parcel { char bytes[size]; };

template <int size>
static __global__ void deliver_kernel(const __grid_constant__ parcel<size> from, char *to,
                                      int count) {
    await_inputs();
    FOR_ITEMS (i, count) to[i] = from.bytes[i];
}

template <int size>
static hst_status deliver(hst_device *device, char *to, const char *from, int64_t bytes) {
    for (int64_t done = 0; done < bytes; done += size) {
        parcel<size> p = {};
        const int count = (int)min64(bytes - done, size);
        memcpy(p.bytes, from + done, count);
        HST_TRY(launch(device, deliver_kernel<size>, spread(count), p, to + done, count));
    }
    return HST_OK;
}

hst_status upload_by_launch(hst_device *device, void *to, const void *from_host, size_t bytes) {
    enum { SMALL = 64, LARGE = 4000 }; /* a launch's arguments are limited to 4 KiB */
    return (bytes <= SMALL ? deliver<SMALL> : deliver<LARGE>)(device, (char *)to,
                                                              (const char *)from_host,
                                                              (int64_t)bytes);
}

static __global__ void seed_kernel(random_stream stream, uint64_t *to) {
    await_inputs();
    to[0] = stream_key(stream);
    to[2] = 0;
}

hst_status write_seed(hst_device *device, random_stream stream, uint64_t *to) {
    return launch(device, seed_kernel, {1, 1}, stream, to);
}
