cimport cython

from cudarpc.remat._graph.history cimport RecipeHistory
from cudarpc.remat._graph.residence cimport Residence
from cudarpc.remat._graph.values cimport OpCall, Value, lock, supersede, unlock


@cython.final
cdef class Pool:
    cdef readonly Residence residence
    cdef readonly RecipeHistory history
    cdef readonly object name, replayer, forecast
    cdef public object observer, demand, follower
    cdef object _backend

    cpdef list begin(self, OpCall call)

    @cython.locals(value=Value)
    cpdef bint write_is_trivial(self, Value target, list inputs)

    @cython.locals(value=Value)
    cpdef commit(self, OpCall call, list outputs)

    cdef _keep_recipe(self, OpCall call, list outputs)
    cpdef drop(self, Value value)

    @cython.locals(value=Value)
    cdef list _prepare(self, OpCall call)

    @cython.locals(value=Value, expensive=bint)
    cdef _reserve(self, OpCall call, list outputs)

    @cython.locals(past=Value)
    cdef _retire_recipe(self, OpCall call, Value value)

    @cython.locals(value=Value)
    cdef _record(self, OpCall call, list outputs)

    cdef _forget(self, Value value)

    @cython.locals(call=OpCall, each=Value)
    cdef list _cut(self, Value value)

    @cython.locals(value=Value)
    cdef _fetch(self, values)


@cython.locals(value=Value)
cdef list _read_constants(writes)
