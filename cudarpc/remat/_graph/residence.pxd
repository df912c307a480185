cimport cython

from cudarpc.remat._graph.values cimport OpCall, Value


@cython.final
cdef class Residence:
    cdef public Py_ssize_t nbytes, reserved_bytes, peak_bytes, evictions, planned_evictions, clock
    cdef public dict changed
    cdef readonly dict values
    cdef readonly object budget, policy, offloading
    cdef object _backend, _staged, _written_ahead

    cpdef admit(self, Value value, bint expensive=*)

    @cython.locals(growth=Py_ssize_t)
    cpdef reserve(self, Py_ssize_t nbytes)

    cpdef count_in(self, Value value)
    cpdef release(self, Value value)
    cpdef update(self, Value value)
