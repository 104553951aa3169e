/* Products of many rows by blocks, in 16-bit integers, of which x86 multiplies twice as many.

   The file that includes this defines:

   add_pairs(a, b, sums)         adds to each word of `sums` the products of the halves of two words
   low_halves(a, b)              of each two words, as the halves of one

   The work goes by squares of GROUP terms and GROUP columns. The codes of `b` are exact. The rows
   of `a` lie across the lanes, and a row's GROUP values are rounded to multiples of one unit. Where
   the blocks of `b` run along the result, each term has a scale of its own, so the values are
   multiplied by those first, for each square anew.

   One huge value takes the digits of the others in its group. That is of no account while its own
   term is in the result, but its weights may be zeros. So the noise of the rounding is estimated,
   and held against the sums. */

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
    Vector units[2], inverses[2];
} Units;

typedef struct {
    Square square;
    Rounded rounded;
    Units units[INTEGER_ROWS / PANEL];
    Vector noise[INTEGER_ROWS / PANEL][2]; /* of the noisiest square, in a row's mean column */
    Vector sums[INTEGER_ROWS / PANEL][GROUP + 1][2]; /* The last is the offsets' share of each. */
} IntegerWork;
_Static_assert(sizeof(IntegerWork) <= INTEGER_WORK_BYTES, "the work does not fit");

