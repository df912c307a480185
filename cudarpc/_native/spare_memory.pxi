# The memory of the received tensors that are copied out of their parts.
#
# When a state dict's many tensors are freed, glibc gives their pages back to the system, and the next state dict
# spends half of its time on page faults. So their memory is kept, until the next trim.
#
# Torch frees it on any thread, without the GIL, so it goes onto lock-free stacks. Only the GIL's holder pops.

cdef enum:
    MOST_SPARE_BYTES = 64 << 20
    SPARE_STEP = 1 << 9
    SPARE_SIZES = (LARGE >> 9) + 1
    SPARE_HEADER = 64  # which keeps the alignment that torch's allocator gives

cdef struct Spare:
    Spare *next
    int64_t steps

cdef Spare *spares[SPARE_SIZES]
cdef int64_t spare_bytes = 0, spare_limit = 0


cdef void keep_spare(void *data) noexcept nogil:
    cdef Spare *spare = <Spare *>(<char *>data - <int>SPARE_HEADER)
    if add_atomically(&spare_bytes, spare.steps * SPARE_STEP) > spare_limit:
        add_atomically(&spare_bytes, -spare.steps * SPARE_STEP)
        free(spare)
        return
    spare.next = spares[spare.steps]
    while not swap_if(<void **>&spares[spare.steps], spare.next, spare):
        spare.next = spares[spare.steps]


cdef Spare *pop_spare(int64_t steps) noexcept:
    cdef Spare *spare = spares[steps]
    while spare != NULL and not swap_if(<void **>&spares[steps], spare, spare.next):
        spare = spares[steps]
    if spare != NULL:
        add_atomically(&spare_bytes, -steps * SPARE_STEP)
    return spare


cdef use_spare_memory(tensor, Py_ssize_t size):
    """Exchange the memory of a new tensor of `size` bytes, which is less than LARGE."""
    global spare_limit
    if not knows_fields():
        return
    cdef StorageFields *fields = <StorageFields *><uintptr_t>storage_address(tensor.untyped_storage())
    cdef int64_t steps = (size + SPARE_STEP - 1) // SPARE_STEP
    cdef Spare *spare = pop_spare(steps)
    if spare == NULL and posix_memalign(<void **>&spare, SPARE_HEADER, SPARE_HEADER + steps * SPARE_STEP):
        return
    spare.steps, spare_limit = steps, MOST_SPARE_BYTES
    fields.deleter(fields.allocation)
    fields.data = <char *>spare + <int>SPARE_HEADER
    fields.allocation, fields.deleter = fields.data, keep_spare


cdef free_spare_memory():
    """Also keep none until a tensor asks again, since there may be no further trim."""
    global spare_limit
    cdef int64_t steps
    spare_limit = 0
    for steps in range(SPARE_SIZES if spare_bytes else 0):
        while spares[steps] != NULL:
            free(pop_spare(steps))
