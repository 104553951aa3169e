/* Sums, extremes and dot products of rows, on values where they lie. */

/* NumPy halves a sum until it has *leaves* of at most this many values, which it adds in eight
   lanes. These loops do the same, and so give its bits. */
enum { LEAF = 128 };

typedef struct {
    Kind kind;
    bool squares; /* whether the terms are the squared distances from `centre` */
    float centre;
} Terms;

INLINE void terms_at(Terms t, const char *codes, ptrdiff_t i, Eight *terms)
{
    if (t.kind == KIND_FLOAT32)
        memcpy(terms, codes + i * 4, sizeof *terms);
    else
        load_eight(t.kind, codes + i * 2, terms);
    if (t.squares)
        *terms = (*terms - t.centre) * (*terms - t.centre);
}

/* Adds to `sum` the terms from `i` up to `end`, one by one. */
INLINE float add_singly(Terms t, const char *codes, ptrdiff_t i, ptrdiff_t end, float sum)
{
    for (; i < end; i++) {
        const float value = load_one(t.kind, codes + i * size_of(t.kind));
        sum += t.squares ? (value - t.centre) * (value - t.centre) : value;
    }
    return sum;
}

/* Adds up `count` leaves side by side, so that none waits for its own last addition. Each lies
   between two `bounds`, has at least eight values, and is no shorter than the first. */
