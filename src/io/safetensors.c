#include "io/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const dtype_names[HST_DTYPE_COUNT] = {
    [HST_FP32] = "F32",     [HST_FP16] = "F16", [HST_BF16] = "BF16", [HST_E4M3] = "F8_E4M3",
    [HST_E5M2] = "F8_E5M2", [HST_FP64] = "F64", [HST_U8] = "U8",     [HST_I32] = "I32",
    [HST_U32] = "U32",      [HST_I64] = "I64",
};

typedef struct {
    hst_dtype dtype;
    json_int_t count, start, end;
} entry;

static bool read_entry(const json_t *json, entry *e) {
    const char *dtype;
    json_t *shape, *dim;
    size_t axis;
    *e = (entry){.count = 1};
    if (json_unpack((json_t *)json, "{ss so s[II!]}", "dtype", &dtype, "shape", &shape,
                    "data_offsets", &e->start, &e->end) != 0 ||
        !json_is_array(shape) || hst_dtype_parse(dtype, &e->dtype) != HST_OK)
        return false;
    json_array_foreach (shape, axis, dim)
        if (!json_is_integer(dim) || json_integer_value(dim) < 0 ||
            __builtin_mul_overflow(e->count, json_integer_value(dim), &e->count))
            return false;
    return e->start >= 0 && e->end >= e->start;
}

static hst_status damaged(const safetensors *file, const char *problem, const char *name) {
    return hst_fail(HST_INVALID, "%s is not a whole safetensors file: %s%s", file->path, problem,
                    name);
}

static hst_status check_tensors(const safetensors *file) {
    const char *name;
    json_t *json;
    json_object_foreach (file->tensors, name, json) {
        entry e;
        json_int_t bytes;
        if (!read_entry(json, &e)) return damaged(file, "a bad dtype, shape or offsets in ", name);
        if (__builtin_mul_overflow(e.count, hst_dtype_size(e.dtype), &bytes) ||
            bytes != e.end - e.start)
            return damaged(file, "the shape and the offsets disagree in ", name);
        if ((size_t)e.end > file->size - file->data_start)
            return damaged(file, "it is cut off before the end of ", name);
    }
    return HST_OK;
}

static hst_status read_header(safetensors *file) {
    uint64_t length;
    memcpy(&length, file->bytes, sizeof length);
    if (length > LONGEST_HEADER || length > file->size - LENGTH_BYTES)
        return damaged(file, "its header's length is impossible", "");
    file->data_start = LENGTH_BYTES + length;
    json_error_t error;
    file->tensors = json_loadb(file->bytes + LENGTH_BYTES, length, JSON_REJECT_DUPLICATES, &error);
    if (!json_is_object(file->tensors))
        return damaged(file, "its header is not a JSON object: ", error.text);
    file->metadata = json_incref(json_object_get(file->tensors, "__metadata__"));
    json_object_del(file->tensors, "__metadata__");
    return check_tensors(file);
}

hst_status hst_safetensors_open(safetensors *file, const char *path) {
    *file = (safetensors){path};
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return hst_fail(HST_IO_ERROR, "cannot open %s: %s", path, strerror(errno));
    struct stat facts;
    const bool has_length =
        fstat(descriptor, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_size >= LENGTH_BYTES;
    void *bytes =
        has_length ? mmap(NULL, facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
    const int error = errno;
    close(descriptor);
    if (!has_length) return damaged(file, "it is empty, or not a file", "");
    if (bytes == MAP_FAILED)
        return hst_fail(HST_IO_ERROR, "cannot read %s: %s", path, strerror(error));
    file->bytes = bytes, file->size = facts.st_size;
    return read_header(file);
}

void hst_safetensors_close(safetensors *file) {
    json_decref(file->tensors);
    json_decref(file->metadata);
    if (file->bytes) munmap((void *)file->bytes, file->size);
}

hst_array hst_safetensors_find(const safetensors *file, const char *name) {
    const json_t *json = json_object_get(file->tensors, name);
    entry e;
    return json && read_entry(json, &e)
               ? hst_vector(file->bytes + file->data_start + e.start, e.dtype, e.count)
               : (hst_array){0};
}

hst_status hst_safetensors_list(json_t *tensors, const char *name, hst_array vector) {
    json_t *json = json_pack("{ss s[I] s[ii]}", "dtype", dtype_names[vector.dtype], "shape",
                             (json_int_t)vector.columns, "data_offsets", 0, 0);
    return json_object_set_new(tensors, name, json) == 0
               ? HST_OK
               : hst_fail(HST_INVALID,
                          "cannot store \"%s\": its name is not UTF-8, or memory ran out", name);
}

/* The widest dtypes go first, so that every tensor is aligned. */
int64_t hst_safetensors_place(json_t *tensors) {
    int64_t end = 0;
    for (int64_t size = 8; size > 0; size /= 2) {
        const char *name;
        json_t *json;
        json_object_foreach (tensors, name, json) {
            entry e;
            if (!read_entry(json, &e) || (int64_t)hst_dtype_size(e.dtype) != size) continue;
            json_t *offsets = json_object_get(json, "data_offsets");
            json_integer_set(json_array_get(offsets, 0), end);
            json_integer_set(json_array_get(offsets, 1), end += e.count * size);
        }
    }
    return end;
}

int64_t hst_safetensors_offset(const json_t *tensors, const char *name) {
    entry e;
    read_entry(json_object_get(tensors, name), &e);
    return e.start;
}
