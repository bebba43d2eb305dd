/* Paged attention that reads the pool in place.

A vector's lanes are rows: the (token, query head) pairs that share a KV head. Keys and values are then used one number
at a time, just as the pool has them, and the online softmax never sums across a vector.
*/
#include <math.h>

#include "vectors.h"

#define CHUNK 64 /* keys between two updates of the softmax */
#define WIDEST 3 /* vectors of rows in a tile */
#define NO_SCORE -1e30f

enum { FLOAT32, FLOAT16, BFLOAT16 };

/* Neighbouring tokens of one sequence. */
typedef struct {
    int64_t first_token; /* in the batch */
    int64_t position, tokens;
    int64_t table; /* where the sequence's slots start */
} Queries;

typedef struct {
    const char *pool; /* [slot, layer, key or value, KV head, token, dim] */
    const int64_t *slots;
    const Queries *queries;
    float *partials; /* [split, token, head, dim], each normalized by itself; unused with one split */
    float *log_sums; /* [split, token, head], base 2 */
    int64_t dtype, layers, kv_heads, block_size, dim, heads, tokens, query_count, splits, threads;
} Batch;

typedef struct {
    const char *keys[CHUNK], *values[CHUNK];
    int64_t first, count;
} Chunk;

/* Up to WIDEST vectors of rows. Arrays are [dim][vector]. */
typedef struct {
    vec *query, *output, peak[WIDEST], sum[WIDEST];
    ivec position[WIDEST];
    int64_t first_row, width, first_position, last_position;
} Tile;

/* Entries past `count` repeat the last, so that no read leaves the sequence. */
static void find_chunk(const Batch *batch, const int64_t *slots, int64_t layer, int64_t kv_head, int64_t first,
                       int64_t count, Chunk *chunk) {
    int64_t row = batch->dim * (batch->dtype == FLOAT32 ? 4 : 2), page = batch->block_size * row;
    int64_t block = first / batch->block_size, offset = first % batch->block_size;
    chunk->first = first, chunk->count = count;
    for (int64_t key = 0; key < count; block++, offset = 0) {
        int64_t first_page = (slots[block] * batch->layers + layer) * 2 * batch->kv_heads;
        const char *keys = batch->pool + (first_page + kv_head) * page;
        for (; key < count && offset < batch->block_size; key++, offset++) {
            chunk->keys[key] = keys + offset * row;
            chunk->values[key] = keys + offset * row + batch->kv_heads * page;
        }
    }
    for (int64_t key = count; key < CHUNK; key++)
        chunk->keys[key] = chunk->keys[count - 1], chunk->values[key] = chunk->values[count - 1];
}

/* Point the rows at float32 copies of themselves in `wide`. */
static void widen(const char *rows[CHUNK], float *wide, int64_t dim, int64_t dtype) {
    for (int key = 0; key < CHUNK; key++, wide += dim) {
        const uint16_t *narrow = (const uint16_t *)rows[key];
#pragma omp simd
        for (int64_t d = 0; d < dim; d++) {
            uint32_t half = narrow[d], bits = half << 16;
            if (dtype == FLOAT16) {
                uint32_t size = half & 0x7fff;
                float subnormal = (int32_t)size * 0x1p-24f;
                memcpy(&bits, &subnormal, sizeof bits);
                if (size >= 0x400) bits = (size << 13) + ((size >= 0x7c00 ? 224 : 112) << 23);
                bits |= (half & 0x8000) << 16;
            }
            memcpy(wide + d, &bits, sizeof bits);
        }
        rows[key] = (const char *)wide;
    }
}

