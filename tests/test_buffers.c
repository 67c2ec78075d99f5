/* The optimizer on the host's own buffers, and its checkpoints. */
#include "harness.h"

#include <unistd.h>

static hst_step_report report;

static hst_optimizer_options sgd(void) {
    return (hst_optimizer_options){HST_SGD, {.learning_rate = 1}};
}

static hst_status overflow_elsewhere(void *user, double *squares, int64_t count) {
    (void)user;
    squares[count - 1] = INFINITY;
    return HST_OK;
}

TEST(buffers_are_checked_and_reduced) {
    hst_optimizer_options options = hst_optimizer_defaults();
    options.group.beta2 = 1;
    assert_null(hst_optimizer_new(device, NULL, &options));
    assert_string_equal(hst_error_message(), "beta2 is 1, but must be in [0, 1)");

    options = hst_optimizer_defaults();
    options.reduce = overflow_elsewhere;
    hst_optimizer *optimizer = hst_optimizer_new(device, NULL, &options);
    float w[8] = {1}, g[8] = {1};
    FAILS(hst_step(optimizer, &report), "no parameters");
    OK(hst_optimizer_add(optimizer, "a", &(hst_buffers){4, w, .gradients = g}));
    FAILS(hst_optimizer_add(optimizer, "a", &(hst_buffers){4, w + 4}), "already a parameter \"a\"");
    FAILS(hst_optimizer_add(optimizer, "b", &(hst_buffers){4, w + 3}),
          "\"b\" overlap those of \"a\"");
    FAILS(hst_optimizer_add(optimizer, "b", &(hst_buffers){0, w + 4}), "a count outside");
    FAILS(hst_optimizer_add(optimizer, "b", &(hst_buffers){4, w + 4, .group = 2}),
          "a group that does not exist");
    FAILS(hst_optimizer_set_gradients(optimizer, "c", g, HST_FP32), "no parameter \"c\"");
    OK(hst_step(optimizer, &report));
    assert_int_equal(report.outcome, HST_STEP_SKIPPED);
    EXACTLY(w[0], 1);
    hst_optimizer_free(optimizer);
}

TEST(pointers_rebind_and_gradients_come_in_any_dtype_or_not_at_all) {
    const hst_optimizer_options options = sgd();
    hst_optimizer *optimizer = hst_optimizer_new(device, NULL, &options);
    float w[3] = {1, 1, 8};
    const uint16_t half = 0x3800;
    OK(hst_optimizer_add(optimizer, "a", &(hst_buffers){1, w}));
    OK(hst_optimizer_add(optimizer, "b", &(hst_buffers){1, w + 1}));
    FAILS(hst_optimizer_rebind(optimizer, "a", &(hst_buffers){1, w + 1}), "overlap");
    OK(hst_optimizer_rebind(optimizer, "a",
                            &(hst_buffers){1, w + 2, .gradients = &half, HST_FP16}));
    OK(hst_optimizer_add(optimizer, "c", &(hst_buffers){1, w}));
    OK(hst_step(optimizer, &report));
    assert_true(w[0] == 1 && w[1] == 1 && w[2] == 7.5F);
    hst_optimizer_free(optimizer);
}

static char path[] = "/tmp/halfstep-test-XXXXXX";

static int make_file(void **state) {
    (void)state;
    return close(mkstemp(path));
}

static int remove_file(void **state) {
    (void)state;
    return unlink(path);
}

TEST(a_half_filled_accumulation_is_saved_and_clipped_as_a_sum) {
    hst_policy policy = hst_policy_for(HST_FP16);
    policy.scaler.initial_scale = 1024;
    policy.max_grad_norm = 1;
    hst_optimizer_options options = sgd();
    options.sums_micro_batches = true;
    float w = 1, g = 3 * 1024;
    hst_optimizer *first = hst_optimizer_new(device, &policy, &options);
    OK(hst_optimizer_add(first, "w", &(hst_buffers){1, &w, .gradients = &g}));
    OK(hst_optimizer_accumulate(first, 1));
    OK(hst_optimizer_save(first, path, NULL));
    hst_optimizer_free(first);

    options = sgd();
    w = 77, g = -2.5F * 1024;
    hst_optimizer *second = hst_optimizer_new(device, NULL, &options);
    OK(hst_optimizer_add(second, "w", &(hst_buffers){1, &w, .gradients = &g}));
    OK(hst_optimizer_load(second, path));
    OK(hst_optimizer_accumulate(second, 1));
    OK(hst_step(second, &report));
    assert_true(report.grad_norm == 0.5 && w == 0.5F);
    hst_optimizer_free(second);
}

