/* Errors. The library never prints, exits or aborts: a call that fails returns a status (or NULL,
 * from a _new function) and leaves a message for the calling thread. */
#ifndef HALFSTEP_STATUS_H
#define HALFSTEP_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HST_API __attribute__((visibility("default")))

#ifdef __cplusplus
#define HST_BEGIN_DECLS extern "C" {
#define HST_END_DECLS }
#else
#define HST_BEGIN_DECLS
#define HST_END_DECLS
#endif

HST_BEGIN_DECLS

typedef enum {
    HST_OK,
    HST_INVALID,       /* an argument, or the order of calls, is wrong */
    HST_OUT_OF_MEMORY, /* on the host or on the device */
    HST_UNSUPPORTED,   /* this build or this machine cannot do it */
    HST_DEVICE_ERROR,
    HST_IO_ERROR,
    HST_STALLED, /* training cannot go on: every step overflows */
} hst_status;

/* The calling thread's latest error, valid until its next one. */
HST_API const char *hst_error_message(void);
HST_API hst_status hst_error_status(void);

/* Sets the thread's error and returns `status`, for callbacks and for libraries built on top. */
HST_API hst_status hst_fail(hst_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Returns from the enclosing function if `call` fails. */
#define HST_TRY(call)                                                                              \
    do {                                                                                           \
        hst_status hst_tried = (call);                                                             \
        if (hst_tried != HST_OK) return hst_tried;                                                 \
    } while (0)

HST_END_DECLS
#endif
