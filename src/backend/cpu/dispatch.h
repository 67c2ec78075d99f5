#ifndef HST_CPU_DISPATCH_H
#define HST_CPU_DISPATCH_H

#include "backend/backend.h"

/* Gives the device the table of the best instruction set, or of the one HALFSTEP_ISA names. */
hst_status hst_cpu_open(hst_device *device);

#endif
