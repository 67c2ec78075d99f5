/* halfstep: mixed-precision training and inference in C. Link with -lhalfstep.
 * Files and language models are a second library: see io.h and lm.h. */
#ifndef HALFSTEP_H
#define HALFSTEP_H

#include "array.h"
#include "cast.h"
#include "device.h"
#include "dtype.h"
#include "gemm.h"
#include "ops.h"
#include "optimizer.h"
#include "policy.h"
#include "scaler.h"
#include "status.h"
#include "tensor.h"
#include "trainer.h"
#include "vector.h"

#endif
