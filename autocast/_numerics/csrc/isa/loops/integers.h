/* Products of many rows by blocks, in 16-bit integers, of which x86 multiplies twice as many.

   The file that includes this defines add_pairs(a, b, sums), which adds to each word of `sums` the
   two products of the halves of the words in `a` and `b`.

   The work goes by squares of GROUP terms and GROUP columns. The codes of `b` are exact. The rows
   of `a` lie across the lanes, and a row's GROUP values are rounded to multiples of one unit. Where
   the blocks of `b` run along the result, each term has a scale of its own, so the values are
   multiplied by those first, for each square anew. */

enum { PAIRS = GROUP / 2, COLUMNS = LANES / 2 }; /* whose sums take half of the registers */

/* A group from each of GROUP lines of blocks. */
typedef struct {
    _Alignas(Vector) int32_t words[GROUP][PAIRS];
    float scales[GROUP], offsets[GROUP];
} Square;

/* A group from each of a panel of rows. */
typedef struct {
    Words words[PAIRS][2];
    Vector units[2], totals[2];
} Rounded;

typedef struct {
    Square square;
    Rounded rounded;
    Vector terms[GROUP];
    Vector sums[INTEGER_ROWS / PANEL][GROUP + 1][2]; /* The last is the offsets' share of each. */
} IntegerWork;
_Static_assert(sizeof(IntegerWork) <= INTEGER_WORK_BYTES, "the work does not fit");

INLINE void unpack_square(BlockKind kind, Reader *read, const uint8_t *block, int g,
                          ptrdiff_t stride, ptrdiff_t lines, ptrdiff_t ahead, Square *square)
{
    if (lines < GROUP)
        memset(square, 0, sizeof *square);
    for (ptrdiff_t i = 0; i < lines; i++, block += stride) {
        prefetch((const char *)block, ahead);
        const Group group = read(block, g);
        const char *bytes = group.bytes ? (const char *)group.bytes : (const char *)&group.codes;
        UNROLL
        for (int first = 0; first < GROUP; first += PANEL) {
            Codes codes = extend_bytes(bytes + first, PANEL);
            if (trait_of(kind) == HAS_FACTORS) {
                const Codes is_early = (Codes)(lane_numbers() < (PAIRS - first) / 2);
                codes *= (is_early & group.factors[0]) | (~is_early & group.factors[1]);
            }
            memcpy(&square->words[i][first / 2], &codes, sizeof codes);
        }
        square->scales[i] = group.scale[0];
        if (trait_of(kind) == HAS_OFFSET)
            square->offsets[i] = group.offset[0];
    }
}

