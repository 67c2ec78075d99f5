/* Policies at work on a model, and what a trainer says and does when it overflows. */
#include "harness.h"

static hst_gpt2 *model;
static hst_trainer *trainer;
static hst_tensor *tokens;
static hst_step_report report;

static hst_tensor *model_loss(void *user) {
    (void)user;
    return hst_gpt2_loss(model, tokens, tokens);
}

static void start(hst_policy policy) {
    int32_t values[2 * 8];
    for (int i = 0; i < COUNT_OF(values); i++) values[i] = i * 7 % 19;
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.policy = policy;
    options.capture = true;
    trainer = hst_trainer_new(context, &options);
    model = hst_gpt2_new(context, &(hst_gpt2_config){3, 16, 2, 19, 8, 0.1F});
    tokens = hst_from(context, HST_I32, HST_SHAPE(2, 8), values);
    hst_tensor *p;
    for (int i = 0; (p = hst_gpt2_parameter(model, i)); i++)
        OK(hst_trainer_add(trainer, p, HST_DECAY));
}

static int finish(void **state) {
    hst_trainer_free(trainer);
    hst_gpt2_free(model);
    trainer = NULL, model = NULL;
    return close_context(state);
}

static void multiply(const char *name, float factor) {
    hst_tensor *p =
        hst_gpt2_parameter(model, (int)hst_optimizer_find(hst_trainer_optimizer(trainer), name));
    float values[16 * 64];
    OK(hst_read(hst_affine(hst_detach(p), factor, 0), HST_FP32, values, hst_count_of(p)));
    OK(hst_write(p, HST_FP32, values, hst_count_of(p)));
}

static void step(void) { OK(hst_train_step(trainer, model_loss, NULL, &report)); }

static void expect_overflow(hst_overflow_pass pass, const char *op, const char *layer) {
    assert_int_equal(report.overflow.pass, pass);
    assert_string_equal(report.overflow.op, op);
    assert_string_equal(report.overflow.layer, layer);
}

static void plant_forward_overflow(void) {
    multiply("h.1.ln_2.weight", 1000);
    multiply("h.1.mlp.c_fc.weight", 1000);
}

TEST(a_forward_overflow_is_named_and_the_scale_stays) {
    start(hst_policy_for(HST_FP16));
    plant_forward_overflow();
    for (int i = 1; i <= 20; i++) {
        step();
        expect_overflow(HST_FORWARD_OVERFLOW, "linear", "h.1.mlp.c_fc");
        assert_int_equal(report.outcome, i < 20 ? HST_STEP_SKIPPED : HST_STEP_STALLED);
        assert_true(report.scale == 65536 && report.retries == 0 && report.culprit_count > 1);
    }
}

TEST(keeping_that_layer_in_fp32_mends_it_mid_run) {
    hst_policy policy = hst_policy_for(HST_FP16);
    start(policy);
    plant_forward_overflow();
    step();
    OK(hst_policy_set_layer(&policy, "h.1.mlp", HST_FP32));
    OK(hst_trainer_set_policy(trainer, &policy));
    step();
    assert_int_equal(report.outcome, HST_STEP_APPLIED);
}

/* The hidden values are tiny and the next weights huge, so only the way back overflows. */
static void plant_backward_overflow(void) {
    multiply("h.1.mlp.c_fc.weight", 1e-4F);
    multiply("h.1.mlp.c_proj.weight", 1e4F);
}

TEST(a_backward_overflow_is_named_and_retried_with_the_same_dropout) {
    hst_policy policy = hst_policy_for(HST_FP16);
    policy.scaler.initial_scale = 4096;
    start(policy);
    plant_backward_overflow();
    step();
    expect_overflow(HST_BACKWARD_OVERFLOW, "linear", "h.1.mlp.c_proj");
    assert_true(report.outcome == HST_STEP_APPLIED && report.retries > 0 &&
                report.skipped_steps == 0);
    EXACTLY(ldexp(report.scale, report.retries), 4096);

    const hst_step_report retried = report;
    assert_int_equal(finish(state) | open_context(state), 0);
    policy.scaler.initial_scale = retried.scale;
    start(policy);
    plant_backward_overflow();
    OK(hst_train_accumulate(trainer, model_loss, NULL, 2));
    OK(hst_trainer_update(trainer, &report));
    assert_int_equal(report.overflow.pass, HST_NO_OVERFLOW);
    NEAR(report.loss, retried.loss, 1e-4);
    NEAR(report.grad_norm, retried.grad_norm, 2e-3);
}

static hst_tensor *root_at_zero(void *w) {
    hst_set_layer(context, "root");
    hst_tensor *masked = hst_where(hst_scalar(context, 1), hst_scalar(context, -INFINITY), w);
    return hst_add(hst_exp(masked), hst_sqrt(hst_affine(w, 0, 0)));
}

TEST(an_overflow_that_no_scale_mends_gives_the_scale_back) {
    const hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    hst_tensor *w = scalar_parameter("w", HST_FP32, 1);
    trainer = hst_trainer_new(context, &options);
    OK(hst_trainer_add(trainer, w, HST_DECAY));
    for (int accumulates = 0; accumulates < 2; accumulates++) {
        float scale;
        if (accumulates) OK(hst_train_accumulate(trainer, root_at_zero, w, 1));
        OK(accumulates ? hst_trainer_update(trainer, &report)
                       : hst_train_step(trainer, root_at_zero, w, &report));
        expect_overflow(HST_BACKWARD_OVERFLOW, "sqrt", "root");
        OK(hst_loss_scale(hst_trainer_optimizer(trainer), &scale));
        assert_true(report.outcome == HST_STEP_SKIPPED && report.skipped_steps == 1 + accumulates &&
                    scale == 65536);
    }
}

