# Waits for the work of many CUDA streams, and gives up the GIL only once. Torch's pools alone have 128.

ctypedef int (*CapturingCall)(void *, int *) noexcept nogil  # cudaStreamIsCapturing

cdef struct StreamWait:
    void *stream
    void *event


def wait_for_streams(list streams not None, list events not None, calls):
    """Returns CUDA's error or 0. A stream that is being captured is left out.

    `streams` and as many `events` are handles. `calls` are the addresses of cudaStreamIsCapturing,
    cudaEventRecord and cudaEventSynchronize.
    """
    cdef CapturingCall capturing = <CapturingCall><uintptr_t>calls[0]
    cdef RecordCall record = <RecordCall><uintptr_t>calls[1]
    cdef SynchronizeCall synchronize = <SynchronizeCall><uintptr_t>calls[2]
    cdef size_t index, count = len(streams), recorded = 0
    cdef StreamWait *waits = <StreamWait *>malloc((count + 1) * sizeof(StreamWait))
    cdef int error = 0
    if waits == NULL:
        raise MemoryError
    try:
        for index in range(count):
            waits[index] = StreamWait(<void *><uintptr_t>streams[index], <void *><uintptr_t>events[index])
        with nogil:
            for index in range(count):
                if not error and not is_being_captured(capturing, waits[index].stream):
                    error = record(waits[index].event, waits[index].stream)
                    # If a capture has begun meanwhile, the event is part of it.
                    if not is_being_captured(capturing, waits[index].stream):
                        waits[recorded] = waits[index]
                        recorded += 1
            for index in range(recorded):
                if not error:
                    error = synchronize(waits[index].event)
    finally:
        free(waits)
    return error


cdef inline bint is_being_captured(CapturingCall capturing, void *stream) noexcept nogil:
    """The call fails for the default stream while a blocking stream is captured."""
    cdef int status = 0
    return capturing(stream, &status) != 0 or status != 0
