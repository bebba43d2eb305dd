/* Vectors of floats, in the notation that GCC and Clang share. The build defines LANES for the processor. */
#pragma once
#include <stdint.h>
#include <string.h>

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

/* With constant bounds, these two turn small arrays of vectors into registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#define LOG2_E 1.44269504089f

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec where(ivec condition, vec a, vec b) { return (vec)((condition & (ivec)a) | (~condition & (ivec)b)); }

INLINE vec load(const float *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

/* 2^x for x <= 0, within 3e-7. NaN stays NaN. Below 2^-100 it is 0, since subnormal numbers are slow. */
INLINE vec exp2_negative(vec x) {
    const float rounder = 12582912.0f + 127; /* adding it leaves round(x) + 127 in the low bits */
    typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
    vec rounded = x + rounder, f = x - (rounded - rounder);
    vec power = 1.3264727e-3f * f + 9.6715130e-3f;
    power = power * f + 5.5507337e-2f;
    power = power * f + 2.4022242e-1f;
    power = power * f + 6.9314698e-1f;
    power = power * f + 1.0f;
    return (vec)(~(x < -100.0f) & (ivec)(power * (vec)((uvec)rounded << 23)));
}
