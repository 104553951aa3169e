/* 64-bit Arm, on which NEON is always present. */
#include "core/isa.h"

#if !defined(__aarch64__)
const InstructionSet isa_neon = {.name = "neon"};
#else
#include <arm_neon.h>

#define TARGET
enum { LANES = 4, TILE_ROWS = 10 }; /* A tile's sums take 20 of the 32 registers. */

#include "isa/loops/types.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

INLINE Vector load_16(Kind kind, const char *codes)
{
    const uint16x4_t halves = vld1_u16((const uint16_t *)codes);
    return kind == KIND_FLOAT16 ? (Vector)vcvt_f32_f16(vreinterpret_f16_u16(halves))
                                : (Vector)vshll_n_u16(halves, 16);
}

#include "isa/portable/primitives.h"

INLINE Codes to_16(Kind kind, const Vector pair[2], Codes *unrounded)
{
    if (kind == KIND_BFLOAT16)
        return encode_16(kind, pair, unrounded);
    return *unrounded = vreinterpretq_s16_f16(vcvt_high_f16_f32(vcvt_f16_f32(pair[0]), pair[1]));
}

#include "isa/loops/all.h"

static bool supported(void) { return true; }

/* Not measured on Arm, so BLAS keeps whatever is not bound by memory. */
const InstructionSet isa_neon = {
    .name = "neon", .description = "Arm's NEON", .supported = supported,
    .depth = 256, .most_rows = 32, SHARED_LOOPS};

#endif
