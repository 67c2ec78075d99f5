#include "backend/backend.h"
#include "backend/cpu/dispatch.h"
#include "backend/plugin.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

hst_device_options hst_device_defaults(void) { return (hst_device_options){.name = "cpu"}; }

/* N if the name is `kind`:N, 0 if it is `kind` alone, and otherwise -1. */
static int ordinal_in(const char *name, const char *kind) {
    if (strncmp(name, kind, strlen(kind)) != 0) return -1;
    const char *rest = name + strlen(kind);
    if (rest[0] != ':' || !isdigit((unsigned char)rest[1])) return *rest ? -1 : 0;
    char *end;
    const long ordinal = strtol(rest + 1, &end, 10);
    return *end || ordinal > INT_MAX ? -1 : (int)ordinal;
}

static hst_status open_backend(hst_device *device, const char *name, void *stream) {
    if (strcmp(name, "cpu") == 0) return hst_cpu_open(device);
    if (ordinal_in(name, "cuda") >= 0)
        return hst_open_cuda(device, ordinal_in(name, "cuda"), stream);
    if (ordinal_in(name, "metal") >= 0)
        return hst_fail(HST_UNSUPPORTED, "device \"%s\": halfstep has no Metal backend", name);
    return hst_fail(HST_INVALID, "unknown device \"%s\": choose cpu, cuda or cuda:N", name);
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
    device->general = (pool){.source = &device->memory, .host = &device->host};
    device->memory.pools = device->buffers = &device->general;
    device->on_host.source = device->on_host.host = &device->host;
    device->is_deterministic = o.deterministic;
    if (open_backend(device, o.name ? o.name : "cpu", o.stream) == HST_OK) return device;
    hst_heap_release(&host, device);
    return NULL;
}

void hst_device_free(hst_device *device) {
    if (!device) return;
    for (pool *p = &device->general, *next; p; p = next) {
        next = p->next;
        hst_pool_trim(p);
        if (p != &device->general) hst_heap_release(&device->host, p);
    }
    hst_pool_trim(&device->on_host);
    if (device->kernels->close) device->kernels->close(device);
    heap host = device->host;
    hst_heap_release(&host, device);
}

hst_status hst_device_query(hst_device *device, hst_device_info *info) {
    *info = (hst_device_info){

        .used_bytes = device->memory.used_bytes,
        .peak_bytes = device->memory.peak_bytes,
        .allocations = device->memory.allocations + device->host.allocations,
    };
    return device->kernels->query(device, info);
}

/* A pool lives as long as its device, since a tensor that a step made may outlive the step. */
pool *hst_reserve_pool(hst_device *device) {
    pool **link = &device->general.next;
    while (*link && (*link)->is_reserved) link = &(*link)->next;
    if (!*link) *link = hst_heap_allocate(&device->host, sizeof **link);
    if (!*link) return NULL;
    (*link)->source = &device->memory;
    (*link)->host = &device->host;
    (*link)->is_reserved = true;
    return *link;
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
