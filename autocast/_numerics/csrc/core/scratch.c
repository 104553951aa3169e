#include "core/scratch.h"

#include <pthread.h>
#include <stdlib.h>

static pthread_key_t keys[SCRATCH_COUNT];

int scratch_init(void)
{
    static int made;
    for (; made < SCRATCH_COUNT; made++) {
        int error = pthread_key_create(&keys[made], free);
        if (error)
            return error;
    }
    return 0;
}

void *scratch(Scratch which, size_t size)
{
    void *buffer = pthread_getspecific(keys[which]);
    if (buffer)
        return buffer;
    if (posix_memalign(&buffer, 64, size) != 0)
        return NULL;
    if (pthread_setspecific(keys[which], buffer) == 0)
        return buffer;
    free(buffer);
    return NULL;
}
