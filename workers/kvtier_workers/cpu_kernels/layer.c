/* A Llama-like layer in float32, as the two halves on either side of its attention. */
#include <math.h>

#include "linear.h"

typedef struct {
    Linear qkv, out, gate_and_up, down;
    const float *before_attention, *before_mlp; /* weights of norms */
    const float *query_norm, *key_norm;         /* null if the model has none */
    int64_t index, heads;
    float epsilon;
} Layer;

/* One step's tokens. `normed`, `qkv`, `gate_and_up` and `gated` are scratch, each [token, width]. */
typedef struct {
    float *pool; /* [slot, layer, key or value, KV head, token, dim] */
    const int64_t *slots, *positions;
    const float *cos, *sin; /* [token, dim] */
    float *normed, *qkv, *gate_and_up, *gated;
    int64_t layers, kv_heads, block_size, dim, threads;
} Step;

static void normalize(const float *x, const float *weights, float *y, int64_t width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + epsilon);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) y[i] = x[i] * scale * weights[i];
}

static void normalize_all(const Layer *layer, const Step *step, const float *x, const float *weights, int64_t tokens) {
    int64_t width = layer->qkv.inputs;
#pragma omp for
    for (int64_t t = 0; t < tokens; t++)
        normalize(x + t * width, weights, step->normed + t * width, width, layer->epsilon);
}

static void rotate(float *head, const float *cos, const float *sin, int64_t half) {
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = low * cos[i] - high * sin[i];
        head[half + i] = high * cos[i] + low * sin[i];
    }
}

/* silu(gate) * up */
static void apply_gate(const float *gate, const float *up, float *y, int64_t width) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES) {
        vec x = load(gate + i), small = exp2_negative(where(x < 0, x, -x) * LOG2_E);
        store(y + i, where(x < 0, x * small, x) / (1 + small) * load(up + i));
    }
    for (; i < width; i++) y[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

/* Write the tokens' keys and values to the pool. Their queries are then the start of each row of `qkv`. */
void kvtier_store(const Layer *layer, const Step *step, const float *x, int64_t tokens) {
    int64_t dim = step->dim, pages = 2 * step->kv_heads;
#pragma omp parallel num_threads(step->threads)
    {
        normalize_all(layer, step, x, layer->before_attention, tokens);
        multiply(&layer->qkv, step->normed, step->qkv, tokens, 0);
#pragma omp for nowait
        for (int64_t t = 0; t < tokens; t++) {
            float *heads = step->qkv + t * layer->qkv.outputs;
            for (int64_t head = 0; head < layer->heads + step->kv_heads; head++) {
                const float *norm = head < layer->heads ? layer->query_norm : layer->key_norm;
                if (norm) normalize(heads + head * dim, norm, heads + head * dim, dim, layer->epsilon);
                rotate(heads + head * dim, step->cos + t * dim, step->sin + t * dim, dim / 2);
            }
            int64_t first_page = (step->slots[t] * step->layers + layer->index) * pages;
            int64_t offset = step->positions[t] % step->block_size;
            for (int64_t page = 0; page < pages; page++)
                memcpy(step->pool + ((first_page + page) * step->block_size + offset) * dim,
                       heads + (layer->heads + page) * dim, dim * sizeof(float));
        }
    }
}

/* Add the attention's output to x, and then the MLP's. */
void kvtier_finish(const Layer *layer, const Step *step, float *x, const float *attended, int64_t tokens) {
    int64_t width = layer->down.inputs;
#pragma omp parallel num_threads(step->threads)
    {
        multiply(&layer->out, attended, x, tokens, 1);
        normalize_all(layer, step, x, layer->before_mlp, tokens);
        multiply(&layer->gate_and_up, step->normed, step->gate_and_up, tokens, 0);
#pragma omp for
        for (int64_t t = 0; t < tokens; t++) {
            const float *gate = step->gate_and_up + t * 2 * width;
            apply_gate(gate, gate + width, step->gated + t * width, width);
        }
        multiply(&layer->down, step->gated, x, tokens, 1);
    }
}