INLINE float add_leaves(Terms t, const char *codes, int count, const ptrdiff_t *bounds)
{
    Eight lanes[4], terms;
    float sums[4];
    const ptrdiff_t shared = bounds[1] / 8 * 8;
    UNROLL
    for (int leaf = 0; leaf < count; leaf++)
        terms_at(t, codes, bounds[leaf], &lanes[leaf]);
    for (ptrdiff_t i = 8; i < shared; i += 8) {
        UNROLL
        for (int leaf = 0; leaf < count; leaf++) {
            terms_at(t, codes, bounds[leaf] + i, &terms);
            lanes[leaf] += terms;
        }
    }
    UNROLL
    for (int leaf = 0; leaf < count; leaf++) {
        ptrdiff_t i = bounds[leaf] + shared;
        for (; i + 8 <= bounds[leaf + 1]; i += 8) {
            terms_at(t, codes, i, &terms);
            lanes[leaf] += terms;
        }
        Eight r = lanes[leaf];
        r += (Eight){r[1], r[0], r[3], r[2], r[5], r[4], r[7], r[6]};
        r += (Eight){r[2], r[3], r[0], r[1], r[6], r[7], r[4], r[5]};
        sums[leaf] = add_singly(t, codes, i, bounds[leaf + 1], r[0] + r[4]);
    }
    return count == 1 ? sums[0] : (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

typedef float Adder(const char *codes, ptrdiff_t count, float centre);

INLINE float add_pairwise(Terms t, Adder *itself, const char *codes, ptrdiff_t count)
{
    if (count < 8)
        return add_singly(t, codes, 0, count, 0);
    if (count <= LEAF)
        return add_leaves(t, codes, 1, (ptrdiff_t[]){0, count});
    const ptrdiff_t half = left_half(count);
    const ptrdiff_t bounds[] = {0, left_half(half), half, half + left_half(count - half), count};
    if (half > LEAF && half - bounds[1] <= LEAF && count - bounds[3] <= LEAF)
        return add_leaves(t, codes, 4, bounds);
    const float left = itself(codes, half, t.centre);
    return left + itself(codes + half * size_of(t.kind), count - half, t.centre);
}

#define DEFINE_ADDER(kind, squares)                                                               \
    TARGET static float add_##kind##squares(const char *codes, ptrdiff_t count, float centre)     \
    {                                                                                             \
        return add_pairwise((Terms){kind, squares, centre}, add_##kind##squares, codes, count);   \
    }
#define FOR_EACH_ADDER(X) \
    X(KIND_FLOAT32, 0) X(KIND_FLOAT32, 1) X(KIND_FLOAT16, 0) X(KIND_FLOAT16, 1) \
    X(KIND_BFLOAT16, 0) X(KIND_BFLOAT16, 1)
#define LIST_ADDER(kind, squares) [kind][squares] = add_##kind##squares,
FOR_EACH_ADDER(DEFINE_ADDER)

TARGET static void sum_rows(Patch values, ptrdiff_t rows, ptrdiff_t length, const float *centres,
                            float *sums)
{
    static Adder *const adders[][2] = {FOR_EACH_ADDER(LIST_ADDER)};
    Adder *const add = adders[values.kind][centres != NULL];
    for (ptrdiff_t r = 0; r < rows; r++) /* NumPy starts from 0, so no sum is -0 */
        sums[r] = 0.0f + add(values.data + r * values.stride, length, centres ? centres[r] : 0);
}

/* The largest of a row's values, once their signs are flipped by `sign`. */
INLINE float largest_of(Kind kind, const char *codes, ptrdiff_t length, int32_t sign)
{
    if (length < LANES) {
        float found = -INFINITY;
        for (ptrdiff_t i = 0; i < length; i++) {
            float value =
                float_of(bits_of(load_one(kind, codes + i * size_of(kind))) ^ (uint32_t)sign);
            found = value > found || value != value ? value : found;
        }
        return found;
    }
    Vector found[] = {splat(-INFINITY), splat(-INFINITY)};
    Words is_nan = {0};
    for (ptrdiff_t i = 0; i < length; i += PANEL) {
        UNROLL
        for (int v = 0; v < 2; v++) { /* the last ones overlap */
            const Vector x =
                load(kind, codes + lesser(i + v * LANES, length - LANES) * size_of(kind));
            found[v] = larger((Vector)((Words)x ^ sign), found[v]);
            is_nan |= x != x;
        }
    }
    return any_lane(is_nan) ? NAN : largest_lane(larger(found[0], found[1]));
}

TARGET static void extreme_rows(Basic basic, Patch values, ptrdiff_t rows, ptrdiff_t length,
                                float *found)
{
    for (ptrdiff_t r = 0; r < rows; r++, values.data += values.stride)
        found[r] = basic == BASIC_maximum
                       ? WITH_KIND(values.kind, largest_of, values.data, length, 0)
                       : -WITH_KIND(values.kind, largest_of, values.data, length, INT32_MIN);
}

/* It reads all of a row of at most a BLOCK, since a branch at the value would be mispredicted. */
INLINE ptrdiff_t place_of(Kind kind, const char *codes, ptrdiff_t length, float value)
{
    if (length < LANES || value != value) {
        for (ptrdiff_t i = 0;; i++) {
            const float x = load_one(kind, codes + i * size_of(kind));
            if (i == length - 1 || x == value || x != x)
                return i;
        }
    }
    const Vector lanes = __builtin_convertvector(-lane_numbers(), Vector);
    Vector first = splat((float)(1 - length)); /* negated, and in the row whatever that holds */
    for (ptrdiff_t i = 0; i < length; i += LANES) {
        i = lesser(i, length - LANES);
        first = larger(first, where(load(kind, codes + i * size_of(kind)) == value,
                                    lanes - (float)i, splat(-INFINITY)));
    }
    return -(ptrdiff_t)largest_lane(first);
}

TARGET static ptrdiff_t find(Patch row, ptrdiff_t length, float value)
{
    return WITH_KIND(row.kind, place_of, row.data, length, value);
}

INLINE float dot_of(Kind right, Kind left, const char *a, const char *b, ptrdiff_t length)
{
    Vector sums[4] = {0};
    Spare spares[2];
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= length; i += 4 * LANES) {
        UNROLL
        for (int v = 0; v < 4; v++)
            sums[v] = multiply_add(load(left, a + (i + v * LANES) * size_of(left)),
                                   load(right, b + (i + v * LANES) * size_of(right)), sums[v]);
    }
    for (; i < length; i += PANEL) {
        const char *x = whole_panel(left, a + i * size_of(left), length - i, ZEROS, &spares[0]);
        const char *y = whole_panel(right, b + i * size_of(right), length - i, ZEROS, &spares[1]);
        UNROLL
        for (int v = 0; v < 2; v++)
            sums[v] = multiply_add(load(left, x + v * LANES * size_of(left)),
                                   load(right, y + v * LANES * size_of(right)), sums[v]);
    }
    return add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE float dot_with(Kind left, Patch a, Patch b, ptrdiff_t length)
{
    return WITH_KIND(b.kind, dot_of, left, a.data, b.data, length);
}

TARGET static float dot(Patch a, Patch b, ptrdiff_t length)
{
    return WITH_KIND(a.kind, dot_with, a, b, length);
}
