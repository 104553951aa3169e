#include "core/view.h"

#include "core/blocks.h"
#include "core/status.h"

const Format format_float32 = {.kind = KIND_FLOAT32, .size = 4};
const Format format_float64 = {.kind = KIND_FLOAT64, .size = 8};

ptrdiff_t view_size(const View *view)
{
    ptrdiff_t size = 1;
    for (int axis = 0; axis < view->ndim; axis++)
        size *= view->shape[axis];
    return size;
}

void view_simplify(View *view)
{
    int kept = 0;
    for (int axis = 0; axis < view->ndim; axis++) {
        ptrdiff_t length = view->shape[axis], stride = view->strides[axis];
        if (length == 1)
            continue;
        if (kept > 0 && view->strides[kept - 1] == length * stride)
            length *= view->shape[--kept];
        view->shape[kept] = length;
        view->strides[kept++] = stride;
    }
    if (kept == 0) {
        view->shape[0] = 1;
        view->strides[kept++] = 0;
    }
    view->ndim = kept;
}

/* The address of a position, and its index on each axis. */
static char *locate(const View *view, ptrdiff_t position, ptrdiff_t *index)
{
    char *address = view->data;
    for (int axis = view->ndim - 1; axis > 0; axis--) {
        const ptrdiff_t outer = position < view->shape[axis] ? 0 : position / view->shape[axis];
        index[axis] = position - outer * view->shape[axis];
        position = outer;
        address += index[axis] * view->strides[axis];
    }
    index[0] = position;
    return address + position * view->strides[0];
}

char *view_run(const View *view, ptrdiff_t start, ptrdiff_t count)
{
    int last = view->ndim - 1;
    if (count > 1 && view->strides[last] != view->format->size)
        return NULL;
    ptrdiff_t index[MAX_DIMS];
    char *address = locate(view, start, index);
    return index[last] + count <= view->shape[last] ? address : NULL;
}

char *view_at(const View *view, ptrdiff_t position)
{
    ptrdiff_t index[MAX_DIMS];
    return locate(view, position, index);
}

bool view_patch(const View *view, ptrdiff_t start, ptrdiff_t rows, ptrdiff_t length, Patch *patch)
{
    const int last = view->ndim - 1;
    const ptrdiff_t step = view->strides[last];
    if (size_of(view->format->kind) < 2 || (step != 0 && step != view->format->size))
        return false;
    ptrdiff_t index[MAX_DIMS];
    *patch = (Patch){locate(view, start, index), view->format->kind, length * step, step == 0};
    if (index[last] + rows * length <= view->shape[last])
        return true;
    if (last == 0 || index[last] != 0 || view->shape[last] != length)
        return false;
    patch->stride = view->strides[last - 1];
    return index[last - 1] + rows <= view->shape[last - 1];
}

ALWAYS_INLINE void copy_run(size_t size, bool store, char *restrict strided, ptrdiff_t stride,
                            char *restrict packed, ptrdiff_t count)
{
    if (stride == (ptrdiff_t)size)
        memcpy(store ? strided : packed, store ? packed : strided, (size_t)count * size);
    else if (store)
        for (ptrdiff_t i = 0; i < count; i++)
            memcpy(strided + i * stride, packed + i * (ptrdiff_t)size, size);
    else if (stride == 0)
        for (ptrdiff_t i = 0; i < count; i++)
            memcpy(packed + i * (ptrdiff_t)size, strided, size);
    else if (stride == 2 * (ptrdiff_t)size) /* as a constant, it makes a vector loop */
        for (ptrdiff_t i = 0; i < count; i++)
            memcpy(packed + i * (ptrdiff_t)size, strided + 2 * i * (ptrdiff_t)size, size);
    else
        for (ptrdiff_t i = 0; i < count; i++)
            memcpy(packed + i * (ptrdiff_t)size, strided + i * stride, size);
}

/* Copies unconverted values from the view to `packed`, or with `store` the other way. */
static void transfer(const View *view, ptrdiff_t start, ptrdiff_t count, char *packed, bool store)
{
    const int last = view->ndim - 1, size = view->format->size;
    const ptrdiff_t stride = view->strides[last];
    ptrdiff_t index[MAX_DIMS];
    char *address = locate(view, start, index);
    for (;;) {
        ptrdiff_t run = lesser(count, view->shape[last] - index[last]);
        switch (size) {
        case 1: copy_run(1, store, address, stride, packed, run); break;
        case 2: copy_run(2, store, address, stride, packed, run); break;
        case 4: copy_run(4, store, address, stride, packed, run); break;
        default: copy_run(8, store, address, stride, packed, run); break;
        }
        packed += run * size;
        if ((count -= run) == 0)
            return;
        int axis = last;
        do {
            address -= index[axis] * view->strides[axis];
            index[axis--] = 0;
        } while (index[axis] + 1 == view->shape[axis]);
        index[axis]++;
        address += view->strides[axis];
    }
}

