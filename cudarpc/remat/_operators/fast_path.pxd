cimport cython

from cudarpc.remat._graph.pool cimport Pool
from cudarpc.remat._graph.values cimport OpCall, Value
from cudarpc.remat._operators.engine cimport RematEngine


cpdef bint update_constant(cls, RematEngine engine, operator, tuple arguments, tuple names)

@cython.locals(backward=bint, replayable=bint, only_tensors=bint, place=Py_ssize_t, value=Value, call=OpCall)
@cython.locals(pool=Pool, template=list, values=list, layouts=list, real=list, outputs=list)
cpdef repeat(cls, RematEngine engine, operator, tuple arguments, tuple names)

@cython.locals(value=Value)
cpdef _run(RematEngine engine, operator, list arguments, tuple names, estimate, OpCall call, list outputs)
