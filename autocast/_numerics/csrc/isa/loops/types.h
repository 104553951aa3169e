/* The compiler's own vector types, on which C's operators work lane by lane.

   An instruction set defines LANES and TARGET, the attribute of its functions, and includes this.
   It then defines the primitives that all.h lists. */
#include "core/isa.h"

#define INLINE ALWAYS_INLINE TARGET
#define UNROLL _Pragma("GCC unroll 16")

enum { PANEL = 2 * LANES, CACHE_LINE = 64 };

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES))); /* a comparison gives 0 and -1 */
typedef uint32_t Bits __attribute__((vector_size(4 * LANES))); /* whose sums may wrap round */
typedef int16_t Codes __attribute__((vector_size(4 * LANES))); /* a panel's worth */
typedef float Eight __attribute__((vector_size(32)));          /* NumPy sums in eight lanes */
typedef uint8_t Bytes __attribute__((vector_size(GROUP)));     /* the codes of a group */

/* Four bits of each of 16 bytes. */
typedef struct {
    const uint8_t *bytes;
    int shift;
} Nibbles;
