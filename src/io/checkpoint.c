/* Checkpoints: a trainer's or an optimizer's state in one safetensors file. See docs/files.md. */
#include "io/safetensors.h"

#include <errno.h>
#include <halfstep/io.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <xxhash.h>

#define FORMAT "halfstep checkpoint"
#define VERSION "1"
/* Every header opens with these words, and then the checksum of all that follows it. */
#define OPENING "{\"__metadata__\":{\"checksum\":\""
enum {
    CHECKSUM_START = LENGTH_BYTES + sizeof OPENING - 1,
    CHECKSUM_END = CHECKSUM_START + 16,
    PIECE_BYTES = 8 << 20
};

typedef struct {
    char digits[CHECKSUM_END - CHECKSUM_START + 1];
} checksum;

static checksum checksum_of(const char *bytes, size_t size) {
    checksum sum;
    snprintf(sum.digits, sizeof sum.digits, "%016" PRIx64,
             (uint64_t)XXH3_64bits(bytes + CHECKSUM_END, size - CHECKSUM_END));
    return sum;
}

/* One of the two is set. */
typedef struct {
    hst_trainer *trainer;
    hst_optimizer *optimizer;
} owner;

static hst_status visit_state(owner of, hst_state_fn visit, void *user) {
    return of.trainer ? hst_trainer_visit_state(of.trainer, visit, user)
                      : hst_optimizer_visit_state(of.optimizer, visit, user);
}

/* ---- Saving */

typedef struct {
    owner owner;
    json_t *tensors;
    char *header, *piece;
    int64_t data_start, size;
    const output_file *file;
} writer;

static hst_status list_vector(void *tensors, const char *name, hst_array x) {
    return hst_safetensors_list(tensors, name, x);
}

static hst_status write_vector(void *user, const char *name, hst_array x) {
    const writer *w = user;
    const int64_t size = (int64_t)hst_dtype_size(x.dtype),
                  start = w->data_start + hst_safetensors_offset(w->tensors, name);
    for (int64_t done = 0; done < x.columns; done += PIECE_BYTES / size) {
        hst_array piece = x;
        piece.data = (char *)x.data + done * size;
        piece.columns =
            x.columns - done < PIECE_BYTES / size ? x.columns - done : PIECE_BYTES / size;
        HST_TRY(hst_array_read(piece, w->piece));
        HST_TRY(hst_write_at(w->file, w->piece, piece.columns * size, start + done * size));
    }
    return HST_OK;
}

