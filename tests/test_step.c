/* The scaler, clipping and AdamW, driven through a trainer so that it runs on any device. */
#include "harness.h"

#include <unistd.h>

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
    options.retries = false;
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
    options.optimizer.group.learning_rate = 0.5F;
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

static hst_trainer_options sgd(float rate) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP32);
    options.optimizer.algorithm = HST_SGD;
    options.optimizer.group.learning_rate = rate;
    return options;
}

TEST(sgd_waits_for_an_applied_step_to_move_its_schedule_on) {
    hst_trainer_options options = sgd(0.5F);
    options.optimizer.schedule = (hst_schedule){0, 1, 0.5F};
    start(options, HST_FP32, 1);
    step(INFINITY);
    step(1);
    EXACTLY(value_of(weights), 0.5);
    assert_int_equal(report.applied_steps, 1);
    step(1);
    EXACTLY(value_of(weights), 0.25);
}

TEST(clipping_by_value_comes_first_and_hides_no_overflow) {
    hst_trainer_options options = sgd(1);
    options.policy.scaler.initial_scale = 1024;
    options.policy.max_grad_value = 4;
    options.policy.max_grad_norm = 2.5F;
    start(options, HST_FP32, 2);
    for (int i = 0; i < 2; i++) {
        step_with((float[]){1, i ? NAN : -INFINITY});
        assert_int_equal(report.outcome, HST_STEP_SKIPPED);
    }
    step_with((float[]){3, -100});
    EXACTLY(report.grad_norm, 5);
    EXACTLY(value_of(hst_slice(weights, 0, 1, 1)), 3);
}

static void start_stored_as(hst_weight_storage storage, float rate, int64_t count) {
    hst_trainer_options options = sgd(rate);
    options.policy = hst_policy_at(HST_O2, HST_BF16);
    options.policy.weights = storage;
    start(options, HST_FP32, count);
}

TEST(every_storage_keeps_updates_too_small_for_bf16) {
    enum { COUNT = 4099 };
    static float ones[COUNT];
    for (int i = 0; i < COUNT; i++) ones[i] = 1;
    for (hst_weight_storage storage = HST_WEIGHTS_MASTER; storage <= HST_WEIGHTS_STOCHASTIC;
         storage++) {
        hst_trainer_free(trainer);
        start_stored_as(storage, 0x1p-10F, COUNT);
        for (int i = 0; i < 256; i++) step_with(ones);
        assert_int_equal(hst_dtype_of(weights), HST_BF16);
        /* Each stochastic step is 2^-8 one time in four, so the mean has a deviation of 4.3e-4. */
        NEAR(value_of(hst_sum(hst_to(weights, HST_FP32), 0)), 0.75 * COUNT,
             storage == HST_WEIGHTS_STOCHASTIC ? 3e-3 : 0);
        hst_parameter_health health;
        OK(hst_optimizer_health(hst_trainer_optimizer(trainer), 0, &health));
        NEAR(health.lost, storage == HST_WEIGHTS_STOCHASTIC ? 0.75 : 0, 0.05);
    }
}

TEST(masters_are_read_and_set_exactly) {
    const float values[] = {1 + 0x1p-20F, -1 - 0x1p-8F, 0x1p-140F, -0.0F, 0x1.FFFFFEp0F};
    for (hst_weight_storage storage = HST_WEIGHTS_MASTER; storage <= HST_WEIGHTS_SPLIT; storage++) {
        float back[COUNT_OF(values)];
        hst_trainer_free(trainer);
        start_stored_as(storage, 1, COUNT_OF(values));
        OK(hst_optimizer_set_master(hst_trainer_optimizer(trainer), "w", values, COUNT_OF(values)));
        OK(hst_optimizer_get_master(hst_trainer_optimizer(trainer), "w", back, COUNT_OF(values)));
        assert_memory_equal(back, values, sizeof values);
        EXACTLY(value_of(hst_slice(weights, 0, 1, 1)),
                storage == HST_WEIGHTS_SPLIT ? -1 - 0x1p-7 : -1);

        OK(hst_write(weights, HST_FP32, (float[COUNT_OF(values)]){0}, COUNT_OF(values)));
        OK(hst_optimizer_get_master(hst_trainer_optimizer(trainer), "w", back, COUNT_OF(values)));
        for (int i = 0; i < COUNT_OF(values); i++) assert_true(fabsf(back[i]) < 0x1p-126F);
    }
}

TEST(health_counts_gradients_that_underflow_and_updates_that_are_lost) {
    hst_trainer_options options = sgd(0x1p-20F);
    start(options, HST_FP16, 4);
    step_with((float[]){1, 0x1p-20F, 0x1p-30F, 0x1p-10F});
    hst_parameter_health health;
    OK(hst_optimizer_health(hst_trainer_optimizer(trainer), 0, &health));
    EXACTLY(health.underflowed, 0.5);
    EXACTLY(health.lost, 0.5);
}

