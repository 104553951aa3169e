/* Inner loops in plain C, written so that a compiler can vectorise them. */
#include "isa.h"
#include "stochastic.h"

enum { LANES = 16 };

static bool supported(void) { return true; }

static void widen(const Format *format, const void *codes, ptrdiff_t count, float *values)
{
    decode_run(format, codes, count, values);
}

static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate)
{
    return encode_run(format, values, count, codes, saturate);
}

static void chance(const Format *format, const float *values, ptrdiff_t count, float *chosen,
                   uint64_t key, uint64_t position)
{
    choose_neighbours(format, values, count, chosen, key, position);
}

static void by_rows(const Tile *t)
{
    for (ptrdiff_t i = 0; i < t->m; i++) {
        float *restrict c = t->c + i * t->c_stride;
        for (ptrdiff_t p = 0; p < t->k; p++) {
            const float *restrict b = (const float *)(t->b + p * t->b_stride);
            float a = t->a[i * t->a_stride + p];
            for (ptrdiff_t j = 0; j < t->n; j++)
                c[j] += a * b[j];
        }
    }
}

static float dot(const float *a, const float *b, ptrdiff_t count)
{
    float lanes[LANES] = {0}, sum = 0;
    ptrdiff_t p = 0;
    for (; p + LANES <= count; p += LANES)
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane] += a[p + lane] * b[p + lane];
    for (int lane = 0; lane < LANES; lane++)
        sum += lanes[lane];
    for (; p < count; p++)
        sum += a[p] * b[p];
    return sum;
}

static void by_columns(const Tile *t)
{
    for (ptrdiff_t j = 0; j < t->n; j++)
        for (ptrdiff_t i = 0; i < t->m; i++)
            t->c[i * t->c_stride + j] +=
                dot(t->a + i * t->a_stride, (const float *)(t->b + j * t->b_stride), t->k);
}

const InstructionSet isa_portable = {
    .name = "portable",
    .supported = supported,
    .widen = widen,
    .narrow = narrow,
    .chance = chance,
    .by_rows = {[KIND_FLOAT32] = by_rows},
    .by_columns = {[KIND_FLOAT32] = by_columns},
};

const InstructionSet *isa = &isa_portable;
