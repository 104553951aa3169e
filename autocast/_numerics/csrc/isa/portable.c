/* Vectors and conversions for any CPU, in the compiler's own vector types. */
#include "core/isa.h"

#define TARGET
#define INLINE ALWAYS_INLINE
#define FOR_EACH_KIND(X) X(KIND_FLOAT32) X(KIND_FLOAT16) X(KIND_BFLOAT16)
#define GAIN(kind) 1

typedef float Four __attribute__((vector_size(16))); /* the width that every vector unit has */
typedef struct {
    Four low, high;
} Vector;

INLINE Vector splat(float value)
{
    Four four = {value, value, value, value};
    return (Vector){four, four};
}

INLINE void store(float *values, Vector vector)
{
    memcpy(values, &vector.low, sizeof(Four));
    memcpy(values + 4, &vector.high, sizeof(Four));
}

INLINE Vector add(Vector a, Vector b) { return (Vector){a.low + b.low, a.high + b.high}; }

INLINE Vector multiply_add(Vector a, Vector b, Vector c)
{
    return (Vector){a.low * b.low + c.low, a.high * b.high + c.high};
}

INLINE float add_lanes(Vector lanes)
{
    Four four = lanes.low + lanes.high;
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE void transpose(Vector square[LANES])
{
    float rows[LANES][LANES];
    for (int i = 0; i < LANES; i++)
        store(rows[i], square[i]);
    for (int i = 0; i < LANES; i++)
        square[i] = (Vector){{rows[0][i], rows[1][i], rows[2][i], rows[3][i]},
                             {rows[4][i], rows[5][i], rows[6][i], rows[7][i]}};
}

INLINE Vector load(Kind kind, const char *codes)
{
    float values[LANES];
    if (kind == KIND_FLOAT32) {
        memcpy(values, codes, sizeof values);
    } else {
        uint16_t copy[LANES];
        memcpy(copy, codes, sizeof copy);
        decode_run(&(Format){.kind = kind}, copy, LANES, values);
    }
    Vector vector;
    memcpy(&vector.low, values, sizeof(Four));
    memcpy(&vector.high, values + 4, sizeof(Four));
    return vector;
}

INLINE void load_panel(Kind kind, const char *codes, Vector halves[2])
{
    halves[0] = load(kind, codes);
    halves[1] = load(kind, codes + LANES * size_of(kind));
}

#include "isa/loops.h"

static bool narrow(const Format *format, const float *values, ptrdiff_t count, void *codes,
                   bool saturate)
{
    return encode_run(format, values, count, codes, saturate);
}

static bool supported(void) { return true; }
static ptrdiff_t most_rows(void) { return 8; }

const InstructionSet isa_portable = {
    .name = "portable", .supported = supported, .most_rows = most_rows, .narrow = narrow,
    SHARED_LOOPS};

const InstructionSet *isa = &isa_portable;
