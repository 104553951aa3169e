/* Decodes blocks, and multiplies one row by them where they lie. */

INLINE void decode_groups(BlockKind kind, GroupOf *group_of, const uint8_t *blocks, ptrdiff_t first,
                          ptrdiff_t count, ptrdiff_t ahead, float *values)
{
    float scales[16];
    for (size_t i = (size_t)first; count > 0; count--, i++, values += GROUP) {
        const uint8_t *block = blocks + i / groups_in(kind) * block_bytes(kind);
        const int g = (int)(i % groups_in(kind));
        prefetch((const char *)block, ahead + g * (block_bytes(kind) / groups_in(kind)));
        Vector decoded[VECTORS];
        const Group group = group_of(block, g, (Scales){&scales, g > 0 && i > (size_t)first});
        values_of(trait_of(kind), group, decoded);
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            store(values + v * LANES, decoded[v]);
    }
}

/* Lines of blocks that are read side by side. Where fewer are left, all are the same line. */
typedef struct {
    const uint8_t *block; /* of the first line */
    ptrdiff_t stride, count;
    uintptr_t ahead;
} Lines;

INLINE int streams_of(BlockKind kind) { return groups_in(kind) > 4 ? 2 : STREAMS; }

INLINE Lines lines_from(BlockKind kind, const Tile *t, ptrdiff_t first, ptrdiff_t left)
{
    const bool are_enough = left >= streams_of(kind);
    const uint8_t *block = (const uint8_t *)t->b + first * t->b_stride;
    return (Lines){block, are_enough ? t->b_stride : 0, are_enough ? streams_of(kind) : 1,
                   (uintptr_t)block + (uintptr_t)greater(4096, AHEAD * t->b_stride)};
}

/* Goes on to the next block of each line. Later lines that have no gaps are fetched as one run. */
INLINE void advance(BlockKind kind, Lines *lines, bool have_gaps)
{
    const ptrdiff_t bytes = block_bytes(kind), streams = streams_of(kind);
    if (have_gaps) {
        UNROLL
        for (ptrdiff_t s = 0; s < streams; s++)
            for (ptrdiff_t at = 0; at < bytes - 16; at += CACHE_LINE)
                prefetch((const char *)lines->ahead, s * lines->stride + at);
        lines->ahead += (uintptr_t)bytes;
    } else {
        UNROLL
        for (ptrdiff_t at = 0; at < streams * bytes; at += CACHE_LINE)
            prefetch((const char *)lines->ahead, at);
        lines->ahead += (uintptr_t)(streams * bytes);
    }
    lines->block += bytes;
    __asm__("" : "+r"(lines->block), "+r"(lines->ahead)); /* Else GCC adds counters and spills. */
}

#define READ_LINE(s, g) group_of(lines.block + s * lines.stride, g, (Scales){scales + s, g > 0})

/* Blocks along the sum */

INLINE void add_group_dot(Trait trait, Group group, const float *a, Vector sums[2])
{
    Vector codes[VECTORS];
    codes_of(trait, group, codes);
    /* So many vectors have one scale yet to be applied. */
    const int run = trait == HAS_OFFSET ? 1 : trait == HAS_FACTORS ? VECTORS / 2 : VECTORS;
    UNROLL
    for (int first = 0; first < VECTORS; first += run) {
        Vector part = codes[first], factor = load_floats(a + first * LANES);
        if (trait != HAS_OFFSET)
            part *= factor, factor = scale_of(trait, group, first);
        UNROLL
        for (int v = first + 1; v < first + run; v++)
            part = multiply_add(codes[v], load_floats(a + v * LANES), part);
        sums[first / run % 2] = multiply_add(part, factor, sums[first / run % 2]);
    }
}

/* The row of `a` must be filled up with zeros to whole blocks. */
INLINE void by_block_columns(BlockKind kind, GroupOf *group_of, const Tile *tile)
{
    const Tile t = *tile;
    Lines lines;
    float scales[STREAMS][16];
    const float gain = gain_in(trait_of(kind), group_of((void *)t.b, 0, (Scales){scales, false}));
    const bool have_gaps = t.b_stride > divide_up(t.k, block_size(kind)) * block_bytes(kind);
    for (ptrdiff_t j = 0; j < t.n; j += lines.count) {
        lines = lines_from(kind, &t, j, t.n - j);
        Vector sums[STREAMS][2] = {0};
        for (const float *a = t.a; a < t.a + t.k; advance(kind, &lines, have_gaps)) {
            UNROLL
            for (int g = 0; g < groups_in(kind); g++, a += GROUP) {
                UNROLL
                for (int s = 0; s < streams_of(kind); s++)
                    add_group_dot(trait_of(kind), READ_LINE(s, g), a, sums[s]);
            }
        }
        UNROLL
        for (int s = 0; s < streams_of(kind); s++)
            if (s < lines.count)
                t.c[j + s] += add_lanes(sums[s][0] + sums[s][1]) * gain;
    }
}

/* Blocks along the result */

INLINE void add_group(Trait trait, Group group, Vector a, Vector sums[VECTORS])
{
    Vector codes[VECTORS];
    codes_of(trait, group, codes);
    UNROLL
    for (int v = 0; v < VECTORS; v++)
        sums[v] = multiply_add(codes[v], trait == HAS_OFFSET ? a : a * scale_of(trait, group, v),
                               sums[v]);
}

/* The row of `c` must have room for whole blocks. */
INLINE void by_block_rows(BlockKind kind, GroupOf *group_of, const Tile *tile)
{
    const Tile t = *tile;
    Lines lines;
    float scales[STREAMS][16];
    const float gain = gain_in(trait_of(kind), group_of((void *)t.b, 0, (Scales){scales, false}));
    const bool have_gaps = t.b_stride > divide_up(t.n, block_size(kind)) * block_bytes(kind);
    for (ptrdiff_t p = 0; p < t.k; p += lines.count) {
        lines = lines_from(kind, &t, p, t.k - p);
        Vector a[STREAMS];
        UNROLL
        for (int s = 0; s < streams_of(kind); s++)
            a[s] = splat(s < lines.count ? t.a[p + s] * gain : 0);
        for (float *c = t.c; c < t.c + t.n; advance(kind, &lines, have_gaps)) {
            UNROLL
            for (int g = 0; g < groups_in(kind); g++, c += GROUP) {
                Vector sums[VECTORS];
                UNROLL
                for (int v = 0; v < VECTORS; v++)
                    sums[v] = load_floats(c + v * LANES);
                UNROLL
                for (int s = 0; s < streams_of(kind); s++)
                    add_group(trait_of(kind), READ_LINE(s, g), a[s], sums);
                UNROLL
                for (int v = 0; v < VECTORS; v++)
                    store(c + v * LANES, sums[v]);
            }
        }
    }
}
