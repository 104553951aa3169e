/* Any CPU, in the compiler's own vector types. */
#define TARGET
enum { LANES = 4, TILE_ROWS = 4 }; /* the width that every vector unit has */

#include "isa/loops/types.h"

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

INLINE Vector load_16(Kind kind, const char *codes)
{
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    Halves halves;
    memcpy(&halves, codes, sizeof halves);
    const Bits bits = __builtin_convertvector(halves, Bits);
    if (kind == KIND_BFLOAT16)
        return (Vector)(bits << 16);
    /* As `decode_float16`. */
    const Words size = (Words)(bits & 0x7fff), is_small = size < 0x400;
    const Words normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & 112 << 23);
    const Words subnormal = (Words)(__builtin_convertvector(size, Vector) * 0x1p-24f);
    return (Vector)((is_small & subnormal) | (~is_small & normal) | (Words)((bits & 0x8000) << 16));
}

#include "isa/portable/primitives.h"
#define to_16 encode_16

#include "isa/loops/all.h"

static bool supported(void) { return true; }

const InstructionSet isa_portable = {
    .name = "portable", .description = "plain C", .supported = supported,
    .depth = 256, .most_rows = 8, SHARED_LOOPS};
