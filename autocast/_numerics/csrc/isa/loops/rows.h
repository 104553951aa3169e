/* The functions of autocast.nn that work along a row, and their gradients. Each loop takes whole
   vectors, and so overruns its row. What it writes there, the next row replaces. */

#define EACH_VECTOR(i, length) for (ptrdiff_t i = 0; i < (length); i += LANES)
#define EACH_ROW(r) \
    for (ptrdiff_t row = 0, n = r->length, at = 0; row < r->count; row++, at += n)

/* Sets `total` to the sum of `term`, an expression of the place `i`. It is taken in stages, so that
   its error does not grow with the length. */
#define ADD_UP(total, i, length, term)                                     \
    do {                                                                   \
        double stages = 0;                                                 \
        for (ptrdiff_t i = 0; i < (length);) {                             \
            Vector sums = splat(0);                                        \
            const ptrdiff_t end = lesser(i + 64 * LANES, (length));        \
            for (; i + LANES <= end; i += LANES)                           \
                sums += (term);                                            \
            if (i < end) {                                                 \
                sums += first_lanes((term), end - i, 0);                   \
                i = end;                                                   \
            }                                                              \
            stages += add_lanes(sums);                                     \
        }                                                                  \
        (total) = (float)stages;                                           \
    } while (0)

INLINE Vector stored(float *place, Vector vector) { return store(place, vector), vector; }

/* NaN is passed over here, and shows in the exponentials. */
INLINE float top_of(const float *x, ptrdiff_t n)
{
    Vector top = splat(-INFINITY);
    ptrdiff_t i = 0;
    for (; i + LANES <= n; i += LANES)
        top = larger(load_floats(x + i), top);
    return largest_lane(larger(first_lanes(load_floats(x + i), n - i, -INFINITY), top));
}

/* Returns the sum of exp(x - top), and puts the terms in `y` if that is not NULL. */
INLINE float add_exponentials(const float *x, ptrdiff_t n, float top, float *y)
{
    float total;
    if (y)
        ADD_UP(total, i, n, stored(y + i, exponential(load_floats(x + i) - top)));
    else
        ADD_UP(total, i, n, exponential(load_floats(x + i) - top));
    return total;
}

/* y = factor * softmax(x) */
TARGET static void set_shares(const float *x, ptrdiff_t n, float top, float factor, float *y)
{
    factor /= add_exponentials(x, n, top, y);
    EACH_VECTOR(i, n)
        store(y + i, load_floats(y + i) * factor);
}

INLINE Vector term_below_top(Vector x) { return where(x == 0.0f, splat(0), exponential(x)); }

/* log(sum(exp(x - top))). The terms at the top are counted apart, or they would round away the
   rest: all that a confident prediction's loss consists of. */
TARGET static float log_of_sum(const float *x, ptrdiff_t n, float top)
{
    float rest, tops;
    ADD_UP(tops, i, n, where(load_floats(x + i) - top == 0.0f, splat(1), splat(0)));
    ADD_UP(rest, i, n, term_below_top(load_floats(x + i) - top));
    return log1pf(rest + (tops - 1));
}

TARGET static void attend_back(const float *shares, float *g, ptrdiff_t n, float scale)
{
    float mean;
    ADD_UP(mean, i, n, load_floats(shares + i) * load_floats(g + i));
    EACH_VECTOR(i, n)
        store(g + i, load_floats(shares + i) * (load_floats(g + i) - mean) * scale);
}

TARGET static void attend(float *scores, ptrdiff_t n)
{
    const float top = top_of(scores, n);
    if (top == -INFINITY) /* all become 0, but NaN stays */
        add_exponentials(scores, n, 0, scores);
    else
        set_shares(scores, n, top, 1, scores);
}

TARGET static bool softmax(const Rows *r)
{
    EACH_ROW(r)
        set_shares(r->x + at, n, top_of(r->x + at, n), 1, r->y + at);
    return true;
}

TARGET static bool softmax_gradient(const Rows *r)
{
    EACH_ROW(r) {
        float *y = r->y + at, mean;
        set_shares(r->x + at, n, top_of(r->x + at, n), 1, y);
        ADD_UP(mean, i, n, load_floats(y + i) * load_floats(r->g + at + i));
        EACH_VECTOR(i, n)
            store(y + i, load_floats(y + i) * (load_floats(r->g + at + i) - mean));
    }
    return true;
}

TARGET static bool log_softmax(const Rows *r)
{
    EACH_ROW(r) {
        const float *x = r->x + at, top = top_of(x, n), logarithm = log_of_sum(x, n, top);
        EACH_VECTOR(i, n)
            store(r->y + at + i, load_floats(x + i) - top - logarithm);
    }
    return true;
}

