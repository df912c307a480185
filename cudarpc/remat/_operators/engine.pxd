cimport cython

from cudarpc.remat._graph.pool cimport Pool
from cudarpc.remat._graph.values cimport OpCall, Value


@cython.final
cdef class RematEngine:
    cdef readonly Pool pool
    cdef readonly object device, device_type, name, memory, operators, estimates, external
    cdef public object mixing, weights, plans, tape, survivors, backward
    cdef public Py_ssize_t backward_id
    cdef bint _held
    cdef readonly object _lock
    cdef object _owner, _dropped, _shared, _refusal

    cpdef acquire(self)
    cpdef release(self)
    cpdef list begin(self, OpCall call)
    cpdef drop(self, Value value)
    cpdef bint keeps_recipes(self)
    cdef _collect(self)
