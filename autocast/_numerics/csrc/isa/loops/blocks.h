/* Decodes blocks, and multiplies one row by them where they lie. */

/* How far to fetch ahead of lines that are read STREAMS at a time: to a line in a later turn. */
INLINE ptrdiff_t bytes_ahead(ptrdiff_t stride)
{
    enum { LEAST = 4096 };
    return round_up(greater(LEAST, STREAMS * stride), STREAMS * stride);
}

INLINE void fetch_group(BlockKind kind, const uint8_t *block, int g, ptrdiff_t ahead)
{
    const ptrdiff_t share = block_bytes(kind) / groups_in(kind);
    if (g * share % CACHE_LINE < share)
        prefetch((const char *)block, ahead + g * share);
}

/* Goes on to each line's next block. GCC would derive them all from one counter, and spill. */
INLINE void advance(BlockKind kind, const uint8_t *lines[], int count)
{
    UNROLL
    for (int s = 0; s < count; s++) {
        lines[s] += block_bytes(kind);
        __asm__("" : "+r"(lines[s]));
    }
}

INLINE void decode_groups(BlockKind kind, Reader *read, const uint8_t *blocks, ptrdiff_t first,
                          ptrdiff_t count, ptrdiff_t ahead, float *values)
{
    for (size_t i = (size_t)first; count > 0; count--, i++, values += GROUP) {
        const uint8_t *block = blocks + i / groups_in(kind) * block_bytes(kind);
        const int g = (int)(i % groups_in(kind));
        prefetch((const char *)block, ahead + g * (block_bytes(kind) / groups_in(kind)));
        Vector decoded[VECTORS];
        values_of(trait_of(kind), read(block, g), decoded);
        UNROLL
        for (int v = 0; v < VECTORS; v++)
            store(values + v * LANES, decoded[v]);
    }
}

/* Blocks along the sum */

INLINE Vector add_group_dot(Trait trait, Group group, const float *a, Vector sum)
{
    Vector codes[VECTORS];
    (trait == HAS_OFFSET ? values_of : codes_of)(trait, group, codes);
    const int run = trait == HAS_FACTORS ? VECTORS / 2 : VECTORS; /* that has one scale */
    UNROLL
    for (int first = 0; first < VECTORS; first += run) {
        Vector part = codes[first] * load_floats(a + first * LANES);
        UNROLL
        for (int v = first + 1; v < first + run; v++)
            part = multiply_add(codes[v], load_floats(a + v * LANES), part);
        sum = trait == HAS_OFFSET ? sum + part
                                  : multiply_add(part, scale_of(trait, group, first), sum);
    }
    return sum;
}

/* The row of `a` must be filled up with zeros to whole blocks. */
INLINE void by_block_columns(BlockKind kind, Reader *read, const Tile *tile)
{
    const Tile t = *tile;
    const int columns = groups_in(kind) > 1 ? 2 : STREAMS;
    const ptrdiff_t ahead = bytes_ahead(t.b_stride);
    for (ptrdiff_t j = 0; j < t.n; j += columns) {
        const uint8_t *lines[STREAMS];
        Vector sums[STREAMS];
        UNROLL
        for (int s = 0; s < columns; s++) { /* The last column stands in for any beyond it. */
            lines[s] = (const uint8_t *)t.b + lesser(j + s, t.n - 1) * t.b_stride;
            sums[s] = splat(0);
        }
        for (ptrdiff_t p = 0; p < t.k; p += block_size(kind), advance(kind, lines, columns)) {
            UNROLL
            for (int g = 0; g < groups_in(kind); g++) {
                UNROLL
                for (int s = 0; s < columns; s++) {
                    fetch_group(kind, lines[s], g, ahead);
                    sums[s] = add_group_dot(trait_of(kind), read(lines[s], g),
                                            t.a + p + g * GROUP, sums[s]);
                }
            }
        }
        UNROLL
        for (int s = 0; s < columns; s++)
            if (j + s < t.n)
                t.c[j + s] += add_lanes(sums[s]);
    }
}

/* Blocks along the result */

INLINE void add_group(Trait trait, Group group, Vector a, Vector sums[VECTORS])
{
    Vector codes[VECTORS];
    (trait == HAS_OFFSET ? values_of : codes_of)(trait, group, codes);
    UNROLL
    for (int v = 0; v < VECTORS; v++)
        sums[v] = multiply_add(codes[v], trait == HAS_OFFSET ? a : a * scale_of(trait, group, v),
                               sums[v]);
}

/* The row of `a` must be filled up with zeros to a multiple of STREAMS, and that of `c` must have
   room for whole blocks. */
INLINE void by_block_rows(BlockKind kind, Reader *read, const Tile *tile)
{
    const Tile t = *tile;
    const int rows = groups_in(kind) > 4 ? 2 : STREAMS;
    const ptrdiff_t ahead = bytes_ahead(t.b_stride);
    for (ptrdiff_t p = 0; p < t.k; p += rows) {
        const uint8_t *lines[STREAMS];
        Vector a[STREAMS];
        UNROLL
        for (int s = 0; s < rows; s++) {
            lines[s] = (const uint8_t *)t.b + lesser(p + s, t.k - 1) * t.b_stride;
            a[s] = splat(t.a[p + s]);
        }
        for (ptrdiff_t j = 0; j < t.n; j += block_size(kind), advance(kind, lines, rows)) {
            UNROLL
            for (int g = 0; g < groups_in(kind); g++) {
                float *c = t.c + j + g * GROUP;
                Vector sums[VECTORS];
                UNROLL
                for (int v = 0; v < VECTORS; v++)
                    sums[v] = load_floats(c + v * LANES);
                UNROLL
                for (int s = 0; s < rows; s++) {
                    fetch_group(kind, lines[s], g, ahead);
                    add_group(trait_of(kind), read(lines[s], g), a[s], sums);
                }
                UNROLL
                for (int v = 0; v < VECTORS; v++)
                    store(c + v * LANES, sums[v]);
            }
        }
    }
}
