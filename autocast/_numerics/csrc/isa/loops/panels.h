/* Products of packed matrices, and of very small ones. */

/* Adds the products of a word of `a`, in all lanes, with the words of `b`. */
typedef Vector Accumulate(Vector a, Vector b, Vector sums);

enum { STEPS = 16 }; /* of a sum, between two turns at fetching ahead */

/* Goes through an Ahead, so many cache lines at each turn. */
typedef struct {
    Ahead left;
    ptrdiff_t offset, lines;
} Fetcher;

INLINE void fetch_some(Fetcher *f)
{
    for (ptrdiff_t line = 0; line < f->lines && f->left.runs > 0; line++) {
        prefetch(f->left.start, f->offset);
        if ((f->offset += CACHE_LINE) >= f->left.bytes && --f->left.runs > 0)
            f->left.start += f->left.stride, f->offset = 0;
    }
}

INLINE void add_step(Accumulate *accumulate, int rows, const float *a, const float *b,
                     Vector sums[][2])
{
    const Vector left = load_floats(b), right = load_floats(b + LANES);
    UNROLL
    for (int r = 0; r < rows; r++) {
        const Vector a_value = splat(a[r * PACKED_STRIDE]);
        sums[r][0] = accumulate(a_value, left, sums[r][0]);
        sums[r][1] = accumulate(a_value, right, sums[r][1]);
    }
}

INLINE void add_panel(Accumulate *accumulate, int rows, const Tile *t, const float *a,
                      const float *b, float *c, bool adds, Fetcher *fetcher)
{
    const ptrdiff_t c_stride = t->c_stride;
    Vector sums[TILE_ROWS][2];
    UNROLL
    for (int r = 0; r < rows; r++) {
        __builtin_prefetch(c + r * c_stride + LANES);
        sums[r][0] = sums[r][1] = splat(0);
    }
    const float *const end = a + t->k;
    while (end - a >= STEPS) {
        fetch_some(fetcher);
        _Pragma("GCC unroll 4")
        for (int step = 0; step < STEPS; step++, a++, b += PANEL)
            add_step(accumulate, rows, a, b, sums);
    }
    for (; a < end; a++, b += PANEL)
        add_step(accumulate, rows, a, b, sums);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < 2; v++) {
            float *place = c + r * c_stride + v * LANES;
            store(place, adds ? load_floats(place) + sums[r][v] : sums[r][v]);
        }
    }
}

/* How many of the `left` rows to take next, so that the last turn does not have too few. */
INLINE ptrdiff_t next_rows(ptrdiff_t left)
{
    return left <= TILE_ROWS ? left : left < TILE_ROWS + 4 ? (left + 1) / 2 : TILE_ROWS;
}

INLINE void sweep_panels(Accumulate *accumulate, const Tile *t, bool adds, Ahead ahead)
{
    const ptrdiff_t turns =
        divide_up(t->n, PANEL) * divide_up(t->m, TILE_ROWS) * greater(1, t->k / STEPS);
    Fetcher fetcher = {ahead, 0, divide_up(ahead.runs * divide_up(ahead.bytes, CACHE_LINE), turns)};
    for (ptrdiff_t j = 0; j < t->n; j += PANEL) {
        const float *b = (const float *)(t->b + j / PANEL * t->b_stride);
        for (ptrdiff_t i = 0, rows; i < t->m; i += rows) {
            const float *a = t->a + i * PACKED_STRIDE;
            float *c = t->c + i * t->c_stride + j;
#define ROWS(count)                                                                      \
    case count:                                                                          \
        if (count <= TILE_ROWS)                                                          \
            add_panel(accumulate, lesser(count, TILE_ROWS), t, a, b, c, adds, &fetcher); \
        break;
            switch (rows = next_rows(t->m - i)) {
                ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
                ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
            }
        }
    }
}

TARGET static inline Vector add_product(Vector a, Vector b, Vector sums)
{
    return multiply_add(a, b, sums);
}

TARGET static void by_panels(const Tile *t, bool adds, Ahead ahead)
{
    sweep_panels(add_product, t, adds, ahead);
}

TARGET static void by_matrices(const Tile *tile, ptrdiff_t count)
{
    const ptrdiff_t m = tile->m, n = tile->n, k = tile->k;
    const float *a = tile->a, *b = (const float *)tile->b;
    float *c = tile->c;
    for (; count > 0; count--, b += k * n)
        for (ptrdiff_t i = 0; i < m; i++, a += k, c += n)
            for (ptrdiff_t j = 0; j < n; j += LANES) {
                Vector sums = splat(0);
                for (ptrdiff_t p = 0; p < k; p++) /* NaN in the other lanes raises no flag */
                    sums = multiply_add(splat(a[p]),
                                        first_lanes(load_floats(b + p * n + j), n - j, NAN), sums);
                store(c + j, sums);
            }
}
