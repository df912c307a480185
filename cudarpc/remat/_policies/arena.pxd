cimport cython

from cudarpc.remat._graph.values cimport Value


@cython.final
cdef class Arena:
    cdef readonly Py_ssize_t capacity
    cdef readonly list holes
    cdef dict _blocks

    @cython.locals(size=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t, count=Py_ssize_t, index=Py_ssize_t, step=Py_ssize_t)
    cpdef bint allocate(self, Value value, bint from_start)

    @cython.locals(start=Py_ssize_t, end=Py_ssize_t, first=Py_ssize_t, last=Py_ssize_t)
    cpdef free(self, Value value)
