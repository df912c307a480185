cimport cython

from cudarpc.remat._graph.values cimport OpCall, Value

cdef Py_ssize_t _MIN_GROWTH_VALUES, _MIN_GROWTH_BYTES


@cython.final
cdef class RecipeHistory:
    cdef readonly dict values
    cdef readonly Py_ssize_t constant_bytes
    cdef Py_ssize_t _low_count, _low_bytes
    cdef bint _step_is_ending

    cpdef add(self, Value value)
    cpdef remove(self, Value value)
    cpdef note_backward(self)

    @cython.locals(value=Value, growth=Py_ssize_t, tolerated=Py_ssize_t)
    cpdef bint review_is_due(self, overwritten, budget)
