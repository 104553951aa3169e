/* The inner loops, written once for all instruction sets. The file that includes this defines:

   TARGET, INLINE        the attributes of a function that is compiled, and of one that is inlined
   FOR_EACH_KIND(X)      the kinds that it can load
   Vector                LANES float32 values
   load(kind, codes)     a Vector of exact values
   load_panel(kind, codes, halves)   two Vectors, divided by GAIN(kind)
   store, splat, add, multiply_add, add_lanes, transpose

   `kind`, `rows` and the like are constants wherever an INLINE function is called: each call
   compiles to a loop of its own, with its sums in registers. */
#include "core/stochastic.h"
#include "core/view.h"

#define UNROLL _Pragma("GCC unroll 8")

enum {
    CACHE_LINE = 64,
    /* Rows or columns read side by side. With more, a stride that is a power of two fills one set
       of the cache. */
    STREAMS = 4,
    AHEAD = 2 * STREAMS, /* how many rows or columns on to prefetch */
    ZEROS = 0x00,        /* as the bytes of any kind */
    NANS = 0xff
};

INLINE Vector load_floats(const float *values) { return load(KIND_FLOAT32, (const char *)values); }

static __attribute__((noinline)) const char *filled_up(const char *codes, ptrdiff_t bytes, int fill,
                                                       char spare[static PANEL * sizeof(float)])
{
    memset(spare, fill, PANEL * sizeof(float));
    return memcpy(spare, codes, (size_t)bytes);
}

/* Returns `codes` if `count` fills a panel, and else a copy in `spare`. */
INLINE const char *whole_panel(Kind kind, const char *codes, ptrdiff_t count, int fill, char *spare)
{
    return count >= PANEL ? codes : filled_up(codes, count * size_of(kind), fill, spare);
}

/* By way of an integer, since the address may lie past the array. */
INLINE void prefetch(const char *address, ptrdiff_t offset)
{
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)offset), 0, 2);
}

/* Conversions */

INLINE ptrdiff_t widen_vectors(Kind kind, const char *codes, ptrdiff_t count, float *values)
{
    ptrdiff_t i = 0;
    const ptrdiff_t line = CACHE_LINE / size_of(kind);
    for (; i + line <= count; i += line) {
        prefetch(codes, (i + BLOCK) * size_of(kind)); /* arrives while this block is computed on */
        UNROLL
        for (ptrdiff_t j = 0; j < line; j += LANES)
            store(values + i + j, load(kind, codes + (i + j) * size_of(kind)));
    }
    for (; i + LANES <= count; i += LANES)
        store(values + i, load(kind, codes + i * size_of(kind)));
    return i;
}

TARGET static void widen(const Format *format, const void *codes, ptrdiff_t count, float *values)
{
    ptrdiff_t done = 0;
#define WIDEN(k)           \
    if (format->kind == k) \
        done = widen_vectors(k, codes, count, values);
    FOR_EACH_KIND(WIDEN)
    if (done < count)
        decode_run(format, (const char *)codes + done * format->size, count - done, values + done);
}

TARGET static void round_randomly(const Format *format, const float *values, ptrdiff_t count,
                                  float *chosen, uint64_t key, uint64_t position)
{
    choose_neighbours(format, values, count, chosen, key, position);
}

/* Packing */

INLINE void pack_rows(Kind kind, const char *source, ptrdiff_t stride, ptrdiff_t rows,
                      ptrdiff_t columns, Panels target)
{
    _Alignas(32) char spare[PANEL * sizeof(float)];
    for (ptrdiff_t i = 0; i < rows; i++, source += stride) {
        float *panel = target.values + i * target.row_stride;
        for (ptrdiff_t j = 0; j < columns; j += PANEL, panel += target.panel_stride) {
            const char *codes = source + j * size_of(kind);
            prefetch(codes, AHEAD * stride);
            codes = whole_panel(kind, codes, columns - j, NANS, spare);
            store(panel, load(kind, codes));
            store(panel + LANES, load(kind, codes + LANES * size_of(kind)));
        }
    }
}

/* Transposes the start of `columns` columns into `rows` rows; each count is at most LANES. */
INLINE void pack_square(Kind kind, const char *source, ptrdiff_t stride, ptrdiff_t rows,
                        ptrdiff_t columns, float *target, ptrdiff_t row_stride)
{
    _Alignas(32) char spare[PANEL * sizeof(float)];
    Vector square[LANES];
    UNROLL
    for (int j = 0; j < LANES; j++) {
        ptrdiff_t count = j >= columns ? 0 : rows < LANES ? rows : PANEL;
        square[j] =
            load(kind, whole_panel(kind, source + (count ? j : 0) * stride, count, NANS, spare));
    }
    transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (i < rows)
            store(target + i * row_stride, square[i]);
}

INLINE void pack_columns(Kind kind, const char *source, ptrdiff_t stride, ptrdiff_t rows,
                         ptrdiff_t columns, Panels target)
{
    for (ptrdiff_t j = 0; j < round_up(columns, PANEL); j += LANES) {
        const char *codes = source + lesser(j, columns - 1) * stride;
        float *half = target.values + j / PANEL * target.panel_stride + j % PANEL;
        ptrdiff_t i = 0;
        for (; i + LANES <= rows && j + LANES <= columns; i += LANES) {
            if (i * size_of(kind) % CACHE_LINE == 0) {
                UNROLL
                for (int next = LANES; next < 2 * LANES; next++)
                    prefetch(codes, next * stride + i * size_of(kind));
            }
            pack_square(kind, codes + i * size_of(kind), stride, LANES, LANES,
                        half + i * target.row_stride, target.row_stride);
        }
        for (; i < rows; i += LANES)
            pack_square(kind, codes + i * size_of(kind), stride, rows - i, columns - j,
                        half + i * target.row_stride, target.row_stride);
    }
}

