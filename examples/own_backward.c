/* Fits a line in fp16 with a hand-written backward pass. halfstep only scales and steps.
 *
 *   cc own_backward.c $(pkg-config --cflags --libs halfstep) -lm && ./a.out */
#include <halfstep/halfstep.h>

#include <math.h>
#include <stdio.h>

enum { INPUTS = 8, SAMPLES = 32, STEPS = 300 };

/* This engine's fp16: stored as bits, and computed on in float. */
static uint16_t weights[INPUTS], gradients[INPUTS];
static uint16_t half(float x) { return (uint16_t)hst_encode(x, HST_FP16, NULL); }
static float wide(uint16_t bits) { return (float)hst_decode(bits, HST_FP16); }

static float input(int sample, int i) {
    return sinf((float)(sample * sample + 1) * (float)(i + 1));
}

/* The mean squared error of w . x against the weights 1, 2, 3..., and its gradient times `scale`.
 */
static float forward_and_backward(float scale) {
    float loss = 0, sums[INPUTS] = {0};
    for (int sample = 0; sample < SAMPLES; sample++) {
        float error = 0;
        for (int i = 0; i < INPUTS; i++)
            error += (wide(weights[i]) - (float)(i + 1)) * input(sample, i);
        loss += error * error / SAMPLES;
        const uint16_t error_gradient = half(scale * 2 * error / SAMPLES);
        for (int i = 0; i < INPUTS; i++) sums[i] += wide(error_gradient) * input(sample, i);
    }
    for (int i = 0; i < INPUTS; i++) gradients[i] = half(sums[i]);
    return loss;
}

static hst_status train(hst_optimizer *optimizer, float *loss) {
    HST_TRY(hst_optimizer_add(optimizer, "line",
                              &(hst_buffers){INPUTS, weights, HST_FP16, gradients, HST_FP16}));
    for (int step = 1; step <= STEPS; step++) {
        float scale;
        hst_step_report report;
        HST_TRY(hst_loss_scale(optimizer, &scale));
        *loss = forward_and_backward(scale);
        HST_TRY(hst_step(optimizer, &report));
        if (report.culprit)
            printf("step %d: %s overflowed at scale %g\n", step, report.culprit, scale);
        if (step % 50 == 0) printf("step %d: loss %.6f\n", step, *loss);
    }
    return HST_OK;
}

int main(void) {
    const hst_policy policy = hst_policy_at(HST_O2, HST_FP16);
    const hst_optimizer_options options = {HST_SGD, {.learning_rate = 0.05F, .momentum = 0.9F}};
    hst_device *device = hst_device_new(NULL);
    hst_optimizer *optimizer = hst_optimizer_new(device, &policy, &options);

    float loss = NAN;
    if (!optimizer || train(optimizer, &loss) != HST_OK) puts(hst_error_message());
    hst_optimizer_free(optimizer);
    hst_device_free(device);
    return loss < 1e-4F ? 0 : 1;
}