TARGET static bool log_softmax_gradient(const Rows *r)
{
    EACH_ROW(r) {
        float *y = r->y + at, total;
        ADD_UP(total, i, n, load_floats(r->g + at + i));
        set_shares(r->x + at, n, top_of(r->x + at, n), total, y);
        EACH_VECTOR(i, n)
            store(y + i, load_floats(r->g + at + i) - load_floats(y + i));
    }
    return true;
}

TARGET static bool logsumexp(const Rows *r)
{
    bool is_usual = true;
    EACH_ROW(r) {
        const float top = top_of(r->x + at, n);
        r->y[row] = top + log_of_sum(r->x + at, n, top);
        is_usual &= isfinite(top) != 0;
    }
    return is_usual;
}

TARGET static bool logsumexp_gradient(const Rows *r)
{
    EACH_ROW(r)
        set_shares(r->x + at, n, top_of(r->x + at, n), r->g[row], r->y + at);
    return true;
}

/* A label that is no place in the row is ignored: its loss and its gradient are 0. */
INLINE ptrdiff_t label_of(const Rows *r, ptrdiff_t row)
{
    const float label = r->labels[row];
    return label >= 0 && label < (float)r->length ? (ptrdiff_t)label : -1;
}

TARGET static bool cross_entropy(const Rows *r)
{
    EACH_ROW(r) {
        const float *x = r->x + at, top = top_of(x, n);
        const ptrdiff_t label = label_of(r, row);
        r->y[row] = label < 0 ? 0 : (top - x[label]) + log_of_sum(x, n, top);
    }
    return true;
}

TARGET static bool cross_entropy_gradient(const Rows *r)
{
    EACH_ROW(r) {
        float *y = r->y + at, others;
        const ptrdiff_t label = label_of(r, row);
        if (label < 0) {
            memset(y, 0, (size_t)n * sizeof(float));
            continue;
        }
        set_shares(r->x + at, n, top_of(r->x + at, n), r->g[row], y);
        y[label] = 0; /* its share less one is minus the others', which does not cancel */
        ADD_UP(others, i, n, load_floats(y + i));
        y[label] = -others;
    }
    return true;
}

/* A row is standardised as (x - centre - rest) * factor. The mean has two parts, since one float32
   has too few digits for it where the values lie close together. */
typedef struct {
    float centre, rest, factor;
} Standard;

INLINE Vector standardised(const float *x, Standard s)
{
    return (load_floats(x) - s.centre - s.rest) * s.factor;
}

/* Returns whether the squares stayed within float32's range. */
INLINE bool find_standard(bool centres, const float *x, ptrdiff_t n, float epsilon, Standard *s)
{
    float total;
    *s = (Standard){0, 0, 1};
    if (centres) {
        ADD_UP(total, i, n, load_floats(x + i));
        s->centre = total / (float)n;
        ADD_UP(total, i, n, load_floats(x + i) - s->centre);
        s->rest = total / (float)n;
    }
    ADD_UP(total, i, n, standardised(x + i, *s) * standardised(x + i, *s));
    const float variance = total / (float)n + epsilon;
    s->factor = 1 / sqrtf(variance);
    return variance > 0x1p-100f && variance < INFINITY;
}

INLINE bool normalise(bool centres, const Rows *r)
{
    bool is_usual = true;
    EACH_ROW(r) {
        Standard s;
        is_usual &= find_standard(centres, r->x + at, n, r->epsilon, &s);
        EACH_VECTOR(i, n)
            store(r->y + at + i,
                  multiply_add(standardised(r->x + at + i, s), load_floats(r->weight + i),
                               load_floats(r->bias + i)));
    }
    return is_usual;
}

INLINE bool normalise_back(bool centres, const Rows *r)
{
    bool is_usual = true;
    EACH_ROW(r) {
        const float *x = r->x + at, *g = r->g + at;
        float *y = r->y + at, shift, slope;
        Standard s;
        is_usual &= find_standard(centres, x, n, r->epsilon, &s);
        ADD_UP(shift, i, n, stored(y + i, load_floats(g + i) * load_floats(r->weight + i)));
        ADD_UP(slope, i, n, load_floats(y + i) * standardised(x + i, s));
        shift = centres ? shift / (float)n : 0, slope /= (float)n;
        EACH_VECTOR(i, n) {
            const Vector unit = standardised(x + i, s), given = load_floats(g + i);
            store(y + i, (load_floats(y + i) - shift - unit * slope) * s.factor);
            store(r->of_weight + i, multiply_add(given, unit, load_floats(r->of_weight + i)));
            store(r->of_bias + i, given + load_floats(r->of_bias + i));
        }
    }
    return is_usual;
}

TARGET static bool layer_norm(const Rows *r) { return normalise(true, r); }
TARGET static bool layer_norm_gradient(const Rows *r) { return normalise_back(true, r); }
TARGET static bool rms_norm(const Rows *r) { return normalise(false, r); }
TARGET static bool rms_norm_gradient(const Rows *r) { return normalise_back(false, r); }