/* Fold the chunk's first `count` keys into the tile. Meanwhile `ahead` is fetched from memory. */
INLINE void attend_tile_of(const int width, Tile *tile, const Chunk *chunk, const Chunk *ahead, int64_t count,
                           int64_t dim, int64_t window) {
    const int step = width == 1 ? 8 : 4; /* keys, or dimensions, whose sums fit in the registers */
    vec scores[CHUNK][WIDEST], sums[8][WIDEST], peak[WIDEST], fade[WIDEST], sum[WIDEST];

    for (int64_t key = 0; key < count; key += step) {
        const float *const *keys = (const float *const *)chunk->keys + key;
        const float *next = (const float *)ahead->keys[key];
        UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++) sums[i][v] = splat(0);
        _Pragma("GCC unroll 2") for (int64_t d = 0; d < dim; d++) {
            __builtin_prefetch(next + d * step, 0, 2);
            UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++)
                sums[i][v] += keys[i][d] * tile->query[d * width + v];
        }
        UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++)
            scores[key + i][v] = sums[i][v];
    }

    if (chunk->first + count - 1 > tile->first_position || tile->last_position - chunk->first >= window)
        for (int64_t key = 0; key < count; key++) UNROLLED for (int v = 0; v < width; v++) {
            ivec distance = tile->position[v] - (int32_t)(chunk->first + key);
            scores[key][v] = where((distance < 0) | (distance >= (int32_t)window), splat(-INFINITY), scores[key][v]);
        }

    UNROLLED for (int v = 0; v < width; v++) peak[v] = tile->peak[v], sum[v] = splat(0);
    for (int64_t key = 0; key < count; key++) UNROLLED for (int v = 0; v < width; v++)
        peak[v] = where(scores[key][v] > peak[v], scores[key][v], peak[v]);
    for (int64_t key = 0; key < count; key++) UNROLLED for (int v = 0; v < width; v++)
        sum[v] += scores[key][v] = exp2_negative(scores[key][v] - peak[v]);
    UNROLLED for (int v = 0; v < width; v++) {
        fade[v] = exp2_negative(tile->peak[v] - peak[v]);
        tile->peak[v] = peak[v], tile->sum[v] = tile->sum[v] * fade[v] + sum[v];
    }

    for (int64_t d = 0; d < dim; d += step) {
        vec *output = tile->output + d * width;
        const float *next = (const float *)ahead->values[(int32_t)d * CHUNK / (int32_t)dim];
        UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++)
            sums[i][v] = output[i * width + v] * fade[v];
        _Pragma("GCC unroll 2") for (int64_t key = 0; key < count; key++) {
            __builtin_prefetch(next + key * step, 0, 2);
            const float *value = (const float *)chunk->values[key] + d;
            UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++)
                sums[i][v] += value[i] * scores[key][v];
        }
        UNROLLED for (int i = 0; i < step; i++) UNROLLED for (int v = 0; v < width; v++)
            output[i * width + v] = sums[i][v];
    }
}

static __attribute__((noinline)) void attend_tile(Tile *tile, const Chunk *chunk, const Chunk *ahead, int64_t dim,
                                                  int64_t window) {
    int64_t count = min(chunk->count, tile->last_position + 1 - chunk->first);
    if (count <= 0) return;
    if (tile->width == 1) attend_tile_of(1, tile, chunk, ahead, count, dim, window);
    else if (tile->width == 2) attend_tile_of(2, tile, chunk, ahead, count, dim, window);
    else attend_tile_of(3, tile, chunk, ahead, count, dim, window);
}

typedef struct {
    const float *query, *sinks;
    float *output;
    int64_t token_stride, head_stride, layer, window;
    float scale;
} Call;