void view_gather(const View *view, ptrdiff_t start, ptrdiff_t count, void *packed)
{
    transfer(view, start, count, packed, false);
}

void view_scatter(const View *view, ptrdiff_t start, ptrdiff_t count, const void *packed)
{
    transfer(view, start, count, (char *)packed, true);
}

static void convert(const Format *format, const void *restrict packed, ptrdiff_t count,
                    float *restrict values, bool to_odd)
{
    if (to_odd && format->kind == KIND_FLOAT64)
        for (ptrdiff_t i = 0; i < count; i++)
            values[i] = round_to_odd(((const double *)packed)[i]);
    else
        isa->widen(format, packed, count, values);
}

const float *view_load(const View *view, ptrdiff_t start, ptrdiff_t count, float *buffer,
                       bool to_odd)
{
    const Format *format = view->format;
    const char *packed = view_run(view, start, count);
    if (packed && format->kind == KIND_FLOAT32)
        return (const float *)packed;
    if (packed) {
        convert(format, packed, count, buffer, to_odd);
        return buffer;
    }
    _Alignas(64) char gathered[BLOCK * sizeof(uint16_t)]; /* wider values come in parts */
    const ptrdiff_t most = (int)sizeof gathered / format->size;
    for (ptrdiff_t done = 0; done < count; done += most) {
        const ptrdiff_t part = lesser(most, count - done);
        transfer(view, start + done, part, gathered, false);
        convert(format, gathered, part, buffer + done, to_odd);
    }
    return buffer;
}

const float *view_operand(const View *view, ptrdiff_t start, ptrdiff_t count, float *buffer,
                          int *status)
{
    const bool may_overflow = view->format->kind == KIND_FLOAT64;
    if (may_overflow)
        status_clear();
    const float *values = view_load(view, start, is_constant(view) ? 1 : count, buffer, false);
    if (may_overflow)
        *status |= status_read() & STATUS_OVERFLOW;
    return values;
}

static void load_blocks(const View *view, ptrdiff_t start, ptrdiff_t count, float *values)
{
    const int last = view->ndim - 1;
    for (ptrdiff_t done = 0, run, index[MAX_DIMS]; done < count; done += run) {
        const char *first = locate(view, start + done, index);
        run = view->strides[last] == 1 ? lesser(count - done, view->shape[last] - index[last]) : 1;
        decode_values(view->format, first, run, values + done);
    }
}

void view_load_into(const View *view, ptrdiff_t start, ptrdiff_t count, float *values)
{
    if (view->format->kind == KIND_BLOCKS) {
        load_blocks(view, start, count, values);
        return;
    }
    const char *packed = view_run(view, start, count);
    if (packed)
        isa->widen(view->format, packed, count, values);
    for (ptrdiff_t done = 0; !packed && done < count; done += BLOCK) {
        ptrdiff_t part = lesser(BLOCK, count - done);
        const float *loaded = view_load(view, start + done, part, values + done, false);
        if (loaded != values + done)
            memcpy(values + done, loaded, (size_t)part * sizeof(float));
    }
}

int view_store(const View *view, ptrdiff_t start, ptrdiff_t count, const void *values,
               bool saturate)
{
    if (!is_narrow(view->format)) {
        transfer(view, start, count, (char *)values, true);
        return 0;
    }
    char *run = view_run(view, start, count);
    bool overflow = run && isa->narrow(view->format, values, count, run, saturate);
    for (ptrdiff_t done = 0; !run && done < count; done += BLOCK) {
        _Alignas(64) uint16_t codes[BLOCK];
        const ptrdiff_t part = lesser(BLOCK, count - done);
        overflow |= isa->narrow(view->format, (const float *)values + done, part, codes, saturate);
        transfer(view, start + done, part, (char *)codes, true);
    }
    return overflow ? STATUS_OVERFLOW : 0;
}

void view_permute(View *view, const int *order)
{
    bool is_in_order = true;
    for (int axis = 0; axis < view->ndim; axis++)
        is_in_order &= order[axis] == axis;
    if (is_in_order)
        return;
    const View original = *view;
    for (int axis = 0; axis < view->ndim; axis++) {
        view->shape[axis] = original.shape[order[axis]];
        view->strides[axis] = original.strides[order[axis]];
    }
}