INLINE void unpack_square(BlockKind kind, GroupOf *group_of, const uint8_t *block, int g,
                          ptrdiff_t stride, ptrdiff_t lines, ptrdiff_t ahead, Square *square)
{
    if (lines < GROUP)
        memset(square, 0, sizeof *square);
    for (ptrdiff_t i = 0; i < lines; i++, block += stride) {
        prefetch((const char *)block, ahead);
        float scales[16];
        const Group group = group_of(block, g, (Scales){&scales, false});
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
        square->scales[i] = group.scale;
        if (trait_of(kind) == HAS_OFFSET)
            square->offsets[i] = group.offset;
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

/* Pairs up the codes of each two lines: the first line gets the even columns. */
INLINE void pair_lines(Square *square)
{
    for (int i = 0; i < GROUP; i += 2)
        for (int j = 0; j < PAIRS; j += LANES) {
            float *first = (float *)&square->words[i][j], *second = first + PAIRS;
            const Words a = (Words)load_floats(first), b = (Words)load_floats(second);
            store(first, (Vector)low_halves(a, b));
            store(second, (Vector)(((Bits)a >> 16) | ((Bits)b & 0xffff0000)));
        }
}

/* Finds the units in which a panel's GROUP values, times any `scales`, are under `limit`. Without
   scales they are powers of two, so that most narrow values stay exact. Whatever is not finite, or
   is too small to have a unit, raises a flag here or in `round_group`. */
INLINE void find_units(int vectors, const float *a, const float *scales, float limit, Units *found)
{
    Vector tops[4][2] = {0};
    for (int p = 0; p < GROUP; p += 4, a += 4 * PANEL) {
        UNROLL
        for (int i = 0; i < 4 * vectors; i++) {
            Vector *top = &tops[i / vectors][i % vectors];
            const Vector value = load_floats(a + i / vectors * PANEL + i % vectors * LANES);
            *top = larger(*top, magnitude_of(scales ? value * scales[p + i / vectors] : value));
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        const Vector top = larger(larger(tops[0][v], tops[1][v]), larger(tops[2][v], tops[3][v]));
        const Vector unit = top * (1 / (limit - 1));
        found->units[v] = scales ? unit : 2 * (Vector)((Words)unit & (int32_t)FLOAT32_INF);
        found->inverses[v] = 1 / where(top == 0, splat(1), found->units[v]);
    }
}

INLINE void round_group(int vectors, const float *a, const float *scales, Units units, Rounded *to)
{
    const float rounder = 0x1.8p23f; /* a sum with it has a whole number in its last bits */
    Words totals[2] = {0};
    _Pragma("GCC unroll 4")
    for (int pair = 0; pair < PAIRS; pair++) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Words two[2];
            UNROLL
            for (int i = 0, p = 2 * pair; i < 2; i++, p++) {
                const Vector value = load_floats(a + p * PANEL + v * LANES);
                two[i] = (Words)multiply_add(scales ? value * scales[p] : value, units.inverses[v],
                                             splat(rounder));
            }
            const Words word = to->words[pair][v] = low_halves(two[0], two[1]);
            if (!scales)
                totals[v] = add_pairs(word, (Words){0} + 0x10001, totals[v]);
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        to->units[v] = units.units[v];
        if (!scales)
            to->totals[v] = __builtin_convertvector(totals[v], Vector) * units.units[v];
    }
}

/* The share of all columns that comes from the offsets of blocks along the result. */
INLINE void add_offsets(int vectors, const float *a, const float *offsets, Vector sums[2])
{
    Vector parts[4] = {0};
    for (int p = 0; p < GROUP; p += 2) {
        UNROLL
        for (int i = 0; i < 4; i++)
            if (i % 2 < vectors)
                parts[i] = multiply_add(load_floats(a + p * PANEL + i * LANES),
                                        spread(offsets[p + i / 2]), parts[i]);
    }
    sums[0] += parts[0] + parts[2], sums[1] += parts[1] + parts[3];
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
        __asm__ volatile("" ::: "memory"); /* Else GCC loads all of `a` first, and spills it. */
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

/* What errors of up to half a unit in GROUP terms come to, in the square's mean column. */
INLINE float noise_of_unit(const Square *b, bool along_sum, ptrdiff_t columns)
{
    Words squares[4] = {0};
    UNROLL
    for (int i = 0; i < GROUP * PAIRS / LANES; i++) {
        const Words codes = (Words)load_floats((const float *)b->words + i * LANES);
        squares[i % 4] = add_pairs(codes, codes, squares[i % 4]);
    }
    Vector total = splat(0), sizes = splat(0);
    UNROLL
    for (int i = 0; i < 4; i++)
        total += __builtin_convertvector(squares[i], Vector);
    UNROLL
    for (int i = 0; i < GROUP; i += LANES)
        sizes += magnitude_of(load_floats(b->scales + i));
    const float noise = sqrtf(add_lanes(total) / (float)(12 * columns));
    return along_sum ? noise * add_lanes(sizes) / (float)columns : noise;
}

INLINE void note_noise(const Vector units[2], float noise, ptrdiff_t rows, Vector most[2])
{
    for (int v = 0; v < 2 && v * LANES < rows; v++)
        most[v] = larger(most[v], units[v] * noise);
}

/* Whether in some row the noise is more than the rounding of a result to bfloat16 would be. A few
   columns may all be small by chance, and are not judged. */
INLINE bool is_noisy(const IntegerWork *work, ptrdiff_t rows, ptrdiff_t columns)
{
    Words noisy = {0};
    for (ptrdiff_t i = 0; i < rows && columns >= JUDGED_COLUMNS; i += LANES) {
        const Vector(*sums)[2] = work->sums[i / PANEL];
        const ptrdiff_t v = i / LANES % 2;
        Vector total = splat(0);
        for (ptrdiff_t j = 0; j < columns; j++)
            total += magnitude_of(sums[j][v] + sums[GROUP][v]);
        noisy |= work->noise[i / PANEL][v] * (float)(0x1p9 * columns) > total;
    }
    return any_lane(noisy);
}

/* For blocks along the result, and group `g` of the sum. */
INLINE void scale_and_multiply(const Tile *t, ptrdiff_t g, ptrdiff_t columns, Trait trait,
                               float limit, IntegerWork *work)
{
#define FOR_PANEL(function, ...) \
    (t->m - i * PANEL > LANES ? function(2, __VA_ARGS__) : function(1, __VA_ARGS__))
    const ptrdiff_t stride = round_up(t->k, GROUP) * PANEL;
    const float *a = t->a + g * GROUP * PANEL;
    Square *b = &work->square;
    for (ptrdiff_t i = 0; i * PANEL < t->m; i++) /* all first, since nothing waits for these */
        FOR_PANEL(find_units, a + i * stride, b->scales, limit, &work->units[i]);
    const float noise = noise_of_unit(b, false, GROUP);
    pair_lines(b);
    for (ptrdiff_t i = 0; i * PANEL < t->m; i++, a += stride) {
        FOR_PANEL(round_group, a, b->scales, work->units[i], &work->rounded);
        note_noise(work->units[i].units, noise, t->m - i * PANEL, work->noise[i]);
        if (trait == HAS_OFFSET)
            FOR_PANEL(add_offsets, a, b->offsets, work->sums[i][GROUP]);
        multiply_square(ALONG_RESULT, t->m - i * PANEL, &work->rounded, b, columns, work->sums[i]);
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

TARGET static bool by_integers(const Tile *t, BlockKind kind, bool along_sum, bool adds, void *room)
{
    IntegerWork *work = room;
    const Trait trait = trait_of(kind);
    const Layout layout = trait == HAS_OFFSET ? ALONG_SUM_WITH_OFFSETS : ALONG_SUM;
    /* A code is at most 128, or with its factor 4096, and GROUP products must fit a word. */
    const float limit = trait == HAS_FACTORS ? 0x1p14f : 0x1p15f;
    const ptrdiff_t groups = divide_up(t->k, GROUP), panels = divide_up(t->m, PANEL);
    const ptrdiff_t bytes = block_bytes(kind), per_block = groups_in(kind);

    Rounded *rounded = (Rounded *)t->a; /* These are smaller than what they replace. */
    for (ptrdiff_t i = 0; along_sum && i < panels * groups; i++) {
        find_units(2, t->a + i * GROUP * PANEL, NULL, limit, work->units);
        round_group(2, t->a + i * GROUP * PANEL, NULL, *work->units, &work->rounded);
        memcpy(rounded + i, &work->rounded, sizeof *rounded);
    }
    for (ptrdiff_t j = 0; j < t->n; j += GROUP) {
        const ptrdiff_t columns = lesser(GROUP, t->n - j);
        memset(work->sums, 0, (size_t)panels * sizeof *work->sums);
        memset(work->noise, 0, sizeof work->noise);
        for (ptrdiff_t g = 0; g < groups; g++) {
            const ptrdiff_t line = along_sum ? j : g * GROUP, group = along_sum ? g : j / GROUP;
            const uint8_t *block =
                (const uint8_t *)t->b + line * t->b_stride + group / per_block * bytes;
            /* The next lines, or the next columns, each of which is a sweep of the sum away. */
            const ptrdiff_t ahead = (along_sum ? GROUP * t->b_stride : bytes + CACHE_LINE) +
                                    group % per_block * (bytes / per_block);
            unpackers[kind](block, (int)(group % per_block), t->b_stride,
                            along_sum ? columns : lesser(GROUP, t->k - line), ahead, &work->square);
            if (!along_sum) {
                scale_and_multiply(t, g, columns, trait, limit, work);
                continue;
            }
            const float noise = noise_of_unit(&work->square, true, columns);
            for (ptrdiff_t i = 0; i < panels; i++) {
                const Rounded *a = rounded + i * groups + g;
                note_noise(a->units, noise, t->m - i * PANEL, work->noise[i]);
                multiply_square(layout, t->m - i * PANEL, a, &work->square, columns, work->sums[i]);
            }
        }
        if (is_noisy(work, t->m, columns))
            return false;
        store_sums(work, t, t->c + j, adds);
    }
    return true;
}