static hst_status write_checkpoint(void *user, const output_file *file) {
    writer *w = user;
    const int64_t length = w->data_start - LENGTH_BYTES, used = (int64_t)strlen(w->header);
    w->file = file;
    HST_TRY(hst_write_at(file, &length, LENGTH_BYTES, 0));
    HST_TRY(hst_write_at(file, w->header, used, LENGTH_BYTES));
    HST_TRY(hst_write_at(file, "        ", length - used, LENGTH_BYTES + used));
    HST_TRY(visit_state(w->owner, write_vector, w));

    void *bytes = mmap(NULL, w->size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (bytes == MAP_FAILED)
        return hst_fail(HST_IO_ERROR, "cannot read %s back: %s", file->path, strerror(errno));
    const checksum sum = checksum_of(bytes, w->size);
    munmap(bytes, w->size);
    return hst_write_at(file, sum.digits, strlen(sum.digits), CHECKSUM_START);
}

static hst_status prepare_header(writer *w, const char *policy, const char *notes) {
    HST_TRY(visit_state(w->owner, list_vector, w->tensors));
    const int64_t data_bytes = hst_safetensors_place(w->tensors);
    json_t *header =
        json_pack("{s{ss ss ss ss* ss}}", "__metadata__", "checksum", "0000000000000000", "format",
                  FORMAT, "version", VERSION, "policy", policy, "notes", notes ? notes : "");
    if (json_object_update(header, w->tensors) == 0) w->header = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    if (!w->header || !w->piece)
        return hst_fail(HST_INVALID, "cannot save: the notes are not UTF-8, or memory ran out");
    w->data_start = LENGTH_BYTES + ((int64_t)strlen(w->header) + 7) / 8 * 8;
    w->size = w->data_start + data_bytes;
    if (w->data_start <= LONGEST_HEADER) return HST_OK;
    return hst_fail(HST_INVALID, "cannot save: the names and notes take over %d bytes",
                    LONGEST_HEADER);
}

static hst_status save(owner of, const char *policy, const char *path, const char *notes) {
    writer w = {of, json_object(), .piece = malloc(PIECE_BYTES)};
    hst_status status = prepare_header(&w, policy, notes);
    if (status == HST_OK) status = hst_replace_file(path, write_checkpoint, &w);
    json_decref(w.tensors);
    free(w.header);
    free(w.piece);
    return status;
}

hst_status hst_checkpoint_save(hst_trainer *trainer, const char *path, const char *notes) {
    char *policy = hst_policy_to_json(hst_trainer_policy(trainer));
    const hst_status status =
        policy ? save((owner){trainer}, policy, path, notes) : hst_error_status();
    free(policy);
    return status;
}

hst_status hst_optimizer_save(hst_optimizer *optimizer, const char *path, const char *notes) {
    return save((owner){.optimizer = optimizer}, NULL, path, notes);
}

/* ---- Loading */

static const char *setting(const safetensors *file, const char *key) {
    const char *value = json_string_value(json_object_get(file->metadata, key));
    return value ? value : "";
}

static hst_status open_checkpoint(safetensors *file, const char *path) {
    HST_TRY(hst_safetensors_open(file, path));
    if (strcmp(setting(file, "format"), FORMAT) != 0)
        return hst_fail(HST_INVALID, "%s is not a halfstep checkpoint", path);
    if (strcmp(setting(file, "version"), VERSION) != 0)
        return hst_fail(HST_INVALID,
                        "%s is in version \"%s\" of the format, and this halfstep reads " VERSION,
                        path, setting(file, "version"));
    if (strcmp(setting(file, "checksum"), checksum_of(file->bytes, file->size).digits) != 0)
        return hst_fail(HST_INVALID, "%s is damaged: its checksum does not match", path);
    return HST_OK;
}

static hst_status read_policy(const safetensors *file, hst_policy *policy) {
    if (!*setting(file, "policy"))
        return hst_fail(HST_INVALID, "%s is an optimizer's checkpoint, with no policy", file->path);
    return hst_policy_from_json(setting(file, "policy"), policy);
}

/* These are there only in the middle of an accumulation. */
static bool is_accumulated(const char *name) {
    return strncmp(name, "sums/", 5) == 0 || strncmp(name, "has_sums/", 9) == 0;
}

static hst_status find_match(const safetensors *file, const char *name, hst_array x,
                             hst_array *stored) {
    *stored = hst_safetensors_find(file, name);
    if (!stored->data)
        return hst_fail(HST_INVALID, "%s does not fit: it has no \"%s\"", file->path, name);
    if (stored->dtype == x.dtype && stored->columns == x.columns) return HST_OK;
    return hst_fail(HST_INVALID,
                    "%s does not fit: its \"%s\" is %" PRId64 " of %s, not %" PRId64 " of %s",
                    file->path, name, stored->columns, hst_dtype_name(stored->dtype), x.columns,
                    hst_dtype_name(x.dtype));
}

typedef struct {
    const safetensors *file;
    json_t *unmatched;
} checker;

static hst_status check_vector(void *user, const char *name, hst_array x) {
    const checker *c = user;
    hst_array stored;
    if (is_accumulated(name)) return HST_OK;
    HST_TRY(find_match(c->file, name, x, &stored));
    json_object_del(c->unmatched, name);
    if (strcmp(name, "optimizer/kind") != 0 ||
        memcmp(x.data, stored.data, x.columns * sizeof(double)) == 0)
        return HST_OK;
    return hst_fail(HST_INVALID,
                    "%s does not fit: it is of another algorithm, or of other storages",
                    c->file->path);
}

static hst_status check_fit(owner of, const safetensors *file) {
    checker c = {file, json_copy(file->tensors)};
    hst_status status = c.unmatched ? visit_state(of, check_vector, &c)
                                    : hst_fail(HST_OUT_OF_MEMORY, "out of memory");
    const char *name;
    json_t *json;
    json_object_foreach (c.unmatched, name, json)
        if (status == HST_OK && !is_accumulated(name))
            status = hst_fail(HST_INVALID, "%s does not fit: nothing here takes its \"%s\"",
                              file->path, name);
    json_decref(c.unmatched);
    return status;
}

static hst_status load_vector(void *file, const char *name, hst_array x) {
    hst_array stored;
    HST_TRY(find_match(file, name, x, &stored));
    return hst_array_write(x, stored.data);
}

static hst_status load_from(owner of, safetensors *file) {
    hst_policy policy;
    if (of.trainer) HST_TRY(read_policy(file, &policy));
    HST_TRY(check_fit(of, file));
    if (of.trainer) HST_TRY(hst_trainer_set_policy(of.trainer, &policy));
    return visit_state(of, load_vector, file);
}

static hst_status load(owner of, const char *path) {
    safetensors file;
    hst_status status = open_checkpoint(&file, path);
    if (status == HST_OK) status = load_from(of, &file);
    hst_safetensors_close(&file);
    return status;
}

hst_status hst_checkpoint_load(hst_trainer *trainer, const char *path) {
    return load((owner){trainer}, path);
}
hst_status hst_optimizer_load(hst_optimizer *optimizer, const char *path) {
    return load((owner){.optimizer = optimizer}, path);
}

hst_status hst_checkpoint_peek(const char *path, hst_policy *policy, char **notes) {
    safetensors file;
    hst_status status = open_checkpoint(&file, path);
    if (status == HST_OK && policy) status = read_policy(&file, policy);
    if (status == HST_OK && notes && !(*notes = strdup(setting(&file, "notes"))))
        status = hst_fail(HST_OUT_OF_MEMORY, "out of memory");
    hst_safetensors_close(&file);
    return status;
}
