#ifndef HST_BACKEND_PLUGIN_H
#define HST_BACKEND_PLUGIN_H

#include "backend/backend.h"

/* Loads the CUDA plug-in from beside this library, and has it take the device over. */
hst_status hst_open_cuda(hst_device *device, int ordinal, void *stream);

#endif