TEST(the_adaptive_scale_settles_on_its_target_and_backs_off) {
    hst_trainer_options options = sgd(0);
    options.policy.scaler = hst_scaler_defaults(HST_FP16);
    options.policy.scaler.strategy = HST_SCALER_ADAPTIVE;
    start(options, HST_FP32, 1);
    for (int i = 0; i < 300; i++) step(0x1p-10F);
    EXACTLY(report.scale, 0x1p23);
    step(NAN);
    for (int i = 0; i < 300; i++) step(0x1p-10F);
    EXACTLY(report.scale, 0x1p22);
    hst_scaler_stats stats;
    OK(hst_scaler_get_stats(hst_optimizer_scaler(hst_trainer_optimizer(trainer)), &stats));
    assert_true(stats.increases == 7 && stats.decreases == 1 && stats.steps_since_overflow == 300);
    assert_true(stats.lowest_scale == 0x1p16 && stats.highest_scale == 0x1p23);
    EXACTLY(stats.stability, 8.0 / 601);
    EXACTLY(stats.overflow_rate, 1.0 / 601);
}

TEST(the_adaptive_scale_reaches_a_floor_that_is_no_power_of_two) {
    hst_trainer_options options = sgd(1);
    options.policy.scaler = hst_scaler_defaults(HST_FP16);
    options.policy.scaler.strategy = HST_SCALER_ADAPTIVE;
    options.policy.scaler.min_scale = 0.1F;
    start(options, HST_FP32, 1);
    for (int i = 0; i < 50; i++) step(NAN);
    assert_true(report.outcome == HST_STEP_STALLED && report.scale == 0.1F);
}

TEST(a_gradient_that_unscales_past_fp32_is_an_overflow) {
    hst_trainer_options options = sgd(1);
    options.policy.scaler.initial_scale = 0x1p-4F;
    options.policy.max_grad_norm = 1;
    start(options, HST_FP32, 1);
    OK(hst_trainer_backward(trainer, hst_affine(hst_affine(weights, 1e38F, -1e38F), 16, 0)));
    OK(hst_trainer_update(trainer, &report));
    assert_true(report.outcome == HST_STEP_SKIPPED && value_of(weights) == 1);
}

TEST(underflow_shows_through_an_accumulation) {
    start(sgd(1), HST_FP16, 2);
    OK(hst_write(gradients, HST_FP32, (float[]){1, 0x1p-20F}, 2));
    for (int i = 0; i < 2; i++) OK(hst_train_accumulate(trainer, dot, NULL, 100));
    OK(hst_trainer_update(trainer, &report));
    hst_parameter_health health;
    OK(hst_optimizer_health(hst_trainer_optimizer(trainer), 0, &health));
    EXACTLY(health.underflowed, 0.5);
}

TEST(a_checkpoint_has_frozen_weights_and_no_loose_gradients) {
    char path[] = "/tmp/halfstep-test-XXXXXX";
    close(mkstemp(path));
    start(sgd(1), HST_FP32, 1);
    OK(hst_trainer_backward(trainer, weights));
    FAILS(hst_checkpoint_save(trainer, path, NULL), "waiting for hst_trainer_update");
    OK(hst_trainer_update(trainer, &report));
    OK(hst_optimizer_remove(hst_trainer_optimizer(trainer), "w"));
    OK(hst_checkpoint_save(trainer, path, NULL));
    OK(hst_write(weights, HST_FP32, &(float){5}, 1));
    OK(hst_checkpoint_load(trainer, path));
    unlink(path);
    EXACTLY(value_of(weights), 0);
}

TEST(micro_batches_are_weighted_by_their_counts) {
    start(sgd(0.5F), HST_FP32, 1);
    OK(hst_write(gradients, HST_FP32, &(float){4}, 1));
    OK(hst_train_accumulate(trainer, dot, NULL, 1));
    OK(hst_write(gradients, HST_FP32, &(float){0}, 1));
    OK(hst_train_accumulate(trainer, dot, NULL, 3));
    FAILS(hst_train_step(trainer, dot, NULL, &report), "waiting for hst_trainer_update");
    OK(hst_trainer_update(trainer, &report));
    EXACTLY(report.loss, 1);
    EXACTLY(value_of(weights), 0.5);
}

