cimport cython

from cudarpc.remat._tapes.tape cimport Tape

cdef frozenset _QUIET, _RAW


@cython.final
cdef class TapedCall:
    cdef Tape _tape
    cdef frozenset _apart

    @cython.locals(tape=Tape)
    cpdef call(self, run, func, types, args, kwargs)
