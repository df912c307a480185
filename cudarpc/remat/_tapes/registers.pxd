cimport cython

from cudarpc.remat._graph.values cimport OpCall, Value
from cudarpc.remat._operators.engine cimport RematEngine
from cudarpc.remat._tapes.instructions cimport Instruction
from cudarpc.remat._tapes.saved cimport Saved


@cython.final
cdef class Registers:
    cdef public list storages
    cdef readonly list values, played
    cdef readonly dict borrowed
    cdef RematEngine _engine
    cdef dict _escaped, _births, _replayed
    cdef object _empty, _heap

    cpdef borrow(self, cell)
    cpdef warm(self, nbytes, layout)
    cpdef note_allocation(self, nbytes)
    cpdef view(self, register, layout)

    @cython.locals(storages=list)
    cpdef bint perform(self, list actions)

    @cython.locals(instruction=Instruction, storages=list, tensors=list)
    cdef _replay(self, action)


cpdef bint has_results(Instruction instruction, list tensors)
