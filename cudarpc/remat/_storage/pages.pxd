cimport cython

from cudarpc.remat._graph.values cimport Value
from cudarpc.remat._policies.arena cimport Arena


@cython.final
cdef class Pages:
    cdef Arena _arena
    cdef object _mapping, _memory, _freed
    cdef bint _closed

    @cython.locals(block=Value)
    cpdef take(self, Py_ssize_t nbytes, layout)

    cdef _collect(self)
