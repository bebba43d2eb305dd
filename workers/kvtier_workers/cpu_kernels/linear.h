#pragma once
#include "vectors.h"

/* Weights are [panel, input, PANEL outputs], so a product reads them once, in order. The last panel is padded. */
#define PANEL (2 * LANES)

typedef struct {
    const float *weights, *bias; /* the bias is padded too, and zeros if the layer has none */
    int64_t inputs, outputs;
} Linear;

/* y = linear(x), or with `add`, y += linear(x). Every thread of a parallel region calls it. */
__attribute__((visibility("hidden")))
void multiply(const Linear *linear, const float *x, float *y, int64_t tokens, int add);
