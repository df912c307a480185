cimport cython

from cudarpc.remat._operators.engine cimport RematEngine
from cudarpc.remat._tapes.saved cimport Saved

cdef object _Tensor, _reference_to, _push_mode, _pop_mode, _mode_count, _push_hooks, _pop_hooks, _top_hooks


cdef class Tape:
    cdef readonly RematEngine engine
    cdef readonly object cls, known, weights, anchor, thread, _anchor
    cdef readonly list _results
    cdef readonly bint is_active
    cdef public bint _is_finished
    cdef public Py_ssize_t _backward_id

    cpdef note(self, result)
    cpdef bint is_plain_here(self)
    cpdef bint follows(self, function)
    cpdef call(self, run, func, types, args, kwargs)


cdef class OperatorTape(Tape):
    cdef readonly list _saved

    cpdef bint follows(self, function)
    cpdef call(self, run, func, types, args, kwargs)
    cpdef Saved _save(self, tensor, Py_ssize_t number)
