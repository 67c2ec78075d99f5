/* The scaler, clipping and AdamW, driven through a trainer so that it runs on any device. */
#include "harness.h"

/* The loss is weights . gradients, so its gradient is the latter. */
static hst_tensor *weights, *gradients;
static hst_trainer *trainer;
static hst_step_report report;

static hst_tensor *dot(void *user) {
    (void)user;
    return hst_sum(hst_mul(hst_to(weights, HST_FP32), gradients), 0);
}

static void start(hst_trainer_options options, hst_dtype dtype, int64_t count) {
    weights = hst_parameter("w", hst_full(context, dtype, HST_SHAPE(count), 1));
    gradients = hst_full(context, HST_FP32, HST_SHAPE(count), 0);
    options.capture = true;
    trainer = hst_trainer_new(context, &options);
    OK(hst_trainer_add(trainer, weights, HST_NO_DECAY));
}

static void step_with(const float *values) {
    OK(hst_write(gradients, HST_FP32, values, hst_count_of(gradients)));
    OK(hst_train_step(trainer, dot, NULL, &report));
}

static void step(float gradient) { step_with(&gradient); }

static int finish(void **state) {
    hst_trainer_free(trainer);
    trainer = NULL;
    return close_context(state);
}

TEST(the_scale_backs_off_and_grows) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.policy.scaler.growth_interval = 2;
    start(options, HST_FP32, 1);
    const float script[] = {1, INFINITY, 1, 1, 1, NAN, NAN, 1, 1, 1};
    const float scales[] = {64, 64, 32, 32, 64, 64, 32, 16, 16, 32};
    for (int i = 0; i < COUNT_OF(script); i++) {
        step(script[i]);
        EXACTLY(report.scale, scales[i] * 1024);
        assert_int_equal(report.outcome, script[i] == 1 ? HST_STEP_APPLIED : HST_STEP_SKIPPED);
    }
    assert_int_equal(report.skipped_steps, 3);
}

TEST(hysteresis_forgives_a_lone_overflow) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.policy.scaler.hysteresis = 2;
    start(options, HST_FP32, 1);
    const float script[] = {NAN, 1, NAN, NAN, 1};
    for (int i = 0; i < COUNT_OF(script); i++) {
        step(script[i]);
        EXACTLY(report.scale, i < 4 ? 65536 : 32768);
    }
}

TEST(the_scale_stays_under_its_ceiling) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.policy.scaler.growth_interval = 1;
    start(options, HST_FP32, 1);
    for (int i = 0; i < 200; i++) step(0);
    EXACTLY(report.scale, 0x1p32);
}

TEST(endless_overflow_is_a_stall_that_changes_no_weight) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.policy.scaler.min_scale = 0x1p-4F;
    start(options, HST_FP32, 1);
    for (int i = 0; i < 2000; i++) step(NAN);
    assert_int_equal(report.outcome, HST_STEP_STALLED);
    EXACTLY(report.scale, 0x1p-4);
    EXACTLY(value_of(weights), 1);
}

TEST(a_skipped_step_moves_neither_moments_nor_schedule) {
    hst_trainer_options options = hst_trainer_defaults(HST_BF16);
    options.optimizer.learning_rate = 0.5F;
    options.optimizer.schedule.warmup_steps = 2;
    start(options, HST_FP32, 1);
    step(INFINITY);
    assert_int_equal(report.outcome, HST_STEP_SKIPPED);
    assert_string_equal(report.culprit, "w");
    step(3);
    assert_null(report.culprit);
    assert_int_equal(report.applied_steps, 1);
    NEAR(value_of(weights), 0.75, 1e-6); /* Adam's first update is the rate itself */
}

/* With no momentum and a large epsilon, Adam is SGD at the rate over epsilon. */
static hst_trainer_options like_sgd(float rate) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP32);
    options.optimizer.beta1 = 0;
    options.optimizer.epsilon = 0x1p40F;
    options.optimizer.learning_rate = rate * 0x1p40F;
    return options;
}