/* One KV head, against one split of the keys that these queries see. */
static void attend_split(const Batch *batch, const Call *call, const Queries *queries, int64_t kv_head, int64_t split) {
    int64_t dim = batch->dim, group = batch->heads / batch->kv_heads, rows = queries->tokens * group;
    int64_t vectors = ceil_div(rows, LANES), tile_count = ceil_div(vectors, WIDEST);
    vec query[vectors * dim], output[vectors * dim];
    Tile tiles[tile_count];
    memset(output, 0, sizeof output);

    for (int64_t index = 0, used = 0; index < tile_count; used += tiles[index++].width) {
        Tile *tile = &tiles[index];
        tile->query = query + used * dim, tile->output = output + used * dim, tile->first_row = used * LANES;
        tile->width = vectors / tile_count + (index < vectors % tile_count);
        tile->first_position = queries->position + tile->first_row / group;
        for (int v = 0; v < WIDEST; v++) tile->peak[v] = splat(NO_SCORE), tile->sum[v] = splat(0);
        for (int64_t lane = 0; lane < tile->width * LANES; lane++) {
            int64_t row = min(tile->first_row + lane, rows - 1), token = row / group; /* spare lanes repeat a row */
            const float *from = call->query + (queries->first_token + token) * call->token_stride
                                + (kv_head * group + row % group) * call->head_stride;
            for (int64_t d = 0; d < dim; d++)
                ((float *)tile->query)[d * tile->width * LANES + lane] = from[d] * (call->scale * LOG2_E);
            tile->position[lane / LANES][lane % LANES] = tile->last_position = queries->position + token;
            if (call->sinks && split == 0) { /* the softmax starts as if it had seen one key, whose value is zero */
                float sink = call->sinks[kv_head * group + row % group] * LOG2_E;
                tile->peak[lane / LANES][lane % LANES] = sink < NO_SCORE ? NO_SCORE : sink;
                tile->sum[lane / LANES][lane % LANES] = 1;
            }
        }
    }

    int64_t oldest = max(0, queries->position + 1 - call->window), end = queries->position + queries->tokens;
    int64_t share = ceil_div(end - oldest, batch->splits * CHUNK) * CHUNK, first = oldest + split * share;
    end = min(end, first + share);
    const int64_t *slots = batch->slots + queries->table;
    float wide[batch->dtype == FLOAT32 ? 1 : 2 * CHUNK * dim];
    Chunk chunks[2], *chunk = &chunks[0], *ahead = &chunks[1];
    if (first < end) find_chunk(batch, slots, call->layer, kv_head, first, min(CHUNK, end - first), chunk);
    for (; first < end; first += CHUNK) {
        int64_t left = end - first - CHUNK;
        if (left > 0) find_chunk(batch, slots, call->layer, kv_head, first + CHUNK, min(CHUNK, left), ahead);
        if (batch->dtype != FLOAT32) {
            widen(chunk->keys, wide, dim, batch->dtype);
            widen(chunk->values, wide + CHUNK * dim, dim, batch->dtype);
        }
        for (int64_t index = 0; index < tile_count; index++)
            attend_tile(&tiles[index], chunk, left > 0 && index == tile_count - 1 ? ahead : chunk, dim, call->window);
        Chunk *done = chunk;
        chunk = ahead, ahead = done;
    }

    for (const Tile *tile = tiles; tile < tiles + tile_count; tile++)
        for (int64_t lane = 0; lane < min(tile->width * LANES, rows - tile->first_row); lane++) {
            int64_t row = tile->first_row + lane, token = queries->first_token + row / group;
            int64_t at = (split * batch->tokens + token) * batch->heads + kv_head * group + row % group;
            float sum = tile->sum[lane / LANES][lane % LANES], inverse = sum == 0 && batch->splits > 1 ? 0 : 1 / sum;
            float *to = (batch->splits > 1 ? batch->partials : call->output) + at * dim;
            for (int64_t d = 0; d < dim; d++) to[d] = ((float *)tile->output)[d * tile->width * LANES + lane] * inverse;
            if (batch->splits > 1) batch->log_sums[at] = tile->peak[lane / LANES][lane % LANES] + log2f(sum);
        }
}

static void merge_splits(const Batch *batch, int64_t row, float *output) {
    int64_t rows = batch->tokens * batch->heads, dim = batch->dim;
    float peak = -INFINITY, sum = 0;
    for (int64_t split = 0; split < batch->splits; split++) peak = fmaxf(peak, batch->log_sums[split * rows + row]);
    memset(output, 0, dim * sizeof(float));
    for (int64_t split = 0; split < batch->splits; split++) {
        float weight = exp2f(batch->log_sums[split * rows + row] - peak);
        const float *partial = batch->partials + (split * rows + row) * dim;
        sum += weight;
#pragma omp simd
        for (int64_t d = 0; d < dim; d++) output[d] += weight * partial[d];
    }
#pragma omp simd
    for (int64_t d = 0; d < dim; d++) output[d] /= sum;
}

/* `dim` is a multiple of 8. The output is [token, head, dim]. A window of 0 is none. `sinks` may be NULL. */
void kvtier_attend(const Batch *batch, const float *query, int64_t token_stride, int64_t head_stride, int64_t layer,
                   float scale, int64_t window, const float *sinks, float *output) {
    window = window ? min(window, INT32_MAX) : INT32_MAX;
    Call call = {query, sinks, output, token_stride, head_stride, layer, window, scale};
    int64_t per_queries = batch->kv_heads * batch->splits;
#pragma omp parallel num_threads(batch->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t item = 0; item < batch->query_count * per_queries; item++)
            attend_split(batch, &call, batch->queries + item / per_queries, item % batch->kv_heads,
                         item % per_queries / batch->kv_heads);
        if (batch->splits > 1) {
#pragma omp for nowait
            for (int64_t row = 0; row < batch->tokens * batch->heads; row++)
                merge_splits(batch, row, output + row * batch->dim);
        }
    }
}
