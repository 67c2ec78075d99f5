/* CUDA lives in a plug-in so that one binary runs with or without NVIDIA's libraries. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for dladdr
#include "backend/plugin.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

hst_status hst_open_cuda(hst_device *device, int ordinal, void *stream) {
    static const char name[] = "libhalfstep_cuda.so";
    Dl_info self;
    const char *slash = dladdr(name, &self) ? strrchr(self.dli_fname, '/') : NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", slash ? (int)(slash + 1 - self.dli_fname) : 0,
             slash ? self.dli_fname : "", name);

    /* Never closed: CUDA's runtime does not survive being unloaded. */
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    hst_status (*open_card)(hst_device *, int, void *) =
        plugin ? dlsym(plugin, "hst_cuda_open") : NULL;
    if (open_card) return open_card(device, ordinal, stream);
    return hst_fail(HST_UNSUPPORTED, "cuda needs its plug-in, which `make cuda` builds: %s",
                    dlerror());
}
