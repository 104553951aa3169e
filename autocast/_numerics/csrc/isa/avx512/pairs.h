/* Products by VDPBF16PS, which adds two products of bfloat16 values to each float32 lane.

   That instruction is written in assembly, so that all the loops around it have one target. */

TARGET static inline Vector add_two_products(Vector a, Vector b, Vector sums)
{
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

TARGET static void by_pairs(const Tile *t, bool adds, Ahead ahead)
{
    sweep_panels(add_two_products, t, adds, ahead);
}

/* The extremes of the codes' magnitudes. The least is kept less one, so that zero wraps round. */
typedef struct {
    __m512i least, most;
} Extremes;

INLINE void note(Extremes *seen, Codes codes)
{
    const __m512i sizes = (__m512i)(codes & 0x7fff);
    seen->least = _mm512_min_epu16(seen->least, _mm512_sub_epi16(sizes, _mm512_set1_epi16(1)));
    seen->most = _mm512_max_epu16(seen->most, sizes);
}

/* A panel's worth of a line from its value `i`, as bfloat16. Unless it `is_whole`, whatever lies
   outside the matrix is zero. */
INLINE Codes codes_at(Kind kind, bool is_whole, const PairSource *s, ptrdiff_t line, ptrdiff_t i,
                      Extremes *seen)
{
    const ptrdiff_t offset = line * s->stride + i * size_of(kind);
    const ptrdiff_t bytes = line < s->lines ? (s->length - i) * size_of(kind) : 0;
    Vector pair[2];
    UNROLL
    for (int v = 0; v < size_of(kind) / 2; v++)
        pair[v] = is_whole ? load_floats((const float *)(s->data + offset + 64 * v))
                           : (Vector)load_part(s->data, offset + 64 * v, bytes - 64 * v, ZEROS);
    Codes codes = (Codes)pair[0], unrounded;
    if (kind == KIND_FLOAT32) {
        codes = to_16(KIND_BFLOAT16, pair, &unrounded);
        /* NaN may round to anything, and a subnormal to zero. */
        note(seen, unrounded | (((Codes)halves_of(pair, 0) != 0) & 1));
    }
    note(seen, codes);
    return codes;
}

/* Two vectors of words. They are from two lines, side by side, or else from along one. */
INLINE void words_at(Kind kind, bool across, bool is_whole, const PairSource *s, ptrdiff_t line,
                     ptrdiff_t word, Vector words[2], Extremes *seen)
{
    const Codes mixing = {0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
                          8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47};
    __m512i two[2];
    UNROLL
    for (int v = 0; v < 2; v++)
        two[v] = (__m512i)codes_at(kind, is_whole, s, across ? 2 * line + v : line,
                                   across ? word : 2 * word + v * PANEL, seen);
    UNROLL
    for (int v = 0; v < 2; v++)
        words[v] = (Vector)(across ? _mm512_permutex2var_epi16(
                                         two[0], (__m512i)(mixing + (int16_t)(v * LANES)), two[1])
                                   : two[v]);
}

/* Lines of words become rows. */
INLINE void pack_lines(Kind kind, bool across, PairSource s, Panels target, Extremes *seen)
{
    const ptrdiff_t per_line = across ? 2 : 1, per_word = across ? 1 : 2;
    for (ptrdiff_t line = 0; line * per_line < s.lines; line++) {
        float *place = target.values + line * target.row_stride;
        const ptrdiff_t whole = (line + 1) * per_line <= s.lines ? s.length / per_word : 0;
        for (ptrdiff_t word = 0; word * per_word < s.length; word += PANEL) {
            Vector words[2];
            for (int v = 0; v < 2; v++)
                prefetch(s.data, (line * per_line + 8 + v * across) * s.stride +
                                     word * per_word * size_of(kind) + v * !across * CACHE_LINE);
            if (word + PANEL <= whole)
                words_at(kind, across, true, &s, line, word, words, seen);
            else
                words_at(kind, across, false, &s, line, word, words, seen);
            store(place, words[0]), store(place + LANES, words[1]);
            place += target.panel_stride;
        }
    }
}

/* A panel's worth of each of LANES lines of words becomes as many columns. */
INLINE void turn_piece(Kind kind, bool across, bool is_whole, const PairSource *s, ptrdiff_t line,
                       ptrdiff_t word, Panels target, Extremes *seen)
{
    const ptrdiff_t length = across ? s->length : divide_up(s->length, 2);
    Vector words[2], halves[2][LANES];
    for (int i = 0; i < LANES; i++) {
        words_at(kind, across, is_whole, s, line + i, word, words, seen);
        halves[0][i] = words[0], halves[1][i] = words[1];
    }
    for (int v = 0; v < 2 && word < length; v++, word += LANES) {
        float *place = target.values + word * target.row_stride +
                       line / PANEL * target.panel_stride + line % PANEL;
        Vector square[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = halves[v][i];
        transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++)
            if (is_whole || word + i < length)
                store(place + i * target.row_stride, square[i]);
    }
}

INLINE void pack_pieces(Kind kind, bool across, PairSource s, Panels target, Extremes *seen)
{
    if (!s.is_turned) {
        pack_lines(kind, across, s, target, seen);
        return;
    }
    const ptrdiff_t per_line = across ? 2 : 1, per_word = across ? 1 : 2;
    for (ptrdiff_t line = 0; line < round_up(divide_up(s.lines, per_line), PANEL); line += LANES)
        for (ptrdiff_t word = 0; word * per_word < s.length; word += PANEL)
            if ((line + LANES) * per_line <= s.lines && (word + PANEL) * per_word <= s.length)
                turn_piece(kind, across, true, &s, line, word, target, seen);
            else
                turn_piece(kind, across, false, &s, line, word, target, seen);
}

/* Of 32 unsigned codes. */
INLINE int least_code(__m512i codes)
{
    const __m256i half = _mm256_min_epu16(_mm512_castsi512_si256(codes),
                                          _mm512_extracti64x4_epi64(codes, 1));
    return _mm_extract_epi16(_mm_minpos_epu16(_mm_min_epu16(_mm256_castsi256_si128(half),
                                                            _mm256_extracti128_si256(half, 1))), 0);
}

TARGET static Exponents pack_pairs(const PairSource *source, Panels target)
{
    Extremes seen = {_mm512_set1_epi16(-1), _mm512_setzero_si512()};
    if (source->kind == KIND_FLOAT32 && source->pairs_across)
        pack_pieces(KIND_FLOAT32, true, *source, target, &seen);
    else if (source->kind == KIND_FLOAT32)
        pack_pieces(KIND_FLOAT32, false, *source, target, &seen);
    else if (source->pairs_across)
        pack_pieces(KIND_BFLOAT16, true, *source, target, &seen);
    else
        pack_pieces(KIND_BFLOAT16, false, *source, target, &seen);
    return (Exponents){(least_code(seen.least) + 1) >> 7, (0xffff - least_code(~seen.most)) >> 7};
}

static const PairLoops pair_loops = {pack_pairs, by_pairs};
