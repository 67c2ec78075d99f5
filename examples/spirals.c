/* Trains a small network in fp16 to tell two spirals apart.
 *
 *   cc examples/spirals.c -Iinclude -Lbuild -Wl,-rpath,build -lhalfstep -lm && ./a.out */
#include <halfstep/halfstep.h>

#include <math.h>
#include <stdio.h>

enum { POINTS = 256, HIDDEN = 64, STEPS = 600 };

typedef struct {
    hst_tensor *points, *labels;
    hst_tensor *w1, *b1, *w2, *b2, *w3;
} network;

static hst_tensor *loss(void *user) {
    const network *n = user;
    hst_tensor *hidden = hst_gelu(hst_linear(n->points, n->w1, n->b1));
    hidden = hst_gelu(hst_linear(hidden, n->w2, n->b2));
    return hst_cross_entropy(hst_linear(hidden, n->w3, NULL), n->labels);
}

static network make_network(hst_context *context) {
    float points[POINTS][2];
    int32_t labels[POINTS];
    for (int i = 0; i < POINTS; i++) {
        labels[i] = i % 2;
        float angle = 1 + 9.0F * (float)i / POINTS, radius = angle / (labels[i] ? 4.0F : -4.0F);
        points[i][0] = radius * cosf(angle);
        points[i][1] = radius * sinf(angle);
    }
    network n;
    n.points = hst_from(context, HST_FP32, HST_SHAPE(POINTS, 2), points);
    n.labels = hst_from(context, HST_I32, HST_SHAPE(POINTS), labels);
    n.w1 = hst_parameter("w1", hst_normal(context, HST_SHAPE(HIDDEN, 2), 1));
    n.b1 = hst_parameter("b1", hst_normal(context, HST_SHAPE(HIDDEN), 1));
    n.w2 = hst_parameter("w2", hst_normal(context, HST_SHAPE(HIDDEN, HIDDEN), 0.1F));
    n.b2 = hst_parameter("b2", hst_full(context, HST_FP32, HST_SHAPE(HIDDEN), 0));
    n.w3 = hst_parameter("w3", hst_normal(context, HST_SHAPE(2, HIDDEN), 0.1F));
    return n;
}

static hst_status train(hst_context *context, hst_trainer *trainer, hst_step_report *report) {
    network n = make_network(context);
    hst_tensor *parameters[] = {n.w1, n.b1, n.w2, n.b2, n.w3};
    for (int i = 0; i < 5; i++) HST_TRY(hst_trainer_add(trainer, parameters[i], HST_DECAY));
    for (int step = 1; step <= STEPS; step++) {
        HST_TRY(hst_train_step(trainer, loss, &n, report));
        if (report->culprit) printf("step %d: overflow in %s, skipped\n", step, report->culprit);
        if (step % 100 == 0)
            printf("step %d: loss %.4f, scale %g\n", step, report->loss, report->scale);
    }
    return HST_OK;
}

int main(void) {
    hst_trainer_options options = hst_trainer_defaults(HST_FP16);
    options.optimizer.group.learning_rate = 0.01F;
    hst_device *device = hst_device_new(NULL);
    hst_context *context = hst_context_new(device, 1);
    hst_trainer *trainer = hst_trainer_new(context, &options);

    hst_step_report report = {.loss = NAN};
    if (!trainer || train(context, trainer, &report) != HST_OK) puts(hst_error_message());
    hst_trainer_free(trainer);
    hst_context_free(context);
    hst_device_free(device);
    return report.loss < 0.01F ? 0 : 1;
}
