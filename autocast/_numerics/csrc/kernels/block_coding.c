/* Encodes and decodes rows of blocks. The encoders give the bytes of formats/codecs.py, whose
   comments hold for them too. They are plain loops, which compilers vectorise. */
#include <math.h>
#include <stdlib.h>

#include "core/blocks.h"
#include "core/pool.h"
#include "core/status.h"
#include "kernels/kernels.h"

/* Takes finite values and their greatest magnitude. Returns the relative error of the scale. */
typedef float Encoder(const float *restrict x, float largest, uint8_t *restrict block);

static float extreme_of(const float *x, float largest)
{
    int32_t signs = 0;
    for (int i = 0; i < GROUP; i++)
        signs |= (x[i] == largest) | (x[i] == -largest) << 1;
    while (signs == 3 && fabsf(*x) != largest)
        x++;
    return signs == 3 ? *x : signs == 1 ? largest : -largest;
}

/* Returns the scale as it is stored. */
static float store_scale(float scale, uint8_t *block)
{
    uint32_t overflow = 0;
    const uint16_t code = (uint16_t)encode(float16_encoding, 2, false, scale, &overflow);
    memcpy(block, &code, sizeof code);
    return float16_values[code];
}

static float error_of(float stored, float scale, float largest)
{
    return stored == 0 ? largest > 0 : stored / scale - 1;
}

static void store_nibbles(const uint8_t *restrict codes, uint8_t *restrict nibbles)
{
    for (int i = 0; i < GROUP / 2; i++)
        nibbles[i] = (uint8_t)((codes[i] & 15) | codes[i + GROUP / 2] << 4);
}

static float encode_q8_0(const float *restrict x, float largest, uint8_t *restrict block)
{
    const float scale = largest / 127, stored = store_scale(scale, block);
    const float inverse = stored == 0 ? 0 : 1 / scale;
    for (int i = 0; i < GROUP; i++) /* 2y - y, with each cut to an integer, rounds ties away */
        block[2 + i] = (uint8_t)((int32_t)(2 * (x[i] * inverse)) - (int32_t)(x[i] * inverse));
    return error_of(stored, scale, largest);
}

ALWAYS_INLINE float offset_codes(const float *restrict x, float largest, float zero,
                                 uint8_t *restrict block, uint8_t *restrict codes)
{
    const float scale = extreme_of(x, largest) / -zero, stored = store_scale(scale, block);
    const float inverse = stored == 0 ? 0 : 1 / scale;
    for (int i = 0; i < GROUP; i++) {
        const uint8_t code = (uint8_t)(int32_t)(x[i] * inverse + (zero + 0.5f));
        codes[i] = code < (uint8_t)(2 * zero) ? code : (uint8_t)(2 * zero - 1);
    }
    return error_of(stored, scale, largest);
}

static float encode_q4_0(const float *restrict x, float largest, uint8_t *restrict block)
{
    uint8_t codes[GROUP];
    const float error = offset_codes(x, largest, 8, block, codes);
    store_nibbles(codes, block + 2);
    return error;
}

