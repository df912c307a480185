# Writing and reading a payload's bytes in order. Every read is checked against the payload's end.

cdef enum:
    FIRST_ROOM = 256


@cython.final
@cython.freelist(4)
cdef class Output:
    """Bytes that grow at their end."""

    cdef char *start
    cdef Py_ssize_t size, room
    cdef char[FIRST_ROOM] first

    def __cinit__(self):
        self.start, self.room = self.first, FIRST_ROOM

    def __dealloc__(self):
        if self.start != self.first:
            free(self.start)

    cdef inline char *extend(self, Py_ssize_t count) except NULL:
        """The place of `count` more bytes, which lasts until the next write."""
        if count > self.room - self.size:
            self.grow(2 * self.room + count)
        self.size += count
        return self.start + self.size - count

    cdef grow(self, Py_ssize_t room):
        cdef char *moved = <char *>realloc(NULL if self.start == self.first else self.start, room)
        if moved == NULL:
            raise MemoryError
        if self.start == self.first:
            memcpy(moved, self.first, self.size)
        self.start, self.room = moved, room

    cdef inline int tag(self, uint8_t tag) except -1:
        self.extend(1)[0] = tag
        return 0

    cdef inline int number(self, uint64_t number) except -1:
        """Seven bits to a byte, lowest first. The top bit says that more follow."""
        while number >= 0x80:
            self.tag(<uint8_t>number | 0x80)
            number >>= 7
        return self.tag(<uint8_t>number)

    cdef inline int text(self, const char *data, Py_ssize_t size) except -1:
        self.number(size)
        memcpy(self.extend(size), data, size)
        return 0

    cdef bytes followed_by(self, const char *data, Py_ssize_t size):
        cdef bytes whole = PyBytes_FromStringAndSize(NULL, self.size + size)
        memcpy(PyBytes_AS_STRING(whole), self.start, self.size)
        memcpy(PyBytes_AS_STRING(whole) + self.size, data, size)
        return whole


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Input:
    """The bytes of a buffer that have not been read yet."""

    cdef Py_buffer view
    cdef Py_ssize_t position

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef inline const char *take(self, uint64_t count) except NULL:
        if count > <uint64_t>(self.view.len - self.position):
            raise ValueError("the payload ends too soon")
        self.position += count
        return <char *>self.view.buf + self.position - count

    cdef inline int tag(self) except -1:
        return <uint8_t>self.take(1)[0]

    cdef inline uint64_t number(self) except? 0:
        cdef uint64_t number = 0, byte = 0x80
        cdef int shift = 0
        while byte & 0x80:
            if shift > 63:
                raise ValueError("the payload has a number of over 64 bits")
            byte = self.tag()
            number |= (byte & 0x7F) << shift
            shift += 7
        return number

    cdef inline bytes text(self):
        cdef uint64_t size = self.number()
        return PyBytes_FromStringAndSize(self.take(size), size)


cdef Input input_of(buffer):
    cdef Input made = Input.__new__(Input)
    PyObject_GetBuffer(buffer, &made.view, PyBUF_SIMPLE)
    return made
