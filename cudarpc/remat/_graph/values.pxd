cimport cython


cdef class Value:
    cdef public Py_ssize_t nbytes, birth, exposed, locks, last_used
    cdef public bint held, resident, pinned, gradient, anchored
    cdef public OpCall recipe
    cdef public dict readers
    cdef public object backing, mapping, address, data


cdef class OpCall:
    cdef public bint replayable, expensive, backward
    cdef public double cost
    cdef public Py_ssize_t depth
    cdef public list inputs, outputs
    cdef public Value overwrites
    cdef public object name, sizes, writes, kernel


@cython.locals(past=Value, reader=OpCall)
cpdef Value supersede(Value value)

@cython.locals(value=Value)
cpdef lock(values, Py_ssize_t now)

@cython.locals(value=Value)
cpdef unlock(values)
