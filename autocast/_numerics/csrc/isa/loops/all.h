/* The inner loops, written once for all instruction sets. The file that includes this defines:

   TILE_ROWS                     the rows whose products with a panel fit in the registers
   multiply_add(a, b, c)         a * b + c, rounded once where the CPU can
   larger(a, b), smaller(a, b)   which give b if the two are equal or either is NaN
   larger_codes(a, b)            of signed Codes
   any_lane(words)               whether any bit is set in a comparison's result
   transpose(square)             of LANES vectors
   load_16(kind, codes)          a Vector of float16 or bfloat16 values
   load_eight(kind, codes, to)   the same for eight values
   extend_bytes(bytes, count)    Codes of LANES or PANEL signed bytes
   to_16(kind, pair, &unrounded) Codes of two vectors, right if the `unrounded` codes are finite
   store_bytes(bytes, four)      the values from 0 to 255 in four Words
   nibbles_at(bytes)             Bytes of the low halves of 16 bytes, and then of the high ones
   pick_bytes(sixteen, indices)  Bytes from a table
   PICKS_FLOATS                  whether it has the next two, or else includes no_picks.h
   pick_floats(table, nibbles, ...)      replaces a table of 16 or 32 floats by a group's entries
   bit_of_each(bytes, bit)       of 16 bytes
   extend_to_words(bytes)        Words of LANES signed bytes
   words_among(bytes, v, is_signed)      vector `v` of Bytes; if signed, shifted by SIGNED_SHIFT
   copy_part(spare, from, bytes, fill)   fewer bytes than a float32 panel has, filled up to that

   `kind`, `rows` and the like are constants wherever an INLINE function is called: each call
   compiles to a loop of its own, with its sums in registers. */
#include "isa/loops/vectors.h"

#include "isa/loops/activations.h"
#include "isa/loops/conversions.h"
#include "isa/loops/elementwise.h"
#include "isa/loops/folds.h"
#include "isa/loops/packing.h"
#include "isa/loops/panels.h"
#include "isa/loops/rows.h"
#include "isa/loops/streams.h"

#include "isa/loops/groups.h"

#include "isa/loops/blocks.h"

#define DEFINE_PACK(name, kind)                                                            \
    TARGET static void name##_##kind(const char *source, ptrdiff_t stride, ptrdiff_t rows, \
                                     ptrdiff_t columns, Panels target)                     \
    {                                                                                      \
        name(kind, source, stride, rows, columns, target);                                 \
    }
#define DEFINE_MATRIX_LOOPS(kind, ...)                                                 \
    TARGET static void by_rows_##kind(const Tile *tile) { by_rows(kind, tile); }       \
    TARGET static void by_columns_##kind(const Tile *tile) { by_columns(kind, tile); } \
    DEFINE_PACK(pack_rows, kind)                                                       \
    DEFINE_PACK(pack_columns, kind)
FOR_EACH_VECTOR_KIND(DEFINE_MATRIX_LOOPS)

#define DEFINE_BLOCK_PRODUCT(loop, name) \
    TARGET static void loop##_##name(const Tile *t) { loop(BLOCKS_##name, group_of_##name, t); }
#define DEFINE_BLOCK_LOOPS(name, ...)                                                      \
    TARGET static void decode_##name(const char *blocks, ptrdiff_t first, ptrdiff_t count, \
                                     ptrdiff_t ahead, float *values)                       \
    {                                                                                      \
        decode_groups(BLOCKS_##name, group_of_##name, (const uint8_t *)blocks, first, count, \
                      ahead, values);                                                      \
    }                                                                                      \
    DEFINE_BLOCK_PRODUCT(by_block_rows, name)                                              \
    DEFINE_BLOCK_PRODUCT(by_block_columns, name)
FOR_EACH_BLOCK_KIND(DEFINE_BLOCK_LOOPS)

#define LIST_BLOCK_LOOPS(name, ...) {decode_##name, by_block_rows_##name, by_block_columns_##name},
#define LIST_MATRIX_LOOPS(kind, ...) \
    [kind] = {by_rows_##kind, by_columns_##kind, pack_rows_##kind, pack_columns_##kind},
#define LIST_ACTIVATION_LOOPS(name) {name##_loop, name##_gradient_loop},
#define LIST_ROW_LOOP(name, ...) name,

/* The members of an InstructionSet that come from these files. */
#define SHARED_LOOPS                                                                          \
    .lanes = LANES, .panel = PANEL, .tile_rows = TILE_ROWS, .widen = widen, .narrow = narrow, \
    .round_randomly = round_randomly, .combine = combine, .to_truths = to_truths,             \
    .look_up = look_up, .checksum = checksum, .choose = choice, .sum = sum_rows,              \
    .extreme = extreme_rows, .dot = dot, .find = find, .by_panels = by_panels,                \
    .matrix_loops = {FOR_EACH_VECTOR_KIND(LIST_MATRIX_LOOPS)}, .by_matrices = by_matrices,    \
    .block_loops = {FOR_EACH_BLOCK_KIND(LIST_BLOCK_LOOPS)},                                   \
    .activations = {FOR_EACH_ACTIVATION(LIST_ACTIVATION_LOOPS)},                              \
    .row_kernels = {FOR_EACH_ROW_KERNEL(LIST_ROW_LOOP)}, .attend = attend,                    \
    .attend_back = attend_back