/* Products whose `b` is in panels */

/* How many of the `left` rows to take next, so that the last turn does not have too few. */
INLINE ptrdiff_t next_rows(ptrdiff_t left)
{
    return left <= MOST_ROWS ? left : left < MOST_ROWS + 4 ? (left + 1) / 2 : MOST_ROWS;
}

INLINE void add_panel(int rows, const Tile *t, const float *a, const float *b, float *c, bool adds)
{
    const ptrdiff_t a_stride = t->a_stride, c_stride = t->c_stride, k = t->k;
    Vector sums[MOST_ROWS][2];
    UNROLL
    for (int r = 0; r < rows; r++) {
        __builtin_prefetch(c + r * c_stride);
        sums[r][0] = sums[r][1] = splat(0);
    }
    _Pragma("GCC unroll 4")
    for (ptrdiff_t p = 0; p < k; p++) {
        Vector left = load_floats(b + p * PANEL), right = load_floats(b + p * PANEL + LANES);
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector a_value = splat(a[r * a_stride + p]);
            sums[r][0] = multiply_add(a_value, left, sums[r][0]);
            sums[r][1] = multiply_add(a_value, right, sums[r][1]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < 2; v++) {
            float *place = c + r * c_stride + v * LANES;
            store(place, adds ? add(load_floats(place), sums[r][v]) : sums[r][v]);
        }
    }
}

TARGET static void by_panels(const Tile *t, bool adds)
{
    for (ptrdiff_t j = 0; j < t->n; j += PANEL) {
        const float *b = (const float *)(t->b + j / PANEL * t->b_stride);
        for (ptrdiff_t i = 0, rows; i < t->m; i += rows) {
            const float *a = t->a + i * t->a_stride;
            float *c = t->c + i * t->c_stride + j;
            switch (rows = next_rows(t->m - i)) {
            case 1: add_panel(1, t, a, b, c, adds); break;
            case 2: add_panel(2, t, a, b, c, adds); break;
            case 3: add_panel(3, t, a, b, c, adds); break;
            case 4: add_panel(4, t, a, b, c, adds); break;
            case 5: add_panel(5, t, a, b, c, adds); break;
            default: add_panel(6, t, a, b, c, adds); break;
            }
        }
    }
}

/* Products whose `b` has contiguous rows */

/* c[:rows, j:j + panels * PANEL] += a[:rows] @ b[:, the same columns] */
INLINE void add_rows(Kind kind, int rows, int panels, bool ragged, const Tile *t, ptrdiff_t j)
{
    const ptrdiff_t a_stride = t->a_stride, b_stride = t->b_stride, c_stride = t->c_stride;
    const ptrdiff_t panel_bytes = PANEL * size_of(kind), depth = ragged ? t->k : STREAMS;
    const char *b = t->b + j * size_of(kind);
    const float *a = t->a;
    float *c = t->c + j;
    _Alignas(32) char spare[PANEL * sizeof(float)];
    Vector sums[MOST_ROWS][8], halves[2];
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
            load_panel(kind, ragged ? whole_panel(kind, codes, t->n - j, NANS, spare) : codes,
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
        default: sweep_rows(kind, MOST_ROWS, 1, &t); break;
        }
    }
}

/* Products whose `b` has contiguous columns */

/* Adds to `sums` the products of one panel's length of `rows` rows and `columns` columns. */
INLINE void add_to_dots(Kind kind, int rows, int columns, Vector sums[][STREAMS], const Tile *t,
                        const float *a, const char *b, ptrdiff_t count)
{
    _Alignas(32) char spare[PANEL * sizeof(float)];
    Vector halves[2];
    UNROLL
    for (int s = 0; s < columns; s++) {
        load_panel(kind, whole_panel(kind, b + s * t->b_stride, count, ZEROS, spare), halves);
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

/* One function for each loop and kind, and the members of an InstructionSet that list them. */

#define DEFINE_PACK(name, kind)                                                            \
    TARGET static void name##_##kind(const char *source, ptrdiff_t stride, ptrdiff_t rows, \
                                     ptrdiff_t columns, Panels target)                     \
    {                                                                                      \
        name(kind, source, stride, rows, columns, target);                                 \
    }
#define DEFINE_MATRIX_LOOPS(kind)                                                           \
    TARGET static void by_rows_##kind(const Tile *tile) { by_rows(kind, tile); }       \
    TARGET static void by_columns_##kind(const Tile *tile) { by_columns(kind, tile); } \
    DEFINE_PACK(pack_rows, kind)                                                       \
    DEFINE_PACK(pack_columns, kind)
#define LIST_MATRIX_LOOPS(kind) \
    [kind] = {by_rows_##kind, by_columns_##kind, pack_rows_##kind, pack_columns_##kind, GAIN(kind)},

FOR_EACH_KIND(DEFINE_MATRIX_LOOPS)

#define SHARED_LOOPS                                          \
    .widen = widen, .round_randomly = round_randomly, .by_panels = by_panels, \
    .matrix_loops = {FOR_EACH_KIND(LIST_MATRIX_LOOPS)}
