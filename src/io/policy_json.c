/* Policies as JSON. docs/files.md has the format. */
#include "io/files.h"

#include <halfstep/io.h>
#include <math.h>
#include <string.h>

enum { POLICY_VERSION = 1 };

static const char *const levels[] = {"O0", "O1", "O2", "O3", NULL};
static const char *const weight_storages[] = {"fp32", "master", "split", "stochastic", NULL};
static const char *const moment_storages[] = {"fp32", "bf16", "8bit", NULL};
static const char *const strategies[] = {"fixed", "dynamic", "adaptive", NULL};
static const char *const op_classes[] = {"input", "reduced", "fp32", NULL};

typedef enum { DTYPE, CHOICE, FLAG, REAL, WHOLE } field_kind;

typedef struct {
    const char *section, *key; /* no section: at the top */
    field_kind kind;
    size_t offset;
    const char *const *choices;
} field;

#define TOP(key, kind, choices)                                                                    \
    { NULL, #key, kind, offsetof(hst_policy, key), choices }
#define SCALER(key, kind, choices)                                                                 \
    { "scaler", #key, kind, offsetof(hst_policy, scaler.key), choices }

static const field fields[] = {
    TOP(forward, DTYPE, NULL),
    TOP(backward, DTYPE, NULL),
    TOP(parameters, DTYPE, NULL),
    TOP(weights, CHOICE, weight_storages),
    TOP(moments, CHOICE, moment_storages),
    TOP(fp32_sums, FLAG, NULL),
    TOP(max_grad_value, REAL, NULL),
    TOP(max_grad_norm, REAL, NULL),
    SCALER(strategy, CHOICE, strategies),
    SCALER(initial_scale, REAL, NULL),
    SCALER(min_scale, REAL, NULL),
    SCALER(max_scale, REAL, NULL),
    SCALER(growth, REAL, NULL),
    SCALER(backoff, REAL, NULL),
    SCALER(growth_interval, WHOLE, NULL),
    SCALER(hysteresis, WHOLE, NULL),
    SCALER(patience, WHOLE, NULL),
    SCALER(target_norm, REAL, NULL),
    SCALER(rate, REAL, NULL),
    {0},
};

static hst_status refuse_value(const char *key, const json_t *value, const char *wanted) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);
    hst_fail(HST_INVALID, "\"%s\" is %.80s, but must be %s", key, text ? text : "wrong", wanted);
    free(text);
    return HST_INVALID;
}

static hst_status read_choice(const char *key, const json_t *value, const char *const *choices,
                              int *index) {
    char wanted[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (json_is_string(value) && strcasecmp(json_string_value(value), choices[i]) == 0) {
            *index = i;
            return HST_OK;
        }
        snprintf(wanted + strlen(wanted), sizeof wanted - strlen(wanted), "%s%s",
                 !i               ? ""
                 : choices[i + 1] ? ", "
                                  : " or ",
                 choices[i]);
    }
    return refuse_value(key, value, wanted);
}

static hst_status read_dtype(const char *key, const json_t *value, hst_dtype *dtype) {
    if (json_is_string(value) && hst_dtype_parse(json_string_value(value), dtype) == HST_OK)
        return HST_OK;
    return refuse_value(key, value, "fp32, bf16 or fp16");
}

static hst_status read_field(const field *f, const json_t *value, hst_policy *policy) {
    void *to = (char *)policy + f->offset;
    const double number = json_number_value(value);
    if (f->kind == DTYPE) return read_dtype(f->key, value, to);
    if (f->kind == CHOICE) return read_choice(f->key, value, f->choices, to);
    if (f->kind == FLAG && json_is_boolean(value))
        *(bool *)to = json_is_true(value);
    else if (f->kind == REAL && json_is_number(value))
        *(float *)to = (float)number;
    else if (f->kind == WHOLE && json_is_number(value) && number == trunc(number) &&
             fabs(number) <= INT32_MAX)
        *(int *)to = (int)number;
    else
        return refuse_value(f->key, value,
                            f->kind == FLAG   ? "true or false"
                            : f->kind == REAL ? "a number"
                                              : "a whole number");
    return HST_OK;
}

static hst_status read_entry(const char *section, const char *key, const json_t *value,
                             hst_policy *policy) {
    if (section && strcmp(section, "ops") == 0) {
        int op_class = 0;
        HST_TRY(read_choice(key, value, op_classes, &op_class));
        return hst_policy_set_op(policy, key, op_class);
    }
    if (section && strcmp(section, "layers") == 0) {
        hst_dtype dtype = HST_FP32;
        HST_TRY(read_dtype(key, value, &dtype));
        return hst_policy_set_layer(policy, key, dtype);
    }
    for (const field *f = fields; f->key; f++)
        if (strcmp(f->key, key) == 0 &&
            strcmp(f->section ? f->section : "", section ? section : "") == 0)
            return read_field(f, value, policy);
    return hst_fail(HST_INVALID, "unknown key \"%s%s%s\"", section ? section : "",
                    section ? "." : "", key);
}