static float encode_q5_0(const float *restrict x, float largest, uint8_t *restrict block)
{
    uint8_t codes[GROUP];
    const float error = offset_codes(x, largest, 16, block, codes);
    for (int i = 0; i < 4; i++) { /* One product gathers a bit from each of eight bytes. */
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        block[2 + i] = (uint8_t)((eight >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56);
    }
    store_nibbles(codes, block + 6);
    return error;
}

static const float iq4_trials[] = {-142, -139, -136, -133, -130, -127, -124, -121, -118, -115,
                                   -112, 101,  105,  109,  113,  117,  121,  125,  129,  133};
enum { TRIALS = sizeof iq4_trials / sizeof *iq4_trials, STEPS = 128, LIMIT = 128 };

static uint8_t iq4_indices[4 * LIMIT + 1];       /* of the level nearest to x, by 2x rounded up */
static float tried_levels[2 * STEPS + 1][TRIALS]; /* by a value's share of the extreme */

ALWAYS_INLINE uint8_t iq4_index(float x)
{
    const float twice = 2 * (x < -LIMIT ? -LIMIT : x > LIMIT ? LIMIT : x);
    return iq4_indices[(int32_t)twice + ((float)(int32_t)twice < twice) + 2 * LIMIT];
}

void encoders_init(void)
{
    for (int place = 0, index = 0; place <= 4 * LIMIT; place++) {
        index += index < 15 && iq4_levels[index] + iq4_levels[index + 1] < place - 2 * LIMIT;
        iq4_indices[place] = (uint8_t)index;
    }
    for (int step = -STEPS; step <= STEPS; step++)
        for (int t = 0; t < TRIALS; t++)
            tried_levels[step + STEPS][t] = iq4_levels[iq4_index(iq4_trials[t] * step / STEPS)];
}

static float encode_iq4_nl(const float *restrict x, float largest, uint8_t *restrict block)
{
    const float extreme = extreme_of(x, largest);
    float units[GROUP], cross[TRIALS] = {0}, square[TRIALS] = {0}, best = 0, scale = 0;
    for (int i = 0; i < GROUP; i++)
        units[i] = x[i] / (extreme == 0 ? 1 : extreme);
    for (int i = 0; i < GROUP; i++) {
        const float *levels = tried_levels[(int32_t)(units[i] * STEPS + (STEPS + 0.5f))];
        _Pragma("GCC unroll 5")
        for (int t = 0; t < TRIALS; t++)
            cross[t] += levels[t] * units[i], square[t] += levels[t] * levels[t];
    }
    for (int t = 0; t < TRIALS; t++)
        if (cross[t] / square[t] * cross[t] > best)
            scale = cross[t] / square[t], best = scale * cross[t];
    const float stored = store_scale(scale *= extreme, block);
    const float inverse = stored == 0 ? 0 : 1 / stored;
    uint8_t codes[GROUP];
    for (int i = 0; i < GROUP; i++)
        codes[i] = iq4_index(x[i] * inverse);
    store_nibbles(codes, block + 2);
    return error_of(stored, scale, largest);
}

static float encode_mxfp4(const float *restrict x, float largest, uint8_t *restrict block)
{
    static const float halfways[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5};
    const float exponent = floorf((float)log2(largest)) + 125;
    *block = exponent >= 0 ? (uint8_t)exponent : 0;
    const float inverse = exponent >= 0 ? mxfp4_scales[255 - *block] : 0;
    uint8_t codes[GROUP];
    for (int i = 0; i < GROUP; i++) {
        int32_t size = 0;
        for (int h = 0; h < 7; h++)
            size += halfways[h] < fabsf(x[i]) * inverse;
        codes[i] = (uint8_t)(size + 8 * ((x[i] < 0) & (size > 0)));
    }
    store_nibbles(codes, block + 1);
    return exponent > 252 ? INFINITY : exponent < 0 && largest > 0;
}

ALWAYS_INLINE float encode_floats(int count, const float *restrict x, float largest,
                                  uint8_t *restrict block)
{
    static const Format e4m3 = {KIND_E4M3FN, 1, {3, 7, 0x7e, 0x7f, 0x7f, true}};
    const float scale = largest / 448 >= 0x1p-126f ? largest / 448 : 0;
    const float divisor = scale > 0 ? scale : INFINITY;
    float scaled[MOST_BLOCK_SIZE];
    for (int i = 0; i < count; i++)
        scaled[i] = x[i] / divisor;
    memcpy(block, &scale, sizeof scale);
    isa->narrow(&e4m3, scaled, count, block + sizeof scale, false);
    return isinf(scale * 448) ? INFINITY : scale == 0 && largest > 0;
}

static float encode_e4m3(const float *restrict x, float largest, uint8_t *restrict block)
{
    return encode_floats((int)block_size(BLOCKS_e4m3), x, largest, block);
}

static float encode_e4m3_32(const float *restrict x, float largest, uint8_t *restrict block)
{
    return encode_floats(GROUP, x, largest, block);
}

#define ENCODER(name) [BLOCKS_##name] = encode_##name,
static Encoder *const encoders[BLOCK_KIND_COUNT] = {
    ENCODER(q8_0) ENCODER(q5_0) ENCODER(q4_0) ENCODER(iq4_nl) ENCODER(mxfp4) ENCODER(e4m3)
    ENCODER(e4m3_32)};

bool can_encode(BlockKind kind) { return encoders[kind] != NULL; }

/* Returns the sum of the squares. */
static double measure(const float *x, ptrdiff_t count, float *largest)
{
    enum { SUMS = 8 };
    double squares[SUMS] = {0}, total = 0;
    int32_t top = 0;
    for (ptrdiff_t i = 0; i < count; i += SUMS)
        for (int j = 0; j < SUMS; j++)
            squares[j] += (double)x[i + j] * x[i + j];
    for (ptrdiff_t i = 0; i < count; i++) {
        const int32_t size = (int32_t)(bits_of(x[i]) & ~FLOAT32_SIGN);
        top = size > top ? size : top;
    }
    for (int j = 0; j < SUMS; j++)
        total += squares[j];
    *largest = float_of((uint32_t)top);
    return total;
}

typedef struct {
    const BlockCoding *coding;
    ptrdiff_t per_row, count, share; /* in blocks: of a row, of all rows, and of a task */
    Squares *squares;                /* of each task */
} Tasks;

static Tasks tasks_of(const BlockCoding *coding)
{
    const ptrdiff_t size = block_size(coding->kind);
    const ptrdiff_t per_row = divide_up(coding->values.shape[1], size);
    return (Tasks){coding, per_row, coding->values.shape[0] * per_row, TASK_VALUES / size};
}

static int encode_task(const void *data, ptrdiff_t index)
{
    const Tasks *job = data;
    const View *values = &job->coding->values;
    const BlockKind kind = job->coding->kind;
    const ptrdiff_t size = block_size(kind), length = values->shape[1], first = index * job->share;
    ptrdiff_t row = first / job->per_row, at = first % job->per_row * size;
    Squares squares = {0, 0};
    for (ptrdiff_t i = first; i < lesser(first + job->share, job->count); i++, at += size) {
        if (at >= length)
            row++, at = 0;
        const char *source = values->data + row * values->strides[0] + at * values->strides[1];
        float copy[MOST_BLOCK_SIZE], largest;
        const float *x = (const float *)source;
        if (at + size > length || values->strides[1] != sizeof(float)) {
            for (ptrdiff_t j = 0; j < size; j++)
                copy[j] = at + j < length ? *(const float *)(source + j * values->strides[1]) : 0;
            x = copy;
        }
        const double total = measure(x, size, &largest);
        uint8_t *block = (uint8_t *)job->coding->blocks + i * block_bytes(kind);
        const double error = isfinite(total) ? encoders[kind](x, largest, block) : 0;
        squares.total += total, squares.lost += total * error * error;
    }
    job->squares[index] = squares;
    return 0;
}

int encode_blocks_run(const BlockCoding *coding, Squares *squares)
{
    Tasks job = tasks_of(coding);
    const ptrdiff_t count = divide_up(job.count, job.share);
    if (!(job.squares = malloc((size_t)count * sizeof(Squares))))
        return STATUS_NO_MEMORY;
    pool_run(encode_task, &job, count, true);
    *squares = (Squares){0, 0};
    for (ptrdiff_t i = 0; i < count; i++)
        squares->total += job.squares[i].total, squares->lost += job.squares[i].lost;
    free(job.squares);
    return 0;
}

static int decode_task(const void *data, ptrdiff_t index)
{
    const Tasks *job = data;
    const BlockCoding *coding = job->coding;
    const ptrdiff_t size = block_size(coding->kind), length = coding->values.shape[1];
    const ptrdiff_t end = lesser((index + 1) * job->share, job->count);
    const Format format = {KIND_BLOCKS, 1, .block_kind = coding->kind, .blocks = coding->blocks};
    for (ptrdiff_t i = index * job->share, run; i < end; i += run) {
        const ptrdiff_t row = i / job->per_row, at = i % job->per_row * size;
        run = lesser(end, (row + 1) * job->per_row) - i;
        decode_values(&format, coding->blocks + i * size, lesser(run * size, length - at),
                      (float *)coding->values.data + row * length + at);
    }
    return 0;
}

int decode_blocks_run(const BlockCoding *coding)
{
    const Tasks job = tasks_of(coding);
    return pool_run(decode_task, &job, divide_up(job.count, job.share),
                    view_size(&coding->values) >= PARALLEL_VALUES);
}
