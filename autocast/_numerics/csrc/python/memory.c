/* Keeps the memory of large results for the next ones.

   The C library hands such blocks back to the system, and to fault their pages in again takes as
   long as an elementwise operation on them. NumPy lets an array have an allocator of its own. */
#include <pthread.h>
#include <sys/mman.h>

#include "python/binding.h"

enum {
    LEAST = 64 * 1024,        /* bytes: the C library keeps smaller blocks itself */
    MOST_KEPT = 64 << 20,     /* in all */
    MOST_BLOCKS = 32,
    HUGE_PAGES_FROM = 4 << 20 /* as for NumPy's own arrays */
};

/* Nobody waits for this lock, so a forked child that finds it held only goes without. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    void *memory;
    size_t size;
} kept[MOST_BLOCKS]; /* the oldest first */
static int kept_count;
static size_t kept_bytes;

/* There are sixteen sizes from one power of two to the next, so that growing arrays meet again. */
static size_t room_for(size_t size)
{
    const size_t step = size < LEAST ? 64 : (size_t)1 << (59 - __builtin_clzll(size));
    return size > MOST_KEPT ? size : (size + step - 1) / step * step;
}

static void *take(int index)
{
    void *memory = kept[index].memory;
    kept_bytes -= kept[index].size;
    memmove(kept + index, kept + index + 1, (size_t)(--kept_count - index) * sizeof *kept);
    return memory;
}

static void *allocate(void *Py_UNUSED(context), size_t size)
{
    void *memory = NULL;
    size = room_for(size);
    if (pthread_mutex_trylock(&lock) == 0) {
        for (int i = kept_count - 1; i >= 0 && !memory; i--)
            memory = kept[i].size == size ? take(i) : NULL;
        pthread_mutex_unlock(&lock);
    }
    if (memory || posix_memalign(&memory, 64, size) != 0)
        return memory;
#if defined(MADV_HUGEPAGE)
    const size_t skipped = -(uintptr_t)memory % 4096;
    if (size >= HUGE_PAGES_FROM)
        madvise((char *)memory + skipped, size - skipped, MADV_HUGEPAGE);
#endif
    return memory;
}

static void release(void *Py_UNUSED(context), void *memory, size_t size)
{
    size = room_for(size);
    if (!memory || size < LEAST || size > MOST_KEPT / 2 || pthread_mutex_trylock(&lock) != 0) {
        free(memory);
        return;
    }
    while (kept_count == MOST_BLOCKS || kept_bytes + size > MOST_KEPT)
        free(take(0));
    kept[kept_count].memory = memory, kept[kept_count++].size = size;
    kept_bytes += size;
    pthread_mutex_unlock(&lock);
}

static void *allocate_zeros(void *Py_UNUSED(context), size_t count, size_t size)
{
    return calloc(room_for(count * size), 1);
}

static void *resize(void *Py_UNUSED(context), void *memory, size_t size)
{
    return realloc(memory, room_for(size));
}

static PyObject *handler;

int init_memory(void)
{
    static PyDataMem_Handler own = {
        "autocast", 1, {NULL, allocate, allocate_zeros, resize, release}};
    return (handler = PyCapsule_New(&own, "mem_handler", NULL)) ? 0 : -1;
}

PyArrayObject *new_array(const Result *result, int ndim, const ptrdiff_t *shape,
                         const ptrdiff_t *strides)
{
    double bytes = (double)PyDataType_ELSIZE(result->dtype);
    for (int axis = 0; axis < ndim; axis++)
        bytes *= (double)shape[axis];
    PyObject *usual = bytes >= LEAST ? PyDataMem_GetHandler() : NULL;
    const bool is_ours = usual && usual == PyDataMem_DefaultHandler; /* a user's own one stays */
    if (is_ours)
        Py_XDECREF(PyDataMem_SetHandler(handler));
    Py_INCREF(result->dtype);
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, result->dtype, ndim, (const npy_intp *)shape,
                             (const npy_intp *)strides, NULL, 0, NULL);
    if (is_ours)
        Py_XDECREF(PyDataMem_SetHandler(usual));
    Py_XDECREF(usual);
    return (PyArrayObject *)array;
}
