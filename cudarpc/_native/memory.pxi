# Raw bytes: viewing them, copying them, and passing their offsets between processes.

cdef enum:
    # A part of this size arrives in a block of its own, which the tensor made from it keeps. Smaller parts
    # share a block and are copied out, so that a small tensor never holds a large block.
    LARGE = 256 << 10
    # To copy less than this takes no longer than to let another thread have the GIL and get it back.
    QUICK_BYTES = 64 << 10
    # The start of so large a message would have left the caches before its end was written.
    UNCACHED_BYTES = 24 << 20

LARGE_PART = LARGE

cdef extern from * nogil:
    """
    /* An ordinary store first reads the line that it overwrites, which nearly halves the speed of a copy that no
       cache can hold. `memcpy` avoids that only if one call is so large, and a message is many tensors. */
    #if defined(__x86_64__)
    #include <immintrin.h>
    __attribute__((target("avx"))) static void stream_lines(char *target, const char *source, size_t size) {
        for (size_t at = 0; at < size; at += 32)
            _mm256_stream_si256((__m256i *)(target + at), _mm256_loadu_si256((const __m256i *)(source + at)));
        _mm_sfence();
    }
    static void copy_past_caches(char *target, const char *source, size_t size) {
        size_t head = -(uintptr_t)target % 64, body = size > head ? (size - head) / 64 * 64 : 0;
        if (!body || !__builtin_cpu_supports("avx")) {
            memcpy(target, source, size);
            return;
        }
        memcpy(target, source, head);
        stream_lines(target + head, source + head, body);
        memcpy(target + head + body, source + head + body, size - head - body);
    }
    #else
    #define copy_past_caches memcpy
    #endif
    """
    void copy_past_caches(char *target, const char *source, size_t size)


def bytes_at(uintptr_t address, Py_ssize_t size):
    """A view of memory that the caller keeps alive."""
    return PyMemoryView_FromMemory(<char *>address, size, PyBUF_WRITE) if size else memoryview(bytearray())


cpdef copy_into(target, list sources, Py_ssize_t offset=0, bint past_caches=False):
    """Copy `sources` end to end, from `offset` on. Large copies let other threads run."""
    cdef Py_buffer whole, source
    PyObject_GetBuffer(target, &whole, PyBUF_WRITABLE)
    try:
        for each in sources:
            PyObject_GetBuffer(each, &source, PyBUF_SIMPLE)
            try:
                if offset < 0 or source.len > whole.len - offset:
                    raise ValueError("the bytes do not fit")
                if past_caches and source.len >= LARGE:
                    with nogil:
                        copy_past_caches(<char *>whole.buf + offset, <char *>source.buf, source.len)
                else:
                    copy_bytes(<char *>whole.buf + offset, source.buf, source.len)
                offset += source.len
            finally:
                PyBuffer_Release(&source)
    finally:
        PyBuffer_Release(&whole)


cdef inline void copy_bytes(void *target, const void *source, Py_ssize_t size) noexcept:
    if size >= LARGE:
        with nogil:
            memcpy(target, source, size)
    elif size:
        memcpy(target, source, size)


def rewrite_pages(memory):
    """Write to each page of `memory`, which starts at a page, and change nothing, whoever else writes."""
    cdef Py_buffer view
    cdef Py_ssize_t offset = 0, step = mmap.PAGESIZE
    PyObject_GetBuffer(memory, &view, PyBUF_WRITABLE)
    with nogil:
        while offset < view.len:
            rewrite_byte(<char *>view.buf + offset)
            offset += step
    PyBuffer_Release(&view)


cpdef Py_ssize_t total_size(buffers) except -1:
    cdef Py_ssize_t size = 0
    for buffer in buffers:
        size += len(buffer)
    return size


@cython.final
cdef class OffsetRing:
    """One end of a queue of offsets, none of them 0, in memory that two processes share.

    The fences make sure, on any processor, that all use of a block comes before its offset is seen.
    The writer must not get a whole ring ahead of the reader.
    """

    cdef object memory
    cdef uint64_t *entries
    cdef Py_ssize_t count, position

    def __cinit__(self, memory):
        self.memory = memoryview(memory).cast("Q")
        self.entries = <uint64_t *>PyMemoryView_GET_BUFFER(self.memory).buf
        self.count = len(self.memory)

    cpdef put(self, uint64_t offset):
        store_release(&self.entries[self.position], offset)
        self.position = (self.position + 1) % self.count

    cpdef uint64_t take(self):
        """The next offset, or 0 if there is none."""
        cdef uint64_t offset = load_acquire(&self.entries[self.position])
        if offset:
            self.put(0)
        return offset
