/* Lifetimes, errors and the tape. */
#include "harness.h"

static hst_tensor *ones(int64_t rows, int64_t columns) {
    return hst_full(context, HST_FP32, HST_SHAPE(rows, columns), 1);
}

static size_t used_bytes(void) {
    hst_device_info info;
    OK(hst_device_query(device, &info));
    return info.used_bytes;
}

TEST(a_scope_releases_all_but_what_it_keeps) {
    const size_t before = used_bytes();
    hst_scope_begin(context);
    hst_tensor *dropped = ones(100, 100);
    hst_scope_begin(context);
    hst_tensor *kept = hst_scope_end(context, hst_scalar(context, 2));
    kept = hst_scope_end(context, kept);
    EXACTLY(value_of(kept), 2);
    hst_release(kept);
    assert_int_equal(used_bytes(), before);

    /* Still an error once its slot has gone to other tensors. */
    for (int i = 0; i < 100; i++) ones(1, 1);
    FAILS(hst_check(hst_exp(dropped)), "exp: the tensor has been released");
    FAILS(hst_check(hst_scope_end(context, NULL)), "no scope is open");
}

TEST(modes_end_with_their_scope) {
    hst_tensor *x = ones(2, 2);
    hst_scope_begin(context);
    hst_autocast(context, HST_BF16);
    hst_scope_begin(context);
    hst_autocast(context, HST_FP32);
    assert_int_equal(hst_dtype_of(hst_matmul(x, x)), HST_FP32);
    hst_scope_end(context, NULL);
    assert_int_equal(hst_dtype_of(hst_matmul(x, x)), HST_BF16);
    hst_scope_end(context, NULL);
    assert_int_equal(hst_dtype_of(hst_matmul(x, x)), HST_FP32);
}

TEST(too_many_scopes_are_an_error) {
    for (int i = 0; i <= HST_MAX_SCOPE_DEPTH; i++) hst_scope_begin(context);
    for (int i = 0; i <= HST_MAX_SCOPE_DEPTH; i++) hst_scope_end(context, NULL);
    FAILS(hst_check(ones(1, 1)), "nested over 256 deep");
    EXACTLY(value_of(ones(1, 1)), 1);
}

TEST(the_first_error_is_kept_and_names_the_values) {
    hst_tensor *weight = hst_parameter("fc1.weight", ones(10, 768));
    hst_tensor *bad = hst_linear(ones(4, 784), weight, NULL);
    hst_tensor *worse = hst_add(hst_linear(ones(2, 3), ones(3, 3), bad), ones(5, 5));
    FAILS(hst_backward(worse),
          "linear: input [4, 784] has 784 features, weight \"fc1.weight\" [10, 768] expects 768");
    EXACTLY(value_of(hst_sum(ones(1, 3), 1)), 3);
    FAILS(hst_check(hst_exp(bad)), "an op that failed");
}

TEST(bad_arguments_are_named) {
    hst_tensor *x = ones(2, 3),
               *labels = hst_from(context, HST_I32, HST_SHAPE(2), (int32_t[]){0, 3});
    float values[6];
    FAILS(hst_check(hst_add(x, ones(3, 2))), "add: shapes [2, 3] and [3, 2] do not broadcast");
    FAILS(hst_check(hst_add(x, NULL)), "add: argument 2 is NULL");
    FAILS(hst_check(hst_exp(labels)), "i32, not fp32, bf16 or fp16");
    FAILS(hst_check(hst_matmul(x, x)), "left [2, 3] and right [2, 3]");
    FAILS(hst_check(hst_reshape(x, HST_SHAPE(4, -1))), "does not fit shape [4, -1]");
    FAILS(hst_check(hst_slice(x, 1, 2, 2)), "no 2 elements from 2 on");
    FAILS(hst_check(hst_dropout(x, NAN)), "must be in [0, 1)");
    FAILS(hst_check(hst_causal_attention(x, 1, 0)), "[batch, length, 3 * width]");
    FAILS(hst_check(hst_layer_norm(x, x, x, 0)), "does not match the last axis");
    FAILS(hst_check(ones(1L << 40, 1L << 40)), "2^48 elements");
    FAILS(hst_check(ones(-1, 2)), "impossible");
    FAILS(hst_read(x, HST_FP32, values, 5), "5 values for a tensor of shape [2, 3]");
    FAILS(hst_read(hst_embedding(x, labels), HST_FP32, values, 6), "3 is outside [0, 2)");
    FAILS(hst_read(hst_linear_cross_entropy(x, ones(3, 3), labels), HST_FP32, values, 1),
          "3 is outside [0, 3)");
    FAILS(hst_read(x, HST_FP32, NULL, 6), "NULL");
    FAILS(hst_check(hst_reshape(ones(0, 1), HST_SHAPE(0, 1L << 62, 1L << 62))), "does not fit");
    FAILS(hst_backward(x), "not one element");
    FAILS(hst_backward(ones(1, 1)), "depends on no parameter");

    hst_context *other = hst_context_new(device, 1);
    FAILS(hst_check(hst_add(x, hst_scalar(other, 1))), "another context");
    hst_context_free(other);
}

TEST(backward_frees_the_tape_and_cannot_run_twice) {
    hst_tensor *w = scalar_parameter("w", HST_FP32, 0), *wide = ones(1, 100000);
    hst_scope_begin(context);
    hst_tensor *loss = hst_scope_end(context, hst_sum(hst_exp(hst_mul(w, wide)), 1));
    const size_t with_tape = used_bytes();
    OK(hst_backward(loss));
    assert_true(used_bytes() < with_tape - 390000);
    FAILS(hst_backward(loss), "an earlier pass has been through");
    EXACTLY(value_of(hst_gradient(w)), 100000);
    hst_zero_gradient(w);
    EXACTLY(value_of(hst_gradient(w)), 0);
}

