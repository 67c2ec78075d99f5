/* A device is where buffers live and kernels run, with a pool of memory of its own.
 *
 *   hst_device_options options = hst_device_defaults();
 *   options.threads = 4;
 *   hst_device *device = hst_device_new(&options);
 *   if (!device) puts(hst_error_message());
 *
 * Use a device, and all that is made on it, from one thread at a time. Separate devices, two on
 * "cpu" included, work from separate threads. */
#ifndef HALFSTEP_DEVICE_H
#define HALFSTEP_DEVICE_H

#include "dtype.h"

HST_BEGIN_DECLS

typedef struct hst_device hst_device;

/* The host application's allocator. `allocate` returns 64-byte aligned memory, or NULL. */
typedef struct {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} hst_allocator;

/* The host application's threads. `run` calls work(job, w) once for each w in [0, workers), in any
 * order and on any threads, and returns when all the calls have. */
typedef struct {
    void (*run)(void *user, int workers, void (*work)(void *job, int worker), void *job);
    void *user;
} hst_executor;

enum { HST_MAX_THREADS = 256 };

typedef struct {
    const char *name;        /* "cpu", "cuda" or "cuda:N" */
    int threads;             /* 0: OpenMP's default, one per core */
    hst_allocator allocator; /* zeroed: the C library's */
    hst_executor executor;   /* zeroed: OpenMP */
    void *stream;            /* a cudaStream_t to run on; NULL: one of the device's own */
    bool deterministic;      /* on a GPU, give up some speed to repeat bit for bit, as a CPU does */
} hst_device_options;

typedef struct {
    const char *description; /* the CPU's instruction set, or the card's name */
    int threads;             /* 0 on a GPU */
    hst_dtype fastest_dtype; /* of the formats that train safely, the quickest here */
    size_t free_bytes;       /* what the system could still give */
    size_t used_bytes;       /* in live buffers */
    size_t peak_bytes;       /* the most ever held, cached buffers included */
    int64_t allocations;     /* requests to the system so far */
} hst_device_info;

HST_API hst_device_options hst_device_defaults(void);

/* NULL options are the defaults. A device that this build or machine lacks is an error. On a CPU
 * the best instruction set is used, unless HALFSTEP_ISA in the environment names another:
 * avx512bf16, avx512, avx2, neon or portable. */
HST_API hst_device *hst_device_new(const hst_device_options *options);

/* Free the device last, after all that was made on it. */
HST_API void hst_device_free(hst_device *device);

HST_API hst_status hst_device_query(hst_device *device, hst_device_info *info);

HST_END_DECLS
#endif
