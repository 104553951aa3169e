/* Widens a block of a matrix into float32 panels. */

INLINE void pack_rows(Kind kind, const char *source, ptrdiff_t stride, ptrdiff_t rows,
                      ptrdiff_t columns, Panels target)
{
    Spare spare;
    for (ptrdiff_t i = 0; i < rows; i++, source += stride) {
        float *panel = target.values + i * target.row_stride;
        for (ptrdiff_t j = 0; j < columns; j += PANEL, panel += target.panel_stride) {
            const char *codes = source + j * size_of(kind);
            prefetch(codes, 8 * stride);
            codes = whole_panel(kind, codes, columns - j, NANS, &spare);
            store(panel, load(kind, codes));
            store(panel + LANES, load(kind, codes + LANES * size_of(kind)));
        }
    }
}

/* Transposes the start of `columns` columns into `rows` rows; each count is at most LANES. */
INLINE void pack_square(Kind kind, const char *source, ptrdiff_t stride, ptrdiff_t rows,
                        ptrdiff_t columns, float *target, ptrdiff_t row_stride)
{
    Spare spare;
    Vector square[LANES];
    UNROLL
    for (int j = 0; j < LANES; j++) {
        ptrdiff_t count = j >= columns ? 0 : rows < LANES ? rows : PANEL;
        square[j] =
            load(kind, whole_panel(kind, source + (count ? j : 0) * stride, count, NANS, &spare));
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
        for (; i + LANES <= rows && j + LANES <= columns; i += LANES)
            pack_square(kind, codes + i * size_of(kind), stride, LANES, LANES,
                        half + i * target.row_stride, target.row_stride);
        for (; i < rows; i += LANES)
            pack_square(kind, codes + i * size_of(kind), stride, rows - i, columns - j,
                        half + i * target.row_stride, target.row_stride);
    }
}