#define DEFINE_UNPACK(name, ...)                                                               \
    TARGET static void unpack_##name(const uint8_t *block, int g, ptrdiff_t stride,            \
                                     ptrdiff_t lines, ptrdiff_t ahead, Square *square)         \
    {                                                                                          \
        if (trait_of(BLOCKS_##name) != FLOAT_CODES)                                            \
            unpack_square(BLOCKS_##name, group_of_##name, block, g, stride, lines, ahead, square); \
    }
#define LIST_UNPACK(name, ...) unpack_##name,
FOR_EACH_BLOCK_KIND(DEFINE_UNPACK)
static __typeof__(unpack_q8_0) *const unpackers[] = {FOR_EACH_BLOCK_KIND(LIST_UNPACK)};

INLINE Words low_halves(Words first, Words second)
{
    return (Words)(((Bits)first & 0xffff) | (Bits)second << 16);
}

/* Pairs up the codes of each two lines: the first line gets the even columns. */
INLINE void pair_lines(Square *square)
{
    for (int i = 0; i < GROUP; i += 2)
        for (int j = 0; j < PAIRS; j += LANES) {
            float *first = (float *)&square->words[i][j], *second = (float *)&square->words[i + 1][j];
            const Words a = (Words)load_floats(first), b = (Words)load_floats(second);
            store(first, (Vector)low_halves(a, b));
            store(second, (Vector)(((Bits)a >> 16) | ((Bits)b & 0xffff0000)));
        }
}

/* Rounds vector `v` of a panel's GROUP values, times any `scales`, to integers under `limit`.
   Without scales the unit is a power of two, so that most narrow values stay exact. Whatever is not
   finite, or is too small to have a unit, raises a flag. */
INLINE void round_group(const float *a, const float *scales, float limit, int v, IntegerWork *work)
{
    const float rounder = 0x1.8p23f; /* a sum with it has a whole number in its last bits */
    Vector tops[4] = {0};
    for (int p = 0; p < GROUP; p += 4) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const Vector value = load_floats(a + (p + i) * PANEL + v * LANES);
            work->terms[p + i] = scales ? value * scales[p + i] : value;
            tops[i] = larger(tops[i], magnitude_of(work->terms[p + i]));
        }
    }
    const Vector top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    Vector unit = where(top == 0, splat(1), top * (1 / (limit - 1)));
    if (!scales)
        unit = 2 * (Vector)((Words)unit & (int32_t)FLOAT32_INF);
    const Vector inverse = 1 / unit;
    Words total = {0};
    _Pragma("GCC unroll 4")
    for (int pair = 0; pair < PAIRS; pair++) {
        const Vector *two = work->terms + 2 * pair;
        const Words word = low_halves((Words)multiply_add(two[0], inverse, splat(rounder)),
                                      (Words)multiply_add(two[1], inverse, splat(rounder)));
        work->rounded.words[pair][v] = word;
        if (!scales)
            total = add_pairs(word, (Words){0} + 0x10001, total);
    }
    work->rounded.units[v] = unit;
    work->rounded.totals[v] = __builtin_convertvector(total, Vector) * unit;
}

typedef enum { ALONG_SUM, ALONG_SUM_WITH_OFFSETS, ALONG_RESULT } Layout;

INLINE void add_square(Layout layout, int vectors, const Rounded *a, const Square *b,
                       ptrdiff_t columns, Vector sums[][2])
{
    for (ptrdiff_t j = 0; j < columns; j += COLUMNS) {
        const int32_t *words = layout == ALONG_RESULT ? &b->words[0][j / 2] : b->words[j];
        Words parts[COLUMNS][2];
        UNROLL
        for (int n = 0; n < COLUMNS; n++)
            parts[n][0] = parts[n][1] = (Words){0};
        UNROLL
        for (int pair = 0; pair < PAIRS; pair++) {
            UNROLL
            for (int n = 0; n < COLUMNS; n++) {
                const int32_t word = layout == ALONG_RESULT
                                         ? words[(2 * pair + n % 2) * PAIRS + n / 2]
                                         : words[n * PAIRS + pair];
                UNROLL
                for (int v = 0; v < vectors; v++)
                    parts[n][v] = add_pairs(a->words[pair][v], (Words){0} + word, parts[n][v]);
            }
        }
        UNROLL
        for (int n = 0; n < COLUMNS; n++) {
            UNROLL
            for (int v = 0; v < vectors; v++) {
                Vector part = __builtin_convertvector(parts[n][v], Vector), sum = sums[j + n][v];
                if (layout != ALONG_RESULT)
                    part *= b->scales[j + n];
                if (layout == ALONG_SUM_WITH_OFFSETS)
                    sum = multiply_add(a->totals[v], splat(b->offsets[j + n]), sum);
                sums[j + n][v] = multiply_add(part, a->units[v], sum);
            }
        }
        __asm__ volatile("" ::: "memory"); /* or GCC loads all of `a` before the loop, and spills it */
    }
}

TARGET __attribute__((noinline)) static void multiply_square(Layout layout, ptrdiff_t rows,
                                                             const Rounded *a, const Square *b,
                                                             ptrdiff_t columns, Vector sums[][2])
{
#define LAYOUT(own)                                              \
    case own:                                                    \
        return rows > LANES ? add_square(own, 2, a, b, columns, sums) \
                            : add_square(own, 1, a, b, columns, sums);
    switch (layout) {
        LAYOUT(ALONG_SUM) LAYOUT(ALONG_SUM_WITH_OFFSETS) LAYOUT(ALONG_RESULT)
    }
}

/* Turns the sums of GROUP columns into rows of `c`. */
INLINE void store_sums(const IntegerWork *work, const Tile *t, float *c, bool adds)
{
    for (ptrdiff_t i = 0; i < t->m; i += LANES)
        for (int j = 0; j < GROUP; j += LANES) {
            const Vector(*sums)[2] = work->sums[i / PANEL];
            Vector square[LANES];
            UNROLL
            for (int n = 0; n < LANES; n++)
                square[n] = sums[j + n][i / LANES % 2] + sums[GROUP][i / LANES % 2];
            transpose(square);
            UNROLL
            for (int r = 0; r < LANES; r++)
                if (i + r < t->m) {
                    float *place = c + (i + r) * t->c_stride + j;
                    store(place, adds ? load_floats(place) + square[r] : square[r]);
                }
        }
}

TARGET static void by_integers(const Tile *t, BlockKind kind, bool along_sum, bool adds, void *room)
{
    IntegerWork *work = room;
    const Trait trait = trait_of(kind);
    const Layout layout = !along_sum            ? ALONG_RESULT
                          : trait == HAS_OFFSET ? ALONG_SUM_WITH_OFFSETS
                                                : ALONG_SUM;
    /* A code is at most 128, or with its factor 4096, and GROUP products must fit a word. */
    const float limit = trait == HAS_FACTORS ? 0x1p14f : 0x1p15f;
    const ptrdiff_t groups = divide_up(t->k, GROUP), panels = divide_up(t->m, PANEL);
    const ptrdiff_t bytes = block_bytes(kind), per_block = groups_in(kind);

    Rounded *rounded = (Rounded *)t->a; /* which are smaller than what they replace */
    for (ptrdiff_t i = 0; along_sum && i < panels * groups; i++) {
        for (int v = 0; v < 2; v++)
            round_group(t->a + i * GROUP * PANEL, NULL, limit, v, work);
        memcpy(rounded + i, &work->rounded, sizeof *rounded);
    }
    for (ptrdiff_t j = 0; j < t->n; j += GROUP) {
        const ptrdiff_t columns = lesser(GROUP, t->n - j);
        memset(work->sums, 0, (size_t)panels * sizeof *work->sums);
        for (ptrdiff_t g = 0; g < groups; g++) {
            const ptrdiff_t line = along_sum ? j : g * GROUP, group = along_sum ? g : j / GROUP;
            const uint8_t *block =
                (const uint8_t *)t->b + line * t->b_stride + group / per_block * bytes;
            /* The next lines, or the next columns, each of which is a sweep of the sum away. */
            const ptrdiff_t ahead = (along_sum ? GROUP * t->b_stride : bytes + CACHE_LINE) +
                                    group % per_block * (bytes / per_block);
            unpackers[kind](block, (int)(group % per_block), t->b_stride,
                            along_sum ? columns : lesser(GROUP, t->k - line), ahead, &work->square);
            if (!along_sum)
                pair_lines(&work->square);
            for (ptrdiff_t i = 0; i < panels; i++) {
                const ptrdiff_t rows = lesser(PANEL, t->m - i * PANEL);
                const float *a = t->a + (i * groups + g) * GROUP * PANEL;
                for (int v = 0; !along_sum && v * LANES < rows; v++) {
                    round_group(a, work->square.scales, limit, v, work);
                    Vector share = splat(0);
                    for (int p = 0; trait == HAS_OFFSET && p < GROUP; p++)
                        share = multiply_add(load_floats(a + p * PANEL + v * LANES),
                                             splat(work->square.offsets[p]), share);
                    work->sums[i][GROUP][v] += share;
                }
                multiply_square(layout, rows, along_sum ? rounded + i * groups + g : &work->rounded,
                                &work->square, columns, work->sums[i]);
            }
        }
        store_sums(work, t, t->c + j, adds);
    }
}
