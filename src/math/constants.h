/* Constants that kernels share with the plain definitions of their ops. */
#ifndef HST_MATH_CONSTANTS_H
#define HST_MATH_CONSTANTS_H

#define GELU_A 1.59576912F /* 2 sqrt(2 / pi) */
#define GELU_B (GELU_A * 0.044715F)

#define GELU_FLAT 16.0F /* further out the slope is 0 or 1, and the cubic could overflow */

#endif
