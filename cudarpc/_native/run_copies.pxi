# Copies many runs of bytes, in host memory or on a device, and gives up the GIL only once.

cdef struct RunCopy:
    char *target
    char *source
    size_t size


def copy_runs(list runs not None, uintptr_t call=0, uintptr_t stream=0):
    """Each run is a target's address, a source's and a size. Returns CUDA's error or 0.

    With `call`, the address of cudaMemcpyAsync, they are queued on `stream`. Otherwise they are in host
    memory, and large ones go past the caches.
    """
    cdef size_t index, count = len(runs)
    cdef RunCopy *copies = <RunCopy *>malloc((count + 1) * sizeof(RunCopy))
    cdef RunCopy run
    cdef int error = 0
    if copies == NULL:
        raise MemoryError
    try:
        for index, (target, source, size) in enumerate(runs):
            copies[index] = RunCopy(<char *><uintptr_t>target, <char *><uintptr_t>source, size)
        with nogil:
            for index in range(count):
                run = copies[index]
                if call:
                    error = error or (<CopyCall>call)(run.target, run.source, run.size, INFER_DIRECTION, <void *>stream)
                elif run.size >= LARGE:
                    copy_past_caches(run.target, run.source, run.size)
                else:
                    memcpy(run.target, run.source, run.size)
    finally:
        free(copies)
    return error
