/* For an instruction set whose registers are too small to be a table of 16 floats. */

enum { PICKS_FLOATS = false };

INLINE void pick_floats(Vector *table, const Nibbles *nibbles, const uint16_t *fifths) {}
INLINE uint16_t bit_of_each(const uint8_t *bytes, int bit) { return 0; }