TEST(a_write_to_a_saved_tensor_is_caught) {
    hst_tensor *w = scalar_parameter("w", HST_FP32, 3), *loss = hst_mul(w, w);
    OK(hst_write(w, HST_FP32, &(float){4}, 1));
    FAILS(hst_backward(loss), "that mul saved has been written since");
}

TEST(autocast_never_serves_a_stale_weight) {
    hst_tensor *w = scalar_parameter("w", HST_FP32, 1), *x = hst_affine(ones(1, 1), 3, 0);
    const hst_trainer_options options = hst_trainer_defaults(HST_BF16);
    hst_trainer *trainer = hst_trainer_new(context, &options);
    OK(hst_trainer_add(trainer, w, HST_DECAY));
    FAILS(hst_trainer_add(trainer, w, HST_DECAY), "already in a trainer");
    hst_autocast(context, HST_BF16);
    hst_set_recording(context, false);
    EXACTLY(value_of(hst_linear(x, w, NULL)), 3);
    hst_set_recording(context, true);
    OK(hst_write(w, HST_FP32, &(float){2}, 1));
    hst_tensor *y = hst_linear(x, w, NULL);
    OK(hst_backward(y));
    EXACTLY(value_of(y), 6);
    EXACTLY(value_of(hst_gradient(w)), 3);
    hst_trainer_free(trainer);
}

TEST(a_deep_graph_does_not_overflow_the_stack) {
    for (int pass = 0; pass < 2; pass++) {
        hst_scope_begin(context);
        hst_tensor *w = scalar_parameter("w", HST_FP32, 0), *x = w;
        for (int i = 0; i < 100000; i++) x = hst_transpose(x, 0, 1);
        if (pass == 0) {
            OK(hst_backward(x));
            EXACTLY(value_of(hst_gradient(w)), 1);
        }
        hst_scope_end(context, NULL);
    }
}

TEST(long_sums_and_many_rows_are_exact) {
    EXACTLY(value_of(hst_sum(hst_full(context, HST_FP32, HST_SHAPE(1 << 25), 1), 0)), 0x1p25);
    hst_tensor *pair = hst_from(context, HST_FP32, HST_SHAPE(2), (float[]){1, 3});
    hst_tensor *normal =
        hst_layer_norm(hst_mul(ones(65537, 1), pair), hst_full(context, HST_FP32, HST_SHAPE(2), 1),
                       hst_full(context, HST_FP32, HST_SHAPE(2), 0), 0);
    EXACTLY(value_of(hst_sum(hst_slice(normal, 1, 0, 1), 0)), -65537);
    EXACTLY(value_of(hst_sum(hst_slice(normal, 1, 1, 1), 0)), 65537);
}

TEST(gradients_survive_mixed_dtypes_and_large_values) {
    hst_tensor *w = hst_parameter("w", hst_scalar(context, 1)),
               *x = hst_full(context, HST_FP16, HST_SHAPE(2), 300);
    OK(hst_backward(hst_affine(hst_sum(hst_to(hst_mul(w, x), HST_FP32), 0), 300, 0)));
    EXACTLY(value_of(hst_gradient(w)), 180000);

    hst_tensor *huge = scalar_parameter("huge", HST_FP32, 1e30F);
    OK(hst_backward(hst_gelu(huge)));
    EXACTLY(value_of(hst_gradient(huge)), 1);

    /* 16-bit values whose gradient is fp32, into a norm outside the policy: (1, 3) at epsilon 3. */
    hst_policy policy = hst_policy_for(HST_BF16);
    policy.backward = HST_FP32;
    hst_tensor *v =
        hst_parameter("v", hst_from(context, HST_FP32, HST_SHAPE(2, 1), (float[]){1, 3}));
    hst_autocast_with(context, &policy);
    hst_tensor *hidden = hst_linear(ones(1, 1), v, NULL),
               *unit = hst_full(context, HST_FP32, HST_SHAPE(2), 1);
    hst_autocast_with(context, NULL);
    OK(hst_backward(hst_slice(hst_layer_norm(hidden, unit, unit, 3), 1, 1, 1)));
    EXACTLY(value_of(hst_slice(hst_gradient(v), 0, 1, 1)), 0.1875);
}

TEST(a_very_low_score_still_beats_a_masked_one) {
    /* Position 0 has q . k = -1e5 and the value 5; position 1, which it must not see, has 7. */
    hst_tensor *qkv =
        hst_from(context, HST_FP32, HST_SHAPE(1, 2, 3), (float[]){1000, -100, 5, 0, 0, 7});
    EXACTLY(value_of(hst_slice(hst_causal_attention(qkv, 1, 0), 1, 0, 1)), 5);
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(a_scope_releases_all_but_what_it_keeps),
        CASE(modes_end_with_their_scope),
        CASE(too_many_scopes_are_an_error),
        CASE(the_first_error_is_kept_and_names_the_values),
        CASE(bad_arguments_are_named),
        CASE(backward_frees_the_tape_and_cannot_run_twice),
        CASE(a_write_to_a_saved_tensor_is_caught),
        CASE(autocast_never_serves_a_stale_weight),
        CASE(a_deep_graph_does_not_overflow_the_stack),
        CASE(long_sums_and_many_rows_are_exact),
        CASE(gradients_survive_mixed_dtypes_and_large_values),
        CASE(a_very_low_score_still_beats_a_masked_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
