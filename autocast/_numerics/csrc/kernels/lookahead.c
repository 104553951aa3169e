/* Guesses which weight will be streamed next: the one that followed this one last time.

   A decoder reads its weights in the same order for each token, and runs Python between them while
   memory lies idle. A wrong guess costs only a fetch, which no address can make fail. */
#include <stdatomic.h>

#include "kernels/matrix.h"
#include "core/pool.h"

enum {
    SLOTS = 1 << 12,          /* many times a model's weights, so that few share one */
    LEAST_BYTES = 128 * 1024, /* smaller operands are mostly activations */
    MOST_BYTES = 8 << 20      /* more would leave the cache again before its turn */
};

/* Threads may mix two entries up, which is one more wrong guess. */
typedef struct {
    atomic_uintptr_t weight, next;
    atomic_ptrdiff_t bytes;
} Successor;

static Successor successors[SLOTS];
static _Thread_local uintptr_t previous;

static Successor *successor_of(uintptr_t weight)
{
    return &successors[(uint64_t)weight * 0x9e3779b97f4a7c15 >> 52];
}

void look_ahead(const Matrix *b)
{
    const ptrdiff_t span = greater(b->row_stride * b->rows, b->column_stride * b->columns);
    const bool in_blocks = b->format->kind == KIND_BLOCKS;
    const bool is_dense = in_blocks || span == b->rows * b->columns * b->format->size;
    const ptrdiff_t bytes = in_blocks ? bytes_of(b->format, span) : span;
    if (bytes < LEAST_BYTES || !is_dense)
        return;
    const uintptr_t weight = (uintptr_t)block_at(b->format, b->data);
    Successor *before = successor_of(previous), *own = successor_of(weight);
    if (before->weight != previous || before->next != weight) {
        before->weight = previous;
        before->next = weight;
        before->bytes = bytes;
    }
    previous = weight;
    const ptrdiff_t next_bytes = own->weight == weight ? own->bytes : 0;
    /* Its end, where the workers start. */
    pool_fetch_when_idle(own->next + (uintptr_t)next_bytes, lesser(next_bytes, MOST_BYTES));
}
