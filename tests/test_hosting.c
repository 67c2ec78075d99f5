/* Living inside another program: its allocator, its threads, its forks. */
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    hst_gpt2 *model;
    hst_tensor *tokens;
} problem;

static hst_tensor *model_loss(void *user) {
    const problem *p = user;
    return hst_gpt2_loss(p->model, p->tokens, p->tokens);
}

typedef struct {
    float loss;
    int64_t warm_allocations;
} outcome;

static hst_status take_steps(hst_device *on, hst_trainer *trainer, problem *p, outcome *result) {
    hst_tensor *parameter;
    for (int i = 0; (parameter = hst_gpt2_parameter(p->model, i)); i++)
        HST_TRY(hst_trainer_add(trainer, parameter, HST_DECAY));
    hst_device_info info[2];
    hst_step_report report;
    for (int i = 0; i < 2; i++) {
        for (int step = 0; step < 3; step++)
            HST_TRY(hst_train_step(trainer, model_loss, p, &report));
        HST_TRY(hst_device_query(on, &info[i]));
    }
    *result = (outcome){report.loss, info[1].allocations - info[0].allocations};
    return HST_OK;
}

/* A whole life, from the device on, of a model with odd sizes. */
static hst_status train(hst_device_options options, hst_dtype dtype, int width, int length,
                        outcome *result) {
    int32_t tokens[2 * 100];
    for (int i = 0; i < COUNT_OF(tokens); i++) tokens[i] = i * 7 % 19;
    hst_trainer_options training = hst_trainer_defaults(dtype);
    training.capture = true;
    hst_device *own_device = hst_device_new(&options);
    hst_context *own_context = hst_context_new(own_device, 1);
    hst_trainer *trainer = hst_trainer_new(own_context, &training);
    problem p = {trainer
                     ? hst_gpt2_new(own_context, &(hst_gpt2_config){1, width, 3, 19, length, 0.1F})
                     : NULL};
    if (p.model) p.tokens = hst_from(own_context, HST_I32, HST_SHAPE(2, length), tokens);
    const hst_status status =
        p.model ? take_steps(own_device, trainer, &p, result) : hst_error_status();
    hst_trainer_free(trainer);
    hst_gpt2_free(p.model);
    hst_context_free(own_context);
    hst_device_free(own_device);
    return status;
}

TEST(a_warm_step_allocates_nothing_and_the_formats_agree) {
    outcome exact = {0}, reduced = {0};
    OK(train(target, HST_FP32, 69, 83, &exact));
    assert_int_equal(exact.warm_allocations, 0);
    for (hst_dtype dtype = HST_FP16; dtype <= HST_BF16; dtype++) {
        OK(train(target, dtype, 69, 83, &reduced));
        assert_int_equal(reduced.warm_allocations, 0);
        NEAR(reduced.loss, exact.loss, 0x1p-8);
    }
}

typedef struct {
    int64_t allowed, outstanding;
} ration;

static void *rationed_allocate(void *user, size_t bytes) {
    ration *r = user;
    void *memory;
    if (r->allowed-- <= 0 || posix_memalign(&memory, 64, bytes) != 0) return NULL;
    r->outstanding++;
    return memory;
}

static void rationed_release(void *user, void *memory) {
    ((ration *)user)->outstanding--;
    free(memory);
}

TEST(each_allocation_can_fail_without_a_leak) {
    hst_device_options options = hst_device_defaults();
    options.threads = 1;
    hst_status status = HST_OUT_OF_MEMORY;
    int64_t allowed = 0;
    for (; status != HST_OK; allowed++) {
        ration r = {allowed, 0};
        options.allocator = (hst_allocator){rationed_allocate, rationed_release, &r};
        status = train(options, HST_BF16, 6, 3, &(outcome){0});
        assert_true(status == HST_OK || status == HST_OUT_OF_MEMORY);
        assert_int_equal(r.outstanding, 0);
    }
    assert_true(allowed > 100);
}

static void run_backwards(void *user, int workers, void (*work)(void *, int), void *job) {
    ++*(int *)user;
    while (workers-- > 0) work(job, workers);
}

TEST(the_hosts_own_threads_give_the_same_result) {
    hst_device_options options = hst_device_defaults();
    outcome ours = {0}, theirs = {0};
    int calls = 0;
    OK(train(options, HST_BF16, 69, 83, &ours));
    options.threads = 7;
    options.executor = (hst_executor){run_backwards, &calls};
    OK(train(options, HST_BF16, 69, 83, &theirs));
    assert_true(calls > 0);
    EXACTLY(theirs.loss, ours.loss);
}

TEST(a_forked_child_can_use_threads) {
    hst_device_options options = hst_device_defaults();
    options.threads = 2;
    outcome parents = {0}, childs = {0};
    OK(train(options, HST_BF16, 69, 83, &parents));
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(train(options, HST_BF16, 69, 83, &childs) != HST_OK || childs.loss != parents.loss);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

TEST(a_device_that_is_not_there_is_an_error) {
    hst_device_options options = hst_device_defaults();
    options.name = "metal:0";
    assert_null(hst_device_new(&options));
    FAILS(hst_error_status(), "\"metal:0\"");
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(a_warm_step_allocates_nothing_and_the_formats_agree),
        CASE(each_allocation_can_fail_without_a_leak),
        CASE(the_hosts_own_threads_give_the_same_result),
        CASE(a_forked_child_can_use_threads),
        CASE(a_device_that_is_not_there_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
