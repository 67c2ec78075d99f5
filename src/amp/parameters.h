/* The parameters that an optimizer steps: their state, and their table on the device. */
#ifndef HST_AMP_PARAMETERS_H
#define HST_AMP_PARAMETERS_H

#include "backend/backend.h"

typedef struct {
    char *name;
    uintptr_t first_byte, end_byte; /* of the user's weights */
    block *state;                   /* the progress, the moments, and any master */
} parameter_record;

typedef struct {
    hst_device *device;
    int64_t count, chunk_count;
    parameter_record *records;
    step_parameter *table;
    int32_t *by_name, *by_address; /* indices, in sorted order */
    block *layout;                 /* the table's copy on the device, with the scan's scratch */
    bool table_changed;
} parameter_set;

hst_status hst_parameters_add(parameter_set *set, const char *name, const hst_buffers *buffers);
void hst_parameters_free(parameter_set *set);

/* Brings the device's table up to date, and points a step's arguments at it. */
hst_status hst_parameters_bind(parameter_set *set, step_args *args);

#endif
