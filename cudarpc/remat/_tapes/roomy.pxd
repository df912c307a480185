cimport cython

from cudarpc.remat._graph.values cimport Value
from cudarpc.remat._operators.engine cimport RematEngine
from cudarpc.remat._tapes.tape cimport Tape

cdef object _Tensor, _alias, _PLAIN, _REMAT


cdef class RoomyStep(Tape):
    cdef object _outline, _conditions, _running, _lending
    cdef list _calls, _activations, _detached
    cdef dict _lent
    cdef Py_ssize_t _position, _exits, _outside, _allowance
    cdef bint _keeps_graph

    cpdef bint is_plain_here(self)
    cpdef bint follows(self, function)
    cpdef call(self, run, func, types, args, kwargs)
    cdef _alias_of(self, item)

    @cython.locals(engine=RematEngine, value=Value)
    cpdef lend(self, handle)


cdef bint _has_shapes(result, list shapes)