TEST(groups_change_mid_run_and_a_removed_parameter_is_frozen) {
    start(sgd(0.125F), HST_FP32, 1);
    hst_optimizer *optimizer = hst_trainer_optimizer(trainer);
    for (int i = 0; i < 3; i++) step(1);
    OK(hst_optimizer_set_group(optimizer, HST_NO_DECAY, &(hst_group){0.5F}));
    FAILS(hst_optimizer_set_group(optimizer, HST_NO_DECAY, &(hst_group){1, .momentum = 0.9F}),
          "without momentum");
    for (int i = 0; i < 3; i++) step(1);
    EXACTLY(value_of(weights), -0.875);
    OK(hst_trainer_add(trainer, scalar_parameter("other", HST_FP32, 1), HST_DECAY));
    OK(hst_optimizer_remove(optimizer, "w"));
    assert_true(hst_optimizer_count(optimizer) == 1 && hst_optimizer_find(optimizer, "other") == 0);
    step(1);
    EXACTLY(value_of(weights), -0.875);
}

TEST(clipping_holds_at_any_magnitude) {
    hst_trainer_options options = sgd(1);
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

TEST(training_goes_on_from_an_overwritten_weight) {
    start(sgd(0.25F), HST_BF16, 1);
    step(1);
    OK(hst_write(weights, HST_FP32, &(float){8}, 1));
    step(1);
    EXACTLY(value_of(weights), 7.75);
}

TEST(gradients_accumulate_before_they_are_clipped) {
    hst_trainer_options options = sgd(1);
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
    start(sgd(1), HST_FP32, 1);
    OK(hst_trainer_backward(trainer, hst_affine(weights, 3, 0)));
    FAILS(hst_trainer_backward(trainer, hst_sum(weights, 4)), "no axis 4");
    FAILS(hst_trainer_update(trainer, &report), "a backward pass failed");
    EXACTLY(value_of(weights), 1);
    step(0.5F);
    NEAR(value_of(weights), 0.5, 1e-6);
}

TEST(a_captured_step_follows_what_changes_around_it) {
    start(sgd(0.125F), HST_FP32, 1);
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
    start(sgd(0.125F), HST_FP32, 1);
    hst_tensor *index = hst_from(context, HST_I32, HST_SHAPE(1), &(int32_t){0});
    for (int i = 0; i < 3; i++) OK(hst_train_step(trainer, lookup, index, &report));
    OK(hst_write(index, HST_I32, &(int32_t){-7}, 1));
    FAILS(hst_train_step(trainer, lookup, index, &report), "-7 is outside [0, 1)");
    NEAR(value_of(weights), 0.625, 1e-6);
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE_ENDING(the_scale_backs_off_and_grows, finish),
        CASE_ENDING(hysteresis_forgives_a_lone_overflow, finish),
        CASE_ENDING(the_scale_stays_under_its_ceiling, finish),
        CASE_ENDING(endless_overflow_is_a_stall_that_changes_no_weight, finish),
        CASE_ENDING(a_skipped_step_moves_neither_moments_nor_schedule, finish),
        CASE_ENDING(sgd_waits_for_an_applied_step_to_move_its_schedule_on, finish),
        CASE_ENDING(clipping_by_value_comes_first_and_hides_no_overflow, finish),
        CASE_ENDING(every_storage_keeps_updates_too_small_for_bf16, finish),
        CASE_ENDING(masters_are_read_and_set_exactly, finish),
        CASE_ENDING(health_counts_gradients_that_underflow_and_updates_that_are_lost, finish),
        CASE_ENDING(the_adaptive_scale_settles_on_its_target_and_backs_off, finish),
        CASE_ENDING(the_adaptive_scale_reaches_a_floor_that_is_no_power_of_two, finish),
        CASE_ENDING(a_gradient_that_unscales_past_fp32_is_an_overflow, finish),
        CASE_ENDING(underflow_shows_through_an_accumulation, finish),
        CASE_ENDING(a_checkpoint_has_frozen_weights_and_no_loose_gradients, finish),
        CASE_ENDING(micro_batches_are_weighted_by_their_counts, finish),
        CASE_ENDING(groups_change_mid_run_and_a_removed_parameter_is_frozen, finish),
        CASE_ENDING(clipping_holds_at_any_magnitude, finish),
        CASE_ENDING(an_overflow_in_the_last_element_is_seen, finish),
        CASE_ENDING(a_zero_gradient_leaves_an_fp16_weight_alone, finish),
        CASE_ENDING(training_goes_on_from_an_overwritten_weight, finish),
        CASE_ENDING(gradients_accumulate_before_they_are_clipped, finish),
        CASE_ENDING(the_culprit_is_the_last_to_overflow_and_the_unreached_are_left_alone, finish),
        CASE_ENDING(a_step_after_a_failed_backward_pass_changes_nothing, finish),
        CASE_ENDING(a_captured_step_follows_what_changes_around_it, finish),
        CASE_ENDING(a_bad_index_fails_the_step_and_changes_no_weight, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