TEST(mixed_precision_switches_off_and_on) {
    const hst_policy on = hst_policy_for(HST_BF16), off = hst_policy_for(HST_FP32),
                     other = hst_policy_at(HST_O2, HST_BF16);
    start(off);
    float first = 0;
    for (int i = 0; i < 12; i++) {
        if (i % 3 == 0) OK(hst_trainer_set_policy(trainer, i % 2 ? &on : &off));
        step();
        first = i ? first : report.loss;
    }
    assert_true(report.applied_steps == 12 && report.loss < first - 0.2);
    FAILS(hst_trainer_set_policy(trainer, &other), "cannot become bf16");
}

static hst_dtype dtype_in(const hst_policy *policy, const char *op, const char *layer) {
    hst_dtype dtype = HST_I32;
    OK(hst_policy_dtype(policy, op, layer, HST_FP16, &dtype));
    return dtype;
}

TEST(levels_and_overrides_choose_each_ops_dtype) {
    const char *last_kept[] = {"linear", "softmax", "layer_norm", "exp"};
    for (hst_level level = HST_O0; level <= HST_O3; level++) {
        const hst_policy policy = hst_policy_at(level, HST_FP16);
        for (hst_level i = 0; i < 4; i++)
            assert_int_equal(dtype_in(&policy, last_kept[i], NULL),
                             level <= i ? HST_FP32 : HST_FP16);
        EXACTLY(policy.scaler.initial_scale, level ? 131072 >> level : 1);
    }
    hst_policy policy = hst_policy_for(HST_FP16);
    OK(hst_policy_set_layer(&policy, "h.1", HST_FP32));
    OK(hst_policy_set_layer(&policy, "h.1.mlp", HST_BF16));
    OK(hst_policy_set_op(&policy, "gelu", HST_KEEPS_FP32));
    FAILS(hst_policy_set_op(&policy, "gleu", HST_REDUCED), "unknown op \"gleu\"");
    assert_int_equal(dtype_in(&policy, "linear", "h.1.attn"), HST_FP32);
    assert_int_equal(dtype_in(&policy, "linear", "h.1.mlp.c_fc"), HST_BF16);
    assert_int_equal(dtype_in(&policy, "linear", "h.10"), HST_FP16);
    hst_autocast_with(context, &policy);
    assert_int_equal(hst_dtype_of(hst_gelu(hst_full(context, HST_FP16, HST_SHAPE(1), 1))),
                     HST_FP32);
    hst_autocast_with(context, NULL);
}

TEST(fp32_gradients_and_narrow_sums_are_real) {
    hst_policy policy = hst_policy_for(HST_FP16);
    hst_autocast_with(context, &policy);
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        hst_tensor *w = scalar_parameter("w", HST_FP32, 1);
        policy.backward = is_wide ? HST_FP32 : HST_FP16;
        OK(hst_backward(hst_affine(hst_to(hst_linear(w, w, NULL), HST_FP32), 0x1p-40F, 0)));
        EXACTLY(value_of(hst_gradient(w)), is_wide ? 0x1p-39 : 0);
    }
    /* From 8192 on, 32 more is half of bf16's step, and a tie goes back to even. */
    hst_tensor *ones = hst_full(context, HST_FP32, HST_SHAPE(1, 16384), 1);
    policy = hst_policy_for(HST_BF16);
    EXACTLY(value_of(hst_linear(ones, ones, NULL)), 16384);
    policy.fp32_sums = false;
    EXACTLY(value_of(hst_linear(ones, ones, NULL)), 8192);
    hst_autocast_with(context, NULL);
}

TEST(the_smallest_setting_takes_under_6_3_bytes_a_parameter) {
    enum { COUNT = 3000 * 1001 };
    hst_trainer_options options = {hst_policy_at(HST_O3, HST_BF16), hst_optimizer_defaults()};
    options.policy.moments = HST_MOMENTS_8BIT;
    trainer = hst_trainer_new(context, &options);
    hst_tensor *w = hst_parameter("w", hst_normal(context, HST_SHAPE(3000, 1001), 1));
    OK(hst_trainer_add(trainer, w, HST_DECAY));
    hst_tensor *corner = hst_slice(hst_slice(w, 0, 0, 1), 1, 0, 1);
    OK(hst_trainer_backward(trainer, corner));
    hst_device_info info;
    OK(hst_device_query(device, &info));
    assert_in_range(info.used_bytes, 6 * COUNT, 6.3 * COUNT);
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE_ENDING(a_forward_overflow_is_named_and_the_scale_stays, finish),
        CASE_ENDING(keeping_that_layer_in_fp32_mends_it_mid_run, finish),
        CASE_ENDING(a_backward_overflow_is_named_and_retried_with_the_same_dropout, finish),
        CASE_ENDING(an_overflow_that_no_scale_mends_gives_the_scale_back, finish),
        CASE_ENDING(mixed_precision_switches_off_and_on, finish),
        CASE_ENDING(levels_and_overrides_choose_each_ops_dtype, finish),
        CASE_ENDING(fp32_gradients_and_narrow_sums_are_real, finish),
        CASE_ENDING(the_smallest_setting_takes_under_6_3_bytes_a_parameter, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
