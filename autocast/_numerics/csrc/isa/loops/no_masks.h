/* `copy_part` for an instruction set that cannot load part of a vector. */

static __attribute__((noinline)) void copy_part(char *spare, const char *from, ptrdiff_t bytes,
                                                int fill)
{
    memset(spare, fill, PANEL * sizeof(float));
    memcpy(spare, from, (size_t)bytes);
}
