/* Vectors and conversions for 64-bit Arm, on which NEON is always present. */
#include "core/isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define TARGET
#define INLINE ALWAYS_INLINE
#define FOR_EACH_KIND(X) \
    X(KIND_FLOAT32) X(KIND_FLOAT16) X(KIND_BFLOAT16) X(KIND_E4M3FN) X(KIND_E5M2)
#define GAIN(kind) ((kind) == KIND_E4M3FN ? 256 : 1)

typedef struct {
    float32x4_t low, high;
} Vector;

INLINE void store(float *values, Vector vector)
{
    vst1q_f32(values, vector.low);
    vst1q_f32(values + 4, vector.high);
}

INLINE Vector splat(float value) { return (Vector){vdupq_n_f32(value), vdupq_n_f32(value)}; }

INLINE Vector add(Vector a, Vector b)
{
    return (Vector){vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)};
}

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
    return (Vector){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

INLINE float add_lanes(Vector lanes)
{
    float32x4_t four = vaddq_f32(lanes.low, lanes.high);
    return vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)));
}

INLINE void transpose(Vector square[LANES])
{
    /* Interleaving the first half of the rows with the second, three times over. */
    for (int round = 0; round < 3; round++) {
        Vector mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            const Vector a = square[i], b = square[i + LANES / 2];
            mixed[2 * i] = (Vector){vzip1q_f32(a.low, b.low), vzip2q_f32(a.low, b.low)};
            mixed[2 * i + 1] = (Vector){vzip1q_f32(a.high, b.high), vzip2q_f32(a.high, b.high)};
        }
        for (int i = 0; i < LANES; i++)
            square[i] = mixed[i];
    }
}

INLINE Vector from_float16(uint16x8_t codes)
{
    float16x8_t halves = vreinterpretq_f16_u16(codes);
    return (Vector){vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

/* Values divided by their gain. */
INLINE Vector load_scaled(Kind kind, const char *codes)
{
    switch (kind) {
    case KIND_FLOAT16:
        return from_float16(vld1q_u16((const uint16_t *)codes));
    case KIND_BFLOAT16: {
        uint16x8_t upper = vld1q_u16((const uint16_t *)codes);
        return (Vector){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(upper), 16)),
                        vreinterpretq_f32_u32(vshll_high_n_u16(upper, 16))};
    }
    case KIND_E5M2: /* the upper byte of a float16 */
        return from_float16(vshll_n_u8(vld1_u8((const uint8_t *)codes), 8));
    case KIND_E4M3FN: { /* as in isa_avx2.c */
        uint16x8_t shifted = vreinterpretq_u16_s16(vshll_n_s8(vld1_s8((const int8_t *)codes), 7));
        uint16x8_t flips = vaddq_u16(shifted, vdupq_n_u16(0x80));
        return from_float16(veorq_u16(shifted, vandq_u16(flips, vdupq_n_u16(0x4000))));
    }
    default:
        return (Vector){vld1q_f32((const float *)codes), vld1q_f32((const float *)codes + 4)};
    }
}

INLINE Vector load(Kind kind, const char *codes)
{
    const Vector scaled = load_scaled(kind, codes);
    if (GAIN(kind) == 1)
        return scaled;
    return (Vector){vmulq_n_f32(scaled.low, GAIN(kind)), vmulq_n_f32(scaled.high, GAIN(kind))};
}

INLINE void load_panel(Kind kind, const char *codes, Vector halves[2])
{
    halves[0] = load_scaled(kind, codes);
    halves[1] = load_scaled(kind, codes + LANES * size_of(kind));
}

#include "isa/loops.h"

/* Takes values as if all were in range, and returns whether they were. */
INLINE bool narrow_to_float16(const float *values, ptrdiff_t count, uint16_t *codes)
{
    uint16x8_t largest = vdupq_n_u16(0);
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        const Vector wide = load_floats(values + i);
        uint16x8_t made =
            vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(wide.low), wide.high));
        vst1q_u16(codes + i, made);
        largest = vmaxq_u16(largest, vandq_u16(made, vdupq_n_u16(0x7fff)));
    }
    return vmaxvq_u16(largest) <= 0x7bff;
}

static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate)
{
    ptrdiff_t done = count / LANES * LANES;
    if (format->kind != KIND_FLOAT16 || !narrow_to_float16(values, done, codes))
        done = 0;
    return encode_run(format, values + done, count - done, (char *)codes + done * format->size,
                      saturate);
}

static bool supported(void) { return true; }

/* Not measured on Arm, so BLAS keeps whatever is not bound by memory. */
static ptrdiff_t most_rows(void) { return 32; }

const InstructionSet isa_neon = {
    .name = "neon", .supported = supported, .most_rows = most_rows, .narrow = narrow, SHARED_LOOPS};

#endif
