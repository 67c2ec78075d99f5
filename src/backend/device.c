#include "backend/backend.h"
#include "backend/cpu/dispatch.h"

#include <string.h>

hst_device_options hst_device_defaults(void) { return (hst_device_options){.name = "cpu"}; }

static hst_status open_backend(hst_device *device, const char *name) {
    if (strcmp(name, "cpu") == 0) return hst_cpu_open(device);
    return hst_fail(HST_UNSUPPORTED, "device \"%s\" is not in this build, which has \"cpu\"", name);
}

hst_device *hst_device_new(const hst_device_options *options) {
    hst_device_options o = options ? *options : hst_device_defaults();
    if (o.threads < 0 || o.threads > HST_MAX_THREADS) {
        hst_fail(HST_INVALID, "device: %d threads; the limit is %d", o.threads, HST_MAX_THREADS);
        return NULL;
    }
    heap host = {.allocator = o.allocator.allocate ? o.allocator : hst_system_allocator()};
    hst_device *device = hst_heap_allocate(&host, sizeof *device);
    if (!device) return NULL;
    device->threads = hst_thread_team(o.threads, o.executor);
    device->host = host;
    device->buffers.source = &device->memory;
    device->buffers.host = &device->host;
    if (open_backend(device, o.name ? o.name : "cpu") == HST_OK) return device;
    hst_heap_release(&host, device);
    return NULL;
}

void hst_device_free(hst_device *device) {
    if (!device) return;
    hst_pool_trim(&device->buffers);
    if (device->kernels->close) device->kernels->close(device);
    heap host = device->host;
    hst_heap_release(&host, device);
}

hst_status hst_device_query(hst_device *device, hst_device_info *info) {
    *info = (hst_device_info){
        .threads = device->threads.count,
        .used_bytes = device->memory.used_bytes,
        .peak_bytes = device->memory.peak_bytes,
        .allocations = device->memory.allocations + device->host.allocations,
    };
    return device->kernels->query(device, info);
}

hst_status hst_map_flat(hst_device *device, map_op op, int64_t count, buffer out, buffer in) {
    if (count == 0) return HST_OK;
    map_args args = {
        .op = op,
        .shape = {1, {count}},
        .out = {out.data, out.dtype, {1}},
        .in = {{in.data, in.dtype, {1}}},
    };
    return device->kernels->map(device, &args);
}
