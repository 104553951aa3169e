/* Products with few rows, which read each value of `b` once, where it lies. */

enum {
    /* Rows or columns read side by side. With more, a stride that is a power of two fills one set
       of the cache. */
    STREAMS = 4,
    AHEAD = 2 * STREAMS /* how many rows or columns on to prefetch */
};

/* Products whose `b` has contiguous rows */

/* c[:rows, j:j + panels * PANEL] += a[:rows] @ b[:, the same columns] */
INLINE void add_rows(Kind kind, int rows, int panels, bool ragged, const Tile *t, ptrdiff_t j)
{
    const ptrdiff_t a_stride = t->a_stride, b_stride = t->b_stride, c_stride = t->c_stride;
    const ptrdiff_t panel_bytes = PANEL * size_of(kind), depth = ragged ? t->k : STREAMS;
    const char *b = t->b + j * size_of(kind);
    const float *a = t->a;
    float *c = t->c + j;
    Spare spare;
    Vector sums[STREAMED_ROWS][8], halves[2];
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < 2 * panels; v++)
            sums[r][v] = load_floats(c + r * c_stride + v * LANES);
    }
    for (ptrdiff_t p = 0; p < depth; p++) {
        UNROLL
        for (int s = 0; s < panels; s++) {
            const char *codes = b + p * b_stride + s * panel_bytes;
            if (s * panel_bytes % CACHE_LINE == 0)
                prefetch(codes, AHEAD * b_stride);
            load_scaled(kind, ragged ? whole_panel(kind, codes, t->n - j, NANS, &spare) : codes, 2,
                        halves);
            UNROLL
            for (int r = 0; r < rows; r++) {
                Vector a_value = splat(a[r * a_stride + p]);
                sums[r][2 * s] = multiply_add(a_value, halves[0], sums[r][2 * s]);
                sums[r][2 * s + 1] = multiply_add(a_value, halves[1], sums[r][2 * s + 1]);
            }
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < 2 * panels; v++)
            store(c + r * c_stride + v * LANES, sums[r][v]);
    }
}

INLINE void sweep_rows(Kind kind, int rows, int panels, const Tile *t)
{
    ptrdiff_t j = 0;
    for (; t->k == STREAMS && j + panels * PANEL <= t->n; j += panels * PANEL)
        add_rows(kind, rows, panels, false, t, j);
    for (; j < t->n; j += PANEL)
        add_rows(kind, rows, 1, true, t, j);
}

INLINE void by_rows(Kind kind, const Tile *whole)
{
    for (ptrdiff_t p = 0; p < whole->k; p += STREAMS) {
        Tile t = *whole;
        t.a += p;
        t.b += p * t.b_stride;
        t.k = lesser(STREAMS, t.k - p);
        switch (t.m) {
        case 1: sweep_rows(kind, 1, 4, &t); break;
        case 2: sweep_rows(kind, 2, 2, &t); break;
        case 3: sweep_rows(kind, 3, 2, &t); break;
        case 4: sweep_rows(kind, 4, 1, &t); break;
        case 5: sweep_rows(kind, 5, 1, &t); break;
        default: sweep_rows(kind, STREAMED_ROWS, 1, &t); break;
        }
    }
}

/* Products whose `b` has contiguous columns */

/* Adds to `sums` the products of one panel's length of `rows` rows and `columns` columns. */
INLINE void add_to_dots(Kind kind, int rows, int columns, Vector sums[][STREAMS], const Tile *t,
                        const float *a, const char *b, ptrdiff_t count)
{
    Spare spare;
    Vector halves[2];
    UNROLL
    for (int s = 0; s < columns; s++) {
        load_scaled(kind, whole_panel(kind, b + s * t->b_stride, count, ZEROS, &spare), 2, halves);
        UNROLL
        for (int v = 0; v < 2; v++) {
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][s] = multiply_add(load_floats(a + r * t->a_stride + v * LANES), halves[v],
                                          sums[r][s]);
        }
    }
}

/* c[i:i + rows, j:j + columns] += a[i:i + rows] @ b[:, j:j + columns] */
INLINE void add_dots(Kind kind, int rows, int columns, const Tile *t, ptrdiff_t i, ptrdiff_t j)
{
    const float *a = t->a + i * t->a_stride;
    const char *b = t->b + j * t->b_stride;
    Vector sums[3][STREAMS];
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int s = 0; s < columns; s++)
            sums[r][s] = splat(0);
    }
    ptrdiff_t p = 0;
    for (; p + PANEL <= t->k; p += PANEL) {
        if (i == 0 && p * size_of(kind) % CACHE_LINE == 0) {
            UNROLL
            for (int s = 0; s < columns; s++)
                prefetch(b, (AHEAD + s) * t->b_stride + p * size_of(kind));
        }
        add_to_dots(kind, rows, columns, sums, t, a + p, b + p * size_of(kind), PANEL);
    }
    if (p < t->k)
        add_to_dots(kind, rows, columns, sums, t, a + p, b + p * size_of(kind), t->k - p);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int s = 0; s < columns; s++)
            t->c[(i + r) * t->c_stride + j + s] += add_lanes(sums[r][s]);
    }
}

INLINE void sweep_dots(Kind kind, int columns, const Tile *t, ptrdiff_t j)
{
    ptrdiff_t i = 0;
    for (; i + 3 <= t->m; i += 3)
        add_dots(kind, 3, columns, t, i, j);
    if (t->m - i == 2)
        add_dots(kind, 2, columns, t, i, j);
    else if (t->m - i == 1)
        add_dots(kind, 1, columns, t, i, j);
}

/* The rows of `a` must be filled up with zeros to whole panels. */
INLINE void by_columns(Kind kind, const Tile *tile)
{
    const Tile t = *tile;
    ptrdiff_t j = 0;
    for (; j + STREAMS <= t.n; j += STREAMS)
        sweep_dots(kind, STREAMS, &t, j);
    for (; j < t.n; j++)
        sweep_dots(kind, 1, &t, j);
}