/* The level and the forward dtype give every other key its default. */
static hst_status read_defaults(const json_t *root, hst_policy *policy) {
    const json_t *version = json_object_get(root, "version"),
                 *level = json_object_get(root, "level");
    const json_t *forward = json_object_get(root, "forward");
    if (version && json_number_value(version) != POLICY_VERSION)
        return refuse_value("version", version, "1, the newest that this halfstep reads");
    hst_dtype dtype = HST_FP32;
    if (forward) HST_TRY(read_dtype("forward", forward, &dtype));
    int index = dtype == HST_FP32 ? HST_O0 : HST_O1;
    if (level) HST_TRY(read_choice("level", level, levels, &index));
    if ((index == HST_O0) != (dtype == HST_FP32))
        return hst_fail(HST_INVALID, "level %s needs \"forward\" to be %s", levels[index],
                        index ? "bf16 or fp16" : "fp32");
    *policy = hst_policy_at(index, dtype);
    return HST_OK;
}

static hst_status read_policy(json_t *root, hst_policy *policy) {
    if (!json_is_object(root)) return hst_fail(HST_INVALID, "a policy is a JSON object");
    HST_TRY(read_defaults(root, policy));
    const char *key, *inner_key;
    json_t *value, *inner;
    json_object_foreach (root, key, value) {
        if (strcmp(key, "version") == 0 || strcmp(key, "level") == 0) continue;
        const bool is_section =
            strcmp(key, "scaler") == 0 || strcmp(key, "ops") == 0 || strcmp(key, "layers") == 0;
        if (is_section && !json_is_object(value)) return refuse_value(key, value, "an object");
        if (!is_section) HST_TRY(read_entry(NULL, key, value, policy));
        json_object_foreach (value, inner_key, inner)
            HST_TRY(read_entry(key, inner_key, inner, policy));
    }
    return hst_policy_check(policy);
}

hst_status hst_policy_from_json(const char *json, hst_policy *policy) {
    json_error_t error;
    json_t *root = json_loads(json, JSON_REJECT_DUPLICATES, &error);
    if (!root) return hst_fail(HST_INVALID, "line %d: %s", error.line, error.text);
    hst_policy read;
    const hst_status status = read_policy(root, &read);
    json_decref(root);
    if (status == HST_OK) *policy = read;
    return status;
}

hst_status hst_policy_set(hst_policy *policy, const char *key, const char *value) {
    if (strcmp(key, "forward") == 0)
        return hst_fail(HST_INVALID,
                        "\"forward\" gives other keys their defaults: start from hst_policy_at");
    char section[16] = "";
    const char *dot = strchr(key, '.');
    if (dot) snprintf(section, sizeof section, "%.*s", (int)(dot - key), key);
    json_t *parsed = json_loads(value, JSON_DECODE_ANY, NULL);
    if (!parsed) parsed = json_string(value);
    const hst_status status = read_entry(dot ? section : NULL, dot ? dot + 1 : key, parsed, policy);
    json_decref(parsed);
    return status;
}

static json_t *field_value(const field *f, const hst_policy *policy) {
    const void *from = (const char *)policy + f->offset;
    switch (f->kind) {
    case DTYPE: return json_string(hst_dtype_name(*(const hst_dtype *)from));
    case CHOICE: return json_string(f->choices[*(const int *)from]);
    case FLAG: return json_boolean(*(const bool *)from);
    case REAL: return json_real(*(const float *)from);
    default: return json_integer(*(const int *)from);
    }
}

char *hst_policy_to_json(const hst_policy *policy) {
    if (hst_policy_check(policy) != HST_OK) return NULL;
    json_t *root = json_pack("{si}", "version", POLICY_VERSION), *scaler = json_object(),
           *ops = json_object(), *layers = json_object();
    int failures = 0;
    for (const field *f = fields; f->key; f++)
        failures += json_object_set_new(f->section ? scaler : root, f->key, field_value(f, policy));
    for (int i = 0; hst_op_name(i); i++)
        failures += json_object_set_new(ops, hst_op_name(i),
                                        json_string(op_classes[policy->op_classes[i] % 3]));
    for (int i = 0; i < policy->layer_count; i++)
        failures += json_object_set_new(layers, policy->layers[i].name,
                                        json_string(hst_dtype_name(policy->layers[i].dtype)));
    failures += json_object_set_new(root, "scaler", scaler);
    failures += json_object_set_new(root, "ops", ops);
    failures += json_object_set_new(root, "layers", layers);
    char *text = failures ? NULL : json_dumps(root, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    json_decref(root);
    if (!text)
        hst_fail(
            HST_INVALID,
            "cannot write the policy: a name or a number has no form in JSON, or memory ran out");
    return text;
}

hst_status hst_policy_load(const char *path, hst_policy *policy) {
    char *text = NULL;
    int64_t length;
    hst_status status = hst_read_text(path, &text, &length);
    if (status == HST_OK && hst_policy_from_json(text, policy) != HST_OK)
        status = hst_fail(hst_error_status(), "%s: %s", path, hst_error_message());
    free(text);
    return status;
}

static hst_status write_line(void *text, const output_file *file) {
    HST_TRY(hst_write_at(file, text, strlen(text), 0));
    return hst_write_at(file, "\n", 1, (int64_t)strlen(text));
}

hst_status hst_policy_save(const char *path, const hst_policy *policy) {
    char *text = hst_policy_to_json(policy);
    const hst_status status = text ? hst_replace_file(path, write_line, text) : hst_error_status();
    free(text);
    return status;
}