static hst_status find_square(void *value, const char *name, hst_array array) {
    return strcmp(name, "square/w") == 0 ? hst_array_read(array, value) : HST_OK;
}

static hst_optimizer *adam_on(uint16_t *weight, const float *gradient, const char *name) {
    hst_optimizer_options options = hst_optimizer_defaults();
    options.group.beta2 = 0;
    hst_optimizer *optimizer = hst_optimizer_new(device, NULL, &options);
    OK(hst_optimizer_add(optimizer, name, &(hst_buffers){1, weight, HST_FP16, gradient}));
    return optimizer;
}

TEST(a_master_and_a_tiny_moment_come_back_bit_for_bit) {
    uint16_t weights[2] = {0};
    float master = 1 + 0x1p-20F, square = 0;
    hst_optimizer *saved = adam_on(weights, &(float){0x1p-15F}, "w"),
                  *loaded = adam_on(weights + 1, NULL, "w");
    OK(hst_step(saved, &report));
    OK(hst_optimizer_set_master(saved, "w", &master, 1));
    OK(hst_optimizer_save(saved, path, "epoch 3"));
    OK(hst_optimizer_load(loaded, path));
    OK(hst_optimizer_get_master(loaded, "w", &master, 1));
    OK(hst_optimizer_visit_state(loaded, find_square, &square));
    assert_true(weights[1] == 0x3C00 && master == 1 + 0x1p-20F && square == 0x1p-30F);

    char *notes = NULL;
    OK(hst_checkpoint_peek(path, NULL, &notes));
    assert_string_equal(notes, "epoch 3");
    free(notes);
    hst_optimizer_free(saved);
    hst_optimizer_free(loaded);
}

TEST(a_file_that_is_damaged_or_does_not_fit_changes_nothing) {
    uint16_t weights[2] = {0x3C00, 0x4000};
    hst_optimizer *saved = adam_on(weights, NULL, "w"), *other = adam_on(weights + 1, NULL, "v");
    OK(hst_optimizer_save(saved, path, NULL));
    FAILS(hst_optimizer_load(other, path), "does not fit: it has no \"seed/v\"");
    OK(hst_optimizer_remove(other, "v"));
    FAILS(hst_optimizer_load(other, path), "nothing here takes its");
    OK(hst_optimizer_add(other, "w", &(hst_buffers){1, weights + 1, HST_FP16}));

    /* A bit of every byte in turn, and then every shorter length. */
    FILE *file = fopen(path, "r+b");
    assert_non_null(file);
    unsigned char bytes[4096];
    const long size = (long)fread(bytes, 1, sizeof bytes, file);
    for (long i = 0; i < size; i++) {
        assert_int_equal(pwrite(fileno(file), &(unsigned char){bytes[i] ^ 1 << i % 8}, 1, i), 1);
        assert_int_equal(hst_optimizer_load(other, path), HST_INVALID);
        assert_int_equal(pwrite(fileno(file), bytes + i, 1, i), 1);
    }
    for (long length = size - 1; length >= 0; length--) {
        assert_int_equal(ftruncate(fileno(file), length), 0);
        FAILS(hst_optimizer_load(other, path), "not a whole safetensors file");
    }
    fclose(file);
    assert_int_equal(weights[1], 0x4000);
    hst_optimizer_free(saved);
    hst_optimizer_free(other);
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    target = hst_device_defaults(); /* these buffers are the host's */
    const struct CMUnitTest tests[] = {
        CASE(buffers_are_checked_and_reduced),
        CASE(pointers_rebind_and_gradients_come_in_any_dtype_or_not_at_all),
        CASE(a_half_filled_accumulation_is_saved_and_clipped_as_a_sum),
        CASE(a_master_and_a_tiny_moment_come_back_bit_for_bit),
        CASE(a_file_that_is_damaged_or_does_not_fit_changes_nothing),
    };
    return cmocka_run_group_tests(tests, make_file, remove_file);
}
