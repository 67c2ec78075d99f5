/* The safetensors format: 8 bytes that give a header's length, that header in JSON, and the data.
 */
#ifndef HST_IO_SAFETENSORS_H
#define HST_IO_SAFETENSORS_H

#include "io/files.h"

#include <halfstep/array.h>

enum { LENGTH_BYTES = 8, LONGEST_HEADER = 100000000 /* the format's own limit */ };

/* A file mapped into memory, whose header has been checked against it. */
typedef struct {
    const char *path;
    const char *bytes;
    size_t size, data_start;
    json_t *tensors, *metadata; /* the latter may be NULL */
} safetensors;

/* Close it after a failure too. */
hst_status hst_safetensors_open(safetensors *file, const char *path);
void hst_safetensors_close(safetensors *file);

/* A tensor as a vector, which may not be aligned. Its data is NULL if there is no such tensor. */
hst_array hst_safetensors_find(const safetensors *file, const char *name);

/* Writing: list each vector in a JSON object, give them their places, and write each at its own. */
hst_status hst_safetensors_list(json_t *tensors, const char *name, hst_array vector);
int64_t hst_safetensors_place(json_t *tensors); /* returns the data's length */
int64_t hst_safetensors_offset(const json_t *tensors, const char *name);

#endif
