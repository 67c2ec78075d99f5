/* Stores a layer's weights in fp8, says what that lost, and multiplies by them.
 *
 *   cc quantize.c $(pkg-config --cflags --libs halfstep) -lm && ./a.out */
#include <halfstep/halfstep.h>

#include <math.h>
#include <stdio.h>

enum { INPUTS = 512, OUTPUTS = 256 };

static float weights[OUTPUTS][INPUTS], scales[OUTPUTS], x[INPUTS], y[OUTPUTS], exact[OUTPUTS];
static uint8_t codes[OUTPUTS][INPUTS];

static hst_status compare(double *error) {
    const hst_array wide = hst_matrix(weights, HST_FP32, OUTPUTS, INPUTS);
    const hst_array narrow = hst_matrix(codes, HST_E4M3, OUTPUTS, INPUTS);
    hst_gemm_options options = hst_gemm_defaults();
    options.b_scales = hst_vector(scales, HST_FP32, OUTPUTS);
    hst_cast_stats stats = {0};
    HST_TRY(hst_quantize(narrow, options.b_scales, wide, &(hst_cast_options){.stats = &stats}));
    printf("%s saves %lld bytes, with a mean error of %.2f%%\n", hst_dtype_name(narrow.dtype),
           (long long)stats.bytes_saved, 100 * stats.mean_relative_error);

    const hst_array input = hst_vector(x, HST_FP32, INPUTS);
    const hst_array output = hst_vector(y, HST_FP32, OUTPUTS),
                    reference = hst_vector(exact, HST_FP32, OUTPUTS);
    HST_TRY(hst_gemm(output, input, hst_transposed(narrow), &options));
    HST_TRY(hst_gemm(reference, input, hst_transposed(wide), NULL));

    double size;
    HST_TRY(hst_axpy(output, -1, reference));
    HST_TRY(hst_norm(output, error));
    HST_TRY(hst_norm(reference, &size));
    *error /= size;
    return HST_OK;
}

int main(void) {
    for (int i = 0; i < INPUTS; i++) {
        x[i] = cosf((float)(i * i));
        for (int j = 0; j < OUTPUTS; j++) weights[j][i] = 0.02F * sinf((float)(i * (j + 1)));
    }
    double error = NAN;
    if (compare(&error) != HST_OK) puts(hst_error_message());
    printf("the product is off by %.2f%%\n", 100 * error);
    return error < 0.05 ? 0 : 1;
}