TEST(clipping_holds_at_any_magnitude) {
    hst_trainer_options options = like_sgd(1);
    options.policy.max_grad_norm = 1;
    start(options, HST_FP32, 2);
    const float sizes[] = {100, 1e19F, 5e37F, 1e-24F, 0};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        float after[2];
        OK(hst_write(weights, HST_FP32, (float[]){0, 0}, 2));
        step_with((float[]){3 * sizes[i], 4 * sizes[i]});
        OK(hst_read(weights, HST_FP32, after, 2));
        NEAR(report.grad_norm, 5.0 * sizes[i], 1e-6);
        NEAR(after[0], -fmin(0.6, 3.0 * sizes[i]), 1e-6);
        NEAR(after[1], -fmin(0.8, 4.0 * sizes[i]), 1e-6);
    }
}

TEST(an_overflow_in_the_last_element_is_seen) {
    enum { COUNT = 3 * 4096 + 5 };
    static float values[COUNT] = {[COUNT - 1] = -INFINITY};
    start(hst_trainer_defaults(HST_BF16), HST_BF16, COUNT);
    step_with(values);
    assert_int_equal(report.outcome, HST_STEP_SKIPPED);
}

TEST(a_zero_gradient_leaves_an_fp16_weight_alone) {
    start(hst_trainer_defaults(HST_FP32), HST_FP16, 1);
    step(0);
    EXACTLY(value_of(weights), 1);
}

TEST(a_master_keeps_updates_too_small_for_bf16) {
    start(like_sgd(0x1p-10F), HST_BF16, 1);
    for (int i = 0; i < 256; i++) step(1);
    EXACTLY(value_of(weights), 0.75);
}

TEST(training_goes_on_from_an_overwritten_weight) {
    start(like_sgd(0.25F), HST_BF16, 1);
    step(1);
    OK(hst_write(weights, HST_FP32, &(float){8}, 1));
    step(1);
    EXACTLY(value_of(weights), 7.75);
}

TEST(gradients_accumulate_before_they_are_clipped) {
    hst_trainer_options options = like_sgd(1);
    options.policy.max_grad_norm = 1;
    options.policy.scaler.initial_scale = 1024;
    start(options, HST_FP32, 1);
    OK(hst_trainer_backward(trainer, hst_affine(weights, 3, 0)));
    OK(hst_trainer_backward(trainer, hst_affine(weights, -2.5F, 0)));
    OK(hst_trainer_update(trainer, &report));
    EXACTLY(report.grad_norm, 0.5);
    NEAR(value_of(weights), 0.5, 1e-6);
}

TEST(the_culprit_is_the_last_to_overflow_and_the_unreached_are_left_alone) {
    start(hst_trainer_defaults(HST_BF16), HST_FP32, 1);
    hst_tensor *later = scalar_parameter("later", HST_FP32, 1),
               *idle = scalar_parameter("idle", HST_FP32, 1);
    OK(hst_trainer_add(trainer, later, HST_DECAY));
    OK(hst_trainer_add(trainer, idle, HST_DECAY));
    OK(hst_trainer_backward(trainer, hst_affine(hst_mul(weights, later), INFINITY, 0)));
    OK(hst_trainer_update(trainer, &report));
    assert_string_equal(report.culprit, "later");
    step(1);
    assert_true(value_of(weights) < 1);
    EXACTLY(value_of(idle), 1);
}

TEST(a_step_after_a_failed_backward_pass_changes_nothing) {
    start(like_sgd(1), HST_FP32, 1);
    OK(hst_trainer_backward(trainer, hst_affine(weights, 3, 0)));
    FAILS(hst_trainer_backward(trainer, hst_sum(weights, 4)), "no axis 4");
    FAILS(hst_trainer_update(trainer, &report), "a backward pass failed");
    EXACTLY(value_of(weights), 1);
    step(0.5F);
    NEAR(value_of(weights), 0.5, 1e-6);
}

TEST(a_captured_step_follows_what_changes_around_it) {
    start(like_sgd(0.125F), HST_FP32, 1);
    for (int i = 0; i < 3; i++) step(1);
    /* A gradient from outside the step, then a step by hand, then another tensor for the batch. */
    OK(hst_trainer_backward(trainer, hst_affine(weights, 2, 0)));
    step(1);
    OK(hst_trainer_backward(trainer, hst_affine(weights, 4, 0)));
    OK(hst_trainer_update(trainer, &report));
    step(1);
    hst_tensor *old = gradients;
    gradients = hst_full(context, HST_FP32, HST_SHAPE(1), 0);
    hst_release(old);
    for (int i = 0; i < 3; i++) step(2);
    NEAR(value_of(weights), 1 - 0.125 * (3 + 3 + 4 + 1 + 6), 1e-6);
}

