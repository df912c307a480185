cimport cython

from cudarpc.remat._graph.values cimport OpCall, Value


cdef class Recorder:
    cdef readonly list calls, drops
    cdef readonly dict numbers
    cdef Py_ssize_t _count
    cdef bint _includes_older

    cpdef ran(self, OpCall call, outputs)
    cpdef dropped(self, Value value)

    @cython.locals(numbers=dict)
    cpdef tuple numbers_of(self, values)

    cdef _add(self, run, outputs)
