/* Linear layers on packed weights. A token's sums are taken in one order, whatever else is in the batch. */
#include "linear.h"

#include <omp.h>

#define TILE (REGISTERS >= 32 ? 12 : 6) /* tokens whose sums fit in the registers */
#define DEPTH (6144 / PANEL)            /* inputs at a time: that much of a panel stays in the L1 cache */
#define BLOCK 132                       /* tokens at a time: that much of x stays in the L2 cache */
#define LINE 16                         /* floats in a cache line */

typedef struct {
    const float *x, *weights;
    const float *bias; /* null after the first inputs */
    const float *ahead; /* weights to fetch meanwhile, `pace` floats for each input */
    float *y;
    int64_t depth, pace, y_stride;
    int add;
} Tile;

INLINE void multiply_tile_of(const int tokens, const Tile *tile) {
    vec sums[TILE][2];
    UNROLLED for (int t = 0; t < tokens; t++) UNROLLED for (int half = 0; half < 2; half++) {
        sums[t][half] = tile->add ? load(tile->y + t * tile->y_stride + half * LANES) : splat(0);
        if (tile->bias) sums[t][half] += load(tile->bias + half * LANES);
    }
    const float *x = tile->x, *weights = tile->weights, *ahead = tile->ahead;
    _Pragma("GCC unroll 2") for (const float *end = x + tile->depth; x < end; x++) {
        UNROLLED for (int line = 0; line < PANEL; line += LINE) __builtin_prefetch(ahead + line, 0, 2);
        vec low = load(weights), high = load(weights + LANES);
        UNROLLED for (int t = 0; t < tokens; t++) {
            sums[t][0] += x[t * DEPTH] * low;
            sums[t][1] += x[t * DEPTH] * high;
        }
        weights += PANEL, ahead += tile->pace;
    }
    UNROLLED for (int t = 0; t < tokens; t++) UNROLLED for (int half = 0; half < 2; half++)
        store(tile->y + t * tile->y_stride + half * LANES, sums[t][half]);
}

static __attribute__((noinline)) void multiply_tile(int tokens, const Tile *tile) {
    switch (tokens) {
#define CASE(n) case n: if (n <= TILE) multiply_tile_of(n, tile); break;
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
}

/* For the last panel, when it has only `outputs`. */
static void multiply_narrow_tile(int tokens, Tile tile, int64_t outputs) {
    float wide[TILE][PANEL] = {0}, *y = tile.y;
    int64_t stride = tile.y_stride;
    for (int t = 0; t < tokens && tile.add; t++) memcpy(wide[t], y + t * stride, outputs * sizeof(float));
    tile.y = wide[0], tile.y_stride = PANEL;
    multiply_tile(tokens, &tile);
    for (int t = 0; t < tokens; t++) memcpy(y + t * stride, wide[t], outputs * sizeof(float));
}

/* At most BLOCK tokens, and the panels [first, end). */
static void multiply_block(const Linear *linear, const float *x, float *y, int64_t tokens, int64_t first, int64_t end,
                           int add) {
    float near[BLOCK][DEPTH] __attribute__((aligned(64)));
    int64_t inputs = linear->inputs, outputs = linear->outputs;
    int64_t tiles = ceil_div(tokens, TILE), depth = ceil_div(inputs, ceil_div(inputs, DEPTH));
    for (int64_t input = 0; input < inputs; input += depth) {
        Tile tile = {.depth = min(depth, inputs - input), .pace = ceil_div(PANEL, tiles), .y_stride = outputs,
                     .add = add || input};
        for (int64_t t = 0; t < tokens; t++) memcpy(near[t], x + t * inputs + input, tile.depth * sizeof(float));
        for (int64_t panel = first; panel < end; panel++) {
            tile.weights = linear->weights + (panel * inputs + input) * PANEL;
            tile.bias = input ? NULL : linear->bias + panel * PANEL;
            /* Each tile fetches its share of the next weights, so that memory and arithmetic are busy together. */
            tile.ahead = linear->weights + (panel + 1 < end ? (panel + 1) * inputs + input
                                                            : first * inputs + input + tile.depth) * PANEL;
            for (int64_t index = 0, t = 0; index < tiles; index++) {
                int count = tokens / tiles + (index < tokens % tiles);
                tile.x = near[t], tile.y = y + t * outputs + panel * PANEL;
                if ((panel + 1) * PANEL <= outputs) multiply_tile(count, &tile);
                else multiply_narrow_tile(count, tile, outputs - panel * PANEL);
                t += count, tile.ahead += tile.depth * PANEL / tiles;
            }
        }
    }
}

void multiply(const Linear *linear, const float *x, float *y, int64_t tokens, int add) {
    int64_t panels = ceil_div(linear->outputs, PANEL), parts = min(omp_get_num_threads(), panels);
    int64_t blocks = ceil_div(tokens, BLOCK);
#pragma omp for schedule(dynamic)
    for (int64_t item = 0; item < blocks * parts; item++) {
        int64_t block = item / parts, part = item % parts;
        int64_t first = tokens * block / blocks, end = tokens * (block + 1) / blocks;
        multiply_block(linear, x + first * linear->inputs, y + first * linear->outputs, end - first,
                       panels * part / parts, panels * (part + 1) / parts, add);
    }
}

void kvtier_linear(const Linear *linear, const float *x, float *y, int64_t tokens, int64_t threads) {
#pragma omp parallel num_threads(threads)
    multiply(linear, x, y, tokens, 0);
}