static hst_tensor *lookup(void *indices) {
    return hst_embedding(hst_reshape(weights, HST_SHAPE(1, 1)), indices);
}

TEST(a_bad_index_fails_the_step_and_changes_no_weight) {
    start(like_sgd(0.125F), HST_FP32, 1);
    hst_tensor *index = hst_from(context, HST_I32, HST_SHAPE(1), &(int32_t){0});
    for (int i = 0; i < 3; i++) OK(hst_train_step(trainer, lookup, index, &report));
    OK(hst_write(index, HST_I32, &(int32_t){-7}, 1));
    FAILS(hst_train_step(trainer, lookup, index, &report), "-7 is outside [0, 1)");
    NEAR(value_of(weights), 0.625, 1e-6);
}

static hst_status overflow_elsewhere(void *user, double *squares, int64_t count) {
    (void)user;
    squares[count - 1] = INFINITY;
    return HST_OK;
}

/* On a CPU device whatever the target, since these buffers are the host's. */
TEST(raw_buffers_are_checked_and_reduced) {
    hst_device *cpu = hst_device_new(NULL);
    hst_optimizer_options options = hst_optimizer_defaults();
    options.beta2 = 1;
    assert_null(hst_optimizer_new(cpu, NULL, &options));
    assert_string_equal(hst_error_message(), "beta2 is 1, but must be in [0, 1)");

    options = hst_optimizer_defaults();
    options.reduce = overflow_elsewhere;
    hst_optimizer *optimizer = hst_optimizer_new(cpu, NULL, &options);
    float w[8] = {1}, g[8] = {1};
    FAILS(hst_step(optimizer, &report), "no parameters");
    OK(hst_optimizer_add(optimizer, "a", &(hst_buffers){4, w, .gradients = g}));
    FAILS(hst_optimizer_add(optimizer, "a", &(hst_buffers){4, w + 4}), "already a parameter \"a\"");
    FAILS(hst_optimizer_add(optimizer, "b", &(hst_buffers){4, w + 3}),
          "\"b\" overlap those of \"a\"");
    FAILS(hst_optimizer_add(optimizer, "b", &(hst_buffers){0, w + 4}), "a count outside");
    FAILS(hst_optimizer_set_gradients(optimizer, 1, g, HST_FP32), "no parameter 1");
    OK(hst_step(optimizer, &report));
    assert_int_equal(report.outcome, HST_STEP_SKIPPED);
    EXACTLY(w[0], 1);
    hst_optimizer_free(optimizer);
    hst_device_free(cpu);
}

#define STEP_CASE(name) cmocka_unit_test_setup_teardown(name, open_context, finish)

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        STEP_CASE(the_scale_backs_off_and_grows),
        STEP_CASE(hysteresis_forgives_a_lone_overflow),
        STEP_CASE(the_scale_stays_under_its_ceiling),
        STEP_CASE(endless_overflow_is_a_stall_that_changes_no_weight),
        STEP_CASE(a_skipped_step_moves_neither_moments_nor_schedule),
        STEP_CASE(clipping_holds_at_any_magnitude),
        STEP_CASE(an_overflow_in_the_last_element_is_seen),
        STEP_CASE(a_zero_gradient_leaves_an_fp16_weight_alone),
        STEP_CASE(a_master_keeps_updates_too_small_for_bf16),
        STEP_CASE(training_goes_on_from_an_overwritten_weight),
        STEP_CASE(gradients_accumulate_before_they_are_clipped),
        STEP_CASE(the_culprit_is_the_last_to_overflow_and_the_unreached_are_left_alone),
        STEP_CASE(a_step_after_a_failed_backward_pass_changes_nothing),
        STEP_CASE(a_captured_step_follows_what_changes_around_it),
        STEP_CASE(a_bad_index_fails_the_step_and_changes_no_weight),
        STEP_CASE(raw_buffers_are_checked_and_reduced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
